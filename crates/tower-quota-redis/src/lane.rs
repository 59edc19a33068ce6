//! The jobs for one cluster slot, or for all of a single server, and the calls that carry them.
//!
//! Jobs are never delayed to fill a batch: one leaves at once if a call is free, and otherwise with
//! whatever has gathered by the time that one is.
//!
//! A call leaves its answers in a journal in Redis. If they are lost on the way back, the lane sends
//! nothing else until it has recalled them, or learnt that the call never ran. So no job runs twice.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;
use tower_quota_core::Seen;

use crate::answers::{Answered, Answers};
use crate::backlog::Backlog;
use crate::health::Loss;
use crate::job::{Job, JobReply, Operation};
use crate::keys;
use crate::link::Link;
use crate::lock;
use crate::routes::Unanswered;
use crate::script::Invocation;

/// Two, so that this process packs one call while the server runs the other.
const CALLS_IN_FLIGHT: usize = 2;
const USUAL_JOBS: usize = 32;
/// Bounds how long one call keeps the server from its other clients.
const MAX_CHARGES: usize = 512;
/// How far a call is filled up from the backlog.
const BACKLOG_JOBS: usize = 128;
/// After Redis has turned down what is owed, it is offered again this much later.
const REST: Duration = Duration::from_millis(250);
/// Several rests, so that a key whose changes keep being turned down never seems to have none.
const FULL_FOR: Duration = Duration::from_secs(5);
/// A little less than the script keeps a journal.
const JOURNAL_LIFE: Duration = Duration::from_secs(23 * 3600);

pub(crate) struct Lane {
    jobs: VecDeque<Job>,
    pub(crate) backlog: Backlog,
    channels: Vec<Channel>,
    rest_until: Instant,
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
            rest_until: now,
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

    /// A distant server gets one call more than usual whenever the jobs are `overdue`.
    pub(crate) fn next_call(&mut self, link: &Link, overdue: &mut bool) -> Option<Outgoing> {
        let now = Instant::now();
        let rested = now >= self.rest_until || self.has_waiting_jobs();
        if self.calls().any(|call| call.status != Status::Sent) {
            return if rested { self.next_recall(link) } else { None };
        }
        let is_due =
            rested && !self.jobs.is_empty() || now >= self.rest_until && self.backlog.len() > 0;
        if !is_due || self.calls_in_flight() >= CALLS_IN_FLIGHT && !std::mem::take(overdue) {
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
        if now >= self.rest_until {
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
        (channel.call, self.last_call) =
            (Some(Call { jobs, sent: now, status: Status::Sent }), now);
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

    /// Takes in what became of the call, or the recall, that used `journal`.
    pub(crate) fn finish(
        &mut self,
        link: &Arc<Link>,
        journal: &Arc<str>,
        result: Result<&[u8], Unanswered>,
    ) {
        let Some(index) =
            self.channels.iter().position(|channel| Arc::ptr_eq(&channel.journal, journal))
        else {
            return;
        };
        let Some(mut call) = self.channels[index].call.take() else { return };
        let recalled = call.status != Status::Sent;
        if result.is_err_and(|why| recalled || why == Unanswered::MayHaveRun) {
            call.jobs.iter_mut().for_each(|job| job.reply = None);
            self.channels[index].call = Some(Call { status: Status::InDoubt, ..call });
            if recalled {
                self.rest();
            }
            return;
        }
        if recalled {
            // The journal stays until it expires, to stop a call that is still on its way.
            self.channels.swap_remove(index);
        }
        let jobs = call.jobs;
        match result {
            Ok([]) | Err(Unanswered::SeveralSlots) => self.put_back(jobs),
            Err(_) => {
                self.put_back(jobs.into_iter().map(|job| Job { reply: None, ..job }).collect());
                self.rest();
            }
            Ok(bytes) => self.deliver(link, bytes, jobs, recalled),
        }
    }

    fn rest(&mut self) {
        self.fail_waiting_jobs();
        self.rest_until = Instant::now() + REST;
    }

    /// Puts jobs that did not run back at the front. Renewals are dropped, since one that is sent again
    /// could arrive after its release.
    fn put_back(&mut self, jobs: Vec<Job>) {
        for job in jobs.into_iter().rev() {
            match job.operation {
                Operation::Renew(_) => {}
                _ if job.is_for_backlog() => _ = self.backlog.add(job, true),
                _ if job.is_owed() || job.reply.is_some() => self.jobs.push_front(job),
                _ => {}
            }
        }
    }

    /// Answers that were `recalled` are old, so they say nothing of where a key stands now.
    fn deliver(&mut self, link: &Arc<Link>, bytes: &[u8], jobs: Vec<Job>, recalled: bool) {
        let (mut answers, mut again) = (Answers::new(bytes), Vec::new());
        if let (Some(now), false) = (answers.server_now, recalled) {
            link.set_server_now(now);
        }
        let (mut is_full, mut seen_keys) =
            (Instant::now() < self.full_until, lock(&link.seen_keys));
        for mut job in jobs {
            let report = |charge: &keys::Target, seen: &Seen| {
                let is_partial = seen.is_partial || is_full || self.backlog.contains(charge);
                if !recalled {
                    let seen = Seen { is_partial, ..*seen };
                    charge.rule().report(charge, &seen);
                    seen_keys.note(charge, &seen);
                }
            };
            let is_change = job.is_owed();
            let answered = answers.next(&job, report);
            if matches!(&answered, Some(Answered::Ran(reply)) if !reply.no_room.is_empty()) {
                link.health.warn_out_of_memory();
                (is_full, self.full_until) = (true, Instant::now() + FULL_FOR);
            }
            match answered {
                None => link.health.lost(Loss::Unconfirmed, 1),
                Some(Answered::Again) if job.reply.is_some() => self.jobs.push_back(job),
                Some(Answered::Again) => self.put_back(vec![job]),
                Some(Answered::Ran(reply)) if is_change && !reply.no_room.is_empty() => {
                    self.rest_until = Instant::now() + REST;
                    self.backlog.add(job, true);
                }
                Some(Answered::Ran(mut reply)) => {
                    let sender = job.reply.take();
                    if let Operation::Admit(_) = job.operation {
                        reply.admission = Some((Arc::clone(link), job));
                    }
                    let unread: Option<JobReply> = match sender {
                        Some(sender) => sender.send(reply).err(),
                        None => Some(reply),
                    };
                    again.extend(unread.into_iter().flat_map(|mut reply| reply.undo(recalled)));
                }
            }
        }
        drop(seen_keys);
        // The last charge is taken back first, as a leaky bucket needs.
        again.reverse();
        self.put_back(again);
    }
}

#[cfg(test)]
pub(crate) mod tests;
