//! Waiting until the server's quotas and the caller's own budget let a request go.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::timeout;
use tower_quota_core::Clock;

use super::Call;
use super::log::{LONG_WAIT, log_overdue};
use crate::gave_up::{GaveUp, Why};
use crate::pace::Hold;
use crate::peer::lock;

impl Call {
    /// Waits until the request may be sent.
    pub(crate) async fn turn(&mut self) -> Result<(), GaveUp> {
        let (shared, peer) = (Arc::clone(&self.shared), Arc::clone(&self.peer));
        let (origin, attempts) = (self.origin.clone(), self.attempts);
        let mut waiting = pin!(self.wait_for_turn());
        // A wait of exactly `LONG_WAIT` has to end before this timer does.
        let patience = Duration::from(LONG_WAIT) + Duration::from_millis(10);
        if let Ok(outcome) = timeout(patience, &mut waiting).await {
            return outcome;
        }
        log_overdue(&peer, &origin, attempts, shared.clock.now().monotonic);
        waiting.await
    }

    async fn wait_for_turn(&mut self) -> Result<(), GaveUp> {
        if let Some(hold) = self.retry.take() {
            self.log_wait(&hold, &mut None);
            self.shared.clock.sleep_until(hold.until).await;
        }
        let peer = Arc::clone(&self.peer);
        let mut logged = None;
        'lane: loop {
            let key = lock(&peer.state).lane(&self.route, self.cost.as_ref());
            let paused_object = self.paused_object;
            let lane = peer.lane(key ^ self.job ^ self.paused_object);
            let Ok(_first) = timeout((self.deadline - self.now()).into(), lane.lock()).await else {
                return Err(self.give_up(Why::Elapsed, &Hold::default()));
            };
            loop {
                let changed = pin!(peer.changed.notified());
                let departure = {
                    let mut state = lock(&peer.state);
                    if state.lane(&self.route, self.cost.as_ref()) != key {
                        continue 'lane;
                    }
                    state.depart(&self.route, self.cost.as_ref(), &self.shared.bounds, self.now())
                };
                let hold = match departure {
                    Err(hold) => {
                        if hold.certain {
                            lock(&peer.state).mixing.hold_up(self.anonymous_client);
                            self.warn_of_mixing();
                        }
                        hold
                    }
                    Ok(flight) => {
                        self.flight = Some(flight);
                        let Some(hold) = self.spend_budget().await? else {
                            (self.attempts, self.sent) = (self.attempts + 1, true);
                            return Ok(());
                        };
                        // Nobody is woken, or two lanes that wait for the budget would wake each other.
                        if let Some(flight) = self.flight.take() {
                            lock(&peer.state).abandon(&flight, false);
                        }
                        hold
                    }
                };
                self.check_bounds(&hold)?;
                if self.paused_object != paused_object {
                    continue 'lane;
                }
                self.log_wait(&hold, &mut logged);
                let _ = timeout((hold.until.min(self.deadline) - self.now()).into(), changed).await;
            }
        }
    }

    /// Gives up on a wait that is known to break a bound, without starting it.
    pub(super) fn check_bounds(&self, hold: &Hold) -> Result<(), GaveUp> {
        let now = self.now();
        if hold.certain && hold.until - now > self.shared.bounds.wait {
            Err(self.give_up(Why::WaitTooLong, hold))
        } else if now >= self.deadline || hold.certain && hold.until > self.deadline {
            Err(self.give_up(Why::Elapsed, hold))
        } else {
            Ok(())
        }
    }

    /// Spends one attempt from the budget, or says what it has to wait for.
    async fn spend_budget(&mut self) -> Result<Option<Hold>, GaveUp> {
        let Some(budget) = &self.shared.budget else { return Ok(None) };
        let obstacle = match budget.spend(&self.charges).await {
            Ok(open) => {
                self.open = open;
                return Ok(None);
            }
            Err(obstacle) => obstacle,
        };
        self.paused_object = obstacle.paused_object().unwrap_or(self.paused_object);
        let hold = obstacle.hold(self.now());
        match obstacle.why.or(budget.fail_fast.then_some(Why::BudgetSpent)) {
            Some(why) => Err(self.give_up(why, &hold)),
            None => Ok(Some(hold)),
        }
    }
}
