//! The task that moves jobs into lanes, sends their calls and renews holds.
//!
//! This one task sends every decision. Only it can tell whether Redis is slow or this process is busy, so
//! requests have no deadline of their own. It runs on the app's runtime, since waking another thread for
//! each decision would about halve their rate.
//!
//! All that it works on is in the [`Link`], so another driver can take over at any await. That is how
//! [an exit](crate::exit) delivers the last changes.

mod lanes;

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::poll_immediate;
use futures_util::stream::FuturesUnordered;
use tokio::time::{Instant, sleep};

pub(crate) use self::lanes::Lanes;
use crate::backlog::MAX_BACKLOG;
use crate::health::Loss;
use crate::job::{Job, JobReply};
use crate::keys::hash_slot;
use crate::lane::{Lane, Outgoing};
use crate::link::{ANY_SLOT, Link};
use crate::lock;
use crate::probe::Lost;
use crate::records;
use crate::routes::{Routes, Unanswered};

const TICK: Duration = Duration::from_millis(50);
/// Jobs are overdue once they have waited for this part of the timeout.
const QUEUE_SHARE: u32 = 20;
const SWEEP: Duration = Duration::from_secs(1);
/// The journals of a lane are deleted once it has been idle for this long, which is before the routes go idle.
const IDLE: Duration = Duration::from_secs(50);

/// A lane, the journal of its call, and what has become of that.
type Finished = (u16, Arc<str>, Result<Vec<u8>, Unanswered>);

#[derive(Clone, Copy, PartialEq)]
enum Event {
    Jobs,
    Overdue,
    Tick,
    NewRoutes,
}

pub(crate) struct Driver<'a> {
    link: &'a Arc<Link>,
    routes: &'a Routes,
    number: u64,
    /// The process is ending, so the journals go as soon as their lanes are idle.
    is_exiting: bool,
    /// The lanes that may have a call to send.
    touched: Vec<u16>,
    /// An empty buffer, which is swapped with the link's inbox.
    arrived: Vec<Job>,
    outgoing: Vec<(u16, Outgoing)>,
    has_waiting_jobs: bool,
    /// Since the routes were last told that they are in use.
    has_had_jobs: bool,
    next_sweep: Instant,
}

impl<'a> Driver<'a> {
    /// Runs until another driver takes over, or until the store is closed and nothing is left.
    pub(crate) async fn run(
        link: &'a Arc<Link>,
        routes: &'a Routes,
        number: u64,
        is_exiting: bool,
    ) {
        let driver = Self {
            link,
            routes,
            number,
            is_exiting,
            touched: Vec::new(),
            arrived: Vec::new(),
            outgoing: Vec::new(),
            has_waiting_jobs: false,
            has_had_jobs: false,
            next_sweep: Instant::now(),
        };
        tokio::select! {
            biased;
            () = driver.drive() => {}
            () = routes.supervise() => {}
            () = records::serve(link, routes) => {}
        }
    }

    async fn drive(mut self) {
        let (link, routes) = (self.link, self.routes);
        let send = async |lane: u16, Outgoing { slot, journal, invocation }| {
            let timer = link.health.instruments.time_call();
            let result = routes.run(slot, &invocation).await;
            if !matches!(result, Err(Unanswered::NotRun)) {
                timer.record();
            }
            (lane, journal, result)
        };
        let (mut calls, mut table) = (FuturesUnordered::new(), routes.subscribe());
        let (mut tick, mut overdue) = (pin!(sleep(TICK)), pin!(sleep(Duration::ZERO)));
        let (mut events, mut is_timing) = (vec![Event::Tick], false);
        loop {
            while let Some(event) = events.pop() {
                if !self.handle(event) {
                    return;
                }
                for (lane, outgoing) in std::mem::take(&mut self.outgoing) {
                    let mut call = Box::pin(send(lane, outgoing));
                    match poll_immediate(&mut call).await {
                        None => calls.push(call),
                        Some(finished) => events.push(self.finish(finished)),
                    }
                }
            }
            if calls.is_empty() {
                link.idle.notify_waiters();
                if self.is_closing() && lock(&link.lanes).by_slot.is_empty() {
                    return;
                }
            }
            if self.has_waiting_jobs && !is_timing {
                is_timing = true;
                overdue.as_mut().reset(Instant::now() + link.config.timeout / QUEUE_SHARE);
            }
            events.push(tokio::select! {
                biased;
                () = &mut tick => {
                    tick.as_mut().reset(Instant::now() + TICK);
                    Event::Tick
                }
                () = &mut overdue, if is_timing => {
                    (is_timing, self.has_waiting_jobs) = (false, false);
                    Event::Overdue
                }
                Some(finished) = calls.next() => {
                    let event = self.finish(finished);
                    // Those just answered get to ask again before the next call leaves. Otherwise both
                    // calls leave and return together, and each side idles in turn.
                    if !calls.is_empty() {
                        tokio::task::yield_now().await;
                    }
                    event
                }
                () = link.has_jobs.notified() => Event::Jobs,
                _ = table.changed() => Event::NewRoutes,
            });
        }
    }

    fn is_closing(&self) -> bool {
        self.is_exiting || self.link.is_closed.load(SeqCst)
    }

