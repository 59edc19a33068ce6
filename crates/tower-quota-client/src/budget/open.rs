//! Spending from a [`Budget`](crate::Budget).

use std::sync::Arc;

use tower_quota_core::{
    Adjust, Charge, Cost, Counters, End, KeyPart, Limit, Micros, Period, Receipt, Verdict,
};
use tower_quota_wire::Reach;

use crate::extension::Job;
use crate::gave_up::Why;
use crate::pace::Hold;

/// How often a budget of requests in flight is asked again, should another process free a slot.
const SLOT_POLL: Micros = Micros(50_000);

/// The policies of a budget, in the order of their indexes.
pub(crate) const POLICIES: [&str; 4] = ["budget", "object-pause", "endpoint-pause", "job-share"];
const WHOLE: usize = 0;
const OBJECT: usize = 1;
const ENDPOINT: usize = 2;
const JOB: usize = 3;

/// A budget opened in its store.
pub(crate) struct OpenBudget {
    pub(crate) counters: Arc<dyn Counters>,
    pub(crate) fail_fast: bool,
    pub(crate) limits: Vec<Limit>,
    pub(crate) unit: String,
}

impl OpenBudget {
    /// What one attempt is charged under each policy.
    pub(crate) fn charges(
        &self,
        peer: &[KeyPart<'_>],
        [object, endpoint]: [&str; 2],
        job: Option<&Job>,
        cost: Option<&Cost>,
    ) -> Vec<Charge> {
        let cost = cost
            .and_then(|cost| cost.get(&self.unit))
            .filter(|_| self.limits[WHOLE].period() != Period::AtOnce);
        let charge = |policy, part: Option<&str>, cost| {
            let key: Vec<_> = peer.iter().cloned().chain(part.map(KeyPart::from)).collect();
            Some(Charge::new(policy, self.counters.hash(&key), *self.limits.get(policy)?, cost))
        };
        let share = job.and_then(|job| charge(JOB, Some(&job.0), cost.unwrap_or(1)));
        [
            charge(WHOLE, None, cost.unwrap_or(1)),
            charge(OBJECT, Some(object), 0),
            charge(ENDPOINT, Some(endpoint), 0),
            share,
        ]
        .into_iter()
        .flatten()
        .collect()
    }

    /// Spends all of `charges`, and returns those that have to be ended. Or it spends none, and
    /// names the worst obstacle.
    pub(crate) async fn spend(
        &self,
        charges: &[Charge],
    ) -> Result<Vec<(Charge, Receipt)>, Obstacle> {
        let reply = self.counters.admit(charges).await;
        let obstacle = |(index, &charge): (usize, &Charge)| {
            let outcome = reply.as_ref().map(|outcomes| outcomes[index]);
            let (why, wait) = match outcome.map(|outcome| outcome.verdict) {
                Ok(Verdict::Admitted { .. }) => return None,
                Ok(Verdict::Refused { .. }) if charge.is_slot() => (None, SLOT_POLL),
                Ok(Verdict::Refused { wait }) if wait.is_endless() => {
                    (Some(Why::BudgetSpent), Micros::ZERO)
                }
                Ok(Verdict::Refused { wait }) => (None, wait),
                Ok(Verdict::TooLarge) => (Some(Why::CostExceedsBudget), Micros::ZERO),
                Err(_) => (Some(Why::BudgetUnavailable), Micros::ZERO),
            };
            let remaining = outcome.ok().and_then(|outcome| Some(outcome.standing?.remaining));
            Some(Obstacle { charge, why, wait, remaining })
        };
        let obstacles = charges.iter().enumerate().rev().filter_map(obstacle);
        if let Some(worst) = obstacles.max_by_key(|one| (one.why.is_some(), one.wait)) {
            return Err(worst);
        }
        let decided = charges.iter().zip(reply.unwrap_or_default());
        let committed = decided.filter_map(|(charge, outcome)| Some((*charge, outcome.receipt?)));
        Ok(committed.filter(|(charge, _)| charge.must_end()).collect())
    }

    /// Has every process with this budget wait out a refusal. With no `reach`, it concerns all requests.
    pub(crate) fn pause(&self, charges: &[Charge], reach: Option<Reach>, wait: Micros) {
        let policy = match reach {
            None => WHOLE,
            Some(Reach::Endpoint | Reach::Model) => ENDPOINT,
            Some(_) => OBJECT,
        };
        drop(self.counters.adjust(&charges[policy], Adjust::Block(wait)));
    }

    /// Frees the slots.
    pub(crate) fn release(&self, open: &mut Vec<(Charge, Receipt)>) {
        for (charge, receipt) in open.drain(..) {
            drop(self.counters.end(&charge, receipt, End::Price(charge.cost)));
        }
    }
}

/// A charge that the budget does not admit.
pub(crate) struct Obstacle {
    charge: Charge,
    /// Present if no wait will help.
    pub(crate) why: Option<Why>,
    wait: Micros,
    remaining: Option<u64>,
}

impl Obstacle {
    pub(crate) fn hold(&self, now: Micros) -> Hold {
        Hold {
            until: now + self.wait,
            certain: self.why.is_none() && !self.charge.is_slot(),
            policy: Some(POLICIES[self.charge.policy].to_owned()),
            reason: None,
            remaining: self.remaining,
        }
    }

    /// The key of the object or endpoint, if only that is paused.
    pub(crate) fn paused_object(&self) -> Option<u64> {
        [OBJECT, ENDPOINT].contains(&self.charge.policy).then_some(self.charge.key.0[0])
    }
}
