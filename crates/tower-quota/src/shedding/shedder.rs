//! One adaptive policy at work: a [`Gate`] with a clock, waiting requests, a log and metrics.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use futures_util::future::{Either, select};
use tokio::sync::oneshot;
use tower_quota_core::internal::overload::{Arrival, Ending, Gate, Place, Seat, Turn};
use tower_quota_core::{Answer, Clock, Micros, Outcome, Standing};

use super::processor::Processor;
use crate::config::Mode;
use crate::lock;
use crate::policies::ActivePolicy;
use crate::telemetry::GateInstruments;

/// Shedding has ended when nothing has been shed for this long.
const QUIET: Micros = Micros::from_seconds(2);

/// A limiter's shedders by name and mode, so that a reload keeps what they have learnt.
#[derive(Default)]
pub(crate) struct Shedders(Mutex<HashMap<(String, bool), Weak<Shedder>>>);

pub(super) struct Shedder {
    name: String,
    is_shadow: bool,
    state: Mutex<State>,
    is_limiting: AtomicBool,
    processor: Arc<Processor>,
    clock: Arc<dyn Clock>,
    instruments: GateInstruments,
}

#[derive(Default)]
struct State {
    gate: Gate<oneshot::Sender<Option<Seated>>>,
    max_wait: Micros,
    /// While it is shedding: when it last did, and how many requests in all.
    shedding: Option<(Micros, u64)>,
}

/// A request in flight. Dropping it frees its seat.
pub(crate) struct Seated {
    shedder: Arc<Shedder>,
    seat: Seat,
    /// How long it waited for the processor.
    waited: Micros,
    status: Option<u16>,
}

/// A request in the queue, which it leaves when dropped.
struct Waiting {
    shedder: Arc<Shedder>,
    place: Place,
    turn: oneshot::Receiver<Option<Seated>>,
}

impl Shedders {
    pub(super) fn open(&self, active: &ActivePolicy, clock: &Arc<dyn Clock>) -> Arc<Shedder> {
        let policy = &active.definition;
        let (mut all, is_shadow) = (lock(&self.0), policy.mode != Mode::Enforce);
        all.retain(|_, shedder| shedder.strong_count() > 0);
        let known = all.entry((policy.name.to_ascii_lowercase(), is_shadow)).or_default();
        let shedder = known.upgrade().unwrap_or_else(|| {
            Arc::new(Shedder {
                name: policy.name.clone(),
                is_shadow,
                state: Mutex::default(),
                is_limiting: false.into(),
                processor: Arc::default(),
                clock: Arc::clone(clock),
                instruments: GateInstruments::new(&active.instruments),
            })
        });
        *known = Arc::downgrade(&shedder);
        shedder.instruments.follow(&active.instruments);
        let mut state = lock(&shedder.state);
        (state.gate.ceiling, state.gate.is_shadow) =
            (policy.ceiling().unwrap_or(u64::MAX), is_shadow);
        state.gate.max_queue = policy.effective_max_queue().try_into().unwrap_or(usize::MAX);
        state.max_wait = policy.effective_max_wait().into();
        drop(state);
        shedder
    }
}

impl Shedder {
    #[inline]
    pub(super) fn is_limiting(&self) -> bool {
        self.is_limiting.load(Relaxed) && !self.is_shadow
    }

    /// How many more requests would start at once.
    pub(super) fn peek(&self) -> Outcome {
        let gate = &lock(&self.state).gate;
        let (mut outcome, mut standing) = (Outcome::default(), Standing::default());
        standing.remaining =
            gate.limit().unwrap_or(tower_quota_core::MAX_COUNT).saturating_sub(gate.in_flight());
        outcome.standing = Some(standing);
        outcome
    }

    /// `None` if the request is shed.
    pub(super) fn arrive(self: &Arc<Self>, arrival: Arrival) -> Answer<Option<Seated>> {
        let (now, mut receiver) = (self.clock.now().monotonic, None);
        let must_yield = self.processor.is_busy(self.is_limiting.load(Relaxed), now);
        let mut state = lock(&self.state);
        let entry = state.gate.arrive(arrival, now, || {
            let (sender, turn) = oneshot::channel();
            receiver = Some(turn);
            sender
        });
        let deadline = now + state.max_wait;
        self.hand_out(state, now);
        let seated = match (entry, receiver) {
            (Ok(seat), _) => Some(self.seated(seat)),
            (Err(place), Some(mut turn)) => match turn.try_recv() {
                Ok(seated) => seated,
                Err(_) => {
                    return Answer::Pending(Box::pin(
                        Waiting { shedder: Arc::clone(self), place, turn }.wait(now, deadline),
                    ));
                }
            },
            (Err(_), None) => None,
        };
        match seated {
            Some(seated) if must_yield => {
                Answer::Pending(Box::pin(async { Some(seated.yielded().await) }))
            }
            seated => Answer::Ready(seated),
        }
    }

