//! Something for each key that requests wait on, which lasts only while one of them has it.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};

use tower_quota_core::KeyHash;

use crate::lock;
use crate::policies::ActivePolicy;

/// Those who wait for a lock get it in order.
pub(super) type KeyLock = tokio::sync::Mutex<()>;

#[derive(Default)]
pub(super) struct PerKey<T>(Mutex<HashMap<(u64, KeyHash), Weak<T>>>);

impl<T: Default> PerKey<T> {
    pub(super) fn get_or_add(&self, policy: &ActivePolicy, key: KeyHash) -> Arc<T> {
        let mut all = lock(&self.0);
        if all.len() == all.capacity() {
            all.retain(|_, value| value.strong_count() > 0);
            let live = all.len();
            all.reserve(live);
        }
        let place = all.entry((policy.id, key)).or_default();
        let found = place.upgrade().unwrap_or_default();
        *place = Arc::downgrade(&found);
        found
    }

    pub(super) fn get(&self, policy: &ActivePolicy, key: KeyHash) -> Option<Arc<T>> {
        lock(&self.0).get(&(policy.id, key))?.upgrade()
    }
}
