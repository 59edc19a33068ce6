//! One operation on its way to Redis, and its reply on the way back.

use std::sync::Arc;

use tokio::sync::oneshot;
use tower_quota_core::{Algorithm, End, Micros, Offences, Outcome, Receipt};

use crate::answers::Queued;
use crate::keys::Target;
use crate::link::Link;
use crate::remembered::Remembered;

/// A request's name in slots and queues, and when it first asked.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Ticket {
    pub(crate) id: u64,
    pub(crate) arrival: Micros,
}

/// What a reset forgets of a key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Scope {
    Everything,
    /// The block and the offences, as `unblock` does.
    Block,
}

/// Every time here is on the server's clock.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Operation {
    Admit(Ticket),
    Peek,
    End {
        receipt: Receipt,
        end: End,
        at: Micros,
    },
    /// For a bucket, `at` is when the amount began to refill.
    Spend {
        amount: u64,
        at: Micros,
    },
    Refund {
        amount: u64,
        at: Micros,
    },
    /// It began `at` that time.
    Block {
        until: Micros,
        at: Micros,
    },
    Excuse {
        until: Micros,
    },
    /// The key was known to have them `at` that time.
    Offences {
        offences: Offences,
        at: Micros,
    },
    Restore(Remembered),
    Reset {
        scope: Scope,
        /// Until then an instance may remember what it forgets.
        remembered_until: Micros,
    },
    /// Redis may have lost the reset that was made `at` that time.
    ResetAgain {
        scope: Scope,
        at: Micros,
        remembered_until: Micros,
    },
    Release(u64),
    Renew(u64),
}

pub(crate) struct Job {
    pub(crate) operation: Operation,
    /// They share a cluster slot. Only an admission has more than one.
    pub(crate) charges: Vec<Target>,
    /// Rises from job to job, so that a flush can tell what came before it.
    pub(crate) serial: u64,
    /// Dropped unanswered if Redis cannot be used.
    pub(crate) reply: Option<oneshot::Sender<JobReply>>,
    /// In its call, it is the first of a run of equal admissions, which the script takes as one operation.
    pub(crate) starts_run: bool,
}

impl Job {
    pub(crate) fn new(operation: Operation, charges: Vec<Target>, serial: u64) -> Self {
        Self { operation, charges, serial, reply: None, starts_run: false }
    }

    /// Whether it has to reach Redis however long that takes.
    pub(crate) fn is_owed(&self) -> bool {
        use Operation::{End, Refund, Release};
        self.is_for_backlog() || matches!(self.operation, End { .. } | Refund { .. } | Release(_))
    }

    /// Whether it waits in the [backlog](crate::backlog), where it can be merged with others.
    pub(crate) fn is_for_backlog(&self) -> bool {
        use Operation::{Block, Excuse, Offences, ResetAgain, Restore, Spend};
        matches!(
            self.operation,
            Spend { .. }
                | Block { .. }
                | Excuse { .. }
                | Offences { .. }
                | Restore(_)
                | ResetAgain { .. }
        )
    }

    /// Whether it is still worth sending.
    pub(crate) fn is_wanted(&self) -> bool {
        let is_question = matches!(self.operation, Operation::Admit(_) | Operation::Peek);
        !is_question || self.reply.as_ref().is_some_and(|reply| !reply.is_closed())
    }
}

#[derive(Default)]
pub(crate) struct JobReply {
    /// Empty if the charges turn out to be in several slots of a cluster, and have to be sent apart.
    pub(crate) outcomes: Vec<Outcome>,
    pub(crate) queued: Queued,
    /// The policies for whose keys a full Redis has no room.
    pub(crate) no_room: Vec<usize>,
    /// The admission that this answers, until its caller [takes](JobReply::take) the outcomes.
    pub(crate) admission: Option<(Arc<Link>, Job)>,
}

impl JobReply {
    pub(crate) fn take(&mut self) -> Vec<Outcome> {
        self.admission = None;
        std::mem::take(&mut self.outcomes)
    }

    /// The jobs that take back an admission whose caller has gone. If it `was_lost`, the caller has
    /// been decided in its own process instead.
    pub(crate) fn undo(&mut self, was_lost: bool) -> Vec<Job> {
        let Some((link, Job { operation: Operation::Admit(ticket), charges, serial, .. })) =
            self.admission.take()
        else {
            return Vec::new();
        };
        let undo = |(charge, outcome): (Target, &Outcome)| {
            let operation = match charge.is_slot() {
                true => Operation::Release(ticket.id),
                // That decision takes this one's place in the queue, wherever it is.
                false if was_lost && charge.algorithm() == Algorithm::LeakyBucket => {
                    Operation::Refund { amount: charge.cost, at: outcome.receipt?.at }
                }
                false => Operation::End {
                    receipt: outcome.receipt?,
                    end: End::NeverRan,
                    at: link.server_now(),
                },
            };
            Some(Job::new(operation, vec![charge], serial))
        };
        charges.into_iter().zip(&self.outcomes).filter_map(undo).collect()
    }
}

impl Drop for JobReply {
    fn drop(&mut self) {
        if let Some(link) = self.admission.as_ref().map(|(link, _)| Arc::clone(link)) {
            self.undo(false).into_iter().for_each(|job| link.submit(job));
        }
    }
}
