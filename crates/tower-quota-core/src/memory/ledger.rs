//! What each operation of the store does to one locked entry.

use super::entry::{Entry, Standing};
use super::queue::Waiter;
use crate::algorithm::{Meter, Tally, Terms};
use crate::charge::{Charge, Outcome, Receipt, Verdict};
use crate::rule::{Algorithm, Rule};
use crate::time::{Micros, Now};

/// The arguments of [`Entry::store`].
type Spent = (Tally, u16);

/// A charge without its outcome, so that the outcome can be written while this is borrowed.
#[derive(Clone, Copy, Debug)]
pub(super) struct Demand {
    terms: Terms,
    cost: u64,
    block_for: Micros,
    provisional: bool,
}

impl Demand {
    #[inline]
    pub(super) fn new(charge: &Charge) -> Self {
        let rule: &Rule = charge.account.rule();
        Self {
            terms: Terms::new(rule, &charge.limit),
            cost: charge.cost,
            block_for: rule.block_for,
            provisional: charge.provisional,
        }
    }

    #[inline]
    fn is_slot(&self) -> bool {
        self.terms.algorithm == Algorithm::Concurrency
    }

    /// What this policy says, changing nothing.
    #[inline]
    pub(super) fn verdict(&self, entry: &mut Entry, now: Now, waiter: Option<&Waiter>) -> Verdict {
        let blocked = entry.blocked_for(now.monotonic);
        let (wait, delay) = if self.is_slot() {
            let full = self.free_slots(entry, waiter) == 0;
            (if full { Micros::SECOND } else { Micros::ZERO }, Micros::ZERO)
        } else if self.cost > self.terms.capacity {
            return Verdict::TooLarge;
        } else {
            let meter = entry.meter(self.terms, now);
            (meter.wait(self.cost), meter.delay(self.cost))
        };
        match wait.max(blocked) {
            Micros::ZERO => Verdict::Admitted { delay },
            wait => Verdict::Refused { wait },
        }
    }

    /// Where the partition stands, changing nothing.
    pub(super) fn outcome(&self, entry: &mut Entry, now: Now, verdict: Verdict) -> Outcome {
        let blocked = entry.blocked_for(now.monotonic);
        let outcome = if self.is_slot() {
            Outcome { verdict, remaining: self.free_slots(entry, None), ..Outcome::default() }
        } else {
            self.read(&entry.meter(self.terms, now), verdict, None)
        };
        match verdict {
            Verdict::Refused { wait } if blocked > Micros::ZERO => {
                Outcome { remaining: 0, reset: wait, ..outcome }
            }
            _ => outcome,
        }
    }

    pub(super) fn peek(&self, entry: &mut Entry, now: Now) -> Outcome {
        let verdict = self.verdict(entry, now, None);
        self.outcome(entry, now, verdict)
    }

    #[inline]
    pub(super) fn commit(&self, entry: &mut Entry, now: Now, verdict: Verdict) -> Outcome {
        if self.is_slot() {
            entry.record_mut().in_flight += 1;
            let receipt = Some(Receipt { at: now.monotonic, mark: 0, local: true });
            return Outcome { receipt, ..self.outcome(entry, now, verdict) };
        }
        if self.provisional {
            entry.open_charge(if self.terms.algorithm == Algorithm::TokenBucket {
                self.cost
            } else {
                0
            });
        } else if self.block_for > Micros::ZERO || entry.pending() > 0 {
            entry.with_settled(self.terms, now, |settled| settled.spend(self.cost));
        }
        let mut meter = entry.meter(self.terms, now);
        let receipt = meter.spend(self.cost);
        let (outcome, tally) = (self.read(&meter, verdict, Some(receipt)), meter.tally);
        entry.store(tally, self.share(outcome.remaining));
        outcome
    }

    /// [`Demand::verdict`] and [`Demand::commit`] in one step, if there is nothing but a tally to
    /// keep and the cost fits. It returns the tally and the share for the caller to store.
    #[inline(always)]
    pub(super) fn spend_plain(
        &self,
        entry: &Entry,
        now: Now,
        outcome: &mut Outcome,
    ) -> Option<Spent> {
        if self.provisional
            || self.block_for > Micros::ZERO
            || self.cost > self.terms.capacity
            || entry.record().is_some()
        {
            return None;
        }
        match self.terms.algorithm {
            // The default gets a copy of its own, free of the other algorithms' branches.
            Algorithm::TokenBucket => self.spend_tally(entry, now, outcome),
            Algorithm::Concurrency | Algorithm::SlidingLog => None,
            _ => self.spend_other_tally(entry, now, outcome),
        }
    }

