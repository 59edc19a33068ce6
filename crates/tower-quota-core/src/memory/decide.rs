//! One request against all its policies at once: lock each key, judge each charge, then commit all or
//! none. Nothing is ever rolled back.

use smallvec::SmallVec;

use super::Opened;
use super::evict::make_room;
use super::table::{Locked, Table, Visited};
use crate::algorithm::shape;
use crate::answer::StoreError;
use crate::charge::{Charge, Outcome};
use crate::limit::Period;
use crate::rule::Algorithm::{FixedWindow, SlidingWindow, TokenBucket};
use crate::rule::Rule;
use crate::state::{State, Stepper, Waiter, is_plain};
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
    /// The policies in whose tables no room can be made.
    overfilled: &'a [usize],
    /// The policy whose table has no room for a new key, so that nothing has been decided.
    full: Option<usize>,
}

impl<'a> Decision<'a> {
    #[inline]
    pub(super) fn new(waiter: Option<&'a Waiter>, now: Now) -> Self {
        Self { waiter, now, admitted: true, turned_away: false, overfilled: &[], full: None }
    }
}

#[inline(always)]
pub(super) fn blank_outcomes(charges: &[Charge]) -> Vec<Outcome> {
    // A constant is copied straight to its place. A value that is put together first stalls the copy.
    static BLANK: [Outcome; 4] = [Outcome::BLANK; 4];
    match charges {
        [_] => vec![Outcome::BLANK],
        _ => BLANK
            .get(..charges.len())
            .map_or_else(|| vec![Outcome::BLANK; charges.len()], <[_]>::to_vec),
    }
}

impl Opened {
    #[inline(always)]
    pub(super) fn decide(
        &self,
        charges: &[Charge],
        outcomes: &mut [Outcome],
        decision: &mut Decision<'_>,
    ) -> Result<(), StoreError> {
        match (charges, &mut *outcomes) {
            // Knowing that there are no others, the compiler can keep the step in registers.
            ([charge], [outcome]) => {
                let mut locked = self.table(charge)?.lock(Table::key(charge));
                self.take_turn(&mut locked, charge, outcome, decision, |_| {});
            }
            _ => self.decide_several(charges, outcomes, decision)?,
        }
        if decision.full.is_some() {
            self.decide_with_room(charges, outcomes, decision)
        } else {
            Ok(())
        }
    }

    /// Keys are locked in the order of their tables' ids, which all versions of the policies share.
    #[inline(never)]
    fn decide_several(
        &self,
        charges: &[Charge],
        outcomes: &mut [Outcome],
        decision: &mut Decision<'_>,
    ) -> Result<(), StoreError> {
        let (mut locks, mut last_id) = (SmallVec::<[_; 4]>::new(), None);
        for charge in charges {
            let table = self.table(charge)?;
            if last_id.replace(table.id) >= Some(table.id) {
                drop(locks);
                return self.decide_reordered(charges, outcomes, decision);
            }
            locks.push(table.lock(Table::key(charge)));
        }
        // One lookup follows the other, so that the processor waits for their memory at once.
        for locked in &locks {
            locked.prefetch();
        }
        self.take_turns(&mut locks, charges, outcomes, decision);
        Ok(())
    }

    #[cold]
    fn decide_reordered(
        &self,
        charges: &[Charge],
        outcomes: &mut [Outcome],
        decision: &mut Decision<'_>,
    ) -> Result<(), StoreError> {
        for charge in charges {
            self.table(charge)?;
        }
        let id = |charge: &Charge| self.table_id(charge);
        let mut sorted = charges.to_vec();
        sorted.sort_by_key(id);
        if !sorted.is_sorted_by(|a, b| id(a) < id(b)) {
            return Err(StoreError::new("a request has two charges under one policy"));
        }
        let mut decided = outcomes.to_vec();
        self.decide_several(&sorted, &mut decided, decision)?;
        for (charge, outcome) in charges.iter().zip(outcomes) {
            *outcome = decided[sorted.partition_point(|other| id(other) < id(charge))];
        }
        Ok(())
    }

