use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::header::{CACHE_CONTROL, CONTENT_TYPE};
use http::{HeaderMap, HeaderValue, Response, StatusCode};
use tower_quota_core::{Charge, Micros, Outcome, StoreError, Verdict, refusing};
use tower_quota_wire::{Grpc, PROBLEM_JSON, Problem, REDUCED_CAPACITY};

use super::active::ActivePolicies;
use super::active_policy::ActivePolicy;
use super::headers::write_retry_after;
use super::nested::Pass;
use super::shadow::{report_shadow_refusal, report_shadow_verdict};
use super::skip::Fault;
use super::telemetry::Counted;

pub(super) const UNAVAILABLE: (StatusCode, &str) =
    (StatusCode::SERVICE_UNAVAILABLE, "limiter-unavailable");

/// Why a request was refused.
///
/// The response that it becomes has it in its extensions, for outer layers. With the `axum`
/// feature it is `IntoResponse`, so a handler can use `?` on [`Limiter::check`](crate::Limiter::check).
#[derive(Clone)]
pub struct Refusal {
    active: Arc<ActivePolicies>,
    cause: Cause,
    before_handler: bool,
    redirected: bool,
}

#[derive(Clone)]
enum Cause {
    /// The charges that refused, in file order, and the index of the one that is named.
    Verdicts {
        violated: Vec<(Charge, Outcome)>,
        named: usize,
    },
    /// The store is down, and this policy fails closed.
    Unavailable {
        policy: usize,
    },
    /// This adaptive policy has shed it.
    Overloaded {
        policy: usize,
        wait: Micros,
    },
    Forbidden {
        policy: usize,
        why: Forbidden,
    },
    Fault(Box<Faulted>),
}

/// Why a caller is refused whatever it has spent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Forbidden {
    Banned,
    Blocked,
}

impl Forbidden {
    /// The reason and the detail.
    fn words(self) -> (&'static str, &'static str) {
        match self {
            Self::Banned => {
                ("banned", "This caller is banned. Sending the request again will not help.")
            }
            Self::Blocked => (
                "blocked",
                "This caller's plan does not allow the request. Sending it again will not help.",
            ),
        }
    }
}

#[derive(Clone)]
struct Faulted {
    policy: String,
    fault: Fault,
    detail: String,
}

pub(super) struct BodyHook {
    pub(super) content_type: HeaderValue,
    pub(super) body: Box<dyn Fn(&Refusal) -> Bytes + Send + Sync>,
}

impl Refusal {
    /// The refusal in a store's reply, if there is one. It also reports what shadow policies say.
    #[inline]
    pub(super) fn of(pass: &Pass, reply: &Result<Vec<Outcome>, StoreError>) -> Option<Self> {
        let admits =
            |outcome: &Outcome| outcome.standing.is_some() && !outcome.verdict.is_refusal();
        if reply.as_ref().is_ok_and(|outcomes| outcomes.iter().all(admits)) {
            return None;
        }
        Self::gravest(pass, reply)
    }

    fn gravest(pass: &Pass, reply: &Result<Vec<Outcome>, StoreError>) -> Option<Self> {
        let Pass { active, charges, .. } = pass;
        let count =
            |charge: &Charge| active.policies[charge.policy].instruments.count(Counted::Refused);
        let cause = match reply {
            Ok(outcomes) => {
                let shadows = charges
                    .iter()
                    .zip(outcomes)
                    .filter(|(charge, _)| active.policies[charge.policy].is_shadow);
                shadows
                    .for_each(|(charge, outcome)| report_shadow_verdict(active, charge, outcome));
                // A cost that is too large comes first, since no wait helps; then the longest wait.
                let refusing = refusing(&active.rules, charges, outcomes);
                let gravity = |outcome: &Outcome| match outcome.verdict {
                    Verdict::Refused { wait } => (false, wait.0),
                    _ => (true, 0),
                };
                let gravest = refusing.clone().map(|(_, outcome)| gravity(outcome)).max()?;
                let violated = refusing.filter(|(_, outcome)| gravity(outcome).0 == gravest.0);
                let violated: Vec<_> =
                    violated.map(|(charge, outcome)| (*charge, *outcome)).collect();
                violated.iter().for_each(|(charge, _)| count(charge));
                let named = violated.iter().position(|(_, outcome)| gravity(outcome) == gravest)?;
                Cause::Verdicts { violated, named }
            }
            Err(error) => {
                let failed = charges.iter().filter(|charge| error.concerns(charge));
                failed.clone().for_each(count);
                Cause::Unavailable { policy: failed.chain(charges).next()?.policy }
            }
        };
        Some(Self::logged(pass, cause))
    }

