//! `import`: the last step of a deploy in which release 0.2 ran beside this one.

use std::path::PathBuf;

use crate::live::Live;
use crate::text::counted;
use crate::{Error, Output};

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// The policy file, with its [store.redis]
    file: PathBuf,
}

pub(crate) fn run(arguments: &Arguments) -> Result<Output, Error> {
    let live = Live::open(&arguments.file, None)?;
    if live.settings.redis.is_none() {
        let text = "Only one server uses a store file, and it imports all by itself.\n";
        return Ok(text.to_owned().into());
    }
    let mut text = String::new();
    for policy in
        live.settings.policies.iter().filter(|policy| policy.is_metered() && !policy.local)
    {
        let units = live.runtime.block_on(live.limiter.import_usage(&policy.name))?;
        text += &format!("{}: {} added to the ledger.\n", policy.name, counted(units, "unit"));
    }
    if text.is_empty() {
        text += "No policy that Redis counts has `meter`.\n";
    }
    Ok(text.into())
}
