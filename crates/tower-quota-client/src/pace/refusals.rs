//! After a refusal: how long to wait, and which other requests wait too.

use std::hash::BuildHasher;

use tower_quota_core::Micros;
use tower_quota_wire::{Pushback, Reach, Signal};

use super::gate::Hold;
use super::policy::Split;
use super::route::Route;
use super::state::State;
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
    pub(super) fn add(&mut self, departed: (u64, Micros), event: u64) {
        if departed.0 > self.event {
            self.was_too_short = self.length > 0 && departed.1 >= self.until;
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

impl State {
    /// Holds up every request that a refusal concerns. Returns whether that is all of them.
    pub(super) fn back_off(
        &mut self,
        route: &Route,
        pushback: &Pushback,
        mut violated: Vec<u64>,
        hold: Hold,
        memory: Micros,
        now: Micros,
    ) -> bool {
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
        if violated.is_empty() {
            if concurrency {
                self.slots.lower();
            } else {
                self.pause.extend(hold, memory, now);
                self.slots.restart();
            }
            return !concurrency;
        }

        self.refused.learn(route, &violated);
        let mut everywhere = false;
        for id in violated {
            let universal = self.admitted.is_universal(route, id);
            let policy = self.policy(id, "");
            if policy.concurrency {
                policy.partition(policy.partition_key(route), now).slots.lower();
            } else {
                policy.pause(route, hold.clone(), memory, now);
                everywhere |= universal && !policy.is_split() && policy.model.is_none();
            }
        }
        everywhere
    }
}
