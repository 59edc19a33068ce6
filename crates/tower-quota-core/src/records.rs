//! What a store keeps beside its counters: support's orders, and the way to its ledger.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Bound;
use std::sync::atomic::{AtomicU8, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, PoisonError, RwLock};

use crate::clock::Clock;
use crate::ledger::Ledger;
use crate::store::{Answer, Reply, StoreError};
use crate::time::Micros;

/// The list of grants, overrides and bans, of which every process keeps a copy.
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

/// A store's lists. The limiter uses one, [`ORDERS`].
pub trait Records: fmt::Debug + Send + Sync + 'static {
    /// Adds a record, or replaces the one with its id.
    fn put(&self, list: &str, record: Record) -> Reply<()>;

    /// The records whose ids start with `prefix`. Some may have expired.
    fn read(&self, list: &str, prefix: &[u8]) -> Reply<Vec<Record>>;

    /// This process's copy of [`ORDERS`], which the store keeps less than a second old.
    fn orders(&self) -> Arc<Orders>;

    /// Completes once that copy is no longer [unknown](Orders::is_unknown), whatever the result.
    fn load_orders(&self) -> Reply<()> {
        Answer::Ready(Ok(()))
    }

    /// Where usage is kept. With none, each limiter keeps its own in memory.
    fn ledger(&self) -> Option<Arc<dyn Ledger>> {
        None
    }
}

/// A list in memory.
#[derive(Debug, Default)]
struct List {
    records: BTreeMap<Vec<u8>, Record>,
    /// How many more records may be put before expired ones are dropped.
    until_sweep: usize,
    /// No record expires before this.
    earliest: Micros,
}

impl List {
    /// Returns false if it holds `most` others.
    fn put(&mut self, record: Record, most: usize, now: Micros) -> bool {
        if record.expires <= now {
            self.records.remove(&record.id);
            return true;
        }
        self.until_sweep = self.until_sweep.saturating_sub(1);
        if self.until_sweep == 0 || self.records.len() >= most && self.earliest <= now {
            self.records.retain(|_, record| record.expires > now);
            self.until_sweep = self.records.len() / 2;
            // A full list is swept at most once a second, however its records expire.
            let earliest = self.records.values().map(|record| record.expires).min();
            self.earliest = earliest.unwrap_or(record.expires).max(now + Micros::SECOND);
        }
        self.earliest = self.earliest.min(record.expires);
        let has_room = self.records.len() < most || self.records.contains_key(&record.id);
        self.records.extend(has_room.then(|| (record.id.clone(), record)));
        has_room
    }

    fn read<'a>(&'a self, prefix: &'a [u8]) -> impl Iterator<Item = &'a Record> {
        let from = self.records.range::<[u8], _>((Bound::Included(prefix), Bound::Unbounded));
        from.map(|(_, record)| record).take_while(move |record| record.id.starts_with(prefix))
    }
}

/// A copy of [`ORDERS`].
#[derive(Debug, Default)]
pub struct Orders {
    state: AtomicU8,
    version: AtomicU64,
    list: RwLock<List>,
}

const UNKNOWN: u8 = 0;
const EMPTY: u8 = 1;
const FILLED: u8 = 2;

impl Orders {
    /// Whether the store has yet to be asked.
    #[inline]
    pub fn is_unknown(&self) -> bool {
        self.state.load(Relaxed) == UNKNOWN
    }

    /// Whether it is known that there are none.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.state.load(Relaxed) == EMPTY
    }

    /// Rises with each change.
    #[inline]
    pub fn version(&self) -> u64 {
        self.version.load(Relaxed)
    }

    /// Whether the id of some record starts with `prefix`.
    pub fn has(&self, prefix: &[u8]) -> bool {
        self.list.read().unwrap_or_else(PoisonError::into_inner).read(prefix).next().is_some()
    }

    /// The records whose ids start with `prefix`.
    pub fn read(&self, prefix: &[u8]) -> Vec<Record> {
        self.list.read().unwrap_or_else(PoisonError::into_inner).read(prefix).cloned().collect()
    }

    /// Makes `records` the whole list.
    pub fn replace(&self, records: Vec<Record>) {
        let records = records.into_iter().map(|record| (record.id.clone(), record)).collect();
        self.change(|list| *list = List { records, ..List::default() });
    }

    /// Takes in one record, at the time `now` in UTC.
    pub fn put(&self, record: Record, now: Micros) -> Result<(), StoreError> {
        self.change(|list| list.put(record, MAX_ORDERS, now)).then_some(()).ok_or_else(Self::full)
    }

    /// The error of a list that holds [`MAX_ORDERS`].
    pub fn full() -> StoreError {
        StoreError::new(
            "50,000 grants, overrides and bans are in force, which is the most; lift some",
        )
    }

    fn change<T>(&self, change: impl FnOnce(&mut List) -> T) -> T {
        let mut list = self.list.write().unwrap_or_else(PoisonError::into_inner);
        let result = change(&mut list);
        self.state.store(if list.records.is_empty() { EMPTY } else { FILLED }, Relaxed);
        self.version.fetch_add(1, Relaxed);
        result
    }
}

/// The orders, in this process.
#[derive(Debug)]
pub struct MemoryRecords {
    orders: Arc<Orders>,
    clock: Arc<dyn Clock>,
}

impl MemoryRecords {
    /// An empty list, whose records expire by `clock`.
    pub fn new(clock: Arc<dyn Clock>) -> Self {
        Self { orders: Arc::new(Orders { state: EMPTY.into(), ..Orders::default() }), clock }
    }
}

impl Records for MemoryRecords {
    fn put(&self, _: &str, record: Record) -> Reply<()> {
        Answer::Ready(self.orders.put(record, self.clock.now().utc))
    }

    fn read(&self, _: &str, prefix: &[u8]) -> Reply<Vec<Record>> {
        Answer::Ready(Ok(self.orders.read(prefix)))
    }

    fn orders(&self) -> Arc<Orders> {
        Arc::clone(&self.orders)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_list_takes_a_record_as_soon_as_another_has_expired() {
        let record = |id: u8| Record {
            id: vec![id],
            value: Vec::new(),
            expires: Micros::from_seconds(10 + u64::from(id)),
        };
        let mut list = List::default();
        assert!((0..100).all(|id| list.put(record(id), 100, Micros::ZERO)));
        assert!(!list.put(record(200), 100, Micros::from_seconds(9)));
        assert!(list.put(record(50), 100, Micros::from_seconds(9)), "a replacement needs no room");
        assert!(list.put(record(200), 100, Micros::from_seconds(10)));
    }
}
