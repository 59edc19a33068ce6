//! Every metric's name and description, for all of tower-quota's crates.
//!
//! `declare` makes a series exist, with its description, and leaves its value as it is. Prometheus cannot
//! see a counter rise unless it has seen it before, so each series is declared before anything can happen.
#![expect(missing_docs, reason = "a metric's description documents it")]

use std::marker::PhantomData;

use metrics::{Counter, Gauge, Histogram, Label};

/// A metric whose series are of the kind `K`. It states no unit, since some exporters would add that to its name.
#[derive(Debug)]
pub struct Metric<K> {
    name: &'static str,
    description: &'static str,
    kind: PhantomData<K>,
}

/// The names and values of a series' labels.
pub type Labels<'a> = &'a [(&'static str, &'a str)];

fn owned(labels: Labels<'_>) -> Vec<Label> {
    labels.iter().map(|&(name, value)| Label::new(name, value.to_owned())).collect()
}

impl Metric<Counter> {
    pub fn declare(&self, labels: Labels<'_>) -> Counter {
        metrics::describe_counter!(self.name, self.description);
        let counter = self.series(labels);
        counter.increment(0);
        counter
    }

    /// A series that has been declared.
    pub fn series(&self, labels: Labels<'_>) -> Counter {
        metrics::counter!(self.name, owned(labels))
    }
}

impl Metric<Gauge> {
    pub fn declare(&self, labels: Labels<'_>) -> Gauge {
        metrics::describe_gauge!(self.name, self.description);
        self.series(labels)
    }

    /// A series that has been declared.
    pub fn series(&self, labels: Labels<'_>) -> Gauge {
        metrics::gauge!(self.name, owned(labels))
    }
}

impl Metric<Histogram> {
    pub fn declare(&self, labels: Labels<'_>) -> Histogram {
        metrics::describe_histogram!(self.name, self.description);
        metrics::histogram!(self.name, owned(labels))
    }
}

const fn metric<K>(name: &'static str, description: &'static str) -> Metric<K> {
    Metric { name, description, kind: PhantomData }
}

pub const DECISIONS: Metric<Counter> = metric(
    "tower_quota_decisions_total",
    "Requests that a policy has admitted, refused, or in shadow mode would have refused.",
);
pub const REFUSALS: Metric<Counter> = metric(
    "tower_quota_refusals_total",
    "Requests that a policy has refused, or in shadow mode would have refused, by reason.",
);
pub const POLICIES_VERSION: Metric<Gauge> = metric(
    "tower_quota_policies_version",
    "A hash of the policies in force, which is equal on instances that have the same ones.",
);
pub const RELOADS: Metric<Counter> = metric(
    "tower_quota_reloads_total",
    "Reloads of the policies that were applied or have failed.",
);
pub const RELOAD_FAILING: Metric<Gauge> = metric(
    "tower_quota_reload_failing",
    "1 while the last reload has failed, so that older policies are in force.",
);
pub const QUEUE_SECONDS: Metric<Histogram> = metric(
    "tower_quota_queue_seconds",
    "Time from arrival to admission, under a policy with a queue.",
);
pub const ADAPTIVE_LIMIT: Metric<Gauge> = metric(
    "tower_quota_adaptive_limit",
    "The most requests in flight that an adaptive policy allows, or 0 while there is no limit.",
);
pub const IN_FLIGHT: Metric<Gauge> =
    metric("tower_quota_in_flight", "Requests in flight under an adaptive policy.");
pub const SHED: Metric<Counter> = metric(
    "tower_quota_shed_total",
    "Requests that an adaptive policy has shed, or in shadow mode would have shed.",
);
pub const KEYS: Metric<Gauge> = metric("tower_quota_keys", "Keys held in memory.");
pub const EVICTIONS: Metric<Counter> = metric(
    "tower_quota_evictions_total",
    "Keys dropped from memory before they had refilled, because store.max_keys was reached.",
);
pub const REDIS_UP: Metric<Gauge> =
    metric("tower_quota_redis_up", "0 while a primary of Redis is down, and otherwise 1.");
pub const REDIS_CALL_SECONDS: Metric<Histogram> = metric(
    "tower_quota_redis_call_seconds",
    "Time until Redis answers a call, or the call fails. One call can carry many decisions.",
);
pub const REDIS_FALLBACKS: Metric<Counter> = metric(
    "tower_quota_redis_fallbacks_total",
    "Decisions that on_failure made, because Redis could not.",
);
pub const REDIS_BACKLOG: Metric<Gauge> =
    metric("tower_quota_redis_backlog", "Records of spending that Redis has yet to receive.");
pub const REDIS_LOST: Metric<Counter> = metric(
    "tower_quota_redis_lost_total",
    "Records of spending lost on their way to Redis or in it.",
);
pub const USAGE_WAITING: Metric<Gauge> =
    metric("tower_quota_usage_waiting", "Rows of usage that the store has yet to confirm.");
pub const USAGE_LOST: Metric<Counter> = metric(
    "tower_quota_usage_lost_total",
    "Usage lost: requests when the backlog was full, and rows at exit.",
);
pub const USAGE_OVERFLOW: Metric<Counter> = metric(
    "tower_quota_usage_overflow_total",
    "Rows of new callers that were summed in one, past the ledger's limit for a day.",
);
pub const LEASE_CALLS: Metric<Counter> =
    metric("tower_quota_lease_calls_total", "Shares of a quota taken and given back.");
pub const LEASE_HELD_UNITS: Metric<Gauge> =
    metric("tower_quota_lease_held_units", "Units in the shares that this instance holds.");
pub const LEASE_RETURNED_UNITS: Metric<Counter> =
    metric("tower_quota_lease_returned_units_total", "Units of shares given back unspent.");
pub const FILE_SAVED: Metric<Gauge> =
    metric("tower_quota_file_saved", "1 unless the last save of the store file has failed.");
