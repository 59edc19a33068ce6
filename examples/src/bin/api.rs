//! A small API, limited by address, API key, tenant and route.
//!
//!     cargo run -p examples
//!     curl -i 'http://127.0.0.1:3000/search?q=[1-4]'
//!     curl -i -X POST -H 'x-api-key: acme-1' 'http://127.0.0.1:3000/orders?n=[1-6]'
//!
//! It also prints a link to its admin page, which shows those refusals.

use std::net::SocketAddr;

use axum::extract::Request;
use axum::routing::{get, post};
use axum::{Router, middleware};
use tower_quota::{Identity, Policies, RateLimitLayer};
use tower_quota_admin::{Admin, random_token};

#[tokio::main]
async fn main() -> Result<(), examples::Error> {
    let layer = RateLimitLayer::new(Policies::from_file(examples::policy_file("api.toml"))?);
    let admin = Admin::builder(&layer.limiter()).token(random_token()?).show(["tenant"]).build()?;
    let app = Router::new()
        .route("/", get(async || "hello\n"))
        .route("/healthz", get(async || "ok\n"))
        .route("/search", get(async || "no results\n"))
        .route("/orders", post(async || "created\n"))
        .route("/orders/{id}/export", get(async || "exported\n"))
        .layer(layer)
        // The last layer added runs first, so the limiter sees the tenant.
        .layer(middleware::map_request(identify));

    let (listener, beside) = (examples::listen().await?, examples::listen_beside(1).await?);
    println!("the admin page is at {}", admin.link(&format!("http://{}", beside.local_addr()?)));
    tokio::spawn(admin.serve(beside));

    let service = app.into_make_service_with_connect_info::<SocketAddr>();
    Ok(axum::serve(listener, service).with_graceful_shutdown(examples::stop()).await?)
}

async fn identify(mut request: Request) -> Request {
    let tenant = match request.headers().get("x-api-key").map(|key| key.as_bytes()) {
        Some(b"acme-1" | b"acme-2") => "acme",
        Some(b"globex-1") => "globex",
        _ => return request,
    };
    request.extensions_mut().insert(Identity::new().with("tenant", tenant));
    request
}
