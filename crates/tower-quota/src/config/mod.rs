//! The settings as data, and their validation. Files and the typed builder both end here. Nothing
//! in here opens a store.

mod allowance;
mod aspect;
mod blocks;
mod bytes;
mod case;
mod definition;
mod effective;
mod error;
pub(crate) mod file;
mod jwt;
mod key;
mod kind;
mod lifetime;
mod mode;
mod policy;
mod read_when;
mod redis;
mod requests;
mod secret;
mod settings;
mod table;
mod validate;
mod validate_billing;
mod validate_exemption;
mod validate_matching;
mod validate_policy;
mod values;
mod version;
mod when;

pub(crate) use allowance::StoredAllowance;
pub use allowance::{Allowance, Overrides};
pub use aspect::{FileAspect, PolicyAspect};
pub use bytes::CountBytes;
pub use case::Case;
pub use definition::Policy;
pub use mode::Mode;
pub use error::ConfigError;
pub(crate) use error::{Place, Step};
pub use jwt::Jwt;
pub use key::{Key, Missing, Source};
pub(crate) use key::{PLAN, as_read};
pub use requests::{ClientIp, Exemption};
pub use secret::Secret;
pub use settings::{Settings, StoreFile};
pub use when::{Condition, When, Wildcard};
