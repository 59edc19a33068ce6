//! Judging and spending one charge on one key's state.

mod change;
mod grants;
mod observe;

use super::{Form, Full, Rank, State, Waiter};
use crate::algorithm::{Meter, Tally, Terms, bucket};
use crate::charge::{Charge, Outcome, Receipt, Standing, Verdict};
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
        if charge.ended_grant.at.max(charge.open_grant.at) > Micros::ZERO {
            step.end_grants();
        }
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
        self.count_request();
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
        if verdict.is_refusal() {
            self.count_request();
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
        let (priority, record) = (self.charge.priority, self.state.full_mut());
        let queue = &mut record.rare.get_or_insert_default().queue;
        if stay {
            return queue.join(waiter, priority, self.terms.capacity, self.rule.max_queue);
        }
        queue.leave(waiter, priority);
        record.wake();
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
        // A share is paid for, but not used yet.
        if self.rule.leases {
            standing.used = standing.used.saturating_sub(self.pending());
        }
        if self.rule.reports_pending && self.charge.refundable {
            standing.pending = self.pending();
        }
        if self.terms.algorithm == Algorithm::FixedWindow {
            standing.ends = self.now.utc + (self.current.expires - self.now.monotonic);
        }
        standing
    }

    /// Brings `current` up to date. A request that has not queued goes behind those that have.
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
        self.meter().advanced(now);
    }

    #[inline(always)]
    fn meter(&mut self) -> Meter<'_> {
        let is_log = self.terms.algorithm == Algorithm::SlidingLog;
        let log = is_log.then(|| &mut self.state.rare_mut().log);
        Meter { terms: &self.terms, tally: &mut self.current, log }
    }

    /// Stores `current`, and returns where the key then stands.
    #[inline(always)]
    fn keep(&mut self) -> Standing {
        let standing = self.standing();
        let (capacity, throttled) = (self.terms.capacity, u64::from(Rank::THROTTLED));
        let is_throttled = standing.remaining < self.charge.cost.max(1);
        let used = if is_throttled { capacity } else { capacity - standing.remaining };
        let rank = self.state.rank();
        rank.share = match self.charge.limit.is_unlimited() {
            // An unlimited key has spent no fraction of anything, so it ranks by the logarithm of its usage.
            true => (used | 1).ilog2() as u8,
            false => (used * throttled / capacity) as u8,
        };
        rank.set_linger(self.rule.linger(&self.charge.limit));
        self.state.set_tally(self.current);
        standing
    }

    #[inline(always)]
    fn count_request(&mut self) {
        let has_refilled = self.state.refills() <= self.now.monotonic;
        let rank = self.state.rank();
        rank.requests = if has_refilled { 1 } else { rank.requests.saturating_add(1) };
    }

    /// Keeps a copy of the bucket, if a write under this limit would erase a slower limit's spending.
    #[inline(always)]
    fn set_aside(&mut self) {
        let rank = self.state.rank();
        rank.flags |= if self.charge.limits_vary { Rank::SHARED } else { 0 };
        let varies = rank.flags & Rank::SHARED != 0 && self.terms.is_bucket();
        if varies && bucket::is_slower(&self.terms, &self.state.tally(), self.now.monotonic) {
            let (tally, slower) = (self.state.tally(), &mut self.state.rare_mut().slower);
            slower.retain(|earlier| earlier.expires > tally.expires);
            slower.truncate(MAX_SLOWER - 1);
            slower.push(tally);
        }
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
        let Full { settled, rare, .. } = self.state.full_mut();
        let is_log = self.terms.algorithm == Algorithm::SlidingLog;
        let log = is_log.then(|| &mut rare.get_or_insert_default().settled_log);
        change(&mut Meter { terms: &self.terms, tally: settled, log }.advanced(self.now))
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
        fits && self.state.slower().iter().all(fits_in)
    }
}
