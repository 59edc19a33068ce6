//! An admitted request, from the decision until its response begins. [`settle`](super::settle) has what follows.

use std::fmt;
use std::sync::Arc;

use http::{Extensions, HeaderMap, Response};
use tower_quota_core::{Answer, Charge, Micros, Outcome, Verdict};

use super::admit::Decided;
use super::grpc::AwaitedStatus;
use super::running::{Running, gather};
use super::seams::Seats;
use super::state::{Announced, RequestState};
use super::upload::Upload;
use crate::extension::{Decision, Standing};
use crate::policies::ActivePolicy;
use crate::response::{Outgoing, Shown};

/// A request admitted by [`Limiter::check`](crate::Limiter::check) or
/// [`Limiter::admit`](crate::Limiter::admit). Dropping it keeps the charges and frees the
/// concurrency slots. Under `count_statuses`, a charge that is kept with no status counts toward the limit, but no
/// block starts while it does.
//
// The layer's own permit can be dropped before the handler starts, and then takes all back. So
// disconnects, panics and timeouts need no code of their own.
pub struct Permit {
    pub(super) state: Announced,
    /// One for each charge. Until the permit is over, a charge is open while its outcome has a receipt.
    pub(super) outcomes: Vec<Outcome>,
    pub(super) extras: Option<Box<Extras>>,
    pub(super) stage: Stage,
}

/// It is a whole word, since a permit with no padding is cheaper to move.
#[derive(Clone, Copy, PartialEq)]
#[repr(usize)]
pub(super) enum Stage {
    Admitted,
    /// It is known to have run, and has been counted and priced. Some charges may still be open.
    Priced,
    Over,
}

/// What few requests have.
#[derive(Default)]
pub(super) struct Extras {
    /// Held until the response begins.
    pub(super) seats: Seats,
    pub(super) running: Option<Box<Running>>,
    pub(super) awaited: Option<Box<AwaitedStatus>>,
    pub(super) upload: Option<Arc<Upload>>,
    /// The gRPC method that was not known to exist has answered.
    pub(super) has_confirmed_method: bool,
    /// For the charges that the request has under other keys of the same policies.
    pub(super) further: Option<Permit>,
    /// When the standings were read. It is noted only if the headers will give an exact wait.
    read_at: Option<Micros>,
    /// It is waiting in a leaky bucket's queue.
    pub(super) is_queued: bool,
}

impl Permit {
    #[inline(always)]
    pub(super) fn new(state: Announced, outcomes: Vec<Outcome>) -> Self {
        Self { state, outcomes, extras: None, stage: Stage::Admitted }
    }

    /// Where the caller stands under the first policy, unless it is unlimited or the store is down.
    pub fn standing(&self) -> Option<Standing> {
        self.decided()
            .next()
            .and_then(|(policy, charge, outcome)| Standing::of(policy.name(), charge, outcome))
    }

    /// The same under each policy, in file order.
    pub fn standings(&self) -> Vec<Standing> {
        self.decided()
            .filter_map(|(policy, charge, outcome)| Standing::of(policy.name(), charge, outcome))
            .collect()
    }

    #[inline]
    pub(super) fn decided(&self) -> impl Iterator<Item = (&ActivePolicy, &Charge, &Outcome)> {
        let RequestState { compiled, selection, .. } = &*self.state;
        let decided = selection.charges.iter().zip(&self.outcomes);
        decided.map(|(charge, outcome)| (&*compiled.policies[charge.policy], charge, outcome))
    }

    pub(super) fn extras(&mut self) -> &mut Extras {
        self.extras.get_or_insert_default()
    }

    /// The permit that shares this one's fate. Call it only once the request is known to have run.
    #[inline]
    pub(super) fn further(&mut self) -> Option<&mut Self> {
        let further = self.extras.as_mut()?.further.as_mut()?;
        further.start();
        Some(further)
    }

    /// Waits out the delay in leaky buckets' queues, if there is one, and reads the standings as of then.
    /// `arrival` is when the store was asked, if it has not answered at once.
    pub(super) fn pass_queues(mut self, arrival: Option<Micros>) -> Answer<Decided> {
        self.note_reading();
        if !self.state.compiled.has_queues {
            return Answer::Ready(Ok(self));
        }
        let delay = self
            .decided()
            .map(|(policy, _, outcome)| delay(policy, outcome))
            .max()
            .unwrap_or_default();
        if delay == Micros::ZERO {
            self.report_wait(arrival);
            return Answer::Ready(Ok(self));
        }
        let decided = self.state.compiled.now();
        self.extras().is_queued = true;
        Answer::Pending(Box::pin(async move {
            let RequestState { compiled, selection, .. } = &*self.state;
            compiled.shared.clock.sleep_until(decided + delay).await;
            let peeks = selection.charges.iter().map(|charge| compiled.counters.peek(charge));
            let standings = gather(peeks.enumerate().collect());
            self.update(standings.await);
            self.extras().is_queued = false;
            self.report_wait(arrival.or(Some(decided)));
            Ok(self)
        }))
    }

