//! What a chunk holds, and the sum of several. All numbers are little-endian.
//!
//! A row is a key (16 bytes), a column (4) and an amount (8). A caller is a key, its first and its last
//! day (4 each), the length of its note (4) and the note.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ops::Range;

use bytes::{Buf, BufMut};
use tower_quota_core::ledger::{Book, Row};
use tower_quota_core::{Day, KeyHash};

use super::chunks::{Chunks, NOTES, Shard};
use crate::error::Cause;

pub(super) struct Caller {
    pub(super) days: [Day; 2],
    pub(super) note: Vec<u8>,
}

pub(super) fn push_row(data: &mut Vec<u8>, row: &Row) {
    push_key(data, row.key);
    data.put_u32_le(row.column);
    data.put_u64_le(row.amount);
}

pub(super) fn push_caller(data: &mut Vec<u8>, key: KeyHash, days: [Day; 2], note: &[u8]) {
    push_key(data, key);
    for number in [days[0].0, days[1].0, note.len() as u32] {
        data.put_u32_le(number);
    }
    data.extend(note);
}

fn push_key(data: &mut Vec<u8>, KeyHash([first, second]): KeyHash) {
    data.put_u64_le(first);
    data.put_u64_le(second);
}

fn take_key(data: &mut &[u8]) -> Option<KeyHash> {
    Some(KeyHash([data.try_get_u64_le().ok()?, data.try_get_u64_le().ok()?]))
}

impl Chunks<'_> {
    /// Shows `visit` every entry about a caller, the oldest first.
    pub(super) fn each_caller(
        &self,
        shard: Shard,
        mut visit: impl FnMut(KeyHash, [Day; 2], &[u8]),
    ) -> Result<(), Cause> {
        self.read(shard, NOTES..0, |_, mut data| {
            while !data.is_empty() {
                let key = take_key(&mut data)?;
                let [first, last, length] = [(); 3].map(|()| data.try_get_u32_le().ok());
                visit(key, [Day(first?), Day(last?)], data.split_off(..length? as usize)?);
            }
            Some(())
        })
    }

    pub(super) fn callers(
        &self,
        book: &Book,
        shard: Shard,
        only: Option<KeyHash>,
    ) -> Result<HashMap<KeyHash, Caller>, Cause> {
        let mut callers = HashMap::<_, Caller>::new();
        self.each_caller(shard, |key, days, note| {
            if only.is_some_and(|only| only != key) {
                return;
            }
            match callers.entry(key) {
                Entry::Vacant(place) => _ = place.insert(Caller { days, note: note.into() }),
                Entry::Occupied(mut place) => {
                    let kept = place.get_mut();
                    kept.days = [kept.days[0].min(days[0]), kept.days[1].max(days[1])];
                    kept.note = (book.merge)(&kept.note, note);
                }
            }
        })?;
        Ok(callers)
    }

    pub(super) fn rows(
        &self,
        shard: Shard,
        only: Option<KeyHash>,
        days: Range<i64>,
    ) -> Result<Vec<Row>, Cause> {
        let mut rows = Vec::new();
        self.read(shard, days, |day, mut data| {
            while !data.is_empty() {
                let (key, day) = (take_key(&mut data)?, Day(day as u32));
                let (column, amount) = (data.try_get_u32_le().ok()?, data.try_get_u64_le().ok()?);
                if only.is_none_or(|only| only == key) {
                    rows.push(Row { key, day, column, amount });
                }
            }
            Some(())
        })?;
        let place = |row: &Row| (row.day, row.key.0, row.column);
        rows.sort_unstable_by_key(place);
        rows.dedup_by(|later, kept| {
            let is_same = place(later) == place(kept);
            if is_same {
                kept.amount = Row::combine(kept.column, kept.amount, later.amount);
            }
            is_same
        });
        Ok(rows)
    }

    /// Leaves one entry for each caller who has a row from the day `since` on.
    pub(super) fn merge_callers(&self, book: &Book, shard: Shard, since: Day) -> Result<(), Cause> {
        let mut data = Vec::new();
        for (key, Caller { days, note }) in self.callers(book, shard, None)? {
            if days[1] >= since {
                push_caller(&mut data, key, days, &note);
            }
        }
        Ok(self.replace(shard, NOTES, data)?)
    }

    /// Leaves one row for each key and column on this day.
    pub(super) fn merge_rows(&self, shard: Shard, day: Day) -> Result<(), Cause> {
        let (day, mut data) = (i64::from(day.0), Vec::new());
        for row in self.rows(shard, None, day..day + 1)? {
            push_row(&mut data, &row);
        }
        Ok(self.replace(shard, day, data)?)
    }
}
