//! Why a request is refused, and making a [`Refusal`] of that: it is counted and logged once, here.

use std::cmp::Ordering;
use std::sync::Arc;

use http::StatusCode;
use smallvec::SmallVec;
use tower_quota_core::{Charge, Micros, Outcome, StoreError, Verdict};

use super::Responder;
use super::headers::Shown;
use super::refusal::Refusal;
use super::shadow::{report_shadow_refusal, report_shadow_verdict};
use crate::matching::{Banned, Fault, Forbidden};
use crate::telemetry;

pub(super) const UNAVAILABLE: (StatusCode, &str) =
    (StatusCode::SERVICE_UNAVAILABLE, "limiter-unavailable");

#[derive(Clone)]
pub(super) enum Cause {
    Verdicts {
        /// The policy with the longest wait, which is the one that is named.
        policy: usize,
        verdict: Verdict,
        /// Every policy that refused, in file order.
        violated: SmallVec<[(usize, Option<Shown>); 1]>,
    },
    /// The store is down, and this policy fails closed.
    Unavailable {
        policy: usize,
    },
    /// This adaptive policy has shed the request.
    Overloaded {
        policy: usize,
        wait: Micros,
    },
    Forbidden {
        policy: usize,
        why: Forbidden,
    },
    BannedEverywhere(Banned),
    /// The policy is given by name, since it may not exist.
    Fault {
        policy: String,
        fault: Fault,
        detail: String,
    },
}

impl Responder {
    /// The refusal in a store's reply, if there is one. It also reports what shadow policies say.
    pub(crate) fn refusal(
        self: &Arc<Self>,
        charges: &[Charge],
        reply: &Result<Vec<Outcome>, StoreError>,
    ) -> Option<Refusal> {
        let outcomes = match reply {
            Ok(outcomes) => outcomes,
            Err(error) => return self.unavailable(charges, error),
        };
        // A cost that is too large comes first, since no wait helps; then the longest wait.
        let gravity = |verdict| wait(verdict).map_or((true, Micros::ZERO), |wait| (false, wait));
        let mut gravest = None::<(usize, Verdict)>;
        let mut violated = SmallVec::<[(usize, _); 1]>::with_capacity(charges.len());
        for (charge, outcome) in charges.iter().zip(outcomes) {
            if self.policy(charge.policy).rule.shadow {
                report_shadow_verdict(&self.wordings[charge.policy], outcome);
            } else if outcome.verdict.is_refusal() {
                let (this, so_far) =
                    (gravity(outcome.verdict), gravest.map(|(_, verdict)| gravity(verdict)));
                if so_far < Some(this) {
                    gravest = Some((charge.policy, outcome.verdict));
                }
                match so_far.map(|so_far| this.0.cmp(&so_far.0)) {
                    Some(Ordering::Less) => continue,
                    Some(Ordering::Greater) => violated.clear(),
                    _ => {}
                }
                violated.push((charge.policy, Shown::of(charge, outcome)));
            }
        }
        let (policy, verdict) = gravest?;
        for &(policy, _) in &violated {
            // Either all of them find the cost too large, or none does.
            let wording = &self.wordings[policy];
            wording.policy.instruments.refused(verdict_terms(&wording.reason, verdict).1);
        }
        Some(Refusal::logged(self, Cause::Verdicts { policy, verdict, violated }))
    }

    #[cold]
    fn unavailable(self: &Arc<Self>, charges: &[Charge], error: &StoreError) -> Option<Refusal> {
        let failed = charges.iter().filter(|charge| error.concerns(charge));
        for charge in failed.clone() {
            self.policy(charge.policy).instruments.refused(UNAVAILABLE.1);
        }
        Some(Refusal::logged(
            self,
            Cause::Unavailable { policy: failed.chain(charges).next()?.policy },
        ))
    }

