//! One caller's usage and orders, in words and as JSON.

use std::time::SystemTime;

use serde_json::{Map, Value, json};
use tower_quota::{
    Allowance, Label, LimitSource, Mode, Order, OrderKind, Period, Policy, Standing, Usage,
};

use crate::text::{counted, number, printable, span};
use crate::words;

/// Lines on where a caller stands. `plan_hint` says how to give its plan, should that be unknown.
pub fn usage(policy: &Policy, usage: &Usage, plan_hint: &str) -> String {
    let is_banned = is_banned(usage);
    let in_shadow = if usage.is_refused { "" } else { ", but the policy is in shadow mode" };
    let mut lines = vec![match (usage.allowance, &usage.standing) {
        _ if usage.mode == Mode::Off && !usage.is_refused => {
            "The policy is off. A request would be admitted.".to_owned()
        }
        (None, _) => {
            format!("What is left depends on the caller's plan; {plan_hint}.")
        }
        (Some(Allowance::Blocked), _)
            if !usage.is_refused
                && usage.limit_source == LimitSource::Policy
                && policy.blocks_some_requests() =>
        {
            let in_shadow = if usage.mode == Mode::Shadow { in_shadow } else { "" };
            format!(
                "Whoever sends them, it blocks {}{in_shadow}.",
                words::applies_to(policy, printable)
            )
        }
        (Some(Allowance::Blocked), _) => {
            format!("This caller is blocked. A request would be refused with 403{in_shadow}.")
        }
        (Some(allowance), standing) => {
            let next = match standing.as_ref().and_then(|standing| standing.retry_after) {
                _ if is_banned => format!("refused with 403{in_shadow}"),
                Some(wait) => {
                    format!("refused for {} s more{in_shadow}", wait.as_secs_f64().ceil())
                }
                None if standing.as_ref().is_some_and(|standing| {
                    is_lifetime(standing) && standing.remaining < policy.effective_cost()
                }) =>
                {
                    format!("refused until the caller gets a grant or another limit{in_shadow}")
                }
                None => "admitted".to_owned(),
            };
            match standing.as_ref().filter(|standing| {
                !standing.limit.is_unlimited() && allowance != Allowance::Unlimited
            }) {
                Some(standing) => format!(
                    "{} left of {}. A request would be {next}.",
                    words::quantity(policy, standing.remaining),
                    words::amount(policy, &standing.limit)
                ),
                None if is_banned => format!("A request would be {next}."),
                None => "This caller is unlimited.".to_owned(),
            }
        }
    }];
    if usage.allowance.is_some() && usage.limit_source != LimitSource::Policy {
        lines.push(format!("Its limit is from {}.", limit_source(usage).1));
    }
    if let Some(standing) = usage.standing.as_ref().filter(|_| usage.allowance.is_some()) {
        let used = words::quantity(policy, standing.used);
        lines.extend(match &usage.period {
            Some(period) => Some(format!(
                "Used {used} since {}, and {} in the period before.",
                time(period.start),
                words::quantity(policy, standing.previous)
            )),
            None => (standing.used > 0).then(|| format!("Used {used}.")),
        });
    }
    lines.extend(
        usage
            .refusals
            .filter(|&refusals| refusals > 0)
            .map(|refusals| format!("Refused {}.", counted(refusals, "time"))),
    );
    let offences = usage.standing.as_ref().map_or(0, |standing| standing.offences);
    if let Some(next) = policy.block_after(offences.into()).filter(|_| offences > 0) {
        let times = counted(offences.into(), "time");
        lines.push(format!(
            "Blocked {times} lately, so its next block lasts at least {}.",
            span(next)
        ));
    }
    lines.extend(
        usage.orders.iter().map(|order| format!("In force: {}.", self::order(order, Some(policy)))),
    );
    lines.iter().map(|line| printable(line) + "\n").collect()
}

