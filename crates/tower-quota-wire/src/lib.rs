//! What a rate limiter and its clients say to each other: the `RateLimit` headers, `Retry-After`
//! and the problem body.
//!
//! ```
//! use tower_quota_wire::{Dialects, Quota};
//!
//! let quota = Quota { name: "per-ip", unit: "requests", limit: 300, window: Some(60), remaining: 49, reset: 10, cost: 1 };
//! let mut headers = http::HeaderMap::new();
//! Dialects::default().write(&mut headers, &mut [quota], None, || 0);
//! assert_eq!(headers["ratelimit"], r#""per-ip";r=49;t=10"#);
//! assert_eq!(headers["ratelimit-policy"], r#""per-ip";q=300;w=60"#);
//! ```
//!
//! The `read` feature adds `Reader`, which reads these and other APIs' dialects.
#![forbid(unsafe_code)]
#![cfg_attr(docsrs, feature(doc_cfg))]

mod dialect;
mod grpc;
mod grpc_ending;
pub mod names;
mod problem;
#[cfg(feature = "read")]
mod read;
mod write;

pub use dialect::{Dialect, DialectConflict, Dialects};
pub use grpc::{Grpc, effective_status};
pub use grpc_ending::GrpcEnding;
pub use problem::{PROBLEM_JSON, Problem, ProblemHead, QUOTA_EXCEEDED, REDUCED_CAPACITY};
#[cfg(feature = "read")]
pub use read::{
    Fields, Pushback, QuotaShape, Reach, Reader, RefusalShape, Reported, Signal, Vendor,
};
pub use write::{CONCURRENT_REQUESTS, CONTENT_BYTES, Quota, REQUESTS};
