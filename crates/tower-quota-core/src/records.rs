//! What a store keeps beside its counters: the orders (grants, overrides, bans and switches), and the ledger.

use std::sync::Arc;

use crate::answer::{Answer, Reply};
use crate::clock::Clock;
use crate::ledger::Ledger;
use crate::orders::{Orders, Record};

/// A store's list of orders, and its ledger.
pub trait Records: Send + Sync + 'static {
    /// Adds a record, or replaces the one with its id.
    fn put(&self, record: Record) -> Reply<()>;

    /// The records whose ids start with `prefix`. Some may have expired.
    fn read(&self, prefix: &[u8]) -> Reply<Vec<Record>>;

    /// This process's copy of the list, which the store keeps less than a second old.
    fn orders(&self) -> Arc<Orders>;

    /// Completes once that copy is no longer [unknown](Orders::is_unknown), whatever the result.
    fn load_orders(&self) -> Reply<()>;

    /// Where usage is kept. With none, each limiter keeps its own in memory.
    fn ledger(&self) -> Option<Arc<dyn Ledger>>;

    /// The ledger beside the counters of `local` policies, if that is another. Only an import reads it.
    #[doc(hidden)]
    fn local_ledger(&self) -> Option<Arc<dyn Ledger>> {
        None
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
        let orders = Orders::default();
        orders.replace(Vec::new());
        Self { orders: Arc::new(orders), clock }
    }
}

impl Records for MemoryRecords {
    fn put(&self, record: Record) -> Reply<()> {
        Answer::Ready(self.orders.put(record, self.clock.now().utc))
    }

    fn read(&self, prefix: &[u8]) -> Reply<Vec<Record>> {
        Answer::Ready(Ok(self.orders.read(prefix)))
    }

    fn orders(&self) -> Arc<Orders> {
        Arc::clone(&self.orders)
    }

    fn load_orders(&self) -> Reply<()> {
        Answer::Ready(Ok(()))
    }

    fn ledger(&self) -> Option<Arc<dyn Ledger>> {
        None
    }
}
