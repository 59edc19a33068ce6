//! The requests that a `blocked` policy refuses. They never reach the store, where all others are counted.

use std::sync::Arc;

use http::Request;
use tower_quota::store::{Charge, Counters};
use tower_quota::{Limit, Limiter, MemoryStore, Settings, Skip, Store};

use crate::{Error, load};

pub(super) struct Blocked {
    /// The same policies with a limit in place of `blocked`, so that they say whose key a request has.
    pub(super) unblocked: Limiter,
    policies: Vec<usize>,
    hasher: Arc<dyn Counters>,
}

impl Blocked {
    /// `None` if no policy is blocked.
    pub(super) fn new(settings: &Settings) -> Result<Option<Self>, Error> {
        let (mut settings, mut policies) = (settings.clone(), Vec::new());
        for (index, policy) in settings.policies.iter_mut().enumerate() {
            if policy.limit.is_blocked() {
                let like_its_plans = policy.limits().next();
                policy.limit = like_its_plans.unwrap_or(Limit::per_second(1)?);
                policies.push(index);
            }
        }
        if policies.is_empty() {
            return Ok(None);
        }
        let (unblocked, hasher) =
            (load::in_memory(settings)?.build(), MemoryStore::new().open(&[]));
        Ok(Some(Self { unblocked, policies, hasher }))
    }

    /// A charge for each blocked policy that refuses the request.
    pub(super) fn charges(&self, limiter: &Limiter, request: &Request<()>) -> Vec<Charge> {
        let mut found = limiter.explain(request);
        let blocking: Vec<_> = self
            .policies
            .iter()
            .filter(|&&index| matches!(found[index], Err(Skip::Blocked)))
            .collect();
        if !blocking.is_empty() {
            found = self.unblocked.explain(request);
        }
        let charge = |&index: &usize| {
            let found = found[index].as_ref().ok()?;
            Some(Charge::new(index, self.hasher.hash(&found.key), found.limit, 0))
        };
        blocking.into_iter().filter_map(charge).collect()
    }
}
