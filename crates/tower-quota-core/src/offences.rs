use crate::time::Micros;

/// The blocks that a key has had lately, which make its next one longer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Offences {
    /// How many there were. It saturates.
    pub count: u16,
    /// When they are forgotten, on the store's clock.
    pub until: Micros,
}

impl Offences {
    /// These, or none if they are forgotten by `now`.
    #[inline]
    #[must_use]
    pub fn at(self, now: Micros) -> Self {
        if now < self.until { self } else { Self::default() }
    }

    /// The higher count and the later end. Many instances can report the same offences, so counts are never added.
    #[must_use]
    pub fn or_more(self, other: Self) -> Self {
        Self { count: self.count.max(other.count), until: self.until.max(other.until) }
    }
}
