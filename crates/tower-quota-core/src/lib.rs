//! The engine of tower-quota: limits, algorithms, the clock, the [`Store`] trait and the
//! [`MemoryStore`]. It knows nothing of HTTP.
//!
//! Services use it through the `tower-quota` crate. Depend on it directly to write a store.
//!
//! ```
//! use tower_quota_core::{Algorithm, Charge, KeyPart, MemoryStore, Rule, Store};
//!
//! let store = MemoryStore::new();
//! let account = store.open(Rule::new("jobs", Algorithm::TokenBucket));
//! let partition = store.partition(&[KeyPart::from("alice")]);
//! let charge = Charge::new(account, partition, "1/hour".parse()?, 1);
//!
//! let admitted = || {
//!     let decided = store.admit(vec![charge.clone()]).ready().expect("nothing queues");
//!     !decided[0].refuses()
//! };
//! assert!(admitted());
//! assert!(!admitted());
//! # Ok::<(), tower_quota_core::LimitError>(())
//! ```
#![forbid(unsafe_code)]
#![cfg_attr(docsrs, feature(doc_cfg))]

mod algorithm;
mod charge;
mod clock;
mod cost;
mod key;
mod limit;
mod memory;
mod rule;
mod store;
mod time;

pub use charge::{Charge, Outcome, Receipt, Verdict};
pub use clock::{Clock, ManualClock, SystemClock};
pub use cost::Cost;
pub use key::{KeyPart, Partition};
pub use limit::{Limit, LimitError, MAX_COUNT, Period, parse_count, parse_duration};
pub use memory::MemoryStore;
pub use rule::{Account, Algorithm, DEFAULT_MAX_KEYS, OnFailure, Rule};
pub use store::{Answer, BoxFuture, Store, StoreError};
pub use time::{Micros, Now};
