//! The real limiter, driven by a log.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake, Waker};

use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use http::header::CONTENT_LENGTH;
use http::{Request, Response, StatusCode};
use tower_quota::store::{Answer, BoxFuture, KeyPart, Micros};
use tower_quota::{
    Algorithm, Clock, CountBytes, Key, Limiter, MemoryStore, Mode, Permit, Policy, Settings,
};
use tower_quota_describe::words;

use super::blocked::Blocked;
use super::callers::{Callers, Counts};
use super::clock::{LogClock, lock};
use super::feed::Feed;
use super::observed::Observed;
use super::peak::Logged;
use super::report::{Hit, Named};
use super::tally::Tally;
use crate::log::{Entry, Logs, progress_bar};
use crate::{Error, load};

pub(super) struct Simulation {
    /// `None` if the logs can feed no policy.
    limiter: Option<Limiter>,
    blocked: Option<Blocked>,
    policies: Vec<Policy>,
    clock: LogClock,
    tally: Arc<Mutex<Tally>>,
    feed: Feed,
    request: Request<()>,
    /// Requests that are queued or still being handled.
    running: FuturesUnordered<BoxFuture<()>>,
    /// Whether any policy cares when and how a request ends.
    settles: bool,
    show_identities: bool,
}

impl Simulation {
    pub(super) fn new(
        settings: Settings,
        feed: Feed,
        show_identities: bool,
    ) -> Result<Self, Error> {
        let (policies, clock) = (settings.policies.clone(), LogClock::default());
        let tally = Arc::new(Mutex::new(Tally {
            callers: Callers::new(policies.clone()),
            shadows: policies.iter().map(|policy| policy.mode != Mode::Enforce).collect(),
            count_bytes: policies.iter().map(|policy| policy.count_bytes).collect(),
            ..Tally::default()
        }));
        let store = Observed {
            inner: MemoryStore::with_clock(Arc::new(clock.clone())),
            tally: Arc::clone(&tally),
        };
        let blocked = Blocked::new(&settings)?;
        let limiter = (!policies.is_empty())
            .then(|| load::in_memory(settings))
            .transpose()?
            .map(|builder| builder.clock(clock.clone()).store(store).build());
        let settles = policies.iter().any(|policy| {
            policy.effective_algorithm() == Algorithm::Concurrency
                || !policy.count_statuses.is_empty()
                || counts_sent(policy)
        });
        Ok(Self {
            limiter,
            blocked,
            policies,
            clock,
            tally,
            feed,
            request: Request::new(()),
            running: FuturesUnordered::new(),
            settles,
            show_identities,
        })
    }

    /// Returns the totals, and the callers of each policy with the names of those who were hit hardest.
    pub(super) fn run(mut self, logs: &mut Logs) -> Result<(Tally, Vec<Named>), Error> {
        let progress = progress_bar(Some(logs.summary.requests), "replaying {wide_bar} {eta}")?;
        logs.for_each(None, |place, time, entry| {
            if place % 4096 == 0 {
                progress.set_position(place);
            }
            self.send(time, entry);
            Ok(())
        })?;
        self.advance(Micros(u64::MAX));
        let mut tally = std::mem::take(&mut *lock(&self.tally));
        if tally.requests > 0 {
            self.feed.check_all_seen()?;
        }
        let counts = std::mem::take(&mut tally.callers).count()?;
        let hits = self.name_hardest_hit(&counts, logs)?;
        Ok((tally, counts.into_iter().zip(hits).collect()))
    }

    /// Only the hashes of keys were counted, so this looks up each caller's first request.
    fn name_hardest_hit(
        &mut self,
        counts: &[Counts],
        logs: &mut Logs,
    ) -> Result<Vec<Vec<Hit>>, Error> {
        let wanted: BTreeSet<_> = counts
            .iter()
            .flat_map(|counts| &counts.hardest_hit)
            .map(|caller| caller.first)
            .collect();
        let mut hits: Vec<Vec<_>> = counts
            .iter()
            .map(|counts| {
                counts
                    .hardest_hit
                    .iter()
                    .map(|caller| Hit {
                        caller: String::new(),
                        requests: caller.requests,
                        refused: caller.refused,
                    })
                    .collect()
            })
            .collect();
        let limiter =
            self.blocked.as_ref().map(|blocked| &blocked.unblocked).or(self.limiter.as_ref());
        let Some(limiter) = limiter.filter(|_| !wanted.is_empty()) else {
            return Ok(hits);
        };
        logs.for_each(Some(&wanted), |place, _, entry| {
            self.feed.fill(&mut self.request, entry);
            for (policy, explanation) in limiter.explain(&self.request).into_iter().enumerate() {
                let mut callers = counts[policy].hardest_hit.iter().zip(&mut hits[policy]);
                if let (Some((caller, hit)), Ok(explanation)) =
                    (callers.find(|(caller, _)| caller.first == place), explanation)
                {
                    let mask = (!self.show_identities).then(|| counts[policy].number(caller));
                    hit.caller = label(&self.policies[policy], &explanation.key, mask);
                }
            }
            Ok(())
        })?;
        Ok(hits)
    }

