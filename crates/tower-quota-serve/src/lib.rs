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
//! [`OPENAPI`] describes the endpoints. They are bare hyper around
//! [`Limiter::admit`](tower_quota::Limiter::admit) and [`check_all`](tower_quota::Limiter::check_all).
//!
//! # Who gets in
//!
//! Callers are trusted to say who a request is from, so whoever can reach the service can spend any caller's
//! quota. Any address but loopback needs a [token](Builder::token), and with no token `Host` has to be an IP
//! address or `localhost`. `/v1` takes only JSON and answers no preflight, so a web page cannot use it. It speaks
//! plain HTTP, so keep it on a private network.
//!
//! # Permits
//!
//! Only the instance that gave a permit knows it, and another answers 404, so each app talks to one instance. A
//! permit that is neither settled nor renewed [in time](Builder::permit_timeout) ends as a hang-up: its charges
//! stay and its slots are freed.
//!
//! # Limits
//!
//! | What | At most | Beyond that |
//! |---|---|---|
//! | A head | 64 KiB and 100 lines | 431 |
//! | A connection that is idle, or slow with a head or an answer | 30 to 35 s | The connection closes |
//! | A body | 128 KiB and 10 s | 413, 408 |
//! | Entries in an object or a list | 256 | 400 |
//! | Connections | 10,000, if `ulimit -n` allows | 503 |
//! | Open permits | 100,000 | A refusal with 503 |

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
