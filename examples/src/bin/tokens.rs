//! A token budget whose real price is known only after the response.
//!
//!     cargo run -p examples --bin tokens
//!     curl -i 'http://127.0.0.1:3000/complete?words=30'
//!     curl -i 'http://127.0.0.1:3000/stream?words=900'

use std::convert::Infallible;
use std::net::SocketAddr;

use axum::body::Body;
use axum::extract::Query;
use axum::response::IntoResponse;
use axum::routing::get;
use axum::{Extension, Router};
use futures_util::stream;
use serde::Deserialize;
use tower_quota::{Cost, Policies, RateLimitLayer, RunningCost};

#[derive(Deserialize)]
struct Prompt {
    words: u16,
}

#[tokio::main]
async fn main() -> Result<(), examples::Error> {
    let policies = Policies::from_file(examples::policy_file("tokens.toml"))?;
    let app = Router::new()
        .route("/complete", get(complete))
        .route("/stream", get(streamed))
        .layer(RateLimitLayer::new(policies));

    let service = app.into_make_service_with_connect_info::<SocketAddr>();
    Ok(axum::serve(examples::listen().await?, service)
        .with_graceful_shutdown(examples::stop())
        .await?)
}

async fn complete(Query(prompt): Query<Prompt>) -> impl IntoResponse {
    (Extension(Cost::new("tokens", prompt.words.into())), "word ".repeat(prompt.words.into()))
}

/// A client that hangs up half-way pays for the words made until then.
async fn streamed(Query(prompt): Query<Prompt>) -> impl IntoResponse {
    let total = RunningCost::new(Cost::new("tokens", 0));
    let meter = total.clone();
    let words = (0..prompt.words).map(move |_| {
        meter.add("tokens", 1);
        Ok::<_, Infallible>("word ")
    });
    (Extension(total), Body::from_stream(stream::iter(words)))
}
