//! Telling which file a path leads to.

use std::fs::Metadata;
use std::io;
use std::path::{Path, PathBuf};

/// What a file is, whatever its name.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Inode(u64, u64);

impl Inode {
    /// `None` on Windows, where an open file cannot be deleted or replaced.
    fn of(file: &Metadata) -> Option<Self> {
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

/// The path of a file that goes with `path`.
pub(crate) fn beside(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}
