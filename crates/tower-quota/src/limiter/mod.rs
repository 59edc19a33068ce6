//! The path of every request: select its charges, admit all or none, and hand out a permit that
//! settles them.

mod abandoned;
mod acquire;
mod admit;
mod checks;
mod client_address;
mod close;
mod compiled;
mod elsewhere;
mod error;
mod explain;
mod grpc;
mod in_force;
mod layers;
mod observed;
mod per_key;
mod permit;
mod refund_queue;
mod reload;
mod running;
mod seams;
mod sent;
mod settle;
mod socket;
mod state;
mod under_orders;
mod upload;
#[cfg(feature = "watch")]
mod watch;
mod with_token;

use std::any::Any;
use std::fmt;
use std::sync::{Arc, Mutex, Weak};

use bytes::Bytes;
use http::{HeaderName, HeaderValue};
use tower_quota_core::{Clock, MemoryStore, Store, SystemClock, Tiered};

pub(crate) use self::admit::Decided;
pub use self::client_address::ClientAddress;
pub(crate) use self::compiled::Compiled;
use self::compiled::Shared;
pub use self::error::LimiterError;
use self::in_force::InForce;
use self::layers::Layers;
pub use self::permit::Permit;
use self::reload::Named;
pub(crate) use self::reload::Subset;
pub(crate) use self::running::PendingOutcomes;
pub use self::socket::SocketPermit;
pub(crate) use self::state::Asker;
pub(crate) use self::upload::Upload;
#[cfg(feature = "watch")]
pub use self::watch::Watch;
use crate::events::{Event, EventHook};
use crate::policies::Policies;
use crate::response::{BodyHook, Refusal};

/// A handle to the policies and their spending. Clones are cheap and share both.
///
/// Get one from [`RateLimitLayer::limiter`](crate::RateLimitLayer::limiter), or build one with a
/// clock or a store of your own and give it to
/// [`RateLimitLayer::from`](crate::RateLimitLayer#impl-From<Limiter>-for-RateLimitLayer).
#[derive(Clone)]
pub struct Limiter(Arc<Reloadable>);

struct Reloadable {
    in_force: InForce,
    shared: Arc<Shared>,
    /// The lock also puts reloads in order.
    named: Mutex<Named>,
    layers: Layers,
}

/// Makes a [`Limiter`] with a clock, a store or a hook of your own.
#[derive(Debug)]
#[must_use]
pub struct LimiterBuilder {
    policies: Policies,
    clock: Option<Arc<dyn Clock>>,
    store: Option<Arc<dyn Store>>,
    may_be_remote: bool,
    event_hook: Option<EventHook>,
}

impl LimiterBuilder {
    /// The time of the memory store and of queues; the system's by default.
    pub fn clock(self, clock: impl Clock) -> Self {
        Self { clock: Some(Arc::new(clock)), ..self }
    }

    /// Keeps all spending in `store`, in place of the one that the policies name.
    pub fn store(self, store: impl Store) -> Self {
        // Any other store may wrap a remote one.
        let may_be_remote = !(&store as &dyn Any).is::<MemoryStore>();
        Self { store: Some(Arc::new(store)), may_be_remote, ..self }
    }

    /// Calls `hook` with each [`Event`], in order, on a thread of its own, so it may block. It can
    /// also use `tokio::spawn`.
    ///
    /// - Events go by the limit's counter and its current window, not by the ledger. Each fires once across the fleet
    ///   while the store is reachable; see [`Event::id`].
    /// - A charge that may still be settled for less counts toward a threshold only at its final price. That is one
    ///   with a cost above 1, in a unit of your own, under `count_statuses`, or from [`Limiter::check`].
    /// - While 10,000 events wait for the hook, a threshold is put off until the caller's next request, and a block is
    ///   only logged.
    /// - [`Limiter::flush`] and dropping the last handle to the limiter wait up to five seconds for the events that are
    ///   queued. Call `flush` before `main` returns if the limiter is in a `static`, if the hook needs the runtime, or
    ///   with Redis. There an event first needs a round trip, without which it is put off until the caller's next request.
    pub fn on_event(self, hook: impl FnMut(Event) + Send + 'static) -> Self {
        Self { event_hook: Some(EventHook::start(hook)), ..self }
    }

