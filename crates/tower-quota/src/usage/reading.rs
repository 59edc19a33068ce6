//! Reading the ledger: one caller, one shard, and what a reader has to be warned of.

use std::collections::HashMap;
use std::fmt;
use std::ops::{Range, RangeInclusive};

use tokio::runtime::{Builder, Handle};
use tower_quota_core::ledger::{OVERFLOW, Only, Row, SHARDS};
use tower_quota_core::{Day, KeyHash, Micros, StoreError};

use super::book::{ABOUT, Book, IMPORTED_UNTIL, IS_OPEN, REFUSED, USED, shard_of};
use super::note::Note;
use super::{Backend, Bookkeeper, import};

/// Why a report may not be all that was used on its days.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum UsageWarning {
    /// The dates reach back before the ledger's first day. With no day, the ledger is empty.
    BeforeFirstDay(Option<Day>),
    /// The dates cut a period that release 0.2 had counted. Its total is all on its first day.
    CutsImport(RangeInclusive<Day>),
    /// So many units are in no caller's row, because too much usage was waiting for the store.
    Lost(Day, u64),
    /// The store has lost usage that it had been given, from the first day to the second. With no first
    /// day, that goes back to the ledger's beginning.
    Gap(Option<Day>, Day),
    /// The policy has usage from when it had `meter`, but has none now.
    NoLongerMetered,
}

impl fmt::Display for UsageWarning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::BeforeFirstDay(None) => {
                f.write_str("the ledger has no usage under this policy's name and key")
            }
            Self::BeforeFirstDay(Some(day)) => {
                write!(
                    f,
                    "the dates reach back before the ledger's first day, {day}; it has no usage from before then"
                )
            }
            Self::CutsImport(days) => write!(
                f,
                "the dates cut an imported period: the usage from {0} to {1} that an earlier release counted is all on {0}",
                days.start(),
                days.end()
            ),
            Self::NoLongerMetered => f.write_str(
                "the policy no longer has `meter`, so its usage since then is not in the ledger",
            ),
            Self::Gap(first, last) => write!(
                f,
                "the ledger has a gap from {} to {last}: the store lost usage that it had been given, as Redis does when it restarts without its latest data",
                first.map_or("its beginning".to_owned(), |day| day.to_string())
            ),
            Self::Lost(day, units) => write!(
                f,
                "{units} units of usage on {day} were lost, because too much was waiting for the store; they are in no caller's row"
            ),
        }
    }
}

/// All that a book has of one caller on some days.
#[derive(Default)]
pub(crate) struct Account {
    pub(crate) note: Option<Note>,
    rows: Vec<(Day, u32, u64)>,
}

/// The callers of one shard.
pub(crate) type Part = HashMap<KeyHash, Account>;

impl Account {
    /// The sum of `USED` or of `REFUSED`, with what was imported of it.
    pub(crate) fn sum(&self, column: u32, days: &Range<Day>) -> u64 {
        let rows = self.rows.iter().filter(|row| row.1 % 2 == column && days.contains(&row.0));
        rows.fold(0, |sum, row| sum.saturating_add(row.2))
    }

    pub(crate) fn is_seen_since(&self, day: Day) -> bool {
        self.rows.iter().any(|row| row.0 >= day)
    }

    /// Each day with usage, in order.
    pub(crate) fn used_by_day(&self) -> Vec<(Day, u64)> {
        let used = self.rows.iter().filter(|row| row.1 % 2 == USED && row.2 > 0);
        let mut days: Vec<_> = used.map(|&(day, _, amount)| (day, amount)).collect();
        days.sort_unstable();
        days.dedup_by(|later, kept| {
            let is_same = later.0 == kept.0;
            if is_same {
                kept.1 = kept.1.saturating_add(later.1);
            }
            is_same
        });
        days
    }

    fn add(&mut self, rows: Vec<Row>) {
        self.rows.extend(rows.into_iter().map(|row| (row.day, row.column, row.amount)));
    }
}

impl Bookkeeper {
    /// Lets a read of `shard` see what was imported, and this process's own usage.
    async fn prepare(&self, book: &Book, shard: u8) -> Result<(), StoreError> {
        let Some(writer) = self.writer() else { return Ok(()) };
        let prepare = async {
            import::once(&**writer.ledger(), book, &*self.clock).await?;
            writer.catch_up(shard).await;
            Ok(())
        };
        if Handle::try_current().is_ok() {
            return prepare.await;
        }
        // A program with no runtime gets its answers at once, as it does from the counters in a file.
        let runtime = Builder::new_current_thread().build();
        runtime.map_err(|error| StoreError::new(error.to_string()))?.block_on(prepare)
    }

    /// Old rows are removed a little late, so a read leaves them out.
    async fn rows(
        &self,
        book: &Book,
        shard: u8,
        only: Option<Only>,
        days: Range<Day>,
    ) -> Result<Vec<Row>, StoreError> {
        let days = days.start.max(book.oldest_day(book.zone.day(self.clock.now().utc)))..days.end;
        match &self.backend {
            _ if days.is_empty() => Ok(Vec::new()),
            Backend::Memory(memory) => {
                Ok(memory.rows(book, shard, only.map(|only| only.key), &days))
            }
            Backend::Store(writer) => writer.ledger().rows(book.stored, shard, only, days).await,
        }
    }

