//! The settings as data, and their validation. Files and the typed builder both end here. Nothing
//! in here opens a store.

mod allowance;
mod case;
mod definition;
mod effective;
mod error;
pub(crate) mod file;
mod key;
mod settings;
mod validate;
mod validate_billing;
mod validate_matching;
mod validate_policy;

pub(crate) use allowance::StoredAllowance;
pub use allowance::{Allowance, Overrides};
pub use case::Case;
pub use definition::{Mode, Policy};
pub use error::ConfigError;
pub(crate) use error::{Place, Step};
pub use key::{Condition, Key, Missing, Source};
pub(crate) use key::{PLAN, as_read, ranges_in};
pub use settings::{ClientIp, Exemption, Settings, StoreFile};
pub(crate) use validate::MAX_POLICIES;
