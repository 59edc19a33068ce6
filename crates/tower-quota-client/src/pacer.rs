use std::fmt;
use std::hash::RandomState;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tower_quota_core::{Micros, SystemClock};
use tower_quota_wire::{Reader, Vendor};

use crate::bounds::{Bounds, RetryBudget};
use crate::budget::{Budget, OpenBudget};
use crate::peer::Peers;

/// Paces, retries and stops the requests of one or many clients. Clones share all that it knows.
///
/// `Pacer::default()` suits most callers. See the [crate's front page](crate) for an example.
///
/// # Pacing
///
/// The pacer remembers how much quota the last responses said was left, subtracts the requests in flight, and
/// makes a request wait if it would not fit. It does so separately for each origin and
/// [credential](crate::Partition#credentials), for up to 4,096 of them. It forgets a figure after an hour, or
/// after [`max_wait`](PacerBuilder::max_wait) if that is longer.
///
/// - The first request to an API, or to a new kind of route, is sent alone, to learn the limits. If its answer
///   takes over a second, the others follow at four a second until one is answered. If the API sends no
///   rate-limit headers, nothing is slowed after that.
/// - It learns which routes each of the server's policies covers, and whether each object or endpoint has a
///   quota of its own. So a spent `search` quota does not hold up other calls.
/// - With OpenAI's or Anthropic's headers, each model has its own quota. The model is read from the request's
///   JSON body or its path.
/// - Without a [`Cost`](crate::Cost) in a request's extensions it learns the price, which can take a few refusals.
/// - If a quota falls faster than the pacer's own requests explain, other programs are spending it too. The
///   pacer then slows down as the quota empties, so that several pacers together settle at the quota's rate.
/// - If one answer says that far less is left than expected, it may be wrong, so a single request checks it a
///   second later. That never shortens a `Retry-After`.
///
/// # Routes that cost nothing
///
/// A request does not wait for a spent quota, or behind those that do, if its `Cost` is 0 in the quota's unit or
/// the server has said `c=0` (draft 12).
///
/// In other dialects the pacer has to see that a route's answers leave the quota as it was. It then tries that
/// route rather than wait, and one refusal ends the tries. A route that it has not seen be free counts as paid,
/// so give a `Cost` of 0 to one that you may first call when the quota is spent. A refusal that names no quota
/// pauses free routes too.
///
/// # Backing off
///
/// | Response | What happens |
/// |---|---|
/// | 429, 529, a 403 or 503 that names a wait, or [an API's own refusal](Vendor#what-is-built-in) | The requests under that limit pause for the wait, plus a random extra. That is at most 100 ms plus a tenth of the wait, and never over 5 s |
/// | The same with no wait, a wait of zero, or one that has proved too short | They pause for at least a backoff, which doubles from about a second to 30 s |
/// | tower-quota's 503 `overloaded` | Requests to that endpoint pause. Others may have a higher priority, so they go on |
/// | A concurrency refusal | Fewer requests are kept in flight, and the rate is left alone. A streamed response counts until its body ends |
/// | Stripe's lock timeout, or any error with `Stripe-Should-Retry` or `X-Should-Retry` set to `true` | That request alone backs off |
/// | A request that can never fit: OpenAI's "Request too large", or a cost above the limit of a quota that is full | The pacer gives up at once, and other requests go on |
/// | A ban, a blocked plan, a spent lifetime quota, a bot challenge, spent credit, a spent daily quota at Google, or `Stripe-Should-Retry: false` | The pacer gives up at once |
/// | An ordinary 403, another error, or a failed connection | You get it as it is, with no retry |
///
/// To find a wait in an error's body, the pacer reads up to 16 KiB of it, for up to a second. You still get the
/// whole body. The body of a 200 is read only if it is a small JSON answer to a GraphQL request.
///
/// A refused request is sent again only if one of these holds:
///
/// - Its method is idempotent, or it has an `Idempotency-Key`.
/// - The refusal says `retry_safe`, or is a 429 with `X-Should-Retry: true`.
/// - It is a kind that the API gives before anything runs: OpenAI's or Anthropic's 429 for rate, AWS's
///   throttling, or Shopify's `THROTTLED`. A 529 or a 500 is not, nor is AWS's `LimitExceededException`: Kinesis
///   throttles with it, but other services mean a limit on resources.
/// - It is marked [`RetrySafe`](crate::RetrySafe).
///
/// A request with a streamed body is never sent again.
///
/// # Redirects
///
/// If a request was redirected and then refused, the first request has already run. So nothing in the refusal
/// makes it safe to send again, and the refusal's limits are remembered for the URL that sent them. A client
/// cannot notice a 303 to the same URL, so requests that are not safe to repeat carry `RateLimit-First-Method`,
/// which lets a tower-quota server detect the redirect.
#[derive(Clone)]
pub struct Pacer(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    pub(crate) bounds: Bounds,
    pub(crate) reader: Reader,
    pub(crate) budget: Option<OpenBudget>,
    pub(crate) clock: Arc<SystemClock>,
    pub(crate) hasher: RandomState,
    pub(crate) peers: Peers,
    pub(crate) retries: Mutex<RetryBudget>,
    pub(crate) random: Mutex<fastrand::Rng>,
}

