//! Writing what has changed, and rewriting the whole once the log is mostly out of date.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tokio::sync::oneshot;
use tower_quota_core::internal::{ORDERS, Saved};
use tower_quota_core::{Clock, MemoryStore, Micros, Record, Records, StoreError};

use crate::batch::{Batch, PIECES};
use crate::clock::EpochClock;
use crate::database::{Database, last_batch};
use crate::error::Cause;
use crate::lock;
use crate::records::{Lists, RESETS};

/// Leaves three quarters of a second for the disk.
const INTERVAL: Duration = Duration::from_millis(250);
/// About what a key takes in the file.
const KEY_BYTES: usize = 44;
/// The log may grow by this much beyond twice the size of the whole.
const SLACK: usize = 4 << 20;
/// While saves fail, a flood can leave any number of keys that have come and gone. Only this many are saved as gone.
const MAX_GONE: usize = 100_000;
/// The whole is written in transactions of about this size.
const CHUNK: usize = 2 << 20;

/// Asks for a save at once, and gets its result.
pub(crate) type Flush = oneshot::Sender<Result<(), StoreError>>;

/// The saving thread. It ends with a last save when the sender of `flushes` is dropped.
pub(crate) fn keep_saving(saver: &Mutex<Saver>, flushes: &Receiver<Flush>) {
    loop {
        let waiting = match flushes.recv_timeout(INTERVAL) {
            Ok(first) => [first].into_iter().chain(flushes.try_iter()).collect(),
            Err(RecvTimeoutError::Timeout) => Vec::new(),
            Err(RecvTimeoutError::Disconnected) => break,
        };
        let result = lock(saver).save(true);
        for flush in waiting {
            drop(flush.send(result.clone()));
        }
    }
    drop(lock(saver).save(false));
}

pub(crate) struct Saver {
    path: PathBuf,
    database: Arc<Mutex<Database>>,
    memory: MemoryStore,
    lists: Arc<Lists>,
    /// It saves records alone, since the spending is the server's.
    is_tool: bool,
    /// SQLite's `data_version` when the orders were last read.
    outside_version: Option<(u64, i64)>,
    clock: Arc<EpochClock>,
    /// Bytes in the log, and how many it had after its last rewrite.
    logged: usize,
    whole: usize,
    last_save: Instant,
    /// By rule, the keys of saves that have failed.
    unsaved: HashMap<String, Vec<u64>>,
    is_failing: bool,
    /// The skew of all that this process has in the log. Pieces can be added to that only while it stays the same.
    skew: Option<i64>,
}

impl Saver {
    pub(crate) fn new(
        database: Arc<Mutex<Database>>,
        memory: MemoryStore,
        lists: Arc<Lists>,
        is_tool: bool,
        clock: Arc<EpochClock>,
        logged: usize,
    ) -> Self {
        let path = lock(&database).path.clone();
        let (whole, last_save) = (memory.keys() * KEY_BYTES, Instant::now());
        Self {
            path,
            database,
            memory,
            lists,
            is_tool,
            outside_version: None,
            clock,
            logged,
            whole,
            last_save,
            unsaved: HashMap::new(),
            is_failing: false,
            skew: Some(0),
        }
    }

    /// Saves all changes. With `may_rewrite`, it also rewrites the log if most of that is out of date.
    pub(crate) fn save(&mut self, may_rewrite: bool) -> Result<(), StoreError> {
        let needs_rewrite = may_rewrite && !self.is_tool && self.logged > 2 * self.whole + SLACK;
        let result = self
            .ensure_own_file()
            .and_then(|()| self.take_in_orders())
            .and_then(|()| self.save_changes());
        // A disk with no room for a second copy is tried again once the log has doubled.
        if needs_rewrite && result.is_ok() && self.rewrite().is_err() {
            self.whole = self.logged;
        }
        match (&result, std::mem::replace(&mut self.is_failing, result.is_err())) {
            (Err(error), false) => tracing::error!(
                target: "tower_quota",
                file = ?self.path,
                cause = %error,
                "the store file cannot be saved; limits hold, but a restart would forget what is spent from now on"
            ),
            (Ok(()), true) => {
                tracing::info!(target: "tower_quota", file = ?self.path, "the store file is saved again")
            }
            _ => {}
        }
        self.report_metrics();
        result.map_err(|error| StoreError::new(format!("cannot save {:?}: {error}", self.path)))
    }

    pub(crate) fn report_metrics(&self) {
        #[cfg(feature = "metrics")]
        tower_quota_core::internal::telemetry::FILE_SAVED
            .declare(&[])
            .set(u8::from(!self.is_failing));
    }

