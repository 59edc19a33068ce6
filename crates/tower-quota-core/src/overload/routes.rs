//! How long each kind of request takes when it does not have to wait.
//!
//! Throughput is counted in that time, so a flood of quick requests, such as health checks, neither
//! hides the slow ones nor makes them look late.

use super::Arrival;
use crate::time::Micros;

/// Routes that share a place only blur each other's weights.
const PLACES: usize = 256;
/// The mean goes by this many requests, so that no lucky one moves it.
const MEMORY: u32 = 256;
/// With fewer requests than this, the baselines may be far off.
const ENOUGH: u32 = 128;
/// A baseline rises by at most this part in a second, so that it does not follow a growing queue.
const CREEP: f64 = 0.02;
/// A queue is believed after about this many late answers with hardly one on time between them.
const LATE_RUN: f64 = 20.0;

/// Tells a queue, which makes every request late, from slow requests among ordinary ones.
#[derive(Clone, Copy, Debug, Default)]
struct Lateness(f64);

impl Lateness {
    /// Takes in `count` answers that took `ratio` times their baseline. Far quicker ones say nothing,
    /// since they never met the queue, as with a cache.
    #[inline]
    fn observe(&mut self, ratio: f64, count: f64) {
        let change = match ratio {
            1.3.. => count,
            0.125.. => -LATE_RUN * count,
            _ => 0.0,
        };
        self.0 = (self.0 + change).clamp(0.0, 2.0 * LATE_RUN);
    }

    fn is_queue(self) -> bool {
        self.0 >= LATE_RUN
    }
}

#[derive(Debug)]
pub(super) struct Routes {
    routes: Box<[Route; PLACES]>,
    /// The mean baseline of a request, and the mean of its square.
    moments: (f64, f64),
    samples: u32,
    calm_samples: u32,
    lateness: Lateness,
}

#[derive(Clone, Copy, Debug, Default)]
struct Route {
    mean: f64,
    baseline: f64,
    /// The mean of its first few requests, which have met no queue.
    first: f64,
    samples: u32,
    updated: Micros,
    /// For this many more requests, the baseline is the mean.
    catching_up: u32,
    lateness: Lateness,
}

