//! What a new file changes for clients. A change counts as breaking unless it can be shown to
//! limit nobody more.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use tower_quota::{Allowance, Key, Missing, Mode, Period, Policy, Settings};

use crate::reach::{all_within, exemption_covers, is_slower, policy_covers, prefixes_cover};
use crate::text::{counted, list, printable};
use crate::{Error, Output, load, resets, words};

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// The policy file in force
    old: PathBuf,
    /// The one to replace it
    new: PathBuf,
}

/// Each change, with whether it can break a client.
#[derive(Default)]
struct Changes(Vec<(bool, String)>);

impl Changes {
    fn compare(&mut self, what: &str, old: &str, new: &str, breaks: bool) {
        if old != new {
            self.0.push((breaks, format!("{what} changes from {old} to {new}")));
        }
    }
}

pub(crate) fn run(arguments: &Arguments) -> Result<Output, Error> {
    let [old, new] = [&arguments.old, &arguments.new]
        .map(|path| load::offline(path).map(|settings| (settings, path)));
    let [old, new] = [old?, new?].map(|(mut settings, path)| {
        // The two files are often in different folders, but the new one will take the old one's place.
        let folder =
            std::path::absolute(path).ok().and_then(|path| Some(path.parent()?.to_owned()));
        if let Some(relative) = settings
            .file
            .path()
            .zip(folder)
            .and_then(|(file, folder)| Some(file.strip_prefix(folder).ok()?.to_owned()))
        {
            settings = settings.file(relative);
        }
        settings.policies.retain(|policy| policy.mode == Mode::Enforce);
        let usual = Some(settings.client_ip.ipv6_prefix);
        settings
            .policies
            .iter_mut()
            .filter(|policy| policy.ipv6_prefix == usual)
            .for_each(|policy| policy.ipv6_prefix = None);
        settings
    });
    let mut changes = Changes::default();
    let mut gone: Vec<_> =
        old.policies.iter().filter(|policy| new.find(&policy.name).is_none()).collect();
    for policy in &new.policies {
        let alike = |old: &&Policy| {
            old.key == policy.key && policy_covers(old, policy) && policy_covers(policy, old)
        };
        match old.find(&policy.name).or_else(|| Some(gone.remove(gone.iter().position(alike)?))) {
            Some(before) => {
                compare_policies(&mut changes, (before, &old), (policy, &new));
                let kept = policy.days_kept(new.keep_usage);
                if before.is_metered() && kept < before.days_kept(old.keep_usage) {
                    let name = &policy.name;
                    changes.0.push((
                        false,
                        format!("{name}: this removes usage older than {kept} days for good"),
                    ));
                }
                changes
                    .0
                    .extend(resets::of((before, &old), (policy, &new)).map(|reset| (false, reset)));
            }
            None => {
                let (amount, whom) =
                    (words::amount(policy, &policy.effective_limit()), words::sharers(policy));
                changes.0.push((
                    !policy.limits().all(|limit| limit.is_unlimited())
                        || policy
                            .plans
                            .values()
                            .chain(policy.overrides.0.values())
                            .any(|allowance| *allowance == Allowance::Blocked),
                    format!(
                        "{} is new: {amount} for {whom}, on {}",
                        policy.name,
                        words::applies_to(policy, printable)
                    ),
                ));
            }
        }
    }
    changes
        .0
        .extend(gone.iter().map(|policy| (false, format!("{} no longer applies", policy.name))));
    compare_settings(&mut changes, &old, &new);

    let Changes(mut changes) = changes;
    changes.sort_by_key(|(breaks, _)| !breaks);
    let breaking = changes.iter().filter(|(breaks, _)| *breaks).count() as u64;
    let lines = changes.iter().map(|(breaks, change)| {
        format!("{}: {}\n", if *breaks { "breaking" } else { "    note" }, printable(change))
    });
    let summary = match changes.len() as u64 {
        0 => "Nothing changes for clients.\n".to_owned(),
        all => format!("{} for clients, {breaking} breaking.\n", counted(all, "change")),
    };
    Ok(Output { text: lines.chain([summary]).collect(), passed: breaking == 0 })
}

