//! An admitted request, from the decision until its last charge has ended.

use std::fmt;
use std::sync::Arc;
use std::task::Context;

use http::{Extensions, Response};
use tower_quota_core::{
    Adjust, Answer, BoxFuture, Charge, Cost, End, Micros, Outcome, Reply, Verdict,
};
use tower_quota_wire::{Grpc, effective_status};

use super::active_policy::ActivePolicy;
use super::grpc_methods::Unproven;
use super::metering::Unbilled;
use super::nested::Pass;
use super::refusal::Refusal;
use super::running::Running;
use super::shedder::Seated;
use super::telemetry::Counted;
use crate::extension::{Decision, RunningCost, Standing};

/// A request admitted by [`Limiter::check`](crate::Limiter::check) or
/// [`Limiter::admit`](crate::Limiter::admit). Dropping it keeps the charges and frees the
/// concurrency slots.
//
// The layer's own permit can be dropped before the handler starts, and then takes all back. So
// disconnects, panics and timeouts need no code of their own.
pub struct Permit {
    pub(super) pass: Arc<Pass>,
    /// One under each adaptive policy, until the response begins.
    pub(super) seats: Vec<Seated>,
    /// One for each charge. A charge is open while its outcome has a receipt.
    outcomes: Vec<Outcome>,
    running: Option<Box<Running>>,
    unbilled: Unbilled,
    unproven: Option<Box<Unproven>>,
    /// When the standings were read. It is noted only if the headers will give an exact wait.
    read_at: Option<Micros>,
    /// It is waiting in a leaky bucket's queue.
    is_queued: bool,
    counted: bool,
}

/// Newer outcomes that a remote store has yet to send, each with the index of its charge.
pub(crate) type PendingOutcomes = BoxFuture<Vec<(usize, Outcome)>>;

impl Permit {
    #[inline]
    pub(super) fn new(
        pass: Arc<Pass>,
        outcomes: Vec<Outcome>,
        unproven: Option<Box<Unproven>>,
    ) -> Self {
        let mut permit = Self {
            unbilled: if pass.metered().next().is_some() {
                Unbilled::Everything
            } else {
                Unbilled::Nothing
            },
            pass,
            seats: Vec::new(),
            outcomes,
            running: None,
            unproven,
            read_at: None,
            is_queued: false,
            counted: false,
        };
        permit.is_queued = permit.pass.active.has_queues && permit.delay() > Micros::ZERO;
        permit.note_reading();
        permit
    }

    #[inline]
    fn note_reading(&mut self) {
        let Pass { active, charges, .. } = &*self.pass;
        let needs_time = |(charge, outcome)| active.needs_exact_wait(charge, outcome);
        self.read_at = charges.iter().zip(&self.outcomes).any(needs_time).then(|| self.now());
    }

    /// Where the caller stands under the first policy, unless it is unlimited or the store is down.
    pub fn standing(&self) -> Option<Standing> {
        self.decided()
            .next()
            .and_then(|(policy, charge, outcome)| Standing::of(policy.name(), charge, outcome))
    }

    /// The same under each policy, in file order.
    pub fn standings(&self) -> Vec<Standing> {
        self.decided()
            .filter_map(|(policy, charge, outcome)| Standing::of(policy.name(), charge, outcome))
            .collect()
    }

    /// Gives each charge whose unit `cost` names that final price, and keeps the others as they are.
    pub fn settle_with(mut self, cost: &Cost) {
        self.end_at(cost);
    }

    /// Replaces each charge by its final price. 0 refunds it.
    pub fn settle(mut self, price: u64) {
        self.unbilled.bill_rest(&self.pass, &self.outcomes, |_| Some(price));
        (0..self.outcomes.len()).for_each(|index| _ = self.end(index, End::Price(price)));
    }

    #[inline]
    fn decided(&self) -> impl Iterator<Item = (&ActivePolicy, &Charge, &Outcome)> {
        let decided = self.pass.charges.iter().zip(&self.outcomes);
        decided
            .map(|(charge, outcome)| (&self.pass.active.policies[charge.policy], charge, outcome))
    }

    pub(super) fn now(&self) -> Micros {
        self.pass.active.lasting.clock.now().monotonic
    }

    /// How long the request has to stay in leaky buckets' queues.
    #[inline]
    fn delay(&self) -> Micros {
        self.decided().map(|(policy, _, outcome)| delay(policy, outcome)).max().unwrap_or_default()
    }

    #[inline]
    pub(super) fn is_queued(&self) -> bool {
        self.is_queued
    }

    /// Waits out the delay, if there is one, and reads the standings as of then.
    pub(super) async fn wait(mut self, arrival: Micros, decided: Micros) -> Self {
        if self.is_queued() {
            let Pass { active, charges, .. } = &*self.pass;
            active.lasting.clock.sleep_until(decided + self.delay()).await;
            let peeks = gather(
                charges.iter().map(|charge| active.counters.peek(charge)).enumerate().collect(),
            );
            self.update(peeks.await);
            self.is_queued = false;
        }
        self.report_wait(self.now() - arrival);
        self
    }