/// The same as JSON. Whatever depends on a plan that is not known is null.
pub fn usage_json(usage: &Usage) -> Value {
    let standing = usage.standing.as_ref().filter(|_| usage.allowance.is_some());
    let limited = standing.filter(|standing| !standing.limit.is_unlimited());
    json!({
        "policy": usage.policy,
        "mode": usage.mode.name(),
        "refused": (usage.is_refused || usage.allowance.is_some()).then_some(usage.is_refused),
        "seen": usage.is_seen,
        "caller": caller_json(&usage.caller),
        "limit": usage.allowance.map(|allowance| allowance.to_string()),
        "limit_from": usage.allowance.map(|_| limit_source(usage).0),
        "granted": granted(usage),
        "used": standing.map(|standing| standing.used),
        "remaining": limited.map(|standing| standing.remaining),
        "reset": limited.filter(|standing| !is_lifetime(standing)).map(|standing| standing.reset.as_secs_f64().ceil() as u64),
        "retry_after": standing.and_then(|standing| standing.retry_after).map(|wait| wait.as_secs_f64().ceil() as u64),
        "period_start": usage.period.as_ref().map(|period| time(period.start)),
        "period_end": usage.period.as_ref().map(|period| time(period.end)),
        "previous_start": usage.previous_period.as_ref().map(|period| time(period.start)),
        "previous_used": standing.filter(|_| usage.period.is_some()).map(|standing| standing.previous),
        "refusals": usage.refusals,
        "offences": standing.map(|standing| standing.offences),
        "banned": is_banned(usage),
        "orders": usage.orders.iter().map(order_json).collect::<Vec<_>>(),
    })
}

/// An order as JSON.
pub fn order_json(order: &Order) -> Value {
    let mut json = json!({ "policy": order.policy, "caller": caller_json(&order.caller), "since": time(order.since), "until": order.until.map(time), "note": order.note });
    match order.kind {
        OrderKind::Grant(amount) => {
            (json["kind"], json["amount"]) = ("grant".into(), amount.into())
        }
        OrderKind::Override(allowance) => {
            (json["kind"], json["limit"]) = ("override".into(), allowance.to_string().into())
        }
        OrderKind::Mode(mode) => (json["kind"], json["mode"]) = ("mode".into(), mode.name().into()),
        _ => json["kind"] = "ban".into(),
    }
    json
}

/// Each part of a caller's key by its name.
pub fn caller_json(caller: &Label) -> Map<String, Value> {
    caller.parts().map(|(name, text)| (name.to_owned(), text.into())).collect()
}

/// A word for programs, and words for people.
fn limit_source(usage: &Usage) -> (&'static str, &'static str) {
    match usage.limit_source {
        LimitSource::Plan => ("plan", "its plan"),
        LimitSource::File => ("overrides", "the file's `overrides`"),
        LimitSource::App => ("app", "the app"),
        LimitSource::Override => ("override", "an override"),
        _ => ("policy", "the policy"),
    }
}

fn is_lifetime(standing: &Standing) -> bool {
    standing.limit.period() == Period::Lifetime
}

fn is_banned(usage: &Usage) -> bool {
    usage.orders.iter().any(|order| order.kind == OrderKind::Ban)
}

fn granted(usage: &Usage) -> u64 {
    usage
        .orders
        .iter()
        .map(|order| if let OrderKind::Grant(amount) = order.kind { amount } else { 0 })
        .sum()
}

/// Such as "a ban, until it is lifted (given 2026-01-15T09:30:00Z)". With its `policy`, bytes are given as such.
pub fn order(order: &Order, policy: Option<&Policy>) -> String {
    let terms = match order.kind {
        OrderKind::Grant(amount) => {
            let amount = policy.map_or(number(amount), |policy| words::quantity(policy, amount));
            format!("a grant of {amount}")
        }
        OrderKind::Override(to) => {
            let to = policy.map_or(to.to_string(), |policy| short_limit(policy, to));
            format!("an override to {to}")
        }
        OrderKind::Mode(mode) => format!("a switch to {}", mode.name()),
        _ if order.policy == Order::EVERYWHERE => format!("a ban everywhere of {}", order.caller),
        _ => "a ban".to_owned(),
    };
    let until = order.until.map_or("it is lifted".to_owned(), time);
    let note = order.note.as_ref().map(|note| format!(": {note:?}")).unwrap_or_default();
    format!("{terms}, until {until} (given {}{note})", time(order.since))
}

/// A limit for a table, such as "120/min" or, under `count_bytes`, "100 MB/day".
pub fn short_limit(policy: &Policy, allowance: impl Into<Allowance>) -> String {
    let allowance = allowance.into();
    let text = allowance.to_string();
    match (allowance.limit(), text.split_once('/')) {
        (Some(limit), Some((_, period)))
            if policy.count_bytes.is_some() && !limit.is_unlimited() =>
        {
            format!("{}/{period}", words::quantity(policy, limit.count()))
        }
        _ => text,
    }
}

/// In UTC, to the second.
fn time(time: SystemTime) -> String {
    format!("{:.0}", jiff::Timestamp::try_from(time).unwrap_or(jiff::Timestamp::MAX))
}
