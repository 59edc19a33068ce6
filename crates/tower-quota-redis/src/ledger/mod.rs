//! The ledger in Redis: see `ledger.lua`.
//!
//! It has a thread and connections of its own, so that an export holds up no decision, and so that it
//! still works while the app's runtime shuts down.

mod gaps;
mod shard;

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures_util::future::{TryFutureExt, join_all, try_join_all};
use tokio::runtime::{Builder, Handle};
use tokio::sync::oneshot;
use tower_quota_core::ledger::{Batch, Book, Earlier, Ledger, Only, Row, SHARDS, Stored};
use tower_quota_core::{
    Answer, Charge, Day, KeyHash, Limit, Micros, Record, Reply, Rule, StoreError,
};

pub(crate) use self::gaps::{Written, report_gaps};
use self::shard::Shard;
use crate::keys::{self, NamedRule, Target};
use crate::link::Link;
use crate::records;
use crate::routes::Routes;
use crate::script::Invocation;
use crate::sets::Sets;
use crate::store::unavailable;

pub(crate) struct RedisLedger {
    routes: Arc<Routes>,
    written: Arc<Written>,
    /// Started on first use. The thread ends when the sender is dropped.
    thread: OnceLock<Option<(Handle, oneshot::Sender<()>)>>,
}

impl RedisLedger {
    pub(crate) fn new(link: &Link) -> Self {
        let mut config = link.config.clone();
        // No request waits for these calls, and an exit must not wait for long.
        config.timeout = config.patience().min(Duration::from_secs(2));
        let routes = Routes::new(config, None, Arc::clone(&link.is_cluster));
        Self {
            routes: Arc::new(routes),
            written: Arc::clone(&link.written),
            thread: OnceLock::new(),
        }
    }

    fn start(&self) -> Option<(Handle, oneshot::Sender<()>)> {
        let runtime = Builder::new_current_thread().enable_all().build().ok()?;
        let (handle, routes) = (runtime.handle().clone(), Arc::clone(&self.routes));
        let (sender, dropped) = oneshot::channel();
        runtime.spawn(async move { routes.supervise().await });
        let thread = std::thread::Builder::new().name("tower-quota-ledger".to_owned());
        thread.spawn(move || drop(runtime.block_on(dropped))).ok()?;
        Some((handle, sender))
    }

    fn run<T: Send + 'static, F>(&self, work: impl FnOnce(Arc<Routes>) -> F) -> Reply<T>
    where
        F: Future<Output = Result<T, StoreError>> + Send + 'static,
    {
        let Some((runtime, _)) = self.thread.get_or_init(|| self.start()) else {
            return Answer::Ready(Err(StoreError::new("the ledger's thread cannot start")));
        };
        let (routes, work) = (Arc::clone(&self.routes), work(Arc::clone(&self.routes)));
        let task = runtime.spawn(async move {
            routes.note_use();
            work.await
        });
        Answer::Pending(Box::pin(async { task.await.unwrap_or_else(|_| Err(unavailable())) }))
    }
}

impl Ledger for RedisLedger {
    fn append(&self, batches: Vec<Arc<Batch>>) -> Answer<Vec<Result<usize, StoreError>>> {
        let append = |batch: Arc<Batch>| {
            let written = Arc::clone(&self.written);
            self.run(async move |to| {
                Shard::new(&to, batch.book, batch.shard).append(&batch, &written).await
            })
        };
        let replies = batches.into_iter().map(append).map(Answer::into_future);
        Answer::Pending(Box::pin(join_all(replies)))
    }

    fn notes(&self, book: Book, shard: u8, key: Option<KeyHash>) -> Reply<Vec<(KeyHash, Vec<u8>)>> {
        self.run(async move |routes| Shard::new(&routes, book, shard).notes(key).await)
    }

    fn rows(&self, book: Book, shard: u8, only: Option<Only>, days: Range<Day>) -> Reply<Vec<Row>> {
        self.run(async move |routes| Shard::new(&routes, book, shard).rows(only, days).await)
    }

    fn expire(&self, book: Book, shard: u8, day: Day) -> Reply<()> {
        self.run(async move |routes| Shard::new(&routes, book, shard).expire(day).await)
    }

    fn gaps(&self, book: Book) -> Reply<Vec<Range<Micros>>> {
        self.run(async move |routes| {
            let gaps = (0..SHARDS).map(|shard| Shard::new(&routes, book, shard).gaps());
            Ok(try_join_all(gaps).await?.concat())
        })
    }

    fn earlier(&self) -> Option<&dyn Earlier> {
        Some(self)
    }
}

impl Earlier for RedisLedger {
    fn records(&self, list: &str, prefix: &[u8]) -> Reply<Vec<Record>> {
        let (tag, prefix) = (list.to_owned(), prefix.to_owned());
        self.run(async move |routes| records::read(&Sets { routes: &routes, tag }, &prefix).await)
    }

    fn counters(&self, rule: &Rule, keys: Vec<(KeyHash, Limit)>) -> Reply<Vec<[Stored; 2]>> {
        let policy = Arc::new(NamedRule::new(rule));
        self.run(async move |routes| {
            let read = async |keys: &[(KeyHash, Limit)]| {
                let mut call = Invocation { script: None, command: redis::cmd("MGET") };
                for &(key, limit) in keys {
                    let target =
                        Target { policy: policy.clone(), charge: Charge::new(0, key, limit, 0) };
                    for suffix in [":import", ""] {
                        call.command.arg(&target.name(&routes.config.prefix, suffix)[..]);
                    }
                }
                routes.run::<Vec<(Vec<u8>, Vec<u8>)>>(keys::hash_slot(keys[0].0), &call).await
            };
            let at_once = || if routes.is_cluster.load(Relaxed) { 1 } else { 250 };
            let read_all = || try_join_all(keys.chunks(at_once()).map(&read));
            // The first try can be what shows that the server is a cluster.
            let values = read_all().or_else(|_| read_all()).await?.concat();
            Ok(values.into_iter().map(|(copy, now)| [copy, now].map(Stored::Doubles)).collect())
        })
    }
}
