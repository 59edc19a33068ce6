//! Spending and blocks that Redis has yet to hear of, merged so that a long outage takes room for
//! each key and not for each request. A key's backlog is always sent before its next decision.

use std::collections::{HashMap, VecDeque};

use smallvec::SmallVec;
use tower_quota_core::{Algorithm, GrantEnd, Micros, Offences};

use crate::job::{Job, Operation, Scope};
use crate::keys::{StateId, Target};
use crate::remembered::Remembered;

/// The most records in all, unless `max_keys` is lower. Each takes about 200 bytes.
pub(crate) const MAX_BACKLOG: usize = 250_000;
/// A sliding log's spending is merged over this part of its period, and dated at the last of it.
const LOG_SLICES: u64 = 256;

#[derive(Default)]
pub(crate) struct Backlog {
    by_state: HashMap<StateId, Owed>,
    /// In order of arrival. It may still list states that have left.
    order: VecDeque<StateId>,
    records: usize,
}

struct Owed {
    charge: Target,
    /// The serial number of its oldest job.
    serial: u64,
    records: SmallVec<[Change; 1]>,
}

/// One record. It is smaller than an [`Operation`], since there can be very many.
enum Change {
    Spend { amount: u64, at: Micros, grant: GrantEnd },
    Block { until: Micros, at: Micros },
    Excuse { until: Micros },
    Offences { offences: Offences, at: Micros },
    Restore(Box<Remembered>),
    Reset { scope: Scope, at: Micros, remembered_until: Micros },
}

impl Backlog {
    pub(crate) fn len(&self) -> usize {
        self.records
    }

    pub(crate) fn contains(&self, charge: &Target) -> bool {
        self.records > 0 && self.by_state.contains_key(&charge.id())
    }

    pub(crate) fn count_before(&self, serial: u64) -> usize {
        let earlier = self.by_state.values().filter(|owed| owed.serial < serial);
        earlier.map(|owed| owed.records.len()).sum()
    }

    /// Takes a job that [belongs here](Job::is_for_backlog). Returns false if it needs a new record and there is no room.
    pub(crate) fn add(&mut self, mut job: Job, has_room: bool) -> bool {
        let Some(charge) = job.charges.pop() else { return false };
        let Some(record) = Change::of(&job.operation, &charge) else { return false };
        if !has_room && !self.contains(&charge) {
            return false;
        }
        let owed = self.by_state.entry(charge.id()).or_insert_with(|| {
            self.order.push_back(charge.id());
            Owed { charge: charge.clone(), serial: job.serial, records: SmallVec::new() }
        });
        owed.serial = owed.serial.min(job.serial);
        if owed.records.iter_mut().rev().any(|earlier| earlier.merge(&record, &charge)) {
            return true;
        }
        let (before, now) = (owed.records.len(), record.time());
        if let Change::Spend { .. } = record {
            owed.records.retain(|earlier| earlier.counts_until(&charge) > now);
        }
        let fits = has_room || owed.records.len() < before;
        if fits {
            // What was spent in an outage comes on top of what Redis had before it.
            let place = if let Change::Restore(_) | Change::Reset { .. } = record {
                0
            } else {
                owed.records.len()
            };
            owed.records.insert(place, record);
        }
        self.records = self.records + owed.records.len() - before;
        fits
    }

    /// Takes a refund off spending that has not been sent yet. Returns false if there is none.
    pub(crate) fn cancel(&mut self, charge: &Target, refund: u64, time: Micros) -> bool {
        let records =
            self.by_state.get_mut(&charge.id()).map_or(&mut [][..], |owed| &mut owed.records);
        records.iter_mut().any(|record| match record {
            Change::Spend { amount, at, .. }
                if *amount >= refund && is_same_slice(charge, *at, time) =>
            {
                *amount -= refund;
                true
            }
            _ => false,
        })
    }

    /// Adds to `jobs` all that is owed on the charge's key.
    pub(crate) fn take_for(&mut self, charge: &Target, jobs: &mut Vec<Job>) {
        if self.records > 0 {
            self.take(charge.id(), jobs);
        }
    }

    /// Adds the oldest keys' records to `jobs`, until `jobs` has `most`.
    pub(crate) fn take_oldest(&mut self, most: usize, jobs: &mut Vec<Job>) {
        while jobs.len() < most
            && let Some(id) = self.order.pop_front()
        {
            self.take(id, jobs);
        }
    }

    fn take(&mut self, id: StateId, jobs: &mut Vec<Job>) {
        let Some(Owed { charge, serial, records }) = self.by_state.remove(&id) else { return };
        self.records -= records.len();
        jobs.extend(records.into_iter().map(|record| record.into_job(charge.clone(), serial)));
    }

