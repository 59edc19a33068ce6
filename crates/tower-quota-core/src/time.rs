use std::ops::{Add, Sub};
use std::time::Duration;

/// Whole microseconds: a span, or a reading of a monotonic clock. Its arithmetic saturates.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Micros(pub u64);

/// Every time zone is a whole number of these from UTC.
pub const QUARTER_HOUR: Micros = Micros::from_seconds(900);

/// Nothing that refills takes longer than a century, so that times too are exact in Redis's doubles.
pub(crate) const HORIZON: Micros = Micros::from_seconds(36_525 * 86_400);

impl Micros {
    /// No time at all.
    pub const ZERO: Self = Self(0);
    /// One second.
    pub const SECOND: Self = Self(1_000_000);
    /// Twenty-four hours.
    pub const DAY: Self = Self::from_seconds(86_400);
    /// The end of a lifetime in UTC: a midnight in the year 2243, which is still exact in Redis's doubles.
    pub const NEVER: Self = Self(100_000 * Self::DAY.0);

    /// That many seconds.
    #[inline]
    pub const fn from_seconds(seconds: u64) -> Self {
        Self(seconds.saturating_mul(Self::SECOND.0))
    }

    /// Whether a wait or a reset is the rest of a [lifetime](crate::Period::Lifetime), and so never ends.
    #[inline]
    pub const fn is_endless(self) -> bool {
        self.0 > HORIZON.0
    }

    /// The nearest multiple of `step`.
    #[inline]
    pub const fn nearest(self, step: Self) -> Self {
        Self(self.0.saturating_add(step.0 / 2) / step.0 * step.0)
    }

    /// The span in seconds, rounded up so that waiting that long is always enough.
    #[inline]
    pub const fn ceil_seconds(self) -> u64 {
        self.0.div_ceil(Self::SECOND.0)
    }
}

impl From<Duration> for Micros {
    #[inline]
    fn from(duration: Duration) -> Self {
        Self::from_seconds(duration.as_secs()) + Self(duration.subsec_micros().into())
    }
}

impl From<Micros> for Duration {
    #[inline]
    fn from(micros: Micros) -> Self {
        Self::from_micros(micros.0)
    }
}

impl Add for Micros {
    type Output = Self;

    #[inline]
    fn add(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }
}

impl Sub for Micros {
    type Output = Self;

    #[inline]
    fn sub(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0))
    }
}

/// One reading of a [`Clock`](crate::Clock).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Now {
    /// Time since the clock started. Every duration is measured on this.
    pub monotonic: Micros,
    /// Time since the Unix epoch. It only decides where a window ends.
    pub utc: Micros,
}
