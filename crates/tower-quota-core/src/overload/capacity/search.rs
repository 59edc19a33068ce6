//! Where the limit goes after each round.

use super::{Capacity, Phase};
use crate::overload::round::Measurement;
use crate::time::Micros;

/// A probe lowers the limit by this factor, to a little below the knee.
const PROBE_CUT: f64 = 1.6;
/// Rounds between two probes.
const CRUISE: u32 = 6;
/// The limit goes once the load has fitted for this long.
const CALM: Micros = Micros::SECOND;

impl Capacity {
    pub(super) fn end_round(&mut self, measured: Measurement, is_shedding: bool, now: Micros) {
        self.has_load_fitted |=
            self.demand.add(&self.round, measured, self.peak_work, self.latency());
        self.slowdown = measured.slowdown;
        match self.phase {
            Phase::Testing(before) => self.test(before, measured, now),
            _ if self.demand.calm >= CALM => {
                let least = measured.slowdown.min(self.min_slowdown);
                self.open(if self.is_min_slowdown_sure { least } else { 1.0 }, now);
            }
            Phase::Cruising(left) => self.cruise(left, measured, is_shedding, now),
            Phase::Probing(streak) => self.probe(streak, measured, now),
            Phase::Open | Phase::Stalled(_) => {}
        }
    }

    /// Lifts a doubtful limit that has made requests no quicker than their slowdown `before`, or else confirms it.
    fn test(&mut self, before: f64, measured: Measurement, now: Micros) {
        let is_quicker = self.round.slowdown() * measured.margin() < before
            && self.round.counted_work() > 0.8 * self.peak_work;
        if !self.is_proven && !is_quicker {
            return self.open(measured.slowdown, now);
        }
        if !self.is_proven {
            self.is_proven = true;
            let limit = self.cruising_limit().min(measured.in_flight);
            return self.enter(Phase::Testing(before), limit, now);
        }
        let has_lost_work = measured.work < (0.85 - measured.noise) * self.peak_work;
        (self.min_slowdown, self.is_min_slowdown_sure) = (measured.slowdown, has_lost_work);
        if !has_lost_work {
            self.peak_work = measured.work;
        }
        if !has_lost_work && self.round.is_swamped() {
            self.descend(1, true, measured, now);
        } else {
            self.enter(Phase::Cruising(1), self.cruising_limit(), now);
        }
    }

    /// Probes further down, toward where the baselines put the knee.
    fn descend(&mut self, streak: u32, is_clear: bool, measured: Measurement, now: Micros) {
        let guess = self.peak_work.max(measured.in_flight / 4.0);
        let cut = measured.in_flight / PROBE_CUT;
        let is_far_above = is_clear && (streak > 1 || measured.slowdown > 2.0);
        self.enter(Phase::Probing(streak), if is_far_above { guess.min(cut) } else { cut }, now);
    }

    /// Ends a round between probes. The next probe is `left` rounds away.
    fn cruise(&mut self, left: u32, measured: Measurement, is_shedding: bool, now: Micros) {
        let rises = std::mem::take(&mut self.rises);
        let tolerance = if rises > 0 || !is_shedding { 1.5 } else { 0.5 };
        let has_no_queue =
            measured.slowdown < (1.05 + measured.noise * tolerance) * self.min_slowdown;
        if !self.is_proven {
            self.raise_until_requests_queue(measured, now);
        } else if self.round.queued == 0 {
            self.enter(Phase::Cruising(left), self.limit as f64, now);
        } else if self.limit == 1 {
            self.cruise_at_one(left, measured, is_shedding, now);
        } else if has_no_queue {
            self.raise(left, rises, measured, now);
        } else if self.is_limit_used(measured) {
            self.follow_peak(left, measured, is_shedding, now);
        } else {
            self.peak_work = measured.work.max(self.peak_work);
            self.enter(Phase::Cruising(left), self.cruising_limit().max(self.limit as f64), now);
        }
    }

    fn is_limit_used(&self, measured: Measurement) -> bool {
        measured.in_flight > 0.85 * self.limit as f64
    }

    fn is_faster_than_ever(&self, measured: Measurement) -> bool {
        measured.slowdown * measured.margin() < self.min_slowdown
    }

    /// For a limit that may cost throughput. More in flight can do a healthy service no harm.
    fn raise_until_requests_queue(&mut self, measured: Measurement, now: Micros) {
        let Measurement { in_flight, slowdown, noise, work } = measured;
        let has_queue = slowdown > (self.cap_by_patience(1.3) + 3.0 * noise) * self.min_slowdown
            && in_flight > self.cap_by_patience(1.3) * self.knee()
            && work < (1.3 + 2.0 * noise) * self.peak_work;
        if has_queue {
            (self.peak_work, self.is_proven) = (work, true);
            return self.enter(Phase::Cruising(0), self.cruising_limit(), now);
        }
        self.is_min_slowdown_sure |= work > (1.3 + noise) * self.peak_work;
        self.peak_work = work.max(self.peak_work);
        self.min_slowdown = self.min_slowdown.min((self.min_slowdown + slowdown) / 2.0);
        let limit =
            if self.is_limit_used(measured) { self.raised_limit(2.0) } else { self.limit as f64 };
        self.enter(Phase::Cruising(0), limit, now);
    }

