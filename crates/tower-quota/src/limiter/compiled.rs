//! One version of the policies, prepared for requests. A request keeps the one that it began
//! with, which is what makes a reload atomic.

use std::sync::{Arc, OnceLock, Weak};

use tower_quota_core::{
    Charge, Clock, Counters, End, MemoryRecords, Micros, Outcome, Receipt, Records, Reply, Store,
};

use crate::config::{Mode, Policy};
use crate::events::{Delivery, EventHook, Events};
use crate::jwt::{KeptKeys, Verifier};
use crate::matching::{GrpcMethods, Matcher, Needs};
use crate::observer::{Observers, OpenObserver};
use crate::orders::{Orders, Switches};
use crate::policies::{ActivePolicy, Policies};
use crate::response::{BodyHookSlot, Responder};
use crate::shedding::{Shedders, Shedding};
use crate::stream::Balance;
use crate::telemetry::Telemetry;
use crate::usage::{Bookkeeper, Books};

use super::Reloadable;
use super::per_key::{KeyLock, PerKey};
use super::refund_queue::RefundQueues;

/// What stays the same through a limiter's reloads.
pub(crate) struct Shared {
    /// It is first so that it is dropped, and delivers what it has, before the store goes.
    pub(super) bookkeeper: Arc<Bookkeeper>,
    pub(super) store: Arc<dyn Store>,
    pub(super) may_be_remote: bool,
    pub(super) records: Arc<dyn Records>,
    pub(crate) clock: Arc<dyn Clock>,
    pub(super) delivery: Arc<Delivery>,
    pub(super) acquire_locks: PerKey<KeyLock>,
    pub(super) balances: PerKey<Balance>,
    /// For a socket, which outlives its request.
    pub(super) limiter: OnceLock<Weak<Reloadable>>,
    pub(super) refund_queues: Arc<RefundQueues>,
    grpc_methods: Arc<GrpcMethods>,
    shedders: Shedders,
    token_keys: KeptKeys,
    pub(super) open_observer: OnceLock<OpenObserver>,
    pub(super) telemetry: Telemetry,
    pub(super) body_hook: Arc<BodyHookSlot>,
}

impl Shared {
    pub(super) fn new(
        store: Arc<dyn Store>,
        may_be_remote: bool,
        clock: Arc<dyn Clock>,
        hook: Option<EventHook>,
    ) -> Self {
        let records =
            store.records().unwrap_or_else(|| Arc::new(MemoryRecords::new(Arc::clone(&clock))));
        Self {
            bookkeeper: Arc::new(Bookkeeper::new(&*records, Arc::clone(&clock))),
            store,
            may_be_remote,
            records,
            clock,
            delivery: Arc::new(Delivery::new(hook)),
            acquire_locks: PerKey::default(),
            balances: PerKey::default(),
            limiter: OnceLock::new(),
            refund_queues: Arc::default(),
            grpc_methods: Arc::default(),
            shedders: Shedders::default(),
            token_keys: KeptKeys::default(),
            open_observer: OnceLock::new(),
            telemetry: Telemetry::new(may_be_remote),
            body_hook: Arc::default(),
        }
    }
}

pub(crate) struct Compiled {
    pub(crate) source: Policies,
    pub(crate) policies: Vec<Arc<ActivePolicy>>,
    /// Some policy can make a request wait.
    pub(super) has_queues: bool,
    /// A reload has dropped a manual policy, which a handler may yet name.
    pub(super) has_dropped_policies: bool,
    pub(crate) matcher: Matcher,
    pub(crate) counters: Arc<dyn Counters>,
    pub(super) responder: Arc<Responder>,
    // The optional parts. Only `seams` calls them during a request.
    pub(crate) orders: Orders,
    pub(crate) books: Books,
    pub(super) events: Arc<Events>,
    pub(crate) shedding: Option<Arc<Shedding>>,
    pub(super) observers: Observers,
    pub(super) verifier: Option<Box<Verifier>>,
    pub(crate) shared: Arc<Shared>,
}

