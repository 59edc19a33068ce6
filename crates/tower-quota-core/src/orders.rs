//! A process's copy of the grants, overrides and bans.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, Ordering::Relaxed};
use std::sync::{PoisonError, RwLock};

use crate::answer::StoreError;
use crate::time::Micros;

/// The name of the list of grants, overrides and bans, of which every process keeps a copy.
pub const ORDERS: &str = "orders";
/// The most records in that list.
pub const MAX_ORDERS: usize = 50_000;

/// One entry of a list.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    /// Unique in its list, where all ids have one length, of up to 64 bytes.
    pub id: Vec<u8>,
    /// JSON.
    pub value: Vec<u8>,
    /// In UTC. From then on the record may be dropped, so one that has expired deletes its id.
    pub expires: Micros,
}

/// A copy of a store's list of orders.
#[derive(Debug, Default)]
pub struct Orders {
    /// The list is empty and in use, so a request has nothing to do here.
    can_be_skipped: AtomicBool,
    /// `IN_USE`, `WATCHED` or `STALE`.
    state: AtomicU8,
    /// Zero until the store has been asked.
    version: AtomicU64,
    list: RwLock<List>,
    next_sweep: AtomicU64,
}

const IN_USE: u8 = 0;
/// The store wants to know whether any request still comes.
const WATCHED: u8 = 1;
/// None has, so the store has stopped keeping the copy up to date.
const STALE: u8 = 2;

type List = BTreeMap<Vec<u8>, Record>;

fn with_prefix<'a>(list: &'a List, prefix: &'a [u8]) -> impl Iterator<Item = &'a Record> {
    let from = list.range::<[u8], _>((Bound::Included(prefix), Bound::Unbounded));
    from.map(|(_, record)| record).take_while(move |record| record.id.starts_with(prefix))
}

impl Orders {
    /// Whether the store has to be asked before the copy can be relied on.
    #[inline]
    pub fn is_unknown(&self) -> bool {
        self.version() == 0 || self.state.load(Relaxed) == STALE
    }

    /// Whether a request need not look at the orders. One that cannot has to [say so](Self::note_use).
    #[inline]
    pub fn can_be_skipped(&self) -> bool {
        self.can_be_skipped.load(Relaxed)
    }

    /// Rises with each change.
    #[inline]
    pub fn version(&self) -> u64 {
        self.version.load(Relaxed)
    }

    /// Notes that a request has needed the copy.
    #[inline]
    pub fn note_use(&self) {
        if self.state.load(Relaxed) == WATCHED {
            self.change_state(WATCHED, IN_USE);
        }
    }

    /// Whether a request has needed the copy since the last call.
    pub fn was_used(&self) -> bool {
        self.change_state(IN_USE, WATCHED)
    }

    /// Makes the copy [unknown](Self::is_unknown), unless it has been used since [`was_used`](Self::was_used).
    /// Returns whether it now is.
    pub fn let_go_stale(&self) -> bool {
        self.change_state(WATCHED, STALE) || self.state.load(Relaxed) == STALE
    }

    /// Lets requests rely on the copy as it is: the store has brought it up to date, or has failed to.
    pub fn mark_known(&self) {
        if self.version() == 0 {
            self.change(|_| {});
        }
        self.change_state(STALE, IN_USE);
    }

    /// Returns false if the state was not `from`.
    fn change_state(&self, from: u8, to: u8) -> bool {
        if self.state.load(Relaxed) != from {
            return false;
        }
        let list = self.list.write().unwrap_or_else(PoisonError::into_inner);
        let has_moved = self.state.compare_exchange(from, to, Relaxed, Relaxed).is_ok();
        self.update_skipping(&list);
        has_moved
    }

    fn update_skipping(&self, list: &List) {
        let is_in_use = self.version() > 0 && self.state.load(Relaxed) == IN_USE;
        self.can_be_skipped.store(list.is_empty() && is_in_use, Relaxed);
    }

    /// Whether the id of some record starts with `prefix`.
    pub fn has(&self, prefix: &[u8]) -> bool {
        with_prefix(&self.list.read().unwrap_or_else(PoisonError::into_inner), prefix)
            .next()
            .is_some()
    }

    /// The records whose ids start with `prefix`.
    pub fn read(&self, prefix: &[u8]) -> Vec<Record> {
        let list = self.list.read().unwrap_or_else(PoisonError::into_inner);
        with_prefix(&list, prefix).cloned().collect()
    }

    /// Makes `records` the whole list.
    pub fn replace(&self, records: Vec<Record>) {
        let records = records.into_iter().map(|record| (record.id.clone(), record)).collect();
        self.change(|list| *list = records);
    }

    /// Takes in one record, at the time `now` in UTC. Expired ones are dropped once a second at most.
    pub fn put(&self, record: Record, now: Micros) -> Result<(), StoreError> {
        self.change(|list| {
            if now.0 >= self.next_sweep.load(Relaxed) {
                self.next_sweep.store((now + Micros::SECOND).0, Relaxed);
                list.retain(|_, record| record.expires > now);
            }
            list.remove(&record.id);
            if record.expires > now {
                if list.len() >= MAX_ORDERS {
                    return Err(Self::full());
                }
                list.insert(record.id.clone(), record);
            }
            Ok(())
        })
    }

    /// The error of a list that holds the most that it can.
    pub fn full() -> StoreError {
        StoreError::new(
            "50,000 grants, overrides and bans are in force, which is the most; lift some",
        )
    }

    fn change<T>(&self, change: impl FnOnce(&mut List) -> T) -> T {
        let mut list = self.list.write().unwrap_or_else(PoisonError::into_inner);
        let result = change(&mut list);
        self.version.fetch_add(1, Relaxed);
        self.update_skipping(&list);
        result
    }
}