    async fn notes(
        &self,
        book: &Book,
        shard: u8,
        key: Option<KeyHash>,
    ) -> Result<impl Iterator<Item = (KeyHash, Note)> + use<>, StoreError> {
        self.prepare(book, shard).await?;
        let notes = match &self.backend {
            Backend::Memory(memory) => memory.notes(book, shard, key),
            Backend::Store(writer) => writer.ledger().notes(book.stored, shard, key).await?,
        };
        Ok(notes.into_iter().filter_map(|(key, note)| Some((key, Note::from_bytes(&note)?))))
    }

    pub(crate) async fn note(&self, book: &Book, key: KeyHash) -> Result<Option<Note>, StoreError> {
        Ok(self.notes(book, shard_of(key), Some(key)).await?.next().map(|(_, note)| note))
    }

    /// `note` is the caller's, which has just been [read](Self::note).
    pub(crate) async fn account(
        &self,
        book: &Book,
        key: KeyHash,
        note: Option<Note>,
        days: Range<Day>,
    ) -> Result<Account, StoreError> {
        let imports =
            note.iter().flat_map(|note| &note.imports).flat_map(|&column| [column, column + 1]);
        let only = Only { key, columns: [USED, REFUSED].into_iter().chain(imports).collect() };
        let mut account = Account { note, ..Account::default() };
        account.add(self.rows(book, shard_of(key), Some(only), days).await?);
        Ok(account)
    }

    /// The callers of a shard, with their rows on the days that `days` picks from their notes. Those who
    /// came past a day's limit of new callers are one caller, in the last shard.
    pub(crate) async fn part(
        &self,
        book: &Book,
        shard: u8,
        days: impl FnOnce(&Part) -> Range<Day>,
    ) -> Result<Part, StoreError> {
        let account = |(key, note)| (key, Account { note: Some(note), rows: Vec::new() });
        let mut part: Part = self.notes(book, shard, None).await?.map(account).collect();
        let days = days(&part);
        for row in self.rows(book, shard, None, days.clone()).await? {
            if ![ABOUT, OVERFLOW].contains(&row.key) {
                part.entry(row.key).or_default().rows.push((row.day, row.column, row.amount));
            }
        }
        if shard != SHARDS - 1 {
            return Ok(part);
        }
        for other in 0..SHARDS {
            let only = Only { key: OVERFLOW, columns: vec![USED, REFUSED] };
            let rows = self.rows(book, other, Some(only), days.clone()).await?;
            if !rows.is_empty() {
                part.entry(OVERFLOW).or_default().add(rows);
            }
        }
        Ok(part)
    }

    /// The warnings of usage that was lost from `day` on.
    pub(crate) async fn losses(
        &self,
        book: &Book,
        day: Day,
    ) -> Result<Vec<UsageWarning>, StoreError> {
        let mut warnings = self.warnings(book, &(day..Day(u32::MAX))).await?;
        warnings
            .retain(|warning| matches!(warning, UsageWarning::Lost(..) | UsageWarning::Gap(..)));
        Ok(warnings)
    }

    pub(crate) async fn warnings(
        &self,
        book: &Book,
        days: &Range<Day>,
    ) -> Result<Vec<UsageWarning>, StoreError> {
        self.prepare(book, 0).await?;
        let only = Only { key: ABOUT, columns: vec![USED, IS_OPEN, IMPORTED_UNTIL] };
        let mut rows = self.rows(book, 0, Some(only), Day(0)..Day(u32::MAX)).await?;
        rows.sort_by_key(|row| row.day);
        let (first_day, mut warnings) = (rows.first().map(|row| row.day), Vec::new());
        if first_day.is_none_or(|first| days.start < first) {
            warnings.push(UsageWarning::BeforeFirstDay(first_day));
        }
        for Row { day, column, amount, .. } in rows {
            let cuts = |edge: Day| day < edge && u64::from(edge.0) <= amount;
            match column {
                USED if days.contains(&day) => warnings.push(UsageWarning::Lost(day, amount)),
                IMPORTED_UNTIL if cuts(days.start) || cuts(days.end) => {
                    warnings.push(UsageWarning::CutsImport(day..=Day(amount as u32)));
                }
                _ => {}
            }
        }
        warnings.extend(self.gaps(book, days).await?);
        Ok(warnings)
    }

    /// The gaps that reach into `days`. Each instance reports its own, so those that overlap are joined.
    async fn gaps(&self, book: &Book, days: &Range<Day>) -> Result<Vec<UsageWarning>, StoreError> {
        let Some(writer) = self.writer() else { return Ok(Vec::new()) };
        let dates = |gap: Range<Micros>| {
            ((gap.start > Micros::ZERO).then(|| book.zone.day(gap.start)), book.zone.day(gap.end))
        };
        let mut gaps: Vec<_> =
            writer.ledger().gaps(book.stored).await?.into_iter().map(dates).collect();
        gaps.sort_unstable();
        gaps.dedup_by(|later, kept| {
            let overlaps = later.0 <= Some(kept.1);
            if overlaps {
                kept.1 = kept.1.max(later.1);
            }
            overlaps
        });
        gaps.retain(|&(first, last)| first < Some(days.end) && days.start <= last);
        Ok(gaps.into_iter().map(|(first, last)| UsageWarning::Gap(first, last)).collect())
    }
}
