//! `why`: one caller's standing under every policy.

use std::path::PathBuf;

use tower_quota::Usage;
use tower_quota_describe as describe;

use crate::live::Live;
use crate::sentences::{self, Finding, STANDING_IN_MEMORY};
use crate::{Error, Output};

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// The policy file, with its `store.file` or [store.redis]
    file: PathBuf,
    /// What is known of the caller, such as tenant=acme ip=192.0.2.1 plan=pro
    #[arg(value_name = "NAME=VALUE", required = true)]
    pub(crate) values: Vec<String>,
    /// Print a list of what `status --json` prints
    #[arg(long)]
    pub(crate) json: bool,
}

pub(crate) fn run(arguments: &Arguments) -> Result<Output, Error> {
    let live = Live::open(&arguments.file, None)?;
    let mut all = live.runtime.block_on(live.limiter.why(&arguments.values))?;
    for usage in &mut all {
        live.hide_unread(usage);
    }
    if arguments.json {
        let json: serde_json::Value = all.iter().map(|usage| live.usage_json(usage)).collect();
        return Ok(format!("{json:#}\n").into());
    }
    let findings: Vec<_> = all.iter().map(|usage| finding(&live, usage)).collect();
    Ok(sentences::why(&findings).into())
}

fn finding(live: &Live, usage: &Usage) -> Finding {
    let is_hidden = live.is_hidden(usage);
    let orders: String =
        usage.orders.iter().map(|order| format!("In force: {}", live.order_line(order))).collect();
    Finding {
        policy: usage.policy.clone(),
        caller: usage.caller.to_string(),
        is_refused: usage.is_refused,
        is_plan_known: usage.allowance.is_some(),
        is_hidden,
        lines: match live.settings.find(&usage.policy) {
            Some(_) if is_hidden => format!("{STANDING_IN_MEMORY}{orders}"),
            Some(policy) => describe::usage(policy, usage, "give plan=NAME"),
            None => orders,
        },
    }
}
