//! Two counters: the current window in full, and the one before by the share of it that a period
//! ending now still covers. The tally expires a period after the current window ends.

use super::{Tally, Terms, div_ceil, until_boundary};
use crate::time::{Micros, Now};

#[inline(always)]
pub(super) fn advance(terms: &Terms, stored: Tally, now: Now) -> Tally {
    let at = now.monotonic;
    if at >= stored.expires {
        let expires = at + until_boundary(now.utc, terms.period) + terms.period;
        Tally { at, expires, ..Tally::default() }
    } else if at + terms.period >= stored.expires {
        Tally { spent: 0, previous: stored.units(), at, expires: stored.expires + terms.period }
    } else {
        Tally { at, ..stored }
    }
}

#[inline(always)]
pub(super) fn used(terms: &Terms, tally: &Tally) -> u64 {
    let fading = u128::from(tally.previous) * u128::from(left(terms, tally).0);
    tally.units() + div_ceil(fading, terms.period.0)
}

#[inline(always)]
pub(super) fn wait(terms: &Terms, tally: &Tally, cost: u64) -> Micros {
    if used(terms, tally) + cost <= terms.count {
        return Micros::ZERO;
    }
    // How much of a window may be left for `fading` units to weigh no more than `room`.
    let tolerated = |room: u64, fading: u64| {
        Micros((u128::from(room) * u128::from(terms.period.0) / u128::from(fading)) as u64)
    };
    let (current, room) = (tally.units(), terms.count - cost);
    match room.checked_sub(current) {
        Some(room) => left(terms, tally) - tolerated(room, tally.previous),
        None => left(terms, tally) + terms.period - tolerated(room, current),
    }
}

/// Applies `change` to the total of the window that was open `age` ago, if that still counts.
pub(super) fn change_earlier(
    terms: &Terms,
    tally: &mut Tally,
    age: Micros,
    change: impl Fn(u64) -> u64,
) {
    match (age + left(terms, tally)).0.div_ceil(terms.period.0) {
        0 | 1 => tally.spent = change(tally.units()).into(),
        2 => tally.previous = change(tally.previous),
        _ => {}
    }
}

/// What is left of the current window.
#[inline(always)]
pub(super) fn left(terms: &Terms, tally: &Tally) -> Micros {
    (tally.expires - terms.period - tally.at).min(terms.period)
}
