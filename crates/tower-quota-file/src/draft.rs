//! A new store file or a backup. It gets its name only once it is whole and on the disk.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use rusqlite::Connection;
use rusqlite::backup::{Backup, StepResult};
use tower_quota_core::internal::random;

use crate::error::Cause;
use crate::locks::open_owner_only;
use crate::path::beside;

/// Dropping it removes it.
pub(crate) struct Draft(PathBuf);

impl Draft {
    /// Has `fill` write a file in the folder of `path`, which only its owner can read.
    pub(crate) fn new(
        path: &Path,
        fill: impl FnOnce(&mut Connection) -> rusqlite::Result<()>,
    ) -> Result<Self, Cause> {
        let draft = Self(beside(path, &format!(".draft-{:08x}", random() as u32)));
        let file = open_owner_only(&draft.0)?;
        let mut connection = Connection::open(&draft.0)?;
        connection.execute_batch("PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF")?;
        fill(&mut connection)?;
        // A copy has taken over its source's mode, in which even a reader makes files beside it.
        connection.execute_batch("PRAGMA journal_mode = DELETE")?;
        connection.close().map_err(|(_, error)| error)?;
        file.sync_all()?;
        Ok(draft)
    }

    /// All that `source` has, as of one moment.
    pub(crate) fn copy_of(source: &Connection, path: &Path) -> Result<Self, Cause> {
        Self::new(path, |copy| match Backup::new(source, copy)?.step(-1)? {
            StepResult::Done => Ok(()),
            _ => Err(rusqlite::Error::SqliteFailure(
                rusqlite::ffi::Error::new(rusqlite::ffi::SQLITE_BUSY),
                None,
            )),
        })
    }

    pub(crate) fn path(&self) -> &Path {
        &self.0
    }

    /// Gives it the name `path`. What SQLite has left beside an earlier file of that name would damage this one.
    pub(crate) fn publish(self, path: &Path) -> Result<(), Cause> {
        for suffix in ["-journal", "-wal", "-shm"] {
            drop(fs::remove_file(beside(path, suffix)));
        }
        fs::rename(&self.0, path)?;
        // Not every system can sync a folder.
        if let Some(Ok(folder)) = path.parent().map(File::open) {
            drop(folder.sync_all());
        }
        Ok(())
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        drop(fs::remove_file(&self.0));
    }
}
