//! The table of a policy's settings.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::time::Duration;

use http::Method;
use serde_json::json;
use tower_quota_core::{Algorithm, Limit, MAX_COUNT, OnFailure, Priority, TimeZone};

use super::allowance::{Allowance, Overrides};
use super::aspect::Breaks::{Always, IfTighter, Never, When};
use super::aspect::PolicyAspect;
use super::blocks::{FIRST_BLOCK, LATER_BLOCKS, has_longer_block, remembers_longer};
use super::bytes::CountBytes;
use super::case::Case;
use super::file::field::{Field, Read, Surroundings};
use super::file::node::Node;
use super::key::{Key, Missing};
use super::kind::{
    Capacity, Count, Custom, Filter, Flag, Keyword, List, NAME, Optional, Span, TEXT,
};
use super::read_when::WHEN;
use super::table::{self, Section, settings};
use super::values::{
    ABOUT_FAILURE, ABOUT_METHODS, ABOUT_PATHS, ABOUT_WHEN, CaseOf, KEY, METHODS, ON_FAILURE,
    OVERRIDES, PATHS, PERCENT, PLANS, POLICY_LIMIT, STATUSES,
};
use super::when::{self, Condition};

const COST: Count<&str> = Count(0, MAX_COUNT, "write a number from 0 to 1,000,000,000,000");

