//! The engine of an adaptive policy: it finds how many requests a service can take at once, and
//! chooses who waits and who is shed. It is told the time, and does no I/O.
//!
//! The simulation in this crate's `tests/overload` is its specification. No test pins its constants.
//!
//! # How it works
//!
//! A wrong limit is costly, so one begins only on evidence that needs no experiment. Only a doubtful finding is
//! tested, with a mild cut.
//!
//! - `routes` learns how long each route usually takes. `hits` keeps cache hits out of that.
//! - `onset` finds overload when nearly all requests are late, and each is later than the last. Requests that are
//!   all late by the same time only show a slower service, and that time becomes the usual one. Callers who give up
//!   once their request is late, or get a 408 or a 5xx then, are evidence too (`hang_ups`).
//! - `pile` finds overload in a service that has no queue. On a busy processor the queue is in the runtime and the
//!   sockets, so the limiter says with each [`Ending`] how long the request waited for its turn.
//! - `capacity` keeps the limit about a third above the knee, which a short probe measures again about once a
//!   second. If callers give up after less than about twice the usual time (`patience`), the limit stays closer
//!   to the knee and the queue is shorter.
//! - If the service answers nothing for two to four seconds, up to 20 requests a second are let in until one is
//!   answered (`capacity/watch`).
//! - `bystanders` lets the routes that stay on time pass the limit.
//! - `gate` has the queue, `fairness` orders it, and `backlog` says when to shed from it.
//!
//! # Words
//!
//! A time that is an `f64` is in microseconds.
//!
//! | Word | Meaning |
//! |---|---|
//! | Baseline | How long a route's requests take when they do not wait |
//! | Weight | The baseline of a request's route, as a measure of its size |
//! | Heavy request | One of the size on which the service spends most of its time |
//! | Slowdown | A request's time divided by its baseline |
//! | Work | Throughput, as the number in flight that it would take with no slowdown |
//! | Knee | The number in flight past which the work stops rising |
//! | Round | A stretch of time that is measured as one |
//!
//! # Limits
//!
//! - It can react only as fast as requests are answered. In the simulation, with eight connections or more, four
//!   fifths of the capacity are served in good time after 25 times the handler's time, also in a process that starts
//!   under overload. It settles after 60 times, or 3 s if that is longer.
//! - A service that keeps getting slower, by more than 0.6 s in all, looks overloaded until a lower limit has been
//!   tried. So some requests can be shed although it has room.
//! - A route's cache hits are shed with its misses, since nothing tells them apart beforehand.
//! - Callers' timeouts have to be about one and a half times the handler's time, or longer.
//! - Where requests of very different sizes share the service and do not queue, the limit is found later and less
//!   exactly.
//! - A request counts until its response begins, so streamed bodies are not covered, and long polls have to be left
//!   out of the policy.
//! - One gate has one limit. Routes that can be overloaded at once by different things need a policy each.

mod backlog;
mod bystanders;
mod capacity;
mod fairness;
mod gate;
mod hang_ups;
mod hits;
mod onset;
mod patience;
mod pile;
mod round;
mod routes;

use std::cmp::Reverse;

pub use self::gate::Gate;
use crate::priority::Priority;
use crate::time::Micros;

/// What the gate is told of a request.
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
    /// How much service its caller will have had when its turn comes.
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
    /// The same, but with a client error. Such answers have a baseline of their own.
    Rejected(Micros),
    /// It has failed, or its caller has gone.
    Wasted,
}
