use std::path::{Path, PathBuf};

use rusqlite::ErrorCode;

/// Why a store file cannot be opened or copied. The file is left as it was.
#[derive(Debug, thiserror::Error)]
#[error("cannot {action} {path:?}: {cause}")]
pub struct FileError {
    action: &'static str,
    path: PathBuf,
    cause: Cause,
}

impl FileError {
    pub(crate) fn opening(path: &Path, cause: Cause) -> Self {
        Self { action: "open the store file", path: path.to_owned(), cause }
    }

    pub(crate) fn copying_to(path: &Path, cause: Cause) -> Self {
        Self { action: "write the backup", path: path.to_owned(), cause }
    }
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum Cause {
    #[error("another server is using it; stop that one first, or give each its own file")]
    InUse,
    #[error(
        "it is not a tower-quota store, or its start is damaged; choose another path, or restore it from a backup"
    )]
    Foreign,
    #[error("it is damaged; restore it from a backup, or move it away to start afresh")]
    Damaged,
    #[error(
        "it has format {0}, from a newer tower-quota; upgrade, or move it away to start afresh"
    )]
    Newer(i32),
    #[error("it does not exist; only a server creates it")]
    Absent,
    #[error(
        "it is empty, so its spending may have been lost; restore it from a backup, or delete it to start afresh"
    )]
    Empty,
    #[error(
        "a server has it open under another name, through a hard link or a mount of the file alone; use that name, or mount its folder"
    )]
    OtherName,
    #[error(
        "it was replaced while its server ran, and that server now saves beside it; restart the server"
    )]
    Replaced,
    #[error("that is the store file itself")]
    SameFile,
    #[error("a file that is no backup of this store is there; choose another path, or delete it")]
    InTheWay,
    #[error("this user may not write to it")]
    ReadOnly,
    #[error("{0}")]
    Io(#[from] std::io::Error),
    #[error("{0}")]
    Sqlite(rusqlite::Error),
}

impl From<rusqlite::Error> for Cause {
    fn from(error: rusqlite::Error) -> Self {
        match error.sqlite_error_code() {
            Some(ErrorCode::NotADatabase) => Self::Foreign,
            Some(ErrorCode::ReadOnly) => Self::ReadOnly,
            // With no code, a row does not have the shape that was written.
            Some(ErrorCode::DatabaseCorrupt) | None => Self::Damaged,
            Some(_) => Self::Sqlite(error),
        }
    }
}
