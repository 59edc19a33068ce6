//! What this process last saw of each key in a remote store, and has spent since it went down.

use std::sync::Arc;

use crate::charge::Charge;
use crate::memory::Opened;
use crate::rule::Observer;
use crate::store::{self, Counters};
use crate::tally::Seen;
use crate::time::Micros;

/// Takes a remote store's reports into `mirror`. Other instances' slots are left out, since no release of
/// theirs would be seen in an outage.
pub(super) fn observer(mirror: Opened) -> Observer {
    Observer(Some(Arc::new(move |charge: &Charge, seen: &Seen| {
        if !charge.is_slot() {
            let may_insert = seen.tally.spent > 0
                || seen.tally.previous > 0
                || seen.blocked_for > Micros::ZERO
                || seen.offences.count > 0;
            let charge = rehashed(&mirror, charge);
            drop(mirror.update(&charge, may_insert, |mut step| step.observe(seen)));
        }
    })))
}

/// The same charge for a store in this process.
pub(super) fn rehashed(counters: &(impl Counters + ?Sized), charge: &Charge) -> Charge {
    Charge { key: store::rehashed(charge.key, counters), ..*charge }
}
