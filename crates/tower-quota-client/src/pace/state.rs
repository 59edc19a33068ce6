//! All that is known of one origin and credential.

use std::collections::{HashMap, HashSet};
use std::hash::{BuildHasher, RandomState};

use tower_quota_core::{Cost, Micros};
use tower_quota_wire::{Fields, Pushback, REQUESTS, Reported};

use super::coverage::Coverage;
use super::gate::{Clearance, Hold, PROBE, Pause, rather_not_before};
use super::mixing::Mixing;
use super::policy::{Observation, Policy, Split, Stake};
use super::refusals::{Streak, split_of};
use super::route::Route;
use super::slots::Slots;
use crate::bounds::Bounds;

const MAX_POLICIES: usize = 128;
/// The key in `probes` of the requests about which nothing at all can be inferred.
const UNCHARTED: u64 = 0;

#[derive(Debug, Default)]
pub(crate) struct State {
    pub(super) hasher: RandomState,
    /// Counts departures and arrivals, to put them in order where the clock cannot.
    events: u64,
    policies: HashMap<u64, Policy>,
    pub(super) admitted: Coverage,
    pub(super) refused: Coverage,
    /// The models that have been answered, once any has had a quota of its own.
    models: HashSet<u64>,
    /// When the next request may join those that are finding out about a new route.
    probes: HashMap<u64, Micros>,
    /// Whether an answer has shown if the API sends headers.
    heard: bool,
    /// A refusal that named no policy holds up everything.
    pub(super) pause: Pause,
    streak: Streak,
    pub(super) slots: Slots,
    pub(crate) mixing: Mixing,
}

/// A request on its way.
#[derive(Debug)]
pub(crate) struct Flight {
    departed: (u64, Micros),
    stakes: Vec<Stake>,
    probe: Option<u64>,
}

