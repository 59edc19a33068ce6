//! An admin API and page for a [`Limiter`](tower_quota::Limiter): who is refused and why, and the switches
//! for an incident.
//!
//! ```no_run
//! use axum::{Router, routing::get};
//! use tower_quota::{Policies, RateLimitLayer};
//! use tower_quota_admin::Admin;
//!
//! let layer = RateLimitLayer::new(Policies::from_file("policies.toml")?);
//! let token = std::env::var("ADMIN_TOKEN")?;
//! let admin = Admin::builder(&layer.limiter()).token(token).show(["tenant"]).build()?;
//!
//! let app: Router = Router::new()
//!     .route("/", get(async || "hello"))
//!     .layer(layer)
//!     // It comes after the layer, so that no limit or ban shuts out whoever is on call.
//!     .nest_service("/admin", admin);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! A listener of its own, on loopback or a private network, is safer than a public prefix: see [`Admin::serve`].
//! The page is at the mount's root, and the JSON is under `api/`, as [`OPENAPI`] describes it.
//!
//! # Who gets in
//!
//! Whoever may write can ban anyone and switch any policy off.
//!
//! | Risk | Guard |
//! |---|---|
//! | Left open | It cannot be built without a [token](Builder::token) or the app's own [check](Builder::check), and either can give a read-only role. Only the page's static files need neither |
//! | A request from another site | The API refuses another `Sec-Fetch-Site` or `Origin`. No GET changes anything, and a POST has to be JSON |
//! | DNS rebinding | `Host` has to be an IP address, `localhost` or [named](Builder::host) |
//! | A caller named `<script>` | Values stay text, under a Content Security Policy with no inline script and no other origin |
//! | An unexplained change | Each is logged at `INFO` with its author and peer, under the target `tower_quota::admin` |
//!
//! Wrong tokens are not rate-limited, so make the token [random](random_token). The page keeps it in the tab's
//! session storage until you sign out. Scripts of the same origin can read that, so in production give the page a
//! host or a listener of its own.
//!
//! # What it shows of a caller
//!
//! Addresses, routes, methods, the parts that a policy's `label` names and the identities given to
//! [`Builder::show`] appear as they are. They are kept only in this process's memory, and neither stored nor
//! logged, but for an order's labelled parts and the address or range of a ban everywhere. Any other value is a
//! fingerprint, which can be searched for and banned like a value. So a reader can test a guess at a value against
//! its fingerprint. A search sends its value in a POST's body, never in a URL.
//!
//! # Whose figures
//!
//! Standings, orders and usage come from the store, so with Redis they are the fleet's. Rates, the top callers
//! and the latest refusals are those of the instance that answers. Rates count every decision. The lists are
//! exact up to about 500 admissions and 500 refusals a second under each policy, and 256 callers a minute. Beyond
//! that they are estimated from a sample, in which a caller with 1% of the traffic is still found.
//!
//! # Limits
//!
//! | What | At most |
//! |---|---|
//! | A request's body | 16 KiB, within 10 seconds |
//! | Values that name a caller | 16, of 1,024 bytes each |
//! | A note | 500 characters |
//! | A page of orders | 500 |
//! | A page of usage | A 64th of the policy's callers, over 366 days |
//! | Top callers | 20 in each list |
//! | Latest refusals | 100 |
#![forbid(unsafe_code)]

mod access;
mod api;
mod builder;
mod failure;
mod names;
mod service;
mod statistics;

pub use access::{Access, random_token};
pub use builder::{BuildError, Builder};
pub use service::Admin;

/// The API's OpenAPI document, which is also served at `api/openapi.json`.
pub const OPENAPI: &str = include_str!("../openapi.json");

/// Locks a mutex whose contents a panic cannot leave half-changed.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
