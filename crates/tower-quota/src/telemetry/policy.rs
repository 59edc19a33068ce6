//! One policy's series, and the handles through which requests count in them.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use arc_swap::ArcSwap;
use metrics::{Counter, Gauge, Histogram};
use tower_quota_core::Priority;
use tower_quota_core::internal::telemetry::{
    ADAPTIVE_LIMIT, DECISIONS, EVICTIONS, IN_FLIGHT, KEYS, LEASE_CALLS, LEASE_HELD_UNITS,
    LEASE_RETURNED_UNITS, QUEUE_SECONDS, REFUSALS, SHED, USAGE_OVERFLOW,
};

use super::limiter::Telemetry;
use crate::config::Policy;

pub(super) const MISCONFIGURED: &str = "limiter-misconfigured";

/// The reasons that a refusal can have besides its policy's own.
const COMMON_REASONS: [&str; 9] = [
    "cost-exceeds-limit",
    "banned",
    "blocked",
    "identity-missing",
    "identity-ambiguous",
    "bad-tokens",
    "length-required",
    "limiter-unavailable",
    MISCONFIGURED,
];

/// What a policy did with a request.
#[derive(Clone, Copy)]
enum Counted {
    Refused,
    ShadowRefused,
    Admitted,
}

impl Counted {
    fn label(self) -> (&'static str, &'static str) {
        ("outcome", ["refused", "shadow-refused", "admitted"][self as usize])
    }
}

/// What decides which series a policy has.
#[derive(Clone)]
pub(super) struct PolicySeries {
    name: String,
    reason: String,
    has_queue: bool,
    is_adaptive: bool,
    has_leases: bool,
}

impl PolicySeries {
    pub(super) fn of(policy: &Policy) -> Self {
        Self {
            name: policy.name.clone(),
            reason: policy.effective_reason(),
            has_queue: !policy.effective_max_wait().is_zero(),
            is_adaptive: policy.is_adaptive(),
            has_leases: policy.lease,
        }
    }

    pub(super) fn declare(&self) {
        let policy = [self.label()];
        drop(self.decisions(Counted::Admitted));
        for counted in [Counted::Refused, Counted::ShadowRefused] {
            drop(self.decisions(counted));
            for reason in self.reasons() {
                drop(self.refusals(counted, reason));
            }
        }
        if self.has_queue {
            drop(QUEUE_SECONDS.declare(&policy));
        }
        if self.has_leases {
            drop((LEASE_CALLS.declare(&policy), LEASE_RETURNED_UNITS.declare(&policy)));
            drop(LEASE_HELD_UNITS.declare(&policy));
        }
        if self.is_adaptive {
            drop((self.load(), Priority::ALL.map(|priority| self.sheds(priority))));
        } else {
            drop((KEYS.declare(&policy), EVICTIONS.declare(&policy)));
            drop(USAGE_OVERFLOW.declare(&policy));
        }
    }

    fn label(&self) -> (&'static str, &str) {
        ("policy", &self.name)
    }

    fn reasons(&self) -> impl Iterator<Item = &str> {
        [&*self.reason].into_iter().chain(COMMON_REASONS)
    }

    fn decisions(&self, counted: Counted) -> Counter {
        DECISIONS.declare(&[self.label(), counted.label()])
    }

    fn refusals(&self, counted: Counted, reason: &str) -> Counter {
        REFUSALS.declare(&[self.label(), counted.label(), ("reason", reason)])
    }

    fn sheds(&self, priority: Priority) -> Counter {
        SHED.declare(&[self.label(), ("priority", priority.name())])
    }

    fn load(&self) -> [Gauge; 2] {
        [ADAPTIVE_LIMIT, IN_FLIGHT].map(|metric| metric.declare(&[self.label()]))
    }
}

/// Each handle is kept from its first use, since apps often install their recorder after making the layer.
pub(crate) struct Instruments {
    series: PolicySeries,
    telemetry: Telemetry,
    decisions: [OnceLock<Counter>; 3],
    /// Enforced and in shadow mode, in the order of [`PolicySeries::reasons`].
    refusals: [[OnceLock<Counter>; 1 + COMMON_REASONS.len()]; 2],
    queue_time: OnceLock<Histogram>,
}

impl Instruments {
    pub(super) fn new(series: PolicySeries, telemetry: Telemetry) -> Self {
        Self {
            series,
            telemetry,
            decisions: Default::default(),
            refusals: Default::default(),
            queue_time: OnceLock::new(),
        }
    }

    fn duplicate(&self) -> Self {
        Self::new(self.series.clone(), self.telemetry.clone())
    }

    #[inline]
    fn handle<'a, T>(&self, kept: &'a OnceLock<T>, get: impl FnOnce(&PolicySeries) -> T) -> &'a T {
        kept.get_or_init(|| {
            self.telemetry.note_use();
            get(&self.series)
        })
    }

    #[inline]
    fn count(&self, counted: Counted) {
        self.handle(&self.decisions[counted as usize], |series| series.decisions(counted))
            .increment(1);
    }

    #[inline]
    pub(crate) fn admitted(&self) {
        self.count(Counted::Admitted);
    }

    pub(crate) fn refused(&self, reason: &str) {
        self.count_refusal(Counted::Refused, reason);
    }

    pub(crate) fn shadow_refused(&self, reason: &str) {
        self.count_refusal(Counted::ShadowRefused, reason);
    }

    fn count_refusal(&self, counted: Counted, reason: &str) {
        self.count(counted);
        let get = |series: &PolicySeries| series.refusals(counted, reason);
        match self.series.reasons().position(|known| known == reason) {
            Some(index) => self.handle(&self.refusals[counted as usize][index], get).increment(1),
            None => get(&self.series).increment(1),
        }
    }

    pub(crate) fn queued(&self, time: Duration) {
        self.handle(&self.queue_time, |series| QUEUE_SECONDS.declare(&[series.label()]))
            .record(time);
    }
}

/// The instruments of an adaptive policy's gate, which outlasts reloads.
pub(crate) struct GateInstruments {
    first: Instruments,
    /// A reload can change the reason.
    latest: ArcSwap<Instruments>,
    sheds: [OnceLock<Counter>; Priority::ALL.len()],
    load: OnceLock<[Gauge; 2]>,
}

impl GateInstruments {
    pub(crate) fn new(policy: &Instruments) -> Self {
        let latest = ArcSwap::from_pointee(policy.duplicate());
        Self { first: policy.duplicate(), latest, sheds: Default::default(), load: OnceLock::new() }
    }

    /// Takes in a new version of the policy.
    pub(crate) fn follow(&self, policy: &Instruments) {
        self.latest.store(Arc::new(policy.duplicate()));
    }

    #[inline]
    pub(crate) fn admitted(&self) {
        self.first.admitted();
    }

    pub(crate) fn queued(&self, time: Duration) {
        self.first.queued(time);
    }

    pub(crate) fn shed(&self, priority: Priority, is_shadow: bool) {
        self.first
            .handle(&self.sheds[priority as usize], |series| series.sheds(priority))
            .increment(1);
        let counted = if is_shadow { Counted::ShadowRefused } else { Counted::Refused };
        let latest = self.latest.load();
        latest.count_refusal(counted, &latest.series.reason);
    }

    #[inline]
    pub(crate) fn load(&self, limit: Option<u64>, in_flight: u64) {
        let gauges = self.first.handle(&self.load, PolicySeries::load);
        gauges[0].set(limit.unwrap_or(0) as f64);
        gauges[1].set(in_flight as f64);
    }
}
