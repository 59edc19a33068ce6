//! A multi-tenant API: authentication, plans, live reload, CORS and a Prometheus endpoint.
//!
//!     cargo run -p examples --bin saas
//!     curl -i -H 'authorization: Bearer free-key' 'http://127.0.0.1:3000/orders/[1-6]'
//!     curl http://127.0.0.1:3000/metrics

use std::net::SocketAddr;

use axum::extract::Request;
use axum::http::{StatusCode, header};
use axum::routing::get;
use axum::{Extension, Router, middleware};
use metrics_exporter_prometheus::PrometheusBuilder;
use tower::ServiceBuilder;
use tower_http::cors::{Any, CorsLayer};
use tower_quota::{Decision, Identity, Policies, RateLimitLayer};

#[tokio::main]
async fn main() -> Result<(), examples::Error> {
    let prometheus = PrometheusBuilder::new().install_recorder()?;
    let file = examples::policy_file("saas.toml");
    let limit = RateLimitLayer::new(Policies::from_file(&file)?);
    let _watch = limit.limiter().watch(&file)?;

    // Top to bottom: preflights cost nothing, and guessing keys costs the address its quota.
    let layers = ServiceBuilder::new()
        .layer(
            CorsLayer::new()
                .allow_origin(Any)
                .allow_methods(Any)
                .allow_headers([header::AUTHORIZATION])
                .expose_headers(limit.limiter().exposed_headers()),
        )
        .layer(limit.only(["per-ip"])?)
        .layer(middleware::map_request(authenticate))
        .layer(limit.with_decision());
    let app = Router::new()
        .route("/orders/{id}", get(async || "an order\n").put(async || "saved\n"))
        .route("/export", get(async || "every order\n"))
        .route("/usage", get(usage))
        .layer(layers)
        .route("/metrics", get(async move || prometheus.render()));

    let service = app.into_make_service_with_connect_info::<SocketAddr>();
    Ok(axum::serve(examples::listen().await?, service).await?)
}

async fn authenticate(mut request: Request) -> Result<Request, StatusCode> {
    let (tenant, plan) =
        match request.headers().get(header::AUTHORIZATION).map(|key| key.as_bytes()) {
            Some(b"Bearer free-key") => ("initech", "free"),
            Some(b"Bearer pro-key") => ("acme", "pro"),
            Some(b"Bearer enterprise-key") => ("globex", "enterprise"),
            _ => return Err(StatusCode::UNAUTHORIZED),
        };
    request.extensions_mut().insert(Identity::new().with("tenant", tenant).with("plan", plan));
    Ok(request)
}

async fn usage(Extension(decision): Extension<Decision>) -> String {
    match decision.get("per-tenant") {
        Some(standing) => format!("{} left of {}\n", standing.remaining, standing.limit),
        None => "unlimited\n".to_owned(),
    }
}
