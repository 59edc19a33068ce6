//! What each caller and each priority has asked for and been given of late, in time of service.

use std::collections::HashMap;

use super::Arrival;
use crate::priority::Priority;
use crate::time::Micros;

/// All shares are halved after this many admissions, or more for a larger service.
const HALF_LIFE: u64 = 256;
/// Bounds the callers that are remembered, when most are never admitted.
const MAX_CALLERS: usize = 16_384;
/// Until this many have been admitted, what callers ask for has to stand in for what they get.
const SETTLED: u64 = 64;
/// After so many requests in a row that have held a seat for nothing, a caller gets one seat at a time.
const WASTEFUL: u32 = 3;
/// It gets another after this long, in case that request never ends.
const TRIAL: Micros = Micros::from_seconds(4);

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
    /// How many of its requests in a row have held a seat for nothing.
    wasted: u32,
    /// When it was last given the one seat that it then gets.
    trial: Option<Micros>,
}

#[derive(Clone, Copy, Debug, Default)]
struct Level {
    /// What the largest caller of this priority has asked for and been given.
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
        if let Some(share) = self.callers.get_mut(&(arrival.priority, arrival.key)) {
            share.waiting -= 1;
        }
    }

    /// `usual` is how many requests the service has in flight when it is full.
    pub(super) fn admit(&mut self, arrival: Arrival, weight: f64, usual: u64, now: Micros) {
        let share = self.callers.entry((arrival.priority, arrival.key)).or_default();
        share.given += weight;
        share.trial = (share.wasted >= WASTEFUL).then_some(now);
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

    pub(super) fn answer(&mut self, arrival: Arrival) {
        if let Some(share) = self.callers.get_mut(&(arrival.priority, arrival.key)) {
            (share.wasted, share.trial) = (0, None);
        }
    }

    /// Notes that a request which was seated `since` then has come to nothing. If it `has_hung`, that is its caller's fault.
    pub(super) fn waste(&mut self, arrival: Arrival, since: Micros, has_hung: bool) {
        if let Some(share) = self.callers.get_mut(&(arrival.priority, arrival.key)) {
            share.wasted = share.wasted.saturating_add(has_hung.into());
            share.trial.take_if(|trial| *trial <= since);
        }
    }

    /// Whether the caller wastes seats, and already has one or waits for one.
    pub(super) fn is_barred(&self, arrival: Arrival, now: Micros) -> bool {
        self.callers.get(&(arrival.priority, arrival.key)).is_some_and(|share| {
            share.wasted >= WASTEFUL
                && (share.waiting > 0 || share.trial.is_some_and(|trial| now - trial < TRIAL))
        })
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
        let fits_by_service = lower.iter().any(is_served) || asked < 0.8 * level.most_given;
        let fits_by_demand =
            || 3.0 * asked < level.most_asked || lower.iter().any(|level| level.most_asked > 0.0);
        fits_by_service || self.admissions < SETTLED && fits_by_demand()
    }

    /// Halves all shares, and forgets the callers who have little left. Returns whether halving again could forget more.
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
