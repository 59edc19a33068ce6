//! A refusal, and what it says. [`respond`](super::respond) makes a response of it.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use http::StatusCode;
use tower_quota_core::Micros;
use tower_quota_wire::names::FIRST_METHOD;
use tower_quota_wire::{Problem, REDUCED_CAPACITY};

use super::Responder;
use super::cause::{
    Cause, UNAVAILABLE, ending, fault_terms, forbidden_words, seconds, verdict_terms, wait,
};
use crate::matching::{Banned, EVERYWHERE, Fault, Forbidden, Head};

/// Why a request was refused.
///
/// The response that it becomes has it in its extensions, for outer layers. With the `axum`
/// feature it is `IntoResponse`, so a handler can use `?` on [`Limiter::check`](crate::Limiter::check).
#[derive(Clone)]
pub struct Refusal(pub(super) Box<Details>);

#[derive(Clone)]
pub(super) struct Details {
    pub(super) responder: Arc<Responder>,
    pub(super) cause: Cause,
    /// No handler has run for the request.
    has_not_run: bool,
}

impl Refusal {
    #[inline]
    pub(super) fn logged(responder: &Arc<Responder>, cause: Cause) -> Self {
        let refusal =
            Self(Box::new(Details { responder: Arc::clone(responder), cause, has_not_run: false }));
        match &refusal.0.cause {
            Cause::Fault { fault, .. } if refusal.status().is_server_error() => {
                tracing::error!(target: "tower_quota", policy = refusal.policy(), reason = refusal.reason(), "request refused: {fault}");
            }
            // The start and the end of shedding are logged instead.
            Cause::Overloaded { .. } => {}
            _ => {
                tracing::info!(target: "tower_quota", policy = refusal.policy(), reason = refusal.reason(), retry_after = refusal.seconds(), "request refused")
            }
        }
        refusal
    }

    /// Says whether it comes before any handler has run for the request.
    pub(crate) fn before_handler(mut self, is_before: bool) -> Self {
        self.0.has_not_run = is_before;
        self
    }

    /// Whether the client has followed a redirect with another method, so that an earlier request has run.
    pub(crate) fn is_redirected(head: Head<'_>) -> bool {
        head.headers.get(FIRST_METHOD).is_some_and(|first| first != head.method.as_str())
    }

    pub(crate) fn redirected(self, is_redirected: bool) -> Self {
        if is_redirected { self.before_handler(false) } else { self }
    }

    /// 429, or 400, 403, 500 or 503 for the reasons that are not a spent quota.
    pub fn status(&self) -> StatusCode {
        self.terms().0
    }

    /// A stable word for programs, such as `ip-rate` or `identity-missing`.
    pub fn reason(&self) -> &str {
        self.terms().1
    }

    /// The name of the policy, or of the one with the longest wait. It is `*` for a ban everywhere.
    pub fn policy(&self) -> &str {
        match &self.0.cause {
            Cause::Verdicts { policy, .. }
            | Cause::Unavailable { policy }
            | Cause::Overloaded { policy, .. }
            | Cause::Forbidden { policy, .. } => self.0.responder.policy(*policy).name(),
            Cause::BannedEverywhere(_) => EVERYWHERE,
            Cause::Fault { policy, .. } => policy,
        }
    }

    /// Gives the name of each policy that has refused.
    pub(crate) fn each_policy(&self, mut take: impl FnMut(&str)) {
        match &self.0.cause {
            Cause::Verdicts { violated, .. } => {
                for &(policy, _) in violated {
                    take(self.0.responder.policy(policy).name());
                }
            }
            _ => take(self.policy()),
        }
    }

    /// The name and the fingerprint of the identity that is banned everywhere, if that is the cause.
    pub(crate) fn banned_value(&self) -> Option<(&str, u64)> {
        match &self.0.cause {
            Cause::BannedEverywhere(Banned::Value(name, fingerprint)) => Some((name, *fingerprint)),
            _ => None,
        }
    }

    /// The value of `Retry-After`, or `None` if waiting will not help.
    pub fn retry_after(&self) -> Option<Duration> {
        self.seconds().map(Duration::from_secs)
    }

