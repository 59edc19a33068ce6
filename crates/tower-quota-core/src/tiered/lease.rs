//! The shares of one key's quota that this process has paid for ahead.

use std::collections::hash_map::{Entry, HashMap};

use smallvec::SmallVec;

use crate::charge::{Charge, Outcome, Receipt, Standing, Tier};
use crate::key::KeyHash;
use crate::limit::Period;
use crate::sync::{Mutex, lock};
use crate::time::Micros;

/// A share is meant to last this long, and the next is asked for when half of it is spent.
const SHARE_SPAN: Micros = Micros(400_000);
/// A share is at most what is left divided by this.
const PART_OF_REMAINING: u64 = 32;
/// A share for fewer requests than this saves too little.
const FEWEST_REQUESTS: u64 = 8;

/// The leases that have a share or are asking for one, by table, key and period. They outlast a reload.
#[derive(Debug, Default)]
pub(super) struct Leases([Mutex<Shard>; 32]);

type Shard = HashMap<(u64, KeyHash, Period), Lease>;

impl Leases {
    /// Runs `change` on the lease of the charge's key. With none, that happens only if it `may_start` one.
    #[inline]
    pub(super) fn change<T>(
        &self,
        table: u64,
        charge: &Charge,
        may_start: bool,
        change: impl FnOnce(&mut Lease) -> T,
    ) -> Option<T> {
        let mut shard = lock(&self.0[charge.key.0[0] as usize % self.0.len()]);
        let mut entry = match shard.entry((table, charge.key, charge.limit.period())) {
            Entry::Occupied(entry) => entry,
            Entry::Vacant(vacant) if may_start => vacant.insert_entry(Lease::default()),
            Entry::Vacant(_) => return None,
        };
        let result = change(entry.get_mut());
        if entry.get().is_idle() {
            entry.remove();
        }
        Some(result)
    }
}

#[derive(Debug, Default)]
pub(super) struct Lease {
    /// The oldest first.
    shares: SmallVec<[Share; 2]>,
    /// A request for another share is on its way.
    pub(super) is_asking: bool,
}

/// One refundable charge in the remote store, which ends at the price of what was drawn from it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Share {
    pub(super) charge: Charge,
    pub(super) receipt: Receipt,
    pub(super) id: u64,
    pub(super) drawn: u64,
    /// The key's standing once this was paid for, and the time of asking.
    pub(super) standing: Standing,
    pub(super) asked: Micros,
    /// Nothing is drawn from it after this.
    pub(super) ends: Micros,
    /// When its window ends, if it has a fixed one.
    pub(super) window_ends: Option<Micros>,
}

/// What has to be done after a draw, once the lease is unlocked.
#[derive(Default)]
pub(super) struct Followup {
    /// Shares to give back.
    pub(super) finished: SmallVec<[Share; 2]>,
    /// The size of a share to ask for.
    pub(super) wanted: Option<u64>,
}

/// The size of a share for a demand of `units` in every `time`. `None` if it would be too small to be worth taking.
pub(super) fn share_size(units: u64, time: Micros, cost: u64, remaining: u64) -> Option<u64> {
    let needed = u128::from(units) * u128::from(SHARE_SPAN.0) / u128::from(time.0.max(1000));
    let size = needed.min((remaining / PART_OF_REMAINING).into()) as u64;
    (size / cost.max(1) >= FEWEST_REQUESTS).then_some(size)
}

impl Lease {
    pub(super) fn is_idle(&self) -> bool {
        self.shares.is_empty() && !self.is_asking
    }

    pub(super) fn add(&mut self, share: Share) {
        self.shares.push(share);
    }

    /// Takes out the share with this id, or every share.
    pub(super) fn remove(&mut self, id: Option<u64>) -> SmallVec<[Share; 2]> {
        let (removed, kept) =
            self.shares.drain(..).partition(|share| id.is_none_or(|id| id == share.id));
        self.shares = kept;
        removed
    }

    /// Spends the charge from a share, if one can pay for all of it.
    #[inline]
    pub(super) fn draw(
        &mut self,
        charge: &Charge,
        now: Micros,
        followup: &mut Followup,
    ) -> Option<Outcome> {
        let pays = |share: &Share| {
            now < share.ends
                && share.drawn.saturating_add(charge.cost) <= share.charge.cost
                && share.charge.limit == charge.limit
        };
        while !pays(self.shares.first()?) {
            followup.finished.push(self.shares.remove(0));
        }
        self.shares[0].drawn += charge.cost;
        let (share, newest) = (&self.shares[0], self.shares.last()?);
        let drawn: u64 = self.shares.iter().map(|share| share.drawn).sum();
        if self.shares.len() == 1 && !self.is_asking && 2 * share.drawn >= share.charge.cost {
            followup.wanted =
                share_size(share.drawn, now - share.asked, charge.cost, share.standing.remaining);
            self.is_asking = followup.wanted.is_some();
        }
        // What is left in a share is of no use to a caller whose next request lands elsewhere.
        let remaining = newest.standing.remaining;
        let reset = newest
            .window_ends
            .map_or_else(|| charge.limit.time_to_refill(remaining), |end| end - now);
        let standing = Standing { used: newest.standing.used + drawn, reset, ..newest.standing };
        let receipt = Receipt { tier: Tier::Lease, ..Receipt::new(now, 0, 0).with_id(share.id) };
        Some(Outcome { standing: Some(standing), receipt: Some(receipt), ..Outcome::default() })
    }

    /// Replaces a charge of `cost` by its price. Returns false if its share is gone, or has too little left.
    pub(super) fn reprice(&mut self, id: u64, cost: u64, price: u64) -> bool {
        let Some(share) = self.shares.iter_mut().find(|share| share.id == id) else { return false };
        let drawn = share.drawn.saturating_sub(cost).saturating_add(price);
        let fits = drawn <= share.charge.cost;
        if fits {
            share.drawn = drawn;
        }
        fits
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lease_that_has_nothing_keeps_no_key() {
        let charge = Charge::new(0, KeyHash::default(), "1/s".parse().unwrap(), 1);
        let leases = Leases::default();
        leases.change(0, &charge, true, |_| {});
        assert_eq!(leases.change(0, &charge, false, |_| {}), None);
    }
}
