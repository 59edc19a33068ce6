//! The jobs for one cluster slot, or for all of a single server, and the calls that carry them.
//!
//! Jobs are never delayed to fill a batch: one leaves at once if a call is free, and otherwise with
//! whatever has gathered by the time that one is.
//!
//! A call leaves its answers in a journal in Redis. If they are lost on the way back, the lane sends
//! nothing else until it has recalled them, or learnt that the call never ran. So no job runs twice.

mod results;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use crate::backlog::Backlog;
use crate::health::Loss;
use crate::job::{Job, Operation};
use crate::keys;
use crate::link::Link;
use crate::script::Invocation;

/// Two, so that this process packs one call while the server runs the other.
const CALLS_IN_FLIGHT: usize = 2;
/// A call takes up to this many jobs, or half of those that wait if that is more.
const USUAL_JOBS: usize = 32;
/// Bounds how long one call keeps the server from its other clients.
const MAX_CHARGES: usize = 512;
/// How far a call is filled up from the backlog.
const BACKLOG_JOBS: usize = 128;
/// A little less than the script keeps a journal.
const JOURNAL_LIFE: Duration = Duration::from_secs(23 * 3600);

pub(crate) struct Lane {
    jobs: VecDeque<Job>,
    pub(crate) backlog: Backlog,
    channels: Vec<Channel>,
    /// Until then, what Redis has turned down is not offered again.
    retry_at: Instant,
    /// Until then Redis is taken to be full, so that changes may be going back and forth.
    full_until: Instant,
    pub(crate) last_call: Instant,
}

/// A journal, and the one call at a time that uses it.
struct Channel {
    journal: Arc<str>,
    slot: u16,
    /// The number of its latest call.
    number: u64,
    call: Option<Call>,
}

struct Call {
    jobs: Vec<Job>,
    sent: Instant,
    status: Status,
}

#[derive(PartialEq)]
enum Status {
    Sent,
    /// Its answer was lost.
    InDoubt,
    Recalling,
}

/// What to send, and the journal by which its result finds its call again.
pub(crate) struct Outgoing {
    pub(crate) slot: u16,
    pub(crate) journal: Arc<str>,
    pub(crate) invocation: Invocation,
}

impl Default for Lane {
    fn default() -> Self {
        let now = Instant::now();
        Self {
            jobs: VecDeque::new(),
            backlog: Backlog::default(),
            channels: Vec::new(),
            retry_at: now,
            full_until: now,
            last_call: now,
        }
    }
}

impl Lane {
    /// Returns false if the job is lost, because the backlog would need room that it lacks.
    pub(crate) fn add(&mut self, job: Job, has_room: bool) -> bool {
        match job.operation {
            _ if job.is_for_backlog() => return self.backlog.add(job, has_room),
            Operation::Refund { amount, at }
                if self.backlog.cancel(&job.charges[0], amount, at) => {}
            Operation::Refund { .. } if !has_room => return false,
            _ => self.jobs.push_back(job),
        }
        true
    }

    pub(crate) fn calls_in_flight(&self) -> usize {
        self.calls().count()
    }

    fn calls(&self) -> impl Iterator<Item = &Call> {
        self.channels.iter().filter_map(|channel| channel.call.as_ref())
    }

    pub(crate) fn has_waiting_jobs(&self) -> bool {
        self.jobs.back().is_some_and(|job| job.reply.is_some())
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.jobs.is_empty() && self.backlog.len() == 0 && self.calls_in_flight() == 0
    }

    /// How many of the jobs from before `serial` Redis has yet to confirm.
    pub(crate) fn unconfirmed(&self, serial: u64) -> usize {
        let sent = self.calls().flat_map(|call| &call.jobs);
        let jobs = self.jobs.iter().filter(|job| job.is_owed()).chain(sent);
        jobs.filter(|job| job.serial < serial).count() + self.backlog.count_before(serial)
    }

    /// Tells all who wait that Redis cannot be used. Only what is owed stays.
    pub(crate) fn fail_waiting_jobs(&mut self) {
        self.jobs.retain(Job::is_owed);
        self.jobs.iter_mut().for_each(|job| job.reply = None);
    }

