use std::fmt;
use std::hash::RandomState;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tower_quota_core::{Micros, SystemClock};
use tower_quota_wire::{Reader, Vendor};

use crate::bounds::{Bounds, RetryBudget};
use crate::budget::Budget;
use crate::ledger::Ledger;
use crate::peer::Peers;

/// Paces, retries and stops the requests of one or many clients. Clones share all that it knows.
///
/// `Pacer::default()` suits most callers. See the [crate's front page](crate) for an example.
#[derive(Clone)]
pub struct Pacer(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    pub(crate) bounds: Bounds,
    pub(crate) reader: Reader,
    pub(crate) ledger: Option<Ledger>,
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

    /// Teaches it an API whose answers it does not understand. The row comes before the built-in ones.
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
            ledger: self.budget.map(|budget| budget.open(clock.clone())),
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
        let Shared { bounds, ledger, peers, .. } = &*self.0;
        f.debug_struct("Pacer")
            .field("bounds", bounds)
            .field("budget", &ledger.as_ref().map(|ledger| &ledger.limits))
            .field("peers", &peers.len())
            .finish()
    }
}
