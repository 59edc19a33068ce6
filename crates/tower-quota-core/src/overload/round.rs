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
pub(super) struct Measurement {
    pub(super) in_flight: f64,
    /// How many times their baselines requests have taken.
    pub(super) slowdown: f64,
    /// The standard error of that, as a part of it.
    pub(super) noise: f64,
    /// Throughput, as the number in flight that it would take with no slowdown.
    pub(super) work: f64,
}

impl Measurement {
    /// Two figures that differ by more than this factor do not differ by chance.
    pub(super) fn margin(self) -> f64 {
        1.2 + 2.0 * self.noise
    }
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

    /// Leaves out a request that has hung for `time`, since it put no load on the service.
    pub(super) fn leave_out(&mut self, time: f64) {
        self.area = (self.area - time.min(self.length())).max(0.0);
    }

    pub(super) fn has_waste(&self) -> bool {
        self.wasted > 0.0
    }

    #[inline]
    pub(super) fn length(&self) -> f64 {
        (self.summed - self.start).0 as f64
    }

    pub(super) fn slowdown(&self) -> f64 {
        if self.answers == 0 { 1.0 } else { (self.time / self.weight).max(0.001) }
    }

    /// Whether much of the answers' time went on waiting for the processor, which proves a queue.
    pub(super) fn has_waited_for_processor(&self) -> bool {
        2.0 * self.waited > self.time
    }

    /// Whether far more has arrived than has been answered.
    pub(super) fn is_swamped(&self) -> bool {
        2 * self.arrivals > 3 * self.answers
    }

    /// The work as counted from the answers. Unlike that from their times, it is right while a queue grows.
    pub(super) fn counted_work(&self) -> f64 {
        self.weight / self.length().max(1.0)
    }

    /// The measurement from the number of answers, for a service whose `heavy` requests have this baseline.
    fn measure_by_count(&self, heavy: f64) -> Measurement {
        let (in_flight, work) = (self.area / self.length().max(1.0), self.counted_work());
        Measurement {
            in_flight,
            slowdown: in_flight / work,
            noise: (heavy / self.weight).sqrt().min(1.0),
            work,
        }
    }

    /// The work comes from the answers' times by Little's law, since answers can come in batches.
    /// If their number shows far less work, the times are out of date, and the number is used.
    pub(super) fn measure(&self, heavy: f64) -> Measurement {
        let (in_flight, slowdown) = (self.area / self.length().max(1.0), self.slowdown());
        let [weights, both, times] = self.products;
        let scatter = (times - 2.0 * slowdown * both + slowdown * slowdown * weights).max(0.0);
        let useful = self.time.max(1.0) / (self.time.max(1.0) + self.wasted);
        let slowdown = slowdown / useful;
        let counted = self.measure_by_count(heavy);
        let noise = scatter.sqrt() / self.time.max(1.0);
        // Many answers whose times scatter widely do not come in batches, and the slow ones lag.
        let is_count_exact = counted.noise < 0.05 && noise > 0.7 * counted.noise;
        let are_times_stale = (counted.slowdown / slowdown).ln() > 0.2 + 2.0 * counted.noise;
        if is_count_exact || are_times_stale {
            counted
        } else {
            Measurement { in_flight, slowdown, noise, work: in_flight / slowdown }
        }
    }
}

/// The load that is offered, index_for_rejections the capacity, over enough rounds that chance plays little part.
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
    /// Adds a round. Returns true if the load has now been found to fit a service that can do `peak` work.
    pub(super) fn add(
        &mut self,
        round: &Round,
        measured: Measurement,
        peak: f64,
        latency: f64,
    ) -> bool {
        self.arrivals += f64::from(round.arrivals);
        self.room += f64::from(round.answers) * (peak / measured.work).max(1.0);
        (self.length, self.has_queued) =
            (self.length + round.length(), self.has_queued || round.queued > 0);
        if self.length < 200_000.0 || self.room < 100.0 && self.length < (12.0 * latency).max(1e6) {
            return false;
        }
        let has_fitted = !self.has_queued || self.arrivals < 0.88 * self.room;
        let calm = if has_fitted { self.calm + Micros(self.length as u64) } else { Micros::ZERO };
        *self = Self { calm, ..Self::default() };
        has_fitted
    }
}
