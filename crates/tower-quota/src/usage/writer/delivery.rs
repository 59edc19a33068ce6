//! The writer's thread. A batch is kept until the store confirms it, and sent again unchanged, so that the
//! store can tell a repeat.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant, SystemTime};

use tokio::time::timeout;
use tower_quota_core::internal::random;
use tower_quota_core::ledger::{Batch, SHARDS};
use tower_quota_core::{Micros, StoreError};

use super::upkeep::Upkeep;
use super::{Flush, PATIENCE, Shared};
use crate::lock;
use crate::usage::book::Book;
use crate::usage::pending::Rows;

/// Leaves most of a second for the store.
const INTERVAL: Duration = Duration::from_millis(300);
const RETRY: Duration = Duration::from_millis(50);

/// Gives batches the name of their writer and their numbers.
pub(in crate::usage) struct Numbering {
    writer: u64,
    next: u64,
}

impl Default for Numbering {
    fn default() -> Self {
        Self { writer: random(), next: 0 }
    }
}

impl Numbering {
    pub(in crate::usage) fn batch(&mut self, book: &Book, shard: u8, rows: Rows) -> Arc<Batch> {
        let now = SystemTime::now().duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        let number = self.next.max(Micros::from(now).0);
        self.next = number + rows.len() as u64 + 1;
        Arc::new(Batch { book: book.stored, shard, writer: self.writer, number, rows })
    }
}

struct Delivery<'a> {
    shared: &'a Arc<Shared>,
    numbering: Numbering,
    unconfirmed: Vec<Arc<Batch>>,
    upkeep: Upkeep,
    /// When the store last took all that it was given, or a batch that had failed before.
    progress: Instant,
    is_failing: bool,
}

pub(super) async fn run(shared: &Arc<Shared>) {
    let mut delivery = Delivery {
        shared,
        numbering: Numbering::default(),
        unconfirmed: Vec::new(),
        upkeep: Upkeep::default(),
        progress: Instant::now(),
        is_failing: false,
    };
    let mut waiting = Vec::<Flush>::new();
    while !shared.is_closed.load(Relaxed) {
        let started = Instant::now();
        waiting.extend(lock(&shared.flushes).iter_mut().flat_map(std::mem::take));
        delivery.upkeep.run(shared);
        let result = delivery.send_all().await;
        delivery.report(&result);
        let is_answered = |flush: &mut Flush| {
            let is_stalled = delivery.progress.elapsed() >= PATIENCE;
            result.is_ok()
                || flush.patience.is_zero()
                || is_stalled && flush.asked.elapsed() >= flush.patience
        };
        waiting.extract_if(.., is_answered).for_each(|flush| (flush.answer)(result.clone()));
        let pause =
            if waiting.is_empty() { INTERVAL.saturating_sub(started.elapsed()) } else { RETRY };
        drop(timeout(pause, shared.wake.notified()).await);
    }
}

impl Delivery<'_> {
    /// Succeeds if the store has all that was pending at the start.
    async fn send_all(&mut self) -> Result<(), StoreError> {
        // A shard whose last batch fails again is held up, and the others go on.
        let failed = self.unconfirmed.len();
        let repeated = self.send().await;
        let has_progressed = self.unconfirmed.len() < failed;
        let held_up = std::mem::take(&mut self.unconfirmed);
        let Shared { pending, books, .. } = &**self.shared;
        let mut taken = Vec::new();
        // The first shard comes last, since it gets the rows about the others.
        for shard in
            (0..SHARDS).rev().filter(|&shard| held_up.iter().all(|batch| batch.shard != shard))
        {
            for (id, mut rows) in pending.take(shard) {
                let Some(book) = lock(books).get(&id).cloned() else { continue };
                for row in self.upkeep.rows_about(&book, &rows) {
                    match shard {
                        0 => rows.push((pending.count_as_sent(row), Vec::new())),
                        _ => _ = pending.add(id, row, 0, Vec::new),
                    }
                }
                taken.push(self.numbering.batch(&book, shard, rows));
            }
        }
        self.unconfirmed = taken;
        let sent = self.send().await;
        self.unconfirmed.extend(held_up);
        if has_progressed || self.unconfirmed.is_empty() {
            self.progress = Instant::now();
        }
        repeated.and(sent)
    }

    async fn send(&mut self) -> Result<(), StoreError> {
        if self.unconfirmed.is_empty() {
            return Ok(());
        }
        let mut results = self.shared.ledger.append(self.unconfirmed.clone()).await.into_iter();
        let mut outcome = Ok(());
        self.unconfirmed.retain(|batch| {
            match results.next().unwrap_or_else(|| Err(StoreError::new("no answer"))) {
                Ok(overflowed) => {
                    self.shared.pending.confirm(batch.shard, batch.rows.len());
                    if overflowed > 0
                        && let Some(book) = lock(&self.shared.books).get(&batch.book.id)
                    {
                        book.report_overflow(
                            overflowed,
                            book.zone.day(self.shared.clock.now().utc),
                        );
                    }
                    false
                }
                Err(error) => {
                    outcome = Err(error);
                    true
                }
            }
        });
        outcome
    }

    fn report(&mut self, result: &Result<(), StoreError>) {
        match (result, std::mem::replace(&mut self.is_failing, result.is_err())) {
            (Err(error), false) => {
                tracing::warn!(target: "tower_quota", cause = %error, "usage cannot be saved, so it waits in memory")
            }
            (Ok(()), true) => tracing::info!(target: "tower_quota", "usage is saved again"),
            _ => {}
        }
        self.shared.report_lost(0);
        crate::telemetry::usage_waiting(|| self.shared.pending.len());
    }
}
