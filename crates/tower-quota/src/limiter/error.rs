use tower_quota_core::{Day, StoreError};

use crate::config::ConfigError;
use crate::matching::{Fault, NoSuchPolicy};

/// Why a [`Limiter`](crate::Limiter) could not do what the app asked.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum LimiterError {
    /// No policy has this name.
    #[error(transparent)]
    UnknownPolicy(#[from] NoSuchPolicy),
    /// A reload would drop a policy that a layer mounts with `only` or that a handler checks, or give it a
    /// key that the handler's callers do not fit.
    #[error(
        "the app names the policy {0:?} in `only` or in a check, so keep that name, and a key that its callers fit; \
         to turn the policy off, set mode = \"off\""
    )]
    PolicyInUse(String),
    /// A reload would change where spending is kept.
    #[error(
        "a change to `store.file`, or to `store.redis` other than `on_failure`, needs a restart"
    )]
    StoreChanged,
    /// The policies do not meet what [`Limiter::require`](crate::Limiter::require) was given. The text says why.
    #[error("{0}")]
    Unfit(String),
    /// `only` was given no name, so its layer would do nothing.
    #[error("`only` needs the name of at least one policy")]
    EmptySubset,
    /// `only` was given a manual policy, which no layer charges.
    #[error("the policy {0:?} is manual, so `only` cannot use it")]
    ManualInSubset(String),
    /// The caller does not fit the policy.
    #[error("{0}")]
    Caller(Fault),
    /// The values that a person has given name no caller. The text says why.
    #[error("{0}")]
    Values(String),
    /// The order makes no sense under this policy. The text says why.
    #[error("{0}")]
    Order(String),
    /// The store keeps no list of this policy's callers.
    #[error("the callers of {0:?} are not listed; give the policy `label` or `meter`")]
    NotListed(String),
    /// The ledger has no usage of this policy.
    #[error("{0:?} has no usage by day; give the policy `meter = true`")]
    NotMetered(String),
    /// The first of two dates is after the last.
    #[error("the first day, {0}, is after the last, {1}")]
    Dates(Day, Day),
    /// The text is not that of a [`Cursor`](crate::Cursor).
    #[error("this is not a cursor that a page has given")]
    Cursor,
    /// The hook for events has had five seconds, and this many are still waiting.
    #[error("{0} events are still waiting for the `on_event` hook after five seconds")]
    HookTooSlow(u64),
    /// The store could not be reached or written.
    #[error(transparent)]
    Store(#[from] StoreError),
    /// The watched file does not load.
    #[error(transparent)]
    Config(#[from] ConfigError),
    /// The file cannot be watched.
    #[error("cannot watch the policy file: {0}")]
    Watch(#[source] std::io::Error),
}
