//! Where days, weeks, months, quarters and years begin. Stores and algorithms are only given the times that result.

use std::fmt;
use std::str::FromStr;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};

use jiff::civil::{Date, date};
use jiff::{Timestamp, ToSpan};

use crate::limit::Period;
use crate::time::Micros;

const EPOCH: Date = date(1970, 1, 1);
const FIRST_MONDAY: i32 = 4;
const QUARTER_HOUR: u64 = crate::time::QUARTER_HOUR.0;

/// A zone caches its windows in rows of 32: one row for periods of days, one for months, three for quarters and
/// twelve for years. The billing month picks the row, and the billing day the column.
const CACHED_WINDOWS: usize = 32 * (1 + 1 + 3 + 12);

/// An IANA time zone, such as `Europe/Berlin`.
#[derive(Clone)]
pub struct TimeZone {
    zone: jiff::tz::TimeZone,
    /// The last windows that were worked out.
    known: Arc<[AtomicU64; CACHED_WINDOWS]>,
}

/// No time zone has this name.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}", match jiff::tz::db().is_definitively_empty() {
    true => "this machine has no time zone database; install tzdata, or turn on the `timezones` feature of tower-quota",
    false => "write the name of an IANA time zone, like \"Europe/Berlin\"",
})]
#[non_exhaustive]
pub struct UnknownTimeZone;

/// A date, as the number of days since 1970-01-01. As text it is `2026-01-31`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Day(pub u32);

/// The text is not a date.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("write a date that exists, from 1970 on, as year-month-day, like 2026-01-31")]
#[non_exhaustive]
pub struct InvalidDay;

/// Where a caller's own months, quarters and years begin. A 0 stands for the calendar's own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct BillingDate {
    /// From 1 to 31. In a month without that day, it is the last.
    pub day: u8,
    /// From 1 to 12: the first month of each year, and of one of its quarters.
    pub month: u8,
}

impl BillingDate {
    /// How many months after the calendar's own its periods of `months` begin.
    fn offset(self, months: u8) -> u8 {
        self.month.saturating_sub(1) % months
    }
}

/// The anniversary of a start date.
impl From<Day> for BillingDate {
    fn from(day: Day) -> Self {
        Self { day: day.date().day() as u8, month: day.date().month() as u8 }
    }
}

impl Day {
    fn date(self) -> Date {
        EPOCH.saturating_add(jiff::SignedDuration::from_hours(24 * i64::from(self.0)))
    }
}

/// One period, in UTC.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Window {
    /// When it begins.
    pub start: Micros,
    /// When it ends.
    pub end: Micros,
    /// When the one after it ends.
    pub next_end: Micros,
}

impl TimeZone {
    fn new(zone: jiff::tz::TimeZone) -> Self {
        Self { zone, known: Arc::new([const { AtomicU64::new(0) }; CACHED_WINDOWS]) }
    }

