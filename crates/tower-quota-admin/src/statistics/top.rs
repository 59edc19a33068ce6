//! The heaviest callers in a stream, by the Space-Saving algorithm of Metwally, Agrawal and El Abbadi.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::Arc;

use tower_quota::ObservedCaller;
use tower_quota::store::KeyHash;

/// A caller with more than a 256th of the total is never displaced.
const CAPACITY: usize = 256;
const LISTED: usize = 20;
/// One sample can stand for thousands of requests, and its caller may have sent only that one.
const FEWEST_SAMPLES: u64 = 3;

#[derive(Default)]
pub(super) struct TopCallers {
    current: Generation,
    previous: Generation,
}

#[derive(Default)]
struct Generation {
    entries: Vec<Entry>,
    total: u64,
}

#[derive(Clone)]
struct Entry {
    key: KeyHash,
    caller: Arc<ObservedCaller>,
    /// What it has had since it came in.
    count: u64,
    /// That, and the most that it can have had before. The lowest is displaced first.
    bound: u64,
    samples: u64,
    is_exact: bool,
}

pub(crate) struct Ranked {
    pub(crate) caller: Arc<ObservedCaller>,
    pub(crate) count: u64,
    pub(crate) share: f64,
}

impl TopCallers {
    /// Adds a sample that stands for `weight` requests, and returns its caller. Only a newcomer is `name`d.
    pub(super) fn add(
        &mut self,
        key: KeyHash,
        amount: u64,
        weight: u64,
        name: impl FnOnce() -> Option<ObservedCaller>,
    ) -> Option<Arc<ObservedCaller>> {
        let (generation, amount) = (&mut self.current, amount.saturating_mul(weight));
        let entry = match generation.entries.iter().position(|entry| entry.key == key) {
            Some(index) => &mut generation.entries[index],
            None => generation.insert(key, Arc::new(name()?))?,
        };
        entry.count = entry.count.saturating_add(amount);
        entry.bound = entry.bound.saturating_add(amount);
        entry.samples += 1;
        entry.is_exact &= weight == 1;
        let caller = Arc::clone(&entry.caller);
        generation.total = generation.total.saturating_add(amount);
        Some(caller)
    }

    pub(super) fn begin_generation(&mut self) {
        self.previous = std::mem::take(&mut self.current);
    }

    /// The highest first.
    pub(super) fn ranked(&self) -> Vec<Ranked> {
        let mut merged = HashMap::<KeyHash, Entry>::new();
        for entry in self.current.entries.iter().chain(&self.previous.entries) {
            let add = |sum: &mut Entry| {
                sum.count = sum.count.saturating_add(entry.count);
                sum.samples += entry.samples;
                sum.is_exact &= entry.is_exact;
            };
            merged.entry(entry.key).and_modify(add).or_insert_with(|| entry.clone());
        }
        let is_sure = |entry: &Entry| entry.is_exact || entry.samples >= FEWEST_SAMPLES;
        let mut entries: Vec<_> = merged.into_values().filter(is_sure).collect();
        entries.sort_unstable_by_key(|entry| (Reverse(entry.count), entry.key.0));
        let total = self.current.total.saturating_add(self.previous.total) as f64;
        let ranked =
            |Entry { caller, count, .. }| Ranked { caller, count, share: count as f64 / total };
        entries.into_iter().take(LISTED).map(ranked).collect()
    }
}

impl Generation {
    fn insert(&mut self, key: KeyHash, caller: Arc<ObservedCaller>) -> Option<&mut Entry> {
        let new = Entry { key, caller, count: 0, bound: 0, samples: 0, is_exact: true };
        if self.entries.len() < CAPACITY {
            self.entries.push(new);
            return self.entries.last_mut();
        }
        let lowest = self.entries.iter_mut().min_by_key(|entry| entry.bound)?;
        *lowest = Entry { bound: lowest.bound, ..new };
        Some(lowest)
    }
}
