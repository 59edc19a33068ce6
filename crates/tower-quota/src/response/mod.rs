//! What a caller is told: the rate-limit headers, and the response that a refusal becomes.

mod cause;
mod headers;
mod ready;
mod refusal;
mod repeated;
mod respond;
mod shadow;

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, OnceLock};

use arc_swap::ArcSwapOption;
use bytes::Bytes;
use http::HeaderValue;
use tower_quota_core::Clock;
use tower_quota_wire::Dialects;

pub(crate) use self::cause::verdict_terms;
use self::headers::usual_policy_header;
pub(crate) use self::headers::{Outgoing, Shown};
use self::ready::{ReadyRefusal, ReadyStandings};
pub use self::refusal::Refusal;
pub(crate) use self::shadow::report_shadow_fault;
use crate::policies::{ActivePolicy, Policies};

/// The app's own body for refusals.
pub(crate) struct BodyHook {
    pub(crate) content_type: HeaderValue,
    pub(crate) body: Box<dyn Fn(&Refusal) -> Bytes + Send + Sync>,
}

/// A limiter's hook, if it has one. The flag spares most refusals the cost of loading it.
#[derive(Default)]
pub(crate) struct BodyHookSlot {
    is_set: AtomicBool,
    hook: ArcSwapOption<BodyHook>,
}

impl BodyHookSlot {
    pub(crate) fn set(&self, hook: BodyHook) {
        self.hook.store(Some(Arc::new(hook)));
        self.is_set.store(true, Release);
    }

    #[inline]
    fn get(&self) -> Option<Arc<BodyHook>> {
        if self.is_set.load(Acquire) { self.hook.load_full() } else { None }
    }
}

/// Writes the responses under one version of the policies.
pub(crate) struct Responder {
    wordings: Vec<Wording>,
    dialects: Dialects,
    problem_type: String,
    /// How many policies are advertised, and the `RateLimit-Policy` of a request that meets them all.
    usual_policy_header: Option<(usize, HeaderValue)>,
    clock: Arc<dyn Clock>,
    body_hook: Arc<BodyHookSlot>,
}

/// What responses say of one policy.
struct Wording {
    policy: Arc<ActivePolicy>,
    reason: String,
    scope: Vec<String>,
    /// The `RateLimit-Policy` of a response that shows it alone.
    policy_header: Option<HeaderValue>,
    standings: Option<ReadyStandings>,
    /// For the first few lists of policies that refuse with this one as the one named.
    refusals: [OnceLock<Box<ReadyRefusal>>; 4],
}

impl Responder {
    pub(crate) fn new(
        source: &Policies,
        policies: &[Arc<ActivePolicy>],
        clock: Arc<dyn Clock>,
        body_hook: Arc<BodyHookSlot>,
    ) -> Self {
        let wording = |policy: &Arc<ActivePolicy>| Wording {
            policy: Arc::clone(policy),
            reason: policy.definition.effective_reason(),
            scope: policy.definition.key.iter().map(|part| part.name().to_owned()).collect(),
            policy_header: usual_policy_header(&[policy]),
            standings: ReadyStandings::new(policy, source.dialects()),
            refusals: <_>::default(),
        };
        let advertised: Vec<_> = policies.iter().filter(|policy| policy.is_advertised).collect();
        Self {
            wordings: policies.iter().map(wording).collect(),
            dialects: source.dialects(),
            problem_type: source.settings().problem_type.clone(),
            usual_policy_header: usual_policy_header(&advertised)
                .map(|header| (advertised.len(), header)),
            clock,
            body_hook,
        }
    }

    #[inline]
    fn policy(&self, index: usize) -> &ActivePolicy {
        &self.wordings[index].policy
    }
}
