//! The parts of a request that a line may lack.

use std::ops::BitOr;

use serde::{Deserialize, Serialize};

/// A set of them.
#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Parts(u8);

impl Parts {
    pub(crate) const ADDRESS: Self = Self::of(true, false, false);
    pub(crate) const METHOD: Self = Self::of(false, true, false);
    pub(crate) const PATH: Self = Self::of(false, false, true);
    pub(crate) const ALL: Self = Self::of(true, true, true);

    #[inline]
    pub(crate) const fn of(address: bool, method: bool, path: bool) -> Self {
        Self(address as u8 | (method as u8) << 1 | (path as u8) << 2)
    }

    /// Whether it has all of `parts`.
    pub(crate) fn has(self, parts: Self) -> bool {
        self.0 & parts.0 == parts.0
    }

    pub(crate) fn len(self) -> u32 {
        self.0.count_ones()
    }

    /// Whether it has a method or a path, which only a request has.
    pub(crate) fn is_http(self) -> bool {
        self.has(Self::METHOD) || self.has(Self::PATH)
    }
}

impl BitOr for Parts {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}
