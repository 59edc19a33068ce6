//! Logging and counting what a shadow policy would have refused.

use tower_quota_core::{Charge, OnFailure, Outcome};

use super::active::ActivePolicies;
use super::active_policy::ActivePolicy;
use super::refusal::{UNAVAILABLE, fault_terms, seconds, verdict_terms, wait};
use super::skip::Fault;
use super::telemetry::Counted;

pub(super) fn report_shadow_verdict(active: &ActivePolicies, charge: &Charge, outcome: &Outcome) {
    let policy = &active.policies[charge.policy];
    let (reason, retry_after) = match outcome.standing {
        None if active.rules[charge.policy].on_failure == OnFailure::Closed => {
            (UNAVAILABLE.1, Some(1))
        }
        _ if outcome.verdict.is_refusal() => {
            (verdict_terms(policy, outcome.verdict).1, wait(outcome.verdict).map(seconds))
        }
        _ => return,
    };
    report_shadow_refusal(policy, reason, retry_after);
}

pub(super) fn report_shadow_refusal(policy: &ActivePolicy, reason: &str, retry_after: Option<u64>) {
    policy.instruments.count(Counted::ShadowRefused);
    tracing::info!(target: "tower_quota", policy = policy.name(), reason, retry_after, shadow = true, "request would be refused");
}

pub(super) fn report_shadow_fault(policy: &ActivePolicy, fault: &Fault) {
    policy.instruments.count(Counted::ShadowRefused);
    let (policy, reason) = (policy.name(), fault_terms(fault).1);
    tracing::info!(target: "tower_quota", policy, reason, shadow = true, "request would be refused: {fault}");
}
