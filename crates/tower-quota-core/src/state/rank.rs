//! The seven bytes that a key has beside its spending.

use crate::time::Micros;

/// What the memory store notes about a key: most of it is what eviction goes by.
#[derive(Clone, Copy, Debug, Default)]
#[repr(Rust, packed)]
pub(crate) struct Rank {
    /// The share of the capacity that was spent at the last change, out of [`Rank::THROTTLED`].
    pub(crate) share: u8,
    /// Its requests since it had last refilled, refused ones too. It saturates.
    pub(crate) requests: u8,
    /// Counts a table's insertions and this key's resets, so it tells both the key's age and
    /// whether a receipt is still good. It wraps.
    pub(crate) generation: u32,
    /// The low three bits are flags. The other five are `n`: unless that is 0, the state is kept for 2^n seconds
    /// after it has expired.
    pub(super) flags: u8,
}

impl Rank {
    pub(crate) const THROTTLED: u8 = u8::MAX;
    /// The flag of a key that is in its table's list of changes.
    pub(crate) const CHANGED: u8 = 1;
    /// The flag of a bucket that several limits spend from.
    pub(super) const SHARED: u8 = 2;

    #[inline]
    pub(super) fn linger(self) -> Micros {
        Micros::from_seconds((1 << (self.flags >> 3)) & !1)
    }

    #[inline(always)]
    pub(super) fn set_linger(&mut self, span: Micros) {
        let power = if span == Micros::ZERO { 0 } else { span.ceil_seconds().ilog2().min(30) + 1 };
        self.flags = self.flags & 7 | (power as u8) << 3;
    }

    /// Sets or clears `flag`, and returns whether it was set.
    #[inline]
    pub(crate) fn replace_flag(&mut self, flag: u8, is_set: bool) -> bool {
        let was_set = self.flags & flag != 0;
        self.flags = if is_set { self.flags | flag } else { self.flags & !flag };
        was_set
    }
}
