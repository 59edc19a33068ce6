//! The order of the gate's queue, under a ceiling of one request in flight.

use tower_quota_core::Micros;
use tower_quota_core::overload::{Arrival, Ending, Gate, Seat};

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
