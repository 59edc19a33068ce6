//! The commands for one caller on running servers, and the list of the orders that they have left.

use std::path::PathBuf;
use std::time::Duration;

use tower_quota::{Caller, Limiter, Policy};
use tower_quota_core::parse_duration;
use tower_quota_describe as describe;

use crate::caller::{Arguments, Who, allowance, plan_options};
use crate::live::Live;
use crate::sentences::{self, NEVER_SEEN, NO_ORDERS, SERVERS_FOLLOW, STANDING_IN_MEMORY};
use crate::{Error, Output, switches};

#[derive(clap::Args)]
pub(crate) struct Grant {
    #[command(flatten)]
    pub(crate) caller: Arguments,
    /// How many units, such as 5000 or 5k, or 1GB under `count_bytes`
    #[arg(long, value_name = "N", required_unless_present = "revoke")]
    pub(crate) amount: Option<String>,
    /// Take back the caller's grants instead
    #[arg(long, conflicts_with = "amount")]
    revoke: bool,
    #[command(flatten)]
    pub(crate) note: Note,
}

#[derive(clap::Args)]
pub(crate) struct Override {
    #[command(flatten)]
    pub(crate) who: Who,
    /// Such as 20/month, unlimited or blocked
    #[arg(long, required_unless_present = "lift")]
    pub(crate) limit: Option<String>,
    /// How long it lasts, such as 1h; by default until it is lifted
    #[arg(long = "for", value_name = "SPAN", value_parser = parse_duration)]
    pub(crate) span: Option<Duration>,
    /// End the caller's override instead
    #[arg(long, conflicts_with_all = ["limit", "span"])]
    lift: bool,
    #[command(flatten)]
    pub(crate) note: Note,
}

#[derive(clap::Args)]
pub(crate) struct Ban {
    #[command(flatten)]
    pub(crate) caller: Arguments,
    #[command(flatten)]
    pub(crate) reach: Reach,
    /// How long it lasts, such as 1h; by default until `unban`
    #[arg(long = "for", value_name = "SPAN", value_parser = parse_duration)]
    pub(crate) span: Option<Duration>,
    #[command(flatten)]
    pub(crate) note: Note,
}

#[derive(clap::Args)]
pub(crate) struct Unban {
    #[command(flatten)]
    pub(crate) caller: Arguments,
    #[command(flatten)]
    pub(crate) reach: Reach,
}

#[derive(clap::Args)]
pub(crate) struct Reach {
    /// For every request. In place of the policy, give one NAME=VALUE, such as tenant=acme or ip=192.0.2.0/24
    #[arg(long, conflicts_with_all = ["values", "anonymous", "plan", "no_plan", "billing_day", "start_date", "limit"])]
    pub(crate) everywhere: bool,
}

#[derive(clap::Args)]
pub(crate) struct Note {
    /// Why it is given, in up to 500 characters, which `list` shows
    #[arg(long = "note", value_name = "TEXT", default_value = "", hide_default_value = true)]
    pub(crate) text: String,
}

#[derive(clap::Args)]
pub(crate) struct List {
    /// The policy file, with its `store.file` or [store.redis]
    file: PathBuf,
    /// Only those that concern this policy
    pub(crate) policy: Option<String>,
    /// Print JSON
    #[arg(long)]
    pub(crate) json: bool,
}

/// What a command has to know before it starts.
#[derive(PartialEq)]
enum Needs {
    Nothing,
    Spending,
    SpendingAndPlan,
}

pub(crate) fn status(Arguments { who, limit }: &Arguments) -> Result<Output, Error> {
    act(who, limit.as_deref(), &Needs::SpendingAndPlan, async |_, _, _| Ok(""))
}

pub(crate) fn reset(Arguments { who, limit }: &Arguments) -> Result<Output, Error> {
    act(who, limit.as_deref(), &Needs::Spending, async |limiter, policy, caller| {
        limiter.reset(&who.policy, caller).await?;
        Ok(match policy.is_metered() {
            true => "This caller's spending is forgotten by the limit, and stays in the ledger.",
            false => "This caller's spending is forgotten.",
        })
    })
}

pub(crate) fn grant(
    Grant { caller: Arguments { who, limit }, amount, note, .. }: &Grant,
) -> Result<Output, Error> {
    act(who, limit.as_deref(), &Needs::Nothing, async |limiter, policy, caller| {
        let Some(text) = amount else {
            let had = limiter.revoke_grants(&who.policy, caller).await?;
            return Ok(if had {
                "The grants are taken back."
            } else {
                "This caller had no grant."
            });
        };
        let amount = policy.read_count(text).map_err(|why| format!("--amount {text:?}: {why}"))?;
        limiter.noted(&note.text).grant(&who.policy, caller, amount).await?;
        Ok("Granted.")
    })
}

