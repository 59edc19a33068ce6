//! Carrying a state over from one process to the next.

use super::{Form, State};
use crate::tally::Tally;
use crate::time::Micros;

impl State {
    /// Readies a state that another process has left: its times move by `shift` microseconds, its
    /// slots are freed, and its charges in flight stay charged, as those of a caller who hangs up do.
    pub fn take_over(&mut self, shift: i64) {
        if let Form::Full(record) = &mut self.0 {
            record.in_flight = 0;
            if std::mem::take(&mut record.pending) > 0 {
                let rare = record.rare.get_or_insert_default();
                rare.settled_log = rare.log.clone();
                (record.settled, rare.excused_until) = (record.tally, record.tally.expires);
            }
        }
        self.shift(shift);
    }

    pub(crate) fn shift(&mut self, shift: i64) {
        let moved = |time: Micros| {
            if time == Micros::ZERO { time } else { Micros(time.0.saturating_add_signed(shift)) }
        };
        let moved_tally =
            |tally: Tally| Tally { at: moved(tally.at), expires: moved(tally.expires), ..tally };
        if let Form::Full(record) = &mut self.0 {
            (record.settled, record.blocked_until) =
                (moved_tally(record.settled), moved(record.blocked_until));
            if let Some(rare) = &mut record.rare {
                rare.excused_until = moved(rare.excused_until);
                rare.offences.until = moved(rare.offences.until);
                for tally in &mut rare.slower {
                    *tally = moved_tally(*tally);
                }
                for (time, _) in rare.log.entries.iter_mut().chain(&mut rare.settled_log.entries) {
                    *time = moved(*time);
                }
            }
        }
        self.set_tally(moved_tally(self.tally()));
    }
}
