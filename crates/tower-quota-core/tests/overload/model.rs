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

/// Requests of one kind, from one caller.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Flow {
    pub(crate) per_second: f64,
    pub(crate) seconds: f64,
    pub(crate) route: u64,
    /// `None` for a new caller each time.
    pub(crate) key: Option<u64>,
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
}

#[derive(Clone, Copy)]
struct Request {
    id: u64,
    /// Its stretch and its flow.
    tally: (usize, usize),
    arrival: Micros,
    service: Micros,
    is_direct: bool,
}

pub(crate) struct Model {
    pub(crate) gate: Gate<u64>,
    pub(crate) connections: usize,
    pub(crate) spread: Spread,
    /// Each request that waits for a connection slows those that have one by this part.
    pub(crate) thrashing: f64,
    /// The connections are processors, so the gate is told how long each request waited for one.
    pub(crate) is_processor: bool,
    random: Rng,
    now: Micros,
    ids: u64,
    busy: usize,
    for_connection: VecDeque<(Request, Seat, Micros)>,
    queued: BTreeMap<u64, (Request, Place)>,
    ends: BinaryHeap<Reverse<(Micros, u64)>>,
    running: BTreeMap<u64, (Request, Seat, Micros)>,
    stretches: Vec<Vec<Tally>>,
}

impl Model {
    pub(crate) fn new(seed: u64, connections: usize, spread: Spread) -> Self {
        Self {
            gate: Gate::default(),
            connections,
            spread,
            thrashing: 0.0,
            is_processor: false,
            random: Rng::with_seed(seed),
            now: Micros::ZERO,
            ids: 0,
            busy: 0,
            for_connection: VecDeque::new(),
            queued: BTreeMap::new(),
            ends: BinaryHeap::new(),
            running: BTreeMap::new(),
            stretches: Vec::new(),
        }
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

    fn arrive(&mut self, index: usize, flows: &[Flow]) {
        let (flow, tally) = (flows[index], (self.stretches.len() - 1, index));
        self.ids += 1;
        let service = micros(flow.seconds * self.draw());
        let request =
            Request { id: self.ids, tally, arrival: self.now, service, is_direct: flow.is_direct };
        self.tally(request).sent += 1;
        let arrival = Arrival {
            key: flow.key.unwrap_or(1000 + request.id),
            route: flow.route,
            priority: flow.priority,
        };
        match self.gate.arrive(arrival, self.now, || request.id) {
            Ok(seat) => self.start(request, seat),
            Err(place) => drop(self.queued.insert(request.id, (request, place))),
        }
        self.hand_out();
    }

    fn advance(&mut self, until: Micros) {
        loop {
            let timeout = self
                .queued
                .values()
                .next()
                .map(|(request, _)| (request.arrival + Micros::SECOND, request.id));
            let end = self.ends.peek().map(|end| end.0);
            let Some((time, id)) =
                timeout.into_iter().chain(end).min().filter(|&(time, _)| time <= until)
            else {
                break;
            };
            self.now = time;
            if let Some(&(_, place)) = self.queued.get(&id) {
                self.gate.time_out(place, time);
                self.hand_out();
                continue;
            }
            self.ends.pop();
            let (request, seat, waited) = self.running.remove(&id).unwrap();
            self.busy -= usize::from(!request.is_direct);
            self.tally(request).times.push((time - request.arrival).0 as f64 / 1e6);
            self.connect();
            self.gate.finish(
                seat,
                Ending::Served(if self.is_processor { waited } else { Micros::ZERO }),
                time,
            );
            self.hand_out();
        }
        self.now = until;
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
        if request.is_direct {
            return self.serve(request, seat, self.now);
        }
        self.for_connection.push_back((request, seat, self.now));
        self.connect();
    }

    fn connect(&mut self) {
        while self.busy < self.connections
            && let Some((request, seat, since)) = self.for_connection.pop_front()
        {
            self.busy += 1;
            self.serve(request, seat, since);
        }
    }

    fn serve(&mut self, request: Request, seat: Seat, since: Micros) {
        let factor = 1.0 + self.thrashing * self.for_connection.len() as f64;
        self.ends.push(Reverse((
            self.now + Micros((request.service.0 as f64 * factor) as u64),
            request.id,
        )));
        self.running.insert(request.id, (request, seat, self.now - since));
    }

    fn tally(&mut self, request: Request) -> &mut Tally {
        &mut self.stretches[request.tally.0][request.tally.1]
    }
}

fn micros(seconds: f64) -> Micros {
    Micros((seconds * 1e6) as u64)
}
