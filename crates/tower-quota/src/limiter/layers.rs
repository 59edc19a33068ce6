//! Warning of a `before_auth` layer that is missing, or that is alone.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::{Limiter, Subset};
use crate::config::Key;

/// The kinds of layer that the app has put around its services. That is known only once a request arrives.
#[derive(Default)]
pub(super) struct Layers {
    has_before_auth: AtomicBool,
    has_other: AtomicBool,
    /// They have been compared with the policies in force.
    pub(super) are_checked: AtomicBool,
}

impl Limiter {
    pub(crate) fn note_layer(&self, only: Option<&Subset>) {
        let Layers { has_before_auth, has_other, .. } = &self.0.layers;
        let kind =
            if only.is_some_and(Subset::is_before_auth) { has_before_auth } else { has_other };
        // Axum can apply a layer for each request, and a store would make the threads contend.
        if !kind.load(Relaxed) {
            kind.store(true, Relaxed);
        }
    }

    #[inline(always)]
    pub(crate) fn check_layers_once(&self) {
        if !self.0.layers.are_checked.load(Relaxed) {
            self.check_layers();
        }
    }

    #[cold]
    fn check_layers(&self) {
        let Layers { has_before_auth, has_other, are_checked } = &self.0.layers;
        if are_checked.swap(true, Relaxed) {
            return;
        }
        for policy in &self.policies().settings().policies {
            let mistake = if policy.before_auth && !has_before_auth.load(Relaxed) {
                "the policy has `before_auth`, but the app has no `before_auth()` layer, so it misses the requests that fail authentication"
            } else if !policy.before_auth && !has_other.load(Relaxed) && policy.key != [Key::Manual]
            {
                "the app has only the `before_auth()` layer, so no layer applies this policy; add the full layer after authentication"
            } else {
                continue;
            };
            tracing::warn!(target: "tower_quota", policy = policy.name, "{mistake}");
        }
    }
}
