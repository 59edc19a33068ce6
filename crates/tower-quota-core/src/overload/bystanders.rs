//! Finding the routes that an overload does not touch. They stay on time while another's requests wait, so they
//! do not need what is overloaded, and holding them back would help nobody.

use super::routes::ROUTES;
use crate::time::Micros;

/// A route is a bystander from this score on, and until it is back at 0.
const BYSTANDER_SCORE: f64 = 8.0;
/// So many requests of a route in a row have to be late before its wait is believed.
const LATE_RUN: u32 = 4;
/// A new route's time is known well enough for a trial after so many answers.
const BEFORE_TRIAL: u32 = 8;

#[derive(Debug)]
pub(super) struct Bystanders {
    routes: Box<[Route; ROUTES]>,
    wait: Option<Wait>,
}

#[derive(Clone, Copy, Debug, Default)]
struct Route {
    /// The mean time of its last few requests, and how far one usually is from that.
    recent: f64,
    scatter: f64,
    /// How many others those requests found in flight.
    ahead: f64,
    /// How many of its requests in a row were late.
    late: u32,
    /// Rises with each request that is on time while another route waits.
    score: f64,
    is_bystander: bool,
    trial: Trial,
}

/// A route that is new under a limit has no baseline that is free of waiting. So it is let past the limit once,
/// to see if its requests then take longer than they have so far.
#[derive(Clone, Copy, Debug)]
enum Trial {
    /// So many of its answers have come.
    Due(u32),
    /// This time stands in for its baseline.
    Running(f64),
    Failed,
}

impl Default for Trial {
    fn default() -> Self {
        Self::Due(0)
    }
}

/// The longest that one route's requests have waited of late.
#[derive(Clone, Copy, Debug)]
struct Wait {
    route: usize,
    time: f64,
    /// How many others they found in flight. A request that finds far fewer would not have to wait as long.
    ahead: f64,
    until: Micros,
}

impl Default for Bystanders {
    fn default() -> Self {
        Self { routes: Box::new([Route::default(); ROUTES]), wait: None }
    }
}

impl Bystanders {
    #[inline]
    pub(super) fn has(&self, index: usize) -> bool {
        self.routes[index].is_bystander
    }

    /// Takes in a request that has ended after `time`.
    #[inline]
    pub(super) fn observe(
        &mut self,
        index: usize,
        time: f64,
        baseline: f64,
        ahead: f64,
        now: Micros,
    ) {
        let route = &mut self.routes[index];
        let baseline = if let Trial::Running(time) = route.trial { time } else { baseline };
        let recent = if route.recent > 0.0 { route.recent } else { time };
        route.scatter += ((time - recent).abs() - route.scatter) / 32.0;
        route.recent = recent + (time - recent) / 8.0;
        route.ahead += (ahead - route.ahead) / 8.0;
        route.late = if time > 1.3 * baseline { route.late.saturating_add(1) } else { 0 };
        if route.late >= LATE_RUN || route.score > 0.0 || self.wait.is_some() {
            self.compare(index, time, baseline, ahead, now);
        }
    }

    /// Updates the longest wait, and scores the route against it.
    fn compare(&mut self, index: usize, time: f64, baseline: f64, ahead: f64, now: Micros) {
        let route = &mut self.routes[index];
        let own_wait = route.recent - baseline - route.scatter;
        self.wait.take_if(|wait| wait.until < now || wait.route == index);
        if route.late >= LATE_RUN && own_wait > self.wait.map_or(0.0, |wait| wait.time) {
            let until = now + Micros((2.0 * route.recent) as u64).max(Micros::SECOND);
            self.wait =
                Some(Wait { route: index, time: own_wait, ahead: route.ahead.max(ahead), until });
        }
        if own_wait > 0.5 * baseline + route.scatter {
            route.score = 0.0;
        } else if let Some(wait) = self.wait
            && wait.route != index
            && ahead >= 0.8 * wait.ahead
            && wait.time > 3.0 * route.scatter + 0.1 * baseline
        {
            // A request that took far less than the other route's wait can hardly have been in that queue.
            let gain = if 4.0 * time < wait.time { BYSTANDER_SCORE / 2.0 } else { 1.0 };
            let change = if 2.0 * (time - baseline) < wait.time { gain } else { -3.0 };
            route.score = (route.score + change).clamp(0.0, 3.0 * BYSTANDER_SCORE);
        }
        route.is_bystander =
            route.score >= BYSTANDER_SCORE || route.is_bystander && route.score > 0.0;
        if !route.is_bystander && matches!(route.trial, Trial::Running(_)) {
            route.trial = Trial::Failed;
        }
    }

    /// Counts an answer of a new, light route under a limit, where heavy requests take `latency`. A route that is
    /// about as slow is not tried: it is likely to need the same thing, and could do much harm before that showed.
    pub(super) fn consider_trial(&mut self, index: usize, latency: f64) {
        let route = &mut self.routes[index];
        let Trial::Due(answers) = route.trial else { return };
        route.trial = Trial::Due(answers.saturating_add(1));
        if answers >= BEFORE_TRIAL && route.recent < 0.7 * latency {
            route.trial = Trial::Running(route.recent);
            (route.score, route.is_bystander) = (BYSTANDER_SCORE, true);
        }
    }

    /// For when the limit is lifted. Gives the index and the time of each route that has passed its trial.
    pub(super) fn end_trials(&mut self, mut passed: impl FnMut(usize, f64)) {
        for (index, route) in self.routes.iter_mut().enumerate() {
            if let Trial::Running(time) = std::mem::take(&mut route.trial) {
                passed(index, time);
            }
        }
    }

    /// For when a limit begins. It ends the wait that routes are scored against, so a low score has to be enough.
    pub(super) fn decide_now(&mut self) {
        for route in self.routes.iter_mut() {
            route.is_bystander |= route.score >= 2.0;
        }
    }

    /// For a time with no limit: once no route waits, the next overload may be of another kind.
    pub(super) fn forget_if_no_route_waits(&mut self, now: Micros) {
        if self.wait.is_none_or(|wait| wait.until < now) {
            for route in self.routes.iter_mut() {
                (route.score, route.is_bystander) = (0.0, false);
            }
        }
    }
}