    #[inline(never)]
    fn spend_other_tally(self, entry: &Entry, now: Now, outcome: &mut Outcome) -> Option<Spent> {
        self.spend_tally(entry, now, outcome)
    }

    #[inline(always)]
    fn spend_tally(&self, entry: &Entry, now: Now, outcome: &mut Outcome) -> Option<Spent> {
        let mut meter = Meter::open(self.terms, entry.tally(), None, now);
        if meter.wait(self.cost) > Micros::ZERO {
            return None;
        }
        let verdict = Verdict::Admitted { delay: meter.delay(self.cost) };
        let receipt = meter.spend(self.cost);
        *outcome = self.read(&meter, verdict, Some(receipt));
        Some((meter.tally, self.share(outcome.remaining)))
    }

    /// The outcome of a charge that is not committed. A refusal that settled spending alone would
    /// have caused starts a block.
    pub(super) fn decline(&self, entry: &mut Entry, now: Now, mut verdict: Verdict) -> Outcome {
        if let Verdict::Refused { wait } = &mut verdict
            && self.block_for > Micros::ZERO
            && !self.is_slot()
            && entry.blocked_for(now.monotonic) == Micros::ZERO
        {
            let settled = entry.with_settled(self.terms, now, |settled| settled.wait(self.cost));
            if settled > Micros::ZERO {
                // The block outlasts the wait, or a try between the two would start another.
                *wait = self.block_for.max(*wait);
                entry.record_mut().blocked_until = now.monotonic + *wait;
            }
        }
        self.outcome(entry, now, verdict)
    }

    /// `price` is `None` for a request that never ran.
    pub(super) fn settle(
        &self,
        entry: &mut Entry,
        now: Now,
        receipt: Receipt,
        price: Option<u64>,
    ) -> Outcome {
        let reprice =
            |meter: &mut Meter<'_>| match price.and_then(|price| price.checked_sub(self.cost)) {
                Some(shortfall) => drop(meter.spend(shortfall)),
                None => meter.refund(receipt, self.cost, price),
            };
        let tracked = entry.pending() > 0;
        let settled = (tracked || self.block_for > Micros::ZERO).then(|| {
            entry.with_settled(self.terms, now, |settled| {
                match self.provisional {
                    true => drop(settled.spend(price.unwrap_or(0))),
                    false => reprice(settled),
                }
                settled.tally
            })
        });
        if self.provisional {
            entry.close_charge(self.cost, self.block_for > Micros::ZERO);
        }
        let pending = entry.pending();
        let (mut tally, mut share) = (entry.tally(), entry.standing().share);
        if price != Some(self.cost) {
            let mut meter = entry.meter(self.terms, now);
            reprice(&mut meter);
            if let Some(settled) = settled.filter(|_| tracked) {
                meter.cap(&settled, pending);
            }
            (tally, share) = (meter.tally, self.share(meter.remaining()));
        }
        entry.store(tally, share);
        self.peek(entry, now)
    }

    /// Keeps `waiter` in this entry's queue only while it is this policy that holds it up, so
    /// that one tenant's backlog reserves none of the slots that it shares with others.
    pub(super) fn queue(&self, entry: &mut Entry, waiter: &Waiter, stay: bool) {
        if !self.is_slot() {
            return;
        }
        let record = entry.record_mut();
        if stay {
            record.queue.join(waiter, self.terms.capacity);
        } else {
            record.queue.leave(waiter);
            record.queue.wake(record.in_flight);
        }
    }

    fn free_slots(&self, entry: &Entry, waiter: Option<&Waiter>) -> u64 {
        let taken =
            entry.record().map_or(0, |record| record.in_flight + record.queue.ahead_of(waiter));
        self.terms.capacity.saturating_sub(taken)
    }

    #[inline(always)]
    fn read(&self, meter: &Meter<'_>, verdict: Verdict, receipt: Option<Receipt>) -> Outcome {
        let remaining = meter.remaining();
        let reset = match verdict {
            Verdict::Refused { wait } => wait,
            _ => meter.reset(remaining, self.cost),
        };
        Outcome { verdict, remaining, reset, window: meter.window(), receipt }
    }

    #[inline]
    fn share(&self, remaining: u64) -> u16 {
        if remaining < self.cost.max(1) {
            return Standing::THROTTLED;
        }
        let capacity = self.terms.capacity;
        ((capacity - remaining) * u64::from(Standing::THROTTLED) / capacity) as u16
    }
}
