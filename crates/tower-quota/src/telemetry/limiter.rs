//! The series of a limiter as a whole, and declaring those of the policies in force.

use std::sync::{Arc, Mutex, Once};

use metrics::Counter;
use tower_quota_core::internal::telemetry::{
    POLICIES_VERSION, REDIS_FALLBACKS, REFUSALS, RELOAD_FAILING, RELOADS, USAGE_LOST,
    USAGE_OVERFLOW, USAGE_WAITING,
};

use super::policy::{Instruments, MISCONFIGURED, PolicySeries};
use crate::config::{Policy, Settings};
use crate::lock;

const APPLIED: [(&str, &str); 1] = [("outcome", "applied")];
const FAILED: [(&str, &str); 1] = [("outcome", "failed")];
const BACKLOG_FULL: [(&str, &str); 1] = [("cause", "backlog-full")];
const EXIT: [(&str, &str); 1] = [("cause", "exit")];

/// It lasts through a limiter's reloads.
#[derive(Clone)]
pub(crate) struct Telemetry(Arc<Shared>);

struct Shared {
    may_be_remote: bool,
    in_force: Mutex<InForce>,
    first_use: Once,
}

#[derive(Default)]
struct InForce {
    policies: Vec<PolicySeries>,
    version: u32,
    has_reload_failed: bool,
}

/// A reload, which counts as failed if it is dropped before it has been applied.
pub(crate) struct Reloading<'a> {
    telemetry: &'a Telemetry,
    is_applied: bool,
}

impl Telemetry {
    pub(crate) fn new(may_be_remote: bool) -> Self {
        Self(Arc::new(Shared { may_be_remote, in_force: Mutex::default(), first_use: Once::new() }))
    }

    pub(crate) fn instruments(&self, policy: &Policy) -> Instruments {
        Instruments::new(PolicySeries::of(policy), self.clone())
    }

    /// Declares the series of policies that are about to take effect.
    pub(crate) fn in_force(&self, settings: &Settings) {
        let policies = settings.policies.iter().map(PolicySeries::of).collect();
        let version = settings.version();
        *lock(&self.0.in_force) = InForce { policies, version, has_reload_failed: false };
        self.declare();
    }

    pub(crate) fn reloading(&self) -> Reloading<'_> {
        Reloading { telemetry: self, is_applied: false }
    }

    pub(crate) fn reload_failed(&self) {
        let mut in_force = lock(&self.0.in_force);
        in_force.has_reload_failed = true;
        RELOAD_FAILING.declare(&[]).set(1);
        RELOADS.declare(&FAILED).increment(1);
    }

    /// Declares everything once more, since apps often install their recorder after making the layer.
    pub(super) fn note_use(&self) {
        self.0.first_use.call_once(|| self.declare());
    }

    fn declare(&self) {
        let in_force = lock(&self.0.in_force);
        in_force.policies.iter().for_each(PolicySeries::declare);
        POLICIES_VERSION.declare(&[]).set(in_force.version);
        RELOAD_FAILING.declare(&[]).set(u8::from(in_force.has_reload_failed));
        drop((RELOADS.declare(&APPLIED), RELOADS.declare(&FAILED), unknown_policy(), everywhere()));
        drop((USAGE_LOST.declare(&BACKLOG_FULL), USAGE_LOST.declare(&EXIT)));
        drop(USAGE_WAITING.declare(&[]));
        if self.0.may_be_remote {
            drop(REDIS_FALLBACKS.declare(&[]));
        }
    }
}

impl Reloading<'_> {
    pub(crate) fn applied(mut self, settings: &Settings) {
        self.is_applied = true;
        self.telemetry.in_force(settings);
        RELOADS.series(&APPLIED).increment(1);
    }
}

impl Drop for Reloading<'_> {
    fn drop(&mut self) {
        if !self.is_applied {
            self.telemetry.reload_failed();
        }
    }
}

/// The name that a handler gave is no label, since there can be any number of those.
fn unknown_policy() -> Counter {
    REFUSALS.declare(&[("policy", ""), ("outcome", "refused"), ("reason", MISCONFIGURED)])
}

pub(crate) fn refused_under_unknown_policy() {
    unknown_policy().increment(1);
}

fn everywhere() -> Counter {
    REFUSALS.declare(&[("policy", "*"), ("outcome", "refused"), ("reason", "banned")])
}

pub(crate) fn banned_everywhere() {
    everywhere().increment(1);
}

pub(crate) fn usage_waiting(rows: impl FnOnce() -> usize) {
    USAGE_WAITING.series(&[]).set(rows() as f64);
}

pub(crate) fn usage_lost_to_full_backlog() {
    USAGE_LOST.series(&BACKLOG_FULL).increment(1);
}

pub(crate) fn usage_lost_at_exit(rows: usize) {
    USAGE_LOST.series(&EXIT).increment(rows as u64);
}

pub(crate) fn usage_overflowed(policy: &str, rows: usize) {
    USAGE_OVERFLOW.series(&[("policy", policy)]).increment(rows as u64);
}