    /// There is nothing below a limit of one to probe, so now and then it tries two.
    fn cruise_at_one(&mut self, left: u32, measured: Measurement, is_shedding: bool, now: Micros) {
        let is_due = left == 0
            || self.is_faster_than_ever(measured)
            || !is_shedding
            || measured.in_flight < 0.95;
        (self.peak_work, self.min_slowdown) = (1.0 / measured.slowdown, measured.slowdown);
        if is_due {
            self.enter(Phase::Cruising(CRUISE), 2.0, now);
        } else {
            self.enter(Phase::Cruising(left - 1), 1.0, now);
        }
    }

    /// No request waits inside the service, so the knee is further up. The `rises` rounds before found the same.
    fn raise(&mut self, left: u32, rises: u32, measured: Measurement, now: Micros) {
        let is_faster = self.is_faster_than_ever(measured);
        if is_faster {
            self.min_slowdown = measured.slowdown;
        }
        self.peak_work = measured.work.max(self.peak_work);
        (self.rises, self.is_proven) = (rises + 1, rises < 2);
        let limit = self.raised_limit(if rises > 0 { 2.0 } else { 1.4 });
        self.enter(Phase::Cruising(if is_faster || rises > 0 { 0 } else { left }), limit, now);
    }

    fn raised_limit(&self, factor: f64) -> f64 {
        let limit = self.limit as f64;
        (self.cap_by_patience(factor) * limit).max(limit + 1.0)
    }

    /// The service is full, so the round shows its peak work. A probe follows if one is due, or if that has fallen.
    fn follow_peak(&mut self, left: u32, measured: Measurement, is_shedding: bool, now: Micros) {
        let (limit, margin) = (self.limit as f64, measured.margin());
        let is_slower = measured.work * margin < self.peak_work;
        self.peak_work = if is_slower || measured.work > self.peak_work * margin {
            measured.work
        } else {
            0.6 * self.peak_work + 0.4 * measured.work
        };
        // A probe costs work, which only a service that is far behind anyway can spare.
        let can_probe = is_shedding || !self.is_min_slowdown_sure && measured.slowdown > 3.0;
        if (left == 0 || is_slower) && can_probe {
            self.enter(Phase::Probing(0), limit / PROBE_CUT, now);
        } else if is_slower || !is_shedding {
            self.enter(Phase::Cruising(0), limit.max(self.cruising_limit()), now);
        } else {
            self.enter(Phase::Cruising(left - 1), self.cruising_limit(), now);
        }
    }

    /// Takes the slowdown that a probe has found, and probes further down if it may not have reached the knee.
    fn probe(&mut self, streak: u32, measured: Measurement, now: Micros) {
        if measured.slowdown * self.peak_work > (2.0 + 4.0 * measured.noise) * self.previous_limit {
            // Slower than at the higher limit, so the service has changed meanwhile.
            (self.peak_work, self.min_slowdown) = (measured.work, measured.slowdown);
            return self.enter(Phase::Probing(streak + 1), measured.in_flight / PROBE_CUT, now);
        }
        let is_above_knee =
            measured.work > 0.93 * self.peak_work && self.limit > 1 && self.round.queued > 0;
        let is_like_before =
            (measured.slowdown / self.min_slowdown).ln().abs() < 0.05 + 2.0 * measured.noise;
        self.min_slowdown = if is_like_before {
            (self.min_slowdown + measured.slowdown) / 2.0
        } else {
            measured.slowdown
        };
        self.shallow_probes = if is_above_knee { self.shallow_probes + 1 } else { 0 };
        let is_too_high = self.min_slowdown > 2.0 * self.trusted_min_slowdown
            && measured.work > 0.95 * self.peak_work
            || self.shallow_probes >= 3 && self.limit == 2;
        if is_above_knee && (!self.is_min_slowdown_sure || !is_like_before || is_too_high) {
            self.peak_work = (self.peak_work + measured.work) / 2.0;
            self.descend(streak + 1, !is_like_before, measured, now);
        } else {
            self.is_min_slowdown_sure |= !is_above_knee;
            self.peak_work = self.peak_work.min(self.previous_limit / self.min_slowdown);
            if !is_above_knee && is_like_before && streak > 0 {
                self.trusted_min_slowdown = self.min_slowdown;
            }
            let rounds = if is_like_before { CRUISE } else { 2 };
            self.enter(Phase::Cruising(rounds), self.cruising_limit(), now);
        }
    }
}
