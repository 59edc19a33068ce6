//! Forgetting a caller's spending, and lifting its block.

use tower_quota_core::{Adjust, Charge};

use super::Snapshot;
use super::known_caller::KnownCaller;
use super::standing::Asked;
use crate::limiter::{Limiter, LimiterError};
use crate::matching::Caller;
use crate::usage::REFUSED;

impl Limiter {
    /// Forgets a caller's spending and offences and lifts its block, whichever plan it is on. Its next window goes by the
    /// billing day and the time zone as they are then. Its orders stay, and so does its usage in the ledger.
    ///
    /// Slots that are held stay held, and the charges that it forgets can no longer be refunded.
    pub async fn reset(&self, policy: &str, caller: impl Into<Caller>) -> Result<(), LimiterError> {
        let snapshot = Snapshot::of(self);
        let found = snapshot.look_up(policy, &caller.into()).await?;
        let (charge, policy) = (found.charge, &snapshot.policies[found.charge.policy]);
        for reset in snapshot.charge_for_each_period(&found) {
            snapshot.counters.adjust(&reset, Adjust::Reset).await?;
        }
        snapshot.orders.free_grants_from_their_window(&charge).await?;
        // The period now ends where the next window will.
        if let (Some(book), Some(note)) = (snapshot.books.of(policy.index), &found.note) {
            let Asked { charge, outcome, .. } = snapshot.ask(found.clone());
            let sighting = snapshot.as_now(&found, &charge, &outcome.await?);
            snapshot.books.keeper.add(book, &sighting, REFUSED, 0, || note.profile());
            snapshot.books.keeper.catch_up(charge.key).await;
        }
        Ok(())
    }

    /// Lifts the block that `block_for` has put on a caller, forgets its offences, and keeps its spending. If that still leaves no
    /// room, its next request starts a new block. Returns whether it was blocked.
    pub async fn unblock(
        &self,
        policy: &str,
        caller: impl Into<Caller>,
    ) -> Result<bool, LimiterError> {
        let snapshot = Snapshot::of(self);
        let found = snapshot.look_up(policy, &caller.into()).await?;
        let mut was_blocked = false;
        for charge in snapshot.charge_for_each_period(&found).filter(|charge| !charge.is_slot()) {
            // Only a block refuses a request that costs nothing.
            let before = snapshot.counters.peek(&charge).await?;
            if before.verdict.is_refusal() || before.offences > 0 {
                snapshot.counters.adjust(&charge, Adjust::Unblock).await?;
                let after = snapshot.counters.peek(&charge).await?;
                was_blocked |= before.verdict.is_refusal() && !after.verdict.is_refusal();
            }
        }
        Ok(was_blocked)
    }
}

impl Snapshot {
    /// A charge that costs nothing for each of the caller's counters, of which it has one in each period.
    fn charge_for_each_period(&self, found: &KnownCaller) -> impl Iterator<Item = Charge> {
        let (Charge { policy, key, limit, .. }, billing) =
            (found.charge, found.charge.billing_date());
        let own = found.allowance.limit().unwrap_or(limit);
        self.one_limit_per_period(&self.policies[policy], Some(own)).into_iter().map(move |limit| {
            let mut charge = Charge::new(policy, key, limit, 0);
            charge.set_billing_date(billing);
            charge
        })
    }
}
