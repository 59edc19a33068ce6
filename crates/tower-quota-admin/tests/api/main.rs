//! The API, over real sockets. Every answer is held to the OpenAPI document.

mod contract;
mod forms;
mod guard;
mod limits;
mod switches;
mod watching;

use std::net::SocketAddr;

use axum::{Router, routing::get};
use reqwest::RequestBuilder;
use serde_json::Value;
use tower_quota::{Limiter, RateLimitLayer};
use tower_quota_admin::{Admin, Builder};
use tower_quota_tests::server::{client, serve};

const TOKEN: &str = "0123456789abcdef0123456789abcdef";
const READ_TOKEN: &str = "fedcba9876543210fedcba9876543210";

const POLICIES: &str = r#"
    identity = { tenant = "header:x-tenant", api_key = "header:x-api-key" }
    client_ip.trusted_proxies = "127.0.0.0/8"

    [[policy]]
    name = "per-ip"
    limit = "100/hour"

    [[policy]]
    name = "per-tenant"
    key = "tenant"
    limit = "2/hour"
    missing = "skip"
    block_for = "1h"

    [[policy]]
    name = "per-key"
    key = "api_key"
    limit = "2/hour"
    missing = "skip"
"#;

/// An app with the admin at `/admin`.
struct App {
    limiter: Limiter,
    address: SocketAddr,
}

impl App {
    async fn start(policies: &str) -> Self {
        Self::with(policies, |admin| admin.token(TOKEN).read_token(READ_TOKEN).show(["tenant"]))
            .await
    }

    async fn with(policies: &str, configure: impl FnOnce(Builder) -> Builder) -> Self {
        let layer = RateLimitLayer::new(tower_quota_tests::api::policies(policies));
        let limiter = layer.limiter();
        let admin = configure(Admin::builder(&limiter)).build().unwrap();
        let app = Router::new()
            .route("/", get(async || "hello"))
            .layer(layer)
            .nest_service("/admin", admin);
        Self { limiter, address: serve(app).await }
    }

    fn request(&self, method: &str, path: &str) -> RequestBuilder {
        client().request(method.parse().unwrap(), format!("http://{}{path}", self.address))
    }

    /// The status of a request to the app itself.
    async fn visit(&self, headers: &[(&str, &str)]) -> u16 {
        let add =
            |request: RequestBuilder, (name, value): &(&str, &str)| request.header(*name, *value);
        status(headers.iter().fold(self.request("GET", "/"), add)).await
    }

    async fn get(&self, endpoint: &str) -> Value {
        let request = self.request("GET", &format!("/admin/api/{endpoint}"));
        checked(endpoint, "get", request).await
    }

    async fn post(&self, endpoint: &str, body: Value) -> Value {
        contract::check_request(endpoint, &body);
        let request = self.request("POST", &format!("/admin/api/{endpoint}"));
        checked(endpoint, "post", request.json(&body)).await
    }
}

async fn checked(endpoint: &str, method: &str, request: RequestBuilder) -> Value {
    let response = request.bearer_auth(TOKEN).send().await.unwrap();
    let (status, answer) = (response.status(), response.json().await.unwrap());
    assert_eq!(status, 200, "{endpoint}: {answer}");
    contract::check_answer(endpoint.split('?').next().unwrap(), method, &answer);
    answer
}

async fn status(request: RequestBuilder) -> u16 {
    request.send().await.unwrap().status().as_u16()
}
