//! What is measured in one stretch of time.

use crate::time::Micros;

#[derive(Debug, Default)]
pub(super) struct Round {
    pub(super) start: Micros,
    /// The number in flight, summed over time up to `summed`.
    area: f64,
    summed: Micros,
    pub(super) arrivals: u32,
    /// How many of them could not start at once.
    pub(super) queued: u32,
    pub(super) answers: u32,
    /// Sums over the answers: of their routes' baselines, of their times, and of the products that
    /// show how those scatter.
    pub(super) weight: f64,
    time: f64,
    products: [f64; 3],
    /// The time in flight of the requests that came to nothing.
    wasted: f64,
    /// How much of the answers' time went on waiting for the processor.
    pub(super) waited: f64,
}

/// A round's result.
#[derive(Clone, Copy, Debug)]
pub(super) struct Point {
    pub(super) in_flight: f64,
    /// How many times their baselines requests have taken.
    pub(super) slowdown: f64,
    /// The standard error of that, as a part of it.
    pub(super) noise: f64,
    /// Throughput, as the number in flight that it would take with no slowdown.
    pub(super) work: f64,
}

impl Round {
    pub(super) fn new(start: Micros) -> Self {
        Self { start, summed: start, ..Self::default() }
    }

    #[inline]
    pub(super) fn pass_time(&mut self, in_flight: u64, now: Micros) {
        self.area += (in_flight * (now - self.summed).0) as f64;
        self.summed = self.summed.max(now);
    }

    #[inline]
    pub(super) fn answer(&mut self, weight: f64, time: f64) {
        (self.answers, self.weight, self.time) =
            (self.answers + 1, self.weight + weight, self.time + time);
        let [weights, both, times] = self.products;
        self.products = [weights + weight * weight, both + weight * time, times + time * time];
    }

    pub(super) fn waste(&mut self, time: f64) {
        self.wasted += time;
    }

    #[inline]
    pub(super) fn length(&self) -> f64 {
        (self.summed - self.start).0 as f64
    }

    pub(super) fn slowdown(&self) -> f64 {
        if self.answers == 0 { 1.0 } else { (self.time / self.weight).max(0.001) }
    }

    /// Whether much of the answers' time went on waiting for the processor, which proves a queue.
    pub(super) fn has_waited(&self) -> bool {
        2.0 * self.waited > self.time
    }

    /// Whether far more has arrived than has been answered.
    pub(super) fn is_swamped(&self) -> bool {
        2 * self.arrivals > 3 * self.answers
    }

    /// The work as counted from the answers. Unlike a point's, it is right while a queue grows.
    pub(super) fn counted_work(&self) -> f64 {
        self.weight / self.length().max(1.0)
    }

    /// The result by that count, for a service whose `heavy` requests have this baseline.
    pub(super) fn counted_point(&self, heavy: f64) -> Point {
        let (in_flight, work) = (self.area / self.length().max(1.0), self.counted_work());
        Point {
            in_flight,
            slowdown: in_flight / work,
            noise: (heavy / self.weight).sqrt().min(1.0),
            work,
        }
    }

    /// The work comes from the answers' times by Little's law, since answers can come in batches.
    /// If their number tells another story, the times are out of date.
    pub(super) fn point(&self, heavy: f64) -> Point {
        let (in_flight, slowdown) = (self.area / self.length().max(1.0), self.slowdown());
        let [weights, both, times] = self.products;
        let scatter = (times - 2.0 * slowdown * both + slowdown * slowdown * weights).max(0.0);
        let useful = self.time.max(1.0) / (self.time.max(1.0) + self.wasted);
        let slowdown = slowdown / useful;
        let counted = self.counted_point(heavy);
        let noise = scatter.sqrt() / self.time.max(1.0);
        // Many answers whose times scatter widely do not come in batches, and the slow ones lag.
        let is_count_exact = counted.noise < 0.05 && noise > 0.7 * counted.noise;
        match is_count_exact || (counted.slowdown / slowdown).ln() > 0.2 + 2.0 * counted.noise {
            true => counted,
            false => Point { in_flight, slowdown, noise, work: in_flight / slowdown },
        }
    }
}

