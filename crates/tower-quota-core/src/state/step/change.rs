//! Changes after the decision: ending a charge, and adjusting a key.

use super::Stepper;
use crate::algorithm::{Counter, Earlier};
use crate::change::{Adjust, End};
use crate::charge::{Outcome, Receipt};
use crate::offences::Offences;
use crate::rule::Algorithm;
use crate::state::{Form, Full, Rank, Rare};
use crate::tally::Tally;
use crate::time::{Micros, Now};

impl<const SHAPE: u8> Stepper<'_, SHAPE> {
    pub(crate) fn end(&mut self, receipt: Receipt, end: End) -> Outcome {
        if self.charge.is_slot() {
            self.adjust(Adjust::Release(receipt.id));
            return self.peek();
        }
        if !self.charge.must_end() && end == End::Price(self.charge.cost) {
            return self.peek();
        }
        let is_repriced = end != End::Price(self.charge.cost);
        let (mut cost, mut end) = (self.charge.cost, end);
        if receipt.generation != u64::from(self.state.rank().generation) {
            // A reset or an eviction has forgotten the charge, so only a shortfall is left to spend.
            (cost, end) = (0, End::Price(end.price().saturating_sub(cost)));
        }
        let place_lost = end == End::NeverRan
            && self.terms.algorithm == Algorithm::LeakyBucket
            && self.state.tally().expires != Micros(receipt.mark);

        let (refundable, capped) = (self.charge.refundable, self.is_capped());
        let settled = self.tracks_settled().then(|| {
            self.with_settled(|settled| {
                if refundable {
                    settled.spend(end.price());
                } else {
                    settled.end(receipt, cost, end);
                }
                *settled.tally
            })
        });
        if refundable {
            let record = self.state.full_mut();
            record.in_flight = record.in_flight.saturating_sub(1);
            record.pending = record.pending.saturating_sub(cost);
            if record.pending == 0 && self.rule.block_for == Micros::ZERO {
                record.settled = Tally::default();
            }
        }
        if is_repriced {
            self.reprice(receipt, cost, end, settled.filter(|_| capped));
        } else {
            // This frees the box, if the state needs it no longer.
            self.state.set_tally(self.state.tally());
        }
        Outcome { receipt: place_lost.then_some(receipt), ..self.peek() }
    }

    pub(crate) fn adjust(&mut self, change: Adjust) {
        let record = self.state.full_mut();
        match change {
            Adjust::Block(span) => {
                record.blocked_until = record.blocked_until.max(self.now.monotonic + span)
            }
            Adjust::Excuse(span) => {
                let rare = record.rare.get_or_insert_default();
                rare.excused_until = rare.excused_until.max(self.now.monotonic + span);
            }
            Adjust::Offences { count, span } => {
                self.add_offences(Offences { count, until: self.now.monotonic + span })
            }
            Adjust::Unblock => {
                record.blocked_until = Micros::ZERO;
                self.state.set_offences(Offences::default());
            }
            Adjust::Reset => self.reset(),
            Adjust::Hold(_) => record.in_flight += 1,
            Adjust::Release(_) => {
                record.in_flight = record.in_flight.saturating_sub(1);
                record.wake();
            }
            Adjust::Spend { amount, age, refill_delay } => {
                let since_grant = self.since(self.charge.open_grant).filter(|&since| since < age);
                self.change_earlier(amount, false, Earlier { age, refill_delay, since_grant });
            }
            Adjust::Refund { amount, age } => {
                self.change_earlier(amount, true, Earlier { age, ..Earlier::default() })
            }
        }
    }

    fn change_earlier(&mut self, amount: u64, is_refund: bool, earlier: Earlier) {
        self.save_slower_plans_bucket();
        if self.tracks_settled() && !(is_refund && self.charge.refundable) {
            self.with_settled(|settled| settled.change_earlier(amount, is_refund, earlier));
        }
        self.counter().change_earlier(amount, is_refund, earlier);
        self.keep();
    }

    fn reset(&mut self) {
        let record = self.state.full_mut();
        let Full { rank, in_flight, rare, .. } = std::mem::take(record);
        let (generation, flags) = (rank.generation.wrapping_add(1), rank.flags & Rank::CHANGED);
        record.rank = Rank { generation, flags, ..Rank::default() };
        record.in_flight = in_flight;
        record.rare = rare.map(|old| Box::new(Rare { queue: old.queue, ..Rare::default() }));
        // The window stays open and keeps the total before it. One from the calendar is dropped instead, so that
        // the next follows the caller's present billing date.
        if self.terms.keeps_previous && !self.charge.limit.period().needs_calendar() {
            self.current.spent = 0;
            self.keep();
        }
    }

    /// Replaces the charge by its price. With `settled`, a token bucket then holds no more than that
    /// and the charges still in flight.
    fn reprice(&mut self, receipt: Receipt, cost: u64, end: End, settled: Option<Tally>) {
        self.save_slower_plans_bucket();
        let pending = self.pending();
        let settled = settled.filter(|_| self.state.slower().is_empty());
        let mut counter = self.counter();
        counter.end(receipt, cost, end);
        if let Some(settled) = settled {
            counter.cap(&settled, pending);
        }
        self.keep();
        if end.price() < cost
            && let Form::Full(record) = &mut self.state.0
        {
            let slower = record.rare.iter_mut().flat_map(|rare| &mut rare.slower);
            for slower in slower.filter(|slower| receipt.at <= slower.at) {
                let mut refunded = *slower;
                Counter::new(&self.terms, &mut refunded, Now::default()).end(receipt, cost, end);
                slower.spent = refunded.spent;
            }
        }
    }
}
