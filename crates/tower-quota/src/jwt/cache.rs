//! A bounded cache of the results of verifying tokens. It holds their hashes, never the tokens.

use std::collections::HashMap;
use std::sync::Mutex;

use crate::lock;

const SHARDS: usize = 16;

pub(super) struct Cache<T> {
    shards: [Mutex<Shard<T>>; SHARDS],
    /// The most entries in one half of a shard.
    half: usize,
}

/// When the newer half is full, the older one goes. An entry that is used moves to the newer.
struct Shard<T> {
    newer: HashMap<u128, T>,
    older: HashMap<u128, T>,
}

impl<T: Clone> Cache<T> {
    pub(super) fn new(capacity: usize) -> Self {
        let shard = |_| Mutex::new(Shard { newer: HashMap::new(), older: HashMap::new() });
        Self { shards: std::array::from_fn(shard), half: capacity / SHARDS / 2 }
    }

    pub(super) fn get(&self, hash: u128) -> Option<T> {
        let mut shard = lock(&self.shards[hash as usize % SHARDS]);
        if let Some(value) = shard.newer.get(&hash) {
            return Some(value.clone());
        }
        let value = shard.older.remove(&hash)?;
        shard.insert(hash, value.clone(), self.half);
        Some(value)
    }

    pub(super) fn insert(&self, hash: u128, value: T) {
        lock(&self.shards[hash as usize % SHARDS]).insert(hash, value, self.half);
    }
}

impl<T> Shard<T> {
    fn insert(&mut self, hash: u128, value: T, half: usize) {
        if self.newer.len() >= half {
            self.older = std::mem::take(&mut self.newer);
        }
        self.newer.insert(hash, value);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_stays_within_its_capacity_and_keeps_what_is_in_use() {
        let cache = Cache::new(320);
        for hash in 0..10_000 {
            cache.insert(hash, ());
            assert_eq!(cache.get(0), Some(()));
        }
        let held = |shard| {
            let shard: &Shard<()> = &lock(shard);
            shard.newer.len() + shard.older.len()
        };
        assert!(cache.shards.iter().map(held).sum::<usize>() <= 320);
    }
}
