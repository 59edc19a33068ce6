//! A request that becomes a socket: it keeps its slots, pays for each message, and learns of a ban.

use std::fmt;
use std::sync::{Arc, Mutex, Weak};

use http::{Request, StatusCode};
use tower_quota_core::Micros;

use super::compiled::Compiled;
use super::permit::{Permit, Stage};
use super::state::{Announced, Asker, RequestState, Unannounced};
use super::{Limiter, Subset};
use crate::lock;
use crate::matching::{Caller, Head, MethodKind, OwnedHead};
use crate::response::Refusal;

/// How often an idle socket looks for a ban.
const BAN_POLL: Micros = Micros::SECOND;

/// Permits that have nothing open but slots.
pub(super) type Slots = Mutex<Vec<Permit>>;

/// Keeps a request's concurrency slots until its last clone is dropped, and charges messages to the request's caller.
///
/// With the `axum` feature it is an extractor. Move it into the task that serves the WebSocket. `&socket` is also a
/// [`Caller`], for [`Limiter::acquire`] and its kin.
#[derive(Clone)]
pub struct SocketPermit {
    request: Arc<OwnedHead>,
    /// Those around the handler, the nearest first.
    layers: Arc<[Layer]>,
    _slots: Arc<Slots>,
}

struct Layer {
    limiter: Limiter,
    only: Option<Arc<Subset>>,
    /// The version of the policies that admitted the request.
    admitted_by: Weak<Compiled>,
}

impl SocketPermit {
    /// For a server that is not axum. `None` if no [`RateLimitLayer`](crate::RateLimitLayer) has admitted the request.
    pub fn of<B>(request: &Request<B>) -> Option<Self> {
        Self::new(&Head::of(request))
    }

    fn new(head: &Head<'_>) -> Option<Self> {
        let nearest = head.extensions.get::<Announced>()?;
        let slots = nearest.socket().unwrap_or_default();
        let (mut layers, mut claims) = (Vec::new(), None);
        for state in std::iter::once(&**nearest).chain(nearest.outers()) {
            state.reports().socket = Some(Arc::downgrade(&slots));
            claims = claims.or_else(|| state.compiled.claims(head));
            layers.push(Layer {
                limiter: Limiter::of(&state.compiled),
                only: state.only.clone(),
                admitted_by: Arc::downgrade(&**state.compiled),
            });
        }
        let mut request = OwnedHead::new(&head.with_claims(claims.as_ref()));
        // The socket must not keep an old version of the policies alive for longer than its slots do.
        request.extensions_mut().remove::<Announced>();
        Some(Self { request: Arc::new(request), layers: layers.into(), _slots: slots })
    }

    /// Spends the `cost` of `policy` for one message. The key, the plan and the caller's own limit are those of the
    /// request. A message has no path or method, so only `when` and the exemptions by caller can keep the policy from it.
    ///
    /// The refusal is a 403 once the caller is [banned](Self::banned).
    pub async fn check(&self, policy: &str) -> Result<Permit, Refusal> {
        self.check_as(policy, self.into()).await
    }

    /// As [`check`](Self::check), at another price.
    pub async fn spend(&self, policy: &str, cost: u64) -> Result<Permit, Refusal> {
        self.check_as(policy, Caller::from(self).cost(cost)).await
    }

    async fn check_as(&self, policy: &str, caller: Caller) -> Result<Permit, Refusal> {
        if let Some(ban) = self.ban().await {
            return Err(ban);
        }
        let mut limiters = self.layers.iter().map(|layer| &layer.limiter);
        let own = limiters.find(|limiter| {
            self.layers.len() == 1 || limiter.compiled().matcher.find(policy).is_ok()
        });
        own.unwrap_or(self.limiter()).check(policy, caller).await
    }

    /// Completes within about a second of when the caller is banned or blocked: everywhere, or under a policy that
    /// applies to the request. It can be dropped at any point, as by `select!`.
    pub async fn banned(&self) -> Refusal {
        let clock = &self.limiter().0.shared.clock;
        loop {
            if let Some(ban) = self.ban().await {
                return ban;
            }
            clock.sleep_until(clock.now().monotonic + BAN_POLL).await;
        }
    }

    /// The limiter of the nearest layer.
    pub fn limiter(&self) -> &Limiter {
        &self.layers[0].limiter
    }

