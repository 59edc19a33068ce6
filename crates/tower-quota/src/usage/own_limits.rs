//! The limits that the app gives callers, noted so that support can go by them.
//!
//! A policy with `label` or `meter` notes them with the rest. Any other gets a book only once it has such a limit.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use super::{Book, Bookkeeper, Profile, Sighting, USED};
use crate::config::Settings;
use crate::policies::ActivePolicy;

/// A caller's own limit can be for a month, whatever the policy's is.
const DAYS_KEPT: u32 = 32;
/// A caller whose limit stays the same is noted again after this many microseconds.
const REPEAT: u64 = 60_000_000;
const RECENT: usize = 1 << 14;

pub(crate) struct OwnLimits {
    pub(crate) book: Arc<Book>,
    /// What has been noted lately, by key. It is made when the book is opened.
    recent: OnceLock<Box<[AtomicU64]>>,
}

impl OwnLimits {
    pub(super) fn new(keeper: &Bookkeeper, settings: &Settings, policy: &ActivePolicy) -> Self {
        let book = Book::new(keeper, settings, policy, false).without_import().kept_for(DAYS_KEPT);
        Self { book: Arc::new(book), recent: OnceLock::new() }
    }

    pub(super) fn note(
        &self,
        keeper: &Bookkeeper,
        sighting: &Sighting,
        profile: impl FnOnce() -> Profile,
    ) {
        let recent = self.recent.get_or_init(|| {
            keeper.open(vec![Arc::clone(&self.book)]);
            (0..RECENT).map(|_| AtomicU64::new(0)).collect()
        });
        let key = sighting.key.0[0];
        let (place, digest) =
            (&recent[key as usize % RECENT], key ^ sighting.digest() ^ (sighting.now.0 / REPEAT));
        if place.load(Relaxed) != digest {
            place.store(digest, Relaxed);
            keeper.add(&self.book, sighting, USED, 0, profile);
        }
    }
}
