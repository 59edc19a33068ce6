//! The SQLite file: the secret under which keys are hashed, and a log of [`Batch`]es in which a
//! key's last entry counts. Tables beside it have the orders and the [ledger](crate::ledger).
//!
//! A row for each key would have every save rewrite pages all over the file, and fall behind under
//! load. Appending takes time in proportion to what has changed.

use std::fs::{File, OpenOptions, TryLockError};
use std::path::Path;
use std::time::Duration;

use rusqlite::{Connection, MAIN_DB, OpenFlags, TransactionBehavior, params};
use tower_quota_core::internal::{ORDERS, random};
use tower_quota_core::{Micros, Record};

use crate::batch::Batch;
use crate::error::Cause;
use crate::records::RESETS;

const APPLICATION: i32 = i32::from_be_bytes(*b"tqta");
const FORMAT: i32 = 1;
/// A server that is exiting gets two seconds to let go of the file.
const LOCK_TRIES: u32 = 100;
const LOCK_PAUSE: Duration = Duration::from_millis(20);

pub(crate) struct Database {
    pub(crate) connection: Connection,
    pub(crate) secret: [u64; 2],
    /// Dropped after the connection has closed.
    _lock: Option<File>,
}

impl Database {
    /// A server locks the file, and creates it if it is absent or empty. A visitor does neither.
    pub(crate) fn open(path: &Path, is_tool: bool) -> Result<Self, Cause> {
        let lock = (!is_tool).then(|| lock(path)).transpose()?;
        let is_new = path.metadata()?.len() == 0;
        if is_new && is_tool {
            return Err(Cause::Absent);
        }
        let flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
        let connection = Connection::open_with_flags(path, flags)?;
        let pragma = |name| connection.pragma_query_value(None, name, |row| row.get::<_, i32>(0));
        // A creation that was cut short is rolled back by this first read.
        if pragma("page_count")? == 0 && !is_tool && (is_new || path.metadata()?.len() == 0) {
            create(&connection, path)?;
        }
        match (pragma("application_id")?, pragma("user_version")?) {
            (APPLICATION, FORMAT) if connection.is_readonly(MAIN_DB)? => {
                return Err(Cause::ReadOnly);
            }
            (APPLICATION, FORMAT) => {}
            (APPLICATION, newer) if newer > FORMAT => return Err(Cause::Newer(newer)),
            _ => return Err(Cause::Foreign),
        }
        // A tool keeps the server from saving while it checks, so it leaves out the ledger.
        let check = if is_tool { "PRAGMA quick_check(batches)" } else { "PRAGMA quick_check" };
        if connection.query_row(check, [], |row| row.get::<_, String>(0))? != "ok" {
            return Err(Cause::Damaged);
        }
        let secret: [i64; 2] = connection
            .query_one("SELECT low, high FROM secret", [], |row| Ok([row.get(0)?, row.get(1)?]))?;
        Ok(Self { connection, secret: secret.map(|word| word as u64), _lock: lock })
    }

    /// Gives `restore` every batch, oldest first, and then readies the file for writing.
    pub(crate) fn load(&self, mut restore: impl FnMut(&Batch) -> Option<()>) -> Result<(), Cause> {
        let mut query = self
            .connection
            .prepare("SELECT rule, skew, keys, checksum FROM batches ORDER BY id")?;
        let mut rows = query.query([])?;
        while let Some(row) = rows.next()? {
            let batch = Batch { rule: row.get(0)?, skew: row.get(1)?, keys: row.get(2)? };
            let is_whole = batch.checksum(self.secret) == row.get::<_, i64>(3)?;
            is_whole.then(|| restore(&batch)).flatten().ok_or(Cause::Damaged)?;
        }
        drop(rows);
        // With a write-ahead log, the latest spending would be in a second file, whose damage or
        // absence SQLite passes over in silence.
        let settings =
            "PRAGMA journal_mode = DELETE; PRAGMA synchronous = EXTRA; PRAGMA fullfsync = ON";
        Ok(self.connection.execute_batch(settings)?)
    }

    pub(crate) fn records(&self, list: &str) -> rusqlite::Result<Vec<Record>> {
        let query = "SELECT id, value, expires FROM records WHERE list = ?";
        self.connection.prepare(query)?.query_map([list], record)?.collect()
    }

