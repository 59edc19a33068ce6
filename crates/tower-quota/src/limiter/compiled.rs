//! One policy, prepared for requests.

use std::collections::HashMap;
use std::sync::atomic::AtomicBool;

use tower_quota_core::{Account, KeyPart, Limit, Period, Rule, Store};
use tower_quota_wire::REQUESTS;

use super::instruments::Instruments;
use crate::pattern::Patterns;
use crate::policy::{Allowance, Condition, Key, Mode, PLAN, Policy, Settings, Source};
use crate::request::host;
use crate::word;

#[derive(Debug)]
pub(super) struct Compiled {
    pub(super) policy: Policy,
    pub(super) account: Account,
    pub(super) limit: Limit,
    pub(super) patterns: Patterns,
    /// One for each of the policy's `costs`.
    pub(super) cost_patterns: Vec<Patterns>,
    /// One for each part of the key, where it is an identity.
    pub(super) sources: Vec<Option<Source>>,
    pub(super) conditions: Vec<(String, Source, Condition)>,
    /// Present if there are plans to choose from.
    pub(super) plan_source: Option<Source>,
    overrides: HashMap<KeyPart<'static>, Allowance>,
    /// Policies with the same number have the same key value in any request.
    pub(super) key_class: u32,
    /// It applies to every request.
    pub(super) unconditional: bool,
    /// It has no plans and no overrides.
    pub(super) uniform: bool,
    /// Its key is `ip` alone.
    pub(super) by_address: bool,
    /// Its charges are often refunded, in whole or in part.
    pub(super) refundable: bool,
    pub(super) advertised: bool,
    pub(super) unit: String,
    pub(super) reason: String,
    pub(super) scope: Vec<String>,
    pub(super) instruments: Instruments,
    /// Whether the warning about its `when` has been given.
    pub(super) warned: AtomicBool,
}

impl Compiled {
    pub(super) fn new(
        policy: &Policy,
        settings: &Settings,
        earlier: &[Self],
        store: &dyn Store,
    ) -> Self {
        let scope: Vec<_> = policy.key.iter().map(|part| part.name().to_owned()).collect();
        let mut rule = Rule::new(&policy.name, policy.effective_algorithm());
        rule.key = word::canonical(&scope.join(","));
        rule.max_wait = policy.effective_max_wait().into();
        rule.block_for = policy.block_for.unwrap_or_default().into();
        rule.shadow = policy.mode == Mode::Shadow;
        rule.max_keys = settings.max_keys;
        rule.local = policy.local;
        rule.on_failure = policy.on_failure.unwrap_or(settings.on_failure);

        let source = |name: &str| settings.source(name).cloned();
        let sources: Vec<_> = policy.key.iter().map(|part| source(part.name())).collect();
        let by_pattern = policy.key.contains(&Key::Route)
            || sources.iter().any(|source| matches!(source, Some(Source::Path(_))));
        let same_key = |other: &Self| {
            other.policy.key == policy.key
                && other.policy.missing == policy.missing
                && (!by_pattern || other.policy.paths == policy.paths)
        };
        let condition = |(name, condition): &(String, Condition)| {
            let source = source(name)?;
            let condition = match condition {
                Condition::OneOf(values) => Condition::OneOf(
                    values.iter().map(|value| as_read(value, Some(&source))).collect(),
                ),
                other => other.clone(),
            };
            Some((name.clone(), source, condition))
        };
        let overridden = |(value, &allowance): (&String, &Allowance)| {
            (key_part(&policy.key[0], sources[0].as_ref(), value, settings), allowance)
        };

        Self {
            account: store.open(rule),
            limit: policy.effective_limit(),
            patterns: Patterns::new(&policy.paths),
            cost_patterns: policy.costs.iter().map(|route| Patterns::new(&route.paths)).collect(),
            conditions: policy.when.iter().filter_map(condition).collect(),
            plan_source: source(PLAN).filter(|_| !policy.plans.is_empty()),
            overrides: policy.overrides.0.iter().map(overridden).collect(),
            key_class: earlier.iter().position(same_key).unwrap_or(earlier.len()) as u32,
            refundable: !policy.is_concurrency()
                && (!policy.count_statuses.is_empty() || policy.effective_unit() != REQUESTS),
            unconditional: policy.paths.is_empty()
                && policy.methods.is_empty()
                && policy.when.is_empty(),
            uniform: policy.plans.is_empty() && policy.overrides.0.is_empty(),
            by_address: policy.key == [Key::Ip],
            advertised: policy.advertise && policy.mode == Mode::Enforce,
            unit: policy.effective_unit().to_owned(),
            reason: policy.effective_reason(),
            warned: AtomicBool::new(false),
            instruments: Instruments::new(&policy.name),
            // The overrides are in the map above; a second copy of thousands would be waste.
            policy: Policy { overrides: <_>::default(), ..policy.clone() },
            sources,
            scope,
        }
    }

    #[inline]
    pub(super) fn has_overrides(&self) -> bool {
        !self.overrides.is_empty()
    }

    pub(super) fn overridden(&self, key: &[KeyPart<'_>]) -> Option<Allowance> {
        let overrides: &HashMap<KeyPart<'_>, _> = &self.overrides;
        match key {
            [part] => overrides.get(part).copied(),
            _ => None,
        }
    }

    pub(super) fn planned(&self, plan: Option<&[u8]>) -> Allowance {
        let listed = plan.and_then(|plan| self.policy.plans.get(std::str::from_utf8(plan).ok()?));
        listed.copied().unwrap_or(Allowance::Limited(self.limit))
    }

    /// Whether a limit from the app is of this policy's kind: a rate, or a number at once.
    pub(super) fn accepts(&self, limit: &Limit) -> bool {
        (limit.period() == Period::AtOnce) == (self.limit.period() == Period::AtOnce)
    }

    /// Whether a response with `status` keeps its charge.
    #[inline]
    pub(super) fn counts(&self, status: impl FnOnce() -> u16) -> bool {
        let counted = &self.policy.count_statuses;
        counted.is_empty() || {
            let status = status();
            counted.iter().any(|range| range.contains(&status))
        }
    }
}

/// The value that a request would give for a part that a person or a program wrote as `text`.
pub(super) fn key_part(
    part: &Key,
    source: Option<&Source>,
    text: &str,
    settings: &Settings,
) -> KeyPart<'static> {
    let value = match (part, text.parse()) {
        (Key::Ip, Ok(address)) => return KeyPart::Address(settings.client_ip.key(address)),
        (Key::Method, _) if text.eq_ignore_ascii_case("HEAD") => "GET".to_owned(),
        (Key::Method, _) => text.to_ascii_uppercase(),
        _ => as_read(text, source),
    };
    KeyPart::Value(value.into_bytes().into())
}

fn as_read(text: &str, source: Option<&Source>) -> String {
    match source {
        Some(Source::Host) => String::from_utf8_lossy(&host(text.as_bytes())).into_owned(),
        _ => text.to_owned(),
    }
}
