//! What the ledger knows of a caller besides its rows: who it is, its plan, and where its periods begin.
//!
//! A period ends where the next begins, so periods can neither overlap nor leave a gap.

mod encoding;

use tower_quota_core::{BillingDate, Day, KeyHash, Micros, Period, TimeZone};

use crate::config::Allowance;

/// The most by which the store's clock is taken to be ahead of an instance's.
const SKEW: Micros = Micros::from_seconds(600);

/// A caller as one request shows it.
pub(crate) struct Sighting {
    pub(crate) key: KeyHash,
    /// In UTC.
    pub(crate) now: Micros,
    pub(crate) allowance: Allowance,
    /// That of the limit under which it is counted.
    pub(crate) period: Period,
    pub(crate) billing: BillingDate,
    /// When its open window ends, if a store has said so.
    pub(crate) ends: Option<Micros>,
}

/// Who a caller is and what it was last allowed.
#[derive(Default)]
pub(crate) struct Profile {
    /// The text of each part of its label.
    pub(crate) texts: Vec<String>,
    /// `None` if it had the policy's own limit, which may have changed since.
    pub(crate) allowance: Option<Allowance>,
    /// The app gave that allowance, so it holds whatever the plan is.
    pub(crate) is_own: bool,
}

/// Where one period ends and the next begins. It keeps its date through a change of time zone.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Boundary {
    pub(crate) time: Micros,
    pub(crate) day: Day,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Before {
    Known(Boundary),
    /// The caller was not seen in that period. It began where the calendar says, but not before this.
    Idle(Boundary),
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Note {
    /// When it last changed.
    pub(super) seen: Micros,
    /// Where the period before began.
    pub(super) before: Before,
    pub(crate) start: Boundary,
    pub(crate) end: Boundary,
    /// The end of the period after, as the calendar stood. With it, a merge needs no calendar, and so has the same
    /// result whenever a store makes it.
    pub(super) next_end: Boundary,
    /// `end` is that of a store's window, and not only the calendar's.
    pub(super) is_exact: bool,
    /// The length of its periods, which is always whole days.
    pub(super) period: Period,
    pub(crate) billing: BillingDate,
    /// The columns that imports have written.
    pub(super) imports: Vec<u32>,
    /// As bytes, since a merge has no need to read it.
    pub(super) profile: Vec<u8>,
}

impl Sighting {
    /// Differs if the caller's note would, on the same day.
    #[inline]
    pub(super) fn digest(&self) -> u64 {
        let (count, burst) = match self.allowance {
            Allowance::Limited(limit) => {
                (limit.count(), limit.burst() ^ u64::from(limit.period().code()) << 32)
            }
            Allowance::Unlimited => (0, 0),
            Allowance::Blocked => (0, 1),
        };
        let words = [
            count,
            burst,
            self.period.code().into(),
            u16::from_be_bytes([self.billing.month, self.billing.day]).into(),
            self.ends.unwrap_or_default().0,
        ];
        words
            .into_iter()
            .fold(0, |sum, word| (sum.rotate_left(29) ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15))
    }
}

impl Boundary {
    /// `time` is a midnight, if perhaps in an earlier time zone.
    pub(super) fn at(zone: &TimeZone, time: Micros) -> Self {
        Self { time, day: zone.day(time + Micros(Micros::DAY.0 / 2)) }
    }

    /// A change of time zone must not put a period's last day before its first.
    fn after(self, earlier: Self) -> Self {
        Self { day: self.day.max(earlier.day), ..self }
    }

    /// About a `period` later, and not past its real end.
    fn plus(self, period: Period) -> Self {
        let days =
            period.months().map_or(days_in(period), |months| u16::from(months) * 365 / 12 - 2);
        Self {
            time: self.time + Micros(u64::from(days) * Micros::DAY.0),
            day: Day(self.day.0 + u32::from(days)),
        }
    }
}

fn days_in(period: Period) -> u16 {
    (period.length().0 / Micros::DAY.0) as u16
}

impl Note {
    pub(crate) fn new(zone: &TimeZone, sighting: &Sighting, profile: &Profile) -> Self {
        // A period that is not of whole days is noted as one day.
        let (period, ends) = match sighting.period.is_dated() {
            true => (sighting.period, sighting.ends),
            false => (Period::Seconds(86_400), None),
        };
        // A request that has outlasted its window shows the caller as it was in that window.
        let seen = ends.map_or(sighting.now, |ends| sighting.now.min(ends - Micros(1)));
        let window = zone.window(period, sighting.billing, seen);
        let end = ends.unwrap_or(window.end);
        let next_end = match end == window.end {
            true => window.next_end,
            false => zone.window(period, sighting.billing, end + period.sliver()).end,
        };
        Self {
            seen,
            before: Before::Idle(Boundary::default()),
            start: Boundary::at(zone, window.start),
            end: Boundary::at(zone, end),
            next_end: Boundary::at(zone, next_end),
            is_exact: ends.is_some(),
            period,
            billing: sighting.billing,
            imports: Vec::new(),
            profile: profile.to_bytes(),
        }
    }

    /// See [`Book::merge`](tower_quota_core::ledger::Book::merge).
    pub(super) fn merge(kept_bytes: &[u8], new_bytes: &[u8]) -> Vec<u8> {
        let (Some(mut kept), Some(new)) =
            (Self::from_bytes(kept_bytes), Self::from_bytes(new_bytes))
        else {
            return new_bytes.into();
        };
        // A first import knows where the periods began, which a request can only guess.
        let is_first_import = kept.imports.is_empty() && !new.imports.is_empty();
        let mut merged =
            if is_first_import { new.followed_by(&kept) } else { kept.followed_by(&new) };
        merged.imports = [&kept.imports[..], &new.imports].concat();
        merged.imports.sort_unstable();
        merged.imports.dedup();
        // A note that says nothing new is not written again.
        let seen = std::mem::replace(&mut kept.seen, merged.seen);
        if merged == kept {
            merged.seen = seen;
        }
        merged.to_bytes()
    }

    /// This note, brought up to date by the later sighting `next`.
    pub(crate) fn followed_by(&self, next: &Self) -> Self {
        let mut note = self.clone();
        if next.seen < self.seen || next.end.time <= self.start.time {
            // `next` is the older of the two, but may know better where the caller's first period began.
            if self.before == Before::Idle(Boundary::default()) && next.end.time == self.end.time {
                note.start = self.start.min(next.start);
            }
            return note;
        }
        let is_same_kind = next.period == self.period;
        // The store can be in the next window a moment before this instance is.
        let is_ahead = is_same_kind
            && next.is_exact
            && next.end >= self.next_end
            && next.seen + SKEW >= self.end.time;
        let takes_end = if next.seen >= self.end.time || is_ahead {
            note.turn_to(next);
            true
        } else if is_same_kind {
            // Only a reset gives an open window another end.
            next.is_exact
        } else {
            // After a change of plan, the period runs to the later of the two ends.
            next.end > self.end
        };
        if takes_end {
            // By the calendar alone, a period could be a sliver that a counter would join to the next.
            let is_sliver =
                !next.is_exact && next.end.time <= note.start.time + next.period.sliver();
            let end = if is_sliver { next.next_end } else { next.end };
            if end.time != note.end.time {
                note.end = end.after(note.start);
            }
            note.next_end =
                if is_sliver { note.end.plus(next.period) } else { next.next_end.after(note.end) };
            (note.period, note.is_exact) = (next.period, next.is_exact);
        } else if !is_same_kind {
            note.next_end = note.end.plus(next.period);
        }
        Self { seen: next.seen, billing: next.billing, profile: next.profile.clone(), ..note }
    }

    /// Begins the period that `next` is in. One that has been reported as begun keeps its start.
    fn turn_to(&mut self, next: &Self) {
        let Self { start, end, next_end, .. } = *self;
        (self.before, self.start) = match next.start.time <= next_end.time + next.period.sliver() {
            _ if next.seen < next_end.time => (Before::Known(start), end),
            true => (Before::Known(end), next_end),
            false => (Before::Idle(next_end), next.start.after(next_end)),
        };
    }

    /// The caller at the time `now`, by what was last seen of it.
    pub(crate) fn at(&self, zone: &TimeZone, now: Micros) -> Self {
        let (key, allowance, period) = (KeyHash::default(), Allowance::Unlimited, self.period);
        let sighting = Sighting { key, now, allowance, period, billing: self.billing, ends: None };
        self.followed_by(&Self::new(zone, &sighting, &Profile::default()))
    }

    /// Where the period before began.
    pub(crate) fn before(&self, zone: &TimeZone) -> Boundary {
        let (Before::Known(earliest) | Before::Idle(earliest)) = self.before;
        if let Before::Known(_) = self.before {
            return earliest;
        }
        let period = self.period;
        let last_moment = self.start.time - period.sliver() - Micros(1);
        Boundary::at(zone, zone.window(period, self.billing, last_moment).start).max(earliest)
    }

    pub(crate) fn profile(&self) -> Profile {
        Profile::from_bytes(&self.profile).unwrap_or_default()
    }
}
