use http::Request;
use tower_quota_core::{KeyPart, Limit};

use super::handle::Limiter;
use super::select::{KeyValue, Selection};
use super::skip::Skip;
use crate::request::View;

/// What one policy would charge a request.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Explanation {
    /// The value of each part of the key but `global`.
    pub key: Vec<KeyPart<'static>>,
    /// The caller's limit.
    pub limit: Limit,
    /// The request's price.
    pub cost: u64,
}

impl Limiter {
    /// What each policy, in file order, would charge `request`, or why it would not. This spends
    /// nothing and does not ask the store.
    pub fn explain<B>(&self, request: &Request<B>) -> Vec<Result<Explanation, Skip>> {
        let snapshot = self.snapshot();
        let view = View::new(request, &snapshot.finder);
        let selection = Selection::new(&snapshot, &view);
        let explain = |compiled| {
            let mut key = KeyValue::new();
            selection.matches(compiled)?;
            selection.key(compiled, &mut key)?;
            let limit = selection.limit(compiled, &key)?;
            let key = key.into_iter().map(KeyPart::into_owned).collect();
            Ok(Explanation { key, limit, cost: selection.cost(compiled) })
        };
        snapshot.policies.iter().map(explain).collect()
    }
}
