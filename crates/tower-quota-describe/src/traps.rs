//! Valid settings that do not do what their author probably thinks.

use tower_quota::{
    Algorithm, Allowance, Condition, Exemption, Key, Missing, Mode, Period, Policy, Settings,
    Source, StoreFile,
};

use crate::reach::{exempts_all_of, is_slower, policy_covers, prefixes_cover, seconds};

/// A sentence for each valid setting that probably does not do what was meant.
pub fn warnings(settings: &Settings) -> Vec<String> {
    let checks =
        [chosen_key, chosen_plan, unreachable, kept_only_in_memory, unlabelled, blocks_all];
    let about = |policy: &Policy| {
        checks
            .iter()
            .filter_map(move |check| {
                Some(format!("policy {:?}: {}", policy.name, check(policy, settings)?))
            })
            .collect::<Vec<_>>()
    };
    settings
        .policies
        .iter()
        .flat_map(about)
        .chain(settings.exemptions.iter().filter_map(exempts_anonymous))
        .collect()
}

fn exempts_anonymous(exemption: &Exemption) -> Option<String> {
    let is_met = |(name, condition): &(String, Condition)| {
        Key::from(&**name) != Key::Ip && condition.holds_if_absent()
    };
    let all = exemption.when.alternatives().iter().find(|all| all.iter().all(is_met))?;
    (exemption.ips.is_empty() && exemption.policies.is_empty()).then(|| {
        format!("an exemption holds for a request with no {}, so a caller can escape every policy by not signing in; name the values that are exempt, or give it `policies`", all[0].0)
    })
}

fn blocks_all(policy: &Policy, _: &Settings) -> Option<String> {
    let is_for_all = policy.paths.is_empty()
        && policy.methods.is_empty()
        && policy.when.is_empty()
        && policy.key != [Key::Manual];
    let has_exceptions = !(policy.plans.is_empty() && policy.overrides.0.is_empty());
    (policy.limit.is_blocked() && policy.mode == Mode::Enforce && is_for_all && !has_exceptions)
        .then(|| {
            "it refuses every request that is not exempt; give it `when`, `paths` or `methods`"
                .to_owned()
        })
}

/// The first part of the key whose value the caller picks.
fn chosen_part<'a>(policy: &'a Policy, settings: &Settings) -> Option<&'a str> {
    policy
        .key
        .iter()
        .map(Key::name)
        .find(|name| settings.source(name).is_some_and(Source::can_be_forged))
}

fn is_vouched_for(part: &Key, settings: &Settings) -> bool {
    settings.source(part.name()).is_some_and(|source| !source.can_be_forged())
}

fn chosen_key(policy: &Policy, settings: &Settings) -> Option<String> {
    let part = chosen_part(policy, settings).filter(|_| !policy.only_blocks())?;
    let guards = |other: &Policy| {
        let bound = other.key.iter().any(|part| *part == Key::Ip || is_vouched_for(part, settings));
        bound
            && other.mode == Mode::Enforce
            && !other.is_adaptive()
            && !other.limit.is_unlimited()
            && chosen_part(other, settings).is_none()
            && other.missing != Some(Missing::Skip)
            && policy_covers(other, policy)
    };
    (!settings.policies.iter().any(guards)).then(|| {
        format!("a caller can send a new {part} with each request and so never be limited; add a policy keyed by `ip` for the same requests")
    })
}

fn chosen_plan(policy: &Policy, settings: &Settings) -> Option<String> {
    let source = settings
        .source("plan")
        .filter(|source| source.can_be_forged() && !policy.plans.is_empty())?;
    Some(format!(
        "the plan is read from `{source}`, so a caller can pick its own unless a gateway overwrites it; use `extension`"
    ))
}

fn unreachable(policy: &Policy, settings: &Settings) -> Option<String> {
    if policy.key != [Key::Manual]
        && settings.exemptions.iter().any(|exemption| exempts_all_of(exemption, policy, settings))
    {
        return Some(
            "it can never refuse, because an exemption covers all of its requests".to_owned(),
        );
    }
    // Of two that are equal, the later one is reported.
    let place = |of: &Policy| settings.policies.iter().position(|policy| policy.name == of.name);
    let hides = |other: &&Policy| {
        hides(other, policy, settings)
            && (place(other) < place(policy) || !hides(policy, other, settings))
    };
    let other = settings.policies.iter().find(hides)?;
    Some(format!(
        "it can never be reached, because {:?} refuses the same callers first; lower it or drop it",
        other.name
    ))
}

