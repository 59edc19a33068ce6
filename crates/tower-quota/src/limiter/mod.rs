//! The path of every request: select its charges, admit all or none, and hand out a permit that
//! settles them.

mod abandoned;
mod account;
mod active;
mod active_policy;
mod admit;
mod background;
mod caller;
mod checks;
mod conditions;
mod error;
mod event_hook;
mod events;
mod explain;
mod facts;
mod grpc_methods;
mod headers;
mod key_locks;
mod known_caller;
mod label;
mod metering;
mod nested;
mod order_effect;
mod orders;
mod overload;
mod pages;
mod permit;
mod processor;
mod recent;
mod refusal;
mod running;
mod select;
mod shadow;
mod shedder;
mod skip;
mod support;
mod telemetry;
mod usage;
#[cfg(feature = "watch")]
mod watch;

use std::fmt;
use std::sync::{Arc, Mutex, Weak};

use arc_swap::{ArcSwap, ArcSwapOption};
use bytes::Bytes;
use http::{HeaderName, HeaderValue};
use tower_quota_core::{Clock, MemoryRecords, Records, Store, SystemClock, Tiered};

use self::active::ActivePolicies;
pub(crate) use self::admit::Decided;
use self::background::Background;
pub use self::caller::Caller;
pub use self::error::{LimiterError, NoSuchPolicy};
use self::event_hook::EventHook;
pub use self::events::{Event, EventKind};
pub use self::explain::Explanation;
use self::grpc_methods::GrpcMethods;
use self::key_locks::KeyLocks;
pub use self::label::Label;
pub(crate) use self::nested::Asker;
pub use self::orders::{Order, OrderKind};
pub use self::pages::{Cursor, DailyUsage, Page};
pub(crate) use self::permit::PendingOutcomes;
pub use self::permit::Permit;
use self::refusal::BodyHook;
pub use self::refusal::Refusal;
use self::shedder::Shedders;
pub use self::skip::{Fault, Skip};
pub use self::usage::Usage;
#[cfg(feature = "watch")]
pub use self::watch::Watch;
use crate::lock;
use crate::policy::{Key, Policies};
use crate::usage::Bookkeeper;

/// A handle to the policies and their spending. Clones are cheap and share both.
///
/// Get one from [`RateLimitLayer::limiter`](crate::RateLimitLayer::limiter), or build one with a
/// clock or a store of your own and give it to
/// [`RateLimitLayer::from`](crate::RateLimitLayer#impl-From<Limiter>-for-RateLimitLayer).
#[derive(Clone)]
pub struct Limiter(Arc<Reloadable>);

struct Reloadable {
    active: ArcSwap<ActivePolicies>,
    /// The names that `only` layers use. The lock also puts reloads in order.
    subsets: Mutex<Vec<Weak<[String]>>>,
}

/// What stays the same through a limiter's reloads.
struct Lasting {
    bookkeeper: Bookkeeper,
    store: Arc<dyn Store>,
    records: Arc<dyn Records>,
    clock: Arc<dyn Clock>,
    event_hook: Option<Arc<EventHook>>,
    background: Background,
    acquire_locks: KeyLocks,
    grpc_methods: GrpcMethods,
    shedders: Shedders,
    body_hook: ArcSwapOption<BodyHook>,
}

/// Makes a [`Limiter`] with a clock, a store or a hook of your own.
#[derive(Debug)]
#[must_use]
pub struct LimiterBuilder {
    policies: Policies,
    clock: Option<Arc<dyn Clock>>,
    store: Option<Arc<dyn Store>>,
    event_hook: Option<EventHook>,
}

impl LimiterBuilder {
    /// The time of the memory store and of queues; the system's by default.
    pub fn clock(self, clock: impl Clock) -> Self {
        Self { clock: Some(Arc::new(clock)), ..self }
    }

    /// Keeps all spending in `store`, in place of the one that the policies name.
    pub fn store(self, store: impl Store) -> Self {
        Self { store: Some(Arc::new(store)), ..self }
    }

    /// Calls `hook` with each [`Event`], in order, on a thread of its own, so it may block. It can
    /// also use `tokio::spawn`. [`Limiter::flush`] and dropping the last handle to the limiter wait up to
    /// five seconds for the events that are queued.
    pub fn on_event(self, hook: impl FnMut(Event) + Send + 'static) -> Self {
        Self { event_hook: Some(EventHook::start(hook)), ..self }
    }

