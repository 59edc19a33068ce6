//! What the writer's thread does for each book besides sending: the import, and removing old days.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use tower_quota_core::ledger::{Only, Row, SHARDS};
use tower_quota_core::{Day, StoreError};

use super::Shared;
use crate::lock;
use crate::usage::book::{ABOUT, Book, IS_OPEN, USED, about};
use crate::usage::import;
use crate::usage::pending::Rows;

#[derive(Default)]
pub(super) struct Upkeep(HashMap<u64, Progress>);

#[derive(Default)]
struct Progress {
    /// The version of the book whose import has been started.
    book: Weak<Book>,
    /// The last day on which this process has written usage. A tool never does, so it changes nothing here.
    last_day: Option<Day>,
    /// The last day for which old days have been removed.
    expired: Option<Day>,
    is_marked_imported: bool,
}

impl Upkeep {
    /// The rows about the book that have to go with `rows`.
    pub(super) fn rows_about(&mut self, book: &Book, rows: &Rows) -> Vec<Row> {
        let (progress, mut about_book) = (self.0.entry(book.stored.id).or_default(), Vec::new());
        for (row, _) in rows.iter().filter(|(row, _)| row.column == USED) {
            if progress.last_day < Some(row.day) {
                progress.last_day = Some(row.day);
                about_book.push(about(row.day, IS_OPEN, 1));
            }
        }
        about_book
    }

    pub(super) fn run(&mut self, shared: &Arc<Shared>) {
        for book in lock(&shared.books).values() {
            let progress = self.0.entry(book.stored.id).or_default();
            if !progress.book.ptr_eq(&Arc::downgrade(book)) {
                progress.book = Arc::downgrade(book);
                retrying(shared, book, async |shared, book| {
                    import::once(&*shared.ledger, &book, &*shared.clock).await
                });
            }
            let Some(day) = progress.last_day else { continue };
            if book.import.is_done() && !std::mem::replace(&mut progress.is_marked_imported, true) {
                shared.pending.add(book.stored.id, book.import.mark(day), 0, Vec::new);
            }
            if progress.expired.replace(day) != Some(day) {
                retrying(shared, book, move |shared, book| expire(shared, book, day));
            }
        }
    }
}

/// Runs `work` beside the deliveries, until it succeeds or a reload has replaced the book.
fn retrying<F>(
    shared: &Arc<Shared>,
    book: &Arc<Book>,
    work: impl Fn(Arc<Shared>, Arc<Book>) -> F + Send + 'static,
) where
    F: Future<Output = Result<(), StoreError>> + Send,
{
    let (shared, book) = (Arc::clone(shared), Arc::downgrade(book));
    tokio::spawn(async move {
        while let Some(book) = book.upgrade() {
            if work(Arc::clone(&shared), book).await.is_ok() {
                return;
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    });
}

/// Goes by the book's last day before `today`, so that a clock which is wrong for a while removes nothing.
async fn expire(shared: Arc<Shared>, book: Arc<Book>, today: Day) -> Result<(), StoreError> {
    let only = Some(Only { key: ABOUT, columns: vec![IS_OPEN] });
    let days = shared.ledger.rows(book.stored, 0, only, Day(0)..today).await?;
    let Some(last) = days.iter().filter(|row| row.column == IS_OPEN).map(|row| row.day).max()
    else {
        return Ok(());
    };
    for shard in 0..SHARDS {
        for (stored, oldest) in book.with_other(last) {
            shared.ledger.expire(stored, shard, oldest).await?;
        }
    }
    Ok(())
}
