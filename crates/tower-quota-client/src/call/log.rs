//! What a request logs while it waits, and the warnings about credentials.

use std::hash::BuildHasher;
use std::sync::atomic::Ordering::Relaxed;

use tower_quota_core::Micros;

use super::Call;
use crate::pace::Hold;
use crate::peer::{Peer, lock};

/// A longer wait is logged at info, since the program may seem to hang.
pub(super) const LONG_WAIT: Micros = Micros::from_seconds(10);
/// A few credentials that are refused at first sight may really be spent.
const REFUSED_NEWCOMERS: u32 = 8;

/// What the requests of one origin and credential wait for.
#[derive(Debug, Default)]
pub(crate) struct Waits {
    latest: Hold,
    /// A line at info has explained the waiting up to this time.
    explained_until: Micros,
}

macro_rules! log_waiting {
    ($level:ident, $origin:expr, $hold:expr, $attempts:expr, $now:expr) => {
        tracing::$level!(
            target: "tower_quota_client",
            origin = $origin, policy = $hold.policy, reason = $hold.reason, remaining = $hold.remaining,
            reset = $hold.reset($now).map(|reset| reset.as_secs_f64()), attempts = $attempts, "waiting",
        )
    };
}

/// For a request that has waited long in a queue, for a slot, or in many short waits. A whole queue
/// shares one line for each such span.
pub(super) fn log_overdue(peer: &Peer, origin: &str, attempts: u32, now: Micros) {
    let mut waits = lock(&peer.waits);
    if now > waits.explained_until {
        waits.explained_until = now + LONG_WAIT;
        let hold = waits.latest.clone();
        drop(waits);
        log_waiting!(info, origin, hold, attempts, now);
    }
}

impl Call {
    /// Logs a wait, unless it says no more than the one that this request has `logged` last.
    pub(super) fn log_wait(&self, hold: &Hold, logged: &mut Option<Hold>) {
        let now = self.now();
        let is_long = hold.certain && hold.until - now > LONG_WAIT;
        let is_new = match logged {
            Some(last) if last.certain => is_long && hold.until - last.until > LONG_WAIT,
            Some(_) => hold.certain,
            None => true,
        };
        let mut waits = lock(&self.peer.waits);
        waits.latest = hold.clone();
        if !is_new {
            return;
        }
        if is_long {
            waits.explained_until = waits.explained_until.max(hold.until);
        }
        drop(waits);
        *logged = Some(hold.clone());
        if is_long {
            log_waiting!(info, self.origin, hold, self.attempts, now);
        } else {
            log_waiting!(debug, self.origin, hold, self.attempts, now);
        }
    }

    pub(super) fn warn_of_mixing(&self) {
        if lock(&self.peer.state).mixing.take_warning() {
            tracing::warn!(
                target: "tower_quota_client",
                origin = self.origin,
                "requests that may have different quotas are paced as one, because nothing in them tells them apart; if \
                 their credentials are in `default_headers`, or their models in a streamed body, give each a `Partition`, \
                 as with `ClientBuilder::with_init(Extension(Partition::new(\"name\")))`",
            );
        }
    }

    /// Counts a credential whose first answer was a refusal. Many of those suggest one caller whose
    /// credential keeps changing.
    pub(super) fn count_refused_newcomer(&self) {
        let origin = self.shared.peers.get(self.shared.hasher.hash_one(&self.origin), self.now());
        if origin.refused_newcomers.fetch_add(1, Relaxed) == REFUSED_NEWCOMERS - 1 {
            tracing::warn!(
                target: "tower_quota_client",
                origin = self.origin,
                "many credentials were refused on their first request, and each is paced on its own; if they share a \
                 quota, as tokens made anew for each request do, give them all the same `Partition`",
            );
        }
    }
}