settings! {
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
    pub struct Policy: PolicyAspect {
        /// Public and stable: clients see it.
        name: String = String::new(),
            kind: NAME,
            about: "Public and stable.",
            diff: (Name, Always),
            builder: [none];

        /// What a caller may spend, unless a plan or an override says otherwise.
        limit: Limit = Limit::ANY_AT_ONCE,
            kind: POLICY_LIMIT,
            about: "A count and a period, a number for concurrency, or blocked. For adaptive it is an optional ceiling.",
            diff: (Limits, IfTighter),
            builder: [none];

        /// Who shares a quota; the address by default. A caller who chooses a part can vary it.
        key: Vec<Key> = vec![Key::Ip],
            kind: List(KEY),
            about: "ip, route, method, global, manual, or declared identities. The default is ip.",
            diff: (Sharers, IfTighter),
            builder: [key(parts: impl IntoIterator<Item = impl Into<Key>>) = parts.into_iter().map(Into::into).collect()];

        /// How many leading bits of an IPv4 address make one caller; all 32 by default.
        ipv4_prefix: Option<u8> = None,
            kind: Optional(Count(1, 32, "write a number from 1 to 32")),
            about: "How many bits of an IPv4 address make one caller. The default is 32.",
            diff: (Sharers, IfTighter),
            builder: [ipv4_prefix(bits: u8) = Some(bits)];

        /// The same for IPv6; `client_ip.ipv6_prefix` by default.
        ipv6_prefix: Option<u8> = None,
            kind: Optional(Count(1, 128, "write a number from 1 to 128")),
            about: "The same for IPv6. The default is client_ip.ipv6_prefix.",
            diff: (Sharers, IfTighter),
            builder: [ipv6_prefix(bits: u8) = Some(bits)];

        /// How spending is counted; a token bucket by default.
        algorithm: Option<Algorithm> = None,
            kind: Optional(Keyword(Algorithm::ALL.map(|one| (one.name(), one)))),
            about: "How spending is counted. The default is token-bucket, unless other settings imply another.",
            diff: (Algorithm, Never),
            builder: [algorithm(algorithm: Algorithm) = Some(algorithm)];

        /// The capacity of a token bucket; the limit's count by default. For a leaky bucket, how much passes
        /// before requests have to wait; one request by default.
        burst: Option<u64> = None,
            kind: Optional(Capacity),
            about: "A token bucket's capacity. The default is the limit's count. For a leaky bucket, how much passes with no delay.",
            only: |algorithm| matches!(algorithm, Algorithm::TokenBucket | Algorithm::LeakyBucket),
            diff: (Limits, IfTighter),
            builder: [burst(burst: u64) = Some(burst)];

        /// The longest time in a queue: by default 1 s for a leaky bucket, an adaptive policy and `count_statuses`, and none for concurrency.
        /// A queued request keeps its connection open.
        max_wait: Option<Duration> = None,
            kind: Optional(Span),
            about: "The longest time in the queue of leaky-bucket, concurrency, adaptive or count_statuses, such as 2s.",
            diff: (Terms, When(|old, new| new.effective_max_wait() < old.effective_max_wait())),
            builder: [max_wait(max_wait: Duration) = Some(max_wait)];

        /// The most requests that wait for one key's slots or refunds; by default 1,000, or ten times the limit
        /// if that is more, and 10,000 under an adaptive policy. Any further request is refused at once.
        max_queue: Option<u64> = None,
            kind: Optional(Count(1, MAX_COUNT, "write at least 1, and at most 1,000,000,000,000; for concurrency with no queue, drop `max_wait`")),
            about: "The most requests that wait for one key's slots or refunds. The default is 1,000, ten times the limit, or 10,000 under adaptive.",
            only: |algorithm| algorithm != Algorithm::LeakyBucket,
            diff: (Terms, When(has_shorter_queue)),
            builder: [max_queue(max_queue: u64) = Some(max_queue)];

        /// axum patterns for the full public path; all paths by default.
        paths: Vec<String> = Vec::new(),
            kind: PATHS,
            about: ABOUT_PATHS,
            diff: (Requests, IfTighter),
            builder: [paths(patterns: impl IntoIterator<Item = impl Into<String>>) = patterns.into_iter().map(Into::into).collect()];

        /// The methods that it applies to; all by default. `GET` covers `HEAD`.
        methods: Vec<Method> = Vec::new(),
            kind: METHODS,
            about: ABOUT_METHODS,
            diff: (Requests, IfTighter),
            builder: [methods(methods: impl IntoIterator<Item = Method>) = methods.into_iter().collect()];

        /// Conditions on identities, or on `ip` with [`Condition::OneOf`] addresses and CIDR ranges. All must hold,
        /// up to the next [`or_when`](Self::or_when).
        when: when::When = when::When::default(),
            kind: WHEN,
            about: ABOUT_WHEN,
            diff: (Requests, IfTighter),
            builder: [when(identity: impl Into<String>, condition: Condition) += (identity.into(), condition)];

        /// What to do without an identity of the key. By default the address stands in, except for an
        /// `extension` identity, whose absence is a 500: the limiter may be running too early.
        missing: Option<Missing> = None,
            kind: Optional(Keyword([("ip", Missing::Ip), ("skip", Missing::Skip), ("reject", Missing::Reject)])),
            about: "What to do without an identity of the key.",
            diff: (Missing, IfTighter),
            builder: [missing(missing: Missing) = Some(missing)];

        /// The price of a request; 1 by default.
        cost: Option<u64> = None,
            kind: Optional(COST),
            about: "The price of a request. The default is 1.",
            only: is_rate,
            diff: (Terms, IfTighter),
            builder: [cost(cost: u64) = Some(cost)];

        /// What is counted; `requests` by default. Another unit needs a [`cost`](Self::cost()).
        unit: Option<String> = None,
            kind: Optional(NAME),
            about: "What is counted. The default is requests.",
            only: is_rate,
            diff: (Unit, Always),
            builder: [unit(unit: impl Into<String>) = Some(unit.into())];

        /// Whose bodies it counts the bytes of, in place of requests; none by default. The limit is then in bytes.
        count_bytes: Option<CountBytes> = None,
            kind: Optional(Keyword([("request", CountBytes::Request), ("response", CountBytes::Response), ("both", CountBytes::Both)])),
            about: "Count the bytes of bodies, under a limit such as 100MB/day.",
            only: is_rate,
            diff: (Unit, Always),
            builder: [count_bytes(counted: CountBytes) = Some(counted)];
        /// Prices by route. The first that matches counts.
        costs: Vec<Case<u64>> = Vec::new(),
            kind: List(CaseOf { name: "cost", example: "5", value: COST }),
            about: "Prices by route. The first that matches counts.",
            only: is_rate,
            diff: (Terms, IfTighter),
            builder: [costs(costs: impl IntoIterator<Item = Case<u64>>) = costs.into_iter().collect()];

        /// Who goes first when requests have to wait or be shed; all are normal by default. The first
        /// that matches counts.
        priorities: Vec<Case<Priority>> = Vec::new(),
            kind: List(CaseOf { name: "priority", example: "\"critical\"", value: Keyword(Priority::ALL.map(|one| (one.name(), one))) }),
            about: "Who goes first under adaptive or in a queue for concurrency. The first that matches counts.",
            only: Algorithm::counts_in_flight,
            diff: (Terms, When(|old, new| old.priorities != new.priorities)),
            builder: [priorities(priorities: impl IntoIterator<Item = Case<Priority>>) = priorities.into_iter().collect()];

        /// The allowance of callers whose `plan` identity has this value, in any letter case.
        plans: BTreeMap<String, Allowance> = BTreeMap::new(),
            kind: PLANS,
            about: "A limit, \"unlimited\" or \"blocked\" for each value of the plan identity.",
            only: uses_a_store,
            diff: (Limits, IfTighter),
            builder: [plan(plan: impl Into<String>, allowance: impl Into<Allowance>) += (plan.into(), allowance.into())];

        /// The allowance of one value of a one-part key. It beats a plan.
        overrides: Overrides = Overrides::default(),
            kind: OVERRIDES,
            about: "A limit, \"unlimited\" or \"blocked\" for values of a one-part key.",
            only: uses_a_store,
            diff: (Overrides, IfTighter),
            builder: [override_for(value: impl Into<String>, allowance: impl Into<Allowance>) += (value.into(), allowance.into())];

        /// The statuses that keep their charge; all by default. Any other is refunded.
        count_statuses: Vec<RangeInclusive<u16>> = Vec::new(),
            kind: Filter(STATUSES),
            about: "The statuses that keep their charge, such as 401 or \"5xx\".",
            only: is_rate,
            diff: (Terms, IfTighter),
            builder: [count_statuses(statuses: impl IntoIterator<Item = RangeInclusive<u16>>) = statuses.into_iter().collect()];

        /// How long a refusal keeps the key refused; no longer than needed by default. Of a list, this is the first.
        block_for: Option<Duration> = None,
            kind: FIRST_BLOCK,
            about: "",
            only: is_rate,
            diff: (Terms, When(has_longer_block)),
            builder: [none];
        /// The rest of a list for `block_for`, which [`growing_blocks`](Self::growing_blocks) sets.
        later_blocks as "block_for": Vec<Duration> = Vec::new(),
            kind: LATER_BLOCKS,
            about: "How long a refusal keeps the key refused, such as 1h. A list grows with each offence, and its last entry repeats.",
            only: is_rate,
            diff: (Terms, When(has_longer_block)),
            builder: [none];
        /// Where blocks grow, how long after its last block has ended a key's offences are forgotten; a day by default.
        forget_after: Option<Duration> = None,
            kind: Optional(Span),
            about: "How long after its last block has ended a key's offences are forgotten. The default is 1day.",
            only: is_rate,
            diff: (Terms, When(remembers_longer)),
            builder: [forget_after(quiet: Duration) = Some(quiet)];

        /// Where its days, weeks, months, quarters and years begin; in UTC by default. It implies a fixed window.
        timezone: Option<TimeZone> = None,
            kind: Optional(Custom::text(|field| field.parse(str::parse))),
            about: "The IANA time zone in which its days, weeks, months, quarters and years begin, such as Europe/Berlin.",
            diff: (Terms, Never),
            builder: [timezone(timezone: TimeZone) = Some(timezone)];

        /// Whether each caller's usage is kept by day for billing, that of unlimited callers too; false by default.
        /// It implies a fixed window where no algorithm is named.
        meter: bool = false,
            kind: Flag,
            about: "Write each caller's usage to a ledger of days, from which it can be billed.",
            diff: (Bookkeeping, Never),
            builder: [meter(meter: bool) = meter];

        /// The parts of the key that the store may keep in the clear, to list callers by; none by
        /// default. Any other part is shown as a fingerprint.
        label: Vec<Key> = Vec::new(),
            kind: Filter(KEY),
            about: "The parts of the key that are safe to keep, for top and export.",
            diff: (Bookkeeping, Never),
            builder: [label(parts: impl IntoIterator<Item = impl Into<Key>>) = parts.into_iter().map(Into::into).collect()];

        /// The percentages of a caller's limit at which an [`Event`](crate::Event) fires; none by default.
        thresholds: Vec<u16> = Vec::new(),
            kind: Filter(PERCENT),
            about: "The percentages of a caller's limit at which an event fires.",
            diff: (Bookkeeping, Never),
            builder: [thresholds(percents: impl IntoIterator<Item = u16>) = percents.into_iter().collect()];

        /// Whether each instance takes shares of a busy key's quota from Redis ahead, and spends them
        /// in memory; false by default. The remaining count in the headers is then an estimate.
        lease: bool = false,
            kind: Flag,
            about: "Take shares of a busy key's quota from Redis ahead, and spend them in memory.",
            diff: (Terms, When(|old, new| new.lease && !old.lease)),
            builder: [lease(lease: bool) = lease];

        /// Whether it refuses, as it does by default, only reports, or is off.
        mode: Mode = Mode::Enforce,
            kind: Keyword(Mode::ALL.map(|one| (one.name(), one))),
            about: "A shadow policy only reports. One that is off keeps only its bans, blocked plans and meter.",
            diff: (Mode, IfTighter),
            builder: [mode(mode: Mode) = mode];

        /// Whether the [layer before authentication](crate::RateLimitLayer::before_auth) takes it, so that
        /// requests which fail authentication count too; false by default.
        before_auth: bool = false,
            kind: Flag,
            about: "Apply it in the layer before authentication, so that requests which fail there count too.",
            diff: (Terms, When(|old, new| new.before_auth && !old.before_auth)),
            builder: [before_auth(before_auth: bool) = before_auth];

        /// Whether admitted responses show it, as they do by default. Clients cannot pace themselves
        /// to a hidden limit.
        advertise: bool = true,
            kind: Flag,
            about: "Whether admitted responses show it.",
            diff: (Visibility, Never),
            builder: [advertise(advertise: bool) = advertise];

        /// Whether it stays in this process's memory although Redis is configured; false by default.
        /// Each instance then admits the whole limit.
        local: bool = false,
            kind: Flag,
            about: "Stay in memory although Redis is configured.",
            diff: (Place, IfTighter),
            builder: [local(local: bool) = local];

        /// What decides for this policy while Redis is down, in place of the store's own setting.
        on_failure: Option<OnFailure> = None,
            kind: Optional(ON_FAILURE),
            about: ABOUT_FAILURE,
            only: uses_a_store,
            diff: (Outage, IfTighter),
            builder: [on_failure(on_failure: OnFailure) = Some(on_failure)];

        /// The refusal's word for programs; made from the key by default. Clients may match on it.
        reason: Option<String> = None,
            kind: Optional(NAME),
            about: "The refusal's word for programs.",
            diff: (Reason, Always),
            builder: [reason(reason: impl Into<String>) = Some(reason.into())];

        /// The refusal's summary for people.
        title: Option<String> = None,
            kind: Optional(TEXT),
            about: "The refusal's summary for people.",
            diff: (Title, Never),
            builder: [title(title: impl Into<String>) = Some(title.into())];

        /// The refusal's explanation for people.
        detail: Option<String> = None,
            kind: Optional(TEXT),
            about: "The refusal's explanation for people.",
            diff: (Detail, Never),
            builder: [detail(detail: impl Into<String>) = Some(detail.into())];
    }
}

