//! Getting a call to the node that serves its slot.

mod supervise;

use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use redis::{ConnectionInfo, FromRedisValue};
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep};
use tower_quota_core::StoreError;

use crate::config::RedisConfig;
use crate::health::{Failure, Health};
use crate::lock;
use crate::node::{Node, host_or, sibling, unless_stalled};
use crate::probe::{Losses, Probes};
use crate::script::Invocation;
use crate::store::{out_of_memory, unavailable};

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
    /// The first attempt to connect has ended, one way or the other. Going idle clears this.
    has_started: AtomicBool,
    /// That attempt has to open connections, and does not only try those that it has.
    is_connecting: AtomicBool,
    /// Nodes that the table does not have: those that redirects have named, and all while the routes are idle.
    spare: Mutex<Vec<Arc<Node>>>,
    probes: Probes,
    pub(crate) losses: Losses,
    /// Has the nodes checked sooner.
    stale: Notify,
    /// `None` while the routes are idle.
    last_use: Mutex<Option<Instant>>,
    /// Wakes idle routes.
    is_needed: Notify,
}

impl Routes {
    pub(crate) fn new(
        config: RedisConfig,
        health: Option<Arc<Health>>,
        is_cluster: Arc<AtomicBool>,
    ) -> Self {
        Self {
            config,
            health,
            is_cluster,
            table: watch::Sender::default(),
            has_started: false.into(),
            is_connecting: true.into(),
            spare: Mutex::default(),
            probes: Probes::default(),
            losses: Losses::default(),
            stale: Notify::new(),
            last_use: Mutex::new(Some(Instant::now())),
            is_needed: Notify::new(),
        }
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
            // Some servers and proxies give this one the plain code `ERR`.
            let spans_slots =
                error.to_string().contains("CROSSSLOT") || error.code() == Some("CROSSSLOT");
            if target.is_none() && !spans_slots && error.code() != Some("TRYAGAIN") {
                return Err(self.fail(&current, &error.into()));
            }
            self.is_cluster.store(true, Relaxed);
            self.stale.notify_one();
            if spans_slots {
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

    /// Only the first connection is waited for, and the first after idling. Later ones are made in the background, and
    /// calls fail meanwhile.
    async fn first_connection(&self, slot: u16) -> Option<Arc<Node>> {
        let mut table = self.table.subscribe();
        if !self.has_started.load(Relaxed) {
            self.note_use();
            let (timeout, rest) =
                (self.config.timeout, self.config.time_to_connect() - self.config.timeout);
            let has_answer = unless_stalled(timeout, || 0, table.changed()).await.is_some()
                || self.is_connecting.load(Relaxed)
                    && unless_stalled(rest, || 0, table.changed()).await.is_some();
            if !has_answer && !self.has_started.swap(true, Relaxed) {
                self.report(Some(&Failure::timeout()));
            }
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
        lock(&self.spare).push(Arc::clone(&node));
        Some(node)
    }

    fn known(&self, info: &ConnectionInfo) -> Option<Arc<Node>> {
        let (table, spare) = (self.table.borrow(), lock(&self.spare));
        let mut nodes = table.iter().map(|(_, node)| node).chain(&*spare);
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
}
