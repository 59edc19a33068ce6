//! What this process last saw of each key in a remote store, and has spent since it went down.

use std::fmt;

use crate::algorithm::Tally;
use crate::charge::Charge;
use crate::memory::Opened;
use crate::store::Counters;
use crate::time::Micros;

/// A key's spending as a remote store has it, for [`Rule::report`](crate::Rule::report).
#[derive(Clone, Copy, Debug, Default)]
pub struct Seen {
    /// Brought up to the time of the operation, on the store's own clock.
    pub tally: Tally,
    /// How many of its units are refundable charges in flight.
    pub in_flight: u64,
    /// How long the key stays blocked.
    pub blocked_for: Micros,
    /// The store may still hold changes to this key that it has not applied.
    pub is_partial: bool,
}

/// Where a rule's reports go. It is no part of what the rule says.
#[derive(Clone, Default)]
pub(crate) struct Mirror(pub(super) Option<Opened>);

impl Mirror {
    /// Other instances' slots are left out, since no release of theirs would be seen in an outage.
    pub(crate) fn observe(&self, charge: &Charge, seen: &Seen) {
        if let Some(memory) = self.0.as_ref().filter(|_| !charge.is_slot()) {
            let may_insert =
                seen.tally.spent > 0 || seen.tally.previous > 0 || seen.blocked_for > Micros::ZERO;
            drop(
                memory.update(&rehashed(memory, charge), may_insert, |mut step| step.observe(seen)),
            );
        }
    }
}

/// The same charge for a store in this process.
pub(super) fn rehashed(counters: &(impl Counters + ?Sized), charge: &Charge) -> Charge {
    Charge { key: charge.key.rehashed(counters), ..*charge }
}

impl fmt::Debug for Mirror {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.0.is_some() { "Mirror" } else { "NoMirror" })
    }
}
