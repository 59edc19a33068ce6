mod parse;
mod period;

use std::fmt;
use std::time::Duration;

pub use parse::{parse_count, parse_duration};
pub use period::Period;

use crate::time::Micros;

/// The largest count, burst or cost.
pub const MAX_COUNT: u64 = 1_000_000_000_000;

/// The count of a limit that only counts. Spending stops growing below it, so it never refuses.
const UNLIMITED: u64 = 1001 * MAX_COUNT;
const DAY: u32 = 86_400;
const LONGEST: Duration = Duration::from_secs(366 * DAY as u64);

/// How much a key may spend: a count in each period, or a count at once.
///
/// ```
/// use tower_quota_core::Limit;
///
/// assert_eq!("120 per minute".parse::<Limit>()?, Limit::per_minute(120)?);
/// assert_eq!("5/15min".parse::<Limit>()?.to_string(), "5/15min");
/// # Ok::<(), tower_quota_core::LimitError>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Limit {
    count: u64,
    burst: u64,
    period: Period,
}

/// Why a limit, a count or a duration is not valid.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum LimitError {
    /// The count or the burst is zero.
    #[error("0 means \"off\" to some and \"block\" to others; write at least 1")]
    Zero,
    /// The count is above [`MAX_COUNT`].
    #[error("the count is too large; the most is 1,000,000,000,000")]
    TooLarge,
    /// The count is not a whole number.
    #[error("the count is not a whole number; write it like 1000, 1_000, 1,000 or 1k")]
    Count,
    /// The count is a fraction. This limit has the same rate.
    #[error("the count is not a whole number; for the same rate, write \"{0}\"")]
    Fraction(Limit),
    /// The period is not a whole number of seconds.
    #[error("a period is a whole number of seconds; write a faster rate per second, like \"20/s\"")]
    Period,
    /// The span is above 366 days.
    #[error(
        "the span is too long; the most is 366 days, or for a limit one \"month\", \"quarter\" or \"year\""
    )]
    TooLong,
    /// The span has no unit, or an unknown one.
    #[error("the span needs a unit of ms, s, min, hour, day or week, like \"30s\" or \"15min\"")]
    Unit,
    /// The span's only unit is a capital `M`.
    #[error(
        "\"M\" means minutes to some and months to others; write \"min\" for minutes; for months, write a limit like \"100/month\" or a span like \"30 days\""
    )]
    MinutesOrMonths,
    /// The text is not a count and a period.
    #[error("a limit is a count and a period, like \"120/min\", \"5/15min\" or \"1000/day\"")]
    Syntax,
}

impl Limit {
    /// As many requests in flight as can be counted.
    pub const ANY_AT_ONCE: Self =
        Self { count: MAX_COUNT, burst: MAX_COUNT, period: Period::AtOnce };

    /// Stands for `"blocked"` as a policy's own limit. Nothing is ever charged under it.
    #[doc(hidden)]
    pub const BLOCKED: Self = Self { count: 1, burst: MAX_COUNT + 1, period: Period::Seconds(1) };

    /// `count` in each `period`: a whole number of seconds, up to 366 days.
    pub fn per(count: u64, period: Duration) -> Result<Self, LimitError> {
        if period > LONGEST {
            return Err(LimitError::TooLong);
        }
        if period.is_zero() || period.subsec_nanos() != 0 {
            return Err(LimitError::Period);
        }
        Self::new(count, Period::Seconds(period.as_secs() as u32))
    }

    /// `count` in each second.
    pub fn per_second(count: u64) -> Result<Self, LimitError> {
        Self::new(count, Period::Seconds(1))
    }

    /// `count` in each minute.
    pub fn per_minute(count: u64) -> Result<Self, LimitError> {
        Self::new(count, Period::Seconds(60))
    }

    /// `count` in each hour.
    pub fn per_hour(count: u64) -> Result<Self, LimitError> {
        Self::new(count, Period::Seconds(3600))
    }

    /// `count` in each day.
    pub fn per_day(count: u64) -> Result<Self, LimitError> {
        Self::new(count, Period::Seconds(DAY))
    }

