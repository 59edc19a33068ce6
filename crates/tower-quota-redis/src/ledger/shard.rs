//! The calls of `ledger.lua` on one shard, all of whose keys are in one slot of a cluster.

use std::ops::Range;
use std::sync::Arc;

use bytes::{Buf, BufMut};
use tower_quota_core::ledger::{Batch, Book, NEW_CALLERS, OVERFLOW, Only, Row};
use tower_quota_core::{Day, KeyHash, StoreError};

use super::Server;
use crate::keys::hash_slot_of;
use crate::script::{Invocation, LEDGER};
use crate::store::{out_of_memory, unavailable};

/// These bound how long one call keeps the server from its other clients.
const WRITTEN_AT_ONCE: usize = 250;
const READ_AT_ONCE: usize = 1000;

type Answers = Result<Vec<Vec<u8>>, StoreError>;
/// A row, the note that it expects to find, and the note to put in that one's place.
type Write<'a> = (Row, &'a [u8], &'a [u8]);

pub(super) struct Shard {
    server: Arc<Server>,
    tag: String,
}

pub(super) async fn call(
    server: &Server,
    slot: u16,
    keys: &[Vec<u8>],
    arguments: Vec<Vec<u8>>,
) -> Answers {
    let reply = server.routes.run(slot, &Invocation::of_keys(&LEDGER, keys, arguments)).await;
    match &reply.map_err(|_| unavailable())?[..] {
        b"oom" => Err(out_of_memory()),
        mut rest => Ok(std::iter::from_fn(|| {
            let length = rest.try_get_u32().ok()?;
            rest.split_off(..length as usize).map(Vec::from)
        })
        .collect()),
    }
}

impl Shard {
    pub(super) fn new(server: Arc<Server>, book: &Book, shard: u8) -> Self {
        Self { server, tag: format!("ledger:{:016x}:{shard}", book.id) }
    }

    async fn call(&self, days: &[Day], arguments: Vec<Vec<u8>>) -> Answers {
        let names = ["callers", "days", "writers"].map(str::to_owned).into_iter();
        let key = |name| format!("{}:1:{{{}}}:{name}", self.server.prefix, self.tag).into();
        let keys: Vec<_> = names.chain(days.iter().map(Day::to_string)).map(key).collect();
        call(&self.server, hash_slot_of(self.tag.as_bytes()), &keys, arguments).await
    }

    /// The script returns each note that is not as expected, and is asked again to replace it.
    pub(super) async fn append(&self, batch: &Batch) -> Result<usize, StoreError> {
        let mut overflowed = 0;
        for (rows, number) in batch.rows.chunks(WRITTEN_AT_ONCE).zip(batch.number..) {
            let mut notes: Vec<_> =
                rows.iter().map(|row| (row, Vec::new(), row.1.clone())).collect();
            let mut number = Some(number);
            while !notes.is_empty() {
                let writes: Vec<_> =
                    notes.iter().map(|(row, kept, new)| (row.0, &kept[..], &new[..])).collect();
                let answers = self.write(batch.writer, number.take(), &writes).await?;
                overflowed += answers.iter().filter(|answer| answer[..] == *b"!").count();
                let merged = notes.into_iter().zip(answers).filter_map(|((row, ..), answer)| {
                    let kept = answer.strip_prefix(b"=")?;
                    let new = (batch.book.merge)(kept, &row.1);
                    (new != kept).then(|| (row, kept.to_vec(), new))
                });
                notes = merged.collect();
            }
        }
        Ok(overflowed)
    }

