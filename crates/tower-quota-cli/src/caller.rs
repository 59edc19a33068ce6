//! The arguments that name one caller under one policy.

use std::path::PathBuf;

use tower_quota::{Allowance, Caller, Day, Policy};

use crate::Error;
use crate::live::Live;
use crate::text::list;

#[derive(clap::Args)]
pub(crate) struct Who {
    /// The policy file, with its `store.file` or [store.redis]
    pub(crate) file: PathBuf,
    /// The policy's name
    pub(crate) policy: String,
    /// A value for each part of the policy's key, in order or as NAME=VALUE; none for `global`
    pub(crate) values: Vec<String>,
    /// Treat each value that is an IP address as a caller who had no identity
    #[arg(long)]
    pub(crate) anonymous: bool,
    /// The caller's plan. Under a policy with `label` or `meter`, the default is the last one recorded
    #[arg(long)]
    pub(crate) plan: Option<String>,
    /// The caller has the policy's own limit
    #[arg(long, conflicts_with = "plan")]
    pub(crate) no_plan: bool,
    /// The day on which the caller's months begin, if the policy has not recorded it
    #[arg(long, value_name = "DAY", value_parser = clap::value_parser!(u8).range(1..=31))]
    pub(crate) billing_day: Option<u8>,
    /// The date from which its months, quarters and years count, such as 2026-03-15, if the policy has not recorded it
    #[arg(long, value_name = "DATE", conflicts_with = "billing_day")]
    pub(crate) start_date: Option<Day>,
    /// Print the standing as JSON
    #[arg(long)]
    pub(crate) json: bool,
}

#[derive(clap::Args)]
pub(crate) struct Arguments {
    #[command(flatten)]
    pub(crate) who: Who,
    /// The limit that the app gives this caller with `Identity::with_limit`; by default the last one recorded
    #[arg(long)]
    pub(crate) limit: Option<String>,
}

impl Who {
    pub(crate) fn caller(
        &self,
        live: &Live,
        policy: &Policy,
        own_limit: Option<&str>,
    ) -> Result<Caller, Error> {
        if let Some(plan) =
            self.plan.as_ref().filter(|plan| policy.allowance_of_plan(plan).is_none())
        {
            return Err(format!("the policy has no plan {plan:?}; {}", plan_options(policy)).into());
        }
        let mut caller =
            live.runtime.block_on(live.limiter.find_caller(&policy.name, &self.values))?;
        if self.anonymous {
            caller = caller.anonymous();
        }
        if let Some(plan) = self.chosen_plan() {
            caller = caller.plan(plan);
        }
        if let Some(day) = self.billing_day {
            caller = caller.billing_day(day);
        }
        if let Some(date) = self.start_date {
            caller = caller.start_date(date);
        }
        if let Some(text) = own_limit {
            caller = caller.limit(allowance(policy, text)?);
        }
        Ok(caller)
    }

    /// The empty name stands for `--no-plan`.
    pub(crate) fn chosen_plan(&self) -> Option<&str> {
        if self.no_plan { Some("") } else { self.plan.as_deref() }
    }
}

pub(crate) fn allowance(policy: &Policy, text: &str) -> Result<Allowance, Error> {
    Ok(policy.read_allowance(text).map_err(|why| format!("--limit {text:?}: {why}"))?)
}

pub(crate) fn plan_options(policy: &Policy) -> String {
    let plans = list(policy.plans.keys().map(|plan| format!("--plan {plan}")), "or");
    let plans = if plans.is_empty() { plans } else { plans + ", or " };
    format!("give {plans}--no-plan for the policy's own limit")
}
