//! The store as it is opened for one version of the policies.

use std::sync::Arc;

use tower_quota_core::{
    Adjust, Charge, Counters, End, KeyHash, KeyPart, Outcome, Receipt, Reply, Rule,
};

use crate::lock;
use crate::open_file::OpenFile;
use crate::records::{RESETS, reset};

pub(crate) struct FileCounters {
    pub(crate) memory: Arc<dyn Counters>,
    pub(crate) rules: Vec<Rule>,
    pub(crate) file: Arc<OpenFile>,
}

impl FileCounters {
    /// Passes on the reply to a change, and sees that the change is saved if the runtime shuts down.
    #[inline]
    fn watched<T>(&self, reply: T) -> T {
        self.file.watch_runtime();
        reply
    }
}

impl Counters for FileCounters {
    fn hash(&self, key: &[KeyPart<'_>]) -> KeyHash {
        self.memory.hash(key)
    }

    fn admit(&self, charges: &[Charge]) -> Reply<Vec<Outcome>> {
        self.watched(self.memory.admit(charges))
    }

    fn end(&self, charge: &Charge, receipt: Receipt, end: End) -> Reply<Outcome> {
        self.watched(self.memory.end(charge, receipt, end))
    }

    fn peek(&self, charge: &Charge) -> Reply<Outcome> {
        self.memory.peek(charge)
    }

    fn adjust(&self, charge: &Charge, change: Adjust) -> Reply<()> {
        let reply = self.watched(self.memory.adjust(charge, change));
        if self.file.is_tool && matches!(change, Adjust::Reset | Adjust::Unblock) {
            let reset = reset(&self.rules[charge.policy], charge, change);
            lock(&self.file.lists.unsaved).push((RESETS, reset));
            return self.file.flush();
        }
        reply
    }
}
