//! What this process has told the store in the last minute, so that it need not say it again.

use std::collections::HashMap;
use std::hash::{BuildHasher, Hash, RandomState};
use std::sync::Mutex;

use tower_quota_core::{KeyHash, Micros};

use crate::lock;

pub(super) const SPAN: Micros = Micros::from_seconds(60);
const MOST: usize = 200_000;

#[derive(Default)]
pub(super) struct Recent {
    hasher: RandomState,
    told: Mutex<Told>,
}

#[derive(Default)]
struct Told {
    /// By a rule and a key, the hash of what was said.
    values: HashMap<(usize, KeyHash), u64>,
    until: Micros,
}

impl Recent {
    /// Whether `value` differs from what was last said of `key` under `rule`. It now counts as said.
    pub(super) fn is_news(&self, rule: usize, key: KeyHash, value: impl Hash, now: Micros) -> bool {
        let (value, mut told) = (self.hasher.hash_one(value), lock(&self.told));
        if now >= told.until || told.values.len() >= MOST {
            told.values.clear();
            told.until = now + SPAN;
        }
        told.values.insert((rule, key), value) != Some(value)
    }
}
