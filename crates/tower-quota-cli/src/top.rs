//! `top`: the callers who spend most, and those who are refused most.

use std::cmp::Reverse;
use std::path::PathBuf;

use tower_quota::Usage;
use tower_quota_describe::{short_limit, words};

use crate::live::Live;
use crate::text::{counted, number, printable, table};
use crate::{Error, Output};

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// The policy file, with its `store.file` or [store.redis]
    file: PathBuf,
    /// A policy with `label` or `meter`
    pub(crate) policy: String,
    /// How many callers each list shows
    #[arg(short = 'n', long, default_value_t = 10)]
    pub(crate) count: usize,
}

fn used(usage: &Usage) -> u64 {
    usage.standing.as_ref().map_or(0, |standing| standing.used)
}

fn refusals(usage: &Usage) -> u64 {
    usage.refusals.unwrap_or(0)
}

pub(crate) fn run(arguments: &Arguments) -> Result<Output, Error> {
    let live = Live::open(&arguments.file, Some(&arguments.policy))?;
    let policy = live.policy(&arguments.policy)?;
    live.require_spending_visible(policy)?;
    let figures: [fn(&Usage) -> u64; 2] = [used, refusals];
    let (mut lists, mut callers) = ([Vec::<Usage>::new(), Vec::new()], 0);
    live.each_page(
        async |cursor| live.limiter.usage_page(&policy.name, cursor).await,
        |rows| {
            callers += rows.len() as u64;
            for (list, figure) in lists.iter_mut().zip(figures) {
                let mut best: Vec<_> =
                    list.iter().chain(&rows).filter(|usage| figure(usage) > 0).collect();
                best.sort_unstable_by_key(|&usage| (Reverse(figure(usage)), &usage.caller));
                *list = best.into_iter().take(arguments.count).cloned().collect();
            }
            Ok(())
        },
    )?;
    let row = |usage: &Usage| {
        let limit = usage.allowance.map(|limit| short_limit(policy, limit)).unwrap_or_default();
        vec![
            printable(&usage.caller.to_string()),
            words::quantity(policy, used(usage)),
            limit,
            number(refusals(usage)),
        ]
    };
    let mut text = format!("{} has {}.\n", policy.name, counted(callers, "caller"));
    for (heading, list) in ["Spends most", "Refused most"].into_iter().zip(&lists) {
        let mut rows = vec![[heading, "Used", "Limit", "Refused"].map(str::to_owned).to_vec()];
        rows.extend(list.iter().map(row));
        if rows.len() > 1 {
            text += &format!("\n{}", table(&rows));
        }
    }
    Ok(text.into())
}
