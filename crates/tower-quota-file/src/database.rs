//! The SQLite file: the secret under which keys are hashed, and a log of [`Batch`]es in which a
//! key's last entry counts. Tables beside it have the orders and the [ledger](crate::ledger).
//!
//! A row for each key would have every save rewrite pages all over the file, and fall behind under
//! load. Appending takes time in proportion to what has changed.
//!
//! It is in SQLite's write-ahead mode, so that no reader can hold up a save. But each write is moved from
//! that log to the file at once: SQLite passes over a log's damage or absence in silence.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rusqlite::{
    Connection, ErrorCode, MAIN_DB, OpenFlags, Transaction, TransactionBehavior, params,
};
use tower_quota_core::internal::{ORDERS, random};
use tower_quota_core::{Micros, Record};

use crate::batch::{Batch, PIECES};
use crate::draft::Draft;
use crate::error::Cause;
use crate::locks::{is_left_by_its_server, is_locked_under_another_name, lock_content, lock_name};
use crate::path::{beside, real_path};
use crate::records::RESETS;
use crate::replacement::LastSeen;

const APPLICATION: i32 = i32::from_be_bytes(*b"tqta");
const FORMAT: i32 = 1;
/// How long a write waits for that of another process.
const BUSY_TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) struct Database {
    pub(crate) connection: Connection,
    pub(crate) secret: [u64; 2],
    pub(crate) path: PathBuf,
    /// `None` for a tool.
    pub(crate) last_seen: Option<LastSeen>,
    /// How often the file has had to be made again.
    pub(crate) moves: u64,
    /// It was made with nothing in it, so all that is in memory has to be saved.
    pub(crate) lacks_state: bool,
    // These are dropped after the connection has closed.
    pub(crate) content_lock: Option<File>,
    pub(crate) name_locks: Vec<File>,
}

impl Database {
    /// For a server, which locks the file, and creates it if it is absent.
    pub(crate) fn serve(path: &Path) -> Result<Self, Cause> {
        let lock = lock_name(path)?;
        if !path.try_exists()? || is_unfinished(path) {
            new_store(path, [random(), random()])?.publish(path)?;
        }
        let mut database = Self::serve_locked(path)?;
        database.name_locks.push(lock);
        Ok(database)
    }

    /// The same for a file that exists, and whose name the caller has locked.
    pub(crate) fn serve_locked(path: &Path) -> Result<Self, Cause> {
        let mut lock = lock_content(path)?;
        // On a network file system that lock can be of the same kind as SQLite's, and shut it out.
        if lock.is_some() && is_busy(path) {
            lock = None;
        }
        let mut database = Self::open(path, lock)?;
        database.check_structure()?;
        database.last_seen = Some(LastSeen::of(path, &database.connection));
        Ok(database)
    }

    /// For a tool, which neither locks nor creates it.
    pub(crate) fn visit(path: &Path) -> Result<Self, Cause> {
        match real_path(path) {
            Ok(path) if is_locked_under_another_name(&path) => Err(Cause::OtherName),
            Ok(path) if is_left_by_its_server(&path) => Err(Cause::Replaced),
            Ok(path) if path.try_exists()? => Self::open(&path, None),
            _ => Err(Cause::Absent),
        }
    }

    fn open(path: &Path, content_lock: Option<File>) -> Result<Self, Cause> {
        if path.metadata()?.len() == 0 {
            return Err(Cause::Empty);
        }
        let connection = connect(path)?;
        let pragma = |name| connection.pragma_query_value(None, name, |row| row.get::<_, i32>(0));
        match (pragma("application_id")?, pragma("user_version")?) {
            (APPLICATION, FORMAT) if connection.is_readonly(MAIN_DB)? => {
                return Err(Cause::ReadOnly);
            }
            (APPLICATION, FORMAT) => {}
            (APPLICATION, newer) if newer > FORMAT => return Err(Cause::Newer(newer)),
            _ => return Err(Cause::Foreign),
        }
        connection.execute_batch("PRAGMA synchronous = EXTRA; PRAGMA fullfsync = ON")?;
        Ok(Self {
            secret: secret(&connection)?,
            connection,
            path: path.to_owned(),
            last_seen: None,
            moves: 0,
            lacks_state: false,
            content_lock,
            name_locks: Vec::new(),
        })
    }

    pub(crate) fn check_structure(&self) -> Result<(), Cause> {
        let result: String =
            self.connection.query_row("PRAGMA quick_check", [], |row| row.get(0))?;
        if result == "ok" { Ok(()) } else { Err(Cause::Damaged) }
    }

    /// Call it once the file is known to be whole, since this changes it. Where write-ahead mode is not available,
    /// SQLite stays with its journal.
    pub(crate) fn enable_wal(&mut self) {
        drop(self.connection.execute_batch("PRAGMA journal_mode = WAL"));
        self.last_seen = Some(LastSeen::of(&self.path, &self.connection));
    }

