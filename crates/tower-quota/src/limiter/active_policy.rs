//! One policy, prepared for requests.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use http::Method;
use tower_quota_core::{Algorithm, KeyPart, Limit, Period, Priority, Rule};
use tower_quota_wire::REQUESTS;

use super::conditions::{ActiveCase, Test, cases, tests};
use super::shedder::Shedder;
use super::skip::{Fault, Skip};
use super::telemetry::Instruments;
use crate::address::{self, Prefixes};
use crate::pattern::Patterns;
use crate::policy::{Allowance, Key, Mode, PLAN, Policy, Settings, Source};
use crate::request::as_read;
use crate::usage::{Book, Bookkeeper};
use crate::word;

pub(super) struct ActivePolicy {
    /// Its place in the file, by which a charge names it.
    pub(super) index: usize,
    /// Stands for it among the orders and in the ledger, and outlasts a change of limit or algorithm.
    pub(super) id: u64,
    pub(super) definition: Policy,
    pub(super) limit: Limit,
    pub(super) patterns: Patterns,
    pub(super) costs: Vec<ActiveCase<u64>>,
    pub(super) priorities: Vec<ActiveCase<Priority>>,
    /// Present if it is adaptive. No store is then asked.
    pub(super) shedder: Option<Arc<Shedder>>,
    /// One for each part of the key, where it is an identity.
    pub(super) sources: Vec<Option<Source>>,
    pub(super) prefixes: Prefixes,
    /// The methods beyond the usual ones that have a key of their own.
    methods: Vec<Method>,
    /// One for each of the policy's `when`.
    pub(super) conditions: Vec<Test>,
    plans: HashMap<Vec<u8>, Allowance>,
    /// Some plan has a limit, so one key can be spent from under several.
    pub(super) has_plans: bool,
    /// Present if there are plans to choose from.
    pub(super) plan_source: Option<Source>,
    pub(super) overrides: HashMap<KeyPart<'static>, Allowance>,
    /// Policies with the same number have the same key in any request.
    pub(super) key_class: usize,
    /// The index of the rule under which its events are claimed, if it has any.
    pub(super) claims: Option<usize>,
    /// Present if it has `meter` or `label`.
    pub(super) book: Option<Arc<Book>>,
    /// Its key names a customer, whose billing day then applies.
    pub(super) takes_billing_day: bool,
    pub(super) is_concurrency: bool,
    pub(super) is_shadow: bool,
    /// It is a leaky bucket that makes requests wait.
    pub(super) delays: bool,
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

impl ActivePolicy {
    pub(super) fn new(policy: &Policy, settings: &Settings, earlier: &[Self]) -> Self {
        let source = |name: &str| settings.source(name).cloned();
        let sources: Vec<_> = policy.key.iter().map(|part| source(part.name())).collect();
        let by_pattern = policy.key.contains(&Key::Route)
            || sources.iter().any(|source| matches!(source, Some(Source::Path(_))));
        let (v4, v6) = policy.effective_prefixes(&settings.client_ip);
        let prefixes = Prefixes { v4, v6 };
        let overridden =
            policy.overrides.0.keys().filter_map(|name| name.to_ascii_uppercase().parse().ok());
        let methods: Vec<_> = match policy.key.contains(&Key::Method) {
            true => policy.methods.iter().cloned().chain(overridden).collect(),
            false => Vec::new(),
        };
        let same_key = |other: &Self| {
            other.definition.key == policy.key
                && other.definition.missing == policy.missing
                && other.prefixes == prefixes
                && other.methods == methods
                && (!by_pattern || other.definition.paths == policy.paths)
        };

        let mut active = Self {
            index: earlier.len(),
            id: 0,
            limit: policy.effective_limit(),
            patterns: Patterns::new(&policy.paths),
            costs: cases(&policy.costs, settings),
            priorities: cases(&policy.priorities, settings),
            shedder: None,
            conditions: tests(&policy.when, settings),
            plan_source: source(PLAN).filter(|_| !policy.plans.is_empty()),
            plans: policy
                .plans
                .iter()
                .map(|(plan, &allowance)| (as_read(plan, settings.source(PLAN)), allowance))
                .collect(),
            has_plans: policy.plans.values().any(|plan| plan.limit().is_some()),
            overrides: HashMap::new(),
            key_class: earlier.iter().position(same_key).unwrap_or(earlier.len()),
            claims: None,
            book: None,
            takes_billing_day: policy
                .key
                .iter()
                .any(|part| matches!(part, Key::Identity(_) | Key::Manual)),
            is_concurrency: policy.is_concurrency(),
            is_shadow: policy.mode == Mode::Shadow,
            delays: policy.effective_algorithm() == Algorithm::LeakyBucket
                && policy.mode != Mode::Shadow,
            refundable: !policy.is_concurrency()
                && (!policy.count_statuses.is_empty() || policy.effective_unit() != REQUESTS),
            advertised: policy.advertise && policy.mode == Mode::Enforce && !policy.is_adaptive(),
            unit: policy.effective_unit().to_owned(),
            reason: policy.effective_reason(),
            warned: AtomicBool::new(false),
            instruments: Instruments::new(&policy.name),
            // The overrides are in the map above; a second copy of thousands would be waste.
            definition: Policy { overrides: <_>::default(), ..policy.clone() },
            sources,
            scope: policy.key.iter().map(|part| part.name().to_owned()).collect(),
            prefixes,
            methods,
        };
        let overrides = policy
            .overrides
            .0
            .iter()
            .map(|(value, &allowance)| (active.key_part(0, value), allowance));
        active.overrides = overrides.collect();
        active
    }

