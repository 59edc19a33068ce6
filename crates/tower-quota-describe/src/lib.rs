//! What policies do, in words and as JSON. The `tower-quota` command prints these, and a service can show the
//! same on its own admin pages. Nothing here opens a store.
//!
//! ```
//! use tower_quota::{Format, Settings};
//!
//! let file = |limit| format!(r#"{{ "policy": {{ "name": "api", "limit": "{limit}" }} }}"#);
//! let old = Settings::check_text(&file("100/min"), Format::Json, |_| None)?;
//! let new = Settings::check_text(&file("10/min"), Format::Json, |_| None)?;
//!
//! assert!(tower_quota_describe::warnings(&new).is_empty());
//! assert!(tower_quota_describe::changes(&old, &new)[0].is_breaking);
//! # Ok::<(), tower_quota::ConfigError>(())
//! ```
#![forbid(unsafe_code)]

mod diff;
mod headers;
mod openapi;
mod page;
mod policy;
mod reach;
mod resets;
mod standing;
#[doc(hidden)]
pub mod text;
mod traps;
#[doc(hidden)]
pub mod words;

pub use diff::{Change, changes};
pub use openapi::openapi;
pub use page::markdown;
pub use policy::{exemption, policy};
pub use standing::{caller_json, order, order_json, short_limit, usage, usage_json};
pub use traps::warnings;
