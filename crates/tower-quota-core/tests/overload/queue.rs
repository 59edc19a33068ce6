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

/// Requests take a millisecond. Each millisecond one ends and one arrives, and `extra` more arrive
/// at the start of each eighth of a second. Returns after how many eighths the first is shed.
fn first_shed(extra: impl Fn(u64) -> u64) -> Option<u64> {
    let mut line = Line::new();
    line.now = Micros::from_seconds(10);
    line.gate.finish(line.seat.take().unwrap(), Ending::Wasted, line.now);
    line.seat = line.gate.arrive(Arrival::default(), line.now, || 0).ok();
    let sheds = |&millisecond: &u64| {
        let arrivals = 1 + if millisecond % 125 == 0 { extra(millisecond / 125) } else { 0 };
        (0..arrivals).for_each(|_| line.join(0));
        line.now = line.now + Micros(1000);
        line.gate.finish(line.seat.take().unwrap(), Ending::Served(Micros::ZERO), line.now);
        let turns: Vec<_> = std::iter::from_fn(|| line.gate.next_turn()).collect();
        line.seat = turns.iter().find_map(|turn| turn.seat);
        turns.iter().any(|turn| turn.seat.is_none())
    };
    (0..4000).find(sheds).map(|millisecond| (millisecond + 1) / 125)
}

#[test]
fn the_longer_a_backlog_is_and_the_faster_it_grows_the_sooner_it_is_shed() {
    let at_first = |length| first_shed(|eighth| if eighth == 0 { length } else { 0 });
    let growing = |step| first_shed(|_| step);
    assert_eq!([15, 30, 60].map(at_first), [None, Some(16), Some(6)]);
    assert_eq!([5, 100, 500].map(growing), [Some(10), Some(6), Some(2)]);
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
fn a_timeout_cuts_the_queue_to_a_third_of_the_limit_or_to_what_two_milliseconds_serve() {
    for (microseconds, kept) in [(100_000, 10), (3000, 20)] {
        let (mut gate, _, places) = crowded(microseconds);
        gate.leave(places[0]);
        gate.time_out(places[0], Micros::SECOND);
        assert_eq!(turns(&mut gate), [], "that request has gone");
        gate.time_out(places[49], Micros::SECOND);
        assert_eq!(turns(&mut gate).len(), 49 - kept);
    }
}

#[test]
fn while_it_sheds_only_a_quiet_caller_is_served_after_a_long_wait_and_an_empty_queue_ends_that() {
    let (mut gate, seats, places) = crowded(100_000);
    gate.time_out(places[49], Micros::SECOND);
    gate.arrive(Arrival { key: 1, ..Arrival::default() }, Micros::SECOND, || 1).unwrap_err();
    turns(&mut gate);
    let later = Micros(1_300_000);
    seats[..2].iter().for_each(|&seat| gate.finish(seat, Ending::Wasted, later));
    assert_eq!(turns(&mut gate), [vec![(0, false), (1, true)], vec![(0, false); 8]].concat());
    (0..20).for_each(|_| _ = gate.arrive(Arrival::default(), later, || 0));
    assert_eq!(turns(&mut gate), []);
}
