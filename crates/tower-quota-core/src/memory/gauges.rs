//! The memory store's metrics, which cost nothing without the `metrics` feature.

#[cfg(feature = "metrics")]
#[derive(Debug)]
pub(super) struct Gauges {
    policy: String,
    /// Registered on first use, since apps often install their recorder after making the layer.
    keys: std::sync::OnceLock<metrics::Gauge>,
}

#[cfg(feature = "metrics")]
impl Gauges {
    pub(super) fn new(policy: &str) -> Self {
        Self { policy: policy.to_owned(), keys: <_>::default() }
    }

    pub(super) fn set_keys(&self, keys: usize) {
        let register = || metrics::gauge!("tower_quota_keys", "policy" => self.policy.clone());
        self.keys.get_or_init(register).set(keys as f64);
    }

    pub(super) fn count_evictions(&self, count: usize) {
        metrics::counter!("tower_quota_evictions_total", "policy" => self.policy.clone())
            .increment(count as u64);
    }
}

#[cfg(not(feature = "metrics"))]
#[derive(Debug)]
pub(super) struct Gauges;

#[cfg(not(feature = "metrics"))]
impl Gauges {
    pub(super) fn new(_policy: &str) -> Self {
        Self
    }

    #[inline]
    pub(super) fn set_keys(&self, _keys: usize) {}

    pub(super) fn count_evictions(&self, _count: usize) {}
}
