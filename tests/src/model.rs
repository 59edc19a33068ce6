//! The algorithms by their definitions: keep every admission and add up what counts.

use tower_quota::Algorithm;

pub const SECOND: u64 = 1_000_000;

pub const RATE_ALGORITHMS: [Algorithm; 5] = [
    Algorithm::TokenBucket,
    Algorithm::LeakyBucket,
    Algorithm::FixedWindow,
    Algorithm::SlidingWindow,
    Algorithm::SlidingLog,
];

#[derive(Clone, Debug)]
pub struct Model {
    pub algorithm: Algorithm,
    pub count: u64,
    pub seconds: u64,
    pub capacity: u64,
    pub cost: u64,
    /// Microseconds since the Unix epoch.
    pub admissions: Vec<u64>,
}

impl Model {
    /// Whether `units` more can be spent at `now`.
    pub fn fits(&self, now: u64, units: u64) -> bool {
        let period = self.seconds * SECOND;
        let spent = |counts: &dyn Fn(u64) -> bool| {
            self.admissions.iter().filter(|&&at| counts(at)).count() as u64 * self.cost
        };
        let in_window = |window: u64| spent(&|at| at / period == window);
        match self.algorithm {
            Algorithm::FixedWindow => in_window(now / period) + units <= self.count,
            Algorithm::SlidingLog => spent(&|at| at + period > now) + units <= self.count,
            Algorithm::SlidingWindow => {
                let fading = in_window(now / period - 1) * (period - now % period);
                fading + (in_window(now / period) + units) * period <= self.count * period
            }
            // No stretch of time that ends now may hold more than a burst and its own refill.
            _ => self.admissions.iter().chain([&now]).all(|&start| {
                (spent(&|at| at >= start) + units) * period
                    <= self.capacity * period + (now - start) * self.count
            }),
        }
    }

    pub fn remaining(&self, now: u64) -> u64 {
        (1..=self.capacity).take_while(|&units| self.fits(now, units)).count() as u64
    }

    /// Whole seconds until the cost fits.
    pub fn wait(&self, now: u64) -> u64 {
        (0..).find(|seconds| self.fits(now + seconds * SECOND, self.cost)).unwrap()
    }

    /// The `t` of an admitted request.
    pub fn reset(&self, now: u64) -> u64 {
        let (remaining, period) = (self.remaining(now), self.seconds * SECOND);
        match self.algorithm {
            _ if remaining < self.cost => self.wait(now),
            Algorithm::FixedWindow => (period - now % period).div_ceil(SECOND),
            _ => (remaining * self.seconds).div_ceil(self.count),
        }
    }
}
