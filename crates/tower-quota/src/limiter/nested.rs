//! How several layers act as one: each policy is charged once, an inner refusal refunds the outer
//! charges, and the headers are written once.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

use http::Extensions;
use tower_quota_core::overload::Arrival;
use tower_quota_core::{Charge, Outcome};

use super::abandoned::Abandoned;
use super::account::Account;
use super::active::ActivePolicies;
use crate::lock;

/// Who is asking for a decision.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Asker<'a> {
    /// A layer with every policy.
    Layer,
    /// A layer with the policies of these names.
    Only(&'a [String]),
    /// A handler. The layers around it keep their charges whatever is decided.
    Handler,
}

/// One request at one layer. The layer leaves it in the request's extensions for those inside.
pub(super) struct Pass {
    /// Inner layers of the same limiter go on with this version of the policies.
    pub(super) active: Arc<ActivePolicies>,
    pub(super) charges: Vec<Charge>,
    pub(super) accounts: Vec<Account>,
    /// What it asks of adaptive policies, each with its index.
    pub(super) arrivals: Box<[(usize, Arrival)]>,
    /// No handler has run for the request yet.
    pub(super) before_handler: bool,
    /// The client followed a redirect with another method, so an earlier request has already run.
    pub(super) redirected: bool,
    /// The nearest layer outside this one, whichever limiter it belongs to.
    outer: Option<Arc<Pass>>,
    is_only: bool,
    pub(super) in_handler: bool,
    /// This is the first inner request of `outer`, not a retry or a later sub-request.
    is_first: bool,
    has_inner: AtomicBool,
    /// How many attempts have got past this layer and every inner one that they have met so far.
    runs: AtomicU32,
    reports: OnceLock<Box<Mutex<Reports>>>,
}

/// What the layers of one limiter leave with the outermost of them.
#[derive(Default)]
pub(super) struct Reports {
    /// The charges of the inner layers, to write the headers for.
    decided: Vec<(Charge, Outcome)>,
    pub(super) abandoned: Abandoned,
}

impl Pass {
    /// `active` is used unless an outer layer of that limiter has a version of its own.
    #[inline]
    pub(super) fn new(
        active: Arc<ActivePolicies>,
        extensions: Option<&Extensions>,
        asker: Asker<'_>,
    ) -> Self {
        let mut pass = Self {
            active,
            charges: Vec::new(),
            accounts: Vec::new(),
            arrivals: Box::default(),
            before_handler: extensions.is_some(),
            redirected: false,
            outer: extensions.and_then(|extensions| extensions.get().cloned()),
            is_only: matches!(asker, Asker::Only(_)),
            in_handler: asker == Asker::Handler,
            is_first: true,
            has_inner: false.into(),
            runs: 0.into(),
            reports: OnceLock::new(),
        };
        if let Some(outer) = &pass.outer {
            pass.is_first = !outer.has_inner.swap(true, Relaxed);
            match asker {
                Asker::Handler => {
                    pass.outers().for_each(|outer| _ = outer.runs.fetch_add(1, Relaxed))
                }
                // What the outer layer let through has not reached the handler after all.
                _ if pass.is_first => {
                    pass.outers().for_each(|outer| _ = outer.runs.fetch_sub(1, Relaxed))
                }
                _ => {}
            }
            let has_run = pass.outers().any(Self::handler_ran);
            pass.before_handler = !has_run;
            let version = pass
                .outers()
                .find(|outer| pass.shares_limiter(outer))
                .map(|outer| Arc::clone(&outer.active));
            pass.active = version.unwrap_or(pass.active);
        }
        pass
    }

    /// The nearest first.
    #[inline]
    pub(super) fn outers(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(self.outer.as_deref(), |pass| pass.outer.as_deref())
    }

    pub(super) fn shares_limiter(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.active.lasting, &other.active.lasting)
    }

    /// Whether an outer layer's charge under `policy` pays for this request. That of an `only` layer
    /// pays for all that it leads to; that of a full layer, for one request.
    #[inline]
    pub(super) fn is_paid(&self, policy: usize) -> bool {
        let mut is_first = self.is_first;
        self.outers().any(|outer| {
            let pays = (is_first || outer.is_only) && self.shares_limiter(outer);
            is_first &= outer.is_first;
            pays && outer.charges.iter().any(|charge| charge.policy == policy)
        })
    }

    #[inline]
    pub(super) fn start(&self) {
        self.runs.store(1, Relaxed);
        self.outers()
            .filter(|_| !self.in_handler)
            .for_each(|outer| _ = outer.runs.fetch_add(1, Relaxed));
    }

    #[inline]
    pub(super) fn handler_ran(&self) -> bool {
        self.runs.load(Relaxed) > 0
    }

    /// The outermost layer of this limiter, unless that is this one or a handler is asking.
    #[inline]
    fn outermost(&self) -> Option<&Self> {
        self.outers().filter(|outer| !self.in_handler && self.shares_limiter(outer)).last()
    }

    pub(super) fn reports(&self) -> MutexGuard<'_, Reports> {
        lock(self.outermost().unwrap_or(self).reports.get_or_init(Box::default))
    }

    /// Has `write` write the headers for the charges of all layers in file order, if this is the
    /// outermost. An inner layer leaves its own for that one.
    #[inline]
    pub(super) fn report(&self, outcomes: &[Outcome], write: impl FnOnce(&[Charge], &[Outcome])) {
        let is_outermost = self.outermost().is_none();
        if is_outermost && self.reports.get().is_none() {
            return write(&self.charges, outcomes);
        }
        let all = &mut self.reports().decided;
        for (charge, outcome) in self.charges.iter().zip(outcomes) {
            match all.binary_search_by_key(&charge.policy, |(earlier, _)| earlier.policy) {
                Err(place) => all.insert(place, (*charge, *outcome)),
                // The latest standing is that of the last try at an inner layer.
                Ok(place) if !is_outermost => all[place] = (*charge, *outcome),
                Ok(_) => {}
            }
        }
        if is_outermost {
            let (charges, outcomes): (Vec<_>, Vec<_>) = all.drain(..).unzip();
            write(&charges, &outcomes);
        }
    }
}
