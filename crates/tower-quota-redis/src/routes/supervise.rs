//! Keeping the routes fresh while they are in use: connecting, following failovers and replacing failed nodes.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::{Instant, sleep, timeout};

use super::{Routes, Table};
use crate::config::Topology;
use crate::discover::{Discovery, Layout, Primary};
use crate::health::Failure;
use crate::lock;
use crate::node::Node;
use crate::probe::Lost;

const CHECK_WHILE_UP: Duration = Duration::from_secs(1);
const CHECK_WHILE_DOWN: Duration = Duration::from_millis(250);
/// Some services bill each command, so after about a minute with no use, none is sent until there is some.
const IDLE_AFTER: Duration = Duration::from_secs(58);

impl Routes {
    /// Keeps the routes from going idle, or wakes them.
    pub(crate) fn note_use(&self) {
        if lock(&self.last_use).replace(Instant::now()).is_none() {
            self.is_needed.notify_one();
        }
    }

    /// Brings the next check of the nodes forward.
    pub(crate) fn check_soon(&self) {
        self.stale.notify_one();
    }

    /// Whether the routes are idle, or are about to be.
    pub(crate) fn is_unused(&self) -> bool {
        lock(&self.last_use).is_none_or(|time| time.elapsed() >= IDLE_AFTER)
    }

    /// Runs for as long as it is polled.
    pub(crate) async fn supervise(&self) {
        let (mut discovery, mut layout) = (Discovery::new(&self.config), Layout::new());
        loop {
            // While no sentinel answers, the primary that they last named is still the best guess.
            let found = discovery.layout(&self.config, self.is_cluster.load(Relaxed)).await;
            let discovery_failure = match found {
                Ok(found) => {
                    layout = found;
                    None
                }
                Err(failure) => Some(failure),
            };
            let (table, mut failure) = self.connect(&layout).await;
            if layout.is_empty() {
                failure = discovery_failure;
            }
            // A call that has failed on a node since it was checked has said so already.
            if table.iter().all(|(_, node)| node.is_usable()) {
                self.report(failure.as_ref());
            }
            self.table.send_replace(table);
            self.has_started.store(true, Relaxed);
            lock(&self.spare).clear();
            if failure.is_some() {
                discovery.try_next_node();
            }
            sleep(CHECK_WHILE_DOWN).await;
            if failure.is_none() {
                let _ = timeout(CHECK_WHILE_UP - CHECK_WHILE_DOWN, self.stale.notified()).await;
            }
            self.idle_if_unused(failure.is_none()).await;
        }
    }

    /// The connections stay open, but the next call waits until they have been checked: the server may have
    /// closed them meanwhile, or restarted.
    async fn idle_if_unused(&self, is_up: bool) {
        if lock(&self.last_use).take_if(|time| time.elapsed() >= IDLE_AFTER).is_none() {
            return;
        }
        let needs_discovery =
            self.config.topology != Topology::Standalone || self.is_cluster.load(Relaxed);
        self.is_connecting.store(needs_discovery || !is_up, Relaxed);
        self.has_started.store(false, Relaxed);
        // Nobody is told of this change, since those who wait take any for the end of an attempt.
        self.table.send_if_modified(|table| {
            lock(&self.spare).extend(table.drain(..).map(|(_, node)| node));
            false
        });
        while lock(&self.last_use).is_none() {
            self.is_needed.notified().await;
        }
    }

    async fn connect(&self, layout: &Layout) -> (Table, Option<Failure>) {
        let mut primaries: Vec<&Primary> = Vec::new();
        for primary in layout {
            if primaries.iter().all(|known| known.info.addr() != primary.info.addr()) {
                primaries.push(primary);
            }
        }
        let checked =
            join_all(primaries.into_iter().map(|primary| self.check(primary, layout))).await;
        let route = |Primary { slots, info, .. }: &Primary| {
            let node = checked.iter().flatten().find(|node| node.address == *info.addr())?;
            Some((slots.clone(), Arc::clone(node)))
        };
        (layout.iter().filter_map(route).collect(), checked.into_iter().find_map(Result::err))
    }

    async fn check(
        &self,
        Primary { slots, info, hostname }: &Primary,
        layout: &Layout,
    ) -> Result<Arc<Node>, Failure> {
        let (Self { probes, config, .. }, health) = (self, self.health.as_deref());
        let mut checked = None;
        if let Some(node) = self.known(info).filter(|node| node.is_usable()) {
            // An idle connection that the server has closed is no outage, if a new one works.
            checked = probes
                .check(&node, false, slots, config, health)
                .await
                .ok()
                .map(|loss| (node, loss));
        }
        let (node, loss) = match checked {
            Some(checked) => checked,
            None => {
                self.is_connecting.store(true, Relaxed);
                let node = Node::connect(info, hostname.as_deref(), config).await?;
                let loss = probes.check(&node, true, slots, config, health).await?;
                (Arc::new(node), loss)
            }
        };
        // The ledger's connections leave that to the main ones.
        if let Some(last_intact) = loss.filter(|_| health.is_some()) {
            let own = layout.iter().filter(|primary| primary.info.addr() == info.addr());
            self.losses.add(Lost {
                slots: own.map(|primary| primary.slots.clone()).collect(),
                last_intact,
            });
        }
        Ok(node)
    }
}
