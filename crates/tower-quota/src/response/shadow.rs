//! Logging and counting what a shadow policy would have refused.

use tower_quota_core::{OnFailure, Outcome};

use super::Wording;
use super::cause::{UNAVAILABLE, ending, fault_terms, seconds, verdict_terms, wait};
use crate::matching::Fault;
use crate::policies::ActivePolicy;

pub(super) fn report_shadow_verdict(Wording { policy, reason, .. }: &Wording, outcome: &Outcome) {
    let (reason, retry_after) = match outcome.standing {
        None if policy.rule.on_failure == OnFailure::Closed => (UNAVAILABLE.1, Some(1)),
        _ if outcome.verdict.is_refusal() => {
            (verdict_terms(reason, outcome.verdict).1, ending(wait(outcome.verdict)).map(seconds))
        }
        _ => return,
    };
    report_shadow_refusal(policy, reason, retry_after);
}

pub(super) fn report_shadow_refusal(policy: &ActivePolicy, reason: &str, retry_after: Option<u64>) {
    if policy.is_off() {
        return;
    }
    policy.instruments.shadow_refused(reason);
    tracing::info!(target: "tower_quota", policy = policy.name(), reason, retry_after, shadow = true, "request would be refused");
}

pub(crate) fn report_shadow_fault(policy: &ActivePolicy, fault: &Fault) {
    if policy.is_off() {
        return;
    }
    let reason = fault_terms(fault).1;
    policy.instruments.shadow_refused(reason);
    tracing::info!(target: "tower_quota", policy = policy.name(), reason, shadow = true, "request would be refused: {fault}");
}
