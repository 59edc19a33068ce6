//! When a limit begins: at an overload, or when the service has stopped answering.

use super::in_flight::STALL;
use super::{Capacity, Phase, Round};
use crate::overload::onset::{Finding, Run, Stay};
use crate::time::Micros;

/// Overload needs twice the usual work in flight, and this many requests more. Where callers give up, a quarter will do.
pub(super) const CROWD: f64 = 16.0;
/// While the service is stalled, a request is let in this often to see if it is back.
const TRICKLE: Micros = Micros(50_000);

/// The service answers nothing.
#[derive(Clone, Copy, Debug)]
pub(super) struct Stall {
    pub(super) next_try: Micros,
    /// If only this caller's requests have shown that, the others' are not held back.
    pub(super) suspect: Option<u64>,
    /// The stall began under a limit, which may have been too high for its callers' patience.
    was_limited: bool,
}

/// What a service has answered since a stall. If it answers a trickle, and falls silent again as soon as all
/// are let in, it does not hang: its queue is longer than its callers wait.
#[derive(Clone, Copy, Debug)]
pub(super) struct Recovery {
    since: Micros,
    /// The sum of the answers' baselines.
    weight: f64,
}

impl Recovery {
    fn is_recent(self, patience: f64, now: Micros) -> bool {
        self.weight > 0.0 && ((now - self.since).0 as f64) < 4.0 * patience
    }
}

impl Capacity {
    /// Takes in an answer from a time with no limit, and returns its weight.
    #[inline]
    pub(super) fn watch_answer(
        &mut self,
        index: usize,
        stay: Stay,
        waited: f64,
        now: Micros,
    ) -> f64 {
        if let Some(baseline) = self.routes.baseline(index)
            && let Some(miss) = self.hits.find_misses(index, stay.time - waited, baseline)
        {
            self.routes.start_over(index, miss);
        }
        let usual = self.routes.baseline(index).unwrap_or(self.routes.heavy());
        let is_late = stay.time > 1.3 * usual;
        let may_have_queued = is_late && (stay.is_in_turn() || self.run.is_significant());
        let weight = self.routes.observe(index, stay.time - waited, may_have_queued, now);
        if let Some(recovery) = &mut self.recovery {
            recovery.weight += weight;
        }
        let piled = self.pile.answer(stay.time, self.in_flight() as f64, now);
        if let Some(bottom) = piled.filter(|_| !self.run.is_in_order()) {
            let work = bottom.rate * self.routes.usual();
            let (least, latest) = (bottom.in_flight / work, self.in_flight() as f64 / work);
            self.limit_to(work, least, latest, now);
        } else if self.is_quick(stay.time) {
            return weight;
        } else if is_late {
            self.run.answer_late(stay, weight, self.usual_rate() * stay.time, now);
            self.act_on_run(now);
        } else {
            self.run.answer_on_time(weight, now);
        }
        weight
    }

    /// Far quicker requests than most say nothing about a queue, since they never met it, as with a cache.
    #[inline]
    pub(super) fn is_quick(&self, time: f64) -> bool {
        8.0 * time < self.routes.heavy()
    }

    /// Begins a limit or a stall if the run of late requests calls for one.
    pub(super) fn act_on_run(&mut self, now: Micros) {
        let Some(finding) = self.run.finding(&self.routes, self.healthy_work, now) else { return };
        let (work, is_open) = (self.run.work(), matches!(self.phase, Phase::Open));
        let [first, latest] =
            [self.run.first, self.run.time].map(|time| time / self.routes.heavy());
        let first = first.max(1.0);
        match finding {
            Finding::HangUps if !self.is_crowded(0.0, CROWD / 4.0) && is_open => {}
            Finding::HangUps if self.run.answers < 8 || work < self.healthy_work / 8.0 => {
                match self.recovery.take().filter(|back| back.is_recent(self.run.time, now)) {
                    Some(back) if is_open => {
                        self.limit_to(back.weight / self.run.time, 1.0, latest, now)
                    }
                    _ => self.stall(now),
                }
            }
            _ if !is_open => {}
            Finding::Slower => {
                self.routes.accept_as_usual();
                (self.healthy_work, self.run) = (self.in_flight() as f64, Run::new(now));
            }
            Finding::Surge | Finding::Swamped | Finding::Growth
                if !self.is_crowded(work, CROWD) => {}
            Finding::Surge => self.limit_to(work, 1.0, latest, now),
            // A service that does less than it did has slowed down, and the run's first requests say by how much.
            Finding::HangUps if work < self.healthy_work => self.limit_to(work, first, latest, now),
            Finding::HangUps => self.limit_to(work, 1.0, latest, now),
            Finding::Swamped => self.limit_to(work, first, latest, now),
            Finding::Growth => self.try_limit(work, first, latest, now),
        }
    }

