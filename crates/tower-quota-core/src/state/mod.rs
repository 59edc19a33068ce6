//! All that is kept for one key: 32 bytes, and a box only where that is too little.

mod bytes;
mod queue;
mod step;

pub(crate) use self::queue::{Queue, Waiter};
pub use self::step::Step;
use crate::algorithm::{Log, Tally};
use crate::dates::Dates;
use crate::tiered::Lease;
use crate::time::Micros;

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

/// What the memory store notes about a key: most of it is what eviction goes by.
#[derive(Clone, Copy, Debug, Default)]
#[repr(Rust, packed)]
pub(crate) struct Rank {
    /// The share of the capacity that was spent at the last change, out of [`Rank::THROTTLED`].
    pub(crate) share: u16,
    /// Counts a table's insertions and this key's resets, so it tells both the key's age and
    /// whether a receipt is still good. It wraps.
    pub(crate) generation: u32,
    flags: u8,
}

impl Rank {
    pub(crate) const THROTTLED: u16 = u16::MAX - 1;
    pub(crate) const BLOCKED: u16 = u16::MAX;
    /// The flag of a key that is in its table's list of changes.
    pub(crate) const CHANGED: u8 = 1;
    /// The flag of a bucket that several limits spend from.
    const SHARED: u8 = 2;

    /// Sets or clears `flag`, and returns whether it was set.
    #[inline]
    pub(crate) fn replace(&mut self, flag: u8, is_set: bool) -> bool {
        let was_set = self.flags & flag != 0;
        self.flags = if is_set { self.flags | flag } else { self.flags & !flag };
        was_set
    }
}

#[derive(Debug, Default)]
struct Full {
    rank: Rank,
    tally: Tally,
    log: Log,
    /// The same spending less the charges that may yet be refunded. It is kept for blocks, and for
    /// a token bucket while `pending` is not zero.
    settled: Tally,
    settled_log: Log,
    /// The sum of the refundable charges in flight.
    pending: u64,
    /// A bucket as slower limits left it, before a faster one spent from the same key.
    slower: Vec<Tally>,
    blocked_until: Micros,
    /// Slots held, or refundable charges not yet ended.
    in_flight: u64,
    queue: Queue,
    /// A fixed window's total is kept until then, to be read as the previous one.
    kept_until: Micros,
    dates: Dates,
    /// When a metered window was last reset.
    reset_at: Micros,
    /// The generation with which that window began. A charge of this generation from the window before
    /// was not forgotten by any reset, so it can still be refunded.
    opening_generation: u32,
    /// What this process has taken ahead from a remote store.
    lease: Option<Box<Lease>>,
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

    /// When all its spending will have refilled and its block have ended.
    #[inline]
    pub fn expires(&self) -> Micros {
        let Some(record) = self.full() else { return self.tally().expires };
        let tallies = [&record.tally, &record.settled].into_iter().chain(&record.slower);
        tallies
            .map(|tally| tally.expires)
            .fold(record.blocked_until.max(record.kept_until), Micros::max)
    }

    /// Readies a state that another process has left: its times move by `shift` microseconds, its
    /// slots are freed, and its charges in flight stay charged but count as settled.
    pub fn take_over(&mut self, shift: i64) {
        let moved = |time: Micros| {
            if time == Micros::ZERO { time } else { Micros(time.0.saturating_add_signed(shift)) }
        };
        let moved_tally =
            |tally: Tally| Tally { at: moved(tally.at), expires: moved(tally.expires), ..tally };
        if let Form::Full(record) = &mut self.0 {
            if std::mem::take(&mut record.pending) > 0 {
                (record.settled, record.settled_log) = (record.tally, record.log.clone());
            }
            (record.in_flight, record.blocked_until) = (0, moved(record.blocked_until));
            (record.kept_until, record.reset_at) =
                (moved(record.kept_until), moved(record.reset_at));
            let tallies = record.slower.iter_mut().chain([&mut record.settled]);
            tallies.for_each(|tally| *tally = moved_tally(*tally));
            let entries = record.log.entries.iter_mut().chain(&mut record.settled_log.entries);
            entries.for_each(|(time, _)| *time = moved(*time));
        }
        self.set_tally(moved_tally(self.tally()));
    }

    /// Whether requests in flight or waiting depend on it.
    #[inline]
    pub(crate) fn is_pinned(&self) -> bool {
        self.full().is_some_and(Full::is_pinned)
    }

    /// Runs `change` on the key's lease. With none, that happens only if it `may_start` one.
    #[inline]
    pub(crate) fn with_lease<T>(
        &mut self,
        may_start: bool,
        change: impl FnOnce(&mut Lease) -> T,
    ) -> Option<T> {
        if !may_start && self.full().is_none_or(|record| record.lease.is_none()) {
            return None;
        }
        let lease = &mut self.full_mut().lease;
        let result = change(lease.get_or_insert_default());
        lease.take_if(|lease| lease.is_idle());
        Some(result)
    }

    /// How long the key stays blocked.
    #[inline]
    pub(crate) fn blocked_for(&self, now: Micros) -> Micros {
        self.full().map_or(Micros::ZERO, |record| record.blocked_until - now)
    }

    #[inline]
    pub(crate) fn rank(&mut self) -> &mut Rank {
        match &mut self.0 {
            Form::OneCounter { rank, .. } | Form::TwoCounters { rank, .. } => rank,
            Form::Full(record) => &mut record.rank,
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
        let (rank, Tally { spent, previous, at, expires }) = (*self.rank(), tally);
        if self.full().is_none_or(Full::is_only_a_tally) {
            if let (Ok(spent), 0) = (spent.try_into(), previous) {
                return self.0 = Form::OneCounter { rank, spent, at, expires };
            }
            if let (Ok(spent), Ok(previous)) = (spent.try_into(), previous.try_into()) {
                return self.0 = Form::TwoCounters { rank, spent, previous, at, expires };
            }
        }
        self.full_mut().tally = tally;
    }

    #[inline]
    fn full(&self) -> Option<&Full> {
        if let Form::Full(record) = &self.0 { Some(record) } else { None }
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

impl Full {
    fn is_pinned(&self) -> bool {
        self.in_flight > 0 || !self.queue.is_empty() || self.lease.is_some()
    }

    fn is_only_a_tally(&self) -> bool {
        !self.is_pinned()
            && self.log.is_empty()
            && self.slower.is_empty()
            && self.settled == Tally::default()
            && self.dates == Dates::default()
            && self.blocked_until.max(self.kept_until) == Micros::ZERO
    }
}

const _: () = assert!(size_of::<State>() == 32, "the heap per key depends on this");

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

    #[test]
    fn a_lease_that_has_nothing_keeps_no_key() {
        let mut state = State::new(7);
        state.with_lease(true, |_| {});
        assert!(state.is_empty(Micros::ZERO));
    }
}
