//! The ledger in Redis: see `ledger.lua`.
//!
//! It has a thread and connections of its own, so that an export holds up no decision, and so that it
//! still works while the app's runtime shuts down.

mod shard;

use std::fmt;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures_util::future::{join_all, try_join_all};
use tokio::runtime::{Builder, Handle};
use tokio::sync::oneshot;
use tower_quota_core::ledger::{Batch, Book, Earlier, Ledger, Only, Row, Stored};
use tower_quota_core::{Answer, Charge, Day, KeyHash, Limit, Record, Reply, Rule, StoreError};

use self::shard::{Shard, call};
use crate::config::{RedisConfig, Topology};
use crate::keys::{self, NamedRule, Target};
use crate::records::List;
use crate::routes::Routes;
use crate::store::unavailable;

pub(crate) struct RedisLedger {
    server: Arc<Server>,
    /// Started on first use. The thread ends when the sender is dropped.
    thread: OnceLock<Option<(Handle, oneshot::Sender<()>)>>,
}

struct Server {
    routes: Routes,
    prefix: String,
    is_cluster: Arc<AtomicBool>,
}

impl RedisLedger {
    pub(crate) fn new(config: &RedisConfig) -> Self {
        // No request waits for these calls, and an exit must not wait for long.
        let timeout = config.patience().min(Duration::from_secs(2));
        let is_cluster = Arc::new(AtomicBool::new(config.topology == Topology::Cluster));
        let mut own = config.clone();
        own.timeout = timeout;
        let routes = Routes::new(own, None, Arc::clone(&is_cluster));
        let server = Arc::new(Server { routes, prefix: config.prefix.clone(), is_cluster });
        Self { server, thread: OnceLock::new() }
    }

    fn start(&self) -> Option<(Handle, oneshot::Sender<()>)> {
        let runtime = Builder::new_current_thread().enable_all().build().ok()?;
        let (handle, server) = (runtime.handle().clone(), Arc::clone(&self.server));
        let (sender, dropped) = oneshot::channel();
        runtime.spawn(async move { server.routes.supervise().await });
        let thread = std::thread::Builder::new().name("tower-quota-ledger".to_owned());
        thread.spawn(move || drop(runtime.block_on(dropped))).ok()?;
        Some((handle, sender))
    }

    fn run<T: Send + 'static, F>(&self, work: impl FnOnce(Arc<Server>) -> F) -> Reply<T>
    where
        F: Future<Output = Result<T, StoreError>> + Send + 'static,
    {
        let Some((runtime, _)) = self.thread.get_or_init(|| self.start()) else {
            return Answer::Ready(Err(StoreError::new("the ledger's thread cannot start")));
        };
        let task = runtime.spawn(work(Arc::clone(&self.server)));
        Answer::Pending(Box::pin(async { task.await.unwrap_or_else(|_| Err(unavailable())) }))
    }
}

impl Ledger for RedisLedger {
    fn append(&self, batches: Vec<Arc<Batch>>) -> Answer<Vec<Result<usize, StoreError>>> {
        let append = |batch: Arc<Batch>| {
            self.run(async move |server| {
                Shard::new(server, &batch.book, batch.shard).append(&batch).await
            })
        };
        let replies = batches.into_iter().map(append).map(Answer::into_future);
        Answer::Pending(Box::pin(join_all(replies)))
    }

    fn notes(
        &self,
        book: &Book,
        shard: u8,
        key: Option<KeyHash>,
    ) -> Reply<Vec<(KeyHash, Vec<u8>)>> {
        self.run(|server| Shard::new(server, book, shard).notes(key))
    }

    fn rows(
        &self,
        book: &Book,
        shard: u8,
        only: Option<Only>,
        days: Range<Day>,
    ) -> Reply<Vec<Row>> {
        self.run(|server| Shard::new(server, book, shard).rows(only, days))
    }

    fn expire(&self, book: &Book, shard: u8, day: Day) -> Reply<()> {
        self.run(|server| Shard::new(server, book, shard).expire(day))
    }

    fn earlier(&self) -> Option<&dyn Earlier> {
        Some(self)
    }
}

impl Earlier for RedisLedger {
    fn source(&self) -> u32 {
        0
    }

    fn records(&self, list: &str, prefix: &[u8]) -> Reply<Vec<Record>> {
        let (name, start) = (list.to_owned(), prefix.to_owned());
        self.run(async move |server| {
            List { routes: &server.routes, prefix: &server.prefix, name: &name }.read(&start).await
        })
    }

    fn counters(&self, rule: &Rule, keys: Vec<(KeyHash, Limit)>) -> Reply<Vec<[Stored; 2]>> {
        let policy = Arc::new(NamedRule::new(rule));
        self.run(async move |server| {
            let read = async |keys: &[(KeyHash, Limit)]| {
                let mut names = Vec::new();
                for (&(key, limit), suffix) in
                    keys.iter().flat_map(|key| [(key, ":import"), (key, "")])
                {
                    let (policy, mut name) = (Arc::clone(&policy), Vec::new());
                    let target = Target { policy, charge: Charge::new(0, key, limit, 0) };
                    target.write_name(&mut name, &server.prefix, suffix);
                    names.push(name);
                }
                call(&server, keys::hash_slot(keys[0].0), &names, vec!["values".into()]).await
            };
            let at_once = || if server.is_cluster.load(Relaxed) { 1 } else { 250 };
            // The first try can be what shows that the server is a cluster.
            let values = match try_join_all(keys.chunks(at_once()).map(&read)).await {
                Ok(values) => values,
                Err(_) => try_join_all(keys.chunks(at_once()).map(&read)).await?,
            };
            let mut values = values.into_iter().flatten().map(Stored::Doubles);
            Ok(std::iter::from_fn(|| Some([values.next()?, values.next()?])).collect())
        })
    }
}

impl fmt::Debug for RedisLedger {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedisLedger").finish_non_exhaustive()
    }
}
