//! Taking over what release 0.2 kept: a list of each policy's callers, and their totals in the counters.
//!
//! A total goes on its period's first day, in a column that keeps its largest amount. So any number of
//! processes can import at once, or again after a crash. Before this release first writes to such a
//! counter, the store keeps a copy, so that what it adds to the ledger itself is not imported too.

mod counters;
mod events;
mod find;
mod formats;

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use tower_quota_core::ledger::{Ledger, Only, Row};
use tower_quota_core::{Algorithm, Clock, Day, Micros, Rule, StoreError};

pub(crate) use self::counters::EarlierCounters;
use self::find::{Found, find};
use super::book::{ABOUT, Book, IMPORTED_UNTIL, IS_OPEN, REFUSED, USED, about, shard_of};
use super::pending::Rows;
use super::writer::Numbering;

/// A list is read in 256 parts, and this many at once.
const PARTS: u8 = 16;
/// Usage that a counter has is in the ledger after this long.
const DELIVERY: Duration = Duration::from_millis(1500);

pub(super) struct Import {
    /// The name of the policy's list of callers.
    list: String,
    rule: Rule,
    counters: EarlierCounters,
    /// Held while an import runs.
    running: tokio::sync::Mutex<()>,
    is_done: AtomicBool,
}

impl Import {
    pub(super) fn new(policy: u64, rule: &Rule, counters: EarlierCounters) -> Self {
        let mut rule = rule.clone();
        (rule.algorithm, rule.local, rule.keeps_previous) =
            (Algorithm::FixedWindow, counters.is_local, true);
        Self {
            list: format!("callers:{policy:016x}"),
            rule,
            counters,
            running: tokio::sync::Mutex::default(),
            is_done: false.into(),
        }
    }

    pub(super) fn is_done(&self) -> bool {
        self.is_done.load(Relaxed)
    }

    pub(super) fn set_done(&self) {
        self.is_done.store(true, Relaxed);
    }

    /// The row that says that the import is done. Only a process that serves requests writes it: a tool
    /// can come long before the last instance of release 0.2 has stopped.
    pub(super) fn mark(&self, day: Day) -> Row {
        about(day, self.column(), 1)
    }

    /// Each instance's file has totals of its own, which have to add up.
    fn column(&self) -> u32 {
        let earlier = self.counters.earlier().filter(|_| self.counters.is_local);
        4 + earlier.map_or(0, |earlier| earlier.source() >> 2 << 1)
    }
}

/// Imports the book's usage, unless that has been done.
pub(super) async fn once(
    ledger: &dyn Ledger,
    book: &Book,
    clock: &dyn Clock,
) -> Result<(), StoreError> {
    let import = &book.import;
    let Some(earlier) = ledger.earlier() else { return Ok(()) };
    if import.is_done() {
        return Ok(());
    }
    let _running = import.running.lock().await;
    let only = Some(Only { key: ABOUT, columns: vec![import.column()] });
    if import.is_done()
        || ledger
            .rows(book.stored, 0, only, Day(0)..Day(u32::MAX))
            .await?
            .iter()
            .any(|row| row.column == import.column())
    {
        import.set_done();
        return Ok(());
    }
    let (mut numbering, mut callers) = (Numbering::default(), 0);
    for first in (0..=u8::MAX).step_by(PARTS.into()) {
        let found = find(earlier, book, first, clock.now().utc, false).await?;
        callers += found.len();
        write(ledger, book, &mut numbering, found, clock.now().utc).await?;
    }
    finish(book).await?;
    if callers > 0 {
        tracing::info!(target: "tower_quota", policy = book.name, callers, "the usage that an earlier release had counted is imported");
    }
    import.set_done();
    Ok(())
}

