//! The price of a streamed response, and what is left of a quota that several streams spend.

mod balance;

use std::sync::{Arc, Mutex};

use tower_quota_core::Cost;

pub(crate) use self::balance::{Balance, Draw};
use crate::lock;

/// The price of a streamed response so far. Put a clone in the response's extensions and add to
/// it while streaming; what it has grown by is spent about once a second, and the total is settled
/// when the body ends or the client goes away.
///
/// The limiter never cuts a stream off. The stream asks [`is_spent`](Self::is_spent), and stops by itself. A caller's
/// streams in one process share what is left, so together they pass the limit by at most their last steps and their
/// up-front `cost`. In a fleet they can go over by what they spend in two seconds, and never by more than the whole
/// balance for each further process.
#[derive(Clone, Debug)]
pub struct RunningCost(Arc<Mutex<Progress>>);

#[derive(Debug, Default)]
struct Progress {
    total: Cost,
    /// One for each policy that limits it.
    draws: Vec<Arc<Draw>>,
    /// The stream asks what is left, so that is worth keeping up to date.
    is_watched: bool,
}

impl Progress {
    fn remaining(&self, draw: &Draw) -> Option<u64> {
        draw.remaining(self.total.get(&draw.unit)?)
    }

    fn is_spent(&self) -> bool {
        self.draws.iter().any(|draw| self.remaining(draw) == Some(0))
    }
}

impl RunningCost {
    /// A total that starts at `so_far`. Name every unit here, if only with 0: a policy in any
    /// other unit is settled when the response's head is sent.
    pub fn new(so_far: Cost) -> Self {
        Self(Arc::new(Mutex::new(Progress { total: so_far, ..Progress::default() })))
    }

    /// Adds `amount` to the total in `unit`.
    pub fn add(&self, unit: &str, amount: u64) {
        let Progress { total, draws, .. } = &mut *lock(&self.0);
        let sum = total.get(unit).unwrap_or(0).saturating_add(amount);
        *total = std::mem::take(total).with(unit.to_owned(), sum);
        for draw in draws.iter().filter(|draw| draw.unit.eq_ignore_ascii_case(unit)) {
            draw.reach(sum);
        }
    }

    /// How much more the caller may spend in `unit`, under the tightest policy. `None` if nothing
    /// limits it, or the response has not left the layer yet.
    ///
    /// What the caller's streams in this process add counts at once. Its other requests, and its streams
    /// in other processes, count within two seconds.
    pub fn remaining(&self, unit: &str) -> Option<u64> {
        let mut progress = lock(&self.0);
        progress.is_watched = true;
        let draws = progress.draws.iter().filter(|draw| draw.unit.eq_ignore_ascii_case(unit));
        draws.filter_map(|draw| progress.remaining(draw)).min()
    }

    /// Whether the stream should stop: nothing [remains](Self::remaining) in one of its units, or
    /// the caller has been banned.
    pub fn is_spent(&self) -> bool {
        let mut progress = lock(&self.0);
        progress.is_watched = true;
        progress.is_spent()
    }

    pub(crate) fn total(&self) -> Cost {
        lock(&self.0).total.clone()
    }

    pub(crate) fn is_watched(&self) -> bool {
        lock(&self.0).is_watched
    }

    /// As [`is_spent`](Self::is_spent), without making it watched.
    pub(crate) fn has_run_out(&self) -> bool {
        lock(&self.0).is_spent()
    }

    pub(crate) fn draw_on(&self, draw: Arc<Draw>) {
        let mut progress = lock(&self.0);
        draw.reach(progress.total.get(&draw.unit).unwrap_or(0));
        progress.draws.push(draw);
    }
}
