//! One shard of a ledger, laid out as `ledger.lua` describes.

use std::ops::Range;

use futures_util::{StreamExt, TryStreamExt, stream};
use redis::cmd;
use tower_quota_core::ledger::{Batch, Book, NEW_CALLERS, OVERFLOW, Only, Row};
use tower_quota_core::{Day, KeyHash, Micros, StoreError};

use super::gaps::Written;
use crate::routes::Routes;
use crate::script::LEDGER;
use crate::sets::{PAGE, Sets};

/// This bounds how long one write keeps the server from its other clients.
const WRITTEN_AT_ONCE: usize = 250;
const DAYS_AT_ONCE: usize = 16;

/// A row with its note, the note that it expects to find, and the note to put in that one's place.
type Write<'a> = (&'a (Row, Vec<u8>), Vec<u8>, Vec<u8>);

pub(super) struct Shard<'a>(Sets<'a>);

impl<'a> Shard<'a> {
    pub(super) fn new(routes: &'a Routes, book: Book, shard: u8) -> Self {
        Self(Sets { routes, tag: format!("ledger:{:016x}:{shard}", book.id) })
    }

    fn script(&self, days: &[Day]) -> redis::Cmd {
        let keys = ["callers", "days", "writers", "gaps"].map(|name| self.0.key(name)).into_iter();
        LEDGER.call(&keys.chain(days.iter().map(|day| self.0.key(day))).collect::<Vec<_>>())
    }

    /// A write that has yet to be given its rows. `numbers` are its own, and the last that Redis has confirmed.
    fn call(&self, book: Book, writer: u64, numbers: [u64; 2], days: &[Day]) -> redis::Cmd {
        let life = u64::from(book.life.unwrap_or(0)) * 86_400;
        self.script(days)
            .arg((format!("{writer:x}"), &numbers, NEW_CALLERS, &OVERFLOW.to_bytes(), life))
            .take()
    }

    /// Has the script note a gap, if it lacks the writer's call with this number.
    pub(super) async fn expect(
        &self,
        book: Book,
        writer: u64,
        number: u64,
    ) -> Result<(), StoreError> {
        self.0.run(Some(&LEDGER), &mut self.call(book, writer, [number; 2], &[])).await
    }

    pub(super) async fn gaps(self) -> Result<Vec<Range<Micros>>, StoreError> {
        let gaps: Vec<(u64, f64)> =
            self.0.run(None, cmd("ZRANGE").arg((self.0.key("gaps"), 0, -1, "WITHSCORES"))).await?;
        Ok(gaps.into_iter().map(|(end, start)| Micros(start as u64)..Micros(end)).collect())
    }

    /// The script returns each note that is not as expected, and is asked again to replace it.
    pub(super) async fn append(
        &self,
        batch: &Batch,
        written: &Written,
    ) -> Result<usize, StoreError> {
        let mut overflowed = 0;
        for (rows, mut number) in batch.rows.chunks(WRITTEN_AT_ONCE).zip(batch.number..) {
            let mut days: Vec<_> = rows.iter().map(|(row, _)| row.day).collect();
            days.sort_unstable();
            days.dedup();
            let mut writes: Vec<Write<'_>> =
                rows.iter().map(|row| (row, Vec::new(), row.1.clone())).collect();
            while !writes.is_empty() {
                let mut call =
                    self.call(batch.book, batch.writer, [number, written.confirmed(batch)], &days);
                for ((row, _), expected, note) in &writes {
                    let place = 4 + days.partition_point(|day| *day <= row.day);
                    call.arg((place, &row.day.0.to_be_bytes(), member(row.key, row.column)));
                    call.arg((row.amount, expected, note));
                }
                let answers: Vec<Vec<u8>> = self.0.run(Some(&LEDGER), &mut call).await?;
                written.confirm(batch, number);
                overflowed += answers.iter().filter(|answer| answer[..] == *b"!").count();
                let merged = writes.into_iter().zip(answers).filter_map(|((row, ..), answer)| {
                    let kept = answer.strip_prefix(b"=")?;
                    let new = (batch.book.merge)(kept, &row.1);
                    (new != kept).then(|| (row, kept.to_vec(), new))
                });
                (writes, number) = (merged.collect(), 0);
            }
        }
        Ok(overflowed)
    }

