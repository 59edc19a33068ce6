//! What changes about one policy.

use std::collections::BTreeSet;

use tower_quota::internal::PolicyAspect;
use tower_quota::{
    Algorithm, Allowance, Key, Limit, Missing, OnFailure, Period, Policy, Settings, Source,
};

use super::Changes;
use crate::reach::{all_within, is_slower, policy_covers, prefixes_cover};
use crate::text::{counted, printable};
use crate::words;

/// A policy, and the file that it is in.
type Side<'a> = (&'a Policy, &'a Settings);

pub(super) fn compare(changes: &mut Changes, before: Side<'_>, after: Side<'_>) {
    let (old, new) = (before.0, after.0);
    for &aspect in PolicyAspect::ALL {
        let mut compare = |what: &str, show: &dyn Fn(Side<'_>) -> String, is_tighter: bool| {
            let what = format!("{}: {what}", new.name);
            changes.compare(&what, [before, after].map(show), aspect.breaks(old, new, is_tighter));
        };
        match aspect {
            // A shadow policy has been left out, so it shows as one that is new or gone.
            PolicyAspect::Mode => {}
            PolicyAspect::Name => compare("the name", &|(policy, _)| policy.name.clone(), false),
            PolicyAspect::Reason => {
                compare("the reason", &|(policy, _)| policy.effective_reason(), false)
            }
            PolicyAspect::Sharers => {
                let is_wider = old.key != [Key::Global] && !prefixes_cover(before, after);
                let loses_part =
                    !old.key.iter().all(|part| *part == Key::Global || new.key.contains(part));
                compare(
                    "who shares it",
                    &|(policy, _)| words::sharers(policy),
                    loses_part || is_wider,
                );
                if !new.key.contains(&Key::Ip) && !old.key.contains(&Key::Ip) {
                    let subnet = |(policy, _): Side<'_>| {
                        words::subnet(policy).unwrap_or_else(|| "address".to_owned())
                    };
                    compare("what makes one caller by address", &subnet, is_wider);
                }
            }
            PolicyAspect::Requests => {
                compare(
                    "what it applies to",
                    &|(policy, _)| words::applies_to(policy, printable),
                    !policy_covers(old, new),
                );
            }
            PolicyAspect::Unit => compare(
                "the unit",
                &|(policy, _)| {
                    words::bodies(policy).map_or_else(
                        || policy.effective_unit().to_owned(),
                        |bodies| format!("bytes of {bodies}"),
                    )
                },
                false,
            ),
            PolicyAspect::Algorithm => compare(
                "the algorithm",
                &|(policy, _)| policy.effective_algorithm().to_string(),
                false,
            ),
            PolicyAspect::Title => compare(
                "the title",
                &|(policy, _)| format!("{:?}", policy.effective_title()),
                false,
            ),
            PolicyAspect::Detail => compare(
                "the detail",
                &|(policy, _)| format!("{:?}", policy.effective_detail()),
                false,
            ),
            PolicyAspect::Visibility => {
                let show = |(policy, _): Side<'_>| {
                    if policy.advertise { "shown" } else { "hidden" }.to_owned()
                };
                compare("its place in responses", &show, false);
            }
            PolicyAspect::Missing => {
                let is_stricter = without_identity(after) > without_identity(before);
                compare(
                    "a request without its identity",
                    &|side| without_identity(side).1.to_owned(),
                    is_stricter,
                );
            }
            PolicyAspect::Terms => {
                let show = |(policy, _): Side<'_>| {
                    format!("{:?}", words::terms(policy, printable).join(" "))
                };
                compare("the description of its terms", &show, is_dearer(old, new));
            }
            PolicyAspect::Bookkeeping => {
                let show = |(policy, file): Side<'_>| {
                    format!("{:?}", words::bookkeeping(policy, file).join(" "))
                };
                compare("what is kept of its callers", &show, false);
            }
            PolicyAspect::Limits => {
                let plans: BTreeSet<_> =
                    old.plans.keys().chain(new.plans.keys()).map(Some).chain([None]).collect();
                for plan in plans {
                    let what = plan.map_or("the limit".to_owned(), |plan| {
                        format!("the limit of the plan {plan}")
                    });
                    let is_tighter =
                        tightens((old, allowance(old, plan)), (new, allowance(new, plan)));
                    compare(
                        &what,
                        &|(policy, _)| amount(policy, allowance(policy, plan)),
                        is_tighter,
                    );
                }
            }
            PolicyAspect::Overrides => compare_overrides(changes, old, new),
            PolicyAspect::Place => {
                let show = |side: Side<'_>| {
                    if is_shared(side) { "all instances together" } else { "each instance" }
                        .to_owned()
                };
                compare("where it is counted", &show, is_shared(after));
            }
            PolicyAspect::Outage if is_shared(before) && is_shared(after) => {
                let is_stricter = in_an_outage(after) > in_an_outage(before);
                compare(
                    "a request while Redis is down",
                    &|side| in_an_outage(side).1.to_owned(),
                    is_stricter,
                );
            }
            PolicyAspect::Outage => {}
        }
    }
}

