//! The lowest count with which a policy, on its own, would never have refused one caller.
//!
//! This is worked out from the traffic in one pass, since replaying it under every count cannot be.

use std::cell::Cell;
use std::collections::VecDeque;
use std::ops::RangeInclusive;

use tower_quota::store::{Charge, KeyHash, Micros, Rule, Window};
use tower_quota::{Algorithm, Period, Policy};

/// A sliding log is kept in this many slices of its period, which can only raise the result.
const SLICES: u64 = 240;

/// What the log says of the request being decided.
#[derive(Clone, Copy, Default)]
pub(super) struct Logged {
    pub(super) time: Micros,
    pub(super) status: Option<u16>,
    pub(super) duration: Micros,
    /// The bytes of its body, and of its response.
    pub(super) received: u64,
    pub(super) sent: u64,
}

/// How one policy measures its callers.
pub(super) struct Gauge {
    algorithm: Algorithm,
    /// Zero for calendar months and a lifetime.
    period: u64,
    /// A bucket's capacity, as the time that its rate takes to fill it.
    depth: u64,
    /// How many units a leaky bucket lets through with no delay.
    at_once: u64,
    counted: Vec<RangeInclusive<u16>>,
    /// These say where fixed windows begin and end, and the last answer is kept.
    calendar: (Rule, Charge),
    last_window: Cell<(u64, u64)>,
}

impl Gauge {
    pub(super) fn new(policy: &Policy) -> Self {
        let algorithm = policy.effective_algorithm();
        let period = match policy.limit.period() {
            Period::Seconds(seconds) => Micros::from_seconds(seconds.into()).0,
            _ => 0,
        };
        let depth = if algorithm == Algorithm::LeakyBucket {
            Micros::from(policy.effective_max_wait()).0
        } else {
            period
        };
        let mut rule = Rule::new(&policy.name, algorithm);
        rule.timezone.clone_from(&policy.timezone);
        let calendar = (rule, Charge::new(0, KeyHash([0; 2]), policy.limit, 1));
        Self {
            algorithm,
            period,
            depth,
            at_once: policy.leaky_burst(&policy.effective_limit()),
            counted: policy.count_statuses.clone(),
            calendar,
            last_window: Cell::default(),
        }
    }

    /// A number for the window that `time` is in. Those of a sliding window follow each other.
    fn window(&self, time: u64) -> u64 {
        if self.algorithm == Algorithm::SlidingWindow {
            return time / self.period;
        }
        let (start, end) = self.last_window.get();
        if !(start..end).contains(&time) {
            let Window { start, end, .. } = self.calendar.0.window(&self.calendar.1, Micros(time));
            self.last_window.set((start.0, end.0));
        }
        self.last_window.get().0
    }
}

#[derive(Default)]
pub(super) struct Peak {
    count: u64,
    total: u64,
    /// Pairs of a time and an amount, whose meaning is each algorithm's own.
    marks: VecDeque<(u64, u64)>,
}

impl Peak {
    /// Returns the count, and starts on another caller.
    pub(super) fn take(&mut self) -> u64 {
        self.marks.clear();
        self.total = 0;
        std::mem::take(&mut self.count)
    }

    /// A request that is refunded has to fit all the same, but leaves nothing behind.
    pub(super) fn add(&mut self, gauge: &Gauge, logged: Logged, cost: u64) {
        let (time, cost) = (logged.time.0, cost.min(1 << 40));
        let counts = gauge.counted.is_empty()
            || logged
                .status
                .is_none_or(|status| gauge.counted.iter().any(|range| range.contains(&status)));
        let kept = if counts { cost } else { 0 };
        let needed = match gauge.algorithm {
            Algorithm::Concurrency | Algorithm::Adaptive => self.in_flight(time, logged.duration.0),
            Algorithm::FixedWindow | Algorithm::SlidingWindow => {
                self.windows(gauge, time, kept) + cost
            }
            Algorithm::SlidingLog => self.log(gauge, time, kept) + cost,
            _ => self.bucket(gauge, time, cost, kept),
        };
        self.count = self.count.max(needed);
    }