/// The load that is offered, beside the capacity, over enough rounds that chance plays little part.
#[derive(Debug, Default)]
pub(super) struct Demand {
    arrivals: f64,
    /// How many requests the service could have answered.
    room: f64,
    has_queued: bool,
    length: f64,
    /// For how long the load has fitted.
    pub(super) calm: Micros,
}

impl Demand {
    /// Returns true if it has now been found to fit a service that can do `peak` work.
    pub(super) fn add(&mut self, round: &Round, point: Point, peak: f64) -> bool {
        self.arrivals += f64::from(round.arrivals);
        self.room += f64::from(round.answers) * (peak / point.work).max(1.0);
        (self.length, self.has_queued) =
            (self.length + round.length(), self.has_queued || round.queued > 0);
        if self.length < 200_000.0 || self.room < 100.0 && self.length < 1e6 {
            return false;
        }
        let has_fitted = !self.has_queued || self.arrivals < 0.88 * self.room;
        let calm = if has_fitted { self.calm + Micros(self.length as u64) } else { Micros::ZERO };
        *self = Self { calm, ..Self::default() };
        has_fitted
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A second with this many in flight. The answers have a baseline of 10 ms and take `times` ms in turn.
    fn round(in_flight: u64, answers: usize, times: [f64; 2]) -> Round {
        let mut round = Round::new(Micros::SECOND);
        (0..answers).for_each(|n| round.answer(1e4, 1000.0 * times[n % 2]));
        // A clock that steps back adds no time.
        [2, 1, 2]
            .into_iter()
            .for_each(|second| round.pass_time(in_flight, Micros::from_seconds(second)));
        round
    }

    #[test]
    fn the_work_comes_from_the_times_unless_the_count_is_exact_or_tells_another_story() {
        for (in_flight, answers, times, wasted, expected) in [
            (4, 100, [20.0, 40.0], 0.0, "3.00 0.033 1.33"),
            (4, 100, [20.0, 40.0], 1e6, "4.00 0.033 1.00"),
            (5, 100, [20.0, 40.0], 0.0, "5.00 0.100 1.00"),
            (24, 900, [20.0, 40.0], 0.0, "3.00 0.011 8.00"),
            (24, 900, [5.0, 55.0], 0.0, "2.67 0.033 9.00"),
            (4, 100, [5.0, 55.0], 0.0, "3.00 0.083 1.33"),
        ] {
            let mut round = round(in_flight, answers, times);
            round.waste(wasted);
            let Point { slowdown, noise, work, .. } = round.point(1e4);
            assert_eq!(format!("{slowdown:.2} {noise:.3} {work:.2}"), expected);
        }
    }

    #[test]
    fn a_round_knows_when_it_is_swamped_and_when_its_time_went_on_waiting() {
        let mut round = round(1, 10, [10.0; 2]);
        for (arrivals, waited, expected) in [(15, 50_000.0, false), (16, 50_001.0, true)] {
            (round.arrivals, round.waited) = (arrivals, waited);
            assert_eq!([round.is_swamped(), round.has_waited()], [expected; 2]);
        }
    }

    #[test]
    fn the_load_fits_if_nobody_has_queued_or_an_eighth_of_the_room_is_spare() {
        // The rounds last a tenth of a second, and a peak of 4 makes room for twice their answers.
        for (answers, arrivals, queued, peak, rounds, fits) in [
            (50, 87, 1, 4.0, 2, true),
            (50, 89, 1, 4.0, 2, false),
            (50, 89, 0, 4.0, 2, true),
            (50, 43, 1, 1.0, 2, true),
            (10, 1, 1, 4.0, 5, true),
            (1, 1, 1, 4.0, 10, true),
        ] {
            let (mut demand, mut round) =
                (Demand { calm: Micros(7), ..Demand::default() }, Round::default());
            (round.answers, round.arrivals, round.queued) = (answers, arrivals, queued);
            round.pass_time(0, Micros(100_000));
            let point = Point { in_flight: 2.0, slowdown: 1.0, noise: 0.0, work: 2.0 };
            assert!((1..rounds).all(|_| !demand.add(&round, point, peak)));
            let calm = Micros(if fits { 7 + 100_000 * rounds } else { 0 });
            assert_eq!((demand.add(&round, point, peak), demand.calm), (fits, calm), "{arrivals}");
        }
    }
}
