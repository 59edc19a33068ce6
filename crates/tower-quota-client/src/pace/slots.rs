use super::gate::{Clearance, Hold, PROBE, cautiously_not_before};
use tower_quota_core::Micros;

/// A cap on requests in flight that a refusal lowers and successes raise again.
#[derive(Debug, Default)]
pub(super) struct Slots {
    in_flight: u64,
    last_taken: Micros,
    cap: Option<u64>,
    /// The cap comes from a concurrency refusal, so it is firm and only creeps. Otherwise it
    /// follows a pause, and doubles in each round trip.
    lowered: bool,
    successes: u64,
}

/// Rounds of successes for each step up of a lowered cap: every step too far costs a refusal.
const ROUNDS: u64 = 20;

impl Slots {
    /// `limit` is the server's own figure, if it gives one.
    pub(super) fn gate(&self, limit: Option<u64>, now: Micros) -> Clearance {
        let firm = self.cap.filter(|_| self.lowered).into_iter().chain(limit).min();
        if firm.is_some_and(|cap| self.in_flight >= cap.max(1)) {
            return Err(Hold { until: Micros(u64::MAX), ..Hold::default() });
        }
        if self.cap.is_some_and(|cap| self.in_flight >= cap) {
            cautiously_not_before(self.last_taken + PROBE, now)
        } else {
            Ok(())
        }
    }

    pub(super) fn take(&mut self, now: Micros) {
        (self.in_flight, self.last_taken) = (self.in_flight + 1, now);
    }

    pub(super) fn free(&mut self) {
        self.in_flight = self.in_flight.saturating_sub(1);
    }

    pub(super) fn is_lowered(&self) -> bool {
        self.lowered
    }

    /// After a concurrency refusal, of a request that is no longer counted in flight. The others
    /// that are refused with it bring the cap down to what the server takes.
    pub(super) fn lower(&mut self) {
        (self.cap, self.lowered, self.successes) =
            (Some(self.in_flight.min(self.cap.unwrap_or(u64::MAX)).max(1)), true, 0);
    }

    /// After a pause, one request goes first and the others follow in growing numbers.
    pub(super) fn restart(&mut self) {
        if !self.lowered {
            self.cap = Some(1);
        }
    }

    pub(super) fn succeed(&mut self) {
        let Some(cap) = &mut self.cap else { return };
        self.successes += 1;
        if !self.lowered || self.successes >= ROUNDS * *cap {
            (*cap, self.successes) = (*cap + 1, 0);
        }
    }
}
