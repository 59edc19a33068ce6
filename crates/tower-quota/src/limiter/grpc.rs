//! What settling a gRPC call adds.
//!
//! Its status comes at the end of its body, so `count_statuses` has to wait for it. And a method gets a key of its own
//! only once a call to it has succeeded, so that call's charges are moved there.

use bytes::Bytes;
use http::{HeaderMap, StatusCode};
use http_body::Frame;
use tower_quota_core::{Adjust, Charge, Outcome, Reply};
use tower_quota_wire::{Grpc, GrpcEnding};

use super::permit::Permit;
use super::running::Running;
use crate::extension::Answered;
use crate::matching::Account;
use crate::policies::Totals;

const OK: u16 = 200;

/// What is left to do once the status is known.
pub(super) struct AwaitedStatus {
    ending: GrpcEnding,
    pub(super) policies: Vec<usize>,
    totals: Totals,
    /// The charges that were refunded at the first message.
    refunded: Vec<Charge>,
}

impl Permit {
    /// Notes that a method which was not known to exist does, if a response with this head shows it.
    pub(super) fn confirm_method(&mut self, status: StatusCode, headers: &HeaderMap) {
        let method = self.state.selection.unconfirmed.as_ref();
        if method.is_some_and(|method| Grpc::is_success(status, headers) && method.confirm()) {
            self.extras().has_confirmed_method = true;
        }
    }

    /// The request's accounts under the method's own key, if this request has confirmed the method.
    pub(super) fn moved_accounts(&self) -> &[Account] {
        match &self.state.selection.unconfirmed {
            Some(method) if self.has_confirmed_method() => &method.accounts,
            _ => &[],
        }
    }

    fn has_confirmed_method(&self) -> bool {
        self.extras.as_ref().is_some_and(|extras| extras.has_confirmed_method)
    }

    /// Moves a charge from a gRPC service's shared key to that of the method which has now answered. `None` if it
    /// stays where it is.
    #[inline]
    pub(super) fn move_to_own_method(
        &mut self,
        index: usize,
        price: u64,
    ) -> Option<Reply<Outcome>> {
        let method =
            self.state.selection.unconfirmed.as_ref().filter(|_| self.has_confirmed_method())?;
        self.outcomes[index].receipt?;
        let moved = method.moved(&self.state.selection.charges[index])?;
        self.end(index, 0);
        let counters = &self.state.compiled.counters;
        drop(counters.adjust(&moved, Adjust::spend(price)));
        Some(counters.peek(&moved))
    }

    /// `None` unless some policy has to wait for the status of a response with this head.
    pub(super) fn awaited_status(
        &self,
        status: StatusCode,
        headers: &HeaderMap,
        answer: Answered<'_>,
    ) -> Option<Box<AwaitedStatus>> {
        let selection = &self.state.selection;
        let accounts = selection.accounts.iter().map(|account| &account.charge);
        let mut policies = selection
            .charges
            .iter()
            .chain(accounts)
            .map(|charge| charge.policy)
            .filter(|&index| {
                let policy = &self.state.compiled.policies[index];
                // A stream that is paid for as it goes keeps what it has spent.
                policy.goes_by_status() && !(policy.counts(OK) && answer.streams(policy))
            })
            .peekable();
        policies.peek()?;
        Some(Box::new(AwaitedStatus {
            ending: GrpcEnding::after(status, headers)?,
            policies: policies.collect(),
            totals: answer.totals.cloned().unwrap_or_default(),
            refunded: Vec::new(),
        }))
    }

    pub(super) fn watch_for_status(&mut self, frame: &Frame<Bytes>) {
        let Some(mut awaited) = self.take_awaited() else { return };
        let had_message = awaited.ending.has_message();
        let status = match frame.data_ref() {
            Some(data) => awaited.ending.read(data),
            None => frame.trailers_ref().map(GrpcEnding::of_trailers),
        };
        if let Some(status) = status {
            return self.settle_at_end(&awaited, status);
        }
        if awaited.ending.has_message() && !had_message {
            self.refund_for_now(&mut awaited);
        }
        self.extras().awaited = Some(awaited);
    }

    /// For a body that has ended with no status. Once it has sent a message, it counts as a success. Before
    /// that its charges stay open, as those of any request that was never answered.
    pub(super) fn give_up_on_status(&mut self) {
        match self.take_awaited() {
            Some(awaited) if awaited.ending.has_message() => self.settle_at_end(&awaited, OK),
            Some(awaited) => {
                let concerns = |policy| awaited.policies.contains(&policy);
                self.bill(Answered {
                    totals: Some(&awaited.totals),
                    concerns: &concerns,
                    ..Answered::with_status(OK)
                });
            }
            None => {}
        }
    }

    fn take_awaited(&mut self) -> Option<Box<AwaitedStatus>> {
        self.extras.as_mut()?.awaited.take()
    }

    /// A stream that has begun well can last for hours, and must not hold a quota for failures meanwhile.
    fn refund_for_now(&mut self, awaited: &mut AwaitedStatus) {
        for index in 0..self.outcomes.len() {
            let charge = self.state.selection.charges[index];
            let is_open = self.outcomes[index].receipt.is_some();
            if is_open
                && awaited.policies.contains(&charge.policy)
                && !self.state.compiled.policies[charge.policy].counts(OK)
            {
                self.end(index, 0);
                awaited.refunded.push(charge);
            }
        }
    }

    fn settle_at_end(&mut self, awaited: &AwaitedStatus, status: u16) {
        let running = self.running().map(Running::totals).unwrap_or_default();
        let totals = awaited.totals.clone().updated_by(&running);
        let concerns = |policy| awaited.policies.contains(&policy);
        let answer = Answered {
            totals: Some(&totals),
            concerns: &concerns,
            ..Answered::with_status(status)
        };
        self.bill(answer);
        // The headers have gone, so nobody waits for the new standings.
        drop(self.end_answered(answer));
        for &(mut charge) in &awaited.refunded {
            let (compiled, policy) =
                (&self.state.compiled, &self.state.compiled.policies[charge.policy]);
            if policy.counts(status) {
                charge.refundable = false;
                let price = totals.price(policy, &charge).unwrap_or(charge.cost);
                drop(compiled.counters.adjust(&charge, Adjust::spend(price)));
            }
        }
    }
}
