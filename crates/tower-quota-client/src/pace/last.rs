//! A policy's last answer, and what can be learnt by comparing the next one with it.

use tower_quota_core::Micros;
use tower_quota_wire::Reported;

use super::free::Sign;
use super::route::Route;
use super::split::Split;
use super::terms::Terms;

#[derive(Clone, Copy, Debug)]
pub(super) struct Last {
    object: u64,
    pattern: u64,
    shape: u64,
    pub(super) departed: Micros,
    at: Micros,
    remaining: Option<u64>,
    /// Until when its own charge has to show, and until when nothing can come back.
    shows_until: Micros,
    frozen_until: Micros,
    /// Until when it is unlikely that a whole unit comes back.
    steady_until: Micros,
}

impl Last {
    /// `departed` is when its request was sent.
    pub(super) fn new(
        report: &Reported,
        route: &Route,
        terms: &Terms,
        cost: u64,
        [departed, now]: [Micros; 2],
    ) -> Self {
        let reset = report.reset.map(Micros::from).unwrap_or_default();
        let until_reset = reset - Micros::SECOND;
        // A nameless quota with a reset and no window is the plain kind that comes back all at once.
        let is_plain = report.name.is_empty() && report.window.is_none() && !report.gradual;
        let remaining = report.remaining.unwrap_or(0);
        let is_spread =
            remaining > 0 && reset.ceil_seconds() == terms.time_for(remaining).ceil_seconds();
        let trickles = report.gradual || is_spread || (1..cost).contains(&remaining);
        let shown = if report.remaining == report.limit { 0 } else { cost };
        Self {
            object: route.object,
            pattern: route.pattern,
            shape: route.shape,
            departed,
            at: now,
            remaining: report.remaining,
            shows_until: departed + terms.time_for(shown).min(until_reset),
            frozen_until: if is_plain && report.remaining == Some(0) {
                departed + until_reset
            } else {
                Micros::ZERO
            },
            steady_until: if trickles {
                departed + Micros(terms.time_for(1).0 / 4)
            } else {
                // A reset that is measured against `Date` has been rounded twice.
                departed + (until_reset - Micros::SECOND)
            },
        }
    }

    pub(super) fn partition_key(&self, split: Split) -> u64 {
        split.key(self.object, self.pattern, self.shape)
    }

    /// Whether `report` leaves more than this answer for another object allows, so that it is not
    /// of the same quota. It is `untouched` if only its own request has spent from it.
    pub(super) fn contradicts(
        &self,
        report: &Reported,
        route: &Route,
        untouched: bool,
        [departed, now]: [Micros; 2],
    ) -> bool {
        self.object != route.object
            && self.came_before(departed)
            && (untouched && now < self.shows_until
                || report.remaining > self.remaining && now < self.frozen_until)
    }

    /// Whether a request that left at `departed` was decided after this one.
    pub(super) fn came_before(&self, departed: Micros) -> bool {
        self.at <= departed
    }

    /// What it suggests that an admitted request left `remaining`. Its route `is_alone` if no other can
    /// have spent since this answer. It was `on_trial` if it was sent as free.
    pub(super) fn sign(
        &self,
        remaining: u64,
        route: &Route,
        is_alone: bool,
        on_trial: bool,
        [departed, now]: [Micros; 2],
    ) -> Option<Sign> {
        let (before, is_same_route) = (self.remaining?, self.shape == route.shape);
        if remaining < before && is_alone {
            return Some(Sign::Fell);
        }
        // Two objects of one route may each have a quota, and stand alike.
        let is_comparable =
            self.came_before(departed) && (!is_same_route || self.object == route.object);
        if remaining != before || !is_comparable || now >= self.steady_until {
            return None;
        }
        match remaining {
            1.. => Some(Sign::Unchanged),
            0 if on_trial || !is_same_route => Some(Sign::AdmittedWhenSpent),
            0 => None,
        }
    }
}
