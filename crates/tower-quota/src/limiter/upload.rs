//! Paying for a request's body of unknown length as it arrives.
//!
//! Its bytes are admitted by the store before the handler gets them, so parallel uploads cannot pass a limit, in one
//! process or in many. A little is taken ahead, to save calls, and given back at the end.
//!
//! An upload can pay first because a request's body can be made to wait and to fail. A response's body has the app's
//! error type and cannot fail for the limiter, so it [pays afterwards](super::running).

use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, ready};

use tower_quota_core::{BoxFuture, Charge, End, Outcome};
use tower_quota_wire::Grpc;

use super::permit::Permit;
use super::state::{Announced, RequestState};
use crate::lock;
use crate::response::Refusal;

const MOST_AHEAD: u64 = 1 << 20;
/// At most one part in this many of what is left is taken ahead.
const PARTS_AHEAD: u64 = 16;

/// One request's body under one layer's policies. The body and the permit share it, since either can end first.
pub(crate) struct Upload {
    grpc: Option<Grpc>,
    progress: Mutex<Progress>,
}

struct Progress {
    request: Arc<Admitted>,
    /// The charges that count the body. A shadow policy's leaves once it has refused.
    charges: Vec<Charge>,
    received: u64,
    /// How many bytes the request's charge has paid for.
    prepaid: u64,
    /// How many have been paid for in all.
    covered: u64,
    /// The last payment, which can still be partly given back.
    open: Vec<(Charge, Outcome)>,
    /// The last payment was for all that was left, and that was not enough.
    was_short: bool,
    asking: Option<BoxFuture<Result<Payment, Refusal>>>,
    refusal: Option<Refusal>,
    /// The ledger has the bytes up to here. It gets no more until the response shows that the request is billed.
    billed: u64,
    is_billed: bool,
}

struct Admitted {
    state: Announced,
    outcomes: Vec<Outcome>,
}

struct Payment {
    bytes: u64,
    decided: Vec<(Charge, Outcome)>,
}

impl Permit {
    /// Whether the request's body has to be counted as it arrives.
    #[inline(always)]
    pub(crate) fn awaits_upload(&self) -> bool {
        self.state.selection.is_open_ended
    }

    /// One for each key that the body is charged to.
    pub(crate) fn begin_uploads(&mut self, grpc: Option<Grpc>) -> Vec<Arc<Upload>> {
        let further = self.extras.as_mut().and_then(|extras| extras.further.as_mut());
        let mut uploads = further.map(|further| further.begin_uploads(grpc)).unwrap_or_default();
        let RequestState { compiled, selection, .. } = &*self.state;
        let counts = |charge: &&Charge| compiled.policies[charge.policy].counts_request_bytes();
        if !selection.asked().any(|charge| counts(&charge)) {
            return uploads;
        }
        let covered = selection.upload_bytes;
        let progress = Progress {
            request: Arc::new(Admitted {
                state: self.state.clone(),
                outcomes: self.outcomes.clone(),
            }),
            charges: self
                .decided()
                .filter(|(_, charge, outcome)| counts(charge) && !outcome.verdict.is_refusal())
                .map(|(_, charge, _)| *charge)
                .collect(),
            received: 0,
            prepaid: covered,
            covered,
            open: Vec::new(),
            was_short: false,
            asking: None,
            refusal: None,
            billed: covered,
            is_billed: false,
        };
        let upload = Arc::new(Upload { grpc, progress: Mutex::new(progress) });
        uploads.push(Arc::clone(&upload));
        self.extras().upload = Some(upload);
        uploads
    }

    pub(super) fn upload(&self) -> Option<&Upload> {
        self.extras.as_ref()?.upload.as_deref()
    }

    /// The refusal that has stopped the request's body, and the kind of response that it needs.
    #[inline]
    pub(crate) fn refused_upload(&self) -> Option<(Refusal, Option<Grpc>)> {
        let extras = self.extras.as_ref()?;
        let own = extras.upload.as_ref().and_then(|upload| upload.refusal());
        own.or_else(|| extras.further.as_ref()?.refused_upload())
    }
}

