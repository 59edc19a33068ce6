//! Writing the fields.

use std::cell::Cell;
use std::cmp::{Ordering, Reverse};

use http::{HeaderMap, HeaderName, HeaderValue};

use crate::dialect::{Dialect, Dialects};
use crate::names::{DRAFT_6, RATELIMIT, RATELIMIT_POLICY, X_RATELIMIT};

/// The unit that is assumed when a policy names none.
pub const REQUESTS: &str = "requests";
/// The unit of a concurrency policy.
pub const CONCURRENT_REQUESTS: &str = "concurrent-requests";

/// The largest integer that a structured field can hold.
const MAX_INTEGER: u64 = 999_999_999_999_999;

/// What a response says of one policy.
///
/// `name` and `unit` are written between quotes as they are, so they hold only letters, digits,
/// `.`, `_` and `-`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Quota<'a> {
    /// The policy's name.
    pub name: &'a str,
    /// What is counted.
    pub unit: &'a str,
    /// The count of the caller's limit.
    pub limit: u64,
    /// The limit's period in seconds. A concurrency policy has none.
    pub window: Option<u32>,
    /// Whole units that can be spent now.
    pub remaining: u64,
    /// The seconds over which to spread them or, if they are too few, until there are enough.
    pub reset: u64,
    /// What this request cost.
    pub cost: u64,
}

impl Quota<'_> {
    /// Tightest first: fewest further requests like this one, then the longest reset.
    #[inline]
    fn tightness(&self, other: &Self) -> Ordering {
        let key = |quota: &Self| {
            let further = match quota.cost {
                0 if quota.remaining > 0 => u64::MAX,
                0 | 1 => quota.remaining,
                cost => quota.remaining / cost,
            };
            (further, Reverse(quota.reset))
        };
        key(self).cmp(&key(other))
    }
}

impl Dialects {
    /// Adds the fields for `quotas`, given in file order and left tightest first.
    ///
    /// `policy` is [`Dialects::policy_field`] of the same quotas, if the caller has kept it.
    /// `unix_time` is asked for, in seconds, only where a dialect needs it. Lists that are already
    /// there are added to. Fields with one value cannot be, and are left as they are.
    #[inline]
    pub fn write(
        self,
        headers: &mut HeaderMap,
        quotas: &mut [Quota<'_>],
        policy: Option<HeaderValue>,
        unix_time: impl FnOnce() -> u64,
    ) {
        if quotas.is_empty() {
            return;
        }
        let policy = policy.or_else(|| self.policy_field(quotas));
        quotas.sort_by(Quota::tightness);
        let tightest = &quotas[0];
        let reset = if tightest.window.is_some() { tightest.reset } else { tightest.reset.max(1) };
        match self.draft {
            None => {}
            Some(Dialect::Draft6) => {
                let written = write_three(headers, DRAFT_6, tightest, reset);
                append(headers, RATELIMIT_POLICY, draft_6_policy(tightest).filter(|_| written));
            }
            Some(draft) => {
                append(
                    headers,
                    RATELIMIT,
                    list(quotas, |text, quota| standing(text, quota, draft)),
                );
                append(headers, RATELIMIT_POLICY, policy);
            }
        }
        if self.x_ratelimit {
            write_three(headers, X_RATELIMIT, tightest, unix_time().saturating_add(reset));
        }
    }

    /// The `RateLimit-Policy` of drafts 11 and 12, which depends on names, units and limits alone.
    pub fn policy_field(self, quotas: &[Quota<'_>]) -> Option<HeaderValue> {
        self.draft.filter(|&draft| draft != Dialect::Draft6)?;
        list(quotas, |text, quota| {
            parameter(text, b";q=", quota.limit);
            if let Some(window) = quota.window {
                parameter(text, b";w=", window.into());
            }
            if quota.unit != REQUESTS {
                text.extend_from_slice(b";qu=");
                quoted(text, quota.unit);
            }
        })
    }
}

#[inline]
fn standing(text: &mut Vec<u8>, quota: &Quota<'_>, draft: Dialect) {
    let twelve = draft == Dialect::Draft12;
    parameter(text, if twelve { b";a=" } else { b";r=" }, quota.remaining);
    if quota.window.is_some() {
        parameter(text, if twelve { b";w=" } else { b";t=" }, quota.reset);
    }
    if twelve && quota.cost != 1 {
        parameter(text, b";c=", quota.cost);
    }
}

fn draft_6_policy(quota: &Quota<'_>) -> Option<HeaderValue> {
    HeaderValue::try_from(format!("{};w={}", quota.limit, quota.window?)).ok()
}

/// Returns false, having written nothing, if an inner layer or an upstream has written these.
fn write_three(
    headers: &mut HeaderMap,
    names: [HeaderName; 3],
    quota: &Quota<'_>,
    reset: u64,
) -> bool {
    if names.iter().any(|name| headers.contains_key(name)) {
        return false;
    }
    for (name, value) in names.into_iter().zip([quota.limit, quota.remaining, reset]) {
        append(headers, name, Some(value.into()));
    }
    true
}

#[inline]
fn append(headers: &mut HeaderMap, name: HeaderName, value: Option<HeaderValue>) {
    if let Some(value) = value {
        // A map that an upstream has filled to its limit loses the field; `append` would panic.
        let _ = headers.try_append(name, value);
    }
}

#[inline]
fn list(
    quotas: &[Quota<'_>],
    parameters: impl Fn(&mut Vec<u8>, &Quota<'_>),
) -> Option<HeaderValue> {
    thread_local! {
        /// Reused, so that a field of any length costs the one allocation of its value.
        static TEXT: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
    }
    let mut text = TEXT.take();
    text.clear();
    for quota in quotas {
        if !text.is_empty() {
            text.extend_from_slice(b", ");
        }
        quoted(&mut text, quota.name);
        parameters(&mut text, quota);
    }
    let value = HeaderValue::from_bytes(&text).ok();
    TEXT.set(text);
    value
}

#[inline]
fn quoted(text: &mut Vec<u8>, word: &str) {
    text.push(b'"');
    text.extend_from_slice(word.as_bytes());
    text.push(b'"');
}

#[inline]
fn parameter(text: &mut Vec<u8>, name: &[u8; 3], value: u64) {
    text.extend_from_slice(name);
    text.extend_from_slice(itoa::Buffer::new().format(value.min(MAX_INTEGER)).as_bytes());
}
