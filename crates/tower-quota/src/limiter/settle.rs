//! Giving a permit's charges their final price, and ending each exactly once.

use std::task::Context;

use bytes::Bytes;
use http::{Extensions, HeaderMap, Response, StatusCode};
use http_body::Frame;
use tower_quota_core::{Adjust, Answer, Charge, Cost, End, Micros, Outcome, Reply};
use tower_quota_wire::{Grpc, effective_status};

use super::permit::{Permit, Stage, delay};
use super::running::{PendingOutcomes, Replies, Running, Spending, gather};
use super::seams::{Streams, is_billed_at_end};
use super::sent::Sent;
use super::state::RequestState;
use crate::extension::Answered;
use crate::policies::{ActivePolicy, SENT};
use crate::response::Refusal;
use crate::stream::RunningCost;

/// The final price of a charge, if it is not what was charged.
type Price<'a> = &'a dyn Fn(&ActivePolicy, &Charge) -> Option<u64>;

impl Permit {
    /// Gives each charge whose unit `cost` names that final price, and keeps the others as they are.
    pub fn settle_with(mut self, cost: &Cost) {
        self.state.compiled.matcher.warn_of_unknown_units(cost);
        self.settle_all(&|policy, charge| policy.price(cost, charge));
    }

    /// Replaces each charge by its final price. 0 refunds it.
    pub fn settle(mut self, price: u64) {
        self.settle_all(&|_, _| Some(price));
    }

    fn settle_all(&mut self, price: Price<'_>) {
        if let Some(further) = self.further() {
            further.settle_all(price);
        }
        self.end_all(price);
    }

    /// Ends the charges whose price the response's status, `Cost` and `length` decide.
    #[inline]
    pub(crate) fn settle_by<B>(
        &mut self,
        response: &Response<B>,
        length: fn(&B) -> Option<u64>,
    ) -> Option<PendingOutcomes> {
        let extensions = response.extensions();
        let names_no_price =
            || extensions.get::<Cost>().is_none() && extensions.get::<RunningCost>().is_none();
        if self.state.selection.is_plain
            && self.state.handler_ran()
            && (extensions.is_empty() || names_no_price())
        {
            self.count_admission();
            self.stage = Stage::Over;
            return None;
        }
        self.settle_each_charge(
            response.status(),
            response.headers(),
            extensions,
            self.sent_with(response, length),
        )
    }

    fn settle_each_charge(
        &mut self,
        status: StatusCode,
        headers: &HeaderMap,
        extensions: &Extensions,
        sent: Sent,
    ) -> Option<PendingOutcomes> {
        if !self.state.handler_ran() {
            // A handler that answers although its sub-request was refused has run.
            if !status.is_success() || extensions.get::<Refusal>().is_some() {
                self.take_back();
                return None;
            }
            self.state.start();
        }
        if let Some(further) = self.further() {
            drop(further.settle_each_charge(status, headers, extensions, sent));
        }
        self.count_admission();
        self.stage = Stage::Priced;
        let (own, cost) = (extensions.get::<Cost>(), extensions.get::<RunningCost>().cloned());
        let (with_bytes, spending, declared) = match sent {
            Sent::Uncounted => (None, Spending { cost, sent: None }, None),
            Sent::Known(length) => (
                Some(own.cloned().unwrap_or_default().with(SENT, length)),
                Spending { cost, sent: None },
                None,
            ),
            Sent::Streamed(declared) => (None, Spending { cost, sent: Some(0) }, declared),
        };
        let (cost, so_far, meant) =
            (with_bytes.as_ref().or(own), spending.total(), effective_status(status, headers));
        let answer = Answered { cost, running: so_far.as_ref(), ..Answered::with_status(meant) };
        self.warn_of_slots_left_behind(status);
        self.free_seats(meant);
        if let Some(cost) = cost {
            self.state.compiled.matcher.warn_of_unknown_units(cost);
        }
        let method = self.state.selection.unconfirmed.as_ref();
        if method.is_some_and(|method| Grpc::is_success(status, headers) && method.confirm()) {
            self.extras().has_confirmed_method = true;
        }
        let awaited = self.awaited_status(status, headers, answer);
        let concerns =
            |policy| awaited.as_ref().is_none_or(|awaited| !awaited.policies.contains(&policy));
        let answer = Answered { concerns: &concerns, ..answer };
        let streams = self.bill(answer);
        if let Some(upload) = self.upload().filter(|_| meant < 400) {
            upload.begin_billing();
        }
        let mut replies = self.end_answered(answer);
        if so_far.is_some() {
            let mut running = Running::new(spending, streams, meant, &self.state);
            for (index, reply) in running.begin(&self.state, &self.outcomes, declared) {
                match reply {
                    Answer::Ready(newer) => self.update(newer.map(|newer| (index, newer))),
                    reply => replies.push((index, reply)),
                }
            }
            self.extras().running = Some(running);
        }
        if awaited.is_some() {
            self.extras().awaited = awaited;
        }
        if so_far.is_none() && !self.needed_until_body_ends() {
            self.stage = Stage::Over;
        }
        (!replies.is_empty()).then(|| gather(replies))
    }

