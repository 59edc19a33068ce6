//! Joining release 0.2's list of callers with their counters.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};

use tower_quota_core::ledger::Earlier;
use tower_quota_core::{Day, KeyHash, Limit, Micros, Period, StoreError};

use super::PARTS;
use super::counters::{Readings, side_rule};
use super::formats::{Listed, read_listed};
use crate::config::Allowance;
use crate::usage::book::Book;
use crate::usage::note::{Before, Boundary, Note, Sighting};

/// What there is to import of one caller.
pub(super) struct Found {
    pub(super) key: KeyHash,
    pub(super) note: Note,
    /// The first day of a period, the day after its last, and its total.
    pub(super) totals: Vec<(Day, Day, u64)>,
    pub(super) refusals: Option<(Day, u64)>,
}

/// The callers whose keys start with one of the [`PARTS`] bytes from `first` on. With `is_current`, their counters
/// are read as they are now, with what this release has spent.
pub(super) async fn find(
    earlier: &dyn Earlier,
    book: &Book,
    first: u8,
    now: Micros,
    is_current: bool,
) -> Result<Vec<Found>, StoreError> {
    let import = &book.import;
    let parts: Vec<_> =
        (first..=first + (PARTS - 1)).map(|byte| earlier.records(&import.list, &[byte])).collect();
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
        records.sort_by_key(|listed| Reverse(listed.seen));
        let mut periods = HashSet::new();
        records.retain(|listed| periods.insert(listed.charged.period()));
        let dated =
            records.iter().filter(|listed| book.is_metered && listed.charged.period().is_dated());
        metered.extend(dated.map(|listed| (key, listed.charged)));
        // Refusals were counted by the period, or by the day if that was longer.
        let own = records[0].profile.allowance.and_then(Allowance::limit).unwrap_or(book.limit);
        let is_long = own.period() == Period::Month || own.period().length() > Micros::DAY;
        if let Ok(limit) = if is_long { Ok(own) } else { Limit::per_day(1) } {
            refused.push((key, limit));
        }
    }
    let spent = import.counters.read(&import.rule, metered).await?;
    let refusals = import.counters.read(&side_rule(&import.rule, "refusals"), refused).await?;
    let found = |(key, records): (KeyHash, Vec<Listed>)| Found {
        refusals: refusals_of(book, key, &records, &refusals),
        ..totals_of(book, key, &records, &spent, is_current)
    };
    Ok(callers.into_iter().map(found).collect())
}

/// A caller's note and totals. Its `records` are from the newest, and there is one for each period.
fn totals_of(
    book: &Book,
    key: KeyHash,
    records: &[Listed],
    spent: &Readings,
    is_current: bool,
) -> Found {
    let (newest, zone) = (&records[0], &book.zone);
    let last_seen = Sighting {
        key,
        now: Micros(newest.seen.0),
        allowance: newest.charged.into(),
        period: newest.charged.period(),
        billing: newest.billing,
        ends: None,
    };
    let mut note = Note::new(zone, &last_seen, &newest.profile);
    note.imports.push(book.import.column());
    let (mut totals, mut has_dates) = (Vec::new(), false);
    for listed in records {
        let period = listed.charged.period();
        let Some([copy, current]) = spent.get(&(key, period)) else { continue };
        let counter =
            if is_current { current.as_ref() } else { copy.as_ref().or(current.as_ref()) };
        let Some(counter) = counter else { continue };
        // Where this release has written in between, an old instance could only guess the dates.
        let copied = copy.as_ref().filter(|copy| copy.end == counter.end);
        let [before, start] = match copied.and_then(|copy| copy.starts).or(counter.starts) {
            Some(stored) => stored,
            None if is_current => {
                [zone.window(period, listed.billing, counter.end - Micros(1)).start; 2]
            }
            None => continue,
        };
        let [before, start, end] =
            [before, start, counter.end].map(|time| Boundary::at(zone, time));
        totals.push((start.day, end.day, counter.spent));
        if counter.starts.is_some() {
            totals.push((before.day, start.day, counter.previous));
        }
        // The note takes the dates of the period that ends last.
        if !has_dates || end.time > note.end.time {
            has_dates = true;
            let now = last_seen.now.min(end.time - Micros(1));
            let sighting = Sighting { now, period, ends: Some(end.time), ..last_seen };
            let dated = Note::new(zone, &sighting, &newest.profile);
            let before = if before == start { dated.before } else { Before::Known(before) };
            note = Note { seen: note.seen, before, start, imports: note.imports, ..dated };
        }
    }
    Found { key, note, totals, refusals: None }
}

/// The day of a caller's last refusal, and how many its period has had.
fn refusals_of(
    book: &Book,
    key: KeyHash,
    records: &[Listed],
    refusals: &Readings,
) -> Option<(Day, u64)> {
    let own = records.iter().map(|listed| listed.charged.period());
    own.chain([book.limit.period(), Period::Seconds(86_400)]).find_map(|period| {
        let [_, counter] = refusals.get(&(key, period))?;
        counter.as_ref().map(|counter| (book.zone.day(counter.at), counter.spent))
    })
}
