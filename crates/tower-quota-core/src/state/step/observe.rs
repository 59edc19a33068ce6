//! Bringing this process's mirror of a key into line with a remote store.

use super::Stepper;
use crate::algorithm::bucket;
use crate::change::Adjust;
use crate::offences::Offences;
use crate::rule::Algorithm;
use crate::tally::{Seen, Tally};
use crate::time::Micros;

impl Stepper<'_> {
    pub(crate) fn seen(&mut self) -> Seen {
        self.read(None);
        let (in_flight, blocked_for) = (self.pending(), self.blocked_for());
        Seen {
            tally: self.current,
            in_flight,
            blocked_for,
            offences: self.offences(),
            is_partial: false,
        }
    }

    /// Replaces the spending, the block and the offences by what a remote store has.
    pub(crate) fn observe(&mut self, seen: &Seen) {
        // A charge in flight may have been made in an outage, and not have been sent yet.
        let has_unsent =
            seen.is_partial || self.state.full().is_some_and(|record| record.in_flight > 0);
        let blocked_for =
            if has_unsent { self.state.blocked_for(self.now.monotonic) } else { Micros::ZERO };
        let seen = &Seen { blocked_for: seen.blocked_for.max(blocked_for), ..*seen };
        if !has_unsent {
            self.state.set_offences(Offences::default());
        }
        let until = self.now.monotonic + (seen.offences.until - seen.tally.at);
        self.add_offences(Offences { until, ..seen.offences });
        if has_unsent && self.current.spent > seen.tally.spent {
            return self.adjust(Adjust::Block(seen.blocked_for));
        }
        self.count_request();
        self.save_slower_plans_bucket();
        let (terms, now) = (self.terms, self.now.monotonic);
        self.current =
            Tally { at: now, expires: now + (seen.tally.expires - seen.tally.at), ..seen.tally };
        let unit = if terms.is_bucket() { bucket::scaled(&terms, 1) } else { 1 };
        let in_flight = unit * u128::from(seen.in_flight);
        let settled = Tally { spent: self.current.spent.saturating_sub(in_flight), ..self.current };
        let (is_log, tracks_settled) =
            (terms.algorithm == Algorithm::SlidingLog, self.tracks_settled());
        let is_blocked = seen.blocked_for > Micros::ZERO;
        if is_log || tracks_settled || is_blocked || self.state.full().is_some() {
            let record = self.state.full_mut();
            record.blocked_until = if is_blocked { now + seen.blocked_for } else { Micros::ZERO };
            record.settled = if tracks_settled { settled } else { Tally::default() };
            if is_log {
                let rare = record.rare.get_or_insert_default();
                rare.log.summarize(&terms, &self.current);
                rare.settled_log.summarize(&terms, &record.settled);
            }
        }
        self.keep();
    }
}
