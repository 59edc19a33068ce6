//! Noticing that the store file has been deleted or replaced while its server runs, and saving what it had.

use std::fs;
use std::io::{Read, Seek};
use std::path::Path;
use std::time::SystemTime;

use rusqlite::Connection;

use crate::database::{Database, last_batch, new_store, secret};
use crate::draft::Draft;
use crate::error::Cause;
use crate::locks::{is_name_locked, lock_name, mark_as_left};
use crate::path::{Inode, beside};

/// The file as the server last left it.
pub(crate) struct LastSeen {
    file: Option<Inode>,
    log: Option<Inode>,
    /// Its length, and when it was modified.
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

    /// It leaves the inodes alone, so that the next check still notices a file that was replaced meanwhile.
    pub(crate) fn note_own_write(&mut self, path: &Path, connection: &Connection) {
        (self.written, self.last_batch) = (written(path), last_batch(connection).unwrap_or(0));
    }
}

fn written(path: &Path) -> Option<(u64, SystemTime)> {
    let file = path.metadata().ok()?;
    Some((file.len(), file.modified().ok()?))
}

/// What has happened to the file behind the server's back.
#[derive(Clone, Copy, PartialEq)]
enum Mishap {
    /// The file or its log is gone.
    Deleted,
    /// Another file has its name.
    Replaced,
    /// Another file was copied over its content.
    Overwritten,
}

impl Database {
    /// Call it before each write. A file that was deleted is written again. One that was replaced is left alone, and
    /// this server goes on in a file beside it.
    pub(crate) fn ensure_own_file(&mut self) -> Result<(), Cause> {
        let Some(seen) = &self.last_seen else { return Ok(()) };
        let Some(mishap) = self.find_mishap(seen)? else { return Ok(()) };
        let (old, old_log) = (self.path.clone(), seen.log);
        if mishap == Mishap::Deleted {
            self.move_to(&old, mishap)?;
            tracing::warn!(target: "tower_quota", file = ?old, "the store file or its log was deleted, so it has been written again");
            return Ok(());
        }
        let seconds = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        let path = beside(&old, &format!(".replaced-{seconds}"));
        self.move_to(&path, mishap)?;
        // SQLite would take the old file's log for the replacement's.
        if old_log.is_some() && Inode::at(&beside(&old, "-wal")) == old_log {
            for suffix in ["-wal", "-shm"] {
                drop(fs::remove_file(beside(&old, suffix)));
            }
        }
        let ledger = if mishap == Mishap::Overwritten {
            ", though with no usage from before now"
        } else {
            ""
        };
        tracing::error!(
            target: "tower_quota",
            file = ?old,
            saved_in = ?path,
            "the store file was replaced while in use; the replacement is left alone and the next start reads it, and this \
             server saves beside it{ledger}"
        );
        Ok(())
    }

    fn find_mishap(&self, seen: &LastSeen) -> Result<Option<Mishap>, Cause> {
        if !self.path.try_exists()? {
            return Ok(Some(Mishap::Deleted));
        }
        if Inode::at(&self.path) != seen.file {
            return Ok(Some(Mishap::Replaced));
        }
        let is_written = written(&self.path) != seen.written;
        if is_written && !self.holds_own_content(seen) {
            return Ok(Some(Mishap::Overwritten));
        }
        // Tools reach the server through its log. They cannot if that was deleted, or if the file no longer names it.
        let has_lost_log = seen.log.is_some()
            && (Inode::at(&beside(&self.path, "-wal")) != seen.log
                || is_written && !self.names_its_log());
        Ok(has_lost_log.then_some(Mishap::Deleted))
    }

    /// Goes on in a new file at `path`, with whatever the connection can still read of the old one.
    fn move_to(&mut self, path: &Path, mishap: Mishap) -> Result<(), Cause> {
        let (is_renamed, is_lost) = (mishap != Mishap::Deleted, mishap == Mishap::Overwritten);
        fs::create_dir_all(path.parent().unwrap_or(path))?;
        let lock = if is_renamed || !is_name_locked(path) { Some(lock_name(path)?) } else { None };
        let draft = if is_lost {
            new_store(path, self.secret)?
        } else {
            Draft::copy_of(&self.connection, path)?
        };
        draft.publish(path)?;
        let mut moved = Self::serve_locked(path)?;
        moved.enable_wal();
        if is_renamed {
            for lock in &self.name_locks {
                drop(mark_as_left(lock));
            }
        }
        moved.name_locks = std::mem::take(&mut self.name_locks);
        moved.name_locks.extend(lock);
        (moved.moves, moved.lacks_state) = (self.moves + 1, self.lacks_state || is_lost);
        *self = moved;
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
