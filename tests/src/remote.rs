//! A memory store that acts as a remote one, for tests on paused time.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::time::sleep;
use tower_quota::store::{
    Adjust, Answer, Charge, Counters, End, KeyHash, KeyPart, Outcome, Receipt, Reply, Rule,
    StoreError,
};
use tower_quota::{MemoryStore, Store};

/// One instance's way to the store, with a millisecond of delay.
#[derive(Debug, Default)]
pub struct Link {
    pub is_down: AtomicBool,
    pub has_crashed: AtomicBool,
    pub calls: AtomicU64,
    /// The policies for which it fails, as one node of a cluster does.
    pub failing: Mutex<Vec<usize>>,
    /// Its answers to `end` and `peek` take a millisecond too.
    pub is_slow: AtomicBool,
    /// The rules as the store was last given them, through which it [reports](Rule::report).
    pub rules: Mutex<Vec<Rule>>,
    /// What an outage has held up.
    owed: Mutex<Vec<(Charge, Receipt, End)>>,
}

#[derive(Debug)]
pub struct Remote<T>(pub T, pub Arc<Link>);

impl<T> Remote<T> {
    fn perhaps_late(&self, reply: Reply<Outcome>) -> Reply<Outcome> {
        if self.1.is_slow.load(Relaxed) { late(reply) } else { reply }
    }
}

fn late<T: Send + 'static>(reply: Reply<T>) -> Reply<T> {
    Answer::Pending(Box::pin(async {
        sleep(Duration::from_millis(1)).await;
        reply.await
    }))
}

impl Store for Remote<MemoryStore> {
    fn open(&self, rules: &[Rule]) -> Arc<dyn Counters> {
        *self.1.rules.lock().unwrap() = rules.to_vec();
        Arc::new(Remote(self.0.open(rules), Arc::clone(&self.1)))
    }

    fn flush(&self) -> Reply<()> {
        Answer::Ready(Ok(()))
    }

    fn records(&self) -> Option<Arc<dyn tower_quota_core::Records>> {
        None
    }
}

impl Counters for Remote<Arc<dyn Counters>> {
    fn hash(&self, key: &[KeyPart<'_>]) -> KeyHash {
        self.0.hash(key)
    }

    fn admit(&self, charges: &[Charge]) -> Reply<Vec<Outcome>> {
        if self.1.is_down.load(Relaxed) {
            return Answer::Ready(Err(StoreError::new("down")));
        }
        let failing = self.1.failing.lock().unwrap().clone();
        if charges.iter().any(|charge| failing.contains(&charge.policy)) {
            return Answer::Ready(Err(StoreError::new("down").only_for(failing)));
        }
        self.1
            .owed
            .lock()
            .unwrap()
            .drain(..)
            .for_each(|(charge, receipt, end)| drop(self.0.end(&charge, receipt, end)));
        self.1.calls.fetch_add(1, Relaxed);
        late(self.0.admit(charges))
    }

    fn end(&self, charge: &Charge, receipt: Receipt, end: End) -> Reply<Outcome> {
        if self.1.is_down.load(Relaxed) {
            self.1.owed.lock().unwrap().push((*charge, receipt, end));
            return Answer::Ready(Err(StoreError::new("down")));
        }
        self.1.calls.fetch_add(1, Relaxed);
        self.perhaps_late(self.0.end(charge, receipt, end))
    }

    fn peek(&self, charge: &Charge) -> Reply<Outcome> {
        self.perhaps_late(self.0.peek(charge))
    }

    fn adjust(&self, charge: &Charge, change: Adjust) -> Reply<()> {
        if change == Adjust::Reset && self.1.is_down.load(Relaxed) {
            return Answer::Ready(Err(StoreError::new("down")));
        }
        self.0.adjust(charge, change)
    }
}