    /// A file that has had to be made from nothing gets all that is in memory.
    fn ensure_own_file(&mut self) -> Result<(), Cause> {
        lock(&self.database).ensure_own_file()?;
        if lock(&self.database).lacks_state {
            let orders = self.lists.memory.orders().read(&[]);
            let orders: Vec<_> = orders.into_iter().map(|order| (ORDERS, order)).collect();
            self.append(Vec::new(), &orders)?;
            self.rewrite()?;
            lock(&self.database).lacks_state = false;
        }
        Ok(())
    }

    /// Reads the file's orders and resets again, which new rules may be able to carry out.
    pub(crate) fn reread_orders(&mut self) -> Result<(), Cause> {
        self.outside_version = None;
        self.take_in_orders()
    }

    /// Takes in what the command has written.
    fn take_in_orders(&mut self) -> Result<(), Cause> {
        let version = Some(lock(&self.database).outside_version()?);
        if version == self.outside_version || lock(&self.database).lacks_state {
            return Ok(());
        }
        let orders = lock(&self.database).records(ORDERS)?;
        let resets = lock(&self.database).records(RESETS)?;
        let mut unsaved = lock(&self.lists.unsaved);
        let own =
            unsaved.iter().filter(|(list, _)| *list == ORDERS).map(|(_, order)| order.clone());
        self.lists.memory.orders().replace(orders.into_iter().chain(own).collect());
        for reset in resets {
            let done = (RESETS, Record { expires: Micros::ZERO, ..reset });
            if unsaved.contains(&done) {
                continue;
            }
            // A tool carries it out only for its own view, and leaves the record for the server.
            let is_carried_out = self.lists.carry_out(&done.1);
            if is_carried_out && !self.is_tool {
                unsaved.push(done);
            }
        }
        self.outside_version = version;
        Ok(())
    }

    fn save_changes(&mut self) -> Result<(), Cause> {
        self.last_save = Instant::now();
        let (mut batches, records) = (Vec::new(), lock(&self.lists.unsaved).clone());
        self.skew = self.skew.filter(|&skew| skew == self.clock.skew());
        let rules = if self.is_tool { Vec::new() } else { Saved::all(&self.memory) };
        for rule in rules {
            let (mut whole, mut pieces) = (self.batch(&rule), self.batch(&rule));
            pieces.rule += PIECES;
            let unsaved = self.unsaved.entry(rule.identity.clone()).or_default();
            let (mut kept, mut gone) = (Vec::new(), 0);
            rule.changes(unsaved, self.skew.is_some(), |key, state, is_piece| {
                gone += usize::from(state.is_empty());
                if gone <= MAX_GONE || !state.is_empty() {
                    let batch = if is_piece { &mut pieces } else { &mut whole };
                    batch.push(key, state);
                    kept.push(key);
                }
            });
            *unsaved = kept;
            batches.extend([whole, pieces]);
        }
        self.append(batches, &records)?;
        self.unsaved.clear();
        lock(&self.lists.unsaved).drain(..records.len());
        Ok(())
    }

    /// Appends every key, and then deletes all that came before. Changes are saved on time meanwhile.
    fn rewrite(&mut self) -> Result<(), Cause> {
        let (last, skew) = (last_batch(&lock(&self.database).connection)?, self.clock.skew());
        let (before, mut whole) = (self.logged, 0);
        for rule in Saved::all(&self.memory) {
            let (mut part, mut has_more) = (0, true);
            while has_more {
                let mut batch = self.batch(&rule);
                while has_more && batch.keys.len() < CHUNK {
                    has_more = rule.part(part, |key, state| batch.push(key, state));
                    part += 1;
                }
                whole += self.append(vec![batch], &[])?;
                self.save_if_due()?;
            }
        }
        while lock(&self.database).delete_some(last)? {
            // The ledger may be waiting for the lock.
            std::thread::sleep(Duration::from_millis(1));
            self.save_if_due()?;
        }
        (self.logged, self.whole, self.skew) = (self.logged - before, whole, Some(skew));
        Ok(())
    }

    fn save_if_due(&mut self) -> Result<(), Cause> {
        if self.last_save.elapsed() >= INTERVAL { self.save_changes() } else { Ok(()) }
    }

    fn batch(&self, rule: &Saved) -> Batch {
        Batch { rule: rule.identity.clone(), skew: self.clock.skew(), keys: Vec::new() }
    }

    /// Returns how many bytes that was.
    fn append(
        &mut self,
        mut batches: Vec<Batch>,
        records: &[(&str, Record)],
    ) -> Result<usize, Cause> {
        batches.retain(|batch| !batch.keys.is_empty());
        let bytes = batches.iter().map(|batch| batch.keys.len()).sum();
        if bytes > 0 || !records.is_empty() {
            lock(&self.database).append(&batches, records, self.clock.now().utc)?;
        }
        self.logged += bytes;
        Ok(bytes)
    }
}
