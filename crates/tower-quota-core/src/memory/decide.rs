//! One request against all its policies at once: lock the state of each key, judge each charge,
//! then commit all or none. Nothing is ever rolled back.

use super::Opened;
use super::evict::make_room;
use super::table::{Locked, Table};
use crate::algorithm::shape;
use crate::answer::StoreError;
use crate::charge::{Charge, Outcome};
use crate::rule::Algorithm::{FixedWindow, SlidingWindow, TokenBucket};
use crate::rule::Rule;
use crate::state::{State, Stepper, Waiter, is_plain};
use crate::time::Now;

/// A place for the lock of each charge's key.
type Locks<'a> = [Option<Locked<'a>>];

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
    #[inline(always)]
    pub(super) fn decide(
        &self,
        charges: &[Charge],
        decision: &mut Decision<'_>,
    ) -> Result<Vec<Outcome>, StoreError> {
        match charges {
            // Knowing the length, the compiler drops every loop.
            [_] => self.decide_with(&mut [None], charges, decision),
            _ => self.decide_several(charges, decision),
        }
    }

    #[inline(never)]
    fn decide_several(
        &self,
        charges: &[Charge],
        decision: &mut Decision<'_>,
    ) -> Result<Vec<Outcome>, StoreError> {
        let (mut few, mut many) = ([const { None }; 4], Vec::new());
        let locks = few.get_mut(..charges.len()).unwrap_or_else(|| {
            many.resize_with(charges.len(), || None);
            &mut many
        });
        self.decide_with(locks, charges, decision)
    }

    /// Keys are locked in the order of their tables' ids, which all versions of the policies share.
    #[inline(always)]
    fn decide_with<'a>(
        &'a self,
        locks: &mut Locks<'a>,
        charges: &[Charge],
        decision: &mut Decision<'_>,
    ) -> Result<Vec<Outcome>, StoreError> {
        let mut outcomes = Vec::with_capacity(charges.len());
        let (mut last_id, mut is_full, mut needs_bookkeeping) = (None, false, false);
        // One lookup follows the other, so that the processor can wait for their memory at once.
        for (place, charge) in locks.iter_mut().zip(charges) {
            let table = match self.table(charge) {
                Ok(table) if last_id.replace(table.id) < Some(table.id) => table,
                _ => return self.decide_reordered(locks, charges, decision),
            };
            let locked = table.lock(Table::key(charge), false);
            is_full |= locked.is_none();
            needs_bookkeeping |= locked.as_ref().is_none_or(Locked::needs_bookkeeping);
            *place = locked;
            outcomes.push(Outcome::default());
        }
        if needs_bookkeeping {
            self.decide_with_bookkeeping(locks, is_full, charges, &mut outcomes, decision);
        } else {
            self.take_turns(locks, charges, &mut outcomes, decision);
        }
        Ok(outcomes)
    }

    /// For a new key, or a table that is saved.
    #[inline(never)]
    fn decide_with_bookkeeping<'a>(
        &'a self,
        locks: &mut Locks<'a>,
        is_full: bool,
        charges: &[Charge],
        outcomes: &mut [Outcome],
        decision: &mut Decision<'_>,
    ) {
        if is_full {
            self.lock_with_room(locks, charges, decision.now);
        }
        if locks.iter().flatten().any(|locked| locked.is_new) {
            // With a time from before the lock, a stalled thread could reopen a swept window.
            decision.now = self.store.clock.now();
        }
        self.take_turns(locks, charges, outcomes, decision);
        for (locked, outcome) in locks.iter_mut().filter_map(Option::take).zip(outcomes) {
            let keep = !locked.is_new || outcome.receipt.is_some();
            locked.unlock(keep);
        }
    }

    /// Makes room in each table that is full, and locks all the keys again.
    #[cold]
    fn lock_with_room<'a>(&'a self, locks: &mut Locks<'a>, charges: &[Charge], now: Now) {
        // The ids of the tables in which no room can be made.
        let mut overfilled = Vec::new();
        while let Some(full) = locks.iter().position(Option::is_none) {
            // No key may be locked while room is made.
            release(locks);
            let full = self.table_of(&charges[full]);
            if make_room(full, now.monotonic) {
                overfilled.push(full.id);
            }
            for (place, charge) in locks.iter_mut().zip(charges) {
                let table = self.table_of(charge);
                *place = table.lock(Table::key(charge), overfilled.contains(&table.id));
            }
        }
    }

    #[cold]
    #[inline(never)]
    fn decide_reordered(
        &self,
        locks: &mut Locks<'_>,
        charges: &[Charge],
        decision: &mut Decision<'_>,
    ) -> Result<Vec<Outcome>, StoreError> {
        release(locks);
        for charge in charges {
            self.table(charge)?;
        }
        let id = |charge: &Charge| self.table_id(charge);
        let mut sorted = charges.to_vec();
        sorted.sort_by_key(id);
        if !sorted.is_sorted_by(|a, b| id(a) < id(b)) {
            return Err(StoreError::new("a request has two charges under one policy"));
        }
        let outcomes = self.decide_several(&sorted, decision)?;
        Ok(charges
            .iter()
            .map(|charge| outcomes[sorted.partition_point(|other| id(other) < id(charge))])
            .collect())
    }

    /// Judges each charge on the way in, and commits or declines it on the way out, when all have been judged.
    #[inline(always)]
    fn take_turns(
        &self,
        locks: &mut Locks<'_>,
        charges: &[Charge],
        outcomes: &mut [Outcome],
        decision: &mut Decision<'_>,
    ) {
        let ([Some(locked), locks @ ..], [charge, charges @ ..], [outcome, outcomes @ ..]) =
            (locks, charges, outcomes)
        else {
            return;
        };
        let turn = Turn { state: locked.state(), rule: &self.rules[charge.policy], charge };
        match charges {
            [] => turn.take(outcome, decision, no_others),
            _ => turn.take(outcome, decision, |decision| {
                self.take_other_turns(locks, charges, outcomes, decision)
            }),
        }
    }

    #[inline(never)]
    fn take_other_turns(
        &self,
        locks: &mut Locks<'_>,
        charges: &[Charge],
        outcomes: &mut [Outcome],
        decision: &mut Decision<'_>,
    ) {
        self.take_turns(locks, charges, outcomes, decision);
    }
}