    async fn write(&self, writer: u64, number: Option<u64>, writes: &[Write<'_>]) -> Answers {
        let (mut days, mut rows): (Vec<_>, _) =
            (writes.iter().map(|write| write.0.day).collect(), Vec::new());
        days.sort_unstable();
        days.dedup();
        for (Row { key, day, column, amount }, expected, note) in writes {
            let amount = amount.to_string();
            rows.put_u16(days.partition_point(|other| other <= day) as u16);
            rows.extend(member(*key, *column));
            rows.put_u8(amount.len() as u8);
            rows.extend(amount.bytes());
            for bytes in [expected, note] {
                rows.put_u32(bytes.len() as u32);
                rows.extend(*bytes);
            }
        }
        let number = number.map(|number| number.to_string()).unwrap_or_default();
        let heading = ["append".to_owned(), format!("{writer:x}"), number, NEW_CALLERS.to_string()];
        let arguments =
            heading.map(Vec::from).into_iter().chain([OVERFLOW.to_bytes().into(), rows]);
        self.call(
            &days,
            arguments.chain(days.iter().map(|day| day.0.to_be_bytes().into())).collect(),
        )
        .await
    }

    /// The members of `KEYS[set]` that are from `first` on and start below `end`.
    async fn members(&self, set: u8, first: &[u8], end: &[u8]) -> Answers {
        let (mut members, mut from) = (Vec::new(), [b"[", first].concat());
        loop {
            let count = READ_AT_ONCE.to_string().into();
            let arguments =
                vec!["members".into(), vec![b'0' + set], from, [b"(", end].concat(), count];
            let page = self.call(&[], arguments).await?;
            // A caller's member can change between two pages, so the next starts past its key.
            let next = page
                .get(READ_AT_ONCE - 1)
                .map(|last| [b"(", &last[..last.len().min(16)], b"\xff"].concat());
            members.extend(page);
            let Some(next) = next else { return Ok(members) };
            from = next;
        }
    }

    pub(super) async fn notes(
        self,
        key: Option<KeyHash>,
    ) -> Result<Vec<(KeyHash, Vec<u8>)>, StoreError> {
        let [first, last] = key.map_or([[0; 16], [0xff; 16]], |key| [key.to_bytes(); 2]);
        let members = self.members(1, &first, &[&last[..], b"\xff"].concat()).await?;
        let note = |member: &Vec<u8>| {
            Some((KeyHash::from_bytes(*member.first_chunk()?), member.get(20..)?.into()))
        };
        Ok(members.iter().filter_map(note).collect())
    }

    async fn days(&self, days: Range<Day>) -> Result<Vec<Day>, StoreError> {
        let members =
            self.members(2, &days.start.0.to_be_bytes(), &days.end.0.to_be_bytes()).await?;
        Ok(members
            .iter()
            .filter_map(|day| Some(Day(u32::from_be_bytes(*day.first_chunk()?))))
            .collect())
    }

    pub(super) async fn rows(
        self,
        only: Option<Only>,
        days: Range<Day>,
    ) -> Result<Vec<Row>, StoreError> {
        let (days, mut rows) = (self.days(days).await?, Vec::new());
        if let Some(Only { key, columns }) = only {
            let members = columns.iter().map(|&column| member(key, column));
            let scores =
                self.call(&days, ["scores".into()].into_iter().chain(members).collect()).await?;
            let places =
                days.iter().flat_map(|&day| columns.iter().map(move |&column| (day, column)));
            let row = |((day, column), score): (_, Vec<u8>)| {
                Some(Row {
                    key,
                    day,
                    column,
                    amount: f64::from_be_bytes(*score.first_chunk()?) as u64,
                })
            };
            return Ok(places.zip(scores).filter_map(row).collect());
        }
        for day in days {
            let (mut of_day, mut cursor) = (Vec::new(), None);
            while cursor.as_deref() != Some(b"0".as_slice()) {
                let arguments = vec![
                    "scan".into(),
                    cursor.unwrap_or("0".into()),
                    READ_AT_ONCE.to_string().into(),
                ];
                let mut page = self.call(&[day], arguments).await?.into_iter();
                cursor = Some(page.next().ok_or_else(unavailable)?);
                of_day.extend(page.filter_map(|bytes| scanned(day, &bytes)));
            }
            // A scan can return a member twice.
            of_day.sort_unstable_by_key(|row| (row.key.0, row.column));
            of_day.dedup_by_key(|row| (row.key, row.column));
            rows.append(&mut of_day);
        }
        Ok(rows)
    }

    pub(super) async fn expire(self, before: Day) -> Result<(), StoreError> {
        for day in self.days(Day(0)..before).await? {
            let arguments =
                vec!["drop".into(), day.0.to_be_bytes().into(), WRITTEN_AT_ONCE.to_string().into()];
            while !self.call(&[day], arguments.clone()).await?.is_empty() {}
        }
        Ok(())
    }
}

fn member(key: KeyHash, column: u32) -> Vec<u8> {
    [&key.to_bytes()[..], &column.to_be_bytes()].concat()
}

/// `None` for the member that counts the day's new callers.
fn scanned(day: Day, mut bytes: &[u8]) -> Option<Row> {
    let (amount, key) = (bytes.try_get_f64().ok()? as u64, bytes.try_get_u128().ok()?);
    Some(Row {
        key: KeyHash::from_bytes(key.to_be_bytes()),
        day,
        column: bytes.try_get_u32().ok()?,
        amount,
    })
}
