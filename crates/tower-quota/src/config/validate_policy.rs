//! What concerns more than one setting of a policy. A setting that could have no effect is an error.

use tower_quota_core::{Algorithm, Period};
use tower_quota_wire::{CONCURRENT_REQUESTS, REQUESTS};

use super::blocks::check_blocks;
use super::bytes::check_bytes;
use super::definition::Policy;
use super::error::{Checked, Place};
use super::key::{Key, Missing, Source};
use super::lifetime::check_lifetime;
use super::settings::Settings;
use super::table::{self, Section};
use super::validate_billing::{check_billing, check_lease};
use super::validate_limits::check_limits;
use super::validate_matching::{check_before_auth, check_case, check_key, check_priorities};
use crate::syntax::pattern::Pattern;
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
    check_limits(policy, settings, place)?;
    check_costs(policy, settings, &patterns, place)?;
    check_priorities(policy, settings, &patterns, place)?;
    check_billing(policy, settings, place)?;
    check_lifetime(policy, settings, place)?;
    check_lease(policy, settings, place)?;
    place.forbid(
        &[("on_failure", policy.local && policy.on_failure.is_some())],
        "a local policy never uses Redis; drop this setting",
    )
}

/// The settings that mean something to a policy that only blocks.
const USED_BY_BLOCKING: &str = "name limit key ipv4_prefix ipv6_prefix paths methods when missing plans overrides \
    label mode before_auth advertise local reason title detail";

fn check_blocked(policy: &Policy, place: &Place) -> Checked {
    const FIX: &str = "a blocked policy counts nothing, so it ignores this setting; drop it";
    if !policy.limit.is_blocked() {
        return Ok(());
    }
    if !policy.only_blocks() {
        // The other settings are for the limits of its plans and overrides.
        return place.forbid(
            &[("algorithm", policy.is_adaptive()), ("burst", policy.burst.is_some())],
            FIX,
        );
    }
    for row in Policy::ROWS.iter().filter(|row| (row.is_set)(policy)) {
        place
            .setting(row.name)
            .require(USED_BY_BLOCKING.split(' ').any(|used| used == row.name), FIX)?;
    }
    Ok(())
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
    place.forbid(
        &prefixes.map(|(setting, bits)| {
            (setting, bits.is_some() && !policy.key.iter().any(takes_address))
        }),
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
    for row in Policy::ROWS.iter().filter(|row| (row.is_set)(policy)) {
        place.setting(row.name).require(
            (row.only)(algorithm),
            format_args!("{algorithm} ignores this setting; drop it or change the algorithm"),
        )?;
    }

    let has_no_queue = !(algorithm.counts_in_flight()
        || algorithm == Algorithm::LeakyBucket
        || policy.waits_for_refunds());
    place.forbid(
        &[
            ("max_wait", has_no_queue && policy.max_wait.is_some()),
            ("max_queue", has_no_queue && policy.max_queue.is_some()),
        ],
        format_args!(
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
