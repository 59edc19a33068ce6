//! When a round under a limit begins and ends.

use super::watch::CROWD;
use super::{Capacity, HEADROOM, Phase, Stage};
use crate::overload::round::Round;
use crate::time::Micros;

impl Capacity {
    /// In shadow mode no limit can be tried, so there is overload for as long as the backlog grows.
    pub(super) fn observe_in_shadow(&mut self, now: Micros) {
        let (round, work) = (&self.round, self.round.counted_work());
        if round.answers < 48 || round.length() < self.latency().max(100_000.0) {
            return;
        }
        if f64::from(round.arrivals) > 1.15 * f64::from(round.answers)
            && self.is_crowded(work, CROWD)
        {
            self.is_proven = true;
            self.enter(Phase::Cruising(0), HEADROOM * work, now);
        } else {
            self.open(1.0, now);
        }
    }

    /// Takes the search a step further, at an answer to a request that was seated `since` then.
    pub(super) fn advance(&mut self, since: Micros, is_shedding: bool, now: Micros) {
        let measured = self.round.measure(self.routes.heavy());
        let (latency, samples) = (self.routes.heavy() * measured.slowdown, self.samples());
        match (self.stage, self.phase) {
            (Stage::Draining, _) if self.in_flight() >= self.limit => {}
            (Stage::Draining, phase) => {
                if let Phase::Testing(_) = phase {
                    self.end_first_backlog(now);
                }
                let latency = self.limit as f64 / self.peak_work * self.routes.heavy();
                self.round = Round::new(now);
                self.stage = Stage::SettlingUntil(
                    now + Micros(latency.min(2.0 * self.routes.heavy() * self.slowdown) as u64),
                );
            }
            (Stage::SettlingUntil(until), _) if now < until || since < self.round.start => {}
            (Stage::SettlingUntil(_), _) => {
                (self.stage, self.round) = (Stage::Measuring, Round::new(now))
            }
            (Stage::Measuring, _) => {
                let length = self.round.length();
                let is_exact = samples >= 16.0 && measured.noise < 0.07;
                let longest =
                    (2.0 * latency).max(if self.is_proven { 300_000.0 } else { 120_000.0 });
                if samples >= 3.0
                    && length >= latency.max(40_000.0)
                    && (is_exact || length >= longest)
                {
                    self.end_round(measured, is_shedding, now);
                }
            }
        }
    }

    /// The backlog from before the limit has drained. The service was full meanwhile, so its answers show its peak
    /// work, unless their callers had gone.
    fn end_first_backlog(&mut self, now: Micros) {
        self.stale_before = now;
        if self.samples() >= 16.0 {
            let least = if self.round.has_waste() { self.peak_work } else { 0.0 };
            self.peak_work = self.round.counted_work().max(least);
        }
    }
}
