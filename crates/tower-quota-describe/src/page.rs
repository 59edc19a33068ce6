//! The page for clients. Overrides, shadow policies, unadvertised limits and lists of addresses are
//! the operator's own business, and stay out.

use std::fmt::{self, Write};

use tower_quota::{Allowance, Condition, Exemption, Key, Mode, Period, Policy, Settings};

use crate::text::{list, printable};
use crate::words;

pub(crate) fn public(settings: &Settings) -> impl Iterator<Item = &Policy> {
    settings.policies.iter().filter(|policy| policy.advertise && policy.mode == Mode::Enforce)
}

/// The enforced policies that can refuse with no `Retry-After`.
pub(crate) fn with_lifetimes(settings: &Settings) -> impl Iterator<Item = &Policy> {
    settings.policies.iter().filter(|policy| {
        policy.mode == Mode::Enforce
            && policy.limits().any(|limit| limit.period() == Period::Lifetime)
    })
}

/// The page that tells clients about the limits.
pub fn markdown(settings: &Settings) -> String {
    // Writing to a string cannot fail.
    write_page(settings, &public(settings).collect::<Vec<_>>()).unwrap_or_default()
}

/// A code span that no text can end early.
fn code(text: &str) -> String {
    let ticks = "`".repeat(1 + text.split(|c| c != '`').map(str::len).max().unwrap_or(0));
    let pad = if ticks.len() > 1 { " " } else { "" };
    format!("{ticks}{pad}{}{pad}{ticks}", printable(text))
}

fn write_page(settings: &Settings, public: &[&Policy]) -> Result<String, fmt::Error> {
    let mut page = String::from(
        "# Rate limits\n\nEvery limit that matches a request applies to it. A request that a limit refuses spends nothing.\n",
    );
    for policy in public {
        let limit = policy.effective_limit();
        writeln!(page, "\n## `{}`\n", policy.name)?;
        writeln!(page, "- **Limit:** {}.", words::amount(policy, &limit))?;
        for (plan, &allowance) in &policy.plans {
            writeln!(
                page,
                "  - On the plan {}: {}.",
                code(plan),
                words::allowance(policy, allowance)
            )?;
        }
        let mut shown = (*policy).clone();
        let is_private = |(name, condition): &(String, Condition)| {
            Key::from(&**name) == Key::Ip
                || matches!(condition.without_negation().0, Condition::Secret(_))
        };
        let public_part =
            |all: &Vec<_>| all.iter().filter(|one| !is_private(one)).cloned().collect();
        shown.when = policy.when.alternatives().iter().map(public_part).collect();
        shown.costs.retain(|case| !case.when.conditions().any(is_private));
        shown.priorities.retain(|case| !case.when.conditions().any(is_private));
        let from = match policy.when.conditions().find(|one| is_private(one)) {
            Some((name, _)) if Key::from(&**name) == Key::Ip => ", from certain addresses",
            Some(_) => ", from certain callers",
            None => "",
        };
        if policy.only_blocks() {
            writeln!(page, "- **Applies to:** {}{from}.", words::applies_to(&shown, code))?;
        } else {
            writeln!(page, "- **Spent by:** {}{from}.", words::applies_to(&shown, code))?;
            writeln!(page, "- **Counted for:** {}.", words::sharers(policy))?;
        }
        if !policy.effective_algorithm().counts_in_flight()
            && !limit.is_unlimited()
            && !limit.is_blocked()
        {
            let burst = if policy.passes_burst() { limit.burst() } else { policy.capacity(&limit) };
            writeln!(page, "- **Burst:** up to {} at once.", words::quantity(policy, burst))?;
        }
        words::terms(&shown, code).iter().try_for_each(|term| writeln!(page, "- {term}"))?;
        writeln!(page, "- **Reason when refused:** `{}`.", policy.effective_reason())?;
    }

    let mut heading = "\n## Exemptions\n\n";
    for exemption in settings
        .exemptions
        .iter()
        .filter(|exemption| exemption.ips.is_empty() && exemption.when.is_empty())
    {
        let has_suffix = exemption.paths.iter().any(|path| Exemption::is_by_suffix(path));
        let is_lifted = |policy: &Policy| {
            exemption.lifts(policy, settings) && (!has_suffix || Exemption::suffix_lifts(policy))
        };
        let lifted = match exemption.policies.is_empty() && settings.policies.iter().all(is_lifted)
        {
            true => "any limit".to_owned(),
            false => list(
                public.iter().filter(|policy| is_lifted(policy)).map(|policy| code(&policy.name)),
                "or",
            ),
        };
        if !lifted.is_empty() {
            let requests = words::requests(&exemption.methods, &exemption.paths, code);
            writeln!(
                page,
                "{}- Not counted under {lifted}: {requests}.",
                std::mem::take(&mut heading)
            )?;
        }
    }

    let enforced = || settings.policies.iter().filter(|policy| policy.mode == Mode::Enforce);
    let has_quotas = enforced().next().is_none() || enforced().any(|policy| !policy.is_adaptive());
    let mut heading = "\n## Response headers\n\n";
    for (header, meaning) in settings
        .headers
        .iter()
        .filter(|_| has_quotas)
        .flat_map(|&dialect| crate::headers::meanings(dialect))
    {
        writeln!(page, "{}- `{header}`: {meaning}", std::mem::take(&mut heading))?;
    }
    write!(
        page,
        "\n## When a request is refused\n\nThe status is {}{WHEN_REFUSED}",
        if has_quotas { 429 } else { 503 }
    )?;
    for policy in with_lifetimes(settings) {
        writeln!(
            page,
            "| 429 | `{}` | With no `Retry-After`, the quota is spent and does not renew. Do not retry. |",
            policy.effective_reason()
        )?;
    }
    let is_blocked = |allowance: &Allowance| *allowance == Allowance::Blocked;
    if enforced().any(|policy| policy.limit.is_blocked() || policy.plans.values().any(is_blocked)) {
        page += "| 403 | `blocked` | The request is not allowed, or not on your plan. Do not retry. |\n";
    }
    if settings.jwt.as_ref().is_some_and(|jwt| jwt.secret.is_none()) {
        page += "| 429 | `bad-tokens` | Your address has sent many forged tokens. Retry with a valid bearer token. |\n";
    }
    for policy in settings
        .policies
        .iter()
        .filter(|policy| policy.is_adaptive() && policy.mode == Mode::Enforce)
    {
        writeln!(
            page,
            "| 503 | `{}` | The service is overloaded. Retry after `Retry-After`; nothing was spent. |",
            policy.effective_reason()
        )?;
    }
    Ok(page)
}

const WHEN_REFUSED: &str = ", and the `application/problem+json` body names the `policy` and a stable `reason`.
Wait the seconds in `Retry-After`, add a little random time, and send the request again; sooner will
not work. If the body has `\"retry_safe\": true`, nothing was done, so even a POST is safe to repeat.
After a refusal for too many requests at once, send fewer in parallel.

| Status | `reason` | What to do |
|---|---|---|
| 400 | `cost-exceeds-limit` | Make the request smaller; it can never fit. |
| 400 | `identity-missing` | Send the credential or value that the limit is counted by. |
| 400 | `identity-ambiguous` | Send that value only once. |
| 403 | `banned` | The operator has barred you. Do not retry. |
| 503 | `limiter-unavailable` | Retry after `Retry-After`. |
";
