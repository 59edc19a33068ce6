//! A store moves an open month to a new billing day only when it decides a request. Where it is not
//! asked to decide one, as for a banned caller, a charge that costs nothing takes the request's place.

use std::sync::Arc;

use tower_quota_core::{Algorithm, Answer, Charge, Period};

use super::active::ActivePolicies;

impl ActivePolicies {
    /// Whether the charge is for a month with a billing day that the store has not been told in the last
    /// minute. It now counts as told.
    pub(super) fn is_billing_day_news(&self, charge: &Charge) -> bool {
        let algorithm = self.rules[charge.policy].algorithm.for_limit(&charge.limit);
        let is_news = |claim: Charge| {
            let now = self.lasting.clock.now().monotonic;
            self.recent.is_news(charge.policy, claim.key, charge.billing_day, now)
        };
        charge.billing_day > 0
            && (algorithm, charge.limit.period()) == (Algorithm::FixedWindow, Period::Month)
            && self.claim(charge.policy, charge, "billing-day").is_some_and(is_news)
    }

    pub(super) fn move_month(&self, charge: &Charge) -> Answer<()> {
        let mut free = Charge::new(charge.policy, charge.key, charge.limit.unlimited(), 0);
        free.billing_day = charge.billing_day;
        self.counters.admit(&[free]).map(drop)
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
        if !self.is_billing_day_news(&charge) {
            return;
        }
        self.lasting.background.run(self.move_month(&charge));
        if self.has_stray_grant(&charge) {
            let this = Arc::clone(self);
            let moved = async move { drop(this.move_grants(&charge).await) };
            self.lasting.background.run(Answer::Pending(Box::pin(moved)));
        }
    }
}
