//! Counting hang-ups so that one caller's are no evidence against the others.

use crate::time::Micros;

/// A caller is alone if no other has come for this long.
const ALONE: Micros = Micros::from_seconds(2);

/// Who has sent the latest requests.
#[derive(Debug, Default)]
pub(super) struct RecentCallers {
    last: Option<u64>,
    /// When two different callers last followed each other.
    changed: Option<Micros>,
}

impl RecentCallers {
    #[inline]
    pub(super) fn arrive(&mut self, key: u64, now: Micros) {
        if self.last.replace(key).is_some_and(|last| last != key) {
            self.changed = Some(now);
        }
    }

    /// The caller who has had the service to itself of late, if there is one.
    pub(super) fn sole_caller(&self, now: Micros) -> Option<u64> {
        self.last.filter(|_| self.changed.is_none_or(|changed| now - changed > ALONE))
    }
}

/// A hang-up counts if it is not from the same caller as the last one, or if that caller is alone.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct HangUps {
    last: Option<u64>,
    pub(super) count: u32,
}

impl HangUps {
    /// Returns whether it counts.
    pub(super) fn add(&mut self, key: u64, sole_caller: Option<u64>) -> bool {
        let counts = self.last.replace(key) != Some(key) || sole_caller == Some(key);
        self.count = self.count.saturating_add(counts.into());
        counts
    }
}
