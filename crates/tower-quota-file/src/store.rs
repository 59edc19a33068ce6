use std::collections::HashMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, Weak};
use std::thread::{self, JoinHandle};

use tokio::runtime::Handle;
use tokio::sync::oneshot;
use tower_quota_core::internal::{ORDERS, Saved};
use tower_quota_core::ledger::Ledger;
use tower_quota_core::{
    Adjust, Answer, Charge, Clock, Counters, End, KeyHash, KeyPart, MemoryRecords, MemoryStore,
    Orders, Outcome, Receipt, Record, Records, Reply, Rule, Store, StoreError,
};

use crate::batch::Restoring;
use crate::clock::EpochClock;
use crate::database::Database;
use crate::error::{Cause, FileError};
use crate::ledger::{Writing, earlier};
use crate::lock;
use crate::months::Months;
use crate::place::{Inode, real_path};
use crate::records::{Lists, RESETS, reset};
use crate::saver::{INTERVAL, Saver};
use crate::visit::{Unread, Visiting};

/// The files that this process has open, so that loading the policies again finds the same store.
static OPEN: Mutex<Vec<Weak<OpenFile>>> = Mutex::new(Vec::new());

/// Decides in memory, and saves spending and blocks to a file four times a second. Clones share it.
///
/// It saves once more when the last clone is dropped, and when the app's tokio runtime shuts down.
#[derive(Clone)]
pub struct FileStore(pub(crate) Arc<OpenFile>);

type Flush = oneshot::Sender<Result<(), StoreError>>;

pub(crate) struct OpenFile {
    pub(crate) path: PathBuf,
    pub(crate) memory: MemoryStore,
    pub(crate) database: Arc<Mutex<Database>>,
    pub(crate) writing: Mutex<Writing>,
    /// What the imports that are under way have read, by rule.
    pub(crate) earlier: Mutex<HashMap<String, earlier::Counters>>,
    lists: Arc<Lists>,
    pub(crate) is_tool: bool,
    /// A server reads all keys at once.
    pub(crate) unread: Option<Arc<Unread>>,
    /// Until the file has a ledger, no caller has a note, and asking for one need not wait for the disk.
    pub(crate) has_ledger: AtomicBool,
    pub(crate) clock: Arc<EpochClock>,
    saver: Arc<Mutex<Saver>>,
    /// The thread saves at once for each message, and ends when the sender is dropped.
    thread: Option<(mpsc::Sender<Flush>, JoinHandle<()>)>,
    watches_runtime: AtomicBool,
}

impl FileStore {
    /// Reads the file, or creates it if there is none. No other process can open it while this store lives.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, FileError> {
        let path = path.as_ref();
        let open = || {
            let (real, mut open) = (real_path(path)?, lock(&OPEN));
            open.retain(|file| file.strong_count() > 0);
            let inode = Inode::at(&real);
            let is_same = |file: &Arc<OpenFile>| {
                file.path == real || inode.is_some() && Inode::at(&file.path) == inode
            };
            if let Some(file) = open.iter().filter_map(Weak::upgrade).find(is_same) {
                return Ok(Self(file));
            }
            let file = Arc::new(OpenFile::load(Database::serve(&real)?, false)?);
            open.push(Arc::downgrade(&file));
            Ok(Self(file))
        };
        open().map_err(|cause| FileError::opening(path, cause))
    }

    /// Reads a file that a server may be using, for a tool. It shows a caller's spending as of when it is first asked for, and saves
    /// only grants, overrides, bans and resets, which that server takes in within a second.
    pub fn visit(path: impl AsRef<Path>) -> Result<Self, FileError> {
        let file =
            Database::visit(path.as_ref()).and_then(|database| OpenFile::load(database, true));
        file.map(Arc::new).map(Self).map_err(|cause| FileError::opening(path.as_ref(), cause))
    }

    /// Has the store go by `clock` and not the system's, unless it is in use already.
    #[must_use]
    pub fn with_clock(self, clock: Arc<dyn Clock>) -> Self {
        self.0.clock.base(|| clock);
        self
    }
}

impl OpenFile {
    fn load(mut database: Database, is_tool: bool) -> Result<Self, Cause> {
        let (path, clock, mut logged) = (database.path.clone(), Arc::<EpochClock>::default(), 0);
        let memory = Saved::store(clock.clone(), database.secret);
        if !is_tool {
            let mut restoring = Restoring::new(&memory);
            database.each_batch(None, |batch| {
                logged += batch.keys.len();
                restoring.add(batch, |_| true)
            })?;
            restoring.finish();
            database.start_logging_ahead();
            earlier::copy_counters(&mut database)?;
        }
        let lists = Arc::new(Lists {
            memory: MemoryRecords::new(clock.clone()),
            unsaved: <_>::default(),
            opened: <_>::default(),
        });
        let has_ledger = database.connection.table_exists(None, "ledger")?.into();
        let database = Arc::new(Mutex::new(database));
        let unread = is_tool.then(|| Unread::new(&database, &memory)).transpose()?.map(Arc::new);
        let saver = Arc::new(Mutex::new(Saver::new(
            path.clone(),
            Arc::clone(&database),
            memory.clone(),
            Arc::clone(&lists),
            is_tool,
            Arc::clone(&clock),
            logged,
        )));
        let ((flushes, inbox), shared) = (mpsc::channel::<Flush>(), Arc::clone(&saver));
        let thread =
            thread::Builder::new().name("tower-quota-file".to_owned()).spawn(move || {
                loop {
                    match inbox.recv_timeout(INTERVAL) {
                        Ok(first) => {
                            let waiting: Vec<_> =
                                [first].into_iter().chain(inbox.try_iter()).collect();
                            let result = lock(&shared).save(true);
                            waiting.into_iter().for_each(|flush| drop(flush.send(result.clone())));
                        }
                        Err(RecvTimeoutError::Timeout) => drop(lock(&shared).save(true)),
                        Err(RecvTimeoutError::Disconnected) => {
                            return drop(lock(&shared).save(false));
                        }
                    }
                }
            })?;
        Ok(Self {
            path,
            memory,
            database,
            writing: Mutex::default(),
            earlier: Mutex::default(),
            lists,
            is_tool,
            unread,
            has_ledger,
            clock,
            saver,
            thread: Some((flushes, thread)),
            watches_runtime: false.into(),
        })
    }

