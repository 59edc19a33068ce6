//! Finding the knee: the number of requests in flight past which a service gets no more done.
//!
//! Below the knee, more requests in flight get more work done and each takes no longer. Above it the
//! work stays flat, and each takes longer. So the knee is the most work times the least slowdown.
//! The first is measured at the limit and the second in a short probe below it, again and again, so
//! neither can drift.

mod search;
#[cfg(test)]
mod tests;

use super::round::{Demand, Point, Round};
use super::routes::Routes;
use super::{Arrival, Ending, Seat};
use crate::time::Micros;

/// The limit is this far above the knee, so that the service is never short of requests.
const HEADROOM: f64 = 1.35;
/// A queue is suspected when this many more are in flight than twice the work explains, and
/// requests take this many times their baselines.
const SUSPECT_EXCESS: f64 = 16.0;
const SUSPECT_SLOWDOWN: f64 = 1.5;
/// Requests of which none ends for this long are taken to hang.
const STALL: Micros = Micros::from_seconds(2);

#[derive(Debug, Default)]
pub(super) struct Capacity {
    routes: Routes,
    phase: Phase,
    limit: u64,
    /// The limit is known to cost no throughput.
    is_proven: bool,
    round: Round,
    step: Stage,
    flights: Flights,
    /// The mean work while all is well.
    healthy_work: f64,
    /// Arrivals in a microsecond while there is no limit: of late, and over some seconds.
    arrivals: [f64; 2],
    /// The work when the service is full, and the slowdown when it is not.
    peak: f64,
    floor: f64,
    /// That of the last round.
    slowdown: f64,
    /// A round has been seen to be below the knee.
    is_floor_sure: bool,
    demand: Demand,
    /// The limit has been doubled because it was not proven in time, and that has yet to be measured.
    has_hurried: bool,
    /// The standard error of the first `floor`.
    floor_noise: f64,
    /// A suspicion that has come to nothing is raised again only above this many in flight.
    cleared: f64,
    /// The number in flight when a queue was first suspected, until the first test is under way.
    entered_at: f64,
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
    /// Requests are slow, as this point shows. If fewer at once are no quicker, the service has only
    /// become slower and has no queue.
    Testing(Point),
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

/// The requests in flight, less those that hang. Otherwise those could close the gate for good.
#[derive(Debug, Default)]
struct Flights {
    /// Those of the current generation, and all earlier ones from `oldest` on.
    young: u64,
    old: u64,
    generation: u32,
    oldest: u32,
    next_generation: Micros,
    /// In this generation, a long request has ended, and any at all has been answered.
    has_old_answer: bool,
    has_answer: bool,
    /// How many of its requests should have been answered long before it ends.
    due: u64,
}

impl Capacity {
    #[inline]
    pub(super) fn limit(&self) -> u64 {
        if matches!(self.phase, Phase::Open) { u64::MAX } else { self.limit }
    }

    pub(super) fn has_room(&self) -> bool {
        self.in_flight() < self.limit()
    }

    pub(super) fn is_proven(&self) -> bool {
        self.is_proven
    }

    /// A request can wait no longer. A limit that may be needless is doubled for it.
    pub(super) fn hurry(&mut self, now: Micros) {
        if self.is_proven || self.limit() == u64::MAX {
            return;
        }
        let slowdown = self.round.slowdown();
        match self.phase {
            Phase::Testing(_) if self.is_surge() && self.round.is_swamped() => {
                self.is_proven = true
            }
            Phase::Cruising(_) if self.samples() >= 8.0 && slowdown > 1.8 * self.floor => {}
            _ if self.has_hurried => {}
            phase => {
                let mut least = self.limit.max(self.in_flight()) as f64;
                if let Phase::Testing(before) = phase {
                    self.floor = before.slowdown.max(slowdown);
                    least = least.max(if self.routes.are_known() { before.in_flight } else { 0.0 });
                }
                (self.has_hurried, self.entered_at) = (true, 0.0);
                self.enter(Phase::Cruising(0), 2.0 * least, now);
            }
        }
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
        self.routes.heavy() * if matches!(self.phase, Phase::Open) { 1.0 } else { self.floor }
    }

    #[inline]
    fn in_flight(&self) -> u64 {
        self.flights.young + self.flights.old
    }

    fn knee(&self) -> f64 {
        self.peak * self.floor
    }