    /// The marks are the ends of the requests in flight, in order.
    fn in_flight(&mut self, time: u64, duration: u64) -> u64 {
        while self.marks.pop_front_if(|(end, _)| *end <= time).is_some() {}
        let end = time.saturating_add(duration);
        self.marks.insert(self.marks.partition_point(|&(other, _)| other <= end), (end, 1));
        self.marks.len() as u64
    }

    /// The marks are this window and the one before, with their sums. Returns what was spent.
    fn windows(&mut self, gauge: &Gauge, time: u64, kept: u64) -> u64 {
        let window = gauge.window(time);
        self.marks.retain(|&(other, _)| other + 1 >= window);
        let sum = |window| {
            self.marks.iter().find(|(other, _)| *other == window).map_or(0, |&(_, sum)| sum)
        };
        let mut spent = sum(window);
        if gauge.algorithm == Algorithm::SlidingWindow {
            let left = gauge.period - time % gauge.period;
            spent += scale(sum(window.wrapping_sub(1)), left, gauge.period);
        }
        self.merge(window, kept, |other| other == window);
        spent
    }

    /// The marks are the slices of the last period. Returns what was spent.
    fn log(&mut self, gauge: &Gauge, time: u64, kept: u64) -> u64 {
        while let Some((_, aged)) = self.marks.pop_front_if(|(at, _)| *at + gauge.period <= time) {
            self.total -= aged;
        }
        let (spent, slice) = (self.total, gauge.period / SLICES);
        self.total += kept;
        self.merge(time, kept, |other| other / slice == time / slice);
        spent
    }

    fn merge(&mut self, at: u64, amount: u64, joins: impl Fn(u64) -> bool) {
        match self.marks.back_mut() {
            Some(last) if joins(last.0) => *last = (at, last.1 + amount),
            _ => self.marks.push_back((at, amount)),
        }
    }

    /// A bucket never refuses if no stretch of time holds more than its capacity and that
    /// stretch's refill. The marks are the starts that can still be the worst, each with the total
    /// before it: a lower convex hull, whose front drops away as the count rises.
    fn bucket(&mut self, gauge: &Gauge, time: u64, cost: u64, kept: u64) -> u64 {
        let rise = |from: (u64, u64), to: (u64, u64)| {
            (u128::from(to.1 - from.1), u128::from(to.0 - from.0))
        };
        let point = (time, self.total);
        if self.marks.back().is_none_or(|last| last.0 < time) {
            while let Some(&before) =
                self.marks.len().checked_sub(2).map(|index| &self.marks[index])
            {
                let ((up, along), (up_to_new, along_to_new)) =
                    (rise(before, self.marks[self.marks.len() - 1]), rise(before, point));
                if up * along_to_new < up_to_new * along {
                    break;
                }
                self.marks.pop_back();
            }
            self.marks.push_back(point);
        }
        // A leaky bucket holds its burst beside its depth; rounding its capacity down can take
        // one unit of that back, so only what fits in the burst is let off.
        let leaky = gauge.algorithm == Algorithm::LeakyBucket;
        let mut count = self.count.max(1);
        while let Some(&front) = self.marks.front() {
            let units = self.total + cost - front.1;
            if !(leaky && units <= gauge.at_once) {
                let units = units - (gauge.at_once - 1);
                count =
                    count.max(scale(units, gauge.period, (time - front.0 + gauge.depth).max(1)));
            }
            let passed = |&next: &(u64, u64)| {
                rise(front, next).0 * u128::from(gauge.period)
                    <= u128::from(count) * rise(front, next).1
            };
            if !self.marks.get(1).is_some_and(passed) {
                break;
            }
            self.marks.pop_front();
        }
        self.total += kept;
        count
    }
}

/// `amount * times / per`, rounded up.
fn scale(amount: u64, times: u64, per: u64) -> u64 {
    match amount.checked_mul(times) {
        Some(product) => product.div_ceil(per),
        None => (u128::from(amount) * u128::from(times))
            .div_ceil(per.into())
            .try_into()
            .unwrap_or(u64::MAX),
    }
}