    #[inline]
    pub(super) fn report_wait(&self, waited: Micros) {
        if !self.pass.active.has_queues {
            return;
        }
        for (policy, ..) in self.decided() {
            if self.pass.active.rules[policy.index].max_wait > Micros::ZERO && !policy.is_shadow {
                policy.instruments.queued(waited.into());
            }
        }
    }

    /// From here on the charges are kept, unless an inner layer refuses the request.
    #[inline]
    pub(crate) fn start(&self) {
        self.pass.start();
    }

    /// Tells inner layers what is charged and, `with_decision`, the handler where the caller stands.
    #[inline]
    pub(crate) fn announce(&self, extensions: &mut Extensions, with_decision: bool) {
        extensions.insert(Arc::clone(&self.pass));
        if with_decision {
            let enforced = self.decided().filter(|(policy, ..)| !policy.is_shadow);
            let standings = enforced.filter_map(|(policy, charge, outcome)| {
                Standing::of(policy.name(), charge, outcome)
            });
            extensions.get_or_insert_default::<Decision>().standings.extend(standings);
        }
    }

    /// Ends the charges whose price the response's status and `Cost` decide.
    #[inline]
    pub(crate) fn settle_by<B>(&mut self, response: &Response<B>) -> Option<PendingOutcomes> {
        let extensions = response.extensions();
        // A handler that answers although its sub-request was refused has run.
        if !self.pass.handler_ran()
            && response.status().is_success()
            && extensions.get::<Refusal>().is_none()
        {
            self.pass.start();
        }
        if !self.count_if_handler_ran() {
            self.seats.clear();
            self.take_back();
            return None;
        }
        if !self.seats.is_empty() {
            let status = effective_status(response.status(), response.headers());
            self.seats.drain(..).for_each(|seat| seat.finish(status));
        }
        self.running = extensions
            .get::<RunningCost>()
            .map(|cost| Running::new(cost.clone(), &self.pass, &self.outcomes));
        let cost =
            extensions.get::<Cost>().inspect(|cost| self.pass.active.warn_of_unknown_units(cost));
        let succeeded = || Grpc::is_success(response.status(), response.headers());
        let proven = self
            .unproven
            .take()
            .filter(|unproven| succeeded() && unproven.learn(&self.pass.active));
        if let Unbilled::Everything = self.unbilled {
            let moved = proven.as_ref().map_or(&[][..], |proven| &proven.accounts);
            self.unbilled.bill_response(&self.pass, &self.outcomes, moved, response);
        }

        let mut pending = Vec::new();
        for index in 0..self.outcomes.len() {
            let charge = &self.pass.charges[index];
            let policy = &self.pass.active.policies[charge.policy];
            let streamed = |running: &Running| running.cost.total().get(&policy.unit).is_some();
            let price =
                match policy.counts(|| effective_status(response.status(), response.headers())) {
                    _ if charge.is_slot() => continue,
                    true if self.running.as_deref().is_some_and(streamed) => continue,
                    true => cost.and_then(|cost| cost.get(&policy.unit)).unwrap_or(charge.cost),
                    false => 0,
                };
            // A shadow policy may not delay a response, and a hidden one has no need to.
            let mut shown = policy.advertised && price != charge.cost;
            let reply = match proven.as_ref().and_then(|proven| proven.moved(charge)) {
                Some(moved) if self.outcomes[index].receipt.is_some() => {
                    self.end(index, End::Price(0));
                    shown = true;
                    drop(self.pass.active.counters.adjust(&moved, Adjust::spend(price)));
                    Some(self.pass.active.counters.peek(&moved))
                }
                _ => self.end(index, End::Price(price)),
            };
            match reply {
                Some(Answer::Ready(Ok(newer))) => self.update([(index, newer)]),
                Some(reply) if shown => pending.push((index, reply)),
                _ => {}
            }
        }
        (!pending.is_empty()).then(|| gather(pending))
    }

    /// The inner service has failed, which is billed as an answer of 500 would be.
    #[cold]
    pub(crate) fn fail(mut self) {
        if self.pass.handler_ran() {
            self.unbilled.bill_failure(&self.pass, &self.outcomes);
        }
    }

    /// Takes newer standings. The verdicts and the receipts stay.
    pub(crate) fn update(&mut self, outcomes: impl IntoIterator<Item = (usize, Outcome)>) {
        for (index, newer) in outcomes {
            self.outcomes[index].standing = newer.standing.or(self.outcomes[index].standing);
        }
        self.note_reading();
    }

    #[inline]
    pub(crate) fn write_headers<B>(&self, response: &mut Response<B>) {
        let active = &self.pass.active;
        self.pass.report(&self.outcomes, |charges, outcomes| {
            // Inner layers read their standings later than this one.
            let read_at = self.read_at.filter(|_| charges.len() == self.outcomes.len());
            let age = read_at.map_or(Micros::ZERO, |read_at| self.now() - read_at);
            active.write_admitted_headers(response, charges, outcomes, age)
        });
    }

