//! One policy.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::time::Duration;

use http::Method;
use tower_quota_core::{Algorithm, Limit, OnFailure, Priority, TimeZone};

use super::allowance::{Allowance, Overrides};
use super::case::Case;
use super::key::{Condition, Key, Missing};

/// A named limit, and the requests that it applies to.
///
/// Each field is the policy file's setting of the same name, and has a method that sets it. An
/// empty list or `None` stands for the default, which the `effective_` methods work out.
///
/// ```
/// use http::Method;
/// use tower_quota::{Algorithm, Limit, Policy};
///
/// let policy = Policy::new("write-heavy", Limit::per_minute(120)?)
///     .key(["tenant"])
///     .methods([Method::POST, Method::PUT])
///     .algorithm(Algorithm::SlidingWindow);
/// assert_eq!(policy.effective_reason(), "tenant-rate");
/// # Ok::<(), tower_quota::LimitError>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
#[must_use]
#[expect(missing_docs, reason = "each field is documented at its setter")]
pub struct Policy {
    pub name: String,
    pub limit: Limit,
    pub key: Vec<Key>,
    pub ipv4_prefix: Option<u8>,
    pub ipv6_prefix: Option<u8>,
    pub algorithm: Option<Algorithm>,
    pub burst: Option<u64>,
    pub max_wait: Option<Duration>,
    pub max_queue: Option<u64>,
    pub paths: Vec<String>,
    pub methods: Vec<Method>,
    pub when: Vec<(String, Condition)>,
    pub missing: Option<Missing>,
    pub cost: Option<u64>,
    pub unit: Option<String>,
    pub costs: Vec<Case<u64>>,
    pub priorities: Vec<Case<Priority>>,
    pub plans: BTreeMap<String, Allowance>,
    pub overrides: Overrides,
    pub count_statuses: Vec<RangeInclusive<u16>>,
    pub block_for: Option<Duration>,
    pub timezone: Option<TimeZone>,
    pub meter: bool,
    pub label: Vec<Key>,
    pub thresholds: Vec<u16>,
    pub lease: bool,
    pub mode: Mode,
    pub advertise: bool,
    pub local: bool,
    pub on_failure: Option<OnFailure>,
    pub reason: Option<String>,
    pub title: Option<String>,
    pub detail: Option<String>,
}

/// Whether a policy refuses, or only reports.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Mode {
    /// It refuses.
    #[default]
    Enforce,
    /// It counts and reports as if enforcing, but never refuses, delays or shows in a response.
    Shadow,
}

impl Policy {
    /// A token bucket by address, for every request. The name is public: clients see it.
    pub fn new(name: impl Into<String>, limit: Limit) -> Self {
        Self {
            name: name.into(),
            limit,
            key: vec![Key::Ip],
            ipv4_prefix: None,
            ipv6_prefix: None,
            algorithm: None,
            burst: None,
            max_wait: None,
            max_queue: None,
            paths: Vec::new(),
            methods: Vec::new(),
            when: Vec::new(),
            missing: None,
            cost: None,
            unit: None,
            costs: Vec::new(),
            priorities: Vec::new(),
            plans: BTreeMap::new(),
            overrides: Overrides::default(),
            count_statuses: Vec::new(),
            block_for: None,
            timezone: None,
            meter: false,
            label: Vec::new(),
            thresholds: Vec::new(),
            lease: false,
            mode: Mode::Enforce,
            advertise: true,
            local: false,
            on_failure: None,
            reason: None,
            title: None,
            detail: None,
        }
    }

    /// A policy that finds the service's capacity by itself, and sheds what is beyond it. For a
    /// ceiling, give [`Policy::new`] a [`Limit::at_once`] and set the algorithm.
    pub fn adaptive(name: impl Into<String>) -> Self {
        Self::new(name, Limit::ANY_AT_ONCE).algorithm(Algorithm::Adaptive)
    }

    /// Who shares a quota; the address by default. A caller who chooses a part can vary it.
    pub fn key(self, parts: impl IntoIterator<Item = impl Into<Key>>) -> Self {
        Self { key: parts.into_iter().map(Into::into).collect(), ..self }
    }

    /// How many leading bits of an IPv4 address make one caller; all 32 by default.
    pub fn ipv4_prefix(self, bits: u8) -> Self {
        Self { ipv4_prefix: Some(bits), ..self }
    }

    /// The same for IPv6; `client_ip.ipv6_prefix` by default.
    pub fn ipv6_prefix(self, bits: u8) -> Self {
        Self { ipv6_prefix: Some(bits), ..self }
    }

    /// How spending is counted; a token bucket by default.
    pub fn algorithm(self, algorithm: Algorithm) -> Self {
        Self { algorithm: Some(algorithm), ..self }
    }

    /// The capacity of a token bucket; the limit's count by default.
    pub fn burst(self, burst: u64) -> Self {
        Self { burst: Some(burst), ..self }
    }

    /// The longest time in a queue: by default 1 s for a leaky bucket and an adaptive policy, and none for concurrency.
    /// A queued request keeps its connection open.
    pub fn max_wait(self, max_wait: Duration) -> Self {
        Self { max_wait: Some(max_wait), ..self }
    }

    /// The most requests that wait for one key's slots; by default 1,000, or ten times the limit
    /// if that is more, and 10,000 under an adaptive policy. Any further request is refused at once.
    pub fn max_queue(self, max_queue: u64) -> Self {
        Self { max_queue: Some(max_queue), ..self }
    }

