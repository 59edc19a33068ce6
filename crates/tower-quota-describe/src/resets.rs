//! Which changes to a policy file make callers' spending start afresh.

use std::collections::BTreeSet;

use tower_quota::{Allowance, Key, Limit, Period, Policy, Settings};

use crate::text::{counted, list};
use crate::words;

/// What to say if `new` does not find the spending that `old` has kept.
pub(crate) fn of(
    (old, old_file): (&Policy, &Settings),
    (new, new_file): (&Policy, &Settings),
) -> Option<String> {
    let period = |policy: &Policy, allowance: Option<&Allowance>| {
        allowance
            .map_or(Some(policy.limit), |allowance| allowance.limit())
            .map(|limit| limit.period())
    };
    let differs = |old_allowance, new_allowance| {
        period(old, old_allowance)
            .zip(period(new, new_allowance))
            .is_some_and(|(old, new)| old != new)
    };
    let plans: BTreeSet<_> = old.plans.keys().chain(new.plans.keys()).collect();
    let plans: Vec<_> = plans
        .into_iter()
        .filter(|plan| differs(old.plans.get(*plan), new.plans.get(*plan)))
        .collect();
    let values: BTreeSet<_> = old.overrides.0.keys().chain(new.overrides.0.keys()).collect();
    let overrides = values
        .into_iter()
        .filter(|value| differs(old.overrides.0.get(*value), new.overrides.0.get(*value)))
        .count();
    let by_address = |part: &Key| matches!(part, Key::Ip | Key::Identity(_) | Key::Manual);
    let prefixes = [(old, old_file), (new, new_file)]
        .map(|(policy, file)| policy.effective_prefixes(&file.client_ip));
    let has_other_key = old.rule(old_file).key != new.rule(new_file).key;

    // Calendar months and a lifetime are counted in the same way under every algorithm.
    let is_fixed = |limit: &Limit| limit.period().is_always_fixed();
    let kept: BTreeSet<_> = old
        .limits()
        .filter(is_fixed)
        .map(|limit| format!("a {}", words::period(&limit).trim_start_matches("calendar ")))
        .collect();
    let is_recounted = old.effective_algorithm() != new.effective_algorithm()
        && !old.limits().all(|limit| is_fixed(&limit));

    let is_same_store = is_same_store((old, old_file), (new, new_file));
    let everyone = || "every caller".to_owned();
    let (whose, why) = if !old.name.eq_ignore_ascii_case(&new.name) {
        (everyone(), "the name changes")
    } else if has_other_key {
        (everyone(), "the key changes")
    } else if !is_same_store {
        (everyone(), "it moves to another store")
    } else if is_recounted && kept.is_empty() {
        (everyone(), "the algorithm changes")
    } else if is_recounted {
        (format!("callers whose period is not {}", list(kept, "or")), "the algorithm changes")
    } else if differs(None, None) {
        ("callers with the policy's own limit".to_owned(), "the period changes")
    } else if !plans.is_empty() {
        (format!("callers on the plan {}", list(plans, "or")), "the period changes")
    } else if overrides > 0 {
        (format!("the callers of {}", counted(overrides as u64, "override")), "the period changes")
    } else if prefixes[0] != prefixes[1] && new.key.iter().any(by_address) {
        ("callers who are keyed by address".to_owned(), "a prefix changes")
    } else {
        return None;
    };
    let is_rate = old.limit.period() != Period::AtOnce;
    let has_store = old_file.redis.is_some() || old_file.file.path().is_some();
    let is_renamed = !old.name.eq_ignore_ascii_case(&new.name) || has_other_key;
    let loses_orders = is_renamed || has_store && !is_same_store;
    let usage = if old.is_metered() && (is_renamed || !is_same_ledger(old_file, new_file)) {
        "; its usage so far can then be exported only with the old file"
    } else {
        ""
    };
    match (is_rate, loses_orders) {
        (true, false) => {
            Some(format!("{}: this resets the spending of {whose}, because {why}", new.name))
        }
        (true, true) => Some(format!(
            "{}: this resets the spending of {whose}, because {why}; its grants, overrides and bans go too{usage}",
            new.name
        )),
        (false, true) => {
            Some(format!("{}: its overrides and bans are lost, because {why}", new.name))
        }
        (false, false) => None,
    }
}

fn is_same_ledger(old: &Settings, new: &Settings) -> bool {
    match (&old.redis, &new.redis) {
        (Some(old), Some(new)) => old.is_same_store(new),
        (None, None) => old.file.path() == new.file.path(),
        _ => false,
    }
}

fn is_same_store(
    (old, old_file): (&Policy, &Settings),
    (new, new_file): (&Policy, &Settings),
) -> bool {
    match (
        old_file.redis.as_ref().filter(|_| !old.local),
        new_file.redis.as_ref().filter(|_| !new.local),
    ) {
        (Some(old), Some(new)) => old.is_same_store(new),
        // Beside Redis, the keys of `local` policies are hashed in another way.
        (None, None) => {
            old_file.file.path() == new_file.file.path()
                && old_file.redis.is_some() == new_file.redis.is_some()
        }
        _ => false,
    }
}