/// Whether a policy refuses, only reports, or is off.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Mode {
    /// It refuses.
    #[default]
    Enforce,
    /// It counts and reports as if enforcing, but never refuses, delays or shows in a response.
    Shadow,
    /// It limits nobody and reports nothing. Its bans, its blocked plans and its `meter` go on.
    Off,
}

impl Mode {
    /// Every mode.
    pub const ALL: [Self; 3] = [Self::Enforce, Self::Shadow, Self::Off];

    /// As a policy file has it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Enforce => "enforce",
            Self::Shadow => "shadow",
            Self::Off => "off",
        }
    }

    /// The mode with this [`name`](Self::name), in any letter case.
    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|mode| mode.name().eq_ignore_ascii_case(name))
    }
}

impl Policy {
    /// A token bucket by address, for every request. The name is public: clients see it.
    pub fn new(name: impl Into<String>, limit: Limit) -> Self {
        Self { name: name.into(), limit, ..Self::defaults() }
    }

    /// A policy that finds the service's capacity by itself, and sheds what is beyond it. For a
    /// ceiling, give [`Policy::new`] a [`Limit::at_once`] and set the algorithm.
    pub fn adaptive(name: impl Into<String>) -> Self {
        Self::new(name, Limit::ANY_AT_ONCE).algorithm(Algorithm::Adaptive)
    }

