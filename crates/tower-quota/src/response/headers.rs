//! From charges and their outcomes to the rate-limit headers.

use std::sync::Arc;
use std::time::Duration;

use http::header::RETRY_AFTER;
use http::{Extensions, HeaderMap, HeaderValue, StatusCode};
use smallvec::SmallVec;
use tower_quota_core::{Algorithm, Charge, Limit, Micros, Outcome, Period};
use tower_quota_wire::names::RETRY_AFTER_MS;
use tower_quota_wire::{Dialects, Quota};

use super::Responder;
use super::refusal::Refusal;
use crate::policies::ActivePolicy;

/// As much of a charge and its standing as the headers need.
#[derive(Clone, Copy)]
pub(crate) struct Shown {
    pub(crate) policy: usize,
    limit: Limit,
    cost: u64,
    remaining: u64,
    reset: Micros,
    window: u32,
}

/// In file order.
pub(crate) type ShownList = SmallVec<[Shown; 4]>;

impl Shown {
    /// `None` if the store has not said where the caller stands.
    #[inline]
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
    fn is_spent(&self) -> bool {
        self.remaining < self.cost && self.limit.period() != Period::AtOnce
    }

    #[inline]
    fn quota<'a>(&self, policy: &'a ActivePolicy) -> Quota<'a> {
        Quota {
            name: policy.name(),
            unit: &policy.unit,
            limit: self.limit.count(),
            window: (self.limit.period() != Period::AtOnce).then_some(self.window),
            remaining: self.remaining,
            reset: self.reset.ceil_seconds().max(self.is_spent().into()),
            cost: self.cost,
        }
    }
}

impl Responder {
    /// Adds what an admitted response shows of these charges.
    #[inline]
    pub(crate) fn show(&self, charges: &[Charge], outcomes: &[Outcome], list: &mut ShownList) {
        for (charge, outcome) in charges.iter().zip(outcomes) {
            if let Some(shown) = Shown::of(charge, outcome)
                && self.policy(charge.policy).is_advertised
                && !charge.limit.is_unlimited()
            {
                list.push(shown);
            }
        }
    }

    /// Adds the headers of an admitted request to the response that it got. The standings are `age` old.
    #[inline(never)]
    pub(crate) fn write_admitted(
        &self,
        response: &mut http::response::Parts,
        shown: &[Shown],
        age: Micros,
    ) {
        let http::response::Parts { status, headers, extensions, .. } = response;
        if status.is_redirection() && *status != StatusCode::NOT_MODIFIED {
            return;
        }
        if *status == StatusCode::TOO_MANY_REQUESTS
            && self.add_to_refusal(headers, extensions, shown, age)
        {
            return;
        }
        self.write_standings(headers, shown, age);
    }

    /// A handler's refusal lists only what stands in the way of a retry. Returns false for any other 429.
    #[cold]
    fn add_to_refusal(
        &self,
        headers: &mut HeaderMap,
        extensions: &Extensions,
        shown: &[Shown],
        age: Micros,
    ) -> bool {
        let Some(refusal) = extensions.get::<Refusal>() else { return false };
        let spent: ShownList = shown.iter().copied().filter(Shown::is_spent).collect();
        self.write_standings(headers, &spent, age);
        if let Some(wait) = spent.iter().map(|shown| shown.reset).max() {
            write_retry_after(headers, wait.max(refusal.wait().unwrap_or_default()));
        }
        true
    }

    #[inline(always)]
    fn write_standings(&self, headers: &mut HeaderMap, shown: &[Shown], age: Micros) {
        if shown.iter().any(|shown| self.needs_exact_wait(shown)) {
            self.write_waits(headers, shown, age);
        }
        self.write_quotas(headers, shown);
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
                    let spare =
                        rule.algorithm.capacity(limit, rule.max_wait).saturating_sub(shown.cost);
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
    fn write_waits(&self, headers: &mut HeaderMap, shown: &[Shown], age: Micros) {
        let (mut waits, mut is_finer) = (Vec::new(), false);
        for &Shown { policy, reset, .. } in shown.iter().filter(|shown| shown.is_spent()) {
            is_finer |= reset - age < Micros::from_seconds(reset.ceil_seconds().max(1));
            waits.push((self.policy(policy).name(), Duration::from(reset - age)));
        }
        if is_finer {
            self.dialects.write_waits(headers, &waits);
        }
    }

    pub(super) fn write_quotas(&self, headers: &mut HeaderMap, shown: &[Shown]) {
        let (mut quotas, mut are_usual, mut advertised) =
            (SmallVec::<[Quota<'_>; 4]>::new(), true, 0);
        for shown in shown {
            let policy = self.policy(shown.policy);
            are_usual &= shown.limit == policy.limit;
            advertised += usize::from(policy.is_advertised);
            quotas.push(shown.quota(policy));
        }
        let policy_header = match (shown, &self.usual_policy_header) {
            _ if !are_usual => None,
            ([alone], _) => self.wordings[alone.policy].policy_header.as_ref(),
            (_, Some((count, header))) if shown.len() == *count && advertised == *count => {
                Some(header)
            }
            _ => None,
        };
        // Rounded up like the reset itself, so that the sum is never early.
        let unix_time = || self.clock.now().utc.ceil_seconds();
        self.dialects.write(headers, &mut quotas, policy_header, unix_time);
    }
}

/// Writes `wait` in seconds and in milliseconds, each rounded up.
pub(super) fn write_retry_after(headers: &mut HeaderMap, wait: Micros) {
    headers.insert(RETRY_AFTER, wait.ceil_seconds().max(1).into());
    headers.insert(RETRY_AFTER_MS, wait.0.div_ceil(1000).max(1).into());
}

/// The `RateLimit-Policy` of a request that meets these policies with their own limits. There is none if a
/// window's length varies, or a policy only counts.
pub(super) fn usual_policy_header(policies: &[&Arc<ActivePolicy>]) -> Option<HeaderValue> {
    let mut quotas = Vec::new();
    for policy in policies {
        let limit = policy.limit;
        if limit.period() == Period::Month || policy.rule.timezone.is_some() || limit.is_unlimited()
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
    Dialects::policy_header(&quotas)
}
