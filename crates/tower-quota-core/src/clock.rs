use std::fmt::Debug;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant, SystemTime};

use tokio::sync::watch;

use crate::answer::BoxFuture;
use crate::time::{Micros, Now};

/// The source of time for a store and for queues.
pub trait Clock: Debug + Send + Sync + 'static {
    /// The current time.
    fn now(&self) -> Now;

    /// Completes once [`Now::monotonic`] has reached `deadline`.
    fn sleep_until(&self, deadline: Micros) -> BoxFuture<()>;

    /// Whether a sleep can be polled here. Work that can do without a timer asks first.
    fn can_sleep(&self) -> bool {
        true
    }
}

/// The operating system's monotonic clock. It follows `tokio::time::pause`.
#[derive(Debug)]
pub struct SystemClock {
    origin: tokio::time::Instant,
    /// Steps of the wall clock are measured against this one, which no test can pause.
    real_origin: Instant,
    utc_at_origin: AtomicU64,
    next_comparison: AtomicU64,
}

impl SystemClock {
    /// A clock that starts now.
    pub fn new() -> Self {
        Self {
            origin: tokio::time::Instant::now(),
            real_origin: Instant::now(),
            utc_at_origin: AtomicU64::new(since_epoch(SystemTime::now()).0),
            next_comparison: AtomicU64::new(Micros::SECOND.0),
        }
    }

    #[cold]
    fn follow_wall_clock(&self, now: Micros) {
        self.next_comparison.store((now + Micros::SECOND).0, Relaxed);
        let measured = since_epoch(SystemTime::now()) - self.real_origin.elapsed().into();
        // Following the jitter between the two readings would make window edges wobble.
        if measured.0.abs_diff(self.utc_at_origin.load(Relaxed)) > Micros::SECOND.0 {
            self.utc_at_origin.store(measured.0, Relaxed);
        }
    }
}

impl Default for SystemClock {
    fn default() -> Self {
        Self::new()
    }
}

impl Clock for SystemClock {
    #[inline]
    fn now(&self) -> Now {
        let monotonic = Micros::from(self.origin.elapsed());
        if monotonic.0 >= self.next_comparison.load(Relaxed) {
            self.follow_wall_clock(monotonic);
        }
        Now { monotonic, utc: Micros(self.utc_at_origin.load(Relaxed)) + monotonic }
    }

    fn sleep_until(&self, deadline: Micros) -> BoxFuture<()> {
        let deadline = self.origin + deadline.into();
        // The timer is made on the first poll, where a runtime is certain to exist.
        Box::pin(async move { tokio::time::sleep_until(deadline).await })
    }

    fn can_sleep(&self) -> bool {
        tokio::runtime::Handle::try_current().is_ok()
    }
}

/// A clock that moves only when told to, for tests and simulations. Clones share one time.
#[derive(Clone, Debug)]
pub struct ManualClock(Arc<watch::Sender<Now>>);

impl ManualClock {
    /// A clock stopped at 2026-01-01T00:00:00Z, where a day and a month begin.
    pub fn new() -> Self {
        Self::at(SystemTime::UNIX_EPOCH + Duration::from_secs(1_767_225_600))
    }

    /// A clock stopped at this wall time.
    pub fn at(utc: SystemTime) -> Self {
        Self(Arc::new(watch::Sender::new(Now { monotonic: Micros::ZERO, utc: since_epoch(utc) })))
    }

    /// Lets time pass, and wakes the queued requests whose turn has come.
    pub fn advance(&self, by: Duration) {
        let by = Micros::from(by);
        self.0.send_modify(|now| *now = Now { monotonic: now.monotonic + by, utc: now.utc + by });
    }

    /// Sets both readings, to try what a clock that steps does.
    pub fn set(&self, now: Now) {
        self.0.send_replace(now);
    }
}

impl Default for ManualClock {
    fn default() -> Self {
        Self::new()
    }
}

impl Clock for ManualClock {
    fn now(&self) -> Now {
        *self.0.borrow()
    }

    fn sleep_until(&self, deadline: Micros) -> BoxFuture<()> {
        let time = Arc::clone(&self.0);
        Box::pin(async move {
            // This cannot fail while `time` keeps the sender alive.
            let _ = time.subscribe().wait_for(|now| now.monotonic >= deadline).await;
        })
    }
}

fn since_epoch(time: SystemTime) -> Micros {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().into()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// By how many microseconds a clock that had the wall time wrong by `error` moves, when its
    /// next comparison comes.
    fn correction(error: i64) -> i64 {
        let clock = SystemClock::new();
        let wrong = clock.utc_at_origin.load(Relaxed).wrapping_add_signed(error);
        clock.utc_at_origin.store(wrong, Relaxed);
        clock.next_comparison.store(0, Relaxed);
        let now = clock.now();
        assert_eq!(clock.next_comparison.load(Relaxed), (now.monotonic + Micros::SECOND).0);
        (now.utc - now.monotonic).0 as i64 - wrong as i64
    }

    #[test]
    fn a_step_of_the_wall_clock_is_followed_and_its_jitter_is_not() {
        const HOUR: i64 = 3_600_000_000;
        assert_eq!(correction(1000), 0);
        for step in [HOUR, -HOUR] {
            assert!((correction(step) + step).abs() < HOUR / 60, "{step}");
        }
    }

    #[test]
    fn a_manual_clock_reads_what_it_was_given() {
        let clock = ManualClock::new();
        assert_eq!(clock.now().utc.ceil_seconds(), 1_767_225_600);
        clock.set(Now { monotonic: Micros(1), utc: Micros(2) });
        assert_eq!((clock.now().monotonic, clock.now().utc), (Micros(1), Micros(2)));
    }
}
