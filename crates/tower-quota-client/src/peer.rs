//! The state of each origin and credential, and the queues in front of it.

use std::collections::HashMap;
use std::sync::atomic::AtomicU32;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use tokio::sync::{Mutex as AsyncMutex, Notify};
use tower_quota_core::Micros;

use crate::call::Waits;
use crate::pace::State;

const MAX_PEERS: usize = 4096;

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[derive(Debug, Default)]
pub(crate) struct Peer {
    pub(crate) state: Mutex<State>,
    /// Signalled whenever a request comes back.
    pub(crate) changed: Notify,
    pub(crate) waits: Mutex<Waits>,
    /// Counted in a peer that stands for a whole origin.
    pub(crate) refused_newcomers: AtomicU32,
    /// Only the first in each lane watches the state, so turns are fair and a wake-up is cheap.
    lanes: Mutex<HashMap<u64, Weak<AsyncMutex<()>>>>,
}

impl Peer {
    pub(crate) fn lane(&self, key: u64) -> Arc<AsyncMutex<()>> {
        let mut lanes = lock(&self.lanes);
        if let Some(lane) = lanes.get(&key).and_then(Weak::upgrade) {
            return lane;
        }
        if lanes.len() == lanes.capacity() {
            lanes.retain(|_, lane| lane.strong_count() > 0);
        }
        let lane = Arc::default();
        lanes.insert(key, Arc::downgrade(&lane));
        lane
    }
}

/// By a randomly keyed hash, so that no credential is kept.
#[derive(Debug, Default)]
pub(crate) struct Peers(Mutex<HashMap<u64, (Arc<Peer>, Micros)>>);

impl Peers {
    pub(crate) fn get(&self, key: u64, now: Micros) -> Arc<Peer> {
        let mut peers = lock(&self.0);
        if peers.len() >= MAX_PEERS && !peers.contains_key(&key) {
            // The half that was used longest ago goes, unless a request is still at it.
            let mut times: Vec<_> = peers.values().map(|&(_, used)| used).collect();
            let (_, &mut middle, _) = times.select_nth_unstable(MAX_PEERS / 2);
            peers.retain(|_, (peer, used)| *used > middle || Arc::strong_count(peer) > 1);
        }
        let (peer, used) = peers.entry(key).or_default();
        *used = now;
        Arc::clone(peer)
    }

    pub(crate) fn len(&self) -> usize {
        lock(&self.0).len()
    }
}
