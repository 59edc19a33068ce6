//! Writing the rate-limit headers.

use std::cmp::Reverse;
use std::time::Duration;

use http::{HeaderMap, HeaderName, HeaderValue};

use crate::dialect::{Dialect, Dialects};
use crate::names::{DRAFT_6, RATELIMIT, RATELIMIT_POLICY, RATELIMIT_WAIT, X_RATELIMIT};

/// The unit that is assumed when a policy names none.
pub const REQUESTS: &str = "requests";
/// The unit of a concurrency policy.
pub const CONCURRENT_REQUESTS: &str = "concurrent-requests";
/// The unit of a policy that counts the bytes of bodies.
pub const CONTENT_BYTES: &str = "content-bytes";

/// The largest integer that a structured field can hold.
const MAX_INTEGER: u64 = 999_999_999_999_999;

/// The most that an item takes beside its name and unit: punctuation and three integers.
const MAX_REST: usize = 58;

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
    /// The limit's period in seconds. A concurrency policy has none, and nor has a quota that never renews.
    pub window: Option<u32>,
    /// Whole units that can be spent now.
    pub remaining: u64,
    /// The seconds over which to spread them or, if they are too few, until there are enough.
    pub reset: u64,
    /// What this request cost.
    pub cost: u64,
}

impl Quota<'_> {
    /// Lower is tighter: fewest further requests like this one, then the longest reset.
    #[doc(hidden)]
    #[inline]
    pub fn tightness(&self) -> (u64, Reverse<u64>) {
        let further = match self.cost {
            0 if self.remaining > 0 => u64::MAX,
            0 | 1 => self.remaining,
            cost => self.remaining / cost,
        };
        (further, Reverse(self.reset))
    }
}

