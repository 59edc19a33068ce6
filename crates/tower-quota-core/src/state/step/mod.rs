//! Judging and spending one charge on one key's state.

mod change;
mod observe;

use super::{Form, Full, Rank, State, Waiter};
use crate::algorithm::{Meter, Tally, Terms, bucket, fixed_window};
use crate::calendar::Realign;
use crate::charge::{Charge, Outcome, Receipt, Standing, Verdict};
use crate::dates::{Dates, QUARTER_HOUR};
use crate::rule::{Algorithm, Rule};
use crate::time::{Micros, Now};

/// Buckets set aside for one key. More limits than this on one key share the last place.
const MAX_SLOWER: usize = 4;

/// One charge applied to one key's [`State`] at one moment.
///
/// To decide a request, lock the state of each charge and [`judge`](Step::judge) them all. If none
/// is [`refusing`](crate::refusing), [`commit`](Step::commit) those that were admitted;
/// [`decline`](Step::decline) every other.
#[derive(Debug)]
pub struct Step<'a> {
    state: &'a mut State,
    rule: &'a Rule,
    charge: &'a Charge,
    terms: Terms,
    now: Now,
    /// The key's spending as this charge's limit sees it now.
    current: Tally,
}

impl<'a> Step<'a> {
    /// `rule` is that of the charge's policy.
    #[inline(always)]
    pub fn new(state: &'a mut State, rule: &'a Rule, charge: &'a Charge, now: Now) -> Self {
        let terms = Terms::new(rule, charge, now);
        let mut step = Self { state, rule, charge, terms, now, current: Tally::default() };
        step.read(None);
        step
    }

    /// Judges a request that has a place in the queue for slots, if it has a `waiter`.
    #[inline(always)]
    pub(crate) fn judge_for(&mut self, waiter: Option<&Waiter>) -> Verdict {
        if waiter.is_some() {
            self.read(waiter);
        }
        self.judge()
    }

    /// What this policy says. It spends nothing.
    #[inline(always)]
    pub fn judge(&mut self) -> Verdict {
        let cost = self.charge.cost;
        if cost > self.terms.capacity && !self.charge.is_slot() {
            return Verdict::TooLarge;
        }
        let meter = self.meter();
        let (mut wait, delay) = (meter.wait(cost), meter.delay(cost));
        if wait > Micros::SECOND
            && self.rule.expects_refunds
            && self.pending() > 0
            && self.fits_without_pending()
        {
            wait = Micros::SECOND;
        }
        match wait.max(self.state.blocked_for(self.now.monotonic)) {
            Micros::ZERO => Verdict::Admitted { delay },
            wait => Verdict::Refused { wait },
        }
    }

    /// Spends the charge, which was judged to be admitted.
    #[inline(always)]
    pub fn commit(&mut self, verdict: Verdict) -> Outcome {
        let cost = self.charge.cost;
        if self.charge.is_slot() {
            self.state.full_mut().in_flight += 1;
            return Outcome { receipt: Some(Receipt::default()), ..self.outcome(verdict) };
        }
        self.set_aside();
        if self.charge.refundable {
            let record = self.state.full_mut();
            if record.pending == 0 && cost > 0 && self.terms.algorithm == Algorithm::TokenBucket {
                record.settled = record.tally;
            }
            record.in_flight += 1;
            record.pending = record.pending.saturating_add(cost);
        } else if self.tracks_settled() {
            self.with_settled(|settled| settled.spend(cost));
        }
        let generation = self.state.rank().generation.into();
        let receipt = Receipt { generation, ..self.meter().spend(cost) };
        let standing = self.keep();
        Outcome { verdict, standing: Some(standing), receipt: Some(receipt), starts_block: false }
    }

