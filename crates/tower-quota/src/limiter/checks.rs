//! Spending from a handler or a worker.

use std::pin::pin;
use std::time::Duration;

use futures_util::future::{Either, select};
use smallvec::SmallVec;
use tower_quota_core::{Answer, Micros, Outcome, Verdict};

use super::Limiter;
use super::admit::{Decided, ask, resolved};
use super::permit::Permit;
use super::state::{Asker, RequestState, Unannounced};
use crate::matching::{Caller, Fault, Refunds};
use crate::response::Refusal;

/// How often [`Limiter::acquire`] looks for a free slot.
const SLOT_POLL: Micros = Micros(50_000);

/// A timer cannot be set for the end of time.
const LONGEST_WAIT: Micros = Micros::from_seconds(3650 * 86_400);

impl Limiter {
    /// Spends from one policy on behalf of a handler, whose key may come from the body.
    ///
    /// ```
    /// # use tower_quota::{Limiter, Refusal};
    /// async fn login(limiter: &Limiter, user: &str, password_is_right: bool) -> Result<(), Refusal> {
    ///     let permit = limiter.check("login", user).await?;
    ///     if password_is_right {
    ///         permit.settle(0);
    ///     }
    ///     Ok(())
    /// }
    /// ```
    pub async fn check(&self, policy: &str, caller: impl Into<Caller>) -> Result<Permit, Refusal> {
        self.check_all([(policy, caller.into())]).await
    }

    /// Spends from several policies, each with a caller of its own: from all of them, or from none.
    ///
    /// ```
    /// # use tower_quota::{Caller, Limiter, Refusal};
    /// async fn invite(limiter: &Limiter, user: &str, team: &str, emails: u64) -> Result<(), Refusal> {
    ///     limiter.check_all([("invites", Caller::from(user)), ("emails", Caller::from(team).cost(emails))]).await?;
    ///     Ok(())
    /// }
    /// ```
    pub async fn check_all(
        &self,
        checks: impl IntoIterator<Item = (&str, impl Into<Caller>)>,
    ) -> Result<Permit, Refusal> {
        resolved(self.decide_for(checks)).await.inspect(Permit::start)
    }

    fn decide_for<'a>(
        &self,
        checks: impl IntoIterator<Item = (&'a str, impl Into<Caller>)>,
    ) -> Answer<Decided> {
        let (mut state, mut named) =
            (RequestState::new(self, None, Asker::Handler), SmallVec::<[usize; 4]>::new());
        // Whoever holds the permit can refund the charge.
        let scope = state.scope(Refunds::Anybody);
        for (name, caller) in checks {
            let RequestState { compiled, selection, .. } = &mut *state;
            let matcher = &compiled.matcher;
            let selected = matcher.find(name).map_err(Fault::UnknownPolicy).and_then(|policy| {
                if named.contains(&policy.index) {
                    return Err(Fault::PolicyTwice);
                }
                named.push(policy.index);
                matcher
                    .select_caller(&caller.into(), policy, &scope, selection)
                    .map_err(|unmatched| unmatched.1)
            });
            if let Err(fault) = selected {
                return Answer::Ready(Err(state.compiled.responder.fault(name, fault)));
            }
        }
        state.selection.charges.sort_by_key(|charge| charge.policy);
        ask(state, None)
    }

    /// Like [`check`](Self::check), but waits up to `patience` for quota. If the wait is known to be
    /// longer, it is refused at once.
    ///
    /// Those who wait for one key in this process are served in order. Waiting starts no block, and
    /// dropping the future spends nothing.
    pub async fn acquire(
        &self,
        policy: &str,
        caller: impl Into<Caller>,
        patience: Duration,
    ) -> Result<Permit, Refusal> {
        let (compiled, caller) = (self.compiled(), caller.into());
        let clock = &*compiled.shared.clock;
        let deadline = clock.now().monotonic + LONGEST_WAIT.min(patience.into());
        let found =
            compiled.matcher.find(policy).ok().filter(|policy| !policy.definition.is_adaptive());
        let Some(account) =
            found.and_then(|policy| compiled.matcher.account_of(&caller, policy).ok())
        else {
            return self.check(policy, caller).await;
        };

        let line = compiled.shared.acquire_locks.for_key(account.charge.policy, account.charge.key);
        let lock = pin!(line.lock());
        let turn = match select(lock, clock.sleep_until(deadline)).await {
            Either::Left((turn, _)) => Some(turn),
            Either::Right(_) => None,
        };
        // A refusal is logged and counted, and may start a block, so after the first one it only looks.
        let mut looks_first =
            compiled.policies[account.charge.policy].rule.block_for > Micros::ZERO;
        loop {
            let looked = if looks_first { self.look(policy, &caller).await } else { None };
            let (wait, refusal) = match looked {
                Some((wait, ..)) => (wait, None),
                None => match self.check(policy, caller.clone()).await {
                    Err(refusal) => (refusal.wait().ok_or_else(|| refusal.clone())?, Some(refusal)),
                    admitted => return admitted,
                },
            };
            let wakes =
                clock.now().monotonic + if account.charge.is_slot() { SLOT_POLL } else { wait };
            if wakes > deadline || turn.is_none() {
                let from_look = || {
                    let (_, state, outcome) = looked?;
                    state.compiled.responder.refusal(&state.selection.charges, &Ok(vec![outcome]))
                };
                if let Some(refusal) = refusal.or_else(from_look) {
                    return Err(refusal);
                }
                return self.check(policy, caller).await;
            }
            looks_first = true;
            clock.sleep_until(wakes).await;
        }
    }

    /// If the store says that the caller has to wait: how long, and what it takes to refuse it.
    async fn look(&self, policy: &str, caller: &Caller) -> Option<(Micros, Unannounced, Outcome)> {
        let mut state = RequestState::new(self, None, Asker::Handler);
        let matcher = &state.compiled.matcher;
        let policy = matcher.find(policy).ok().filter(|policy| !policy.rule.shadow)?;
        let charge = state.adjusted(&matcher.account_of(caller, policy).ok()?)?;
        let outcome = state.compiled.counters.peek(&charge).await.ok()?;
        let Verdict::Refused { wait } = outcome.verdict else { return None };
        state.selection.charges.push(charge);
        Some((wait, state, outcome))
    }
}