impl Dialects {
    /// The `RateLimit-Policy` of drafts 11 and 12 for `quotas`, which are in file order. It depends
    /// on their names, units and limits alone.
    pub fn policy_header(quotas: &[Quota<'_>]) -> Option<HeaderValue> {
        let terms = |list: &mut List<'_>, quota: &Quota<'_>| {
            list.number(b'q', quota.limit);
            if let Some(window) = quota.window {
                list.number(b'w', window.into());
            }
            if quota.unit != REQUESTS {
                for piece in [b";qu=\"", quota.unit.as_bytes(), b"\""] {
                    list.text(piece);
                }
            }
        };
        list(quotas, terms)
    }

    /// The `RateLimit` of drafts 11 and 12 for `quotas`. It puts the tightest first.
    #[doc(hidden)]
    #[inline(always)]
    pub fn standing_header(self, quotas: &mut [Quota<'_>]) -> Option<HeaderValue> {
        let twelve = self.draft == Some(Dialect::Draft12);
        let [remaining, reset] = if twelve { *b"aw" } else { *b"rt" };
        sort(quotas);
        list(
            quotas,
            #[inline(always)]
            |list, quota| {
                list.number(remaining, quota.remaining);
                if quota.window.is_some() {
                    list.number(reset, quota.reset);
                }
                if twelve && quota.cost != 1 {
                    list.number(b'c', quota.cost);
                }
            },
        )
    }

    /// Adds `RateLimit-Wait`, given the name and the exact wait of every spent policy. Call it
    /// before [`write`](Self::write).
    pub fn write_waits(self, headers: &mut HeaderMap, waits: &[(&str, Duration)]) {
        let item = |&(name, wait): &(&str, Duration)| {
            format!("\"{name}\";ms={}.{:03}", wait.as_millis(), wait.subsec_micros() % 1000)
        };
        let value = match self.iter().next() {
            Some(Dialect::Draft11 | Dialect::Draft12) => {
                Some(waits.iter().map(item).collect::<Vec<_>>().join(", "))
            }
            // These show one policy and no name, and the wait must not pass for an upstream's.
            Some(Dialect::Draft6 | Dialect::XRateLimit) => {
                let is_ours =
                    !DRAFT_6.iter().chain(&X_RATELIMIT).any(|name| headers.contains_key(name));
                let longest = waits.iter().map(|&(_, wait)| wait).max();
                longest.filter(|_| is_ours).map(|wait| item(&("", wait)))
            }
            None => None,
        };
        if let Some(Ok(value)) = value.map(HeaderValue::try_from) {
            append(headers, RATELIMIT_WAIT, value);
        }
    }

    /// Adds the headers for `quotas`, which are in file order. It may reorder them.
    ///
    /// `policy_header` is theirs, if the caller has it ready. `unix_time` is asked for, in seconds,
    /// only where a dialect needs it. Lists that are already there are added to. Headers with one
    /// value cannot be, and are left as they are.
    #[inline(always)]
    pub fn write(
        self,
        headers: &mut HeaderMap,
        quotas: &mut [Quota<'_>],
        policy_header: Option<&HeaderValue>,
        unix_time: impl FnOnce() -> u64,
    ) {
        if matches!(self.draft, Some(Dialect::Draft11 | Dialect::Draft12)) && !quotas.is_empty() {
            let own_header = policy_header.is_none().then(|| Self::policy_header(quotas)).flatten();
            if let Some(standings) = self.standing_header(quotas)
                && let Some(terms) = own_header.or_else(|| policy_header.cloned())
            {
                Self::write_lists(headers, standings, terms);
            }
        }
        if self.draft == Some(Dialect::Draft6) || self.x_ratelimit {
            self.write_tightest(headers, quotas, if self.x_ratelimit { unix_time() } else { 0 });
        }
    }

    /// Adds a `RateLimit` and its `RateLimit-Policy`.
    #[doc(hidden)]
    #[inline(always)]
    pub fn write_lists(headers: &mut HeaderMap, standings: HeaderValue, terms: HeaderValue) {
        append(headers, RATELIMIT, standings);
        append(headers, RATELIMIT_POLICY, terms);
    }

    /// The dialects that show one policy.
    fn write_tightest(self, headers: &mut HeaderMap, quotas: &mut [Quota<'_>], unix_time: u64) {
        sort(quotas);
        let Some(tightest) = quotas.first() else { return };
        let reset = match tightest.window {
            Some(_) => Some(tightest.reset),
            None => (tightest.unit == CONCURRENT_REQUESTS).then_some(tightest.reset.max(1)),
        };
        if self.draft == Some(Dialect::Draft6)
            && write_three(headers, DRAFT_6, tightest, reset)
            && let Some(window) = tightest.window
            && let Ok(value) = format!("{};w={window}", tightest.limit).try_into()
        {
            append(headers, RATELIMIT_POLICY, value);
        }
        if self.x_ratelimit {
            write_three(
                headers,
                X_RATELIMIT,
                tightest,
                reset.map(|reset| unix_time.saturating_add(reset)),
            );
        }
    }
}

/// Puts the tightest first.
#[inline]
fn sort(quotas: &mut [Quota<'_>]) {
    if quotas.len() > 1 && !quotas.is_sorted_by_key(Quota::tightness) {
        quotas.sort_by_key(Quota::tightness);
    }
}

/// Returns false, having written nothing, if an inner layer or an upstream has written these.
fn write_three(
    headers: &mut HeaderMap,
    names: [HeaderName; 3],
    quota: &Quota<'_>,
    reset: Option<u64>,
) -> bool {
    if names.iter().any(|name| headers.contains_key(name)) {
        return false;
    }
    for (name, value) in
        names.into_iter().zip([quota.limit, quota.remaining].into_iter().chain(reset))
    {
        let _ = headers.try_insert(name, value.into());
    }
    true
}

#[inline(always)]
fn append(headers: &mut HeaderMap, name: HeaderName, value: HeaderValue) {
    // A map that an upstream has filled to its limit loses the header, where `append` would panic.
    let _ = headers.try_append(name, value);
}

/// A structured list with an item for each quota, unless there is no quota.
#[inline(always)]
fn list(
    quotas: &[Quota<'_>],
    parameters: impl Fn(&mut List<'_>, &Quota<'_>),
) -> Option<HeaderValue> {
    let room = quotas.iter().map(|quota| quota.name.len() + quota.unit.len() + MAX_REST).sum();
    let (mut small, mut large) = ([0; 256], Vec::new());
    let buffer = small.get_mut(..room).unwrap_or_else(|| {
        large.resize(room, 0);
        &mut large
    });
    let mut list = List { rest: buffer };
    for quota in quotas {
        list.text(b", \"");
        list.text(quota.name.as_bytes());
        list.text(b"\"");
        parameters(&mut list, quota);
    }
    let length = room - list.rest.len();
    HeaderValue::from_bytes(buffer.get(", ".len()..length)?).ok()
}

struct List<'a> {
    /// The part of the buffer that is not written yet.
    rest: &'a mut [u8],
}

impl List<'_> {
    #[inline(always)]
    fn text(&mut self, text: &[u8]) {
        let (place, rest) = std::mem::take(&mut self.rest).split_at_mut(text.len());
        place.copy_from_slice(text);
        self.rest = rest;
    }

    #[inline(always)]
    fn number(&mut self, letter: u8, number: u64) {
        self.text(&[b';', letter, b'=']);
        self.text(itoa::Buffer::new().format(number.min(MAX_INTEGER)).as_bytes());
    }
}
