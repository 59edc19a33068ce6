//! One version of the policies, prepared for requests. A request keeps the one that it began
//! with, which is what makes a reload atomic.

use std::collections::HashSet;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use http::{HeaderMap, HeaderValue};
use smallvec::SmallVec;
use tower_quota_core::{Algorithm, Charge, Clock, Cost, Micros, Store, Verdict};
use tower_quota_wire::{Dialects, Quota};

use super::compiled::Compiled;
use crate::extension::Identity;
use crate::pattern::{Index, Patterns};
use crate::policy::{Key, Policies};
use crate::request::ClientFinder;

/// Bounds what an app that makes up names without end can have us remember.
const MAX_WARNINGS: usize = 64;

#[derive(Debug)]
pub(super) struct Snapshot {
    pub(super) source: Policies,
    pub(super) policies: Vec<Compiled>,
    /// The policies without `paths`, and an index of those with. Manual ones are in neither.
    pub(super) everywhere: Vec<u32>,
    pub(super) by_path: Option<Index>,
    /// One for each exemption.
    pub(super) exempt_patterns: Vec<Patterns>,
    pub(super) finder: ClientFinder,
    pub(super) dialects: Dialects,
    pub(super) has_leaky_bucket: bool,
    pub(super) store: Arc<dyn Store>,
    pub(super) clock: Arc<dyn Clock>,
    policy_fields: Box<[OnceLock<PolicyField>]>,
    warned: Mutex<HashSet<String>>,
}

/// `RateLimit-Policy` for one combination of policies and limits, rendered once.
#[derive(Debug)]
struct PolicyField {
    items: Vec<(u32, u64, u32)>,
    value: Option<HeaderValue>,
}

impl Snapshot {
    pub(super) fn new(source: Policies, store: Arc<dyn Store>, clock: Arc<dyn Clock>) -> Self {
        let settings = source.settings();
        let (mut policies, mut everywhere, mut by_path) = (Vec::new(), Vec::new(), None::<Index>);
        for (position, policy) in (0..).zip(&settings.policies) {
            let compiled = Compiled::new(policy, settings, &policies, &*store);
            if !compiled.patterns.is_empty() {
                by_path.get_or_insert_default().insert(&compiled.patterns, position);
            } else if policy.key != [Key::Manual] {
                everywhere.push(position);
            }
            policies.push(compiled);
        }
        let leaky =
            |compiled: &Compiled| compiled.account.rule().algorithm == Algorithm::LeakyBucket;
        Self {
            exempt_patterns: settings
                .exemptions
                .iter()
                .map(|exemption| Patterns::new(&exemption.paths))
                .collect(),
            finder: ClientFinder::new(&settings.client_ip),
            dialects: source.dialects(),
            has_leaky_bucket: policies.iter().any(leaky),
            policy_fields: (0..(8 * policies.len()).next_power_of_two().max(64))
                .map(|_| OnceLock::new())
                .collect(),
            warned: Mutex::default(),
            policies,
            everywhere,
            by_path,
            store,
            clock,
            source,
        }
    }

    #[inline]
    pub(super) fn policy(&self, charge: &Charge) -> &Compiled {
        &self.policies[charge.position as usize]
    }

    pub(super) fn position(&self, name: &str) -> Option<u32> {
        let named = |compiled: &Compiled| compiled.policy.name.eq_ignore_ascii_case(name);
        self.policies.iter().position(named).map(|position| position as u32)
    }

    /// Adds the fields for `charges`, which are in file order.
    #[inline]
    pub(super) fn write_fields<'c>(
        &self,
        headers: &mut HeaderMap,
        charges: impl Iterator<Item = &'c Charge> + Clone,
    ) {
        let mut quotas = SmallVec::<[Quota<'_>; 8]>::new();
        charges.clone().for_each(|charge| quotas.push(self.quota(charge)));
        if quotas.is_empty() {
            return;
        }
        let items =
            charges.map(|charge| (charge.position, charge.limit.count(), charge.outcome.window));
        let hash = items.clone().fold(0u64, |hash, (position, count, window)| {
            (hash ^ count ^ u64::from(position) << 40 ^ u64::from(window) << 20)
                .wrapping_mul(0x9e37_79b9_7f4a_7c15)
                .rotate_left(26)
        });
        // The first combination to reach a slot keeps it; a later one is rendered each time.
        let kept =
            self.policy_fields[hash as usize & (self.policy_fields.len() - 1)].get_or_init(|| {
                PolicyField {
                    items: items.clone().collect(),
                    value: self.dialects.policy_field(&quotas),
                }
            });
        let policy = if items.eq(kept.items.iter().copied()) { kept.value.clone() } else { None };
        // Rounded up like the reset itself, so that the sum is never early.
        self.dialects.write(headers, &mut quotas, policy, || self.clock.now().utc.ceil_seconds());
    }

    #[inline]
    fn quota(&self, charge: &Charge) -> Quota<'_> {
        let compiled = self.policy(charge);
        let outcome = &charge.outcome;
        let reset = match outcome.verdict {
            Verdict::Refused { wait } => wait,
            _ => outcome.reset,
        };
        let floor = if outcome.remaining < charge.cost && !charge.is_slot() {
            Micros::SECOND
        } else {
            Micros::ZERO
        };
        Quota {
            name: &compiled.policy.name,
            unit: &compiled.unit,
            limit: charge.limit.count(),
            window: (!charge.is_slot()).then_some(outcome.window),
            remaining: outcome.remaining,
            reset: reset.max(floor).ceil_seconds(),
            cost: charge.cost,
        }
    }

    /// A misspelt unit would otherwise leave a policy at its fixed price in silence.
    pub(super) fn warn_of_unknown_units(&self, cost: &Cost) {
        for (unit, _) in cost.iter() {
            let priced = |compiled: &Compiled| {
                !compiled.policy.is_concurrency() && compiled.unit.eq_ignore_ascii_case(unit)
            };
            if !self.policies.iter().any(priced) && self.first_warning("unit", unit) {
                tracing::warn!(target: "tower_quota", ?unit, "a Cost names a unit that no policy has, so it prices nothing");
            }
        }
    }

    pub(super) fn warn_of_unknown_policies(&self, identity: &Identity) {
        for (policy, _) in &identity.limits {
            if self.position(policy).is_none() && self.first_warning("policy", policy) {
                tracing::warn!(target: "tower_quota", ?policy, "Identity::with_limit names a policy that does not exist");
            }
        }
    }

    fn first_warning(&self, kind: &str, name: &str) -> bool {
        let mut warned = self.warned.lock().unwrap_or_else(PoisonError::into_inner);
        warned.len() < MAX_WARNINGS && warned.insert(format!("{kind} {name}"))
    }
}