pub(crate) fn set_override(
    Override { who, limit, span, note, .. }: &Override,
) -> Result<Output, Error> {
    act(who, None, &Needs::Nothing, async |limiter, policy, caller| {
        let Some(text) = limit else {
            let had = limiter.lift_override(&who.policy, caller).await?;
            return Ok(if had {
                "The override is lifted."
            } else {
                "This caller had no override."
            });
        };
        limiter
            .noted(&note.text)
            .set_override(&who.policy, caller, allowance(policy, text)?, *span)
            .await?;
        Ok("Overridden.")
    })
}

pub(crate) fn ban(
    Ban { caller: Arguments { who, limit }, reach, span, note }: &Ban,
) -> Result<Output, Error> {
    if reach.everywhere {
        return switches::ban_everywhere(who, *span, note);
    }
    act(who, limit.as_deref(), &Needs::Nothing, async |limiter, _, caller| {
        limiter.noted(&note.text).ban(&who.policy, caller, *span).await?;
        Ok("Banned.")
    })
}

pub(crate) fn unblock(Arguments { who, limit }: &Arguments) -> Result<Output, Error> {
    act(who, limit.as_deref(), &Needs::Spending, async |limiter, _, caller| {
        let was_blocked = limiter.unblock(&who.policy, caller).await?;
        Ok(if was_blocked { "The block is lifted." } else { "This caller had no block." })
    })
}

pub(crate) fn unban(
    Unban { caller: Arguments { who, limit }, reach }: &Unban,
) -> Result<Output, Error> {
    if reach.everywhere {
        return switches::unban_everywhere(who);
    }
    act(who, limit.as_deref(), &Needs::Nothing, async |limiter, _, caller| {
        let had = limiter.unban(&who.policy, caller).await?;
        Ok(if had { "The ban is lifted." } else { "This caller had no ban." })
    })
}

/// Runs `action`, which says what it has done, and prints the standing that results.
fn act(
    who: &Who,
    own_limit: Option<&str>,
    needs: &Needs,
    action: impl AsyncFnOnce(&Limiter, &Policy, Caller) -> Result<&'static str, Error>,
) -> Result<Output, Error> {
    let live = Live::open(&who.file, Some(&who.policy))?;
    let policy = live.policy(&who.policy)?;
    let caller = who.caller(&live, policy, own_limit)?;
    if *needs != Needs::Nothing {
        live.require_spending_visible(policy)?;
    }
    let done = live.runtime.block_on(action(&live.limiter, policy, caller.clone()))?;
    let usage = live.runtime.block_on(live.limiter.usage(&who.policy, caller));
    let mut usage = usage.map_err(|error| {
        if done.is_empty() {
            error.to_string()
        } else {
            format!("{done} But its standing cannot be read: {error}")
        }
    })?;
    if usage.allowance.is_none() && *needs == Needs::SpendingAndPlan {
        return Err(format!(
            "the policy has not recorded this caller's plan; {}",
            plan_options(policy)
        )
        .into());
    }
    live.hide_unread(&mut usage);
    if who.json {
        return Ok(format!("{:#}\n", live.usage_json(&usage)).into());
    }
    let is_hidden = live.is_hidden(&usage);
    let standing = match is_hidden {
        true => STANDING_IN_MEMORY.to_owned(),
        false => describe::usage(policy, &usage, &plan_options(policy)),
    };
    // After a reset, the store has nothing on a caller whom it knew.
    let doubt = match usage.is_seen || is_hidden || *needs == Needs::Spending {
        true => "",
        false => NEVER_SEEN,
    };
    Ok(Output::from(match done {
        "" => standing + doubt,
        done => format!("{done} {SERVERS_FOLLOW}\n{standing}{doubt}"),
    }))
}

pub(crate) fn list(arguments: &List) -> Result<Output, Error> {
    let live = Live::open(&arguments.file, arguments.policy.as_deref())?;
    let mut orders = live.runtime.block_on(live.limiter.orders())?;
    orders.retain(|order| sentences::is_listed(&order.policy, arguments.policy.as_deref()));
    Ok(Output::from(if arguments.json {
        format!("{:#}\n", orders.iter().map(describe::order_json).collect::<serde_json::Value>())
    } else if orders.is_empty() {
        NO_ORDERS.to_owned()
    } else {
        orders.iter().map(|order| live.order_line(order)).collect()
    }))
}