    #[inline]
    pub(super) fn name(&self) -> &str {
        &self.definition.name
    }

    /// What a store has to know of it.
    pub(super) fn rule(&self, settings: &Settings) -> Rule {
        let policy = &self.definition;
        let mut rule = Rule::new(&policy.name, policy.effective_algorithm());
        rule.key = word::canonical(&self.scope.join(","));
        rule.max_wait = policy.effective_max_wait().into();
        rule.max_queue = settings.policies[self.index].effective_max_queue();
        rule.expects_refunds = !policy.count_statuses.is_empty() || policy.lease;
        (rule.timezone, rule.keeps_previous, rule.leases) =
            (policy.timezone.clone(), policy.is_metered(), policy.lease);
        rule.block_for = policy.block_for.unwrap_or_default().into();
        rule.shadow = self.is_shadow;
        rule.max_keys = settings.max_keys;
        rule.local = policy.local;
        rule.on_failure = policy.on_failure.unwrap_or(settings.on_failure);
        rule
    }

    /// Adds the rule that lets each of its events fire once, if it has any.
    pub(super) fn add_claims(&mut self, has_hook: bool, rules: &mut Vec<Rule>) {
        if self.definition.thresholds.is_empty() && (!has_hook || self.is_concurrency) {
            return;
        }
        let own = &mut rules[self.index];
        // An estimate must set off no event. Under a lease, `used` already leaves estimates out.
        own.reports_pending = !self.definition.lease;
        // No policy can have such a name.
        let mut rule = Rule::new(format!("{}#events", own.name), Algorithm::TokenBucket);
        (rule.key, rule.max_keys, rule.local) = (own.key.clone(), own.max_keys, own.local);
        self.claims = Some(rules.len());
        rules.push(rule);
    }

    pub(super) fn new_book(
        &self,
        keeper: &Bookkeeper,
        settings: &Settings,
        rule: &Rule,
        is_metered: bool,
    ) -> Book {
        Book::new(keeper, settings, &settings.policies[self.index], (self.id, rule), is_metered)
    }

