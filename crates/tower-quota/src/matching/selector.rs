//! What one policy asks of a request, worked out when the policies load.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use http::Method;
use tower_quota_core::{Charge, KeyHash, KeyPart, Micros, Priority};
use tower_quota_wire::REQUESTS;

use super::conditions::{ActiveCase, Tests, cases};
use super::exemption::ActiveExemption;
use super::request::Client;
use crate::config::{Allowance, Exemption, Key, PLAN, Settings, Source, as_read};
use crate::policies::ActivePolicy;
use crate::syntax::address::{self, Prefixes};
use crate::syntax::pattern::Patterns;
use crate::syntax::spelling::any_case;

/// What the rest of the limiter needs of a policy's requests.
#[derive(Clone, Copy)]
pub(crate) struct Needs {
    /// Something watches its callers, so each request has an [`Account`](super::Account).
    pub(crate) accounts: bool,
    /// An estimate has to be told from a final price.
    pub(crate) final_prices: bool,
    /// A refund may come a long time after its charge: there is a queue, or a store in another process.
    pub(crate) late_refunds: bool,
}

pub(crate) struct Selector {
    pub(crate) policy: Arc<ActivePolicy>,
    pub(super) needs: Needs,
    /// It applies to every request.
    pub(super) is_unconditional: bool,
    /// Its requests differ in more than their key, or have accounts.
    pub(super) varies: bool,
    /// Its usual charge needs nothing but the store's verdict: no queue, seat, account or ending.
    pub(super) is_plain: bool,
    /// It applies to every request, and they differ only in their address, which is its key.
    pub(super) is_by_address: bool,
    /// The charge of a request for which nothing varies, less its key.
    pub(super) usual: Charge,
    pub(super) patterns: Patterns,
    pub(super) costs: Vec<ActiveCase<u64>>,
    pub(super) priorities: Vec<ActiveCase<Priority>>,
    /// One for each part of the key, where it is an identity.
    pub(super) sources: Vec<Option<Source>>,
    pub(super) prefixes: Prefixes,
    /// The methods beyond the usual ones that have a key of their own.
    methods: Vec<Method>,
    pub(super) conditions: Tests,
    /// The indices of the exemptions that skip it.
    pub(super) exemptions: Vec<usize>,
    /// By their names in lower case.
    plans: HashMap<Vec<u8>, Allowance>,
    /// Present if there are plans to choose from.
    pub(super) plan_source: Option<Source>,
    overrides: HashMap<KeyPart<'static>, Allowance>,
    /// The index of the first policy that has the same key as this one in any request.
    pub(super) key_class: usize,
    /// Its key names a customer, whose billing day then applies.
    pub(super) takes_billing_day: bool,
    /// Whether the warning about its `when` has been given.
    pub(super) warned: AtomicBool,
    /// The app has given some caller a limit of its own.
    pub(super) has_own_limits: AtomicBool,
}

impl Selector {
    pub(super) fn new(
        active: &Arc<ActivePolicy>,
        needs: Needs,
        settings: &Settings,
        exemptions: &[ActiveExemption],
        earlier: &[Self],
    ) -> Self {
        let policy = &settings.policies[active.index];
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
            let definition = &other.policy.definition;
            definition.key == policy.key
                && definition.missing == policy.missing
                && other.prefixes == prefixes
                && other.methods == methods
                && (!by_pattern || definition.paths == policy.paths)
        };
        let skips_it = |&index: &usize| {
            let exemption = &exemptions[index];
            exemption.definition.lifts(policy, settings)
                && (!exemption.is_by_suffix || Exemption::suffix_lifts(policy))
        };
        let exemptions: Vec<_> = (0..exemptions.len()).filter(skips_it).collect();
        let mut usual =
            Charge::new(active.index, KeyHash::default(), active.limit, policy.effective_cost());
        usual.refundable = !active.is_concurrency()
            && (!policy.count_statuses.is_empty() || active.unit != REQUESTS);
        usual.limits_vary = policy.plans.values().any(|plan| plan.limit().is_some());

