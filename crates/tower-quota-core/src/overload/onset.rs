//! Telling overload from a service that has only become slower, without holding any request back.
//!
//! In a queue, every request is late and each is later than the last. A service that is only slower has its
//! requests late too, but by the same time again and again, and it answers as many as arrive.

use super::hang_ups::HangUps;
use super::routes::Routes;
use crate::time::Micros;

/// A run is significant from this score on. A late request adds one, and one on time takes off `ON_TIME`.
const SIGNIFICANT: f64 = 16.0;
const ON_TIME: f64 = 8.0;
/// Without a surge, requests have to take this many microseconds longer than at the run's start.
const GROWTH: f64 = 600_000.0;

/// What happened while one request was in flight.
#[derive(Clone, Copy, Debug)]
pub(super) struct Stay {
    pub(super) time: f64,
    /// How many others were in flight when it began, and how many have come and ended since.
    pub(super) ahead: f64,
    pub(super) arrived: f64,
    pub(super) ended: f64,
}

impl Stay {
    /// Whether about as many have ended as were ahead of it, as in a queue. With no queue, quick requests overtake slow ones.
    pub(super) fn is_in_turn(self) -> bool {
        self.ended >= 0.7 * self.ahead
    }
}

/// What a run of late requests shows.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Finding {
    /// More is asked than before, and requests queue.
    Surge,
    /// Most callers give up.
    HangUps,
    /// The service has become so slow that it answers less than half of what arrives, and requests queue.
    Swamped,
    /// Requests queue, or the service keeps getting slower. Only a limit can tell which.
    Growth,
    /// The service is slower than it was, and keeps up.
    Slower,
}

/// The requests that have ended since nearly all became late.
#[derive(Debug, Default)]
pub(super) struct Run {
    score: f64,
    start: Micros,
    endings: u32,
    pub(super) answers: u32,
    /// The sum of the answers' baselines, and the time of the last.
    weight: f64,
    last_answer: Micros,
    last_ending: Micros,
    /// The mean time of the first few, and of the latest.
    pub(super) first: f64,
    pub(super) time: f64,
    /// How many the latest have found in flight.
    ahead: f64,
    /// Two earlier moments. The second is after a quarter to a half of the run.
    marks: [Mark; 2],
    /// Of the latest requests, the share that ended in their turn.
    in_order: f64,
    /// The shares during whose stay more arrived than ended, twice as many did, and more arrived than usual.
    behind: f64,
    swamped: f64,
    busier: f64,
    /// The share whose callers gave up.
    abandoned: f64,
    hang_ups: HangUps,
}

/// A run's figures at one moment.
#[derive(Clone, Copy, Debug, Default)]
struct Mark {
    length: f64,
    time: f64,
    ahead: f64,
    endings: u32,
    hang_ups: u32,
}

impl Run {
    pub(super) fn new(start: Micros) -> Self {
        Self { start, ..Self::default() }
    }

    pub(super) fn is_significant(&self) -> bool {
        self.score >= SIGNIFICANT
    }

    /// Whether its requests end in the order in which they came.
    pub(super) fn is_in_order(&self) -> bool {
        self.is_significant() && self.in_order > 0.9
    }

    /// The work that its answers have done, as the number in flight that it would take with no slowdown.
    pub(super) fn work(&self) -> f64 {
        self.weight / ((self.last_answer - self.start).0 as f64).max(1.0)
    }

    #[inline]
    pub(super) fn answer_on_time(&mut self, weight: f64, now: Micros) {
        self.score -= ON_TIME;
        if self.score > 0.0 {
            self.count_answer(weight, now);
        } else if self.endings > 0 {
            *self = Self::new(now);
        } else {
            (self.score, self.start) = (0.0, now);
        }
    }

    /// `usual` is how many requests would have arrived during its stay, at the rate from before the run.
    pub(super) fn answer_late(&mut self, stay: Stay, weight: f64, usual: f64, now: Micros) {
        self.restart_after_silence(now);
        self.count_answer(weight, now);
        self.add(stay, usual, false, now);
    }

    pub(super) fn hang_up(
        &mut self,
        stay: Stay,
        usual: f64,
        key: u64,
        sole_caller: Option<u64>,
        now: Micros,
    ) {
        self.restart_after_silence(now);
        if self.hang_ups.add(key, sole_caller) {
            self.add(stay, usual, true, now);
        }
    }

