//! Finding the knee: the number of requests in flight past which a service gets no more done.
//!
//! Below the knee, more requests in flight get more work done and each takes no longer. Above it the
//! work stays flat, and each takes longer. So the knee is the most work times the least slowdown.
//! The first is measured at the limit and the second in a short probe below it, again and again, so
//! neither can drift.

mod endings;
mod flights;
mod search;
mod watch;

use self::flights::{Flights, STALL};
use self::watch::{CROWD, Comeback, Stall};
use super::bystanders::Bystanders;
use super::hits::Hits;
use super::onset::Run;
use super::patience::Patience;
use super::pile::Pile;
use super::round::{Demand, Point, Round};
use super::routes::Routes;
use super::witnesses::Company;
use super::{Arrival, Seat};
use crate::time::Micros;

/// The limit is this far above the knee, so that the service is never short of requests.
const HEADROOM: f64 = 1.35;

#[derive(Debug, Default)]
pub(super) struct Capacity {
    routes: Routes,
    hits: Hits,
    bystanders: Bystanders,
    pub(super) company: Company,
    patience: Patience,
    run: Run,
    pile: Pile,
    phase: Phase,
    comeback: Option<Comeback>,
    limit: u64,
    /// The limit is known to cost no throughput.
    is_proven: bool,
    round: Round,
    step: Stage,
    flights: Flights,
    /// The mean work while all is well.
    healthy_work: f64,
    /// Arrivals in a microsecond, over some seconds in which all was well.
    mean_rate: f64,
    /// The part of those seconds that the process has seen. The rest count as having had no arrivals.
    rate_coverage: f64,
    /// Counts that wrap around. `endings` leaves out quick requests and bystanders.
    arrivals: u32,
    arrivals_before_round: u32,
    endings: u32,
    /// Requests from before this time have sat in a backlog that is gone, so they say nothing of the service now.
    stale_before: Micros,
    /// When the newest request that has been answered was seated.
    newest_answered: Micros,
    /// The work when the service is full, and the slowdown when it is not.
    peak: f64,
    floor: f64,
    /// One that two probes in a row have found. A floor far above it may have drifted.
    trusted_floor: f64,
    /// That of the last round.
    slowdown: f64,
    /// A round has been seen to be below the knee.
    is_floor_sure: bool,
    demand: Demand,
    /// How many rounds in a row have found the knee to be further up.
    rises: u32,
    /// How many probes in a row have lost no work, so that they may not have reached the knee.
    shallow_probes: u32,
    /// The limit before this one. The knee that a probe finds cannot be above it.
    above_probe: f64,
    has_relief: bool,
}

/// What the gate is doing.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Mode {
    Queueing,
    Shedding,
    Shadow,
}

#[derive(Clone, Copy, Debug, Default)]
enum Phase {
    /// There is no limit.
    #[default]
    Open,
    Stalled(Stall),
    /// Requests have had this slowdown. If fewer at once are no quicker, the service has no queue.
    Testing(f64),
    /// This many rounds are left before a probe.
    Cruising(u32),
    /// This many probes in a row have lost no work.
    Probing(u32),
}

/// After a change of the limit, a round is measured only once that has taken effect.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Stage {
    Draining,
    SettlingUntil(Micros),
    #[default]
    Measuring,
}

impl Capacity {
    #[inline]
    pub(super) fn limit(&self) -> u64 {
        if matches!(self.phase, Phase::Open) { u64::MAX } else { self.limit }
    }

    pub(super) fn has_room(&self, now: Micros) -> bool {
        match self.phase {
            Phase::Stalled(stall) => now >= stall.next_try,
            _ => self.in_flight() < self.limit(),
        }
    }

    /// Whether the limit is for the request at all.
    #[inline]
    pub(super) fn covers(&self, arrival: Arrival) -> bool {
        let is_unsuspected = matches!(self.phase, Phase::Stalled(Stall { suspect: Some(key), .. }) if key != arrival.key);
        !is_unsuspected && !self.bystanders.has(Routes::place(arrival))
    }

    pub(super) fn is_proven(&self) -> bool {
        self.is_proven
    }

    /// How many heavy requests the round's answers amount to.
    #[inline]
    fn samples(&self) -> f64 {
        self.round.weight / self.routes.heavy()
    }

    /// True once after each round in which the whole load would have fitted.
    pub(super) fn take_relief(&mut self) -> bool {
        std::mem::take(&mut self.has_relief)
    }

    pub(super) fn weight(&self, arrival: Arrival) -> f64 {
        self.routes.weight(Routes::place(arrival))
    }

    pub(super) fn usual(&self) -> u64 {
        self.limit().min(self.in_flight() + 1)
    }

    /// The time of a heavy request that does not wait, in microseconds.
    pub(super) fn latency(&self) -> f64 {
        self.routes.heavy() * self.least_slowdown().max(0.1)
    }

    /// How many times their baselines requests take when they do not wait.
    #[inline]
    fn least_slowdown(&self) -> f64 {
        if matches!(self.phase, Phase::Open) { 1.0 } else { self.floor }
    }

