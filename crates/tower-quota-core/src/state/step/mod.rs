//! Judging and spending one charge on one key's state.

mod blocks;
mod change;
mod grants;
mod observe;
mod public;

pub use self::public::Step;
use super::{Form, Full, Rank, State, Waiter};
use crate::algorithm::{Counter, Terms, bucket, shape};
use crate::charge::{Charge, Outcome, Receipt, Standing, Verdict};
use crate::limit::Period;
use crate::rule::{Algorithm, Rule};
use crate::tally::Tally;
use crate::time::{Micros, Now};

/// The workings of a [`Step`], compiled once for each [`shape`].
#[derive(Debug)]
pub(crate) struct Stepper<'a, const SHAPE: u8 = { shape::ANY }> {
    state: &'a mut State,
    rule: &'a Rule,
    charge: &'a Charge,
    terms: Terms,
    now: Now,
    /// The key's spending as this charge's limit sees it now.
    current: Tally,
}

/// Whether a step can have a plain [`shape`]: the key holds only a tally, and the charge brings no block,
/// grant or refund.
#[inline(always)]
pub(crate) fn is_plain(state: &State, rule: &Rule, charge: &Charge) -> bool {
    state.full().is_none()
        && rule.block_for == Micros::ZERO
        && !charge.refundable
        && !charge.has_grants()
}

impl<'a, const SHAPE: u8> Stepper<'a, SHAPE> {
    const IS_PLAIN: bool = shape::is_plain(SHAPE);

    #[inline(always)]
    pub(crate) fn new(state: &'a mut State, rule: &'a Rule, charge: &'a Charge, now: Now) -> Self {
        let algorithm = shape::algorithm(SHAPE, rule.algorithm.for_limit(&charge.limit));
        let terms = Terms::under(algorithm, rule, charge, now);
        let mut step = Self { state, rule, charge, terms, now, current: Tally::default() };
        if !Self::IS_PLAIN && charge.has_grants() {
            step.end_grants();
        }
        step.read(None);
        step
    }

    /// Judges a request that has a place in the queue for slots, if it has a `waiter`.
    #[inline(always)]
    pub(crate) fn judge_for(&mut self, waiter: Option<&Waiter>) -> Verdict {
        if !Self::IS_PLAIN && waiter.is_some() {
            self.read(waiter);
        }
        self.judge()
    }

    #[inline(always)]
    pub(crate) fn judge(&mut self) -> Verdict {
        let cost = self.charge.cost;
        if cost > self.terms.capacity && !self.is_slot() {
            return Verdict::TooLarge;
        }
        let counter = self.counter();
        let (mut wait, delay) = (counter.wait(cost), counter.delay(cost));
        if wait > Micros::SECOND && self.awaits_refunds() {
            wait = Micros::SECOND;
        }
        match wait.max(self.blocked_for()) {
            Micros::ZERO => Verdict::Admitted { delay },
            wait => Verdict::Refused { wait },
        }
    }

    #[inline(always)]
    pub(crate) fn commit(&mut self, verdict: Verdict) -> Outcome {
        let cost = self.charge.cost;
        if self.is_slot() {
            self.state.full_mut().in_flight += 1;
            self.read(None);
            return Outcome { receipt: Some(Receipt::default()), ..self.outcome(verdict) };
        }
        let generation = self.count_request().generation.into();
        self.save_slower_plans_bucket();
        if !Self::IS_PLAIN && self.charge.refundable {
            let record = self.state.full_mut();
            if record.pending == 0 && cost > 0 && self.terms.algorithm == Algorithm::TokenBucket {
                record.settled = record.tally;
            }
            record.in_flight += 1;
            record.pending = record.pending.saturating_add(cost);
        } else if !Self::IS_PLAIN && self.tracks_settled() {
            self.with_settled(|settled| settled.spend(cost));
        }
        let receipt = Receipt { generation, ..self.counter().spend(cost) };
        let standing = self.keep();
        let offences = self.offences().count;
        Outcome {
            verdict,
            standing: Some(standing),
            receipt: Some(receipt),
            offences,
            ..Outcome::default()
        }
    }