    /// The zone of a policy that names none.
    pub fn utc() -> &'static Self {
        static UTC: LazyLock<TimeZone> = LazyLock::new(|| TimeZone::new(jiff::tz::TimeZone::UTC));
        &UTC
    }

    /// The date at the time `utc`.
    pub fn day(&self, utc: Micros) -> Day {
        let seconds = (utc.0 / Micros::SECOND.0) as i64;
        let time = Timestamp::from_second(seconds).unwrap_or(Timestamp::MAX);
        let local = time.as_second() + i64::from(self.zone.to_offset(time).seconds());
        Day((local / 86_400) as u32)
    }

    /// The period that `utc` is in. Months, quarters and years begin as `billing` says.
    #[inline]
    pub fn window(&self, period: Period, billing: BillingDate, utc: Micros) -> Window {
        let plain = || {
            let length = period.length().max(Micros::SECOND);
            let start = Micros(utc.0 - utc.0 % length.0);
            Window { start, end: start + length, next_end: start + length + length }
        };
        if period == Period::Lifetime {
            return Window { start: Micros::ZERO, end: Micros::NEVER, next_end: Micros::NEVER };
        }
        if !period.is_dated() {
            return plain();
        }
        let days = period.length().0 / Micros::DAY.0;
        let index = match period.months() {
            None => days % 32,
            Some(months) => {
                let first_row = match months {
                    1 => 1,
                    3 => 2,
                    _ => 5,
                };
                32 * u64::from(first_row + billing.offset(months)) + u64::from(billing.day.min(31))
            }
        };
        let known = &self.known[index as usize];
        let (known_days, window) = unpack(known.load(Relaxed));
        if known_days == days && (window.start..window.end).contains(&utc) {
            return window;
        }
        let window = self.by_calendar(period, billing, utc).unwrap_or_else(plain);
        // A window that packing would round is not cached.
        if unpack(pack(days, window)) == (days, window) {
            known.store(pack(days, window), Relaxed);
        }
        window
    }

    /// `None` for a time that no calendar reaches.
    #[cold]
    fn by_calendar(&self, period: Period, billing: BillingDate, utc: Micros) -> Option<Window> {
        let today = self.day(utc).0 as i32;
        // The first day of the window that comes `later` windows after the one that today is in or before.
        let first_day = |later: i32| {
            let Some(months) = period.months() else {
                let days = (period.length().0 / Micros::DAY.0) as i32;
                let origin = if days % 7 == 0 { FIRST_MONDAY } else { 0 };
                let first = origin + ((today - origin).div_euclid(days) + later) * days;
                return EPOCH.checked_add(first.days()).ok();
            };
            let month = EPOCH.checked_add(today.days()).ok()?.first_of_month();
            let (offset, months) = (i32::from(billing.offset(months)), i32::from(months));
            let passed = (i32::from(month.month()) - 1 - offset).rem_euclid(months);
            let month = month.checked_add((later * months - passed).months()).ok()?;
            month.with().day((billing.day as i8).clamp(1, month.days_in_month())).build().ok()
        };
        // Where the clocks skip midnight, a day starts when they have.
        let start = |later| {
            let time = self.zone.to_ambiguous_timestamp(first_day(later)?.into());
            Some(Micros(time.compatible().ok()?.as_microsecond().max(0) as u64))
        };
        // Clocks that go back across midnight can show yesterday's date once today has begun.
        let this = if start(0)? > utc { -1 } else { i32::from(start(1)? <= utc) };
        Some(Window { start: start(this)?, end: start(this + 1)?, next_end: start(this + 2)? })
    }
}

/// From the top: 9 bits of days, and then in quarters of an hour 23 of the start and 16 of each length.
fn pack(days: u64, Window { start, end, next_end }: Window) -> u64 {
    let [start, this, next] =
        [start, end - start, next_end - end].map(|time| time.0 / QUARTER_HOUR);
    days << 55 | start << 32 | this << 16 | next
}

#[inline]
fn unpack(bits: u64) -> (u64, Window) {
    let [start, this, next] = [bits >> 32 & 0x7f_ffff, bits >> 16 & 0xffff, bits & 0xffff]
        .map(|quarters| Micros(quarters * QUARTER_HOUR));
    (bits >> 55, Window { start, end: start + this, next_end: start + this + next })
}

impl FromStr for TimeZone {
    type Err = UnknownTimeZone;

    fn from_str(name: &str) -> Result<Self, UnknownTimeZone> {
        let zone = jiff::tz::TimeZone::get(name.trim()).ok().filter(|zone| !zone.is_unknown());
        zone.map(Self::new).ok_or(UnknownTimeZone)
    }
}

impl PartialEq for TimeZone {
    fn eq(&self, other: &Self) -> bool {
        self.zone == other.zone
    }
}

impl Eq for TimeZone {}

impl fmt::Display for TimeZone {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.zone.iana_name().unwrap_or("UTC"))
    }
}

impl fmt::Debug for TimeZone {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for Day {
    type Err = InvalidDay;

    fn from_str(text: &str) -> Result<Self, InvalidDay> {
        let date = Date::strptime("%Y-%m-%d", text.trim()).map_err(|_| InvalidDay)?;
        (date - EPOCH).get_days().try_into().map(Self).map_err(|_| InvalidDay)
    }
}

impl fmt::Display for Day {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.date().fmt(f)
    }
}