    /// Whether the ledger or events need to know who its callers are.
    #[inline]
    pub(super) fn is_watched(&self) -> bool {
        self.claims.is_some() || self.book.is_some()
    }

    /// Whether some callers who share a key under `other` have keys of their own under this.
    pub(super) fn tells_apart_callers_of(&self, other: &Self) -> bool {
        let has_longer_prefix =
            self.prefixes.v4 > other.prefixes.v4 || self.prefixes.v6 > other.prefixes.v6;
        self.definition.key.iter().any(|part| match part {
            Key::Global => false,
            Key::Ip if has_longer_prefix => true,
            _ => !other.definition.key.contains(part),
        })
    }

    /// The value that a request would give for a part of the key that a person wrote as `text`.
    pub(super) fn key_part(&self, index: usize, text: &str) -> KeyPart<'static> {
        let value = match (&self.definition.key[index], address::parse_range(text)) {
            (Key::Ip, Ok(range)) => return KeyPart::Address(self.prefixes.key(range.addr())),
            (Key::Method, _) => self.method(&text.to_ascii_uppercase()).into(),
            _ => as_read(text, self.sources[index].as_ref()),
        };
        KeyPart::Value(value.into())
    }

    /// A caller can make up methods without end, so those that the policy does not name share a value.
    pub(super) fn method<'a>(&self, name: &'a str) -> &'a str {
        match name {
            "HEAD" => "GET",
            "GET" | "POST" | "PUT" | "PATCH" | "DELETE" | "OPTIONS" | "CONNECT" | "TRACE"
            | "QUERY" => name,
            _ if self.methods.iter().any(|method| method == name) => name,
            _ => "OTHER",
        }
    }

    #[inline]
    pub(super) fn overridden(&self, key: &[KeyPart<'_>]) -> Option<Allowance> {
        let overrides: &HashMap<KeyPart<'_>, _> = &self.overrides;
        match key {
            [part] if !overrides.is_empty() => overrides.get(part).copied(),
            _ => None,
        }
    }

    #[inline]
    pub(super) fn planned(&self, plan: Option<&[u8]>) -> Allowance {
        let listed = plan.and_then(|plan| self.plans.get(plan));
        listed.copied().unwrap_or(Allowance::Limited(self.limit))
    }

    /// Takes a limit from the app, if it is of this policy's kind: a rate, or a number at once.
    pub(super) fn own_limit(&self, limit: Limit) -> Result<Limit, Fault> {
        if (limit.period() == Period::AtOnce) != self.is_concurrency
            || self.shedder.is_some()
            || limit.is_unlimited() && !self.definition.is_metered()
        {
            return Err(Fault::WrongLimit);
        }
        Ok(limit)
    }

    /// The limit that a caller with `allowance` is charged under, if it is charged.
    #[inline]
    pub(super) fn charged_limit(&self, allowance: Allowance) -> Result<Limit, Skip> {
        match allowance {
            Allowance::Limited(limit) if !limit.is_unlimited() => Ok(limit),
            Allowance::Limited(limit) => self.counting(limit),
            Allowance::Unlimited => self.counting(self.limit.unlimited()),
            Allowance::Blocked => Err(Skip::Blocked),
        }
    }

    /// Under `meter`, a fixed window counts an unlimited caller too, so that its periods are those of any other.
    fn counting(&self, unlimited: Limit) -> Result<Limit, Skip> {
        let is_fixed =
            self.definition.effective_algorithm().for_limit(&unlimited) == Algorithm::FixedWindow;
        if is_fixed && self.definition.is_metered() { Ok(unlimited) } else { Err(Skip::Unlimited) }
    }

    /// Whether a response with `status` keeps its charge.
    #[inline]
    pub(super) fn counts(&self, status: impl FnOnce() -> u16) -> bool {
        let counted = &self.definition.count_statuses;
        counted.is_empty() || {
            let status = status();
            counted.iter().any(|range| range.contains(&status))
        }
    }
}
