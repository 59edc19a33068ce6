//! Where the limit goes after each round.

use super::{Capacity, Phase, Point};
use crate::time::Micros;

/// A probe lowers the limit by this factor, to a little below the knee.
const PROBE_CUT: f64 = 1.6;
/// Rounds between two probes.
const CRUISE: u32 = 6;
/// The limit goes once the load has fitted for this long.
const CALM: Micros = Micros::SECOND;

impl Capacity {
    pub(super) fn end_round(&mut self, point: Point, is_shedding: bool, now: Micros) {
        let has_fitted = self.demand.add(&self.round, point, self.peak, self.latency());
        (self.has_relief, self.slowdown) = (self.has_relief || has_fitted, point.slowdown);
        match self.phase {
            Phase::Testing(before) => self.test(before, point, now),
            _ if self.demand.calm >= CALM => self
                .open(if self.is_floor_sure { point.slowdown.min(self.floor) } else { 1.0 }, now),
            Phase::Cruising(left) => self.cruise(left, point, is_shedding, now),
            Phase::Probing(streak) => self.probe(streak, point, now),
            Phase::Open | Phase::Stalled(_) => {}
        }
    }

    fn test(&mut self, before: f64, point: Point, now: Micros) {
        let is_quicker = self.round.slowdown() * (1.2 + 2.0 * point.noise) < before
            && self.round.counted_work() > 0.8 * self.peak;
        if !self.is_proven && !is_quicker {
            return self.open(point.slowdown, now);
        }
        if !std::mem::replace(&mut self.is_proven, true) {
            return self.enter(
                Phase::Testing(before),
                (self.headroom() * self.knee()).min(point.in_flight),
                now,
            );
        }
        let has_lost_work = point.work < (0.85 - point.noise) * self.peak;
        (self.floor, self.is_floor_sure) = (point.slowdown, has_lost_work);
        self.peak = if has_lost_work { self.peak } else { point.work };
        if !has_lost_work && self.round.is_swamped() {
            self.descend(1, true, point, now);
        } else {
            self.enter(Phase::Cruising(1), self.headroom() * self.knee(), now);
        }
    }

    /// Probes further down, toward where the baselines put the knee.
    fn descend(&mut self, streak: u32, is_clear: bool, point: Point, now: Micros) {
        let guess = self.peak.max(point.in_flight / 4.0);
        let cut = point.in_flight / PROBE_CUT;
        self.enter(
            Phase::Probing(streak),
            if is_clear && (streak > 1 || point.slowdown > 2.0) { guess.min(cut) } else { cut },
            now,
        );
    }

    fn cruise(&mut self, left: u32, point: Point, is_shedding: bool, now: Micros) {
        let (limit, margin) = (self.limit as f64, 1.2 + 2.0 * point.noise);
        let is_faster = point.slowdown * margin < self.floor;
        let is_full = point.in_flight > 0.85 * limit;
        let rises = std::mem::take(&mut self.rises);
        let has_queue = point.slowdown > (self.bearable(1.3) + 3.0 * point.noise) * self.floor
            && point.in_flight > self.bearable(1.3) * self.knee()
            && point.work < (1.3 + 2.0 * point.noise) * self.peak;
        if !self.is_proven && !has_queue {
            // More in flight can do a healthy service no harm.
            self.is_floor_sure |= point.work > (1.3 + point.noise) * self.peak;
            (self.peak, self.floor) =
                (point.work.max(self.peak), self.floor.min((self.floor + point.slowdown) / 2.0));
            let raised = (self.bearable(2.0) * limit).max(limit + 1.0);
            self.enter(Phase::Cruising(0), if is_full { raised } else { limit }, now);
        } else if !self.is_proven {
            (self.peak, self.is_proven) = (point.work, true);
            self.enter(Phase::Cruising(0), self.headroom() * self.knee(), now);
        } else if self.round.queued == 0 {
            self.enter(Phase::Cruising(left), limit, now);
        } else if self.limit == 1 {
            // There is nothing below to probe, so now and then it tries two.
            let is_due = left == 0 || is_faster || !is_shedding || point.in_flight < 0.95;
            (self.peak, self.floor) = (1.0 / point.slowdown, point.slowdown);
            self.enter(
                Phase::Cruising(if is_due { CRUISE } else { left - 1 }),
                if is_due { 2.0 } else { 1.0 },
                now,
            );
        } else if point.slowdown
            < (1.05 + point.noise * if rises > 0 || !is_shedding { 1.5 } else { 0.5 }) * self.floor
        {
            // No request waits inside the service, so the knee is further up.
            self.floor = if is_faster { point.slowdown } else { self.floor };
            self.peak = point.work.max(self.peak);
            (self.rises, self.is_proven) = (rises + 1, self.is_proven && rises < 2);
            let factor = self.bearable(if rises > 0 { 2.0 } else { 1.4 });
            self.enter(
                Phase::Cruising(if is_faster || rises > 0 { 0 } else { left }),
                (factor * limit).max(limit + 1.0),
                now,
            );
        } else if !is_full {
            self.peak = point.work.max(self.peak);
            self.enter(Phase::Cruising(left), limit.max(self.headroom() * self.knee()), now);
        } else {
            let is_slower = point.work * margin < self.peak;
            self.peak = if is_slower || point.work > self.peak * margin {
                point.work
            } else {
                0.6 * self.peak + 0.4 * point.work
            };
            match left == 0 || is_slower {
                // A probe costs work, which only a service that is far behind anyway can spare.
                true if is_shedding || !self.is_floor_sure && point.slowdown > 3.0 => {
                    self.enter(Phase::Probing(0), limit / PROBE_CUT, now)
                }
                _ if is_slower || !is_shedding => {
                    self.enter(Phase::Cruising(0), limit.max(self.headroom() * self.knee()), now)
                }
                _ => self.enter(Phase::Cruising(left - 1), self.headroom() * self.knee(), now),
            }
        }
    }

    fn probe(&mut self, streak: u32, point: Point, now: Micros) {
        if point.slowdown * self.peak > (2.0 + 4.0 * point.noise) * self.above_probe {
            // Slower than at the higher limit, so the service has changed meanwhile.
            (self.peak, self.floor) = (point.work, point.slowdown);
            return self.enter(Phase::Probing(streak + 1), point.in_flight / PROBE_CUT, now);
        }
        let is_above_knee =
            point.work > 0.93 * self.peak && self.limit > 1 && self.round.queued > 0;
        let is_like_before = (point.slowdown / self.floor).ln().abs() < 0.05 + 2.0 * point.noise;
        self.floor =
            if is_like_before { (self.floor + point.slowdown) / 2.0 } else { point.slowdown };
        self.shallow_probes = if is_above_knee { self.shallow_probes + 1 } else { 0 };
        let is_too_high = self.floor > 2.0 * self.trusted_floor && point.work > 0.95 * self.peak
            || self.shallow_probes >= 3 && self.limit == 2;
        if is_above_knee && (!self.is_floor_sure || !is_like_before || is_too_high) {
            self.peak = (self.peak + point.work) / 2.0;
            self.descend(streak + 1, !is_like_before, point, now);
        } else {
            self.is_floor_sure |= !is_above_knee;
            self.peak = self.peak.min(self.above_probe / self.floor);
            if !is_above_knee && is_like_before && streak > 0 {
                self.trusted_floor = self.floor;
            }
            self.enter(
                Phase::Cruising(if is_like_before { CRUISE } else { 2 }),
                self.headroom() * self.knee(),
                now,
            );
        }
    }
}
