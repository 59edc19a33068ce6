//! One request against all its policies at once: lock the state of each key, judge each charge,
//! then commit all or none. Nothing is ever rolled back.

use super::Opened;
use super::evict::make_room;
use super::table::Table;
use crate::answer::StoreError;
use crate::charge::{Charge, Outcome};
use crate::rule::Algorithm::{FixedWindow, SlidingWindow, TokenBucket};
use crate::rule::Rule;
use crate::state::{State, Step, Waiter};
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
        let Some(charge) = charges.first() else { return Ok(()) };
        let (table, rule) = (self.table_of(charge), &self.rules[charge.policy]);
        let mut locked = table
            .lock(Table::key(charge), || decision.overfilled.contains(&table.id))
            .ok_or(table)?;
        if locked.is_new {
            // With a time from before the lock, a stalled thread could reopen a swept window.
            decision.now = self.store.clock.now();
        }
        let (state, now) = (locked.state(), decision.now);
        let turn = Turn { counters: self, rule, charges, outcomes, decision };
        let is_plain = Step::is_plain(state, rule, charge);
        // The same code in each arm. The compiler makes a short copy of it for each constant.
        let committed = match rule.algorithm.for_limit(&charge.limit) {
            TokenBucket if is_plain => {
                turn.take(Step::plain(TokenBucket, state, rule, charge, now), None)
            }
            FixedWindow if is_plain => {
                turn.take(Step::plain(FixedWindow, state, rule, charge, now), None)
            }
            SlidingWindow if is_plain => {
                turn.take(Step::plain(SlidingWindow, state, rule, charge, now), None)
            }
            _ => turn.take_any(state),
        };
        let keep = matches!(committed, Ok(true)) || !locked.is_new;
        locked.unlock(table, keep);
        committed.map(drop)
    }
}

/// The part of a decision that is left once the key of the first of `charges` is locked.
struct Turn<'s, 'a, 'w> {
    counters: &'s Opened,
    rule: &'a Rule,
    charges: &'a [Charge],
    outcomes: &'a mut [Outcome],
    decision: &'a mut Decision<'w>,
}

impl<'s> Turn<'s, '_, '_> {
    #[inline(never)]
    fn take_any(self, state: &mut State) -> Result<bool, &'s Table> {
        let (step, waiter) = (
            Step::new(state, self.rule, &self.charges[0], self.decision.now),
            self.decision.waiter,
        );
        self.take(step, waiter)
    }

    /// Returns whether the charge was committed.
    #[inline(always)]
    fn take(self, mut step: Step<'_>, waiter: Option<&Waiter>) -> Result<bool, &'s Table> {
        let Self { counters, rule, charges, outcomes, decision } = self;
        let verdict = step.judge_for(waiter);
        let is_refusing = verdict.is_refusal() && !rule.shadow;
        decision.admitted &= !is_refusing;
        if charges.len() > 1 {
            counters.lock_and_decide(&charges[1..], &mut outcomes[1..], decision)?;
        }
        if let Some(waiter) = waiter {
            decision.turned_away |= !step.queue(waiter, is_refusing);
        }
        let commit = decision.admitted && !verdict.is_refusal();
        outcomes[0] = if commit { step.commit(verdict) } else { step.decline(verdict) };
        Ok(commit)
    }
}
