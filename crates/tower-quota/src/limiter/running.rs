//! Paying for a streamed response as its cost grows, and telling the stream what is left.

use std::sync::{Arc, Mutex};
use std::task::Context;

use tower_quota_core::{Adjust, BoxFuture, Charge, Clock, Micros, Outcome, Reply};

use super::seams::Streams;
use super::state::RequestState;
use crate::policies::{ActivePolicy, Totals, Transfer};
use crate::stream::{Draw, RunningCost};

const INTERVAL: Micros = Micros::SECOND;

/// Newer outcomes that a remote store has yet to send, each with the index of its charge.
pub(crate) type PendingOutcomes = BoxFuture<Vec<(usize, Outcome)>>;

pub(super) type Replies = Vec<(usize, Reply<Outcome>)>;

/// What a response's body has cost so far.
#[derive(Clone)]
pub(super) struct Spending {
    pub(super) cost: Option<RunningCost>,
    /// Its bytes, if a policy counts them as they go.
    pub(super) transfer: Option<Transfer>,
}

impl Spending {
    /// `None` if the body costs nothing more.
    pub(super) fn totals(&self) -> Option<Totals> {
        let cost = self.cost.as_ref().map(RunningCost::total);
        (cost.is_some() || self.transfer.is_some())
            .then(|| Totals { cost: cost.unwrap_or_default(), transfer: self.transfer })
    }
}

/// The mutexes are never locked. They only let a body that holds this be `Sync`.
pub(super) struct Running {
    spending: Spending,
    pub(super) streams: Streams,
    /// The status in the response's head.
    status: u16,
    /// For each charge, what has been spent beyond its cost so far.
    pub(super) paid: Vec<u64>,
    /// For each charge that limits the running cost.
    draws: Vec<Option<Arc<Draw>>>,
    began: Micros,
    due: Micros,
    /// The quota ran out, and was paid for at once, since the last payment that was due.
    has_paid_early: bool,
    timer: Option<Mutex<BoxFuture<()>>>,
    /// The standings that were asked for after the last payment.
    standings: Option<Mutex<PendingOutcomes>>,
}

impl Running {
    pub(super) fn new(
        spending: Spending,
        streams: Streams,
        status: u16,
        state: &RequestState,
    ) -> Box<Self> {
        let (began, charges) = (state.compiled.now(), state.selection.charges.len());
        Box::new(Self {
            spending,
            streams,
            status,
            paid: vec![0; charges],
            draws: vec![None; charges],
            began,
            due: began + INTERVAL,
            has_paid_early: false,
            timer: None,
            standings: None,
        })
    }

    /// Joins the caller's other streams, and pays for a body's `declared` length. The head has to wait for the
    /// replies, since the standings of the admission leave out all that has been spent since.
    pub(super) fn begin(
        &mut self,
        state: &RequestState,
        outcomes: &[Outcome],
        declared: Option<u64>,
    ) -> Replies {
        let (compiled, mut replies) = (&state.compiled, Vec::new());
        let named = self.spending.cost.as_ref().map(RunningCost::total).unwrap_or_default();
        let transfer = self.spending.transfer.zip(declared);
        let transfer = transfer.map(|(so_far, sent)| Transfer { sent, ..so_far });
        let whole = Totals { transfer, ..Totals::default() };
        for (index, policy, charge) in open_charges(state, outcomes, self.status) {
            if let Some(cost) =
                self.spending.cost.as_ref().filter(|_| named.get(&policy.unit).is_some())
            {
                if !policy.rule.shadow {
                    let balance = compiled.shared.balances.get_or_add(policy, charge.key);
                    let draw = Arc::new(Draw::new(balance, &policy.unit, charge, &outcomes[index]));
                    cost.draw_on(Arc::clone(&draw));
                    replies.push((index, ask(state, charge, &draw)));
                    self.draws[index] = Some(draw);
                }
            } else if let Some(price) = whole.price(policy, charge) {
                self.pay_up_to(price, state, index);
                if policy.is_advertised {
                    replies.push((index, compiled.counters.peek(charge)));
                }
            }
        }
        replies
    }

    pub(super) fn count_sent(&mut self, bytes: usize) {
        if let Some(transfer) = &mut self.spending.transfer {
            transfer.sent += bytes as u64;
        }
    }

    /// About once a second, spends what the cost has grown beyond the charges that are open. Once the quota has run
    /// out it does so at once, so that the store admits no further stream.
    pub(super) fn poll(
        &mut self,
        state: &RequestState,
        outcomes: &[Outcome],
        cx: &mut Context<'_>,
    ) {
        let is_due = self.poll_due(&*state.compiled.shared.clock, cx);
        let has_run_out = || self.spending.cost.as_ref().is_some_and(RunningCost::has_run_out);
        if is_due || !self.has_paid_early && has_run_out() {
            self.has_paid_early = !is_due;
            self.pay(state, outcomes, is_due);
        }
        let asked = self.standings.as_mut().and_then(|standings| standings.get_mut().ok());
        if asked.is_some_and(|standings| standings.as_mut().poll(cx).is_ready()) {
            self.standings = None;
        }
    }

