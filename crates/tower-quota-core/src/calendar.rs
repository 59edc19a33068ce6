//! Where fixed windows begin and end. A window is worked out from the clock, so nothing has to run
//! for a period to turn.

use std::fmt;

use jiff::civil::{Date, date};
use jiff::{Timestamp, ToSpan};

use crate::charge::Charge;
use crate::limit::Period;
use crate::rule::Rule;
use crate::time::Micros;

const DAY: u32 = 86_400;
const FIRST_DAY: Date = date(1970, 1, 1);
const FIRST_MONDAY: Date = date(1970, 1, 5);

/// An IANA time zone, such as `Europe/Berlin`.
#[derive(Clone, PartialEq, Eq)]
pub struct TimeZone(jiff::tz::TimeZone);

/// No time zone has this name.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}", match jiff::tz::db().is_definitively_empty() {
    true => "this machine has no time zone database; install tzdata, or turn on the `timezones` feature of tower-quota",
    false => "write the name of an IANA time zone, like \"Europe/Berlin\"",
})]
#[non_exhaustive]
pub struct UnknownTimeZone;

impl std::str::FromStr for TimeZone {
    type Err = UnknownTimeZone;

    fn from_str(name: &str) -> Result<Self, UnknownTimeZone> {
        let zone = jiff::tz::TimeZone::get(name.trim()).ok().filter(|zone| !zone.is_unknown());
        zone.map(Self).ok_or(UnknownTimeZone)
    }
}

impl fmt::Display for TimeZone {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0.iana_name().unwrap_or("UTC"))
    }
}

impl fmt::Debug for TimeZone {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// How a fixed window that is already open is brought into line with the calendar. One that ends within
/// two days of the calendar's always runs to its end.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Realign {
    /// It runs to its end.
    #[default]
    Never,
    /// It ends on the caller's billing date, and keeps its spending until then.
    ToBillingDate,
    /// It ends on a Monday. Weeks that release 0.1.0 opened ran from Thursday.
    ToMonday,
}

impl Period {
    /// Whether it is a month or whole days, which a time zone can align.
    #[inline]
    pub fn is_dated(self) -> bool {
        self == Self::Month || matches!(self, Self::Seconds(seconds) if seconds % DAY == 0)
    }

    #[inline]
    fn is_weeks(self) -> bool {
        matches!(self, Self::Seconds(seconds) if seconds % (7 * DAY) == 0)
    }
}

impl Rule {
    /// Whether the charge's fixed windows follow a calendar, and not just multiples of its period.
    #[inline]
    pub fn has_calendar(&self, charge: &Charge) -> bool {
        let period = charge.limit.period();
        period == Period::Month || period.is_weeks() || self.timezone.is_some() && period.is_dated()
    }

    /// See [`Realign`].
    pub fn realign(&self, charge: &Charge) -> Realign {
        match charge.limit.period() {
            Period::Month if charge.billing_day > 0 => Realign::ToBillingDate,
            period if period.is_weeks() => Realign::ToMonday,
            _ => Realign::Never,
        }
    }

    /// In UTC: the start of the window before the one that `utc` is in, the start of that one, its
    /// end, and the end of the next.
    pub fn windows(&self, charge: &Charge, utc: Micros) -> [Micros; 4] {
        let length = charge.limit.period().length().max(Micros::SECOND).0;
        let plain = || {
            [0, 1, 2, 3]
                .map(|n| Micros((utc.0 / length + n).saturating_sub(1).saturating_mul(length)))
        };
        let zone = self.timezone.as_ref().map_or(jiff::tz::TimeZone::UTC, |zone| zone.0.clone());
        self.has_calendar(charge)
            .then(|| by_calendar(charge, &zone, utc))
            .flatten()
            .unwrap_or_else(plain)
    }
}

/// `None` for a time that no calendar reaches.
fn by_calendar(charge: &Charge, zone: &jiff::tz::TimeZone, utc: Micros) -> Option<[Micros; 4]> {
    let period = charge.limit.period();
    let today = zone.to_datetime(Timestamp::from_microsecond(utc.0.try_into().ok()?).ok()?).date();
    // The first day of the window that is `later` than the one that today is in or before.
    let first_day = |later: i32| match period {
        Period::Seconds(seconds) => {
            let (origin, days) =
                (if period.is_weeks() { FIRST_MONDAY } else { FIRST_DAY }, (seconds / DAY) as i32);
            let index = today.since(origin).ok()?.get_days().div_euclid(days);
            origin.checked_add(((index + later) * days).days()).ok()
        }
        _ => {
            let month = today.first_of_month().checked_add(later.months()).ok()?;
            Date::new(
                month.year(),
                month.month(),
                (charge.billing_day as i8).clamp(1, month.days_in_month()),
            )
            .ok()
        }
    };
    // Where the clocks skip midnight, a day starts when they have.
    let start = |later| {
        let time = zone.to_ambiguous_timestamp(first_day(later)?.into()).compatible().ok()?;
        Some(Micros(time.as_microsecond().max(0) as u64))
    };
    // Clocks that go back across midnight can show yesterday's date once today has begun.
    let current = if start(0)? > utc { -1 } else { i32::from(start(1)? <= utc) };
    Some([start(current - 1)?, start(current)?, start(current + 1)?, start(current + 2)?])
}
