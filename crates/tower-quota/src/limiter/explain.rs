//! What a request would be charged, without charging it.

use http::Request;

use super::Limiter;
use crate::matching::{Explanation, Head, Skip};

impl Limiter {
    /// What each policy, in file order, would charge `request`, or why it would not. This spends
    /// nothing and does not ask the store.
    pub fn explain<B>(&self, request: &Request<B>) -> Vec<Result<Explanation, Skip>> {
        let (compiled, head) = (self.switched(), Head::from_app(request));
        compiled.matcher.explain(head.with_claims(compiled.claims(&head).as_ref()))
    }
}
