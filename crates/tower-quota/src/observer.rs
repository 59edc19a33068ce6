//! Watching a limiter's decisions from outside the crate.

use std::fmt;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use http::StatusCode;
use tower_quota_core::{Charge, KeyHash, Verdict};

use crate::matching::{EVERYWHERE, KeySource, Matcher, ObservedCaller};
use crate::policies::ActivePolicy;
use crate::response::{Refusal, verdict_terms};

/// Hears of each decision under one policy. See [`Limiter::observe`](crate::Limiter::observe).
pub trait Observer: Send + Sync + 'static {
    /// It is called on the request's own thread, so it has to be quick and must not block.
    fn observe(&self, observation: &Observation<'_>);
}

/// What a policy has done with a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Observed {
    /// It has admitted it, and so has every other policy of the same layer.
    Admitted,
    /// It has refused it.
    Refused,
    /// It is in shadow mode, and its limit would have refused a request that is admitted.
    ShadowRefused,
}

/// One decision under one policy. The caller is worked out only if it is asked for.
pub struct Observation<'a> {
    pub(crate) matcher: &'a Matcher,
    /// `None` for a ban everywhere.
    pub(crate) policy: Option<&'a ActivePolicy>,
    pub(crate) keys: &'a KeySource<'a>,
    pub(crate) ruling: Ruling<'a>,
}

#[derive(Clone, Copy)]
pub(crate) enum Ruling<'a> {
    /// The request is admitted, so only a shadow policy's verdict can be a refusal.
    Charged(&'a Charge, Verdict),
    /// An adaptive policy has admitted it.
    Seated,
    Refused(&'a Refusal),
}

impl Observation<'_> {
    /// What the policy has done.
    #[inline]
    pub fn kind(&self) -> Observed {
        match self.ruling {
            Ruling::Charged(_, verdict) if verdict.is_refusal() => Observed::ShadowRefused,
            Ruling::Charged(..) | Ruling::Seated => Observed::Admitted,
            Ruling::Refused(_) => Observed::Refused,
        }
    }

    /// The price at admission, which the response may yet change. It is 1 for a slot, and 0 for a refusal.
    pub fn cost(&self) -> u64 {
        match self.ruling {
            Ruling::Charged(_, verdict) if verdict.is_refusal() => 0,
            Ruling::Charged(charge, _) if !charge.is_slot() => charge.cost,
            Ruling::Charged(..) | Ruling::Seated => 1,
            Ruling::Refused(_) => 0,
        }
    }

    /// Tells the policy's callers apart. `None` if the request has no key, as when an identity is missing.
    pub fn key(&self) -> Option<KeyHash> {
        match self.ruling {
            Ruling::Charged(charge, _) => Some(charge.key),
            _ => match self.banned_value() {
                Some((_, fingerprint)) => Some(KeyHash([fingerprint, 0])),
                None => self.matcher.observed_key(self.keys, self.policy),
            },
        }
    }

    /// Who it is; under a ban everywhere, the address or the fingerprint that is banned. Addresses appear as they are, and so do the parts that the
    /// policy's `label` names or whose name `is_shown`. This takes about as long as the decision did.
    pub fn caller(&self, is_shown: impl Fn(&str) -> bool) -> Option<ObservedCaller> {
        if let Some((name, fingerprint)) = self.banned_value() {
            return Some(self.matcher.observed_value(name, fingerprint));
        }
        self.matcher.observed_caller(self.keys, self.policy, &is_shown)
    }

    /// The [reason](Refusal::reason) that this policy has for refusing.
    pub fn reason(&self) -> Option<String> {
        let own =
            self.policy.map(|policy| policy.definition.effective_reason()).unwrap_or_default();
        match self.ruling {
            Ruling::Charged(_, verdict) if verdict.is_refusal() => {
                Some(verdict_terms(&own, verdict).1.to_owned())
            }
            // A 429 from several policies has the reason of only one of them.
            Ruling::Refused(refusal)
                if !self.is_named_by(refusal)
                    && refusal.status() == StatusCode::TOO_MANY_REQUESTS =>
            {
                Some(own)
            }
            Ruling::Refused(refusal) => Some(refusal.reason().to_owned()),
            Ruling::Charged(..) | Ruling::Seated => None,
        }
    }

    /// The status of the refusal, or of the one that a shadow policy would have given.
    pub fn status(&self) -> Option<StatusCode> {
        match self.ruling {
            Ruling::Charged(_, verdict) if verdict.is_refusal() => {
                Some(verdict_terms("", verdict).0)
            }
            Ruling::Refused(refusal) => Some(refusal.status()),
            Ruling::Charged(..) | Ruling::Seated => None,
        }
    }

    /// The same refusal's `Retry-After`.
    pub fn retry_after(&self) -> Option<Duration> {
        match self.ruling {
            Ruling::Charged(_, Verdict::Refused { wait }) if !wait.is_endless() => {
                Some(Duration::from_secs(wait.ceil_seconds().max(1)))
            }
            Ruling::Refused(refusal) => refusal.retry_after(),
            Ruling::Charged(..) | Ruling::Seated => None,
        }
    }

    fn banned_value(&self) -> Option<(&str, u64)> {
        if let Ruling::Refused(refusal) = self.ruling { refusal.banned_value() } else { None }
    }

    fn is_named_by(&self, refusal: &Refusal) -> bool {
        self.policy.is_none_or(|policy| policy.name() == refusal.policy())
    }
}

/// Hides the caller, whose values may be credentials.
impl fmt::Debug for Observation<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Observation")
            .field("policy", &self.policy.map_or(EVERYWHERE, ActivePolicy::name))
            .field("kind", &self.kind())
            .finish_non_exhaustive()
    }
}

/// Gives the observer for a policy's name.
pub(crate) type OpenObserver = Box<dyn Fn(&str) -> Arc<dyn Observer> + Send + Sync>;

/// The observers under one version of the policies. They are opened by its first decision, so it makes no
/// difference whether the version or the call to `observe` came first.
#[derive(Default)]
pub(crate) struct Observers(OnceLock<Box<[Arc<dyn Observer>]>>);

impl Observers {
    /// One for each policy, and a last one for bans everywhere.
    #[inline]
    pub(crate) fn get(
        &self,
        policies: &[Arc<ActivePolicy>],
        open: &OpenObserver,
    ) -> &[Arc<dyn Observer>] {
        self.0.get_or_init(|| {
            policies.iter().map(|policy| policy.name()).chain([EVERYWHERE]).map(open).collect()
        })
    }
}
