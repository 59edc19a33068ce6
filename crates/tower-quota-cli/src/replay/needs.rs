//! What each policy needs of a request, and so which policies the logs can feed.

use std::collections::BTreeMap;

use http::Request;
use tower_quota::store::KeyPart;
use tower_quota::{Algorithm, Condition, Key, Missing, Policy, Settings, Source};

use super::feed::{Feed, REQUEST_BYTES, RESPONSE_BYTES};
use crate::log::{Logs, Parts, Summary};
use crate::{Error, load};

/// Each with its word, and its name in `--field`.
const PARTS: [(Parts, &str, &str); 3] = [
    (Parts::ADDRESS, "address", "ip"),
    (Parts::METHOD, "method", "method"),
    (Parts::PATH, "path", "path"),
];

/// By the name of each policy that is not simulated, why not.
pub(super) type LeftOut = BTreeMap<String, String>;

/// Returns the settings to simulate. The lines that lack something which those need are skipped.
pub(super) fn divide(
    settings: &Settings,
    feed: &mut Feed,
    logs: &mut Logs,
) -> Result<(Settings, LeftOut), Error> {
    feed.use_what_is_in(&logs.summary);
    let mut left_out: LeftOut = settings
        .policies
        .iter()
        .filter_map(|policy| {
            Some((policy.name.clone(), lack(policy, settings, feed, &logs.summary)?))
        })
        .collect();
    let mut needed = Parts::default();
    for name in falling_back(simulated(settings, &left_out, feed), feed, logs)? {
        if logs.summary.has(Parts::ADDRESS) {
            needed = Parts::ADDRESS;
        } else {
            left_out.insert(name, absent("address for the requests that lack its key", "ip"));
        }
    }
    for policy in settings.policies.iter().filter(|policy| !left_out.contains_key(&policy.name)) {
        needed = needed | own_needs(policy, settings) | exemptions_needs(policy, settings);
    }
    logs.summary.settle(needed)?;
    Ok((simulated(settings, &left_out, feed), left_out))
}

/// The policies that would key some request by its address, where its line has none. Only the limiter can tell whether a
/// request lacks an identity and is not exempt, so it is asked.
fn falling_back(
    settings: Settings,
    feed: &mut Feed,
    logs: &mut Logs,
) -> Result<Vec<String>, Error> {
    let may_fall_back = |policy: &Policy| policy.missing == Some(Missing::Ip);
    if logs.summary.always_has(Parts::ADDRESS) || !settings.policies.iter().any(may_fall_back) {
        return Ok(Vec::new());
    }
    let mut policies: Vec<_> =
        settings.policies.iter().map(|policy| (policy.name.clone(), false)).collect();
    let (limiter, mut request) = (load::in_memory(settings)?.build(), Request::new(()));
    logs.for_each(None, |_, _, entry| {
        if entry.peer.is_none() {
            feed.fill(&mut request, entry);
            for ((_, falls_back), explained) in policies.iter_mut().zip(limiter.explain(&request)) {
                let is_address = |part: &KeyPart<'_>| matches!(part, KeyPart::Address(_));
                *falls_back |=
                    explained.is_ok_and(|explained| explained.key.iter().any(is_address));
            }
        }
        Ok(())
    })?;
    Ok(policies.into_iter().filter(|(_, falls_back)| *falls_back).map(|(name, _)| name).collect())
}

fn simulated(settings: &Settings, left_out: &LeftOut, feed: &Feed) -> Settings {
    let mut simulated = settings.clone().headers([]);
    simulated.policies.retain(|policy| !left_out.contains_key(&policy.name));
    for policy in &mut simulated.policies {
        // Lists of callers, events and the order of layers change no decision.
        (policy.label, policy.thresholds, policy.before_auth) = (Vec::new(), Vec::new(), false);
        // A line without the app's own identity was turned away before the limiter.
        let sources: Vec<_> =
            policy.key.iter().filter_map(|part| settings.source(part.name())).collect();
        let default =
            if sources.contains(&&Source::Extension) { Missing::Skip } else { Missing::Ip };
        policy.missing = policy.missing.or((!sources.is_empty()).then_some(default));
    }
    simulated.exemptions.retain_mut(|exemption| {
        let all = exemption.policies.is_empty();
        exemption
            .policies
            .retain(|name| !left_out.keys().any(|left| left.eq_ignore_ascii_case(name)));
        all || !exemption.policies.is_empty()
    });
    for (name, source) in &mut simulated.identities {
        if *source != Source::Host && feed.feeds(name, settings) {
            *source = Source::Extension;
        }
    }
    load::with_stated_claims(simulated)
}