impl Compiled {
    pub(super) fn new(source: Policies, switches: Switches, shared: Arc<Shared>) -> Self {
        let (settings, clock) = (source.settings(), || Arc::clone(&shared.clock));
        let mode = |policy: &Policy| {
            *switches.get(&policy.name.to_ascii_lowercase()).unwrap_or(&policy.mode)
        };
        let rule = |policy: &Policy| {
            let mut rule = policy.rule(settings);
            rule.shadow = mode(policy) != Mode::Enforce;
            rule
        };
        let mut rules: Vec<_> = settings.policies.iter().map(rule).collect();
        let claims = shared.delivery.add_claims(settings, &mut rules);
        let counters = shared.store.open(&rules);
        let activate = |(index, (policy, rule))| {
            Arc::new(ActivePolicy::new(
                index,
                settings,
                mode(policy),
                rule,
                &*counters,
                &shared.telemetry,
            ))
        };
        let policies: Vec<_> =
            settings.policies.iter().zip(rules).enumerate().map(activate).collect();
        let has_queues = policies.iter().any(|policy| policy.rule.max_wait > Micros::ZERO);
        let needs = |policy: &ActivePolicy| Needs {
            accounts: claims[policy.index].is_some() || policy.definition.lists_callers(),
            final_prices: claims[policy.index].is_some(),
            late_refunds: has_queues || shared.may_be_remote && !policy.rule.local,
        };
        let (keeper, delivery) = (&shared.bookkeeper, Arc::clone(&shared.delivery));
        Self {
            has_queues,
            has_dropped_policies: false,
            observers: Observers::default(),
            verifier: Verifier::open(settings, &shared.token_keys, &shared.clock).map(Box::new),
            matcher: Matcher::new(
                settings,
                &policies,
                needs,
                Arc::clone(&counters),
                Arc::clone(&shared.grpc_methods),
            ),
            responder: Arc::new(Responder::new(
                &source,
                &policies,
                clock(),
                Arc::clone(&shared.body_hook),
            )),
            orders: Orders::new(&policies, switches, Arc::clone(&shared.records), clock()),
            books: Books::open(Arc::clone(keeper), settings, &policies, Arc::clone(&counters)),
            events: Arc::new(Events::new(
                delivery,
                &policies,
                &claims,
                keeper,
                Arc::clone(&counters),
                clock(),
            )),
            shedding: Shedding::open(&shared.shedders, &policies, &shared.clock),
            policies,
            counters,
            source,
            shared,
        }
    }

    /// The next version, with other policies.
    pub(super) fn reloaded(&self, source: Policies) -> Self {
        Self::new(source, self.orders.switches.clone(), Arc::clone(&self.shared))
    }

    /// The next version, if a switch has been given or has ended since this one was made.
    pub(super) fn switched(&self) -> Option<Self> {
        if !self.orders.has_other_switches() {
            return None;
        }
        let switches = self.orders.general().general.switches.clone();
        let new = Self::new(self.source.clone(), switches, Arc::clone(&self.shared));
        for (old, new) in self.policies.iter().zip(&new.policies) {
            let mode = new.definition.mode;
            if mode != old.definition.mode {
                tracing::info!(target: "tower_quota", policy = new.name(), mode = mode.name(), "the policy's mode is switched");
            }
        }
        Some(new)
    }

    /// Ends a charge in the store, and tells whoever waits for that.
    #[inline]
    pub(super) fn end(&self, charge: &Charge, receipt: Receipt, end: End) -> Reply<Outcome> {
        let reply = self.counters.end(charge, receipt, end);
        self.shared.refund_queues.wake(&self.policies[charge.policy], charge.key);
        reply
    }

    /// Whether other processes may share the policy's counters.
    pub(super) fn may_be_remote(&self, policy: &ActivePolicy) -> bool {
        self.shared.may_be_remote && !policy.rule.local
    }

    pub(super) fn now(&self) -> Micros {
        self.shared.clock.now().monotonic
    }
}
