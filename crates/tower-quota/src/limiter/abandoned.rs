//! What a caller pays for hanging up in a leaky bucket's queue.
//!
//! A place that cannot be given to another delays everyone who shares the queue, so the caller's own
//! limits then keep their charges. A remote store takes a moment to say whether the place came back.

use std::sync::Arc;

use tower_quota_core::{Answer, Charge, End, Outcome, Receipt, Reply};

use super::compiled::Compiled;

/// Ends its charges when it is dropped.
#[derive(Default)]
pub(super) struct Abandoned {
    /// The queues whose place is lost, or may be.
    queues: Vec<usize>,
    replies: Vec<(usize, Reply<Outcome>)>,
    charges: Vec<(Arc<Compiled>, Charge, Receipt)>,
}

impl Abandoned {
    /// Notes the store's reply to giving back a place under the policy `queue`.
    pub(super) fn leave(&mut self, queue: usize, reply: Reply<Outcome>) {
        match reply {
            Answer::Ready(Ok(Outcome { receipt: None, .. })) => return,
            Answer::Ready(_) => {}
            pending => self.replies.push((queue, pending)),
        }
        self.queues.push(queue);
    }

    /// Takes back a charge of a request that never ran, unless the caller may have to pay it.
    pub(super) fn end(&mut self, compiled: &Arc<Compiled>, charge: Charge, receipt: Receipt) {
        if self.pays(compiled, &charge) {
            self.charges.push((Arc::clone(compiled), charge, receipt));
        } else {
            drop(compiled.end(&charge, receipt, End::NeverRan));
        }
    }

    /// Whether the caller keeps this charge. Never under `count_statuses`, since there was no response.
    fn pays(&self, compiled: &Compiled, charge: &Charge) -> bool {
        let (selectors, policy) = (&compiled.matcher.selectors, &compiled.policies[charge.policy]);
        let is_narrower =
            |&queue: &usize| selectors[charge.policy].tells_apart_callers_of(&selectors[queue]);
        !charge.is_slot() && !policy.goes_by_status() && self.queues.iter().any(is_narrower)
    }
}

impl Drop for Abandoned {
    fn drop(&mut self) {
        let replies = std::mem::take(&mut self.replies);
        if !replies.is_empty()
            && !self.charges.is_empty()
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            let mut later = Self {
                queues: std::mem::take(&mut self.queues),
                replies: Vec::new(),
                charges: std::mem::take(&mut self.charges),
            };
            runtime.spawn(async move {
                for (queue, reply) in replies {
                    if matches!(reply.await, Ok(Outcome { receipt: None, .. })) {
                        later.queues.retain(|&lost| lost != queue);
                    }
                }
                drop(later);
            });
        }
        for (compiled, charge, receipt) in &self.charges {
            let end =
                if self.pays(compiled, charge) { End::Price(charge.cost) } else { End::NeverRan };
            drop(compiled.end(charge, *receipt, end));
        }
    }
}
