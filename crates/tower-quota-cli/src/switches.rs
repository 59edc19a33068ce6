//! The orders for an incident: a policy's mode, and bans everywhere.

use std::path::PathBuf;
use std::time::Duration;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use tower_quota::{Mode, Order};
use tower_quota_core::parse_duration;

use crate::caller::Who;
use crate::live::Live;
use crate::sentences::{self, SERVERS_FOLLOW};
use crate::support::Note;
use crate::{Error, Output};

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
                format!("Switched. {SERVERS_FOLLOW}\n")
            }
            None if !lift => String::new(),
            None if limiter.lift_mode(policy).await? => {
                format!("The switch is lifted. {SERVERS_FOLLOW}\n")
            }
            None => "This policy had no switch.\n".to_owned(),
        };
        let now = match settings.find(policy) {
            // A switch can outlive its policy.
            None if *lift => String::new(),
            _ => sentences::mode(limiter.mode(policy).await?.name()),
        };
        Ok((done + &now).into())
    })
}

/// With `--everywhere`, the argument in the place of the policy is the value to ban.
pub(crate) fn ban_everywhere(
    who: &Who,
    span: Option<Duration>,
    note: &Note,
) -> Result<Output, Error> {
    let Live { limiter, runtime, .. } = &Live::open(&who.file, None)?;
    runtime.block_on(limiter.noted(&note.text).ban_everywhere(&who.policy, span))?;
    Ok(sentences::banned_everywhere(who.json).into())
}

pub(crate) fn unban_everywhere(who: &Who) -> Result<Output, Error> {
    let live = Live::open(&who.file, None)?;
    let was_lifted = live.runtime.block_on(live.limiter.unban_everywhere(&who.policy))?;
    // This fails for a range, which has no standing to show.
    let standings = live.runtime.block_on(live.limiter.why(&[&who.policy])).unwrap_or_default();
    let orders = standings.first().into_iter().flat_map(|usage| &usage.orders);
    let left = orders.filter(|order| order.policy == Order::EVERYWHERE);
    let left: Vec<_> = left.map(|order| live.order_line(order)).collect();
    Ok(sentences::unbanned_everywhere(who.json, was_lifted, &left).into())
}
