//! One request against all its policies at once: lock the state of each key, judge each charge,
//! then commit all or none. Nothing is ever rolled back.

use super::Opened;
use super::evict::make_room;
use super::table::Table;
use crate::algorithm::shape;
use crate::answer::StoreError;
use crate::charge::{Charge, Outcome};
use crate::rule::Rule;
use crate::rule::Algorithm::{FixedWindow, SlidingWindow, TokenBucket};
use crate::state::{State, Stepper, Waiter, is_plain};
use crate::time::Now;

/// The turns of the charges whose keys were locked earlier.
type Earlier<'a> = Option<&'a mut dyn FnMut(&mut Decision<'_>)>;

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
        while let Err(full) = self.lock_and_decide(charges, &mut outcomes, decision, None) {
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

    /// Locks the first charge's key, and keeps it locked while the others are. Only then do the charges take their
    /// turns, so that the processor can wait for all the keys' memory at once. The error is a table with no room
    /// for a new key; nothing has been judged then.
    fn lock_and_decide(&self, charges: &[Charge], outcomes: &mut [Outcome], decision: &mut Decision<'_>, mut earlier: Earlier<'_>) -> Result<(), &Table> {
        let ([charge, other_charges @ ..], [outcome, other_outcomes @ ..]) = (charges, outcomes) else {
            return Ok(());
        };
        let (table, rule) = (self.table_of(charge), &self.rules[charge.policy]);
        let mut locked = table.lock(Table::key(charge), || decision.overfilled.contains(&table.id)).ok_or(table)?;
        if locked.is_new {
            // With a time from before the lock, a stalled thread could reopen a swept window.
            decision.now = self.store.clock.now();
        }
        let state = locked.state();
        let result = if other_charges.is_empty() {
            take_turn(state, rule, charge, outcome, decision, &mut earlier);
            Ok(())
        } else {
            let mut turn = |decision: &mut Decision<'_>| take_turn(state, rule, charge, outcome, decision, &mut earlier);
            self.lock_and_decide(other_charges, other_outcomes, decision, Some(&mut turn))
        };
        let keep = !locked.is_new || outcome.receipt.is_some();
        locked.unlock(table, keep);
        result
    }
}

#[inline(always)]
fn take_turn(state: &mut State, rule: &Rule, charge: &Charge, outcome: &mut Outcome, decision: &mut Decision<'_>, earlier: &mut Earlier<'_>) {
    let is_plain = is_plain(state, rule, charge);
    let take = match rule.algorithm.for_limit(&charge.limit) {
        TokenBucket if is_plain => judge_and_commit::<{ shape::PLAIN_BUCKET }>,
        FixedWindow if is_plain => judge_and_commit::<{ shape::PLAIN_FIXED_WINDOW }>,
        SlidingWindow if is_plain => judge_and_commit::<{ shape::PLAIN_SLIDING_WINDOW }>,
        _ => judge_and_commit::<{ shape::ANY }>,
    };
    take(state, rule, charge, outcome, decision, earlier);
}

/// Judges the charge, has the earlier ones judged, and then commits or declines it.
fn judge_and_commit<const SHAPE: u8>(state: &mut State, rule: &Rule, charge: &Charge, outcome: &mut Outcome, decision: &mut Decision<'_>, earlier: &mut Earlier<'_>) {
    let mut step = Stepper::<SHAPE>::new(state, rule, charge, decision.now);
    let verdict = step.judge_for(decision.waiter);
    let is_refusing = verdict.is_refusal() && !rule.shadow;
    decision.admitted &= !is_refusing;
    if let Some(earlier) = earlier {
        earlier(decision);
    }
    if SHAPE == shape::ANY && let Some(waiter) = decision.waiter {
        decision.turned_away |= !step.queue(waiter, is_refusing);
    }
    let commit = decision.admitted && !verdict.is_refusal();
    *outcome = if commit { step.commit(verdict) } else { step.decline(verdict) };
}