    /// For a driver that takes over from one whose answers will not be read.
    pub(crate) fn mark_calls_unconfirmed(&mut self) {
        for call in self.channels.iter_mut().filter_map(|channel| channel.call.as_mut()) {
            call.status = Status::InDoubt;
        }
    }

    /// Takes out all that has not been sent.
    pub(crate) fn drain(&mut self) -> Vec<Job> {
        let mut jobs = Vec::new();
        self.backlog.take_oldest(usize::MAX, &mut jobs);
        jobs.extend(self.jobs.drain(..));
        jobs
    }

    /// The calls that delete the journals of an idle lane.
    pub(crate) fn close(&mut self) -> impl Iterator<Item = Outgoing> {
        self.channels.drain(..).map(|Channel { journal, slot, .. }| Outgoing {
            invocation: Invocation::recall(&journal, None),
            slot,
            journal,
        })
    }

    /// If the jobs are `overdue`, as with a distant server, one call more than usual may leave. That clears the flag.
    pub(crate) fn next_call(&mut self, link: &Link, overdue: &mut bool) -> Option<Outgoing> {
        let now = Instant::now();
        let may_retry = now >= self.retry_at || self.has_waiting_jobs();
        if self.calls().any(|call| call.status != Status::Sent) {
            return if may_retry { self.next_recall(link) } else { None };
        }
        let sends_backlog = now >= self.retry_at;
        let is_due = may_retry && !self.jobs.is_empty() || sends_backlog && self.backlog.len() > 0;
        if !is_due {
            return None;
        }
        if self.calls_in_flight() >= CALLS_IN_FLIGHT && !std::mem::take(overdue) {
            return None;
        }
        let (mut jobs, mut charges, most) = (Vec::new(), 0, USUAL_JOBS.max(self.jobs.len() / 2));
        while jobs.len() < most && charges < MAX_CHARGES {
            let Some(job) = self.jobs.pop_front() else { break };
            if job.is_wanted() {
                // Nothing is decided for a key before Redis has all that is owed on it.
                job.charges.iter().for_each(|charge| self.backlog.take_for(charge, &mut jobs));
                charges += job.charges.len();
                jobs.push(job);
            }
        }
        if sends_backlog {
            self.backlog.take_oldest(BACKLOG_JOBS, &mut jobs);
        }
        let key = jobs.first()?.charges[0].key;
        let free = self.channels.iter().position(|channel| channel.call.is_none());
        let free = free.unwrap_or_else(|| {
            let (journal, slot) = (keys::journal(&link.config.prefix, key), keys::hash_slot(key));
            self.channels.push(Channel { journal: journal.into(), slot, number: 0, call: None });
            self.channels.len() - 1
        });
        let channel = &mut self.channels[free];
        channel.number += 1;
        let invocation = Invocation::of(link, &mut jobs, &channel.journal, channel.number);
        channel.call = Some(Call { jobs, sent: now, status: Status::Sent });
        self.last_call = now;
        Some(Outgoing { slot: channel.slot, journal: Arc::clone(&channel.journal), invocation })
    }

    fn next_recall(&mut self, link: &Link) -> Option<Outgoing> {
        let in_doubt = |channel: &Channel| {
            channel.call.as_ref().is_some_and(|call| call.status == Status::InDoubt)
        };
        let index = self.channels.iter().position(in_doubt)?;
        let Channel { journal, slot, number, call: Some(call) } = &mut self.channels[index] else {
            return None;
        };
        if call.sent.elapsed() > JOURNAL_LIFE {
            link.health.lost(Loss::Unconfirmed, call.jobs.len());
            self.channels.swap_remove(index);
            return self.next_call(link, &mut false);
        }
        call.status = Status::Recalling;
        let invocation = Invocation::recall(journal, Some(*number));
        Some(Outgoing { slot: *slot, journal: Arc::clone(journal), invocation })
    }
}

#[cfg(test)]
pub(crate) mod tests;
