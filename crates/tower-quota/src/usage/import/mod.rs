//! Taking over what release 0.2 kept: a list of each policy's callers, and their totals in the counters.
//!
//! A total goes on its period's first day, in a column that keeps its largest amount. So any number of
//! processes can import at once, or again after a crash. Before this release first writes to such a
//! counter, the store keeps a copy, so that what it adds to the ledger itself is not imported too.

mod formats;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use tower_quota_core::ledger::{Earlier, Ledger, Only, Row, Stored};
use tower_quota_core::{
    Algorithm, Charge, Clock, Day, KeyHash, Limit, Micros, Period, Rule, StoreError,
};

use self::formats::{Counter, Listed, read_counter, read_listed};
use super::book::{ABOUT, Book, IMPORTED_UNTIL, IS_OPEN, REFUSED, USED, about, shard_of};
use super::note::{Before, Boundary, Note, Sighting};
use super::pending::Rows;
use super::writer::Numbering;
use crate::config::Allowance;

/// A list is read in 256 parts, and this many at once.
const PARTS: u8 = 16;
/// Usage that a counter has is in the ledger after this long.
const DELIVERY: Duration = Duration::from_millis(1500);

/// Where a policy's counters are.
#[derive(Clone)]
pub(crate) struct Counters {
    pub(super) ledger: Option<Arc<dyn Ledger>>,
    /// They are in this instance's file, beside Redis.
    pub(super) is_local: bool,
}

pub(super) struct Import {
    list: String,
    rule: Rule,
    counters: Counters,
    turn: tokio::sync::Mutex<()>,
    is_done: AtomicBool,
}

/// What there is to import of one caller.
struct Found {
    key: KeyHash,
    note: Note,
    /// The first day of a period, the day after its last, and its total.
    totals: Vec<(Day, Day, u64)>,
    refusals: Option<(Day, u64)>,
}

impl Counters {
    fn earlier(&self) -> Option<&dyn Earlier> {
        self.ledger.as_ref()?.earlier()
    }

    /// Whether that release can have used the store.
    pub(crate) fn has_past(&self) -> bool {
        self.earlier().is_some()
    }
}

