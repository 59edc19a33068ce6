use std::path::PathBuf;

use crate::text::counted;
use crate::{Error, Output, load};

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// The policy file in force
    old: PathBuf,
    /// The one to replace it
    new: PathBuf,
}

pub(crate) fn run(arguments: &Arguments) -> Result<Output, Error> {
    let Arguments { old, new } = arguments;
    let changes =
        tower_quota_describe::changes(&load::offline(old)?, &load::in_place_of(old, new)?);
    let breaking = changes.iter().filter(|change| change.is_breaking).count();
    let lines = changes.iter().map(|change| {
        format!("{}: {}\n", if change.is_breaking { "breaking" } else { "    note" }, change.text)
    });
    let summary = match changes.len() as u64 {
        0 => "Nothing changes for clients.\n".to_owned(),
        all => format!("{} for clients, {breaking} breaking.\n", counted(all, "change")),
    };
    Ok(Output { text: lines.chain([summary]).collect(), passed: breaking == 0 })
}
