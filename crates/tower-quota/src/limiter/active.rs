//! One version of the policies, prepared for requests. A request keeps the one that it began
//! with, which is what makes a reload atomic.

use std::collections::HashSet;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use http::HeaderValue;
use tower_quota_core::{Cost, Counters, Micros, Orders, Rule};
use tower_quota_wire::Dialects;

use super::Lasting;
use super::active_policy::ActivePolicy;
use super::error::NoSuchPolicy;
use super::headers::usual_policy_header;
use super::order_effect::KnownEffects;
use super::recent::Recent;
use crate::extension::Identity;
use crate::lock;
use crate::pattern::{Index, Patterns};
use crate::policy::Policies;
use crate::request::ClientFinder;
use crate::usage::Book;

/// The most warnings that are remembered, in case an app makes up names without end.
const MAX_WARNINGS: usize = 64;

pub(super) struct ActivePolicies {
    pub(super) source: Policies,
    pub(super) policies: Vec<ActivePolicy>,
    /// What the store was told of each policy, and then of the claims of their events.
    pub(super) rules: Vec<Rule>,
    pub(super) counters: Arc<dyn Counters>,
    pub(super) orders: Arc<Orders>,
    pub(super) effects: KnownEffects,
    pub(super) has_asked_for_orders: AtomicBool,
    pub(super) recent: Recent,
    pub(super) has_shedders: bool,
    /// Some policy can make a request wait.
    pub(super) has_queues: bool,
    pub(super) by_path: Index,
    /// One for each exemption.
    pub(super) exempt_patterns: Vec<Patterns>,
    pub(super) finder: ClientFinder,
    pub(super) dialects: Dialects,
    pub(super) usual_policy_header: Option<(usize, HeaderValue)>,
    pub(super) lasting: Arc<Lasting>,
    warned: Mutex<HashSet<String>>,
}

impl ActivePolicies {
    pub(super) fn new(source: Policies, lasting: Arc<Lasting>) -> Self {
        let settings = source.settings();
        let (mut policies, mut by_path) = (Vec::new(), Index::default());
        for definition in &settings.policies {
            let mut policy = ActivePolicy::new(definition, settings, &policies);
            policy.shedder =
                definition.is_adaptive().then(|| lasting.shedders.open(definition, &lasting.clock));
            by_path.insert(&policy.patterns, policy.index);
            policies.push(policy);
        }
        let mut rules: Vec<_> = policies.iter().map(|policy| policy.rule(settings)).collect();
        for policy in &mut policies {
            policy.add_claims(lasting.event_hook.is_some(), &mut rules);
        }
        let counters = lasting.store.open(&rules);
        for (policy, rule) in policies.iter_mut().zip(&rules) {
            let name = policy.name().to_ascii_lowercase();
            policy.id = counters.hash(&[(*name).into(), (*rule.key).into()]).0[0];
            let is_metered = policy.definition.is_metered();
            let book = || policy.new_book(&lasting.bookkeeper, settings, rule, is_metered);
            policy.book = policy.definition.lists_callers().then(book).map(Arc::new);
        }
        lasting.bookkeeper.open(policies.iter().filter_map(|policy| policy.book.clone()).collect());
        Self {
            exempt_patterns: settings
                .exemptions
                .iter()
                .map(|exemption| Patterns::new(&exemption.paths))
                .collect(),
            finder: ClientFinder::new(&settings.client_ip),
            counters,
            orders: lasting.records.orders(),
            effects: KnownEffects::default(),
            has_asked_for_orders: false.into(),
            recent: Recent::default(),
            dialects: source.dialects(),
            usual_policy_header: usual_policy_header(&policies),
            warned: Mutex::default(),
            has_shedders: policies.iter().any(|policy| policy.shedder.is_some()),
            has_queues: rules.iter().any(|rule| rule.max_wait > Micros::ZERO),
            policies,
            rules,
            by_path,
            lasting,
            source,
        }
    }

    /// One of the two books that a policy can have, whichever it writes to.
    pub(super) fn book(&self, policy: &ActivePolicy, is_metered: bool) -> Book {
        let (settings, rule) = (self.source.settings(), &self.rules[policy.index]);
        policy.new_book(&self.lasting.bookkeeper, settings, rule, is_metered)
    }

    pub(super) fn find(&self, name: &str) -> Result<&ActivePolicy, NoSuchPolicy> {
        let found = self.policies.iter().find(|policy| policy.name().eq_ignore_ascii_case(name));
        found.ok_or_else(|| NoSuchPolicy::new(name, self.source.settings()))
    }

    /// A misspelt unit would otherwise leave a policy at its fixed price in silence.
    pub(super) fn warn_of_unknown_units(&self, cost: &Cost) {
        for (unit, _) in cost.iter() {
            let priced = |policy: &ActivePolicy| {
                !policy.is_concurrency && policy.unit.eq_ignore_ascii_case(unit)
            };
            if !self.policies.iter().any(priced) && self.first_warning("unit", unit) {
                tracing::warn!(target: "tower_quota", ?unit, "a Cost names a unit that no policy has, so it prices nothing");
            }
        }
    }

    pub(super) fn warn_of_unknown_policies(&self, identity: &Identity) {
        for (policy, _) in &identity.limits {
            if self.source.settings().find(policy).is_none() && self.first_warning("policy", policy)
            {
                tracing::warn!(target: "tower_quota", ?policy, "Identity::with_limit names a policy that does not exist");
            }
        }
    }

    /// The caller may be anonymous, so this is no 500; but a limiter that runs too early would
    /// otherwise have the policy turned off in silence.
    pub(super) fn warn_of_no_identity(&self, policy: &ActivePolicy) {
        if !policy.warned.load(Relaxed) && !policy.warned.swap(true, Relaxed) {
            tracing::warn!(
                target: "tower_quota",
                policy = policy.name(),
                "the policy's `when` needs an `Identity`, and a request had none, so the policy did not apply; \
                 unless the caller was anonymous, the limiter runs before authentication"
            );
        }
    }

    pub(super) fn first_warning(&self, kind: &str, name: &str) -> bool {
        let mut warned = lock(&self.warned);
        warned.len() < MAX_WARNINGS && warned.insert(format!("{kind} {name}"))
    }
}
