//! Usage by caller and day, kept apart from the counters so that only age removes it.
//!
//! A store only adds numbers up and keeps each caller's latest note. The limiter gives both their meaning.

use std::ops::Range;
use std::sync::Arc;

use crate::answer::{Answer, Reply, StoreError};
use crate::calendar::Day;
use crate::key::KeyHash;
use crate::limit::Limit;
use crate::orders::Record;
use crate::rule::Rule;
use crate::time::Micros;

/// A book is written and read in this many parts, each with a share of the callers.
pub const SHARDS: u8 = 64;
/// The most new callers that a shard takes in a day, which makes 2,097,152 for a book.
pub const NEW_CALLERS: usize = 32_768;
/// The key whose rows take the amounts of further new callers.
pub const OVERFLOW: KeyHash = KeyHash([0, 0]);

/// One policy's part of a ledger.
#[derive(Clone, Copy, Debug)]
pub struct Book {
    /// Unique in the ledger.
    pub id: u64,
    /// Makes a caller's next note from the one that is kept and the one that has come.
    pub merge: fn(&[u8], &[u8]) -> Vec<u8>,
    /// Set only for a book that holds no usage: a store may drop a shard this many days after it was last written.
    pub life: Option<u32>,
}

/// One number about one caller on one day.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Row {
    /// Whose it is.
    pub key: KeyHash,
    /// In the policy's time zone.
    pub day: Day,
    /// Amounts in columns 0 and 1 add up. Any other column keeps its largest, so it is safe to write twice.
    pub column: u32,
    /// A store may round one above 2^53.
    pub amount: u64,
}

impl Row {
    /// What a column holds once `more` has been written to it.
    #[inline]
    pub fn combine(column: u32, held: u64, more: u64) -> u64 {
        if column < 2 { held.saturating_add(more) } else { held.max(more) }
    }
}

/// Which rows to read, of a shard's many.
#[derive(Clone, Debug)]
pub struct Only {
    /// Those of this key.
    pub key: KeyHash,
    /// It has none in other columns.
    pub columns: Vec<u32>,
}

/// Rows for one shard.
#[derive(Debug)]
pub struct Batch {
    /// Whose they are.
    pub book: Book,
    /// Below [`SHARDS`].
    pub shard: u8,
    /// Who has made the batch.
    pub writer: u64,
    /// Close to the microseconds of UTC. It exceeds the number of the writer's last batch by more than that batch's rows.
    pub number: u64,
    /// Each with a note of its caller. A row with an empty note is no caller's, and is always taken.
    pub rows: Vec<(Row, Vec<u8>)>,
}

/// A store's ledger. Its replies may be awaited on any runtime.
pub trait Ledger: Send + Sync + 'static {
    /// Writes each batch, and says how many of its rows have gone to [`OVERFLOW`]. A batch that fails is
    /// given again before any later one for its shard, and must count only once.
    fn append(&self, batches: Vec<Arc<Batch>>) -> Answer<Vec<Result<usize, StoreError>>>;

    /// The note of each caller in a shard, or of the one with `key`.
    fn notes(&self, book: Book, shard: u8, key: Option<KeyHash>) -> Reply<Vec<(KeyHash, Vec<u8>)>>;

    /// A shard's rows on these days, each once and in any order.
    fn rows(&self, book: Book, shard: u8, only: Option<Only>, days: Range<Day>) -> Reply<Vec<Row>>;

    /// Removes the rows from before `day`, and the notes of the callers who then have none.
    fn expire(&self, book: Book, shard: u8, day: Day) -> Reply<()>;

    /// The spans of UTC from which the store has lost usage that it had confirmed. One that starts at 0
    /// goes back to the book's beginning.
    fn gaps(&self, _: Book) -> Reply<Vec<Range<Micros>>> {
        Answer::Ready(Ok(Vec::new()))
    }

    /// What release 0.2 has left in this store, if it can have used it.
    #[doc(hidden)]
    fn earlier(&self) -> Option<&dyn Earlier> {
        None
    }
}

/// The bytes in which release 0.2 kept usage, for the limiter to import.
#[doc(hidden)]
pub trait Earlier: Send + Sync {
    /// Tells the counters in one instance's store from another's.
    fn source(&self) -> u32 {
        0
    }

    /// The records of a list whose ids start with `prefix`.
    fn records(&self, list: &str, prefix: &[u8]) -> Reply<Vec<Record>>;

    /// For each key's fixed window: the copy that was made before this release first changed it, and the
    /// counter as it is now. A call with no keys says that the import is over.
    fn counters(&self, rule: &Rule, keys: Vec<(KeyHash, Limit)>) -> Reply<Vec<[Stored; 2]>>;
}

/// A counter's bytes, which are empty if there is none.
#[derive(Debug)]
#[doc(hidden)]
pub enum Stored {
    /// The value of a Redis key.
    Doubles(Vec<u8>),
    /// A [`State`](crate::State), and the microseconds that make its times UTC.
    Words(Vec<u8>, i64),
}
