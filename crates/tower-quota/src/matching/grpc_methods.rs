//! Which gRPC methods exist. A router sends all of a service's paths to it, made-up ones too, so
//! a method becomes a route of its own only once it has answered.

use std::collections::HashSet;
use std::sync::Arc;

use arc_swap::ArcSwap;
use tower_quota_core::Charge;

use super::selection::Account;

/// Bounds the keys that a service which answers every path can mint.
const MAX_METHODS: usize = 4096;
const MAX_LENGTH: usize = 512;

#[derive(Debug, Default)]
pub(crate) struct GrpcMethods(ArcSwap<HashSet<Arc<str>>>);

/// A call that was charged to its service's shared route.
pub(crate) struct UnconfirmedGrpcMethod {
    methods: Arc<GrpcMethods>,
    path: Arc<str>,
    /// Its accounts as they would be if the method exists.
    pub(crate) accounts: Vec<Account>,
}

impl GrpcMethods {
    pub(super) fn contains(&self, path: &str) -> bool {
        self.0.load().contains(path)
    }

    pub(super) fn has_room(&self) -> bool {
        self.0.load().len() < MAX_METHODS
    }
}

impl UnconfirmedGrpcMethod {
    pub(super) fn new(methods: &Arc<GrpcMethods>, path: &str, accounts: Vec<Account>) -> Self {
        Self { methods: Arc::clone(methods), path: path.into(), accounts }
    }

    /// Notes that the method has answered. Returns whether it is now known.
    pub(crate) fn confirm(&self) -> bool {
        let Self { methods, path, .. } = self;
        if !methods.contains(path) && methods.has_room() && path.len() <= MAX_LENGTH {
            methods.0.rcu(|known| known.iter().chain([path]).cloned().collect::<HashSet<_>>());
        }
        methods.contains(path)
    }

    /// The charge to make in place of `charge`, if the method's own key is another.
    pub(crate) fn moved(&self, charge: &Charge) -> Option<Charge> {
        let mut own =
            self.accounts.iter().filter(|account| account.is_charged).map(|account| account.charge);
        own.find(|own| own.policy == charge.policy && own.key != charge.key)
    }
}