    fn send(&mut self, time: Micros, entry: Entry<'_>) {
        let (status, duration) = (entry.status, Micros(entry.duration.unwrap_or(0)));
        self.advance(time);
        self.feed.fill(&mut self.request, entry);
        let logged =
            Logged { time, status, duration, received: self.feed.received, sent: self.feed.sent };
        lock(&self.tally).begin(logged);
        let Some(limiter) = &self.limiter else { return };

        for charge in
            self.blocked.iter().flat_map(|blocked| blocked.charges(limiter, &self.request))
        {
            let mut tally = lock(&self.tally);
            let place = tally.requests - 1;
            tally.callers.charge(&charge, place, logged, true);
        }
        let answer = limiter.admit(&self.request);
        let held_up = {
            let mut tally = lock(&self.tally);
            tally.is_unasked = false;
            std::mem::take(&mut tally.held_up)
        };
        let answer = match answer {
            Answer::Ready(Err(refusal)) => {
                return lock(&self.tally).refuse(logged.time, refusal.reason(), &held_up);
            }
            Answer::Ready(Ok(_)) if !self.settles => return,
            answer => answer,
        };
        let (clock, tally) = (self.clock.clone(), Arc::clone(&self.tally));
        match answer {
            Answer::Ready(Ok(permit)) if logged.duration == Micros::ZERO => finish(permit, logged),
            answer => self.running.push(Box::pin(async move {
                match answer.await {
                    Ok(permit) => {
                        clock.sleep_until(clock.now().monotonic + logged.duration).await;
                        finish(permit, logged);
                    }
                    Err(refusal) => lock(&tally).refuse(logged.time, refusal.reason(), &held_up),
                }
            })),
        }
    }

    fn advance(&mut self, time: Micros) {
        while !self.running.is_empty() {
            self.run_woken();
            if !self.clock.step_toward(time) {
                break;
            }
        }
        self.clock.set(time);
    }

    fn run_woken(&mut self) {
        // The set returns early now and then for fairness, and wakes its task to say so.
        let woken = Arc::new(Woken::default());
        let waker = Waker::from(Arc::clone(&woken));
        loop {
            let polled = self.running.poll_next_unpin(&mut Context::from_waker(&waker));
            if polled != Poll::Ready(Some(())) && !woken.0.swap(false, Relaxed) {
                return;
            }
        }
    }
}

#[derive(Default)]
struct Woken(AtomicBool);

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Relaxed);
    }
}

fn counts_sent(policy: &Policy) -> bool {
    policy.count_bytes.is_some_and(CountBytes::has_response)
}

/// With no status in the log, the charge is kept.
fn finish(permit: Permit, logged: Logged) {
    let status = logged.status.and_then(|status| StatusCode::from_u16(status).ok());
    if let Some(status) = status.or((logged.sent > 0).then_some(StatusCode::OK)) {
        let mut response = Response::new(());
        *response.status_mut() = status;
        if logged.sent > 0 {
            response.headers_mut().insert(CONTENT_LENGTH, logged.sent.into());
        }
        permit.finish(response).now_or_never();
    }
}

/// A caller's key for people. With a `mask`, that number stands for its identities.
fn label(policy: &Policy, key: &[KeyPart<'_>], mask: Option<u64>) -> String {
    let show = |(name, part): (&Key, &KeyPart<'_>)| match (part, name, mask) {
        (KeyPart::Address(address), ..) => words::address(policy, *address),
        (_, Key::Identity(name), Some(number)) => format!("{name} #{number}"),
        (KeyPart::Value(value), ..) => {
            format!("{} {:.100}", name.name(), String::from_utf8_lossy(value))
        }
    };
    let parts: Vec<_> =
        policy.key.iter().filter(|part| **part != Key::Global).zip(key).map(show).collect();
    if parts.is_empty() { "everyone".to_owned() } else { parts.join(", ") }
}
