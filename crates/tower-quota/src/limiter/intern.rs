//! Field values that last as long as the process, so that a copy of one touches no reference count
//! that other threads write too.

use std::collections::BTreeSet;
use std::sync::{Mutex, PoisonError};

use http::HeaderValue;

/// The bytes that are never freed, however many limiters and reloads there are.
const BUDGET: usize = 1 << 20;
/// What the allocator and the set take for each value.
const OVERHEAD: usize = 48;

struct Interned {
    texts: BTreeSet<&'static str>,
    room: usize,
}

impl Interned {
    const fn new(room: usize) -> Self {
        Self { texts: BTreeSet::new(), room }
    }

    fn get(&mut self, text: &str) -> Option<&'static str> {
        if !self.texts.contains(text) {
            self.room = self.room.checked_sub(text.len() + OVERHEAD)?;
            self.texts.insert(Box::leak(text.into()));
        }
        self.texts.get(text).copied()
    }
}

/// An equal value that is cheaper to clone, or `value` itself once the budget is spent.
pub(super) fn intern(value: HeaderValue) -> HeaderValue {
    static INTERNED: Mutex<Interned> = Mutex::new(Interned::new(BUDGET));
    let mut interned = INTERNED.lock().unwrap_or_else(PoisonError::into_inner);
    value.to_str().ok().and_then(|text| interned.get(text)).map_or(value, HeaderValue::from_static)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_text_is_kept_once_and_none_past_the_budget() {
        let mut interned = Interned::new(2 * (1 + OVERHEAD));
        let first = interned.get("a").unwrap();
        assert!(std::ptr::eq(first, interned.get("a").unwrap()));
        assert_eq!(["b", "c", "a"].map(|text| interned.get(text)), [Some("b"), None, Some("a")]);
    }
}
