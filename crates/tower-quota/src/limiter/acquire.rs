//! Waiting for quota, in a worker.

use std::pin::pin;
use std::time::Duration;

use futures_util::future::{Either, select};
use tower_quota_core::{Micros, Outcome, Verdict};

use super::Limiter;
use super::admit::Decided;
use super::in_force::Handle;
use super::permit::Permit;
use super::state::{Asker, RequestState, Unannounced};
use crate::matching::Caller;
use crate::response::Refusal;

/// How often a waiting caller looks for a free slot.
const SLOT_POLL: Micros = Micros(50_000);
/// A remote store that has room for the caller gets this long to admit it, however little patience is left.
const ROUND_TRIP: Micros = Micros(250_000);
/// A timer cannot be set for the end of time.
const LONGEST_WAIT: Micros = Micros::from_seconds(3650 * 86_400);

/// The store's answer to a peek that says the caller has to wait.
struct Look {
    wait: Micros,
    state: Unannounced,
    outcome: Outcome,
}

impl Look {
    fn refusal(self) -> Option<Refusal> {
        let Self { state, outcome, .. } = self;
        state.compiled.responder.refusal(&state.selection.charges, &Ok(vec![outcome]))
    }
}

impl Limiter {
    /// Like [`check`](Self::check), but waits up to `patience` for quota, whatever the policy's `max_wait` is.
    /// If the wait is known to be longer, it is refused at once.
    ///
    /// Those who wait for one key in this process are served in order. Waiting starts no block, and
    /// dropping the future spends nothing.
    pub async fn acquire(
        &self,
        name: &str,
        caller: impl Into<Caller>,
        patience: Duration,
    ) -> Result<Permit, Refusal> {
        let (compiled, caller) = (self.version_with([name].into_iter()), caller.into());
        let deadline = compiled.now() + LONGEST_WAIT.min(patience.into());
        let found = compiled
            .matcher
            .find(name)
            .ok()
            .filter(|policy| !compiled.matcher.resolve(&caller, policy).is_exempt());
        let Some((policy, account)) = found
            .and_then(|policy| Some((policy, compiled.matcher.account_of(&caller, policy).ok()?)))
        else {
            return self.check(name, caller).await;
        };
        if policy.definition.is_adaptive() {
            let shed = || Err(compiled.responder.overloaded(policy.index));
            return self.check_until(name, &caller, deadline).await.unwrap_or_else(shed);
        }

        let (clock, is_slot) = (&compiled.shared.clock, account.charge.is_slot());
        let key_lock = compiled.shared.acquire_locks.get_or_add(policy, account.charge.key);
        let lock = pin!(key_lock.lock());
        let turn = match select(lock, clock.sleep_until(deadline)).await {
            Either::Left((turn, _)) => Some(turn),
            Either::Right(_) => None,
        };
        let has_queue = policy.rule.max_wait.max(policy.refund_wait) > Micros::ZERO;
        let round_trip = if compiled.may_be_remote(policy) { ROUND_TRIP } else { Micros::ZERO };
        // A refused check is logged and counted, and may start a block. So after the first refusal, or from the start
        // where a check could block or queue, each round peeks first and checks only if there seems to be room.
        let mut looks_first = has_queue || policy.rule.block_for > Micros::ZERO;
        // Slots and refunds come at no known time, so the first round waits for them in the policy's own queue.
        let mut may_queue = has_queue;
        let mut was_overtaken = false;
        loop {
            let look = if looks_first { self.look(name, &caller, deadline).await } else { None };
            let joins_queue = std::mem::take(&mut may_queue)
                && look.as_ref().is_some_and(|look| is_slot || look.outcome.awaits_refunds);
            let checked = match &look {
                None if !has_queue => Some(self.check(name, caller.clone()).await),
                None => {
                    self.check_until(name, &caller, deadline.max(compiled.now() + round_trip)).await
                }
                Some(_) if joins_queue && compiled.now() < deadline => {
                    self.check_until(name, &caller, deadline).await
                }
                Some(_) => None,
            };
            let (wait, refusal) = match (checked, &look) {
                (Some(Err(refusal)), _) => match refusal.wait() {
                    Some(wait) => (wait, Some(refusal)),
                    None => return Err(refusal),
                },
                (Some(admitted), _) => return admitted,
                (None, Some(look)) => (look.wait, None),
                // Another request took the room first, so there is a wait to look at now.
                (None, None) if !was_overtaken => {
                    was_overtaken = true;
                    continue;
                }
                (None, None) => return self.check(name, caller).await,
            };
            let wakes = compiled.now() + if is_slot { SLOT_POLL } else { wait };
            if wakes > deadline || turn.is_none() {
                return match refusal.or_else(|| look?.refusal()) {
                    Some(refusal) => Err(refusal),
                    None => self.check(name, caller).await,
                };
            }
            looks_first = true;
            clock.sleep_until(wakes).await;
        }
    }

    /// `None` if the caller is still in a queue at the `deadline`. It has then left, and spent nothing.
    async fn check_until(&self, name: &str, caller: &Caller, deadline: Micros) -> Option<Decided> {
        let timer = self.0.shared.clock.sleep_until(deadline);
        match select(pin!(self.check(name, caller.clone())), timer).await {
            Either::Left((decided, _)) => Some(decided),
            Either::Right(_) => None,
        }
    }

    /// `None` if the caller can be admitted by the `deadline`, or if only a check can tell.
    async fn look(&self, name: &str, caller: &Caller, deadline: Micros) -> Option<Look> {
        let mut state = RequestState::new(self, None, Asker::Handler);
        state.compiled = Handle::new(self.version_with([name].into_iter()));
        if state.may_be_adjusted() && state.caller_banned_everywhere(name, caller).is_some() {
            return None;
        }
        let matcher = &state.compiled.matcher;
        let policy = matcher.find(name).ok().filter(|policy| !policy.rule.shadow)?;
        let charge = state.adjusted(&matcher.account_of(caller, policy).ok()?)?;
        let mut outcome = state.compiled.counters.peek(&charge).await.ok()?;
        let wait = match outcome.verdict {
            Verdict::Refused { wait } => wait,
            Verdict::Admitted { delay } if delay > deadline - state.compiled.now() => delay,
            Verdict::Admitted { .. } | Verdict::TooLarge => return None,
        };
        outcome.verdict = Verdict::Refused { wait };
        state.selection.charges.push(charge);
        Some(Look { wait, state, outcome })
    }
}
