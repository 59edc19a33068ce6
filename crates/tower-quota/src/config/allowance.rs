//! What a plan or an override gives a caller.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};
use tower_quota_core::{Limit, LimitError};

/// What a plan or an override gives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Allowance {
    /// This limit instead of the policy's.
    Limited(Limit),
    /// The policy never refuses, and counts only if it has `meter`.
    Unlimited,
    /// The policy refuses for good, with 403 and the reason `blocked`.
    Blocked,
}

impl Allowance {
    /// The limit, if there is one.
    pub fn limit(self) -> Option<Limit> {
        match self {
            Self::Limited(limit) => Some(limit),
            Self::Unlimited | Self::Blocked => None,
        }
    }
}

/// An allowance as a store keeps it.
#[derive(Serialize, Deserialize)]
pub(crate) struct StoredAllowance {
    burst: Option<u64>,
    limit: String,
}

impl StoredAllowance {
    pub(crate) fn of(allowance: Allowance) -> Self {
        let limit = allowance.limit().filter(|limit| limit.burst() != limit.count());
        Self { burst: limit.map(|limit| limit.burst()), limit: allowance.to_string() }
    }

    pub(crate) fn read(self) -> Option<Allowance> {
        match (self.limit.parse().ok()?, self.burst) {
            (Allowance::Limited(limit), Some(burst)) => {
                limit.with_burst(burst).ok().map(Allowance::from)
            }
            (allowance, _) => Some(allowance),
        }
    }
}

/// Reads a limit, `unlimited` or `blocked`.
impl std::str::FromStr for Allowance {
    type Err = LimitError;

    fn from_str(text: &str) -> Result<Self, LimitError> {
        match &*text.trim().to_ascii_lowercase() {
            "unlimited" => Ok(Self::Unlimited),
            "blocked" => Ok(Self::Blocked),
            _ => text.parse().map(Self::Limited),
        }
    }
}

/// Writes what `FromStr` reads, which leaves out a burst.
impl fmt::Display for Allowance {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Limited(limit) => limit.fmt(f),
            Self::Unlimited => f.write_str("unlimited"),
            Self::Blocked => f.write_str("blocked"),
        }
    }
}

impl From<Limit> for Allowance {
    fn from(limit: Limit) -> Self {
        if limit.is_blocked() { Self::Blocked } else { Self::Limited(limit) }
    }
}

/// Allowances by the value of a one-part key. `Debug` hides the values, which may be API keys.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Overrides(pub BTreeMap<String, Allowance>);

impl Extend<(String, Allowance)> for Overrides {
    fn extend<I: IntoIterator<Item = (String, Allowance)>>(&mut self, overrides: I) {
        self.0.extend(overrides);
    }
}

impl fmt::Debug for Overrides {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.0.values()).finish()
    }
}
