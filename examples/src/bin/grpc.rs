//! A tonic server, here the standard health service. A refused call ends in `RESOURCE_EXHAUSTED`.
//!
//!     cargo run -p examples --bin grpc

use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;
use tower_quota::RateLimitLayer;

const POLICIES: &str = r#"
    [[policy]]
    name = "per-method"
    key = ["ip", "route"]
    paths = ["/grpc.health.v1.Health/Check", "/grpc.health.v1.Health/Watch"]
    limit = "3/min"
"#;

#[tokio::main]
async fn main() -> Result<(), examples::Error> {
    let (_reporter, health) = tonic_health::server::health_reporter();
    Server::builder()
        .layer(RateLimitLayer::new(POLICIES.parse()?))
        .add_service(health)
        .serve_with_incoming_shutdown(
            TcpIncoming::from(examples::listen().await?),
            examples::stop(),
        )
        .await?;
    Ok(())
}
