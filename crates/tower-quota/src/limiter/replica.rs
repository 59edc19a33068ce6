//! A handle to a snapshot for each thread.
//!
//! Every request clones a snapshot and its policies' accounts. Were they the same ones for all,
//! cores would spend as long passing the reference counts around as deciding.

use std::ops::Deref;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use tower_quota_core::Account;

use super::snapshot::Snapshot;

/// More threads than this share them.
const REPLICAS: usize = 64;

#[derive(Debug)]
pub(super) struct Replica {
    snapshot: Arc<Snapshot>,
    /// By position.
    pub(super) accounts: Box<[Account]>,
}

impl Deref for Replica {
    type Target = Snapshot;

    #[inline]
    fn deref(&self) -> &Snapshot {
        &self.snapshot
    }
}

pub(super) struct Replicas {
    snapshot: Arc<Snapshot>,
    made: [OnceLock<Arc<Replica>>; REPLICAS],
}

impl Replicas {
    pub(super) fn new(snapshot: Snapshot) -> Self {
        Self { snapshot: Arc::new(snapshot), made: [const { OnceLock::new() }; REPLICAS] }
    }

    #[inline]
    pub(super) fn of_this_thread(&self) -> Arc<Replica> {
        static THREADS: AtomicUsize = AtomicUsize::new(0);
        thread_local! {
            static NUMBER: usize = THREADS.fetch_add(1, Relaxed);
        }
        let make = || {
            let accounts = self.snapshot.policies.iter().map(|policy| policy.account.replica());
            Arc::new(Replica { accounts: accounts.collect(), snapshot: Arc::clone(&self.snapshot) })
        };
        Arc::clone(self.made[NUMBER.with(|&number| number) % REPLICAS].get_or_init(make))
    }
}
