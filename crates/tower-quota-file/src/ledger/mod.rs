//! The ledger in the file. A row for each caller would rewrite pages all over the file at each save, so
//! it is appended in [chunks](chunks), which are added up when they are read.

mod chunks;
pub(crate) mod earlier;
mod entries;
mod writing;

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tokio::runtime::Handle;
use tower_quota_core::ledger::{Batch, Book, Earlier, Ledger, Only, Row};
use tower_quota_core::{Answer, Day, KeyHash, Reply, StoreError};

use self::chunks::Chunks;
pub(crate) use self::writing::Writing;
use crate::error::Cause;
use crate::lock;
use crate::open_file::OpenFile;
use crate::store::FileStore;

/// Runs `work` on the file as of one moment.
fn read<T>(
    file: &OpenFile,
    work: impl FnOnce(&Chunks<'_>) -> Result<T, Cause>,
) -> Result<T, Cause> {
    let database = &mut *lock(&file.database);
    let transaction = database.connection.transaction()?;
    let result = work(&Chunks { connection: &transaction, secret: database.secret })?;
    transaction.commit()?;
    Ok(result)
}

/// Does all of `work` or none, and returns once it is on the disk.
fn write<T>(
    file: &OpenFile,
    work: impl FnOnce(&Chunks<'_>) -> Result<T, Cause>,
) -> Result<T, Cause> {
    let database = &mut *lock(&file.database);
    let secret = database.secret;
    database.write(|connection| work(&Chunks { connection, secret }))
}

impl FileStore {
    /// Runs `work` on a blocking thread, so that no worker of the runtime waits for the disk.
    fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(&OpenFile) -> Result<T, Cause> + Send + 'static,
    ) -> Reply<T> {
        let file = Arc::clone(&self.0);
        let work = move || {
            work(&file).map_err(|cause| {
                StoreError::new(format!("cannot use the store file {:?}: {cause}", file.path))
            })
        };
        let Ok(runtime) = Handle::try_current() else { return Answer::Ready(work()) };
        let task = runtime.spawn_blocking(work);
        Answer::Pending(Box::pin(async {
            task.await.unwrap_or_else(|error| Err(StoreError::new(error.to_string())))
        }))
    }
}

impl Ledger for FileStore {
    fn append(&self, batches: Vec<Arc<Batch>>) -> Answer<Vec<Result<usize, StoreError>>> {
        let count = batches.len();
        self.0.has_ledger.store(true, Relaxed);
        self.run(move |file| lock(&file.writing).append(file, &batches)).map(move |result| {
            match result {
                Ok(overflowed) => overflowed.into_iter().map(Ok).collect(),
                Err(error) => vec![Err(error); count],
            }
        })
    }

    fn notes(&self, book: Book, shard: u8, key: Option<KeyHash>) -> Reply<Vec<(KeyHash, Vec<u8>)>> {
        if !self.0.has_ledger.load(Relaxed) {
            return Answer::Ready(Ok(Vec::new()));
        }
        self.run(move |file| {
            let callers = read(file, |chunks| chunks.callers(&book, (book.id as i64, shard), key))?;
            Ok(callers.into_iter().map(|(key, caller)| (key, caller.note)).collect())
        })
    }

    fn rows(&self, book: Book, shard: u8, only: Option<Only>, days: Range<Day>) -> Reply<Vec<Row>> {
        let (shard, days) = ((book.id as i64, shard), days.start.0.into()..days.end.0.into());
        self.run(move |file| {
            read(file, |chunks| chunks.rows(shard, only.map(|only| only.key), days))
        })
    }

    fn expire(&self, book: Book, shard: u8, day: Day) -> Reply<()> {
        self.run(move |file| {
            if file.is_tool { Ok(()) } else { lock(&file.writing).expire(file, &book, shard, day) }
        })
    }

    fn earlier(&self) -> Option<&dyn Earlier> {
        Some(self)
    }
}
