//! Validation of what chooses a policy's requests and makes their keys.

use http::header::USER_AGENT;
use tower_quota_core::Priority;

use super::case::Case;
use super::definition::Policy;
use super::error::{Checked, Place};
use super::key::{Key, PLAN, Source};
use super::settings::Settings;
use super::when::{Condition, When};
use crate::syntax::address;
use crate::syntax::pattern::Pattern;
use crate::syntax::word::{self, quote};

const SHORTEST_SECRET: usize = 16;

pub(super) fn check_key(
    policy: &Policy,
    settings: &Settings,
    patterns: &[Pattern],
    place: &Place,
) -> Checked {
    let declared = |name: &str, others: &[Key], place: &Place| {
        declared(name, others, settings, patterns, place)
    };
    let key = place.setting("key");
    key.require(
        !policy.key.is_empty(),
        "the key has no part; for one shared quota write \"global\"",
    )?;
    for (index, part) in policy.key.iter().enumerate() {
        let twice =
            policy.key[..index].iter().any(|earlier| word::same(earlier.name(), part.name()));
        key.item(index)
            .require(!twice, format_args!("{} is there twice; drop one", quote(part.name())))?;
        if let Key::Identity(name) = part {
            declared(name, &Key::BUILT_IN, &key.item(index))?;
        }
    }
    place.setting("missing").require(
        policy.missing.is_none() || policy.key.iter().any(|part| matches!(part, Key::Identity(_))),
        "the key has no identity that could be missing; drop this setting",
    )?;
    check_when(&policy.when, settings, patterns, place)?;

    if !policy.key.contains(&Key::Manual) {
        if !policy.plans.is_empty() {
            declared(PLAN, &[], &place.setting("plans"))?;
        }
        return Ok(());
    }
    key.require(policy.key.len() == 1, "\"manual\" stands alone; the handler gives every part")?;
    let unused = [
        ("paths", !policy.paths.is_empty()),
        ("methods", !policy.methods.is_empty()),
        ("when", !policy.when.is_empty()),
        ("costs", !policy.costs.is_empty()),
        ("before_auth", policy.before_auth),
    ];
    place.forbid(&unused, "a manual policy never sees the request; drop this setting")
}

/// Before authentication, the app has set no identity.
pub(super) fn check_before_auth(policy: &Policy, settings: &Settings, place: &Place) -> Checked {
    match policy.names().find(|name| settings.source(name) == Some(&Source::Extension)) {
        Some(name) if policy.before_auth => Err(place.setting("before_auth").error(format_args!(
            "{} is an `extension` identity, which only authentication gives; go by the address or a header, or drop this setting",
            quote(name)
        ))),
        _ => Ok(()),
    }
}

/// `others` are the built-in names that would do in this place.
fn declared(
    name: &str,
    others: &[Key],
    settings: &Settings,
    patterns: &[Pattern],
    place: &Place,
) -> Checked {
    match settings.source(name) {
        None => {
            let identities = settings.identities.iter().map(|(name, _)| &**name);
            let known: Vec<_> = identities.chain(others.iter().map(Key::name)).collect();
            let fix = match known.is_empty() {
                true => String::new(),
                false => format!(", or {}", word::suggest(name, &known)),
            };
            let name = quote(name);
            Err(place.error(format_args!("the identity {name} is not declared; add it under [identity]{fix}")))
        }
        Some(Source::Path(parameter)) => place.require(
            !patterns.is_empty() && patterns.iter().all(|pattern| pattern.has_parameter(parameter)),
            format_args!("{} is read from the path, so the policy needs `paths` that each have {{{parameter}}}", quote(name)),
        ),
        Some(_) => Ok(()),
    }
}

/// Each condition with its name and its place.
fn placed<'a>(
    when: &'a When,
    place: &'a Place,
) -> impl Iterator<Item = (&'a str, &'a Condition, Place)> {
    when.alternatives().iter().enumerate().flat_map(move |(index, all)| {
        all.iter().map(move |(name, condition)| {
            (&**name, condition, place.setting("when").item(index).setting(name))
        })
    })
}

