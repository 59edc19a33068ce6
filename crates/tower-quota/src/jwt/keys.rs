//! The keys in force, and loading them again. Passing requests start each load, so an idle process makes none.

use std::pin::pin;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::thread;

use arc_swap::ArcSwap;
use futures_util::future::select;
use tokio::sync::watch;
use tower_quota_core::{BoxFuture, Clock, Micros};

use super::key_set::KeySet;
use super::origin::load;
use crate::config::Jwt;
use crate::lock;

/// No token can make loads follow each other more closely.
const SHORTEST_GAP: Micros = Micros::from_seconds(10);
/// How long keys from a URL are used before they are fetched again.
const URL_LASTS: Micros = Micros::from_seconds(300);
/// How long a request waits for a load that may bring its key.
const LONGEST_WAIT: Micros = Micros::from_seconds(2);

pub(super) struct Keys {
    jwt: Jwt,
    pub(super) current: ArcSwap<KeySet>,
    stale_at: AtomicU64,
    next_load: AtomicU64,
    is_loading: watch::Sender<bool>,
    clock: Arc<dyn Clock>,
}

/// Carries the keys over a reload that leaves `[jwt]` as it is.
#[derive(Default)]
pub(crate) struct KeptKeys(Mutex<Option<Arc<Keys>>>);

impl KeptKeys {
    pub(super) fn open(&self, jwt: &Jwt, clock: &Arc<dyn Clock>) -> Arc<Keys> {
        let mut kept = lock(&self.0);
        kept.take_if(|keys| keys.jwt != *jwt);
        Arc::clone(kept.get_or_insert_with(|| Keys::start(jwt, clock)))
    }
}

/// A file that cannot be used fails the load of the policies. A URL cannot, since its server may only be slow to start.
pub(crate) fn check_key_file(jwt: &Jwt) -> Result<(), String> {
    match &jwt.jwks_file {
        Some(path) => load(jwt).map(drop).map_err(|cause| format!("cannot use {path:?}: {cause}")),
        None => Ok(()),
    }
}

impl Keys {
    fn start(jwt: &Jwt, clock: &Arc<dyn Clock>) -> Arc<Self> {
        let keys = Arc::new(Self {
            jwt: jwt.clone(),
            current: ArcSwap::default(),
            stale_at: 0.into(),
            next_load: if jwt.secret.is_some() { u64::MAX } else { 0 }.into(),
            is_loading: watch::Sender::new(false),
            clock: Arc::clone(clock),
        });
        match jwt.jwks_url {
            Some(_) => keys.refresh(clock.now().monotonic),
            None => keys.load(),
        }
        keys
    }

    pub(super) fn is_secret(&self) -> bool {
        self.jwt.secret.is_some()
    }

    #[inline]
    pub(super) fn refresh_if_stale(self: &Arc<Self>, now: Micros) {
        if now.0 >= self.stale_at.load(Relaxed) {
            self.refresh(now);
        }
    }

    /// Starts a load, unless one is under way or has just been.
    pub(super) fn refresh(self: &Arc<Self>, now: Micros) {
        let begin = |is_loading: &mut bool| {
            let may_begin = !*is_loading && now.0 >= self.next_load.load(Relaxed);
            *is_loading |= may_begin;
            may_begin
        };
        if now.0 < self.next_load.load(Relaxed) || !self.is_loading.send_if_modified(begin) {
            return;
        }
        self.next_load.store((now + SHORTEST_GAP).0, Relaxed);
        let keys = Arc::clone(self);
        let thread = thread::Builder::new().name("tower-quota-keys".to_owned());
        if let Err(error) = thread.spawn(move || keys.load()) {
            self.failed(&error.to_string());
            self.is_loading.send_replace(false);
        }
    }

    /// Completes when the load that is under way ends, or takes too long. `None` if there is none.
    pub(super) fn loaded(&self, now: Micros) -> Option<BoxFuture<()>> {
        let mut is_loading = self.is_loading.subscribe();
        if !*is_loading.borrow() {
            return None;
        }
        let clock = Arc::clone(&self.clock);
        Some(Box::pin(async move {
            let ended = pin!(async { drop(is_loading.wait_for(|is_loading| !is_loading).await) });
            match clock.can_sleep() {
                true => drop(select(ended, clock.sleep_until(now + LONGEST_WAIT)).await),
                false => ended.await,
            }
        }))
    }

    fn load(&self) {
        let began = self.clock.now().monotonic;
        match load(&self.jwt) {
            Ok(new) => {
                let old = self.current.load();
                if old.generation == 0 || old.written != new.written {
                    if !self.is_secret() {
                        tracing::info!(target: "tower_quota", count = new.keys.len(), "the keys for tokens are loaded");
                    }
                    self.current.store(Arc::new(KeySet { generation: old.generation + 1, ..new }));
                }
                let lasts = if self.jwt.jwks_url.is_some() { URL_LASTS } else { SHORTEST_GAP };
                self.stale_at.store((began + lasts).0, Relaxed);
            }
            Err(cause) => self.failed(&cause),
        }
        self.is_loading.send_replace(false);
    }

    fn failed(&self, cause: &str) {
        match self.current.load().generation {
            0 => {
                tracing::error!(target: "tower_quota", cause, "the keys for tokens cannot be loaded, so every token fails")
            }
            _ => {
                tracing::warn!(target: "tower_quota", cause, "the keys for tokens cannot be loaded, so the old ones stay")
            }
        }
    }
}