    pub(super) fn from_fault(pass: &Pass, policy: &str, fault: Fault) -> Self {
        let _ = pass.active.find(policy).map(|policy| policy.instruments.count(Counted::Refused));
        // How to fix a misconfiguration is for the server's log, not for callers.
        let detail = match fault_terms(&fault).0 {
            StatusCode::BAD_REQUEST => fault.to_string(),
            _ => {
                "The rate limiter is misconfigured. The server's log says how to fix it.".to_owned()
            }
        };
        let policy = policy.replace(|c: char| !c.is_ascii_graphic() || c == '%', "?");
        Self::logged(pass, Cause::Fault(Box::new(Faulted { policy, fault, detail })))
    }

    /// `None` under a shadow policy, which only reports it.
    pub(super) fn forbidden(pass: &Pass, index: usize, why: Forbidden) -> Option<Self> {
        let policy = &pass.active.policies[index];
        if policy.is_shadow {
            report_shadow_refusal(policy, why.words().0, None);
            return None;
        }
        policy.instruments.count(Counted::Refused);
        Some(Self::logged(pass, Cause::Forbidden { policy: index, why }))
    }

    /// The wait is from one to three seconds, so that those who are shed do not return as one.
    pub(super) fn overloaded(pass: &Pass, policy: usize) -> Self {
        let wait = Micros::SECOND + Micros(RandomState::new().hash_one(0) % 2_000_000);
        Self::logged(pass, Cause::Overloaded { policy, wait })
    }

    fn logged(pass: &Pass, cause: Cause) -> Self {
        let &Pass { before_handler, redirected, .. } = pass;
        let refusal = Self { active: Arc::clone(&pass.active), cause, before_handler, redirected };
        let (policy, reason) = (refusal.policy(), refusal.reason());
        match &refusal.cause {
            Cause::Fault(faulted) if refusal.status().is_server_error() => {
                tracing::error!(target: "tower_quota", policy, reason, "request refused: {}", faulted.fault);
            }
            // The start and the end of shedding are logged instead.
            Cause::Overloaded { .. } => {}
            _ => {
                tracing::info!(target: "tower_quota", policy, reason, retry_after = refusal.seconds(), "request refused")
            }
        }
        refusal
    }

    /// 429, or 400, 403, 500 or 503 for the reasons that are not a spent quota.
    pub fn status(&self) -> StatusCode {
        self.terms().0
    }

    /// A stable word for programs, such as `ip-rate` or `identity-missing`.
    pub fn reason(&self) -> &str {
        self.terms().1
    }

    /// The name of the policy, or of the one with the longest wait.
    pub fn policy(&self) -> &str {
        match &self.cause {
            Cause::Verdicts { violated, named } => {
                self.active.policies[violated[*named].0.policy].name()
            }
            Cause::Unavailable { policy }
            | Cause::Overloaded { policy, .. }
            | Cause::Forbidden { policy, .. } => self.active.policies[*policy].name(),
            Cause::Fault(faulted) => &faulted.policy,
        }
    }

    /// The value of `Retry-After`, or `None` if waiting will not help.
    pub fn retry_after(&self) -> Option<Duration> {
        self.seconds().map(Duration::from_secs)
    }

