//! The engine of an adaptive policy: it finds how many requests a service can take at once, and
//! chooses who waits and who is shed. It is told the time, and does no I/O.

mod bystanders;
mod capacity;
mod fairness;
mod hits;
mod onset;
mod patience;
mod pile;
mod round;
mod routes;
mod witnesses;

use std::cmp::Reverse;
use std::collections::{BTreeMap, VecDeque};

use self::capacity::{Capacity, Mode};
use self::fairness::Fairness;
use self::witnesses::Witnesses;
use crate::priority::Priority;
use crate::time::Micros;

/// A backlog this long does not come about by chance while a fifth of the capacity is spare.
const UNLIKELY_BACKLOG: u64 = 48;
/// The backlog is looked at this often, and has to have grown fast twice in a row, or not
/// have shrunk for a second.
const LOOK: Micros = Micros(125_000);
/// A backlog that is worked off in less than this many microseconds is not worth a refusal.
const HARMLESS: f64 = 20_000.0;
/// A backlog that is younger than this, and would be worked off in this time, may be a passing burst.
const BURST: Micros = Micros(750_000);
/// Requests reach a server in batches, which a queue has to bridge: up to this many microseconds apart.
const BATCH: f64 = 2000.0;
/// A shorter queue counts too once it has not been empty for this long and this many requests.
const STANDING: (Micros, u32) = (Micros::from_seconds(2), 500);

/// A queue is no use once so many callers have given up in it.
const LEAVERS: u32 = 4;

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
    shares: Fairness,
    in_flight: u64,
    queue: BTreeMap<Place, Waiting<T>>,
    tickets: u64,
    turns: VecDeque<Turn<T>>,
    /// While this is false, the queue takes in a burst and nobody is shed before a timeout.
    is_shedding: bool,
    backlog: Backlog,
}

/// What the gate goes by.
#[derive(Clone, Copy, Debug, Default)]
pub struct Arrival {
    /// A hash of the caller's key.
    pub key: u64,
    /// Equal for requests that take about equally long.
    pub route: u64,
    /// Lower ones are shed first.
    pub priority: Priority,
}

/// A request in flight. Give it back to [`Gate::finish`].
#[derive(Clone, Copy, Debug)]
pub struct Seat {
    arrival: Arrival,
    since: Micros,
    /// For how long it has waited in the queue.
    wait: Micros,
    /// `None` if it does not count toward the limit.
    generation: Option<u32>,
    /// How many were in flight when it was given, and how many had arrived and ended by then.
    ahead: u32,
    arrivals: u32,
    endings: u32,
}

impl Seat {
    /// When it was given.
    pub fn since(&self) -> Micros {
        self.since
    }
}

/// A place in the queue. The least is served first, and the greatest is shed first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    priority: Reverse<Priority>,
    share: u64,
    ticket: u64,
}

/// A request has left the queue.
#[derive(Debug)]
pub struct Turn<T> {
    /// The request.
    pub waiter: T,
    /// Its priority.
    pub priority: Priority,
    /// `None` if it is shed.
    pub seat: Option<Seat>,
}

/// How a request in flight has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// The service has answered. This much of the time went on waiting for the processor.
    Served(Micros),
    /// The same, but it has found fault with the request, which takes a time of its own.
    Rejected(Micros),
    /// It has failed, or its caller has gone.
    Wasted,
}

#[derive(Debug)]
struct Waiting<T> {
    waiter: T,
    arrival: Arrival,
    since: Micros,
}

#[derive(Debug, Default)]
struct Backlog {
    next_look: Micros,
    length: u64,
    times_held: u32,
    growing_since: Micros,
    /// Until then a backlog is the same overload again, and no burst.
    wary_until: Micros,
    /// The tickets at the last look.
    tickets: u64,
    /// When the queue was last empty, and how many requests have been served from it since.
    standing: (Micros, u32),
    /// The callers who have given up since then, because they had to wait.
    leavers: Witnesses,
}

