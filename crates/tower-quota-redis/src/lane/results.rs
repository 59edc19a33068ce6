//! What a lane does when a call has ended: deliver its answers, send its jobs again, or recall it.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;
use tower_quota_core::Seen;

use super::{Call, Lane, Status};
use crate::answers::{Answered, Answers};
use crate::health::Loss;
use crate::job::{Job, JobReply, Operation};
use crate::keys::Target;
use crate::link::Link;
use crate::lock;
use crate::routes::Unanswered;

/// After Redis has turned down what is owed, it is offered again this much later.
pub(super) const RETRY_PAUSE: Duration = Duration::from_millis(250);
/// Several such pauses, so that a key whose changes keep being turned down never seems to have none.
const FULL_FOR: Duration = Duration::from_secs(5);

impl Lane {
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
                self.back_off();
            }
            return;
        }
        if recalled {
            // The journal stays until it expires, to stop a call that is still on its way.
            self.channels.swap_remove(index);
        }
        let jobs = call.jobs;
        match result {
            // An empty reply says that the call has not run.
            Ok([]) | Err(Unanswered::SeveralSlots) => self.put_back(jobs),
            Err(_) => {
                self.put_back(jobs.into_iter().map(|job| Job { reply: None, ..job }).collect());
                self.back_off();
            }
            Ok(bytes) => self.deliver(link, bytes, jobs, recalled),
        }
    }

    fn back_off(&mut self) {
        self.fail_waiting_jobs();
        self.retry_at = Instant::now() + RETRY_PAUSE;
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
        if !recalled && let Some(now) = answers.server_now {
            link.set_server_now(now);
        }
        let mut is_full = Instant::now() < self.full_until;
        let mut seen_keys = lock(&link.seen_keys);
        seen_keys.prefetch(jobs.iter().flat_map(|job| &job.charges));
        for mut job in jobs {
            let report = |charge: &Target, seen: &Seen| {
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
                    self.retry_at = Instant::now() + RETRY_PAUSE;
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
