//! `tower-quota serve`: its API in this process on a manual clock, and the command behind real proxies and apps.

mod command;
mod deciding;
mod forwarding;
mod guards;
mod guide;
mod middlewares;
mod permits;
mod programs;
mod proxies;

use std::net::SocketAddr;
use std::ops::Deref;
use std::time::Duration;

use reqwest::RequestBuilder;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tower_quota::{Limiter, ManualClock};
use tower_quota_serve::{BuildError, Builder, Server};
use tower_quota_tests::api::{Reply, policies};
use tower_quota_tests::server::client;

const TOKEN: &str = "0123456789abcdef0123456789abcdef";
const CALLER: &str = "192.0.2.1";

/// Where a service listens.
#[derive(Clone, Copy)]
struct Endpoint(SocketAddr);

/// A service in this process.
struct Service {
    endpoint: Endpoint,
    limiter: Limiter,
    clock: ManualClock,
}

impl Service {
    async fn start(file: &str) -> Self {
        Self::with(file, |builder| builder).await.unwrap()
    }

    async fn with(
        file: &str,
        options: impl FnOnce(Builder) -> Builder,
    ) -> Result<Self, BuildError> {
        let clock = ManualClock::new();
        let limiter = Limiter::builder(policies(file)).clock(clock.clone()).build();
        let server = options(Server::builder(&limiter)).bind(([127, 0, 0, 1], 0).into()).await?;
        let endpoint = Endpoint(server.address());
        tokio::spawn(server.run(std::future::pending()));
        Ok(Self { endpoint, limiter, clock })
    }

    async fn used(&self, policy: &str) -> u64 {
        self.limiter.status(policy, CALLER).await.unwrap().unwrap().used
    }
}

impl Deref for Service {
    type Target = Endpoint;

    fn deref(&self) -> &Endpoint {
        &self.endpoint
    }
}

impl Endpoint {
    fn get(self, path: &str) -> RequestBuilder {
        client().get(format!("http://{}{path}", self.0))
    }

    fn post(self, path: &str) -> RequestBuilder {
        client().post(format!("http://{}{path}", self.0))
    }

    async fn try_call(self, name: &str, fields: Value) -> Reply {
        reply(self.post(&format!("/v1/{name}")).json(&fields)).await
    }

    async fn call(self, name: &str, fields: Value) -> Value {
        let reply = self.try_call(name, fields).await;
        assert_eq!(reply.status, 200, "{}", reply.body);
        reply.json()
    }

    async fn admit(self, path: &str) -> Value {
        self.call("admit", request(json!({ "path": path }))).await
    }

    async fn settle(self, admission: &Value, status: u16) -> Value {
        self.call("settle", json!({ "permit": admission["permit"], "status": status })).await
    }

    async fn send(self, bytes: &str) -> TcpStream {
        let mut stream = TcpStream::connect(self.0).await.unwrap();
        stream.write_all(bytes.as_bytes()).await.unwrap();
        stream
    }
}

/// The fields for `/v1/admit`, with these added or replaced.
fn request(mut more: Value) -> Value {
    let mut fields = json!({ "method": "GET", "path": "/", "ip": CALLER });
    fields.as_object_mut().unwrap().append(more.as_object_mut().unwrap());
    fields
}

async fn reply(request: RequestBuilder) -> Reply {
    Reply::read(http::Response::from(request.send().await.unwrap())).await
}

/// All that comes until the connection is closed or reset.
async fn answer(mut stream: TcpStream) -> String {
    let mut answer = Vec::new();
    let _ = stream.read_to_end(&mut answer).await;
    String::from_utf8(answer).unwrap()
}

/// Moves the runtime's clock, which times permits and connections.
async fn skip(seconds: u64) {
    tokio::time::pause();
    tokio::time::sleep(Duration::from_secs(seconds)).await;
    tokio::time::resume();
}
