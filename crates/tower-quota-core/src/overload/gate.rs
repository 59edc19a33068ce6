//! The queue in front of the limit: who is seated, who waits and who is shed.

use std::cmp::Reverse;
use std::collections::{BTreeMap, VecDeque};

use super::backlog::Backlog;
use super::capacity::{Capacity, Mode};
use super::fairness::Fairness;
use super::{Arrival, Ending, Place, Seat, Turn};
use crate::time::Micros;

/// Requests reach a server in batches, which a queue has to bridge: up to this many microseconds apart.
const BATCH: f64 = 2000.0;

/// Admits requests up to a limit that it finds by itself, and keeps the others in a queue.
///
/// `T` stands for a waiting request. After each call, hand out the [turns](Gate::next_turn).
#[derive(Debug)]
pub struct Gate<T> {
    /// The most requests in flight, whatever the service could take.
    pub ceiling: u64,
    /// The most requests that wait.
    pub max_queue: usize,
    /// Every request runs at once, and the queue only shows who would have been shed.
    pub is_shadow: bool,
    capacity: Capacity,
    fairness: Fairness,
    in_flight: u64,
    queue: BTreeMap<Place, Waiting<T>>,
    /// How many requests have ever been queued.
    tickets: u64,
    turns: VecDeque<Turn<T>>,
    /// While this is false, the queue takes in a burst and nobody is shed before a timeout.
    is_shedding: bool,
    backlog: Backlog,
}

#[derive(Debug)]
struct Waiting<T> {
    waiter: T,
    arrival: Arrival,
    since: Micros,
}

impl<T> Default for Gate<T> {
    fn default() -> Self {
        Self {
            ceiling: u64::MAX,
            max_queue: usize::MAX,
            is_shadow: false,
            capacity: Capacity::default(),
            fairness: Fairness::default(),
            in_flight: 0,
            queue: BTreeMap::new(),
            tickets: 0,
            turns: VecDeque::new(),
            is_shedding: false,
            backlog: Backlog::default(),
        }
    }
}

impl<T> Gate<T> {
    /// How many requests may be in flight. `None` while there is neither overload nor a ceiling.
    pub fn limit(&self) -> Option<u64> {
        Some(self.capacity.limit().min(self.ceiling)).filter(|&limit| limit < u64::MAX)
    }

    /// How many requests are in flight.
    pub fn in_flight(&self) -> u64 {
        self.in_flight
    }

    /// Whether a request that arrives now may have to wait.
    #[inline]
    pub fn is_limiting(&self) -> bool {
        self.capacity.limit() < u64::MAX || self.in_flight >= self.ceiling
    }

    /// Seats a request, or queues it. In shadow mode it is always seated, and may be queued as well.
    #[inline]
    pub fn arrive(
        &mut self,
        arrival: Arrival,
        now: Micros,
        waiter: impl FnOnce() -> T,
    ) -> Result<Seat, Place> {
        self.capacity.arrive(arrival, now);
        if !self.is_limiting() && self.queue.is_empty() {
            self.is_shedding = false;
            self.capacity.note_demand(false);
            return Ok(self.seat(arrival, Micros::ZERO, now));
        }
        self.arrive_under_load(arrival, now, waiter)
    }

    fn arrive_under_load(
        &mut self,
        arrival: Arrival,
        now: Micros,
        waiter: impl FnOnce() -> T,
    ) -> Result<Seat, Place> {
        if self.in_flight < self.ceiling && !self.capacity.covers(arrival) {
            return Ok(self.seat(arrival, Micros::ZERO, now));
        }
        let weight = self.capacity.weight(arrival);
        self.fairness.arrive(arrival, weight);
        let is_barred = self.capacity.is_proven() && self.fairness.is_barred(arrival, now);
        if !is_barred {
            let has_to_wait = !self.queue.is_empty() || !self.has_room(now);
            self.capacity.note_demand(has_to_wait);
            if !has_to_wait {
                self.fairness.admit(arrival, weight, self.capacity.usual_in_flight(), now);
                return Ok(self.seat(arrival, Micros::ZERO, now));
            }
        }
        if self.queue.is_empty() {
            self.backlog.note_empty_queue(now);
        }
        self.tickets += 1;
        let share = self.fairness.join(arrival, weight);
        let place = Place { priority: Reverse(arrival.priority), share, ticket: self.tickets };
        self.queue.insert(place, Waiting { waiter: waiter(), arrival, since: now });
        if is_barred {
            self.shed(place);
        }
        self.serve_and_shed(now);
        if self.is_shadow { Ok(self.seat(arrival, Micros::ZERO, now)) } else { Err(place) }
    }

    /// Ends a request in flight.
    #[inline]
    pub fn finish(&mut self, seat: Seat, ending: Ending, now: Micros) {
        self.in_flight -= 1;
        let mode = match (self.is_shadow, self.is_shedding) {
            (true, _) => Mode::Shadow,
            (false, true) => Mode::Shedding,
            (false, false) => Mode::Queueing,
        };
        let has_hung = self.capacity.finish(seat, ending, now, mode);
        if self.is_limiting() {
            match ending {
                Ending::Wasted => self.fairness.waste(seat.arrival, seat.since, has_hung),
                _ => self.fairness.answer(seat.arrival),
            }
            if ending == Ending::Wasted && self.is_long_wait(seat.wait) {
                self.note_hang_up(seat.arrival, now);
            }
        }
        if !self.queue.is_empty() {
            if self.is_shadow && ending != Ending::Wasted {
                self.serve_first(now);
            }
            self.serve_and_shed(now);
        }
    }

