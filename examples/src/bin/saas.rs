//! A multi-tenant API that sells a monthly quota: authentication, plans, billing dates, a warning at
//! 80%, usage endpoints, live reload, CORS and metrics. `docs/quotas.md` walks through it.
//!
//!     cargo run -p examples --bin saas
//!     curl -i -H 'authorization: Bearer free-key' 'http://127.0.0.1:3000/orders/[1-6]'
//!     curl -H 'authorization: Bearer free-key' http://127.0.0.1:3000/usage
//!     curl -H 'authorization: Bearer free-key' http://127.0.0.1:3000/usage/daily
//!     curl http://127.0.0.1:3000/metrics

use std::net::SocketAddr;

use axum::extract::{Request, State};
use axum::http::{StatusCode, header};
use axum::routing::get;
use axum::{Extension, Json, Router, middleware};
use metrics_exporter_prometheus::PrometheusBuilder;
use serde_json::{Value, json};
use tower::ServiceBuilder;
use tower_http::cors::{Any, CorsLayer};
use tower_quota::{Caller, Event, EventKind, Identity, Limiter, Policies, RateLimitLayer};

#[tokio::main]
async fn main() -> Result<(), examples::Error> {
    let prometheus = PrometheusBuilder::new().install_recorder()?;
    let file = examples::policy_file("saas.toml");
    let limiter = Limiter::builder(Policies::from_file(&file)?)
        .on_event(|event| warn_the_customer(&event))
        .build();
    let (_watch, limit) = (limiter.watch(&file)?, RateLimitLayer::from(limiter.clone()));

    // Top to bottom: preflights cost nothing, and guessing keys costs the address its quota.
    let layers = ServiceBuilder::new()
        .layer(
            CorsLayer::new()
                .allow_origin(Any)
                .allow_methods(Any)
                .allow_headers([header::AUTHORIZATION])
                .expose_headers(limiter.exposed_headers()),
        )
        .layer(limit.before_auth())
        .layer(middleware::map_request(authenticate))
        .layer(limit);
    let app = Router::new()
        .route("/orders/{id}", get(async || "an order\n").put(async || "saved\n"))
        .route("/export", get(async || "every order\n"))
        .route("/usage", get(usage))
        .route("/usage/daily", get(usage_by_day))
        .with_state(limiter)
        .layer(layers)
        .route("/metrics", get(async move || prometheus.render()));

    let service = app.into_make_service_with_connect_info::<SocketAddr>();
    Ok(axum::serve(examples::listen().await?, service)
        .with_graceful_shutdown(examples::stop())
        .await?)
}

/// A real service would look these up in its database.
async fn authenticate(mut request: Request) -> Result<Request, StatusCode> {
    let (tenant, plan, billing_day) =
        match request.headers().get(header::AUTHORIZATION).map(|key| key.as_bytes()) {
            Some(b"Bearer free-key") => ("initech", "free", 1),
            Some(b"Bearer pro-key") => ("acme", "pro", 15),
            Some(b"Bearer enterprise-key") => ("globex", "enterprise", 31),
            Some(b"Bearer unpaid-key") => ("hooli", "unpaid", 9),
            _ => return Err(StatusCode::UNAUTHORIZED),
        };
    let identity =
        Identity::new().with("tenant", tenant).with("plan", plan).with_billing_day(billing_day);
    request.extensions_mut().insert(identity);
    request.extensions_mut().insert(Caller::from(tenant).plan(plan).billing_day(billing_day));
    Ok(request)
}

/// A real service would send an email, once for each `event.id`.
fn warn_the_customer(event: &Event) {
    if let EventKind::Threshold(percent) = event.kind {
        println!("{} has used {percent}% of {}", event.caller, event.standing.limit);
    }
}

async fn usage(
    State(limiter): State<Limiter>,
    Extension(caller): Extension<Caller>,
) -> Result<Json<Value>, StatusCode> {
    let standing = limiter
        .status("monthly", caller)
        .await
        .ok()
        .flatten()
        .ok_or(StatusCode::SERVICE_UNAVAILABLE)?;
    let remaining = (!standing.limit.is_unlimited()).then_some(standing.remaining);
    Ok(Json(
        json!({ "limit": standing.limit.to_string(), "used": standing.used, "remaining": remaining, "last_month": standing.previous }),
    ))
}

/// The customer's usage on each day of this billing month and the last.
async fn usage_by_day(
    State(limiter): State<Limiter>,
    Extension(caller): Extension<Caller>,
) -> Result<Json<Value>, StatusCode> {
    let unavailable = |_| StatusCode::SERVICE_UNAVAILABLE;
    let usage = limiter.usage("monthly", caller.clone()).await.map_err(unavailable)?;
    let (last, this) = usage.previous_days.zip(usage.days).ok_or(StatusCode::NOT_FOUND)?;
    let daily = limiter.usage_by_day("monthly", caller, *last.start()..=*this.end());
    let days = daily.await.map_err(unavailable)?.days.into_iter();
    Ok(Json(days.map(|(day, used)| json!({ "day": day.to_string(), "used": used })).collect()))
}