    /// The members of the problem+json body.
    pub fn problem(&self) -> Problem<'_> {
        let (Details { responder, cause, .. }, (status, reason)) = (&*self.0, self.terms());
        let mut problem = Problem {
            problem_type: "about:blank",
            title: status.canonical_reason().unwrap_or_default(),
            status: status.as_u16(),
            reason,
            policy: self.policy(),
            retry_after: self.seconds(),
            retry_safe: self.is_retry_safe(),
            ..Problem::default()
        };
        let (wording, violated) = match cause {
            Cause::Fault { detail, .. } => return Problem { detail, ..problem },
            Cause::Forbidden { policy, why } if responder.has_own_words(*policy, *why) => {
                let definition = &responder.policy(*policy).definition;
                return Problem {
                    title: definition.effective_title(),
                    detail: definition.effective_detail(),
                    ..problem
                };
            }
            Cause::Forbidden { why, .. } => {
                return Problem { detail: forbidden_words(*why).1, ..problem };
            }
            Cause::BannedEverywhere(_) => {
                return Problem { detail: forbidden_words(Forbidden::Banned).1, ..problem };
            }
            Cause::Unavailable { .. } => {
                return Problem { detail: "The rate limiter cannot reach its store.", ..problem };
            }
            Cause::Overloaded { policy, .. } => {
                let definition = &responder.policy(*policy).definition;
                let (title, detail) = (definition.effective_title(), definition.effective_detail());
                return Problem {
                    problem_type: REDUCED_CAPACITY,
                    title,
                    detail,
                    violated_policies: vec![self.policy()],
                    ..problem
                };
            }
            Cause::Verdicts { policy, violated, .. } => (&responder.wordings[*policy], violated),
        };
        problem.violated_policies =
            violated.iter().map(|&(policy, _)| responder.policy(policy).name()).collect();
        problem.scope = &wording.scope;
        if status == StatusCode::BAD_REQUEST {
            return Problem {
                detail: "The request costs more than the policy ever admits at once.",
                ..problem
            };
        }
        Problem {
            problem_type: &responder.problem_type,
            title: wording.policy.definition.effective_title(),
            detail: wording.policy.definition.detail_under(self.wait().is_none()),
            ..problem
        }
    }

    fn terms(&self) -> (StatusCode, &str) {
        let reason = |policy: &usize| &*self.0.responder.wordings[*policy].reason;
        match &self.0.cause {
            Cause::Verdicts { policy, verdict, .. } => verdict_terms(reason(policy), *verdict),
            Cause::Unavailable { .. } => UNAVAILABLE,
            Cause::Forbidden { policy, why } => {
                (StatusCode::FORBIDDEN, self.0.responder.forbidden_reason(*policy, *why))
            }
            Cause::BannedEverywhere(_) => {
                (StatusCode::FORBIDDEN, forbidden_words(Forbidden::Banned).0)
            }
            Cause::Overloaded { policy, .. } => (StatusCode::SERVICE_UNAVAILABLE, reason(policy)),
            Cause::Fault { fault, .. } => fault_terms(fault),
        }
    }

    pub(super) fn is_retry_safe(&self) -> bool {
        self.0.has_not_run && self.wait().is_some()
    }

    pub(super) fn seconds(&self) -> Option<u64> {
        self.wait().map(seconds)
    }

    /// `None` if waiting will not help.
    pub(crate) fn wait(&self) -> Option<Micros> {
        ending(self.any_wait())
    }

    /// As [`wait`](Self::wait), but a spent lifetime gives an endless wait in place of `None`.
    pub(super) fn any_wait(&self) -> Option<Micros> {
        match &self.0.cause {
            Cause::Verdicts { verdict, .. } => wait(*verdict),
            Cause::Unavailable { .. } | Cause::Fault { fault: Fault::BadTokens, .. } => {
                Some(Micros::SECOND)
            }
            Cause::Overloaded { wait, .. } => Some(*wait),
            Cause::Forbidden { .. } | Cause::BannedEverywhere(_) | Cause::Fault { .. } => None,
        }
    }
}

impl fmt::Debug for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut refusal = f.debug_tuple("Refusal");
        if let Cause::Fault { fault, .. } = &self.0.cause {
            refusal.field(&fault.to_string());
        }
        refusal.field(&self.problem()).finish()
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "refused by policy \"{}\": {}", self.policy(), self.reason())?;
        if let Cause::Fault { fault, .. } = &self.0.cause {
            write!(f, "; {fault}")?;
        }
        self.seconds().map_or(Ok(()), |seconds| write!(f, "; retry after {seconds} s"))
    }
}

impl std::error::Error for Refusal {}
