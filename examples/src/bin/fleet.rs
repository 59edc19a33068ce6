//! Two instances that share nothing but Redis, and so one limit. Stop Redis and they carry on.
//!
//!     redis-server --bind 127.0.0.1 --save '' &
//!     REDIS_URL=redis://127.0.0.1 cargo run -p examples --bin fleet
//!     curl -i 'http://127.0.0.1:{3000,3001}/?n=[1-3]'

use std::net::SocketAddr;

use axum::Router;
use axum::routing::get;
use tokio::net::TcpListener;
use tower_quota::{Policies, RateLimitLayer};

#[tokio::main]
async fn main() -> Result<(), examples::Error> {
    let (first, second) = (examples::listen().await?, examples::listen_beside(1).await?);
    tokio::try_join!(instance(first), instance(second))?;
    Ok(())
}

async fn instance(listener: TcpListener) -> Result<(), examples::Error> {
    let policies = Policies::from_file(examples::policy_file("fleet.toml"))?;
    let app =
        Router::new().route("/", get(async || "hello\n")).layer(RateLimitLayer::new(policies));
    let service = app.into_make_service_with_connect_info::<SocketAddr>();
    Ok(axum::serve(listener, service).with_graceful_shutdown(examples::stop()).await?)
}