    #[inline]
    pub(super) fn arrive(&mut self, now: Micros) {
        self.round.pass_time(self.in_flight(), now);
        self.round.arrivals += 1;
        if now >= self.flights.next_generation {
            self.next_generation(now);
        }
    }

    pub(super) fn note_queued(&mut self) {
        self.round.queued += 1;
    }

    #[inline]
    pub(super) fn seat(&mut self, arrival: Arrival, now: Micros) -> Seat {
        let route = Routes::place(arrival);
        self.flights.young += 1;
        self.flights.due += u64::from(
            self.routes.is_quicker_than(route, STALL.max(self.flights.next_generation - now)),
        );
        Seat { route, since: now, generation: self.flights.generation }
    }

    #[inline]
    pub(super) fn finish(&mut self, seat: Seat, ending: Ending, now: Micros, mode: Mode) {
        self.round.pass_time(self.in_flight(), now);
        let (flights, time) = (&mut self.flights, (now - seat.since).0 as f64);
        if seat.generation == flights.generation {
            flights.young -= 1;
        } else if seat.generation >= flights.oldest {
            flights.old -= 1;
            flights.has_old_answer |= now - seat.since > Micros(STALL.0 / 2);
        }
        let (seat, waited) = match ending {
            Ending::Served(waited) => (seat, waited),
            Ending::Rejected(waited) => {
                (Seat { route: Routes::beside(seat.route), ..seat }, waited)
            }
            Ending::Wasted => return self.round.waste(time),
        };
        flights.has_answer = true;
        let is_calm = matches!(self.phase, Phase::Open);
        let unloaded = match is_calm {
            true => time - waited.0 as f64,
            false if self.samples() >= 8.0 => time / self.round.slowdown(),
            false => time / self.slowdown,
        };
        let weight = self.routes.observe(seat.route, unloaded, is_calm, now);
        self.round.answer(weight, time);
        self.round.waited += waited.0 as f64;
        match self.phase {
            // These rounds are short, so that a surge is seen before much has piled up.
            Phase::Open if self.round.length() < 10_000.0 || self.samples() < 6.0 => {}
            Phase::Open => self.watch(self.routes.look_queued(seat.route), now),
            _ if mode == Mode::Shadow => self.observe_in_shadow(now),
            _ => self.advance(mode == Mode::Shedding, now),
        }
    }

    #[cold]
    fn next_generation(&mut self, now: Micros) {
        let span = STALL.max(Micros((4.0 * self.latency()) as u64));
        let has_stalled = !self.flights.has_answer
            && self.healthy_work > 0.0
            && self.is_crowded(0.0)
            && self.flights.due as f64 >= SUSPECT_EXCESS / 2.0;
        if has_stalled && !self.is_proven {
            (self.peak, self.is_proven) = (self.healthy_work.max(1.0), true);
            (self.floor, self.slowdown) = (1.0, 1.0);
            self.enter(Phase::Cruising(1), 2.0 * self.peak, now);
        } else if self.limit() < u64::MAX && now > self.round.start + span && self.round.queued == 0
        {
            self.open(1.0, now);
        }
        let flights = &mut self.flights;
        if !flights.has_old_answer {
            (flights.old, flights.oldest) = (0, flights.generation);
        }
        *flights = Flights {
            old: flights.old + flights.young,
            generation: flights.generation + 1,
            oldest: flights.oldest,
            next_generation: now + span,
            ..Flights::default()
        };
    }

    fn is_crowded(&self, work: f64) -> bool {
        self.in_flight() as f64 >= 2.0 * work.max(self.healthy_work) + SUSPECT_EXCESS
    }

    /// Looks for the first signs of a queue.
    fn watch(&mut self, looks_queued: bool, now: Micros) {
        let (work, in_flight) = (self.round.counted_work(), self.in_flight() as f64);
        let (is_crowded, memory) = (self.is_crowded(work), (4.0 * self.routes.heavy()).max(1e6));
        for (mean, memory) in self.arrivals.iter_mut().zip([memory / 10.0, memory * 3.0]) {
            *mean += (f64::from(self.round.arrivals) / self.round.length() - *mean)
                * (self.round.length() / memory).min(1.0);
        }
        if !is_crowded {
            self.cleared = 0.0;
        } else if self.round.slowdown() >= SUSPECT_SLOWDOWN
            && in_flight > self.cleared
            && (looks_queued || self.round.has_waited())
        {
            (self.has_hurried, self.is_floor_sure, self.slowdown) =
                (false, false, self.round.slowdown());
            self.is_proven = self.round.has_waited();
            (self.peak, self.floor, self.entered_at) = (work, 1.0, in_flight);
            let point = self.round.point(self.routes.heavy());
            return self.enter(Phase::Testing(point), self.test_limit(), now);
        }
        self.healthy_work += (work - self.healthy_work) * (self.round.length() / memory).min(1.0);
        self.round = Round::new(now);
    }

