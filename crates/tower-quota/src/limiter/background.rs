//! Work that goes on after its request, and that a flush waits for.

use std::sync::Mutex;

use tokio::runtime::Handle;
use tokio::sync::watch;
use tower_quota_core::Answer;

use crate::lock;

/// Each task holds a receiver, so the sender can tell when all have ended.
#[derive(Default)]
pub(super) struct Background(Mutex<watch::Sender<()>>);

impl Background {
    pub(super) fn run(&self, work: Answer<()>) {
        if let (Answer::Pending(work), Ok(runtime)) = (work, Handle::try_current()) {
            let running = lock(&self.0).subscribe();
            runtime.spawn(async move {
                work.await;
                drop(running);
            });
        }
    }

    /// Completes when the work that has begun is done, and so is any that it starts. That goes one
    /// step deep: the end of a charge can start the claim of an event.
    pub(super) async fn finish(&self) {
        for _ in 0..2 {
            let begun = std::mem::take(&mut *lock(&self.0));
            begun.closed().await;
        }
    }
}