    /// A limiter in a `static` is never dropped, so a task stands in: its runtime drops it at exit.
    #[inline]
    fn watch_runtime(self: &Arc<Self>) {
        if !self.watches_runtime.load(Relaxed)
            && let Ok(runtime) = Handle::try_current()
            && !self.watches_runtime.swap(true, Relaxed)
        {
            let guard = SaveOnDrop(Arc::downgrade(self));
            runtime.spawn(async move {
                std::future::pending::<()>().await;
                drop(guard);
            });
        }
    }
}

impl Drop for OpenFile {
    fn drop(&mut self) {
        if let Some((flushes, thread)) = self.thread.take() {
            drop(flushes);
            let _ = thread.join();
        }
    }
}

struct SaveOnDrop(Weak<OpenFile>);

impl Drop for SaveOnDrop {
    fn drop(&mut self) {
        if let Some(file) = self.0.upgrade() {
            file.watches_runtime.store(false, Relaxed);
            drop(lock(&file.saver).save(false));
        }
    }
}

impl Store for FileStore {
    fn open(&self, rules: &[Rule]) -> Arc<dyn Counters> {
        let mut memory = Months::open(&self.0.memory, rules);
        if let Some(unread) = &self.0.unread {
            memory = Arc::new(Visiting::new(Arc::clone(unread), memory, rules));
        }
        *lock(&self.0.lists.opened) = Some((rules.to_vec(), Arc::clone(&memory)));
        // If this fails, so does the next save, which is logged.
        drop(lock(&self.0.saver).look_again());
        lock(&self.0.saver).report_metrics();
        Arc::new(Opened { memory, rules: rules.to_vec(), file: Arc::clone(&self.0) })
    }

    fn records(&self) -> Option<Arc<dyn Records>> {
        Some(Arc::new(self.clone()))
    }

    fn flush(&self) -> Reply<()> {
        let (flush, saved) = oneshot::channel();
        self.0.thread.as_ref().map(|(flushes, _)| flushes.send(flush));
        let stopped = |_| Err(StoreError::new("the thread that saves the store file has stopped"));
        Answer::Pending(Box::pin(async move { saved.await.unwrap_or_else(stopped) }))
    }

    fn is_remote(&self) -> bool {
        false
    }
}

impl Records for FileStore {
    fn put(&self, record: Record) -> Reply<()> {
        let mut unsaved = lock(&self.0.lists.unsaved);
        if let Answer::Ready(Err(error)) = self.0.lists.memory.put(record.clone()) {
            return Answer::Ready(Err(error));
        }
        unsaved.push((ORDERS.to_owned(), record));
        self.flush()
    }

    fn read(&self, prefix: &[u8]) -> Reply<Vec<Record>> {
        self.0.lists.memory.read(prefix)
    }

    fn orders(&self) -> Arc<Orders> {
        self.0.lists.memory.orders()
    }

    fn load_orders(&self) -> Reply<()> {
        self.0.lists.memory.load_orders()
    }

    fn ledger(&self) -> Option<Arc<dyn Ledger>> {
        Some(Arc::new(self.clone()))
    }
}

struct Opened {
    memory: Arc<dyn Counters>,
    rules: Vec<Rule>,
    file: Arc<OpenFile>,
}

impl Opened {
    /// Follows a change, which a runtime that is shutting down then saves at once.
    #[inline]
    fn watched<T>(&self, reply: T) -> T {
        self.file.watch_runtime();
        reply
    }
}

impl Counters for Opened {
    fn hash(&self, key: &[KeyPart<'_>]) -> KeyHash {
        self.memory.hash(key)
    }

    fn admit(&self, charges: &[Charge]) -> Reply<Vec<Outcome>> {
        self.watched(self.memory.admit(charges))
    }

    fn end(&self, charge: &Charge, receipt: Receipt, end: End) -> Reply<Outcome> {
        self.watched(self.memory.end(charge, receipt, end))
    }

    fn peek(&self, charge: &Charge) -> Reply<Outcome> {
        self.memory.peek(charge)
    }

    fn adjust(&self, charge: &Charge, change: Adjust) -> Reply<()> {
        let reply = self.watched(self.memory.adjust(charge, change));
        if !(self.file.is_tool && matches!(change, Adjust::Reset | Adjust::Unblock)) {
            return reply;
        }
        lock(&self.file.lists.unsaved)
            .push((RESETS.to_owned(), reset(&self.rules[charge.policy], charge, change)));
        FileStore(Arc::clone(&self.file)).flush()
    }
}

impl PartialEq for FileStore {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl fmt::Debug for FileStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("FileStore").field(&self.0.path).finish()
    }
}
