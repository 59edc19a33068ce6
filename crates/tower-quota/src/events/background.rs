//! Work that goes on after its request, and that a flush waits for.

use std::sync::Mutex;
use std::task::{Context, Waker};

use tokio::runtime::Handle;
use tokio::sync::watch;
use tower_quota_core::{Answer, BoxFuture};

use crate::lock;

/// Each task holds a receiver of the newest sender. A flush adds a sender, and waits for the older ones.
#[derive(Default)]
pub(super) struct Background(Mutex<Vec<watch::Sender<()>>>);

impl Background {
    pub(super) fn run(&self, work: Answer<()>) {
        if let (Answer::Pending(work), Ok(runtime)) = (work, Handle::try_current()) {
            let running = {
                let mut senders = lock(&self.0);
                if senders.is_empty() {
                    senders.push(watch::Sender::default());
                }
                senders.last().map(watch::Sender::subscribe)
            };
            runtime.spawn(async move {
                work.await;
                drop(running);
            });
        }
    }

    /// The same for work that may have nothing to wait for, and then needs no runtime.
    pub(super) fn run_or_finish(&self, mut work: BoxFuture<()>) {
        if work.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending() {
            self.run(Answer::Pending(work));
        }
    }

    /// Completes when the work that has begun is done, and so is any that it starts. That goes one
    /// step deep: the end of a charge can start the claim of an event.
    pub(super) async fn finish(&self) {
        for _ in 0..2 {
            let begun = {
                let mut senders = lock(&self.0);
                senders.retain(|sender| !sender.is_closed());
                let begun = senders.clone();
                senders.push(watch::Sender::default());
                begun
            };
            for sender in begun {
                sender.closed().await;
            }
        }
    }
}
