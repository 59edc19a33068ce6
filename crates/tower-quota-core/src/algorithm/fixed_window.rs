//! Windows aligned to UTC or to a calendar. The tally expires when its window ends.

use super::{MAX_SPENT, Tally, Terms, until_boundary};
use crate::calendar::Realign;
use crate::charge::Receipt;
use crate::dates::{Dates, QUARTER_HOUR, quarter_hours};
use crate::time::{Micros, Now};

/// How far the wall clock can drift from the monotonic one while a request is in flight.
const DRIFT: Micros = Micros::from_seconds(600);
const TWO_DAYS: Micros = Micros::from_seconds(2 * 86_400);
/// Less than any month, in any two time zones.
const MONTH_GAP: Micros = Micros::from_seconds(26 * 86_400);
/// For this many quarters of a period after its end, a metered window can be the previous one, or overlap
/// the one that the calendar gives as that. It is two periods, and a quarter more because they vary in length.
const KEPT_QUARTERS: u64 = 9;

#[inline]
pub(super) fn advance(terms: &Terms, stored: Tally, now: Now) -> Tally {
    let at = now.monotonic;
    if at >= stored.expires {
        return open(terms, stored, now);
    }
    let expires = at + terms.left;
    match terms.realign {
        Realign::Never => Tally { at, ..stored },
        _ if is_near_a_boundary(terms, stored.expires - at) => Tally { at, ..stored },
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
    // After a change of time zone, or a step back of the wall clock, a boundary can lie just after the
    // last window's end. The sliver up to it joins the next window, and grants no quota of its own.
    let (at, has_ended) = (now.monotonic, stored.expires > Micros::ZERO);
    let ahead =
        if has_ended { (stored.expires + longest_sliver(terms)) - at } else { Micros::ZERO };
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

pub(super) fn refund(
    terms: &Terms,
    tally: &mut Tally,
    dates: Dates,
    receipt: Receipt,
    amount: u64,
) {
    let (end, sliver) = (Micros(receipt.mark), longest_sliver(terms));
    let is_current = match (dates.open_at(), dates.bounds()) {
        // A charge from an earlier month was to end before this one is known to have been open.
        (Some([open_at, last_end]), _) => {
            let end_in_utc = end + last_end - tally.expires;
            end_in_utc > open_at + DRIFT
        }
        // The window after a shortened month can end just when that month was first going to.
        (_, Some([_, start, last_end])) if last_end - start + sliver < terms.period => false,
        _ => end == tally.expires,
    };
    if is_current {
        tally.spent = tally.spent.saturating_sub(amount.into());
    } else if terms.keeps_previous || dates.bounds().is_some() {
        // A charge from a window's last moments must not be taken for one from the next.
        let time = receipt.at.min(end - DRIFT.min(sliver));
        change_earlier(terms, tally, dates, tally.at - time, |units| units.saturating_sub(amount));
    }
}

/// Applies `change` to the total of the window that was open `age` ago, if that is still kept.
pub(super) fn change_earlier(
    terms: &Terms,
    tally: &mut Tally,
    dates: Dates,
    age: Micros,
    change: impl Fn(u64) -> u64,
) {
    let left = tally.expires - tally.at;
    let [length, previous_length] = match dates.bounds() {
        Some([before, start, end]) => [end - start, start - before],
        // It is taking in a sliver.
        None if left > terms.period => [left + longest_sliver(terms), Micros::ZERO],
        None => [terms.period, terms.neighbours()[0]],
    };
    if age + left <= length {
        tally.spent = change(tally.units()).min(MAX_SPENT).into();
    } else if terms.keeps_previous && age + left <= length + previous_length {
        tally.previous = change(tally.previous).min(MAX_SPENT);
    }
}

/// Until when a metered window has to be kept.
pub(crate) fn kept_until(terms: &Terms, tally: &Tally) -> Micros {
    tally.expires + Micros(terms.period.0 * KEPT_QUARTERS / 4)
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
    // They are out of date if the wall clock has been stepped since they were stored.
    let is_fresh = |end: Micros| quarter_hours(end) == quarter_hours(last_end);
    let open_at = known.open_at().filter(|&[_, end]| is_fresh(end));
    let known = known.bounds().filter(|&[.., end]| is_fresh(end));
    let usual_start = match terms.left {
        Micros::ZERO => now.utc - Micros(now.utc.0 % terms.period.0),
        left => now.utc + left - terms.period,
    };
    let (is_open, has_ended) = (current.at < stored.expires, stored.expires > Micros::ZERO);
    let ends_early = is_open
        && current.expires != stored.expires
        && is_before_monday(terms, stored, current.expires);
    let last_end = if ends_early { usual_start } else { last_end };
    let [before, start] = if is_open && !ends_early {
        let last_write = Micros(utc(stored.at).0 / QUARTER_HOUR.0 * QUARTER_HOUR.0);
        let guess = (last_end - terms.period).min(last_write);
        match known {
            Some([before, start, _]) => [before, start],
            None if terms.keeps_previous => [guess - previous_period, guess],
            None => [open_at.map_or(last_write, |[time, _]| time); 2],
        }
    } else if has_ended && last_end + longest_gap(terms) > usual_start {
        [known.map_or(last_end - previous_period, |[_, start, _]| start), last_end]
    } else {
        // The dates of an idle window leave out the last one that was stored.
        let earliest = if has_ended { last_end } else { Micros::ZERO };
        [earliest.max(usual_start - previous_period), usual_start]
    };
    Dates::new([before, start, utc(current.expires)])
}

/// Whether a window that has `left` to run ends within a sliver of one of the calendar's boundaries. It then
/// runs to its end, so that instances which disagree about the time zone neither cut it short nor merge two.
fn is_near_a_boundary(terms: &Terms, left: Micros) -> bool {
    let since_start = terms.period + left - terms.left;
    let boundaries = [Micros::ZERO, terms.period, terms.period + terms.neighbours()[1]];
    boundaries.iter().any(|boundary| boundary.0.abs_diff(since_start.0) <= longest_sliver(terms).0)
}

/// Whether all of `stored` was spent before the weeks that end at `expires`.
fn is_before_monday(terms: &Terms, stored: &Tally, expires: Micros) -> bool {
    terms.realign == Realign::ToMonday && stored.at + terms.period < expires
}

/// A change of calendar can leave a sliver of a window. Up to this length, it is joined to the next one.
fn longest_sliver(terms: &Terms) -> Micros {
    Micros(terms.period.0 / 2).min(TWO_DAYS)
}

/// A window that ended less than this before the next began is still its previous one. Between the two can lie
/// a sliver and a difference in length or, after a new billing day, most of a month.
fn longest_gap(terms: &Terms) -> Micros {
    let gap = Micros(terms.period.0 / 8) + longest_sliver(terms);
    gap.max(if terms.period > MONTH_GAP { MONTH_GAP } else { Micros::ZERO })
}