    #[inline(always)]
    pub(crate) fn decline(&mut self, mut verdict: Verdict) -> Outcome {
        if verdict.is_refusal() {
            self.count_request();
        }
        if !Self::IS_PLAIN
            && let Verdict::Refused { wait } = &mut verdict
            && self.starts_block(*wait)
        {
            *wait = self.start_block(*wait);
            return Outcome { starts_block: true, ..self.outcome(verdict) };
        }
        if self.is_slot() {
            // The request was judged at its own place in the queue, and the standing counts all who wait.
            self.read(None);
        }
        self.outcome(verdict)
    }

    pub(crate) fn peek(&mut self) -> Outcome {
        self.read(None);
        let verdict = self.judge();
        self.outcome(verdict)
    }

    /// Puts `waiter` into this key's queue for slots, or takes it out. Returns false if the
    /// queue is full.
    pub(crate) fn queue(&mut self, waiter: &Waiter, stay: bool) -> bool {
        if !self.is_slot() {
            return true;
        }
        let (priority, record) = (self.charge.priority, self.state.full_mut());
        let queue = &mut record.rare.get_or_insert_default().queue;
        if stay {
            return queue.join(waiter, priority, self.terms.capacity, self.rule.max_queue);
        }
        queue.leave(waiter, priority);
        record.wake();
        true
    }

    #[inline(always)]
    fn outcome(&mut self, verdict: Verdict) -> Outcome {
        let blocked = self.blocked_for() > Micros::ZERO;
        let (mut standing, mut awaits_refunds) = (self.standing(), false);
        if let Verdict::Refused { wait } = verdict {
            awaits_refunds = !blocked && self.awaits_refunds();
            if blocked {
                standing.remaining = 0;
            }
            standing.reset = if self.is_slot() { Micros::ZERO } else { wait };
        }
        let offences = self.offences().count;
        Outcome {
            verdict,
            standing: Some(standing),
            awaits_refunds,
            offences,
            ..Outcome::default()
        }
    }

    /// The counter's standing, with what only the state knows.
    #[inline(always)]
    fn standing(&mut self) -> Standing {
        let cost = self.charge.cost;
        let mut standing = self.counter().standing(cost);
        // A share is paid for, but not used yet.
        if !Self::IS_PLAIN && self.rule.leases {
            standing.used = standing.used.saturating_sub(self.pending());
        }
        if !Self::IS_PLAIN && self.rule.reports_pending && self.charge.refundable {
            standing.pending = self.pending();
        }
        if self.algorithm() == Algorithm::FixedWindow {
            standing.ends = self.now.utc + (self.current.expires - self.now.monotonic);
            if self.charge.limit.period() == Period::Lifetime {
                (standing.window, standing.ends) = (0, Micros::NEVER);
            }
        }
        standing
    }

    /// Brings `current` up to date. A request that has not queued goes behind those that have.
    #[inline(always)]
    fn read(&mut self, waiter: Option<&Waiter>) {
        let (now, mut tally) = (self.now.monotonic, self.state.tally());
        // A bucket's spending lasts as long as it does under this limit, if that is longer.
        let longer = self.is_bucket() && bucket::extend_expiry(&self.terms, &mut tally, now);
        if longer {
            self.state.set_tally(tally);
        }
        if !Self::IS_PLAIN
            && let Form::Full(record) = &mut self.state.0
        {
            if longer && now < record.settled.expires {
                record.settled.expires = tally.expires;
            }
            let mut ahead = 0;
            if let Some(rare) = &mut record.rare {
                rare.slower.retain(|slower| now < slower.expires);
                for slower in &mut rare.slower {
                    bucket::extend_expiry(&self.terms, slower, now);
                    tally = bucket::fuller(&self.terms, tally, *slower, now);
                }
                ahead = rare.queue.ahead_of(waiter, self.charge.priority);
            }
            if self.charge.is_slot() {
                tally.spent = (record.in_flight + ahead).into();
            }
        }
        self.current = tally;
        let now = self.now;
        self.counter().advanced(now);
    }

