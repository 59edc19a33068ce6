//! All that is kept for one key: 32 bytes, and a box only where that is too little.

mod bytes;
mod full;
mod queue;
mod rank;
mod restore;
mod step;

use self::full::{Full, Rare};
pub(crate) use self::queue::{Queue, Waiter};
pub(crate) use self::rank::Rank;
pub use self::step::Step;
pub(crate) use self::step::{Stepper, is_plain};
use crate::algorithm::{Terms, bucket};
use crate::offences::Offences;
use crate::tally::Tally;
use crate::time::Micros;

/// The most slower plans' buckets that one key keeps. A further one replaces the last.
const MAX_SLOWER: usize = 4;

/// The spending, block and requests in flight of one key, under one policy and one period.
///
/// [`Step`] changes it. A store may drop it once it [is empty](State::is_empty), and can keep it
/// [as bytes](State::to_bytes).
#[derive(Debug)]
pub struct State(Form);

#[derive(Debug)]
enum Form {
    OneCounter { rank: Rank, spent: u64, at: Micros, expires: Micros },
    TwoCounters { rank: Rank, spent: u32, previous: u32, at: Micros, expires: Micros },
    Full(Box<Full>),
}

impl State {
    /// An empty state. Receipts from a state of another `generation` refund nothing, and a
    /// reset adds one to it. So give a new key a number that it has not had: a random one will do.
    #[inline]
    pub fn new(generation: u32) -> Self {
        let rank = Rank { generation, ..Rank::default() };
        Self(Form::OneCounter { rank, spent: 0, at: Micros::ZERO, expires: Micros::ZERO })
    }

    /// Whether dropping the state at `now` would change nothing.
    #[inline]
    pub fn is_empty(&self, now: Micros) -> bool {
        self.expires() <= now && !self.is_pinned()
    }

    /// When it will be empty.
    #[inline]
    pub fn expires(&self) -> Micros {
        self.refills() + self.read_rank().linger()
    }

    /// When all its spending will have refilled, its block have ended and its offences be forgotten.
    #[inline(always)]
    pub fn refills(&self) -> Micros {
        match self.0 {
            Form::OneCounter { expires, .. } | Form::TwoCounters { expires, .. } => expires,
            Form::Full(ref record) => record.refills(),
        }
    }

    /// Whether it has the smallest form, as a bucket nearly always does.
    #[inline(always)]
    pub(crate) fn is_one_counter(&self) -> bool {
        matches!(self.0, Form::OneCounter { .. })
    }

    /// Whether requests in flight or waiting depend on it.
    #[inline]
    pub(crate) fn is_pinned(&self) -> bool {
        self.full().is_some_and(Full::is_pinned)
    }

    /// How long the key stays blocked.
    #[inline]
    pub(crate) fn blocked_for(&self, now: Micros) -> Micros {
        self.full().map_or(Micros::ZERO, |record| record.blocked_until - now)
    }

    /// The offences that are remembered at `now`.
    #[inline]
    pub(crate) fn offences(&self, now: Micros) -> Offences {
        self.rare().map(|rare| rare.offences.at(now)).unwrap_or_default()
    }

    /// A key that has none gets no box for them.
    fn set_offences(&mut self, offences: Offences) {
        if offences.count > 0 || self.rare().is_some() {
            self.rare_mut().offences = offences;
        }
    }

    #[inline]
    pub(crate) fn rank(&mut self) -> &mut Rank {
        match &mut self.0 {
            Form::OneCounter { rank, .. } | Form::TwoCounters { rank, .. } => rank,
            Form::Full(record) => &mut record.rank,
        }
    }

    #[inline]
    fn read_rank(&self) -> Rank {
        match self.0 {
            Form::OneCounter { rank, .. } | Form::TwoCounters { rank, .. } => rank,
            Form::Full(ref record) => record.rank,
        }
    }

    #[inline]
    fn tally(&self) -> Tally {
        match self.0 {
            Form::OneCounter { spent, at, expires, .. } => {
                Tally { spent: spent.into(), previous: 0, at, expires }
            }
            Form::TwoCounters { spent, previous, at, expires, .. } => {
                Tally { spent: spent.into(), previous: previous.into(), at, expires }
            }
            Form::Full(ref record) => record.tally,
        }
    }

    /// Keeps `tally` in the smallest form that holds it and the rest of the state.
    #[inline(always)]
    fn set_tally(&mut self, tally: Tally) {
        match (&mut self.0, u64::try_from(tally.spent), tally.previous) {
            (Form::OneCounter { spent, at, expires, .. }, Ok(fitting), 0) => {
                (*spent, *at, *expires) = (fitting, tally.at, tally.expires);
            }
            _ => self.change_form(tally),
        }
    }

    fn change_form(&mut self, tally: Tally) {
        let (rank, Tally { spent, previous, at, expires }) = (*self.rank(), tally);
        if self.full().is_none_or(Full::is_only_a_tally) {
            if let (Ok(spent), 0) = (spent.try_into(), previous) {
                self.0 = Form::OneCounter { rank, spent, at, expires };
                return;
            }
            if let (Ok(spent), Ok(previous)) = (spent.try_into(), previous.try_into()) {
                self.0 = Form::TwoCounters { rank, spent, previous, at, expires };
                return;
            }
        }
        self.full_mut().tally = tally;
    }

    /// Keeps a copy of the bucket, if a write under `terms` would erase a slower limit's spending.
    fn save_slower_plans_bucket(&mut self, terms: &Terms, now: Micros) {
        let tally = self.tally();
        if bucket::is_slower(terms, &tally, now) {
            let slower = &mut self.rare_mut().slower;
            slower.retain(|earlier| earlier.expires > tally.expires);
            slower.truncate(MAX_SLOWER - 1);
            slower.push(tally);
        }
    }

    #[inline]
    fn full(&self) -> Option<&Full> {
        if let Form::Full(record) = &self.0 { Some(record) } else { None }
    }

    #[inline]
    fn rare(&self) -> Option<&Rare> {
        self.full()?.rare.as_deref()
    }

    fn rare_mut(&mut self) -> &mut Rare {
        self.full_mut().rare.get_or_insert_default()
    }

    fn slower(&self) -> &[Tally] {
        self.rare().map_or(&[], |rare| &rare.slower)
    }

    fn full_mut(&mut self) -> &mut Full {
        match self.0 {
            Form::Full(ref mut record) => record,
            _ => {
                let (rank, tally) = (*self.rank(), self.tally());
                self.0 = Form::Full(Box::new(Full { rank, tally, ..Full::default() }));
                self.full_mut()
            }
        }
    }
}

const _: () = assert!(
    size_of::<State>() == 32 && size_of::<Full>() == 120,
    "the heap per key depends on this"
);

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Algorithm, Charge, End, KeyHash, Now, Rule, Verdict};

    #[test]
    fn a_state_keeps_its_rank_in_a_box_and_leaves_the_box_once_settled() {
        let (mut state, rule) = (State::new(7), Rule::new("p", Algorithm::TokenBucket));
        let mut charge = Charge::new(0, KeyHash::default(), "2/s".parse().unwrap(), 1);
        charge.refundable = true;
        let outcome =
            Step::new(&mut state, &rule, &charge, Now::default()).commit(Verdict::default());
        let Rank { share, generation, .. } = *state.rank();
        assert_eq!((share, generation, state.full().is_some()), (Rank::THROTTLED / 2, 7, true));
        Step::new(&mut state, &rule, &charge, Now::default())
            .end(outcome.receipt.unwrap(), End::Price(1));
        assert!(state.full().is_none());
    }
}