    fn time_out(self: &Arc<Self>, place: Place) {
        let (now, mut state) = (self.clock.now().monotonic, lock(&self.state));
        state.gate.time_out(place, now);
        self.hand_out(state, now);
    }

    fn seated(self: &Arc<Self>, seat: Seat) -> Seated {
        Seated { shedder: Arc::clone(self), seat, waited: Micros::ZERO, status: None }
    }

    /// Tells the waiting requests whose turn has come. One that has just gone drops its seat, so
    /// this is done without the lock.
    #[inline]
    fn hand_out(self: &Arc<Self>, mut state: MutexGuard<'_, State>, now: Micros) {
        self.is_limiting.store(state.gate.is_limiting(), Relaxed);
        self.instruments.load(state.gate.limit(), state.gate.in_flight());
        let turns: Vec<_> = std::iter::from_fn(|| state.gate.next_turn()).collect();
        let shed = turns.iter().filter(|turn| turn.seat.is_none()).count() as u64;
        if shed > 0 || state.shedding.is_some() {
            self.log(&mut state, shed, now);
        }
        drop(state);
        for Turn { waiter, priority, seat } in turns {
            if seat.is_none() {
                self.instruments.shed(priority, self.is_shadow);
            }
            drop(waiter.send(seat.map(|seat| self.seated(seat))));
        }
    }

    #[cold]
    fn log(self: &Arc<Self>, state: &mut State, shed: u64, now: Micros) {
        let (policy, shadow) = (&self.name, self.is_shadow.then_some(true));
        match &mut state.shedding {
            Some((last, all)) if shed > 0 => (*last, *all) = (now, *all + shed),
            Some((last, all)) if now - *last >= QUIET => {
                tracing::info!(target: "tower_quota", policy, shed = *all, shadow, "the overload is over, and no request is shed");
                state.shedding = None;
            }
            Some(_) => {}
            None => {
                tracing::warn!(target: "tower_quota", policy, limit = state.gate.limit(), shadow, "the service is overloaded, so requests are shed");
                state.shedding = Some((now, shed));
                self.watch_for_the_end();
            }
        }
    }

    /// Starts a task that logs the end of shedding, in case no further request arrives.
    fn watch_for_the_end(self: &Arc<Self>) {
        let (shedder, clock) = (Arc::downgrade(self), Arc::clone(&self.clock));
        let look = move |now| {
            let shedder = shedder.upgrade()?;
            let mut state = lock(&shedder.state);
            state.shedding?;
            shedder.log(&mut state, 0, now);
            Some(state.shedding?.0)
        };
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            runtime.spawn(async move {
                while let Some(last) = look(clock.now().monotonic) {
                    clock.sleep_until(last + QUIET).await;
                }
            });
        }
    }
}

impl Waiting {
    async fn wait(mut self, arrival: Micros, deadline: Micros) -> Option<Seated> {
        let shedder = Arc::clone(&self.shedder);
        let timeout = shedder.clock.sleep_until(deadline);
        let turn = match select(timeout, &mut self.turn).await {
            Either::Right((turn, _)) => turn,
            // The gate has the last word, since it may have just given this request a seat.
            Either::Left(((), turn)) => {
                shedder.time_out(self.place);
                turn.await
            }
        };
        let seated = turn.ok()??;
        shedder.instruments.queued((seated.seat.since() - arrival).into());
        let is_busy = shedder.processor.is_busy(true, shedder.clock.now().monotonic);
        Some(if is_busy { seated.yielded().await } else { seated })
    }
}

impl Drop for Waiting {
    fn drop(&mut self) {
        let now = self.shedder.clock.now().monotonic;
        let waiter = lock(&self.shedder.state).gate.leave(self.place, now);
        drop(waiter);
    }
}

impl Seated {
    /// Lets the runtime read the requests that have come meanwhile, so that they are counted too.
    async fn yielded(mut self) -> Self {
        tokio::task::yield_now().await;
        self.waited = self.shedder.clock.now().monotonic - self.seat.since();
        self
    }

    /// Frees the seat. A `status` below 500, other than 408, counts as work done, and as a measure of speed.
    pub(crate) fn finish(mut self, status: u16) {
        self.status = Some(status);
        self.shedder.instruments.admitted();
    }
}

impl Drop for Seated {
    fn drop(&mut self) {
        let ending = match self.status {
            Some(..400) => Ending::Served(self.waited),
            // A timeout layer inside has given up on it.
            Some(408) => Ending::Wasted,
            Some(400..500) => Ending::Rejected(self.waited),
            _ => Ending::Wasted,
        };
        let (now, mut state) = (self.shedder.clock.now().monotonic, lock(&self.shedder.state));
        state.gate.finish(self.seat, ending, now);
        self.shedder.hand_out(state, now);
    }
}
