//! From charges and their outcomes to the rate-limit headers.

use std::sync::Arc;
use std::time::Duration;

use http::header::RETRY_AFTER;
use http::{HeaderMap, HeaderValue, Response, StatusCode};
use tower_quota_core::{Algorithm, Charge, Limit, Micros, Outcome, Period};
use tower_quota_wire::names::{RETRY_AFTER_MS, SHOULD_RETRY};
use tower_quota_wire::{Dialects, Quota};

use super::cause::seconds;
use super::ready::leak_as_static;
use super::refusal::Refusal;
use super::{Responder, Wording};
use crate::policies::ActivePolicy;

pub(super) const NO_STORE: HeaderValue = HeaderValue::from_static("no-store");

/// A placeholder in an array of quotas that has yet to be filled.
const BLANK: Quota<'_> =
    Quota { name: "", unit: "", limit: 0, window: None, remaining: 0, reset: 0, cost: 0 };

/// What kind of response an admitted request has got.
#[derive(Clone, Copy)]
pub(crate) enum Outgoing {
    Ordinary,
    /// It gets no headers, or a client would hold back the request that follows it.
    Redirect,
    /// A 429 from a check in the handler, with its wait.
    HandlersRefusal(Micros),
}

impl Outgoing {
    #[inline]
    pub(crate) fn of<B>(response: &Response<B>) -> Self {
        match response.status() {
            StatusCode::TOO_MANY_REQUESTS => match response.extensions().get::<Refusal>() {
                Some(refusal) => Self::HandlersRefusal(refusal.any_wait().unwrap_or_default()),
                None => Self::Ordinary,
            },
            status if status.is_redirection() && status != StatusCode::NOT_MODIFIED => {
                Self::Redirect
            }
            _ => Self::Ordinary,
        }
    }
}

/// As much of a charge and its standing as the headers need.
#[derive(Clone, Copy)]
pub(crate) struct Shown {
    pub(crate) policy: usize,
    pub(super) limit: Limit,
    pub(super) cost: u64,
    pub(super) remaining: u64,
    pub(super) reset: Micros,
    window: u32,
}

impl Shown {
    /// `None` if the store has not said where the caller stands.
    #[inline(always)]
    pub(crate) fn of(charge: &Charge, outcome: &Outcome) -> Option<Self> {
        let (&Charge { policy, limit, cost, .. }, standing) = (charge, outcome.standing.as_ref()?);
        Some(Self {
            policy,
            limit,
            cost,
            remaining: standing.remaining,
            reset: standing.reset,
            window: standing.window,
        })
    }

    /// Whether a rate's quota is too low for another request like this one.
    #[inline]
    pub(super) fn is_spent(&self) -> bool {
        self.remaining < self.cost && self.limit.period() != Period::AtOnce
    }

    #[inline]
    pub(super) fn quota<'a>(&self, policy: &'a ActivePolicy) -> Quota<'a> {
        Quota {
            name: policy.name(),
            unit: &policy.unit,
            limit: self.limit.count(),
            window: Some(self.window).filter(|&seconds| seconds > 0),
            remaining: self.remaining,
            reset: self.reset.ceil_seconds().max(self.is_spent().into()),
            cost: self.cost,
        }
    }
}

