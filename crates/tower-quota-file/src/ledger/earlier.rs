//! Where a file of release 0.2 has its usage: lists of callers among the records, and totals in the counters.

use std::collections::HashMap;

use rusqlite::params;
use tower_quota_core::internal::{Saved, rehashed};
use tower_quota_core::ledger::{Earlier, Stored};
use tower_quota_core::{
    Algorithm, Charge, Day, KeyHash, Limit, Micros, Record, Reply, Rule, Store,
};

use super::chunks::Chunks;
use super::read;
use crate::batch::Batch;
use crate::database::{Database, record};
use crate::error::Cause;
use crate::lock;
use crate::store::FileStore;

const LISTS: &str = "records WHERE list GLOB 'callers:*'";
/// A state with dates has at least this many bytes.
const DATED: usize = 21 * 8;

/// One rule's counters that have dates, each with its skew.
pub(crate) type Counters = HashMap<u64, (Box<[u8]>, i64)>;

/// Copies the counters that have dates, since this release saves a counter without them.
pub(crate) fn copy_counters(database: &mut Database) -> Result<(), Cause> {
    let secret = database.secret;
    let chunks = Chunks { connection: &database.connection, secret };
    if !has_lists(&chunks)? || chunks.has("ledger")? || chunks.has("batches_to_import")? {
        return Ok(());
    }
    let mut rules = Vec::new();
    each_counter(&chunks, "batches", "*:fixed-window:*", |batch, _, bytes| {
        if bytes.len() >= DATED && !rules.contains(&batch.rule) {
            rules.push(batch.rule.clone());
        }
    })?;
    database.write(|transaction| {
        for rule in rules {
            transaction.execute(
                "CREATE TABLE IF NOT EXISTS batches_to_import AS SELECT * FROM batches WHERE 0",
                [],
            )?;
            transaction.execute(
                "INSERT INTO batches_to_import SELECT * FROM batches WHERE rule = ?",
                [rule],
            )?;
        }
        Ok(())
    })
}

/// Only listed callers are imported, so a file with no list has nothing to import.
fn has_lists(chunks: &Chunks<'_>) -> rusqlite::Result<bool> {
    chunks.connection.prepare(&format!("SELECT 1 FROM {LISTS}"))?.exists([])
}

/// Removes the lists' records that had expired by `day`, and the copy with the last of them.
pub(super) fn expire(chunks: &Chunks<'_>, day: Day) -> Result<(), Cause> {
    let time = (u64::from(day.0) * Micros::DAY.0) as i64;
    if chunks.connection.execute(&format!("DELETE FROM {LISTS} AND expires < ?"), [time])? > 0
        && !has_lists(chunks)?
    {
        chunks.connection.execute("DROP TABLE IF EXISTS batches_to_import", [])?;
    }
    Ok(())
}

fn each_counter(
    chunks: &Chunks<'_>,
    table: &str,
    rules: &str,
    mut visit: impl FnMut(&Batch, u64, &[u8]),
) -> Result<(), Cause> {
    let query = format!("SELECT rule, skew, keys FROM {table} WHERE rule GLOB ? ORDER BY id");
    let mut query = chunks.connection.prepare(&query)?;
    let mut rows = query.query([rules])?;
    while let Some(row) = rows.next()? {
        let batch = Batch { rule: row.get(0)?, skew: row.get(1)?, keys: row.get(2)? };
        let visit = |key, bytes: &[u8]| {
            visit(&batch, key, bytes);
            Some(())
        };
        batch.each(visit).ok_or(Cause::Damaged)?;
    }
    Ok(())
}

impl Earlier for FileStore {
    fn source(&self) -> u32 {
        self.0.memory.open(&[]).hash(&[]).0[0] as u32
    }

    fn records(&self, list: &str, prefix: &[u8]) -> Reply<Vec<Record>> {
        let (list, prefix) = (list.to_owned(), prefix.to_owned());
        self.run(move |file| {
            read(file, |chunks| {
                let query =
                    "SELECT id, value, expires FROM records WHERE list = ? AND id BETWEEN ? AND ?";
                let range = params![list, prefix, [&prefix[..], &[0xff; 65]].concat()];
                Ok(chunks
                    .connection
                    .prepare(query)?
                    .query_map(range, record)?
                    .collect::<Result<_, _>>()?)
            })
        })
    }

    fn counters(&self, rule: &Rule, keys: Vec<(KeyHash, Limit)>) -> Reply<Vec<[Stored; 2]>> {
        let (rule, identity) = (rule.clone(), rule.identity_under(Algorithm::FixedWindow));
        self.run(move |file| {
            let mut copies = lock(&file.earlier);
            if keys.is_empty() {
                copies.remove(&identity);
                return Ok(Vec::new());
            }
            if rule.keeps_previous && !copies.contains_key(&identity) {
                let counters = read(file, |chunks| read_counters(chunks, &identity))?;
                copies.insert(identity.clone(), counters);
            }
            if let Some(unread) = &file.unread {
                unread.read(&identity, None)?;
            }
            let table =
                Saved::all(&file.memory).into_iter().find(|table| table.identity == identity);
            let (hasher, skew) = (file.memory.open(&[]), file.clock.skew());
            let find = |&(key, limit): &(KeyHash, Limit)| {
                let key = if rule.local { rehashed(key, &*hasher) } else { key };
                let key = Saved::key(&Charge::new(0, key, limit, 0));
                let (copy, copy_skew) = copies
                    .get(&identity)
                    .and_then(|copy| copy.get(&key))
                    .cloned()
                    .unwrap_or_default();
                let current = table.as_ref().and_then(|table| table.read(key)).unwrap_or_default();
                [Stored::Words(copy.into(), copy_skew), Stored::Words(current, skew)]
            };
            Ok(keys.iter().map(find).collect())
        })
    }
}

fn read_counters(chunks: &Chunks<'_>, identity: &str) -> Result<Counters, Cause> {
    // A tool can come before any server has made the copy.
    let table = if chunks.has("batches_to_import")? { "batches_to_import" } else { "batches" };
    let mut counters = HashMap::new();
    each_counter(chunks, table, identity, |batch, key, bytes| {
        if bytes.len() >= DATED {
            counters.insert(key, (bytes.into(), batch.skew));
        } else {
            counters.remove(&key);
        }
    })?;
    Ok(counters)
}
