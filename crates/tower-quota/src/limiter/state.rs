//! One request at one layer, and how several layers act as one: each policy is charged once, an inner refusal
//! refunds the outer charges, and the headers are written once.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use http::Extensions;
use triomphe::UniqueArc;

use super::abandoned::Abandoned;
use super::compiled::Compiled;
use super::in_force::Handle;
use super::seams::Arrivals;
use super::socket::Slots;
use super::{Limiter, Subset};
use crate::lock;
use crate::matching::Selection;
use crate::response::{Refusal, Shown};

/// Who is asking for a decision.
#[derive(Clone, Copy)]
pub(crate) enum Asker<'a> {
    /// A layer with every policy.
    Layer,
    /// A layer with only these policies.
    Only(&'a Arc<Subset>),
    /// A handler. The layers around it keep their charges whatever is decided.
    Handler,
}

/// A copy, for a request that has to wait before it is matched.
pub(super) enum OwnedAsker {
    Layer,
    Only(Arc<Subset>),
    Handler,
}

impl OwnedAsker {
    pub(super) fn new(asker: Asker<'_>) -> Self {
        match asker {
            Asker::Layer => Self::Layer,
            Asker::Only(subset) => Self::Only(Arc::clone(subset)),
            Asker::Handler => Self::Handler,
        }
    }

    pub(super) fn get(&self) -> Asker<'_> {
        match self {
            Self::Layer => Asker::Layer,
            Self::Only(subset) => Asker::Only(subset),
            Self::Handler => Asker::Handler,
        }
    }
}

/// A request's state while it is filled in, already at the place where it will be shared.
pub(super) type Unannounced = UniqueArc<RequestState>;
pub(super) type Announced = triomphe::Arc<RequestState>;

/// The layer leaves it in the request's extensions for those inside.
pub(super) struct RequestState {
    /// Inner layers of the same limiter go on with this version of the policies.
    pub(super) compiled: Arc<Handle>,
    pub(super) selection: Selection,
    pub(super) arrivals: Arrivals,
    /// No handler has run for the request yet.
    before_handler: bool,
    /// The nearest layer outside this one, whichever limiter it belongs to.
    pub(super) outer: Option<Announced>,
    /// The policies of an `only` layer.
    pub(super) only: Option<Arc<Subset>>,
    /// A handler has asked, through `admit` or `check`, and no layer.
    pub(super) in_handler: bool,
    /// This is the first inner request of `outer`, not a retry or a later sub-request.
    pub(super) is_first: bool,
    has_inner: AtomicBool,
    /// How many attempts have got past this layer and every inner one that they have met so far.
    runs: AtomicU32,
    reports: Mutex<Reports>,
}

/// What the layers of one limiter leave with the outermost of them.
#[derive(Default)]
pub(super) struct Reports {
    /// What the inner layers have for the headers, in file order.
    shown: Vec<Shown>,
    pub(super) abandoned: Option<Box<Abandoned>>,
    /// Where the request's slots go when its response ends.
    pub(super) socket: Option<Weak<Slots>>,
}

impl RequestState {
    /// With no `extensions`, it stands alone, and a handler is taken to have run.
    #[inline(always)]
    pub(super) fn new(
        limiter: &Limiter,
        extensions: Option<&Extensions>,
        asker: Asker<'_>,
    ) -> Unannounced {
        let outer = extensions.and_then(Extensions::get::<Announced>);
        let (compiled, is_first, before_handler) = match outer {
            Some(outer) => outer.enter(limiter, asker),
            None => (limiter.0.in_force.handle(), true, extensions.is_some()),
        };
        let outer = outer.cloned();
        UniqueArc::new(Self {
            compiled,
            selection: Selection::new(),
            arrivals: Arrivals::default(),
            before_handler,
            outer,
            only: if let Asker::Only(subset) = asker { Some(Arc::clone(subset)) } else { None },
            in_handler: matches!(asker, Asker::Handler),
            is_first,
            has_inner: false.into(),
            runs: 0.into(),
            reports: Mutex::default(),
        })
    }