    #[cold]
    pub(crate) fn fault(self: &Arc<Self>, name: &str, fault: Fault) -> Refusal {
        let mut policies = self.wordings.iter().map(|wording| &wording.policy);
        match policies.find(|policy| policy.name().eq_ignore_ascii_case(name)) {
            Some(policy) => policy.instruments.refused(fault_terms(&fault).1),
            None => telemetry::refused_under_unknown_policy(),
        }
        // How to fix a misconfiguration is for the server's log, not for callers.
        let detail = match fault_terms(&fault).0 {
            status if status.is_client_error() => fault.to_string(),
            _ => {
                "The rate limiter is misconfigured. The server's log says how to fix it.".to_owned()
            }
        };
        let policy = name.replace(|c: char| !c.is_ascii_graphic() || c == '%', "?");
        Refusal::logged(self, Cause::Fault { policy, fault, detail })
    }

    pub(crate) fn banned_everywhere(self: &Arc<Self>, banned: Banned) -> Refusal {
        telemetry::banned_everywhere();
        Refusal::logged(self, Cause::BannedEverywhere(banned))
    }

    /// `None` under a policy that the file has in shadow mode, which only reports it.
    pub(crate) fn forbidden(self: &Arc<Self>, index: usize, why: Forbidden) -> Option<Refusal> {
        let policy = self.policy(index);
        let reason = self.forbidden_reason(index, why);
        if !policy.refuses_forbidden(why == Forbidden::Blocked) {
            report_shadow_refusal(policy, reason, None);
            return None;
        }
        policy.instruments.refused(reason);
        Some(Refusal::logged(self, Cause::Forbidden { policy: index, why }))
    }

    /// Whether a 403 is what the policy's own `reason`, `title` and `detail` are for.
    pub(super) fn has_own_words(&self, policy: usize, why: Forbidden) -> bool {
        why == Forbidden::Blocked && self.policy(policy).definition.only_blocks()
    }

    pub(super) fn forbidden_reason(&self, policy: usize, why: Forbidden) -> &str {
        if self.has_own_words(policy, why) {
            &self.wordings[policy].reason
        } else {
            forbidden_words(why).0
        }
    }

    /// The wait is from one to three seconds, so that those who are shed do not return as one.
    pub(crate) fn overloaded(self: &Arc<Self>, policy: usize) -> Refusal {
        let wait = Micros::SECOND + Micros(fastrand::u64(..2_000_000));
        Refusal::logged(self, Cause::Overloaded { policy, wait })
    }
}

/// The reason and the detail.
pub(super) fn forbidden_words(why: Forbidden) -> (&'static str, &'static str) {
    match why {
        Forbidden::Banned => {
            ("banned", "This caller is banned. Sending the request again will not help.")
        }
        Forbidden::Blocked => (
            "blocked",
            "This caller's plan does not allow the request. Sending it again will not help.",
        ),
    }
}

pub(crate) fn verdict_terms(reason: &str, verdict: Verdict) -> (StatusCode, &str) {
    match verdict {
        Verdict::TooLarge => (StatusCode::BAD_REQUEST, "cost-exceeds-limit"),
        _ => (StatusCode::TOO_MANY_REQUESTS, reason),
    }
}

pub(super) fn fault_terms(fault: &Fault) -> (StatusCode, &'static str) {
    match fault {
        Fault::IdentityMissing(_) => (StatusCode::BAD_REQUEST, "identity-missing"),
        Fault::IdentityAmbiguous(_) => (StatusCode::BAD_REQUEST, "identity-ambiguous"),
        Fault::BadTokens => (StatusCode::TOO_MANY_REQUESTS, "bad-tokens"),
        Fault::NoLength => (StatusCode::LENGTH_REQUIRED, "length-required"),
        _ => (StatusCode::INTERNAL_SERVER_ERROR, "limiter-misconfigured"),
    }
}

/// The wait of a refusal, which is endless under a spent lifetime.
pub(super) fn wait(verdict: Verdict) -> Option<Micros> {
    if let Verdict::Refused { wait } = verdict { Some(wait) } else { None }
}

/// The wait, if it has an end.
#[inline]
pub(super) fn ending(wait: Option<Micros>) -> Option<Micros> {
    wait.filter(|wait| !wait.is_endless())
}

pub(super) fn seconds(wait: Micros) -> u64 {
    wait.ceil_seconds().max(1)
}