/// Whether all that `strict` admits fits within `lax`.
fn hides(strict: &Policy, lax: &Policy, settings: &Settings) -> bool {
    let plain = |policy: &Policy| {
        !policy.is_adaptive()
            && !policy.limit.is_blocked()
            && policy.unit.is_none()
            && policy.count_bytes.is_none()
            && policy.cost.is_none()
            && policy.costs.is_empty()
            && policy.key != [Key::Manual]
            && !policy.is_metered()
            && policy
                .plans
                .values()
                .chain(policy.overrides.0.values())
                .all(|allowance| *allowance != Allowance::Blocked)
    };
    let same_callers = strict.key.iter().all(|part| {
        *part == Key::Global
            || lax.key.contains(part) && (*part == Key::Ip || strict.missing == lax.missing)
    });
    let comparable = plain(strict)
        && plain(lax)
        && same_callers
        && (strict.key == [Key::Global] || prefixes_cover((strict, settings), (lax, settings)))
        && strict.mode == Mode::Enforce
        && (lax.local || !strict.local)
        && strict.count_statuses.is_empty()
        && strict.plans.is_empty()
        && strict.overrides.0.is_empty()
        && policy_covers(strict, lax)
        && settings.exemptions.iter().all(|exemption| {
            !exemption.lifts(strict, settings)
                || exemption.lifts(lax, settings)
                    && (Exemption::suffix_lifts(lax)
                        || !Exemption::suffix_lifts(strict)
                        || !exemption.paths.iter().any(|path| Exemption::is_by_suffix(path)))
        });

    let limit = strict.effective_limit();
    let at_once = match strict.effective_algorithm() {
        Algorithm::FixedWindow | Algorithm::SlidingWindow => 2 * limit.count(),
        _ => strict.capacity(&limit),
    };
    comparable
        && lax.limits().all(|other| {
            let within = |periods: u64| {
                u128::from(at_once)
                    + u128::from(limit.count()) * u128::from(periods * seconds(&other))
                        / u128::from(seconds(&limit))
            };
            match (limit.period() == Period::AtOnce, lax.effective_algorithm().for_limit(&other)) {
                (slots, Algorithm::Concurrency | Algorithm::Adaptive) => {
                    slots && limit.count() <= other.count()
                }
                (true, _) => false,
                // Whatever renews spends a lifetime in the end.
                _ if other.period() == Period::Lifetime => {
                    limit.period() == Period::Lifetime && limit.count() <= other.count()
                }
                (_, Algorithm::TokenBucket | Algorithm::LeakyBucket) => {
                    !is_slower(&other, &limit) && at_once <= lax.capacity(&other)
                }
                (_, Algorithm::SlidingWindow) => within(2) <= other.count().into(),
                (_, Algorithm::FixedWindow | Algorithm::SlidingLog) => {
                    within(1) <= other.count().into()
                }
                _ => false,
            }
        })
}

fn unlabelled(policy: &Policy, settings: &Settings) -> Option<String> {
    let lacks_label = policy.label.is_empty()
        && policy.key != [Key::Global]
        && (policy.is_metered() || !policy.thresholds.is_empty());
    let is_app_given = |part: &&Key| **part == Key::Manual || is_vouched_for(part, settings);
    let part = policy.key.iter().find(is_app_given).filter(|_| lacks_label)?;
    Some(format!(
        "its exports and events show each caller only as a fingerprint; if the value is safe to keep, add label = {:?}",
        part.name()
    ))
}

fn kept_only_in_memory(policy: &Policy, settings: &Settings) -> Option<String> {
    let is_unchosen = settings.file == StoreFile::Unset;
    let long = policy.limits().find(|limit| is_unchosen && seconds(limit) >= 86_400)?;
    let fix = match settings.redis {
        None => "add `store.file` or [store.redis]",
        Some(_) if policy.local => "drop `local`",
        Some(_) => return None,
    };
    Some(format!(
        "{long} is counted in memory, so each restart forgets it and each instance grants all of it; {fix}"
    ))
}
