//! An admitted request's charges, from the decision until the last is settled or released.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, PoisonError};

use http::header::RETRY_AFTER;
use http::{Response, StatusCode};
use tower_quota_core::{Answer, BoxFuture, Charge, Cost, Micros, Outcome, Verdict};
use tower_quota_wire::effective_status;

use super::instruments::Counted;
use super::nesting::Nesting;
use super::refusal::{Refusal, report_shadow_verdict};
use super::snapshot::Snapshot;
use super::spare;
use crate::extension::RunningCost;

/// Dropping it does the right thing at any point: before the handler starts it takes every charge
/// back, and afterwards it keeps them and frees the slots.
///
/// A charge is open while its outcome has a receipt.
pub(crate) struct Admission {
    pub(super) snapshot: Arc<Snapshot>,
    pub(super) charges: Vec<Charge>,
    pub(super) nesting: Option<Nesting>,
    running: Option<RunningCost>,
    started: bool,
    /// Every charge is committed, final and advertised, and no other layer is involved: unless
    /// the response says otherwise, all that is left is to write the fields.
    pub(super) plain: bool,
}

pub(crate) type Decided = Result<Admission, Refusal>;

/// Outcomes that a shared store has yet to send, each with the index of its charge.
pub(crate) type Settling = BoxFuture<Vec<(usize, Outcome)>>;

impl Admission {
    /// Asks the store. The answer is pending while a shared store decides or the request queues.
    #[inline]
    pub(super) fn request(snapshot: Arc<Snapshot>, charges: Vec<Charge>) -> Answer<Decided> {
        match snapshot.store.admit(charges) {
            Answer::Ready(charges)
                if !snapshot.has_leaky_bucket || delay(&charges) == Micros::ZERO =>
            {
                Answer::Ready(
                    Self::decide(snapshot, charges)
                        .inspect(|admission| admission.report(Micros::ZERO)),
                )
            }
            Answer::Ready(charges) => match Self::decide(snapshot, charges) {
                Ok(admission) => {
                    let now = admission.snapshot.clock.now().monotonic;
                    Answer::Pending(Box::pin(async move { Ok(admission.queue(now, now).await) }))
                }
                refused => Answer::Ready(refused),
            },
            Answer::Pending(pending) => {
                let arrival = snapshot.clock.now().monotonic;
                Answer::Pending(Box::pin(async move {
                    let admission = Self::decide(snapshot, pending.await)?;
                    let now = admission.snapshot.clock.now().monotonic;
                    Ok(admission.queue(arrival, now).await)
                }))
            }
        }
    }

    #[inline(always)]
    fn decide(snapshot: Arc<Snapshot>, charges: Vec<Charge>) -> Decided {
        let plain = charges.iter().all(|charge| {
            charge.outcome.receipt.is_some()
                && !charge.provisional
                && !charge.is_slot()
                && snapshot.policy(charge).advertised
        });
        if !plain {
            let refusing = charges.iter().filter(|charge| charge.outcome.verdict.is_refusal());
            for charge in refusing.filter(|charge| charge.account.rule().shadow) {
                report_shadow_verdict(snapshot.policy(charge), charge.outcome.verdict);
            }
            if charges.iter().any(Charge::refuses) {
                return Err(Refusal::from_charges(snapshot, charges));
            }
        }
        Ok(Self { snapshot, charges, nesting: None, running: None, started: false, plain })
    }

    /// Waits out a leaky bucket's delay, if there is one, and reads the standings as of then.
    async fn queue(mut self, arrival: Micros, decided: Micros) -> Self {
        let delay = delay(&self.charges);
        if delay > Micros::ZERO {
            self.snapshot.clock.sleep_until(decided + delay).await;
            let peeks = self.charges.iter().map(|charge| self.snapshot.store.peek(charge));
            let outcomes = gather(peeks.enumerate().collect()).await;
            self.update(outcomes);
        }
        self.report(self.snapshot.clock.now().monotonic - arrival);
        self
    }

    #[inline]
    fn report(&self, queued: Micros) {
        for charge in self.charges.iter().filter(|charge| !charge.outcome.verdict.is_refusal()) {
            let (instruments, rule) =
                (&self.snapshot.policy(charge).instruments, charge.account.rule());
            instruments.count(Counted::Admitted);
            if rule.max_wait > Micros::ZERO && !rule.shadow {
                instruments.queued(queued.into());
            }
        }
    }

    /// From here on the charges are kept, whatever becomes of the handler.
    #[inline]
    pub(super) fn start(&mut self) {
        self.started = true;
    }

    /// Does all that a plain admission needs, if this is one and the response is ordinary.
    #[inline(always)]
    pub(crate) fn finish_plain<B>(&self, response: &mut Response<B>) -> bool {
        let plain =
            self.plain && response.extensions().is_empty() && !response.status().is_redirection();
        if plain {
            self.snapshot.write_fields(response.headers_mut(), self.charges.iter());
        }
        plain
    }