    /// Whether a slot or a running cost is still open.
    #[inline]
    pub(crate) fn needed_until_body_ends(&self) -> bool {
        self.outcomes.iter().any(|outcome| outcome.receipt.is_some())
            || !matches!(self.unbilled, Unbilled::Nothing)
    }

    pub(crate) fn poll_running(&mut self, cx: &mut Context<'_>) {
        if let Some(running) = &mut self.running
            && running.poll(&self.pass, &self.outcomes, cx)
        {
            self.unbilled.bill_streams(&self.pass, &self.outcomes, &running.cost.total());
        }
    }

    /// Ends a charge unless it has ended. The store is asked only if that can change something.
    #[inline(always)]
    fn end(&mut self, index: usize, end: End) -> Option<Reply<Outcome>> {
        let (charge, receipt) = (&self.pass.charges[index], self.outcomes[index].receipt.take()?);
        let (active, outcome) = (&self.pass.active, &self.outcomes[index]);
        let matters = charge.must_end() || end != End::Price(charge.cost);
        let reply = matters.then(|| active.counters.end(charge, receipt, end));
        if !self.pass.accounts.is_empty() {
            let paid = self.running.as_ref().map_or(0, |running| running.paid[index]);
            return self.pass.note_price(
                (charge, outcome),
                end.price().saturating_add(paid),
                reply,
            );
        }
        reply
    }

    /// A request counts as admitted only once no inner layer can refuse it.
    #[inline]
    fn count_if_handler_ran(&mut self) -> bool {
        let ran = self.pass.handler_ran();
        if ran && !std::mem::replace(&mut self.counted, true) {
            let admitting = self.decided().filter(|(.., outcome)| !outcome.verdict.is_refusal());
            admitting.for_each(|(policy, ..)| policy.instruments.count(Counted::Admitted));
        }
        ran
    }

    /// Ends the charges of a request that never ran.
    fn take_back(&mut self) {
        self.unbilled = Unbilled::Nothing;
        let Pass { active, charges, .. } = &*self.pass;
        let abandoned = &mut self.pass.reports().abandoned;
        let is_open = |(_, outcome): &(&Charge, Outcome)| outcome.receipt.is_some();
        let mut open: Vec<_> =
            charges.iter().zip(self.outcomes.drain(..)).filter(is_open).collect();
        let has_left = |(charge, outcome): &mut (&Charge, Outcome)| {
            self.is_queued && delay(&active.policies[charge.policy], outcome) > Micros::ZERO
        };
        for (charge, outcome) in open.extract_if(.., has_left) {
            let reply =
                outcome.receipt.map(|receipt| active.counters.end(charge, receipt, End::NeverRan));
            reply.into_iter().for_each(|reply| abandoned.leave(charge.policy, reply));
        }
        for (charge, outcome) in open {
            outcome.receipt.into_iter().for_each(|receipt| abandoned.end(active, *charge, receipt));
        }
    }

    /// Ends what is still open at the running cost, or else at what it was charged.
    fn keep_charges(&mut self) {
        let total = self.running.as_ref().map(|running| running.cost.total()).unwrap_or_default();
        self.end_at(&total);
    }

    fn end_at(&mut self, total: &Cost) {
        self.pass.active.warn_of_unknown_units(total);
        self.unbilled.bill_streams(&self.pass, &self.outcomes, total);
        self.unbilled.bill_rest(&self.pass, &self.outcomes, |unit| total.get(unit));
        for index in 0..self.outcomes.len() {
            let (charge, paid) = (
                &self.pass.charges[index],
                self.running.as_ref().map_or(0, |running| running.paid[index]),
            );
            let price = total.get(&self.pass.active.policies[charge.policy].unit);
            self.end(
                index,
                End::Price(price.map_or(charge.cost, |price| price.saturating_sub(paid))),
            );
        }
    }
}

impl Drop for Permit {
    #[inline]
    fn drop(&mut self) {
        // Whoever asked for a permit in a handler drops it when the work is done.
        if self.pass.in_handler {
            self.seats.drain(..).for_each(|seat| seat.finish(200));
        }
        if !self.count_if_handler_ran() {
            self.take_back();
        } else if self.needed_until_body_ends() || self.running.is_some() {
            self.keep_charges();
        }
    }
}

impl fmt::Debug for Permit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Permit").field(&self.standing()).finish()
    }
}

#[inline]
fn delay(policy: &ActivePolicy, outcome: &Outcome) -> Micros {
    match outcome.verdict {
        Verdict::Admitted { delay } if policy.delays => delay,
        _ => Micros::ZERO,
    }
}

/// A reply that fails is left out, so the older standing stays.
pub(super) fn gather(replies: Vec<(usize, Reply<Outcome>)>) -> PendingOutcomes {
    Box::pin(async {
        let mut outcomes = Vec::new();
        for (index, reply) in replies {
            outcomes.extend(reply.await.map(|outcome| (index, outcome)));
        }
        outcomes
    })
}
