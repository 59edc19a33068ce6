//! The seam around a whole decision, for a limiter that has an observer.

use std::sync::Arc;

use tower_quota_core::Answer;

use super::admit::{Decided, select_and_ask};
use super::state::{Asker, RequestState, Unannounced};
use super::{Limiter, Permit};
use crate::matching::{EVERYWHERE, Head, KeySource};
use crate::observer::{Observation, Observer, OpenObserver, Ruling};
use crate::response::Refusal;

impl Limiter {
    /// Tells an [`Observer`] of each decision from now on. `open` gives the observer for a policy's name, or for
    /// [`Order::EVERYWHERE`](crate::Order::EVERYWHERE), and is called again after each reload or switch.
    ///
    /// A limiter takes one `open` in its life; later calls return `false`. An observer that holds the limiter
    /// keeps it from ever being dropped.
    #[must_use]
    pub fn observe<O: Observer>(
        &self,
        open: impl Fn(&str) -> Arc<O> + Send + Sync + 'static,
    ) -> bool {
        self.0.shared.open_observer.set(Box::new(move |policy| open(policy))).is_ok()
    }

    /// Whether other processes may share the store: it is Redis, or a store of the app's own.
    pub fn may_be_shared(&self) -> bool {
        self.0.shared.may_be_remote
    }

    #[inline(always)]
    pub(super) fn open_observer(&self) -> Option<&OpenObserver> {
        self.0.shared.open_observer.get()
    }

    #[inline(never)]
    pub(super) fn decide_observed(
        &self,
        state: Unannounced,
        head: &Head<'_>,
        asker: Asker<'_>,
    ) -> Answer<Decided> {
        let answer = match state.may_be_adjusted() {
            true => self.decide_under_orders(state, head, asker),
            false => select_and_ask(state, head, asker),
        };
        match answer {
            Answer::Ready(ref decided) => {
                self.report(decided, &KeySource::Request(head));
                answer
            }
            Answer::Pending(decided) => {
                let (limiter, keys) =
                    (self.clone(), self.0.in_force.handle().matcher.keep_keys(head));
                Answer::Pending(Box::pin(async move {
                    let decided = decided.await;
                    limiter.report(&decided, &KeySource::Kept(&keys));
                    decided
                }))
            }
        }
    }

    #[inline(always)]
    pub(super) fn report(&self, decided: &Decided, keys: &KeySource<'_>) {
        let Some(open) = self.open_observer() else { return };
        match decided {
            Ok(permit) => report_permit(permit, keys, open),
            Err(refusal) => self.report_refusal(refusal, keys, open),
        }
    }

    /// A refusal does not keep its version of the policies, so they are found by name in the one in force.
    #[inline(never)]
    fn report_refusal(&self, refusal: &Refusal, keys: &KeySource<'_>, open: &OpenObserver) {
        let compiled = self.0.in_force.handle();
        let (policies, matcher) = (&compiled.policies, &compiled.matcher);
        let observers = compiled.observers.get(policies, open);
        refusal.each_policy(|name| {
            let policy =
                policies.iter().map(|policy| &**policy).find(|policy| policy.name() == name);
            if policy.is_some() || name == EVERYWHERE {
                let observer = &observers[policy.map_or(policies.len(), |policy| policy.index)];
                observer.observe(&Observation {
                    matcher,
                    policy,
                    keys,
                    ruling: Ruling::Refused(refusal),
                });
            }
        });
    }
}

#[inline(always)]
fn report_permit(permit: &Permit, keys: &KeySource<'_>, open: &OpenObserver) {
    let RequestState { compiled, selection, arrivals, .. } = &*permit.state;
    let observers = compiled.observers.get(&compiled.policies, open);
    let report = |index: usize, ruling| {
        let policy = Some(&*compiled.policies[index]);
        observers[index].observe(&Observation { matcher: &compiled.matcher, policy, keys, ruling });
    };
    for (charge, outcome) in selection.charges.iter().zip(&permit.outcomes) {
        report(charge.policy, Ruling::Charged(charge, outcome.verdict));
    }
    for index in arrivals.policies() {
        report(index, Ruling::Seated);
    }
}
