//! What an app and the layer tell each other through request and response extensions.

use std::borrow::Cow;
use std::fmt;
use std::time::Duration;

use tower_quota_core::{BillingDate, Charge, Day, Limit, Micros, Outcome, Verdict};

use crate::config::{Allowance, PLAN};
use crate::policies::{ActivePolicy, Totals};
use crate::syntax::word;

/// Who is calling, according to the app's own authentication. Insert it into the request's
/// extensions in a layer that runs before the limiter.
///
/// ```
/// use tower_quota::{Identity, Limit};
///
/// let identity = Identity::new()
///     .with("tenant", "acme")
///     .with("plan", "pro")
///     .with_limit("tpm", Limit::per_minute(250_000)?);
/// # Ok::<(), tower_quota::LimitError>(())
/// ```
#[derive(Clone, Default)]
pub struct Identity {
    values: Vec<(Cow<'static, str>, String)>,
    pub(crate) limits: Vec<(Cow<'static, str>, Allowance)>,
    pub(crate) billing_date: Option<BillingDate>,
}

impl Identity {
    /// An identity with no values.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the value of a name that the policies declare as `extension`.
    #[must_use]
    pub fn with(mut self, name: impl Into<Cow<'static, str>>, value: impl fmt::Display) -> Self {
        let name = name.into();
        self.values.retain(|(known, _)| !word::same(known, &name));
        self.values.push((name, value.to_string()));
        self
    }

    /// Gives this caller its own [`Limit`] or [`Allowance`] under `policy`. It beats the file's overrides and
    /// plans, except one that is `"blocked"`.
    ///
    /// - Spending is kept for each period. A caller who moves from `10/day` to `20/day` keeps what it has spent, and
    ///   one who moves to `1000/min` starts afresh.
    /// - A bucket whose limit is lowered keeps its spending and refills at the lower rate. If that would take longer
    ///   than a period, the key is refused for one period and then starts afresh.
    /// - Where callers with different limits share a key, all of its spending counts against each, and refills at that
    ///   caller's own rate.
    /// - The store notes each caller's last limit for 32 days, so that `status`, `reset` and orders go by it. If the app
    ///   stops giving any such limits, they follow within a day and two periods.
    /// - A limit that the policy cannot take gets the request a 500: a rate under `concurrency`, say, or a lifetime
    ///   where the store is only memory or callers could make up keys.
    #[must_use]
    pub fn with_limit(
        mut self,
        policy: impl Into<Cow<'static, str>>,
        limit: impl Into<Allowance>,
    ) -> Self {
        self.limits.push((policy.into(), limit.into()));
        self
    }

    /// Has this caller's months begin on `day`, from 1 to 31, under each policy whose key has an
    /// identity. In a month without that day they begin on its last.
    #[must_use]
    pub fn with_billing_day(self, day: u8) -> Self {
        Self {
            billing_date: Some(BillingDate { day, ..self.billing_date.unwrap_or_default() }),
            ..self
        }
    }

    /// Has this caller's months, quarters and years count from `date`, such as the day on which it signed up. The
    /// day of the month is then its [billing day](Self::with_billing_day).
    #[must_use]
    pub fn with_start_date(self, date: Day) -> Self {
        Self { billing_date: Some(date.into()), ..self }
    }

    /// The value of `name`.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.values.iter().find(|(known, _)| word::same(known, name)).map(|(_, value)| &**value)
    }

    /// Its one value besides the plan, if it has just one.
    pub(crate) fn only_value(&self) -> Option<&str> {
        let mut values = self.values.iter().filter(|(name, _)| !word::same(name, PLAN));
        values.next().filter(|_| values.next().is_none()).map(|(_, value)| &**value)
    }

    pub(crate) fn limit(&self, policy: &str) -> Option<Allowance> {
        self.limits
            .iter()
            .rfind(|(name, _)| name.eq_ignore_ascii_case(policy))
            .map(|&(_, limit)| limit)
    }
}

/// Shows names and never values, which may be credentials.
impl fmt::Debug for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names: Vec<_> = self.values.iter().map(|(name, _)| name).collect();
        f.debug_struct("Identity")
            .field("names", &names)
            .field("limits", &self.limits)
            .field("billing_date", &self.billing_date)
            .finish()
    }
}

