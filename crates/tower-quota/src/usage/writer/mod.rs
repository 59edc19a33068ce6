//! Getting usage to the store: requests add to what is [pending](super::pending), and a thread sends it.

mod delivery;
mod upkeep;

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock, Weak, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use tokio::runtime::{Builder, Handle};
use tokio::sync::{Notify, oneshot};
use tower_quota_core::ledger::{Ledger, Row};
use tower_quota_core::{Clock, StoreError};
use tracing::subscriber::NoSubscriber;

pub(super) use self::delivery::Numbering;
use super::book::{Book, USED, about};
use super::pending::Pending;
use crate::lock;

/// How long a flush or an exit goes on trying while the store takes nothing.
const PATIENCE: Duration = Duration::from_secs(2);
/// After an exit has given up, requests that end later in the same shutdown do not wait again.
const GIVEN_UP_FOR: Duration = Duration::from_secs(30);

/// Dropping it delivers what is pending.
pub(super) struct Writer {
    shared: Arc<Shared>,
    /// Started with the first book.
    thread: OnceLock<Option<JoinHandle<()>>>,
}

struct Shared {
    ledger: Arc<dyn Ledger>,
    clock: Arc<dyn Clock>,
    pending: Pending,
    /// By id. Those of policies that a reload has dropped stay, since requests may still write to them.
    books: Mutex<HashMap<u64, Arc<Book>>>,
    /// `None` unless the thread runs.
    flushes: Mutex<Option<Vec<Flush>>>,
    wake: Notify,
    is_closed: AtomicBool,
    watches_runtime: AtomicBool,
    given_up: Mutex<Option<Instant>>,
    /// When a loss was last logged, and the units that have been lost since.
    lost: Mutex<(Option<Instant>, u64)>,
}

/// Somebody who waits for the rows that were pending when it asked.
struct Flush {
    asked: Instant,
    /// If this is zero, the first failure is the answer.
    patience: Duration,
    answer: Box<dyn FnOnce(Result<(), StoreError>) + Send>,
}

impl Writer {
    pub(super) fn new(ledger: Arc<dyn Ledger>, clock: Arc<dyn Clock>) -> Self {
        let shared = Shared {
            ledger,
            clock,
            pending: Pending::default(),
            books: Mutex::default(),
            flushes: Mutex::default(),
            wake: Notify::new(),
            is_closed: false.into(),
            watches_runtime: false.into(),
            given_up: Mutex::default(),
            lost: Mutex::default(),
        };
        Self { shared: Arc::new(shared), thread: OnceLock::new() }
    }

    pub(super) fn ledger(&self) -> &Arc<dyn Ledger> {
        &self.shared.ledger
    }

    pub(super) fn open(&self, books: Vec<Arc<Book>>) {
        if books.is_empty() {
            return;
        }
        lock(&self.shared.books).extend(books.into_iter().map(|book| (book.stored.id, book)));
        self.thread.get_or_init(|| {
            *lock(&self.shared.flushes) = Some(Vec::new());
            match self.start() {
                Ok(thread) => Some(thread),
                Err(error) => {
                    *lock(&self.shared.flushes) = None;
                    tracing::error!(target: "tower_quota", cause = %error, "the thread that saves usage cannot start, so usage is lost");
                    None
                }
            }
        });
    }

    fn start(&self) -> std::io::Result<JoinHandle<()>> {
        let (shared, subscriber) =
            (Arc::clone(&self.shared), tracing::dispatcher::get_default(Clone::clone));
        thread::Builder::new().name("tower-quota-usage".to_owned()).spawn(move || {
            // It logs where the limiter's maker does, which may be to a subscriber that is set later.
            let _scope = (!subscriber.is::<NoSubscriber>())
                .then(|| tracing::dispatcher::set_default(&subscriber));
            let _end = EndOfThread(&shared);
            if let Ok(runtime) = Builder::new_current_thread().enable_all().build() {
                runtime.block_on(delivery::run(&shared));
            }
        })
    }

