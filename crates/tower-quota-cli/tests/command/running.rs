//! A server that is running, and the command beside it on the same store.

use std::net::SocketAddr;

use axum::{Router, routing};
use serde_json::Value;
use tower_quota::{Limiter, Policies, RateLimitLayer};
use tower_quota_tests::api::one;
use tower_quota_tests::server::{client, eventually, serve};

use crate::Folder;

const IDENTITIES: &str =
    "identity = { tenant = 'query:tenant', plan = 'query:plan', token = 'bearer' }";

pub(crate) struct Server {
    pub(crate) folder: Folder,
    address: SocketAddr,
    pub(crate) limiter: Limiter,
}

impl Server {
    pub(crate) async fn start(store: &str, settings: &str) -> Self {
        let folder = Folder::new(&format!("{store}\n{IDENTITIES}\n{}", one(settings)));
        let layer =
            RateLimitLayer::new(Policies::from_file(folder.0.path().join("p.toml")).unwrap());
        let limiter = layer.limiter().clone();
        Self {
            folder,
            limiter,
            address: serve(Router::new().fallback(routing::any(async || ())).layer(layer)).await,
        }
    }

    pub(crate) async fn status(&self, query: &str) -> u16 {
        client()
            .get(format!("http://{}/?{query}", self.address))
            .bearer_auth("secret")
            .send()
            .await
            .unwrap()
            .status()
            .as_u16()
    }

    /// How many requests pass before the first refusal.
    pub(crate) async fn passes(&self, query: &str) -> usize {
        for sent in 0..99 {
            if self.status(query).await != 200 {
                return sent;
            }
        }
        99
    }

    /// What the command prints, once the store has all that the server knows.
    pub(crate) async fn run(&self, line: &str) -> String {
        self.limiter.flush().await.unwrap();
        let ran = self.folder.run(line);
        assert_eq!((ran.code, &*ran.err), (0, ""), "{line}");
        ran.out
    }

    pub(crate) async fn json(&self, line: &str) -> Value {
        serde_json::from_str(&self.run(line).await).unwrap()
    }

    /// Waits until the server has taken in what a command has left for it.
    pub(crate) async fn has(&self, orders: usize, remaining: u64) {
        eventually("the server follows", async || {
            let usage = self.limiter.usage("p", "acme").await.unwrap();
            (usage.orders.len(), usage.standing.unwrap().remaining) == (orders, remaining)
        })
        .await;
    }
}
