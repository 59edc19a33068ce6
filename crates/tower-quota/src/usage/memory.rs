//! The ledger of a limiter whose store has none.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Mutex;

use smallvec::SmallVec;
use tower_quota_core::ledger::{OVERFLOW, Row, SHARDS};
use tower_quota_core::{Day, KeyHash};

use super::book::{ABOUT, Book, IS_OPEN, about, shard_of};
use crate::lock;

pub(super) struct MemoryLedger {
    /// Each has a part for every book.
    shards: [Mutex<Vec<Part>>; SHARDS as usize],
    /// By book: the last day with a new caller, and how many it has had.
    new_callers: Mutex<HashMap<u64, (Day, usize)>>,
}

#[derive(Default)]
struct Part {
    book: u64,
    last_day: Day,
    callers: HashMap<KeyHash, Caller>,
}

#[derive(Default)]
struct Caller {
    digest: u64,
    note: Box<[u8]>,
    /// A day, a column and an amount.
    rows: SmallVec<[(Day, u32, u64); 1]>,
}

impl Default for MemoryLedger {
    fn default() -> Self {
        Self {
            shards: [const { Mutex::new(Vec::new()) }; SHARDS as usize],
            new_callers: Mutex::default(),
        }
    }
}

impl MemoryLedger {
    #[inline]
    pub(super) fn add(&self, book: &Book, row: Row, digest: u64, note: impl FnOnce() -> Vec<u8>) {
        let digest = digest ^ u64::from(row.day.0);
        let (is_new_day, is_taken) = self.with_part(book.stored.id, shard_of(row.key), |part| {
            let is_new_day = row.day > part.last_day;
            if is_new_day {
                // Going by the last day, one wrong reading of the clock removes nothing.
                part.expire(book.oldest_day(part.last_day));
                part.last_day = row.day;
            }
            if let Some(caller) = part.callers.get_mut(&row.key) {
                if std::mem::replace(&mut caller.digest, digest) != digest {
                    caller.note = (book.stored.merge)(&caller.note, &note()).into();
                }
                caller.add(row);
                return (is_new_day, true);
            }
            let is_taken = self.takes_new_caller(book, row.day);
            let caller = match is_taken {
                true => {
                    let new = Caller { digest, note: note().into(), ..Caller::default() };
                    part.callers.entry(row.key).or_insert(new)
                }
                false => part.callers.entry(OVERFLOW).or_default(),
            };
            caller.add(row);
            (is_new_day, is_taken)
        });
        if is_new_day {
            self.with_part(book.stored.id, 0, |part| {
                part.callers.entry(ABOUT).or_default().add(about(row.day, IS_OPEN, 1))
            });
        }
        if !is_taken {
            book.report_overflow(1, row.day);
        }
    }

    fn takes_new_caller(&self, book: &Book, day: Day) -> bool {
        let mut new_callers = lock(&self.new_callers);
        let (last_day, count) = new_callers.entry(book.stored.id).or_default();
        *count = if std::mem::replace(last_day, day) == day { *count + 1 } else { 1 };
        *count <= book.max_keys
    }

    #[inline]
    fn with_part<T>(&self, book: u64, shard: u8, work: impl FnOnce(&mut Part) -> T) -> T {
        let mut parts = lock(&self.shards[usize::from(shard)]);
        let index = parts.iter().position(|part| part.book == book).unwrap_or_else(|| {
            parts.push(Part { book, ..Part::default() });
            parts.len() - 1
        });
        work(&mut parts[index])
    }

    /// See [`Ledger::notes`](tower_quota_core::ledger::Ledger::notes).
    pub(super) fn notes(
        &self,
        book: &Book,
        shard: u8,
        key: Option<KeyHash>,
    ) -> Vec<(KeyHash, Vec<u8>)> {
        let mut notes = Vec::new();
        self.read(book, shard, key, |key, caller| notes.push((key, caller.note.to_vec())));
        notes
    }

    pub(super) fn rows(
        &self,
        book: &Book,
        shard: u8,
        key: Option<KeyHash>,
        days: &Range<Day>,
    ) -> Vec<Row> {
        let mut rows = Vec::new();
        self.read(book, shard, key, |key, caller| {
            let wanted = caller.rows.iter().filter(|(day, ..)| days.contains(day));
            rows.extend(wanted.map(|&(day, column, amount)| Row { key, day, column, amount }));
        });
        rows
    }

    fn read(
        &self,
        book: &Book,
        shard: u8,
        key: Option<KeyHash>,
        mut read: impl FnMut(KeyHash, &Caller),
    ) {
        self.with_part(book.stored.id, shard, |part| match key {
            Some(key) => {
                if let Some(caller) = part.callers.get(&key) {
                    read(key, caller);
                }
            }
            None => part.callers.iter().for_each(|(&key, caller)| read(key, caller)),
        });
    }
}

impl Part {
    fn expire(&mut self, oldest: Day) {
        self.callers.retain(|_, caller| {
            caller.rows.retain(|(day, ..)| *day >= oldest);
            !caller.rows.is_empty()
        });
        self.callers.shrink_to(2 * self.callers.len());
    }
}

impl Caller {
    #[inline]
    fn add(&mut self, Row { day, column, amount, .. }: Row) {
        match self.rows.iter_mut().rfind(|row| (row.0, row.1) == (day, column)) {
            Some((.., held)) => *held = Row::combine(column, *held, amount),
            None => self.rows.push((day, column, amount)),
        }
    }
}
