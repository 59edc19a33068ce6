//! From a request's charges to a permit or a refusal.

use std::sync::Arc;

use http::Request;
use tower_quota_core::{Answer, Micros, Outcome, StoreError};
use tower_quota_wire::names::FIRST_METHOD;

use super::Limiter;
use super::active_policy::ActivePolicy;
use super::grpc_methods::Unproven;
use super::nested::{Asker, Pass};
use super::overload::{pass_gates, route_of};
use super::permit::Permit;
use super::refusal::Refusal;
use super::select::Selection;

pub(crate) type Decided = Result<Permit, Refusal>;

impl Limiter {
    /// Decides a request as the layer does, for a server or a tool that is not built on Tower.
    /// [`Permit::finish`] does the rest. In a handler, pass the request that the handler received,
    /// with its extensions. Otherwise a refusal wrongly has `retry_safe: true`.
    pub fn admit<B>(&self, request: &Request<B>) -> Answer<Result<Permit, Refusal>> {
        self.decide(request, Asker::Handler).map(|decided| decided.inspect(Permit::start))
    }

    /// Decides under the asker's policies, less those that an outer layer has charged.
    #[inline]
    pub(crate) fn decide<B>(&self, request: &Request<B>, asker: Asker<'_>) -> Answer<Decided> {
        let mut pass = Pass::new(self.active(), Some(request.extensions()), asker);
        let first_method = request.headers().get(FIRST_METHOD);
        pass.redirected = first_method.is_some_and(|first| first != request.method().as_str());
        let mut selection = Selection { charges: Vec::with_capacity(4), accounts: Vec::new() };
        let wanted = |policy: &ActivePolicy| match asker {
            Asker::Only(names)
                if !names.iter().any(|name| name.eq_ignore_ascii_case(policy.name())) =>
            {
                false
            }
            _ => !pass.is_paid(policy.index),
        };
        // What an `only` layer charges is refunded if an inner layer refuses.
        match pass.active.select_for(
            request,
            wanted,
            matches!(asker, Asker::Only(_)),
            &mut selection,
        ) {
            Ok(unproven) => {
                (pass.charges, pass.accounts) = (selection.charges, selection.accounts);
                let route = if pass.active.has_shedders { route_of(request) } else { 0 };
                ask(pass, route, unproven)
            }
            Err((policy, fault)) => {
                Answer::Ready(Err(Refusal::from_fault(&pass, policy.name(), fault)))
            }
        }
    }
}

/// The answer is pending while a remote store decides or the request is in a queue.
#[inline(always)]
pub(super) fn ask(pass: Pass, route: u64, unproven: Option<Box<Unproven>>) -> Answer<Decided> {
    let active = &pass.active;
    if pass.accounts.iter().all(|account| account.is_charged)
        && (active.orders.is_empty() || !active.may_have_orders(&pass.charges))
    {
        return ask_store_and_gates(pass, route, unproven);
    }
    ask_under_orders(pass, route, unproven)
}

/// If the store fails here, the request goes on under the orders that this process knows of.
fn ask_under_orders(
    mut pass: Pass,
    route: u64,
    unproven: Option<Box<Unproven>>,
) -> Answer<Decided> {
    if pass.active.orders.is_unknown() && pass.waits_for_orders() {
        return Answer::Pending(Box::pin(async move {
            if pass.active.load_orders().await.is_err() && pass.active.orders.is_unknown() {
                pass.active.orders.replace(Vec::new());
            }
            ask_under_orders(pass, route, unproven).await
        }));
    }
    if let Err(refusal) = pass.follow_orders() {
        return Answer::Ready(Err(refusal));
    }
    ask_store_and_gates(pass, route, unproven)
}

/// Adaptive policies come last, so that a request which is refused anyway takes no seat.
#[inline(always)]
fn ask_store_and_gates(
    mut pass: Pass,
    route: u64,
    unproven: Option<Box<Unproven>>,
) -> Answer<Decided> {
    pass.split_off_adaptive(route);
    let has_arrivals = !pass.arrivals.is_empty();
    match ask_store(Arc::new(pass), unproven) {
        Answer::Ready(Ok(permit)) if has_arrivals => pass_gates(permit, 0),
        Answer::Pending(decided) if has_arrivals => {
            Answer::Pending(Box::pin(async { pass_gates(decided.await?, 0).await }))
        }
        answer => answer,
    }
}

#[inline]
fn ask_store(pass: Arc<Pass>, unproven: Option<Box<Unproven>>) -> Answer<Decided> {
    let conclude = move |pass: Arc<Pass>, reply: Result<Vec<Outcome>, StoreError>| {
        let refusal = Refusal::of(&pass, &reply);
        if !pass.accounts.is_empty() {
            pass.note_decision(reply.as_deref().unwrap_or_default(), refusal.is_none());
        }
        match refusal {
            Some(refusal) => Err(refusal),
            None => Ok(Permit::new(pass, reply.unwrap_or_default(), unproven)),
        }
    };
    match pass.active.counters.admit(&pass.charges) {
        Answer::Ready(reply) => match conclude(pass, reply) {
            Ok(permit) if permit.is_queued() => {
                let arrival = permit.now();
                Answer::Pending(Box::pin(async move { Ok(permit.wait(arrival, arrival).await) }))
            }
            decided => Answer::Ready(decided.inspect(|permit| permit.report_wait(Micros::ZERO))),
        },
        Answer::Pending(reply) => {
            let arrival = pass.active.lasting.clock.now().monotonic;
            Answer::Pending(Box::pin(async move {
                let permit = conclude(pass, reply.await)?;
                let decided = permit.now();
                Ok(permit.wait(arrival, decided).await)
            }))
        }
    }
}
