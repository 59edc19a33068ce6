//! Noticing a busy processor.
//!
//! Requests then queue up in the runtime and in their sockets, and a layer sees only those that are
//! running. If each yields once after it has been counted, the whole queue comes into view. That has
//! a cost, so it is done only while a task that yields has to wait for its next turn.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::time::Instant;
use tower_quota_core::Micros;

const INTERVAL: Micros = Micros(10_000);
const LONG_WAIT: Duration = Duration::from_millis(2);

#[derive(Debug, Default)]
pub(super) struct Processor {
    is_busy: AtomicBool,
    next_sample: AtomicU64,
}

impl Processor {
    /// Takes a sample now and then. While `is_limiting`, yielding is what keeps the wait short, so it goes on.
    #[inline]
    pub(super) fn is_busy(self: &Arc<Self>, is_limiting: bool, now: Micros) -> bool {
        let due = self.next_sample.load(Relaxed);
        if now.0 >= due
            && self.next_sample.compare_exchange(due, u64::MAX, Relaxed, Relaxed).is_ok()
        {
            self.sample(is_limiting, now);
        }
        self.is_busy.load(Relaxed)
    }

    #[cold]
    fn sample(self: &Arc<Self>, is_limiting: bool, now: Micros) {
        let sample = Sample { processor: Arc::clone(self), next: now + INTERVAL };
        if let Ok(runtime) = Handle::try_current() {
            runtime.spawn(async move {
                let start = Instant::now();
                tokio::task::yield_now().await;
                let is_busy = start.elapsed() > LONG_WAIT;
                if is_busy || !is_limiting {
                    sample.processor.is_busy.store(is_busy, Relaxed);
                }
                drop(sample);
            });
        }
    }
}

/// Allows the next sample, also if its runtime has gone.
struct Sample {
    processor: Arc<Processor>,
    next: Micros,
}

impl Drop for Sample {
    fn drop(&mut self) {
        self.processor.next_sample.store(self.next.0, Relaxed);
    }
}
