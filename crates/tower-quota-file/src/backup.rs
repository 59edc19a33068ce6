//! Copying a store file that a server may be using.

use std::path::Path;

use tower_quota_core::State;

use crate::database::Database;
use crate::draft::Draft;
use crate::error::{Cause, FileError};
use crate::locks::{is_locked_under_another_name, is_name_locked};
use crate::path::{Inode, beside, real_path};
use crate::store::FileStore;

impl FileStore {
    /// Copies the store file at `path` as of one moment, without holding up its server. The copy can be read only by
    /// its owner, and is checked before it gets its name. It replaces an earlier backup of the same store, but no other file.
    pub fn back_up(path: impl AsRef<Path>, copy: impl AsRef<Path>) -> Result<(), FileError> {
        let (path, copy) = (path.as_ref(), copy.as_ref());
        let opening = |cause| FileError::opening(path, cause);
        let copying = |cause| FileError::copying_to(copy, cause);
        let source = Database::visit(path).map_err(opening)?;
        let copy = real_path(copy).map_err(|error| copying(error.into()))?;
        check_destination(&source, &copy).map_err(copying)?;
        let draft = Draft::copy_of(&source.connection, &copy).map_err(copying)?;
        drop(source);
        check(draft.path()).map_err(opening)?;
        draft.publish(&copy).map_err(copying)
    }
}

fn check_destination(source: &Database, copy: &Path) -> Result<(), Cause> {
    let path = &source.path;
    let is_part =
        ["", "-wal", "-shm", "-journal", ".lock"].iter().any(|suffix| copy == beside(path, suffix));
    if is_part || Inode::at(copy).is_some_and(|inode| Some(inode) == Inode::at(path)) {
        return Err(Cause::SameFile);
    }
    let Ok(there) = copy.metadata() else { return Ok(()) };
    if is_name_locked(copy) || is_locked_under_another_name(copy) {
        return Err(Cause::InUse);
    }
    // Every copy of a store has its secret.
    match Database::visit(copy) {
        Ok(earlier) if earlier.secret == source.secret => Ok(()),
        Err(Cause::Empty) if there.is_file() => Ok(()),
        _ => Err(Cause::InTheWay),
    }
}

/// A damaged store must not replace a good backup.
fn check(copy: &Path) -> Result<(), Cause> {
    let copy = Database::visit(copy)?;
    copy.check_structure()?;
    copy.each_batch(None, |batch| batch.each(|_, bytes| State::from_bytes(bytes).map(drop)))
}