    /// Whether the service is asked or answers more than it was, so that its baselines say where the knee is.
    fn is_surge(&self) -> bool {
        let is_busier =
            self.peak > 1.2 * self.healthy_work || self.arrivals[0] > 1.6 * self.arrivals[1];
        self.is_proven || is_busier && self.routes.are_known()
    }

    /// The limit to test with. Without a surge the service may only have slowed down, so the cut is small.
    fn test_limit(&self) -> f64 {
        let latency = self.routes.heavy() * self.entered_at / self.peak.max(self.healthy_work);
        let least = match self.routes.are_known() {
            _ if self.is_surge() => 0.0,
            true => (1.0 - 200_000.0 / latency).clamp(0.4, 0.7),
            false => 0.6,
        };
        (HEADROOM * self.peak.max(self.healthy_work)).max(least * self.entered_at)
    }

    /// In shadow mode no limit can be tried, so there is overload for as long as the backlog grows.
    fn observe_in_shadow(&mut self, now: Micros) {
        let (round, work) = (&self.round, self.round.counted_work());
        if round.answers < 48 || round.length() < self.latency().max(100_000.0) {
            return;
        }
        if f64::from(round.arrivals) > 1.15 * f64::from(round.answers) && self.is_crowded(work) {
            self.is_proven = true;
            self.enter(Phase::Cruising(0), HEADROOM * work, now);
        } else {
            self.open(1.0, now);
        }
    }

    fn advance(&mut self, is_shedding: bool, now: Micros) {
        let point = self.round.point(self.routes.heavy());
        let (latency, samples) = (self.routes.heavy() * point.slowdown, self.samples());
        if self.entered_at > 0.0 && self.samples() >= 16.0 {
            self.peak = self.round.counted_work();
            self.limit = (self.test_limit().round() as u64).max(1);
        }
        match (self.step, &mut self.phase) {
            (Stage::Draining, _) if self.flights.young + self.flights.old >= self.limit => {}
            (Stage::Draining, phase) => {
                // The times of the answers lag behind a growing queue, but their number does not.
                if let (Phase::Testing(before), true) =
                    (phase, self.entered_at > 0.0 && samples >= 4.0)
                {
                    *before = self.round.counted_point(self.routes.heavy());
                    self.peak = before.work;
                }
                let latency = self.limit as f64 / self.peak * self.routes.heavy();
                (self.round, self.entered_at) = (Round::new(now), 0.0);
                self.step = Stage::SettlingUntil(
                    now + Micros(latency.min(2.0 * self.routes.heavy() * self.slowdown) as u64),
                );
            }
            (Stage::SettlingUntil(until), _) if now < until => {}
            (Stage::SettlingUntil(_), _) => {
                (self.step, self.round) = (Stage::Measuring, Round::new(now))
            }
            (Stage::Measuring, _) => {
                let length = self.round.length();
                let is_exact = samples >= 16.0 && point.noise < 0.07;
                if samples >= 3.0
                    && length >= latency.max(40_000.0)
                    && (is_exact
                        || length
                            >= (2.0 * latency).max(if self.is_proven {
                                300_000.0
                            } else {
                                120_000.0
                            }))
                {
                    self.end_round(point, is_shedding, now);
                }
            }
        }
    }

    fn enter(&mut self, phase: Phase, limit: f64, now: Micros) {
        let (before, limit) = (self.limit(), (limit.round() as u64).max(1));
        let is_step = limit.abs_diff(before) > limit / 8;
        (self.phase, self.limit, self.round) = (phase, limit, Round::new(now));
        self.above_probe = before as f64;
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
        self.routes.scale(slowdown);
        self.healthy_work = self.round.counted_work() * slowdown;
        self.cleared = 1.5 * self.in_flight() as f64;
        (self.phase, self.round, self.entered_at) = (Phase::Open, Round::new(now), 0.0);
        (self.is_proven, self.demand, self.has_relief) = (false, Demand::default(), true);
    }
}