fn is_in_target(source: &Source) -> bool {
    matches!(source, Source::Query(_) | Source::Path(_))
}

fn own_needs(policy: &Policy, settings: &Settings) -> Parts {
    let costs = policy.costs.iter().map(|case| (&case.methods, &case.paths));
    let priorities = policy.priorities.iter().map(|case| (&case.methods, &case.paths));
    let filters = costs
        .chain(priorities)
        .chain([(&policy.methods, &policy.paths)])
        .map(|(methods, paths)| Parts::of(false, !methods.is_empty(), !paths.is_empty()));
    let values = policy.names().map(|name| needs_of_name(name, settings));
    filters.chain(values).fold(Parts::default(), |all, parts| all | parts)
}

fn needs_of_name(name: &str, settings: &Settings) -> Parts {
    let (key, source) = (Key::from(name), settings.source(name));
    Parts::of(
        key == Key::Ip,
        key == Key::Method,
        key == Key::Route || source.is_some_and(is_in_target),
    )
}

pub(super) fn is_secret(condition: &Condition) -> bool {
    matches!(condition.without_negation().0, Condition::Secret(_))
}

/// The names in the conditions of its exemptions. No log should hold a secret, so a request is taken not to have one.
fn exempting_names<'a>(
    policy: &'a Policy,
    settings: &'a Settings,
) -> impl Iterator<Item = &'a str> {
    let exemptions = settings.exemptions.iter().filter(|exemption| exemption.names(&policy.name));
    let conditions = exemptions.flat_map(|exemption| exemption.when.conditions());
    conditions.filter(|(_, condition)| !is_secret(condition)).map(|(name, _)| name.as_str())
}

fn exemptions_needs(policy: &Policy, settings: &Settings) -> Parts {
    let exemptions = settings.exemptions.iter().filter(|exemption| exemption.names(&policy.name));
    let filters = exemptions
        .map(|one| Parts::of(!one.ips.is_empty(), !one.methods.is_empty(), !one.paths.is_empty()));
    let values = exempting_names(policy, settings).map(|name| needs_of_name(name, settings));
    filters.chain(values).fold(Parts::default(), |all, parts| all | parts)
}

fn absent(what: &str, field: &str) -> String {
    format!("the log has no {what}; if it does, add --field {field}=PATH")
}

/// Why the policy cannot be simulated.
fn lack(policy: &Policy, settings: &Settings, feed: &Feed, logs: &Summary) -> Option<String> {
    let unfed = |name: &&str| {
        settings.source(name).is_some_and(|source| !is_in_target(source))
            && !feed.feeds(name, settings)
    };
    let lacking =
        |needs: Parts| PARTS.into_iter().find(|(part, ..)| needs.has(*part) && !logs.has(*part));
    let unit = policy.effective_unit();
    let mut sizes = policy.count_bytes.iter().flat_map(|counted| {
        [
            (counted.has_request(), "request", REQUEST_BYTES),
            (counted.has_response(), "response", RESPONSE_BYTES),
        ]
    });
    let unfed_size = sizes.find(|&(counts, _, field)| counts && !feed.feeds(field, settings));
    let why = if policy.is_adaptive() {
        "it goes by how the live service responds to its limit, which no log shows".to_owned()
    } else if policy.key == [Key::Manual] {
        "its key comes from a handler".to_owned()
    } else if policy.conditions().any(|(_, condition)| is_secret(condition)) {
        "it goes by a secret, which no log shows".to_owned()
    } else if let Some(name) = policy.names().find(unfed) {
        absent(name, name)
    } else if let Some(name) = exempting_names(policy, settings).find(unfed) {
        absent(&format!("{name}, which an exemption needs"), name)
    } else if let Some((_, word, field)) = lacking(own_needs(policy, settings)) {
        absent(word, field)
    } else if let Some((_, word, field)) = lacking(exemptions_needs(policy, settings)) {
        absent(&format!("{word}, which an exemption needs"), field)
    } else if policy.key.contains(&Key::Route) && policy.paths.is_empty() {
        "the log has paths but not the router's patterns; give the policy `paths`".to_owned()
    } else if policy.effective_algorithm() == Algorithm::Concurrency {
        if logs.has_duration() {
            return None;
        }
        absent("duration", "duration")
    } else if let Some((_, body, field)) = unfed_size {
        absent(&format!("size of the {body}"), field)
    } else if unit != "requests"
        && policy.count_bytes.is_none()
        && policy.costs.is_empty()
        && !feed.feeds(unit, settings)
    {
        absent(unit, unit)
    } else if !policy.count_statuses.is_empty() && !logs.has_status() {
        absent("status", "status")
    } else {
        return None;
    };
    Some(why)
}