    /// The outcome of a charge that is not committed. A refusal that settled spending alone would
    /// have caused starts a block.
    pub fn decline(&mut self, mut verdict: Verdict) -> Outcome {
        // The refusal reports the month's new end, so that has to hold although nothing is spent.
        if self.moves_an_open_month() {
            if self.tracks_settled() {
                self.with_settled(|_| {});
            }
            self.keep();
        }
        if let Verdict::Refused { wait } = &mut verdict
            && self.rule.block_for > Micros::ZERO
            && !self.charge.is_slot()
            && self.state.blocked_for(self.now.monotonic) == Micros::ZERO
            && !self.fits_without_pending()
        {
            // The block outlasts the wait, or a try between the two would start another.
            *wait = self.rule.block_for.max(*wait);
            self.state.full_mut().blocked_until = self.now.monotonic + *wait;
            return Outcome { starts_block: true, ..self.outcome(verdict) };
        }
        self.outcome(verdict)
    }

    /// The step for [`Counters::peek`](crate::Counters::peek).
    pub fn peek(&mut self) -> Outcome {
        self.read(None);
        let verdict = self.judge();
        self.outcome(verdict)
    }

    /// Puts `waiter` into this key's queue for slots, or takes it out. Returns false if the
    /// queue is full.
    pub(crate) fn queue(&mut self, waiter: &Waiter, stay: bool) -> bool {
        if !self.charge.is_slot() {
            return true;
        }
        let record = self.state.full_mut();
        if stay {
            return record.queue.join(
                waiter,
                self.charge.priority,
                self.terms.capacity,
                self.rule.max_queue,
            );
        }
        record.queue.leave(waiter, self.charge.priority);
        record.queue.wake(record.in_flight);
        true
    }

    fn outcome(&mut self, verdict: Verdict) -> Outcome {
        self.read(None);
        let blocked = self.state.blocked_for(self.now.monotonic) > Micros::ZERO;
        let mut standing = self.standing();
        if let Verdict::Refused { wait } = verdict {
            standing.remaining = if blocked { 0 } else { standing.remaining };
            standing.reset = if self.charge.is_slot() { Micros::ZERO } else { wait };
        }
        Outcome { verdict, standing: Some(standing), ..Outcome::default() }
    }

    /// The meter's standing, with what only the state knows.
    #[inline(always)]
    fn standing(&mut self) -> Standing {
        let cost = self.charge.cost;
        let mut standing = self.meter().standing(cost);
        // Leased units are not billed.
        if self.rule.leases {
            standing.used = standing.used.saturating_sub(self.pending());
        }
        if self.rule.reports_pending && self.charge.refundable {
            standing.pending = self.pending();
        }
        if self.terms.keeps_previous {
            standing.dates = self.dates();
        }
        standing
    }

    /// Those of `current`, if it is a metered day, week or month. An unmetered key has them from the time
    /// that a new billing day moves its month, so that refunds still find their window.
    #[inline(always)]
    fn dates(&self) -> Dates {
        let known = self.state.full().map_or(Dates::default(), |record| record.dates);
        let has_dates = match self.terms.keeps_previous {
            true => self.charge.limit.period().is_dated(),
            false => known != Dates::default() || self.moves_an_open_month(),
        };
        if !has_dates {
            return Dates::default();
        }
        fixed_window::dates(&self.terms, &self.state.tally(), known, &self.current, self.now)
    }

    /// Brings `current` up to date. A request that is no `waiter` is behind all who wait for slots.
    #[inline(always)]
    fn read(&mut self, waiter: Option<&Waiter>) {
        let (now, mut tally) = (self.now.monotonic, self.state.tally());
        // A bucket's spending lasts as long as it does under this limit, if that is longer.
        let longer = self.terms.is_bucket() && bucket::extend_expiry(&self.terms, &mut tally, now);
        if longer {
            self.state.set_tally(tally);
        }
        if let Form::Full(record) = &mut self.state.0 {
            if longer && now < record.settled.expires {
                record.settled.expires = tally.expires;
            }
            record.slower.retain(|slower| now < slower.expires);
            for slower in &mut record.slower {
                bucket::extend_expiry(&self.terms, slower, now);
                tally = bucket::fuller(&self.terms, tally, *slower, now);
            }
            if self.charge.is_slot() {
                tally.spent =
                    (record.in_flight + record.queue.ahead_of(waiter, self.charge.priority)).into();
            }
        }
        self.current = tally;
        let now = self.now;
        self.meter().advanced(now);
    }

