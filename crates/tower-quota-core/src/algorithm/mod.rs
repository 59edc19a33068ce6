//! The algorithms: exact integer steps from a stored [`Tally`] and a time to the next tally.
//!
//! The Redis script does the same arithmetic, and a differential test holds the two together.

pub(crate) mod bucket;
mod fixed_window;
mod sliding_log;
mod sliding_window;

pub(crate) use sliding_log::Log;

use crate::change::End;
use crate::charge::{Charge, Receipt, Standing};
use crate::limit::Period;
use crate::rule::Algorithm::{
    self, Adaptive, Concurrency, FixedWindow, LeakyBucket, SlidingLog, SlidingWindow, TokenBucket,
};
use crate::rule::Rule;
use crate::tally::{MAX_SPENT, Tally};
use crate::time::{Micros, Now};

/// A limit as one rule applies it.
#[derive(Clone, Copy, Debug)]
pub struct Terms {
    pub(crate) algorithm: Algorithm,
    pub(crate) capacity: u64,
    count: u64,
    /// How many units may be ahead of a request that a leaky bucket lets through at once.
    undelayed: u64,
    /// Zero for concurrency.
    pub(crate) period: Micros,
    /// For a window from the calendar: the time to the next boundary, and from there to the one after.
    ends: Option<[Micros; 2]>,
    kind: Period,
    pub(crate) keeps_previous: bool,
}

impl Terms {
    /// The terms of the charge's limit under `rule`. A month is as long as the one that `now` is in.
    #[inline(always)]
    pub fn new(rule: &Rule, charge: &Charge, now: Now) -> Self {
        Self::under(rule.algorithm.for_limit(&charge.limit), rule, charge, now)
    }

    /// The same, given the algorithm that counts the charge's limit.
    #[inline(always)]
    pub(crate) fn under(algorithm: Algorithm, rule: &Rule, charge: &Charge, now: Now) -> Self {
        let limit = &charge.limit;
        let at_once = rule.at_once(limit);
        let mut terms = Self {
            algorithm,
            capacity: algorithm.own_capacity(limit, at_once, rule.max_wait),
            count: limit.count(),
            undelayed: at_once - 1,
            period: limit.period().length(),
            ends: None,
            kind: limit.period(),
            keeps_previous: rule.keeps_previous && algorithm == FixedWindow,
        };
        if algorithm == FixedWindow && limit.period().needs_calendar() {
            let window = rule.window(charge, now.utc);
            terms.period = window.end - window.start;
            terms.ends = Some([window.end - now.utc, window.next_end - window.end]);
        }
        terms
    }

    /// Whether the window that has the end `later` came straight after the one that had `earlier`.
    fn is_next(&self, earlier: Micros, later: Micros) -> bool {
        earlier < later && later <= earlier + self.period + self.kind.sliver()
    }

    #[inline]
    pub(crate) fn is_bucket(&self) -> bool {
        matches!(self.algorithm, TokenBucket | LeakyBucket)
    }
}

/// When spending took place that a store hears of late. See [`Adjust::Spend`](crate::Adjust::Spend).
#[derive(Clone, Copy, Default)]
pub(crate) struct Earlier {
    pub(crate) age: Micros,
    pub(crate) refill_delay: Micros,
    /// How long ago the grant ended under which it was admitted.
    pub(crate) since_grant: Option<Micros>,
}

/// What is known of a step when it is compiled. The compiler then drops the code for other algorithms and, with a
/// plain shape, that for blocks, grants, refunds and queues.
pub(crate) mod shape {
    use crate::rule::Algorithm;

    pub(crate) const ANY: u8 = 0;
    pub(crate) const BUCKET: u8 = 1;
    pub(crate) const PLAIN_BUCKET: u8 = 2;
    pub(crate) const PLAIN_FIXED_WINDOW: u8 = 3;
    pub(crate) const PLAIN_SLIDING_WINDOW: u8 = 4;

    pub(crate) const fn is_plain(shape: u8) -> bool {
        !matches!(shape, ANY | BUCKET)
    }

    /// The algorithm of `shape`, or `otherwise` if that has none.
    #[inline(always)]
    pub(crate) const fn algorithm(shape: u8, otherwise: Algorithm) -> Algorithm {
        match shape {
            BUCKET | PLAIN_BUCKET => Algorithm::TokenBucket,
            PLAIN_FIXED_WINDOW => Algorithm::FixedWindow,
            PLAIN_SLIDING_WINDOW => Algorithm::SlidingWindow,
            _ => otherwise,
        }
    }
}

