//! What is learnt from a request that has ended.

use super::{Capacity, Mode, Phase};
use crate::overload::onset::{Run, Stay};
use crate::overload::routes::Routes;
use crate::overload::{Ending, Seat};
use crate::time::Micros;

impl Capacity {
    /// Returns whether the request has hung: it has come to nothing after long, while much later ones were answered.
    #[inline]
    pub(in crate::overload) fn finish(
        &mut self,
        seat: Seat,
        ending: Ending,
        now: Micros,
        mode: Mode,
    ) -> bool {
        self.round.pass_time(self.in_flight(), now);
        let stay = Stay {
            time: (now - seat.since).0 as f64,
            ahead: seat.ahead.into(),
            arrived: self.arrivals.wrapping_sub(seat.arrivals).into(),
            ended: self.endings.wrapping_sub(seat.endings).into(),
        };
        if let Some(generation) = seat.generation {
            self.seats.remove(generation, now - seat.since);
            self.endings = self.endings.wrapping_add((!self.is_quick(stay.time)).into());
        }
        let index = Routes::index_of(seat.arrival);
        match ending {
            Ending::Served(waited) => self.answer(seat, index, stay, waited, now, mode),
            Ending::Rejected(waited) => {
                self.answer(seat, Routes::index_for_rejections(index), stay, waited, now, mode)
            }
            Ending::Wasted => return self.waste(seat, index, stay, now),
        }
        false
    }

    #[inline]
    fn answer(
        &mut self,
        seat: Seat,
        index: usize,
        stay: Stay,
        waited: Micros,
        now: Micros,
        mode: Mode,
    ) {
        if let (Phase::Stalled(stall), Some(_)) = (self.phase, seat.generation) {
            self.end_stall(stall, now);
        }
        self.seats.has_answer |= seat.generation.is_some();
        if seat.since < self.stale_before {
            return;
        }
        if let Some(baseline) = self.routes.baseline(index) {
            if self.hits.is_hit(index, stay.time, baseline * self.least_slowdown().min(1.0)) {
                if seat.generation.is_some() {
                    self.round.answer(stay.time, stay.time);
                }
                return;
            }
            self.bystanders.observe(index, stay.time, baseline, stay.ahead, now);
        }
        if seat.generation.is_none() {
            return;
        }
        self.newest_answered = self.newest_answered.max(seat.since);
        self.patience.answer(stay.time + seat.wait.0 as f64);
        let is_open = matches!(self.phase, Phase::Open);
        let weight = if is_open {
            self.watch_answer(index, stay, waited.0 as f64, now)
        } else {
            self.run = Run::new(now);
            if self.routes.is_new(index) && self.routes.weight(index) < 0.6 * self.routes.heavy() {
                self.bystanders.consider_trial(index, self.latency());
            }
            let slowdown =
                if self.samples() >= 8.0 { self.round.slowdown() } else { self.slowdown };
            self.routes.estimate(index, stay.time / slowdown)
        };
        self.round.answer(weight, stay.time);
        self.round.waited += waited.0 as f64;
        match self.phase {
            Phase::Open if self.round.length() < 10_000.0 || self.samples() < 6.0 => {}
            Phase::Open => self.watch_round(now),
            Phase::Stalled(_) => {}
            _ if mode == Mode::Shadow => self.observe_in_shadow(now),
            _ => self.advance(seat.since, mode == Mode::Shedding, now),
        }
    }

    fn waste(&mut self, seat: Seat, index: usize, stay: Stay, now: Micros) -> bool {
        // A caller who leaves in about the usual time says nothing about the service.
        let baseline = self.routes.baseline(index).filter(|baseline| stay.time > 1.25 * baseline);
        if let Some(baseline) = baseline.filter(|_| seat.since >= self.stale_before) {
            self.bystanders.observe(index, stay.time, baseline, stay.ahead, now);
        }
        if seat.generation.is_none() || seat.since < self.stale_before {
            return false;
        }
        let has_hung = baseline.is_some_and(|baseline| stay.time > 2.0 * baseline)
            && self.newest_answered - seat.since > now - self.newest_answered;
        if has_hung {
            self.round.leave_out(stay.time);
        } else {
            self.round.waste(stay.time);
        }
        if baseline.is_some() && !has_hung {
            let time = stay.time + seat.wait.0 as f64;
            self.patience.hang_up(time, seat.arrival.key, self.callers.sole_caller(now));
        }
        let is_evidence = match self.phase {
            Phase::Open => true,
            Phase::Stalled(_) => false,
            // A request that was let in before the limit does not show that the limit is too high.
            _ => u64::from(seat.ahead) < self.limit,
        };
        if baseline.is_some() && is_evidence {
            let (usual, sole_caller) =
                (self.usual_rate() * stay.time, self.callers.sole_caller(now));
            self.run.hang_up(stay, usual, seat.arrival.key, sole_caller, now);
            self.act_on_run(now);
        }
        has_hung
    }
}
