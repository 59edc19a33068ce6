//! A [`Limiter`](tower_quota::Limiter)'s decisions over HTTP, for apps in any language and for proxies. This is
//! what `tower-quota serve` runs; use it yourself for a store or a hook of your own.
//!
//! ```no_run
//! use tower_quota::{Limiter, Policies};
//! use tower_quota_serve::Server;
//!
//! # async fn run(stop: impl Future<Output = ()>) -> Result<(), Box<dyn std::error::Error>> {
//! let limiter = Limiter::new(Policies::from_file("policies.toml")?);
//! let server = Server::builder(&limiter).bind("127.0.0.1:8429".parse()?).await?;
//! server.run(stop).await?;
//! # Ok(())
//! # }
//! ```
//!
//! [`OPENAPI`] describes the endpoints and their limits. Callers are trusted to say who a request is from, so
//! any address but loopback needs a [token](Builder::token).

#![forbid(unsafe_code)]

mod access;
mod admit;
mod builder;
mod check;
mod connection;
mod decision;
mod described;
mod ending;
mod failure;
mod fields;
mod fitness;
mod forward_auth;
mod permits;
mod routes;
mod server;
mod stream;

pub use builder::{BuildError, Builder};
pub use fitness::check_settings;
pub use server::Server;

/// The OpenAPI document, which is also served at `/v1/openapi.json`.
pub const OPENAPI: &str = include_str!("../openapi.json");

type Response = http::Response<http_body_util::Full<bytes::Bytes>>;

const JSON: http::HeaderValue = http::HeaderValue::from_static("application/json");

fn content(content_type: http::HeaderValue, body: impl Into<bytes::Bytes>) -> Response {
    let mut response = Response::new(body.into().into());
    response.headers_mut().insert(http::header::CONTENT_TYPE, content_type);
    response
}