    #[inline(always)]
    fn meter(&mut self) -> Meter<'_> {
        let is_log = self.terms.algorithm == Algorithm::SlidingLog;
        Meter {
            terms: &self.terms,
            tally: &mut self.current,
            log: is_log.then(|| &mut self.state.full_mut().log),
        }
    }

    /// Stores `current`, and returns where the key then stands.
    #[inline(always)]
    fn keep(&mut self) -> Standing {
        let standing = self.standing();
        let (capacity, throttled) = (self.terms.capacity, u64::from(Rank::THROTTLED));
        let used = if standing.remaining < self.charge.cost.max(1) {
            capacity
        } else {
            capacity - standing.remaining
        };
        self.state.rank().share = match self.charge.limit.is_unlimited() {
            // An unlimited key has spent no fraction of anything, so it ranks by the logarithm of its usage.
            true => Rank::THROTTLED / 2 + 256 * (used | 1).ilog2() as u16,
            false => (used.saturating_mul(throttled) / capacity) as u16,
        };
        if self.terms.keeps_previous {
            let record = self.state.full_mut();
            record.kept_until = fixed_window::kept_until(&self.terms, &self.current);
            record.dates = standing.dates;
        } else if self.terms.algorithm == Algorithm::FixedWindow {
            let dates = self.dates();
            if dates != Dates::default() {
                self.state.full_mut().dates = dates;
            }
        }
        self.state.set_tally(self.current);
        standing
    }

    /// Keeps a copy of the bucket, if a write under this limit would erase a slower limit's spending.
    #[inline(always)]
    fn set_aside(&mut self) {
        let rank = self.state.rank();
        rank.flags |= if self.charge.limits_vary { Rank::SHARED } else { 0 };
        let varies = rank.flags & Rank::SHARED != 0 && self.terms.is_bucket();
        if varies && bucket::is_slower(&self.terms, &self.state.tally(), self.now.monotonic) {
            let Full { slower, tally, .. } = self.state.full_mut();
            slower.retain(|earlier| earlier.expires > tally.expires);
            slower.truncate(MAX_SLOWER - 1);
            slower.push(*tally);
        }
    }

    /// Whether the charge's billing day gives the stored month another end. An end that was copied from a
    /// remote store is off by a moment, which does not count.
    #[inline]
    fn moves_an_open_month(&self) -> bool {
        let end = self.state.tally().expires;
        self.terms.realign == Realign::ToBillingDate
            && self.current.at < end
            && self.current.expires.0.abs_diff(end.0) > QUARTER_HOUR.0
    }

    fn slower(&self) -> &[Tally] {
        self.state.full().map_or(&[], |record| &record.slower)
    }

    #[inline]
    fn pending(&self) -> u64 {
        self.state.full().map_or(0, |record| record.pending)
    }

    #[inline]
    fn is_capped(&self) -> bool {
        self.terms.algorithm == Algorithm::TokenBucket && self.pending() > 0
    }

    /// Whether the state keeps its settled spending apart just now.
    #[inline]
    fn tracks_settled(&self) -> bool {
        self.rule.block_for > Micros::ZERO || self.is_capped()
    }

    /// Runs `change` on the settled spending and keeps the result.
    fn with_settled<T>(&mut self, change: impl FnOnce(&mut Meter<'_>) -> T) -> T {
        let Full { settled, settled_log, .. } = self.state.full_mut();
        change(
            &mut Meter { terms: &self.terms, tally: settled, log: Some(settled_log) }
                .advanced(self.now),
        )
    }

    /// Whether the cost would fit if every charge in flight were refunded.
    fn fits_without_pending(&mut self) -> bool {
        let (cost, pending) = (self.charge.cost, self.pending());
        let fits = match self.tracks_settled() {
            true => self.with_settled(|settled| settled.wait(cost)) == Micros::ZERO,
            false => self.meter().used().saturating_sub(pending) + cost <= self.terms.capacity,
        };
        let fits_in = |&slower: &Tally| {
            Meter::new(&self.terms, &mut { slower }, self.now).wait(cost) == Micros::ZERO
        };
        fits && self.slower().iter().all(fits_in)
    }
}