    /// Tells the ledger of an answer, and returns what is billed later.
    pub(super) fn bill(&self, answer: Answered<'_>) -> Streams {
        let method =
            self.state.selection.unconfirmed.as_ref().filter(|_| self.has_confirmed_method());
        self.state.answered(&self.outcomes, method.map_or(&[], |method| &method.accounts), answer)
    }

    fn has_confirmed_method(&self) -> bool {
        self.extras.as_ref().is_some_and(|extras| extras.has_confirmed_method)
    }

    /// Ends the charges that an answer prices. Returns the standings that a remote store has yet to send.
    pub(super) fn end_answered(&mut self, answer: Answered<'_>) -> Replies {
        let (is_confirmed, mut pending) = (self.has_confirmed_method(), Vec::new());
        for index in 0..self.outcomes.len() {
            let charge = &self.state.selection.charges[index];
            let policy = &self.state.compiled.policies[charge.policy];
            let price = match policy.counts(answer.status) {
                _ if charge.is_slot() || !(answer.concerns)(charge.policy) => continue,
                true if answer.streams(policy) => continue,
                true => answer.price(policy, charge).unwrap_or(charge.cost),
                false => 0,
            };
            // A shadow policy may not delay a response, and a hidden one has no need to.
            let has_uploaded = policy.counts_request_bytes() && self.upload().is_some();
            let is_shown = policy.is_advertised && (price != charge.cost || has_uploaded);
            let (reply, is_shown) =
                match is_confirmed.then(|| self.move_to_own_method(index, price)).flatten() {
                    Some(reply) => (Some(reply), true),
                    None => (self.end(index, price), is_shown),
                };
            match reply {
                Some(Answer::Ready(Ok(newer))) => self.update([(index, newer)]),
                Some(reply) if is_shown => pending.push((index, reply)),
                _ => {}
            }
        }
        pending
    }

    /// Moves a charge from a gRPC service's shared key to that of the method which has now answered.
    #[cold]
    fn move_to_own_method(&mut self, index: usize, price: u64) -> Option<Reply<Outcome>> {
        self.outcomes[index].receipt?;
        let selection = &self.state.selection;
        let moved = selection.unconfirmed.as_ref()?.moved(&selection.charges[index])?;
        self.end(index, 0);
        let counters = &self.state.compiled.counters;
        drop(counters.adjust(&moved, Adjust::spend(price)));
        Some(counters.peek(&moved))
    }

    /// The inner service has failed, which is billed as an answer of 500 would be.
    #[cold]
    pub(crate) fn fail(&mut self) {
        if self.state.handler_ran() {
            if let Some(further) = self.further() {
                further.fail();
            }
            self.count_admission();
            self.stage = Stage::Priced;
            self.bill(Answered::with_status(500));
            // Those that count a 500 have had their answer.
            for index in 0..self.outcomes.len() {
                let charge = &self.state.selection.charges[index];
                let policy = &self.state.compiled.policies[charge.policy];
                if policy.goes_by_status() && policy.counts(500) {
                    self.end(index, charge.cost);
                }
            }
        }
    }

    /// Whether a slot, a running cost or a status is still open.
    #[inline]
    pub(crate) fn needed_until_body_ends(&self) -> bool {
        self.stage != Stage::Over && self.has_open_parts()
    }

    fn has_open_parts(&self) -> bool {
        self.outcomes.iter().any(|outcome| outcome.receipt.is_some())
            || self.extras.as_ref().is_some_and(|extras| {
                extras.running.as_ref().is_some_and(|running| is_billed_at_end(&running.streams))
                    || extras.awaited.is_some()
                    || extras.further.as_ref().is_some_and(Self::needed_until_body_ends)
            })
    }

    pub(crate) fn poll_running(&mut self, cx: &mut Context<'_>) {
        if let Some(running) = self.extras.as_mut().and_then(|extras| extras.running.as_mut()) {
            running.poll(&self.state, &self.outcomes, cx);
        }
        if let Some(further) = self.further() {
            further.poll_running(cx);
        }
    }

    /// The body has given this frame.
    pub(crate) fn watch(&mut self, frame: &Frame<Bytes>) {
        if let Some(further) = self.further() {
            further.watch(frame);
        }
        if let Some(running) = self.extras.as_mut().and_then(|extras| extras.running.as_mut()) {
            running.count_sent(frame.data_ref().map_or(0, Bytes::len));
        }
        self.watch_for_status(frame);
    }

