//! Every admission of the last period, oldest first.

use std::collections::VecDeque;

use super::{MAX_SPENT, Tally, Terms};
use crate::charge::Receipt;
use crate::time::Micros;

/// A refund with no receipt starts this long before its time, and looks at this many entries.
const CLOCK_SLACK: Micros = Micros(100_000);
const REFUND_ENTRIES: usize = 16;

#[derive(Clone, Debug, Default)]
pub(crate) struct Log {
    /// When, and how much. Charges of the same microsecond share an entry.
    pub(crate) entries: VecDeque<(Micros, u64)>,
    total: u64,
    /// For a store that is saved: the entries before this time have not changed since the last save.
    pub(crate) saved_until: Micros,
}

impl Log {
    /// `None` if the entries add up to more than a log can hold.
    pub(crate) fn of(entries: VecDeque<(Micros, u64)>) -> Option<Self> {
        let total = entries.iter().try_fold(0, |total: u64, entry| total.checked_add(entry.1))?;
        (total <= MAX_SPENT).then_some(Self { entries, total, saved_until: Micros::ZERO })
    }

    /// Dropping what has aged out changes no decision, so a refusal may do it too.
    pub(super) fn advance(&mut self, terms: &Terms, at: Micros) -> Tally {
        while let Some(&(_, cost)) =
            self.entries.front().filter(|(time, _)| *time + terms.period <= at)
        {
            self.entries.pop_front();
            self.total -= cost;
        }
        if self.entries.capacity() > 64.max(4 * self.entries.len()) {
            self.entries.shrink_to(2 * self.entries.len());
        }
        self.tally(terms, at)
    }

    pub(super) fn wait(&self, terms: &Terms, at: Micros, cost: u64) -> Micros {
        let mut excess = (self.total + cost).saturating_sub(terms.count);
        let mut fits_at = at;
        for &(time, spent) in &self.entries {
            if excess == 0 {
                break;
            }
            excess = excess.saturating_sub(spent);
            fits_at = time + terms.period;
        }
        fits_at - at
    }

    /// Adds `cost` at `age` before `at`.
    pub(super) fn spend(&mut self, terms: &Terms, at: Micros, age: Micros, cost: u64) -> Tally {
        let (time, cost) = (at - age, cost.min(MAX_SPENT - self.total));
        (self.total, self.saved_until) = (self.total + cost, self.saved_until.min(time));
        let is_newest = self.entries.back().is_none_or(|newest| newest.0 < time);
        let place = if is_newest {
            Err(self.entries.len())
        } else {
            self.entries.binary_search_by_key(&time, |entry| entry.0)
        };
        match place {
            Ok(index) => self.entries[index].1 += cost,
            Err(index) if cost > 0 => self.entries.insert(index, (time, cost)),
            Err(_) => {}
        }
        self.tally(terms, at)
    }

    pub(super) fn refund(
        &mut self,
        terms: &Terms,
        at: Micros,
        receipt: Receipt,
        amount: u64,
    ) -> Tally {
        if let Ok(index) = self.entries.binary_search_by_key(&receipt.at, |&(time, _)| time) {
            let spent = &mut self.entries[index].1;
            let amount = amount.min(*spent);
            *spent -= amount;
            (self.total, self.saved_until) =
                (self.total - amount, self.saved_until.min(receipt.at));
            if *spent == 0 {
                self.entries.remove(index);
            }
        }
        self.tally(terms, at)
    }

    /// Takes `amount` off the first few entries from about `age` ago, since another clock has timed it.
    pub(super) fn refund_since(
        &mut self,
        terms: &Terms,
        at: Micros,
        age: Micros,
        mut amount: u64,
    ) -> Tally {
        let first = self.entries.partition_point(|&(time, _)| time < at - age - CLOCK_SLACK);
        for (time, spent) in
            self.entries.range(first..).take(REFUND_ENTRIES).copied().collect::<Vec<_>>()
        {
            self.refund(terms, at, Receipt::new(time, 0, 0), amount);
            amount = amount.saturating_sub(spent);
        }
        self.tally(terms, at)
    }

    fn tally(&self, terms: &Terms, at: Micros) -> Tally {
        let expires = self.entries.back().map_or(at, |&(newest, _)| newest + terms.period);
        Tally { spent: self.total.into(), previous: 0, at, expires }
    }

    /// Replaces the entries by one that holds all of `tally` for as long as its newest would.
    pub(crate) fn summarize(&mut self, terms: &Terms, tally: &Tally) {
        self.entries.clear();
        (self.total, self.saved_until) = (tally.units(), Micros::ZERO);
        if self.total > 0 {
            self.entries.push_back((tally.expires - terms.period, self.total));
        }
    }

    /// What has changed since the last save. Two entries of no cost come first: the time of the oldest entry, and
    /// the time from which the rest replace those that were saved. An empty log has no entries here either.
    pub(crate) fn changes(&self) -> Self {
        let Some(&(oldest, _)) = self.entries.front() else { return Self::default() };
        let from = self.saved_until;
        let changed = self.entries.range(self.entries.partition_point(|entry| entry.0 < from)..);
        let entries = [(oldest, 0), (from, 0)].into_iter().chain(changed.copied()).collect();
        Self { entries, ..Self::default() }
    }

    /// This log after those [`changes`](Self::changes).
    pub(crate) fn with_changes(mut self, mut changes: Self) -> Option<Self> {
        let Some((oldest, _)) = changes.entries.pop_front() else { return Some(changes) };
        let (from, _) = changes.entries.pop_front()?;
        let kept = self.entries.partition_point(|entry| entry.0 < from);
        let mut dropped: u64 = self.entries.drain(kept..).map(|entry| entry.1).sum();
        let aged = self.entries.partition_point(|entry| entry.0 < oldest);
        dropped += self.entries.drain(..aged).map(|entry| entry.1).sum::<u64>();
        self.entries.append(&mut changes.entries);
        self.total = self.total - dropped + changes.total;
        (self.total <= MAX_SPENT).then_some(self)
    }

    /// Notes that all of it has been saved.
    pub(crate) fn mark_saved(&mut self) {
        self.saved_until = self.entries.back().map_or(Micros::ZERO, |newest| newest.0 + Micros(1));
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }
}
