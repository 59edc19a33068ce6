//! Some keys of one rule, saved together. Each is its 64-bit number, the 32-bit length of its state,
//! and that state, all little-endian. A key that is gone has a length of zero.
//!
//! Under the rule's name with `+` after it, each state has only what has changed of its sliding log.

use std::collections::{HashMap, HashSet};
use std::hash::Hasher;

use bytes::{Buf, BufMut};
use siphasher::sip::SipHasher13;
use tower_quota_core::MemoryStore;
use tower_quota_core::internal::Saved;

pub(crate) const PIECES: &str = "+";

/// SQLite notices damage to its own structure, but not to what it holds.
pub(crate) fn checksum([k0, k1]: [u64; 2], parts: &[&[u8]]) -> i64 {
    let mut hasher = SipHasher13::new_with_keys(k0, k1);
    for part in parts {
        hasher.write(part);
    }
    hasher.finish() as i64
}

pub(crate) struct Batch {
    /// The rule's identity.
    pub(crate) rule: String,
    /// What has to be added to the times in it to make them UTC, in microseconds.
    pub(crate) skew: i64,
    pub(crate) keys: Vec<u8>,
}

impl Batch {
    pub(crate) fn push(&mut self, key: u64, state: &[u8]) {
        self.keys.put_u64_le(key);
        self.keys.put_u32_le(state.len() as u32);
        self.keys.extend(state);
    }

    pub(crate) fn checksum(&self, secret: [u64; 2]) -> i64 {
        checksum(secret, &[self.rule.as_bytes(), &self.skew.to_le_bytes(), &self.keys])
    }

    /// Gives `visit` each key with its state's bytes. `None` if the batch or a state cannot be read.
    pub(crate) fn each(&self, mut visit: impl FnMut(u64, &[u8]) -> Option<()>) -> Option<()> {
        let mut keys = &self.keys[..];
        while !keys.is_empty() {
            let (key, length) = (keys.try_get_u64_le().ok()?, keys.try_get_u32_le().ok()?);
            visit(key, keys.split_off(..length as usize)?)?;
        }
        Some(())
    }
}

/// Puts batches into a memory store, the oldest first.
pub(crate) struct Restoring<'a> {
    memory: &'a MemoryStore,
    /// By rule, the keys that had charges in flight when they were last saved.
    unfinished: HashMap<String, HashSet<u64>>,
}

impl<'a> Restoring<'a> {
    pub(crate) fn new(memory: &'a MemoryStore) -> Self {
        Self { memory, unfinished: HashMap::new() }
    }

    /// Takes the keys that are `wanted`. `None` if the batch cannot be read.
    pub(crate) fn add(&mut self, batch: &Batch, wanted: impl Fn(u64) -> bool) -> Option<()> {
        let identity = batch.rule.trim_end_matches(PIECES);
        let rule = Saved::to_restore(self.memory, identity);
        let unfinished = self.unfinished.entry(identity.to_owned()).or_default();
        batch.each(|key, bytes| {
            if wanted(key) {
                let is_piece = identity != batch.rule;
                let has_charges_in_flight = rule.restore(key, bytes, is_piece, batch.skew)?;
                if has_charges_in_flight {
                    unfinished.insert(key);
                } else if !unfinished.is_empty() {
                    unfinished.remove(&key);
                }
            }
            Some(())
        })
    }

    pub(crate) fn finish(self) {
        for (identity, keys) in self.unfinished {
            let rule = Saved::to_restore(self.memory, &identity);
            for key in keys {
                rule.take_over(key);
            }
        }
    }
}
