//! The thread that calls the app's `on_event` hook, so that a slow hook slows no request.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex, PoisonError, mpsc};
use std::thread;
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::sync::oneshot;

use super::error::LimiterError;
use super::events::Event;
use crate::lock;

const MAX_WAITING: u64 = 10_000;
/// A flush or an exit stops waiting once a single call of the hook has taken this long.
const PATIENCE: Duration = Duration::from_secs(5);

/// The way to that thread. Dropping it waits for the queued events, since the process may be about
/// to end.
#[derive(Debug)]
pub(super) struct EventHook {
    sender: mpsc::Sender<(Event, Option<Handle>)>,
    progress: Arc<Progress>,
}

#[derive(Debug, Default)]
struct Progress {
    counts: Mutex<Counts>,
    changed: Condvar,
}

#[derive(Clone, Copy, Debug, Default)]
struct Counts {
    sent: u64,
    handled: u64,
}

impl EventHook {
    pub(super) fn start(mut hook: impl FnMut(Event) + Send + 'static) -> Self {
        let (sender, events) = mpsc::channel::<(Event, Option<Handle>)>();
        let progress = Arc::<Progress>::default();
        let this = Self { sender, progress: Arc::clone(&progress) };
        let started =
            thread::Builder::new().name("tower-quota-events".to_owned()).spawn(move || {
                for (event, runtime) in events {
                    let _entered = runtime.as_ref().map(Handle::enter);
                    // A panic has been reported already, and the next event may go well.
                    drop(catch_unwind(AssertUnwindSafe(|| hook(event))));
                    lock(&progress.counts).handled += 1;
                    progress.changed.notify_all();
                }
            });
        if let Err(error) = started {
            tracing::error!(target: "tower_quota", cause = %error, "the thread for `on_event` cannot start, so events are only logged");
        }
        this
    }

    pub(super) fn is_full(&self) -> bool {
        let Counts { sent, handled } = *lock(&self.progress.counts);
        sent - handled >= MAX_WAITING
    }

    pub(super) fn send(&self, event: Event) {
        let mut counts = lock(&self.progress.counts);
        counts.sent += u64::from(self.sender.send((event, Handle::try_current().ok())).is_ok());
    }

    /// Waits for the events that are queued now. It does so on a thread, because the hook takes
    /// real time whatever the limiter's clock is.
    pub(super) async fn flush(&self) -> Result<(), LimiterError> {
        let Counts { sent, handled } = *lock(&self.progress.counts);
        if sent == handled {
            return Ok(());
        }
        let (progress, (sender, result)) = (Arc::clone(&self.progress), oneshot::channel());
        drop(thread::Builder::new().spawn(move || sender.send(progress.wait_for(sent))));
        result.await.unwrap_or(Err(sent - handled)).map_err(LimiterError::HookStuck)
    }
}

impl Progress {
    /// Blocks until the hook has handled `count` events. The error says how many it has not.
    fn wait_for(&self, count: u64) -> Result<(), u64> {
        let mut counts = lock(&self.counts);
        while counts.handled < count {
            let before = counts.handled;
            let waited =
                self.changed.wait_timeout_while(counts, PATIENCE, |now| now.handled == before);
            counts = waited.unwrap_or_else(PoisonError::into_inner).0;
            if counts.handled == before {
                return Err(count - before);
            }
        }
        Ok(())
    }
}

impl Drop for EventHook {
    fn drop(&mut self) {
        let sent = lock(&self.progress.counts).sent;
        if let Err(count) = self.progress.wait_for(sent) {
            tracing::error!(target: "tower_quota", count, "the `on_event` hook is stuck, so its last events may be lost");
        }
    }
}
