//! The remote store's orders and ledger, and the local store's ledger for the import of release 0.2's totals.

use std::sync::Arc;

use crate::answer::Reply;
use crate::ledger::Ledger;
use crate::orders::{Orders, Record};
use crate::records::Records;

pub(super) struct TieredRecords {
    pub(super) shared: Arc<dyn Records>,
    pub(super) local: Option<Arc<dyn Ledger>>,
}

impl Records for TieredRecords {
    fn put(&self, record: Record) -> Reply<()> {
        self.shared.put(record)
    }

    fn read(&self, prefix: &[u8]) -> Reply<Vec<Record>> {
        self.shared.read(prefix)
    }

    fn orders(&self) -> Arc<Orders> {
        self.shared.orders()
    }

    fn load_orders(&self) -> Reply<()> {
        self.shared.load_orders()
    }

    fn ledger(&self) -> Option<Arc<dyn Ledger>> {
        self.shared.ledger()
    }

    fn local_ledger(&self) -> Option<Arc<dyn Ledger>> {
        self.local.clone()
    }
}
