//! One policy's metrics, which cost nothing without the `metrics` feature.

use tower_quota_core::Priority;

/// What a policy did with a request.
#[derive(Clone, Copy)]
pub(crate) enum Counted {
    Admitted,
    Refused,
    ShadowRefused,
}

#[cfg(feature = "metrics")]
#[derive(Debug)]
pub(crate) struct Instruments {
    policy: String,
    /// Registered on first use, since apps often install their recorder after making the layer.
    decisions: [std::sync::OnceLock<metrics::Counter>; 3],
    queue_time: std::sync::OnceLock<metrics::Histogram>,
    sheds: [std::sync::OnceLock<metrics::Counter>; 4],
    load: std::sync::OnceLock<[metrics::Gauge; 2]>,
}

#[cfg(feature = "metrics")]
impl Instruments {
    pub(crate) fn new(policy: &str) -> Self {
        let (decisions, queue_time, sheds, load) = <_>::default();
        Self { policy: policy.to_owned(), decisions, queue_time, sheds, load }
    }

    #[inline]
    pub(crate) fn count(&self, counted: Counted) {
        let outcome = ["admitted", "refused", "shadow-refused"][counted as usize];
        let register = || metrics::counter!("tower_quota_decisions_total", "policy" => self.policy.clone(), "outcome" => outcome);
        self.decisions[counted as usize].get_or_init(register).increment(1);
    }

    pub(crate) fn queued(&self, time: std::time::Duration) {
        let register =
            || metrics::histogram!("tower_quota_queue_seconds", "policy" => self.policy.clone());
        self.queue_time.get_or_init(register).record(time);
    }

    pub(crate) fn shed(&self, priority: Priority) {
        let register = || metrics::counter!("tower_quota_shed_total", "policy" => self.policy.clone(), "priority" => priority.name());
        self.sheds[priority as usize].get_or_init(register).increment(1);
    }

    #[inline]
    pub(crate) fn load(&self, limit: Option<u64>, in_flight: u64) {
        let gauge = |name| metrics::gauge!(name, "policy" => self.policy.clone());
        let gauges = self
            .load
            .get_or_init(|| ["tower_quota_adaptive_limit", "tower_quota_in_flight"].map(gauge));
        gauges[0].set(limit.unwrap_or(0) as f64);
        gauges[1].set(in_flight as f64);
    }
}

#[cfg(not(feature = "metrics"))]
#[derive(Debug)]
pub(crate) struct Instruments;

#[cfg(not(feature = "metrics"))]
impl Instruments {
    pub(crate) fn new(_policy: &str) -> Self {
        Self
    }

    #[inline]
    pub(crate) fn count(&self, _counted: Counted) {}

    #[inline]
    pub(crate) fn queued(&self, _time: std::time::Duration) {}

    pub(crate) fn shed(&self, _priority: Priority) {}

    #[inline]
    pub(crate) fn load(&self, _limit: Option<u64>, _in_flight: u64) {}
}
