//! The boxed form of a state, for a key that has more than its counters.

use super::{Queue, Rank};
use crate::algorithm::Log;
use crate::offences::Offences;
use crate::tally::Tally;
use crate::time::Micros;

#[derive(Debug, Default)]
pub(super) struct Full {
    pub(super) rank: Rank,
    pub(super) tally: Tally,
    /// The same spending less the charges that may yet be refunded. It is kept for blocks, and for
    /// a token bucket while `pending` is not zero.
    pub(super) settled: Tally,
    /// The sum of the refundable charges in flight.
    pub(super) pending: u64,
    pub(super) blocked_until: Micros,
    /// Slots held, or refundable charges not yet ended.
    pub(super) in_flight: u64,
    pub(super) rare: Option<Box<Rare>>,
}

/// Boxed again, so that a key with only a block or a refundable charge takes no room for it.
#[derive(Debug, Default)]
pub(super) struct Rare {
    pub(super) log: Log,
    pub(super) settled_log: Log,
    /// A bucket as slower limits left it, before a faster one spent from the same key.
    pub(super) slower: Vec<Tally>,
    pub(super) queue: Queue,
    /// No block starts before this.
    pub(super) excused_until: Micros,
    pub(super) offences: Offences,
}

impl Full {
    pub(super) fn refills(&self) -> Micros {
        let slower = self.rare.iter().flat_map(|rare| &rare.slower);
        let tallies = [&self.tally, &self.settled].into_iter().chain(slower);
        let forgotten = self.rare.as_ref().map_or(Micros::ZERO, |rare| rare.offences.until);
        tallies.map(|tally| tally.expires).fold(self.blocked_until.max(forgotten), Micros::max)
    }

    pub(super) fn is_pinned(&self) -> bool {
        self.in_flight > 0 || self.rare.as_ref().is_some_and(|rare| !rare.queue.is_empty())
    }

    pub(super) fn is_only_a_tally(&self) -> bool {
        !self.is_pinned()
            && self.rare.as_ref().is_none_or(|rare| {
                rare.log.is_empty()
                    && rare.slower.is_empty()
                    && rare.excused_until.max(rare.offences.until) <= self.tally.at
            })
            && self.settled == Tally::default()
            && self.blocked_until == Micros::ZERO
    }

    /// Wakes the waiters for whom there is a slot.
    pub(super) fn wake(&self) {
        if let Some(rare) = &self.rare {
            rare.queue.wake(self.in_flight);
        }
    }
}
