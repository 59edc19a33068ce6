//! Paying for a streamed response as its cost grows, and telling the stream what is left.

use std::sync::Mutex;
use std::task::{Context, Poll};

use tower_quota_core::{Adjust, BoxFuture, Clock, Cost, Micros, Outcome};

use super::nested::Pass;
use super::permit::{PendingOutcomes, gather};
use crate::extension::RunningCost;

const INTERVAL: Micros = Micros::SECOND;

/// The mutexes are never locked. They only let a body that holds this be `Sync`.
pub(super) struct Running {
    pub(super) cost: RunningCost,
    /// For each charge, what has been spent beyond its cost so far.
    pub(super) paid: Vec<u64>,
    due: Micros,
    timer: Option<Mutex<BoxFuture<()>>>,
    /// The standings that were asked for after the last payment.
    standings: Option<Mutex<PendingOutcomes>>,
}

impl Running {
    pub(super) fn new(cost: RunningCost, pass: &Pass, outcomes: &[Outcome]) -> Box<Self> {
        let due = pass.active.lasting.clock.now().monotonic + INTERVAL;
        let running =
            Self { cost, paid: vec![0; outcomes.len()], due, timer: None, standings: None };
        running.set_ceiling(pass, outcomes.iter().copied().enumerate());
        Box::new(running)
    }

    /// About once a second, spends what the cost has grown beyond the charges that are open.
    /// Returns whether it was time to.
    pub(super) fn poll(&mut self, pass: &Pass, outcomes: &[Outcome], cx: &mut Context<'_>) -> bool {
        let is_due = self.poll_due(&*pass.active.lasting.clock, cx);
        if is_due {
            self.pay(pass, outcomes);
        }
        let asked = self.standings.as_mut().and_then(|standings| standings.get_mut().ok());
        if let Some(Poll::Ready(standings)) = asked.map(|standings| standings.as_mut().poll(cx)) {
            self.standings = None;
            self.set_ceiling(pass, standings.into_iter());
        }
        is_due
    }

    fn pay(&mut self, pass: &Pass, outcomes: &[Outcome]) {
        let (Pass { active, charges, .. }, total, mut peeks) =
            (pass, self.cost.total(), Vec::new());
        for (index, (charge, outcome)) in charges.iter().zip(outcomes).enumerate() {
            let price = total.get(&active.policies[charge.policy].unit);
            let Some(price) = price.filter(|_| outcome.receipt.is_some()) else { continue };
            let owed = price.saturating_sub(charge.cost).saturating_sub(self.paid[index]);
            if owed > 0 {
                drop(active.counters.adjust(charge, Adjust::spend(owed)));
                self.paid[index] += owed;
                drop(pass.note_price((charge, outcome), price, None));
            }
            peeks.extend(self.cost.is_watched().then(|| (index, active.counters.peek(charge))));
        }
        self.standings = (!peeks.is_empty()).then(|| gather(peeks).into());
    }

    /// The standings count all that has been paid. With none, as in an outage, the old ceiling stays.
    fn set_ceiling(&self, pass: &Pass, standings: impl Iterator<Item = (usize, Outcome)>) {
        let (total, mut ceiling) = (self.cost.total(), Cost::default());
        for (index, outcome) in standings {
            let charge = &pass.charges[index];
            let policy = &pass.active.policies[charge.policy];
            let Some(standing) =
                outcome.standing.filter(|_| !policy.is_shadow && total.get(&policy.unit).is_some())
            else {
                continue;
            };
            let most = match pass.active.charged_under_orders(*charge, charge.limit.into()) {
                Err(_) => 0,
                Ok(_) if charge.limit.is_unlimited() => u64::MAX,
                Ok(_) => {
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
