//! The keys of one policy, spread over maps small enough to walk without a long pause.

use std::hash::{BuildHasherDefault, Hasher};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use super::gauges::Gauges;
use crate::charge::Charge;
use crate::limit::Period;
use crate::state::{Rank, State};
use crate::sync::{AtomicUsize, DashMap, Entry, Mutex, OccupiedEntry, VacantEntry, lock};

/// At `max_keys`, each of a map's two shards then fills about three quarters of 8,192 buckets:
/// little waste, and room enough that none has to double.
const KEYS_PER_MAP: usize = 12_500;
const MIN_MAPS: usize = 16;
const MAX_MAPS: usize = 8000;

pub(super) type Map = DashMap<u64, State, BuildHasherDefault<AlreadyHashed>>;

#[derive(Debug)]
pub(super) struct Table {
    /// Entries of different tables are locked in the order of this.
    pub(super) id: u64,
    maps: Maps,
    pub(super) max_keys: AtomicUsize,
    /// Entries, and places promised to entries about to be inserted.
    pub(super) len: AtomicUsize,
    pub(super) insertions: AtomicU32,
    /// The map that eviction looks at next. Holding the lock makes a thread the only evictor.
    pub(super) eviction_cursor: Mutex<usize>,
    pub(super) gauges: Gauges,
    /// The keys that have changed since they were last saved, in a store that is saved.
    pub(super) changes: Option<Mutex<Vec<u64>>>,
}

impl Table {
    pub(super) fn new(id: u64, name: &str, max_keys: usize, is_saved: bool) -> Self {
        Self {
            id,
            maps: Maps::new(maps_for(max_keys)),
            max_keys: AtomicUsize::new(max_keys),
            len: AtomicUsize::new(0),
            insertions: AtomicU32::new(0),
            eviction_cursor: Mutex::new(0),
            gauges: Gauges::new(name),
            changes: is_saved.then(Mutex::default),
        }
    }

    /// Each period has its own entry, so a change of plan never reads one as another.
    #[inline]
    pub(super) fn key(charge: &Charge) -> u64 {
        let period = match charge.limit.period() {
            Period::Seconds(seconds) => u64::from(seconds),
            Period::Month => u64::MAX,
            Period::AtOnce => 0,
        };
        charge.key.0[0] ^ period.wrapping_mul(0x9e37_79b9_7f4a_7c15)
    }

    /// Sets the cap, and adds a larger set of maps if the present ones would grow too big for it.
    pub(super) fn set_max_keys(&self, max_keys: usize) {
        let (newest, needed) = (self.newest(), maps_for(max_keys));
        if needed > newest.count {
            newest.larger.get_or_init(|| Box::new(Maps::new(needed.max(2 * newest.count))));
        }
        self.max_keys.store(max_keys.max(1), Relaxed);
    }

    #[inline]
    fn sets(&self) -> impl Iterator<Item = &Maps> {
        std::iter::successors(Some(&self.maps), |maps| maps.larger.get().map(Box::as_ref))
    }

    #[inline]
    fn newest(&self) -> &Maps {
        self.sets().last().unwrap_or(&self.maps)
    }

    pub(super) fn map_count(&self) -> usize {
        self.sets().map(|maps| maps.count).sum()
    }

    /// The map at `index`, below [`Table::map_count`], unless it has never been used.
    pub(super) fn map_at(&self, mut index: usize) -> Option<&Map> {
        let maps = self
            .sets()
            .find(|maps| index.checked_sub(maps.count).map(|rest| index = rest).is_none())?;
        maps.maps.get()?[index].get()
    }

