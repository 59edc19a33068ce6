//! What a caller's orders do to a charge.
//!
//! A grant's end is no operation of the store. Each charge says when its caller's grants end, and whichever step next
//! reads the key forgets what they paid for. So nothing can be half done or done twice.

use std::collections::HashMap;
use std::sync::{PoisonError, RwLock};

use tower_quota_core::internal::MAX_ORDERS;
use tower_quota_core::{
    Algorithm, BillingDate, Charge, GrantEnd, KeyHash, Limit, MAX_COUNT, Micros, Period,
};

use super::Orders;
use super::order::{Order, OrderKind, granted, utc};
use crate::config::Allowance;
use crate::matching::Forbidden;

/// The charge to make, or none for a caller who is neither limited nor counted.
type Charged = Result<Option<Charge>, Forbidden>;

/// What a caller's orders come to.
pub(crate) struct OrderEffect {
    /// Its allowance, less grants.
    pub(crate) allowance: Allowance,
    pub(crate) charged: Charged,
    pub(crate) in_force: Vec<Order>,
    /// In UTC. Until then, time alone changes none of this.
    holds_until: Micros,
}

/// Effects that have been worked out, so that a request costs the same however many orders its caller has.
#[derive(Default)]
pub(super) struct KnownEffects(RwLock<(u64, HashMap<Asked, Known>)>);

/// A policy, a key, a limit, an allowance and a billing date.
type Asked = (usize, KeyHash, Limit, Allowance, BillingDate);
type Known = (Charged, std::ops::Range<Micros>);

impl Orders {
    /// The seam: changes a request's charge by its caller's orders, or forbids the request. It never waits.
    pub(crate) fn adjust(&self, charge: Charge, allowance: Allowance) -> Charged {
        if !self.may_concern(&charge) {
            return self.effect(charge, allowance).charged;
        }
        let (version, now) = (self.copy.version(), self.clock.now().utc);
        let asked = (charge.policy, charge.key, charge.limit, allowance, charge.billing_date());
        let known = {
            let (known_version, known) =
                &*self.effects.0.read().unwrap_or_else(PoisonError::into_inner);
            let holds = |(_, time): &&Known| *known_version == version && time.contains(&now);
            known.get(&asked).filter(holds).map(|(charged, _)| *charged)
        };
        let charged = known.unwrap_or_else(|| {
            let mut blank = Charge::new(charge.policy, charge.key, charge.limit, 0);
            blank.set_billing_date(charge.billing_date());
            let OrderEffect { charged, holds_until, .. } = self.effect(blank, allowance);
            let (known_version, known) =
                &mut *self.effects.0.write().unwrap_or_else(PoisonError::into_inner);
            if std::mem::replace(known_version, version) != version || known.len() >= 2 * MAX_ORDERS
            {
                known.clear();
            }
            known.insert(asked, (charged, now..holds_until));
            charged
        });
        Ok(charged?.map(|mut ordered| {
            (ordered.cost, ordered.refundable, ordered.priority) =
                (charge.cost, charge.refundable, charge.priority);
            ordered.limits_vary |= charge.limits_vary;
            ordered
        }))
    }