    fn report_wait(&self, since: Option<Micros>) {
        let waited = since.map_or(Micros::ZERO, |since| self.state.compiled.now() - since);
        for (policy, ..) in self.decided() {
            if policy.rule.max_wait > Micros::ZERO && !policy.rule.shadow {
                policy.instruments.queued(waited.into());
            }
        }
    }

    /// Takes newer standings. The verdicts and the receipts stay.
    pub(crate) fn update(&mut self, outcomes: impl IntoIterator<Item = (usize, Outcome)>) {
        for (index, newer) in outcomes {
            self.outcomes[index].standing = newer.standing.or(self.outcomes[index].standing);
        }
        self.note_reading();
    }

    fn note_reading(&mut self) {
        let RequestState { compiled, selection, .. } = &*self.state;
        let mut shown = selection
            .charges
            .iter()
            .zip(&self.outcomes)
            .filter_map(|(charge, outcome)| Shown::of(charge, outcome));
        if shown.any(|shown| compiled.responder.needs_exact_wait(&shown)) {
            self.extras().read_at = Some(self.state.compiled.now());
        }
    }

    /// From here on the charges are kept, unless an inner layer refuses the request.
    #[inline]
    pub(crate) fn start(&self) {
        self.state.start();
    }

    /// Starts the request. It tells inner layers what is charged and, `with_decision`, the handler where the
    /// caller stands.
    #[inline(always)]
    pub(crate) fn announce(&self, extensions: &mut Extensions, with_decision: bool) {
        self.start();
        extensions.insert(Announced::clone(&self.state));
        if with_decision {
            self.add_decision(extensions);
        }
    }

    fn add_decision(&self, extensions: &mut Extensions) {
        let enforced = self.decided().filter(|(policy, ..)| !policy.rule.shadow);
        let standings = enforced
            .filter_map(|(policy, charge, outcome)| Standing::of(policy.name(), charge, outcome));
        extensions.get_or_insert_default::<Decision>().standings.extend(standings);
    }

    #[inline]
    pub(crate) fn write_headers<B>(&self, response: &mut Response<B>) {
        let kind = Outgoing::of(response);
        self.add_headers(response.headers_mut(), kind);
    }

    #[inline(never)]
    fn add_headers(&self, headers: &mut HeaderMap, kind: Outgoing) {
        let RequestState { compiled, selection, .. } = &*self.state;
        if self.state.has_other_layers() {
            return self.add_headers_of_all_layers(headers, kind);
        }
        if let (Outgoing::Ordinary, [charge], [outcome]) =
            (kind, &*selection.charges, &*self.outcomes)
            && let Some(shown) = Shown::of(charge, outcome)
            && compiled.responder.write_ready(headers, &shown)
        {
            return;
        }
        self.add_own_headers(headers, kind);
    }

    #[inline(never)]
    fn add_own_headers(&self, headers: &mut HeaderMap, kind: Outgoing) {
        let RequestState { compiled, selection, .. } = &*self.state;
        let shown = compiled.responder.shown(&selection.charges, &self.outcomes);
        compiled.responder.write_admitted(headers, kind, shown, self.age());
    }

    #[inline(never)]
    fn add_headers_of_all_layers(&self, headers: &mut HeaderMap, kind: Outgoing) {
        let RequestState { compiled, selection, .. } = &*self.state;
        let own = compiled.responder.shown(&selection.charges, &self.outcomes);
        if let Some(all) = self.state.merge(own.clone()) {
            // Inner layers read their standings later than this one.
            let age =
                Some(self.age()).filter(|&age| age > Micros::ZERO && all.len() == own.count());
            compiled.responder.write_admitted(
                headers,
                kind,
                all.iter().copied(),
                age.unwrap_or_default(),
            );
        }
    }

    /// How old the standings are, where that matters.
    #[inline]
    fn age(&self) -> Micros {
        let read_at = self.extras.as_ref().and_then(|extras| extras.read_at);
        read_at.map_or(Micros::ZERO, |read_at| self.state.compiled.now() - read_at)
    }
}

impl fmt::Debug for Permit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Permit").field(&self.standing()).finish()
    }
}

/// How long the request has to stay in this policy's queue.
#[inline]
pub(super) fn delay(policy: &ActivePolicy, outcome: &Outcome) -> Micros {
    match outcome.verdict {
        Verdict::Admitted { delay } if policy.delays() => delay,
        _ => Micros::ZERO,
    }
}
