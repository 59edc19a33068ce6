//! Spending from a handler or a worker.

use std::sync::atomic::Ordering::Relaxed;

use smallvec::SmallVec;
use tower_quota_core::Answer;

use super::Limiter;
use super::admit::{Decided, ask, resolved};
use super::in_force::Handle;
use super::permit::Permit;
use super::state::{Asker, RequestState};
use crate::matching::{Caller, Fault, KeySource, Refunds};
use crate::response::Refusal;

impl Limiter {
    /// Spends from one policy on behalf of a handler, whose key may come from the body.
    ///
    /// The refusal is the one that the layer would give, without `retry_safe`. The layer's own charges stay, since the
    /// handler has run. The policy's `paths`, `when` and exemptions play no part.
    ///
    /// A [ban everywhere](Self::ban_everywhere) applies if `caller` names what is banned: as its address, its plan,
    /// an identity in the policy's key, or any value of its [`Identity`](crate::Identity). The text of a `manual` key
    /// names nothing. Only an exemption by the caller's address or `Identity` lifts such a ban.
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
        self.check_each(&[(policy, caller.into())]).await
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
        let checks: SmallVec<[_; 2]> =
            checks.into_iter().map(|(name, caller)| (name, caller.into())).collect();
        self.check_each(&checks).await
    }

    async fn check_each(&self, checks: &[(&str, Caller)]) -> Decided {
        let decided = resolved(self.decide_for(checks)).await;
        self.report(&decided, &KeySource::Checks(checks));
        decided.inspect(Permit::start)
    }

    pub(super) fn decide_for(&self, checks: &[(&str, Caller)]) -> Answer<Decided> {
        let (mut state, mut named) =
            (RequestState::new(self, None, Asker::Handler), SmallVec::<[usize; 4]>::new());
        let may_be_adjusted = state.may_be_adjusted();
        if may_be_adjusted {
            self.follow_switches(&mut state);
        }
        if state.compiled.has_dropped_policies {
            state.compiled = Handle::new(self.version_with(checks.iter().map(|(name, _)| *name)));
        }
        // Whoever holds the permit can refund the charge.
        let is_final = checks.iter().all(|(_, caller)| caller.is_final);
        let scope = state.scope(if is_final { Refunds::Nobody } else { Refunds::Anybody });
        for (name, caller) in checks {
            let RequestState { compiled, selection, .. } = &mut *state;
            let matcher = &compiled.matcher;
            let selected = matcher.find(name).map_err(Fault::UnknownPolicy).and_then(|policy| {
                if named.contains(&policy.index) {
                    return Err(Fault::PolicyTwice);
                }
                named.push(policy.index);
                if !policy.is_checked.load(Relaxed) {
                    policy.is_checked.store(true, Relaxed);
                }
                matcher
                    .select_caller(caller, policy, &scope, selection)
                    .map_err(|unmatched| unmatched.1)
            });
            if let Err(fault) = selected {
                return Answer::Ready(Err(state.compiled.responder.fault(name, fault)));
            }
        }
        if may_be_adjusted {
            if state.awaits_orders() {
                return self.check_again(state, checks);
            }
            let ban =
                |(name, caller): &(&str, Caller)| state.caller_banned_everywhere(name, caller);
            if let Some(banned) = checks.iter().find_map(ban) {
                return Answer::Ready(Err(state.compiled.responder.banned_everywhere(banned)));
            }
        }
        state.selection.charges.sort_by_key(|charge| charge.policy);
        ask(state, None)
    }
}
