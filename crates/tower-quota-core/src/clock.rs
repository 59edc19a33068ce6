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
///
/// That clock stands still while the machine is suspended. So when the wall clock gets further
/// ahead of it than it has been before, the difference counts as time that has passed. A step back and forth
/// therefore grants no quota. The processor's own counter would be faster, but can step back between cores.
#[derive(Debug)]
pub struct SystemClock {
    origin: tokio::time::Instant,
    /// Steps of the wall clock are measured against this one, which no test can pause.
    real_origin: Instant,
    utc_at_origin: Micros,
    /// The time that has been added to the monotonic reading.
    suspended: AtomicU64,
    /// By how much UTC is ahead of the monotonic reading.
    utc_ahead: AtomicU64,
    next_comparison: AtomicU64,
}

impl SystemClock {
    /// A clock that starts now.
    pub fn new() -> Self {
        Self::starting_at(since_epoch(SystemTime::now()))
    }

    fn starting_at(utc: Micros) -> Self {
        Self {
            origin: tokio::time::Instant::now(),
            real_origin: Instant::now(),
            utc_at_origin: utc,
            suspended: AtomicU64::new(0),
            utc_ahead: AtomicU64::new(utc.0),
            next_comparison: AtomicU64::new(Micros::SECOND.0),
        }
    }

    #[cold]
    fn follow_wall_clock(&self, elapsed: Micros) {
        self.next_comparison.store((elapsed + Micros::SECOND).0, Relaxed);
        // The wall clock is read first, so that a pause between the two readings adds no time.
        let measured = since_epoch(SystemTime::now()) - self.real_origin.elapsed().into();
        let known = self.utc_ahead.load(Relaxed) + self.suspended.load(Relaxed);
        // Following the jitter between the two readings would make window edges wobble.
        if measured.0.abs_diff(known) > Micros::SECOND.0 {
            self.suspended.fetch_max((measured - self.utc_at_origin).0, Relaxed);
            self.utc_ahead.store((measured - Micros(self.suspended.load(Relaxed))).0, Relaxed);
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
        let elapsed = Micros::from(self.origin.elapsed());
        if elapsed.0 >= self.next_comparison.load(Relaxed) {
            self.follow_wall_clock(elapsed);
        }
        let monotonic = elapsed.0.wrapping_add(self.suspended.load(Relaxed));
        let utc = monotonic.wrapping_add(self.utc_ahead.load(Relaxed));
        Now { monotonic: Micros(monotonic), utc: Micros(utc) }
    }

    fn sleep_until(&self, deadline: Micros) -> BoxFuture<()> {
        let deadline = self.origin + (deadline - Micros(self.suspended.load(Relaxed))).into();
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

    const HOUR: i64 = 3_600_000_000;

    /// A clock that will find, at its next comparison, that the wall clock has moved by `step`.
    fn before_a_step(step: i64) -> SystemClock {
        SystemClock::starting_at(Micros(
            since_epoch(SystemTime::now()).0.wrapping_add_signed(-step),
        ))
    }

    #[test]
    fn a_step_of_the_wall_clock_is_followed_and_only_one_forward_is_time_that_has_passed() {
        for (step, expected) in [(500_000, [0, 0]), (HOUR, [1, 1]), (-HOUR, [0, -1])] {
            let clock = before_a_step(step);
            let before = clock.now();
            clock.next_comparison.store(0, Relaxed);
            let after = clock.now();
            let hours = |from: Micros, to: Micros| {
                ((to.0 as f64 - from.0 as f64) / HOUR as f64).round() as i64
            };
            assert_eq!(
                [hours(before.monotonic, after.monotonic), hours(before.utc, after.utc)],
                expected
            );
        }
    }

    #[test]
    fn a_machine_that_was_suspended_over_midnight_is_in_a_new_day() {
        use crate::{Algorithm, Charge, MemoryStore, Rule, Store};
        for algorithm in [Algorithm::FixedWindow, Algorithm::TokenBucket, Algorithm::SlidingLog] {
            let clock = Arc::new(before_a_step(25 * HOUR));
            let counters =
                MemoryStore::with_clock(clock.clone()).open(&[Rule::new("p", algorithm)]);
            let charge = Charge::new(0, counters.hash(&[]), "1/day".parse().unwrap(), 1);
            let is_refused =
                || counters.admit(&[charge]).ready().unwrap().unwrap()[0].verdict.is_refusal();
            clock.next_comparison.store(u64::MAX, Relaxed);
            assert_eq!([is_refused(), is_refused()], [false, true]);
            clock.next_comparison.store(0, Relaxed);
            assert_eq!([is_refused(), is_refused()], [false, true], "{algorithm}");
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
