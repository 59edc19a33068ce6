//! Telling the app when a caller crosses a threshold, runs out or is blocked.
//!
//! An event is looked for whenever a key's standing is known, and a counter in the store lets it fire
//! once in each period. So one that a crash has missed fires with the caller's next request.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::oneshot;
use tower_quota_core::{
    Answer, Charge, KeyHash, KeyPart, Limit, Micros, Outcome, Period, Reply, StoreError, Verdict,
};

use super::account::Account;
use super::active::ActivePolicies;
use super::event_hook::EventHook;
use super::label::Label;
use super::metering::window_end;
use crate::extension::Standing;
use crate::usage::has_fired;

/// Something that has happened to a caller's quota. See [`on_event`](crate::LimiterBuilder::on_event).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Event {
    /// The same on every instance, so that a copy can be dropped. While Redis is down, each instance
    /// may fire one.
    pub id: String,
    /// What has happened.
    pub kind: EventKind,
    /// To whom.
    pub caller: Label,
    /// Where the caller stands, and under which policy.
    pub standing: Standing,
}

/// What an [`Event`] says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum EventKind {
    /// The caller has used this percentage of its limit, which is one of the policy's `thresholds`.
    /// It fires once in a period.
    Threshold(u16),
    /// Too little is left for another request. It fires once in a period, and again if the caller
    /// is given a higher limit and spends that too.
    Exhausted,
    /// The policy's `block_for` has begun, and lasts this long.
    Blocked(Duration),
}

impl ActivePolicies {
    /// Fires the events that `outcome` calls for, unless they have fired.
    pub(super) fn raise_events(&self, account: &Account, charge: &Charge, outcome: &Outcome) {
        let Some(rule) = self.policies[charge.policy].claims else { return };
        if let (Verdict::Refused { wait }, true) = (outcome.verdict, outcome.starts_block) {
            self.raise(
                account,
                (charge, outcome),
                rule,
                EventKind::Blocked(wait.into()),
                "blocked",
            );
        }
        // Estimates may yet be settled for less.
        let settled = |standing: tower_quota_core::Standing| tower_quota_core::Standing {
            used: standing.used.saturating_sub(standing.pending),
            ..standing
        };
        let outcome = &Outcome { standing: outcome.standing.map(settled), ..*outcome };
        for (kind, name) in self.due(charge, outcome) {
            self.raise(account, (charge, outcome), rule, kind, &name);
        }
    }

    /// Fires the events that the store's `reply` calls for, whether or not the returned copy of it
    /// is awaited.
    pub(super) fn raise_events_on(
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
        self.lasting.background.run(Answer::Pending(raised).map(|reply| drop(sender.send(reply))));
        Answer::Pending(Box::pin(async {
            copy.await.unwrap_or_else(|_| Err(StoreError::new("the runtime has shut down")))
        }))
    }

    /// The thresholds that a standing has reached and whether it is exhausted, each with a name.
    fn due(&self, charge: &Charge, outcome: &Outcome) -> impl Iterator<Item = (EventKind, String)> {
        let policy = &self.policies[charge.policy].definition;
        let (capacity, used) = (
            u128::from(policy.capacity(&charge.limit)),
            outcome.standing.map(|standing| u128::from(standing.used)),
        );
        let crossed = policy.thresholds.iter().filter(move |&&percent| {
            used.is_some_and(|used| 100 * used >= u128::from(percent) * capacity)
        });
        let crossed =
            crossed.map(|&percent| (EventKind::Threshold(percent), format!("threshold-{percent}")));
        let is_spent =
            used.is_some_and(|used| used + u128::from(policy.effective_cost().max(1)) > capacity);
        crossed.chain(is_spent.then(|| (EventKind::Exhausted, format!("exhausted-{capacity}"))))
    }

    /// The key under which the event `name` is claimed for the charge's caller.
    fn claim_key(&self, charge: &Charge, name: &str) -> KeyHash {
        self.counters.hash(&[KeyPart::Value(charge.key.to_bytes()[..].into()), name.into()])
    }

    fn raise(
        &self,
        account: &Account,
        (charge, outcome): (&Charge, &Outcome),
        rule: usize,
        kind: EventKind,
        name: &str,
    ) {
        let (policy, now, hook) = (
            &self.policies[charge.policy],
            self.lasting.clock.now(),
            self.lasting.event_hook.clone(),
        );
        // Only one request can begin a block, so that needs no claim.
        let is_block = matches!(kind, EventKind::Blocked(_));
        let is_full = hook.as_ref().is_some_and(|hook| hook.is_full());
        if is_full {
            if self.first_warning("hook", "") {
                tracing::warn!(target: "tower_quota", "10,000 events are waiting for `on_event`, so thresholds wait for a later request, and blocks are only logged");
            }
            if !is_block {
                return;
            }
        }
        let ends = outcome.standing.and_then(|standing| window_end(charge, &standing));
        let end = ends.unwrap_or_else(|| self.rules[charge.policy].window(charge, now.utc).end);
        let time = if is_block { now.utc } else { end }.0 / Micros::SECOND.0;
        // Two plans' periods can end together.
        let occasion = format!("{name}:{}:{time}", charge.limit.period().length().ceil_seconds());
        let key = self.claim_key(charge, &occasion);
        if !is_block && !self.recent.should_claim(rule, key, now.monotonic) {
            return;
        }
        let Some(standing) = Standing::of(policy.name(), charge, outcome) else { return };
        let id = format!("{}:{:016x}:{occasion}", policy.name(), charge.key.0[0]);
        let event = Event { id, kind, caller: self.label(policy, &account.key), standing };
        if is_block {
            return fire(event, hook.filter(|_| !is_full));
        }
        let Ok(once) = Limit::per(1, claim_life(charge.limit.period()).into()) else { return };
        let claimed = self.counters.admit(&[Charge::new(rule, key, once, 1)]).map(|claimed| {
            claimed
                .is_ok_and(|outcomes| outcomes.iter().all(|outcome| !outcome.verdict.is_refusal()))
        });
        let earlier = self.lasting.bookkeeper.beside_counters(policy.definition.local);
        if !earlier.has_past() || !charge.limit.period().is_dated() {
            return self.lasting.background.run(claimed.map(|is_first| {
                if is_first {
                    fire(event, hook)
                }
            }));
        }
        let rule = &self.rules[charge.policy];
        let has_fired =
            has_fired(earlier, rule, charge, name, now.utc, &|name| self.claim_key(charge, name));
        self.lasting.background.run_or_finish(Box::pin(async move {
            if claimed.await && !has_fired.await {
                fire(event, hook);
            }
        }));
    }
}

/// Longer than any window of the period lasts, so that the window's claim is made once.
fn claim_life(period: Period) -> Micros {
    (period.longest() + period.longest()).min(Micros(366 * Micros::DAY.0))
}

fn fire(event: Event, hook: Option<Arc<EventHook>>) {
    let Event { id, kind, caller, standing } = &event;
    tracing::info!(target: "tower_quota", policy = standing.policy, id, ?kind, %caller, used = standing.used, "quota event");
    if let Some(hook) = hook {
        hook.send(event);
    }
}
