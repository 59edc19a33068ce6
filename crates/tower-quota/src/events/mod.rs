//! Telling the app when a caller crosses a threshold, runs out or is blocked.
//!
//! An event is looked for whenever a key's standing is known, and a counter in the store lets it fire
//! once in each period. So one that a crash has missed fires with the caller's next request.
//!
//! That counter has a limit of one, and an instance fires the event only if it is the first to spend from it, which is
//! called its *claim*. So a store needs no operation of its own for events.

mod background;
mod debounce;
mod event;
mod hook;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use tokio::sync::oneshot;
use tower_quota_core::{
    Algorithm, Answer, Charge, Clock, Counters, KeyHash, KeyPart, Limit, LimitError, Micros,
    Outcome, Period, Reply, Rule, StoreError, Verdict,
};

use self::background::Background;
use self::debounce::Debounce;
pub use self::event::{Event, EventKind};
pub(crate) use self::hook::EventHook;
use crate::config::Settings;
use crate::extension::Standing;
use crate::matching::{Account, Label, Selection};
use crate::policies::ActivePolicy;
use crate::usage::{Bookkeeper, EarlierCounters, window_end};

/// Where a limiter's events go. It outlasts a reload.
pub(crate) struct Delivery {
    hook: Option<Arc<EventHook>>,
    background: Background,
}

impl Delivery {
    pub(crate) fn new(hook: Option<EventHook>) -> Self {
        Self { hook: hook.map(Arc::new), background: Background::default() }
    }

    /// Waits for the events that are under way. The error says how many the hook has not had.
    pub(crate) async fn flush(&self) -> Result<(), u64> {
        self.background.finish().await;
        match &self.hook {
            Some(hook) => hook.flush().await,
            None => Ok(()),
        }
    }

    /// For each policy that has events, adds a rule that lets each of them fire once, and gives its index.
    pub(crate) fn add_claims(
        &self,
        settings: &Settings,
        rules: &mut Vec<Rule>,
    ) -> Vec<Option<usize>> {
        let mut claims = Vec::new();
        for (index, policy) in settings.policies.iter().enumerate() {
            let has_events =
                !policy.thresholds.is_empty() || self.hook.is_some() && !policy.is_concurrency();
            claims.push(has_events.then_some(rules.len()));
            if has_events {
                let own = &mut rules[index];
                // An estimate must set off no event. Under a lease, `used` already leaves estimates out.
                own.reports_pending = !policy.lease;
                // No policy can have such a name.
                let mut rule = Rule::new(format!("{}#events", own.name), Algorithm::TokenBucket);
                (rule.key, rule.max_keys, rule.local) = (own.key.clone(), own.max_keys, own.local);
                rule.internal = true;
                rules.push(rule);
            }
        }
        claims
    }
}

/// The events under one version of the policies. It attaches at [`decided`](Self::decided) and
/// [`settled`](Self::settled).
pub(crate) struct Events {
    watched: Vec<Option<Watched>>,
    counters: Arc<dyn Counters>,
    clock: Arc<dyn Clock>,
    delivery: Arc<Delivery>,
    debounce: Debounce,
    has_warned: AtomicBool,
}

/// A policy that has events.
struct Watched {
    policy: Arc<ActivePolicy>,
    /// The index of the rule under which they are claimed.
    claims: usize,
    /// Where release 0.2 claimed them.
    earlier: EarlierCounters,
}

impl Events {
    /// `claims` are from [`Delivery::add_claims`].
    pub(crate) fn new(
        delivery: Arc<Delivery>,
        policies: &[Arc<ActivePolicy>],
        claims: &[Option<usize>],
        keeper: &Bookkeeper,
        counters: Arc<dyn Counters>,
        clock: Arc<dyn Clock>,
    ) -> Self {
        let watched = policies.iter().zip(claims).map(|(policy, &claims)| {
            let earlier = keeper.beside_counters(policy.rule.local);
            Some(Watched { policy: Arc::clone(policy), claims: claims?, earlier })
        });
        Self {
            watched: watched.collect(),
            counters,
            clock,
            delivery,
            debounce: Debounce::default(),
            has_warned: false.into(),
        }
    }

    /// Raises the events of the charges that were refused. The others have theirs when they end.
    pub(crate) fn decided(&self, selection: &Selection, outcomes: &[Outcome]) {
        for account in &selection.accounts {
            if let (charge, Some(outcome)) = selection.decided(account, outcomes)
                && outcome.verdict.is_refusal()
            {
                self.raise_events(account, charge, outcome);
            }
        }
    }

    /// Raises the events of a charge whose request has come to cost `price`. `outcome` is that of its
    /// admission. Estimates can have been settled since then, so a refundable charge goes by the
    /// store's `newer` answer, which is passed on.
    pub(crate) fn settled(
        self: &Arc<Self>,
        account: &Account,
        (charge, outcome): (&Charge, &Outcome),
        price: u64,
        newer: Option<Reply<Outcome>>,
    ) -> Option<Reply<Outcome>> {
        let Some(Watched { policy, .. }) = &self.watched[charge.policy] else { return newer };
        if charge.refundable && policy.rule.reports_pending {
            let newer = newer.unwrap_or_else(|| self.counters.peek(charge));
            return Some(self.raise_events_on(account, charge, newer));
        }
        let mut priced = *outcome;
        if let Some(standing) = &mut priced.standing {
            standing.used = standing.used.saturating_add(price).saturating_sub(charge.cost);
            standing.remaining =
                standing.remaining.saturating_add(charge.cost).saturating_sub(price);
        }
        self.raise_events(account, charge, &priced);
        newer
    }

