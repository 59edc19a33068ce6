//! How long each kind of request takes when it does not have to wait.
//!
//! Throughput is counted in that time, so a flood of quick requests, such as health checks, neither
//! hides the slow ones nor makes them look late.

use super::Arrival;
use crate::time::Micros;

/// Routes that share a place only blur each other's weights.
pub(super) const PLACES: usize = 256;
/// The mean goes by this many requests, so that no lucky one moves it.
const MEMORY: u32 = 256;
/// With fewer requests than this, the baselines may be far off.
const ENOUGH: u32 = 128;
/// A baseline rises by at most this part in a second, so that it does not follow a growing queue.
const CREEP: f64 = 0.02;

#[derive(Debug)]
pub(super) struct Routes {
    routes: Box<[Route; PLACES]>,
    /// The mean baseline of a request, and the mean of its square.
    moments: (f64, f64),
    samples: u32,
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
            routes: Box::new([Route::default(); PLACES]),
            moments: (0.0, 0.0),
            samples: 0,
            calm_samples: 0,
        }
    }
}

impl Routes {
    #[inline]
    pub(super) fn place(arrival: Arrival) -> usize {
        (arrival.route.wrapping_add(arrival.priority as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15)
            >> 56) as usize
    }

    /// The place for those of a route's requests that are turned down.
    pub(super) fn beside(place: usize) -> usize {
        (place + PLACES / 2 + 1) % PLACES
    }

    /// The route's baseline in microseconds, or that of most requests if it has none.
    pub(super) fn weight(&self, place: usize) -> f64 {
        let route = &self.routes[place];
        if route.samples > 0 { route.baseline } else { self.moments.0 }.max(1.0)
    }

    /// Whether the route's requests are known to end well within `span`.
    #[inline]
    pub(super) fn is_quicker_than(&self, place: usize, span: Micros) -> bool {
        let route = &self.routes[place];
        route.samples > 0 && 4.0 * route.mean.max(route.baseline) < span.0 as f64
    }

    /// The route's baseline, if it has one.
    #[inline]
    pub(super) fn baseline(&self, place: usize) -> Option<f64> {
        let route = &self.routes[place];
        (route.samples > 0).then_some(route.baseline.max(1.0))
    }

    /// Whether the route has had too few answers to be sure of its baseline.
    pub(super) fn is_new(&self, place: usize) -> bool {
        self.routes[place].samples < ENOUGH / 2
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
        place: usize,
        time: f64,
        may_have_queued: bool,
        now: Micros,
    ) -> f64 {
        let route = &mut self.routes[place];
        route.add(time);
        let crept = route.baseline * (1.0 + CREEP * (now - route.updated).0 as f64 / 1e6);
        // No queue that a request can pass so quickly makes the others so slow.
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
        self.weigh(place)
    }

    /// The same under a limit, where `time` is only an estimate of the time with no queue. Only a new route learns from it.
    pub(super) fn estimate(&mut self, place: usize, time: f64) -> f64 {
        if self.is_new(place) {
            let route = &mut self.routes[place];
            route.mean = route.baseline;
            route.add(time);
            route.baseline = route.mean;
        }
        self.weigh(place)
    }

    #[inline]
    fn weigh(&mut self, place: usize) -> f64 {
        let weight = self.routes[place].baseline.max(1.0);
        self.samples = (self.samples + 1).min(4 * MEMORY);
        let share = 1.0 / f64::from(self.samples);
        self.moments.0 += (weight - self.moments.0) * share;
        self.moments.1 += (weight * weight - self.moments.1) * share;
        weight
    }

    /// Takes in that requests now take `factor` times as long, although they do not wait. Routes that are `spared` do not.
    pub(super) fn scale(&mut self, factor: f64, is_spared: impl Fn(usize) -> bool) {
        for (_, route) in self.routes.iter_mut().enumerate().filter(|&(place, _)| !is_spared(place))
        {
            route.baseline *= factor;
            route.mean = route.baseline;
        }
        self.moments = (self.moments.0 * factor, self.moments.1 * factor * factor);
    }

    /// Forgets what the route has taken so far, for `time`.
    pub(super) fn start_over(&mut self, place: usize, time: f64) {
        self.routes[place] = Route { baseline: time, ..Route::default() };
        self.routes[place].add(time);
    }

    /// Takes each route's latest requests for its usual ones.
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
