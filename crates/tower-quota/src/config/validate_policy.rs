//! What concerns more than one setting of a policy. A setting that could have no effect is an error.

use std::collections::{HashMap, HashSet};

use ipnet::IpNet;
use tower_quota_core::{Algorithm, Limit, Period};
use tower_quota_wire::{CONCURRENT_REQUESTS, REQUESTS};

use super::blocks::check_blocks;
use super::bytes::check_bytes;
use super::definition::Policy;
use super::error::{Checked, Place};
use super::key::{Key, Missing, PLAN, Source, as_read};
use super::lifetime::check_lifetime;
use super::settings::Settings;
use super::table::{self, Section};
use super::validate_billing::{check_billing, check_lease};
use super::validate_matching::{check_before_auth, check_case, check_key, check_priorities};
use super::values::KNOWN_METHODS;
use crate::syntax::address::{self, Prefixes};
use crate::syntax::pattern::Pattern;
use crate::syntax::spelling::any_case;
use crate::syntax::word;

pub(super) fn check_policy(policy: &Policy, settings: &Settings, place: &Place) -> Checked {
    table::check(policy, place)?;
    let patterns: Vec<_> =
        policy.paths.iter().filter_map(|text| Pattern::parse(text).ok()).collect();
    check_key(policy, settings, &patterns, place)?;
    check_before_auth(policy, settings, place)?;
    check_prefixes(policy, settings, place)?;
    check_blocked(policy, place)?;
    check_algorithm(policy, place)?;
    check_blocks(policy, place)?;
    check_bytes(policy, place)?;
    if !policy.limit.is_blocked() {
        check_limit(policy, &policy.limit, &place.setting("limit"))?;
    }
    for (setting, chosen_by, allowances) in
        [("plans", PLAN, &policy.plans), ("overrides", policy.key[0].name(), &policy.overrides.0)]
    {
        let mut by_value = HashMap::new();
        for (name, allowance) in allowances {
            let place = place.setting(setting).entry(name);
            let value = as_read(name, settings.source(chosen_by));
            let value = if setting == "plans" { any_case(&value).into_owned() } else { value };
            let earlier = by_value.insert(value, allowance);
            place.require(
                earlier.is_none_or(|earlier| earlier == allowance),
                "another entry spells the same value differently, as 7 does 007, or Pro the plan pro; drop one",
            )?;
            place.require(
                !name.is_empty(),
                "an empty value counts as absent, so this would never match",
            )?;
            allowance.limit().map_or(Ok(()), |limit| check_limit(policy, &limit, &place))?;
        }
    }
    check_overrides(policy, settings, &place.setting("overrides"))?;
    check_costs(policy, settings, &patterns, place)?;
    check_priorities(policy, settings, &patterns, place)?;
    check_billing(policy, settings, place)?;
    check_lifetime(policy, settings, place)?;
    check_lease(policy, settings, place)?;
    forbid(
        &[("on_failure", policy.local && policy.on_failure.is_some())],
        place,
        "a local policy never uses Redis; drop this setting",
    )
}

fn check_blocked(policy: &Policy, place: &Place) -> Checked {
    const USED: [&str; 19] = [
        "name",
        "limit",
        "key",
        "ipv4_prefix",
        "ipv6_prefix",
        "paths",
        "methods",
        "when",
        "missing",
        "plans",
        "overrides",
        "label",
        "mode",
        "before_auth",
        "advertise",
        "local",
        "reason",
        "title",
        "detail",
    ];
    let is_unused = |name| match policy.only_blocks() {
        true => !USED.contains(&name),
        false => name == "burst" || name == "algorithm" && policy.is_adaptive(),
    };
    let rows = Policy::ROWS.iter().filter(|_| policy.limit.is_blocked());
    let unused: Vec<_> =
        rows.map(|row| (row.name, (row.is_set)(policy) && is_unused(row.name))).collect();
    forbid(&unused, place, "a blocked policy counts nothing, so it ignores this setting; drop it")
}

