//! The partitions of one policy, spread over maps small enough to walk without a long pause.

use std::hash::{BuildHasherDefault, Hasher};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use super::entry::Entry;
use super::gauges::Gauges;
use super::sync::{AtomicUsize, DashMap, Entry as MapEntry, Mutex, OccupiedEntry, VacantEntry};
use crate::key::Partition;
use crate::limit::Period;
use crate::rule::{Account, Rule};

/// At `max_keys`, each of a map's two shards then fills about three quarters of 8,192 buckets:
/// little waste, and room enough that none has to double.
const KEYS_PER_MAP: usize = 12_500;
const MIN_MAPS: usize = 16;
const MAX_MAPS: usize = 8000;

pub(super) type Map = DashMap<u64, Entry, BuildHasherDefault<Fingerprint>>;

#[derive(Debug)]
pub(super) struct Table {
    /// Entries of different tables are locked in the order of this.
    pub(super) id: u64,
    map_count: usize,
    /// Made on first use, so that an idle policy costs next to nothing.
    maps: OnceLock<Box<[OnceLock<Map>]>>,
    pub(super) max_keys: AtomicUsize,
    /// Entries, and places promised to entries about to be inserted.
    pub(super) len: AtomicUsize,
    pub(super) insertions: AtomicU32,
    /// The map that eviction looks at next. Holding the lock makes a thread the only evictor.
    pub(super) eviction_cursor: Mutex<usize>,
    pub(super) gauges: Gauges,
}

impl Table {
    pub(super) fn new(id: u64, rule: &Rule) -> Self {
        Self {
            id,
            map_count: rule.max_keys.div_ceil(KEYS_PER_MAP).clamp(MIN_MAPS, MAX_MAPS),
            maps: OnceLock::new(),
            max_keys: AtomicUsize::new(0),
            len: AtomicUsize::new(0),
            insertions: AtomicU32::new(0),
            eviction_cursor: Mutex::new(0),
            gauges: Gauges::new(&rule.name),
        }
    }

    /// `None` if another store opened the account.
    #[inline]
    pub(super) fn of(account: &Account) -> Option<&Self> {
        account.state()
    }

    /// Each period has its own entry, so a change of plan never reads one as another.
    #[inline]
    pub(super) fn key(partition: Partition, period: Period) -> u64 {
        let period = match period {
            Period::Seconds(seconds) => u64::from(seconds),
            Period::Month => u64::MAX,
            Period::AtOnce => 0,
        };
        partition.0[0] ^ period.wrapping_mul(0x9e37_79b9_7f4a_7c15)
    }

    pub(super) fn maps(&self) -> &[OnceLock<Map>] {
        self.maps.get().map_or(&[], |maps| maps)
    }

    #[inline]
    pub(super) fn map(&self, key: u64) -> &Map {
        let maps = self.maps.get_or_init(|| (0..self.map_count).map(|_| OnceLock::new()).collect());
        // The map itself uses the key's lowest and highest bits; these are the ones between.
        let index = (u64::from((key >> 24) as u32) * maps.len() as u64) >> 32;
        maps[index as usize].get_or_init(|| Map::with_hasher_and_shard_amount(<_>::default(), 2))
    }

    /// Locks the entry of `key`. `None` if it is new and the table is full, unless `overfill`.
    #[inline]
    pub(super) fn lock(&self, key: u64, overfill: bool) -> Option<Locked<'_>> {
        match self.map(key).entry(key) {
            MapEntry::Occupied(entry) => Some(Locked::Known(entry)),
            MapEntry::Vacant(vacant) => {
                let max_keys = self.max_keys.load(Relaxed);
                let grow = |len| (overfill || len < max_keys).then_some(len + 1);
                self.len.fetch_update(Relaxed, Relaxed, grow).ok()?;
                Some(Locked::New(vacant, Entry::new(0), Place(self)))
            }
        }
    }

    pub(super) fn removed(&self, count: usize) {
        let len = self.len.fetch_sub(count, Relaxed) - count;
        self.gauges.set_keys(len);
    }
}

impl Drop for Table {
    fn drop(&mut self) {
        self.gauges.set_keys(0);
    }
}

/// A locked entry. A new one is stored only by [`Locked::keep`].
pub(super) enum Locked<'a> {
    Known(OccupiedEntry<'a, u64, Entry>),
    New(VacantEntry<'a, u64, Entry>, Entry, Place<'a>),
}

impl Locked<'_> {
    #[inline]
    pub(super) fn entry(&mut self) -> &mut Entry {
        match self {
            Self::Known(known) => known.get_mut(),
            Self::New(_, entry, _) => entry,
        }
    }

    #[inline]
    pub(super) fn keep(self) {
        if let Self::New(vacant, mut entry, place) = self {
            let table = place.0;
            std::mem::forget(place);
            entry.standing().born = table.insertions.fetch_add(1, Relaxed);
            vacant.insert(entry);
            table.gauges.set_keys(table.len.load(Relaxed));
        }
    }
}

/// A place under `max_keys`, given back if no entry takes it.
pub(super) struct Place<'a>(&'a Table);

impl Drop for Place<'_> {
    fn drop(&mut self) {
        self.0.len.fetch_sub(1, Relaxed);
    }
}

/// Keys are keyed hashes already.
#[derive(Debug, Default)]
pub(super) struct Fingerprint(u64);

impl Hasher for Fingerprint {
    #[inline]
    fn finish(&self) -> u64 {
        self.0
    }

    fn write(&mut self, bytes: &[u8]) {
        self.0 = bytes.iter().fold(self.0, |hash, &byte| hash.rotate_left(8) ^ u64::from(byte));
    }

    #[inline]
    fn write_u64(&mut self, key: u64) {
        self.0 = key;
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;
    use std::hash::BuildHasher;

    use super::*;

    #[test]
    fn no_bit_of_a_fingerprint_is_lost_on_the_way_into_a_map() {
        let hashes = (0..64).map(|bit| {
            let key = Table::key(Partition([1 << bit, 0]), Period::Seconds(60));
            BuildHasherDefault::<Fingerprint>::new().hash_one(key)
        });
        assert_eq!(hashes.collect::<HashSet<_>>().len(), 64);
    }
}
