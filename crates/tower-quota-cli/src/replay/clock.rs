//! The logs' time, with timers that fire one at a time and in order.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Poll, Waker};

use tower_quota::Clock;
use tower_quota::store::{BoxFuture, Micros, Now};

pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[derive(Clone, Debug, Default)]
pub(super) struct LogClock(Arc<Shared>);

#[derive(Debug, Default)]
struct Shared {
    now: AtomicU64,
    timers: Mutex<BTreeMap<Micros, Vec<Waker>>>,
}

impl LogClock {
    /// Moves to the next timer at or before `time` and wakes it, or else to `time` itself.
    /// Returns whether there was a timer.
    pub(super) fn step_toward(&self, time: Micros) -> bool {
        let due = lock(&self.0.timers)
            .first_entry()
            .filter(|timer| *timer.key() <= time)
            .map(|timer| timer.remove_entry());
        let Some((at, wakers)) = due else {
            self.set(time);
            return false;
        };
        self.set(at);
        wakers.into_iter().for_each(Waker::wake);
        true
    }

    pub(super) fn set(&self, time: Micros) {
        self.0.now.store(time.0, Relaxed);
    }
}

impl Clock for LogClock {
    fn now(&self) -> Now {
        let time = Micros(self.0.now.load(Relaxed));
        Now { monotonic: time, utc: time }
    }

    fn sleep_until(&self, deadline: Micros) -> BoxFuture<()> {
        let clock = self.clone();
        Box::pin(poll_fn(move |cx| {
            if clock.now().monotonic >= deadline {
                return Poll::Ready(());
            }
            lock(&clock.0.timers).entry(deadline).or_default().push(cx.waker().clone());
            Poll::Pending
        }))
    }
}
