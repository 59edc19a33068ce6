//! Learning from a response, and deciding whether the request is sent again.

use std::hash::BuildHasher;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use http::header::CONTENT_LENGTH;
use http::{HeaderMap, Method, StatusCode};
use tower_quota_core::Micros;
use tower_quota_wire::{Fields, REQUESTS, Signal, effective_status};

use super::Call;
use crate::content::is_small_json;
use crate::gave_up::{GaveUp, Why};
use crate::held_slots::HeldSlots;
use crate::pace::{Answered, Backoff, Hold, Route};
use crate::pacer::Shared;
use crate::peer::lock;

/// The parts of a response that pacing goes by.
pub(crate) struct ResponseHead<'a> {
    pub(crate) status: StatusCode,
    pub(crate) headers: &'a HeaderMap,
    /// The start of the body, if the response [may be a refusal](Call::needs_body).
    pub(crate) body: &'a [u8],
    /// The origin and path that answered, if redirects led there.
    pub(crate) redirected: Option<(String, &'a str)>,
}

/// `T` is what it takes to send the request again.
pub(crate) enum Next<T> {
    Done(Option<HeldSlots>),
    Again(T),
    Stop(GaveUp),
}

impl Call {
    /// Whether the start of a response's body has to be read, since it may show a refusal.
    pub(crate) fn needs_body(&self, status: StatusCode, headers: &HeaderMap) -> bool {
        (!status.is_success() || self.is_graphql && is_small_json(headers))
            && self.shared.reader.may_refuse(status, headers)
    }

    /// Takes in the response and, if the request is to be sent again, waits for its turn.
    pub(crate) async fn conclude<T>(
        &mut self,
        response: ResponseHead<'_>,
        spare: Option<T>,
    ) -> Next<T> {
        match self.answer(response, spare) {
            Next::Again(spare) => {
                self.turn().await.map_or_else(Next::Stop, |()| Next::Again(spare))
            }
            other => other,
        }
    }

    fn answer<T>(&mut self, response: ResponseHead<'_>, spare: Option<T>) -> Next<T> {
        let ResponseHead { status, headers, body, redirected } = response;
        let (shared, now) = (Arc::clone(&self.shared), self.now());
        let (fields, mut pushback) = shared.reader.read(status, headers, body, SystemTime::now());
        if let Some(pushback) = &mut pushback
            && pushback.signal == Signal::Rate
            && redirected.is_none()
            && self.can_never_fit(&fields)
        {
            pushback.signal = Signal::Final;
        }
        let is_newcomer = !lock(&self.peer.state).is_heard();
        let answered = Answered {
            fields: &fields,
            pushback: pushback.as_ref(),
            success: (200..300).contains(&effective_status(status, headers)),
            is_retry: self.attempts > 1,
            client: self.anonymous_client,
            random: lock(&shared.random).f64(),
        };
        let Backoff { wait, concerns_all } = self.arrive(&answered, redirected.as_ref(), now);
        self.warn_of_mixing();
        let streamed = !headers.contains_key(CONTENT_LENGTH)
            && status.is_success()
            && status != StatusCode::NO_CONTENT;
        let held_slots = if streamed { self.keep_slots(now) } else { None };
        self.end_attempt();
        let Some(pushback) = pushback else {
            lock(&shared.retries).deposit();
            return Next::Done(held_slots);
        };
        let pauses_others = pushback.signal == Signal::Rate && redirected.is_none();
        if pauses_others && is_newcomer {
            self.count_refused_newcomer();
        }
        if pauses_others && let Some(budget) = &shared.budget {
            let reach = (!concerns_all).then_some(pushback.reach);
            budget.pause(&self.charges, reach, wait.min(shared.bounds.memory()));
        }

        let remaining = fields.quotas.iter().filter_map(|quota| quota.remaining).min();
        let hold = Hold {
            until: now + wait,
            certain: true,
            policy: pushback.policy,
            reason: pushback.reason,
            remaining,
        };
        tracing::info!(
            target: "tower_quota_client",
            origin = self.origin, status = status.as_u16(), policy = hold.policy, reason = hold.reason, remaining,
            reset = Duration::from(wait).as_secs_f64(), attempts = self.attempts, "refused",
        );
        if pushback.signal == Signal::Final {
            return Next::Stop(self.give_up(Why::ServerSaidNo, &Hold { certain: false, ..hold }));
        }
        let why = match spare {
            _ if !(self.repeatable || pushback.retry_safe && redirected.is_none()) => {
                Why::NotIdempotent
            }
            None => Why::BodyNotReplayable,
            _ if self.attempts >= shared.bounds.attempts => Why::Attempts,
            Some(spare) => match self.check_bounds(&hold) {
                Err(gave_up) => return Next::Stop(gave_up),
                Ok(()) if !lock(&shared.retries).withdraw(shared.bounds.retries, now) => {
                    Why::RetryBudget
                }
                Ok(()) => {
                    self.retry = Some(hold);
                    return Next::Again(spare);
                }
            },
        };
        Next::Stop(self.give_up(why, &hold))
    }

