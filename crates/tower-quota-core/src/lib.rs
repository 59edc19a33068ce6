//! The engine of tower-quota: limits, algorithms, the clock, the [`Store`] interface and the
//! [`MemoryStore`]. It knows nothing of HTTP.
//!
//! Services use it through the `tower-quota` crate. Depend on it directly to write a store.
//!
//! ```
//! use tower_quota_core::{Algorithm, Charge, MemoryStore, Rule, Store};
//!
//! let counters = MemoryStore::new().open(&[Rule::new("jobs", Algorithm::TokenBucket)]);
//! let charge = Charge::new(0, counters.hash(&["alice".into()]), "1/hour".parse()?, 1);
//!
//! let verdict = || counters.admit(&[charge]).ready().unwrap().unwrap()[0].verdict;
//! assert!(!verdict().is_refusal());
//! assert!(verdict().is_refusal());
//! # Ok::<(), tower_quota_core::LimitError>(())
//! ```
#![forbid(unsafe_code)]
#![cfg_attr(docsrs, feature(doc_cfg))]

mod algorithm;
mod calendar;
mod charge;
mod clock;
#[cfg(feature = "conformance")]
pub mod conformance;
mod cost;
mod key;
pub mod ledger;
mod limit;
mod memory;
pub mod overload;
mod priority;
mod records;
mod rule;
mod state;
mod store;
mod tiered;
mod time;

pub use algorithm::{Meter, Tally, Terms};
pub use calendar::{Day, InvalidDay, TimeZone, UnknownTimeZone, Window};
pub use charge::{Charge, GrantEnd, Outcome, Receipt, Standing, Verdict, queue_time, refusing};
pub use clock::{Clock, ManualClock, SystemClock};
pub use cost::Cost;
pub use key::{KeyHash, KeyPart};
pub use limit::{Limit, LimitError, MAX_COUNT, Period, parse_count, parse_duration};
pub use memory::{MemoryStore, Saved};
pub use priority::Priority;
pub use records::{MAX_ORDERS, MemoryRecords, ORDERS, Orders, Record, Records};
pub use rule::{Algorithm, DEFAULT_MAX_KEYS, OnFailure, Rule};
pub use state::{State, Step};
pub use store::{Adjust, Answer, BoxFuture, Counters, End, Reply, Store, StoreError};
pub use tiered::{Seen, Tiered};
pub use time::{Micros, Now};

/// Locks a mutex whose contents a panic cannot leave half-changed.
fn lock<T>(mutex: &memory::Mutex<T>) -> memory::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