fn compare_policies(
    changes: &mut Changes,
    (old, old_file): (&Policy, &Settings),
    (new, new_file): (&Policy, &Settings),
) {
    let mut compare = |what: &str, show: &dyn Fn(&Policy) -> String, breaks| {
        changes.compare(&format!("{}: {what}", new.name), &show(old), &show(new), breaks)
    };
    let wider = old.key != [Key::Global] && !prefixes_cover((old, old_file), (new, new_file));
    compare("the name", &|policy| policy.name.clone(), true);
    compare("the reason", &Policy::effective_reason, true);
    compare(
        "who shares it",
        &words::sharers,
        !old.key.iter().all(|part| *part == Key::Global || new.key.contains(part)) || wider,
    );
    if !new.key.contains(&Key::Ip) && !old.key.contains(&Key::Ip) {
        let subnet =
            |policy: &Policy| words::subnet(policy).unwrap_or_else(|| "address".to_owned());
        compare("what makes one caller by address", &subnet, wider);
    }
    compare(
        "what it applies to",
        &|policy| words::applies_to(policy, printable),
        !policy_covers(old, new),
    );
    compare("the unit", &|policy| policy.effective_unit().to_owned(), true);
    compare("the algorithm", &|policy| policy.effective_algorithm().to_string(), false);
    compare("the title", &|policy| format!("{:?}", policy.effective_title()), false);
    compare("the detail", &|policy| format!("{:?}", policy.effective_detail()), false);
    compare(
        "its place in responses",
        &|policy| if policy.advertise { "shown" } else { "hidden" }.to_owned(),
        false,
    );

    let file_of = |policy: &Policy| if std::ptr::eq(policy, old) { old_file } else { new_file };
    let needs_extension = |policy: &Policy| {
        policy.key.iter().any(|part| {
            file_of(policy).source(part.name()) == Some(&tower_quota::Source::Extension)
        })
    };
    let strictness = |policy: &Policy| match policy.missing {
        None if needs_extension(policy) => (2, "refused with 500"),
        Some(Missing::Skip) => (0, "not limited"),
        Some(Missing::Reject) => (2, "refused"),
        _ => (1, "limited by address"),
    };
    compare(
        "a request without its identity",
        &|policy| strictness(policy).1.to_owned(),
        strictness(new) > strictness(old),
    );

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
    let harsher = dearer
        || counts_more
        || old.priorities != new.priorities
        || old.max_queue != new.max_queue && new.effective_max_queue() < old.effective_max_queue()
        || new.block_for > old.block_for
        || new.lease && !old.lease
        || new.effective_max_wait() < old.effective_max_wait();
    compare(
        "the description of its terms",
        &|policy| format!("{:?}", words::terms(policy, printable).join(" ")),
        harsher,
    );

    compare(
        "what is kept of its callers",
        &|policy| format!("{:?}", words::bookkeeping(policy, file_of(policy)).join(" ")),
        false,
    );

    let plans: BTreeSet<_> =
        old.plans.keys().chain(new.plans.keys()).map(Some).chain([None]).collect();
    for plan in plans {
        let what =
            plan.map_or("the limit".to_owned(), |plan| format!("the limit of the plan {plan}"));
        let show = |policy: &Policy| match allowance(policy, &policy.plans, plan) {
            Allowance::Limited(limit) if policy.capacity(&limit) != limit.burst() => {
                format!("{}, {} at once", words::amount(policy, &limit), policy.capacity(&limit))
            }
            allowance => words::allowance(policy, allowance),
        };
        compare(
            &what,
            &show,
            tightens(
                (old, allowance(old, &old.plans, plan)),
                (new, allowance(new, &new.plans, plan)),
            ),
        );
    }
    // Counted and not named, since an override may be an API key.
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
        let tighter = values.iter().filter(tighter).count();
        changes.0.push((
            tighter > 0,
            format!(
                "{}: the overrides change for {}, and may tighten for {tighter}",
                new.name,
                counted(values.len() as u64, "caller")
            ),
        ));
    }

    let counted_in = |policy: &Policy, file: &Settings| {
        if file.redis.is_some() && !policy.local && !policy.is_adaptive() {
            "all instances together"
        } else {
            "each instance"
        }
    };
    let (before, after) = (counted_in(old, old_file), counted_in(new, new_file));
    changes.compare(
        &format!("{}: where it is counted", new.name),
        before,
        after,
        before == "each instance",
    );
}

fn allowance(
    policy: &Policy,
    listed: &BTreeMap<String, Allowance>,
    name: Option<&String>,
) -> Allowance {
    name.and_then(|name| listed.get(name)).copied().unwrap_or(policy.effective_limit().into())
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
                || new_policy.capacity(&new) < old_policy.capacity(&old)
        }
    }
}

fn compare_settings(changes: &mut Changes, old: &Settings, new: &Settings) {
    for (from, to, breaks, verb) in [(old, new, true, "are no longer"), (new, old, false, "become")]
    {
        for exemption in from
            .exemptions
            .iter()
            .filter(|narrow| !to.exemptions.iter().any(|wide| exemption_covers(wide, narrow)))
        {
            let some = if exemption.ips.is_empty() { "" } else { " from some addresses" };
            changes.0.push((
                breaks,
                format!(
                    "{}{some} {verb} exempt",
                    words::requests(&exemption.methods, &exemption.paths, printable)
                ),
            ));
        }
    }
    for (name, source) in &new.identities {
        old.source(name).inspect(|before| {
            changes.compare(
                &format!("the source of {name}"),
                &before.to_string(),
                &source.to_string(),
                false,
            )
        });
    }
    let [before, after] = [old, new].map(|file| file.client_ip.ipv6_prefix);
    changes.compare(
        "the IPv6 prefix that makes one caller",
        &format!("/{before}"),
        &format!("/{after}"),
        after < before,
    );
    let dialects = |file: &Settings| {
        format!("[{}]", list(file.headers.iter().map(|dialect| dialect.name()), "and"))
    };
    changes.compare("the dialect of the headers", &dialects(old), &dialects(new), false);
    changes.compare("the problem type", &old.problem_type, &new.problem_type, false);
}
