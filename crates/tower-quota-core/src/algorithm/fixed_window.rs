//! The tally expires when its window ends. An open window never moves, so that end identifies it for refunds,
//! grants and events. A lifetime is the one window that ends at [`Micros::NEVER`], so it needs no case here.

use super::{MAX_SPENT, Tally, Terms, until_boundary};
use crate::charge::Receipt;
use crate::time::{Micros, Now};

#[inline(always)]
pub(super) fn advance(terms: &Terms, stored: Tally, now: Now) -> Tally {
    let at = now.monotonic;
    if at < stored.expires {
        return Tally { at, ..stored };
    }
    let [left, next] = terms.ends.unwrap_or([until_boundary(now.utc, terms.period), terms.period]);
    // After new dates, or a step back of the wall clock, a boundary can lie just after the last window's
    // end. The time up to it joins the next window, so that it grants no quota of its own.
    let (has_ended, margin) = (stored.expires > Micros::ZERO, stored.expires + terms.kind.sliver());
    let expires = if has_ended && at + left <= margin { at + left + next } else { at + left };
    let is_next = has_ended && terms.is_next(stored.expires, expires);
    let previous = if terms.keeps_previous && is_next { stored.units() } else { 0 };
    Tally { spent: 0, previous, at, expires }
}

#[inline(always)]
pub(super) fn wait(terms: &Terms, tally: &Tally, cost: u64) -> Micros {
    if tally.units() + cost <= terms.count { Micros::ZERO } else { tally.expires - tally.at }
}

/// A sliding window is refunded in the same way, since its tally too expires a period later with each window.
pub(super) fn refund(terms: &Terms, tally: &mut Tally, receipt: Receipt, amount: u64) {
    if receipt.mark == tally.expires.0 {
        tally.spent = tally.spent.saturating_sub(amount.into());
    } else if terms.is_next(Micros(receipt.mark), tally.expires) {
        tally.previous = tally.previous.saturating_sub(amount);
    }
}

/// Applies `change` to the total of the window that was open `age` ago, if that is still kept.
pub(super) fn change_earlier(
    terms: &Terms,
    tally: &mut Tally,
    age: Micros,
    change: impl Fn(u64) -> u64,
) {
    let left = tally.expires - tally.at;
    // A window with more than a period left includes the time left over from a change of dates.
    let length = if left > terms.period { left + terms.kind.sliver() } else { terms.period };
    if age + left <= length {
        tally.spent = change(tally.units()).into();
    } else if terms.keeps_previous && age + left <= length + terms.period {
        tally.previous = change(tally.previous).min(MAX_SPENT);
    }
}
