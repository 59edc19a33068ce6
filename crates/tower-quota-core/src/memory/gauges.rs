//! The memory store's metrics, which cost nothing without the `metrics` feature.

use crate::rule::Rule;
#[cfg(feature = "metrics")]
use crate::telemetry::{EVICTIONS, KEYS};

#[cfg(feature = "metrics")]
#[derive(Debug, Default)]
pub(super) struct Gauges {
    /// A table reports nothing until a policy opens it. A store file also has tables that none does.
    policy: std::sync::OnceLock<String>,
    /// Kept from the first use, since apps often install their recorder after making the layer.
    keys: std::sync::OnceLock<metrics::Gauge>,
}

#[cfg(feature = "metrics")]
impl Gauges {
    pub(super) fn new() -> Self {
        Self::default()
    }

    /// The table may already have `keys`, from a store file.
    pub(super) fn open(&self, rule: &Rule, keys: usize) {
        if !rule.internal && self.policy.set(rule.name.clone()).is_ok() && keys > 0 {
            KEYS.declare(&[("policy", &rule.name)]).set(keys as f64);
        }
    }

    pub(super) fn set_keys(&self, keys: usize) {
        if let Some(gauge) = self.keys.get().or_else(|| self.first_use()) {
            gauge.set(keys as f64);
        }
    }

    fn first_use(&self) -> Option<&metrics::Gauge> {
        let policy = self.policy.get()?;
        Some(self.keys.get_or_init(|| KEYS.declare(&[("policy", policy)])))
    }

    pub(super) fn count_evictions(&self, count: usize) {
        if let Some(policy) = self.policy.get() {
            EVICTIONS.declare(&[("policy", policy)]).increment(count as u64);
        }
    }
}

#[cfg(not(feature = "metrics"))]
#[derive(Debug)]
pub(super) struct Gauges;

#[cfg(not(feature = "metrics"))]
impl Gauges {
    pub(super) fn new() -> Self {
        Self
    }

    pub(super) fn open(&self, _rule: &Rule, _keys: usize) {}

    #[inline]
    pub(super) fn set_keys(&self, _keys: usize) {}

    pub(super) fn count_evictions(&self, _count: usize) {}
}
