//! Windows aligned to UTC or to a calendar. The tally expires when its window ends.

use super::{MAX_SPENT, Tally, Terms, until_boundary};
use crate::calendar::{MONTH_GAP, Realign, SHORTEST};
use crate::charge::Receipt;
use crate::time::{Micros, Now};

/// An end that is this near the calendar's is the same end, read from another clock.
const SLACK: Micros = Micros::from_seconds(600);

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
        Realign::ToMonday if stored.at + terms.period < expires => Tally {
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
    let look = if terms.realign == Realign::Never {
        Micros(terms.period.0 / 2).min(SHORTEST)
    } else {
        SLACK
    };
    let (at, has_ended) = (now.monotonic, stored.expires > Micros::ZERO);
    let ahead = if has_ended { (stored.expires + look) - at } else { Micros::ZERO };
    let left = match terms.left {
        Micros::ZERO => ahead + until_boundary(now.utc + ahead, terms.period),
        left if ahead < left => left,
        left => left + terms.neighbours()[1],
    };
    // A month that ended on another billing day, within the last one, is the previous one too.
    let gap = Micros(terms.period.0 / 4).max(month_gap(terms));
    let is_next = has_ended && stored.expires + terms.period + gap > at + left;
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
    } else if (Micros(receipt.mark) + terms.period).0.abs_diff(tally.expires.0) < terms.period.0 / 4
    {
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
    let before_end = age + (tally.expires - tally.at);
    if before_end <= terms.period {
        tally.spent = change(tally.units()).min(MAX_SPENT).into();
    } else if terms.keeps_previous && before_end <= terms.period + terms.neighbours()[0] {
        tally.previous = change(tally.previous).min(MAX_SPENT);
    }
}

/// Until when the state has to be kept for its total to be read as the previous one. The next month
/// can be longer than this one, or begin on another billing day.
pub(crate) fn kept_until(terms: &Terms, tally: &Tally) -> Micros {
    if tally.spent > 0 {
        tally.expires + terms.period + Micros(terms.period.0 / 8) + month_gap(terms)
    } else {
        tally.expires
    }
}

fn month_gap(terms: &Terms) -> Micros {
    if terms.period > MONTH_GAP { MONTH_GAP } else { Micros::ZERO }
}
