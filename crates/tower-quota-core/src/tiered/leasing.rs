//! Asking the remote store for shares, and giving back what is left of them.
//!
//! A share is one refundable charge in the remote store, which ends at the price of what was drawn from it. So
//! shares need no protocol of their own, and survive an outage as any refund does.
//!
//! - Only a [busy](super::busy) key gets a lease. Requests for other keys go to the store one by one.
//! - A share covers about 0.4 s of demand, and the next is asked for when half of it is spent.
//! - It is at most 1/32 of the quota that is left. An instance holds up to two, so one that is killed leaves at
//!   most 1/16 counted as spent.
//! - None is taken for fewer than 8 requests. So with fewer than 256 requests left, each goes to the store.
//! - What is unspent goes back after 0.9 s, when the share's window ends, at a flush, or when the process exits.
//!
//! A share is paid for first, so a fixed or sliding window never admits more than its limit. In any span of time,
//! a token bucket admits at most what it would in a span one second longer.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tokio::runtime::Handle;

use super::busy::{BUSY_REQUESTS, BusyKeys};
use super::lease::{Followup, Lease, Share, share_size};
use super::{Tiers, milliseconds};
use crate::change::End;
use crate::charge::{Charge, Outcome, Receipt, Standing};
use crate::rule::Algorithm;
use crate::sync::{Mutex, lock};
use crate::time::Micros;

/// A share goes back after this long, which is also how late a reset or a block elsewhere can be felt.
const LIFE: Micros = Micros(900_000);

#[derive(Default)]
pub(super) struct Leasing {
    busy: BusyKeys,
    /// The charge and the id of each share that is held.
    held: Mutex<HashSet<(Charge, u64)>>,
}

impl Tiers {
    #[inline]
    fn with_lease<T>(
        &self,
        charge: &Charge,
        may_start: bool,
        change: impl FnOnce(&mut Lease, Micros) -> T,
    ) -> Option<T> {
        let change = |lease: &mut Lease| change(lease, self.clock.now().monotonic);
        self.leases.change(self.mirror.table_id(charge), charge, may_start, change)
    }

    /// Admits the charge from a share, if there is one.
    #[inline]
    pub(super) fn draw(self: &Arc<Self>, charge: &Charge) -> Option<Outcome> {
        if !self.rules[charge.policy].leases {
            return None;
        }
        let mut followup = Followup::default();
        let outcome =
            self.with_lease(charge, false, |lease, now| lease.draw(charge, now, &mut followup))?;
        for share in &followup.finished {
            self.give_back(charge, share);
        }
        if let Some(size) = followup.wanted {
            self.ask_for_share(charge, size);
        }
        outcome
    }

    /// Admits a request from shares, if they can pay for all of it.
    #[inline]
    pub(super) fn draw_all(self: &Arc<Self>, charges: &[Charge]) -> Option<Vec<Outcome>> {
        if !charges.iter().all(|charge| self.rules[charge.policy].leases) {
            return None;
        }
        let outcomes: Vec<_> = charges.iter().map_while(|charge| self.draw(charge)).collect();
        if outcomes.len() == charges.len() {
            return Some(outcomes);
        }
        for (charge, receipt) in
            charges.iter().zip(outcomes.into_iter().filter_map(|outcome| outcome.receipt))
        {
            self.end_drawn(charge, receipt, 0);
        }
        None
    }

    /// Counts a request that the remote store has admitted, and starts a lease if its key is busy.
    pub(super) fn consider_lease(
        self: &Arc<Self>,
        charge: &Charge,
        standing: Standing,
        now: Micros,
    ) {
        let Some(time) = self.leasing.busy.count(charge, now) else { return };
        let units = BUSY_REQUESTS.saturating_mul(charge.cost);
        let Some(size) = share_size(units, time, charge.cost, standing.remaining) else { return };
        let start = |lease: &mut Lease, _| {
            let was_idle = lease.is_idle();
            lease.is_asking |= was_idle;
            was_idle
        };
        if self.with_lease(charge, true, start) == Some(true) {
            self.ask_for_share(charge, size);
        }
    }

    fn ask_for_share(self: &Arc<Self>, charge: &Charge, size: u64) {
        let charge = Charge { cost: size, refundable: true, ..*charge };
        let mut holder = Holder { tiers: Arc::clone(self), charge, id: None };
        if let Ok(runtime) = Handle::try_current() {
            runtime.spawn(async move {
                if let Some(ends) = holder.take_share().await {
                    holder.tiers.clock.sleep_until(ends).await;
                }
            });
        }
    }

