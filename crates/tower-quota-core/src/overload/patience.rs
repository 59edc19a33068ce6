//! How long callers wait for an answer before they give up.

use super::hang_ups::HangUps;

/// The estimate goes by this many requests.
const MEMORY: u32 = 8;

#[derive(Debug, Default)]
pub(super) struct Patience {
    time: f64,
    hang_ups: HangUps,
}

impl Patience {
    /// In microseconds. It is endless until enough callers have given up.
    pub(super) fn time(&self) -> f64 {
        if self.hang_ups.count < MEMORY { f64::INFINITY } else { self.time }
    }

    pub(super) fn hang_up(&mut self, time: f64, key: u64, sole_caller: Option<u64>) {
        if self.hang_ups.add(key, sole_caller) {
            self.time += (time - self.time) / f64::from(self.hang_ups.count.min(MEMORY));
        }
    }

    /// A caller who has waited longer for an answer shows that not all are so impatient.
    #[inline]
    pub(super) fn answer(&mut self, time: f64) {
        self.time += (time - self.time).max(0.0) / f64::from(MEMORY);
    }
}
