//! One request against all its policies at once: lock the state of each key, judge each charge,
//! then commit all or none. Nothing is ever rolled back.

use smallvec::SmallVec;

use super::Opened;
use super::evict::make_room;
use super::table::{Locked, Table};
use crate::algorithm::shape;
use crate::answer::StoreError;
use crate::charge::{Charge, Outcome};
use crate::rule::Algorithm::{FixedWindow, SlidingWindow, TokenBucket};
use crate::state::{Stepper, Waiter, is_plain};
use crate::time::Now;

type Locks<'a> = SmallVec<[Locked<'a>; 4]>;

/// A decision under way.
pub(super) struct Decision<'a> {
    /// It is left in the queues of the policies that refuse it, and only those, so that one
    /// tenant's backlog reserves none of the slots that it shares with others.
    waiter: Option<&'a Waiter>,
    pub(super) now: Now,
    pub(super) admitted: bool,
    /// A queue for slots had no room for the waiter.
    pub(super) turned_away: bool,
}

impl<'a> Decision<'a> {
    #[inline]
    pub(super) fn new(waiter: Option<&'a Waiter>, now: Now) -> Self {
        Self { waiter, now, admitted: true, turned_away: false }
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
        let mut outcomes = Vec::with_capacity(charges.len());
        // One lookup follows the other, so that the processor can wait for their memory at once.
        let mut locked = Locks::new();
        for charge in charges {
            let table = self.table_of(charge);
            match table.lock(Table::key(charge), || false) {
                Some(entry) => locked.push(entry),
                None => {
                    self.lock_with_room(charges, &mut locked, decision.now);
                    break;
                }
            }
        }
        if locked.iter().any(|entry| entry.is_new) {
            // With a time from before the lock, a stalled thread could reopen a swept window.
            decision.now = self.store.clock.now();
        }
        outcomes.resize_with(charges.len(), Outcome::default);
        self.take_turns(&mut locked, charges, &mut outcomes, decision);
        while let Some(entry) = locked.pop() {
            let keep = !entry.is_new || outcomes[locked.len()].receipt.is_some();
            entry.unlock(self.table_of(&charges[locked.len()]), keep);
        }
        Ok(outcomes)
    }

    /// Locks the rest of the keys, where the next has found its table full. No key may be locked while room is made.
    #[cold]
    #[inline(never)]
    fn lock_with_room<'a>(&'a self, charges: &[Charge], locked: &mut Locks<'a>, now: Now) {
        // The ids of the tables in which no room can be made.
        let mut overfilled = Vec::new();
        while let Some(full) = charges.get(locked.len()).map(|charge| self.table_of(charge)) {
            while let Some(entry) = locked.pop() {
                let keep = !entry.is_new;
                entry.unlock_unchanged(self.table_of(&charges[locked.len()]), keep);
            }
            if make_room(full, now.monotonic) {
                overfilled.push(full.id);
            }
            locked.extend(charges.iter().map_while(|charge| {
                let table = self.table_of(charge);
                table.lock(Table::key(charge), || overfilled.contains(&table.id))
            }));
        }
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

    /// Judges each charge on the way in, and commits or declines it on the way out, when all have been judged.
    #[inline(always)]
    fn take_turns(
        &self,
        locked: &mut [Locked<'_>],
        charges: &[Charge],
        outcomes: &mut [Outcome],
        decision: &mut Decision<'_>,
    ) {
        let (Some(entry), Some(charge)) = (locked.first_mut(), charges.first()) else { return };
        let rule = &self.rules[charge.policy];
        let is_plain = is_plain(entry.state(), rule, charge);
        let take_turn = match rule.algorithm.for_limit(&charge.limit) {
            TokenBucket if is_plain => Self::take_turn::<{ shape::PLAIN_BUCKET }>,
            FixedWindow if is_plain => Self::take_turn::<{ shape::PLAIN_FIXED_WINDOW }>,
            SlidingWindow if is_plain => Self::take_turn::<{ shape::PLAIN_SLIDING_WINDOW }>,
            _ => Self::take_turn::<{ shape::ANY }>,
        };
        take_turn(self, locked, charges, outcomes, decision);
    }

    fn take_turn<const SHAPE: u8>(
        &self,
        locked: &mut [Locked<'_>],
        charges: &[Charge],
        outcomes: &mut [Outcome],
        decision: &mut Decision<'_>,
    ) {
        let (
            [entry, other_entries @ ..],
            [charge, other_charges @ ..],
            [outcome, other_outcomes @ ..],
        ) = (locked, charges, outcomes)
        else {
            return;
        };
        let rule = &self.rules[charge.policy];
        let mut step = Stepper::<SHAPE>::new(entry.state(), rule, charge, decision.now);
        let verdict = step.judge_for(decision.waiter);
        let is_refusing = verdict.is_refusal() && !rule.shadow;
        decision.admitted &= !is_refusing;
        self.take_turns(other_entries, other_charges, other_outcomes, decision);
        if SHAPE == shape::ANY
            && let Some(waiter) = decision.waiter
        {
            decision.turned_away |= !step.queue(waiter, is_refusing);
        }
        let commit = decision.admitted && !verdict.is_refusal();
        *outcome = if commit { step.commit(verdict) } else { step.decline(verdict) };
    }
}