impl<T> Default for Gate<T> {
    fn default() -> Self {
        Self {
            ceiling: u64::MAX,
            max_queue: usize::MAX,
            is_shadow: false,
            capacity: Capacity::default(),
            shares: Fairness::default(),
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
        self.shares.arrive(arrival, weight);
        let is_barred = self.capacity.is_proven() && self.shares.is_barred(arrival, now);
        if !is_barred {
            let has_to_wait = !self.queue.is_empty() || !self.has_room(now);
            self.capacity.note_demand(has_to_wait);
            if !has_to_wait {
                self.shares.admit(arrival, weight, self.capacity.usual(), now);
                return Ok(self.seat(arrival, Micros::ZERO, now));
            }
        }
        if self.queue.is_empty() {
            (self.backlog.standing, self.backlog.leavers) = ((now, 0), Witnesses::default());
        }
        self.tickets += 1;
        let share = self.shares.join(arrival, weight);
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
        let mode = match self.is_shedding {
            _ if self.is_shadow => Mode::Shadow,
            true => Mode::Shedding,
            false => Mode::Queueing,
        };
        let has_hung = self.capacity.finish(seat, ending, now, mode);
        if self.is_limiting() {
            match ending {
                Ending::Wasted => self.shares.waste(seat.arrival, seat.since, has_hung),
                _ => self.shares.answer(seat.arrival),
            }
            if ending == Ending::Wasted && self.is_long_wait(seat.wait) {
                self.note_leaver(seat.arrival, now);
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
            self.note_leaver(arrival, now);
        }
        Some(waiter)
    }

    fn is_long_wait(&self, wait: Micros) -> bool {
        wait.0 as f64 > self.capacity.latency()
    }

    /// When callers give up, the backlog stops growing, but those who are served from it have no time left.
    fn note_leaver(&mut self, arrival: Arrival, now: Micros) {
        self.backlog.leavers.add(arrival.key, self.capacity.company.sole_caller(now));
        self.is_shedding |= self.backlog.leavers.count >= LEAVERS && self.is_limit_proven();
    }

    /// Gives a request that may wait no longer its turn, if it is still waiting.
    pub fn time_out(&mut self, place: Place, now: Micros) {
        if self.queue.contains_key(&place) {
            self.is_shedding |= self.is_limit_proven();
            self.serve_and_shed(now);
            self.shed(place);
        }
    }

    fn shed(&mut self, place: Place) {
        let turn = |Waiting { waiter, arrival, .. }| Turn {
            waiter,
            priority: arrival.priority,
            seat: None,
        };
        let turn = self.take(place).map(turn);
        self.turns.extend(turn);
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
        self.shares.leave(waiting.arrival);
        Some(waiting)
    }

    fn serve_and_shed(&mut self, now: Micros) {
        while self.has_room(now) && self.serve_first(now) {}
        self.watch_backlog(now);
        // Enough to keep the service busy, and too few to add much to a request's time.
        let short = self.limit().map_or(usize::MAX, |limit| {
            let at_once = limit as f64 * BATCH / self.capacity.latency();
            (limit as usize / 3).max(at_once as usize).max(2)
        });
        while let Some((&place, last)) = self.queue.last_key_value() {
            let is_excess =
                self.is_shedding && self.queue.len() > short && !self.shares.fits(last.arrival);
            if !is_excess && self.queue.len() <= self.max_queue {
                break;
            }
            self.shed(place);
        }
    }

    /// Returns false if nobody waits.
    fn serve_first(&mut self, now: Micros) -> bool {
        let first = self.queue.keys().next().copied();
        let Some(Waiting { waiter, arrival, since }) = first.and_then(|place| self.take(place))
        else {
            return false;
        };
        let is_stale = self.is_shedding
            && (now - since).0 as f64 > self.capacity.longest_wait().max(1.5 * BATCH)
            && !self.shares.fits(arrival);
        if !is_stale {
            self.shares.admit(arrival, self.capacity.weight(arrival), self.capacity.usual(), now);
            self.backlog.standing.1 = self.backlog.standing.1.saturating_add(1);
        }
        if is_stale || !self.is_shadow {
            let seat = (!is_stale).then(|| self.seat(arrival, now - since, now));
            self.turns.push_back(Turn { waiter, priority: arrival.priority, seat });
        }
        true
    }

    /// Shedding starts when the backlog is no passing burst, and ends when the load would fit.
    fn watch_backlog(&mut self, now: Micros) {
        if self.is_shedding {
            self.backlog.wary_until = now + STANDING.0;
        }
        if self.capacity.take_relief() {
            (self.is_shedding, self.backlog.times_held) = (false, 0);
        }
        if self.is_shedding || now < self.backlog.next_look {
            return;
        }
        let (is_proven, backlog) = (self.is_limit_proven(), &mut self.backlog);
        let limit = self.capacity.limit().min(self.ceiling);
        let length = (self.in_flight + self.queue.len() as u64).saturating_sub(limit);
        let has_held = now < backlog.next_look + Micros::SECOND && length >= backlog.length;
        let time_to_clear = length as f64 * self.capacity.latency() / limit as f64;
        let is_steep = 4 * length.saturating_sub(backlog.length) > self.tickets - backlog.tickets;
        backlog.times_held = if has_held {
            backlog.times_held + if is_steep { 4 } else { 1 }
        } else {
            backlog.times_held / 2
        };
        (backlog.length, backlog.tickets, backlog.next_look) = (length, self.tickets, now + LOOK);
        let has_stood = now - backlog.standing.0 >= STANDING.0 && backlog.standing.1 >= STANDING.1;
        backlog.growing_since = if !has_held { now } else { backlog.growing_since };
        let is_burst = now > backlog.wary_until
            && now - backlog.growing_since < BURST
            && time_to_clear < BURST.0 as f64;
        self.is_shedding = time_to_clear > HARMLESS
            && is_proven
            && (backlog.times_held >= 8 && length >= UNLIKELY_BACKLOG && !is_burst
                || has_stood && backlog.times_held >= 2);
    }
}
