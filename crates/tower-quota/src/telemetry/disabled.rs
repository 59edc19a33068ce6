//! The same calls without the `metrics` feature. They do nothing.

use std::time::Duration;

use tower_quota_core::Priority;

use crate::config::{Policy, Settings};

pub(crate) struct Telemetry;

impl Telemetry {
    pub(crate) fn new(_may_be_remote: bool) -> Self {
        Self
    }

    pub(crate) fn instruments(&self, _policy: &Policy) -> Instruments {
        Instruments
    }

    pub(crate) fn in_force(&self, _settings: &Settings) {}

    pub(crate) fn reloading(&self) -> Reloading {
        Reloading
    }

    #[cfg(feature = "watch")]
    pub(crate) fn reload_failed(&self) {}
}

pub(crate) struct Reloading;

impl Reloading {
    pub(crate) fn applied(self, _settings: &Settings) {}
}

pub(crate) struct Instruments;

impl Instruments {
    #[inline]
    pub(crate) fn admitted(&self) {}

    #[inline]
    pub(crate) fn refused(&self, _reason: &str) {}

    #[inline]
    pub(crate) fn shadow_refused(&self, _reason: &str) {}

    #[inline]
    pub(crate) fn queued(&self, _time: Duration) {}
}

pub(crate) struct GateInstruments;

impl GateInstruments {
    pub(crate) fn new(_policy: &Instruments) -> Self {
        Self
    }

    pub(crate) fn follow(&self, _policy: &Instruments) {}

    #[inline]
    pub(crate) fn admitted(&self) {}

    pub(crate) fn queued(&self, _time: Duration) {}

    pub(crate) fn shed(&self, _priority: Priority, _is_shadow: bool) {}

    #[inline]
    pub(crate) fn load(&self, _limit: Option<u64>, _in_flight: u64) {}
}

pub(crate) fn refused_under_unknown_policy() {}

pub(crate) fn usage_waiting(_rows: impl FnOnce() -> usize) {}

pub(crate) fn usage_lost_to_full_backlog() {}

pub(crate) fn usage_lost_at_exit(_rows: usize) {}

pub(crate) fn usage_overflowed(_policy: &str, _rows: usize) {}

pub(crate) fn banned_everywhere() {}