    /// Takes out a request whose caller has gone, if it is still waiting.
    pub fn leave(&mut self, place: Place, now: Micros) -> Option<T> {
        let Waiting { waiter, arrival, since } = self.take(place)?;
        if self.is_long_wait(now - since) {
            self.note_hang_up(arrival, now);
        }
        Some(waiter)
    }

    fn is_long_wait(&self, wait: Micros) -> bool {
        wait.0 as f64 > self.capacity.latency()
    }

    /// When callers give up, the backlog stops growing, but those who are served from it have no time left.
    fn note_hang_up(&mut self, arrival: Arrival, now: Micros) {
        self.backlog.count_hang_up(arrival.key, self.capacity.callers.sole_caller(now));
        self.is_shedding |= self.backlog.is_abandoned() && self.is_limit_proven();
    }

    /// Seats or sheds a request that may wait no longer, if it is still waiting.
    pub fn time_out(&mut self, place: Place, now: Micros) {
        if self.queue.contains_key(&place) {
            self.is_shedding |= self.is_limit_proven();
            self.serve_and_shed(now);
            self.shed(place);
        }
    }

    fn shed(&mut self, place: Place) {
        if let Some(Waiting { waiter, arrival, .. }) = self.take(place) {
            self.turns.push_back(Turn { waiter, priority: arrival.priority, seat: None });
        }
    }

    /// The next request that has been seated or shed.
    #[inline]
    pub fn next_turn(&mut self) -> Option<Turn<T>> {
        self.turns.pop_front()
    }

    fn has_room(&self, now: Micros) -> bool {
        self.in_flight < self.ceiling && self.capacity.has_room(now)
    }

    fn is_limit_proven(&self) -> bool {
        self.capacity.is_proven() || self.in_flight >= self.ceiling
    }

    #[inline]
    fn seat(&mut self, arrival: Arrival, wait: Micros, now: Micros) -> Seat {
        self.in_flight += 1;
        self.capacity.seat(arrival, wait, now)
    }

    fn take(&mut self, place: Place) -> Option<Waiting<T>> {
        let waiting = self.queue.remove(&place)?;
        self.fairness.leave(waiting.arrival);
        Some(waiting)
    }

    fn serve_and_shed(&mut self, now: Micros) {
        while self.has_room(now) && self.serve_first(now) {}
        self.watch_backlog(now);
        // Enough to keep the service busy, and too few to add much to a request's time.
        let length_while_shedding = self.limit().map_or(usize::MAX, |limit| {
            let at_once = limit as f64 * BATCH / self.capacity.latency();
            (limit as usize / 3).max(at_once as usize).max(2)
        });
        while let Some((&place, last)) = self.queue.last_key_value() {
            let is_excess = self.is_shedding
                && self.queue.len() > length_while_shedding
                && !self.fairness.fits(last.arrival);
            if !is_excess && self.queue.len() <= self.max_queue {
                break;
            }
            self.shed(place);
        }
    }

    /// Seats the first request in the queue, or sheds it if it has waited too long. Returns false if nobody waits.
    fn serve_first(&mut self, now: Micros) -> bool {
        let Some((_, Waiting { waiter, arrival, since })) = self.queue.pop_first() else {
            return false;
        };
        self.fairness.leave(arrival);
        let is_stale = self.is_shedding
            && (now - since).0 as f64 > self.capacity.longest_wait().max(1.5 * BATCH)
            && !self.fairness.fits(arrival);
        if is_stale {
            self.turns.push_back(Turn { waiter, priority: arrival.priority, seat: None });
            return true;
        }
        self.fairness.admit(
            arrival,
            self.capacity.weight(arrival),
            self.capacity.usual_in_flight(),
            now,
        );
        self.backlog.count_served();
        // In shadow mode it was seated when it arrived.
        if !self.is_shadow {
            let seat = Some(self.seat(arrival, now - since, now));
            self.turns.push_back(Turn { waiter, priority: arrival.priority, seat });
        }
        true
    }

    /// Shedding starts when the backlog is no passing burst, and ends when the load would fit.
    fn watch_backlog(&mut self, now: Micros) {
        if self.is_shedding {
            self.backlog.note_shedding(now);
        }
        if self.capacity.take_load_fitted() {
            self.is_shedding = false;
            self.backlog.forget_growth();
        }
        if self.is_shedding || !self.backlog.is_check_due(now) {
            return;
        }
        let limit = self.capacity.limit().min(self.ceiling);
        let length = (self.in_flight + self.queue.len() as u64).saturating_sub(limit);
        let time_to_clear = length as f64 * self.capacity.latency() / limit as f64;
        let is_lasting = self.backlog.check(length, self.tickets, time_to_clear, now);
        self.is_shedding = is_lasting && self.is_limit_proven();
    }
}
