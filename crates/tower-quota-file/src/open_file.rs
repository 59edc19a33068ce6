//! One store file as this process has it open: its keys in memory, and the thread that saves them.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak, mpsc};
use std::thread::{self, JoinHandle};

use tokio::runtime::Handle;
use tokio::sync::oneshot;
use tower_quota_core::internal::Saved;
use tower_quota_core::{Answer, MemoryRecords, MemoryStore, Reply, StoreError};

use crate::batch::Restoring;
use crate::clock::EpochClock;
use crate::database::Database;
use crate::error::Cause;
use crate::ledger::{Writing, earlier};
use crate::lock;
use crate::records::Lists;
use crate::saver::{Flush, Saver, keep_saving};
use crate::visit::Unread;

pub(crate) struct OpenFile {
    pub(crate) path: PathBuf,
    pub(crate) memory: MemoryStore,
    pub(crate) database: Arc<Mutex<Database>>,
    pub(crate) writing: Mutex<Writing>,
    /// What the imports that are under way have read, by rule.
    pub(crate) earlier: Mutex<HashMap<String, earlier::Counters>>,
    pub(crate) lists: Arc<Lists>,
    pub(crate) is_tool: bool,
    /// `None` for a server, which reads all keys at once.
    pub(crate) unread: Option<Arc<Unread>>,
    /// Until the file has a ledger, no caller has a note, and asking for one need not wait for the disk.
    pub(crate) has_ledger: AtomicBool,
    pub(crate) clock: Arc<EpochClock>,
    pub(crate) saver: Arc<Mutex<Saver>>,
    /// The thread saves at once for each message, and ends when the sender is dropped.
    thread: Option<(mpsc::Sender<Flush>, JoinHandle<()>)>,
    watches_runtime: AtomicBool,
}

impl OpenFile {
    pub(crate) fn load(mut database: Database, is_tool: bool) -> Result<Self, Cause> {
        let (path, clock, mut logged) = (database.path.clone(), Arc::<EpochClock>::default(), 0);
        let memory = Saved::store(clock.clone(), database.secret);
        if !is_tool {
            let mut restoring = Restoring::new(&memory);
            database.each_batch(None, |batch| {
                logged += batch.keys.len();
                restoring.add(batch, |_| true)
            })?;
            restoring.finish();
            database.enable_wal();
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
            Arc::clone(&database),
            memory.clone(),
            Arc::clone(&lists),
            is_tool,
            Arc::clone(&clock),
            logged,
        )));
        let (flushes, inbox) = mpsc::channel();
        let shared = Arc::clone(&saver);
        let thread = thread::Builder::new()
            .name("tower-quota-file".to_owned())
            .spawn(move || keep_saving(&shared, &inbox))?;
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

    /// Saves at once, on the saving thread.
    pub(crate) fn flush(&self) -> Reply<()> {
        let (flush, saved) = oneshot::channel();
        if let Some((flushes, _)) = &self.thread {
            drop(flushes.send(flush));
        }
        let stopped = |_| Err(StoreError::new("the thread that saves the store file has stopped"));
        Answer::Pending(Box::pin(async move { saved.await.unwrap_or_else(stopped) }))
    }

    /// A limiter in a `static` is never dropped, so this spawns a task that saves when its runtime drops it at exit.
    #[inline]
    pub(crate) fn watch_runtime(self: &Arc<Self>) {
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