    /// Makes the limiter. This needs no runtime.
    pub fn build(self) -> Limiter {
        let clock = self.clock.unwrap_or_else(|| Arc::new(SystemClock::new()));
        let settings = self.policies.settings();
        let store = self.store.unwrap_or_else(|| self.policies.storage.store(settings, &clock));
        let store = Tiered::around(store, Arc::clone(&clock));
        let shared = Arc::new(Shared::new(store, self.may_be_remote, clock, self.event_hook));
        shared.telemetry.in_force(settings);
        let compiled = Compiled::new(self.policies, <_>::default(), Arc::clone(&shared));

        // This also connects to a remote store, so that the first request need not wait for that.
        if tokio::runtime::Handle::try_current().is_ok() {
            drop(shared.records.load_orders());
        }
        Limiter::around(Arc::new(compiled))
    }
}

impl Limiter {
    /// A limiter with the store that `policies` name, on the system's clock.
    pub fn new(policies: Policies) -> Self {
        Self::builder(policies).build()
    }

    /// Starts a limiter with a clock, a store or a hook of your own.
    pub fn builder(policies: Policies) -> LimiterBuilder {
        let may_be_remote = policies.settings().has_redis();
        LimiterBuilder { policies, clock: None, store: None, may_be_remote, event_hook: None }
    }

    fn around(compiled: Arc<Compiled>) -> Self {
        let (shared, in_force) = (Arc::clone(&compiled.shared), InForce::new(compiled));
        let limiter = Arc::new(Reloadable {
            in_force,
            shared,
            named: Mutex::default(),
            layers: Layers::default(),
        });
        limiter.shared.limiter.get_or_init(|| Arc::downgrade(&limiter));
        Self(limiter)
    }

    /// The limiter that made `compiled`. If every handle to it is gone, nobody can reload it, so a new one does as well.
    fn of(compiled: &Arc<Compiled>) -> Self {
        let known = compiled.shared.limiter.get().and_then(Weak::upgrade);
        known.map_or_else(|| Self::around(Arc::clone(compiled)), Self)
    }

    /// The policies in force.
    pub fn policies(&self) -> Policies {
        self.compiled().source.clone()
    }

    /// Completes once all that has been spent, refunded, blocked or metered so far is in Redis or in the file,
    /// and the hook has had the events that were queued.
    ///
    /// A normal exit saves spending and usage by itself, when the tokio runtime shuts down. `std::process::exit` and a
    /// signal that is not handled skip that. Call this before such an exit, for the last
    /// [events](LimiterBuilder::on_event), or to know the result.
    ///
    /// It fails if the file cannot be written, or after two seconds in which Redis has taken
    /// nothing, or if the hook needs over five seconds. The work is then still kept and tried again.
    pub async fn flush(&self) -> Result<(), LimiterError> {
        let shared = &self.0.shared;
        let counters = shared.store.flush();
        let saved = shared.bookkeeper.flush().await.and(counters.await);
        let delivered = shared.delivery.flush().await.map_err(LimiterError::HookTooSlow);
        saved.map_err(LimiterError::from).and(delivered)
    }

    /// Completes once the store has answered, as for a health check.
    pub async fn ping(&self) -> Result<(), LimiterError> {
        // No order has such an id, so the answer is small.
        Ok(self.0.shared.records.read(&[0; 24]).await.map(drop)?)
    }

    /// The response headers that a browser's script can read only if they are exposed, for
    /// `CorsLayer::expose_headers`. They follow the `headers` setting as it is now.
    pub fn exposed_headers(&self) -> Vec<HeaderName> {
        self.compiled().source.dialects().exposed_fields()
    }

    pub(crate) fn set_body_hook(
        &self,
        content_type: HeaderValue,
        body: impl Fn(&Refusal) -> Bytes + Send + Sync + 'static,
    ) {
        self.0.shared.body_hook.set(BodyHook { content_type, body: Box::new(body) });
    }

    pub(crate) fn compiled(&self) -> Arc<Compiled> {
        self.0.in_force.compiled()
    }
}

impl fmt::Debug for Limiter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let compiled = self.compiled();
        let names: Vec<_> = compiled.policies.iter().map(|policy| policy.name()).collect();
        f.debug_struct("Limiter")
            .field("policies", &names)
            .field("store", &self.0.shared.store)
            .finish()
    }
}