fn no_others(_: &mut Decision<'_>) {}

/// Unlocks keys that have not changed.
fn release(locks: &mut Locks<'_>) {
    for locked in locks.iter_mut().filter_map(Option::take) {
        let keep = !locked.is_new;
        locked.unlock_unchanged(keep);
    }
}

/// One charge's part in a decision.
struct Turn<'a> {
    state: &'a mut State,
    rule: &'a Rule,
    charge: &'a Charge,
}

impl Turn<'_> {
    /// `others` takes the turns of the charges after this one.
    #[inline(always)]
    fn take<F: FnOnce(&mut Decision<'_>)>(
        self,
        outcome: &mut Outcome,
        decision: &mut Decision<'_>,
        others: F,
    ) {
        let Self { state, rule, charge } = self;
        let is_plain = is_plain(state, rule, charge);
        let take = match rule.algorithm.for_limit(&charge.limit) {
            TokenBucket if is_plain => take_turn::<{ shape::PLAIN_BUCKET }, F>,
            FixedWindow if is_plain => take_turn::<{ shape::PLAIN_FIXED_WINDOW }, F>,
            SlidingWindow if is_plain => take_turn::<{ shape::PLAIN_SLIDING_WINDOW }, F>,
            _ => take_turn::<{ shape::ANY }, F>,
        };
        take(state, rule, charge, outcome, decision, others);
    }
}

fn take_turn<const SHAPE: u8, F: FnOnce(&mut Decision<'_>)>(
    state: &mut State,
    rule: &Rule,
    charge: &Charge,
    outcome: &mut Outcome,
    decision: &mut Decision<'_>,
    others: F,
) {
    let mut step = Stepper::<SHAPE>::new(state, rule, charge, decision.now);
    let verdict = step.judge_for(decision.waiter);
    let is_refusing = verdict.is_refusal() && !rule.shadow;
    decision.admitted &= !is_refusing;
    others(decision);
    if SHAPE == shape::ANY
        && let Some(waiter) = decision.waiter
    {
        decision.turned_away |= !step.queue(waiter, is_refusing);
    }
    let commit = decision.admitted && !verdict.is_refusal();
    *outcome = if commit { step.commit(verdict) } else { step.decline(verdict) };
}
