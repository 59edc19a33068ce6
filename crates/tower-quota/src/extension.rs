//! What an app and the layer tell each other through request and response extensions.

use std::borrow::Cow;
use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tower_quota_core::{Charge, Cost, Limit, Outcome, Verdict};

use crate::config::Allowance;
use crate::lock;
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
    pub(crate) billing_day: Option<u8>,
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
        Self { billing_day: Some(day), ..self }
    }

    /// The value of `name`.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.values.iter().find(|(known, _)| word::same(known, name)).map(|(_, value)| &**value)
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
            .field("billing_day", &self.billing_day)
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

/// The price of a streamed response so far. Put a clone in the response's extensions and add to
/// it while streaming; what it has grown by is spent about once a second, and the total is settled
/// when the body ends or the client goes away.
#[derive(Clone, Debug)]
pub struct RunningCost(Arc<Mutex<Progress>>);

#[derive(Debug, Default)]
struct Progress {
    total: Cost,
    /// In each unit, the total at which the caller's quota is spent.
    ceiling: Cost,
    /// The stream asks about that, so it is worth keeping up to date.
    is_watched: bool,
}

impl RunningCost {
    /// A total that starts at `so_far`. Name every unit here, if only with 0: a policy in any
    /// other unit is settled when the response's head is sent.
    pub fn new(so_far: Cost) -> Self {
        Self(Arc::new(Mutex::new(Progress { total: so_far, ..Progress::default() })))
    }

    /// Adds `amount` to the total in `unit`.
    pub fn add(&self, unit: &str, amount: u64) {
        let total = &mut lock(&self.0).total;
        let sum = total.get(unit).unwrap_or(0).saturating_add(amount);
        *total = std::mem::take(total).with(unit.to_owned(), sum);
    }

    /// How much more the caller may spend in `unit`, under the tightest policy. `None` if nothing
    /// limits it, or the response has not left the layer yet.
    ///
    /// What is added here counts at once. The caller's other requests count within about a second.
    pub fn remaining(&self, unit: &str) -> Option<u64> {
        let mut progress = lock(&self.0);
        progress.is_watched = true;
        Some(
            progress
                .ceiling
                .get(unit)
                .filter(|&most| most < u64::MAX)?
                .saturating_sub(progress.total.get(unit)?),
        )
    }

    /// Whether the stream should stop: nothing [remains](Self::remaining) in one of its units, or
    /// the caller has been banned.
    pub fn is_spent(&self) -> bool {
        let mut progress = lock(&self.0);
        progress.is_watched = true;
        progress.ceiling.iter().any(|(unit, ceiling)| progress.total.get(unit) >= Some(ceiling))
    }

    pub(crate) fn total(&self) -> Cost {
        lock(&self.0).total.clone()
    }

    pub(crate) fn is_watched(&self) -> bool {
        lock(&self.0).is_watched
    }

    pub(crate) fn set_ceiling(&self, ceiling: Cost) {
        lock(&self.0).ceiling = ceiling;
    }
}

/// What a response says of its request's price.
#[derive(Clone, Copy)]
pub(crate) struct Answered<'a> {
    /// A gRPC status counts as the HTTP one that it stands for.
    pub(crate) status: u16,
    pub(crate) cost: Option<&'a Cost>,
    /// The total so far of its [`RunningCost`].
    pub(crate) running: Option<&'a Cost>,
    /// Whether it prices the policy with this index. Some wait for a gRPC response's trailers.
    pub(crate) concerns: &'a dyn Fn(usize) -> bool,
}

impl Answered<'_> {
    /// One with no `Cost`, for every policy.
    pub(crate) fn with_status(status: u16) -> Self {
        Self { status, cost: None, running: None, concerns: &|_| true }
    }

    pub(crate) fn price(&self, unit: &str) -> Option<u64> {
        self.cost?.get(unit)
    }

    /// Whether the price in `unit` is known only when the body ends.
    pub(crate) fn streams(&self, unit: &str) -> bool {
        self.running.is_some_and(|total| total.get(unit).is_some())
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
    /// The `t` of the `RateLimit` header, before rounding.
    pub reset: Duration,
    /// How long until a request would be admitted, if one would be refused now.
    pub retry_after: Option<Duration>,
}

impl Standing {
    pub(crate) fn of(policy: &str, charge: &Charge, outcome: &Outcome) -> Option<Self> {
        outcome.standing.map(|standing| Self {
            policy: policy.to_owned(),
            limit: charge.limit,
            remaining: standing.remaining,
            used: standing.used,
            previous: standing.previous,
            reset: standing.reset.into(),
            retry_after: match outcome.verdict {
                Verdict::Refused { wait } => Some(wait.into()),
                _ => None,
            },
        })
    }
}
