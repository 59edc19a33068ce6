//! The locks and atomics that the memory store's correctness rests on. Under `--cfg shuttle` they are
//! shuttle's, so that a model checker decides which thread runs at each of them.

#[cfg(not(shuttle))]
pub(crate) use std::sync::{Mutex, MutexGuard, atomic::AtomicUsize};

#[cfg(not(shuttle))]
pub(crate) use dashmap::{
    DashMap,
    mapref::entry::{Entry, OccupiedEntry, VacantEntry},
};
#[cfg(shuttle)]
pub(crate) use shuttle::sync::{Mutex, MutexGuard, atomic::AtomicUsize};

#[cfg(shuttle)]
pub(crate) use self::model::{DashMap, Entry, OccupiedEntry, VacantEntry};

/// Locks a mutex whose contents a panic cannot leave half-changed.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

/// As much of `DashMap` as the store uses, with one shard: it blocks wherever the real one could.
#[cfg(shuttle)]
mod model {
    use std::collections::BTreeMap;
    use std::marker::PhantomData;

    use shuttle::sync::{Mutex, MutexGuard};

    #[derive(Debug)]
    pub(crate) struct DashMap<K, V, S>(Mutex<BTreeMap<K, V>>, PhantomData<S>);
    pub(crate) struct OccupiedEntry<'a, K, V>(MutexGuard<'a, BTreeMap<K, V>>, K);
    pub(crate) struct VacantEntry<'a, K, V>(MutexGuard<'a, BTreeMap<K, V>>, K);

    pub(crate) enum Entry<'a, K, V> {
        Occupied(OccupiedEntry<'a, K, V>),
        Vacant(VacantEntry<'a, K, V>),
    }

    impl<K: Ord + Copy, V, S> DashMap<K, V, S> {
        pub(crate) fn with_hasher_and_shard_amount(_: S, _: usize) -> Self {
            Self(Mutex::default(), PhantomData)
        }

        pub(crate) fn entry(&self, key: K) -> Entry<'_, K, V> {
            match self.0.lock().unwrap() {
                map if map.contains_key(&key) => Entry::Occupied(OccupiedEntry(map, key)),
                map => Entry::Vacant(VacantEntry(map, key)),
            }
        }

        pub(crate) fn remove(&self, key: &K) -> Option<(K, V)> {
            self.0.lock().unwrap().remove_entry(key)
        }

        pub(crate) fn remove_if_mut(
            &self,
            key: &K,
            wanted: impl FnOnce(&K, &mut V) -> bool,
        ) -> Option<()> {
            let Entry::Occupied(mut entry) = self.entry(*key) else { return None };
            wanted(key, entry.get_mut()).then(|| entry.remove())
        }

        pub(crate) fn retain(&self, keep: impl FnMut(&K, &mut V) -> bool) {
            self.0.lock().unwrap().retain(keep);
        }

        pub(crate) fn len(&self) -> usize {
            self.0.lock().unwrap().len()
        }

        pub(crate) fn capacity(&self) -> usize {
            self.len()
        }

        pub(crate) fn shrink_to_fit(&self) {}
    }

    impl<K: Ord, V> OccupiedEntry<'_, K, V> {
        pub(crate) fn key(&self) -> &K {
            &self.1
        }

        pub(crate) fn get_mut(&mut self) -> &mut V {
            self.0.get_mut(&self.1).unwrap()
        }

        pub(crate) fn remove(mut self) {
            self.0.remove(&self.1);
        }
    }

    impl<'a, K: Ord + Copy, V> VacantEntry<'a, K, V> {
        pub(crate) fn insert_entry(mut self, value: V) -> OccupiedEntry<'a, K, V> {
            self.0.insert(self.1, value);
            OccupiedEntry(self.0, self.1)
        }
    }
}
