//! The parts of a response that are made once and then only copied. They are for the default dialect and a
//! policy's own limit; any other response is written anew.
//!
//! This writes the same bytes as [`headers`](super::headers), and exists only for speed. Such a second path is worth
//! its code only if it gains a tenth in a common setup.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock};

use bytes::Bytes;
use http::header::{CACHE_CONTROL, CONTENT_LENGTH, CONTENT_TYPE, RETRY_AFTER};
use http::{HeaderMap, HeaderValue};
use smallvec::SmallVec;
use tower_quota_core::{Algorithm, Micros};
use tower_quota_wire::names::{RATELIMIT, RATELIMIT_POLICY, RETRY_AFTER_MS};
use tower_quota_wire::{Dialects, PROBLEM_JSON, ProblemHead};

use super::cause::seconds;
use super::headers::{NO_STORE, Shown, milliseconds, usual_policy_header};
use super::repeated::{Inputs, Parts, reuse};
use super::{Responder, Wording};
use crate::lock;
use crate::policies::ActivePolicy;

/// Items are kept for up to this many spent units, which covers most callers.
const MOST_SPENT: usize = 256;

/// One policy's item in `RateLimit`.
#[derive(Clone)]
struct Item {
    /// `text` was made for this reset and cost, and is of no use with any other.
    reset: Micros,
    cost: u64,
    /// Orders the items of a list.
    tightness: (u64, Reverse<u64>),
    text: HeaderValue,
}

/// A policy's items, indexed by the units spent. The table and each item are made at their first use.
pub(super) struct ReadyStandings(OnceLock<Box<[OnceLock<Option<Item>>]>>);

impl ReadyStandings {
    /// A fixed window has none, since its reset does not follow from what is spent.
    pub(super) fn new(policy: &ActivePolicy, dialects: Dialects) -> Option<Self> {
        let is_fixed = policy.rule.algorithm.for_limit(&policy.limit) == Algorithm::FixedWindow;
        (dialects == Dialects::default() && policy.is_advertised && !is_fixed)
            .then(|| Self(OnceLock::new()))
    }
}

/// The parts that are the same whenever the same `policies` refuse with a wait.
pub(super) struct ReadyRefusal {
    /// Tells it from every other in the process, for [`reuse`].
    serial: u64,
    pub(super) policies: Vec<usize>,
    pub(super) body: ProblemHead,
    /// A template, in which the values that vary are empty. `None` if the headers have to be written anew.
    headers: Option<HeaderMap>,
}

impl Responder {
    /// Adds the headers of an admitted request that has met one policy. Returns false if they are not ready made.
    #[inline(always)]
    pub(crate) fn write_ready(&self, headers: &mut HeaderMap, shown: &Shown) -> bool {
        let Some((standing, policy_item)) = self.ready_items(shown) else { return false };
        Dialects::write_lists(headers, standing.text.clone(), policy_item.clone());
        true
    }

    /// The same for several policies, whose items are joined. `None` if one of them is not ready made.
    #[inline(always)]
    pub(super) fn write_joined(
        &self,
        headers: &mut HeaderMap,
        all: impl Iterator<Item = Shown>,
    ) -> Option<()> {
        let mut items = SmallVec::<[_; 4]>::new();
        for shown in all {
            items.push(self.ready_items(&shown)?);
        }
        let items = &mut *items;
        let policy_header = match &self.usual_policy_header {
            Some((count, usual)) if items.len() == *count => usual.clone(),
            _ => joined(items.iter().map(|&(_, policy_item)| policy_item))?,
        };
        if !items.is_sorted_by_key(|(standing, _)| standing.tightness) {
            items.sort_by_key(|(standing, _)| standing.tightness);
        }
        Dialects::write_lists(
            headers,
            joined(items.iter().map(|(standing, _)| &standing.text))?,
            policy_header,
        );
        Some(())
    }

    /// A policy's items in `RateLimit` and `RateLimit-Policy`.
    #[inline(always)]
    fn ready_items(&self, shown: &Shown) -> Option<(&Item, &HeaderValue)> {
        let Wording { policy, standings, policy_header, .. } = &self.wordings[shown.policy];
        let (standings, policy_item) = (standings.as_ref()?, policy_header.as_ref()?);
        if shown.limit != policy.limit || shown.is_spent() {
            return None;
        }
        let spent = usize::try_from(shown.limit.burst().checked_sub(shown.remaining)?).ok()?;
        let known = match standings.0.get() {
            Some(all) => all.get(spent)?.get(),
            None => None,
        };
        let standing = known.or_else(|| self.make_item(standings, spent, *shown))?.as_ref()?;
        (standing.reset == shown.reset && standing.cost == shown.cost)
            .then_some((standing, policy_item))
    }

