//! What the ledger knows of a caller besides its rows: who it is, its plan, and where its periods begin.
//!
//! A period ends where the next begins, so periods can neither overlap nor leave a gap.

use bytes::{Buf, BufMut};
use tower_quota_core::{BillingDate, Day, KeyHash, Limit, Micros, Period, TimeZone};

use crate::config::Allowance;

/// The most by which the store's clock is taken to be ahead of an instance's.
const SKEW: Micros = Micros::from_seconds(600);
const MINUTE: u64 = 60_000_000;
const MONTHS: [(u16, Period); 3] =
    [(0, Period::Month), (1003, Period::Quarter), (1012, Period::Year)];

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
    /// That came from the app, so it holds whatever the plan is.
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
    /// Of the period before.
    pub(super) before: Before,
    pub(crate) start: Boundary,
    pub(crate) end: Boundary,
    /// That of the period after, as the calendar stood. With it, a merge needs no calendar, and so has the same
    /// result whenever a store makes it.
    pub(super) next_end: Boundary,
    /// `end` is that of a store's window, and not only the calendar's.
    pub(super) is_exact: bool,
    /// It is of whole days.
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

/// A period as it is stored: its days, or else what [`MONTHS`] has for it.
fn number_of(period: Period) -> u16 {
    MONTHS.iter().find(|(_, known)| *known == period).map_or(days_in(period), |&(number, _)| number)
}

fn period_of(number: u16) -> Period {
    let days = Period::Seconds(u32::from(number.min(366)) * 86_400);
    MONTHS.iter().find(|(known, _)| *known == number).map_or(days, |&(_, period)| period)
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

    /// This caller once `next` has been seen of it.
    pub(crate) fn followed_by(&self, next: &Self) -> Self {
        let mut note = self.clone();
        if next.seen < self.seen || next.end.time <= self.start.time {
            // It has been overtaken, but may know better where the caller's first period began.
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

    /// Orders notes by when they were seen.
    pub(super) fn seen_in(bytes: &[u8]) -> Option<[u8; 9]> {
        bytes.first_chunk().copied()
    }

    /// Big-endian: a format of 1, `seen`, four boundaries, flags under the billing month, and then the other fields in order. A boundary
    /// is its minutes since 1970, and by how many days its date is past that of UTC.
    pub(super) fn to_bytes(&self) -> Vec<u8> {
        let (Before::Known(before) | Before::Idle(before)) = self.before;
        let mut bytes = Vec::with_capacity(34 + 4 * self.imports.len() + self.profile.len());
        bytes.put_u8(1);
        bytes.put_u64(self.seen.0);
        for Boundary { time, day } in [before, self.start, self.end, self.next_end] {
            bytes.put_u32((time.0 / MINUTE) as u32);
            bytes.put_i8(day.0.wrapping_sub((time.0 / Micros::DAY.0) as u32) as i8);
        }
        bytes.put_u8(
            u8::from(self.is_exact)
                | u8::from(self.before == Before::Known(before)) << 1
                | self.billing.month << 4,
        );
        bytes.put_u16(number_of(self.period));
        bytes.put_u8(self.billing.day);
        bytes.put_u8(self.imports.len().min(255) as u8);
        self.imports.iter().take(255).for_each(|&column| bytes.put_u32(column));
        bytes.extend(&self.profile);
        bytes
    }

    pub(super) fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let mut bytes = bytes.strip_prefix(&[1]).filter(|rest| rest.len() >= 33)?;
        let seen = Micros(bytes.get_u64());
        let [before, start, end, next_end] = [(); 4].map(|()| {
            let time = Micros(u64::from(bytes.get_u32()) * MINUTE);
            Boundary {
                time,
                day: Day(
                    ((time.0 / Micros::DAY.0) as u32).wrapping_add_signed(bytes.get_i8().into())
                ),
            }
        });
        let flags = bytes.get_u8();
        Some(Self {
            seen,
            before: if flags & 2 > 0 { Before::Known(before) } else { Before::Idle(before) },
            start,
            end,
            next_end,
            is_exact: flags & 1 > 0,
            period: period_of(bytes.get_u16()),
            billing: BillingDate { day: bytes.get_u8(), month: flags >> 4 },
            imports: (0..bytes.get_u8())
                .map(|_| bytes.try_get_u32().ok())
                .collect::<Option<_>>()?,
            profile: bytes.into(),
        })
    }
}

impl Profile {
    /// Texts, each behind its 16-bit length: the allowance, after `=` if it is the caller's own; a burst that is not its count; and the label's.
    pub(super) fn to_bytes(&self) -> Vec<u8> {
        let limit = self.allowance.and_then(Allowance::limit);
        let burst = limit
            .filter(|limit| limit.burst() != limit.count())
            .map(|limit| limit.burst().to_string());
        let first = [
            self.allowance
                .map(|allowance| format!("{}{allowance}", if self.is_own { "=" } else { "" })),
            burst,
        ]
        .map(Option::unwrap_or_default);
        let mut bytes = Vec::with_capacity(32);
        for text in first.iter().chain(&self.texts) {
            bytes.put_u16(text.len() as u16);
            bytes.extend(text.bytes());
        }
        bytes
    }

    fn from_bytes(mut bytes: &[u8]) -> Option<Self> {
        let mut texts = std::iter::from_fn(|| {
            let length = bytes.try_get_u16().ok()?;
            str::from_utf8(bytes.split_off(..length.into())?).ok()
        });
        let first = texts.next()?;
        let allowance = first.trim_start_matches('=').parse().ok();
        let with_burst = |limit: Limit, burst: &str| limit.with_burst(burst.parse().ok()?).ok();
        let burst = texts.next()?;
        let limited =
            allowance.and_then(Allowance::limit).and_then(|limit| with_burst(limit, burst));
        Some(Self {
            allowance: limited.map(Allowance::from).or(allowance),
            is_own: first.starts_with('='),
            texts: texts.map(str::to_owned).collect(),
        })
    }
}
