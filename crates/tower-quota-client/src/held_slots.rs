use std::sync::Arc;

use tower_quota_core::{Charge, Clock, Receipt};

use crate::pace::Kept;
use crate::pacer::Shared;
use crate::peer::{Peer, lock};

/// The slots of a streamed response, held until its body ends or is dropped.
pub(crate) struct HeldSlots {
    pub(crate) shared: Arc<Shared>,
    pub(crate) peer: Arc<Peer>,
    pub(crate) kept: Option<Kept>,
    pub(crate) slots: Vec<(Charge, Receipt)>,
}

impl Drop for HeldSlots {
    fn drop(&mut self) {
        if let Some(kept) = self.kept.take() {
            lock(&self.peer.state).free_slots(kept, self.shared.clock.now().monotonic);
        }
        if let Some(budget) = &self.shared.budget {
            budget.release(&mut self.slots);
        }
        self.peer.changed.notify_waiters();
    }
}