    /// Makes room in each table that is full, which no lock may be held for, and decides again.
    #[cold]
    fn decide_with_room(
        &self,
        charges: &[Charge],
        outcomes: &mut [Outcome],
        decision: &mut Decision<'_>,
    ) -> Result<(), StoreError> {
        let mut overfilled = Vec::new();
        let mut full = decision.full;
        while let Some(charge) = charges.iter().find(|charge| full == Some(charge.policy)) {
            if make_room(self.table_of(charge), decision.now.monotonic) {
                overfilled.push(charge.policy);
            }
            let mut again = Decision {
                overfilled: &overfilled,
                ..Decision::new(decision.waiter, decision.now)
            };
            self.decide_several(charges, outcomes, &mut again)?;
            (decision.now, decision.admitted, decision.turned_away, full) =
                (again.now, again.admitted, again.turned_away, again.full);
        }
        Ok(())
    }

    /// Judges each charge on the way in, and commits or declines it on the way out, when all have been judged.
    #[inline(never)]
    fn take_turns(
        &self,
        locks: &mut [Locked<'_>],
        charges: &[Charge],
        outcomes: &mut [Outcome],
        decision: &mut Decision<'_>,
    ) {
        if let ([locked, locks @ ..], [charge, charges @ ..], [outcome, outcomes @ ..]) =
            (locks, charges, outcomes)
        {
            self.take_turn(
                locked,
                charge,
                outcome,
                decision,
                #[inline(always)]
                |decision| {
                    if !charges.is_empty() {
                        self.take_turns(locks, charges, outcomes, decision);
                    }
                },
            );
        }
    }

    /// `others` takes the turns of the charges after this one.
    #[inline(always)]
    fn take_turn<F: FnOnce(&mut Decision<'_>)>(
        &self,
        locked: &mut Locked<'_>,
        charge: &Charge,
        outcome: &mut Outcome,
        decision: &mut Decision<'_>,
        others: F,
    ) {
        let has_room = locked.visit(
            !decision.overfilled.is_empty() && decision.overfilled.contains(&charge.policy),
            #[inline(always)]
            |state, is_new| {
                if is_new {
                    // With a time from before the lock, a stalled thread could reopen a swept window.
                    decision.now = self.store.clock.now();
                }
                step_in_shape(state, &self.rules[charge.policy], charge, outcome, decision, others);
                Visited {
                    is_kept: !is_new || outcome.receipt.is_some(),
                    has_changed: decision.full.is_none(),
                }
            },
        );
        if !has_room {
            (decision.admitted, decision.full) = (false, Some(charge.policy));
        }
    }
}

/// Picks the step's shape. The usual one is inlined, where the compiler knows what has been tested.
#[inline(always)]
fn step_in_shape<F: FnOnce(&mut Decision<'_>)>(
    state: &mut State,
    rule: &Rule,
    charge: &Charge,
    outcome: &mut Outcome,
    decision: &mut Decision<'_>,
    others: F,
) {
    let is_plain = is_plain(state, rule, charge);
    let is_rate = matches!(charge.limit.period(), Period::Seconds(_));
    if is_plain && is_rate && rule.algorithm == TokenBucket && state.is_one_counter() {
        return step::<{ shape::PLAIN_BUCKET }, F>(state, rule, charge, outcome, decision, others);
    }
    let step = match rule.algorithm.for_limit(&charge.limit) {
        FixedWindow if is_plain => step::<{ shape::PLAIN_FIXED_WINDOW }, F>,
        SlidingWindow if is_plain => step::<{ shape::PLAIN_SLIDING_WINDOW }, F>,
        TokenBucket => step::<{ shape::BUCKET }, F>,
        _ => step::<{ shape::ANY }, F>,
    };
    step(state, rule, charge, outcome, decision, others);
}

#[inline(always)]
fn step<const SHAPE: u8, F: FnOnce(&mut Decision<'_>)>(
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
        && let Some(waiter) = decision.waiter.filter(|_| decision.full.is_none())
    {
        decision.turned_away |= !step.queue(waiter, is_refusing);
    }
    if decision.admitted && !verdict.is_refusal() {
        *outcome = step.commit(verdict);
    } else if decision.full.is_none() {
        *outcome = step.decline(verdict);
    }
}