    /// Settles what the response's status and `Cost` decide.
    pub(crate) fn settle<B>(&mut self, response: &Response<B>) -> Option<Settling> {
        let extensions = response.extensions();
        let mut cost = None;
        self.plain = false;
        if !extensions.is_empty() {
            self.started &=
                !extensions.get::<Refusal>().is_some_and(|refusal| refusal.before_handler);
            self.running = extensions.get().cloned();
            cost =
                extensions.get::<Cost>().inspect(|cost| self.snapshot.warn_of_unknown_units(cost));
        }
        if !self.handler_ran() {
            self.close();
            self.charges.clear();
        }

        let mut pending = Vec::new();
        for (index, charge) in self.charges.iter_mut().enumerate() {
            if !(charge.provisional || cost.is_some())
                || charge.is_slot()
                || charge.outcome.receipt.is_none()
            {
                continue;
            }
            let compiled = self.snapshot.policy(charge);
            let streamed = self
                .running
                .as_ref()
                .is_some_and(|running| running.total().get(&compiled.unit).is_some());
            let price =
                match compiled.counts(|| effective_status(response.status(), response.headers())) {
                    true if streamed => continue,
                    true => cost.and_then(|cost| cost.get(&compiled.unit)).unwrap_or(charge.cost),
                    false => 0,
                };
            if price == charge.cost && !charge.provisional {
                continue;
            }
            let answer = self.snapshot.store.settle(charge, price);
            charge.outcome.receipt = None;
            match answer {
                Answer::Ready(outcome) => refresh(charge, outcome),
                // A shadow policy may not delay a response, and a hidden one has no need to.
                answer if compiled.advertised && price != charge.cost => {
                    pending.push((index, answer))
                }
                Answer::Pending(_) => {}
            }
        }
        (!pending.is_empty()).then(|| Box::pin(gather(pending)) as Settling)
    }

    pub(crate) fn update(&mut self, outcomes: Vec<(usize, Outcome)>) {
        outcomes
            .into_iter()
            .for_each(|(index, outcome)| refresh(&mut self.charges[index], outcome));
    }

    /// Adds the fields, or hands the standings to the outer layer that will.
    pub(crate) fn write_fields<B>(&self, response: &mut Response<B>) {
        let merged;
        let mut charges = &self.charges;
        if let Some(Nesting { link, outermost }) = &self.nesting {
            let mut reported = link.reported.lock().unwrap_or_else(PoisonError::into_inner);
            // A retry between the layers reports the same policies again.
            reported
                .retain(|earlier| charges.iter().all(|charge| charge.position != earlier.position));
            reported.extend_from_slice(charges);
            if !outermost {
                return;
            }
            reported.sort_by_key(|charge| charge.position);
            merged = std::mem::take(&mut *reported);
            charges = &merged;
        }
        if response.status().is_redirection() && response.status() != StatusCode::NOT_MODIFIED {
            return;
        }
        // A handler's refusal lists only what stands in the way of a retry.
        let refused = response.status() == StatusCode::TOO_MANY_REQUESTS
            && response.extensions().get::<Refusal>().is_some();
        let shown = |charge: &&Charge| {
            self.snapshot.policy(charge).advertised
                && charge.outcome.verdict != Verdict::Unchecked
                && (!refused || charge.outcome.remaining < charge.cost && !charge.is_slot())
        };
        self.snapshot.write_fields(response.headers_mut(), charges.iter().filter(shown));
        if refused
            && let Some(wait) =
                charges.iter().filter(shown).map(|charge| charge.outcome.reset).max()
        {
            let own =
                response.extensions().get().and_then(Refusal::retry_after).unwrap_or_default();
            response.headers_mut().insert(RETRY_AFTER, wait.max(own.into()).ceil_seconds().into());
        }
    }

    /// Whether anything has to wait for the end of the response's body.
    #[inline]
    pub(crate) fn outlives_the_head(&self) -> bool {
        self.running.is_some() || self.charges.iter().any(|charge| charge.is_slot())
    }

    /// Settles every open rate charge at `price`.
    pub(super) fn settle_at(&mut self, price: u64) {
        for charge in self
            .charges
            .iter_mut()
            .filter(|charge| !charge.is_slot() && charge.outcome.receipt.is_some())
        {
            drop(self.snapshot.store.settle(charge, price));
            charge.outcome.receipt = None;
        }
    }

    #[inline]
    fn handler_ran(&self) -> bool {
        match &self.nesting {
            None => self.started,
            Some(Nesting { link, .. }) => {
                link.ran.load(Relaxed) || self.started && !link.held_back.load(Relaxed)
            }
        }
    }

    fn close(&mut self) {
        let (store, ran) = (&self.snapshot.store, self.handler_ran());
        if let Some(Nesting { link, .. }) = &self.nesting {
            link.ran.fetch_or(ran, Relaxed);
        }
        let total = self.running.take().map(|running| running.total().clone());
        total.iter().for_each(|total| self.snapshot.warn_of_unknown_units(total));
        for charge in self.charges.iter().filter(|charge| charge.outcome.receipt.is_some()) {
            if !ran || charge.is_slot() {
                store.cancel(charge);
            } else if let Some(price) =
                total.as_ref().and_then(|total| total.get(&self.snapshot.policy(charge).unit))
            {
                drop(store.settle(charge, price));
            } else if charge.provisional {
                drop(store.settle(charge, charge.cost));
            }
        }
    }
}

impl Drop for Admission {
    #[inline]
    fn drop(&mut self) {
        if !(self.plain && self.started) {
            self.close();
        }
        spare::give_back(std::mem::take(&mut self.charges));
    }
}

fn delay(charges: &[Charge]) -> Micros {
    let delays = charges.iter().map(|charge| match charge.outcome.verdict {
        Verdict::Admitted { delay } if !charge.account.rule().shadow => delay,
        _ => Micros::ZERO,
    });
    delays.max().unwrap_or_default()
}

/// Takes a newer standing, if the store could give one. The verdict and the receipt stay.
fn refresh(charge: &mut Charge, newer: Outcome) {
    if !matches!(newer.verdict, Verdict::Unchecked | Verdict::Unavailable) {
        charge.outcome =
            Outcome { verdict: charge.outcome.verdict, receipt: charge.outcome.receipt, ..newer };
    }
}

async fn gather(answers: Vec<(usize, Answer<Outcome>)>) -> Vec<(usize, Outcome)> {
    let mut outcomes = Vec::with_capacity(answers.len());
    for (index, answer) in answers {
        outcomes.push((index, answer.await));
    }
    outcomes
}
