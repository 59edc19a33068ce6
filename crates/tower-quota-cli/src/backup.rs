//! `backup`: a copy of the store file, made while its server runs.

use std::path::PathBuf;

use tower_quota::FileStore;

use crate::text::printable;
use crate::{Error, Output, load};

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// The policy file, with its `store.file`
    file: PathBuf,
    /// Where to write the copy. An earlier backup there is replaced
    copy: PathBuf,
}

pub(crate) fn run(Arguments { file, copy }: &Arguments) -> Result<Output, Error> {
    let settings = load::offline(file)?;
    let Some(path) = settings.file.path() else {
        let other =
            if settings.redis.is_some() { "; back Redis up with its own tools" } else { "" };
        return Err(format!("these policies have no `store.file`{other}").into());
    };
    FileStore::back_up(path, copy)?;
    let rest = if settings.redis.is_some() {
        " It has only the `local` policies; the rest is in Redis."
    } else {
        ""
    };
    Ok(format!("The store file is copied to {}.{rest}\n", printable(&copy.to_string_lossy()))
        .into())
}
