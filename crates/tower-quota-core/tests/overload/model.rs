//! A gate in front of a simulated service, under open-loop load.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, VecDeque};

use fastrand::Rng;
use tower_quota_core::internal::overload::{Arrival, Ending, Gate, Place, Seat};
use tower_quota_core::{Micros, Priority};

/// How times of service scatter around their mean.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Spread {
    Narrow,
    Exponential,
    /// With this standard deviation of the logarithm.
    LogNormal(f64),
}

/// Requests of one kind.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Flow {
    pub(crate) per_second: f64,
    pub(crate) seconds: f64,
    pub(crate) route: u64,
    /// `None` for a new caller each time.
    pub(crate) key: Option<u64>,
    /// So many callers share the flow, with the keys from `key` on.
    pub(crate) callers: u64,
    /// A caller hangs up after this many seconds.
    pub(crate) patience: Option<f64>,
    pub(crate) priority: Priority,
    /// It needs none of the service's connections.
    pub(crate) is_direct: bool,
}

pub(crate) fn flow(per_second: f64, seconds: f64) -> Flow {
    Flow {
        per_second,
        seconds,
        route: 0,
        key: Some(0),
        callers: 1,
        patience: None,
        priority: Priority::Normal,
        is_direct: false,
    }
}

/// What became of the requests of one flow that arrived in one stretch.
#[derive(Clone, Debug, Default)]
pub(crate) struct Tally {
    pub(crate) sent: usize,
    pub(crate) shed: usize,
    pub(crate) times: Vec<f64>,
}

impl Tally {
    pub(crate) fn all(tallies: &[Self]) -> Self {
        let times = tallies.iter().flat_map(|tally| &tally.times).copied().collect();
        Self {
            sent: tallies.iter().map(|tally| tally.sent).sum(),
            shed: tallies.iter().map(|tally| tally.shed).sum(),
            times,
        }
    }

    pub(crate) fn p99(&self) -> f64 {
        let mut times = self.times.clone();
        times.sort_by(f64::total_cmp);
        times.get(times.len() * 99 / 100).copied().unwrap_or(f64::INFINITY)
    }

    pub(crate) fn served(&self) -> f64 {
        1.0 - self.shed as f64 / self.sent as f64
    }

    pub(crate) fn answered_within(&self, seconds: f64) -> f64 {
        self.times.iter().filter(|&&time| time <= seconds).count() as f64
    }
}

#[derive(Clone, Copy)]
struct Request {
    id: u64,
    /// Its stretch and its flow.
    tally: (usize, usize),
    arrival: Micros,
    /// What is left of it.
    service: Micros,
    is_direct: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Event {
    Ends,
    HasWaitedTooLong,
    CallerLeaves,
}

pub(crate) struct Model {
    pub(crate) gate: Gate<u64>,
    pub(crate) connections: usize,
    pub(crate) spread: Spread,
    /// Each request that waits for a connection slows those that have one by this part.
    pub(crate) thrashing: f64,
    /// The connections are processors, so the gate is told how long each request waited for one.
    pub(crate) is_processor: bool,
    /// A request whose caller has gone keeps its connection until it is done.
    pub(crate) finishes_abandoned: bool,
    /// A request has its connection for this many seconds at a time, and then goes to the back of the line.
    pub(crate) time_slice: f64,
    random: Rng,
    now: Micros,
    hangs_until: Micros,
    ids: u64,
    busy: usize,
    queued: BTreeMap<u64, (Request, Place)>,
    /// Each with the time at which it joined.
    for_connection: VecDeque<(Micros, Request)>,
    seats: BTreeMap<u64, Seat>,
    /// Each with the time for which it has waited for its connection.
    running: BTreeMap<u64, (Request, Micros)>,
    events: BinaryHeap<Reverse<(Micros, u64, Event)>>,
    stretches: Vec<Vec<Tally>>,
}

impl Model {
    pub(crate) fn new(seed: u64, connections: usize, spread: Spread) -> Self {
        let (queued, for_connection, seats, running, events, stretches) = <_>::default();
        Self {
            gate: Gate::default(),
            connections,
            spread,
            thrashing: 0.0,
            is_processor: false,
            finishes_abandoned: seed % 2 == 1,
            time_slice: f64::INFINITY,
            random: Rng::with_seed(seed),
            now: Micros::ZERO,
            hangs_until: Micros::ZERO,
            ids: 0,
            busy: 0,
            queued,
            for_connection,
            seats,
            running,
            events,
            stretches,
        }
    }

    /// A request that gets a connection in the next `seconds` makes no progress until they are over.
    pub(crate) fn hang(&mut self, seconds: f64) {
        self.hangs_until = self.now + micros(seconds);
    }

    fn exponential(&mut self) -> f64 {
        -(1.0 - self.random.f64()).ln()
    }

    /// A time of service whose mean is 1.
    pub(crate) fn draw(&mut self) -> f64 {
        match self.spread {
            Spread::Narrow => 0.9 + 0.2 * self.random.f64(),
            Spread::Exponential => self.exponential(),
            Spread::LogNormal(sigma) => {
                let normal = (2.0 * self.exponential()).sqrt()
                    * (std::f64::consts::TAU * self.random.f64()).cos();
                (sigma * normal - sigma * sigma / 2.0).exp()
            }
        }
    }