impl Import {
    pub(super) fn new(policy: u64, rule: &Rule, counters: Counters) -> Self {
        let mut rule = rule.clone();
        (rule.algorithm, rule.local, rule.keeps_previous) =
            (Algorithm::FixedWindow, counters.is_local, true);
        Self {
            list: format!("callers:{policy:016x}"),
            rule,
            counters,
            turn: <_>::default(),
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
    /// can come long before the last instance of that release has stopped.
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
    let (import, Some(earlier)) =
        (&book.import, ledger.earlier().filter(|_| !book.import.is_done()))
    else {
        return Ok(());
    };
    let _turn = import.turn.lock().await;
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
            rows.entry(row.key).or_default().extend((row.column % 2 == USED).then_some(row));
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

async fn finish(book: &Book) -> Result<(), StoreError> {
    match book.import.counters.earlier() {
        Some(counters) => counters.counters(&book.import.rule, Vec::new()).await.map(drop),
        None => Ok(()),
    }
}

/// The callers whose keys start with one of the bytes from `first` on. With `is_current`, their counters
/// are read as they are now, with what this release has spent.
async fn find(
    earlier: &dyn Earlier,
    book: &Book,
    first: u8,
    now: Micros,
    is_current: bool,
) -> Result<Vec<Found>, StoreError> {
    let parts: Vec<_> = (first..=first + (PARTS - 1))
        .map(|byte| earlier.records(&book.import.list, &[byte]))
        .collect();
    let mut callers = HashMap::<_, Vec<_>>::new();
    for part in parts {
        for (key, listed) in
            part.await?.iter().filter(|record| record.expires > now).filter_map(read_listed)
        {
            callers.entry(key).or_default().push(listed);
        }
    }
    let (mut metered, mut refused) = (Vec::new(), Vec::new());
    for (&key, records) in &mut callers {
        records.sort_by_key(|listed| std::cmp::Reverse(listed.seen));
        let mut periods = HashSet::new();
        records.retain(|listed| periods.insert(listed.charged.period()));
        let dated =
            records.iter().filter(|listed| book.is_metered && listed.charged.period().is_dated());
        metered.extend(dated.map(|listed| (key, listed.charged)));
        // Refusals were counted by the period, or by the day if that was longer.
        let own = records[0].profile.allowance.and_then(Allowance::limit).unwrap_or(book.limit);
        let is_long = own.period() == Period::Month || own.period().length() > Micros::DAY;
        refused.extend(
            if is_long { Some(own) } else { Limit::per_day(1).ok() }.map(|limit| (key, limit)),
        );
    }
    let totals = read_counters(&book.import.counters, &book.import.rule, metered).await?;
    let refusals =
        read_counters(&book.import.counters, &side_rule(&book.import.rule, "refusals"), refused)
            .await?;

    let found = |(key, records): (KeyHash, Vec<Listed>)| {
        let (newest, zone) = (&records[0], &book.zone);
        let (period, billing) = (newest.charged.period(), newest.billing);
        let (now, allowance) = (Micros(newest.seen.0), newest.charged.into());
        let mut note = Note::new(
            zone,
            &Sighting { key, now, allowance, period, billing, ends: None },
            &newest.profile,
        );
        note.imports.push(book.import.column());
        let (mut found, mut has_dates) = (Vec::new(), false);
        for listed in &records {
            let Some([copy, current]) = totals.get(&(key, listed.charged.period())) else {
                continue;
            };
            let counter =
                if is_current { current.as_ref() } else { copy.as_ref().or(current.as_ref()) };
            let Some(counter) = counter else { continue };
            // Where this release has written in between, an old instance could only guess the dates.
            let copied = copy.as_ref().filter(|copy| copy.end == counter.end);
            let stored = copied.and_then(|copy| copy.starts).or(counter.starts);
            let last_moment = counter.end - Micros(1);
            let by_calendar = zone.window(listed.charged.period(), listed.billing, last_moment);
            let starts = stored.or(Some([by_calendar.start; 2]).filter(|_| is_current));
            let Some([before, start]) = starts else { continue };
            let [before, start, end] =
                [before, start, counter.end].map(|time| Boundary::at(zone, time));
            found.push((start.day, end.day, counter.spent));
            found.extend(counter.starts.map(|_| (before.day, start.day, counter.previous)));
            if !std::mem::replace(&mut has_dates, true) || end.time > note.end.time {
                let (period, now) =
                    (listed.charged.period(), Micros(newest.seen.0).min(end.time - Micros(1)));
                let sighting =
                    Sighting { key, now, allowance, period, billing, ends: Some(end.time) };
                let dated = Note::new(zone, &sighting, &newest.profile);
                let before = if before == start { dated.before } else { Before::Known(before) };
                note = Note { seen: note.seen, before, start, imports: note.imports, ..dated };
            }
        }
        let refusals = records
            .iter()
            .map(|listed| listed.charged.period())
            .chain([book.limit.period(), Period::Seconds(86_400)])
            .find_map(|period| {
                let [_, counter] = refusals.get(&(key, period))?;
                counter.as_ref().map(|counter| (zone.day(counter.at), counter.spent))
            });
        Found { key, note, totals: found, refusals }
    };
    Ok(callers.into_iter().map(found).collect())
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

/// The rule under which that release counted something else for a policy.
fn side_rule(rule: &Rule, suffix: &str) -> Rule {
    let mut side = Rule::new(format!("{}#{suffix}", rule.name), Algorithm::FixedWindow);
    (side.key, side.local, side.internal) = (rule.key.clone(), rule.local, true);
    side
}

/// For each key and period: the copy, and the counter as it is now.
async fn read_counters(
    place: &Counters,
    rule: &Rule,
    keys: Vec<(KeyHash, Limit)>,
) -> Result<HashMap<(KeyHash, Period), [Option<Counter>; 2]>, StoreError> {
    let Some(earlier) = place.earlier().filter(|_| !keys.is_empty()) else {
        return Ok(HashMap::new());
    };
    let stored = earlier.counters(rule, keys.clone()).await?;
    let read = |((key, limit), stored): ((KeyHash, Limit), [Stored; 2])| {
        ((key, limit.period()), stored.map(|stored| read_counter(&stored, limit.period())))
    };
    Ok(keys.into_iter().zip(stored).map(read).collect())
}

/// Whether that release has fired the event `name` in the charge's open period. `hash` gives the key of a claim.
pub(crate) fn has_fired(
    place: Counters,
    rule: &Rule,
    charge: &Charge,
    name: &str,
    now: Micros,
    hash: &dyn Fn(&str) -> KeyHash,
) -> impl Future<Output = bool> + Send + use<> {
    let (start, period) = (rule.window(charge, now).start, charge.limit.period());
    let dated = hash(&format!("{name}:{}", start.0));
    // Under `meter`, a claim had the first of these windows that was sure to outlast the period.
    let longest =
        if period == Period::Month { 80 * 86_400 } else { 2 * period.length().ceil_seconds() };
    let outlasts = |seconds: &u64| {
        (start.ceil_seconds() / seconds + 1) * seconds >= start.ceil_seconds() + longest
    };
    let longer = (90..=180).map(|eightieths| longest * eightieths / 80 + 1).find(outlasts);
    let longer = longer.and_then(|seconds| Limit::per(1, Duration::from_secs(seconds)).ok());
    let claims = vec![
        (hash(name), charge.limit),
        (dated, charge.limit),
        (dated, longer.unwrap_or(charge.limit)),
    ];
    let mut rule = side_rule(rule, "events");
    rule.local = place.is_local;
    async move {
        let claims = read_counters(&place, &rule, claims).await.unwrap_or_default();
        claims
            .values()
            .filter_map(|[_, current]| current.as_ref())
            .any(|claim| claim.spent > 0 && claim.end > now)
    }
}