/// The path that policies go by, in place of the request's own and of the route that axum has matched.
/// Insert it into the extensions of a request that stands for another, as in forward authentication.
///
/// ```
/// let mut request = http::Request::new(());
/// request.extensions_mut().insert(tower_quota::PublicPath::new("/orders/7").route("/orders/{id}"));
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct PublicPath {
    pub(crate) path: String,
    pub(crate) route: Option<String>,
    pub(crate) is_for_any_router: bool,
}

impl PublicPath {
    /// `path` is as the client sent it. A query after it is left out, since queries are read from the request's URI.
    pub fn new(path: impl Into<String>) -> Self {
        let mut path = path.into();
        path.truncate(path.find('?').unwrap_or(path.len()));
        Self { path, route: None, is_for_any_router: false }
    }

    /// The value of the key `route`; by default the narrowest of a policy's own `paths` that matches.
    pub fn route(self, pattern: impl Into<String>) -> Self {
        Self { route: Some(pattern.into()), ..self }
    }

    /// The request goes to a router that may serve `/LOGIN`, `/login;x` or `/login.json` from `/login`. Policies then
    /// match those forms too, and exemptions do not.
    pub fn for_any_router(self) -> Self {
        Self { is_for_any_router: true, ..self }
    }
}

/// What a response says of its request's price.
#[derive(Clone, Copy)]
pub(crate) struct Answered<'a> {
    /// A gRPC status counts as the HTTP one that it stands for.
    pub(crate) status: u16,
    pub(crate) totals: Option<&'a Totals>,
    /// What its body has cost so far, if that goes on growing.
    pub(crate) running: Option<&'a Totals>,
    /// Whether it prices the policy with this index. Some wait for a gRPC response's trailers.
    pub(crate) concerns: &'a dyn Fn(usize) -> bool,
}

impl Answered<'_> {
    /// One with no `Cost`, for every policy.
    pub(crate) fn with_status(status: u16) -> Self {
        Self { status, totals: None, running: None, concerns: &|_| true }
    }

    pub(crate) fn price(&self, policy: &ActivePolicy, charge: &Charge) -> Option<u64> {
        self.totals?.price(policy, charge)
    }

    /// Whether the price under `policy` is known only when the body ends.
    pub(crate) fn streams(&self, policy: &ActivePolicy) -> bool {
        self.running.is_some_and(|totals| totals.have_price_for(policy))
    }
}

/// Where the caller stands after being admitted. A request has this extension if its layer was
/// made [`with_decision`](crate::RateLimitLayer::with_decision).
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Decision {
    /// Each enforced policy that applied, advertised or not.
    pub standings: Vec<Standing>,
}

impl Decision {
    /// Where the caller stands under `policy`, if it applied.
    pub fn get(&self, policy: &str) -> Option<&Standing> {
        self.standings.iter().find(|standing| standing.policy.eq_ignore_ascii_case(policy))
    }
}

/// Where one caller stands under one policy.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Standing {
    /// The policy's name.
    pub policy: String,
    /// This caller's limit, with its grants.
    pub limit: Limit,
    /// Whole units that can be spent now.
    pub remaining: u64,
    /// Whole units that count now: for a fixed window, all that it has spent. For a metered period of
    /// whole days, [`Limiter::status`](crate::Limiter::status) and its kin give the ledger's sum instead.
    pub used: u64,
    /// The total of the period before, under `meter` or a sliding window; otherwise 0. It is from the
    /// ledger where `used` is.
    pub previous: u64,
    /// The `t` of the `RateLimit` header, before rounding. Zero for a lifetime, which has none.
    pub reset: Duration,
    /// How long until a request would be admitted, if one would be refused now and waiting helps.
    pub retry_after: Option<Duration>,
    /// How many blocks are remembered of it, under a `block_for` that grows.
    pub offences: u16,
}

impl Standing {
    pub(crate) fn of(policy: &str, charge: &Charge, outcome: &Outcome) -> Option<Self> {
        let ending = |span: Micros| (!span.is_endless()).then(|| span.into());
        outcome.standing.map(|standing| Self {
            policy: policy.to_owned(),
            limit: charge.limit,
            remaining: standing.remaining,
            used: standing.used,
            previous: standing.previous,
            reset: ending(standing.reset).unwrap_or_default(),
            offences: outcome.offences,
            retry_after: match outcome.verdict {
                Verdict::Refused { wait } => ending(wait),
                _ => None,
            },
        })
    }
}
