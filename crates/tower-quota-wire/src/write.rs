//! Writing the fields.

use std::cell::RefCell;
use std::cmp::Reverse;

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

/// Lower is tighter: fewest further requests like this one, then the longest reset.
type Tightness = (u64, Reverse<u64>);

impl Quota<'_> {
    #[inline]
    fn tightness(&self) -> Tightness {
        let further = match self.cost {
            0 if self.remaining > 0 => u64::MAX,
            0 | 1 => self.remaining,
            cost => self.remaining / cost,
        };
        (further, Reverse(self.reset))
    }
}

/// The two lists of drafts 11 and 12, where the caller has kept them from an equal response.
#[derive(Clone, Copy, Debug, Default)]
pub struct Rendered<'a> {
    /// From [`Dialects::standings_field`].
    pub standings: Option<&'a HeaderValue>,
    /// From [`Dialects::policy_field`].
    pub policy: Option<&'a HeaderValue>,
}

impl Dialects {
    /// Adds the fields for `quotas`, which are in file order.
    ///
    /// `unix_time` is asked for, in seconds, only where a dialect needs it. Lists that are already
    /// there are added to. Fields with one value cannot be, and are left as they are.
    #[inline(always)]
    pub fn write<'q>(
        self,
        headers: &mut HeaderMap,
        quotas: impl Iterator<Item = Quota<'q>> + Clone,
        rendered: Rendered<'_>,
        unix_time: impl FnOnce() -> u64,
    ) {
        // A map that an upstream has filled to its limit loses a field, where `append` would panic.
        if let Some(standings) =
            rendered.standings.cloned().or_else(|| self.standings_field(quotas.clone()))
        {
            let _ = headers.try_append(RATELIMIT, standings);
            if let Some(policy) =
                rendered.policy.cloned().or_else(|| self.policy_field(quotas.clone()))
            {
                let _ = headers.try_append(RATELIMIT_POLICY, policy);
            }
        }
        if (self.x_ratelimit || self.draft == Some(Dialect::Draft6))
            && let Some(tightest) = quotas.min_by_key(Quota::tightness)
        {
            self.write_tightest(headers, &tightest, unix_time);
        }
    }

    /// The `RateLimit` of drafts 11 and 12.
    #[inline]
    pub fn standings_field<'q>(
        self,
        quotas: impl Iterator<Item = Quota<'q>>,
    ) -> Option<HeaderValue> {
        standings(quotas, self.draft.filter(|&draft| draft != Dialect::Draft6)?)
    }

    fn write_tightest(
        self,
        headers: &mut HeaderMap,
        quota: &Quota<'_>,
        unix_time: impl FnOnce() -> u64,
    ) {
        let reset = if quota.window.is_some() { quota.reset } else { quota.reset.max(1) };
        if self.draft == Some(Dialect::Draft6)
            && write_three(headers, DRAFT_6, quota, reset)
            && let Some(policy) = draft_6_policy(quota)
        {
            let _ = headers.try_append(RATELIMIT_POLICY, policy);
        }
        if self.x_ratelimit {
            write_three(headers, X_RATELIMIT, quota, unix_time().saturating_add(reset));
        }
    }

    /// The `RateLimit-Policy` of drafts 11 and 12, which depends on names, units and limits alone.
    pub fn policy_field<'q>(self, quotas: impl Iterator<Item = Quota<'q>>) -> Option<HeaderValue> {
        self.draft.filter(|&draft| draft != Dialect::Draft6)?;
        let mut text = Vec::new();
        for quota in quotas {
            item(&mut text, quota.name);
            parameter(&mut text, *b";q=", quota.limit);
            if let Some(window) = quota.window {
                parameter(&mut text, *b";w=", window.into());
            }
            if quota.unit != REQUESTS {
                text.extend([&b";qu=\""[..], quota.unit.as_bytes(), b"\""].concat());
            }
        }
        list(&text)
    }
}

/// Reused, so that a field of any length costs the one allocation of its value.
struct Scratch {
    text: Vec<u8>,
    items: Vec<(Tightness, usize, usize)>,
}

#[inline]
fn standings<'q>(quotas: impl Iterator<Item = Quota<'q>>, draft: Dialect) -> Option<HeaderValue> {
    thread_local! {
        static SCRATCH: RefCell<Scratch> = const { RefCell::new(Scratch { text: Vec::new(), items: Vec::new() }) };
    }
    let twelve = draft == Dialect::Draft12;
    SCRATCH.with_borrow_mut(|Scratch { text, items }| {
        text.clear();
        items.clear();
        for quota in quotas {
            let start = text.len();
            item(text, quota.name);
            parameter(text, if twelve { *b";a=" } else { *b";r=" }, quota.remaining);
            if quota.window.is_some() {
                parameter(text, if twelve { *b";w=" } else { *b";t=" }, quota.reset);
            }
            if twelve && quota.cost != 1 {
                parameter(text, *b";c=", quota.cost);
            }
            items.push((quota.tightness(), start, text.len()));
        }
        if items.is_sorted() {
            return list(text);
        }
        let sorted = text.len();
        items.sort_unstable();
        items.iter().for_each(|&(_, start, end)| text.extend_from_within(start..end));
        list(&text[sorted..])
    })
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
        let _ = headers.try_insert(name, value.into());
    }
    true
}

/// The value of a list whose every item has a separator before it. `None` if it has no item.
#[inline]
fn list(items: &[u8]) -> Option<HeaderValue> {
    HeaderValue::from_bytes(items.get(", ".len()..)?).ok()
}

#[inline(always)]
fn item(text: &mut Vec<u8>, name: &str) {
    text.extend_from_slice(b", \"");
    text.extend_from_slice(name.as_bytes());
    text.push(b'"');
}

#[inline(always)]
fn parameter(text: &mut Vec<u8>, name: [u8; 3], value: u64) {
    text.extend_from_slice(&name);
    text.extend_from_slice(itoa::Buffer::new().format(value.min(MAX_INTEGER)).as_bytes());
}