    /// The state for further charges of the same request, which no other layer knows of.
    pub(super) fn beside(&self, selection: Selection) -> Unannounced {
        UniqueArc::new(Self {
            compiled: Arc::clone(&self.compiled),
            selection,
            arrivals: Arrivals::default(),
            outer: None,
            only: self.only.clone(),
            has_inner: false.into(),
            runs: 0.into(),
            reports: Mutex::default(),
            ..*self
        })
    }

    /// Notes an inner request. Returns its version of the policies, whether it is the first, and whether it
    /// comes before any handler.
    fn enter(&self, limiter: &Limiter, asker: Asker<'_>) -> (Arc<Handle>, bool, bool) {
        let layers = || std::iter::once(self).chain(self.outers());
        let (is_first, mut has_run) = (!self.has_inner.swap(true, Relaxed), false);
        for layer in layers() {
            match asker {
                Asker::Handler => _ = layer.runs.fetch_add(1, Relaxed),
                // What the outer layer let through has not reached the handler after all.
                _ if is_first => _ = layer.runs.fetch_sub(1, Relaxed),
                _ => {}
            }
            has_run |= layer.handler_ran();
        }
        let own = layers().find(|layer| Arc::ptr_eq(&layer.compiled.shared, &limiter.0.shared));
        (
            own.map_or_else(|| limiter.0.in_force.handle(), |layer| Arc::clone(&layer.compiled)),
            is_first,
            !has_run,
        )
    }

    pub(super) fn refuse(&self, refusal: Refusal) -> Refusal {
        refusal.before_handler(self.before_handler)
    }

    #[inline]
    pub(super) fn is_nested(&self) -> bool {
        self.outer.is_some()
    }

    /// The nearest first.
    #[inline]
    pub(super) fn outers(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(self.outer.as_deref(), |state| state.outer.as_deref())
    }

    pub(super) fn shares_limiter(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.compiled.shared, &other.compiled.shared)
    }

    /// Whether this layer's charge under `policy`, or an outer one's, pays for an inner request of `compiled`.
    /// That of an `only` layer pays for all that it leads to; that of a full layer, for the first request.
    pub(super) fn has_paid(&self, compiled: &Compiled, policy: usize, is_first: bool) -> bool {
        let pays = (is_first || self.only.is_some())
            && Arc::ptr_eq(&self.compiled.shared, &compiled.shared);
        pays && self.selection.charges.iter().any(|charge| charge.policy == policy)
            || self
                .outer
                .as_ref()
                .is_some_and(|outer| outer.has_paid(compiled, policy, is_first && self.is_first))
    }

    #[inline]
    pub(super) fn start(&self) {
        self.runs.store(1, Relaxed);
        for outer in self.outers().filter(|_| !self.in_handler) {
            outer.runs.fetch_add(1, Relaxed);
        }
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
        lock(&self.outermost().unwrap_or(self).reports)
    }

    /// Whether the request has met other layers, which may have to be [merged](Self::merge) with.
    #[inline]
    pub(super) fn has_other_layers(&self) -> bool {
        self.is_nested() || self.has_inner.load(Relaxed)
    }

    /// Adds this layer's part of the headers to those of the layers inside it. The outermost, which writes
    /// them, gets them all.
    pub(super) fn merge(&self, own: impl Iterator<Item = Shown>) -> Option<Vec<Shown>> {
        let outermost = self.outermost();
        let all = &mut lock(&outermost.unwrap_or(self).reports).shown;
        for shown in own {
            let index =
                all.iter().position(|other| other.policy >= shown.policy).unwrap_or(all.len());
            match all.get_mut(index).filter(|other| other.policy == shown.policy) {
                None => all.insert(index, shown),
                // The latest standing is that of the last try at an inner layer.
                Some(earlier) if outermost.is_some() => *earlier = shown,
                Some(_) => {}
            }
        }
        outermost.is_none().then(|| std::mem::take(all))
    }
}
