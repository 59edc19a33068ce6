//! Ending each of a permit's charges exactly once, at whatever point the permit is dropped.

use tower_quota_core::{Adjust, Charge, End, Micros, Outcome, Reply};

use super::permit::{Permit, Stage, delay};
use super::state::RequestState;
use crate::policies::ActivePolicy;

/// The final price of a charge, if it is not what was charged.
pub(super) type Price<'a> = &'a dyn Fn(&ActivePolicy, &Charge) -> Option<u64>;

impl Permit {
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
    pub(super) fn end_all(&mut self, price: Price<'_>) {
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
    pub(super) fn take_back(&mut self) {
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
            Some(totals) => self.end_all(&|policy, charge| totals.price(policy, charge)),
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
