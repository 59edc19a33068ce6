//! Windows aligned to UTC or to a calendar. The tally expires when its window ends.

use super::{MAX_SPENT, Tally, Terms, until_boundary};
use crate::calendar::Realign;
use crate::charge::Receipt;
use crate::dates::{Dates, quarter_hours};
use crate::time::{Micros, Now};

/// An end that is this near the calendar's is the same end, read from another clock.
const SLACK: Micros = Micros::from_seconds(600);
const TWO_DAYS: Micros = Micros::from_seconds(2 * 86_400);
/// Less than any month, in any two time zones.
const MONTH_GAP: Micros = Micros::from_seconds(26 * 86_400);

#[inline]
pub(super) fn advance(terms: &Terms, stored: Tally, now: Now) -> Tally {
    let at = now.monotonic;
    if at >= stored.expires {
        return open(terms, stored, now);
    }
    let expires = at + terms.left;
    match terms.realign {
        Realign::Never => Tally { at, ..stored },
        _ if stored.expires.0.abs_diff(expires.0) <= SLACK.0 => Tally { at, ..stored },
        _ if is_before_monday(terms, &stored, expires) => Tally {
            spent: 0,
            previous: if terms.keeps_previous { stored.units() } else { 0 },
            at,
            expires,
        },
        _ => Tally { at, expires, ..stored },
    }
}

fn open(terms: &Terms, stored: Tally, now: Now) -> Tally {
    // After the wall clock steps back, the boundary just passed lies ahead again. Looking from
    // the middle of the next window keeps that sliver from granting a second quota.
    let look = if terms.realign == Realign::Never { longest_sliver(terms) } else { SLACK };
    let (at, has_ended) = (now.monotonic, stored.expires > Micros::ZERO);
    let ahead = if has_ended { (stored.expires + look) - at } else { Micros::ZERO };
    let left = match terms.left {
        Micros::ZERO => ahead + until_boundary(now.utc + ahead, terms.period),
        left if ahead < left => left,
        left => left + terms.neighbours()[1],
    };
    let is_next = has_ended && stored.expires + terms.period + longest_gap(terms) > at + left;
    let previous = if terms.keeps_previous && is_next { stored.units() } else { 0 };
    Tally { spent: 0, previous, at, expires: at + left }
}

#[inline]
pub(super) fn wait(terms: &Terms, tally: &Tally, cost: u64) -> Micros {
    if tally.units() + cost <= terms.count { Micros::ZERO } else { tally.expires - tally.at }
}

pub(super) fn refund(terms: &Terms, tally: &mut Tally, receipt: Receipt, amount: u64) {
    if receipt.mark == tally.expires.0 {
        tally.spent = tally.spent.saturating_sub(amount.into());
    } else if (Micros(receipt.mark) + terms.period).0.abs_diff(tally.expires.0) < leeway(terms).0 {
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
    let before_end = age + left;
    // A window that has taken in a sliver began more than a period before its end.
    if before_end <= terms.period || left > terms.period && age <= longest_sliver(terms) {
        tally.spent = change(tally.units()).min(MAX_SPENT).into();
    } else if terms.keeps_previous && before_end <= terms.period + terms.neighbours()[0] {
        tally.previous = change(tally.previous).min(MAX_SPENT);
    }
}

/// Until when the state has to be kept: for as long as the previous window can overlap this one.
pub(crate) fn kept_until(terms: &Terms, tally: &Tally) -> Micros {
    let kept = if tally.spent > 0 { Micros(terms.period.0 * 9 / 4) } else { Micros::ZERO };
    tally.expires + kept
}

/// The dates of the `current` tally. It has been advanced from `stored`, which had the dates `known`.
pub(crate) fn dates(
    terms: &Terms,
    stored: &Tally,
    known: Dates,
    current: &Tally,
    now: Now,
) -> Dates {
    let utc = |time: Micros| now.utc + time - now.monotonic;
    let (last_end, [previous_period, _]) = (utc(stored.expires), terms.neighbours());
    // They are unknown, or out of date, if the key was last written without `keeps_previous`.
    let known = known.bounds().filter(|[.., end]| quarter_hours(*end) == quarter_hours(last_end));
    let usual_start = match terms.left {
        Micros::ZERO => now.utc - Micros(now.utc.0 % terms.period.0),
        left => now.utc + left - terms.period,
    };
    let is_open = current.at < stored.expires;
    let ends_early = is_open
        && current.expires != stored.expires
        && is_before_monday(terms, stored, current.expires);
    let last_end = if ends_early { usual_start } else { last_end };
    let [before, start] = if is_open && !ends_early {
        let guess = last_end - terms.period;
        known.map_or([guess - previous_period, guess], |[before, start, _]| [before, start])
    } else if stored.spent > 0 && last_end + longest_gap(terms) > usual_start {
        [known.map_or(last_end - previous_period, |[_, start, _]| start), last_end]
    } else {
        // The dates of an empty window leave out the last one that had spending.
        let earliest = if stored.spent > 0 { last_end } else { Micros::ZERO };
        [earliest.max(usual_start - previous_period), usual_start]
    };
    Dates::new([before, start, utc(current.expires)])
}

/// Whether all of `stored` was spent before the weeks that end at `expires`.
fn is_before_monday(terms: &Terms, stored: &Tally, expires: Micros) -> bool {
    terms.realign == Realign::ToMonday && stored.at + terms.period < expires
}

/// A change of calendar can leave a sliver of a window. Up to this length, it is joined to the next one.
fn longest_sliver(terms: &Terms) -> Micros {
    Micros(terms.period.0 / 2).min(TWO_DAYS)
}

/// By how much the next window can be longer than this one, with such a sliver.
fn leeway(terms: &Terms) -> Micros {
    Micros(terms.period.0 / 8) + longest_sliver(terms)
}

/// A window that ended less than this before the next began is still its previous one. A new billing
/// day can leave most of a month between the two.
fn longest_gap(terms: &Terms) -> Micros {
    leeway(terms).max(if terms.period > MONTH_GAP { MONTH_GAP } else { Micros::ZERO })
}
