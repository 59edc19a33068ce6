//! How the bytes of a response are counted, for `count_bytes`.

use std::any::{Any, TypeId};

use http::header::CONTENT_LENGTH;
use http::{Response, StatusCode};
use tower_quota_core::Cost;
use tower_quota_wire::CONTENT_BYTES;

use super::permit::Permit;
use crate::matching::MethodKind;

/// Up to this length, a body is written before its client can leave.
const SMALL: u64 = 64 << 10;

#[derive(Clone, Copy)]
pub(super) enum Sent {
    Uncounted,
    /// The head settles it.
    Known(u64),
    /// It is counted as it goes. A length that is declared is paid for ahead.
    Streamed(Option<u64>),
}

impl Permit {
    pub(super) fn sent_with<B: 'static>(&self, response: &Response<B>) -> Sent {
        let (policies, selection) = (&self.state.compiled.policies, &self.state.selection);
        if !selection.asked().any(|charge| policies[charge.policy].counts_response_bytes()) {
            return Sent::Uncounted;
        }
        let own = response.extensions().get::<Cost>();
        let has_no_body = selection.method == MethodKind::Head
            || response.status().is_informational()
            || [StatusCode::NO_CONTENT, StatusCode::NOT_MODIFIED].contains(&response.status());
        match declared_length(response) {
            _ if own.is_some_and(|cost| cost.get(CONTENT_BYTES).is_some()) => Sent::Uncounted,
            _ if has_no_body => Sent::Known(0),
            // With no body here, another process sends it.
            Some(length) if length <= SMALL || TypeId::of::<B>() == TypeId::of::<()>() => {
                Sent::Known(length)
            }
            length => Sent::Streamed(length),
        }
    }
}

/// A server sets `Content-Length` only after every layer has run, so the usual bodies are asked too.
fn declared_length<B: 'static>(response: &Response<B>) -> Option<u64> {
    let body: &dyn Any = response.body();
    #[cfg(feature = "axum")]
    if let Some(body) = body.downcast_ref::<axum::body::Body>()
        && let Some(length) = http_body::Body::size_hint(body).exact()
    {
        return Some(length);
    }
    let text = body.downcast_ref::<String>().map(|text| text.len() as u64);
    text.or_else(|| response.headers().get(CONTENT_LENGTH)?.to_str().ok()?.parse().ok())
}
