//! What each caller and each priority has asked for and been given of late, in time of service.

use std::collections::HashMap;

use super::Arrival;
use crate::priority::Priority;

/// All shares are halved after this many admissions, or more for a larger service.
const HALF_LIFE: u64 = 256;
/// Bounds the callers that are remembered, when most are never admitted.
const MAX_CALLERS: usize = 16_384;
/// Until this many have been admitted, what callers ask for has to stand in for what they get.
const SETTLED: u64 = 64;

#[derive(Debug, Default)]
pub(super) struct Fairness {
    callers: HashMap<(Priority, u64), Share>,
    levels: [Level; 4],
    admissions: u64,
    next_halving: u64,
    /// A priority that has had none of this many admissions is taken to get nothing.
    recent: u64,
}

#[derive(Clone, Copy, Debug, Default)]
struct Share {
    asked: f64,
    given: f64,
    /// What its latest request weighs.
    weight: f64,
    waiting: u32,
}

#[derive(Clone, Copy, Debug, Default)]
struct Level {
    /// Those of its largest caller.
    most_asked: f64,
    most_given: f64,
    last_admission: Option<u64>,
}

impl Fairness {
    pub(super) fn arrive(&mut self, arrival: Arrival, weight: f64) {
        while self.callers.len() >= MAX_CALLERS && self.halve() {}
        let share = self.callers.entry((arrival.priority, arrival.key)).or_default();
        (share.asked, share.weight) = (share.asked + weight, weight);
        let level = &mut self.levels[arrival.priority as usize];
        level.most_asked = level.most_asked.max(share.asked);
    }

    /// Notes that a request waits, and returns what its caller will have had when its turn comes.
    pub(super) fn join(&mut self, arrival: Arrival, weight: f64) -> u64 {
        let share = self.callers.entry((arrival.priority, arrival.key)).or_default();
        share.waiting += 1;
        (share.given + f64::from(share.waiting - 1) * weight) as u64
    }

    pub(super) fn leave(&mut self, arrival: Arrival) {
        self.callers.entry((arrival.priority, arrival.key)).and_modify(|share| share.waiting -= 1);
    }

    /// `usual` is how many requests the service has in flight when it is full.
    pub(super) fn admit(&mut self, arrival: Arrival, weight: f64, usual: u64) {
        let share = self.callers.entry((arrival.priority, arrival.key)).or_default();
        share.given += weight;
        self.admissions += 1;
        let level = &mut self.levels[arrival.priority as usize];
        (level.most_given, level.last_admission) =
            (level.most_given.max(share.given), Some(self.admissions));
        self.recent = SETTLED + 4 * usual;
        if self.admissions >= self.next_halving {
            self.next_halving = self.admissions + HALF_LIFE.max(4 * usual);
            self.halve();
        }
    }

    /// Whether all that this caller asks for can be served, so that its requests only have to wait
    /// a little: a lower priority still gets something, or another caller gets more.
    pub(super) fn fits(&self, arrival: Arrival) -> bool {
        let share = self.callers.get(&(arrival.priority, arrival.key)).copied().unwrap_or_default();
        let (lower, level) =
            (&self.levels[..arrival.priority as usize], &self.levels[arrival.priority as usize]);
        let asked = share.asked + 2.0 * share.weight;
        let is_served = |level: &Level| {
            level.last_admission.is_some_and(|last| self.admissions - last < self.recent)
        };
        lower.iter().any(is_served)
            || asked < 0.8 * level.most_given
            || self.admissions < SETTLED
                && (3.0 * asked < level.most_asked
                    || lower.iter().any(|level| level.most_asked > 0.0))
    }

    /// Returns whether any caller could still be forgotten.
    fn halve(&mut self) -> bool {
        for level in &mut self.levels {
            (level.most_asked, level.most_given) = (level.most_asked / 2.0, level.most_given / 2.0);
        }
        self.callers.retain(|_, share| {
            (share.asked, share.given) = (share.asked / 2.0, share.given / 2.0);
            share.waiting > 0 || share.asked > share.weight / 4.0
        });
        self.callers.values().any(|share| share.waiting == 0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether a new caller of high priority fits, after another has made these requests.
    fn fits_after(priority: Priority, asked: u32, admitted: u32) -> bool {
        let mut fairness = Fairness::default();
        let other = Arrival { key: 1, priority, ..Arrival::default() };
        let new = Arrival { key: 2, priority: Priority::High, ..other };
        (0..asked).for_each(|_| fairness.arrive(other, 10.0));
        (0..admitted).for_each(|_| fairness.admit(other, 10.0, 8));
        fairness.arrive(new, 10.0);
        fairness.fits(new)
    }

    #[test]
    fn what_was_asked_and_given_fades_more_slowly_in_a_larger_service() {
        for (usual, halved) in [(8, 4.0), (100, 2.0)] {
            let mut fairness = Fairness::default();
            let [once, twice, busy] = [1, 2, 3].map(|key| Arrival { key, ..Arrival::default() });
            fairness.admit(busy, 0.0, usual);
            [once, twice, twice].into_iter().for_each(|arrival| fairness.arrive(arrival, 8.0));
            fairness.admit(twice, 8.0, usual);
            (0..600).for_each(|_| fairness.admit(busy, 0.0, usual));
            let level = fairness.levels[Priority::Normal as usize];
            assert_eq!([level.most_asked, level.most_given], [16.0 / halved, 8.0 / halved]);
            assert_eq!(fairness.recent, SETTLED + 4 * usual);
            // A caller is forgotten once it has asked for no more than a quarter of a request.
            assert_eq!(fairness.callers.contains_key(&(Priority::Normal, 1)), halved < 4.0);
            assert_eq!(fairness.join(twice, 8.0), (8.0 / halved) as u64);
        }
    }

    #[test]
    fn a_flood_of_callers_is_forgotten_but_not_one_who_waits() {
        let (mut fairness, waiting) = (Fairness::default(), Arrival::default());
        fairness.arrive(waiting, 8.0);
        fairness.join(waiting, 8.0);
        (1..20_000).for_each(|key| fairness.arrive(Arrival { key, ..waiting }, 8.0));
        assert!(fairness.callers.len() < 4000);
        assert_eq!(fairness.join(waiting, 8.0), 8);
    }

    #[test]
    fn a_caller_fits_if_a_lower_priority_is_served_or_an_equal_gets_far_more() {
        for (priority, asked, admitted, fits) in [
            (Priority::Low, 100, 100, true),
            (Priority::Critical, 100, 100, false),
            (Priority::High, 100, 100, true),
            (Priority::High, 3, 3, false),
            // Before many have been admitted, what they ask for decides.
            (Priority::Low, 1, 0, true),
            (Priority::High, 10, 0, true),
            (Priority::High, 9, 0, false),
        ] {
            assert_eq!(
                fits_after(priority, asked, admitted),
                fits,
                "{priority:?} {asked} {admitted}"
            );
        }
    }
}
