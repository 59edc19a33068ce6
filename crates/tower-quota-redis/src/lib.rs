//! The [`Store`](tower_quota_core::Store) for Redis and Valkey: standalone, Sentinel and Cluster.
//!
//! A service gets it by turning on `tower-quota`'s `redis` feature and adding `[store.redis]` to
//! its policy file. Use this crate directly to share a client's budget.
//!
//! ```
//! use tower_quota_redis::{RedisConfig, RedisStore};
//!
//! let config = RedisConfig::url("redis://:secret@127.0.0.1:6379")?.with_prefix("shop")?;
//! assert!(!format!("{config:?}").contains("secret"));
//!
//! // This does not connect, so a server can start while Redis is down.
//! let store = RedisStore::new(config);
//! # Ok::<(), tower_quota_redis::RedisConfigError>(())
//! ```
#![forbid(unsafe_code)]

mod admit;
mod answers;
mod backlog;
mod config;
mod discover;
mod driver;
mod exit;
mod health;
mod holds;
mod job;
mod keys;
mod lane;
mod ledger;
mod link;
mod node;
mod packing;
mod probe;
mod protocol;
mod records;
mod remembered;
mod routes;
mod script;
mod sets;
mod store;
mod telemetry;
mod tls;

pub use config::{RedisConfig, RedisConfigError};
pub use store::RedisStore;
pub use tls::RedisTls;

/// What tower-quota's own tests need. It can change in any release.
#[doc(hidden)]
pub mod internal {
    pub use crate::store::simulated;
}

/// Locks a mutex whose contents a panic cannot leave half-changed.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
