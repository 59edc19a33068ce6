//! What a rate limiter and its clients say to each other: the `RateLimit` fields, `Retry-After`
//! and the problem body.
//!
//! ```
//! use tower_quota_wire::{Dialects, Quota};
//!
//! let quota = Quota { name: "per-ip", unit: "requests", limit: 300, window: Some(60), remaining: 49, reset: 10, cost: 1 };
//! let mut headers = http::HeaderMap::new();
//! Dialects::default().write(&mut headers, [quota].into_iter(), Default::default(), || 0);
//! assert_eq!(headers["ratelimit"], r#""per-ip";r=49;t=10"#);
//! assert_eq!(headers["ratelimit-policy"], r#""per-ip";q=300;w=60"#);
//! ```
#![forbid(unsafe_code)]

mod dialect;
mod grpc;
pub mod names;
mod problem;
mod write;

pub use dialect::{Dialect, DialectConflict, Dialects};
pub use grpc::{Grpc, effective_status};
pub use problem::{PROBLEM_JSON, Problem, QUOTA_EXCEEDED};
pub use write::{CONCURRENT_REQUESTS, Quota, REQUESTS, Rendered};
