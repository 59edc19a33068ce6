//! The ledger: who has used how much on which day. It only watches requests, and knows nothing of
//! their counters but when a window ends. [`Books`] has its seams.
//!
//! A counter may be forgotten, and an invoice may not. Eviction, `reset` and TTLs are right for a limit, so usage is
//! kept apart. The ledger gets only final prices, so it holds no estimate, refund or share, and each unit is in exactly
//! one day.
//!
//! Requests add to [rows in memory](pending), by caller and day. A [thread](writer) sends them in numbered batches, and
//! repeats a batch unchanged until it is confirmed. The store remembers each writer's last number, so a repeat counts
//! once. A [book](Book) has 64 shards, which are also the pages of an export.
//!
//! A store only adds numbers and keeps each caller's latest [note](Note). The note holds the ends of the caller's
//! windows as they were first seen, and its periods are the spans between them.

mod book;
mod books;
mod import;
mod memory;
mod note;
mod own_limits;
mod pending;
mod reading;
mod writer;

use std::sync::Arc;

use tower_quota_core::ledger::{Ledger, Row};
use tower_quota_core::{Clock, KeyHash, Records, StoreError};

pub(crate) use self::book::{Book, REFUSED, USED};
pub(crate) use self::books::{Books, Streams, window_end};
pub(crate) use self::import::EarlierCounters;
use self::memory::MemoryLedger;
pub(crate) use self::note::{Note, Profile, Sighting};
pub use self::reading::UsageWarning;
pub(crate) use self::reading::{Account, Part};
use self::writer::Writer;

/// Writes and reads a limiter's ledger. It outlasts reloads.
pub(crate) struct Bookkeeper {
    /// The ledger of the store that has the `local` policies' counters, if that is another store. Only the import reads it.
    local: Option<Arc<dyn Ledger>>,
    clock: Arc<dyn Clock>,
    backend: Backend,
}

enum Backend {
    /// The store has no ledger.
    Memory(Box<MemoryLedger>),
    Store(Writer),
}

impl Bookkeeper {
    pub(crate) fn new(records: &dyn Records, clock: Arc<dyn Clock>) -> Self {
        let local = records.local_ledger();
        let backend = match records.ledger() {
            Some(ledger) => Backend::Store(Writer::new(ledger, Arc::clone(&clock))),
            None => Backend::Memory(Box::default()),
        };
        Self { local, clock, backend }
    }

    /// The ledger beside the counters of a policy, which may be `local`.
    pub(crate) fn beside_counters(&self, is_local: bool) -> EarlierCounters {
        let (local, own) =
            (self.local.clone().filter(|_| is_local), self.writer().map(Writer::ledger));
        EarlierCounters { is_local: local.is_some(), ledger: local.or(own.cloned()) }
    }

    fn writer(&self) -> Option<&Writer> {
        match &self.backend {
            Backend::Memory(_) => None,
            Backend::Store(writer) => Some(writer),
        }
    }

    /// Takes in the books of a new version of the policies.
    pub(crate) fn open(&self, books: Vec<Arc<Book>>) {
        if let Backend::Store(writer) = &self.backend {
            writer.open(books);
        }
    }

    /// Adds `amount` to one of the caller's columns. `profile` is called only if its note has to be written.
    #[inline]
    pub(crate) fn add(
        &self,
        book: &Book,
        sighting: &Sighting,
        column: u32,
        amount: u64,
        profile: impl FnOnce() -> Profile,
    ) {
        let row = Row { key: sighting.key, day: book.zone.day(sighting.now), column, amount };
        let note = || Note::new(&book.zone, sighting, &profile()).to_bytes();
        match &self.backend {
            Backend::Memory(memory) => memory.add(book, row, sighting.digest(), note),
            Backend::Store(writer) => writer.add(book, row, sighting.digest(), note),
        }
    }

    /// Completes once the store has all usage so far.
    pub(crate) async fn flush(&self) -> Result<(), StoreError> {
        match &self.backend {
            Backend::Memory(_) => Ok(()),
            Backend::Store(writer) => writer.flush().await,
        }
    }

    /// Tries once to deliver what waits for the caller's shard.
    pub(crate) async fn catch_up(&self, key: KeyHash) {
        if let Some(writer) = self.writer() {
            writer.catch_up(book::shard_of(key)).await;
        }
    }

    /// Adds what instances of release 0.2 have served since the import, and returns how many units that is.
    pub(crate) async fn import_again(&self, book: &Book) -> Result<u64, StoreError> {
        let Some(writer) = self.writer() else { return Ok(0) };
        import::once(&**writer.ledger(), book, &*self.clock).await?;
        writer.flush().await?;
        import::again(&**writer.ledger(), book, &*self.clock).await
    }
}