/// Raises each listed caller's period to what its counter has, and returns by how much in all.
pub(super) async fn again(
    ledger: &dyn Ledger,
    book: &Book,
    clock: &dyn Clock,
) -> Result<u64, StoreError> {
    let Some(earlier) = ledger.earlier() else { return Ok(0) };
    let mut all = BTreeMap::<_, Vec<_>>::new();
    for first in (0..=u8::MAX).step_by(PARTS.into()) {
        for found in find(earlier, book, first, clock.now().utc, true).await? {
            all.entry(shard_of(found.key)).or_default().push(found);
        }
    }
    finish(book).await?;
    // The ledger has to be the newer of the two, or what is on its way there would count twice.
    if !all.is_empty() {
        tokio::time::sleep(DELIVERY).await;
    }
    let (mut numbering, mut added) = (Numbering::default(), 0u64);
    for (shard, mut callers) in all {
        let first = callers.iter().flat_map(|found| &found.totals).map(|total| total.0).min();
        let mut rows = HashMap::<_, Vec<_>>::new();
        for row in ledger
            .rows(book.stored, shard, None, first.unwrap_or(Day(u32::MAX))..Day(u32::MAX))
            .await?
        {
            if row.column % 2 == USED {
                rows.entry(row.key).or_default().push(row);
            }
        }
        for found in &mut callers {
            // Where plans with different periods overlap, the longest is reported and so is the one to raise.
            let periods = [found.note.start.day, found.note.before(&book.zone).day];
            found.totals.retain(|(start, ..)| periods.contains(start));
            found.totals.sort_by_key(|&(start, end, _)| (start, std::cmp::Reverse(end)));
            found.totals.dedup_by_key(|total| total.0);
            for (start, end, total) in &mut found.totals {
                let held = rows
                    .get(&found.key)
                    .into_iter()
                    .flatten()
                    .filter(|row| (*start..*end).contains(&row.day));
                let is_imported =
                    |row: &&Row| (row.day, row.column) == (*start, book.import.column());
                let missing = total.saturating_sub(held.clone().map(|row| row.amount).sum());
                added = added.saturating_add(missing);
                *total = missing + held.filter(is_imported).map(|row| row.amount).sum::<u64>();
            }
        }
        write(ledger, book, &mut numbering, callers, clock.now().utc).await?;
    }
    Ok(added)
}

/// An empty read tells the store that the import is over.
async fn finish(book: &Book) -> Result<(), StoreError> {
    match book.import.counters.earlier() {
        Some(counters) => counters.counters(&book.import.rule, Vec::new()).await.map(drop),
        None => Ok(()),
    }
}

async fn write(
    ledger: &dyn Ledger,
    book: &Book,
    numbering: &mut Numbering,
    callers: Vec<Found>,
    now: Micros,
) -> Result<(), StoreError> {
    let (column, today) = (book.import.column(), book.zone.day(now));
    let (mut shards, mut periods) = (BTreeMap::<_, Rows>::new(), BTreeMap::<_, Day>::new());
    for Found { key, note, totals, refusals } in callers {
        // The first row lists the caller, whatever it has spent.
        let mut amounts = BTreeMap::from([((book.zone.day(note.seen), column), 0)]);
        for (start, end, total) in totals.into_iter().filter(|total| total.2 > 0) {
            *amounts.entry((start, column)).or_default() += total;
            let last = periods.entry(start).or_default();
            *last = today.min(Day(end.0.saturating_sub(1))).max(*last);
        }
        amounts.extend(refusals.map(|(day, count)| ((day, column + REFUSED), count)));
        let rows = amounts
            .into_iter()
            .map(|((day, column), amount)| (Row { key, day, column, amount }, note.to_bytes()));
        shards.entry(shard_of(key)).or_default().extend(rows);
    }
    for (first, last) in periods {
        let rows = [about(first, IS_OPEN, 1), about(first, IMPORTED_UNTIL, last.0.into())];
        shards.entry(0).or_default().extend(rows.map(|row| (row, Vec::new())));
    }
    if shards.is_empty() {
        return Ok(());
    }
    let batches = shards.into_iter().map(|(shard, rows)| numbering.batch(book, shard, rows));
    ledger.append(batches.collect()).await.into_iter().try_for_each(|result| result.map(drop))
}
