use super::gate::{Gate, Hold};
use tower_quota_core::Micros;

/// A cap on requests in flight that a refusal lowers and successes raise again.
#[derive(Debug, Default)]
pub(super) struct Slots {
    pub(super) in_flight: u64,
    cap: Option<u64>,
    /// Below this the cap doubles in each round trip; above it, it creeps.
    safe: u64,
    successes: u64,
}

/// Rounds of successes for each step above the safe number: every step too far costs a refusal.
const ROUNDS: u64 = 20;

impl Slots {
    /// `limit` is the server's own figure, if it gives one.
    pub(super) fn gate(&self, limit: Option<u64>) -> Gate {
        let cap = self.cap.into_iter().chain(limit).min().unwrap_or(u64::MAX).max(1);
        if self.in_flight < cap {
            Ok(())
        } else {
            Err(Hold { until: Micros(u64::MAX), ..Hold::default() })
        }
    }

    /// After a concurrency refusal, of a request that is no longer counted in flight. The others
    /// that are refused with it bring the cap down to what the server takes.
    pub(super) fn lower(&mut self) {
        (self.cap, self.safe, self.successes) =
            (Some(self.in_flight.min(self.cap.unwrap_or(u64::MAX)).max(1)), 0, 0);
    }

    /// After a pause, one request goes first and the others follow in growing numbers.
    pub(super) fn restart(&mut self) {
        if self.cap.is_none() || self.safe > 0 {
            (self.cap, self.safe) = (Some(1), u64::MAX);
        }
    }

    pub(super) fn succeed(&mut self) {
        let Some(cap) = &mut self.cap else { return };
        self.successes += 1;
        if *cap < self.safe || self.successes >= ROUNDS * *cap {
            (*cap, self.successes) = (*cap + 1, 0);
        }
    }
}
