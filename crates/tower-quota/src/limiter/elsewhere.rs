//! For a service that decides requests which another process answers.

use http::{HeaderMap, Response};
use tower_quota_wire::REQUESTS;

use super::Permit;

impl Permit {
    /// The headers for the response, as of now. [`finish`](Self::finish) adds them as of the final price.
    pub fn headers(&self) -> HeaderMap {
        let mut response = Response::new(());
        self.write_headers(&mut response);
        response.into_parts().0.headers
    }

    /// Whether it can matter how and when the request ends: one of its policies counts requests in flight, or has
    /// `count_statuses`, `meter` or a unit of its own.
    pub fn needs_ending(&self) -> bool {
        let (state, extras) = (&self.state, self.extras.as_deref());
        let needs = |index: usize| {
            let policy = &state.compiled.policies[index];
            policy.unit != REQUESTS || policy.goes_by_status() || policy.definition.is_metered()
        };
        state.selection.asked().any(|charge| needs(charge.policy))
            || !state.arrivals.is_empty()
            || extras.and_then(|extras| extras.further.as_ref()).is_some_and(Self::needs_ending)
    }

    /// Ends the request as one whose client has gone. Unlike a drop, it tells adaptive policies that the work was wasted.
    pub fn hang_up(mut self) {
        if let Some(extras) = &mut self.extras {
            extras.seats.clear();
        }
    }
}
