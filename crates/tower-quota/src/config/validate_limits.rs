//! Validation of a policy's limits: its own, and those of its plans and overrides.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::IpAddr;

use ipnet::IpNet;
use tower_quota_core::{Algorithm, Limit, Period};

use super::allowance::Allowance;
use super::definition::Policy;
use super::error::{Checked, Place};
use super::key::{Key, PLAN, as_read};
use super::settings::Settings;
use super::values::KNOWN_METHODS;
use crate::syntax::address::{self, Prefixes};
use crate::syntax::pattern::Pattern;
use crate::syntax::spelling::any_case;

pub(super) fn check_limits(policy: &Policy, settings: &Settings, place: &Place) -> Checked {
    if !policy.limit.is_blocked() {
        check_limit(policy, &policy.limit, &place.setting("limit"))?;
    }
    let plan = |name: &str| any_case(&as_read(name, settings.source(PLAN))).into_owned();
    check_allowances(policy, &policy.plans, plan, &place.setting("plans"))?;

    let place = place.setting("overrides");
    let caller = |name: &str| as_read(name, settings.source(policy.key[0].name()));
    check_allowances(policy, &policy.overrides.0, caller, &place)?;
    check_overridden_values(policy, settings, &place)
}

/// `value` gives what an entry's name is compared as.
fn check_allowances(
    policy: &Policy,
    allowances: &BTreeMap<String, Allowance>,
    value: impl Fn(&str) -> Vec<u8>,
    place: &Place,
) -> Checked {
    let mut by_value = HashMap::new();
    for (name, allowance) in allowances {
        let place = place.entry(name);
        let earlier = by_value.insert(value(name), allowance);
        place.require(
            earlier.is_none_or(|earlier| earlier == allowance),
            "another entry spells the same value differently, as 7 does 007, or Pro the plan pro; drop one",
        )?;
        place.require(
            !name.is_empty(),
            "an empty value counts as absent, so this would never match",
        )?;
        if let Some(limit) = allowance.limit() {
            check_limit(policy, &limit, &place)?;
        }
    }
    Ok(())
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
        // Such a period is a fixed window anyway. An `algorithm` is allowed if another of the limits uses it.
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
    if let Some(fix) = fix {
        return Err(place.error(fix));
    }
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

fn check_overridden_values(policy: &Policy, settings: &Settings, place: &Place) -> Checked {
    let mut addresses = HashSet::new();
    for value in policy.overrides.0.keys() {
        place.require(
            policy.key.len() == 1 && policy.key != [Key::Global],
            "overrides go by the value of a one-part key; use `plans`, or another policy with `when`",
        )?;
        let place = place.entry(value);
        match policy.key[0] {
            Key::Route => drop(Pattern::parse(value).map_err(|fix| place.error(fix))?),
            Key::Method => place.require(
                KNOWN_METHODS.split(' ').any(|method| method.eq_ignore_ascii_case(value)),
                "the key is `method`, so write one, like POST",
            )?,
            Key::Ip => {
                let (v4, v6) = policy.effective_prefixes(&settings.client_ip);
                let key = address_key(value, policy, Prefixes { v4, v6 })
                    .map_err(|fix| place.error(fix))?;
                place.require(
                    addresses.insert(key),
                    "another override names the same address or prefix; drop one",
                )?;
            }
            _ => {}
        }
    }
    Ok(())
}

/// The one key that an address or a range stands for. The error says what to write.
fn address_key(text: &str, policy: &Policy, prefixes: Prefixes) -> Result<IpAddr, String> {
    let range = address::parse_range(text).map_err(|_| "the key is `ip`, so write one address")?;
    let (bits, is_set_by_policy) = match range {
        IpNet::V4(_) => (prefixes.v4, policy.ipv4_prefix.is_some()),
        IpNet::V6(_) => (prefixes.v6, policy.ipv6_prefix.is_some()),
    };
    if range.prefix_len() != bits {
        if is_set_by_policy {
            let subnet = IpNet::new(range.addr(), bits).map_or(range, |subnet| subnet.trunc());
            return Err(format!(
                "the policy counts each /{bits} as one caller, so write \"{subnet}\""
            ));
        }
        if range.prefix_len() != range.max_prefix_len() {
            return Err(
                "the key is `ip`, so write one address; for a range, use [[exempt]]".to_owned()
            );
        }
    }
    Ok(prefixes.key(range.addr()))
}
