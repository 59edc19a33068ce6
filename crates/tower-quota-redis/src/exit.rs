//! Waiting until Redis has all that is owed: on request, and when the app's runtime ends.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use tokio::runtime::{Builder, Runtime};
use tokio::time::timeout;
use tower_quota_core::StoreError;

use crate::driver::Driver;
use crate::health::Loss;
use crate::link::Link;
use crate::lock;
use crate::routes::Routes;

/// A flush gives up after two seconds in which Redis has confirmed nothing.
const STEP: Duration = Duration::from_millis(10);
const STEPS: u32 = 200;
/// After an exit has given up, requests that end later in the same shutdown do not wait again.
const GIVEN_UP_FOR: Duration = Duration::from_secs(30);
/// The longest that an exit waits for its journals to be deleted.
const TIDYING: Duration = Duration::from_secs(1);
/// So few journals are left to expire, rather than delay an exit.
const FEW_LANES: usize = 16;

/// Completes when Redis has confirmed every job from before `serial`.
pub(crate) async fn flushed(link: &Link, serial: u64) -> Result<(), StoreError> {
    let (mut fewest, mut steps) = (usize::MAX, 0);
    loop {
        let idle = link.idle.notified();
        match link.unconfirmed(serial) {
            0 => return Ok(()),
            left if left < fewest => (fewest, steps) = (left, 0),
            left if steps >= STEPS => {
                return Err(StoreError::new(format!(
                    "Redis has not taken {left} changes, which are still kept for it"
                )));
            }
            _ => {}
        }
        steps += u32::from(timeout(STEP, idle).await.is_err());
    }
}

/// A runtime of our own, for when the app's has gone. It is kept, with its connections, because a
/// runtime that shuts down drops the last requests one by one.
#[derive(Default)]
pub(crate) struct Exit {
    runtime: Option<(Runtime, Routes)>,
    given_up: Option<Instant>,
}

impl Exit {
    fn deliver(&mut self, link: &Arc<Link>) {
        let start =
            || Some((Builder::new_current_thread().enable_all().build().ok()?, link.routes()));
        self.runtime = self.runtime.take().or_else(start);
        let Some((runtime, routes)) = &self.runtime else { return };
        let number = lock(&link.lanes).take_over();
        runtime.block_on(async {
            let mut driver = pin!(Driver::run(link, routes, number, true));
            tokio::select! {
                // It has finished, or a driver on another runtime carries on.
                () = &mut driver => drop(flushed(link, u64::MAX).await),
                result = flushed(link, u64::MAX) => if result.is_ok() {
                    _ = timeout(TIDYING, driver).await;
                },
            }
        });
        if lock(&link.lanes).driver == number {
            link.has_driver.store(false, SeqCst);
        }
    }
}

impl Drop for Exit {
    fn drop(&mut self) {
        if let Some((runtime, _)) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}

/// Lives in a driver's task. When the runtime drops that task, this delivers what is still owed.
pub(crate) struct DriverGuard {
    pub(crate) link: Arc<Link>,
    /// The driver's number, once it has started.
    pub(crate) driver: Option<u64>,
}

impl DriverGuard {
    pub(crate) fn take_over(&mut self) -> u64 {
        *self.driver.insert(lock(&self.link.lanes).take_over())
    }
}

impl Drop for DriverGuard {
    fn drop(&mut self) {
        let link = &self.link;
        if self.driver.is_some_and(|number| number != lock(&link.lanes).driver) {
            return;
        }
        link.has_driver.store(false, SeqCst);
        let exit = &mut *lock(&link.exit);
        let owed = link.unconfirmed(u64::MAX);
        if owed == 0 && lock(&link.lanes).len() <= FEW_LANES {
            return;
        }
        if exit.given_up.is_some_and(|time| time.elapsed() < GIVEN_UP_FOR) {
            // The earlier changes have been counted, so this counts only the one that started this driver.
            return link.health.lost(Loss::Exit, owed.min(1));
        }
        // A thread that is inside one runtime may not block on another.
        let deliver = || exit.deliver(link);
        let _ = std::thread::scope(|scope| {
            std::thread::Builder::new().spawn_scoped(scope, deliver).map(drop)
        });
        let left = link.unconfirmed(u64::MAX);
        if left > 0 && owed > 0 && !link.has_driver.load(SeqCst) {
            exit.given_up = Some(Instant::now());
            link.health.lost(Loss::Exit, left);
        }
    }
}
