//! One request across any number of cluster slots.
//!
//! Each part is atomic. Parts that admitted are taken back if another refuses, so a request can be
//! refused for a charge that is about to be refunded, but is never admitted over a limit.

use std::sync::Arc;
use std::time::Duration;

use smallvec::SmallVec;
use tower_quota_core::{Algorithm, Charge, End, Micros, Outcome, StoreError, queue_time, refusing};

use crate::answers::Queued;
use crate::job::{Operation, Ticket};
use crate::lock;
use crate::store::{Opened, out_of_memory, unavailable};

/// A waiter asks again this often at the head of its queue, and less often further back: at least every 250 ms.
const POLL: Duration = Duration::from_millis(10);
const POLL_PER_ROUND: Duration = Duration::from_millis(2);
const MAX_ROUNDS: u64 = 120;

/// Dropped before it is admitted, it leaves nothing charged, held or queued.
pub(crate) struct Request {
    opened: Arc<Opened>,
    charges: SmallVec<[Charge; 2]>,
    outcomes: Vec<Outcome>,
    ticket: Ticket,
    /// It may have a place in queues for slots.
    is_queued: bool,
    /// On this process's clock, which is read only if the request may have to wait for a slot.
    arrival: Micros,
}

impl Request {
    pub(crate) fn new(opened: Arc<Opened>, charges: &[Charge]) -> Self {
        let ticket = Ticket { id: opened.link.next_ticket(), ..Ticket::default() };
        let arrival = charges.iter().any(Charge::is_slot).then(|| opened.clock.now().monotonic);
        Self {
            arrival: arrival.unwrap_or_default(),
            opened,
            charges: SmallVec::from_slice(charges),
            outcomes: Vec::new(),
            ticket,
            is_queued: false,
        }
    }

    pub(crate) async fn decide(&mut self) -> Result<Vec<Outcome>, StoreError> {
        loop {
            let Some(queued) = self.attempt().await? else {
                self.take_back();
                continue;
            };
            let Self { opened, charges, outcomes, ticket, is_queued, arrival } = self;
            if refusing(&opened.rules, charges, outcomes).next().is_none() {
                for (charge, outcome) in charges.iter().zip(&*outcomes) {
                    let may_be_held =
                        (charge.refundable || charge.is_slot()) && outcome.receipt.is_some();
                    if may_be_held {
                        let target = opened.target(charge);
                        if target.needs_renewal() {
                            lock(&opened.link.holds).hold(ticket.id, target, true);
                        }
                    }
                }
                *is_queued = false;
                return Ok(std::mem::take(outcomes));
            }
            let (wait, now) =
                (queue_time(&opened.rules, charges, outcomes), opened.clock.now().monotonic);
            let left = Duration::from(*arrival + wait.unwrap_or_default() - now);
            self.take_back();
            if left.is_zero() || queued.full {
                return Ok(std::mem::take(&mut self.outcomes));
            }
            self.ticket.arrival = queued.arrival;
            let pause = POLL + POLL_PER_ROUND * queued.rounds.min(MAX_ROUNDS) as u32;
            Box::pin(tokio::time::sleep(left.min(pause))).await;
        }
    }

    /// `None` if the charges have to be grouped anew, because Redis has turned out to be a cluster.
    async fn attempt(&mut self) -> Result<Option<Queued>, StoreError> {
        let slots = self.charges.iter().map(|charge| self.opened.link.hash_slot(charge));
        let mut order: SmallVec<[(u16, usize); 3]> = slots.zip(0..).collect();
        order.sort_unstable();
        // A place in a leaky bucket's queue cannot always be given back, so it is taken last.
        let is_leaky = |&&(_, index): &&(u16, usize)| {
            self.opened.rules[self.charges[index].policy].algorithm == Algorithm::LeakyBucket
        };
        let last = order.iter().find(is_leaky).map(|&(slot, _)| slot);
        order.sort_by_key(|&(slot, _)| Some(slot) == last);
        let (first, second) =
            order.split_at(order.partition_point(|&(slot, _)| Some(slot) != last));
        let mut queued = Some(Queued { arrival: self.ticket.arrival, ..Queued::default() });
        self.outcomes.clear();
        for parts in [first, second] {
            let is_refused =
                refusing(&self.opened.rules, &self.charges, &self.outcomes).next().is_some();
            if !parts.is_empty()
                && !is_refused
                && let Some(so_far) = queued
            {
                queued = self.ask(parts, so_far).await?;
            }
        }
        Ok(queued)
    }

    /// Asks for the charges at these indexes at once, with one job for each cluster slot.
    async fn ask(
        &mut self,
        order: &[(u16, usize)],
        queued: Queued,
    ) -> Result<Option<Queued>, StoreError> {
        let Self { opened, charges, outcomes, ticket, is_queued, .. } = self;
        let parts = || order.chunk_by(|a, b| a.0 == b.0);
        let mut replies = SmallVec::<[_; 1]>::new();
        for part in parts() {
            let targets = part.iter().map(|&(_, index)| opened.target(&charges[index])).collect();
            replies.push(opened.link.ask(Operation::Admit(*ticket), targets));
        }

        let (mut queued, mut failed, mut is_down) = (Some(queued), Vec::new(), false);
        for (part, reply) in parts().zip(&mut replies) {
            let indexes = part.iter().map(|&(_, index)| index);
            let Some(mut reply) = opened.link.reply(reply).await else {
                failed.extend(indexes.map(|index| charges[index].policy));
                is_down = true;
                continue;
            };
            let answered = reply.take();
            failed.append(&mut reply.no_room);
            queued = queued.map(|queued| queued.and(reply.queued)).filter(|_| !answered.is_empty());
            *is_queued |= indexes.clone().zip(&answered).any(|(index, outcome)| {
                opened.rules[charges[index].policy].max_wait.0 > 0 && outcome.verdict.is_refusal()
            });
            if answered.len() == charges.len() {
                *outcomes = answered;
            } else {
                outcomes.resize(charges.len(), Outcome::default());
                indexes.zip(answered).for_each(|(index, outcome)| outcomes[index] = outcome);
            }
        }
        let error = || if is_down { unavailable() } else { out_of_memory() };
        if failed.is_empty() { Ok(queued) } else { Err(error().only_for(failed)) }
    }

    fn take_back(&mut self) {
        for (charge, outcome) in self.charges.iter().zip(&mut self.outcomes) {
            if let Some(receipt) = outcome.receipt.take() {
                drop(self.opened.end(charge, receipt, End::NeverRan));
            }
        }
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        self.take_back();
        for charge in self.charges.iter().filter(|charge| self.is_queued && charge.is_slot()) {
            self.opened.link.release(self.ticket.id, self.opened.target(charge));
        }
    }
}
