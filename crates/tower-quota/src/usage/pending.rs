//! Usage that waits for the store, merged by caller and day.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Mutex;

use tower_quota_core::ledger::{Row, SHARDS};
use tower_quota_core::{Day, KeyHash};

use super::book::{ABOUT, shard_of};
use super::note::Note;
use crate::lock;

/// The most rows that wait in a shard: 2,097,152 in all, of about 170 bytes each.
const MOST: usize = 32_768;

pub(super) type Rows = Vec<(Row, Vec<u8>)>;

pub(super) struct Pending([Mutex<Shard>; SHARDS as usize]);

#[derive(Default)]
struct Shard {
    /// By book, key, day and column.
    rows: HashMap<(u64, KeyHash, Day, u32), Waiting>,
    /// How many more have been taken out, and not been confirmed.
    sent: usize,
}

struct Waiting {
    amount: u64,
    digest: u64,
    note: Vec<u8>,
}

impl Default for Pending {
    fn default() -> Self {
        Self(std::array::from_fn(|_| Mutex::default()))
    }
}

impl Pending {
    /// Returns false if the row is lost, because it is new and its shard is full.
    #[inline]
    pub(super) fn add(
        &self,
        book: u64,
        row: Row,
        digest: u64,
        note: impl FnOnce() -> Vec<u8>,
    ) -> bool {
        let shard = &mut *lock(&self.0[usize::from(shard_of(row.key))]);
        let is_full = shard.rows.len() + shard.sent >= MOST;
        match shard.rows.entry((book, row.key, row.day, row.column)) {
            Entry::Occupied(entry) => {
                let waiting = entry.into_mut();
                waiting.amount = Row::combine(row.column, waiting.amount, row.amount);
                if std::mem::replace(&mut waiting.digest, digest) != digest {
                    waiting.note = Note::merge(&waiting.note, &note());
                }
            }
            Entry::Vacant(_) if is_full && row.key != ABOUT => return false,
            Entry::Vacant(entry) => {
                _ = entry.insert(Waiting { amount: row.amount, digest, note: note() })
            }
        }
        true
    }

    /// Takes out a shard's rows, by book and with the oldest first. They count as sent.
    pub(super) fn take(&self, shard: u8) -> HashMap<u64, Rows> {
        let rows = {
            let shard = &mut *lock(&self.0[usize::from(shard)]);
            shard.sent += shard.rows.len();
            // Steady traffic then never waits for the map to grow, and a burst's room is given back.
            let room = HashMap::with_capacity(shard.rows.len());
            std::mem::replace(&mut shard.rows, room)
        };
        let mut by_book = HashMap::<_, Rows>::new();
        for ((book, key, day, column), Waiting { amount, note, .. }) in rows {
            by_book.entry(book).or_default().push((Row { key, day, column, amount }, note));
        }
        by_book
            .values_mut()
            .for_each(|rows| rows.sort_by_key(|(row, note)| (row.day, Note::seen_in(note))));
        by_book
    }

    /// For a row that joins those that have just been taken out.
    pub(super) fn count_as_sent(&self, row: Row) -> Row {
        lock(&self.0[usize::from(shard_of(row.key))]).sent += 1;
        row
    }

    pub(super) fn confirm(&self, shard: u8, rows: usize) {
        lock(&self.0[usize::from(shard)]).sent -= rows;
    }

    /// How many of a shard's rows the store has yet to confirm.
    pub(super) fn len_of(&self, shard: u8) -> usize {
        let shard = lock(&self.0[usize::from(shard)]);
        shard.rows.len() + shard.sent
    }

    pub(super) fn len(&self) -> usize {
        (0..SHARDS).map(|shard| self.len_of(shard)).sum()
    }
}
