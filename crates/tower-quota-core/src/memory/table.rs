//! The keys of one policy, spread over maps small enough to walk without a long pause.

use std::collections::HashMap;
use std::hash::{BuildHasherDefault, Hasher};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use super::gauges::Gauges;
use crate::charge::Charge;
use crate::limit::Period;
use crate::state::{Rank, State};
use crate::sync::{AtomicUsize, Mutex, MutexGuard, lock};

/// At `max_keys`, a map then fills about three quarters of 8,192 buckets: little waste, and room enough
/// that none has to double.
const KEYS_PER_MAP: usize = 6250;
const MIN_MAPS: usize = 32;
const MAX_MAPS: usize = 16_000;

pub(super) type States = HashMap<u64, State, BuildHasherDefault<AlreadyHashed>>;

/// Each has a cache line of its own, so that cores which use different maps do not slow each other.
#[derive(Debug, Default)]
#[repr(align(64))]
pub(super) struct Map(Mutex<States>);

impl Map {
    #[inline(always)]
    pub(super) fn lock(&self) -> MutexGuard<'_, States> {
        lock(&self.0)
    }
}

/// What a visit has made of a key.
#[derive(Clone, Copy)]
pub(super) struct Visited {
    pub(super) is_kept: bool,
    /// A store that is saved has to save it again.
    pub(super) has_changed: bool,
}

impl Visited {
    pub(super) fn unchanged(is_kept: bool) -> Self {
        Self { is_kept, has_changed: false }
    }
}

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
    pub(super) fn new(id: u64, max_keys: usize, is_saved: bool) -> Self {
        Self {
            id,
            maps: Maps::new(maps_for(max_keys)),
            max_keys: AtomicUsize::new(max_keys),
            len: AtomicUsize::new(0),
            insertions: AtomicU32::new(0),
            eviction_cursor: Mutex::new(0),
            gauges: Gauges::new(),
            changes: is_saved.then(Mutex::default),
        }
    }

    /// Each period has its own entry, so a change of plan never reads one as another.
    #[inline]
    pub(super) fn key(charge: &Charge) -> u64 {
        let period = match charge.limit.period() {
            Period::Seconds(seconds) => u64::from(seconds),
            other => number_of(other),
        };
        charge.key.0[0] ^ period.wrapping_mul(0x9e37_79b9_7f4a_7c15)
    }

    /// Adds a larger set of maps if the present ones would grow too big with this many keys.
    pub(super) fn make_maps_for(&self, max_keys: usize) {
        let (newest, needed) = (self.newest(), maps_for(max_keys));
        if needed > newest.count {
            newest.larger.get_or_init(|| Box::new(Maps::new(needed.max(2 * newest.count))));
        }
    }

    #[inline]
    fn sets(&self) -> impl Iterator<Item = &Maps> {
        std::iter::successors(Some(&self.maps), |maps| maps.larger.get().map(Box::as_ref))
    }

    fn newest(&self) -> &Maps {
        self.sets().last().unwrap_or(&self.maps)
    }

    /// Whether any key has ever been looked up in it.
    pub(super) fn is_used(&self) -> bool {
        self.sets().any(|maps| maps.maps.get().is_some())
    }

    pub(super) fn map_count(&self) -> usize {
        self.sets().map(|maps| maps.count).sum()
    }

    /// The map at `index`, below [`Table::map_count`], unless it has never been used.
    pub(super) fn map_at(&self, mut index: usize) -> Option<&Map> {
        for set in self.sets() {
            if index < set.count {
                return set.maps.get()?.get(index);
            }
            index -= set.count;
        }
        None
    }

    /// Locks `key`, in the largest set of maps.
    #[inline(always)]
    pub(super) fn lock(&self, key: u64) -> Locked<'_> {
        if self.maps.larger.get().is_none() {
            let states = self.maps.map(key).lock();
            // A reload may have added a set meanwhile, to which another thread has moved the key.
            if self.maps.larger.get().is_none() {
                return Locked { states, table: self, key };
            }
        }
        Locked { states: self.move_and_lock(key), table: self, key }
    }

    #[cold]
    fn move_and_lock(&self, key: u64) -> MutexGuard<'_, States> {
        loop {
            let newest = self.newest();
            let mut states = newest.map(key).lock();
            if newest.larger.get().is_some() {
                continue;
            }
            let mut older = self.sets().take_while(|maps| !std::ptr::eq(*maps, newest));
            if !states.contains_key(&key)
                && let Some(state) = older.find_map(|maps| maps.map(key).lock().remove(&key))
            {
                states.insert(key, state);
            }
            return states;
        }
    }

    /// Adds the key, if there is room.
    #[cold]
    fn insert<'a>(
        &self,
        states: &'a mut States,
        key: u64,
        may_overfill: bool,
    ) -> Option<&'a mut State> {
        let max_keys = self.max_keys.load(Relaxed);
        let grow = |len| (may_overfill || len < max_keys).then_some(len + 1);
        self.len.fetch_update(Relaxed, Relaxed, grow).ok()?;
        Some(states.entry(key).or_insert(State::new(self.insertions.fetch_add(1, Relaxed))))
    }

    #[inline(never)]
    fn remove(&self, states: &mut States, key: u64) {
        self.removed(1);
        states.remove(&key);
    }

    pub(super) fn removed(&self, count: usize) {
        let len = self.len.fetch_sub(count, Relaxed) - count;
        self.gauges.set_keys(len);
    }
}