    pub(super) async fn notes(
        &self,
        key: Option<KeyHash>,
    ) -> Result<Vec<(KeyHash, Vec<u8>)>, StoreError> {
        let [first, last] = key.map_or([[0; 16], [0xff; 16]], |key| [key.to_bytes(); 2]);
        let mut members = self.0.members("callers", [&first, &last]).await?;
        // The last caller of a page comes again on the next, if its note has changed meanwhile.
        members.dedup_by(|one, other| one.get(..16) == other.get(..16));
        let note = |member: &Vec<u8>| {
            Some((KeyHash::from_bytes(*member.first_chunk()?), member.get(20..)?.into()))
        };
        Ok(members.iter().filter_map(note).collect())
    }

    async fn days(&self, range: Range<Day>) -> Result<impl Iterator<Item = Day>, StoreError> {
        let [first, end] = [range.start, range.end].map(|day| day.0.to_be_bytes());
        let members = self.0.members("days", [&first, &end]).await?.into_iter();
        let days = members.filter_map(|day| Some(Day(u32::from_be_bytes(*day.first_chunk()?))));
        Ok(days.filter(move |day| range.contains(day)))
    }

    pub(super) async fn rows(
        &self,
        only: Option<Only>,
        days: Range<Day>,
    ) -> Result<Vec<Row>, StoreError> {
        let days = self.days(days).await?.map(|day| self.rows_of(day, only.as_ref()));
        stream::iter(days).buffered(DAYS_AT_ONCE).try_concat().await
    }

    async fn rows_of(&self, day: Day, only: Option<&Only>) -> Result<Vec<Row>, StoreError> {
        let (set, mut scores) = (self.0.key(day), Vec::<(Vec<u8>, Option<f64>)>::new());
        if let Some(Only { key, columns }) = only {
            let members: Vec<_> = columns.iter().map(|&column| member(*key, column)).collect();
            let found: Vec<_> = self.0.run(None, cmd("ZMSCORE").arg((&set, &members))).await?;
            scores.extend(members.into_iter().zip(found));
        }
        let mut cursor = only.is_none().then_some(0);
        while let Some(at) = cursor {
            let (next, mut page): (u64, Vec<_>) =
                self.0.run(None, cmd("ZSCAN").arg((&set, at, "COUNT", PAGE))).await?;
            scores.append(&mut page);
            cursor = Some(next).filter(|&next| next > 0);
        }
        // The member that counts the day's new callers is too short to be a row.
        let row = |(member, score): (Vec<u8>, Option<f64>)| {
            let (key, column) = member.split_first_chunk()?;
            let column = u32::from_be_bytes(*column.first_chunk()?);
            Some(Row { key: KeyHash::from_bytes(*key), day, column, amount: score? as u64 })
        };
        let mut rows: Vec<_> = scores.into_iter().filter_map(row).collect();
        // A scan can return a member twice.
        rows.sort_unstable_by_key(|row| (row.key.0, row.column));
        rows.dedup_by_key(|row| (row.key, row.column));
        Ok(rows)
    }

    pub(super) async fn expire(&self, before: Day) -> Result<(), StoreError> {
        for day in self.days(Day(0)..before).await? {
            let mut call = self.script(&[day]);
            call.arg(("drop", &day.0.to_be_bytes(), WRITTEN_AT_ONCE));
            while self.0.run::<usize>(Some(&LEDGER), &mut call.clone()).await? > 0 {}
        }
        Ok(())
    }
}

fn member(key: KeyHash, column: u32) -> Vec<u8> {
    [&key.to_bytes()[..], &column.to_be_bytes()].concat()
}
