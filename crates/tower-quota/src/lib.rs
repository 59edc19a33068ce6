//! Rate limiting for Tower and Axum: layered, named policies from a file, and refusals that tell
//! a client why and for how long.
//!
//! ```
//! # #[cfg(all(feature = "axum", feature = "toml"))] {
//! use axum::{Router, routing::get};
//! use tower_quota::{Policies, RateLimitLayer};
//!
//! let policies: Policies = r#"
//!     [[policy]]
//!     name = "per-ip"
//!     limit = "100/min"
//! "#.parse()?;
//! let app: Router = Router::new()
//!     .route("/", get(|| async { "hello" }))
//!     .layer(RateLimitLayer::new(policies));
//!
//! // A policy keyed by address needs the peer's address.
//! let service = app.into_make_service_with_connect_info::<std::net::SocketAddr>();
//! # }
//! # Ok::<(), tower_quota::ConfigError>(())
//! ```
//!
//! Start at [`Policies`] and [`RateLimitLayer`]. [`Limiter`] is the handle for reloading and for
//! checks inside handlers.
//!
//! | Feature | Default | Adds |
//! |---|---|---|
//! | `axum` | yes | `ConnectInfo`, matched routes, `IntoResponse` for [`Refusal`] |
//! | `toml` | yes | TOML policy files. JSON needs no feature |
//! | `yaml` | no | YAML policy files |
//! | `redis` | no | `[store.redis]`: one limit across many processes |
//! | `file` | no | `store.file`: spending that outlives a restart, with no Redis |
//! | `timezones` | no | A copy of the time zone database, for a machine that has none |
//! | `watch` | no | `Limiter::watch` |
//! | `metrics` | no | Counters and gauges through the `metrics` crate |
//! | `jwt` | no | `[jwt]`: identities from the claims of verified bearer tokens |
//! | `tonic` | no | tonic's peer address, and `tonic::Status` from a [`Refusal`] |
//!
//! It needs Rust 1.88. Because of their dependencies, `yaml` and `file` need 1.89, and `watch` 1.91.
#![forbid(unsafe_code)]
#![cfg_attr(docsrs, feature(doc_cfg))]

mod config;
mod events;
mod extension;
mod jwt;
mod limiter;
mod matching;
mod middleware;
mod observer;
mod orders;
mod policies;
mod response;
mod shedding;
mod stream;
mod support;
mod syntax;
mod telemetry;
mod usage;

/// What it takes to write a [`Store`] or a [`Clock`] of your own.
pub mod store {
    pub use tower_quota_core::{
        Adjust, Answer, BillingDate, BoxFuture, Charge, Counters, End, GrantEnd, KeyHash, KeyPart,
        MemoryRecords, Micros, Now, Offences, Orders, Outcome, Receipt, Record, Records, Reply,
        Rule, Seen, Standing, State, Step, StoreError, Tally, Verdict, Window, ledger, queue_time,
        refusing,
    };
}

/// What tower-quota's other crates need. It can change in any release.
#[doc(hidden)]
pub mod internal {
    pub use crate::config::file::read_file_as_if_in;
    pub use crate::config::{FileAspect, PolicyAspect};
    pub use crate::matching::fingerprint_in;
    pub use crate::syntax::guard::{is_fixed_host, is_strong_token};
    pub use crate::syntax::word::same as is_same_name;
}

pub use config::file::Format;
pub use config::{
    Allowance, Case, ClientIp, Condition, ConfigError, CountBytes, Exemption, Jwt, Key, Missing,
    Mode, Overrides, Policy, Secret, Settings, Source, StoreFile, When, Wildcard,
};
pub use events::{Event, EventKind};
pub use extension::{Decision, Identity, PublicPath, Standing};
pub use jwt::TokenError;
#[cfg(feature = "watch")]
pub use limiter::Watch;
pub use limiter::{ClientAddress, Limiter, LimiterBuilder, LimiterError, Permit, SocketPermit};
pub use matching::{Caller, Explanation, Fault, Label, NoSuchPolicy, ObservedCaller, Skip};
pub use middleware::{
    CountBytesLayer, CountBytesService, CountedBody, RateLimit, RateLimitLayer, ResponseBody,
    ResponseFuture,
};
pub use observer::{Observation, Observed, Observer};
pub use orders::{Order, OrderKind};
pub use policies::Policies;
pub use response::Refusal;
pub use stream::RunningCost;
pub use support::{Cursor, DailyUsage, LimitSource, Noted, Page, Usage};
pub use tower_quota_core::{
    Algorithm, Clock, Cost, Day, InvalidDay, Limit, LimitError, ManualClock, MemoryStore,
    OnFailure, Period, Priority, Store, SystemClock, TimeZone, UnknownTimeZone,
};
#[cfg(feature = "file")]
pub use tower_quota_file::{FileError, FileStore};
#[cfg(feature = "redis")]
pub use tower_quota_redis::{RedisConfig, RedisConfigError, RedisStore, RedisTls};
pub use tower_quota_wire::{Dialect, Problem};
pub use usage::UsageWarning;

/// Locks a mutex whose contents a panic cannot leave half-changed.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