    /// Gives `read` every batch, or those of one rule, the oldest first. It returns `None` for one that it cannot read.
    pub(crate) fn each_batch(
        &self,
        rule: Option<&str>,
        mut read: impl FnMut(&Batch) -> Option<()>,
    ) -> Result<(), Cause> {
        let query = "SELECT rule, skew, keys, checksum FROM batches WHERE ?1 IS NULL OR rule IN (?1, ?1 || ?2) ORDER BY id";
        let mut query = self.connection.prepare(query)?;
        let mut rows = query.query(params![rule, PIECES])?;
        while let Some(row) = rows.next()? {
            let batch = Batch { rule: row.get(0)?, skew: row.get(1)?, keys: row.get(2)? };
            let is_whole = batch.checksum(self.secret) == row.get::<_, i64>(3)?;
            if !is_whole || read(&batch).is_none() {
                return Err(Cause::Damaged);
            }
        }
        Ok(())
    }

    /// The identities of the rules that have batches.
    pub(crate) fn rules(&self) -> rusqlite::Result<Vec<String>> {
        let query = "SELECT DISTINCT rtrim(rule, ?) FROM batches";
        self.connection.prepare(query)?.query_map([PIECES], |row| row.get(0))?.collect()
    }

    /// Does all of `work` or none, and returns once it is on the disk.
    pub(crate) fn write<T>(
        &mut self,
        work: impl FnOnce(&Transaction<'_>) -> Result<T, Cause>,
    ) -> Result<T, Cause> {
        self.ensure_own_file()?;
        let transaction =
            self.connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
        let result = work(&transaction)?;
        transaction.commit()?;
        // What a reader or a full disk keeps in the log moves with a later write.
        self.connection.busy_timeout(Duration::ZERO)?;
        drop(self.connection.execute_batch("PRAGMA wal_checkpoint(TRUNCATE)"));
        self.connection.busy_timeout(BUSY_TIMEOUT)?;
        if let Some(seen) = &mut self.last_seen {
            seen.note_own_write(&self.path, &self.connection);
        }
        Ok(result)
    }

    pub(crate) fn records(&self, list: &str) -> rusqlite::Result<Vec<Record>> {
        let query = "SELECT id, value, expires FROM records WHERE list = ?";
        self.connection.prepare(query)?.query_map([list], record)?.collect()
    }

    /// Changes whenever another process has written to the file.
    pub(crate) fn outside_version(&self) -> rusqlite::Result<(u64, i64)> {
        Ok((
            self.moves,
            self.connection.pragma_query_value(None, "data_version", |row| row.get(0))?,
        ))
    }

    /// Writes all of `batches` and `records` or none. With any records, those that have expired by `now` go.
    pub(crate) fn append(
        &mut self,
        batches: &[Batch],
        records: &[(&str, Record)],
        now: Micros,
    ) -> Result<(), Cause> {
        let secret = self.secret;
        self.write(|transaction| {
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
                let values = params![batch.rule, batch.skew, batch.keys, batch.checksum(secret)];
                transaction.execute(
                    "INSERT INTO batches (rule, skew, keys, checksum) VALUES (?, ?, ?, ?)",
                    values,
                )?;
            }
            Ok(())
        })
    }

    /// Deletes a few of the oldest batches, up to the id `last`. Returns whether there were any.
    pub(crate) fn delete_some(&mut self, last: i64) -> Result<bool, Cause> {
        let oldest = "DELETE FROM batches WHERE id IN (SELECT id FROM batches WHERE id <= ? ORDER BY id LIMIT 64)";
        self.write(|transaction| Ok(transaction.execute(oldest, [last])? > 0))
    }
}

fn connect(path: &Path) -> rusqlite::Result<Connection> {
    Connection::open_with_flags(
        path,
        OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX,
    )
}

fn page_count(connection: &Connection) -> rusqlite::Result<i64> {
    connection.pragma_query_value(None, "page_count", |row| row.get(0))
}

/// Release 0.2 created the file in place, so a crash could leave half of it and a journal. Reading rolls that back.
fn is_unfinished(path: &Path) -> bool {
    let length = || path.metadata().map_or(0, |file| file.len());
    let has_journal = beside(path, "-journal").exists();
    has_journal
        && length() > 0
        && connect(path).and_then(|file| page_count(&file)).is_ok()
        && length() == 0
}

fn is_busy(path: &Path) -> bool {
    let read = connect(path)
        .and_then(|file| file.busy_timeout(BUSY_TIMEOUT / 5).and_then(|()| page_count(&file)));
    read.is_err_and(|error| error.sqlite_error_code() == Some(ErrorCode::DatabaseBusy))
}

pub(crate) fn last_batch(connection: &Connection) -> rusqlite::Result<i64> {
    connection.query_one("SELECT coalesce(max(id), 0) FROM batches", [], |row| row.get(0))
}

pub(crate) fn secret(connection: &Connection) -> rusqlite::Result<[u64; 2]> {
    let words: [i64; 2] = connection
        .query_one("SELECT low, high FROM secret", [], |row| Ok([row.get(0)?, row.get(1)?]))?;
    Ok(words.map(|word| word as u64))
}

pub(crate) fn record(row: &rusqlite::Row<'_>) -> rusqlite::Result<Record> {
    Ok(Record {
        id: row.get(0)?,
        value: row.get(1)?,
        expires: Micros(row.get::<_, i64>(2)? as u64),
    })
}

/// An empty store, to be published as `path`.
pub(crate) fn new_store(path: &Path, secret: [u64; 2]) -> Result<Draft, Cause> {
    let [low, high] = secret.map(|word| word as i64);
    let tables = format!(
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
    );
    Draft::new(path, |file| file.execute_batch(&tables))
}
