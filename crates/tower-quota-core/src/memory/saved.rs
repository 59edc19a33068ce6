//! Copying a memory store's keys out and back in, for a store that saves them.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::MemoryStore;
use super::table::{Table, Visited};
use crate::charge::Charge;
use crate::clock::Clock;
use crate::rule::DEFAULT_MAX_KEYS;
use crate::state::{Rank, State};
use crate::sync::lock;

/// The keys of one rule, in a store made by [`Saved::store`].
///
/// A key here is a number that stands for a key's hash and its period.
#[derive(Clone, Debug)]
pub struct Saved {
    /// The [identity](crate::Rule::identity) of the rule.
    pub identity: String,
    pub(super) table: Arc<Table>,
}

impl Saved {
    /// An empty store that notes which keys change, and keeps the keys of rules that are no longer
    /// open. Keys are hashed under `secret`, so save that with them.
    pub fn store(clock: Arc<dyn Clock>, secret: [u64; 2]) -> MemoryStore {
        MemoryStore::with_secret(clock, secret, true)
    }

    /// The keys of every rule. There are none unless the store was made for saving.
    pub fn all(store: &MemoryStore) -> Vec<Self> {
        store.0.saved.iter().flat_map(|saved| lock(saved).clone()).collect()
    }

    /// The keys of the rule with this identity, to restore them before it is opened.
    pub fn to_restore(store: &MemoryStore, identity: &str) -> Self {
        let table = store.table(identity.to_owned(), DEFAULT_MAX_KEYS);
        Self { identity: identity.to_owned(), table }
    }

    /// Calls `save` for each key that has changed since the last call, and for each in `unsaved`, whose
    /// earlier save failed. It gets the state's bytes, which are empty for a removed key, and whether they
    /// are only a piece, to be added to what was saved before. All these keys stay in `unsaved`.
    pub fn changes(
        &self,
        unsaved: &mut Vec<u64>,
        allows_pieces: bool,
        mut save: impl FnMut(u64, &[u8], bool),
    ) {
        let has_repeats = !unsaved.is_empty();
        if let Some(changes) = &self.table.changes {
            unsaved.extend(std::mem::take(&mut *lock(changes)));
        }
        if has_repeats {
            unsaved.sort_unstable();
            unsaved.dedup();
        }
        for &key in &*unsaved {
            self.table.lock(key).visit(true, |state, is_new| {
                state.rank().replace_flag(Rank::CHANGED, false);
                let (bytes, is_piece) = state.bytes_to_save(allows_pieces && !has_repeats);
                save(key, if state.expires().0 == 0 { &[] } else { &bytes }, is_piece);
                Visited::unchanged(!is_new)
            });
        }
    }

    /// Shows `save` every key of one part of the whole, which is some thousands of keys at most.
    /// Returns false past the last part.
    pub fn part(&self, index: usize, mut save: impl FnMut(u64, &[u8])) -> bool {
        if let Some(map) = self.table.map_at(index) {
            for (&key, state) in map.lock().iter().filter(|(_, state)| state.expires().0 > 0) {
                save(key, &state.to_bytes());
            }
        }
        index < self.table.map_count()
    }

    /// The number that stands for the charge's key and period.
    pub fn key(charge: &Charge) -> u64 {
        Table::key(charge)
    }

    /// The state of `key` as bytes, if it has one.
    pub fn read(&self, key: u64) -> Option<Vec<u8>> {
        let mut bytes = None;
        self.table.lock(key).visit(true, |state, is_new| {
            bytes = (!is_new).then(|| state.to_bytes());
            Visited::unchanged(!is_new)
        });
        bytes
    }

    /// Runs `change` on the state of `key`, which is then saved, or dropped if it has no expiry.
    pub fn change<T>(&self, key: u64, change: impl FnOnce(&mut State) -> T) -> Option<T> {
        let mut result = None;
        self.table.lock(key).visit(true, |state, _| {
            result = Some(change(state));
            Visited { is_kept: state.expires().0 > 0, has_changed: true }
        });
        result
    }

    /// Takes in saved bytes, whose times have to move by `shift`. Returns whether the state then has charges in
    /// flight, and so has to be [taken over](Self::take_over). `None` if the bytes cannot be read.
    pub fn restore(&self, key: u64, bytes: &[u8], is_piece: bool, shift: i64) -> Option<bool> {
        let (mut state, mut is_pinned) = (State::from_bytes(bytes)?, None);
        state.shift(shift);
        self.table.lock(key).visit(true, |place, _| {
            if is_piece {
                let earlier = std::mem::replace(place, State::new(0));
                let Some(whole) = earlier.with_changes(state) else {
                    return Visited::unchanged(false);
                };
                state = whole;
            }
            // Later keys have to be younger, and to have generations of their own.
            self.table.insertions.fetch_max(state.rank().generation.wrapping_add(1), Relaxed);
            (is_pinned, *place) = (Some(state.is_pinned()), state);
            Visited::unchanged(!bytes.is_empty())
        });
        is_pinned
    }

    /// See [`State::take_over`].
    pub fn take_over(&self, key: u64) {
        self.table.lock(key).visit(true, |state, is_new| {
            state.take_over(0);
            Visited::unchanged(!is_new)
        });
    }
}
