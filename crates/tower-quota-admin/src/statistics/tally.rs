//! One policy's counts, top callers and latest refusals.

use std::cell::Cell;
use std::collections::VecDeque;
use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use http::StatusCode;
use tower_quota::{Observation, Observed, ObservedCaller, Observer};

use super::top::{Ranked, TopCallers};
use crate::lock;
use crate::names::Names;

/// Fifteen minutes.
pub(crate) const POINTS: usize = 180;
pub(crate) const MAX_REFUSALS: usize = 100;
const STRIPES: usize = 32;
/// After so many samples in a second, half as many requests are sampled.
const SAMPLES_AT_ONE_RATE: u32 = 512;

pub(crate) struct Tally {
    /// Running totals, in the order of [`Point`]'s fields. Threads count apart, so that they share no cache line.
    stripes: [Stripe; STRIPES],
    spending: Sampler,
    refused: Sampler,
    history: Mutex<History>,
    latest: Mutex<VecDeque<Arc<Refused>>>,
    names: Arc<Names>,
}

#[derive(Default)]
#[repr(align(128))]
struct Stripe([AtomicU64; 3]);

#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Point {
    pub(crate) admitted: u64,
    pub(crate) refused: u64,
    pub(crate) shadow_refused: u64,
}

struct History {
    /// The totals when the last point was closed.
    totals: [u64; 3],
    points: VecDeque<Point>,
}

/// Takes one request in `2^halvings`, and weighs it by that number, so that counts are right on average.
#[derive(Default)]
struct Sampler {
    halvings: AtomicU32,
    taken: AtomicU32,
    top: Mutex<TopCallers>,
}

pub(crate) struct Refused {
    pub(crate) time: SystemTime,
    pub(crate) caller: Option<Arc<ObservedCaller>>,
    pub(crate) reason: String,
    pub(crate) status: StatusCode,
    pub(crate) retry_after: Option<Duration>,
    pub(crate) is_shadow: bool,
}

impl Observer for Tally {
    fn observe(&self, observation: &Observation<'_>) {
        let (column, sampler) = match observation.kind() {
            Observed::Admitted => (0, &self.spending),
            Observed::Refused => (1, &self.refused),
            Observed::ShadowRefused => (2, &self.refused),
            _ => return,
        };
        let stripe = own_stripe();
        let number = self.stripes[stripe].0[column].fetch_add(1, Relaxed);
        let halvings = sampler.halvings.load(Relaxed);
        // Taking every nth request would miss a caller whose requests come in step with that.
        if scrambled(number ^ (stripe as u64) << 56).leading_zeros() >= halvings {
            self.sample(observation, sampler, halvings);
        }
    }
}

impl Tally {
    pub(super) fn new(names: Arc<Names>) -> Self {
        let points = VecDeque::from(vec![Point::default(); POINTS]);
        Self {
            stripes: <_>::default(),
            spending: Sampler::default(),
            refused: Sampler::default(),
            history: Mutex::new(History { totals: [0; 3], points }),
            latest: Mutex::default(),
            names,
        }
    }

    #[cold]
    fn sample(&self, observation: &Observation<'_>, sampler: &Sampler, halvings: u32) {
        if (sampler.taken.fetch_add(1, Relaxed) + 1).is_multiple_of(SAMPLES_AT_ONE_RATE) {
            sampler.halvings.store((halvings + 1).min(32), Relaxed);
        }
        let is_admitted = observation.kind() == Observed::Admitted;
        let amount = if is_admitted { observation.cost() } else { 1 };
        let caller = observation.key().filter(|_| amount > 0).and_then(|key| {
            let name = || observation.caller(|part| self.names.shows(part));
            lock(&sampler.top).add(key, amount, 1 << halvings, name)
        });
        if is_admitted {
            return;
        }
        let refused = Arc::new(Refused {
            time: SystemTime::now(),
            caller,
            reason: observation.reason().unwrap_or_default(),
            status: observation.status().unwrap_or_default(),
            retry_after: observation.retry_after(),
            is_shadow: observation.kind() == Observed::ShadowRefused,
        });
        let mut latest = lock(&self.latest);
        latest.truncate(MAX_REFUSALS - 1);
        latest.push_front(refused);
    }

    /// Each second, so that the sample follows traffic that falls.
    pub(super) fn sample_more(&self) {
        for sampler in [&self.spending, &self.refused] {
            let was_quiet = sampler.taken.swap(0, Relaxed) < SAMPLES_AT_ONE_RATE / 8;
            let fewer = if was_quiet { 4 } else { 1 };
            sampler.halvings.store(sampler.halvings.load(Relaxed).saturating_sub(fewer), Relaxed);
        }
    }

    pub(super) fn close_point(&self) {
        let total = |column: usize| -> u64 {
            self.stripes.iter().map(|stripe| stripe.0[column].load(Relaxed)).sum()
        };
        let (history, totals) = (&mut *lock(&self.history), [0, 1, 2].map(total));
        let [admitted, refused, shadow_refused] =
            [0, 1, 2].map(|column| totals[column] - history.totals[column]);
        history.totals = totals;
        history.points.pop_front();
        history.points.push_back(Point { admitted, refused, shadow_refused });
    }

    pub(super) fn begin_generation(&self) {
        lock(&self.spending.top).begin_generation();
        lock(&self.refused.top).begin_generation();
    }

    pub(super) fn is_quiet(&self) -> bool {
        lock(&self.history).points.iter().all(|point| *point == Point::default())
    }

    /// The oldest first.
    pub(crate) fn points(&self) -> Vec<Point> {
        lock(&self.history).points.iter().copied().collect()
    }

    pub(crate) fn spending(&self) -> Vec<Ranked> {
        lock(&self.spending.top).ranked()
    }

    pub(crate) fn refused(&self) -> Vec<Ranked> {
        lock(&self.refused.top).ranked()
    }

    /// The newest first.
    pub(crate) fn latest(&self) -> Vec<Arc<Refused>> {
        lock(&self.latest).iter().cloned().collect()
    }
}

fn own_stripe() -> usize {
    static THREADS: AtomicUsize = AtomicUsize::new(0);
    thread_local!(static NUMBER: Cell<usize> = const { Cell::new(0) });
    if NUMBER.get() == 0 {
        NUMBER.set(THREADS.fetch_add(1, Relaxed) + 1);
    }
    NUMBER.get() % STRIPES
}

/// The high bits look random, even for consecutive numbers.
fn scrambled(number: u64) -> u64 {
    let mixed = number.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (mixed ^ mixed >> 32).wrapping_mul(0xbf58_476d_1ce4_e5b9)
}
