//! Getting a call to the node that serves its slot, and keeping that knowledge fresh.

use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::join_all;
use redis::{ConnectionInfo, FromRedisValue};
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, timeout};
use tower_quota_core::StoreError;

use crate::config::RedisConfig;
use crate::discover::{Discovery, Layout, Primary};
use crate::health::{Failure, Health};
use crate::lock;
use crate::node::{Node, host_or, sibling, unless_stalled};
use crate::probe::Probes;
use crate::script::Invocation;
use crate::store::{out_of_memory, unavailable};

const CHECK_WHILE_UP: Duration = Duration::from_secs(1);
const CHECK_WHILE_DOWN: Duration = Duration::from_millis(250);
/// The pause before trying a slot again that is being moved.
const MIGRATION_PAUSE: Duration = Duration::from_millis(3);
/// Redirects that are followed however long they take.
const REDIRECTS: u32 = 3;

type Table = Vec<(RangeInclusive<u16>, Arc<Node>)>;

/// Why a call has no answer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Unanswered {
    /// There is no node for its slot just now, or the slot is half moved.
    NotRun,
    /// It did not run, because the server has turned out to be a cluster.
    SeveralSlots,
    /// The server has refused its first write.
    OutOfMemory,
    MayHaveRun,
}

impl From<Unanswered> for StoreError {
    fn from(why: Unanswered) -> Self {
        if why == Unanswered::OutOfMemory { out_of_memory() } else { unavailable() }
    }
}

pub(crate) struct Routes {
    pub(crate) config: RedisConfig,
    /// `None` for further connections to the same servers, whose failures would be told twice.
    health: Option<Arc<Health>>,
    pub(crate) is_cluster: Arc<AtomicBool>,
    table: watch::Sender<Table>,
    /// The first attempt to connect has ended, one way or the other.
    has_started: AtomicBool,
    /// Nodes that redirects have named, which the table may not have yet.
    redirected: Mutex<Vec<Arc<Node>>>,
    probes: Probes,
    stale: Notify,
}

impl Routes {
    pub(crate) fn new(
        config: RedisConfig,
        health: Option<Arc<Health>>,
        is_cluster: Arc<AtomicBool>,
    ) -> Self {
        let (table, has_started, redirected, probes, stale) = <_>::default();
        Self { config, health, is_cluster, table, has_started, redirected, probes, stale }
    }

    pub(crate) fn subscribe(&self) -> watch::Receiver<Table> {
        self.table.subscribe()
    }

    pub(crate) fn is_down(&self, slot: u16) -> bool {
        self.has_started.load(Relaxed) && self.node(slot.min(16383)).is_none()
    }

    /// Runs a command once, or not at all: it is sent again only where the server has said that it
    /// did not run.
    pub(crate) async fn run<T: FromRedisValue>(
        &self,
        slot: u16,
        invocation: &Invocation,
    ) -> Result<T, Unanswered> {
        let mut node = match self.node(slot) {
            Some(node) => Some(node),
            None => Box::pin(self.first_connection(slot)).await,
        };
        let (mut asking, mut redirects, mut deadline) = (false, 0, None);
        while let Some(current) = node {
            let error = match current.run(invocation, asking, self.config.timeout).await {
                Ok(Ok(answers)) => return Ok(answers),
                // Inside a script, older servers give this refusal no code of its own.
                Ok(Err(error)) if error.to_string().contains("used memory > 'maxmemory'") => {
                    return Err(Unanswered::OutOfMemory);
                }
                Ok(Err(error)) => error,
                Err(silence) => return Err(self.fail(&current, &silence)),
            };
            let target = error.redirect_node().and_then(|(address, _)| address.rsplit_once(':'));
            if target.is_none() && !matches!(error.code(), Some("TRYAGAIN" | "CROSSSLOT")) {
                return Err(self.fail(&current, &error.into()));
            }
            self.is_cluster.store(true, Relaxed);
            self.stale.notify_one();
            if error.code() == Some("CROSSSLOT") {
                return Err(Unanswered::SeveralSlots);
            }
            (asking, redirects) = (error.code() == Some("ASK"), redirects + 1);
            let deadline = *deadline.get_or_insert_with(|| Instant::now() + self.config.timeout);
            node = match target {
                _ if redirects > REDIRECTS && Instant::now() >= deadline => None,
                Some((host, port)) => {
                    Box::pin(self.redirect(host_or(host, &current.address), port)).await
                }
                None => {
                    Box::pin(sleep(MIGRATION_PAUSE)).await;
                    self.node(slot)
                }
            };
        }
        Err(Unanswered::NotRun)
    }

