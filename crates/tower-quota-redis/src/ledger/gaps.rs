//! Noticing that Redis has lost usage. Usage is not written again, since no instance keeps what it has sent, but
//! each knows its last write to each shard, and the script notes a gap if that is missing.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use tower_quota_core::ledger::{Batch, Book};

use super::shard::Shard;
use crate::lock;
use crate::routes::Routes;

/// A little less than the script remembers a writer.
const REMEMBERED: Duration = Duration::from_secs(6 * 86_400);

/// The last write that Redis has confirmed, by book, shard and writer.
#[derive(Default)]
pub(crate) struct Written(Mutex<HashMap<(u64, u8, u64), Confirmed>>);

#[derive(Clone, Copy)]
struct Confirmed {
    book: Book,
    number: u64,
    time: Instant,
}

impl Written {
    /// The number of that write, or 0.
    pub(super) fn confirmed(&self, batch: &Batch) -> u64 {
        let last = lock(&self.0).get(&(batch.book.id, batch.shard, batch.writer)).copied();
        last.filter(|last| last.time.elapsed() < REMEMBERED).map_or(0, |last| last.number)
    }

    /// A book that only lists callers has no usage to lose.
    pub(super) fn confirm(&self, batch: &Batch, number: u64) {
        if batch.book.life.is_none() && number > self.confirmed(batch) {
            let confirmed = Confirmed { book: batch.book, number, time: Instant::now() };
            lock(&self.0).insert((batch.book.id, batch.shard, batch.writer), confirmed);
        }
    }
}

/// Checks every shard now, since some may not be written to again. If this fails, their next write does the same.
pub(crate) async fn report_gaps(routes: &Routes, written: &Written) {
    let mut all: Vec<_> = lock(&written.0).clone().into_iter().collect();
    all.retain(|(_, last)| last.time.elapsed() < REMEMBERED);
    let check = |((_, shard, writer), Confirmed { book, number, .. })| async move {
        Shard::new(routes, book, shard).expect(book, writer, number).await
    };
    join_all(all.into_iter().map(check)).await;
}