/// Store files hold these numbers. This is out of line, so that a rate is told from the rest by one test.
#[cold]
#[inline(never)]
fn number_of(period: Period) -> u64 {
    if period == Period::Month { u64::MAX } else { period.code().into() }
}

/// The lock of a key, which the table may not have yet.
pub(super) struct Locked<'a> {
    states: MutexGuard<'a, States>,
    table: &'a Table,
    key: u64,
}

impl Locked<'_> {
    /// Starts to load the key's state into the processor's cache.
    #[inline(always)]
    pub(super) fn prefetch(&self) {
        std::hint::black_box(self.states.contains_key(&self.key));
    }

    /// Shows `visit` the key's state and whether that is new. Returns false, with no visit, if the key is new
    /// and the table is full, unless it `may_overfill`.
    #[inline(always)]
    pub(super) fn visit(
        &mut self,
        may_overfill: bool,
        visit: impl FnOnce(&mut State, bool) -> Visited,
    ) -> bool {
        let Self { ref mut states, table, key } = *self;
        let (state, is_new) = match states.get_mut(&key) {
            Some(state) => (state, false),
            None => match table.insert(states, key, may_overfill) {
                Some(state) => (state, true),
                None => return false,
            },
        };
        let Visited { is_kept, has_changed } = visit(state, is_new);
        if let Some(changes) = &table.changes
            && has_changed
            && (is_kept || !is_new)
        {
            note_change(changes, key, state);
        }
        if !is_kept {
            table.remove(states, key);
        } else if is_new {
            table.gauges.set_keys(table.len.load(Relaxed));
        }
        true
    }
}

#[inline(never)]
fn note_change(changes: &Mutex<Vec<u64>>, key: u64, state: &mut State) {
    if !state.rank().replace_flag(Rank::CHANGED, true) {
        lock(changes).push(key);
    }
}

/// A set of maps. An entry moves to the largest set when it is next used.
#[derive(Debug)]
struct Maps {
    count: usize,
    /// Made on first use, so that an idle policy costs next to nothing.
    maps: OnceLock<Box<[Map]>>,
    larger: OnceLock<Box<Maps>>,
}

fn maps_for(max_keys: usize) -> usize {
    max_keys.div_ceil(KEYS_PER_MAP).clamp(MIN_MAPS, MAX_MAPS)
}

impl Maps {
    fn new(count: usize) -> Self {
        Self { count, maps: OnceLock::new(), larger: OnceLock::new() }
    }

    #[inline(always)]
    fn map(&self, key: u64) -> &Map {
        let maps = self.maps.get_or_init(|| (0..self.count).map(|_| Map::default()).collect());
        // The map itself uses the key's lowest and highest bits; these are the ones between.
        let index = (u64::from((key >> 24) as u32) * maps.len() as u64) >> 32;
        &maps[index as usize]
    }
}

impl Drop for Table {
    fn drop(&mut self) {
        self.gauges.set_keys(0);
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