/// How strict it is, and in words.
fn without_identity((policy, file): Side<'_>) -> (u8, &'static str) {
    let needs_extension =
        policy.key.iter().any(|part| file.source(part.name()) == Some(&Source::Extension));
    match policy.missing {
        None if needs_extension => (2, "refused with 500"),
        Some(Missing::Skip) => (0, "not limited"),
        Some(Missing::Reject) => (2, "refused"),
        _ => (1, "limited by address"),
    }
}

/// How strict it is, and in words.
fn in_an_outage((policy, file): Side<'_>) -> (u8, &'static str) {
    match policy.rule(file).on_failure {
        OnFailure::Open => (0, "admitted"),
        OnFailure::Local => (1, "limited by each instance"),
        _ => (2, "refused with 503"),
    }
}

fn is_shared((policy, file): Side<'_>) -> bool {
    file.redis.is_some() && !policy.local && !policy.is_adaptive()
}

fn is_dearer(old: &Policy, new: &Policy) -> bool {
    // With the same routes in the same order, prices can be compared one by one.
    let routes = |policy: &Policy| {
        policy
            .costs
            .iter()
            .map(|route| (route.paths.clone(), route.methods.clone(), route.when.clone()))
            .collect::<Vec<_>>()
    };
    let prices = |policy: &Policy| {
        policy
            .costs
            .iter()
            .map(|route| route.value)
            .chain([policy.effective_cost()])
            .collect::<Vec<_>>()
    };
    let dearer = match routes(old) == routes(new) {
        true => prices(new).iter().zip(prices(old)).any(|(new, old)| *new > old),
        false => prices(new).iter().max() > prices(old).iter().min(),
    };
    let counts_more = !all_within(&old.count_statuses, &new.count_statuses, |old, new| {
        old.contains(new.start()) && old.contains(new.end())
    });
    dearer || counts_more
}

/// They are counted and not named, since an override may be an API key.
fn compare_overrides(changes: &mut Changes, old: &Policy, new: &Policy) {
    let values: BTreeSet<_> = old
        .overrides
        .0
        .keys()
        .chain(new.overrides.0.keys())
        .filter(|value| old.overrides.0.get(*value) != new.overrides.0.get(*value))
        .collect();
    let tighter = |value: &&&String| {
        // A caller with no override may be on any plan.
        let possible = |policy: &Policy| match policy.overrides.0.get(**value) {
            Some(&own) => vec![own],
            None => {
                policy.plans.values().copied().chain([policy.effective_limit().into()]).collect()
            }
        };
        possible(old).into_iter().any(|before| {
            possible(new).into_iter().any(|after| tightens((old, before), (new, after)))
        })
    };
    if !values.is_empty() {
        let (all, tighter) =
            (counted(values.len() as u64, "caller"), values.iter().filter(tighter).count());
        let text =
            format!("{}: the overrides change for {all}, and may tighten for {tighter}", new.name);
        changes.add(PolicyAspect::Overrides.breaks(old, new, tighter > 0), &text);
    }
}

fn allowance(policy: &Policy, plan: Option<&String>) -> Allowance {
    plan.and_then(|plan| policy.plans.get(plan)).copied().unwrap_or(policy.effective_limit().into())
}

fn amount(policy: &Policy, allowance: Allowance) -> String {
    match allowance {
        Allowance::Limited(limit) if policy.capacity(&limit) != limit.burst() => {
            format!("{}, {} at once", words::amount(policy, &limit), policy.capacity(&limit))
        }
        allowance => words::allowance(policy, allowance),
    }
}

/// How much an idle caller gets through with no delay.
fn undelayed(policy: &Policy, limit: &Limit) -> u64 {
    match policy.effective_algorithm().for_limit(limit) {
        Algorithm::LeakyBucket => policy.leaky_burst(limit),
        _ => policy.capacity(limit),
    }
}

fn tightens(
    (old_policy, old): (&Policy, Allowance),
    (new_policy, new): (&Policy, Allowance),
) -> bool {
    match (old.limit(), new.limit()) {
        _ if old == Allowance::Blocked || new == Allowance::Blocked => old != Allowance::Blocked,
        (_, None) => false,
        (_, Some(new)) if new.is_unlimited() => false,
        (None, Some(_)) => true,
        (Some(old), Some(new)) => {
            (old.period() == Period::AtOnce) != (new.period() == Period::AtOnce)
                || is_slower(&new, &old)
                || old_policy.passes_burst()
                    && undelayed(new_policy, &new) < undelayed(old_policy, &old)
                || new_policy.capacity(&new) < old_policy.capacity(&old)
        }
    }
}
