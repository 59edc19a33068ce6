//! Taking in an answer.

use std::hash::BuildHasher;

use tower_quota_core::{Cost, Micros};
use tower_quota_wire::{Fields, Pushback, REQUESTS, Reported, Signal};

use super::gate::Hold;
use super::moment::Moment;
use super::policy::Observation;
use super::refusals::{Backoff, Refused, split_of};
use super::route::Route;
use super::split::Split;
use super::state::{Flight, MAX_POLICIES, State};
use crate::bounds::Bounds;

/// A response, read.
pub(crate) struct Answered<'a> {
    pub(crate) fields: &'a Fields,
    pub(crate) pushback: Option<&'a Pushback>,
    /// A success lists every policy that applies. An error from a gateway may list none.
    pub(crate) success: bool,
    /// The request has been refused before.
    pub(crate) is_retry: bool,
    /// The client that sent it, if it showed no credential.
    pub(crate) client: Option<usize>,
    /// In 0..1.
    pub(crate) random: f64,
}

impl State {
    /// Ends a flight with its answer.
    pub(crate) fn arrive(
        &mut self,
        flight: &Flight,
        route: &Route,
        cost: Option<&Cost>,
        answer: &Answered<'_>,
        bounds: &Bounds,
        now: Micros,
    ) -> Backoff {
        let Answered { fields, pushback, success, is_retry, client, random } = *answer;
        let ids: Vec<_> = fields.quotas.iter().map(|report| self.id(report, route)).collect();
        let complete = pushback.is_none() && !fields.cached && (success || !ids.is_empty());
        self.end_flight(flight, |id| pushback.is_none() && !complete && !ids.contains(&id));
        self.events += 1;
        let has_models = fields.quotas.iter().any(|report| report.per_model);
        if self.models.len() >= MAX_POLICIES {
            self.models.clear();
        }
        self.models.extend(route.model.filter(|_| has_models || !self.models.is_empty()));
        let is_other_quota = self.admitted.known(route).is_some_and(|known| {
            !(has_models
                || known.is_empty()
                || ids.is_empty()
                || known.iter().any(|id| ids.contains(id)))
        });
        let is_other_client = self.mixing.answered(client, is_other_quota);
        if complete {
            self.admitted.learn(route, &ids);
        } else if pushback.is_none() && self.admitted.known(route).is_none() {
            // A 304 or a 404 often has no headers. What was assumed stands, and the probing ends.
            self.admitted
                .learn(route, &flight.stakes.iter().map(|stake| stake.policy).collect::<Vec<_>>());
        }
        self.heard = true;

        // Most APIs list every policy on a refusal too; ours, and the drafts, those that refused.
        let named = |report: &Reported| {
            pushback
                .and_then(|pushback| pushback.policy.as_ref())
                .is_some_and(|name| name.eq_ignore_ascii_case(&report.name))
        };
        let mut violated = Vec::new();
        for (report, &id) in fields.quotas.iter().zip(&ids) {
            let priced = cost.and_then(|cost| cost.get(report.unit.as_deref().unwrap_or(REQUESTS)));
            let arrived = Moment { event: self.events, time: now };
            let policy = self.policy(id, &report.name);
            let price = policy.cost(route, cost);
            // A request that can never pass says nothing of how full the quota is for the others.
            let refused = pushback.is_some_and(|pushback| pushback.signal != Signal::Final)
                && (named(report) || report.remaining.is_some_and(|remaining| remaining < price));
            let stake = flight.stakes.iter().find(|stake| stake.policy == id);
            // A refusal confirms its own report that nothing is left.
            let is_odd = (pushback.is_none() || report.remaining >= Some(price))
                && policy.is_odd(report, route, stake);
            let changes_limit = policy.changes_limit(report);
            if success && pushback.is_none() {
                policy.weigh(report, route, stake, [flight.departed.time, now]);
            }
            if !is_odd || !policy.is_reported() {
                policy.update(report, route, price, flight.departed.time, now);
            }
            if let Some(pushback) = pushback.filter(|_| refused) {
                violated.push(id);
                if let Some(split) = split_of(pushback, route) {
                    policy.divide(split);
                } else if policy.split == Split::Guessed
                    && (policy.concurrency || !policy.knows(route))
                {
                    policy.split = Split::No;
                }
            }
            // `Retry-After` wins over the reset.
            let mut report = report.clone();
            report.reset = fields.retry_after.filter(|_| refused).or(report.reset);
            let seen = Observation {
                stake,
                priced,
                refused,
                is_odd,
                departed: flight.departed,
                arrived,
                random,
            };
            // A quota also swings when estimates are refunded. That is no sign of a mix-up, so a swing
            // counts only in plain requests, and where the sender or the model may have changed unseen.
            let is_priced = report.unit.is_some() || report.cost.or(priced).is_some();
            let may_be_another = is_other_client || report.per_model && route.model.is_none();
            let swings = policy.observe(&report, route, seen);
            if swings && may_be_another && !is_priced || changes_limit {
                self.mixing.contradicted();
            }
        }

        let Some(pushback) = pushback else {
            self.streak.end();
            self.slots.succeed();
            for stake in &flight.stakes {
                if let Some(policy) = self.policies.get_mut(&stake.policy) {
                    policy.partition(stake.partition, now).slots.succeed();
                }
            }
            return Backoff::default();
        };
        self.streak.add(flight.departed, self.events);
        let wait = self.streak.wait(pushback, is_retry, bounds, random, now);
        let (policy, reason) = (pushback.policy.clone(), pushback.reason.clone());
        let hold = Hold { until: now + wait, certain: true, policy, reason, remaining: None };
        let refused = Refused { flight, route, pushback, violated, hold };
        Backoff { wait, concerns_all: self.back_off(refused, bounds.memory(), now) }
    }

    /// A dialect without names tells its policies apart by their limits alone.
    fn id(&self, report: &Reported, route: &Route) -> u64 {
        self.hasher.hash_one((
            &report.name,
            &report.partition,
            route.model.filter(|_| report.per_model),
            report.limit.filter(|_| report.name.is_empty()),
        ))
    }
}
