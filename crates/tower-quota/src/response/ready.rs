//! The parts of a response that are made once and then only copied. They are for the default dialect and a
//! policy's own limit; any other response is written anew.

use std::collections::BTreeSet;
use std::sync::{Mutex, OnceLock};

use http::header::{CACHE_CONTROL, CONTENT_LENGTH, CONTENT_TYPE, RETRY_AFTER};
use http::{HeaderMap, HeaderValue};
use smallvec::SmallVec;
use tower_quota_core::{Algorithm, Charge, Micros, Outcome};
use tower_quota_wire::names::{RATELIMIT, RATELIMIT_POLICY, RETRY_AFTER_MS};
use tower_quota_wire::{Dialects, PROBLEM_JSON, ProblemHead};

use super::headers::{NO_STORE, Shown, retry_after, usual_policy_header};
use super::{Responder, Wording};
use crate::lock;
use crate::policies::ActivePolicy;

/// Most callers have spent less of their quota than this.
const MOST_SPENT: usize = 256;

/// A reset, and the `RateLimit` that has it.
type Standing = OnceLock<(Micros, Option<HeaderValue>)>;

/// The `RateLimit` of an admitted request that has met only this policy, for each amount spent.
pub(super) struct ReadyStandings(OnceLock<Box<[Standing]>>);

impl ReadyStandings {
    /// A fixed window has none, since its reset does not follow from what is spent.
    pub(super) fn new(policy: &ActivePolicy, dialects: Dialects) -> Option<Self> {
        let is_fixed = policy.rule.algorithm.for_limit(&policy.limit) == Algorithm::FixedWindow;
        (dialects == Dialects::default() && policy.is_advertised && !is_fixed)
            .then(|| Self(OnceLock::new()))
    }
}

/// What is the same whenever the same policies refuse with a wait.
pub(super) struct ReadyRefusal {
    pub(super) policies: Vec<usize>,
    pub(super) body: ProblemHead,
    /// The third to the fifth are blank, since their values change.
    headers: Option<HeaderMap>,
}

impl Responder {
    /// Adds the headers of an admitted request that has met one policy. Returns false if they are not ready made.
    #[inline(always)]
    pub(crate) fn write_ready(
        &self,
        headers: &mut HeaderMap,
        charge: &Charge,
        outcome: &Outcome,
    ) -> bool {
        let Some([standing, terms]) = self.ready_values(charge, outcome) else { return false };
        // A map that an upstream has filled to its limit loses the header, where `append` would panic.
        let _ = headers.try_append(RATELIMIT, standing.clone());
        let _ = headers.try_append(RATELIMIT_POLICY, terms.clone());
        true
    }

    #[inline(always)]
    fn ready_values(&self, charge: &Charge, outcome: &Outcome) -> Option<[&HeaderValue; 2]> {
        let Wording { policy, standings, policy_header, .. } = &self.wordings[charge.policy];
        let (standings, terms) = (standings.as_ref()?, policy_header.as_ref()?);
        let is_usual = |shown: &Shown| shown.limit == policy.limit && !shown.is_spent();
        let shown = Shown::of(charge, outcome).filter(is_usual)?;
        let spent = usize::try_from(shown.limit.burst().checked_sub(shown.remaining)?).ok()?;
        let all = standings.0.get_or_init(|| vec![OnceLock::new(); MOST_SPENT].into());
        let (reset, standing) = all.get(spent)?.get_or_init(|| {
            let quota = Shown::of(charge, outcome).map(|shown| shown.quota(policy));
            let value = quota.and_then(|quota| self.dialects.standing_header(&mut [quota]));
            (shown.reset, value.map(leak_as_static))
        });
        Some([standing.as_ref().filter(|_| *reset == shown.reset)?, terms])
    }

    pub(super) fn ready_refusal(&self, policies: Vec<usize>, body: ProblemHead) -> ReadyRefusal {
        let violated: Vec<_> = policies.iter().map(|&index| &self.wordings[index].policy).collect();
        let terms = usual_policy_header(&violated).filter(|_| self.dialects == Dialects::default());
        let blank = || HeaderValue::from_static("");
        let headers = terms.map(|terms| {
            HeaderMap::from_iter([
                (CONTENT_TYPE, PROBLEM_JSON),
                (CACHE_CONTROL, NO_STORE),
                (RETRY_AFTER, blank()),
                (RETRY_AFTER_MS, blank()),
                (RATELIMIT, blank()),
                (RATELIMIT_POLICY, terms),
                (CONTENT_LENGTH, blank()),
            ])
        });
        // A map's order is the same each time, but `http` does not promise which it is.
        let is_in_order = |headers: &HeaderMap| {
            let copy = copy_of(headers);
            copy.keys().skip(2).take(3).eq(&[RETRY_AFTER, RETRY_AFTER_MS, RATELIMIT])
        };
        ReadyRefusal { policies, body, headers: headers.filter(is_in_order) }
    }

    /// The headers of a refusal with the usual body, if they are ready made.
    #[inline]
    pub(super) fn ready_refusal_headers(
        &self,
        ready: &ReadyRefusal,
        violated: &[(usize, Option<Shown>)],
        wait: Micros,
    ) -> Option<HeaderMap> {
        let mut quotas = SmallVec::<[_; 3]>::new();
        for (index, shown) in violated {
            let policy = self.policy(*index);
            quotas.push(shown.filter(|shown| shown.limit == policy.limit)?.quota(policy));
        }
        let mut headers = copy_of(ready.headers.as_ref()?);
        let [seconds, milliseconds] = retry_after(wait);
        let mut places = headers.values_mut().skip(2);
        *places.next()? = seconds;
        *places.next()? = milliseconds;
        *places.next()? = self.dialects.standing_header(&mut quotas)?;
        Some(headers)
    }
}

/// A clone has no spare room, so the original holds a place for the server's `Content-Length`.
#[inline]
fn copy_of(ready: &HeaderMap) -> HeaderMap {
    let mut headers = ready.clone();
    headers.remove(CONTENT_LENGTH);
    headers
}

/// A static value is cloned without counting references, which every core would fight over. So the first few
/// different values are never freed.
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
