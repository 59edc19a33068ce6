//! How the bytes of a response are counted, for `count_bytes`.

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
    pub(super) fn sent_with<B>(
        &self,
        response: &Response<B>,
        length: fn(&B) -> Option<u64>,
    ) -> Sent {
        let (policies, selection) = (&self.state.compiled.policies, &self.state.selection);
        if !selection.asked().any(|charge| policies[charge.policy].counts_response_bytes()) {
            return Sent::Uncounted;
        }
        let own = response.extensions().get::<Cost>();
        let has_no_body = selection.method == MethodKind::Head
            || response.status().is_informational()
            || [StatusCode::NO_CONTENT, StatusCode::NOT_MODIFIED].contains(&response.status());
        let declared = || response.headers().get(CONTENT_LENGTH)?.to_str().ok()?.parse().ok();
        match length(response.body()).or_else(declared) {
            _ if own.is_some_and(|cost| cost.get(CONTENT_BYTES).is_some()) => Sent::Uncounted,
            _ if has_no_body => Sent::Known(0),
            // With no body here, another process sends it.
            Some(length) if length <= SMALL || size_of::<B>() == 0 => Sent::Known(length),
            length => Sent::Streamed(length),
        }
    }
}
