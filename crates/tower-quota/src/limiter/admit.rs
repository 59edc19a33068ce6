//! From a request to a permit or a refusal.

use http::Request;
use tower_quota_core::{Answer, Charge, Micros, Outcome, StoreError};

use super::Limiter;
use super::permit::Permit;
use super::refund_queue::Place;
use super::seams::ask_through_seams;
use super::state::{Asker, RequestState, Unannounced};
use crate::matching::{Fault, Head, Refunds, Scope, Unmatched};
use crate::policies::ActivePolicy;
use crate::response::{Refusal, report_shadow_fault};

pub(crate) type Decided = Result<Permit, Refusal>;

impl Limiter {
    /// Decides a request as the layer does, for a server or a tool that is not built on Tower.
    /// [`Permit::finish`] does the rest. In a handler, pass the request that the handler received,
    /// with its extensions. Otherwise a refusal wrongly has `retry_safe: true`. If you have changed its URI, the
    /// new path counts; or state one with [`PublicPath`](crate::PublicPath).
    ///
    /// In a handler it charges the policies that no outer layer has. It cannot record its charges on the request, so a
    /// layer after it would charge again; use [`only`](crate::RateLimitLayer::only) there. It sees no body, so under
    /// `count_bytes` it answers an upload with no length with 411.
    pub fn admit<B>(&self, request: &Request<B>) -> Answer<Result<Permit, Refusal>> {
        let answer = self.decide(&Head::from_app(request), Asker::Handler);
        let is_redirected =
            !matches!(answer, Answer::Ready(Ok(_))) && Refusal::is_redirected(Head::of(request));
        answer.map(move |decided| {
            decided.inspect(Permit::start).map_err(|refusal| refusal.redirected(is_redirected))
        })
    }

    /// Decides under the asker's policies, less those that an outer layer has charged. The answer is pending
    /// while a remote store decides or the request is in a queue.
    #[inline(always)]
    pub(crate) fn decide(&self, head: &Head<'_>, asker: Asker<'_>) -> Answer<Decided> {
        let state = RequestState::new(self, Some(head.extensions), asker);
        if cfg!(feature = "jwt") && state.compiled.verifier.is_some() {
            return self.decide_with_token(state, head, asker, true);
        }
        self.decide_in(state, head, asker)
    }

    #[inline(always)]
    pub(super) fn decide_in(
        &self,
        state: Unannounced,
        head: &Head<'_>,
        asker: Asker<'_>,
    ) -> Answer<Decided> {
        let is_observed = self.open_observer().is_some();
        if is_observed || state.may_be_adjusted() {
            return match is_observed {
                true => self.decide_observed(state, head, asker),
                false => self.decide_under_orders(state, head, asker),
            };
        }
        select_and_ask(state, head, asker)
    }
}

/// The decision of a request that meets no orders.
#[inline(always)]
pub(super) fn select_and_ask(
    mut state: Unannounced,
    head: &Head<'_>,
    asker: Asker<'_>,
) -> Answer<Decided> {
    match state.select(head, asker) {
        Ok(()) => ask(state, Some(head)),
        Err(unmatched) => Answer::Ready(Err(state.refuse_unmatched(*unmatched))),
    }
}

impl RequestState {
    #[inline(always)]
    pub(super) fn scope(&self, refunds: Refunds) -> Scope<'static> {
        Scope {
            wanted: None,
            refunds,
            keeps_unlimited: self.may_be_adjusted(),
            on_shadow_fault: report_shadow_fault,
        }
    }

    #[inline(always)]
    pub(super) fn select(&mut self, head: &Head<'_>, asker: Asker<'_>) -> Result<(), Unmatched> {
        match asker {
            Asker::Layer | Asker::Handler if !self.is_nested() => self.compiled.matcher.select(
                head,
                &self.scope(Refunds::Nobody),
                &mut self.selection,
            ),
            _ => self.select_some(head, asker),
        }
    }

    #[cold]
    pub(super) fn refuse_unmatched(&self, (policy, fault): (usize, Fault)) -> Refusal {
        self.refuse(self.compiled.responder.fault(self.compiled.policies[policy].name(), fault))
    }

    /// Selects among an `only` layer's policies, or those that no outer layer has charged.
    #[inline(never)]
    fn select_some(&mut self, head: &Head<'_>, asker: Asker<'_>) -> Result<(), Unmatched> {
        let (only, refunds) = match asker {
            Asker::Only(subset) => (Some(subset), Refunds::InnerLayer),
            Asker::Layer | Asker::Handler => (None, Refunds::Nobody),
        };
        let wanted = |policy: &ActivePolicy| {
            only.is_none_or(|subset| subset.has(policy))
                && self.outer.as_ref().is_none_or(|outer| {
                    !outer.has_paid(&self.compiled, policy.index, self.is_first)
                })
        };
        let scope = Scope { wanted: Some(&wanted), ..self.scope(refunds) };
        self.compiled.matcher.select(head, &scope, &mut self.selection)
    }
}

