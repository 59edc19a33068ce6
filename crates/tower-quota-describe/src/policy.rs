//! One policy or exemption, for its operator.

use tower_quota::{Exemption, Key, Missing, Mode, Policy, Settings, Source};

use crate::text::{counted, list, printable};
use crate::words;

/// A sentence on whom an exemption covers.
pub fn exemption(exemption: &Exemption) -> String {
    let from = list(exemption.ips.iter().map(ToString::to_string), "or");
    let from = if from.is_empty() { from } else { format!(" from {from}") };
    let policies = if exemption.policies.is_empty() {
        "every policy".to_owned()
    } else {
        list(&exemption.policies, "and")
    };
    let suffix = match exemption.paths.iter().any(|path| Exemption::is_by_suffix(path)) {
        true => " A path that goes by its suffix lifts no policy that has `paths` or is blocked.",
        false => "",
    };
    format!(
        "Exempt from {policies}: {}{from}{}.{suffix}",
        words::requests(&exemption.methods, &exemption.paths, printable),
        words::provided(&exemption.when, printable)
    )
}

/// Sentences on all that `policy`, which is one of `settings`, does.
pub fn policy(policy: &Policy, settings: &Settings) -> Vec<String> {
    let amount = words::amount(policy, &policy.effective_limit());
    let mut sentences = vec![
        match policy.is_adaptive() {
            true => format!(
                "Allows {amount}, in each process. The rest get 503{}.",
                words::fairness(policy)
            ),
            false if policy.only_blocks() => "Refuses with 403.".to_owned(),
            false if policy.limit.is_blocked() => format!(
                "Refuses with 403, but for the limits that it gives {}.",
                words::sharers(policy)
            ),
            false => format!("Allows {amount} to {}.", words::sharers(policy)),
        },
        format!("Applies to {}.", words::applies_to(policy, printable)),
    ];
    if !policy.limit.is_blocked() {
        sentences.push(format!("Worst case: {}.", words::worst_case(policy)));
    }
    sentences.extend(policy.plans.iter().map(|(plan, &allowance)| {
        format!("On the plan {}: {}.", printable(plan), words::allowance(policy, allowance))
    }));
    if !policy.overrides.0.is_empty() {
        sentences.push(format!("It has {}.", counted(policy.overrides.0.len() as u64, "override")));
    }
    sentences.extend(words::terms(policy, printable));
    sentences.extend(words::bookkeeping(policy, settings));
    if settings.exemptions.iter().any(|one| one.names(&policy.name) && !one.lifts(policy, settings))
    {
        sentences.push("It runs before authentication, so no exemption that goes by an `extension` identity lifts it.".to_owned());
    }
    for (name, source) in
        policy.key.iter().map(Key::name).filter_map(|name| Some((name, settings.source(name)?)))
    {
        let absent = match (policy.missing, source) {
            (_, Source::Path(_)) => continue,
            (None, Source::Extension) => "is a 500",
            (None | Some(Missing::Ip), _) => &*format!(
                "is keyed by its {}",
                words::subnet(policy).as_deref().unwrap_or("address")
            ),
            (Some(Missing::Skip), _) => "is not limited",
            (Some(_), _) => "is a 400",
        };
        sentences.push(format!(
            "The {name} comes from `{}`; a request without one {absent}.",
            printable(&source.to_string())
        ));
    }
    sentences.push(match (policy.mode, policy.advertise) {
        (Mode::Off, _) if policy.limit.is_blocked() => "It is off, but for its bans.".to_owned(),
        (Mode::Off, _) => "It is off, but for its bans, blocked plans and meter.".to_owned(),
        _ if !policy.only_blocks() && policy.limits().all(|limit| limit.is_unlimited()) => {
            "It is never in the headers.".to_owned()
        }
        (Mode::Shadow, _) => "It only reports what it would refuse.".to_owned(),
        (_, true) => format!("Its reason is {}.", policy.effective_reason()),
        (_, false) => format!(
            "Its reason is {}, and it is hidden until it refuses.",
            policy.effective_reason()
        ),
    });
    sentences
}
