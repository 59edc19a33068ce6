//! The orders for an incident: a policy's mode, and bans everywhere.

use std::path::PathBuf;
use std::time::Duration;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use serde_json::json;
use tower_quota::Mode;
use tower_quota_core::parse_duration;

use crate::caller::Who;
use crate::live::Live;
use crate::support::{Note, order_line};
use crate::{Error, Output};

const FOLLOW: &str = "Running servers follow within a second.";

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// The policy file, with its `store.file` or [store.redis]
    file: PathBuf,
    /// The policy's name
    pub(crate) policy: String,
    /// The mode to switch to. With none, the mode is only shown
    #[arg(value_parser = PossibleValuesParser::new(Mode::ALL.map(Mode::name)).map(|name| Mode::from_name(&name).unwrap_or_default()), ignore_case = true)]
    pub(crate) mode: Option<Mode>,
    /// How long it lasts, such as 1h; by default until it is lifted
    #[arg(long = "for", value_name = "SPAN", value_parser = parse_duration, requires = "mode")]
    pub(crate) span: Option<Duration>,
    /// Go back to the file's mode
    #[arg(long, conflicts_with = "mode")]
    pub(crate) lift: bool,
    #[command(flatten)]
    pub(crate) note: Note,
}

pub(crate) fn mode(
    Arguments { file, policy, mode, span, lift, note }: &Arguments,
) -> Result<Output, Error> {
    let Live { limiter, runtime, settings } = &Live::open(file, None)?;
    runtime.block_on(async {
        let done = match mode {
            Some(mode) => {
                limiter.noted(&note.text).set_mode(policy, *mode, *span).await?;
                format!("Switched. {FOLLOW}\n")
            }
            None if !lift => String::new(),
            None if limiter.lift_mode(policy).await? => format!("The switch is lifted. {FOLLOW}\n"),
            None => "This policy had no switch.\n".to_owned(),
        };
        let now = match settings.find(policy) {
            None if *lift => String::new(),
            _ => format!("The mode is {}.\n", limiter.mode(policy).await?.name()),
        };
        Ok((done + &now).into())
    })
}

/// The value stands where `who` has the policy.
pub(crate) fn ban_everywhere(
    who: &Who,
    span: Option<Duration>,
    note: &Note,
) -> Result<Output, Error> {
    let Live { limiter, runtime, .. } = &Live::open(&who.file, None)?;
    runtime.block_on(limiter.noted(&note.text).ban_everywhere(&who.policy, span))?;
    Ok(match who.json {
        true => format!("{:#}\n", json!({ "banned": true })),
        false => format!("Banned everywhere. {FOLLOW}\n"),
    }
    .into())
}

pub(crate) fn unban_everywhere(who: &Who) -> Result<Output, Error> {
    let Live { limiter, runtime, .. } = &Live::open(&who.file, None)?;
    let had_one = runtime.block_on(limiter.unban_everywhere(&who.policy))?;
    // An address may be in a banned range as well. A range has no standing to show.
    let standings = runtime.block_on(limiter.why(&[&who.policy])).unwrap_or_default();
    let orders = standings.first().into_iter().flat_map(|usage| &usage.orders);
    let left: Vec<_> =
        orders.filter(|order| order.policy == tower_quota::Order::EVERYWHERE).collect();
    if who.json {
        return Ok(
            format!("{:#}\n", json!({ "lifted": had_one, "banned": !left.is_empty() })).into()
        );
    }
    let mut text = match had_one {
        true => format!("The ban is lifted. {FOLLOW}\n"),
        false => "Exactly this had no ban everywhere.\n".to_owned(),
    };
    text.extend(left.into_iter().map(|order| format!("Still in force: {}", order_line(order))));
    Ok(text.into())
}