impl Default for Routes {
    fn default() -> Self {
        Self {
            routes: Box::new([Route::default(); PLACES]),
            moments: (0.0, 0.0),
            samples: 0,
            calm_samples: 0,
            lateness: Lateness::default(),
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

    /// Whether the last answers, of this route or of all, look as if they had been in a queue.
    #[inline]
    pub(super) fn look_queued(&self, place: usize) -> bool {
        self.lateness.is_queue() || self.routes[place].lateness.is_queue()
    }

    /// Whether there have been enough requests to go by the baselines.
    pub(super) fn are_known(&self) -> bool {
        self.calm_samples >= ENOUGH
    }

    /// The baseline of the requests in which the service spends most of its time.
    pub(super) fn heavy(&self) -> f64 {
        (self.moments.1 / self.moments.0).max(1.0)
    }

    /// Returns the request's weight. `time` is what it would have taken with no queue. Under load
    /// that is an estimate, which only a new route learns from.
    #[inline]
    pub(super) fn observe(&mut self, place: usize, time: f64, is_calm: bool, now: Micros) -> f64 {
        let (heavy, route) = (self.heavy(), &mut self.routes[place]);
        if is_calm && route.samples > 0 && route.catching_up == 0 {
            // A young route's baseline may be too low, since its quick requests end first.
            let (ratio, trust) =
                (time / route.baseline.max(1.0), if route.samples < MEMORY { 1.0 } else { 2.5 });
            route.lateness.observe(ratio, trust);
            self.lateness.observe(ratio, trust * (route.baseline / heavy).min(1.0));
        }
        if is_calm || route.samples < ENOUGH / 2 {
            route.samples = (route.samples + 1).min(MEMORY);
            route.mean += (time - route.mean) / f64::from(route.samples);
            let crept = route.baseline * (1.0 + CREEP * (now - route.updated).0 as f64 / 1e6);
            // Slow requests have joined those that are as quick as ever.
            if is_calm
                && route.samples > 4
                && route.lateness.0 == 0.0
                && route.mean > 3.0 * route.baseline
            {
                route.catching_up = MEMORY;
            }
            route.catching_up = route.catching_up.saturating_sub(1);
            route.baseline = match route.samples {
                _ if !is_calm => route.mean,
                ..=4 => route.mean,
                _ if route.catching_up > 0 => route.mean,
                // The first few may have been lucky.
                5..MEMORY => route.mean.min(crept.max((route.mean / 1.5).min(6.0 * route.first))),
                _ => route.mean.min(crept),
            };
            route.updated = now;
            if route.samples <= 4 {
                route.first = route.mean;
            }
        }
        let weight = route.baseline.max(1.0);
        self.samples = (self.samples + 1).min(4 * MEMORY);
        self.calm_samples = self.calm_samples.saturating_add(is_calm.into());
        let share = 1.0 / f64::from(self.samples);
        self.moments.0 += (weight - self.moments.0) * share;
        self.moments.1 += (weight * weight - self.moments.1) * share;
        weight
    }

    /// Takes in that requests now take `factor` times as long, although they do not wait.
    pub(super) fn scale(&mut self, factor: f64) {
        for route in self.routes.iter_mut() {
            route.baseline *= factor;
            (route.mean, route.lateness) = (route.baseline, Lateness::default());
        }
        self.lateness = Lateness::default();
        self.moments = (self.moments.0 * factor, self.moments.1 * factor * factor);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// After these runs of equal answers of one route, which are a millisecond apart.
    fn after(runs: &[(u32, f64)], is_calm: bool) -> Routes {
        let (mut routes, mut now) = (Routes::default(), Micros::ZERO);
        for &(count, time) in runs {
            for _ in 0..count {
                now = now + Micros(1000);
                routes.observe(0, time, is_calm, now);
            }
        }
        routes
    }

    #[test]
    fn a_baseline_falls_with_the_mean_and_hardly_rises_with_a_queue() {
        for (runs, is_calm, baseline) in [
            (&[(2, 1000.0), (2, 3000.0)][..], true, 2000),
            (&[(256, 1000.0), (177, 500.0)], true, 750),
            (&[(256, 1000.0), (1000, 9000.0)], true, 1020),
            // A young route's follows further, but not past six times what it first saw.
            (&[(4, 1000.0), (96, 3000.0)], true, 1947),
            (&[(4, 1000.0), (96, 90_000.0)], true, 6011),
            // Under load, only a new route learns.
            (&[(32, 1000.0), (99, 3000.0)], false, 2000),
        ] {
            assert_eq!(after(runs, is_calm).weight(0).round() as u32, baseline, "{runs:?}");
        }
    }

    #[test]
    fn slow_requests_among_quick_ones_are_no_queue_and_move_the_baseline() {
        let runs = [vec![(256, 1000.0)], [(1, 99_000.0), (1, 1000.0)].repeat(100)].concat();
        let routes = after(&runs, true);
        assert!(!routes.look_queued(0) && routes.weight(0) > 25_000.0);
    }

    #[test]
    fn a_run_of_late_answers_is_a_queue_and_sooner_for_a_route_that_is_well_known() {
        for (known, late, is_queue) in
            [(256, 7, false), (256, 8, true), (100, 19, false), (100, 20, true)]
        {
            // The far quicker answers say nothing.
            let routes =
                after(&[(known, 1000.0), (4, 1400.0), (3, 100.0), (late - 4, 1400.0)], true);
            assert_eq!(routes.look_queued(0), is_queue, "{known} {late}");
        }
        let mut routes = after(&[(256, 1000.0), (12, 1400.0)], true);
        assert!(routes.look_queued(1));
        routes.scale(2.0);
        assert!(!routes.look_queued(0));
        assert!(
            [routes.weight(0), routes.weight(1), routes.heavy()]
                .iter()
                .all(|time| (time - 2000.0).abs() < 2.0)
        );
    }

    #[test]
    fn one_answer_on_time_outweighs_a_queue_and_a_quick_routes_lateness_counts_for_less() {
        assert!(!after(&[(256, 1000.0), (16, 1400.0), (1, 1000.0)], true).look_queued(0));
        // Route 1 takes half the time of a heavy request.
        for (late, is_queue) in [(13, false), (17, true)] {
            let mut routes = after(&[(1024, 1000.0)], true);
            routes.routes[1] = Route { mean: 500.0, baseline: 500.0, ..routes.routes[0] };
            (0..late).for_each(|_| _ = routes.observe(1, 700.0, true, Micros::ZERO));
            assert_eq!(routes.look_queued(2), is_queue);
        }
    }

    #[test]
    fn a_baseline_that_has_caught_up_holds_against_a_queue_again() {
        let routes =
            after(&[(256, 1000.0), (1, 1e6), (1, 1000.0), (999, 1000.0), (99, 9000.0)], true);
        assert!(routes.weight(0) < 1200.0);
    }

    #[test]
    fn a_route_is_quick_if_it_is_known_to_take_under_a_quarter_of_the_span() {
        let routes = after(&[(256, 1000.0), (64, 2000.0)], true);
        let cases = [(0, 4800), (0, 5000), (1, 5000)];
        assert_eq!(
            cases.map(|(place, span)| routes.is_quicker_than(place, Micros(span))),
            [false, true, false]
        );
    }

    #[test]
    fn rejections_have_a_place_of_their_own() {
        let places: std::collections::BTreeSet<_> = (0..PLACES).map(Routes::beside).collect();
        assert!(
            places.into_iter().eq(0..PLACES)
                && (0..PLACES).all(|place| Routes::beside(place) != place)
        );
    }
}