    fn finish(&mut self, (slot, journal, result): Finished) -> Event {
        let result = result.as_deref().map_err(|&why| match why {
            // Only the jobs of the one lane for a single server can be split further.
            Unanswered::SeveralSlots if slot != ANY_SLOT => Unanswered::NotRun,
            why => why,
        });
        let mut lanes = lock(&self.link.lanes);
        if lanes.driver == self.number {
            lanes.change(slot, |lane| lane.finish(self.link, &journal, result));
            self.touched.push(slot);
        }
        Event::Jobs
    }

    /// Works out the calls to send. Returns false if another driver has taken over.
    fn handle(&mut self, event: Event) -> bool {
        let (link, overdue, is_tick) = (self.link, event == Event::Overdue, event == Event::Tick);
        if is_tick {
            if lock(&link.seen_keys).take_suspicion() {
                self.routes.check_soon();
            }
            link.renew_holds(|charge| !self.routes.is_down(link.hash_slot(charge)));
        }
        let lanes = &mut *lock(&link.lanes);
        if lanes.driver != self.number {
            return false;
        }
        link.heartbeat.fetch_add(1, Relaxed);
        if link.is_cluster() && lanes.by_slot.contains_key(&ANY_SLOT) {
            let strays = lanes.change(ANY_SLOT, Lane::drain);
            strays.into_iter().for_each(|job| self.dispatch(lanes, job));
        }
        if self.routes.losses.is_pending() {
            self.write_back_what_was_lost(lanes);
        }
        let mut arrived = std::mem::take(&mut self.arrived);
        link.take_jobs(&mut arrived);
        self.has_had_jobs |= !arrived.is_empty();
        for job in arrived.drain(..) {
            self.dispatch(lanes, job);
        }
        self.arrived = arrived;
        if is_tick && Instant::now() >= self.next_sweep {
            self.sweep(lanes);
        }
        if event != Event::Jobs {
            let is_closing = self.is_closing();
            if self.has_had_jobs || lanes.by_slot.values().any(|lane| !lane.is_idle()) {
                self.has_had_jobs = false;
                self.routes.note_use();
            }
            let due = lanes.by_slot.iter().filter(|(_, lane)| is_closing || !lane.is_idle());
            self.touched.extend(due.map(|(&slot, _)| slot));
        }
        self.touched.dedup();
        while let Some(slot) = self.touched.pop() {
            self.plan(lanes, slot, overdue);
        }
        true
    }

    /// These jobs join the backlog, so each key has its own before anything is decided for it.
    #[cold]
    fn write_back_what_was_lost(&mut self, lanes: &mut Lanes) {
        let (link, now) = (self.link, self.link.server_now());
        for Lost { slots, last_intact } in self.routes.losses.take() {
            let is_lost = |key| slots.iter().any(|slots| slots.contains(&hash_slot(key)));
            let jobs =
                lock(&link.seen_keys).restoring(now, now - last_intact.elapsed().into(), is_lost);
            for job in jobs {
                let slot = link.hash_slot(&job.charges[0]);
                lanes.change(slot, |lane| lane.add(job, true));
                self.touched.push(slot);
            }
        }
    }

    fn dispatch(&mut self, lanes: &mut Lanes, mut job: Job) {
        let slot = self.link.hash_slot(&job.charges[0]);
        if job.charges.iter().any(|charge| self.link.hash_slot(charge) != slot) {
            // The server has turned out to be a cluster. An empty reply has the caller split its charges.
            if let Some(reply) = job.reply.take() {
                drop(reply.send(JobReply::default()));
            }
            return;
        }
        let has_room = lanes.records < MAX_BACKLOG.min(job.charges[0].rule().max_keys);
        if !lanes.change(slot, |lane| lane.add(job, has_room)) {
            self.link.health.lost(Loss::BacklogFull, 1);
        }
        self.touched.push(slot);
    }

    /// Takes the calls that a lane has to send, and closes the lane if it is no longer needed.
    fn plan(&mut self, lanes: &mut Lanes, slot: u16, mut overdue: bool) {
        let (is_down, is_closing) = (self.routes.is_down(slot), self.is_closing());
        let is_done = lanes.change(slot, |lane| {
            if is_down {
                lane.fail_waiting_jobs();
            } else {
                while let Some(call) = lane.next_call(self.link, &mut overdue) {
                    self.outgoing.push((slot, call));
                }
            }
            self.has_waiting_jobs |= lane.has_waiting_jobs();
            let is_done = lane.is_idle() && (is_closing || lane.last_call.elapsed() > IDLE);
            if is_done {
                self.outgoing.extend(lane.close().map(|call| (slot, call)));
            }
            is_done
        });
        if is_done {
            lanes.by_slot.remove(&slot);
        }
    }

    fn sweep(&mut self, lanes: &mut Lanes) {
        let now = self.link.server_now();
        for (&slot, lane) in &mut lanes.by_slot {
            lane.backlog.sweep(now);
            if lane.last_call.elapsed() > IDLE {
                self.touched.push(slot);
            }
        }
        lanes.records = lanes.by_slot.values().map(|lane| lane.backlog.len()).sum();
        self.link.health.backlog(lanes.records);
        self.next_sweep = Instant::now() + SWEEP;
    }
}