fn check_prefixes(policy: &Policy, settings: &Settings, place: &Place) -> Checked {
    let takes_address = |part: &Key| match (part, policy.missing) {
        (Key::Identity(name), None) => {
            !matches!(settings.source(name), Some(Source::Extension | Source::Path(_)))
        }
        (Key::Identity(_), Some(missing)) => missing == Missing::Ip,
        (part, _) => matches!(part, Key::Ip | Key::Manual),
    };
    let prefixes = [("ipv4_prefix", policy.ipv4_prefix), ("ipv6_prefix", policy.ipv6_prefix)];
    forbid(
        &prefixes.map(|(setting, bits)| {
            (setting, bits.is_some() && !policy.key.iter().any(takes_address))
        }),
        place,
        "the key never holds an address; add `ip` to it, or drop this setting",
    )
}

fn check_algorithm(policy: &Policy, place: &Place) -> Checked {
    let algorithm = policy.effective_algorithm();
    place.setting("limit").require(
        policy.limit.period() != Period::AtOnce
            || policy.algorithm.is_some_and(Algorithm::counts_in_flight),
        format_args!(
            "add a period, like \"{}/min\", or set algorithm = \"concurrency\"",
            policy.limit.count()
        ),
    )?;
    let unused: Vec<_> = Policy::ROWS
        .iter()
        .map(|row| (row.name, (row.is_set)(policy) && !(row.only)(algorithm)))
        .collect();
    forbid(
        &unused,
        place,
        &format!("{algorithm} ignores this setting; drop it or change the algorithm"),
    )?;

    let has_no_queue = !(algorithm.counts_in_flight()
        || algorithm == Algorithm::LeakyBucket
        || policy.waits_for_refunds());
    forbid(
        &[
            ("max_wait", has_no_queue && policy.max_wait.is_some()),
            ("max_queue", has_no_queue && policy.max_queue.is_some()),
        ],
        place,
        &format!(
            "{algorithm} ignores this setting without `count_statuses`; drop it or change the algorithm"
        ),
    )?;
    place.setting("max_wait").require(
        !(policy.is_adaptive() && policy.effective_max_wait().is_zero()),
        "an adaptive policy needs its queue to tell a burst from overload; write more than 0",
    )?;
    place.setting("max_queue").require(
        policy.max_queue.is_none() || !policy.effective_max_wait().is_zero(),
        "nobody waits without `max_wait`; add that, or drop this setting",
    )
}

fn check_limit(policy: &Policy, limit: &Limit, place: &Place) -> Checked {
    let algorithm = policy.effective_algorithm();
    let counted_by = algorithm.for_limit(limit);
    let fix = match limit.period() {
        _ if counted_by == algorithm => None,
        _ if policy.is_adaptive() => Some(
            "this is a ceiling on requests in flight; write a plain number, like 500, or leave it out",
        ),
        _ if policy.is_concurrency() => Some("a concurrency limit is a plain number, like 10"),
        // The algorithm is then for its other periods.
        period
            if period.is_always_fixed()
                && (policy.algorithm.is_none()
                    || policy.limits().any(|other| !other.period().is_always_fixed())) =>
        {
            None
        }
        Period::Quarter | Period::Year | Period::Lifetime => {
            Some("this period is always a fixed window; drop `algorithm`")
        }
        Period::Month => {
            Some("a calendar month is always a fixed window; drop `algorithm`, or write \"30d\"")
        }
        _ => Some("add a period, like \"100/min\""),
    };
    fix.map_or(Ok(()), |fix| Err(place.error(fix)))?;
    place.require(
        !limit.is_unlimited() || policy.is_metered() && counted_by == Algorithm::FixedWindow,
        "only the fixed windows of a policy with `meter` can count without a limit; set `meter = true` and drop `algorithm`",
    )?;
    match counted_by {
        _ if limit.burst() == limit.count() => Ok(()),
        Algorithm::TokenBucket => Ok(()),
        Algorithm::LeakyBucket => place.require(
            policy.passes_burst(),
            "a leaky bucket passes no burst unless the policy has one; set `burst` there too, if only to 1",
        ),
        _ => Err(place.error(format_args!("{counted_by} has no burst; drop it"))),
    }
}

