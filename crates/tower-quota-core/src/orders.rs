//! A process's copy of the grants, overrides and bans.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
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
    is_empty: AtomicBool,
    /// Zero until the store has been asked.
    version: AtomicU64,
    list: RwLock<List>,
    next_sweep: AtomicU64,
}

type List = BTreeMap<Vec<u8>, Record>;

fn starting<'a>(list: &'a List, prefix: &'a [u8]) -> impl Iterator<Item = &'a Record> {
    let from = list.range::<[u8], _>((Bound::Included(prefix), Bound::Unbounded));
    from.map(|(_, record)| record).take_while(move |record| record.id.starts_with(prefix))
}

impl Orders {
    /// Whether the store has yet to be asked.
    #[inline]
    pub fn is_unknown(&self) -> bool {
        self.version() == 0
    }

    /// Whether it is known that there are none.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.is_empty.load(Relaxed)
    }

    /// Rises with each change.
    #[inline]
    pub fn version(&self) -> u64 {
        self.version.load(Relaxed)
    }

    /// Whether the id of some record starts with `prefix`.
    pub fn has(&self, prefix: &[u8]) -> bool {
        starting(&self.list.read().unwrap_or_else(PoisonError::into_inner), prefix).next().is_some()
    }

    /// The records whose ids start with `prefix`.
    pub fn read(&self, prefix: &[u8]) -> Vec<Record> {
        let list = self.list.read().unwrap_or_else(PoisonError::into_inner);
        starting(&list, prefix).cloned().collect()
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
        self.is_empty.store(list.is_empty(), Relaxed);
        self.version.fetch_add(1, Relaxed);
        result
    }
}
