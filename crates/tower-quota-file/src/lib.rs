//! The [`Store`](tower_quota_core::Store) for one machine: it decides in memory, and a thread saves
//! spending, blocks and usage to a SQLite file.
//!
//! A service gets it by turning on `tower-quota`'s `file` feature and adding `file = "quota.db"`
//! under `[store]` in its policy file.
#![forbid(unsafe_code)]

mod backup;
mod batch;
mod clock;
mod database;
mod draft;
mod error;
mod ledger;
mod locks;
mod months;
mod place;
mod records;
mod saver;
mod store;
mod visit;

pub use error::FileError;
pub use store::FileStore;

/// Locks a mutex whose contents a panic cannot leave half-changed.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
