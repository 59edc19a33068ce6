//! Keeping a second server from a file. The system lets go of these locks when the process ends, however it ends.

use std::fs::{File, OpenOptions, TryLockError};
use std::io;
use std::path::Path;
use std::time::Duration;

use crate::error::Cause;
use crate::path::beside;

/// A server that is exiting gets two seconds to let go of the file.
const TRIES: u32 = 100;
const PAUSE: Duration = Duration::from_millis(20);
/// Elsewhere, a lock on the file itself would get in the way of SQLite's.
const CAN_LOCK_CONTENT: bool = cfg!(target_os = "linux");

pub(crate) fn open_owner_only(path: &Path) -> io::Result<File> {
    let mut options = OpenOptions::new();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    options.write(true).create(true).truncate(false).open(path)
}

/// Locks the name, which need not have a file yet.
pub(crate) fn lock_name(path: &Path) -> Result<File, Cause> {
    let lock = wait_for(open_owner_only(&beside(path, ".lock"))?)?;
    lock.set_len(0)?;
    Ok(lock)
}

/// Locks the file under all its names, such as hard links and mounts. Closing it also lets go of the locks that
/// SQLite has in this process, so drop it after the connection.
pub(crate) fn lock_content(path: &Path) -> Result<Option<File>, Cause> {
    CAN_LOCK_CONTENT.then(|| wait_for(File::open(path)?)).transpose()
}

/// Whether a server has the file under this name.
pub(crate) fn is_name_locked(path: &Path) -> bool {
    is_locked(&beside(path, ".lock"))
}

/// Whether a server has it under another, where SQLite keeps a log that cannot be seen from this one.
pub(crate) fn is_locked_under_another_name(path: &Path) -> bool {
    // The name is tried again, in case a server has just started.
    CAN_LOCK_CONTENT && !is_name_locked(path) && is_locked(path) && !is_name_locked(path)
}

/// Notes in the lock of a name that its server has gone on in another file.
pub(crate) fn mark_as_left(lock: &File) -> io::Result<()> {
    lock.set_len(1)
}

pub(crate) fn is_left_by_its_server(path: &Path) -> bool {
    beside(path, ".lock").metadata().is_ok_and(|lock| lock.len() > 0) && is_name_locked(path)
}

fn is_locked(path: &Path) -> bool {
    File::open(path)
        .is_ok_and(|file| matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock)))
}

fn wait_for(file: File) -> Result<File, Cause> {
    for _ in 0..TRIES {
        match file.try_lock() {
            Ok(()) => return Ok(file),
            Err(TryLockError::WouldBlock) => std::thread::sleep(PAUSE),
            Err(TryLockError::Error(error)) => return Err(error.into()),
        }
    }
    Err(Cause::InUse)
}
