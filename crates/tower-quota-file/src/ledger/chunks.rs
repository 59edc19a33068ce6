//! The ledger's bytes in SQLite. A chunk is a run of notes, or of one day's rows, of one shard.
//!
//! Chunks are only ever appended, or replaced by their sum. Small saves go to a table with no index, so
//! that each writes only its last pages, and move to the indexed one a megabyte at a time.

use std::collections::BTreeMap;
use std::ops::Range;

use rusqlite::{Connection, params};

use crate::batch::checksum;
use crate::error::Cause;

/// Stands for the day in a chunk of notes.
pub(super) const NOTES: i64 = -1;
const RECENT_BYTES: i64 = 1 << 20;
const COLUMNS: &str = "(id INTEGER PRIMARY KEY, book INTEGER NOT NULL, shard INTEGER NOT NULL,
    day INTEGER NOT NULL, checksum INTEGER NOT NULL, data BLOB NOT NULL)";
/// In the order of their age. A tool writes only to the last, which ends with its connection.
const TABLES: [&str; 3] = ["ledger", "ledger_recent", "ledger_visit"];

/// A book and a shard.
pub(super) type Shard = (i64, u8);
/// Chunks by shard and day.
pub(super) type Unsaved = BTreeMap<(Shard, i64), Vec<u8>>;

pub(super) struct Chunks<'a> {
    pub(super) connection: &'a Connection,
    pub(super) secret: [u64; 2],
}

impl Chunks<'_> {
    pub(super) fn has(&self, table: &str) -> rusqlite::Result<bool> {
        self.connection.table_exists(None, table)
    }

    pub(super) fn append(&self, chunks: Unsaved) -> Result<(), Cause> {
        if !self.has("ledger")? {
            self.create_indexed("TABLE", "ledger")?;
            self.connection.execute_batch(&format!("CREATE TABLE ledger_recent {COLUMNS}"))?;
        }
        let size = "SELECT coalesce(sum(length(data) + 32), 0) FROM ledger_recent";
        let recent: i64 = self.connection.query_one(size, [], |row| row.get(0))?;
        if recent + chunks.values().map(|data| data.len() as i64).sum::<i64>() < RECENT_BYTES {
            return Ok(self.insert("ledger_recent", &chunks)?);
        }
        Ok(self.insert("ledger", &self.after_recent(chunks)?)?)
    }

    /// For a tool, whose usage must not reach the file.
    pub(super) fn append_temporarily(&self, chunks: &Unsaved) -> Result<(), Cause> {
        if !self.has("ledger_visit")? {
            self.create_indexed("TEMP TABLE", "ledger_visit")?;
        }
        Ok(self.insert("ledger_visit", chunks)?)
    }

    fn create_indexed(&self, kind: &str, table: &str) -> rusqlite::Result<()> {
        self.connection.execute_batch(&format!(
            "CREATE {kind} {table} {COLUMNS}; CREATE INDEX {table}_by_day ON {table} (book, shard, day)"
        ))
    }

    /// Empties the table of recent chunks, and returns them with `newer` appended.
    fn after_recent(&self, newer: Unsaved) -> Result<Unsaved, Cause> {
        let mut all = Unsaved::new();
        let mut query = self.connection.prepare(
            "SELECT id, book, shard, day, checksum, data FROM ledger_recent ORDER BY id",
        )?;
        let (mut rows, mut damaged) = (query.query([])?, Vec::new());
        while let Some(row) = rows.next()? {
            let (place, data): (_, Vec<u8>) =
                (((row.get(1)?, row.get(2)?), row.get(3)?), row.get(5)?);
            if self.checksum(place, &data) == row.get::<_, i64>(4)? {
                all.entry(place).or_default().extend(data);
            } else {
                damaged.push(row.get::<_, i64>(0)?.to_string());
            }
        }
        // A damaged chunk stays, so that whoever reads its shard is told.
        self.connection.execute(
            &format!("DELETE FROM ledger_recent WHERE id NOT IN ({})", damaged.join(",")),
            [],
        )?;
        for (place, data) in newer {
            all.entry(place).or_default().extend(data);
        }
        Ok(all)
    }

    fn insert(&self, table: &str, chunks: &Unsaved) -> rusqlite::Result<()> {
        let mut insert = self
            .connection
            .prepare(&format!("INSERT INTO {table} VALUES (NULL, ?, ?, ?, ?, ?)"))?;
        for (&place @ ((book, shard), day), data) in
            chunks.iter().filter(|(_, data)| !data.is_empty())
        {
            insert.execute(params![book, shard, day, self.checksum(place, data), data])?;
        }
        Ok(())
    }

    /// Gives `read` each chunk of these days with its day, the oldest first. It returns `None` for bytes
    /// that it cannot read.
    pub(super) fn read(
        &self,
        shard: Shard,
        days: Range<i64>,
        mut read: impl FnMut(i64, &[u8]) -> Option<()>,
    ) -> Result<(), Cause> {
        for table in TABLES {
            if !self.has(table)? {
                continue;
            }
            let mut query = self.connection.prepare(&format!(
                "SELECT day, checksum, data FROM {table} WHERE book = ? AND shard = ? AND day >= ? AND day < ? ORDER BY day, id"
            ))?;
            let mut rows = query.query(params![shard.0, shard.1, days.start, days.end])?;
            while let Some(row) = rows.next()? {
                let (day, data) =
                    (row.get(0)?, row.get_ref(2)?.as_blob().map_err(|_| Cause::Damaged)?);
                let is_whole = self.checksum((shard, day), data) == row.get::<_, i64>(1)?;
                if !is_whole || read(day, data).is_none() {
                    return Err(Cause::Damaged);
                }
            }
        }
        Ok(())
    }

    /// Deletes the chunks of these days, and returns how many there were.
    pub(super) fn delete(
        &self,
        (book, shard): Shard,
        days: &Range<i64>,
    ) -> rusqlite::Result<usize> {
        let delete = |table| {
            let delete = format!(
                "DELETE FROM {table} WHERE book = ? AND shard = ? AND day >= ? AND day < ?"
            );
            self.connection.execute(&delete, params![book, shard, days.start, days.end])
        };
        Ok(delete("ledger")? + delete("ledger_recent")?)
    }

    /// Makes `data` the only chunk of its day.
    pub(super) fn replace(&self, shard: Shard, day: i64, data: Vec<u8>) -> rusqlite::Result<()> {
        self.delete(shard, &(day..day + 1))?;
        self.insert("ledger", &Unsaved::from([((shard, day), data)]))
    }

    fn checksum(&self, ((book, shard), day): (Shard, i64), data: &[u8]) -> i64 {
        checksum(self.secret, &[&book.to_le_bytes(), &[shard], &day.to_le_bytes(), data])
    }
}