    /// Changes whenever another process has written to the file.
    pub(crate) fn outside_version(&self) -> rusqlite::Result<i64> {
        self.connection.pragma_query_value(None, "data_version", |row| row.get(0))
    }

    /// Writes all of `batches` and `records` or none, and returns once they are on the disk. With any
    /// records, those that have expired by `now` go.
    pub(crate) fn append(
        &mut self,
        batches: &[Batch],
        records: &[(String, Record)],
        now: Micros,
    ) -> rusqlite::Result<()> {
        let transaction =
            self.connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
        for (list, Record { id, value, expires }) in records {
            let values = params![list, id, value, expires.0 as i64];
            transaction.execute(
                "REPLACE INTO records (list, id, value, expires) VALUES (?, ?, ?, ?)",
                values,
            )?;
        }
        if !records.is_empty() {
            transaction.execute(
                "DELETE FROM records WHERE list IN (?, ?) AND expires <= ?",
                params![ORDERS, RESETS, now.0 as i64],
            )?;
        }
        for batch in batches {
            let values = params![batch.rule, batch.skew, batch.keys, batch.checksum(self.secret)];
            transaction.execute(
                "INSERT INTO batches (rule, skew, keys, checksum) VALUES (?, ?, ?, ?)",
                values,
            )?;
        }
        transaction.commit()
    }

    /// The id of the newest batch.
    pub(crate) fn last(&self) -> rusqlite::Result<i64> {
        self.connection.query_one("SELECT coalesce(max(id), 0) FROM batches", [], |row| row.get(0))
    }

    /// Deletes a few of the oldest batches, up to the id `last`. Returns whether there were any.
    pub(crate) fn delete_some(&self, last: i64) -> rusqlite::Result<bool> {
        let oldest = "DELETE FROM batches WHERE id IN (SELECT id FROM batches WHERE id <= ? ORDER BY id LIMIT 64)";
        Ok(self.connection.execute(oldest, [last])? > 0)
    }
}

pub(crate) fn record(row: &rusqlite::Row<'_>) -> rusqlite::Result<Record> {
    Ok(Record {
        id: row.get(0)?,
        value: row.get(1)?,
        expires: Micros(row.get::<_, i64>(2)? as u64),
    })
}

fn create(connection: &Connection, path: &Path) -> Result<(), Cause> {
    #[cfg(unix)]
    std::fs::set_permissions(path, std::os::unix::fs::PermissionsExt::from_mode(0o600))?;
    let [low, high] = [random() as i64, random() as i64];
    Ok(connection.execute_batch(&format!(
        "BEGIN;
         PRAGMA application_id = {APPLICATION};
         PRAGMA user_version = {FORMAT};
         CREATE TABLE secret (low INTEGER NOT NULL, high INTEGER NOT NULL);
         INSERT INTO secret VALUES ({low}, {high});
         CREATE TABLE batches (
             id INTEGER PRIMARY KEY AUTOINCREMENT,
             rule TEXT NOT NULL,
             skew INTEGER NOT NULL,
             checksum INTEGER NOT NULL,
             keys BLOB NOT NULL
         );
         CREATE TABLE records (
             list TEXT NOT NULL,
             id BLOB NOT NULL,
             value BLOB NOT NULL,
             expires INTEGER NOT NULL,
             PRIMARY KEY (list, id)
         ) WITHOUT ROWID;
         CREATE INDEX records_by_expiry ON records (expires);
         COMMIT"
    ))?)
}

/// Locks a file beside the store. The system lets go of it when the process ends, however it ends.
fn lock(path: &Path) -> Result<File, Cause> {
    let mut name = path.as_os_str().to_owned();
    name.push(".lock");
    let file = open_owner_only(name.as_ref())?;
    for _ in 0..LOCK_TRIES {
        match file.try_lock() {
            Ok(()) => return Ok(file),
            Err(TryLockError::WouldBlock) => std::thread::sleep(LOCK_PAUSE),
            Err(TryLockError::Error(error)) => return Err(error.into()),
        }
    }
    Err(Cause::InUse)
}

pub(crate) fn open_owner_only(path: &Path) -> std::io::Result<File> {
    let mut options = OpenOptions::new();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    options.write(true).create(true).truncate(false).open(path)
}
