//! Appending to the ledger, and merging a shard once most of it is repeats.

use std::collections::hash_map::Entry;
use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tower_quota_core::Day;
use tower_quota_core::ledger::{Batch, Book, NEW_CALLERS, OVERFLOW, Row};

use super::chunks::{NOTES, Shard, Unsaved};
use super::entries::{push_caller, push_row};
use super::{read, write};
use crate::error::Cause;
use crate::open_file::OpenFile;

/// A shard may have this many repeats beyond one for each caller.
const SLACK: usize = 1024;
/// Merging stops after this long, so that the next save is on time.
const MERGING: Duration = Duration::from_millis(150);

/// What is known of each shard that this process has written to.
#[derive(Default)]
pub(crate) struct Writing(HashMap<Shard, Known>);

#[derive(Default)]
struct Known {
    /// The first word of each caller's key.
    keys: HashSet<u64>,
    new_callers: HashMap<Day, usize>,
    /// Entries about a caller who had one, and their days.
    repeats: usize,
    repeated_days: BTreeSet<Day>,
}

impl Known {
    fn count_repeat(&mut self, day: Day) {
        self.repeats += 1;
        self.repeated_days.insert(day);
    }

    /// Counts an entry about a caller. Returns false if it is new, and `most` others have been on that day.
    fn admit(&mut self, key: u64, [first, last]: [Day; 2], most: usize) -> bool {
        if self.keys.contains(&key) {
            self.count_repeat(last);
            return true;
        }
        let new = self.new_callers.entry(first).or_default();
        let has_room = *new < most;
        if has_room {
            self.keys.insert(key);
            *new += 1;
        }
        has_room
    }
}

impl Writing {
    /// Writes all the batches or none, and returns how many rows of each have overflowed.
    pub(super) fn append(
        &mut self,
        file: &OpenFile,
        batches: &[Arc<Batch>],
    ) -> Result<Vec<usize>, Cause> {
        let (mut unsaved, mut overflowed) = (Unsaved::new(), Vec::new());
        for batch in batches {
            let shard = (batch.book.id as i64, batch.shard);
            let (known, mut count) = (self.known(file, shard)?, 0);
            for (row, note) in &batch.rows {
                let (mut row, days) = (*row, [row.day; 2]);
                if note.is_empty() {
                    known.count_repeat(row.day);
                } else if known.admit(row.key.0[0], days, NEW_CALLERS) {
                    push_caller(unsaved.entry((shard, NOTES)).or_default(), row.key, days, note);
                } else {
                    (row, count) = (Row { key: OVERFLOW, ..row }, count + 1);
                    known.count_repeat(row.day);
                }
                push_row(unsaved.entry((shard, row.day.0.into())).or_default(), &row);
            }
            overflowed.push(count);
        }
        if file.is_tool {
            // The table is temporary, so the file itself is only read.
            read(file, |chunks| chunks.append_temporarily(&unsaved))?;
            return Ok(overflowed);
        }
        write(file, |chunks| chunks.append(unsaved))?;
        let started = Instant::now();
        for batch in batches.iter().take_while(|_| started.elapsed() < MERGING) {
            // The rows are saved, whether or not there is room to merge them.
            drop(self.merge(file, &batch.book, batch.shard));
        }
        Ok(overflowed)
    }

    fn known(&mut self, file: &OpenFile, shard: Shard) -> Result<&mut Known, Cause> {
        if let Entry::Vacant(place) = self.0.entry(shard) {
            let mut known = Known::default();
            let result = read(file, |chunks| {
                chunks
                    .each_caller(shard, |key, days, _| _ = known.admit(key.0[0], days, usize::MAX))
            });
            // Old damage must not stop new usage from being saved.
            if !matches!(result, Err(Cause::Damaged)) {
                result?;
            }
            place.insert(known);
        }
        Ok(self.0.entry(shard).or_default())
    }

    fn merge(&mut self, file: &OpenFile, book: &Book, shard: u8) -> Result<(), Cause> {
        let shard = (book.id as i64, shard);
        let known = self.known(file, shard)?;
        if known.repeats <= known.keys.len() + SLACK {
            return Ok(());
        }
        known.repeats = 0;
        let days = std::mem::take(&mut known.repeated_days);
        write(file, |chunks| {
            days.into_iter().try_for_each(|day| chunks.merge_rows(shard, day))?;
            chunks.merge_callers(book, shard, Day(0))
        })
    }

    pub(super) fn expire(
        &mut self,
        file: &OpenFile,
        book: &Book,
        shard: u8,
        day: Day,
    ) -> Result<(), Cause> {
        let shard = (book.id as i64, shard);
        write(file, |chunks| {
            if chunks.has("ledger")? && chunks.delete(shard, &(0..day.0.into()))? > 0 {
                self.0.remove(&shard);
                chunks.merge_callers(book, shard, day)?;
            }
            super::earlier::expire(chunks, day)
        })
    }
}
