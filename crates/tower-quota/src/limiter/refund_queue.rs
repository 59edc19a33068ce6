//! Requests that only charges in flight stand in the way of. Under `count_statuses` most of those are about to
//! be refunded, so such a request waits for them, and is then decided afresh.
//!
//! The limiter waits, not the store. A store only says that charges in flight caused a refusal, and one request for
//! each key then asks again. So no store needs a queue for this.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use futures_util::future::{Either, select};
use tokio::sync::Notify;
use tower_quota_core::{Charge, KeyHash, Micros, Outcome, StoreError, Verdict};

use super::admit::resolved;
use super::per_key::{KeyLock, PerKey};
use super::state::RequestState;
use crate::policies::ActivePolicy;

/// How often the first in a queue asks again, where it would not hear of a refund: one on another
/// instance, or under another policy.
const POLL: Micros = Micros(25_000);

type Decision = Result<Vec<Outcome>, StoreError>;

#[derive(Default)]
pub(super) struct RefundQueues {
    queues: PerKey<Queue>,
    /// How many requests are in them. With none, ending a charge takes no lock.
    waiting: AtomicUsize,
}

/// Only the request that holds `first` asks the store.
#[derive(Default)]
struct Queue {
    first: KeyLock,
    charge_ended: Notify,
}

/// A request's place in a queue.
pub(super) struct Place {
    queues: Arc<RefundQueues>,
    queue: Arc<Queue>,
    policy: usize,
    pub(super) arrival: Micros,
}

impl RefundQueues {
    /// Tells the first request that waits for the key that one of its charges has ended.
    #[inline]
    pub(super) fn wake(&self, policy: &ActivePolicy, key: KeyHash) {
        if self.waiting.load(Relaxed) > 0
            && let Some(queue) = self.queues.get(policy, key)
        {
            queue.charge_ended.notify_one();
        }
    }
}

impl Place {
    /// `None` if waiting cannot help the request, or if its queue is full.
    pub(super) fn take(state: &RequestState, decision: &Decision) -> Option<Self> {
        let ((charge, _), shared) = (held_up(state, decision)?, &state.compiled.shared);
        let (policy, queues) = (&state.compiled.policies[charge.policy], &shared.refund_queues);
        let queue = queues.queues.get_or_add(policy, charge.key);
        if Arc::strong_count(&queue) as u64 > policy.rule.max_queue || !shared.clock.can_sleep() {
            return None;
        }
        queues.waiting.fetch_add(1, Relaxed);
        let (queues, arrival) = (Arc::clone(queues), state.compiled.now());
        Some(Self { queues, queue, policy: charge.policy, arrival })
    }

    /// Returns the store's last decision. No await follows that, so what it has committed cannot be dropped here.
    pub(super) async fn wait(self, state: &RequestState) -> Decision {
        let (compiled, clock) = (&state.compiled, &state.compiled.shared.clock);
        let policy = &compiled.policies[self.policy];
        let deadline = self.arrival + policy.refund_wait;
        let _first = match select(pin!(self.queue.first.lock()), clock.sleep_until(deadline)).await
        {
            Either::Left((first, _)) => Some(first),
            Either::Right(_) => None,
        };
        loop {
            let decision = resolved(compiled.counters.admit(&state.selection.charges)).await;
            let now = compiled.now();
            let Some((charge, wait)) = held_up(state, &decision).filter(|_| now < deadline) else {
                policy.instruments.queued((now - self.arrival).into());
                return decision;
            };
            let will_hear = charge.policy == self.policy && !compiled.may_be_remote(policy);
            let next = now + if will_hear { wait } else { wait.min(POLL) };
            let ended = pin!(self.queue.charge_ended.notified());
            select(ended, clock.sleep_until(next.min(deadline))).await;
        }
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        self.queues.waiting.fetch_sub(1, Relaxed);
    }
}

/// The charge that may wait the shortest for refunds, and the time after which it would fit without them.
/// `None` unless every policy that refuses has a queue for this.
fn held_up<'a>(state: &'a RequestState, decision: &Decision) -> Option<(&'a Charge, Micros)> {
    let (policies, mut found) = (&state.compiled.policies, None::<(&Charge, Micros)>);
    for (charge, outcome) in state.selection.charges.iter().zip(decision.as_ref().ok()?) {
        let policy = &policies[charge.policy];
        match outcome.verdict {
            Verdict::Refused { wait }
                if outcome.awaits_refunds && policy.refund_wait > Micros::ZERO =>
            {
                let shortest = found.map(|(other, _)| policies[other.policy].refund_wait);
                if shortest.is_none_or(|shortest| policy.refund_wait < shortest) {
                    found = Some((charge, wait));
                }
            }
            // The store has a queue for slots.
            Verdict::Refused { .. } if charge.is_slot() && policy.rule.max_wait > Micros::ZERO => {}
            verdict if verdict.is_refusal() && !policy.rule.shadow => return None,
            _ => {}
        }
    }
    found
}
