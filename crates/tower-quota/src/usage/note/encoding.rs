//! The bytes in which a store keeps a note.

use bytes::{Buf, BufMut};
use tower_quota_core::{BillingDate, Day, Limit, Micros, Period};

use super::{Before, Boundary, Note, Profile, days_in};
use crate::config::Allowance;

const MINUTE: u64 = 60_000_000;
/// The numbers that stand for the periods which are counted in months.
const MONTHS: [(u16, Period); 3] =
    [(0, Period::Month), (1003, Period::Quarter), (1012, Period::Year)];

/// A period as it is stored: its days, or else what [`MONTHS`] has for it.
fn number_of(period: Period) -> u16 {
    MONTHS.iter().find(|(_, known)| *known == period).map_or(days_in(period), |&(number, _)| number)
}

fn period_of(number: u16) -> Period {
    let days = Period::Seconds(u32::from(number.min(366)) * 86_400);
    MONTHS.iter().find(|(known, _)| *known == number).map_or(days, |&(_, period)| period)
}

impl Note {
    /// Orders notes by when they were seen.
    pub(in crate::usage) fn seen_in(bytes: &[u8]) -> Option<[u8; 9]> {
        bytes.first_chunk().copied()
    }

    /// Big-endian: a format of 1, `seen`, four boundaries, flags under the billing month, and then the other fields in order. A boundary
    /// is its minutes since 1970, and by how many days its date is past that of UTC.
    pub(in crate::usage) fn to_bytes(&self) -> Vec<u8> {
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

    pub(in crate::usage) fn from_bytes(bytes: &[u8]) -> Option<Self> {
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
    pub(in crate::usage) fn to_bytes(&self) -> Vec<u8> {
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

    pub(super) fn from_bytes(mut bytes: &[u8]) -> Option<Self> {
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