/// One algorithm at work on one [`Tally`], with no blocks or charges in flight. Most stores want
/// [`Step`](crate::Step), which adds those.
#[derive(Debug)]
pub struct Counter<'a, const SHAPE: u8 = { shape::ANY }> {
    pub(crate) terms: &'a Terms,
    pub(crate) tally: &'a mut Tally,
    /// The entries of a sliding log. Without them, it is counted as a fixed window.
    pub(crate) log: Option<&'a mut Log>,
}

impl<'a> Counter<'a> {
    /// Brings `tally` up to `now`.
    #[inline]
    pub fn new(terms: &'a Terms, tally: &'a mut Tally, now: Now) -> Self {
        Self { terms, tally, log: None }.advanced(now)
    }
}

impl<const SHAPE: u8> Counter<'_, SHAPE> {
    #[inline(always)]
    pub(crate) fn advanced(mut self, now: Now) -> Self {
        let (terms, stored) = (self.terms, *self.tally);
        // A clock that steps back must neither refill nor underflow.
        let at = now.monotonic.max(stored.at);
        let now = Now { monotonic: at, utc: now.utc + (at - now.monotonic) };
        *self.tally = match (shape::algorithm(SHAPE, terms.algorithm), &mut self.log) {
            (TokenBucket | LeakyBucket, _) => bucket::advance(terms, stored, at),
            (FixedWindow, _) | (SlidingLog, None) => fixed_window::advance(terms, stored, now),
            (SlidingWindow, _) => sliding_window::advance(terms, stored, now),
            (SlidingLog, Some(log)) => log.advance(terms, at),
            (Concurrency | Adaptive, _) => Tally { at, ..stored },
        };
        self
    }

    /// Whole units that count now.
    #[inline(always)]
    pub fn used(&self) -> u64 {
        let Self { terms, tally, .. } = self;
        match shape::algorithm(SHAPE, terms.algorithm) {
            TokenBucket | LeakyBucket => bucket::used(terms, tally),
            FixedWindow | SlidingLog | Concurrency | Adaptive => tally.units(),
            SlidingWindow => sliding_window::used(terms, tally),
        }
    }

    /// The time until `cost` fits, or zero if it fits now. A cost above the capacity counts as
    /// the capacity.
    #[inline(always)]
    pub fn wait(&self, cost: u64) -> Micros {
        let Self { terms, tally, log } = self;
        let cost = cost.min(terms.capacity);
        match (shape::algorithm(SHAPE, terms.algorithm), log) {
            (TokenBucket | LeakyBucket, _) => bucket::wait(terms, tally, cost),
            (FixedWindow, _) | (SlidingLog, None) => fixed_window::wait(terms, tally, cost),
            (SlidingWindow, _) => sliding_window::wait(terms, tally, cost),
            (SlidingLog, Some(log)) => log.wait(terms, tally.at, cost),
            // Nobody knows when a slot will be free.
            (Concurrency | Adaptive, _) if self.used() >= terms.capacity => Micros::SECOND,
            (Concurrency | Adaptive, _) => Micros::ZERO,
        }
    }

    /// How long a request admitted now stays in a leaky bucket's queue. One that costs nothing
    /// takes no place in it.
    #[inline(always)]
    pub(crate) fn delay(&self, cost: u64) -> Micros {
        let queues = shape::algorithm(SHAPE, self.terms.algorithm) == LeakyBucket && cost > 0;
        if queues { bucket::delay(self.terms, self.tally) } else { Micros::ZERO }
    }

    /// What to tell a caller whose requests cost `cost`.
    #[inline(always)]
    pub fn standing(&self, cost: u64) -> Standing {
        let Self { terms, tally, .. } = self;
        let used = self.used();
        let remaining = terms.capacity.saturating_sub(used);
        let reset = match shape::algorithm(SHAPE, terms.algorithm) {
            Concurrency | Adaptive => Micros::ZERO,
            _ if remaining < cost.max(1) => self.wait(cost.max(1)),
            FixedWindow => tally.expires - tally.at,
            TokenBucket | LeakyBucket | SlidingWindow | SlidingLog => {
                bucket::time_to_drain(terms, bucket::scaled(terms, remaining))
            }
        };
        let has_previous =
            terms.keeps_previous || shape::algorithm(SHAPE, terms.algorithm) == SlidingWindow;
        let previous = if has_previous { tally.previous } else { 0 };
        let window = terms.period.ceil_seconds() as u32;
        Standing { remaining, used, previous, reset, window, ..Standing::default() }
    }

    /// Spends `cost`, whether or not it fits.
    #[inline(always)]
    pub fn spend(&mut self, cost: u64) -> Receipt {
        let Self { terms, tally, log } = self;
        let cost = cost.min(MAX_SPENT);
        match (shape::algorithm(SHAPE, terms.algorithm), log) {
            (TokenBucket | LeakyBucket, _) => bucket::spend(terms, tally, cost),
            (FixedWindow | SlidingWindow, _) | (SlidingLog, None) => {
                tally.spent = (tally.spent + u128::from(cost)).min(MAX_SPENT.into());
            }
            (SlidingLog, Some(log)) => **tally = log.spend(terms, tally.at, Micros::ZERO, cost),
            (Concurrency | Adaptive, _) => tally.spent += 1,
        }
        Receipt::new(tally.at, tally.expires.0, 0)
    }

    /// Spends what still counts of `amount`, or gives that back if it `is_refund`.
    pub(crate) fn change_earlier(&mut self, amount: u64, is_refund: bool, earlier: Earlier) {
        let Self { terms, tally, log } = self;
        let (amount, age) = (amount.min(MAX_SPENT), earlier.age);
        let change = |units: u64| match is_refund {
            true => units.saturating_sub(amount),
            false => (units + amount).min(MAX_SPENT),
        };
        match (shape::algorithm(SHAPE, terms.algorithm), log) {
            (TokenBucket | LeakyBucket, _) if is_refund => bucket::give_back(terms, tally, amount),
            (TokenBucket | LeakyBucket, _) => bucket::spend_earlier(terms, tally, amount, earlier),
            (FixedWindow, _) | (SlidingLog, None) => {
                fixed_window::change_earlier(terms, tally, age, change)
            }
            (SlidingWindow, _) => sliding_window::change_earlier(terms, tally, age, change),
            (SlidingLog, Some(log)) if age < terms.period => {
                let step = if is_refund { Log::refund_since } else { Log::spend };
                **tally = step(log, terms, tally.at, age, amount);
            }
            (SlidingLog | Concurrency | Adaptive, _) => {}
        }
    }

    /// Lowers a token bucket to the most that can still count: what is `settled`, and the whole of
    /// what is `pending`. Each refund on its own withholds the refill of its request's lifetime,
    /// which would otherwise be lost once for every request that overlapped.
    pub(crate) fn cap(&mut self, settled: &Tally, pending: u64) {
        let most = settled.spent + bucket::scaled(self.terms, pending);
        if most < self.tally.spent {
            bucket::set(self.terms, self.tally, most);
        }
    }

    /// Replaces a charge of `cost` by its final price.
    pub(crate) fn end(&mut self, receipt: Receipt, cost: u64, end: End) {
        let amount = match end {
            End::Price(price) if price >= cost => {
                self.spend(price - cost);
                return;
            }
            End::Price(price) => cost - price,
            End::NeverRan => cost,
        };
        let Self { terms, tally, log } = self;
        match (shape::algorithm(SHAPE, terms.algorithm), log) {
            (TokenBucket, _) => bucket::refund(terms, tally, receipt, cost, amount, end),
            (LeakyBucket, _) => bucket::leave_queue(terms, tally, receipt, amount),
            (FixedWindow | SlidingWindow, _) | (SlidingLog, None) => {
                fixed_window::refund(terms, tally, receipt, amount)
            }
            (SlidingLog, Some(log)) => **tally = log.refund(terms, tally.at, receipt, amount),
            (Concurrency | Adaptive, _) => {}
        }
    }
}

/// `dividend / divisor`, rounded up. Nearly every dividend fits the much faster 64-bit division.
#[inline(always)]
fn div_ceil(dividend: u128, divisor: u64) -> u64 {
    match u64::try_from(dividend) {
        Ok(dividend) => dividend.div_ceil(divisor),
        Err(_) => wide_div_ceil(dividend, divisor),
    }
}

#[cold]
fn wide_div_ceil(dividend: u128, divisor: u64) -> u64 {
    u64::try_from(dividend.div_ceil(divisor.into())).unwrap_or(u64::MAX)
}

/// The time from `utc` to the next multiple of `period`.
#[inline]
fn until_boundary(utc: Micros, period: Micros) -> Micros {
    Micros(period.0 - utc.0 % period.0)
}
