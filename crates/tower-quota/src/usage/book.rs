//! One policy's part of the ledger, and what its rows mean.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use tower_quota_core::ledger::{self, Row, SHARDS};
use tower_quota_core::{Day, KeyHash, Limit, TimeZone};

use super::Bookkeeper;
use super::import::Import;
use super::note::Note;
use crate::config::Settings;
use crate::policies::ActivePolicy;

// A caller's columns. Those from 4 on hold imported amounts: an even one of usage, and the next of refusals.
pub(crate) const USED: u32 = 0;
pub(crate) const REFUSED: u32 = 1;

/// The key of the rows about the book itself. Under `USED` it has the units that were lost.
pub(super) const ABOUT: KeyHash = KeyHash([0, 1]);
/// The book has rows on this day.
pub(super) const IS_OPEN: u32 = 2;
/// An imported period begins on this day, and the amount is its last.
pub(super) const IMPORTED_UNTIL: u32 = 3;

pub(crate) struct Book {
    pub(super) stored: ledger::Book,
    pub(super) name: String,
    pub(crate) is_metered: bool,
    pub(crate) zone: TimeZone,
    /// The policy's own limit.
    pub(super) limit: Limit,
    /// For how many days a row is kept after its own.
    pub(super) keep: u32,
    /// The same for the policy's other book, which it has left if `meter` was turned on or off.
    keep_other: u32,
    pub(super) max_keys: usize,
    pub(super) import: Import,
    /// The last day on which an overflow was logged.
    overflow_logged: AtomicU32,
}

impl Book {
    /// A policy can have two books: one with its usage, and without `is_metered`, one that only lists callers. They
    /// have different ids, since the second is kept for less time.
    pub(crate) fn new(
        keeper: &Bookkeeper,
        settings: &Settings,
        &ActivePolicy { index, id, ref rule, .. }: &ActivePolicy,
        is_metered: bool,
    ) -> Self {
        let policy = &settings.policies[index];
        let zone = policy.timezone.as_ref().unwrap_or_else(|| TimeZone::utc());
        let keep =
            |usage| policy.days_kept(if usage { settings.keep_usage } else { Duration::ZERO });
        Self {
            stored: ledger::Book {
                id: id ^ u64::from(!is_metered),
                merge: Note::merge,
                life: (!is_metered).then(|| keep(false) + 1),
            },
            name: policy.name.clone(),
            is_metered,
            zone: zone.clone(),
            limit: policy.effective_limit(),
            keep: keep(is_metered),
            keep_other: keep(!is_metered),
            max_keys: settings.max_keys,
            import: Import::new(id, rule, keeper.beside_counters(policy.local)),
            overflow_logged: 0.into(),
        }
    }

    /// For a book that the policy does not write to, and so has nothing to import into.
    pub(crate) fn without_import(self) -> Self {
        self.import.set_done();
        self
    }

    /// For a book that only lists callers: keeps them for at least this many days.
    pub(super) fn kept_for(mut self, days: u32) -> Self {
        self.keep = self.keep.max(days);
        self.stored.life = Some(self.keep + 1);
        self
    }

    /// The oldest day that is kept on `today`.
    pub(super) fn oldest_day(&self, today: Day) -> Day {
        Day(today.0.saturating_sub(self.keep))
    }

    /// Both of the policy's books, each with the oldest day that it keeps on `today`.
    pub(super) fn with_other(&self, today: Day) -> [(ledger::Book, Day); 2] {
        let other = ledger::Book { id: self.stored.id ^ 1, ..self.stored };
        [
            (self.stored, self.oldest_day(today)),
            (other, Day(today.0.saturating_sub(self.keep_other))),
        ]
    }

    pub(super) fn report_overflow(&self, rows: usize, today: Day) {
        crate::telemetry::usage_overflowed(&self.name, rows);
        if rows > 0 && self.overflow_logged.swap(today.0, Relaxed) != today.0 {
            tracing::error!(
                target: "tower_quota",
                policy = self.name,
                "the ledger has taken all the new callers that it takes in a day, so the usage of further ones is summed in one row"
            );
        }
    }
}

#[inline]
pub(super) fn shard_of(key: KeyHash) -> u8 {
    (key.0[0] >> 56) as u8 / (256 / SHARDS as usize) as u8
}

pub(super) fn about(day: Day, column: u32, amount: u64) -> Row {
    Row { key: ABOUT, day, column, amount }
}