    #[cold]
    fn make_item<'a>(
        &self,
        standings: &'a ReadyStandings,
        spent: usize,
        shown: Shown,
    ) -> Option<&'a Option<Item>> {
        let all = standings.0.get_or_init(|| vec![OnceLock::new(); MOST_SPENT].into());
        Some(all.get(spent)?.get_or_init(|| {
            let quota = shown.quota(self.policy(shown.policy));
            let text = leak_as_static(self.dialects.standing_header(&mut [quota])?);
            Some(Item { reset: shown.reset, cost: shown.cost, tightness: quota.tightness(), text })
        }))
    }

    pub(super) fn ready_refusal(&self, policies: Vec<usize>, body: ProblemHead) -> ReadyRefusal {
        let violated: Vec<_> = policies.iter().map(|&index| &self.wordings[index].policy).collect();
        let policy_header =
            usual_policy_header(&violated).filter(|_| self.dialects == Dialects::default());
        let blank = || HeaderValue::from_static("");
        let headers = policy_header.map(|policy_header| {
            HeaderMap::from_iter([
                (CONTENT_TYPE, PROBLEM_JSON),
                (CACHE_CONTROL, NO_STORE),
                (RETRY_AFTER, blank()),
                (RETRY_AFTER_MS, blank()),
                (RATELIMIT, blank()),
                (RATELIMIT_POLICY, policy_header),
                // A cloned map has no spare capacity. Removing this entry from the clone leaves room for the
                // server to add its own without an allocation.
                (CONTENT_LENGTH, blank()),
            ])
        });
        static NEXT: AtomicU64 = AtomicU64::new(1);
        ReadyRefusal { serial: NEXT.fetch_add(1, Relaxed), policies, body, headers }
    }

    /// The headers and the usual body of a refusal, if they are ready made.
    #[inline]
    pub(super) fn ready_response(
        &self,
        ready: &ReadyRefusal,
        violated: &[(usize, Option<Shown>)],
        wait: Micros,
        is_retry_safe: bool,
    ) -> Option<(HeaderMap, Bytes)> {
        let (template, mut quotas) = (ready.headers.as_ref()?, SmallVec::<[_; 3]>::new());
        for (index, shown) in violated {
            let policy = self.policy(*index);
            quotas.push(shown.filter(|shown| shown.limit == policy.limit)?.quota(policy));
        }
        let inputs = Inputs { template: ready.serial, seconds: seconds(wait), is_retry_safe };
        let Parts { retry_after, standings, body } = reuse(inputs, &mut quotas, |quotas| {
            Some(Parts {
                retry_after: inputs.seconds.into(),
                standings: self.dialects.standing_header(quotas)?,
                body: ready.body.to_json(Some(inputs.seconds), is_retry_safe).into(),
            })
        })?;
        let (mut headers, mut values) =
            (template.clone(), [retry_after, milliseconds(wait).into(), standings].map(Some));
        headers.remove(CONTENT_LENGTH);
        // One pass over the empty values is quicker than looking up each name.
        for (name, value) in headers.iter_mut().filter(|(_, value)| value.is_empty()) {
            let index = if name == RETRY_AFTER {
                0
            } else if name == RETRY_AFTER_MS {
                1
            } else {
                2
            };
            *value = values[index].take()?;
        }
        Some((headers, body))
    }
}

/// These items with commas between them.
#[inline(always)]
fn joined<'a>(items: impl Iterator<Item = &'a HeaderValue> + Clone) -> Option<HeaderValue> {
    let length = items.clone().map(|item| item.len() + 2).sum::<usize>().checked_sub(2)?;
    // With no spare capacity, it becomes `Bytes` without another allocation.
    let mut list = Vec::with_capacity(length);
    for item in items {
        if !list.is_empty() {
            list.extend_from_slice(b", ");
        }
        list.extend_from_slice(item.as_bytes());
    }
    list.try_into().ok()
}

/// Cloning a static value needs no reference count, for which every core would contend. So the first 256 KB of
/// different values are leaked, and later ones are returned as they are.
pub(super) fn leak_as_static(value: HeaderValue) -> HeaderValue {
    const MOST_BYTES: usize = 256 * 1024;
    static KEPT: Mutex<(BTreeSet<&str>, usize)> = Mutex::new((BTreeSet::new(), 0));
    let ((kept, bytes), Ok(text)) = (&mut *lock(&KEPT), value.to_str()) else { return value };
    if !kept.contains(text) && *bytes + text.len() <= MOST_BYTES {
        *bytes += text.len();
        kept.insert(text.to_owned().leak());
    }
    kept.get(text).map_or_else(|| value.clone(), |text| HeaderValue::from_static(text))
}
