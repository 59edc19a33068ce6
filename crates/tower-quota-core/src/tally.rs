//! A key's spending.

use crate::limit::MAX_COUNT;
use crate::offences::Offences;
use crate::time::Micros;

/// Debt stops growing here, which keeps every figure exact in Redis's doubles too.
pub(crate) const MAX_SPENT: u64 = 1000 * MAX_COUNT;

/// What a key has spent. It never holds the limit, so a new limit applies at once.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(Rust, packed(8))]
pub struct Tally {
    /// Units; for a bucket, units times the period's microseconds.
    pub spent: u128,
    /// Units of the window before, for a sliding window or a fixed one that keeps it.
    pub previous: u64,
    /// When it was last brought up to date.
    pub at: Micros,
    /// From this time on the tally counts as empty, whether or not it has been swept.
    pub expires: Micros,
}

impl Tally {
    /// The spending of anything but a bucket.
    #[inline]
    pub(crate) fn units(&self) -> u64 {
        self.spent.min(MAX_SPENT.into()) as u64
    }
}

/// A key's spending as a remote store has it, for [`Rule::report`](crate::Rule::report).
#[derive(Clone, Copy, Debug, Default)]
pub struct Seen {
    /// Brought up to the time of the operation, on the store's own clock.
    pub tally: Tally,
    /// How many of its units are refundable charges in flight.
    pub in_flight: u64,
    /// How long the key stays blocked.
    pub blocked_for: Micros,
    /// Its offences, on the same clock as the tally.
    pub offences: Offences,
    /// The store may still hold changes to this key that it has not applied.
    pub is_partial: bool,
}
