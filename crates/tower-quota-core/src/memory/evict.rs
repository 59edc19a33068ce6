//! Making room in a full table.
//!
//! A few thousand entries are ranked at a time and the lowest eighth goes, which keeps the pause
//! short and the cost per new key flat. A smaller table is ranked whole.

use std::sync::atomic::Ordering::Relaxed;

use super::table::Table;
use crate::state::{Rank, State};
use crate::sync::lock;
use crate::time::Micros;

const SAMPLE: usize = 2048;
const BATCH_DIVISOR: usize = 8;
/// Ages stop here, so that the wrapping insertion count never makes an old entry look new.
const OLDEST: u32 = u32::MAX / 2;

// A rank's classes. A batch is taken from one class alone.
const FEW_REQUESTS: u64 = 0;
/// Throttled by its first request. Every key of a flood can be, so these go before callers with many requests.
const THROTTLED_BY_ONE: u64 = 1;
const MANY_REQUESTS: u64 = 2;
const THROTTLED: u64 = 3;
const BLOCKED: u64 = 4;
const CLASS_SHIFT: u32 = 48;

/// Evicts from `table`, in which the caller holds no lock. Returns whether a newcomer has to be
/// let in over the cap: because every sampled key is in flight, or because the cap was just lowered.
#[cold]
pub(super) fn make_room(table: &Table, now: Micros) -> bool {
    let mut cursor = lock(&table.eviction_cursor);
    let max_keys = table.max_keys.load(Relaxed);
    if table.len.load(Relaxed) < max_keys {
        return false;
    }

    let maps = table.map_count();
    let insertions = table.insertions.load(Relaxed);
    let (mut seen, mut refilled, mut pinned) = (0, 0, 0);
    let mut candidates = Vec::new();
    for _ in 0..maps {
        *cursor = (*cursor + 1) % maps;
        let Some(map) = table.map_at(*cursor) else { continue };
        let mut states = map.lock();
        // Churn leaves tombstones that can double a map; this takes that back.
        states.shrink_to_fit();
        candidates.reserve(states.len());
        states.retain(|&key, entry| {
            seen += 1;
            if entry.refills() <= now && !entry.is_pinned() {
                refilled += 1;
                return false;
            }
            if entry.is_pinned() {
                pinned += 1;
            } else {
                candidates.push((rank(entry, now, insertions), key, map));
            }
            true
        });
        if seen >= SAMPLE {
            break;
        }
    }

    let batch = (seen / BATCH_DIVISOR).max(1);
    let mut evicted = 0;
    // The count includes places that newcomers hold for a moment, which is no reason to evict.
    let is_full = seen >= SAMPLE.min(max_keys);
    // A fair number of refilled entries is room enough, and costs nobody their spending.
    if is_full && refilled * BATCH_DIVISOR < batch {
        for &(ranked, key, map) in lowest(&mut candidates, batch) {
            let mut states = map.lock();
            let is_unchanged =
                |entry: &mut State| !entry.is_pinned() && rank(entry, now, insertions) <= ranked;
            if states.get_mut(&key).is_some_and(is_unchanged) {
                states.remove(&key);
                evicted += 1;
            }
        }
        table.gauges.count_evictions(evicted);
    }
    table.removed(refilled + evicted);
    pinned > 0 && pinned == seen || table.len.load(Relaxed) > max_keys
}

/// Lower goes first: the class, the weight, the share spent, and then the age.
#[inline]
fn rank(entry: &mut State, now: Micros, insertions: u32) -> u64 {
    let blocked = entry.blocked_for(now) > Micros::ZERO;
    let has_offended = entry.offences(now).count > 0;
    let rank = entry.rank();
    let mut age = insertions.wrapping_sub(rank.generation);
    if age > OLDEST + OLDEST / 2 {
        // Inserted since `insertions` was read.
        age = 0;
    } else if age > OLDEST {
        (age, rank.generation) = (OLDEST, insertions.wrapping_sub(OLDEST));
    }
    // A share says little of a caller on a large plan, so requests come first. A large share counts as
    // up to four of them, which keeps one dear request ahead of a flood of cheap ones.
    let weight = (rank.requests | 1).ilog2().max(u32::from(rank.share) * 3 / 256);
    let class = match (rank.share, rank.requests) {
        _ if blocked => BLOCKED,
        _ if has_offended => THROTTLED,
        (Rank::THROTTLED, 2..) => THROTTLED,
        (Rank::THROTTLED, _) => THROTTLED_BY_ONE,
        (_, 16..) => MANY_REQUESTS,
        _ => FEW_REQUESTS,
    };
    class << CLASS_SHIFT | u64::from(weight) << 40 | u64::from(rank.share) << 32 | u64::from(age)
}

/// Up to `batch` of the lowest candidates. None is taken just to fill a batch of a lower class.
fn lowest<T>(
    candidates: &mut [(u64, u64, T)],
    batch: usize,
) -> impl Iterator<Item = &(u64, u64, T)> {
    let class = |rank: u64| rank >> CLASS_SHIFT;
    let batch = batch.min(candidates.len());
    if batch < candidates.len() {
        candidates.select_nth_unstable_by_key(batch, |&(rank, ..)| rank);
    }
    let lightest = candidates[..batch].iter().map(|&(rank, ..)| class(rank)).min();
    candidates[..batch].iter().filter(move |&&(rank, ..)| Some(class(rank)) == lightest)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_old_entry_never_looks_new_however_often_the_count_wraps() {
        let mut entry = State::new(7);
        let mut age = |insertions: u64| rank(&mut entry, Micros::ZERO, insertions as u32) as u32;
        assert_eq!([age(6), age(7), age(107)], [0, 0, 100]);
        for step in 5..40 {
            assert_eq!(age(step << 29), OLDEST, "{step}");
        }
    }
}
