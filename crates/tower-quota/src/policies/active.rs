//! A policy in force, as every part of the limiter knows it. Each part keeps what else it needs itself.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::net::IpAddr;
use std::sync::atomic::AtomicBool;

use tower_quota_core::{Algorithm, Counters, Limit, Micros, Period, Rule};

use crate::config::{Allowance, CountBytes, Mode, Policy, Settings};
use crate::syntax::word;
use crate::telemetry::{Instruments, Telemetry};

/// Stands for a policy's name in any letter case, and is quicker to compare.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct NameHash(u64);

impl NameHash {
    pub(crate) fn of(name: &str) -> Self {
        Self(BuildHasherDefault::<DefaultHasher>::new().hash_one(name.to_ascii_lowercase()))
    }
}

pub(crate) struct ActivePolicy {
    /// Its place in the file, by which a charge names it.
    pub(crate) index: usize,
    /// Stands for it among the orders and in the ledger, and outlasts a change of limit or algorithm.
    pub(crate) id: u64,
    pub(crate) name_hash: NameHash,
    /// With the mode that is in force, and without the overrides: a second copy of thousands would be waste.
    pub(crate) definition: Policy,
    pub(crate) rule: Rule,
    pub(crate) limit: Limit,
    pub(crate) unit: String,
    /// Admitted responses show it.
    pub(crate) is_advertised: bool,
    /// It refuses banned and blocked callers, as all do but those that the file has in shadow mode.
    pub(crate) forbids: bool,
    /// How long a request may wait for charges in flight to be refunded.
    pub(crate) refund_wait: Micros,
    /// Why the app cannot give its callers a lifetime limit, if it cannot.
    obstacle_to_lifetimes: Option<String>,
    /// A handler has named it in a check.
    pub(crate) is_checked: AtomicBool,
    pub(crate) instruments: Instruments,
}

impl ActivePolicy {
    /// The policy at `index` of `settings`, with its `mode` as that may have been switched.
    pub(crate) fn new(
        index: usize,
        settings: &Settings,
        mode: Mode,
        rule: Rule,
        counters: &dyn Counters,
        telemetry: &Telemetry,
    ) -> Self {
        let policy = &settings.policies[index];
        let name = policy.name.to_ascii_lowercase();
        Self {
            index,
            id: counters.hash(&[(*name).into(), (*rule.key).into()]).0[0],
            name_hash: NameHash::of(&name),
            definition: Policy { overrides: <_>::default(), mode, ..policy.clone() },
            forbids: policy.mode != Mode::Shadow || mode == Mode::Enforce,
            limit: policy.effective_limit(),
            unit: policy.effective_unit().to_owned(),
            is_advertised: policy.advertise
                && !rule.shadow
                && !policy.is_adaptive()
                && !policy.only_blocks(),
            refund_wait: match policy.waits_for_refunds() && !rule.shadow {
                true => policy.effective_max_wait().into(),
                false => Micros::ZERO,
            },
            obstacle_to_lifetimes: policy.obstacle_to_lifetimes(settings),
            is_checked: false.into(),
            instruments: telemetry.instruments(policy),
            rule,
        }
    }

    #[inline]
    pub(crate) fn name(&self) -> &str {
        &self.definition.name
    }

    /// Whether its `label` names this part of the key.
    pub(crate) fn labels(&self, name: &str) -> bool {
        self.definition.label.iter().any(|part| word::same(part.name(), name))
    }

    /// The length of prefix that it sets itself for an address of this kind.
    pub(crate) fn own_prefix(&self, address: IpAddr) -> Option<u8> {
        match address {
            IpAddr::V4(_) => self.definition.ipv4_prefix.filter(|&bits| bits < 32),
            IpAddr::V6(_) => self.definition.ipv6_prefix,
        }
    }

    #[inline]
    pub(crate) fn is_off(&self) -> bool {
        self.definition.mode == Mode::Off
    }

    #[inline]
    pub(crate) fn is_concurrency(&self) -> bool {
        self.rule.algorithm.counts_in_flight()
    }

    /// Whether it refuses a blocked caller, or with `is_blocked` false, a banned one. Blocking is all that a policy
    /// with `limit = "blocked"` does, so such a policy blocks only while it is enforced.
    pub(crate) fn refuses_forbidden(&self, is_blocked: bool) -> bool {
        self.forbids && !(is_blocked && self.limit.is_blocked() && self.rule.shadow)
    }

    /// Whether it is a leaky bucket that makes requests wait.
    #[inline]
    pub(crate) fn delays(&self) -> bool {
        self.rule.algorithm == Algorithm::LeakyBucket && !self.rule.shadow
    }

    /// Whether a limit from the app or from support is of this policy's kind: a rate, or a number at once.
    pub(crate) fn accepts(&self, limit: Limit) -> bool {
        (limit.period() == Period::AtOnce) == self.is_concurrency()
            && !self.definition.is_adaptive()
            && (!limit.is_unlimited() || self.definition.is_metered())
            && self.obstacle_to(limit).is_none()
    }

    /// Why it cannot keep the counter of a lifetime limit, if `limit` is one.
    pub(crate) fn obstacle_to(&self, limit: Limit) -> Option<&str> {
        self.obstacle_to_lifetimes.as_deref().filter(|_| limit.period() == Period::Lifetime)
    }

    /// An allowance from the app or from support as this policy takes it, unless it is of the wrong kind.
    /// With nothing to count for, `unlimited/min` is just unlimited.
    pub(crate) fn accepted(&self, allowance: Allowance) -> Option<Allowance> {
        match allowance.limit() {
            Some(limit) if self.accepts(limit) => Some(allowance),
            Some(limit) => limit.is_unlimited().then_some(Allowance::Unlimited),
            None => Some(allowance),
        }
    }

    /// The limit that a caller with `allowance` is charged under, if it is charged. To a policy that is off,
    /// every caller is unlimited.
    #[inline]
    pub(crate) fn charged_limit(&self, allowance: Allowance) -> Option<Limit> {
        let unlimited = match allowance {
            Allowance::Limited(limit) if !limit.is_unlimited() && !self.is_off() => {
                return Some(limit);
            }
            Allowance::Limited(limit) => limit.unlimited(),
            Allowance::Unlimited => self.limit.unlimited(),
            Allowance::Blocked => return None,
        };
        // Under `meter`, a fixed window counts an unlimited caller too, so that its periods are those of any other.
        let is_fixed = self.rule.algorithm.for_limit(&unlimited) == Algorithm::FixedWindow;
        (is_fixed && self.definition.is_metered()).then_some(unlimited)
    }

    #[inline]
    pub(crate) fn counts_request_bytes(&self) -> bool {
        self.definition.count_bytes.is_some_and(CountBytes::has_request)
    }

    #[inline]
    pub(crate) fn counts_response_bytes(&self) -> bool {
        self.definition.count_bytes.is_some_and(CountBytes::has_response)
    }

    /// Whether it has `count_statuses`.
    #[inline]
    pub(crate) fn goes_by_status(&self) -> bool {
        !self.definition.count_statuses.is_empty()
    }

    /// Whether a response with `status` keeps its charge.
    #[inline]
    pub(crate) fn counts(&self, status: u16) -> bool {
        let counted = &self.definition.count_statuses;
        counted.is_empty() || counted.iter().any(|range| range.contains(&status))
    }
}
