//! A request that waits for concurrency slots.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use futures_util::future::select;

use super::Opened;
use super::decide::{Decision, blank_outcomes};
use crate::answer::{Answer, Reply, StoreError};
use crate::charge::{Charge, Outcome};
use crate::rule::queue_time;
use crate::state::Waiter;
use crate::time::Micros;

/// A request in one or more queues, which it leaves when dropped.
struct Waiting {
    counters: Opened,
    charges: Vec<Charge>,
    waiter: Waiter,
    arrival: Micros,
}

enum Turn {
    Decided(Result<Vec<Outcome>, StoreError>),
    WaitUntil(Micros),
}

#[cold]
pub(super) fn wait_for_slots(
    counters: &Opened,
    charges: &[Charge],
    arrival: Micros,
) -> Reply<Vec<Outcome>> {
    let waiter =
        Waiter { ticket: counters.store.serial.fetch_add(1, Relaxed), signal: Arc::default() };
    let waiting =
        Waiting { counters: counters.clone(), charges: charges.to_vec(), waiter, arrival };
    // The place is taken now, not at the first poll, so that order of arrival is kept.
    let mut deadline = match waiting.try_again() {
        Turn::Decided(outcomes) => return Answer::Ready(outcomes),
        Turn::WaitUntil(deadline) => deadline,
    };
    // A slot that has been won must not sit in a future that may be dropped unpolled, so each later
    // decision is returned with no await between.
    Answer::Pending(Box::pin(async move {
        loop {
            let timeout = waiting.counters.store.clock.sleep_until(deadline);
            select(pin!(waiting.waiter.signal.wake.notified()), timeout).await;
            match waiting.try_again() {
                Turn::Decided(outcomes) => return outcomes,
                Turn::WaitUntil(next) => deadline = next,
            }
        }
    }))
}

impl Waiting {
    fn try_again(&self) -> Turn {
        let mut decision = Decision::new(Some(&self.waiter), self.counters.store.clock.now());
        let mut outcomes = blank_outcomes(&self.charges);
        let outcomes =
            self.counters.decide(&self.charges, &mut outcomes, &mut decision).map(|()| outcomes);
        let wait = outcomes
            .as_ref()
            .ok()
            .and_then(|outcomes| queue_time(&self.counters.rules, &self.charges, outcomes));
        let is_turned_away = decision.turned_away || self.waiter.signal.is_displaced.load(Relaxed);
        match wait.map(|wait| self.arrival + wait) {
            Some(deadline) if decision.now.monotonic < deadline && !is_turned_away => {
                Turn::WaitUntil(deadline)
            }
            _ => Turn::Decided(outcomes),
        }
    }
}

impl Drop for Waiting {
    fn drop(&mut self) {
        for charge in self.charges.iter().filter(|charge| charge.is_slot()) {
            drop(self.counters.update(charge, false, |mut step| step.queue(&self.waiter, false)));
        }
    }
}