        let mut selector = Self {
            policy: Arc::clone(active),
            needs,
            is_unconditional: policy.paths.is_empty()
                && policy.methods.is_empty()
                && policy.when.is_empty()
                && exemptions.is_empty(),
            varies: needs.accounts
                || active.is_off()
                || active.limit.is_blocked()
                || active.counts_request_bytes()
                || !(policy.plans.is_empty()
                    && policy.overrides.0.is_empty()
                    && policy.costs.is_empty()
                    && policy.priorities.is_empty()),
            is_plain: !usual.must_end()
                && active.rule.max_wait == Micros::ZERO
                && !active.delays()
                && !needs.accounts,
            is_by_address: false,
            usual,
            patterns: Patterns::new(&policy.paths),
            costs: cases(&policy.costs, settings),
            priorities: cases(&policy.priorities, settings),
            conditions: Tests::new(&policy.when, settings),
            exemptions,
            // Only a manual policy need not declare it, since the handler gives the plan.
            plan_source: (!policy.plans.is_empty())
                .then(|| source(PLAN).unwrap_or(Source::Extension)),
            plans: policy
                .plans
                .iter()
                .map(|(plan, &allowance)| {
                    (any_case(&as_read(plan, settings.source(PLAN))).into_owned(), allowance)
                })
                .collect(),
            overrides: HashMap::new(),
            key_class: earlier.iter().position(same_key).unwrap_or(earlier.len()),
            takes_billing_day: policy
                .key
                .iter()
                .any(|part| matches!(part, Key::Identity(_) | Key::Manual)),
            warned: AtomicBool::new(false),
            has_own_limits: AtomicBool::new(false),
            sources,
            prefixes,
            methods,
        };
        let overrides = policy
            .overrides
            .0
            .iter()
            .map(|(value, &allowance)| (selector.key_part(0, value), allowance));
        selector.overrides = overrides.collect();
        selector.is_by_address =
            selector.is_unconditional && !selector.varies && policy.key == [Key::Ip];
        selector
    }

    /// Whether a charge that an inner layer may take back has to be marked as refundable. Any charge can be
    /// taken back. The mark keeps it from starting a block or an event and from a remote store's kept refusals, and
    /// makes a token bucket's refund exact however much has refilled meanwhile.
    pub(super) fn marks_outer_charges(&self) -> bool {
        self.policy.rule.block_for > Micros::ZERO
            || self.needs.final_prices
            || self.needs.late_refunds
    }

    /// Whether the limit that a caller has must be noted for support, which cannot find it in the file. That
    /// begins with the first limit of a caller's own. Those who have none are noted too, since they may have had one.
    #[inline(always)]
    pub(super) fn notes_limit(&self, is_identified: bool) -> bool {
        is_identified && self.has_own_limits.load(Relaxed)
    }

    /// Whether some callers who share a key under `other` have keys of their own under this.
    pub(crate) fn tells_apart_callers_of(&self, other: &Self) -> bool {
        let has_longer_prefix =
            self.prefixes.v4 > other.prefixes.v4 || self.prefixes.v6 > other.prefixes.v6;
        self.policy.definition.key.iter().any(|part| match part {
            Key::Global => false,
            Key::Ip if has_longer_prefix => true,
            _ => !other.policy.definition.key.contains(part),
        })
    }

    /// The value that a request would give for a part of the key that a person wrote as `text`.
    pub(super) fn key_part(&self, index: usize, text: &str) -> KeyPart<'static> {
        let value = match (&self.policy.definition.key[index], address::parse_range(text)) {
            (Key::Ip, Ok(range)) => return KeyPart::Address(self.prefixes.key(range.addr())),
            (Key::Method, _) => self.method(&text.to_ascii_uppercase()).into(),
            _ => as_read(text, self.sources[index].as_ref()),
        };
        KeyPart::Value(value.into())
    }

    #[inline(always)]
    pub(super) fn address_key(&self, client: Client) -> KeyPart<'static> {
        KeyPart::Address(self.prefixes.key(client.address()))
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
    pub(crate) fn overridden(&self, key: &[KeyPart<'_>]) -> Option<Allowance> {
        let overrides: &HashMap<KeyPart<'_>, _> = &self.overrides;
        match key {
            [part] if !overrides.is_empty() => overrides.get(part).copied(),
            _ => None,
        }
    }

    pub(super) fn overridden_values(&self) -> impl Iterator<Item = &KeyPart<'static>> {
        self.overrides.keys()
    }

    #[inline]
    pub(super) fn planned(&self, plan: Option<&[u8]>) -> Allowance {
        let listed = plan.and_then(|plan| self.plans.get(&*any_case(plan)));
        listed.copied().unwrap_or(self.policy.limit.into())
    }
}
