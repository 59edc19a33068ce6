mod open;

use std::sync::Arc;

use tower_quota_core::{Algorithm, Clock, Limit, MemoryStore, OnFailure, Rule, Store, Tiered};
use tower_quota_wire::REQUESTS;

pub(crate) use self::open::OpenBudget;
use self::open::POLICIES;

/// A limit of the caller's own, for each origin and credential. It holds whether or not the API
/// sends headers.
///
/// ```
/// use tower_quota_client::{Budget, Pacer};
///
/// // 80 of a documented 100, and no job more than 20 of those.
/// let budget = Budget::new("100/min".parse()?).margin(20).job_share(25);
/// let pacer = Pacer::builder().budget(budget).build();
/// # Ok::<(), tower_quota_client::LimitError>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Budget {
    limit: Limit,
    margin: u8,
    job_share: Option<u8>,
    unit: String,
    algorithm: Algorithm,
    fail_fast: bool,
    store: Option<Arc<dyn Store>>,
    on_failure: OnFailure,
}

impl Budget {
    /// At most `limit`, such as `"100/min".parse()?`, or a plain number for requests in flight.
    pub fn new(limit: Limit) -> Self {
        Self {
            limit,
            margin: 0,
            job_share: None,
            unit: REQUESTS.to_owned(),
            algorithm: Algorithm::SlidingLog,
            fail_fast: false,
            store: None,
            on_failure: OnFailure::Local,
        }
    }

    /// The percentage of the limit to leave unspent; 0 by default. At least one unit remains.
    pub fn margin(self, percent: u8) -> Self {
        Self { margin: percent, ..self }
    }

    /// The percentage of the budget that any one [`Job`](crate::Job) may spend. A request with no job is
    /// bound by the budget alone.
    pub fn job_share(self, percent: u8) -> Self {
        Self { job_share: Some(percent), ..self }
    }

    /// What is counted; `requests` by default. A request without a [`Cost`](crate::Cost) in it costs 1.
    pub fn unit(self, unit: impl Into<String>) -> Self {
        Self { unit: unit.into(), ..self }
    }

    /// How it is counted. The default, a sliding log, is never above the limit in any period; a
    /// token bucket can be at twice the limit in its first.
    pub fn algorithm(self, algorithm: Algorithm) -> Self {
        Self { algorithm, ..self }
    }

    /// A request that the budget has no room for gives up at once, with the time until the reset. By default it waits.
    pub fn fail_fast(self) -> Self {
        Self { fail_fast: true, ..self }
    }

    /// Counts in `store`, not in this process. With a `RedisStore`, every process has one budget
    /// and pauses when one of them is refused: on that route, or on all routes if the refusal concerns all.
    pub fn store(self, store: impl Store) -> Self {
        Self { store: Some(Arc::new(store)), ..self }
    }

    /// What happens while the store is down; by default each process keeps the budget on its own.
    pub fn on_failure(self, on_failure: OnFailure) -> Self {
        Self { on_failure, ..self }
    }

    pub(crate) fn open(self, clock: Arc<dyn Clock>) -> OpenBudget {
        let store =
            self.store.unwrap_or_else(|| Arc::new(MemoryStore::with_clock(Arc::clone(&clock))));
        let limit = percent_of(self.limit, 100u8.saturating_sub(self.margin));
        // Nothing is spent under the two pause policies. A block under one tells other processes that the
        // API has refused an object or an endpoint.
        let pause = Limit::per_second(1).unwrap_or(limit);
        let mut limits = vec![limit, pause, pause];
        limits.extend(self.job_share.map(|share| percent_of(limit, share)));
        let rule = |(limit, name): (&Limit, &str)| {
            let mut rule = Rule::new(name, self.algorithm.for_limit(limit));
            (rule.key, rule.on_failure) = (self.unit.to_ascii_lowercase(), self.on_failure);
            rule.internal = true;
            rule
        };
        let rules: Vec<_> = limits.iter().zip(POLICIES).map(rule).collect();
        let counters = Tiered::around(store, clock).open(&rules);
        OpenBudget { counters, limits, unit: self.unit, fail_fast: self.fail_fast }
    }
}

fn percent_of(limit: Limit, percent: u8) -> Limit {
    let part = |whole: u64| (whole * u64::from(percent.min(100)) / 100).max(1);
    limit
        .with_count(part(limit.count()))
        .and_then(|scaled| scaled.with_burst(part(limit.burst())))
        .unwrap_or(limit)
}
