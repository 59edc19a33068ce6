//! How long each kind of request takes when it does not have to wait.
//!
//! Throughput is counted in that time, so a flood of quick requests, such as health checks, neither
//! hides the slow ones nor makes them look late.

use super::Arrival;
use crate::time::Micros;

/// Routes are hashed into a table of this size. Those that collide only blur each other's weights.
pub(super) const ROUTES: usize = 256;
/// The mean goes by this many requests, so that no lucky one moves it.
const MEMORY: u32 = 256;
/// With fewer requests than this, the baselines may be far off.
const ENOUGH: u32 = 128;
/// A baseline rises by at most this fraction in a second, so that it does not follow a growing queue.
const CREEP: f64 = 0.02;

#[derive(Debug)]
pub(super) struct Routes {
    routes: Box<[Route; ROUTES]>,
    /// The mean baseline of a request, and the mean of its square.
    moments: (f64, f64),
    samples: u32,
    /// How many of the answers are known not to have queued.
    calm_samples: u32,
}

#[derive(Clone, Copy, Debug, Default)]
struct Route {
    mean: f64,
    baseline: f64,
    /// The mean of its latest few requests.
    recent: f64,
    samples: u32,
    updated: Micros,
    /// For this many more requests, the baseline is the mean.
    catching_up: u32,
}

impl Default for Routes {
    fn default() -> Self {
        Self {
            routes: Box::new([Route::default(); ROUTES]),
            moments: (0.0, 0.0),
            samples: 0,
            calm_samples: 0,
        }
    }
}

impl Routes {
    #[inline]
    pub(super) fn index_of(arrival: Arrival) -> usize {
        (arrival.route.wrapping_add(arrival.priority as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15)
            >> 56) as usize
    }

    /// The index under which a route's client errors are timed.
    pub(super) fn index_for_rejections(index: usize) -> usize {
        (index + ROUTES / 2 + 1) % ROUTES
    }

    /// The route's baseline in microseconds, or that of most requests if it has none.
    pub(super) fn weight(&self, index: usize) -> f64 {
        let route = &self.routes[index];
        if route.samples > 0 { route.baseline } else { self.moments.0 }.max(1.0)
    }

    /// Whether the route's requests are known to end well within `span`.
    #[inline]
    pub(super) fn is_quicker_than(&self, index: usize, span: Micros) -> bool {
        let route = &self.routes[index];
        route.samples > 0 && 4.0 * route.mean.max(route.baseline) < span.0 as f64
    }

    /// The route's baseline, if it has one.
    #[inline]
    pub(super) fn baseline(&self, index: usize) -> Option<f64> {
        let route = &self.routes[index];
        (route.samples > 0).then_some(route.baseline.max(1.0))
    }

    /// Whether the route has had too few answers to be sure of its baseline.
    pub(super) fn is_new(&self, index: usize) -> bool {
        self.routes[index].samples < ENOUGH / 2
    }

    /// Whether there have been enough requests to go by the baselines.
    pub(super) fn are_known(&self) -> bool {
        self.calm_samples >= ENOUGH
    }

    /// The mean baseline of a request.
    pub(super) fn usual(&self) -> f64 {
        self.moments.0.max(1.0)
    }

    /// The baseline of the requests in which the service spends most of its time.
    pub(super) fn heavy(&self) -> f64 {
        (self.moments.1 / self.moments.0).max(1.0)
    }

    /// Takes in an answer from a time with no limit, and returns its weight. One that `may_have_queued` moves no baseline up.
    #[inline]
    pub(super) fn observe(
        &mut self,
        index: usize,
        time: f64,
        may_have_queued: bool,
        now: Micros,
    ) -> f64 {
        let route = &mut self.routes[index];
        route.add(time);
        let crept = route.baseline * (1.0 + CREEP * (now - route.updated).0 as f64 / 1e6);
        // If one request is on time while the mean is far higher, there is no queue, and the baseline is too low.
        if time < 1.3 * route.baseline && route.mean > 2.5 * route.baseline {
            route.catching_up = MEMORY;
        }
        route.catching_up = route.catching_up.saturating_sub(1);
        route.baseline = match route.samples {
            ..=4 => route.mean,
            _ if route.catching_up > 0 => route.mean,
            _ if may_have_queued => route.baseline.min(route.mean),
            5..MEMORY => route.mean,
            _ => route.mean.min(crept),
        };
        route.updated = now;
        self.calm_samples = self.calm_samples.saturating_add((!may_have_queued).into());
        self.weigh(index)
    }

    /// The same under a limit, where `time` is only an estimate of the time with no queue. Only a new route learns from it.
    pub(super) fn estimate(&mut self, index: usize, time: f64) -> f64 {
        if self.is_new(index) {
            let route = &mut self.routes[index];
            route.mean = route.baseline;
            route.add(time);
            route.baseline = route.mean;
        }
        self.weigh(index)
    }

    /// Counts an answer toward the mean baseline, and returns its weight.
    #[inline]
    fn weigh(&mut self, index: usize) -> f64 {
        let weight = self.routes[index].baseline.max(1.0);
        self.samples = (self.samples + 1).min(4 * MEMORY);
        let share = 1.0 / f64::from(self.samples);
        self.moments.0 += (weight - self.moments.0) * share;
        self.moments.1 += (weight * weight - self.moments.1) * share;
        weight
    }

    /// Multiplies the baselines by `factor`, except those of the routes that are spared.
    pub(super) fn scale(&mut self, factor: f64, is_spared: impl Fn(usize) -> bool) {
        for (index, route) in self.routes.iter_mut().enumerate() {
            if !is_spared(index) {
                route.baseline *= factor;
                route.mean = route.baseline;
            }
        }
        self.moments = (self.moments.0 * factor, self.moments.1 * factor * factor);
    }

    /// Replaces all that is known of the route by one answer that took `time`.
    pub(super) fn start_over(&mut self, index: usize, time: f64) {
        self.routes[index] = Route { baseline: time, ..Route::default() };
        self.routes[index].add(time);
    }

    /// Raises each route's baseline to the time of its latest requests.
    pub(super) fn accept_as_usual(&mut self) {
        for route in self.routes.iter_mut() {
            route.mean = route.mean.max(route.recent);
            route.baseline = route.mean;
        }
        self.samples = 0;
    }
}

impl Route {
    #[inline]
    fn add(&mut self, time: f64) {
        self.samples = (self.samples + 1).min(MEMORY);
        self.mean += (time - self.mean) / f64::from(self.samples);
        self.recent += (time - self.recent) / f64::from(self.samples.min(16));
    }
}
