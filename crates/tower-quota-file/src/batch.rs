//! Some keys of one rule, saved together. Each is its 64-bit number, the 32-bit length of its state,
//! and that state, all little-endian. A key that is gone has a length of zero.

use std::hash::Hasher;

use bytes::{Buf, BufMut};
use siphasher::sip::SipHasher13;
use tower_quota_core::internal::Saved;
use tower_quota_core::{MemoryStore, Micros, State};

pub(crate) struct Batch {
    /// The rule's identity.
    pub(crate) rule: String,
    /// What has to be added to the times in it to make them UTC, in microseconds.
    pub(crate) skew: i64,
    pub(crate) keys: Vec<u8>,
}

impl Batch {
    pub(crate) fn push(&mut self, key: u64, state: &State) {
        let state = if state.expires() == Micros::ZERO { Vec::new() } else { state.to_bytes() };
        self.keys.put_u64_le(key);
        self.keys.put_u32_le(state.len() as u32);
        self.keys.extend(state);
    }

    /// SQLite notices damage to its own structure, but not to what it holds.
    pub(crate) fn checksum(&self, [k0, k1]: [u64; 2]) -> i64 {
        let mut hasher = SipHasher13::new_with_keys(k0, k1);
        [self.rule.as_bytes(), &self.skew.to_le_bytes(), &self.keys]
            .into_iter()
            .for_each(|bytes| hasher.write(bytes));
        hasher.finish() as i64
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

    pub(crate) fn restore(&self, memory: &MemoryStore) -> Option<()> {
        let rule = Saved::to_restore(memory, &self.rule);
        self.each(|key, bytes| {
            let mut state = State::from_bytes(bytes)?;
            state.take_over(self.skew);
            rule.restore(key, (!bytes.is_empty()).then_some(state));
            Some(())
        })
    }
}