    /// Begins a limit for a service that does `work` at this `slowdown`, and would have `least` with no queue.
    fn limit_to(&mut self, work: f64, least: f64, slowdown: f64, now: Micros) {
        self.start_search(work, least, slowdown);
        self.is_proven = true;
        self.enter(Phase::Testing(slowdown), self.cruising_limit(), now);
    }

    /// The same for a doubtful finding, which is tested with a mild cut.
    fn try_limit(&mut self, work: f64, least: f64, slowdown: f64, now: Micros) {
        self.start_search(work, least, slowdown);
        self.is_proven = false;
        self.enter(Phase::Testing(slowdown), 0.6 * work * slowdown, now);
    }

    fn start_search(&mut self, work: f64, least: f64, slowdown: f64) {
        (self.peak_work, self.min_slowdown, self.slowdown) = (work, least, slowdown);
        (self.trusted_min_slowdown, self.is_min_slowdown_sure) = (least.min(1.0), false);
        self.bystanders.decide_now();
    }

    /// Ends a round with no limit. These are short, so that a busy processor is seen before much has piled up.
    pub(super) fn watch_round(&mut self, now: Micros) {
        let (work, length) = (self.round.counted_work(), self.round.length());
        if self.round.has_waited_for_processor() && self.is_crowded(work, CROWD) {
            return self.limit_to(work, 1.0, self.round.slowdown(), now);
        }
        if !self.run.is_significant() && (work > self.healthy_work || !self.is_crowded(work, CROWD))
        {
            let memory = self.memory();
            self.healthy_work += (work - self.healthy_work) * (length / memory).min(1.0);
            let rate = f64::from(self.arrivals.wrapping_sub(self.arrivals_before_round)) / length;
            let part = (length / memory / 4.0).min(1.0);
            self.mean_rate += (rate - self.mean_rate) * part;
            self.rate_coverage += (1.0 - self.rate_coverage) * part;
        }
        (self.round, self.arrivals_before_round) = (Round::new(now), self.arrivals);
    }

    /// Arrivals in a microsecond while all is well. The load that a process starts with is the usual one once
    /// the service has kept up with it for some times a request's time. Until then it is a surge.
    pub(super) fn usual_rate(&self) -> f64 {
        let has_kept_up = self.rate_coverage * 4.0 * self.memory() > 7.0 * self.routes.heavy();
        if has_kept_up { self.mean_rate / self.rate_coverage } else { self.mean_rate }
    }

    /// For how many microseconds the healthy work is remembered. The rate is remembered four times as long.
    fn memory(&self) -> f64 {
        (4.0 * self.routes.heavy()).max(1e6)
    }

    pub(super) fn is_crowded(&self, work: f64, excess: f64) -> bool {
        self.in_flight() as f64 >= 2.0 * work.max(self.healthy_work) + excess
    }

    /// Every two seconds or so, looks for a service that has fallen silent, and for a limit that nobody needs.
    #[cold]
    pub(super) fn next_generation(&mut self, now: Micros) {
        let span = STALL.max(Micros((4.0 * self.latency()) as u64));
        let is_silent = !self.seats.has_answer && self.seats.due as f64 >= CROWD / 2.0;
        match self.phase {
            Phase::Stalled(_) => {}
            Phase::Open if is_silent && self.is_crowded(0.0, CROWD) => self.stall(now),
            Phase::Open => self.bystanders.forget_if_no_route_waits(now),
            _ if now > self.round.start + span && self.round.queued == 0 => self.open(1.0, now),
            _ if is_silent => self.stall(now),
            _ => {}
        }
        self.seats.begin_generation(now + span);
    }

    fn stall(&mut self, now: Micros) {
        let was_limited = !matches!(self.phase, Phase::Open | Phase::Testing(_));
        if !was_limited {
            self.limit = (2.0 * self.healthy_work).round().max(1.0) as u64;
            self.min_slowdown = 1.0;
        }
        let stall = Stall { next_try: now, suspect: self.callers.sole_caller(now), was_limited };
        (self.phase, self.is_proven, self.run) = (Phase::Stalled(stall), true, Run::new(now));
    }

    pub(super) fn schedule_next_try(&mut self, now: Micros) {
        if let Phase::Stalled(stall) = &mut self.phase {
            stall.next_try = now + TRICKLE.max(Micros(self.routes.heavy() as u64));
        }
    }

    /// The service has answered. What it took on before now says nothing about its speed, and may never end.
    pub(super) fn end_stall(&mut self, stall: Stall, now: Micros) {
        (self.stale_before, self.has_load_fitted) = (now, true);
        self.seats.forget_all();
        if stall.was_limited {
            (self.min_slowdown, self.is_min_slowdown_sure) = (self.min_slowdown / 2.0, false);
            return self.enter(Phase::Cruising(1), self.limit as f64 / 2.0, now);
        }
        let healthy_work = self.healthy_work;
        self.open(1.0, now);
        self.healthy_work = healthy_work;
        self.recovery = stall.suspect.is_none().then_some(Recovery { since: now, weight: 0.0 });
    }
}