    /// Fires the events that `outcome` calls for, unless they have fired.
    fn raise_events(&self, account: &Account, charge: &Charge, outcome: &Outcome) {
        let Some(watched) = &self.watched[charge.policy] else { return };
        if outcome.starts_block
            && let Verdict::Refused { wait } = outcome.verdict
        {
            self.raise(
                watched,
                account,
                (charge, outcome),
                EventKind::Blocked(wait.into()),
                "blocked",
            );
        }
        let mut settled = *outcome;
        let Some(standing) = &mut settled.standing else { return };
        // Estimates may yet be settled for less.
        standing.used = standing.used.saturating_sub(standing.pending);
        let (policy, used) = (&watched.policy, u128::from(standing.used));
        let capacity = u128::from(policy.rule.capacity(&charge.limit));
        for &percent in &policy.definition.thresholds {
            if 100 * used >= u128::from(percent) * capacity {
                let name = format!("threshold-{percent}");
                self.raise(
                    watched,
                    account,
                    (charge, &settled),
                    EventKind::Threshold(percent),
                    &name,
                );
            }
        }
        if used + u128::from(policy.definition.effective_cost().max(1)) > capacity {
            let name = format!("exhausted-{capacity}");
            self.raise(watched, account, (charge, &settled), EventKind::Exhausted, &name);
        }
    }

    /// Fires the events that the store's `reply` calls for, whether or not the returned copy of it
    /// is awaited.
    fn raise_events_on(
        self: &Arc<Self>,
        account: &Account,
        charge: &Charge,
        reply: Reply<Outcome>,
    ) -> Reply<Outcome> {
        let (this, account, charge) = (Arc::clone(self), account.clone(), *charge);
        let raised = reply.map(move |reply| {
            reply.inspect(|outcome| this.raise_events(&account, &charge, outcome))
        });
        let Answer::Pending(raised) = raised else { return raised };
        let (sender, copy) = oneshot::channel();
        self.delivery.background.run(Answer::Pending(raised).map(|reply| drop(sender.send(reply))));
        Answer::Pending(Box::pin(async {
            copy.await.unwrap_or_else(|_| Err(StoreError::new("the runtime has shut down")))
        }))
    }

    /// The key under which the event `name` is claimed for the charge's caller.
    fn claim_key(&self, charge: &Charge, name: &str) -> KeyHash {
        self.counters.hash(&[KeyPart::Value(charge.key.to_bytes()[..].into()), name.into()])
    }

    #[cold]
    fn raise(
        &self,
        &Watched { ref policy, claims: rule, ref earlier }: &Watched,
        account: &Account,
        (charge, outcome): (&Charge, &Outcome),
        kind: EventKind,
        name: &str,
    ) {
        let (now, hook) = (self.clock.now(), self.delivery.hook.clone());
        // Only one request can begin a block, so that needs no claim.
        let is_block = matches!(kind, EventKind::Blocked(_));
        let is_full = hook.as_ref().is_some_and(|hook| hook.is_full());
        if is_full {
            if !self.has_warned.swap(true, Relaxed) {
                tracing::warn!(target: "tower_quota", "10,000 events are waiting for `on_event`, so thresholds wait for a later request, and blocks are only logged");
            }
            if !is_block {
                return;
            }
        }
        let ends = outcome.standing.and_then(|standing| window_end(charge, &standing));
        let end = ends.unwrap_or_else(|| policy.rule.window(charge, now.utc).end);
        let time = if is_block { now.utc } else { end }.0 / Micros::SECOND.0;
        // Two plans' periods can end together.
        let occasion = format!("{name}:{}:{time}", charge.limit.period().code());
        let key = self.claim_key(charge, &occasion);
        if !is_block && !self.debounce.should_send(rule, key, now.monotonic) {
            return;
        }
        let Some(standing) = Standing::of(policy.name(), charge, outcome) else { return };
        let id = format!("{}:{:016x}:{occasion}", policy.name(), charge.key.0[0]);
        let event =
            Event { id, kind, caller: Label::new(policy, &account.key, &*self.counters), standing };
        if is_block {
            return fire(event, hook.filter(|_| !is_full));
        }
        let Ok(once) = claim_limit(charge.limit.period()) else { return };
        let claimed =
            self.counters.admit(&[Charge::new(rule, key, once, once.burst())]).map(|claimed| {
                claimed.is_ok_and(|outcomes| {
                    outcomes.iter().all(|outcome| !outcome.verdict.is_refusal())
                })
            });
        if !earlier.may_exist() || !charge.limit.period().is_dated() {
            return self.delivery.background.run(claimed.map(|is_first| {
                if is_first {
                    fire(event, hook)
                }
            }));
        }
        let has_fired = earlier
            .clone()
            .has_fired(&policy.rule, charge, name, now.utc, &|name| self.claim_key(charge, name));
        self.delivery.background.run_or_finish(Box::pin(async move {
            if claimed.await && !has_fired.await {
                fire(event, hook);
            }
        }));
    }
}

/// A limit whose burst, once spent, takes longer to come back than any window of the period lasts. So the window's
/// claim is made once.
fn claim_limit(period: Period) -> Result<Limit, LimitError> {
    let longest = Micros(366 * Micros::DAY.0);
    match period {
        Period::Lifetime => Limit::per_lifetime(1),
        Period::Year => Limit::per(1, longest.into())?.with_burst(2),
        _ => Limit::per(1, (period.longest() + period.longest()).min(longest).into()),
    }
}

fn fire(event: Event, hook: Option<Arc<EventHook>>) {
    let Event { id, kind, caller, standing } = &event;
    tracing::info!(target: "tower_quota", policy = standing.policy, id, ?kind, %caller, used = standing.used, "quota event");
    if let Some(hook) = hook {
        hook.send(event);
    }
}
