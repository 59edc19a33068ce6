//! The thread that calls the app's `on_event` hook, so that a slow hook slows no request.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex, PoisonError, mpsc};
use std::thread::{self, ThreadId};
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::sync::oneshot;

use super::event::Event;
use crate::lock;

const MAX_WAITING: u64 = 10_000;
/// The longest that a flush or an exit waits.
const PATIENCE: Duration = Duration::from_secs(5);

/// Sends events to that thread. Dropping it waits for the queued events, since the process may be about
/// to end.
#[derive(Debug)]
pub(crate) struct EventHook {
    sender: mpsc::Sender<(Event, Option<Handle>)>,
    progress: Arc<Progress>,
    thread: Option<ThreadId>,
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
    pub(crate) fn start(mut hook: impl FnMut(Event) + Send + 'static) -> Self {
        let (sender, events) = mpsc::channel::<(Event, Option<Handle>)>();
        let progress = Arc::<Progress>::default();
        let mut this = Self { sender, progress: Arc::clone(&progress), thread: None };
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
        match started {
            Ok(started) => this.thread = Some(started.thread().id()),
            Err(error) => {
                tracing::error!(target: "tower_quota", cause = %error, "the thread for `on_event` cannot start, so events are only logged")
            }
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
    /// real time whatever the limiter's clock is. The error says how many are still waiting.
    pub(super) async fn flush(&self) -> Result<(), u64> {
        let Some(sent) = self.awaited() else { return Ok(()) };
        let (progress, (sender, result)) = (Arc::clone(&self.progress), oneshot::channel());
        drop(thread::Builder::new().spawn(move || sender.send(progress.wait_for(sent))));
        result.await.unwrap_or(Err(1))
    }

    /// How many events have been sent, if some are still to be waited for. The hook cannot wait for itself.
    fn awaited(&self) -> Option<u64> {
        let Counts { sent, handled } = *lock(&self.progress.counts);
        (handled < sent && self.thread != Some(thread::current().id())).then_some(sent)
    }
}

impl Progress {
    /// Blocks until the hook has handled `count` events. The error says how many it has not.
    fn wait_for(&self, count: u64) -> Result<(), u64> {
        let is_behind = |counts: &mut Counts| counts.handled < count;
        let waited = self.changed.wait_timeout_while(lock(&self.counts), PATIENCE, is_behind);
        match count.saturating_sub(waited.unwrap_or_else(PoisonError::into_inner).0.handled) {
            0 => Ok(()),
            left => Err(left),
        }
    }
}

impl Drop for EventHook {
    fn drop(&mut self) {
        if let Some(Err(count)) = self.awaited().map(|sent| self.progress.wait_for(sent)) {
            tracing::error!(target: "tower_quota", count, "the `on_event` hook is too slow, so its last events may be lost");
        }
    }
}
