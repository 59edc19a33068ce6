//! Noticing overload where requests do not queue but share the service, as threads share a processor.
//!
//! Small requests then still end on time, so no run of late ones shows it. But requests pile up while no more are
//! answered, and all of them take longer.

use crate::time::Micros;

/// A pile has at least this many requests in flight.
const MIN_IN_FLIGHT: f64 = 24.0;
/// A step ends when so many times as many are in flight.
const STEP: f64 = 1.5;
/// The service is full once so many steps have brought no more answers, these have become so many times slower,
/// and the pile would take so many microseconds to clear.
const STEPS: u32 = 4;
const SLOWDOWN: f64 = 3.6;
const TIME_TO_CLEAR: f64 = 1e6;

#[derive(Debug, Default)]
pub(super) struct Pile {
    step: Step,
    /// The last step that brought more answers than the one before, and how many have followed it.
    bottom: Option<Bottom>,
    steps: u32,
}

#[derive(Debug, Default)]
struct Step {
    start: Micros,
    in_flight: f64,
    answers: f64,
    log_times: f64,
}

/// The step at which the pile began.
#[derive(Clone, Copy, Debug)]
pub(super) struct Bottom {
    pub(super) in_flight: f64,
    /// The fewest answers in a microsecond since.
    pub(super) rate: f64,
    /// The geometric mean time of its answers, and of the latest step's.
    time: f64,
    latest: f64,
}

impl Pile {
    /// Returns where the pile began, once it is certain that the service is full.
    #[inline]
    pub(super) fn answer(&mut self, time: f64, in_flight: f64, now: Micros) -> Option<Bottom> {
        if in_flight < MIN_IN_FLIGHT.max(0.75 * self.step.in_flight) {
            *self =
                Self { step: Step { start: now, in_flight, ..Step::default() }, ..Self::default() };
            return None;
        }
        let step = &mut self.step;
        (step.answers, step.log_times) = (step.answers + 1.0, step.log_times + time.max(1.0).ln());
        if in_flight < STEP * step.in_flight || step.answers < 32.0 {
            return None;
        }
        let rate = step.answers / ((now - step.start).0 as f64).max(1.0);
        let (time, noise) = ((step.log_times / step.answers).exp(), 2.0 / step.answers.sqrt());
        // More answers, or answers that are no slower, show that the service still had room.
        self.bottom
            .take_if(|bottom| rate > (1.1 + noise) * bottom.rate || time < 1.15 * bottom.latest);
        self.steps = if self.bottom.is_some() { self.steps + 1 } else { 0 };
        let bottom = self.bottom.get_or_insert(Bottom {
            in_flight: step.in_flight,
            rate,
            time,
            latest: time,
        });
        (bottom.rate, bottom.latest) = (bottom.rate.min(rate), time);
        self.step = Step { start: now, in_flight, ..Step::default() };
        let is_full = self.steps >= STEPS
            && time > SLOWDOWN * bottom.time
            && in_flight > TIME_TO_CLEAR * rate;
        is_full.then_some(*bottom)
    }
}