/// Makes a [`Pacer`] with other bounds, or with a [`Budget`].
#[derive(Clone, Debug)]
#[must_use]
pub struct PacerBuilder {
    bounds: Bounds,
    budget: Option<Budget>,
    reader: Reader,
    seed: Option<u64>,
}

impl Pacer {
    /// Starts from the defaults.
    pub fn builder() -> PacerBuilder {
        let bounds = Bounds {
            attempts: 4,
            elapsed: Micros::from_seconds(300),
            wait: Micros::from_seconds(120),
            retries: 100,
        };
        PacerBuilder { bounds, budget: None, reader: Reader::default(), seed: None }
    }

    /// A pacer for batch jobs: see [`PacerBuilder::patient`].
    pub fn patient() -> Self {
        Self::builder().patient().build()
    }
}

impl Default for Pacer {
    fn default() -> Self {
        Self::builder().build()
    }
}

impl PacerBuilder {
    /// Bounds that wait out an hourly reset: 10 attempts, 70 minutes for one wait, 24 hours in
    /// all, and 1,000 retries in reserve.
    pub fn patient(self) -> Self {
        self.max_attempts(10)
            .max_wait(Duration::from_secs(70 * 60))
            .max_elapsed(Duration::from_secs(24 * 3600))
            .retry_budget(1000)
    }

    /// How often one request may be sent; 4 by default, and at least once.
    pub fn max_attempts(mut self, attempts: u32) -> Self {
        self.bounds.attempts = attempts;
        self
    }

    /// The longest single wait; 2 minutes by default, the most that a limit per minute can ask. A
    /// request that faces a longer one gives up at once.
    pub fn max_wait(mut self, wait: Duration) -> Self {
        self.bounds.wait = Micros::from(wait).min(A_YEAR);
        self
    }

    /// How long after it was made a request may still be waiting; 5 minutes by default. An attempt
    /// that is under way is never cut short: that is the client's own timeout's job.
    pub fn max_elapsed(mut self, elapsed: Duration) -> Self {
        self.bounds.elapsed = Micros::from(elapsed).min(A_YEAR);
        self
    }

    /// The retries in reserve for all requests together; 100 by default. The reserve regains one a
    /// second, and one for every five requests that are not refused. A larger one rides out a
    /// bigger wave of refusals, and hits a struggling server harder.
    pub fn retry_budget(mut self, retries: u32) -> Self {
        self.bounds.retries = retries;
        self
    }

    /// A limit of the caller's own; none by default.
    pub fn budget(self, budget: Budget) -> Self {
        Self { budget: Some(budget), ..self }
    }

    /// Adds an API whose answers it does not understand. It is tried before the built-in ones, which
    /// [`Vendor`] lists.
    pub fn vendor(self, vendor: Vendor) -> Self {
        Self { reader: self.reader.with(vendor), ..self }
    }

    /// Makes the jitter repeatable, for tests. Clients with one seed would retry in step.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }

    /// Makes the pacer. This needs no runtime.
    pub fn build(self) -> Pacer {
        let clock = Arc::new(SystemClock::new());
        Pacer(Arc::new(Shared {
            bounds: self.bounds,
            reader: self.reader,
            budget: self.budget.map(|budget| budget.open(clock.clone())),
            clock,
            hasher: RandomState::new(),
            peers: Peers::default(),
            retries: Mutex::default(),
            random: Mutex::new(self.seed.map_or_else(fastrand::Rng::new, fastrand::Rng::with_seed)),
        }))
    }
}

/// Stands for "no bound", and keeps every deadline within what a timer can hold.
const A_YEAR: Micros = Micros::from_seconds(366 * 86_400);

impl fmt::Debug for Pacer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Shared { bounds, budget, peers, .. } = &*self.0;
        f.debug_struct("Pacer")
            .field("bounds", bounds)
            .field("budget", &budget.as_ref().map(|budget| &budget.limits))
            .field("peers", &peers.len())
            .finish()
    }
}