    /// axum patterns for the full public path; all paths by default.
    pub fn paths(self, patterns: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { paths: patterns.into_iter().map(Into::into).collect(), ..self }
    }

    /// The methods that it applies to; all by default. `GET` covers `HEAD`.
    pub fn methods(self, methods: impl IntoIterator<Item = Method>) -> Self {
        Self { methods: methods.into_iter().collect(), ..self }
    }

    /// Adds a condition on an identity, or on `ip` with [`Condition::OneOf`] addresses and CIDR
    /// ranges. All must hold.
    pub fn when(mut self, identity: impl Into<String>, condition: Condition) -> Self {
        self.when.push((identity.into(), condition));
        self
    }

    /// What to do without an identity of the key. By default the address stands in, except for an
    /// `extension` identity, whose absence is a 500: the limiter may be running too early.
    pub fn missing(self, missing: Missing) -> Self {
        Self { missing: Some(missing), ..self }
    }

    /// The price of a request; 1 by default.
    pub fn cost(self, cost: u64) -> Self {
        Self { cost: Some(cost), ..self }
    }

    /// What is counted; `requests` by default. Another unit needs a [`cost`](Self::cost()).
    pub fn unit(self, unit: impl Into<String>) -> Self {
        Self { unit: Some(unit.into()), ..self }
    }

    /// Prices by route. The first that matches counts.
    pub fn costs(self, costs: impl IntoIterator<Item = Case<u64>>) -> Self {
        Self { costs: costs.into_iter().collect(), ..self }
    }

    /// Who goes first when requests have to wait or be shed; all are normal by default. The first
    /// that matches counts.
    pub fn priorities(self, priorities: impl IntoIterator<Item = Case<Priority>>) -> Self {
        Self { priorities: priorities.into_iter().collect(), ..self }
    }

    /// Adds the allowance of callers whose `plan` identity is `plan`.
    pub fn plan(mut self, plan: impl Into<String>, allowance: impl Into<Allowance>) -> Self {
        self.plans.insert(plan.into(), allowance.into());
        self
    }

    /// Adds the allowance of one value of a one-part key. It beats a plan.
    pub fn override_for(
        mut self,
        value: impl Into<String>,
        allowance: impl Into<Allowance>,
    ) -> Self {
        self.overrides.0.insert(value.into(), allowance.into());
        self
    }

    /// The statuses that keep their charge; all by default. Any other is refunded.
    pub fn count_statuses(self, statuses: impl IntoIterator<Item = RangeInclusive<u16>>) -> Self {
        Self { count_statuses: statuses.into_iter().collect(), ..self }
    }

    /// How long a refusal keeps the key refused; no longer than needed by default. Whoever can
    /// spend another caller's key can lock that caller out.
    pub fn block_for(self, block_for: Duration) -> Self {
        Self { block_for: Some(block_for), ..self }
    }

    /// Where its days, weeks and months begin; in UTC by default. It implies a fixed window.
    pub fn timezone(self, timezone: TimeZone) -> Self {
        Self { timezone: Some(timezone), ..self }
    }

    /// Whether each caller's usage is kept by day for billing, that of unlimited callers too; false by default.
    /// It implies a fixed window where no algorithm is named.
    pub fn meter(self, meter: bool) -> Self {
        Self { meter, ..self }
    }

    /// The parts of the key that the store may keep in the clear, to list callers by; none by
    /// default. Any other part is shown as a fingerprint.
    pub fn label(self, parts: impl IntoIterator<Item = impl Into<Key>>) -> Self {
        Self { label: parts.into_iter().map(Into::into).collect(), ..self }
    }

    /// The percentages of a caller's limit at which an [`Event`](crate::Event) fires; none by default.
    pub fn thresholds(self, percents: impl IntoIterator<Item = u16>) -> Self {
        Self { thresholds: percents.into_iter().collect(), ..self }
    }

    /// Whether each instance takes shares of a busy key's quota from Redis ahead, and spends them
    /// in memory; false by default. The remaining count in the headers is then an estimate.
    pub fn lease(self, lease: bool) -> Self {
        Self { lease, ..self }
    }

    /// Whether it refuses, as it does by default, or only reports.
    pub fn mode(self, mode: Mode) -> Self {
        Self { mode, ..self }
    }

    /// Whether admitted responses show it, as they do by default. Clients cannot pace themselves
    /// to a hidden limit.
    pub fn advertise(self, advertise: bool) -> Self {
        Self { advertise, ..self }
    }

    /// Whether it stays in this process's memory although Redis is configured; false by default.
    /// Each instance then admits the whole limit.
    pub fn local(self, local: bool) -> Self {
        Self { local, ..self }
    }

    /// What decides for this policy while Redis is down, in place of the store's own setting.
    pub fn on_failure(self, on_failure: OnFailure) -> Self {
        Self { on_failure: Some(on_failure), ..self }
    }

    /// The refusal's word for programs; made from the key by default. Clients may match on it.
    pub fn reason(self, reason: impl Into<String>) -> Self {
        Self { reason: Some(reason.into()), ..self }
    }

    /// The refusal's summary for people.
    pub fn title(self, title: impl Into<String>) -> Self {
        Self { title: Some(title.into()), ..self }
    }

    /// The refusal's explanation for people.
    pub fn detail(self, detail: impl Into<String>) -> Self {
        Self { detail: Some(detail.into()), ..self }
    }
}
