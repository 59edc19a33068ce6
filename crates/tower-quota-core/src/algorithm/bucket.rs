//! The token bucket, and the leaky bucket, whose spending is its queue.
//!
//! A unit is stored as `period` parts and `count` parts drain each microsecond, so that no rate
//! ever rounds.

use super::{Earlier, MAX_SPENT, Tally, Terms, div_ceil};
use crate::change::End;
use crate::charge::Receipt;
use crate::time::{HORIZON, Micros};

#[inline(always)]
pub(super) fn advance(terms: &Terms, stored: Tally, at: Micros) -> Tally {
    if at >= stored.expires {
        return Tally { at, expires: at, ..Tally::default() };
    }
    Tally { spent: stored.spent.saturating_sub(drained(terms, at - stored.at)), at, ..stored }
}

/// Keeps what a faster limit has spent until this one has refilled it, but for no longer than it
/// takes to refill a period's worth: a cut from a million to ten must not shut a caller out for years.
/// Returns whether that is longer than before.
#[inline(always)]
pub(crate) fn extend_expiry(terms: &Terms, stored: &mut Tally, now: Micros) -> bool {
    let before = stored.expires;
    if now < before && drained(terms, before - stored.at) < stored.spent {
        let most = scaled(terms, terms.count.max(terms.capacity));
        stored.expires = before.max(stored.at + time_to_drain(terms, stored.spent.min(most)));
    }
    stored.expires > before
}

/// Whether a slower limit has yet to refill `stored`, so that this one's refill would erase it.
pub(crate) fn is_slower(terms: &Terms, stored: &Tally, now: Micros) -> bool {
    stored.expires > now.max(stored.at + time_to_drain(terms, stored.spent))
}

/// The fuller of two tallies, as this limit sees them.
pub(crate) fn fuller(terms: &Terms, one: Tally, other: Tally, now: Micros) -> Tally {
    let at = now.max(one.at).max(other.at);
    let (one, other) = (advance(terms, one, at), advance(terms, other, at));
    Tally { spent: one.spent.max(other.spent), expires: one.expires.max(other.expires), ..one }
}

#[inline(always)]
pub(super) fn used(terms: &Terms, tally: &Tally) -> u64 {
    div_ceil(tally.spent, terms.period.0)
}

#[inline(always)]
pub(super) fn wait(terms: &Terms, tally: &Tally, cost: u64) -> Micros {
    match tally.spent.saturating_sub(scaled(terms, terms.capacity - cost)) {
        0 => Micros::ZERO,
        // After a cut in the rate, the expiry set under the old rate comes first.
        excess => time_to_drain(terms, excess).min(tally.expires - tally.at),
    }
}

/// How long the next request waits in a leaky bucket: until no more than its burst is left.
#[inline(always)]
pub(super) fn delay(terms: &Terms, tally: &Tally) -> Micros {
    time_to_drain(terms, tally.spent.saturating_sub(scaled(terms, terms.undelayed)))
}

#[inline(always)]
pub(super) fn spend(terms: &Terms, tally: &mut Tally, cost: u64) {
    set(terms, tally, (tally.spent + scaled(terms, cost)).min(scaled(terms, MAX_SPENT)));
}

/// Spends `amount`, less what has refilled of it since. If it came from a grant that has ended,
/// it fills the bucket no further than that would have left it.
pub(super) fn spend_earlier(terms: &Terms, tally: &mut Tally, amount: u64, earlier: Earlier) {
    let refilling = earlier.age - earlier.refill_delay;
    let still_counts = scaled(terms, amount).saturating_sub(drained(terms, refilling));
    let most = earlier.since_grant.map_or(scaled(terms, MAX_SPENT), |since| {
        scaled(terms, terms.capacity).saturating_sub(drained(terms, since)).max(tally.spent)
    });
    set(terms, tally, (tally.spent + still_counts).min(most));
}

/// Brings the bucket up to `at`, and empties it down to `capacity`.
pub(crate) fn write_off(terms: &Terms, tally: &mut Tally, at: Micros, capacity: u64) {
    let advanced = advance(terms, *tally, at);
    if advanced.spent > scaled(terms, capacity) {
        *tally = advanced;
        set(terms, tally, scaled(terms, capacity));
    }
}

/// Gives back what still counts of `amount`, which is part of a charge of `cost`.
pub(super) fn refund(
    terms: &Terms,
    tally: &mut Tally,
    receipt: Receipt,
    cost: u64,
    amount: u64,
    end: End,
) {
    let still_counts = match end {
        // A refusal has to cost nothing, so the refill is taken to have gone to earlier spending
        // first: the charge counts in full until the bucket would have run that low.
        End::NeverRan => drained(terms, Micros(receipt.mark) - tally.at),
        End::Price(_) => scaled(terms, cost).saturating_sub(drained(terms, tally.at - receipt.at)),
    };
    set(terms, tally, tally.spent.saturating_sub(scaled(terms, amount).min(still_counts)));
}

/// Only the last place in a queue is given back. Those behind any other keep their times, so that
/// place would be given out twice.
pub(super) fn leave_queue(terms: &Terms, tally: &mut Tally, receipt: Receipt, amount: u64) {
    let is_last = receipt.mark == tally.expires.0;
    give_back(terms, tally, if is_last { amount } else { 0 });
}

pub(super) fn give_back(terms: &Terms, tally: &mut Tally, amount: u64) {
    set(terms, tally, tally.spent.saturating_sub(scaled(terms, amount)));
}

#[inline(always)]
pub(crate) fn scaled(terms: &Terms, units: u64) -> u128 {
    u128::from(units) * u128::from(terms.period.0)
}

#[inline(always)]
pub(super) fn time_to_drain(terms: &Terms, parts: u128) -> Micros {
    Micros(div_ceil(parts, terms.count)).min(HORIZON)
}

#[inline(always)]
fn drained(terms: &Terms, elapsed: Micros) -> u128 {
    u128::from(elapsed.0) * u128::from(terms.count)
}

#[inline(always)]
pub(super) fn set(terms: &Terms, tally: &mut Tally, spent: u128) {
    tally.spent = spent;
    tally.expires = tally.at + time_to_drain(terms, spent);
}