    #[inline(always)]
    fn counter(&mut self) -> Counter<'_, SHAPE> {
        let is_log = self.algorithm() == Algorithm::SlidingLog;
        let log = if is_log { Some(&mut self.state.rare_mut().log) } else { None };
        Counter { terms: &self.terms, tally: &mut self.current, log }
    }

    /// Stores `current`, and returns where the key then stands.
    #[inline(always)]
    fn keep(&mut self) -> Standing {
        let standing = self.standing();
        let (capacity, throttled) = (self.terms.capacity, u64::from(Rank::THROTTLED));
        let is_throttled = standing.remaining < self.charge.cost.max(1);
        let used = if is_throttled { capacity } else { capacity - standing.remaining };
        let linger = self.rule.linger_under(self.algorithm(), self.charge.limit.period());
        let rank = self.state.rank();
        rank.share = match self.charge.limit.is_unlimited() {
            // An unlimited key has spent no fraction of anything, so it ranks by the logarithm of its usage.
            true => (used | 1).ilog2() as u8,
            false => (used * throttled / capacity) as u8,
        };
        rank.set_linger(linger);
        self.state.set_tally(self.current);
        standing
    }

    #[inline(always)]
    fn count_request(&mut self) -> &Rank {
        let has_refilled = self.state.refills() <= self.now.monotonic;
        let rank = self.state.rank();
        rank.requests = if has_refilled { 1 } else { rank.requests.saturating_add(1) };
        rank
    }

    /// Call it before each write to the tally.
    #[inline(always)]
    fn save_slower_plans_bucket(&mut self) {
        let rank = self.state.rank();
        rank.flags |= if self.charge.limits_vary { Rank::SHARED } else { 0 };
        if rank.flags & Rank::SHARED != 0 && self.is_bucket() {
            // A copy, so that the step itself can stay in registers.
            self.state.save_slower_plans_bucket(&{ self.terms }, self.now.monotonic);
        }
    }

    #[inline(always)]
    fn algorithm(&self) -> Algorithm {
        shape::algorithm(SHAPE, self.terms.algorithm)
    }

    #[inline(always)]
    fn is_bucket(&self) -> bool {
        matches!(self.algorithm(), Algorithm::TokenBucket | Algorithm::LeakyBucket)
    }

    #[inline(always)]
    fn is_slot(&self) -> bool {
        self.algorithm().counts_in_flight()
    }

    #[inline(always)]
    fn blocked_for(&self) -> Micros {
        if Self::IS_PLAIN { Micros::ZERO } else { self.state.blocked_for(self.now.monotonic) }
    }

    #[inline(always)]
    fn pending(&self) -> u64 {
        self.state.full().map_or(0, |record| record.pending)
    }

    /// Whether a refund [caps](Counter::cap) the bucket.
    #[inline]
    fn is_capped(&self) -> bool {
        self.algorithm() == Algorithm::TokenBucket && self.pending() > 0
    }

    /// Whether the state keeps its settled spending apart just now.
    #[inline]
    fn tracks_settled(&self) -> bool {
        self.rule.block_for > Micros::ZERO || self.is_capped()
    }

    /// Runs `change` on the settled spending and keeps the result.
    fn with_settled<T>(&mut self, change: impl FnOnce(&mut Counter<'_, SHAPE>) -> T) -> T {
        let is_log = self.algorithm() == Algorithm::SlidingLog;
        let Full { settled, rare, .. } = self.state.full_mut();
        let log = is_log.then(|| &mut rare.get_or_insert_default().settled_log);
        change(&mut Counter { terms: &self.terms, tally: settled, log }.advanced(self.now))
    }

    /// Whether a cost that does not fit is expected to, once the charges in flight have ended.
    #[inline(always)]
    fn awaits_refunds(&mut self) -> bool {
        !Self::IS_PLAIN
            && self.rule.expects_refunds_for(self.charge)
            && self.pending() > 0
            && self.fits_without_pending()
    }

    /// Whether the cost would fit if every charge in flight were refunded.
    fn fits_without_pending(&mut self) -> bool {
        let (cost, pending) = (self.charge.cost, self.pending());
        let fits = match self.tracks_settled() {
            true => self.with_settled(|settled| settled.wait(cost)) == Micros::ZERO,
            false => self.counter().used().saturating_sub(pending) + cost <= self.terms.capacity,
        };
        let fits_in = |&slower: &Tally| {
            Counter::new(&self.terms, &mut { slower }, self.now).wait(cost) == Micros::ZERO
        };
        fits && self.state.slower().iter().all(fits_in)
    }
}