    /// Locks the entry of `key`. `None` if it is new and the table is full, unless `overfill`.
    #[inline(always)]
    pub(super) fn lock(&self, key: u64, overfill: bool) -> Option<Locked<'_>> {
        loop {
            let newest = self.newest();
            match newest.map(key).entry(key) {
                Entry::Occupied(entry) => {
                    return Some(Locked { entry, table: self, is_new: false });
                }
                // A reload has added a set meanwhile, where another thread may have put the key.
                Entry::Vacant(_) if newest.larger.get().is_some() => {}
                Entry::Vacant(vacant) => return self.fill(vacant, key, newest, overfill),
            }
        }
    }

    #[inline(never)]
    fn fill<'a>(
        &'a self,
        vacant: VacantEntry<'a, u64, State>,
        key: u64,
        newest: &Maps,
        overfill: bool,
    ) -> Option<Locked<'a>> {
        let mut older = self.sets().take_while(|maps| !std::ptr::eq(*maps, newest));
        if let Some((_, state)) = older.find_map(|maps| maps.map(key).remove(&key)) {
            return Some(Locked { entry: vacant.insert_entry(state), table: self, is_new: false });
        }
        let max_keys = self.max_keys.load(Relaxed);
        let grow = |len| (overfill || len < max_keys).then_some(len + 1);
        self.len.fetch_update(Relaxed, Relaxed, grow).ok()?;
        let state = State::new(self.insertions.fetch_add(1, Relaxed));
        Some(Locked { entry: vacant.insert_entry(state), table: self, is_new: true })
    }

    pub(super) fn removed(&self, count: usize) {
        let len = self.len.fetch_sub(count, Relaxed) - count;
        self.gauges.set_keys(len);
    }
}

/// A set of maps. An entry moves to the largest set when it is next used.
#[derive(Debug)]
struct Maps {
    count: usize,
    /// Made on first use, so that an idle policy costs next to nothing.
    maps: OnceLock<Box<[OnceLock<Map>]>>,
    larger: OnceLock<Box<Maps>>,
}

fn maps_for(max_keys: usize) -> usize {
    max_keys.div_ceil(KEYS_PER_MAP).clamp(MIN_MAPS, MAX_MAPS)
}

impl Maps {
    fn new(count: usize) -> Self {
        Self { count, maps: OnceLock::new(), larger: OnceLock::new() }
    }

    #[inline]
    fn map(&self, key: u64) -> &Map {
        let maps = self.maps.get_or_init(|| (0..self.count).map(|_| OnceLock::new()).collect());
        // The map itself uses the key's lowest and highest bits; these are the ones between.
        let index = (u64::from((key >> 24) as u32) * maps.len() as u64) >> 32;
        maps[index as usize].get_or_init(|| Map::with_hasher_and_shard_amount(<_>::default(), 2))
    }
}

impl Drop for Table {
    fn drop(&mut self) {
        self.gauges.set_keys(0);
    }
}

/// A key's state, locked. A new one is in the table already, and has to be kept or removed.
pub(super) struct Locked<'a> {
    entry: OccupiedEntry<'a, u64, State>,
    table: &'a Table,
    pub(super) is_new: bool,
}

impl Locked<'_> {
    #[inline]
    pub(super) fn state(&mut self) -> &mut State {
        self.entry.get_mut()
    }

    /// Whether unlocking takes more than dropping it.
    #[inline(always)]
    pub(super) fn needs_bookkeeping(&self) -> bool {
        self.is_new || self.table.changes.is_some()
    }

    #[inline]
    pub(super) fn unlock(mut self, keep: bool) {
        if let Some(changes) = self.table.changes.as_ref().filter(|_| keep || !self.is_new)
            && !self.state().rank().replace(Rank::CHANGED, true)
        {
            lock(changes).push(*self.entry.key());
        }
        self.unlock_unchanged(keep);
    }

    #[inline]
    pub(super) fn unlock_unchanged(self, keep: bool) {
        if !keep {
            self.table.removed(1);
            self.entry.remove();
        } else if self.is_new {
            self.table.gauges.set_keys(self.table.len.load(Relaxed));
        }
    }
}

/// Keys are keyed hashes already.
#[derive(Debug, Default)]
pub(super) struct AlreadyHashed(u64);

impl Hasher for AlreadyHashed {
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
    fn no_bit_of_a_hash_is_lost_on_the_way_into_a_map() {
        let hashes = (0..64).map(|bit| {
            let key = Table::key(&Charge::new(
                0,
                crate::KeyHash([1 << bit, 0]),
                "1/min".parse().unwrap(),
                1,
            ));
            BuildHasherDefault::<AlreadyHashed>::new().hash_one(key)
        });
        assert_eq!(hashes.collect::<HashSet<_>>().len(), 64);
    }
}
