//! Changes after the decision: ending a charge, and adjusting a key.

use super::Step;
use crate::algorithm::{Meter, Tally};
use crate::calendar::Realign;
use crate::charge::{Outcome, Receipt};
use crate::dates::Dates;
use crate::rule::Algorithm;
use crate::state::{Form, Full, Rank};
use crate::store::{Adjust, End};
use crate::time::{Micros, Now};

impl Step<'_> {
    /// The step for [`Counters::end`](crate::Counters::end).
    pub fn end(&mut self, receipt: Receipt, end: End) -> Outcome {
        if self.charge.is_slot() {
            self.adjust(Adjust::Release(receipt.id));
            return self.peek();
        }
        if !self.charge.must_end() && end == End::Price(self.charge.cost) {
            return self.peek();
        }
        let terms = self.terms;
        self.keep_billing_day();
        let (mut cost, mut end, repriced) =
            (self.charge.cost, end, end != End::Price(self.charge.cost));
        // Ending a charge moves no window, so these hold throughout.
        let dates = self.dates();
        if receipt.generation != u64::from(self.state.rank().generation) {
            // A reset keeps the total of a window that had ended.
            if self.generation_before_resets(dates).map(u64::from) == Some(receipt.generation) {
                let spent = self.current.spent;
                self.meter().end(receipt, cost, end, dates);
                self.current.spent = spent;
            }
            // Otherwise a reset or an eviction has forgotten the charge, so only a shortfall is left to spend.
            (cost, end) = (0, End::Price(end.price().saturating_sub(cost)));
        }
        let place_lost = end == End::NeverRan
            && self.terms.algorithm == Algorithm::LeakyBucket
            && self.state.tally().expires != Micros(receipt.mark);

        let (refundable, capped) = (self.charge.refundable, self.is_capped());
        let settled = self.tracks_settled().then(|| {
            self.with_settled(|settled| {
                match refundable {
                    true => drop(settled.spend(end.price())),
                    false => settled.end(receipt, cost, end, dates),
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
        match repriced {
            true => self.reprice(receipt, cost, end, dates, settled.filter(|_| capped)),
            false => self.state.set_tally(self.state.tally()),
        }
        self.terms = terms;
        Outcome { receipt: place_lost.then_some(receipt), ..self.peek() }
    }

    /// The step for [`Counters::adjust`](crate::Counters::adjust).
    pub fn adjust(&mut self, change: Adjust) {
        self.keep_billing_day();
        let dates = self.dates();
        let record = self.state.full_mut();
        match change {
            Adjust::Block(span) => {
                record.blocked_until = record.blocked_until.max(self.now.monotonic + span)
            }
            Adjust::Reset => self.reset(dates),
            Adjust::Hold(_) => record.in_flight += 1,
            Adjust::Release(_) => {
                record.in_flight = record.in_flight.saturating_sub(1);
                record.queue.wake(record.in_flight);
            }
            Adjust::Spend { amount, age, refill_delay } => {
                self.set_aside();
                if self.tracks_settled() {
                    self.with_settled(|settled| {
                        settled.spend_earlier(amount, age, refill_delay, dates)
                    });
                }
                self.meter().spend_earlier(amount, age, refill_delay, dates);
                self.keep();
            }
            Adjust::Refund { amount, age } => {
                self.set_aside();
                if self.tracks_settled() && !self.charge.refundable {
                    self.with_settled(|settled| settled.refund_earlier(amount, age, dates));
                }
                self.meter().refund_earlier(amount, age, dates);
                self.keep();
            }
        }
    }

    /// Only a new request moves an open month. A later change can still have the caller's old billing day.
    fn keep_billing_day(&mut self) {
        if self.terms.realign == Realign::ToBillingDate {
            self.terms.realign = Realign::Never;
            self.read(None);
        }
    }

    /// The generation with which the current window began, if it is metered and has been reset.
    fn generation_before_resets(&self, dates: Dates) -> Option<u32> {
        let record = self.state.full().filter(|record| record.reset_at > Micros::ZERO)?;
        let length = dates
            .bounds()
            .map_or(self.charge.limit.period().length(), |[_, start, end]| end - start);
        let is_in_window = record.reset_at + length >= self.current.expires;
        (self.terms.keeps_previous && is_in_window).then_some(record.opening_generation)
    }

    fn reset(&mut self, dates: Dates) {
        let opening = self.generation_before_resets(dates);
        let record = self.state.full_mut();
        let old = std::mem::take(record);
        let generation = old.rank.generation;
        *record = Full {
            rank: Rank {
                share: 0,
                generation: generation.wrapping_add(1),
                flags: old.rank.flags & Rank::CHANGED,
            },
            in_flight: old.in_flight,
            queue: old.queue,
            lease: old.lease,
            ..Full::default()
        };
        // The period keeps its dates, and the one that has ended may still have to be billed.
        if self.terms.keeps_previous {
            self.current.spent = 0;
            self.keep();
            let record = self.state.full_mut();
            record.opening_generation = opening.unwrap_or(generation);
            (record.dates, record.reset_at) = (dates, self.current.at);
        }
    }

    /// Replaces the charge by its price. With `settled`, a token bucket then holds no more than that
    /// and the charges still in flight.
    fn reprice(
        &mut self,
        receipt: Receipt,
        cost: u64,
        end: End,
        dates: Dates,
        settled: Option<Tally>,
    ) {
        self.set_aside();
        let pending = self.pending();
        let settled = settled.filter(|_| self.slower().is_empty());
        let mut meter = self.meter();
        meter.end(receipt, cost, end, dates);
        if let Some(settled) = settled {
            meter.cap(&settled, pending);
        }
        self.keep();
        if let (Form::Full(record), true) = (&mut self.state.0, end.price() < cost) {
            for slower in record.slower.iter_mut().filter(|slower| receipt.at <= slower.at) {
                let mut refunded = *slower;
                Meter::new(&self.terms, &mut refunded, Now::default())
                    .end(receipt, cost, end, dates);
                slower.spent = refunded.spent;
            }
        }
    }
}