    pub(super) fn running_total(&self) -> Option<Cost> {
        self.running().map(Running::total)
    }

    fn running(&self) -> Option<&Running> {
        self.extras.as_ref()?.running.as_deref()
    }

    /// A request counts as admitted only once no inner layer can refuse it.
    #[inline]
    fn count_admission(&self) {
        if cfg!(feature = "metrics") {
            for (policy, ..) in self.decided().filter(|(.., outcome)| !outcome.verdict.is_refusal())
            {
                policy.instruments.admitted();
            }
        }
    }

    /// Ends a charge unless it has ended. The store is asked only if that can change something. `price`
    /// leaves out what a running cost has paid.
    #[inline]
    pub(super) fn end(&mut self, index: usize, price: u64) -> Option<Reply<Outcome>> {
        let (charge, receipt) =
            (&self.state.selection.charges[index], self.outcomes[index].receipt.take()?);
        let matters = charge.must_end() || price != charge.cost;
        let reply = matters.then(|| self.state.compiled.end(charge, receipt, End::Price(price)));
        let paid = self.running().map_or(0, |running| running.paid[index]);
        self.state.ended((charge, &self.outcomes[index]), price.saturating_add(paid), reply)
    }

    /// Ends all that is open. With no `price`, a charge stays as it is.
    fn end_all(&mut self, price: Price<'_>) {
        // Whoever asked for a permit in a handler lets go of it when the work is done.
        if self.state.in_handler {
            self.free_seats(200);
        }
        if std::mem::replace(&mut self.stage, Stage::Over) == Stage::Admitted {
            self.count_admission();
            self.state.settled(&self.outcomes, |charge| {
                let policy = &self.state.compiled.policies[charge.policy];
                // An upload whose client has gone is billed as one that failed.
                let is_unbilled = policy.definition.count_bytes.is_some() && !self.state.in_handler;
                price(policy, charge).or(is_unbilled.then_some(0))
            });
        }
        for index in 0..self.outcomes.len() {
            let charge = &self.state.selection.charges[index];
            let paid = self.running().map_or(0, |running| running.paid[index]);
            let price = price(&self.state.compiled.policies[charge.policy], charge);
            self.end(index, price.map_or(charge.cost, |price| price.saturating_sub(paid)));
        }
    }

    /// Ends the charges of a request that never ran.
    fn take_back(&mut self) {
        self.stage = Stage::Over;
        let is_queued = self.extras.take().is_some_and(|extras| extras.is_queued);
        let (RequestState { compiled, selection, .. }, mut outcomes) =
            (&*self.state, std::mem::take(&mut self.outcomes));
        let abandoned = &mut self.state.reports().abandoned;
        for (charge, outcome) in selection.charges.iter().zip(&mut outcomes) {
            let has_left =
                is_queued && delay(&compiled.policies[charge.policy], outcome) > Micros::ZERO;
            if let Some(receipt) = outcome.receipt.take_if(|_| has_left) {
                let reply = compiled.counters.end(charge, receipt, End::NeverRan);
                abandoned.get_or_insert_default().leave(charge.policy, reply);
            }
        }
        for (charge, outcome) in selection.charges.iter().zip(outcomes) {
            match (outcome.receipt, &mut *abandoned) {
                (Some(receipt), Some(abandoned)) => abandoned.end(compiled, *charge, receipt),
                (Some(receipt), None) => drop(compiled.end(charge, receipt, End::NeverRan)),
                (None, _) => {}
            }
        }
    }

    /// Ends what is still open at the running cost, or else at what it was charged.
    fn close(&mut self) {
        if !self.state.handler_ran() {
            return self.take_back();
        }
        self.further();
        self.hand_slots_to_socket();
        self.give_up_on_status();
        self.excuse_unanswered();
        let running = self.extras.as_mut().and_then(|extras| extras.running.as_mut());
        match running.map(|running| running.finish(&self.state, &self.outcomes)) {
            Some(total) => self.end_all(&|policy, charge| policy.price(&total, charge)),
            None => self.end_all(&|_, _| None),
        }
    }

    /// A charge that is kept only because no status has come counts toward the limit, but must start no block.
    fn excuse_unanswered(&self) {
        for (policy, charge, outcome) in self.decided() {
            let is_streamed = || self.running().is_some_and(|running| running.pays_for(policy));
            if let Some(receipt) = outcome.receipt
                && policy.goes_by_status()
                && policy.rule.block_for > Micros::ZERO
                && !is_streamed()
            {
                let counts_for = Micros(receipt.mark) - receipt.at;
                drop(self.state.compiled.counters.adjust(charge, Adjust::Excuse(counts_for)));
            }
        }
    }
}

impl Drop for Permit {
    #[inline]
    fn drop(&mut self) {
        if self.stage != Stage::Over {
            self.close();
        }
    }
}
