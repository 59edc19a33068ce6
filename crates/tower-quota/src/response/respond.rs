//! The response that a refusal becomes.

use bytes::Bytes;
use http::header::{CACHE_CONTROL, CONTENT_TYPE};
use http::{Extensions, HeaderMap, Response, StatusCode};
use tower_quota_core::Verdict;
use tower_quota_wire::{Grpc, PROBLEM_JSON};

use super::BodyHook;
use super::cause::{Cause, ending, wait};
use super::headers::{NO_STORE, write_retry_after};
use super::ready::ReadyRefusal;
use super::refusal::{Details, Refusal};

impl Refusal {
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

    /// Writes any refusal, with no ready-made headers.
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

    /// The parts that it shares with each refusal by the same policies, which the first of those makes. `None` if it
    /// has no wait, or if its policy has no room for another set.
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
}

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
