//! From a request, or from a handler's [`Caller`], to the charges that it asks of the policies.

mod accounts;
mod banned_caller;
mod blocklist;
mod caller;
mod conditions;
mod exemption;
mod facts;
mod grpc_methods;
mod label;
mod observed;
mod readings;
mod request;
mod resolve;
mod select;
mod selection;
mod selector;
mod skip;
mod tokens;

use std::collections::HashSet;
use std::net::IpAddr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use tower_quota_core::{Cost, Counters};

pub use self::accounts::Explanation;
pub(crate) use self::blocklist::{Banned, Blocklist, EVERYWHERE};
pub use self::caller::Caller;
use self::exemption::ActiveExemption;
pub(crate) use self::grpc_methods::GrpcMethods;
pub(crate) use self::label::{Fingerprint, part_names};
pub use self::label::{Label, fingerprint_in};
pub(crate) use self::observed::KeySource;
pub use self::observed::ObservedCaller;
pub(crate) use self::request::{BodyLength, Head, Measured, OwnedHead};
use self::request::{ClientFinder, View};
pub(crate) use self::select::{Refunds, Scope, Unmatched};
pub(crate) use self::selection::{Account, Charges, MethodKind, Selection};
pub(crate) use self::selector::{Needs, Selector};
pub(crate) use self::skip::Forbidden;
pub use self::skip::{Fault, NoSuchPolicy, Skip};
use crate::config::{Settings, Source};
use crate::extension::Identity;
use crate::lock;
use crate::policies::ActivePolicy;
use crate::syntax::index::Index;

/// The most warnings that are remembered, in case an app makes up names without end.
const MAX_WARNINGS: usize = 64;

/// One version of the policies, ready to be matched with requests.
pub(crate) struct Matcher {
    pub(crate) selectors: Vec<Selector>,
    /// Only for hashing keys.
    counters: Arc<dyn Counters>,
    by_path: Index,
    exemptions: Vec<ActiveExemption>,
    identities: Vec<(String, Source)>,
    finder: ClientFinder,
    grpc_methods: Arc<GrpcMethods>,
    warned: Mutex<HashSet<String>>,
}

impl Matcher {
    pub(crate) fn new(
        settings: &Settings,
        policies: &[Arc<ActivePolicy>],
        needs: impl Fn(&ActivePolicy) -> Needs,
        counters: Arc<dyn Counters>,
        grpc_methods: Arc<GrpcMethods>,
    ) -> Self {
        let (mut selectors, mut by_path) = (Vec::new(), Index::default());
        let exemptions = ActiveExemption::all_of(settings);
        for policy in policies {
            let selector = Selector::new(policy, needs(policy), settings, &exemptions, &selectors);
            by_path.insert(&selector.patterns, policy.index);
            selectors.push(selector);
        }
        Self {
            selectors,
            counters,
            by_path,
            exemptions,
            identities: settings.identities.clone(),
            finder: ClientFinder::new(&settings.client_ip),
            grpc_methods,
            warned: Mutex::default(),
        }
    }

    fn policies(&self) -> impl Iterator<Item = &ActivePolicy> {
        self.selectors.iter().map(|selector| &*selector.policy)
    }

    pub(crate) fn find(&self, name: &str) -> Result<&ActivePolicy, NoSuchPolicy> {
        let found = self.policies().find(|policy| policy.name().eq_ignore_ascii_case(name));
        found.ok_or_else(|| NoSuchPolicy::new(name, self.policies().map(ActivePolicy::name)))
    }

    /// The address that the policies go by, or why there is none.
    pub(crate) fn client_address(&self, head: &Head<'_>) -> Result<IpAddr, Fault> {
        let view = View::new(head, &self.finder);
        view.client().map(|client| client.address()).ok_or_else(|| view.no_client())
    }

    /// A misspelt unit would otherwise leave a policy at its fixed price in silence.
    pub(crate) fn warn_of_unknown_units(&self, cost: &Cost) {
        for (unit, _) in cost.iter() {
            let priced = |policy: &ActivePolicy| {
                !policy.is_concurrency() && policy.unit.eq_ignore_ascii_case(unit)
            };
            if !self.policies().any(priced) && self.first_warning("unit", unit) {
                tracing::warn!(target: "tower_quota", ?unit, "a Cost names a unit that no policy has, so it prices nothing");
            }
        }
    }

    fn warn_of_unknown_policies(&self, identity: &Identity) {
        for (policy, _) in &identity.limits {
            if !self.policies().any(|known| known.name().eq_ignore_ascii_case(policy))
                && self.first_warning("policy", policy)
            {
                tracing::warn!(target: "tower_quota", ?policy, "Identity::with_limit names a policy that does not exist");
            }
        }
    }

    pub(crate) fn first_warning(&self, kind: &str, name: &str) -> bool {
        let mut warned = lock(&self.warned);
        warned.len() < MAX_WARNINGS && warned.insert(format!("{kind} {name}"))
    }
}

/// The caller may be anonymous, so this is no 500; but a limiter that runs too early would
/// otherwise have the policy turned off in silence.
fn warn_of_no_identity(selector: &Selector) {
    if !selector.warned.load(Relaxed) && !selector.warned.swap(true, Relaxed) {
        tracing::warn!(
            target: "tower_quota",
            policy = selector.policy.name(),
            "the policy's `when` needs an `Identity`, and a request had none, so the policy did not apply; \
             unless the caller was anonymous, the limiter runs before authentication"
        );
    }
}