    /// For how many microseconds a request may wait under overload, and still be answered before its caller leaves.
    pub(super) fn longest_wait(&self) -> f64 {
        let latency = self.latency();
        (1.5 * latency).min(self.patience.time() - (self.headroom() + 0.3) * latency)
    }

    fn headroom(&self) -> f64 {
        self.bearable(HEADROOM)
    }

    /// A limit `factor` times the knee makes requests take as many times as long. Impatient callers bear less.
    fn bearable(&self, factor: f64) -> f64 {
        (self.patience.time() / self.latency() - 0.4).clamp(1.1, factor)
    }

    #[inline]
    fn in_flight(&self) -> u64 {
        self.flights.count()
    }

    fn knee(&self) -> f64 {
        self.peak * self.floor
    }

    #[inline]
    pub(super) fn arrive(&mut self, arrival: Arrival, now: Micros) {
        self.round.pass_time(self.in_flight(), now);
        self.company.arrive(arrival.key, now);
        self.arrivals = self.arrivals.wrapping_add(1);
        if now >= self.flights.next_generation {
            self.next_generation(now);
        }
    }

    /// Notes that a request asks for room under the limit, and whether it has to wait for that.
    #[inline]
    pub(super) fn note_demand(&mut self, has_to_wait: bool) {
        self.round.arrivals += 1;
        self.round.queued += u32::from(has_to_wait);
    }

    #[inline]
    pub(super) fn seat(&mut self, arrival: Arrival, wait: Micros, now: Micros) -> Seat {
        let route = Routes::place(arrival);
        let (ahead, is_counted) = (self.in_flight() as u32, !self.bystanders.has(route));
        if is_counted {
            self.flights.add(
                self.routes.is_quicker_than(route, STALL.max(self.flights.next_generation - now)),
            );
            self.note_try(now);
        }
        let generation = is_counted.then_some(self.flights.generation);
        Seat {
            arrival,
            since: now,
            wait,
            generation,
            ahead,
            arrivals: self.arrivals,
            endings: self.endings,
        }
    }

    /// In shadow mode no limit can be tried, so there is overload for as long as the backlog grows.
    fn observe_in_shadow(&mut self, now: Micros) {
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
    fn advance(&mut self, since: Micros, is_shedding: bool, now: Micros) {
        let point = self.round.point(self.routes.heavy());
        let (latency, samples) = (self.routes.heavy() * point.slowdown, self.samples());
        match (self.step, self.phase) {
            (Stage::Draining, _) if self.in_flight() >= self.limit => {}
            (Stage::Draining, phase) => {
                if let Phase::Testing(_) = phase {
                    self.end_first_backlog(now);
                }
                let latency = self.limit as f64 / self.peak * self.routes.heavy();
                self.round = Round::new(now);
                self.step = Stage::SettlingUntil(
                    now + Micros(latency.min(2.0 * self.routes.heavy() * self.slowdown) as u64),
                );
            }
            (Stage::SettlingUntil(until), _) if now < until || since < self.round.start => {}
            (Stage::SettlingUntil(_), _) => {
                (self.step, self.round) = (Stage::Measuring, Round::new(now))
            }
            (Stage::Measuring, _) => {
                let length = self.round.length();
                let is_exact = samples >= 16.0 && point.noise < 0.07;
                let longest =
                    (2.0 * latency).max(if self.is_proven { 300_000.0 } else { 120_000.0 });
                if samples >= 3.0
                    && length >= latency.max(40_000.0)
                    && (is_exact || length >= longest)
                {
                    self.end_round(point, is_shedding, now);
                }
            }
        }
    }

    /// While that drained the service was full, so its answers show its peak, unless their callers had gone.
    fn end_first_backlog(&mut self, now: Micros) {
        self.stale_before = now;
        if self.samples() >= 16.0 {
            let least = if self.round.has_waste() { self.peak } else { 0.0 };
            self.peak = self.round.counted_work().max(least);
        }
    }

    fn enter(&mut self, phase: Phase, limit: f64, now: Micros) {
        let (before, limit) = (self.limit(), (limit.round() as u64).max(1));
        let is_step = limit.abs_diff(before) > limit / 8;
        (self.phase, self.limit, self.round) = (phase, limit, Round::new(now));
        (self.above_probe, self.run) = (before as f64, Run::new(now));
        self.step = match is_step {
            true if limit < before => Stage::Draining,
            true => Stage::SettlingUntil(
                now + Micros(
                    (self.routes.heavy() * self.slowdown * (limit as f64 / before as f64).min(2.0))
                        as u64,
                ),
            ),
            false => Stage::Measuring,
        };
    }

    /// Lifts the limit. Requests take `slowdown` times their baselines although they do not wait.
    fn open(&mut self, slowdown: f64, now: Micros) {
        self.routes.scale(slowdown, |place| self.bystanders.has(place));
        self.bystanders.end_trials(|place, time| self.routes.start_over(place, time));
        self.healthy_work = self.round.counted_work() * slowdown;
        (self.phase, self.round, self.run) = (Phase::Open, Round::new(now), Run::new(now));
        (self.arrivals_before_round, self.pile) = (self.arrivals, Pile::default());
        self.patience = Patience::default();
        (self.is_proven, self.demand, self.has_relief) = (false, Demand::default(), true);
    }
}