fn check_overrides(policy: &Policy, settings: &Settings, place: &Place) -> Checked {
    if policy.overrides.0.is_empty() {
        return Ok(());
    }
    let single = policy.key.len() == 1 && policy.key != [Key::Global];
    place.require(
        single,
        "overrides go by the value of a one-part key; use `plans`, or another policy with `when`",
    )?;
    for value in policy.overrides.0.keys() {
        let known = |method: &str| method.eq_ignore_ascii_case(value);
        match policy.key[0] {
            Key::Route => drop(Pattern::parse(value).map_err(|fix| place.entry(value).error(fix))?),
            Key::Method => place.entry(value).require(
                KNOWN_METHODS.split(' ').any(known),
                "the key is `method`, so write one, like POST",
            )?,
            _ => {}
        }
    }
    let mut keys = HashSet::new();
    for value in policy.overrides.0.keys().filter(|_| policy.key == [Key::Ip]) {
        let place = place.entry(value);
        let (v4, v6) = policy.effective_prefixes(&settings.client_ip);
        let range = address::parse_range(value)
            .map_err(|_| place.error("the key is `ip`, so write one address"))?;
        let is_v4 = range.addr().is_ipv4();
        let (bits, is_own) = if is_v4 {
            (v4, policy.ipv4_prefix.is_some())
        } else {
            (v6, policy.ipv6_prefix.is_some())
        };
        let is_one_key =
            range.prefix_len() == bits || !is_own && range.prefix_len() == range.max_prefix_len();
        let subnet = IpNet::new(range.addr(), bits).map_or(range, |subnet| subnet.trunc());
        match is_own {
            true => place.require(
                is_one_key,
                format_args!("the policy counts each /{bits} as one caller, so write \"{subnet}\""),
            )?,
            false => place.require(
                is_one_key,
                "the key is `ip`, so write one address; for a range, use [[exempt]]",
            )?,
        }
        let unique = keys.insert(Prefixes { v4, v6 }.key(range.addr()));
        place.require(unique, "another override names the same address or prefix; drop one")?;
    }
    Ok(())
}

fn check_costs(
    policy: &Policy,
    settings: &Settings,
    patterns: &[Pattern],
    place: &Place,
) -> Checked {
    let unit = policy.effective_unit();
    if !policy.is_concurrency() {
        let place = place.setting("unit");
        place.require(
            !word::same(unit, CONCURRENT_REQUESTS),
            "set algorithm = \"concurrency\" instead",
        )?;
        place.require(
            unit == REQUESTS || policy.cost.is_some() || policy.count_bytes.is_some(),
            "this unit needs a `cost`: what a request is charged when nothing else prices it",
        )?;
    }
    let capacity = policy.limits().map(|limit| policy.capacity(&limit)).min().unwrap_or(u64::MAX);
    let fits = |cost: u64, place: Place| {
        let raise = match policy.effective_algorithm() {
            Algorithm::TokenBucket => "burst",
            Algorithm::LeakyBucket => "max_wait",
            _ => "limit",
        };
        place.setting("cost").require(
            cost <= capacity,
            format_args!("{cost} can never fit the policy's smallest capacity, {capacity}; lower it or raise `{raise}`"),
        )
    };
    fits(policy.effective_cost(), place.clone())?;
    for (index, route) in policy.costs.iter().enumerate() {
        let place = place.setting("costs").item(index);
        check_case(route, settings, patterns, &place, "make it the policy's `cost`")?;
        fits(route.value, place)?;
    }
    Ok(())
}

pub(super) fn forbid(settings: &[(&str, bool)], place: &Place, message: &str) -> Checked {
    settings.iter().try_for_each(|&(setting, set)| place.setting(setting).require(!set, message))
}
