//! Noticing that the store file has been deleted or replaced while its server runs, and saving what it had.

use std::fs::{self, Metadata};
use std::io::{self, Read, Seek};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use rusqlite::Connection;

use crate::database::{Database, new_store, secret};
use crate::draft::Draft;
use crate::error::Cause;
use crate::locks::{beside, is_name_locked, lock_name, mark_as_left};

/// What a file is, whatever its name.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Inode(u64, u64);

impl Inode {
    /// `None` on Windows, where an open file cannot be deleted or replaced.
    pub(crate) fn of(file: &Metadata) -> Option<Self> {
        #[cfg(unix)]
        return Some(Self(
            std::os::unix::fs::MetadataExt::dev(file),
            std::os::unix::fs::MetadataExt::ino(file),
        ));
        #[cfg(not(unix))]
        return None;
    }

    pub(crate) fn at(path: &Path) -> Option<Self> {
        Self::of(&path.metadata().ok()?)
    }
}

/// One name for the file, whatever symbolic links lead to it, even if it is not there yet.
pub(crate) fn real_path(path: &Path) -> io::Result<PathBuf> {
    match path.canonicalize() {
        Err(absent) if absent.kind() == io::ErrorKind::NotFound => {
            let path = std::path::absolute(path)?;
            let Some((folder, name)) = path.parent().zip(path.file_name()) else {
                return Err(absent);
            };
            match path.read_link() {
                Ok(target) => real_path(&folder.join(target)),
                Err(_) => Ok(folder.canonicalize()?.join(name)),
            }
        }
        found => found,
    }
}

/// The file as the server last left it.
#[derive(Default)]
pub(crate) struct LastSeen {
    pub(crate) file: Option<Inode>,
    log: Option<Inode>,
    written: Option<(u64, SystemTime)>,
    last_batch: i64,
}

impl LastSeen {
    pub(crate) fn of(path: &Path, connection: &Connection) -> Self {
        // This read makes the log, if there is none yet.
        let last_batch = last_batch(connection).unwrap_or(0);
        Self {
            file: Inode::at(path),
            log: Inode::at(&beside(path, "-wal")),
            written: written(path),
            last_batch,
        }
    }

    /// The file may be another by now, which the next check has to find.
    pub(crate) fn note_own_write(&mut self, path: &Path, connection: &Connection) {
        (self.written, self.last_batch) = (written(path), last_batch(connection).unwrap_or(0));
    }
}

fn written(path: &Path) -> Option<(u64, SystemTime)> {
    let file = path.metadata().ok()?;
    Some((file.len(), file.modified().ok()?))
}

pub(crate) fn last_batch(connection: &Connection) -> rusqlite::Result<i64> {
    connection.query_one("SELECT coalesce(max(id), 0) FROM batches", [], |row| row.get(0))
}

impl Database {
    /// Call it before each write. A file that was deleted is written again. One that was replaced is left alone, and
    /// this server goes on in a file beside it.
    pub(crate) fn keep_place(&mut self) -> Result<(), Cause> {
        let Some(seen) = &self.last_seen else { return Ok(()) };
        let (is_there, is_same) = (self.path.try_exists()?, Inode::at(&self.path) == seen.file);
        let is_written = is_there && is_same && written(&self.path) != seen.written;
        let is_overwritten = is_written && !self.holds_own_content(seen);
        // Tools reach the server through its log. They cannot if that was deleted, or if the file no longer names it.
        let has_lost_log = seen.log.is_some()
            && (Inode::at(&beside(&self.path, "-wal")) != seen.log
                || is_written && !self.names_its_log());
        let is_replaced = is_there && (!is_same || is_overwritten);
        if is_there && !is_replaced && !has_lost_log {
            return Ok(());
        }
        let (old, old_log) = (self.path.clone(), seen.log);
        let seconds = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        let path =
            if is_replaced { beside(&old, &format!(".replaced-{seconds}")) } else { old.clone() };
        fs::create_dir_all(path.parent().unwrap_or(&path))?;
        let lock = match is_replaced || !is_name_locked(&path) {
            true => Some(lock_name(&path)?),
            false => None,
        };
        let draft = match is_overwritten {
            true => new_store(&path, self.secret)?,
            false => Draft::copy_of(&self.connection, &path)?,
        };
        draft.publish(&path)?;
        let mut moved = Self::serve_locked(&path)?;
        moved.start_logging_ahead();
        for lock in self.name_locks.iter().filter(|_| is_replaced) {
            drop(mark_as_left(lock));
        }
        moved.name_locks = std::mem::take(&mut self.name_locks).into_iter().chain(lock).collect();
        (moved.moves, moved.lacks_state) = (self.moves + 1, self.lacks_state || is_overwritten);
        *self = moved;
        if !is_replaced {
            tracing::warn!(target: "tower_quota", file = ?path, "the store file or its log was deleted, so it has been written again");
            return Ok(());
        }
        // SQLite would take the old file's log for the replacement's.
        if old_log.is_some() && Inode::at(&beside(&old, "-wal")) == old_log {
            for suffix in ["-wal", "-shm"] {
                drop(fs::remove_file(beside(&old, suffix)));
            }
        }
        let ledger = if is_overwritten { ", though with no usage from before now" } else { "" };
        tracing::error!(
            target: "tower_quota",
            file = ?old,
            saved_in = ?path,
            "the store file was replaced while in use; the replacement is left alone and the next start reads it, and this \
             server saves beside it{ledger}"
        );
        Ok(())
    }

    /// Whether the file's header has write-ahead mode, which that of a backup has not. Opening the file again and
    /// closing it would let go of SQLite's locks.
    fn names_its_log(&self) -> bool {
        let (Some(mut file), mut header) = (self.content_lock.as_ref(), [0; 19]) else {
            return true;
        };
        file.rewind().and_then(|()| file.read_exact(&mut header)).is_err() || header[18] == 2
    }

    /// Another program has written to the file. That may be a tool, or a copy over all of it.
    fn holds_own_content(&self, seen: &LastSeen) -> bool {
        let read = || {
            self.connection.execute_batch("PRAGMA shrink_memory")?;
            Ok::<_, rusqlite::Error>((secret(&self.connection)?, last_batch(&self.connection)?))
        };
        read().is_ok_and(|found| found == (self.secret, seen.last_batch))
    }
}
