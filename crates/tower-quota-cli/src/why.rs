//! `why`: one caller's standing under every policy.

use std::path::PathBuf;

use tower_quota::Usage;
use tower_quota_describe as describe;

use crate::live::Live;
use crate::support::order_line;
use crate::text::printable;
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
    let is_hidden = |usage: &Usage| {
        live.settings.find(&usage.policy).is_some_and(|policy| !live.sees_spending(policy))
    };
    for usage in all.iter_mut().filter(|usage| is_hidden(usage)) {
        (usage.standing, usage.refusals) = (None, None);
    }
    if arguments.json {
        let json = |usage: &Usage| {
            let mut json = describe::usage_json(usage);
            json["seen"] = (!is_hidden(usage)).then_some(usage.is_seen).into();
            json
        };
        return Ok(format!("{:#}\n", all.iter().map(json).collect::<serde_json::Value>()).into());
    }
    let mut text = match all.iter().any(|usage| usage.is_refused) {
        true => String::new(),
        false if all.is_empty() => {
            "These values give a key under no policy, or are a fingerprint that none has seen.\n"
                .to_owned()
        }
        false if all.iter().any(|usage| usage.allowance.is_none()) => {
            "Whether this caller is refused depends on its plan.\n\n".to_owned()
        }
        false if all.iter().any(is_hidden) => {
            "No policy that can be read from here refuses this caller now.\n\n".to_owned()
        }
        false => "No policy refuses this caller now.\n\n".to_owned(),
    };
    for usage in &all {
        let orders = || {
            usage
                .orders
                .iter()
                .map(|order| format!("In force: {}", order_line(order)))
                .collect::<String>()
        };
        let lines = match live.settings.find(&usage.policy) {
            Some(_) if is_hidden(usage) => {
                format!("Its standing is in each server's memory.\n{}", orders())
            }
            Some(policy) => describe::usage(policy, usage, "give plan=NAME"),
            None => orders(),
        };
        let verdict = if usage.is_refused { " refuses" } else { ":" };
        text += &(printable(&format!("{}{verdict} {}", usage.policy, usage.caller)) + "\n");
        text.extend(lines.lines().map(|line| format!("  {line}\n")));
    }
    Ok(text.into())
}