/// Asks the store. A plain request skips the seams, so `is_plain` is its one test for all that is rare but orders.
#[inline(always)]
pub(super) fn ask(state: Unannounced, head: Option<&Head<'_>>) -> Answer<Decided> {
    if state.selection.is_plain && !state.may_be_adjusted() {
        return ask_store(state);
    }
    if state.selection.further.is_some() {
        return ask_for_each_key(state, head);
    }
    ask_through_seams(state, head)
}

/// A store takes one key of a policy at a time. If a further one is refused, dropping the permit takes back the rest.
#[cold]
fn ask_for_each_key(mut state: Unannounced, head: Option<&Head<'_>>) -> Answer<Decided> {
    let further = state.selection.further.take().map(|further| state.beside(*further));
    let ask_further = move |first: Decided| match (first, further) {
        (Ok(mut permit), Some(further)) => ask(further, None).map(move |decided| {
            permit.extras().further = Some(decided?);
            Ok(permit)
        }),
        (first, _) => Answer::Ready(first),
    };
    match ask_through_seams(state, head) {
        Answer::Ready(first) => ask_further(first),
        Answer::Pending(first) => {
            Answer::Pending(Box::pin(async { resolved(ask_further(first.await)).await }))
        }
    }
}

#[inline(always)]
pub(super) fn ask_store(state: Unannounced) -> Answer<Decided> {
    match state.compiled.counters.admit(&state.selection.charges) {
        Answer::Ready(reply) => conclude(state, reply, None, true),
        Answer::Pending(reply) => {
            let arrival = state.compiled.has_queues.then(|| state.compiled.now());
            Answer::Pending(Box::pin(async move {
                resolved(conclude(state, reply.await, arrival, true)).await
            }))
        }
    }
}

/// Whether every charge is admitted, with enough left for another like it.
#[inline(always)]
fn all_have_room(charges: &[Charge], outcomes: &[Outcome]) -> bool {
    for (charge, outcome) in charges.iter().zip(outcomes) {
        let Some(standing) = &outcome.standing else { return false };
        if outcome.verdict.is_refusal() || standing.remaining < charge.cost {
            return false;
        }
    }
    true
}

/// `arrival` is when the store was asked, if it has not answered at once and a queue may be why.
#[inline(always)]
fn conclude(
    state: Unannounced,
    reply: Result<Vec<Outcome>, StoreError>,
    arrival: Option<Micros>,
    may_wait: bool,
) -> Answer<Decided> {
    match reply {
        Ok(outcomes) if all_have_room(&state.selection.charges, &outcomes) => {
            let permit = Permit::new(state.shareable(), outcomes);
            if permit.state.selection.is_plain {
                Answer::Ready(Ok(permit))
            } else {
                report_and_queue(permit, arrival)
            }
        }
        reply => conclude_without_room(state, reply, arrival, may_wait),
    }
}

/// Some charge is refused, has taken the last of its quota, or has not been checked.
#[inline(never)]
fn conclude_without_room(
    state: Unannounced,
    reply: Result<Vec<Outcome>, StoreError>,
    arrival: Option<Micros>,
    may_wait: bool,
) -> Answer<Decided> {
    if !state.selection.is_plain
        && may_wait
        && let Some(place) = Place::take(&state, &reply)
    {
        return wait_for_refunds(state, place);
    }
    if let Some(refusal) = state.compiled.responder.refusal(&state.selection.charges, &reply) {
        state.decided(reply.as_deref().unwrap_or_default(), false);
        return Answer::Ready(Err(state.refuse(refusal)));
    }
    report_and_queue(Permit::new(state.shareable(), reply.unwrap_or_default()), arrival)
}

/// What is left to do for an admitted request that is not plain, or that has little room.
#[inline(never)]
fn report_and_queue(permit: Permit, arrival: Option<Micros>) -> Answer<Decided> {
    permit.state.decided(&permit.outcomes, true);
    permit.pass_queues(arrival)
}

#[cold]
fn wait_for_refunds(state: Unannounced, place: Place) -> Answer<Decided> {
    Answer::Pending(Box::pin(async move {
        let arrival = place.arrival;
        let reply = place.wait(&state).await;
        resolved(conclude(state, reply, Some(arrival), false)).await
    }))
}

/// Awaits an answer without boxing one that is ready.
pub(super) async fn resolved<T>(answer: Answer<T>) -> T {
    match answer {
        Answer::Ready(value) => value,
        Answer::Pending(value) => value.await,
    }
}
