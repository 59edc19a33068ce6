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
mod answer;
mod calendar;
mod change;
mod charge;
mod clock;
#[cfg(feature = "conformance")]
pub mod conformance;
mod cost;
mod key;
pub mod ledger;
mod limit;
mod memory;
mod offences;
mod orders;
mod overload;
mod priority;
mod random;
mod records;
mod rule;
mod state;
mod store;
mod sync;
mod tally;
#[cfg(feature = "metrics")]
mod telemetry;
mod tiered;
mod time;

pub use answer::{Answer, BoxFuture, Reply, StoreError};
pub use calendar::{BillingDate, Day, InvalidDay, TimeZone, UnknownTimeZone, Window};
pub use change::{Adjust, End};
pub use charge::{Charge, GrantEnd, Outcome, Receipt, Standing, Verdict};
pub use clock::{Clock, ManualClock, SystemClock};
pub use cost::Cost;
pub use key::{KeyHash, KeyPart};
pub use limit::{Limit, LimitError, MAX_COUNT, Period, parse_count, parse_duration};
pub use memory::MemoryStore;
pub use offences::Offences;
pub use orders::{Orders, Record};
pub use priority::Priority;
pub use records::{MemoryRecords, Records};
pub use rule::{Algorithm, DEFAULT_MAX_KEYS, OnFailure, Rule, queue_time, refusing};
pub use state::{State, Step};
pub use store::{Counters, Store};
pub use tally::{Seen, Tally};
pub use tiered::Tiered;
pub use time::{Micros, Now};

/// What tower-quota's other crates need. It can change in any release.
#[doc(hidden)]
pub mod internal {
    pub use crate::algorithm::{Counter, Terms};
    pub use crate::memory::Saved;
    pub use crate::orders::{MAX_ORDERS, ORDERS};
    pub use crate::random::random;
    pub use crate::store::rehashed;
    pub use crate::time::QUARTER_HOUR;

    pub mod overload {
        pub use crate::overload::*;
    }

    #[cfg(feature = "metrics")]
    pub mod telemetry {
        pub use crate::telemetry::*;
    }
}