    /// Whether a refused request costs more than a quota that is full. A `Cost` may be too high an
    /// estimate, so a quota that is not full proves nothing.
    fn can_never_fit(&self, fields: &Fields) -> bool {
        fields.quotas.iter().any(|quota| {
            let unit = quota.unit.as_deref().unwrap_or(REQUESTS);
            let cost = quota.cost.or_else(|| self.cost.as_ref()?.get(unit)).unwrap_or(1);
            let Some(limit) = quota.limit else { return false };
            // A burst can be above the limit, unless the limit is known to be the bucket's size.
            let is_the_most = quota.gradual && limit > 0 || fields.retry_after.is_none();
            let is_another_spent =
                fields.quotas.iter().any(|other| other != quota && other.remaining == Some(0));
            cost > limit && quota.remaining == Some(limit) && is_the_most && !is_another_spent
        })
    }

    /// Ends the flight with its answer.
    fn arrive(
        &mut self,
        answered: &Answered<'_>,
        redirected: Option<&(String, &str)>,
        now: Micros,
    ) -> Backoff {
        let Some(flight) = self.flight.take() else { return Backoff::default() };
        let Shared { bounds, hasher, peers, .. } = &*self.shared;
        let arrive = |answered| {
            lock(&self.peer.state).arrive(
                &flight,
                &self.route,
                self.cost.as_ref(),
                answered,
                bounds,
                now,
            )
        };
        let Some((origin, path)) = redirected else { return arrive(answered) };

        // The request itself was served, by a redirect whose headers nobody saw. The answer at
        // hand is about the request that followed.
        arrive(&Answered {
            fields: &Fields::default(),
            pushback: None,
            success: false,
            ..*answered
        });
        let peer = if *origin == self.origin {
            Arc::clone(&self.peer)
        } else {
            peers.get(hasher.hash_one((origin, self.credential_elsewhere)), now)
        };
        // Only a 307 or a 308 keeps a POST, and nothing shows which redirect it was.
        let method = if self.method.is_idempotent() { &self.method } else { &Method::GET };
        let route = Route::new(method.as_str(), path, None, hasher);
        let mut state = lock(&peer.state);
        let followed = state.follow(&flight, &route, bounds.memory(), now);
        state.arrive(&followed, &route, None, answered, bounds, now)
    }

    /// A server holds its slot until the body ends. A body of known length is taken to have left
    /// it already, so that a caller who reads its responses late does not wait for itself.
    fn keep_slots(&mut self, now: Micros) -> Option<HeldSlots> {
        let kept = lock(&self.peer.state).keep_slots(&self.route, now);
        let slots: Vec<_> = self.open.extract_if(.., |(charge, _)| charge.is_slot()).collect();
        (kept.is_some() || !slots.is_empty()).then(|| HeldSlots {
            shared: Arc::clone(&self.shared),
            peer: Arc::clone(&self.peer),
            kept,
            slots,
        })
    }
}
