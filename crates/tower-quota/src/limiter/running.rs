//! Paying for a streamed response as its cost grows, and telling the stream what is left.

use std::sync::Mutex;
use std::task::{Context, Poll};

use tower_quota_core::{Adjust, BoxFuture, Clock, Cost, Micros, Outcome, Reply};

use super::seams::Streams;
use super::state::RequestState;
use crate::extension::RunningCost;
use crate::policies::ActivePolicy;

const INTERVAL: Micros = Micros::SECOND;

/// Newer outcomes that a remote store has yet to send, each with the index of its charge.
pub(crate) type PendingOutcomes = BoxFuture<Vec<(usize, Outcome)>>;

/// The mutexes are never locked. They only let a body that holds this be `Sync`.
pub(super) struct Running {
    cost: RunningCost,
    pub(super) streams: Streams,
    /// That of the response's head.
    status: u16,
    /// For each charge, what has been spent beyond its cost so far.
    pub(super) paid: Vec<u64>,
    due: Micros,
    timer: Option<Mutex<BoxFuture<()>>>,
    /// The standings that were asked for after the last payment.
    standings: Option<Mutex<PendingOutcomes>>,
}

impl Running {
    pub(super) fn new(
        cost: RunningCost,
        streams: Streams,
        status: u16,
        state: &RequestState,
        outcomes: &[Outcome],
    ) -> Box<Self> {
        let due = state.compiled.now() + INTERVAL;
        let running = Self {
            cost,
            streams,
            status,
            paid: vec![0; outcomes.len()],
            due,
            timer: None,
            standings: None,
        };
        running.set_ceiling(state, outcomes.iter().copied().enumerate());
        Box::new(running)
    }

    /// About once a second, spends what the cost has grown beyond the charges that are open.
    pub(super) fn poll(
        &mut self,
        state: &RequestState,
        outcomes: &[Outcome],
        cx: &mut Context<'_>,
    ) {
        if self.poll_due(&*state.compiled.shared.clock, cx) {
            self.pay(state, outcomes);
        }
        let asked = self.standings.as_mut().and_then(|standings| standings.get_mut().ok());
        if let Some(Poll::Ready(standings)) = asked.map(|standings| standings.as_mut().poll(cx)) {
            self.standings = None;
            self.set_ceiling(state, standings.into_iter());
        }
    }

    pub(super) fn total(&self) -> Cost {
        self.cost.total()
    }

    /// Whether it is the price under `policy`. One that counts only failures has none while the stream goes well.
    pub(super) fn pays_for(&self, policy: &ActivePolicy) -> bool {
        policy.counts(self.status) && self.total().get(&policy.unit).is_some()
    }

    /// The body has ended. Returns the total.
    pub(super) fn finish(&mut self, state: &RequestState, outcomes: &[Outcome]) -> Cost {
        let total = self.cost.total();
        state.compiled.matcher.warn_of_unknown_units(&total);
        state.streamed(outcomes, &mut self.streams, &total);
        total
    }

    fn pay(&mut self, state: &RequestState, outcomes: &[Outcome]) {
        let (RequestState { compiled, selection, .. }, total, mut peeks) =
            (state, self.cost.total(), Vec::new());
        for (index, (charge, outcome)) in selection.charges.iter().zip(outcomes).enumerate() {
            let price = total.get(&compiled.policies[charge.policy].unit);
            let is_open =
                outcome.receipt.is_some() && compiled.policies[charge.policy].counts(self.status);
            let Some(price) = price.filter(|_| is_open) else { continue };
            let owed = price.saturating_sub(charge.cost).saturating_sub(self.paid[index]);
            if owed > 0 {
                drop(compiled.counters.adjust(charge, Adjust::spend(owed)));
                self.paid[index] += owed;
                drop(state.ended((charge, outcome), price, None));
            }
            peeks.extend(self.cost.is_watched().then(|| (index, compiled.counters.peek(charge))));
        }
        state.streamed(outcomes, &mut self.streams, &total);
        self.standings = (!peeks.is_empty()).then(|| gather(peeks).into());
    }

    /// The standings count all that has been paid. With none, as in an outage, the old ceiling stays.
    fn set_ceiling(&self, state: &RequestState, standings: impl Iterator<Item = (usize, Outcome)>) {
        let (total, mut ceiling) = (self.cost.total(), Cost::default());
        for (index, outcome) in standings {
            let charge = &state.selection.charges[index];
            let policy = &state.compiled.policies[charge.policy];
            let Some(standing) = outcome
                .standing
                .filter(|_| !policy.rule.shadow && total.get(&policy.unit).is_some())
            else {
                continue;
            };
            let most = match () {
                () if state.is_forbidden(charge) => 0,
                () if charge.limit.is_unlimited() => u64::MAX,
                () => {
                    charge.cost.saturating_add(self.paid[index]).saturating_add(standing.remaining)
                }
            };
            let most = ceiling.get(&policy.unit).map_or(most, |other| other.min(most));
            ceiling = ceiling.with(policy.unit.clone(), most);
        }
        if ceiling != Cost::default() {
            self.cost.set_ceiling(ceiling);
        }
    }

    /// Whether it is time to pay. The task is woken when it next is, should the stream be idle then.
    fn poll_due(&mut self, clock: &dyn Clock, cx: &mut Context<'_>) -> bool {
        let now = clock.now().monotonic;
        let is_due = now >= self.due;
        if is_due {
            (self.due, self.timer) = (now + INTERVAL, None);
        }
        if clock.can_sleep() {
            let timer = self.timer.get_or_insert_with(|| clock.sleep_until(self.due).into());
            if timer.get_mut().is_ok_and(|timer| timer.as_mut().poll(cx).is_ready()) {
                self.timer = None;
                cx.waker().wake_by_ref();
            }
        }
        is_due
    }
}

/// A reply that fails is left out, so the older standing stays.
pub(super) fn gather(replies: Vec<(usize, Reply<Outcome>)>) -> PendingOutcomes {
    Box::pin(async {
        let mut outcomes = Vec::new();
        for (index, reply) in replies {
            outcomes.extend(reply.await.map(|outcome| (index, outcome)));
        }
        outcomes
    })
}
