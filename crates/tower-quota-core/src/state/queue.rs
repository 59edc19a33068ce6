//! Requests waiting for a concurrency slot, by priority and then in order of arrival.
//!
//! A slot is never handed over. A waiter is woken and decided afresh, so it holds nothing while it
//! waits and its admission is as atomic as any other.

use std::cmp::Reverse;
use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use tokio::sync::Notify;

use crate::priority::Priority;

/// One waiting request. Tickets rise across the whole store, so every queue agrees on who came first.
#[derive(Clone, Debug)]
pub(crate) struct Waiter {
    pub(crate) ticket: u64,
    pub(crate) signal: Arc<Signal>,
}

#[derive(Debug, Default)]
pub(crate) struct Signal {
    pub(crate) wake: Notify,
    /// A request of higher priority has taken its place in a full queue.
    pub(crate) is_displaced: AtomicBool,
}

#[derive(Debug)]
struct Queued {
    waiter: Waiter,
    priority: Priority,
    /// Its own, since callers on different plans can share a key.
    limit: u64,
}

#[derive(Debug, Default)]
pub(crate) struct Queue(VecDeque<Queued>);

impl Queue {
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// How many are before `waiter`. A newcomer is behind all of its priority.
    pub(crate) fn ahead_of(&self, waiter: Option<&Waiter>, priority: Priority) -> u64 {
        self.find(waiter.map_or(u64::MAX, |waiter| waiter.ticket), priority)
            .unwrap_or_else(|index| index) as u64
    }

    /// Returns false if `most` others are waiting before it already. Whoever it pushes past `most` is displaced.
    pub(crate) fn join(
        &mut self,
        waiter: &Waiter,
        priority: Priority,
        limit: u64,
        most: u64,
    ) -> bool {
        match self.find(waiter.ticket, priority) {
            Ok(_) => {}
            Err(index) if index as u64 >= most => return false,
            Err(index) => self.0.insert(index, Queued { waiter: waiter.clone(), priority, limit }),
        }
        for Queued { waiter, .. } in self.0.drain(self.0.len().min(most as usize)..) {
            waiter.signal.is_displaced.store(true, Relaxed);
            waiter.signal.wake.notify_one();
        }
        true
    }

    pub(crate) fn leave(&mut self, waiter: &Waiter, priority: Priority) {
        if let Ok(index) = self.find(waiter.ticket, priority) {
            self.0.remove(index);
        }
    }

    /// Wakes those for whom there is a slot while `held` are taken.
    pub(crate) fn wake(&self, held: u64) {
        let fitting = self.0.iter().zip(held..).take_while(|(queued, taken)| *taken < queued.limit);
        for (queued, _) in fitting {
            queued.waiter.signal.wake.notify_one();
        }
    }

    fn find(&self, ticket: u64, priority: Priority) -> Result<usize, usize> {
        self.0.binary_search_by_key(&(Reverse(priority), ticket), |queued| {
            (Reverse(queued.priority), queued.waiter.ticket)
        })
    }
}