    /// `count` in each calendar month.
    pub fn per_month(count: u64) -> Result<Self, LimitError> {
        Self::new(count, Period::Month)
    }

    /// `count` in each calendar quarter.
    pub fn per_quarter(count: u64) -> Result<Self, LimitError> {
        Self::new(count, Period::Quarter)
    }

    /// `count` in each calendar year.
    pub fn per_year(count: u64) -> Result<Self, LimitError> {
        Self::new(count, Period::Year)
    }

    /// `count` in all. It never renews.
    pub fn per_lifetime(count: u64) -> Result<Self, LimitError> {
        Self::new(count, Period::Lifetime)
    }

    /// `count` requests in flight, for the concurrency algorithm.
    pub fn at_once(count: u64) -> Result<Self, LimitError> {
        Self::new(count, Period::AtOnce)
    }

    fn new(count: u64, period: Period) -> Result<Self, LimitError> {
        Ok(Self { count: in_range(count)?, burst: count, period })
    }

    /// The same period with no limit: a fixed window that counts and never refuses. A file writes
    /// it as `"unlimited/month"`.
    #[must_use]
    pub fn unlimited(self) -> Self {
        Self { count: UNLIMITED, burst: UNLIMITED, ..self }
    }

    /// Whether it is the limit of a policy that is `"blocked"`.
    #[inline]
    pub fn is_blocked(&self) -> bool {
        self.burst == Self::BLOCKED.burst
    }

    /// Whether it only counts.
    #[inline]
    pub fn is_unlimited(&self) -> bool {
        self.count == UNLIMITED
    }

    /// Sets the capacity of a token bucket. It is the count by default; a larger one lets an
    /// idle caller send that much at once. Under a leaky bucket that has a burst, it is how much passes with no delay.
    pub fn with_burst(self, burst: u64) -> Result<Self, LimitError> {
        Ok(Self { burst: in_range(burst)?, ..self })
    }

    /// The same period with another count, which is also its burst.
    pub fn with_count(self, count: u64) -> Result<Self, LimitError> {
        Self::new(count, self.period)
    }

    /// How much may be spent in a period.
    #[inline]
    pub fn count(&self) -> u64 {
        self.count
    }

    /// The capacity of a token bucket with this limit.
    #[inline]
    pub fn burst(&self) -> u64 {
        self.burst
    }

    /// How long a bucket with this limit takes to refill `units`.
    pub fn time_to_refill(&self, units: u64) -> Micros {
        let parts = u128::from(units) * u128::from(self.period.length().0);
        Micros(parts.div_ceil(self.count.into()).try_into().unwrap_or(u64::MAX))
    }

    /// What the count is for.
    #[inline]
    pub fn period(&self) -> Period {
        self.period
    }
}

fn in_range(count: u64) -> Result<u64, LimitError> {
    match count {
        0 => Err(LimitError::Zero),
        1..=MAX_COUNT => Ok(count),
        _ => Err(LimitError::TooLarge),
    }
}

/// Writes the count and the period as a policy file would. The burst is a setting of its own.
impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_blocked() {
            return f.write_str("blocked");
        }
        let count =
            if self.is_unlimited() { "unlimited".to_owned() } else { self.count.to_string() };
        let seconds = match self.period {
            Period::AtOnce => return write!(f, "{count}"),
            Period::Month => return write!(f, "{count}/month"),
            Period::Quarter => return write!(f, "{count}/quarter"),
            Period::Year => return write!(f, "{count}/year"),
            Period::Lifetime => return write!(f, "{count}/lifetime"),
            Period::Seconds(seconds) => seconds,
        };
        let (length, unit) = [(DAY, "day"), (3600, "hour"), (60, "min")]
            .into_iter()
            .find(|(length, _)| seconds % length == 0)
            .unwrap_or((1, "s"));
        match seconds / length {
            1 => write!(f, "{count}/{unit}"),
            many => write!(f, "{count}/{many}{unit}"),
        }
    }
}