    #[inline]
    pub(super) fn add(&self, book: &Book, row: Row, digest: u64, note: impl FnOnce() -> Vec<u8>) {
        let shared = &self.shared;
        let is_lost = !shared.pending.add(book.stored.id, row, digest, note);
        if is_lost && row.column == USED && row.amount > 0 {
            shared.pending.add(book.stored.id, about(row.day, USED, row.amount), 0, Vec::new);
            shared.report_lost(row.amount);
        }
        // A limiter in a `static` is never dropped, so a task stands in: its runtime drops it at exit.
        if !shared.watches_runtime.load(Relaxed)
            && let Ok(runtime) = Handle::try_current()
            && !shared.watches_runtime.swap(true, Relaxed)
        {
            let guard = DeliverOnDrop(Arc::downgrade(shared));
            runtime.spawn(async move {
                std::future::pending::<()>().await;
                drop(guard);
            });
        }
    }

    pub(super) async fn flush(&self) -> Result<(), StoreError> {
        if self.shared.pending.len() == 0 { Ok(()) } else { self.deliver(PATIENCE).await }
    }

    /// Tries once to deliver what a read of `shard` would otherwise miss.
    pub(super) async fn catch_up(&self, shard: u8) {
        // The first shard has rows about the others.
        let pending = &self.shared.pending;
        if pending.len_of(shard) > 0 || shard == 0 && pending.len() > 0 {
            drop(self.deliver(Duration::ZERO).await);
        }
    }

    async fn deliver(&self, patience: Duration) -> Result<(), StoreError> {
        let (sender, result) = oneshot::channel();
        self.shared.ask(patience, move |result| drop(sender.send(result)));
        result
            .await
            .unwrap_or_else(|_| Err(StoreError::new("the thread that saves usage has stopped")))
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.shared.deliver_at_exit();
        self.shared.is_closed.store(true, Relaxed);
        self.shared.wake.notify_one();
        if let Some(Some(thread)) = self.thread.take() {
            drop(thread.join());
        }
    }
}

impl Shared {
    fn ask(
        &self,
        patience: Duration,
        answer: impl FnOnce(Result<(), StoreError>) + Send + 'static,
    ) {
        if let Some(flushes) = &mut *lock(&self.flushes) {
            flushes.push(Flush { asked: Instant::now(), patience, answer: Box::new(answer) });
        }
        self.wake.notify_one();
    }

    /// Blocks until the store has all that is pending, or has failed to take it.
    fn deliver_at_exit(&self) {
        let mut given_up = lock(&self.given_up);
        if self.pending.len() == 0 || given_up.is_some_and(|time| time.elapsed() < GIVEN_UP_FOR) {
            return;
        }
        let (sender, result) = mpsc::channel();
        self.ask(PATIENCE, move |result| drop(sender.send(result)));
        if !matches!(result.recv(), Ok(Ok(()))) {
            *given_up = Some(Instant::now());
            let count = self.pending.len();
            crate::telemetry::usage_lost_at_exit(count);
            tracing::error!(
                target: "tower_quota",
                cause = "exit",
                count,
                "the last usage could not be saved during shutdown, so it is lost when the process exits"
            );
        }
    }

    /// Counts the usage of a request that found no room, and logs what has not been logged if it is time to.
    fn report_lost(&self, units: u64) {
        if units > 0 {
            crate::telemetry::usage_lost_to_full_backlog();
        }
        let (logged, unlogged) = &mut *lock(&self.lost);
        *unlogged = unlogged.saturating_add(units);
        if *unlogged > 0 && logged.is_none_or(|time| time.elapsed() >= Duration::from_secs(10)) {
            *logged = Some(Instant::now());
            tracing::error!(
                target: "tower_quota",
                cause = "backlog-full",
                units = std::mem::take(unlogged),
                "too much usage waits for the store, so that of further callers is lost; `export` will say how much"
            );
        }
    }
}

/// Lets nobody wait for a thread that has ended, however it has.
struct EndOfThread<'a>(&'a Shared);

impl Drop for EndOfThread<'_> {
    fn drop(&mut self) {
        *lock(&self.0.flushes) = None;
    }
}

struct DeliverOnDrop(Weak<Shared>);

impl Drop for DeliverOnDrop {
    fn drop(&mut self) {
        if let Some(shared) = self.0.upgrade() {
            shared.watches_runtime.store(false, Relaxed);
            shared.deliver_at_exit();
        }
    }
}