    /// Ends a share of `charge`'s key at the price of what was drawn from it.
    fn give_back(&self, charge: &Charge, share: &Share) {
        // The share may be from before a reload, which can have moved its policy.
        let share = &Share { charge: Charge { policy: charge.policy, ..share.charge }, ..*share };
        lock(&self.leasing.held).remove(&(share.charge, share.id));
        self.report_metrics(share, true);
        drop(self.end_remote(&share.charge, share.receipt, End::Price(share.drawn)));
    }

    /// Gives back the key's share with this id, or all of its shares.
    pub(super) fn end_lease(&self, charge: &Charge, id: Option<u64>) {
        let shares = self.with_lease(charge, false, |lease, _| lease.remove(id));
        for share in &shares.unwrap_or_default() {
            self.give_back(charge, share);
        }
    }

    pub(super) fn end_leases(&self) {
        let held: Vec<_> = lock(&self.leasing.held).iter().copied().collect();
        for (charge, id) in held {
            self.end_lease(&charge, Some(id));
        }
    }

    /// Replaces a charge that was drawn from a share by its price.
    pub(super) fn end_drawn(&self, charge: &Charge, receipt: Receipt, price: u64) {
        let reprice = |lease: &mut Lease, _| lease.reprice(receipt.id, charge.cost, price);
        if price == charge.cost || self.with_lease(charge, false, reprice) == Some(true) {
            return;
        }
        // Its share has ended, so the remote store counts it as settled.
        let settled = Charge { refundable: false, ..*charge };
        let age = self.clock.now().monotonic - receipt.at;
        if let Some(change) = self.repricing(charge, price, age) {
            self.adjust_mirror(&settled, change);
            drop(self.remote.adjust(&settled, change));
        }
    }

    #[cfg_attr(not(feature = "metrics"), expect(unused_variables))]
    fn report_metrics(&self, share: &Share, has_ended: bool) {
        #[cfg(feature = "metrics")]
        {
            use crate::telemetry::{LEASE_CALLS, LEASE_HELD_UNITS, LEASE_RETURNED_UNITS};

            let policy = [("policy", &*self.rules[share.charge.policy].name)];
            let (held, size) = (LEASE_HELD_UNITS.series(&policy), share.charge.cost);
            LEASE_CALLS.series(&policy).increment(1);
            if has_ended {
                held.decrement(size as f64);
                LEASE_RETURNED_UNITS.series(&policy).increment(size - share.drawn);
            } else {
                held.increment(size as f64);
            }
        }
    }
}

/// Lives in a share's task, so that the share goes back however that ends, as it does at exit.
struct Holder {
    tiers: Arc<Tiers>,
    charge: Charge,
    /// `None` until the share has been paid for.
    id: Option<u64>,
}

impl Holder {
    /// Returns when the share ends.
    async fn take_share(&mut self) -> Option<Micros> {
        let Self { tiers, charge, .. } = &*self;
        let asked = tiers.clock.now().monotonic;
        let Outcome { standing, receipt, .. } = tiers.remote.admit(&[*charge]).await.ok()?.pop()?;
        let standing = standing?;
        let receipt = Receipt { received: milliseconds(asked), ..receipt? };
        // The store decided after the time of asking, so its window cannot end before this.
        let expires = asked + (Micros(receipt.mark) - receipt.at);
        let algorithm = tiers.rules[charge.policy].algorithm.for_limit(&charge.limit);
        let (last, window_ends) = match algorithm {
            Algorithm::FixedWindow => (expires, Some(tiers.clock.now().monotonic + standing.reset)),
            Algorithm::SlidingWindow => (expires - charge.limit.period().length(), None),
            _ => (asked + LIFE, None),
        };
        let (id, ends) = (tiers.next_id.fetch_add(1, Relaxed), last.min(asked + LIFE));
        let share =
            Share { charge: *charge, receipt, id, drawn: 0, standing, asked, ends, window_ends };
        lock(&tiers.leasing.held).insert((*charge, id));
        tiers.report_metrics(&share, false);
        tiers.with_lease(charge, true, |lease, _| {
            lease.add(share);
            lease.is_asking = false;
        });
        self.id = Some(id);
        Some(ends)
    }
}

impl Drop for Holder {
    fn drop(&mut self) {
        match self.id {
            Some(id) => self.tiers.end_lease(&self.charge, Some(id)),
            None => {
                self.tiers.with_lease(&self.charge, false, |lease, _| lease.is_asking = false);
            }
        }
    }
}
