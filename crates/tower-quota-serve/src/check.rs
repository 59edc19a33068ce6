//! `/v1/check`: spending from manual policies, all or none.

use tower_quota::{Caller, Key, Limiter, Policy, Settings};

use crate::decision;
use crate::failure::Failure;
use crate::fields::Fields;
use crate::permits::Permits;

pub(crate) async fn check(
    mut fields: Fields<'_>,
    limiter: &Limiter,
    permits: &Permits,
) -> Result<Vec<u8>, Failure> {
    let (policies, mut checks) = (limiter.policies(), Vec::with_capacity(1));
    let is_estimate =
        fields.optional("estimate").map(|flag| flag.flag()).transpose()?.unwrap_or(false);
    match fields.optional("checks") {
        Some(batch) => {
            fields.end()?;
            batch.each(|one| add(one.object()?, policies.settings(), &mut checks))?;
            if checks.is_empty() {
                return Err(batch.wrong("give at least one check"));
            }
        }
        None => add(fields, policies.settings(), &mut checks)?,
    }

    // Most checks know their price, and a worker should not have to settle those.
    let needs_ending = |(policy, _): &(&Policy, Caller)| {
        policy.effective_algorithm().counts_in_flight() || !policy.count_statuses.is_empty()
    };
    let stays_open = is_estimate || checks.iter().any(needs_ending);
    let decided = match stays_open {
        true => limiter.check_all(checks.into_iter().map(named)).await,
        false => limiter.check_all(checks.into_iter().map(named_and_final)).await,
    };
    Ok(decision::write(decided, stays_open.then_some(permits)))
}

fn named((policy, caller): (&Policy, Caller)) -> (&str, Caller) {
    (&policy.name, caller)
}

fn named_and_final((policy, caller): (&Policy, Caller)) -> (&str, Caller) {
    (&policy.name, caller.final_price())
}

fn add<'s>(
    mut fields: Fields<'_>,
    settings: &'s Settings,
    checks: &mut Vec<(&'s Policy, Caller)>,
) -> Result<(), Failure> {
    let (name, key) = (fields.required("policy")?, fields.required("key")?);
    let is_manual = |policy: &&Policy| policy.key == [Key::Manual];
    let Some(policy) = settings.find(&name.text()?).filter(is_manual) else {
        let manual: Vec<_> =
            settings.policies.iter().filter(is_manual).map(|policy| &*policy.name).collect();
        let manual = if manual.is_empty() { "none".to_owned() } else { manual.join(", ") };
        return Err(
            name.wrong(format_args!("name a policy whose key is `manual`; the file has {manual}"))
        );
    };
    if checks.iter().any(|(earlier, _)| earlier.name == policy.name) {
        return Err(name.wrong("a batch takes each policy once"));
    }

    let mut caller = None::<Caller>;
    key.each(|part| {
        let part = Caller::from(part.text_or_digits()?.into_owned());
        caller = Some(match caller.take() {
            Some(earlier) => earlier.and(part),
            None => part,
        });
        Ok(())
    })?;
    let mut caller = caller.ok_or_else(|| key.wrong("give at least one part"))?;
    if let Some(cost) = fields.optional("cost") {
        caller = caller.cost(cost.amount()?);
    }
    if let Some(plan) = fields.optional("plan") {
        caller = caller.plan(plan.text()?);
    }
    if let Some(limit) = fields.optional("limit") {
        caller = caller.limit(limit.allowance()?);
    }
    if let Some(date) = fields.optional("start_date") {
        caller = caller.start_date(date.date()?);
    }
    if let Some(day) = fields.optional("billing_day") {
        caller = caller.billing_day(day.billing_day()?);
    }
    checks.push((policy, caller));
    fields.end()
}