    /// A policy that refuses every request that it applies to, with 403.
    pub fn blocked(name: impl Into<String>) -> Self {
        Self::new(name, Limit::BLOCKED)
    }

    /// Begins another set of conditions. The policy applies if all of one set hold.
    pub fn or_when(self, identity: impl Into<String>, condition: Condition) -> Self {
        Self { when: self.when.or(identity, condition), ..self }
    }

    pub(super) fn read(field: &Field<'_>) -> Read<Self> {
        // The name is found first, so that every error in the policy can give it.
        let place = match field.get("name")?.map(|name| name.node) {
            Some(Node::Text(name)) => field.place.clone().in_policy(name),
            _ => field.place.clone(),
        };
        let surroundings = Surroundings {
            counts_bytes: field.get("count_bytes")?.is_some(),
            ..field.surroundings
        };
        let field = Field { place, surroundings, ..*field };
        let policy: Self = table::read(&field, &[])?;
        field.need("name", "\"per-ip\"")?;
        if !policy.is_adaptive() {
            field.need("limit", "\"100/min\"")?;
        }
        Ok(policy)
    }

    pub(super) fn schema() -> serde_json::Value {
        let mut schema = table::schema::<Self>(&["name"]);
        let is_adaptive = json!({ "required": ["algorithm"], "properties": { "algorithm": { "const": "adaptive" } } });
        let has_limit = json!({ "required": ["limit"], "properties": { "limit": { "not": { "type": "null" } } } });
        schema["anyOf"] = json!([is_adaptive, has_limit]);
        schema
    }
}

fn is_rate(algorithm: Algorithm) -> bool {
    !algorithm.counts_in_flight()
}

fn uses_a_store(algorithm: Algorithm) -> bool {
    algorithm != Algorithm::Adaptive
}

/// A queue that only follows a lower limit is no change of its own.
fn has_shorter_queue(old: &Policy, new: &Policy) -> bool {
    old.max_queue != new.max_queue && new.effective_max_queue() < old.effective_max_queue()
}
