use std::fmt;
use std::path::Path;
use std::sync::{Arc, Mutex, Weak};

use tower_quota_core::internal::ORDERS;
use tower_quota_core::ledger::Ledger;
use tower_quota_core::{Answer, Clock, Counters, Orders, Record, Records, Reply, Rule, Store};

use crate::counters::FileCounters;
use crate::database::Database;
use crate::error::FileError;
use crate::lock;
use crate::months::Months;
use crate::open_file::OpenFile;
use crate::path::{Inode, real_path};
use crate::visit::Visiting;

/// The files that this process has open, so that loading the policies again finds the same store.
static OPEN: Mutex<Vec<Weak<OpenFile>>> = Mutex::new(Vec::new());

/// Decides in memory, and saves spending and blocks to a file four times a second. Clones share it.
///
/// It saves once more when the last clone is dropped, and when the app's tokio runtime shuts down.
#[derive(Clone)]
pub struct FileStore(pub(crate) Arc<OpenFile>);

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

impl Store for FileStore {
    fn open(&self, rules: &[Rule]) -> Arc<dyn Counters> {
        let mut memory = Months::open(&self.0.memory, rules);
        if let Some(unread) = &self.0.unread {
            memory = Arc::new(Visiting::new(Arc::clone(unread), memory, rules));
        }
        *lock(&self.0.lists.opened) = Some((rules.to_vec(), Arc::clone(&memory)));
        // If this fails, so does the next save, which is logged.
        drop(lock(&self.0.saver).reread_orders());
        lock(&self.0.saver).report_metrics();
        Arc::new(FileCounters { memory, rules: rules.to_vec(), file: Arc::clone(&self.0) })
    }

    fn records(&self) -> Option<Arc<dyn Records>> {
        Some(Arc::new(self.clone()))
    }

    fn flush(&self) -> Reply<()> {
        self.0.flush()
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
        unsaved.push((ORDERS, record));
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
