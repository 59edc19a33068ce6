//! Which gRPC methods exist. A router sends all of a service's paths to it, made-up ones too, so
//! a method becomes a route of its own only once it has answered.

use std::collections::HashSet;
use std::sync::Arc;

use arc_swap::ArcSwap;
use tower_quota_core::Charge;

use super::account::Account;
use super::active::ActivePolicies;
use super::facts::RequestFacts;

/// Bounds the keys that a service which answers every path can mint.
const MAX_METHODS: usize = 4096;
const MAX_LENGTH: usize = 512;

#[derive(Debug, Default)]
pub(super) struct GrpcMethods(ArcSwap<HashSet<Arc<str>>>);

/// A call that was charged to its service's shared route.
pub(super) struct Unproven {
    path: Arc<str>,
    /// Its charges as they would be if the method exists.
    charges: Vec<Charge>,
    /// The same for its accounts in the ledger.
    pub(super) accounts: Vec<Account>,
}

impl GrpcMethods {
    pub(super) fn contains(&self, path: &str) -> bool {
        self.0.load().contains(path)
    }

    pub(super) fn has_room(&self) -> bool {
        self.0.load().len() < MAX_METHODS
    }
}

impl Unproven {
    #[inline]
    pub(super) fn of(
        active: &ActivePolicies,
        facts: &RequestFacts<'_>,
        charges: &[Charge],
    ) -> Option<Box<Self>> {
        facts.unproven.get().then(|| {
            facts.assume_proven.set(true);
            let proven =
                |charge: &Charge| active.charge(facts, &active.policies[charge.policy], &[]).ok();
            let charges = charges.iter().filter_map(proven).collect();
            let listing = active.policies.iter().filter(|policy| policy.book.is_some());
            let accounts =
                listing.filter_map(|policy| active.account(facts, policy).ok()).collect();
            Box::new(Self { path: facts.request.path().sent.into(), charges, accounts })
        })
    }

    /// Notes that the method has answered. Returns whether it is now known.
    pub(super) fn learn(&self, active: &ActivePolicies) -> bool {
        let (methods, path) = (&active.lasting.grpc_methods, &self.path);
        if !methods.contains(path) && methods.has_room() && path.len() <= MAX_LENGTH {
            methods.0.rcu(|known| known.iter().chain([path]).cloned().collect::<HashSet<_>>());
        }
        methods.contains(path)
    }

    /// The charge to make in place of `charge`, if the method's own key is another.
    pub(super) fn moved(&self, charge: &Charge) -> Option<Charge> {
        self.charges
            .iter()
            .find(|own| own.policy == charge.policy && own.key != charge.key)
            .copied()
    }
}
