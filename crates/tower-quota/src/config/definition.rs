//! The table of a policy's settings.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::time::Duration;

use http::Method;
use tower_quota_core::{Algorithm, Limit, MAX_COUNT, OnFailure, Priority, TimeZone};

use super::allowance::{Allowance, Overrides};
use super::aspect::Breaks::{Always, IfTighter, Never, When};
use super::aspect::PolicyAspect;
use super::blocks::{FIRST_BLOCK, LATER_BLOCKS, has_longer_block, remembers_longer};
use super::bytes::CountBytes;
use super::case::Case;
use super::key::{Key, Missing};
use super::kind::{
    Capacity, Count, Custom, Flag, Keyword, List, NAME, NonEmpty, Optional, Span, TEXT,
};
use super::mode::Mode;
use super::read_when::WHEN;
use super::table::settings;
use super::values::{
    CaseOf, KEY, METHODS, ON_FAILURE, OVERRIDES, PATHS, PERCENT, PLANS, POLICY_LIMIT, STATUSES,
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
        /// Public and stable: clients see it. It has letters, digits, `.`, `_` and `-`, and is unique ignoring
        /// case.
        name: String = String::new(),
            kind: NAME,
            diff: (Name, Always),
            builder: [none];

        /// What a caller may spend, unless a plan or an override says otherwise: `120/min`, `5/15min`, `5M/month`,
        /// `100/lifetime`, or a number for concurrency. For an adaptive policy it is an optional ceiling.
        /// `unlimited/month` counts without limiting, and `blocked` refuses with 403.
        ///
        /// `120 per minute`, `120r/m`, `120 / 60s`, `1_000/Hour`, `1,000/hour` and `200k/day` load too.
        /// `1.000/hour` does not, because the dot is a decimal point in some countries and a thousands separator in
        /// others. A count is from 1 to 10^12, and a period is whole seconds, up to 366 days.
        limit: Limit = Limit::ANY_AT_ONCE,
            kind: POLICY_LIMIT,
            diff: (Limits, IfTighter),
            builder: [none];

        /// Who shares a quota: one or more of `ip`, `route`, `method`, `global` and declared identities, or
        /// `manual` alone. It is the address by default. A caller who chooses a part can vary it.
        ///
        /// [`Key`] says what each part stands for.
        key: Vec<Key> = vec![Key::Ip],
            kind: List(KEY),
            default: "ip",
            diff: (Sharers, IfTighter),
            builder: [key(parts: impl IntoIterator<Item = impl Into<Key>>) = parts.into_iter().map(Into::into).collect()];

        /// How many leading bits of an IPv4 address make one caller; all 32 by default.
        ipv4_prefix: Option<u8> = None,
            kind: Optional(Count(1, 32, "write a number from 1 to 32")),
            default: 32,
            diff: (Sharers, IfTighter),
            builder: [ipv4_prefix(bits: u8) = Some(bits)];

        /// How many leading bits of an IPv6 address make one caller; `client_ip.ipv6_prefix` by default.
        ipv6_prefix: Option<u8> = None,
            kind: Optional(Count(1, 128, "write a number from 1 to 128")),
            diff: (Sharers, IfTighter),
            builder: [ipv6_prefix(bits: u8) = Some(bits)];

        /// How spending is counted; a token bucket by default. A month or longer is always a fixed window, and
        /// `meter` and `timezone` imply one where no algorithm is named. A change of algorithm starts the spending
        /// of shorter periods afresh.
        algorithm: Option<Algorithm> = None,
            kind: Optional(Keyword(Algorithm::ALL.map(|one| (one.name(), one)))),
            default: "token-bucket",
            diff: (Algorithm, Never),
            builder: [algorithm(algorithm: Algorithm) = Some(algorithm)];

        /// The capacity of a token bucket; the limit's count by default.
        ///
        /// For a leaky bucket, how much passes before requests have to wait; one request by default. Once that is
        /// set, a plan with no burst of its own passes its count.
        burst: Option<u64> = None,
            kind: Optional(Capacity),
            only: |algorithm| matches!(algorithm, Algorithm::TokenBucket | Algorithm::LeakyBucket),
            diff: (Limits, IfTighter),
            builder: [burst(burst: u64) = Some(burst)];

        /// The longest time in a queue: by default 1 s for a leaky bucket, an adaptive policy and `count_statuses`,
        /// and none for concurrency. A queued request keeps its connection open.
        ///
        /// A request that waits for a concurrency slot holds nothing, and is charged nothing until it gets one.
        ///
        /// A leaky bucket holds `burst + floor(max_wait × rate)` requests. One in its queue is already admitted: it
        /// has been charged under every policy, and holds its slots. Under two leaky buckets it waits for the later
        /// of its two places.
        ///
        /// If the caller hangs up in that queue, its charges are refunded. But only the last place can go to
        /// another request, since those behind any other keep their times. A place that stays empty has delayed
        /// others, so the caller still pays under the policies that tell the queue's callers apart, such as a limit
        /// by address beside a `global` queue. A policy with `count_statuses` is always refunded.
        max_wait: Option<Duration> = None,
            kind: Optional(Span),
            diff: (Terms, When(|old, new| new.effective_max_wait() < old.effective_max_wait())),
            builder: [max_wait(max_wait: Duration) = Some(max_wait)];

        /// The most requests that wait for one key's slots, or in one process for its refunds. By default it is
        /// 1,000, or ten times the largest limit if that is more, and 10,000 under an adaptive policy. Any further
        /// request is refused at once.
        max_queue: Option<u64> = None,
            kind: Optional(Count(1, MAX_COUNT, "write at least 1, and at most 1,000,000,000,000; for concurrency with no queue, drop `max_wait`")),
            only: |algorithm| algorithm != Algorithm::LeakyBucket,
            diff: (Terms, When(has_shorter_queue)),
            builder: [max_queue(max_queue: u64) = Some(max_queue)];

        /// axum's patterns for the full public path, such as `/users/{id}` and `/v1/{*rest}`; all paths by default.
        /// `/{*rest}.css` is a suffix at any depth. Patterns may overlap.
        ///
        /// The policy applies if a path matches as sent, or with its escapes, repeated and trailing slashes and dot
        /// segments resolved.
        paths: Vec<String> = Vec::new(),
            kind: PATHS,
            diff: (Requests, IfTighter),
            builder: [paths(patterns: impl IntoIterator<Item = impl Into<String>>) = patterns.into_iter().map(Into::into).collect()];

        /// The methods that it applies to; all by default. `GET` covers `HEAD`.
        methods: Vec<Method> = Vec::new(),
            kind: METHODS,
            diff: (Requests, IfTighter),
            builder: [methods(methods: impl IntoIterator<Item = Method>) = methods.into_iter().collect()];

        /// Conditions on identities, and addresses or CIDR ranges under `ip`. All of a table have to hold, and any
        /// one table of a list.
        ///
        /// In code, each call adds a [`Condition`] to the table, and [`or_when`](Self::or_when) begins the next.
        when: when::When = when::When::default(),
            kind: WHEN,
            diff: (Requests, IfTighter),
            builder: [when(identity: impl Into<String>, condition: Condition) += (identity.into(), condition)];

        /// What to do if the request lacks an identity of the key: use the address (`ip`), `skip` the policy, or
        /// `reject` with 400. By default the address stands in, except for an `extension` identity, whose absence
        /// is a 500: the limiter may be running too early.
        missing: Option<Missing> = None,
            kind: Optional(Keyword([("ip", Missing::Ip), ("skip", Missing::Skip), ("reject", Missing::Reject)])),
            diff: (Missing, IfTighter),
            builder: [missing(missing: Missing) = Some(missing)];

        /// The price of a request; 1 by default.
        cost: Option<u64> = None,
            kind: Optional(COST),
            default: 1,
            only: is_rate,
            diff: (Terms, IfTighter),
            builder: [cost(cost: u64) = Some(cost)];

        /// What is counted; `requests` by default. Another unit needs a `cost`.
        unit: Option<String> = None,
            kind: Optional(NAME),
            default: "requests",
            only: is_rate,
            diff: (Unit, Always),
            builder: [unit(unit: impl Into<String>) = Some(unit.into())];

        /// Whose bodies it counts the bytes of, in place of requests; none by default. The limit is then in bytes,
        /// such as `100MB/day`.
        count_bytes: Option<CountBytes> = None,
            kind: Optional(Keyword([("request", CountBytes::Request), ("response", CountBytes::Response), ("both", CountBytes::Both)])),
            only: is_rate,
            diff: (Unit, Always),
            builder: [count_bytes(counted: CountBytes) = Some(counted)];

        /// Prices by path, method and condition. The first that matches counts. If the forms of one path get
        /// different prices, the higher counts.
        costs: Vec<Case<u64>> = Vec::new(),
            kind: List(CaseOf { name: "cost", example: "5", value: COST }),
            only: is_rate,
            diff: (Terms, IfTighter),
            builder: [costs(costs: impl IntoIterator<Item = Case<u64>>) = costs.into_iter().collect()];

        /// Who goes first under an adaptive policy, or in a queue for concurrency in memory; all are normal by
        /// default. The first that matches counts.
        priorities: Vec<Case<Priority>> = Vec::new(),
            kind: List(CaseOf { name: "priority", example: "\"critical\"", value: Keyword(Priority::ALL.map(|one| (one.name(), one))) }),
            only: Algorithm::counts_in_flight,
            diff: (Terms, When(|old, new| old.priorities != new.priorities)),
            builder: [priorities(priorities: impl IntoIterator<Item = Case<Priority>>) = priorities.into_iter().collect()];

        /// The allowance for each value of the `plan` identity, in any letter case: a limit, `{ limit, burst }`,
        /// `unlimited` or `blocked`. Any other plan gets `limit`.
        plans: BTreeMap<String, Allowance> = BTreeMap::new(),
            kind: PLANS,
            only: uses_a_store,
            diff: (Limits, IfTighter),
            builder: [plan(plan: impl Into<String>, allowance: impl Into<Allowance>) += (plan.into(), allowance.into())];

        /// The allowance for each value of a one-part key, in the same forms as `plans`. It beats a plan.
        ///
        /// A value is compared exactly, as its source reads it. For the key `ip` it is an address, or where the
        /// policy sets its own prefix, a range of that length, such as `192.0.2.0/24`.
        overrides: Overrides = Overrides::default(),
            kind: OVERRIDES,
            only: uses_a_store,
            diff: (Overrides, IfTighter),
            builder: [override_for(value: impl Into<String>, allowance: impl Into<Allowance>) += (value.into(), allowance.into())];

        /// The statuses that keep their charge, such as `401` or `5xx`; all by default. A request is charged up
        /// front, and refunded for any other status. A gRPC error, in the head or the trailers, counts as the HTTP
        /// status that means the same.
        ///
        /// If only charges in flight stand in a request's way, it waits up to `max_wait` for their refunds.
        count_statuses: Vec<RangeInclusive<u16>> = Vec::new(),
            kind: NonEmpty(STATUSES),
            only: is_rate,
            diff: (Terms, IfTighter),
            builder: [count_statuses(statuses: impl IntoIterator<Item = RangeInclusive<u16>>) = statuses.into_iter().collect()];

        /// How long a refusal keeps the key refused; no longer than needed by default. Further tries do not extend
        /// it. A list of up to 32, such as `["1min", "10min", "1day"]`, grows with each block, and its last entry
        /// repeats.
        ///
        /// A block starts only once no charge in flight could still make room for the request. Under
        /// `count_statuses`, none starts while a request that was never answered still counts.
        ///
        /// This field has the first of a list, and [`later_blocks`](Self::later_blocks) the rest.
        block_for: Option<Duration> = None,
            kind: FIRST_BLOCK,
            only: is_rate,
            diff: (Terms, When(has_longer_block)),
            builder: [none];

        /// The rest of a list for `block_for`, which [`growing_blocks`](Self::growing_blocks) sets.
        later_blocks as "block_for": Vec<Duration> = Vec::new(),
            kind: LATER_BLOCKS,
            only: is_rate,
            diff: (Terms, When(has_longer_block)),
            builder: [none];

        /// With a list for `block_for`, how long after its last block has ended a key starts again from the first;
        /// a day by default. `unblock` and `reset` have the same effect.
        forget_after: Option<Duration> = None,
            kind: Optional(Span),
            default: "1day",
            only: is_rate,
            diff: (Terms, When(remembers_longer)),
            builder: [forget_after(quiet: Duration) = Some(quiet)];

        /// The IANA time zone in which its days, weeks, months, quarters and years begin, such as `Europe/Berlin`;
        /// UTC by default. It implies a fixed window.
        timezone: Option<TimeZone> = None,
            kind: Optional(Custom::text(|field| field.parse(str::parse))),
            diff: (Terms, Never),
            builder: [timezone(timezone: TimeZone) = Some(timezone)];

        /// Whether each caller's usage is kept by day for billing, that of unlimited callers too; false by default.
        /// It implies a fixed window where no algorithm is named.
        meter: bool = false,
            kind: Flag,
            diff: (Bookkeeping, Never),
            builder: [meter(meter: bool) = meter];

        /// The parts of the key that the store may keep in the clear, to list callers by; none by
        /// default. Any other part is shown as a fingerprint.
        label: Vec<Key> = Vec::new(),
            kind: NonEmpty(KEY),
            diff: (Bookkeeping, Never),
            builder: [label(parts: impl IntoIterator<Item = impl Into<Key>>) = parts.into_iter().map(Into::into).collect()];

        /// The percentages of a caller's limit at which an event fires; none by default.
        ///
        /// See [`Event`](crate::Event).
        thresholds: Vec<u16> = Vec::new(),
            kind: NonEmpty(PERCENT),
            diff: (Bookkeeping, Never),
            builder: [thresholds(percents: impl IntoIterator<Item = u16>) = percents.into_iter().collect()];

        /// Whether each instance takes shares of a busy key's quota from Redis ahead, and spends them
        /// in memory; false by default. The remaining count in the headers is then an estimate.
        lease: bool = false,
            kind: Flag,
            diff: (Terms, When(|old, new| new.lease && !old.lease)),
            builder: [lease(lease: bool) = lease];

        /// Whether it refuses, as it does by default, only reports (`shadow`), or is `off` but for its bans,
        /// blocked plans and `meter`.
        ///
        /// [`Mode`] has the details.
        mode: Mode = Mode::Enforce,
            kind: Keyword(Mode::ALL.map(|one| (one.name(), one))),
            diff: (Mode, IfTighter),
            builder: [mode(mode: Mode) = mode];

        /// Whether the layer before authentication takes it, so that requests which fail there count too; false by
        /// default. It cannot then use an `extension` identity.
        ///
        /// That layer is [`RateLimitLayer::before_auth`](crate::RateLimitLayer::before_auth).
        before_auth: bool = false,
            kind: Flag,
            diff: (Terms, When(|old, new| new.before_auth && !old.before_auth)),
            builder: [before_auth(before_auth: bool) = before_auth];

        /// Whether admitted responses show it, as they do by default. Clients cannot pace themselves
        /// to a hidden limit.
        advertise: bool = true,
            kind: Flag,
            diff: (Visibility, Never),
            builder: [advertise(advertise: bool) = advertise];

        /// Whether it stays in this process's memory although Redis is configured; false by default.
        /// Each instance then admits the whole limit.
        local: bool = false,
            kind: Flag,
            diff: (Place, IfTighter),
            builder: [local(local: bool) = local];

        /// What decides for this policy while Redis is down, in place of the store's own setting.
        on_failure: Option<OnFailure> = None,
            kind: Optional(ON_FAILURE),
            only: uses_a_store,
            diff: (Outage, IfTighter),
            builder: [on_failure(on_failure: OnFailure) = Some(on_failure)];

        /// The refusal's word for programs. By default it is made from the key, as are `ip-rate` and
        /// `global-concurrency`. Clients may match on it.
        reason: Option<String> = None,
            kind: Optional(NAME),
            diff: (Reason, Always),
            builder: [reason(reason: impl Into<String>) = Some(reason.into())];

        /// The refusal's summary for people.
        title: Option<String> = None,
            kind: Optional(TEXT),
            diff: (Title, Never),
            builder: [title(title: impl Into<String>) = Some(title.into())];

        /// The refusal's explanation for people.
        detail: Option<String> = None,
            kind: Optional(TEXT),
            diff: (Detail, Never),
            builder: [detail(detail: impl Into<String>) = Some(detail.into())];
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