impl Upload {
    /// How many of the `wanted` bytes may pass now: at least one.
    pub(crate) fn poll_room(
        &self,
        wanted: u64,
        cx: &mut Context<'_>,
    ) -> Poll<Result<u64, Refusal>> {
        let progress = &mut *lock(&self.progress);
        if progress.covered == progress.received {
            if progress.asking.is_none() {
                progress.close_payment();
            }
            let Progress { request, charges, received, was_short, .. } = progress;
            let asking = progress.asking.get_or_insert_with(|| {
                Box::pin(Arc::clone(request).pay(charges.clone(), wanted, *received, *was_short))
            });
            let paid = ready!(asking.as_mut().poll(cx));
            progress.asking = None;
            let Payment { bytes, mut decided } =
                paid.inspect_err(|refusal| progress.refusal = Some(refusal.clone()))?;
            decided.retain(|(_, outcome)| !outcome.verdict.is_refusal());
            progress.charges = decided.iter().map(|&(charge, _)| charge).collect();
            (progress.open, progress.was_short) = (decided, bytes < wanted);
            progress.covered += bytes;
        }
        Poll::Ready(Ok(wanted.min(progress.covered - progress.received)))
    }

    /// The handler gets `bytes` for which there was room.
    pub(crate) fn pass(&self, bytes: u64) {
        lock(&self.progress).received += bytes;
    }

    /// The body has ended or been dropped.
    pub(crate) fn finish(&self) {
        let mut progress = lock(&self.progress);
        progress.asking = None;
        progress.close_payment();
    }

    /// The bytes that it has paid for besides the request's charge.
    pub(super) fn beyond_charge(&self) -> u64 {
        let progress = lock(&self.progress);
        progress.received.saturating_sub(progress.prepaid)
    }

    pub(super) fn begin_billing(&self) {
        let mut progress = lock(&self.progress);
        progress.is_billed = true;
        progress.bill();
    }

    fn refusal(&self) -> Option<(Refusal, Option<Grpc>)> {
        Some((lock(&self.progress).refusal.clone()?, self.grpc))
    }
}

impl Progress {
    fn close_payment(&mut self) {
        let (state, unused) = (&self.request.state, self.covered - self.received);
        for (charge, outcome) in self.open.drain(..) {
            let price = charge.cost - unused;
            let reply = outcome
                .receipt
                .map(|receipt| state.compiled.end(&charge, receipt, End::Price(price)));
            drop(state.ended((&charge, &outcome), price, reply));
        }
        self.bill();
    }

    fn bill(&mut self) {
        if self.is_billed && self.received > self.billed {
            let bytes = self.received - std::mem::replace(&mut self.billed, self.received);
            self.request.state.uploaded(&self.request.outcomes, bytes);
        }
    }
}

impl Admitted {
    /// Pays for the `wanted` bytes and some more, or else for as many as fit. `is_last_try` asks for all of them.
    async fn pay(
        self: Arc<Self>,
        mut charges: Vec<Charge>,
        wanted: u64,
        received: u64,
        is_last_try: bool,
    ) -> Result<Payment, Refusal> {
        let (state, compiled) = (&self.state, &self.state.compiled);
        let (mut room, mut capacity, mut ahead) = (u64::MAX, u64::MAX, received.min(MOST_AHEAD));
        for charge in &charges {
            let policy = &compiled.policies[charge.policy];
            if let Some(refusal) = state.refusal_if_forbidden(charge, charge.limit.into()) {
                return Err(refusal);
            }
            let standing =
                compiled.counters.peek(charge).await.ok().and_then(|outcome| outcome.standing);
            let left = standing.map_or(u64::MAX, |standing| standing.remaining);
            ahead = ahead.min(left / PARTS_AHEAD);
            if !policy.rule.shadow {
                room = room.min(left);
                capacity = capacity
                    .min(policy.rule.algorithm.capacity(&charge.limit, policy.rule.max_wait));
            }
        }
        let bytes = match room {
            _ if wanted <= room => wanted.max(ahead),
            1.. if !is_last_try => room,
            // Asking for more than ever fits would be a 400, and whether a frame is that large is chance.
            _ => wanted.min(capacity),
        };
        for charge in &mut charges {
            charge.cost = bytes;
        }
        let reply = if charges.is_empty() {
            Ok(Vec::new())
        } else {
            compiled.counters.admit(&charges).await
        };
        let refusal = compiled.responder.refusal(&charges, &reply);
        let decided: Vec<_> = charges.into_iter().zip(reply.unwrap_or_default()).collect();
        self.report_refusals(&decided);
        refusal.map_or(Ok(Payment { bytes, decided }), Err)
    }

    fn report_refusals(&self, decided: &[(Charge, Outcome)]) {
        if decided.iter().any(|(_, outcome)| outcome.verdict.is_refusal()) {
            let own = |own: &Charge| decided.iter().find(|(charge, _)| charge.policy == own.policy);
            let all = self
                .state
                .selection
                .charges
                .iter()
                .map(|charge| own(charge).map(|&(_, outcome)| outcome).unwrap_or_default());
            self.state.decided(&all.collect::<Vec<_>>(), false);
        }
    }
}