    /// Makes the limiter. This needs no runtime.
    pub fn build(self) -> Limiter {
        let clock = self.clock.unwrap_or_else(|| Arc::new(SystemClock::new()));
        let store = self
            .store
            .unwrap_or_else(|| self.policies.storage.store(self.policies.settings(), &clock));
        let store = Tiered::around(store, Arc::clone(&clock));
        let lasting = Lasting {
            bookkeeper: Bookkeeper::new(&*store, Arc::clone(&clock)),
            records: store
                .records()
                .unwrap_or_else(|| Arc::new(MemoryRecords::new(Arc::clone(&clock)))),
            store,
            clock,
            event_hook: self.event_hook.map(Arc::new),
            background: <_>::default(),
            acquire_locks: <_>::default(),
            grpc_methods: <_>::default(),
            shedders: <_>::default(),
            body_hook: <_>::default(),
        };
        let active = ArcSwap::from_pointee(ActivePolicies::new(self.policies, Arc::new(lasting)));
        // A request under `local` policies does not wait for the orders, so they are fetched ahead.
        if active.load().rules.iter().any(|rule| rule.local)
            && tokio::runtime::Handle::try_current().is_ok()
        {
            drop(active.load().lasting.records.load_orders());
        }
        Limiter(Arc::new(Reloadable { active, subsets: Mutex::default() }))
    }
}

impl Limiter {
    /// A limiter with the store that `policies` name, on the system's clock.
    pub fn new(policies: Policies) -> Self {
        Self::builder(policies).build()
    }

    /// Starts a limiter with a clock, a store or a hook of your own.
    pub fn builder(policies: Policies) -> LimiterBuilder {
        LimiterBuilder { policies, clock: None, store: None, event_hook: None }
    }

    /// The policies in force.
    pub fn policies(&self) -> Policies {
        self.active().source.clone()
    }

    /// Replaces the policies. Each request sees the old ones or the new ones, never a mix, and a
    /// policy that keeps its name, algorithm, key and period keeps its spending.
    ///
    /// It fails, changing nothing, if a name that a layer mounts with `only` would be lost, or if
    /// the store file or the connection to Redis would change.
    pub fn reload(&self, policies: Policies) -> Result<(), LimiterError> {
        let mut subsets = lock(&self.0.subsets);
        subsets.retain(|names| names.strong_count() > 0);
        for names in subsets.iter().filter_map(Weak::upgrade) {
            if let Some(lost) = names.iter().find(|name| policies.settings().find(name).is_none()) {
                return Err(LimiterError::PolicyInUse(lost.clone()));
            }
        }
        let old = self.active();
        let (before, after) = (old.source.settings(), policies.settings());
        let is_moved = before.file.path() != after.file.path();
        #[cfg(feature = "redis")]
        let is_moved = is_moved || before.redis != after.redis;
        if is_moved {
            return Err(LimiterError::StoreChanged);
        }
        self.0.active.store(Arc::new(ActivePolicies::new(policies, Arc::clone(&old.lasting))));
        Ok(())
    }

    /// Completes once all that has been spent, refunded, blocked or metered so far is in Redis or in the file,
    /// and the hook has had the events that were queued.
    ///
    /// A normal exit does this by itself. Call it before `std::process::exit`, or to know the
    /// result. It fails if the file cannot be written, or after two seconds in which Redis has taken
    /// nothing, or if the hook needs over five seconds. The work is then still kept and tried again.
    pub async fn flush(&self) -> Result<(), LimiterError> {
        let lasting = Arc::clone(&self.active().lasting);
        let counters = lasting.store.flush();
        let saved = lasting.bookkeeper.flush().await.and(counters.await);
        lasting.background.finish().await;
        let delivered = match &lasting.event_hook {
            Some(hook) => hook.flush().await,
            None => Ok(()),
        };
        saved.map_err(LimiterError::from).and(delivered)
    }

    /// The response headers that a browser's script can read only if they are exposed, for
    /// `CorsLayer::expose_headers`. They follow the `headers` setting as it is now.
    pub fn exposed_headers(&self) -> Vec<HeaderName> {
        self.active().source.dialects().exposed_fields()
    }

    /// Checks the names of a subset, and keeps reloads from dropping them while it lives.
    pub(crate) fn subset(&self, names: Arc<[String]>) -> Result<Arc<[String]>, LimiterError> {
        let mut subsets = lock(&self.0.subsets);
        let active = self.active();
        if names.is_empty() {
            return Err(LimiterError::EmptySubset);
        }
        for name in names.iter() {
            if active.find(name)?.definition.key == [Key::Manual] {
                return Err(LimiterError::ManualInSubset(name.clone()));
            }
        }
        subsets.retain(|names| names.strong_count() > 0);
        subsets.push(Arc::downgrade(&names));
        Ok(names)
    }

    pub(crate) fn set_body_hook(
        &self,
        content_type: HeaderValue,
        body: impl Fn(&Refusal) -> Bytes + Send + Sync + 'static,
    ) {
        let hook = BodyHook { content_type, body: Box::new(body) };
        self.active().lasting.body_hook.store(Some(Arc::new(hook)));
    }

    #[inline]
    fn active(&self) -> Arc<ActivePolicies> {
        self.0.active.load_full()
    }
}

impl fmt::Debug for Limiter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let active = self.active();
        let names: Vec<_> = active.policies.iter().map(|policy| policy.name()).collect();
        f.debug_struct("Limiter")
            .field("policies", &names)
            .field("store", &active.lasting.store)
            .finish()
    }
}
