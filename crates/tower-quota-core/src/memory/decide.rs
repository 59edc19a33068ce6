//! One request against all its policies at once: lock the state of each key, judge each charge,
//! then commit all or none. Nothing is ever rolled back.

use super::Opened;
use super::evict::make_room;
use super::table::Table;
use crate::charge::{Charge, Outcome};
use crate::state::{Step, Waiter};
use crate::store::StoreError;
use crate::time::Now;

/// A decision under way.
pub(super) struct Decision<'a> {
    /// It is left in the queues of the policies that refuse it, and only those, so that one
    /// tenant's backlog reserves none of the slots that it shares with others.
    waiter: Option<&'a Waiter>,
    pub(super) now: Now,
    pub(super) admitted: bool,
    /// A queue for slots had no room for the waiter.
    pub(super) turned_away: bool,
    /// The ids of the tables in which no room can be made.
    overfilled: Vec<u64>,
}

impl<'a> Decision<'a> {
    #[inline]
    pub(super) fn new(waiter: Option<&'a Waiter>, now: Now) -> Self {
        Self { waiter, now, admitted: true, turned_away: false, overfilled: Vec::new() }
    }
}

impl Opened {
    /// Keys are locked in the order of their tables' ids, which all versions of the policies share.
    #[inline(always)]
    pub(super) fn decide(
        &self,
        charges: &[Charge],
        decision: &mut Decision<'_>,
    ) -> Result<Vec<Outcome>, StoreError> {
        let mut last = None;
        for charge in charges {
            let id = self.table(charge)?.id;
            if last.replace(id).is_some_and(|before| before >= id) {
                return self.decide_reordered(charges, decision);
            }
        }
        let mut outcomes: Vec<_> = charges.iter().map(|_| Outcome::default()).collect();
        while let Err(full) = self.lock_and_decide(charges, &mut outcomes, decision) {
            decision.admitted = true;
            if make_room(full, decision.now.monotonic) {
                decision.overfilled.push(full.id);
            }
        }
        Ok(outcomes)
    }

    #[cold]
    #[inline(never)]
    fn decide_reordered(
        &self,
        charges: &[Charge],
        decision: &mut Decision<'_>,
    ) -> Result<Vec<Outcome>, StoreError> {
        let id = |charge: &Charge| self.table(charge).ok().map(|table| table.id);
        let mut sorted = charges.to_vec();
        sorted.sort_by_key(id);
        if !sorted.is_sorted_by(|a, b| id(a) < id(b)) {
            return Err(StoreError::new("a request has two charges under one policy"));
        }
        let outcomes = self.decide(&sorted, decision)?;
        Ok(charges
            .iter()
            .map(|charge| outcomes[sorted.partition_point(|other| id(other) < id(charge))])
            .collect())
    }

    /// Judges the first charge, and keeps its key locked while the others are judged in turn. The
    /// error is a table with no room for a new key; nothing is committed then.
    fn lock_and_decide(
        &self,
        charges: &[Charge],
        outcomes: &mut [Outcome],
        decision: &mut Decision<'_>,
    ) -> Result<(), &Table> {
        let ([charge, other_charges @ ..], [outcome, other_outcomes @ ..]) = (charges, outcomes)
        else {
            return Ok(());
        };
        let (table, rule) = (self.table_of(charge), &self.rules[charge.policy]);
        let mut locked = table
            .lock(Table::key(charge), || decision.overfilled.contains(&table.id))
            .ok_or(table)?;
        if locked.is_new {
            // With a time from before the lock, a stalled thread could reopen a swept window.
            decision.now = self.store.clock.now();
        }
        let mut step = Step::new(locked.state(), rule, charge, decision.now);
        let verdict = step.judge_for(decision.waiter);
        decision.admitted &= rule.shadow || !verdict.is_refusal();
        if !other_charges.is_empty()
            && let Err(full) = self.lock_and_decide(other_charges, other_outcomes, decision)
        {
            let keep = !locked.is_new;
            locked.unlock(table, keep);
            return Err(full);
        }
        if let Some(waiter) = decision.waiter {
            decision.turned_away |= !step.queue(waiter, verdict.is_refusal() && !rule.shadow);
        }
        let commit = decision.admitted && !verdict.is_refusal();
        *outcome = if commit { step.commit(verdict) } else { step.decline(verdict) };
        let keep = commit || !locked.is_new;
        locked.unlock(table, keep);
        Ok(())
    }
}