    /// Returns a tally for each flow. Requests that are still under way at the end are in no `times`.
    pub(crate) fn run(&mut self, seconds: f64, flows: &[Flow]) -> Vec<Tally> {
        let (end, rate) =
            (self.now + micros(seconds), flows.iter().map(|flow| flow.per_second).sum::<f64>());
        self.stretches.push(vec![Tally::default(); flows.len()]);
        loop {
            let next = (self.now + micros(self.exponential() / rate)).min(end);
            self.advance(next);
            if next == end {
                return self.stretches[self.stretches.len() - 1].clone();
            }
            let mut pick = self.random.f64() * rate;
            let index = flows.iter().position(|flow| {
                pick -= flow.per_second;
                pick < 0.0
            });
            self.arrive(index.unwrap_or(0), flows);
        }
    }

    /// The same, but the flows go on for `more` seconds, so that the tallies have what became of every request.
    pub(crate) fn follow(&mut self, seconds: f64, more: f64, flows: &[Flow]) -> Vec<Tally> {
        self.run(seconds, flows);
        self.run(more, flows);
        self.stretches[self.stretches.len() - 2].clone()
    }

    fn arrive(&mut self, index: usize, flows: &[Flow]) {
        let (flow, tally) = (flows[index], (self.stretches.len() - 1, index));
        self.ids += 1;
        let service = micros(flow.seconds * self.draw());
        let request =
            Request { id: self.ids, tally, arrival: self.now, service, is_direct: flow.is_direct };
        self.tally(request).sent += 1;
        let caller = if flow.callers > 1 { self.random.u64(..flow.callers) } else { 0 };
        let key = flow.key.map_or(1_000_000 + request.id, |first| first + caller);
        let arrival = Arrival { key, route: flow.route, priority: flow.priority };
        if let Some(patience) = flow.patience {
            self.plan(Event::CallerLeaves, request, self.now + micros(patience));
        }
        match self.gate.arrive(arrival, self.now, || request.id) {
            Ok(seat) => self.start(request, seat),
            Err(place) => {
                self.queued.insert(request.id, (request, place));
                self.plan(Event::HasWaitedTooLong, request, self.now + Micros::SECOND);
            }
        }
        self.hand_out();
    }

    fn plan(&mut self, event: Event, request: Request, time: Micros) {
        self.events.push(Reverse((time, request.id, event)));
    }

    fn advance(&mut self, until: Micros) {
        while let Some(&Reverse((time, id, event))) = self.events.peek()
            && time <= until
        {
            self.events.pop();
            self.now = time;
            match (event, self.queued.get(&id)) {
                (Event::Ends, _) => self.end(id),
                (Event::HasWaitedTooLong, Some(&(_, place))) => self.gate.time_out(place, time),
                (Event::HasWaitedTooLong, None) => {}
                (Event::CallerLeaves, Some(&(_, place))) => {
                    self.queued.remove(&id);
                    self.gate.leave(place, time);
                }
                (Event::CallerLeaves, None) => self.abandon(id),
            }
            self.hand_out();
        }
        self.now = until;
    }

    fn end(&mut self, id: u64) {
        let Some((request, waited)) = self.disconnect(id) else { return };
        if request.service > Micros::ZERO {
            self.for_connection.push_back((self.now, request));
            self.connect();
        } else if let Some(seat) = self.seats.remove(&id) {
            let time = (self.now - request.arrival).0 as f64 / 1e6;
            self.tally(request).times.push(time);
            let waited = if self.is_processor { waited } else { Micros::ZERO };
            self.gate.finish(seat, Ending::Served(waited), self.now);
        }
    }

    fn abandon(&mut self, id: u64) {
        let Some(seat) = self.seats.remove(&id) else { return };
        if !self.finishes_abandoned {
            self.disconnect(id);
        }
        self.gate.finish(seat, Ending::Wasted, self.now);
    }

    fn disconnect(&mut self, id: u64) -> Option<(Request, Micros)> {
        let (request, waited) = self.running.remove(&id)?;
        self.busy -= usize::from(!request.is_direct);
        self.connect();
        Some((request, waited))
    }

    fn hand_out(&mut self) {
        while let Some(turn) = self.gate.next_turn() {
            match (self.queued.remove(&turn.waiter), turn.seat) {
                (Some((request, _)), Some(seat)) => self.start(request, seat),
                (Some((request, _)), None) => self.tally(request).shed += 1,
                // In shadow mode it has run all the same.
                (None, _) => self.stretches.last_mut().unwrap()[0].shed += 1,
            }
        }
    }

    fn start(&mut self, request: Request, seat: Seat) {
        self.seats.insert(request.id, seat);
        if request.is_direct {
            return self.serve(request, self.now);
        }
        self.for_connection.push_back((self.now, request));
        self.connect();
    }

    fn connect(&mut self) {
        while self.busy < self.connections
            && let Some((since, request)) = self.for_connection.pop_front()
        {
            if self.seats.contains_key(&request.id) {
                self.busy += 1;
                self.serve(request, since);
            }
        }
    }

    fn serve(&mut self, request: Request, since: Micros) {
        let factor = 1.0 + self.thrashing * self.for_connection.len() as f64;
        let start = if request.is_direct { self.now } else { self.now.max(self.hangs_until) };
        let slice = request.service.min(micros(self.time_slice));
        self.plan(Event::Ends, request, start + Micros((slice.0 as f64 * factor) as u64));
        self.running.insert(
            request.id,
            (Request { service: request.service - slice, ..request }, self.now - since),
        );
    }

    fn tally(&mut self, request: Request) -> &mut Tally {
        &mut self.stretches[request.tally.0][request.tally.1]
    }
}

fn micros(seconds: f64) -> Micros {
    Micros((seconds * 1e6) as u64)
}