    /// The last answers before a hang and the first after it do not show a queue that grows.
    fn restart_after_silence(&mut self, now: Micros) {
        let silence = now - self.last_ending;
        if self.endings > 0
            && silence > Micros(4 * (self.last_ending - self.start).0).max(Micros::SECOND)
        {
            *self = Self::new(now);
        }
        self.last_ending = now;
    }

    fn count_answer(&mut self, weight: f64, now: Micros) {
        (self.answers, self.weight, self.last_answer) =
            (self.answers.saturating_add(1), self.weight + weight, now);
    }

    fn add(&mut self, stay: Stay, usual: f64, is_hang_up: bool, now: Micros) {
        (self.score, self.endings) =
            ((self.score + 1.0).min(3.0 * SIGNIFICANT), self.endings.saturating_add(1));
        let part = 1.0 / f64::from(self.endings.min(12));
        for (share, holds) in [
            (&mut self.in_order, stay.is_in_turn()),
            (&mut self.behind, stay.arrived > 1.15 * stay.ended),
            (&mut self.swamped, stay.arrived > 2.0 * stay.ended),
            (&mut self.busier, stay.arrived > 1.3 * usual + 3.0 * usual.sqrt()),
            (&mut self.abandoned, is_hang_up),
        ] {
            *share += (f64::from(u8::from(holds)) - *share) * part;
        }
        // Times that do not come in order scatter widely, and need a longer memory.
        let part = if self.in_order > 0.9 {
            part
        } else {
            part.min(1.0 / f64::from(self.endings / 3).clamp(1.0, 64.0))
        };
        self.time += (stay.time - self.time) * part;
        self.ahead += (stay.ahead - self.ahead) * part;
        if self.endings <= 8 {
            self.first = self.time;
        }
        let length = (now - self.start).0 as f64;
        if length >= 2.0 * self.marks[0].length {
            let mark = Mark {
                length,
                time: self.time,
                ahead: self.ahead,
                endings: self.endings,
                hang_ups: self.hang_ups.count,
            };
            self.marks = [mark, self.marks[0]];
        }
    }

    pub(super) fn finding(
        &self,
        routes: &Routes,
        healthy_work: f64,
        now: Micros,
    ) -> Option<Finding> {
        if !self.is_significant() {
            return None;
        }
        if self.abandoned > 0.6 {
            return Some(Finding::HangUps);
        }
        let length = (now - self.start).0 as f64;
        let (is_in_order, is_behind) = (self.is_in_order(), self.behind > 0.6);
        let mark = self.marks[1];
        let (before, since) = (f64::from(mark.endings), f64::from(self.endings - mark.endings));
        // A full service answers at a steady rate. One that has slowed down answers faster and faster until it keeps up.
        let is_steady =
            since / (length - mark.length) < (1.2 + 2.0 / before.sqrt()) * before / mark.length;
        // By chance, the first answers of a service with a long tail are late one after another, but not in order.
        let is_queue =
            is_in_order || self.score >= 2.0 * SIGNIFICANT && (routes.are_known() || is_steady);
        // A queue builds up from nothing, and costs no work. A run that begins otherwise may be a slowdown, in which
        // the quickest requests end first, so that times grow for a while as well.
        let jump = self.first / routes.heavy();
        let is_gradual = jump < if is_steady { 4.0 } else { 2.0 };
        let builds_up =
            is_gradual && self.work() > 0.7 * healthy_work || is_steady && self.in_order > 0.75;
        let is_growing = self.time > (1.4 * self.first).max(1.1 * mark.time);
        if is_queue && is_behind && self.busier > 0.6 && is_growing && builds_up {
            return Some(Finding::Surge);
        }

        let is_long = length > (4.0 * self.time).max(1e6);
        let growth = (self.time / mark.time).min(self.ahead / mark.ahead);
        let has_grown = self.time - self.first > GROWTH.max(self.first)
            && (is_in_order && is_behind || is_long && growth > 1.25);
        let many_leave = is_long && f64::from(self.hang_ups.count - mark.hang_ups) > 0.25 * since;
        if is_steady && (has_grown || many_leave) {
            return Some(if is_in_order && self.swamped > 0.6 {
                Finding::Swamped
            } else {
                Finding::Growth
            });
        }
        (length > (8.0 * self.time).max(3e6) && growth < 1.1).then_some(Finding::Slower)
    }
}
