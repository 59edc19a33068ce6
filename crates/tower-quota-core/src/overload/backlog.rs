//! Telling a backlog that has to be shed from a burst that the queue can hold.
//!
//! Shedding starts when the backlog has grown for three quarters of a second, would take that long to clear, has
//! stood for two seconds, or has been given up by several callers.

use super::hang_ups::HangUps;
use crate::time::Micros;

/// A backlog this long does not come about by chance while a fifth of the capacity is spare.
const UNLIKELY_LENGTH: u64 = 48;
const CHECK_INTERVAL: Micros = Micros(125_000);
/// A backlog that is worked off in less than this many microseconds is not worth a refusal.
const HARMLESS: f64 = 20_000.0;
/// A backlog that is younger than this, and would be worked off in this time, may be a passing burst.
const BURST: Micros = Micros(750_000);
/// A shorter queue counts too once it has not been empty for this long and this many requests.
const STANDING_TIME: Micros = Micros::from_seconds(2);
const STANDING_REQUESTS: u32 = 500;
/// A queue is no use once so many callers have given up in it.
const MAX_HANG_UPS: u32 = 4;

/// The history of the requests beyond the limit, whether queued or in flight.
#[derive(Debug, Default)]
pub(super) struct Backlog {
    next_check: Micros,
    /// Its length at the last check, and how many requests had ever been queued by then.
    length: u64,
    tickets: u64,
    /// It reaches 8 if the backlog grows fast at two checks in a row, or does not shrink for a second.
    growth_score: u32,
    growing_since: Micros,
    /// Until then a backlog is the same overload again, and no burst.
    same_overload_until: Micros,
    /// When the queue was last empty. Since then, so many requests have been served from it, or have given up.
    last_empty: Micros,
    served: u32,
    hang_ups: HangUps,
}

impl Backlog {
    pub(super) fn note_empty_queue(&mut self, now: Micros) {
        (self.last_empty, self.served, self.hang_ups) = (now, 0, HangUps::default());
    }

    pub(super) fn count_served(&mut self) {
        self.served = self.served.saturating_add(1);
    }

    pub(super) fn count_hang_up(&mut self, key: u64, sole_caller: Option<u64>) {
        self.hang_ups.add(key, sole_caller);
    }

    pub(super) fn is_abandoned(&self) -> bool {
        self.hang_ups.count >= MAX_HANG_UPS
    }

    pub(super) fn note_shedding(&mut self, now: Micros) {
        self.same_overload_until = now + STANDING_TIME;
    }

    pub(super) fn forget_growth(&mut self) {
        self.growth_score = 0;
    }

    pub(super) fn is_check_due(&self, now: Micros) -> bool {
        now >= self.next_check
    }

    /// Records the backlog's present `length`, and returns whether it calls for shedding.
    pub(super) fn check(
        &mut self,
        length: u64,
        tickets: u64,
        time_to_clear: f64,
        now: Micros,
    ) -> bool {
        let has_held = now < self.next_check + Micros::SECOND && length >= self.length;
        if has_held {
            let is_steep = 4 * (length - self.length) > tickets - self.tickets;
            self.growth_score += if is_steep { 4 } else { 1 };
        } else {
            self.growth_score /= 2;
            self.growing_since = now;
        }
        (self.length, self.tickets, self.next_check) = (length, tickets, now + CHECK_INTERVAL);

        let is_burst = now > self.same_overload_until
            && now - self.growing_since < BURST
            && time_to_clear < BURST.0 as f64;
        let has_grown = self.growth_score >= 8 && length >= UNLIKELY_LENGTH && !is_burst;
        let has_stood = self.growth_score >= 2
            && now - self.last_empty >= STANDING_TIME
            && self.served >= STANDING_REQUESTS;
        time_to_clear > HARMLESS && (has_grown || has_stood)
    }
}
