//! After a refusal: how long to wait, and which other requests wait too.

use std::hash::BuildHasher;

use tower_quota_core::Micros;
use tower_quota_wire::{Pushback, Reach, Signal};

use super::gate::Hold;
use super::moment::Moment;
use super::policy::Policy;
use super::route::Route;
use super::split::Split;
use super::state::{Flight, State};
use crate::bounds::Bounds;

/// Refusals with no other answer between them.
#[derive(Debug, Default)]
pub(super) struct Streak {
    length: u32,
    /// The event at which the last of them arrived, and when its wait ends.
    event: u64,
    until: Micros,
    /// A request that left after that was refused all the same.
    was_too_short: bool,
}

impl Streak {
    pub(super) fn end(&mut self) {
        (self.length, self.was_too_short) = (0, false);
    }

    /// Requests that were already on their way are refused for the same cause, not a new one.
    pub(super) fn add(&mut self, departed: Moment, event: u64) {
        if departed.event > self.event {
            self.was_too_short = self.length > 0 && departed.time >= self.until;
            (self.length, self.event) = (self.length.saturating_add(1), event);
        }
    }

    /// The server's own wait, or the backoff if that is longer and the server's is none, zero or
    /// has proved too short. `random` is in 0..1.
    pub(super) fn wait(
        &mut self,
        pushback: &Pushback,
        is_retry: bool,
        bounds: &Bounds,
        random: f64,
        now: Micros,
    ) -> Micros {
        let hint = pushback.wait.map(Micros::from).filter(|&hint| hint > Micros::ZERO);
        let is_trusted = hint.is_some() && !is_retry && !self.was_too_short;
        let backoff =
            if is_trusted { Micros::ZERO } else { bounds.backoff(self.length.max(1), random) };
        let wait = hint.map_or(backoff, |hint| bounds.jittered(hint, random).max(backoff));
        self.until = now + hint.unwrap_or(wait);
        wait
    }
}

/// What has a quota of its own, if a refusal shows that.
pub(super) fn split_of(pushback: &Pushback, route: &Route) -> Option<Split> {
    let in_scope = |word: &str| pushback.scope.iter().any(|part| part.eq_ignore_ascii_case(word));
    match pushback.reach {
        Reach::Object => Some(Split::Objects),
        Reach::Endpoint => Some(Split::Endpoints),
        _ if pushback.scope.iter().any(|word| route.names(word)) => Some(Split::Objects),
        _ if in_scope("route") && in_scope("method") => Some(Split::Endpoints),
        _ => in_scope("route").then_some(Split::Routes),
    }
}

/// How long a request has to wait after its answer, which is zero unless it was refused.
#[derive(Default)]
pub(crate) struct Backoff {
    pub(crate) wait: Micros,
    /// Every other request with its credential has to wait too.
    pub(crate) concerns_all: bool,
}

/// A request that was refused.
pub(super) struct Refused<'a> {
    pub(super) flight: &'a Flight,
    pub(super) route: &'a Route,
    pub(super) pushback: &'a Pushback,
    /// The policies that the headers show to have refused it.
    pub(super) violated: Vec<u64>,
    pub(super) hold: Hold,
}

impl State {
    /// Holds up every request that a refusal concerns. Returns whether that is all of them.
    pub(super) fn back_off(&mut self, refused: Refused<'_>, memory: Micros, now: Micros) -> bool {
        let Refused { flight, route, pushback, mut violated, hold } = refused;
        let concurrency = match pushback.signal {
            Signal::Rate => false,
            Signal::Concurrency => true,
            _ => return false,
        };
        let (split, model) =
            (split_of(pushback, route), route.model.filter(|_| pushback.reach == Reach::Model));
        if violated.is_empty() && (split.is_some() || model.is_some()) {
            let id = self.hasher.hash_one((&pushback.reason, concurrency, model));
            let policy = self.policy(id, "");
            (policy.split, policy.model) = (split.unwrap_or(Split::No), model);
            (policy.concurrency, policy.heard) = (concurrency, now);
            violated.push(id);
        }
        if violated.is_empty() && concurrency {
            self.slots.lower();
            return false;
        }
        if violated.is_empty() {
            // A refusal that names no policy may be a ban or an overload, which spares nothing.
            let spares_free = pushback.policy.is_some() && !flight.is_free;
            self.pause.extend(hold, spares_free, memory, now);
            self.slots.restart();
            return !(spares_free && self.policies.values().any(Policy::has_free_routes));
        }

        self.refused.learn(route, &violated);
        let mut everywhere = false;
        for id in violated {
            let universal = self.admitted.is_universal(route, id);
            let policy = self.policy(id, "");
            if policy.concurrency {
                policy.partition(policy.partition_key(route), now).slots.lower();
            } else {
                let was_free =
                    flight.stakes.iter().any(|stake| stake.policy == id && stake.is_free);
                policy.pause(route, hold.clone(), was_free, memory, now);
                let spares_some =
                    policy.is_split() || policy.model.is_some() || policy.has_free_routes();
                everywhere |= universal && !spares_some;
            }
        }
        everywhere
    }
}