    /// Drops what no longer counts, and gives its room back.
    pub(crate) fn sweep(&mut self, now: Micros) {
        self.by_state.retain(|_, Owed { charge, records, .. }| {
            records.retain(|record| record.counts_until(charge) > now);
            !records.is_empty()
        });
        self.records = self.by_state.values().map(|owed| owed.records.len()).sum();
        if self.order.len() > 2 * self.by_state.len() {
            self.by_state.shrink_to_fit();
            self.order = self.by_state.keys().copied().collect();
        }
    }
}

impl Change {
    fn of(operation: &Operation, charge: &Target) -> Option<Self> {
        Some(match *operation {
            Operation::Spend { amount, at } => Self::Spend { amount, at, grant: charge.open_grant },
            Operation::Block { until, at } => Self::Block { until, at },
            Operation::Excuse { until } => Self::Excuse { until },
            Operation::Offences { offences, at } => Self::Offences { offences, at },
            Operation::Restore(remembered) => Self::Restore(Box::new(remembered)),
            Operation::ResetAgain { scope, at, remembered_until } => {
                Self::Reset { scope, at, remembered_until }
            }
            _ => return None,
        })
    }

    fn into_job(self, mut charge: Target, serial: u64) -> Job {
        let operation = match self {
            Self::Spend { amount, at, grant } => {
                charge.charge.open_grant = grant;
                Operation::Spend { amount, at }
            }
            Self::Block { until, at } => Operation::Block { until, at },
            Self::Excuse { until } => Operation::Excuse { until },
            Self::Offences { offences, at } => Operation::Offences { offences, at },
            Self::Restore(remembered) => Operation::Restore(*remembered),
            Self::Reset { scope, at, remembered_until } => {
                Operation::ResetAgain { scope, at, remembered_until }
            }
        };
        Job::new(operation, vec![charge], serial)
    }

    fn time(&self) -> Micros {
        match self {
            Self::Spend { at: time, .. }
            | Self::Block { until: time, .. }
            | Self::Excuse { until: time }
            | Self::Reset { remembered_until: time, .. } => *time,
            Self::Offences { offences, .. } => offences.until,
            Self::Restore(remembered) => remembered.counts_until(),
        }
    }

    /// Takes in `other`, if the two can be sent as one.
    fn merge(&mut self, other: &Self, charge: &Target) -> bool {
        let (amount, at, more, later) = match (self, other) {
            (Self::Block { until, at }, &Self::Block { until: other, at: other_at }) => {
                (*until, *at) = (other.max(*until), other_at.max(*at));
                return true;
            }
            (Self::Excuse { until }, &Self::Excuse { until: other }) => {
                *until = other.max(*until);
                return true;
            }
            (
                Self::Offences { offences, at },
                &Self::Offences { offences: other, at: other_at },
            ) => {
                let later = other_at.max(*at);
                (*offences, *at) = (offences.at(later).or_more(other.at(later)), later);
                return true;
            }
            // What a grant has paid for is forgotten when it ends, so it has a record of its own.
            (
                Self::Spend { amount, at, grant },
                &Self::Spend { amount: more, at: later, grant: other },
            ) if *grant == other => (amount, at, more, later),
            _ => return false,
        };
        if matches!(charge.algorithm(), Algorithm::TokenBucket | Algorithm::LeakyBucket) {
            // The new amount refills after the old one has, or from its own time if that is later.
            let refill = charge.limit.time_to_refill(*amount);
            (*at, *amount) = ((*at + refill).max(later) - refill, amount.saturating_add(more));
            return true;
        }
        let is_same = is_same_slice(charge, *at, later);
        if is_same {
            (*at, *amount) = (later.max(*at), amount.saturating_add(more));
        }
        is_same
    }

    /// After this time, sending it would change nothing in Redis.
    fn counts_until(&self, charge: &Target) -> Micros {
        let &Self::Spend { amount, at, .. } = self else { return self.time() };
        let length = charge.limit.period().longest();
        match charge.algorithm() {
            Algorithm::TokenBucket | Algorithm::LeakyBucket => {
                at + charge.limit.time_to_refill(amount)
            }
            Algorithm::SlidingWindow => at + length + length,
            _ => at + length + charge.rule().linger(&charge.limit),
        }
    }
}

/// Whether spending at these two times can share a record.
fn is_same_slice(charge: &Target, one: Micros, other: Micros) -> bool {
    let period = charge.limit.period();
    let share = |slice: u64| one.0 / slice.max(1) == other.0 / slice.max(1);
    let window = |time| charge.rule().window(charge, time);
    match charge.algorithm() {
        Algorithm::TokenBucket | Algorithm::LeakyBucket => true,
        Algorithm::SlidingLog => share(period.length().0 / LOG_SLICES),
        // The open window can be from before a change of dates, and end on another day.
        Algorithm::FixedWindow if period.needs_calendar() => {
            share(Micros::DAY.0) && window(one) == window(other)
        }
        _ => share(period.length().0),
    }
}

#[cfg(test)]
mod tests;
