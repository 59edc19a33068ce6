//! Giving a permit's charges their final price. [`close`](super::close) ends them.

use std::task::Context;

use bytes::Bytes;
use http::{Extensions, HeaderMap, Response, StatusCode};
use http_body::Frame;
use tower_quota_core::{Answer, Cost};
use tower_quota_wire::{CONTENT_BYTES, effective_status};

use super::close::Price;
use super::permit::{Permit, Stage};
use super::running::{PendingOutcomes, Replies, Running, Spending, gather};
use super::seams::Streams;
use super::sent::Sent;
use super::upload::Upload;
use crate::extension::Answered;
use crate::policies::{Totals, Transfer};
use crate::response::Refusal;
use crate::stream::RunningCost;

impl Permit {
    /// Gives each charge whose unit `cost` names that final price, and keeps the others as they are.
    pub fn settle_with(mut self, cost: &Cost) {
        self.state.compiled.matcher.warn_of_unknown_units(cost);
        self.settle_all(&|policy, _| cost.get(&policy.unit));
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
        let has_upload = self.state.selection.upload_bytes > 0;
        let (known, transfer, declared) = match sent {
            Sent::Uncounted => (None, None, None),
            Sent::Known(sent) => (Some(Transfer { has_upload, sent }), None, None),
            Sent::Streamed(declared) => (None, Some(Transfer { has_upload, sent: 0 }), declared),
        };
        let totals = Totals { cost: own.cloned().unwrap_or_default(), transfer: known };
        let spending = Spending { cost, transfer };
        let so_far = spending.totals();
        // A gRPC status counts as the HTTP one that it stands for.
        let effective = effective_status(status, headers);
        let answer = Answered {
            totals: Some(&totals),
            running: so_far.as_ref(),
            ..Answered::with_status(effective)
        };
        self.warn_of_slots_left_behind(status);
        self.free_seats(effective);
        if let Some(cost) = own {
            self.state.compiled.matcher.warn_of_unknown_units(cost);
        }
        self.confirm_method(status, headers);
        let awaited = self.awaited_status(status, headers, answer);
        let concerns =
            |policy| awaited.as_ref().is_none_or(|awaited| !awaited.policies.contains(&policy));
        let answer = Answered { concerns: &concerns, ..answer };
        let streams = self.bill(answer);
        if let Some(upload) = self.upload()
            && effective < 400
            && own.is_none_or(|own| own.get(CONTENT_BYTES).is_none())
        {
            upload.begin_billing();
        }
        let mut replies = self.end_answered(answer);
        if so_far.is_some() {
            let mut running = Running::new(spending, streams, effective, &self.state);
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
        self.state.answered(&self.outcomes, self.moved_accounts(), answer)
    }

    /// Ends the charges that an answer prices. Returns the standings that a remote store has yet to send.
    pub(super) fn end_answered(&mut self, answer: Answered<'_>) -> Replies {
        let mut pending = Vec::new();
        for index in 0..self.outcomes.len() {
            let charge = &self.state.selection.charges[index];
            let policy = &self.state.compiled.policies[charge.policy];
            let price = match policy.counts(answer.status) {
                _ if charge.is_slot() || !(answer.concerns)(charge.policy) => continue,
                true if answer.streams(policy) => continue,
                true => answer.price(policy, charge).unwrap_or(charge.cost),
                false => 0,
            };
            let upload = self.upload().filter(|_| policy.counts_request_bytes());
            // The app's own price includes what the upload has paid.
            let is_own =
                answer.totals.is_some_and(|totals| totals.cost.get(&policy.unit).is_some());
            let price =
                price.saturating_sub(upload.filter(|_| is_own).map_or(0, Upload::beyond_charge));
            // A shadow policy may not delay a response, and a hidden one has no need to.
            let is_shown = policy.is_advertised && (price != charge.cost || upload.is_some());
            let (reply, is_shown) = match self.move_to_own_method(index, price) {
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
            // A policy that counts 500 now has its status, so its charge may start a block.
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
                extras.running.as_ref().is_some_and(|running| !running.streams.is_empty())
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

    pub(super) fn running(&self) -> Option<&Running> {
        self.extras.as_ref()?.running.as_deref()
    }

    /// A request counts as admitted only once no inner layer can refuse it.
    #[inline]
    pub(super) fn count_admission(&self) {
        if cfg!(feature = "metrics") {
            for (policy, ..) in self.decided().filter(|(.., outcome)| !outcome.verdict.is_refusal())
            {
                policy.instruments.admitted();
            }
        }
    }
}
