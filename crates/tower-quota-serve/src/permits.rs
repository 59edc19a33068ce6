//! The permits that apps have yet to settle.

use std::collections::HashMap;
use std::convert::Infallible;
use std::hash::{BuildHasher, RandomState};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tokio::time::{Instant, sleep};
use tower_quota::Permit;

use crate::stream::Stream;

const MAX_OPEN: usize = 100_000;

pub(crate) struct Permits {
    pub(crate) timeout: Duration,
    /// An id is a number and its hash under this key. So a permit that has ended can be told from another
    /// instance's, with no record of it.
    key: RandomState,
    table: Mutex<Table>,
}

#[derive(Default)]
struct Table {
    /// By number, each with the time at which it expires.
    open: HashMap<u64, (Held, Instant)>,
    given: u64,
    is_draining: bool,
}

pub(crate) enum Held {
    Admitted(Permit),
    Streaming(Stream),
}

impl Held {
    /// Keeps the charges, or the running cost if there is one, and frees the slots.
    pub(crate) async fn hang_up(self) {
        match self {
            Self::Admitted(permit) => permit.hang_up(),
            Self::Streaming(stream) => stream.end().await,
        }
    }
}

impl Permits {
    pub(crate) fn new(timeout: Duration) -> Self {
        Self { timeout, key: RandomState::new(), table: Mutex::default() }
    }

    fn table(&self) -> MutexGuard<'_, Table> {
        self.table.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn id(&self, number: u64) -> String {
        format!("{:016x}{number:x}", self.key.hash_one(number))
    }

    /// `None` unless this instance has given the id.
    pub(crate) fn number_of(&self, id: &str) -> Option<u64> {
        u64::from_str_radix(id.get(16..)?, 16).ok().filter(|&number| self.id(number) == id)
    }

    /// Returns its id. If it cannot stay open it is refunded, and the error says why.
    pub(crate) fn open(&self, permit: Permit) -> Result<String, &'static str> {
        let mut table = self.table();
        let obstacle = if table.is_draining {
            "The rate limiter is stopping."
        } else if table.open.len() >= MAX_OPEN {
            "The rate limiter has too many requests in progress."
        } else {
            table.given += 1;
            let number = table.given;
            table.open.insert(number, (Held::Admitted(permit), Instant::now() + self.timeout));
            drop(table);
            return Ok(self.id(number));
        };
        drop(table);
        permit.settle(0);
        Err(obstacle)
    }

    /// Takes a permit out, unless it has ended.
    pub(crate) fn take(&self, number: u64) -> Option<Held> {
        self.table().open.remove(&number).map(|(held, _)| held)
    }

    /// Gives a permit its full time again, in the form that `change` gives it. `None` if it has ended.
    pub(crate) fn renew<T>(
        &self,
        number: u64,
        change: impl FnOnce(Held) -> (Held, T),
    ) -> Option<T> {
        let mut table = self.table();
        let (held, result) = change(table.open.remove(&number)?.0);
        table.open.insert(number, (held, Instant::now() + self.timeout));
        Some(result)
    }

    pub(crate) async fn keep_expiring(&self) -> Infallible {
        loop {
            sleep(Duration::from_secs(1)).await;
            let now = Instant::now();
            self.hang_up(
                |expires| expires <= now,
                "permits were neither settled nor renewed in time",
            )
            .await;
        }
    }

    pub(crate) async fn hang_up_all(&self) {
        self.hang_up(|_| true, "permits were still open at the exit").await;
    }

    async fn hang_up(&self, is_over: impl Fn(Instant) -> bool, why: &str) {
        let over: Vec<_> =
            self.table().open.extract_if(|_, (_, expires)| is_over(*expires)).collect();
        if !over.is_empty() {
            tracing::warn!(target: "tower_quota::serve", count = over.len(), "{why}, so they end as hang-ups");
        }
        for (_, (held, _)) in over {
            held.hang_up().await;
        }
    }

    /// Gives out no more, and completes once none is open.
    pub(crate) async fn drain(&self) {
        self.table().is_draining = true;
        while !self.table().open.is_empty() {
            sleep(Duration::from_millis(20)).await;
        }
    }

    pub(crate) fn is_draining(&self) -> bool {
        self.table().is_draining
    }
}

#[cfg(test)]
mod tests {
    use tower_quota::{Algorithm, Limit, Limiter, Policies, Policy};

    use super::*;

    #[tokio::test]
    async fn one_permit_too_many_is_refunded() {
        let policy =
            Policy::new("p", Limit::per_day(200_000).unwrap()).algorithm(Algorithm::FixedWindow);
        let policies = Policies::builder().policy(policy.key(["manual"])).build().unwrap();
        let limiter = Limiter::builder(policies).clock(tower_quota::ManualClock::new()).build();
        let permits = Permits::new(Duration::from_secs(60));
        for count in 1..=MAX_OPEN + 1 {
            assert_eq!(
                permits.open(limiter.check("p", "k").await.unwrap()).is_ok(),
                count <= MAX_OPEN
            );
        }
        assert_eq!(limiter.status("p", "k").await.unwrap().unwrap().used, MAX_OPEN as u64);
    }
}