    async fn ban(&self) -> Option<Refusal> {
        for Layer { limiter, only, admitted_by } in self.layers.iter() {
            let state = RequestState::new(limiter, None, Asker::Handler);
            let is_unchanged = std::ptr::eq(admitted_by.as_ptr(), Arc::as_ptr(&**state.compiled));
            if (state.may_be_adjusted() || !is_unchanged)
                && let Some(ban) =
                    Box::pin(limiter.ban_of(state, only.as_deref(), &self.request)).await
            {
                return Some(ban);
            }
        }
        None
    }
}

impl Limiter {
    /// The 403 that `request` would get now.
    async fn ban_of(
        &self,
        mut state: Unannounced,
        only: Option<&Subset>,
        request: &OwnedHead,
    ) -> Option<Refusal> {
        self.follow_switches(&mut state);
        let mut accounts = state.compiled.matcher.accounts_of(&request.head());
        accounts.retain(|account| {
            only.is_none_or(|only| only.has(&state.compiled.policies[account.charge.policy]))
        });
        state.selection.charges.extend(accounts.iter().map(|account| account.charge));
        if state.awaits_orders() {
            state.load_orders().await;
        }
        if let Some(banned) = state.banned_everywhere(&request.head()) {
            return Some(state.compiled.responder.banned_everywhere(banned));
        }
        accounts
            .iter()
            .find_map(|account| state.refusal_if_forbidden(&account.charge, account.allowance))
    }
}

impl RequestState {
    fn socket(&self) -> Option<Arc<Slots>> {
        self.reports().socket.as_ref()?.upgrade()
    }
}

impl Permit {
    /// If the handler has a [`SocketPermit`], this permit's slots are that one's from now on.
    pub(super) fn hand_slots_to_socket(&mut self) {
        let has_further = self.extras.as_ref().is_some_and(|extras| extras.further.is_some());
        if (has_further || self.held_slot().is_some())
            && let Some(slots) = self.state.socket()
        {
            self.hand_slots_to(&slots);
        }
    }

    fn hand_slots_to(&mut self, slots: &Slots) {
        if let Some(further) = self.further() {
            further.hand_slots_to(slots);
        }
        let charges = self.state.selection.charges.iter();
        let outcomes = charges.zip(&mut self.outcomes).map(|(charge, outcome)| {
            let mut kept = *outcome;
            kept.receipt = outcome.receipt.take_if(|_| charge.is_slot());
            kept
        });
        let mut kept = Self::new(self.state.clone(), outcomes.collect());
        kept.stage = Stage::Priced;
        lock(slots).push(kept);
    }

    /// The name of a policy under which it has a slot.
    fn held_slot(&self) -> Option<&str> {
        let held = self
            .decided()
            .find(|(_, charge, outcome)| charge.is_slot() && outcome.receipt.is_some());
        held.map(|(policy, ..)| policy.name())
    }

    pub(super) fn warn_of_slots_left_behind(&self, status: StatusCode) {
        let is_tunnel = self.state.selection.method == MethodKind::Connect && status.is_success();
        if (status == StatusCode::SWITCHING_PROTOCOLS || is_tunnel)
            && !self.state.in_handler
            && let Some(policy) = self.held_slot()
            && self.state.socket().is_none()
            && self.state.compiled.matcher.first_warning("upgrade", policy)
        {
            tracing::warn!(
                target: "tower_quota",
                policy,
                "a connection was upgraded and its slot freed, so the policy does not limit open sockets; take a \
                 `SocketPermit` in the handler, and move it into the task that serves the socket"
            );
        }
    }
}

impl From<&SocketPermit> for Caller {
    fn from(socket: &SocketPermit) -> Self {
        Self::of_request(Arc::clone(&socket.request))
    }
}

impl fmt::Debug for SocketPermit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SocketPermit").finish_non_exhaustive()
    }
}

#[cfg(feature = "axum")]
impl<S: Sync> axum::extract::FromRequestParts<S> for SocketPermit {
    type Rejection = StatusCode;

    async fn from_request_parts(
        parts: &mut http::request::Parts,
        _: &S,
    ) -> Result<Self, StatusCode> {
        Self::new(&Head::of_parts(parts))
            .ok_or_else(|| super::client_address::no_layer("SocketPermit"))
    }
}
