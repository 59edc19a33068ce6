//! A request that may meet orders: it waits for them if they are not known, goes
//! by the modes as they are switched, and refuses a caller who is banned everywhere.

use tower_quota_core::{Answer, Charge};

use super::Limiter;
use super::admit::{Decided, ask, resolved};
use super::in_force::Handle;
use super::state::{Asker, OwnedAsker, RequestState, Unannounced};
use crate::config::Allowance;
use crate::matching::{Caller, Forbidden, Head, OwnedHead, Selection};
use crate::response::Refusal;

impl Limiter {
    #[inline(never)]
    pub(super) fn decide_under_orders(
        &self,
        mut state: Unannounced,
        head: &Head<'_>,
        asker: Asker<'_>,
    ) -> Answer<Decided> {
        self.follow_switches(&mut state);
        let selected = state.select(head, asker);
        let (compiled, is_unmatched) = (&state.compiled, state.selection.asked().next().is_none());
        // Health checks must not keep an idle instance asking its store for orders.
        if is_unmatched && compiled.matcher.is_exempt(head) {
            return ask(state, Some(head));
        }
        if state.awaits_orders() {
            return self.decide_again(state, OwnedHead::new(head), asker);
        }
        if let Some(banned) = state.banned_everywhere(head) {
            return Answer::Ready(Err(state.refuse(compiled.responder.banned_everywhere(banned))));
        }
        match selected {
            Ok(()) => ask(state, Some(head)),
            Err(unmatched) => Answer::Ready(Err(state.refuse_unmatched(*unmatched))),
        }
    }

    /// The orders may change which policies apply, so the request is matched anew once they are loaded.
    #[cold]
    fn decide_again(
        &self,
        mut state: Unannounced,
        head: OwnedHead,
        asker: Asker<'_>,
    ) -> Answer<Decided> {
        let (limiter, asker) = (self.clone(), OwnedAsker::new(asker));
        Answer::Pending(Box::pin(async move {
            state.load_orders().await;
            state.selection = Selection::new();
            let decided = limiter.decide_under_orders(state, &head.head(), asker.get());
            resolved(decided).await
        }))
    }

    /// The same for a handler's checks.
    #[cold]
    pub(super) fn check_again(
        &self,
        state: Unannounced,
        checks: &[(&str, Caller)],
    ) -> Answer<Decided> {
        let (names, callers): (Vec<_>, Vec<_>) =
            checks.iter().map(|(name, caller)| (name.to_string(), caller.clone())).unzip();
        let limiter = self.clone();
        Answer::Pending(Box::pin(async move {
            state.load_orders().await;
            let checks: Vec<_> = names.iter().map(String::as_str).zip(callers).collect();
            resolved(limiter.decide_for(&checks)).await
        }))
    }

    /// An inner layer keeps the version that the request began with.
    pub(super) fn follow_switches(&self, state: &mut RequestState) {
        if state.is_outdated() && !state.outers().any(|outer| state.shares_limiter(outer)) {
            state.compiled = Handle::new(self.switched());
        }
    }
}

impl RequestState {
    /// The 403 for the caller of `charge`, if it is banned or blocked now.
    pub(super) fn refusal_if_forbidden(
        &self,
        charge: &Charge,
        allowance: Allowance,
    ) -> Option<Refusal> {
        let policy = &self.compiled.policies[charge.policy];
        let why = self
            .forbidden(charge, allowance)
            .filter(|&why| policy.refuses_forbidden(why == Forbidden::Blocked))?;
        self.compiled.responder.forbidden(charge.policy, why)
    }
}
