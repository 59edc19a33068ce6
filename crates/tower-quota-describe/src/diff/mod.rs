//! What a new file changes for clients. A change counts as breaking unless it can be shown to
//! limit nobody more.
//!
//! The tables of settings give each setting an aspect, and say when it breaks. The matches here put each aspect
//! into words, and work out whether it has become tighter.

mod exemptions;
mod policy;

use tower_quota::internal::FileAspect;
use tower_quota::{Allowance, ClientIp, Mode, Policy, Settings};

use crate::reach::policy_covers;
use crate::text::{list, number, printable};
use crate::{resets, words};

/// One thing that a new file changes.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Change {
    /// A client that works today may be refused, or misread a refusal.
    pub is_breaking: bool,
    /// It names no override, since that may be an API key.
    pub text: String,
}

#[derive(Default)]
struct Changes(Vec<Change>);

impl Changes {
    fn add(&mut self, is_breaking: bool, text: &str) {
        self.0.push(Change { is_breaking, text: printable(text) });
    }

    fn compare(&mut self, what: &str, [old, new]: [String; 2], is_breaking: bool) {
        if old != new {
            self.add(is_breaking, &format!("{what} changes from {old} to {new}"));
        }
    }
}

/// What changes when `new` replaces `old`, with the breaking changes first.
pub fn changes(old: &Settings, new: &Settings) -> Vec<Change> {
    let ([old, new], mut changes) = (&[old, new].map(as_clients_see_it), Changes::default());
    for &aspect in FileAspect::ALL {
        let mut compare = |what: &str, show: &dyn Fn(&Settings) -> String| {
            changes.compare(what, [old, new].map(show), aspect.breaks(old, new, false));
        };
        match aspect {
            FileAspect::Policies => compare_policies(&mut changes, old, new),
            FileAspect::Exemptions => exemptions::compare(&mut changes, old, new),
            FileAspect::Identities => compare_identities(&mut changes, old, new),
            FileAspect::Tokens => {
                // Adding or dropping [jwt] shows in the identities and the policies that go with it.
                if let (Some(before), Some(after)) = (&old.jwt, &new.jwt) {
                    let is_breaking = aspect.breaks(old, new, false);
                    changes.compare(
                        "what makes a token valid",
                        [before, after].map(words::tokens),
                        is_breaking,
                    );
                }
            }
            FileAspect::Proxies => {
                compare("the client's address", &|file| address(&file.client_ip))
            }
            FileAspect::Ipv6Prefix => {
                compare("the IPv6 prefix that makes one caller", &|file| {
                    format!("/{}", file.client_ip.ipv6_prefix)
                });
            }
            FileAspect::Dialects => compare("the dialect of the headers", &|file| {
                format!("[{}]", list(file.headers.iter().map(|dialect| dialect.name()), "and"))
            }),
            FileAspect::ProblemType => {
                compare("the problem type", &|file| file.problem_type.clone())
            }
            FileAspect::MaxKeys => {
                compare("the most keys in memory for a policy", &|file| {
                    number(file.max_keys as u64)
                });
            }
            FileAspect::Store if old.file.path() != new.file.path() || old.redis != new.redis => {
                let text =
                    "the store file or the connection to Redis changes, which needs a restart";
                changes.add(aspect.breaks(old, new, false), text);
            }
            FileAspect::Store => {}
        }
    }
    changes.0.sort_by_key(|change| !change.is_breaking);
    changes.0
}

/// The settings without what no client can notice: shadow policies, all of a policy that is off but its blocked
/// callers, a prefix that only repeats the file's, and the letter case of plans.
fn as_clients_see_it(settings: &Settings) -> Settings {
    let mut settings = settings.clone();
    settings.policies.retain_mut(|policy| {
        if policy.mode == Mode::Off && !policy.limit.is_blocked() {
            policy.limit = policy.limit.unlimited();
            policy.plans.retain(|_, given| *given == Allowance::Blocked);
            policy.overrides.0.retain(|_, given| *given == Allowance::Blocked);
            return !(policy.plans.is_empty() && policy.overrides.0.is_empty());
        }
        policy.mode == Mode::Enforce
    });
    for policy in &mut settings.policies {
        policy.ipv6_prefix.take_if(|bits| *bits == settings.client_ip.ipv6_prefix);
        policy.plans =
            policy.plans.iter().map(|(plan, &given)| (plan.to_lowercase(), given)).collect();
    }
    settings
}

fn address(client_ip: &ClientIp) -> String {
    let (header, mut proxies) = (client_ip.effective_header(), client_ip.trusted_proxies.clone());
    proxies.sort();
    match client_ip.hops {
        Some(0) => "the peer's, whatever its headers say".to_owned(),
        _ if !client_ip.has_proxy() => "the peer's".to_owned(),
        Some(hops) => format!("entry {hops} from the right of {header}"),
        None => format!("{header} from {}", list(proxies.iter().map(ToString::to_string), "or")),
    }
}

fn compare_policies(changes: &mut Changes, old: &Settings, new: &Settings) {
    let mut gone: Vec<_> =
        old.policies.iter().filter(|policy| new.find(&policy.name).is_none()).collect();
    for policy in &new.policies {
        let name = &policy.name;
        let is_alike = |old: &&Policy| {
            old.key == policy.key && policy_covers(old, policy) && policy_covers(policy, old)
        };
        let Some(before) =
            old.find(name).or_else(|| Some(gone.remove(gone.iter().position(is_alike)?)))
        else {
            let mut allowances = policy.plans.values().chain(policy.overrides.0.values());
            let can_refuse = policy.limit.is_blocked()
                || !policy.limits().all(|limit| limit.is_unlimited())
                || allowances.any(|allowance| *allowance == Allowance::Blocked);
            let (amount, whom) =
                (words::amount(policy, &policy.effective_limit()), words::sharers(policy));
            changes.add(
                can_refuse,
                &format!(
                    "{name} is new: {amount} for {whom}, on {}",
                    words::applies_to(policy, printable)
                ),
            );
            continue;
        };
        policy::compare(changes, (before, old), (policy, new));
        let kept = policy.days_kept(new.keep_usage);
        if before.is_metered() && kept < before.days_kept(old.keep_usage) {
            changes
                .add(false, &format!("{name}: this removes usage older than {kept} days for good"));
        }
        if let Some(reset) = resets::of((before, old), (policy, new)) {
            changes.add(false, &reset);
        }
    }
    for policy in gone {
        changes.add(false, &format!("{} no longer applies", policy.name));
        // A policy that is renamed and changed at once looks like one that goes and one that comes.
        if new.policies.iter().any(|other| old.find(&other.name).is_none()) {
            changes.add(
                false,
                &format!(
                    "{}: its grants, overrides and bans do not pass to a new policy",
                    policy.name
                ),
            );
        }
    }
}

/// A client that goes on sending an identity in the old place has none, and so may be refused or share an address's quota.
fn compare_identities(changes: &mut Changes, old: &Settings, new: &Settings) {
    let in_exemptions = new.exemptions.iter().flat_map(|exemption| exemption.when.conditions());
    let names =
        new.policies.iter().flat_map(Policy::names).chain(in_exemptions.map(|(name, _)| &**name));
    let in_use: Vec<_> = names.filter_map(|name| new.source(name)).collect();
    for (name, after) in &new.identities {
        let Some(before) = old.source(name) else { continue };
        changes.compare(
            &format!("the source of {name}"),
            [before, after].map(ToString::to_string),
            FileAspect::Identities.breaks(
                old,
                new,
                in_use.iter().any(|&used| std::ptr::eq(used, after)),
            ),
        );
    }
}
