//! All that is known of one origin and credential.

use std::collections::{HashMap, HashSet};
use std::hash::{BuildHasher, RandomState};

use tower_quota_core::{Cost, Micros};

use super::coverage::Coverage;
use super::gate::{Clearance, Hold, PROBE, Pause, cautiously_not_before};
use super::mixing::Mixing;
use super::moment::Moment;
use super::policy::{Policy, Stake, is_zero_cost};
use super::refusals::Streak;
use super::route::Route;
use super::slots::Slots;
use crate::bounds::Bounds;

pub(super) const MAX_POLICIES: usize = 128;
/// The key in `probes` of the requests about which nothing at all can be inferred.
const UNKNOWN_ROUTE: u64 = 0;

#[derive(Debug, Default)]
pub(crate) struct State {
    pub(super) hasher: RandomState,
    /// Counts departures and arrivals, to put them in order where the clock cannot.
    pub(super) events: u64,
    pub(super) policies: HashMap<u64, Policy>,
    /// The policies that each route's answers have listed, and those that have refused it.
    pub(super) admitted: Coverage,
    pub(super) refused: Coverage,
    /// The models that have been answered, once any has had a quota of its own.
    pub(super) models: HashSet<u64>,
    /// When the next request may join those that are finding out about a new route.
    probes: HashMap<u64, Micros>,
    /// Whether an answer has shown if the API sends headers.
    pub(super) heard: bool,
    /// A refusal that named no policy holds up everything.
    pub(super) pause: Pause,
    pub(super) streak: Streak,
    pub(super) slots: Slots,
    pub(crate) mixing: Mixing,
}

/// A request on its way.
#[derive(Debug)]
pub(crate) struct Flight {
    pub(super) departed: Moment,
    pub(super) stakes: Vec<Stake>,
    /// It costs nothing under any policy, or seems to.
    pub(super) is_free: bool,
    probe: Option<u64>,
}

/// The policies and partitions in which a streamed response has a slot.
pub(crate) struct Kept(Vec<(u64, u64)>);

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
            (None, [None, None]) => Some(UNKNOWN_ROUTE),
            (None, _) => Some(route.id()),
        };
        (policies, probe)
    }

    /// Equal for requests that wait for the same things, and so should take turns.
    pub(crate) fn lane(&self, route: &Route, cost: Option<&Cost>) -> u64 {
        let covering = self.covering(route).0;
        let partition =
            |policy: &Policy| (policy.partition_key(route), policy.is_free(route, cost));
        let partitions = covering.iter().map(|id| (id, self.policies.get(id).map(partition)));
        self.hasher.hash_one((partitions.collect::<Vec<_>>(), self.is_free(&covering, route, cost)))
    }

    /// Whether a request costs nothing under all the rate policies in `covering` or, where none is
    /// known, by the caller's word.
    fn is_free(&self, covering: &[u64], route: &Route, cost: Option<&Cost>) -> bool {
        let policies = covering.iter().filter_map(|id| self.policies.get(id));
        let mut rates = policies.filter(|policy| !policy.concurrency).peekable();
        match rates.peek() {
            Some(_) => rates.all(|policy| policy.is_free(route, cost)),
            None => cost.is_some_and(is_zero_cost),
        }
    }

    pub(crate) fn is_heard(&self) -> bool {
        self.heard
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
        let is_free = self.is_free(&covering, route, cost);
        let own: [Clearance; 3] = [
            self.pause.gate(is_free, now),
            self.slots.gate(None, now),
            probe
                .and_then(|key| self.probes.get(&key))
                .map_or(Ok(()), |&next| cautiously_not_before(next, now)),
        ];
        let policies = covering
            .iter()
            .filter_map(|id| self.policies.get(id))
            .map(|policy| policy.gate(route, cost, bounds.memory(), now).map(drop));
        let holds = own.into_iter().chain(policies).filter_map(Result::err);
        if let Some(hold) = holds.max_by_key(|hold| (hold.certain, hold.until)) {
            return Err(hold);
        }

        if probe == Some(UNKNOWN_ROUTE) {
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
        let stakes = self.stake(covering, route, cost, bounds.memory(), now);
        Ok(Flight { departed: Moment { event: self.events, time: now }, stakes, is_free, probe })
    }

    /// The flight of the request to `route` that a redirect made of `first`, without asking.
    pub(crate) fn follow(
        &mut self,
        first: &Flight,
        route: &Route,
        memory: Micros,
        now: Micros,
    ) -> Flight {
        let stakes = self.stake(self.covering(route).0, route, None, memory, now);
        let departed = Moment { event: self.events, time: first.departed.time };
        Flight { departed, stakes, is_free: false, probe: None }
    }

    fn stake(
        &mut self,
        policies: Vec<u64>,
        route: &Route,
        cost: Option<&Cost>,
        memory: Micros,
        now: Micros,
    ) -> Vec<Stake> {
        self.slots.take(now);
        self.events += 1;
        let stake = |id| Some(self.policies.get_mut(&id)?.stake(id, route, cost, memory, now));
        policies.into_iter().filter_map(stake).collect()
    }

    /// Ends a flight that got no answer. The server may have counted it if it was `sent`.
    pub(crate) fn abandon(&mut self, flight: &Flight, sent: bool) {
        self.end_flight(flight, |_| sent);
    }

    /// `spent` says of each policy whether the request has to be taken off what is known to be left.
    pub(super) fn end_flight(&mut self, flight: &Flight, spent: impl Fn(u64) -> bool) {
        self.slots.free();
        if let Some(key) = flight.probe {
            self.probes.remove(&key);
        }
        for stake in &flight.stakes {
            if let Some(policy) = self.policies.get_mut(&stake.policy) {
                policy.release(stake, spent(stake.policy));
            }
        }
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
            if let Some(policy) = self.policies.get_mut(&id) {
                policy.partition(key, now).slots.free();
            }
        }
    }

    pub(super) fn policy(&mut self, id: u64, name: &str) -> &mut Policy {
        if self.policies.len() >= MAX_POLICIES && !self.policies.contains_key(&id) {
            let stalest = self.policies.iter().min_by_key(|(_, policy)| policy.heard);
            if let Some((&id, _)) = stalest {
                self.policies.remove(&id);
            }
        }
        self.policies.entry(id).or_insert_with(|| Policy::new(name))
    }
}
