//! The dates of a metered caller's months, which a change of billing day takes off the calendar.
//!
//! A store keeps only the end of a key's month. So the request that changes the day is noted in the
//! list of callers, and the dates are worked out from those notes.

use tower_quota_core::{Charge, Micros, Period, Rule, Standing};

use super::roster::Listed;

/// Months end at midnight, so two ends that are this near are the same one.
const HALF_DAY: Micros = Micros::from_seconds(43_200);

/// In UTC: the start of the month before, the start of this one, and its end.
pub(super) type Months = [Micros; 3];

/// When the month in which the key last spent ends, in UTC.
fn last_end(standing: &Standing, now: Micros) -> Option<Micros> {
    let span = Micros::from_seconds(standing.last_window_ends.unsigned_abs().into());
    (span > Micros::ZERO)
        .then(|| if standing.last_window_ends > 0 { now + span } else { now - span })
}

fn is_same_end(one: Micros, other: Micros) -> bool {
    one.0.abs_diff(other.0) < HALF_DAY.0
}

/// If this charge has changed the caller's billing day: when its month would have ended otherwise.
pub(super) fn end_before_change(
    rule: &Rule,
    charge: &Charge,
    standing: &Standing,
    now: Micros,
) -> Option<Micros> {
    let last = last_end(standing, now).filter(|_| charge.limit.period() == Period::Month)?;
    if is_same_end(last, now + standing.reset) {
        return None;
    }
    let [_, start, ..] = rule.windows(charge, now);
    (!is_same_end(last, start) && Rule::is_previous_month(last, start)).then_some(last)
}

/// The periods of `standing`'s totals. `listed` has the caller's records, the newest first.
pub(super) fn periods(
    rule: &Rule,
    charge: &Charge,
    standing: &Standing,
    listed: &[Listed],
    now: Micros,
) -> Months {
    let calendar = |day: u8, time: Micros| {
        let mut charge = *charge;
        charge.billing_day = day;
        rule.windows(&charge, time)
    };
    let usual = |day, time| {
        let [before, start, end, _] = calendar(day, time);
        [before, start, end]
    };
    let Some(last) = last_end(standing, now).filter(|_| charge.limit.period() == Period::Month)
    else {
        return usual(charge.billing_day, now);
    };
    let records = listed.iter().rev().filter(|record| record.charged.period() == Period::Month);
    let ending_at = |end: Micros| {
        // A short month ends on one date for several billing days, so the one that it had goes first.
        let had = records.clone().map(|record| usual(record.billing_day, record.seen));
        let days = [charge.billing_day].into_iter().chain(1..=31);
        let mut all = had.chain(days.map(|day| usual(day, end - HALF_DAY)));
        all.find(|months| is_same_end(months[2], end))
    };

    // Each change, and then this reading, does to the dates what it does to the store's window.
    let changes = records
        .clone()
        .filter_map(|record| Some((record.seen, record.billing_day, record.replaced_end?)));
    let mut months = Months::default();
    for (time, day, last) in changes.chain([(now, charge.billing_day, last)]) {
        let [before, start, end] = match ending_at(last) {
            _ if is_same_end(months[2], last) => months,
            Some([_, start, end]) if start == months[2] => [months[1], start, end],
            Some([before, start, end]) => {
                [ending_at(start).map_or(before, |month| month[1]), start, end]
            }
            None => usual(day, last - HALF_DAY),
        };
        let [_, new_start, new_end, next_end] = calendar(day, time);
        months = match day {
            0 if time < end => [before, start, end],
            _ if time < end => [before, start, new_end],
            _ if !Rule::is_previous_month(end, new_start) => usual(day, time),
            0 if Rule::is_too_short_a_month(new_end - end) => [start, end, next_end],
            _ => [start, end, new_end],
        };
    }
    months
}