    /// The members of the problem+json body.
    pub fn problem(&self) -> Problem<'_> {
        let (status, reason) = self.terms();
        let mut problem = Problem {
            problem_type: "about:blank",
            title: status.canonical_reason().unwrap_or_default(),
            status: status.as_u16(),
            reason,
            policy: self.policy(),
            retry_after: self.seconds(),
            retry_safe: self.before_handler && !self.redirected && self.seconds().is_some(),
            ..Problem::default()
        };
        let (violated, named) = match &self.cause {
            Cause::Fault(faulted) => return Problem { detail: &faulted.detail, ..problem },
            Cause::Forbidden { why, .. } => return Problem { detail: why.words().1, ..problem },
            Cause::Unavailable { .. } => {
                return Problem { detail: "The rate limiter cannot reach its store.", ..problem };
            }
            Cause::Overloaded { policy, .. } => {
                let definition = &self.active.policies[*policy].definition;
                let (title, detail) = (definition.effective_title(), definition.effective_detail());
                return Problem {
                    problem_type: REDUCED_CAPACITY,
                    title,
                    detail,
                    violated_policies: vec![self.policy()],
                    ..problem
                };
            }
            Cause::Verdicts { violated, named } => (violated, *named),
        };
        let policy_of = |(charge, _): &(Charge, Outcome)| &self.active.policies[charge.policy];
        let policy = policy_of(&violated[named]);
        problem.violated_policies =
            violated.iter().map(|violated| policy_of(violated).name()).collect();
        problem.scope = &policy.scope;
        if status == StatusCode::BAD_REQUEST {
            return Problem {
                detail: "The request costs more than the policy ever admits at once.",
                ..problem
            };
        }
        Problem {
            problem_type: &self.active.source.settings().problem_type,
            title: policy.definition.effective_title(),
            detail: policy.definition.effective_detail(),
            ..problem
        }
    }

    /// The whole response, for a server that is not axum.
    pub fn into_http(self) -> Response<Bytes> {
        self.respond(None)
    }

    pub(crate) fn respond(self, grpc: Option<Grpc>) -> Response<Bytes> {
        let mut response = Response::new(Bytes::new());
        *response.headers_mut() = HeaderMap::with_capacity(7);
        if let Some(grpc) = grpc {
            grpc.write(response.headers_mut(), &self.problem());
        } else {
            let (content_type, body) = match &*self.active.lasting.body_hook.load() {
                Some(hook) => (hook.content_type.clone(), (hook.body)(&self)),
                None => (PROBLEM_JSON, self.problem().to_json().into()),
            };
            (*response.status_mut(), *response.body_mut()) = (self.status(), body);
            response.headers_mut().insert(CONTENT_TYPE, content_type);
        }
        let headers = response.headers_mut();
        headers.insert(CACHE_CONTROL, const { HeaderValue::from_static("no-store") });
        if let Some(wait) = self.wait() {
            write_retry_after(headers, wait);
        }
        if let (Cause::Verdicts { violated, .. }, StatusCode::TOO_MANY_REQUESTS) =
            (&self.cause, self.status())
        {
            self.active
                .write_headers(headers, violated.iter().map(|(charge, outcome)| (charge, outcome)));
        }
        response.extensions_mut().insert(self);
        response
    }

    fn terms(&self) -> (StatusCode, &str) {
        match &self.cause {
            Cause::Verdicts { violated, named } => {
                let (charge, outcome) = &violated[*named];
                verdict_terms(&self.active.policies[charge.policy], outcome.verdict)
            }
            Cause::Unavailable { .. } => UNAVAILABLE,
            Cause::Forbidden { why, .. } => (StatusCode::FORBIDDEN, why.words().0),
            Cause::Overloaded { policy, .. } => {
                (StatusCode::SERVICE_UNAVAILABLE, &self.active.policies[*policy].reason)
            }
            Cause::Fault(faulted) => fault_terms(&faulted.fault),
        }
    }

    fn seconds(&self) -> Option<u64> {
        self.wait().map(seconds)
    }

    pub(super) fn wait(&self) -> Option<Micros> {
        match &self.cause {
            Cause::Verdicts { violated, named } => wait(violated[*named].1.verdict),
            Cause::Unavailable { .. } => Some(Micros::SECOND),
            Cause::Overloaded { wait, .. } => Some(*wait),
            Cause::Forbidden { .. } | Cause::Fault(_) => None,
        }
    }
}

pub(super) fn verdict_terms(policy: &ActivePolicy, verdict: Verdict) -> (StatusCode, &str) {
    match verdict {
        Verdict::TooLarge => (StatusCode::BAD_REQUEST, "cost-exceeds-limit"),
        _ => (StatusCode::TOO_MANY_REQUESTS, &policy.reason),
    }
}

pub(super) fn fault_terms(fault: &Fault) -> (StatusCode, &'static str) {
    match fault {
        Fault::IdentityMissing(_) => (StatusCode::BAD_REQUEST, "identity-missing"),
        Fault::IdentityAmbiguous(_) => (StatusCode::BAD_REQUEST, "identity-ambiguous"),
        _ => (StatusCode::INTERNAL_SERVER_ERROR, "limiter-misconfigured"),
    }
}

pub(super) fn wait(verdict: Verdict) -> Option<Micros> {
    if let Verdict::Refused { wait } = verdict { Some(wait) } else { None }
}

pub(super) fn seconds(wait: Micros) -> u64 {
    wait.ceil_seconds().max(1)
}

impl fmt::Debug for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut refusal = f.debug_tuple("Refusal");
        if let Cause::Fault(faulted) = &self.cause {
            refusal.field(&faulted.fault.to_string());
        }
        refusal.field(&self.problem()).finish()
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "refused by policy \"{}\": {}", self.policy(), self.reason())?;
        if let Cause::Fault(faulted) = &self.cause {
            write!(f, "; {}", faulted.fault)?;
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
        let response = refusal.respond(Some(Grpc::default()));
        Self::from_header_map(response.headers()).unwrap_or_else(|| Self::internal("refused"))
    }
}
