//! Counting the requests in flight, less those that hang. Otherwise those could close the gate for good.
//!
//! Requests are grouped by when they began, in generations of two seconds or more. Once no long request has ended
//! for a generation, those of all earlier ones stop counting.

use crate::time::Micros;

/// Requests of which none ends for this long are taken to hang.
pub(super) const STALL: Micros = Micros::from_seconds(2);

#[derive(Debug, Default)]
pub(super) struct InFlight {
    /// Those of the current generation, and all earlier ones from `oldest` on.
    young: u64,
    old: u64,
    pub(super) generation: u32,
    oldest: u32,
    pub(super) next_generation: Micros,
    /// During this generation, a long request from an earlier one has ended.
    has_old_answer: bool,
    /// During this generation, a request has been answered.
    pub(super) has_answer: bool,
    /// How many of this generation's requests should be answered long before it ends.
    pub(super) due: u64,
}

impl InFlight {
    #[inline]
    pub(super) fn count(&self) -> u64 {
        self.young + self.old
    }

    #[inline]
    pub(super) fn add(&mut self, is_due: bool) {
        (self.young, self.due) = (self.young + 1, self.due + u64::from(is_due));
    }

    #[inline]
    pub(super) fn remove(&mut self, generation: u32, time: Micros) {
        if generation == self.generation {
            self.young -= 1;
        } else if generation >= self.oldest {
            self.old -= 1;
            self.has_old_answer |= time > Micros(STALL.0 / 2);
        }
    }

    /// The old ones stop counting, unless long requests are still ending.
    pub(super) fn begin_generation(&mut self, until: Micros) {
        let (old, oldest) =
            if self.has_old_answer { (self.old, self.oldest) } else { (0, self.generation) };
        *self = Self {
            old: old + self.young,
            generation: self.generation + 1,
            oldest,
            next_generation: until,
            ..Self::default()
        };
    }

    pub(super) fn forget_all(&mut self) {
        let generation = self.generation + 1;
        *self = Self {
            generation,
            oldest: generation,
            next_generation: self.next_generation,
            has_answer: true,
            ..Self::default()
        };
    }
}
