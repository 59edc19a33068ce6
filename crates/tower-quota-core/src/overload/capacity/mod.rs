//! Finding the knee: the number of requests in flight past which a service gets no more done.
//!
//! Below the knee, more requests in flight get more work done and each takes no longer. Above it the
//! work stays flat, and each takes longer. So the knee is the most work times the least slowdown.
//! The first is measured at the limit and the second in a short probe below it, again and again, so
//! neither can drift.

mod endings;
mod in_flight;
mod search;
mod stages;
mod watch;

use self::in_flight::{InFlight, STALL};
use self::watch::{Recovery, Stall};
use super::bystanders::Bystanders;
use super::hang_ups::RecentCallers;
use super::hits::Hits;
use super::onset::Run;
use super::patience::Patience;
use super::pile::Pile;
use super::round::{Demand, Round};
use super::routes::Routes;
use super::{Arrival, Seat};
use crate::time::Micros;

/// The limit is this far above the knee, so that the service is never short of requests.
const HEADROOM: f64 = 1.35;

#[derive(Debug, Default)]
pub(super) struct Capacity {
    routes: Routes,
    hits: Hits,
    bystanders: Bystanders,
    pub(super) callers: RecentCallers,
    patience: Patience,
    run: Run,
    pile: Pile,
    phase: Phase,
    recovery: Option<Recovery>,
    limit: u64,
    /// The limit is known to cost no throughput.
    is_proven: bool,
    round: Round,
    stage: Stage,
    seats: InFlight,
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
    /// The work when the service is full.
    peak_work: f64,
    /// The slowdown when it is not.
    min_slowdown: f64,
    /// One that two probes in a row have found. A `min_slowdown` far above it may have drifted.
    trusted_min_slowdown: f64,
    /// The last round's slowdown.
    slowdown: f64,
    /// A round has been seen to be below the knee.
    is_min_slowdown_sure: bool,
    demand: Demand,
    /// How many rounds in a row have found the knee to be further up.
    rises: u32,
    /// How many probes in a row have lost no work, so that they may not have reached the knee.
    shallow_probes: u32,
    /// The limit before this one. The knee that a probe finds cannot be above it.
    previous_limit: f64,
    /// The whole load would have fitted in some round since the gate last asked.
    has_load_fitted: bool,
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
    /// The first rounds under a limit. Requests had this slowdown before: if they are no quicker now, there was no queue.
    Testing(f64),
    /// The limit is above the knee, for this many more rounds before a probe.
    Cruising(u32),
    /// The limit is lowered to find the knee. This many probes in a row have lost no work.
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
        match self.phase {
            Phase::Stalled(Stall { suspect: Some(key), .. }) if key != arrival.key => false,
            _ => !self.bystanders.has(Routes::index_of(arrival)),
        }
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
    pub(super) fn take_load_fitted(&mut self) -> bool {
        std::mem::take(&mut self.has_load_fitted)
    }

    pub(super) fn weight(&self, arrival: Arrival) -> f64 {
        self.routes.weight(Routes::index_of(arrival))
    }

    /// About how many requests the service has in flight when it is full.
    pub(super) fn usual_in_flight(&self) -> u64 {
        self.limit().min(self.in_flight() + 1)
    }

    /// The time of a heavy request that does not wait, in microseconds.
    pub(super) fn latency(&self) -> f64 {
        self.routes.heavy() * self.least_slowdown().max(0.1)
    }

    /// How many times their baselines requests take when they do not wait.
    #[inline]
    fn least_slowdown(&self) -> f64 {
        if matches!(self.phase, Phase::Open) { 1.0 } else { self.min_slowdown }
    }

    /// For how many microseconds a request may wait under overload, and still be answered before its caller leaves.
    pub(super) fn longest_wait(&self) -> f64 {
        let latency = self.latency();
        (1.5 * latency).min(self.patience.time() - (self.headroom() + 0.3) * latency)
    }

    fn headroom(&self) -> f64 {
        self.cap_by_patience(HEADROOM)
    }

    /// A limit `factor` times the knee makes requests take as many times as long. This lowers the factor
    /// to what callers will wait for.
    fn cap_by_patience(&self, factor: f64) -> f64 {
        (self.patience.time() / self.latency() - 0.4).clamp(1.1, factor)
    }

    #[inline]
    fn in_flight(&self) -> u64 {
        self.seats.count()
    }

    fn knee(&self) -> f64 {
        self.peak_work * self.min_slowdown
    }

    fn cruising_limit(&self) -> f64 {
        self.headroom() * self.knee()
    }

    #[inline]
    pub(super) fn arrive(&mut self, arrival: Arrival, now: Micros) {
        self.round.pass_time(self.in_flight(), now);
        self.callers.arrive(arrival.key, now);
        self.arrivals = self.arrivals.wrapping_add(1);
        if now >= self.seats.next_generation {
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
        let route = Routes::index_of(arrival);
        let (ahead, is_counted) = (self.in_flight() as u32, !self.bystanders.has(route));
        if is_counted {
            self.seats.add(
                self.routes.is_quicker_than(route, STALL.max(self.seats.next_generation - now)),
            );
            self.schedule_next_try(now);
        }
        let generation = is_counted.then_some(self.seats.generation);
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

    /// Begins a round in `phase`, under `limit`.
    fn enter(&mut self, phase: Phase, limit: f64, now: Micros) {
        let (before, limit) = (self.limit(), (limit.round() as u64).max(1));
        let is_step = limit.abs_diff(before) > limit / 8;
        (self.phase, self.limit, self.round) = (phase, limit, Round::new(now));
        (self.previous_limit, self.run) = (before as f64, Run::new(now));
        self.stage = if !is_step {
            Stage::Measuring
        } else if limit < before {
            Stage::Draining
        } else {
            let rise = (limit as f64 / before as f64).min(2.0);
            Stage::SettlingUntil(now + Micros((self.routes.heavy() * self.slowdown * rise) as u64))
        };
    }

    /// Lifts the limit. Requests take `slowdown` times their baselines although they do not wait.
    fn open(&mut self, slowdown: f64, now: Micros) {
        self.routes.scale(slowdown, |index| self.bystanders.has(index));
        self.bystanders.end_trials(|index, time| self.routes.start_over(index, time));
        self.healthy_work = self.round.counted_work() * slowdown;
        (self.phase, self.round, self.run) = (Phase::Open, Round::new(now), Run::new(now));
        (self.arrivals_before_round, self.pile) = (self.arrivals, Pile::default());
        self.patience = Patience::default();
        (self.is_proven, self.demand, self.has_load_fitted) = (false, Demand::default(), true);
    }
}
