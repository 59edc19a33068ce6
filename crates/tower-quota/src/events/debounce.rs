//! The events that this process has claimed in the last minute, so that it need not ask the store again.

use std::collections::HashSet;
use std::sync::Mutex;

use tower_quota_core::{KeyHash, Micros};

use crate::lock;

const SPAN: Micros = Micros::from_seconds(60);
const MOST: usize = 200_000;

/// The claims by rule and key, and when they are forgotten.
#[derive(Default)]
pub(super) struct Debounce(Mutex<(HashSet<(usize, KeyHash)>, Micros)>);

impl Debounce {
    /// Whether the claim has yet to be made. It now counts as made.
    pub(super) fn should_send(&self, rule: usize, key: KeyHash, now: Micros) -> bool {
        let (claims, until) = &mut *lock(&self.0);
        if now >= *until || claims.len() >= MOST {
            claims.clear();
            *until = now + SPAN;
        }
        claims.insert((rule, key))
    }
}
