//! A store moves an open month to a new billing day only when it decides a request. Where it is not
//! asked to decide one, as for a banned caller, a charge that costs nothing takes the request's place.

use std::sync::Arc;

use tower_quota_core::{Algorithm, Answer, Charge, Period};

use super::active::ActivePolicies;

impl ActivePolicies {
    /// Tells the store the billing day of a charge for a month, unless it was told in the last minute.
    /// Returns whether it did.
    pub(super) fn move_month(&self, charge: &Charge) -> bool {
        let algorithm = self.rules[charge.policy].algorithm.for_limit(&charge.limit);
        let is_news = |claim: Charge| {
            let now = self.lasting.clock.now().monotonic;
            self.recent.is_news(charge.policy, claim.key, charge.billing_day, now)
        };
        let is_due = charge.billing_day > 0
            && (algorithm, charge.limit.period()) == (Algorithm::FixedWindow, Period::Month)
            && self.claim(charge.policy, charge, "billing-day").is_some_and(is_news);
        if is_due {
            let mut free = Charge::new(charge.policy, charge.key, charge.limit.unlimited(), 0);
            free.billing_day = charge.billing_day;
            self.lasting.background.run(self.counters.admit(&[free]).map(drop));
        }
        is_due
    }

    /// Moves the month and the grants of a caller who is refused with 403.
    pub(super) fn follow_billing_day(self: &Arc<Self>, mut charge: Charge) {
        if charge.billing_day == 0 {
            return;
        }
        // A blocked plan has no period, and an override can have another than the caller's plan.
        let limits = self.one_limit_per_period(&self.policies[charge.policy], Some(charge.limit));
        let month = limits.into_iter().find(|limit| limit.period() == Period::Month);
        charge.limit = month.unwrap_or(charge.limit);
        if self.move_month(&charge) && self.has_stray_grant(&charge) {
            let this = Arc::clone(self);
            let moved = async move { drop(this.move_grants(&charge).await) };
            self.lasting.background.run(Answer::Pending(Box::pin(moved)));
        }
    }
}