pub(super) fn check_when(
    when: &When,
    settings: &Settings,
    patterns: &[Pattern],
    place: &Place,
) -> Checked {
    for (name, condition, place) in placed(when, place) {
        let plain = condition.without_negation().0;
        match (Key::from(name), plain) {
            (Key::Identity(_), _) => declared(name, &[Key::Ip], settings, patterns, &place)?,
            (Key::Ip, Condition::OneOf(values)) => {
                for (index, text) in values.iter().enumerate() {
                    let unusable = |fix| {
                        place.item(index).error(format_args!("cannot use {}: {fix}", quote(text)))
                    };
                    address::parse_range(text).map_err(unusable)?;
                }
            }
            (Key::Ip, _) => {
                return Err(place.error("write addresses or ranges, like \"10.0.0.0/8\""));
            }
            (Key::Route, _) => return Err(place.error("to choose routes, give the policy `paths`")),
            (Key::Method, _) => {
                return Err(place.error("to choose methods, give the policy `methods`"));
            }
            (Key::Global | Key::Manual, _) => {
                return Err(place
                    .error("this has no value to compare; a condition is on `ip` or an identity"));
            }
        }
        check_values(plain, settings.source(name), &place)?;
    }
    for (index, all) in when.alternatives().iter().enumerate() {
        let lists =
            all.iter().filter(|(name, one)| one.ranges(name).is_some() && !one.holds_if_absent());
        place
            .setting("when")
            .item(index)
            .setting(Key::Ip.name())
            .require(lists.count() < 2, "this is given twice; write one list")?;
    }
    Ok(())
}

fn check_values(condition: &Condition, source: Option<&Source>, place: &Place) -> Checked {
    let texts = match condition {
        Condition::OneOf(values) => values.clone(),
        Condition::Matches(values) => values.iter().map(ToString::to_string).collect(),
        Condition::Secret(secret) => {
            place.require(
                source != Some(&Source::Host),
                "a host is no secret; read it from a header",
            )?;
            return place.require(
                secret.bytes.trim_ascii().len() >= SHORTEST_SECRET,
                "a secret needs at least 16 bytes, so that it cannot be guessed; `openssl rand -hex 16` makes one",
            );
        }
        _ => return Ok(()),
    };
    place.require(
        !texts.is_empty() && !texts.iter().any(String::is_empty),
        "an empty value counts as absent; write false for that",
    )?;
    let is_pattern = |text: &str| matches!(condition, Condition::Matches(_)) && text.contains('*');
    // After a digit, as in `curl/8.*`, the dot is meant.
    let has_any_run = |text: &String| {
        text.match_indices(".*").any(|(at, _)| !text[..at].ends_with(|c: char| c.is_ascii_digit()))
    };
    place.require(
        source != Some(&Source::Header(USER_AGENT))
            || !texts.iter().any(|text| is_pattern(text) && has_any_run(text)),
        "a value is not a regular expression; write `*` in place of `.*`, as in \"*Bot*\"",
    )?;
    let is_host = |text: &str| {
        let allowed = if is_pattern(text) { ".-_*" } else { ".-_*:[]" };
        !text.starts_with('.')
            && text.chars().all(|c| c.is_ascii_alphanumeric() || allowed.contains(c))
    };
    match texts.iter().find(|text| source == Some(&Source::Host) && !is_host(text)) {
        Some(text) => Err(place.error(format_args!(
            "{} is not a host; write one like \"api.example.com\", or \"*.example.com\" for those under a domain, in ASCII and with no port", quote(text)
        ))),
        None => Ok(()),
    }
}

/// For conditions that are to a caller's advantage. `gain` is what it could do by meeting one at will.
pub(super) fn forbid_forgeable(
    when: &When,
    settings: &Settings,
    place: &Place,
    gain: &str,
) -> Checked {
    for (name, condition, place) in placed(when, place) {
        let is_secret = matches!(condition.without_negation(), (Condition::Secret(_), false));
        if let Some(source) =
            settings.source(name).filter(|source| source.can_be_forged() && !is_secret)
        {
            return Err(place.error(format_args!(
                "this is read from `{source}`, so a caller could {gain}; use an `extension` or `jwt` identity, or {{ secret_env = \"NAME\" }}"
            )));
        }
    }
    Ok(())
}

/// `patterns` are the policy's own, and `otherwise` says what to do with an entry for all requests.
pub(super) fn check_case<T>(
    case: &Case<T>,
    settings: &Settings,
    patterns: &[Pattern],
    place: &Place,
    otherwise: &str,
) -> Checked {
    place.require(
        !(case.paths.is_empty() && case.methods.is_empty() && case.when.is_empty()),
        format_args!("give this entry `paths`, `methods` or `when`, or {otherwise}"),
    )?;
    check_when(&case.when, settings, patterns, place)
}

pub(super) fn check_priorities(
    policy: &Policy,
    settings: &Settings,
    patterns: &[Pattern],
    place: &Place,
) -> Checked {
    let place = place.setting("priorities");
    for (index, case) in policy.priorities.iter().enumerate() {
        place.require(
            !policy.effective_max_wait().is_zero() || policy.is_adaptive(),
            "priorities order a queue; add `max_wait`",
        )?;
        place.require(
            policy.is_adaptive() || policy.local || !settings.has_redis(),
            "a queue in Redis has no priorities; set `local = true`",
        )?;
        check_case(case, settings, patterns, &place.item(index), "drop it")?;
        if case.value > Priority::Low {
            forbid_forgeable(&case.when, settings, &place.item(index), "raise its own priority")?;
        }
    }
    Ok(())
}