impl Responder {
    /// What an admitted response shows of these charges.
    #[inline(always)]
    pub(crate) fn shown<'a>(
        &'a self,
        charges: &'a [Charge],
        outcomes: &'a [Outcome],
    ) -> impl Iterator<Item = Shown> + Clone {
        charges.iter().zip(outcomes).filter_map(|(charge, outcome)| {
            let is_shown = self.policy(charge.policy).is_advertised && !charge.limit.is_unlimited();
            Shown::of(charge, outcome).filter(|_| is_shown)
        })
    }

    /// Adds the headers of an admitted request to the response that it got. The standings are in file
    /// order, and `age` old.
    #[inline(always)]
    pub(crate) fn write_admitted(
        &self,
        headers: &mut HeaderMap,
        kind: Outgoing,
        shown: impl Iterator<Item = Shown> + Clone,
        age: Micros,
    ) {
        match kind {
            Outgoing::Ordinary => self.write_quotas(headers, shown, Some(age)),
            Outgoing::Redirect => {}
            Outgoing::HandlersRefusal(wait) => self.add_to_refusal(
                headers,
                wait,
                &shown.filter(Shown::is_spent).collect::<Vec<_>>(),
                age,
            ),
        }
    }

    /// A handler's refusal lists only what stands in the way of a retry, which is what is `spent`.
    #[cold]
    fn add_to_refusal(
        &self,
        headers: &mut HeaderMap,
        own_wait: Micros,
        spent: &[Shown],
        age: Micros,
    ) {
        self.write_quotas(headers, spent.iter().copied(), Some(age));
        if let Some(wait) = spent.iter().map(|shown| shown.reset).max() {
            write_retry_after(headers, wait.max(own_wait));
        }
    }

    /// Whether the quota is spent, and a client that rounded its wait up to whole seconds would
    /// lose some of it.
    #[inline]
    pub(crate) fn needs_exact_wait(&self, shown: &Shown) -> bool {
        shown.is_spent() && {
            let (rule, limit) = (&self.policy(shown.policy).rule, &shown.limit);
            let period = limit.period().length();
            match rule.algorithm.for_limit(limit) {
                // Refill is lost once the bucket is full. The client needs some time to spend it, too.
                Algorithm::TokenBucket | Algorithm::LeakyBucket => {
                    let spare = rule.capacity(limit).saturating_sub(shown.cost);
                    limit.time_to_refill(spare) <= Micros::from_seconds(2)
                }
                Algorithm::FixedWindow => {
                    period > Micros::ZERO && period <= Micros::from_seconds(2)
                }
                // Rounding up delays every later period, which costs about 1% of a short one's quota or more.
                _ => period <= Micros::from_seconds(120),
            }
        }
    }

    #[cold]
    fn write_waits(
        &self,
        headers: &mut HeaderMap,
        shown: impl Iterator<Item = Shown> + Clone,
        age: Micros,
    ) {
        if !shown.clone().any(|shown| self.needs_exact_wait(&shown)) {
            return;
        }
        let (mut waits, mut is_finer) = (Vec::new(), false);
        for Shown { policy, reset, .. } in
            shown.filter(|shown| shown.is_spent() && !shown.reset.is_endless())
        {
            is_finer |= reset - age < Micros::from_seconds(reset.ceil_seconds().max(1));
            waits.push((self.policy(policy).name(), Duration::from(reset - age)));
        }
        if is_finer {
            self.dialects.write_waits(headers, &waits);
        }
    }

    /// Given the `age` of the standings, it adds exact waits where they are needed.
    #[inline(always)]
    pub(super) fn write_quotas(
        &self,
        headers: &mut HeaderMap,
        all: impl Iterator<Item = Shown> + Clone,
        age: Option<Micros>,
    ) {
        let mut rest = all.clone();
        match (rest.next(), rest.size_hint().1) {
            (None, _) => {}
            // Knowing the length, the compiler drops every loop.
            (Some(only), Some(0)) => {
                self.write_list(headers, [only].into_iter(), &mut [BLANK], age)
            }
            _ if age.is_some() && self.write_joined(headers, all.clone()).is_some() => {}
            _ => self.write_several(headers, all, age),
        }
    }

    #[inline(never)]
    fn write_several(
        &self,
        headers: &mut HeaderMap,
        all: impl Iterator<Item = Shown> + Clone,
        age: Option<Micros>,
    ) {
        let most = all.size_hint().1.unwrap_or_else(|| all.clone().count());
        let (mut few, mut many) = ([BLANK; 4], Vec::new());
        let room = few.get_mut(..most).unwrap_or_else(|| {
            many.resize(most, BLANK);
            &mut many
        });
        self.write_list(headers, all, room, age);
    }

    #[inline(always)]
    fn write_list<'a>(
        &'a self,
        headers: &mut HeaderMap,
        all: impl Iterator<Item = Shown> + Clone,
        room: &mut [Quota<'a>],
        age: Option<Micros>,
    ) {
        let (mut count, mut last_header) = (0, None);
        let (mut are_usual, mut are_advertised, mut is_spent) = (true, true, false);
        for shown in all.clone() {
            let Wording { policy, policy_header, .. } = &self.wordings[shown.policy];
            are_usual &= shown.limit == policy.limit;
            are_advertised &= policy.is_advertised;
            is_spent |= shown.is_spent();
            last_header = policy_header.as_ref();
            room[count] = shown.quota(policy);
            count += 1;
        }
        if let Some(age) = age.filter(|_| is_spent) {
            self.write_waits(headers, all, age);
        }
        let quotas = &mut room[..count];
        let policy_header = match &self.usual_policy_header {
            _ if !are_usual => None,
            _ if quotas.len() == 1 => last_header,
            Some((count, header)) if are_advertised && quotas.len() == *count => Some(header),
            _ => None,
        };
        // Rounded up like the reset itself, so that the sum is never early.
        let unix_time = || self.clock.now().utc.ceil_seconds();
        self.dialects.write(headers, quotas, policy_header, unix_time);
    }
}

/// Rounded up.
#[inline]
pub(super) fn milliseconds(wait: Micros) -> u64 {
    wait.0.div_ceil(1000).max(1)
}

/// In place of a wait that never ends, clients are told to stop.
pub(super) fn write_retry_after(headers: &mut HeaderMap, wait: Micros) {
    if wait.is_endless() {
        headers.remove(RETRY_AFTER);
        headers.remove(RETRY_AFTER_MS);
        headers.insert(SHOULD_RETRY, HeaderValue::from_static("false"));
        return;
    }
    let [seconds, milliseconds] = [seconds(wait), milliseconds(wait)].map(HeaderValue::from);
    headers.insert(RETRY_AFTER, seconds);
    headers.insert(RETRY_AFTER_MS, milliseconds);
}

/// The `RateLimit-Policy` of a request that meets these policies with their own limits. There is none if a
/// window's length varies, or a policy only counts.
pub(super) fn usual_policy_header(policies: &[&Arc<ActivePolicy>]) -> Option<HeaderValue> {
    let mut quotas = Vec::new();
    for policy in policies {
        let limit = policy.limit;
        if limit.is_blocked()
            || limit.period().months().is_some()
            || policy.rule.timezone.is_some()
            || limit.is_unlimited()
        {
            return None;
        }
        let window = limit.period().length().ceil_seconds() as u32;
        let idle = Shown {
            policy: policy.index,
            limit,
            cost: 0,
            remaining: 0,
            reset: Micros::ZERO,
            window,
        };
        quotas.push(idle.quota(policy));
    }
    Dialects::policy_header(&quotas).map(leak_as_static)
}
