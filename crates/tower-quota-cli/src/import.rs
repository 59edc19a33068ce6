//! `import`: the last step of a deploy in which release 0.2 ran beside this one, or after it in a rollback.

use std::path::PathBuf;

use tower_quota::{Limiter, Policy};

use crate::live::Live;
use crate::text::counted;
use crate::{Error, Output, load};

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// The policy file, with its Redis or store file
    file: PathBuf,
}

pub(crate) fn run(arguments: &Arguments) -> Result<Output, Error> {
    let mut live = Live::open(&arguments.file, None)?;
    if live.settings.redis.is_none() {
        // Only the process that holds a store file writes to its ledger.
        let policies = load::with_stated_claims(live.settings.clone()).build();
        live.limiter = Limiter::new(policies.map_err(|error| {
            format!("{error}\nWith a store file, run `import` while the server is stopped.")
        })?);
    }
    let mut text = String::new();
    // Beside Redis, a local policy has a counter in each instance, and only one could be read here.
    let is_shared = |policy: &Policy| !policy.local || live.settings.redis.is_none();
    for policy in live.settings.policies.iter().filter(|one| one.is_metered() && is_shared(one)) {
        let units = live.runtime.block_on(live.limiter.import_usage(&policy.name))?;
        text += &format!("{}: {} added to the ledger.\n", policy.name, counted(units, "unit"));
    }
    if text.is_empty() {
        text += "No policy that the store counts has `meter`.\n";
    }
    Ok(text.into())
}
