//! What a request would be charged, without charging it.

use http::Request;

use super::Limiter;
use crate::matching::{Explanation, Head, Skip};

impl Limiter {
    /// What each policy, in file order, would charge `request`, or why it would not. This spends
    /// nothing and does not ask the store.
    pub fn explain<B>(&self, request: &Request<B>) -> Vec<Result<Explanation, Skip>> {
        self.switched().matcher.explain(Head::from_app(request))
    }
}
