use super::DAY;
use crate::time::Micros;

// No period has this many seconds.
const QUARTER: u32 = 1_000_000_003;
const YEAR: u32 = 1_000_000_012;
const LIFETIME: u32 = 2_000_000_000;

/// The span that a limit's count is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Period {
    /// This many seconds.
    Seconds(u32),
    /// None: the count is of requests in flight.
    AtOnce,
    /// The calendar month. Like each period below, it is always counted as a fixed window.
    Month,
    /// Three calendar months.
    Quarter,
    /// The calendar year.
    Year,
    /// One window that never ends.
    Lifetime,
}

impl Period {
    /// Its length, or zero if it has no fixed one.
    #[inline]
    pub fn length(self) -> Micros {
        match self {
            Self::Seconds(seconds) => Micros::from_seconds(seconds.into()),
            _ => Micros::ZERO,
        }
    }

    /// Its length, or the most that it can have.
    #[inline]
    pub fn longest(self) -> Micros {
        let days = match self {
            Self::Seconds(_) | Self::AtOnce => return self.length(),
            Self::Lifetime => return Micros::NEVER,
            Self::Month => 31,
            Self::Quarter => 92,
            Self::Year => 366,
        };
        // The clocks may go back in it.
        Micros::from_seconds(days * u64::from(DAY) + 3600)
    }

    /// How many calendar months it has, if it is made of them.
    #[inline]
    pub fn months(self) -> Option<u8> {
        match self {
            Self::Month => Some(1),
            Self::Quarter => Some(3),
            Self::Year => Some(12),
            Self::Seconds(_) | Self::AtOnce | Self::Lifetime => None,
        }
    }

    /// Whether it is a fixed window under every algorithm, as calendar months and a lifetime are.
    #[inline]
    pub fn is_always_fixed(self) -> bool {
        !matches!(self, Self::Seconds(_) | Self::AtOnce)
    }

    /// Whether it is calendar months or whole days, which a time zone can align.
    #[inline]
    pub fn is_dated(self) -> bool {
        self.needs_calendar() && self != Self::Lifetime
    }

    /// Whether only a [`TimeZone`](crate::TimeZone) can say where its fixed windows end.
    #[inline]
    pub fn needs_calendar(self) -> bool {
        match self {
            Self::Seconds(seconds) => seconds % DAY == 0,
            other => other.is_always_fixed(),
        }
    }

    /// A change of billing date or time zone can leave a short time before the next boundary. Up to this length,
    /// that time joins the next window, and grants no quota of its own.
    #[inline]
    pub fn sliver(self) -> Micros {
        let two_days = Micros::DAY + Micros::DAY;
        if self.months().is_some() { two_days } else { Micros(self.length().0 / 2).min(two_days) }
    }

    /// The number that stands for a rate's period wherever one is stored: its seconds, 0 for a month, and
    /// more than any period's seconds for those that are longer.
    pub fn code(self) -> u32 {
        match self {
            Self::Seconds(seconds) => seconds,
            Self::Month | Self::AtOnce => 0,
            Self::Quarter => QUARTER,
            Self::Year => YEAR,
            Self::Lifetime => LIFETIME,
        }
    }

    /// The rate's period that has this [`code`](Self::code).
    pub fn from_code(code: u32) -> Self {
        match code {
            0 => Self::Month,
            QUARTER => Self::Quarter,
            YEAR => Self::Year,
            LIFETIME => Self::Lifetime,
            seconds => Self::Seconds(seconds),
        }
    }
}
