use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::header::{CACHE_CONTROL, CONTENT_TYPE};
use http::{Extensions, HeaderMap, Response, StatusCode};
use tower_quota_core::{Micros, Verdict};
use tower_quota_wire::names::FIRST_METHOD;
use tower_quota_wire::{Grpc, PROBLEM_JSON, Problem, REDUCED_CAPACITY};

use super::cause::{
    Cause, UNAVAILABLE, ending, fault_terms, forbidden_words, seconds, verdict_terms, wait,
};
use super::headers::{NO_STORE, write_retry_after};
use super::ready::ReadyRefusal;
use super::{BodyHook, Responder};
use crate::matching::{Banned, EVERYWHERE, Fault, Forbidden, Head};

/// Why a request was refused.
///
/// The response that it becomes has it in its extensions, for outer layers. With the `axum`
/// feature it is `IntoResponse`, so a handler can use `?` on [`Limiter::check`](crate::Limiter::check).
#[derive(Clone)]
pub struct Refusal(Box<Details>);

#[derive(Clone)]
struct Details {
    responder: Arc<Responder>,
    cause: Cause,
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
            Cause::Verdicts { violated, .. } => violated
                .iter()
                .for_each(|&(policy, _)| take(self.0.responder.policy(policy).name())),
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

    /// The whole response, for a server that is not axum.
    pub fn into_http(self) -> Response<Bytes> {
        self.respond(None, Extensions::new())
    }

    #[inline(never)]
    pub(crate) fn respond(self, grpc: Option<Grpc>, extensions: Extensions) -> Response<Bytes> {
        let (mut response, hook) = (Response::new(Bytes::new()), self.0.responder.body_hook.get());
        let ready = if grpc.is_none() && hook.is_none() { self.ready() } else { None };
        if ready.and_then(|ready| self.write_ready(ready, &mut response)).is_none() {
            self.write(&mut response, grpc, hook.as_deref(), ready);
        }
        *response.extensions_mut() = extensions;
        response.extensions_mut().insert(self);
        response
    }

    /// `None` if it has no ready-made form.
    #[inline(always)]
    fn write_ready(&self, ready: &ReadyRefusal, response: &mut Response<Bytes>) -> Option<()> {
        let Cause::Verdicts { violated, .. } = &self.0.cause else { return None };
        (*response.headers_mut(), *response.body_mut()) =
            self.0.responder.ready_response(ready, violated, self.wait()?, self.is_retry_safe())?;
        *response.status_mut() = StatusCode::TOO_MANY_REQUESTS;
        Some(())
    }

    #[inline(never)]
    fn write(
        &self,
        response: &mut Response<Bytes>,
        grpc: Option<Grpc>,
        hook: Option<&BodyHook>,
        ready: Option<&ReadyRefusal>,
    ) {
        *response.headers_mut() = HeaderMap::with_capacity(7);
        if let Some(grpc) = grpc {
            grpc.write(response.headers_mut(), &self.problem());
        } else {
            let (content_type, body) = match hook {
                Some(hook) => (hook.content_type.clone(), (hook.body)(self)),
                None => (PROBLEM_JSON, self.json(ready).into()),
            };
            (*response.status_mut(), *response.body_mut()) = (self.status(), body);
            response.headers_mut().insert(CONTENT_TYPE, content_type);
        }
        let headers = response.headers_mut();
        headers.insert(CACHE_CONTROL, NO_STORE);
        if let Some(wait) = self.any_wait() {
            write_retry_after(headers, wait);
        }
        if let Cause::Verdicts { violated, verdict: Verdict::Refused { .. }, .. } = &self.0.cause {
            self.0.responder.write_quotas(
                headers,
                violated.iter().filter_map(|&(_, shown)| shown),
                None,
            );
        }
    }

    fn json(&self, ready: Option<&ReadyRefusal>) -> Vec<u8> {
        match ready {
            Some(ready) => ready.body.to_json(self.seconds(), self.is_retry_safe()),
            None => self.problem().to_json(),
        }
    }

    #[inline]
    fn ready(&self) -> Option<&ReadyRefusal> {
        let Details { responder, cause, .. } = &*self.0;
        let Cause::Verdicts { policy, verdict, violated } = cause else { return None };
        ending(wait(*verdict))?;
        let violated = violated.iter().map(|(policy, _)| policy);
        let make = || {
            Box::new(
                responder.ready_refusal(violated.clone().copied().collect(), self.problem().head()),
            )
        };
        let mut kept =
            responder.wordings[*policy].refusals.iter().map(|kept| &**kept.get_or_init(make));
        kept.find(|ready| ready.policies.iter().eq(violated.clone()))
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

    fn is_retry_safe(&self) -> bool {
        self.0.has_not_run && self.wait().is_some()
    }

    fn seconds(&self) -> Option<u64> {
        self.wait().map(seconds)
    }

    /// `None` if waiting will not help.
    pub(crate) fn wait(&self) -> Option<Micros> {
        ending(self.any_wait())
    }

    /// The same, but the endless wait of a spent lifetime is one too.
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

#[cfg(feature = "axum")]
impl axum::response::IntoResponse for Refusal {
    fn into_response(self) -> axum::response::Response {
        self.into_http().map(axum::body::Body::from)
    }
}

/// The status that the layer would send, with the same headers as its metadata.
#[cfg(feature = "tonic")]
impl From<Refusal> for tonic::Status {
    fn from(refusal: Refusal) -> Self {
        let response = refusal.respond(Some(Grpc::default()), Extensions::new());
        Self::from_header_map(response.headers()).unwrap_or_else(|| Self::internal("refused"))
    }
}
