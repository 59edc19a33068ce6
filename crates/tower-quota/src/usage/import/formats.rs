//! How release 0.2 stored its list of callers and its counters.

use serde::Deserialize;
use serde_json::Value;
use tower_quota_core::ledger::Stored;
use tower_quota_core::{BillingDate, KeyHash, Limit, Micros, Period, Record, internal};

use crate::config::{Allowance, StoredAllowance};
use crate::usage::note::Profile;

const QUARTER_HOUR: u64 = internal::QUARTER_HOUR.0;

/// A caller's record in the list, of which it had one for each period and billing day.
pub(super) struct Listed {
    pub(super) seen: (u64, Option<u64>),
    pub(super) profile: Profile,
    pub(super) charged: Limit,
    pub(super) billing: BillingDate,
}

/// A fixed window's counter. The times are in UTC.
pub(super) struct Counter {
    pub(super) spent: u64,
    pub(super) previous: u64,
    pub(super) at: Micros,
    pub(super) end: Micros,
    /// When the window before and this one began. Only release 0.2 stored these, and only under `meter`.
    pub(super) starts: Option<[Micros; 2]>,
}

pub(super) fn read_listed(record: &Record) -> Option<(KeyHash, Listed)> {
    let value: Value = serde_json::from_slice(&record.value).ok()?;
    let texts = value["caller"].as_array()?.iter().map(|part| part[1].as_str().map(str::to_owned));
    let listed = Listed {
        seen: (value["seen"].as_u64()?, value["number"].as_u64()),
        profile: Profile {
            texts: texts.collect::<Option<_>>()?,
            allowance: allowance_in(&value["allowance"]),
            is_own: false,
        },
        charged: allowance_in(&value["charged"])?.limit()?,
        billing: BillingDate { day: *record.id.last()?, month: 0 },
    };
    Some((KeyHash::from_bytes(*record.id.first_chunk()?), listed))
}

pub(super) fn read_counter(stored: &Stored, period: Period) -> Option<Counter> {
    let (Stored::Doubles(bytes) | Stored::Words(bytes, _)) = stored;
    let words = Some(bytes.as_chunks::<8>().0).filter(|words| !words.is_empty())?;
    let word = |index: usize| words.get(index).copied().unwrap_or_default();
    let (spent, previous, at, end, starts) = match stored {
        // The tenth double is minus the dates. They are in quarters of an hour: the end, and in 14 bits each,
        // the lengths of this window and the one before, less the shortest that it can hold.
        Stored::Doubles(_) => {
            let [spent, previous, at, end] =
                [0, 1, 2, 3].map(|index| f64::from_le_bytes(word(index)) as u64);
            let (dates, shortest) = (
                -f64::from_le_bytes(word(9)) as u64,
                (period.length().0 / QUARTER_HOUR).saturating_sub(1 << 13),
            );
            let start = (dates >> 28).saturating_sub((dates >> 14 & 0x3fff) + shortest);
            (
                spent,
                previous,
                at,
                end,
                if dates == 0 {
                    [0; 2]
                } else {
                    [start.saturating_sub((dates & 0x3fff) + shortest), start]
                },
            )
        }
        // A fixed window has no log and no slower bucket, so its dates are at the 19th word.
        Stored::Words(_, skew) => {
            let [at, end, spent, previous, before, start] =
                [1, 2, 3, 4, 18, 19].map(|index| u64::from_le_bytes(word(index)));
            (
                spent,
                previous,
                at.saturating_add_signed(*skew),
                end.saturating_add_signed(*skew),
                [before, start],
            )
        }
    };
    let starts = (starts[0] != starts[1])
        .then(|| starts.map(|quarters| Micros(quarters.saturating_mul(QUARTER_HOUR))));
    let end =
        if period.is_dated() { Micros(end).nearest(internal::QUARTER_HOUR) } else { Micros(end) };
    Some(Counter { spent, previous, at: Micros(at), end, starts })
}

fn allowance_in(json: &Value) -> Option<Allowance> {
    StoredAllowance::deserialize(json).ok()?.read()
}