    fn node(&self, slot: u16) -> Option<Arc<Node>> {
        let table = self.table.borrow();
        let found = table.iter().find(|(slots, node)| slots.contains(&slot) && node.is_usable());
        found.map(|(_, node)| Arc::clone(node))
    }

    /// Only the first connection is waited for. Later ones are made in the background, and calls fail meanwhile.
    async fn first_connection(&self, slot: u16) -> Option<Arc<Node>> {
        let mut table = self.table.subscribe();
        if !self.has_started.load(Relaxed)
            && unless_stalled(self.config.timeout, || 0, table.changed()).await.is_none()
            && !self.has_started.swap(true, Relaxed)
        {
            self.report(Some(&Failure::timeout()));
        }
        self.node(slot)
    }

    async fn redirect(&self, host: &str, port: &str) -> Option<Arc<Node>> {
        let info = sibling(&self.config.seeds[0], host, port.parse().ok()?);
        if let Some(node) = self.known(&info) {
            return node.is_usable().then_some(node);
        }
        let node =
            unless_stalled(self.config.timeout, || 0, Node::connect(&info, None, &self.config))
                .await?;
        let node = Arc::new(node.ok()?);
        lock(&self.redirected).push(Arc::clone(&node));
        Some(node)
    }

    fn known(&self, info: &ConnectionInfo) -> Option<Arc<Node>> {
        let (table, redirected) = (self.table.borrow(), lock(&self.redirected));
        let mut nodes = table.iter().map(|(_, node)| node).chain(&*redirected);
        nodes.find(|node| node.address == *info.addr()).cloned()
    }

    fn report(&self, failure: Option<&Failure>) {
        if let Some(health) = &self.health {
            health.report(failure, &self.config);
        }
    }

    fn fail(&self, node: &Node, failure: &Failure) -> Unanswered {
        if node.fail() {
            self.report(Some(failure));
            self.stale.notify_one();
        }
        Unanswered::MayHaveRun
    }

    /// Connects, follows failovers and closes breakers, for as long as it is polled.
    pub(crate) async fn supervise(&self) {
        let (mut discovery, mut layout) = (Discovery::new(&self.config), Layout::new());
        loop {
            // While no sentinel answers, the primary that they last named is still the best guess.
            let found = discovery.layout(&self.config, self.is_cluster.load(Relaxed)).await;
            let found = found.map(|found| layout = found);
            let (table, mut failure) = self.connect(&layout).await;
            if layout.is_empty() {
                failure = found.err();
            }
            // A call that has failed on a node since it was checked has said so already.
            if table.iter().all(|(_, node)| node.is_usable()) {
                self.report(failure.as_ref());
            }
            self.table.send_replace(table);
            self.has_started.store(true, Relaxed);
            lock(&self.redirected).clear();
            if failure.is_some() {
                discovery.try_next_node();
            }
            sleep(CHECK_WHILE_DOWN).await;
            if failure.is_none() {
                let _ = timeout(CHECK_WHILE_UP - CHECK_WHILE_DOWN, self.stale.notified()).await;
            }
        }
    }

    async fn connect(&self, layout: &Layout) -> (Table, Option<Failure>) {
        let mut primaries: Vec<&Primary> = Vec::new();
        for primary in layout {
            if primaries.iter().all(|known| known.info.addr() != primary.info.addr()) {
                primaries.push(primary);
            }
        }
        let checked = join_all(primaries.into_iter().map(|primary| self.check(primary))).await;
        let route = |Primary { slots, info, .. }: &Primary| {
            let node = checked.iter().flatten().find(|node| node.address == *info.addr())?;
            Some((slots.clone(), Arc::clone(node)))
        };
        (layout.iter().filter_map(route).collect(), checked.into_iter().find_map(Result::err))
    }

    async fn check(
        &self,
        Primary { slots, info, hostname }: &Primary,
    ) -> Result<Arc<Node>, Failure> {
        let (Self { probes, config, .. }, health) = (self, self.health.as_deref());
        if let Some(node) = self.known(info).filter(|node| node.is_usable()) {
            // An idle connection that the server has closed is no outage, if a new one works.
            if probes.check(&node, false, slots, config, health).await.is_ok() {
                return Ok(node);
            }
        }
        let node = Node::connect(info, hostname.as_deref(), config).await?;
        probes.check(&node, true, slots, config, health).await?;
        Ok(Arc::new(node))
    }
}
