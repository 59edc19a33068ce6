//! Dropping refilled entries, a little on each request, so that no task or thread is needed.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use super::table::{Map, Table};
use crate::sync::{Mutex, lock};
use crate::time::Micros;

/// The rest between two rounds over every table.
const INTERVAL: Micros = Micros::from_seconds(30);
/// One request's share of a round, in entries. A map is never split.
const STEP: usize = 256;
/// Locking a map counts as this many entries.
const MAP_WEIGHT: usize = 4;
/// A table's turn ends once this many entries in a row were so fresh that under an eighth could go. The
/// next turn goes on from there, so long-lived keys are not all walked again and again.
const SAMPLE: usize = 2048;
/// A map this small is not worth giving back only to allocate it again.
const KEPT_CAPACITY: usize = 7;

#[derive(Debug, Default)]
pub(super) struct Sweeper {
    due: AtomicU64,
    round: Mutex<Round>,
}

#[derive(Debug, Default)]
struct Round {
    /// Every table with the map that is next in it, the one being swept first.
    tables: VecDeque<(Weak<Table>, usize)>,
    tables_done: usize,
    turn: Turn,
}

/// One table's part of a round.
#[derive(Debug, Default)]
struct Turn {
    maps_done: usize,
    /// In the current sample.
    seen: usize,
    removed: usize,
}

impl Sweeper {
    pub(super) fn add(&self, table: &Arc<Table>) {
        let mut round = lock(&self.round);
        round.tables.retain(|(table, _)| table.strong_count() > 0);
        round.tables.push_back((Arc::downgrade(table), 0));
    }

    /// Does one step if a round is due. The caller holds no entry's lock.
    #[inline]
    pub(super) fn tick(&self, now: Micros) {
        if now.0 >= self.due.load(Relaxed) {
            self.step(now);
        }
    }

    #[cold]
    fn step(&self, now: Micros) {
        let Ok(mut round) = self.round.try_lock() else { return };
        let mut work = 0;
        while work < STEP {
            if round.tables_done >= round.tables.len() {
                round.tables_done = 0;
                return self.due.store((now + INTERVAL).0, Relaxed);
            }
            let Round { tables, turn, .. } = &mut *round;
            let (table, next_map) = &mut tables[0];
            let goes_on = table.upgrade().filter(|table| table.is_used()).is_some_and(|table| {
                let swept = table.map_at(*next_map).map(|map| sweep(&table, map, now));
                work += swept.map_or(1, |(seen, _)| seen + MAP_WEIGHT);
                *next_map = (*next_map + 1) % table.map_count();
                turn.add(swept.unwrap_or_default()) && turn.maps_done < table.map_count()
            });
            if !goes_on {
                round.tables.rotate_left(1);
                (round.tables_done, round.turn) = (round.tables_done + 1, Turn::default());
                work += 1;
            }
        }
    }
}

impl Turn {
    /// Takes in one map. Returns whether the table is worth going on with.
    fn add(&mut self, (seen, removed): (usize, usize)) -> bool {
        (self.maps_done, self.seen, self.removed) =
            (self.maps_done + 1, self.seen + seen, self.removed + removed);
        if self.seen < SAMPLE {
            return true;
        }
        let is_worthwhile = 8 * self.removed >= self.seen;
        (self.seen, self.removed) = (0, 0);
        is_worthwhile
    }
}

/// Returns how many entries the map had, and how many have gone.
fn sweep(table: &Table, map: &Map, now: Micros) -> (usize, usize) {
    let mut states = map.lock();
    let seen = states.len();
    states.retain(|_, entry| !entry.is_empty(now));
    let removed = seen - states.len();
    table.removed(removed);
    if states.capacity() > KEPT_CAPACITY.max(4 * states.len()) {
        states.shrink_to_fit();
    }
    (seen, removed)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory::table::Visited;

    #[test]
    fn a_round_takes_many_requests_and_gives_the_room_back() {
        let table = Arc::new(Table::new(0, 1_000_000, false));
        for key in (0..40_000u64).map(|key| key.wrapping_mul(0x9e37_79b9_7f4a_7c15)) {
            table.lock(key).visit(true, |_, _| Visited::unchanged(true));
        }
        let sweeper = Sweeper::default();
        sweeper.add(&table);
        sweeper.tick(Micros::ZERO);
        assert!((39_000..40_000).contains(&table.len.load(Relaxed)));

        (0..200).for_each(|_| sweeper.tick(Micros::ZERO));
        let maps = (0..table.map_count()).filter_map(|index| table.map_at(index));
        assert_eq!(maps.map(|map| map.lock().capacity()).sum::<usize>(), 0);
        assert_eq!(sweeper.due.load(Relaxed), INTERVAL.0);
    }

    #[test]
    fn a_round_over_keys_that_are_all_in_use_ends_after_a_sample() {
        let table = Arc::new(Table::new(0, 1_000_000, false));
        let rule = crate::Rule::new("p", crate::Algorithm::TokenBucket);
        let charge = crate::Charge::new(0, crate::KeyHash([0; 2]), "1/day".parse().unwrap(), 1);
        for key in (0..40_000u64).map(|key| key.wrapping_mul(0x9e37_79b9_7f4a_7c15)) {
            table.lock(key).visit(true, |state, _| {
                crate::Step::new(state, &rule, &charge, <_>::default()).commit(<_>::default());
                Visited::unchanged(true)
            });
        }
        let sweeper = Sweeper::default();
        sweeper.add(&table);
        (0..12).for_each(|_| sweeper.tick(Micros::ZERO));
        assert_eq!((sweeper.due.load(Relaxed), table.len.load(Relaxed)), (INTERVAL.0, 40_000));
    }
}
