//! The order of the gate's queue, under a ceiling of one request in flight.

use tower_quota_core::Micros;
use tower_quota_core::internal::overload::{Arrival, Ending, Gate, Place, Seat};

struct Line {
    gate: Gate<u64>,
    now: Micros,
    seat: Option<Seat>,
}

impl Line {
    /// The one seat is taken, and a request is known to take a millisecond.
    fn new() -> Self {
        let mut line = Self { gate: Gate::default(), now: Micros::ZERO, seat: None };
        assert_eq!(line.gate.limit(), None);
        line.gate.ceiling = 1;
        line.seat = line.gate.arrive(Arrival::default(), line.now, || 0).ok();
        line.serve(&[0; 10]);
        line
    }

    fn join(&mut self, key: u64) {
        assert!(self.gate.arrive(Arrival { key, ..Arrival::default() }, self.now, || key).is_err());
    }

    /// Queues a request of each of these callers, and returns the order in which they are served.
    fn serve(&mut self, keys: &[u64]) -> Vec<u64> {
        keys.iter().for_each(|&key| self.join(key));
        let next = |_| {
            self.now = self.now + Micros(1000);
            self.gate.finish(self.seat.unwrap(), Ending::Served(Micros::ZERO), self.now);
            let turn = self.gate.next_turn().unwrap();
            self.seat = turn.seat;
            turn.waiter
        };
        keys.iter().map(next).collect()
    }
}

#[test]
fn callers_take_turns_however_many_requests_each_has_queued() {
    assert_eq!(Line::new().serve(&[1, 1, 1, 2, 2, 3]), [1, 2, 3, 1, 2, 1]);
}

#[test]
fn what_a_caller_had_long_ago_counts_for_less_than_what_another_has_just_had() {
    let mut line = Line::new();
    (0..1500).for_each(|step| _ = line.serve(&[if step < 1000 { 1 } else { 2 }]));
    assert_eq!(line.serve(&[2, 1]), [1, 2]);
}

#[test]
fn a_newcomer_passes_nobody_who_waits_when_the_ceiling_is_raised() {
    let mut line = Line::new();
    line.join(1);
    line.gate.ceiling = 2;
    line.join(2);
    let turn = line.gate.next_turn().unwrap();
    assert_eq!((turn.waiter, turn.seat.is_some(), line.gate.in_flight()), (1, true, 2));
}

#[test]
fn more_callers_can_wait_than_are_remembered() {
    let mut line = Line::new();
    (1..20_000).for_each(|key| line.join(key));
    assert_eq!(line.serve(&[20_000]), [1]);
}

/// A ceiling of 30 is full, and 50 requests of caller 0 wait. A request takes `microseconds`.
fn crowded(microseconds: u64) -> (Gate<u64>, Vec<Seat>, Vec<Place>) {
    let mut gate = Gate::default();
    let first = gate.arrive(Arrival::default(), Micros::ZERO, || 0).unwrap();
    gate.finish(first, Ending::Served(Micros::ZERO), Micros(microseconds));
    gate.ceiling = 30;
    let mut arrive = |_| gate.arrive(Arrival::default(), Micros::SECOND, || 0);
    let seats = (0..30).flat_map(&mut arrive).collect();
    let places = (0..50).filter_map(|n| arrive(n).err()).collect();
    (gate, seats, places)
}

fn turns(gate: &mut Gate<u64>) -> Vec<(u64, bool)> {
    std::iter::from_fn(|| gate.next_turn()).map(|turn| (turn.waiter, turn.seat.is_some())).collect()
}

#[test]
fn a_timeout_cuts_the_queue_short_but_leaves_a_quiet_caller_its_place() {
    let (mut gate, seats, places) = crowded(100_000);
    gate.leave(places[0], Micros::SECOND);
    gate.time_out(places[0], Micros::SECOND);
    assert_eq!(turns(&mut gate), [], "that request has gone");
    gate.time_out(places[49], Micros::SECOND);
    assert!((30..49).contains(&turns(&mut gate).len()));

    gate.arrive(Arrival { key: 1, ..Arrival::default() }, Micros::SECOND, || 1).unwrap_err();
    gate.finish(seats[0], Ending::Served(Micros::ZERO), Micros(1_900_000));
    let served: Vec<_> = turns(&mut gate).into_iter().filter(|turn| turn.1).collect();
    assert_eq!(served, [(1, true)]);
}
