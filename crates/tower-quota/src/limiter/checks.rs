//! Spending from a handler or a worker.

use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;
use std::time::Duration;

use tower_quota_core::{Micros, Outcome, Verdict};

use super::Limiter;
use super::admit::ask;
use super::caller::Caller;
use super::nested::{Asker, Pass};
use super::permit::Permit;
use super::refusal::Refusal;
use super::select::Selection;
use super::skip::Fault;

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
        let mut pass = Pass::new(self.active(), None, Asker::Handler);
        let mut named = Vec::new();
        for (name, caller) in checks {
            let mut own = Selection::default();
            let selected =
                pass.active.find(name).map_err(Fault::UnknownPolicy).and_then(|policy| {
                    if named.contains(&policy.index) {
                        return Err(Fault::PolicyTwice);
                    }
                    named.push(policy.index);
                    // Whoever holds the permit can refund the charge.
                    pass.active
                        .select(&caller.into(), [policy].into_iter(), true, &mut own)
                        .map_err(|(_, fault)| fault)
                });
            pass.charges.append(&mut own.charges);
            pass.accounts.append(&mut own.accounts);
            selected.map_err(|fault| Refusal::from_fault(&pass, name, fault))?;
        }
        pass.charges.sort_by_key(|charge| charge.policy);
        ask(pass, 0, None).await.inspect(Permit::start)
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
        let (active, caller) = (self.active(), caller.into());
        let clock = &*active.lasting.clock;
        let deadline = clock.now().monotonic + LONGEST_WAIT.min(patience.into());
        let found = active.find(policy).ok().filter(|policy| policy.shedder.is_none());
        let Some(account) = found.and_then(|policy| active.account_of(&caller, policy).ok()) else {
            return self.check(policy, caller).await;
        };

        let line = active.lasting.acquire_locks.for_key(account.charge.policy, account.charge.key);
        let (mut turn, mut timeout) = (pin!(line.lock()), clock.sleep_until(deadline));
        let turn = poll_fn(|cx| match turn.as_mut().poll(cx) {
            Poll::Ready(turn) => Poll::Ready(Some(turn)),
            Poll::Pending => timeout.as_mut().poll(cx).map(|()| None),
        });
        let turn = turn.await;
        // A refusal is logged and counted, and may start a block, so after the first one it only looks.
        let mut looks_first = active.rules[account.charge.policy].block_for > Micros::ZERO;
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
                    let (_, pass, outcome) = looked?;
                    Refusal::of(&pass, &Ok(vec![outcome]))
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
    async fn look(&self, policy: &str, caller: &Caller) -> Option<(Micros, Pass, Outcome)> {
        let active = self.active();
        let account = active.account_of(caller, active.find(policy).ok()?).ok()?;
        let charge = active.charged_under_orders(account.charge, account.allowance).ok()??;
        let outcome = active.counters.peek(&charge).await.ok()?;
        let Verdict::Refused { wait } = outcome.verdict else { return None };
        let is_enforced = !active.policies[charge.policy].is_shadow;
        let mut pass = Pass::new(active, None, Asker::Handler);
        pass.charges.push(charge);
        is_enforced.then_some((wait, pass, outcome))
    }
}