/// The policies and partitions in which a streamed response has a slot.
pub(crate) struct Kept(Vec<(u64, u64)>);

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
    /// The policies that hold up `route`, and the key of the probe that it has to wait for or be.
    fn covering(&self, route: &Route) -> (Vec<u64>, Option<u64>) {
        let (known, refused) = (self.admitted.known(route), self.refused.known(route));
        let inferred = [self.admitted.inferred(route), self.refused.inferred(route)]
            .map(|policies| policies.filter(|_| known.is_none()));
        let mut policies: Vec<_> =
            [known, refused].into_iter().chain(inferred).flatten().flatten().copied().collect();
        policies.retain(|id| {
            self.policies.get(id).is_none_or(|policy| policy.covers(route) != Some(false))
        });
        policies.extend(
            self.policies
                .iter()
                .filter(|(_, policy)| policy.covers(route) == Some(true))
                .map(|(id, _)| id),
        );
        policies.sort_unstable();
        policies.dedup();
        let new_model =
            route.model.filter(|model| !self.models.is_empty() && !self.models.contains(model));
        // An API that has answered without any header is never probed again.
        let probe = match (known.or(refused), inferred) {
            _ if new_model.is_some() => new_model,
            (Some(_), _) => None,
            _ if self.heard && self.policies.is_empty() => None,
            (None, [None, None]) => Some(UNCHARTED),
            (None, _) => Some(route.id()),
        };
        (policies, probe)
    }

    /// Equal for requests that wait for the same things, and so should take turns.
    pub(crate) fn lane(&self, route: &Route) -> u64 {
        let partitions = self
            .covering(route)
            .0
            .into_iter()
            .map(|id| (id, self.policies.get(&id).map(|policy| policy.partition_key(route))));
        self.hasher.hash_one(partitions.collect::<Vec<_>>())
    }

    /// Lets a request leave, or says what it has to wait for.
    pub(crate) fn depart(
        &mut self,
        route: &Route,
        cost: Option<&Cost>,
        bounds: &Bounds,
        now: Micros,
    ) -> Result<Flight, Hold> {
        let (mut covering, probe) = self.covering(route);
        let own: [Clearance; 3] = [
            self.pause.gate(now),
            self.slots.gate(None, now),
            probe
                .and_then(|key| self.probes.get(&key))
                .map_or(Ok(()), |&next| rather_not_before(next, now)),
        ];
        let policies = covering
            .iter()
            .filter_map(|id| self.policies.get(id))
            .map(|policy| policy.gate(route, cost, bounds.memory(), now));
        let holds = own.into_iter().chain(policies).filter_map(Result::err);
        if let Some(hold) = holds.max_by_key(|hold| (hold.certain, hold.until)) {
            return Err(hold);
        }

        if probe == Some(UNCHARTED) {
            // It waits for no policy, but may turn out to have spent from any.
            let any = self.policies.iter().filter(|(id, policy)| {
                !policy.is_split() && policy.model.is_none() && !covering.contains(id)
            });
            covering.extend(any.map(|(&id, _)| id).collect::<Vec<_>>());
        }
        if let Some(key) = probe {
            // If no answer comes soon, the others follow a few at a time.
            self.probes
                .entry(key)
                .and_modify(|next| *next = now + Micros(PROBE.0 / 4))
                .or_insert(now + PROBE);
        }
        let stakes = self.stake(covering, route, cost, now);
        Ok(Flight { departed: (self.events, now), stakes, probe })
    }

    /// The flight of the request to `route` that a redirect made of `first`, without asking.
    pub(crate) fn follow(&mut self, first: &Flight, route: &Route, now: Micros) -> Flight {
        let stakes = self.stake(self.covering(route).0, route, None, now);
        Flight { departed: (self.events, first.departed.1), stakes, probe: None }
    }

    fn stake(
        &mut self,
        policies: Vec<u64>,
        route: &Route,
        cost: Option<&Cost>,
        now: Micros,
    ) -> Vec<Stake> {
        self.slots.take(now);
        self.events += 1;
        let stake = |id| Some(self.policies.get_mut(&id)?.stake(id, route, cost, now));
        policies.into_iter().filter_map(stake).collect()
    }

    /// Ends a flight that got no answer. The server may have counted it if it was `sent`.
    pub(crate) fn abandon(&mut self, flight: &Flight, sent: bool) {
        self.land(flight, |_| sent);
    }

    fn land(&mut self, flight: &Flight, spent: impl Fn(u64) -> bool) {
        self.slots.free();
        flight.probe.and_then(|key| self.probes.remove(&key));
        for stake in &flight.stakes {
            self.policies
                .entry(stake.policy)
                .and_modify(|policy| policy.release(stake, spent(stake.policy)));
        }
    }

    /// Ends a flight with its answer. For a refusal, returns how long this request has to wait,
    /// and whether every other with its credential does too.
    pub(crate) fn arrive(
        &mut self,
        flight: &Flight,
        route: &Route,
        cost: Option<&Cost>,
        answer: &Answered<'_>,
        bounds: &Bounds,
        now: Micros,
    ) -> (Micros, bool) {
        let Answered { fields, pushback, success, is_retry, client, random } = *answer;
        let ids: Vec<_> = fields.quotas.iter().map(|report| self.id(report, route)).collect();
        let complete = pushback.is_none() && !fields.cached && (success || !ids.is_empty());
        self.land(flight, |id| pushback.is_none() && !complete && !ids.contains(&id));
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
        self.mixing.answered(client, is_other_quota);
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
            let arrived = (self.events, now);
            let policy = self.policy(id, &report.name);
            let price = policy.cost(route, cost);
            let refused = pushback.is_some()
                && (named(report) || report.remaining.is_some_and(|remaining| remaining < price));
            let stake = flight.stakes.iter().find(|stake| stake.policy == id);
            // A refusal bears out its own report that nothing is left.
            let is_odd = (pushback.is_none() || report.remaining >= Some(price))
                && policy.is_odd(report, route, stake);
            let changes_limit = policy.changes_limit(report);
            if !is_odd || !policy.is_reported() {
                policy.update(report, route, price, flight.departed.1, now);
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
            if policy.observe(&report, route, seen) || changes_limit {
                self.mixing.contradicted();
            }
        }

        let Some(pushback) = pushback else {
            self.streak.end();
            self.slots.succeed();
            for stake in &flight.stakes {
                self.policies
                    .entry(stake.policy)
                    .and_modify(|policy| policy.partition(stake.partition, now).slots.succeed());
            }
            return (Micros::ZERO, false);
        };
        self.streak.add(flight.departed, self.events);
        let wait = self.streak.wait(pushback, is_retry, bounds, random, now);
        let (policy, reason) = (pushback.policy.clone(), pushback.reason.clone());
        let hold = Hold { until: now + wait, certain: true, policy, reason, remaining: None };
        (wait, self.back_off(route, pushback, violated, hold, bounds.memory(), now))
    }

    /// Takes the slots that a server keeps while it streams a response on `route`, if any limit on
    /// requests in flight is known.
    pub(crate) fn keep_slots(&mut self, route: &Route, now: Micros) -> Option<Kept> {
        let mut partitions = Vec::new();
        for id in self.covering(route).0 {
            if let Some(policy) = self.policies.get_mut(&id).filter(|policy| policy.concurrency) {
                let key = policy.partition_key(route);
                policy.partition(key, now).slots.take(now);
                partitions.push((id, key));
            }
        }
        (!partitions.is_empty() || self.slots.is_lowered()).then(|| {
            self.slots.take(now);
            Kept(partitions)
        })
    }

    pub(crate) fn free_slots(&mut self, Kept(partitions): Kept, now: Micros) {
        self.slots.free();
        for (id, key) in partitions {
            self.policies.entry(id).and_modify(|policy| policy.partition(key, now).slots.free());
        }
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

    pub(super) fn policy(&mut self, id: u64, name: &str) -> &mut Policy {
        if self.policies.len() >= MAX_POLICIES && !self.policies.contains_key(&id) {
            let stalest =
                self.policies.iter().min_by_key(|(_, policy)| policy.heard).map(|(&id, _)| id);
            stalest.and_then(|id| self.policies.remove(&id));
        }
        self.policies.entry(id).or_insert_with(|| Policy::new(name))
    }
}
