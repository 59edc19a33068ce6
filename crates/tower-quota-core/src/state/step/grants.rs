//! When a grant ends, what was spent from it must not count against the ordinary limit.
//!
//! Each charge says when its grants end, and whichever step next reads the key applies that. So there
//! is no operation that could be lost, torn or repeated.

use super::Stepper;
use crate::algorithm::{Terms, bucket};
use crate::charge::GrantEnd;
use crate::rule::Algorithm;
use crate::state::Form;
use crate::tally::Tally;
use crate::time::Micros;

impl<const SHAPE: u8> Stepper<'_, SHAPE> {
    /// How long ago a grant ended, if it has by this store's clock.
    pub(super) fn since(&self, end: GrantEnd) -> Option<Micros> {
        let applies =
            matches!(self.terms.algorithm, Algorithm::TokenBucket | Algorithm::SlidingWindow);
        (applies && Micros::ZERO < end.at && end.at <= self.now.utc).then(|| self.now.utc - end.at)
    }

    #[cold]
    pub(super) fn end_grants(&mut self) {
        for end in [self.charge.ended_grant, self.charge.open_grant] {
            let Some(since) = self.since(end) else { continue };
            let (at, mut tally) = (self.now.monotonic - since, self.state.tally());
            write_off(&self.terms, &mut tally, at, end.capacity);
            self.state.set_tally(tally);
            if let Form::Full(record) = &mut self.state.0 {
                let slower = record.rare.iter_mut().flat_map(|rare| &mut rare.slower);
                for tally in slower.chain([&mut record.settled]) {
                    write_off(&self.terms, tally, at, end.capacity);
                }
            }
        }
        if self.terms.is_bucket() && self.since(self.charge.open_grant).is_some() {
            self.terms.capacity = self.terms.capacity.min(self.charge.open_grant.capacity);
        }
    }
}

/// Forgets what `tally` held beyond `capacity` at the time `at`.
fn write_off(terms: &Terms, tally: &mut Tally, at: Micros, capacity: u64) {
    // A sliding window's grant ends with a window.
    let ended = |periods: u64| {
        (at.0 + periods * terms.period.0).abs_diff(tally.expires.0) < terms.period.0 / 2
    };
    match terms.algorithm {
        Algorithm::TokenBucket if tally.at < at => bucket::write_off(terms, tally, at, capacity),
        Algorithm::SlidingWindow if ended(1) => tally.spent = tally.units().min(capacity).into(),
        Algorithm::SlidingWindow if ended(2) => tally.previous = tally.previous.min(capacity),
        _ => {}
    }
}