    /// `allowance` is what the caller has without orders.
    pub(crate) fn effect(&self, mut charge: Charge, mut allowance: Allowance) -> OrderEffect {
        let (policy, orders) = (&self.policies[charge.policy], self.orders_of(&charge));
        let now = if orders.is_empty() { Micros::ZERO } else { self.clock.now().utc };
        let (ended, mut in_force): (Vec<_>, Vec<_>) =
            orders.into_iter().partition(|order| order.is_over(now));
        let mut holds_until = in_force
            .iter()
            .filter_map(|order| order.until)
            .map(utc)
            .min()
            .unwrap_or(Micros(u64::MAX));
        for order in &in_force {
            // A reload may have left the policy with limits of another kind.
            if let OrderKind::Override(new) = order.kind
                && new.limit().is_none_or(|limit| policy.accepts(limit))
            {
                (allowance, charge.limits_vary) = (new, true);
            }
        }
        // An override to unlimited goes on counting in the caller's own period.
        let asked = match allowance {
            Allowance::Unlimited if policy.definition.is_metered() => {
                charge.limit.unlimited().into()
            }
            _ => allowance,
        };
        let charged = match policy.charged_limit(asked) {
            _ if in_force.iter().any(|order| order.kind == OrderKind::Ban) => {
                Err(Forbidden::Banned)
            }
            None if asked == Allowance::Blocked => Err(Forbidden::Blocked),
            None => Ok(None),
            Some(limit) => {
                charge.limit = limit;
                if ended.iter().chain(&in_force).any(|order| granted(order) > 0) {
                    holds_until =
                        holds_until.min(self.drop_lapsed_grants(&charge, &mut in_force, now));
                    self.add_grants(&mut charge, &ended, &in_force);
                }
                Ok(Some(charge))
            }
        };
        OrderEffect { allowance, charged, in_force, holds_until }
    }

    /// A grant is for one fixed window. Where its `until` is not known to be that window's end, it lapses when
    /// the calendar starts another. Returns when that next happens. One for a lifetime has no end, so it counts
    /// under no other period.
    fn drop_lapsed_grants(&self, charge: &Charge, orders: &mut Vec<Order>, now: Micros) -> Micros {
        let (rule, period) = (&self.policies[charge.policy].rule, charge.limit.period());
        orders.retain(|order| order.period != Some(Period::Lifetime) || period == Period::Lifetime);
        if rule.algorithm.for_limit(&charge.limit) != Algorithm::FixedWindow {
            return Micros(u64::MAX);
        }
        let window = rule.window(charge, now);
        orders.retain(|order| {
            let is_for_another_plan = match period {
                Period::Month => matches!(order.period, Some(Period::Quarter | Period::Year)),
                _ => order.period != Some(period),
            };
            let given = if is_for_another_plan { Some(utc(order.since)) } else { order.unopened };
            granted(order) == 0 || given.is_none_or(|given| given >= window.start)
        });
        window.end
    }

    /// Raises the charge's limit, and tells the store when it comes down again.
    fn add_grants(&self, charge: &mut Charge, ended: &[Order], in_force: &[Order]) {
        let (limit, rule) = (charge.limit, &self.policies[charge.policy].rule);
        let algorithm = rule.algorithm.for_limit(&limit);
        if limit.is_unlimited() || charge.is_slot() {
            return;
        }
        // A higher count would refill a token bucket faster too, and so give the units twice.
        let base = if algorithm == Algorithm::TokenBucket { limit.burst() } else { limit.count() };
        let raised = |counts: &dyn Fn(&Order) -> bool| {
            in_force
                .iter()
                .filter(|order| counts(order))
                .map(granted)
                .fold(base, u64::saturating_add)
                .min(MAX_COUNT)
        };
        charge.limit = match (algorithm, raised(&|_| true)) {
            (_, units) if units == base => Ok(limit),
            (Algorithm::TokenBucket, units) => limit.with_burst(units),
            (Algorithm::LeakyBucket, units) if rule.passes_burst => {
                limit.with_count(units).and_then(|faster| faster.with_burst(limit.burst()))
            }
            (_, units) => limit.with_count(units),
        }
        .unwrap_or(limit);
        if matches!(algorithm, Algorithm::TokenBucket | Algorithm::SlidingWindow) {
            let until = |order: &Order| order.until.filter(|_| granted(order) > 0);
            let end = |at| GrantEnd {
                at: utc(at),
                capacity: raised(&|order| order.since < at && order.until > Some(at)),
            };
            charge.ended_grant = ended.iter().filter_map(until).max().map(end).unwrap_or_default();
            charge.open_grant =
                in_force.iter().filter_map(until).min().map(end).unwrap_or_default();
        }
    }
}
