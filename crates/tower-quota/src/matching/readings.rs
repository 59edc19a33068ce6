//! A request can have several values for one name, as when a browser holds two cookies, and the app may
//! go by any of them. So it is read once for each, and charged for all that any reading comes to.

use std::cell::Cell;

use smallvec::SmallVec;

/// The most different values of one name.
const MAX_CHOICES: usize = 8;

/// Which reading is under way, and how many the request is known to have.
#[derive(Default)]
pub(super) struct Readings {
    current: Cell<u8>,
    last: Cell<u8>,
}

/// What one name can be taken for.
pub(super) struct Choices<T> {
    different: SmallVec<[T; 1]>,
    /// The index of what an app that goes by the last value would take.
    last: usize,
}

impl<T: PartialEq> Choices<T> {
    pub(super) fn new() -> Self {
        Self { different: SmallVec::new(), last: 0 }
    }

    pub(super) fn add(&mut self, choice: T) {
        let known = self.different.iter().position(|known| *known == choice);
        self.last = known.unwrap_or(self.different.len());
        if known.is_none() && !self.are_too_many() {
            self.different.push(choice);
        }
    }

    pub(super) fn are_too_many(&self) -> bool {
        self.different.len() > MAX_CHOICES
    }
}

impl Readings {
    /// What this reading takes. The first takes the first value of every name, and the last takes the last.
    pub(super) fn pick<T>(&self, Choices { mut different, last }: Choices<T>) -> Option<T> {
        let (count, current) = (different.len(), usize::from(self.current.get()));
        if count <= 1 {
            return different.pop();
        }
        // If the last value repeats an earlier one, it takes one more reading to have the last of every name.
        let needed = if last + 1 == count { count - 1 } else { count };
        self.last.set(self.last.get().max(needed as u8));
        different.into_iter().nth(if current < count { current } else { last })
    }

    #[inline(always)]
    pub(super) fn are_several(&self) -> bool {
        self.last.get() > 0
    }

    /// Begins the next reading. Returns false, and is back at the first, if there is none.
    pub(super) fn advance(&self) -> bool {
        let has_next = self.current.get() < self.last.get();
        self.current.set(if has_next { self.current.get() + 1 } else { 0 });
        has_next
    }
}