    pub(super) fn totals(&self) -> Totals {
        self.spending.totals().unwrap_or_default()
    }

    /// Whether it is the price under `policy`. One that counts only failures has none while the stream goes well.
    pub(super) fn pays_for(&self, policy: &ActivePolicy) -> bool {
        policy.counts(self.status) && self.totals().have_price_for(policy)
    }

    /// The body has ended. Gives back what was paid for bytes that were never sent, and returns the totals.
    pub(super) fn finish(&mut self, state: &RequestState, outcomes: &[Outcome]) -> Totals {
        for draw in self.draws.iter().flatten() {
            draw.stop();
        }
        let (compiled, totals) = (&state.compiled, self.totals());
        compiled.matcher.warn_of_unknown_units(&totals.cost);
        for (index, policy, charge) in open_charges(state, outcomes, self.status) {
            let owed = totals.price(policy, charge).map(|price| price.saturating_sub(charge.cost));
            if let Some(owed) = owed.filter(|&owed| owed < self.paid[index]) {
                let amount = std::mem::replace(&mut self.paid[index], owed) - owed;
                let (mut settled, age) = (*charge, compiled.now() - self.began);
                settled.refundable = false;
                drop(compiled.counters.adjust(&settled, Adjust::Refund { amount, age }));
            }
        }
        state.streamed(outcomes, &mut self.streams, &totals);
        totals
    }

    fn pay(&mut self, state: &RequestState, outcomes: &[Outcome], is_due: bool) {
        let (totals, mut peeks) = (self.totals(), Vec::new());
        let asks = is_due && self.spending.cost.as_ref().is_some_and(RunningCost::is_watched);
        for (index, policy, charge) in open_charges(state, outcomes, self.status) {
            let Some(price) = totals.price(policy, charge) else { continue };
            if self.pay_up_to(price, state, index) {
                drop(state.ended((charge, &outcomes[index]), price, None));
            }
            if asks && let Some(draw) = &self.draws[index] {
                peeks.push((index, ask(state, charge, draw)));
            }
        }
        state.streamed(outcomes, &mut self.streams, &totals);
        if !peeks.is_empty() {
            self.standings = Some(gather(peeks).into());
        }
    }

    /// Returns whether anything was owed.
    fn pay_up_to(&mut self, price: u64, state: &RequestState, index: usize) -> bool {
        let charge = &state.selection.charges[index];
        let owed = price.saturating_sub(charge.cost).saturating_sub(self.paid[index]);
        if owed == 0 {
            return false;
        }
        let spend = || drop(state.compiled.counters.adjust(charge, Adjust::spend(owed)));
        match &self.draws[index] {
            Some(draw) => draw.pay(owed, spend),
            None => spend(),
        }
        self.paid[index] += owed;
        true
    }

    /// Whether it is time to pay. The task is woken when it next is, should the stream be idle then.
    fn poll_due(&mut self, clock: &dyn Clock, cx: &mut Context<'_>) -> bool {
        let now = clock.now().monotonic;
        let is_due = now >= self.due;
        if is_due {
            (self.due, self.timer) = (now + INTERVAL, None);
        }
        if clock.can_sleep() {
            let timer = self.timer.get_or_insert_with(|| clock.sleep_until(self.due).into());
            if timer.get_mut().is_ok_and(|timer| timer.as_mut().poll(cx).is_ready()) {
                self.timer = None;
                cx.waker().wake_by_ref();
            }
        }
        is_due
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        for (draw, &paid) in self.draws.iter().zip(&self.paid) {
            if let Some(draw) = draw {
                draw.close(paid);
            }
        }
    }
}

/// The charges that have not ended and that a response with `status` keeps, each with its index.
fn open_charges<'a>(
    state: &'a RequestState,
    outcomes: &'a [Outcome],
    status: u16,
) -> impl Iterator<Item = (usize, &'a ActivePolicy, &'a Charge)> {
    state.selection.charges.iter().enumerate().filter_map(move |(index, charge)| {
        let policy = &*state.compiled.policies[charge.policy];
        (outcomes[index].receipt.is_some() && policy.counts(status))
            .then_some((index, policy, charge))
    })
}

/// Brings what a stream may still spend up to date.
fn ask(state: &RequestState, charge: &Charge, draw: &Draw) -> Reply<Outcome> {
    draw.set_forbidden(state.forbidden(charge, charge.limit.into()).is_some());
    draw.ask(|| state.compiled.counters.peek(charge))
}

/// A reply that fails is left out, so the older standing stays.
pub(super) fn gather(replies: Replies) -> PendingOutcomes {
    Box::pin(async {
        let mut outcomes = Vec::new();
        for (index, reply) in replies {
            if let Ok(outcome) = reply.await {
                outcomes.push((index, outcome));
            }
        }
        outcomes
    })
}
