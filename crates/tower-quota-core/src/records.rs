//! Small lists that a store keeps beside the spending: support's orders, and who the callers are.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::ops::Bound;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError, RwLock};

use crate::clock::Clock;
use crate::rule::DEFAULT_MAX_KEYS;
use crate::store::{Answer, Reply, StoreError};
use crate::time::Micros;

/// The list of grants, overrides and bans, of which every process keeps a copy.
pub const ORDERS: &str = "orders";
/// The most records in that list.
pub const MAX_ORDERS: usize = 50_000;
/// How the name of a list of callers begins. There, the first 16 bytes of an id are the caller's key.
pub const CALLERS: &str = "callers:";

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

/// A store's lists. A list's name holds letters, digits and `.`, `_`, `-` or `:`.
pub trait Records: fmt::Debug + Send + Sync + 'static {
    /// Adds a record, or replaces the one with its id. For any list but [`ORDERS`], it takes effect
    /// whether or not the reply is awaited, and a store that is down keeps it until it can.
    ///
    /// In a list of [`CALLERS`], the record's expiry is raised to the latest among that caller's records. If an
    /// older one outlasted it, the caller would seem to have gone back to an earlier plan.
    fn put(&self, list: &str, record: Record) -> Reply<()>;

    /// The records whose ids start with `prefix`. Some may have expired.
    fn read(&self, list: &str, prefix: &[u8]) -> Reply<Vec<Record>>;

    /// This process's copy of [`ORDERS`], which the store keeps less than a second old.
    fn orders(&self) -> Arc<Orders>;

    /// Completes once that copy is no longer [unknown](Orders::is_unknown), whatever the result.
    fn load_orders(&self) -> Reply<()> {
        Answer::Ready(Ok(()))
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
        result
    }
}

/// Lists in this process. Each holds up to a million records.
#[derive(Debug)]
pub struct MemoryRecords {
    orders: Arc<Orders>,
    lists: Mutex<HashMap<String, List>>,
    clock: Arc<dyn Clock>,
}

impl MemoryRecords {
    /// Empty lists, whose records expire by `clock`.
    pub fn new(clock: Arc<dyn Clock>) -> Self {
        let orders = Arc::new(Orders { state: EMPTY.into(), list: RwLock::default() });
        Self { orders, lists: Mutex::default(), clock }
    }

    /// Adds a record that was saved, without asking the clock.
    pub fn restore(&self, list: &str, record: Record) -> Result<(), StoreError> {
        self.put_at(list, record, Micros::ZERO)
    }

    /// Does what [`put`](Records::put) does, and returns the expiry that the record is kept with.
    pub fn keep(&self, list: &str, mut record: Record) -> Result<Micros, StoreError> {
        if let (true, Some(key)) = (list.starts_with(CALLERS), record.id.first_chunk::<16>()) {
            let lists = self.lists.lock().unwrap_or_else(PoisonError::into_inner);
            let others = lists.get(list).into_iter().flat_map(|list| list.read(key));
            record.expires = others.map(|other| other.expires).fold(record.expires, Micros::max);
        }
        let expires = record.expires;
        self.put_at(list, record, self.clock.now().utc).map(|()| expires)
    }

    fn put_at(&self, list: &str, record: Record, now: Micros) -> Result<(), StoreError> {
        if list == ORDERS {
            return self.orders.put(record, now);
        }
        let mut lists = self.lists.lock().unwrap_or_else(PoisonError::into_inner);
        let has_room = lists.entry(list.to_owned()).or_default().put(record, DEFAULT_MAX_KEYS, now);
        has_room
            .then_some(())
            .ok_or_else(|| StoreError::new("the list of a policy's callers is full"))
    }
}

impl Records for MemoryRecords {
    fn put(&self, list: &str, record: Record) -> Reply<()> {
        Answer::Ready(self.keep(list, record).map(drop))
    }

    fn read(&self, list: &str, prefix: &[u8]) -> Reply<Vec<Record>> {
        let lists = self.lists.lock().unwrap_or_else(PoisonError::into_inner);
        Answer::Ready(Ok(match list {
            ORDERS => self.orders.read(prefix),
            _ => lists.get(list).into_iter().flat_map(|list| list.read(prefix)).cloned().collect(),
        }))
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
