//! Reading the script's answers.

use std::sync::atomic::Ordering::Relaxed;

use bytes::Buf;
use tower_quota_core::{
    Algorithm, End, Meter, Micros, Now, Outcome, Receipt, Seen, Standing, Tally, Terms, Verdict,
};

use crate::job::{Job, JobReply, Operation};
use crate::keys::Target;

const AGAIN: u8 = 0;
const ADMITTED: u8 = 1;
const COMMITTED: u8 = 2;
const REFUSED: u8 = 3;
const TOO_LARGE: u8 = 4;
const NO_ROOM: u8 = 5;
const STARTS_BLOCK: u8 = 6;
const DONE: u8 = 7;
const AGAIN_WITH_NOTES: u8 = 8;
const BUCKET: usize = 5 * 8;

/// What a refused slot learns about its wait.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Queued {
    pub(crate) arrival: Micros,
    /// How many times over every slot has to turn before this request's turn.
    pub(crate) rounds: u64,
    /// A queue had no room for it.
    pub(crate) full: bool,
}

impl Queued {
    pub(crate) fn and(self, other: Self) -> Self {
        let (arrival, rounds) = (self.arrival.max(other.arrival), self.rounds.max(other.rounds));
        Self { arrival, rounds, full: self.full || other.full }
    }
}

pub(crate) enum Answered {
    Ran(JobReply),
    /// The job has not run: the call had no time left for it, or lacked its notes.
    Again,
}

/// The answers of one call, in the order of its jobs.
pub(crate) struct Answers<'a> {
    pub(crate) server_now: Option<Micros>,
    bytes: &'a [u8],
    /// How many more requests of a run of equal admissions have fitted, and its buckets after all.
    run: (u64, &'a [u8]),
}

impl<'a> Answers<'a> {
    pub(crate) fn new(bytes: &'a [u8]) -> Self {
        // The call's number comes first.
        let mut bytes =
            bytes.get(8..).and_then(|bytes| bytes.strip_prefix(b"D")).unwrap_or_default();
        Self {
            server_now: bytes.try_get_f64_le().ok().map(|now| Micros(now as u64)),
            bytes,
            run: (0, &[]),
        }
    }

    /// `None` if the answer is missing, or is not what the script sends. `report` is told where each
    /// key stands.
    pub(crate) fn next(
        &mut self,
        job: &Job,
        mut report: impl FnMut(&Target, &Seen),
    ) -> Option<Answered> {
        if job.starts_run {
            let admitted = self.bytes.try_get_u16_le().ok()?.into();
            let length = if admitted > 0 { job.charges.len() * BUCKET } else { 0 };
            self.run = (admitted, self.bytes.split_off(..length)?);
        }
        let mut reply = JobReply::default();
        if self.run.0 > 0 {
            let buckets = job.charges.iter().zip(self.run.1.chunks_exact(BUCKET));
            reply.outcomes = buckets
                .map(|(charge, bucket)| in_run(charge, bucket, self.run.0, &mut report))
                .collect();
            self.run.0 -= 1;
        } else if matches!(*self.bytes.first()?, AGAIN | AGAIN_WITH_NOTES | DONE) {
            let code = self.bytes.get_u8();
            for charge in job.charges.iter().filter(|_| code == AGAIN_WITH_NOTES) {
                charge.policy.needs_notes.store(true, Relaxed);
            }
            return Some(if code == DONE { Answered::Ran(reply) } else { Answered::Again });
        } else {
            for charge in &job.charges {
                let seen =
                    read(self.bytes.split_off(..1 + 14 * 8)?, job.operation, charge, &mut reply)?;
                report(charge, &seen);
            }
        }
        Some(Answered::Ran(reply))
    }
}

/// The bucket is wound back over the `left` last requests, and the first of them is then charged
/// as it would be in memory.
fn in_run(
    charge: &Target,
    mut bucket: &[u8],
    left: u64,
    report: &mut impl FnMut(&Target, &Seen),
) -> Outcome {
    let [units, part, at, expires] = numbers(&mut bucket);
    let mut tally = tally(charge, [units.saturating_sub(left * charge.cost), part, at, expires]);
    let terms = Terms::new(charge.rule(), charge, Now::default());
    let mut meter = Meter::new(&terms, &mut tally, Now::default());
    let (receipt, standing) = (Some(meter.spend(charge.cost)), Some(meter.standing(charge.cost)));
    if left == 1 {
        report(charge, &Seen { tally, ..Seen::default() });
    }
    Outcome { standing, receipt, ..Outcome::default() }
}

fn numbers<const N: usize>(doubles: &mut &[u8]) -> [u64; N] {
    std::array::from_fn(|_| doubles.get_f64_le() as u64)
}

fn tally(charge: &Target, [units, part, at, expires]: [u64; 4]) -> Tally {
    let (spent, previous) = match charge.algorithm() {
        Algorithm::TokenBucket | Algorithm::LeakyBucket => {
            (u128::from(units) * u128::from(charge.limit.period().length().0) + u128::from(part), 0)
        }
        Algorithm::FixedWindow | Algorithm::SlidingWindow => (units.into(), part),
        Algorithm::SlidingLog | Algorithm::Concurrency | Algorithm::Adaptive => (units.into(), 0),
    };
    Tally { spent, previous, at: Micros(at), expires: Micros(expires) }
}

/// Adds one charge's answer to `reply`.
fn read(
    mut answer: &[u8],
    operation: Operation,
    charge: &Target,
    reply: &mut JobReply,
) -> Option<Seen> {
    let code = answer.get_u8();
    let [time, remaining, mut reset, period] = numbers(&mut answer);
    let [at, expires, generation, units, part] = numbers(&mut answer);
    let [in_flight, blocked_for, used, previous, owned] = numbers(&mut answer);
    if charge.is_slot() {
        let full = code == REFUSED && reset >= charge.rule().max_queue;
        let (arrival, rounds) = (Micros(at), reset / charge.limit.count());
        reply.queued = reply.queued.and(Queued { arrival, rounds, full });
        reset = 0;
    }
    reply.no_room.extend((code == NO_ROOM).then_some(charge.charge.policy));
    let receipt = match operation {
        Operation::Admit(ticket) if code == COMMITTED => {
            Some(Receipt::new(Micros(at), expires, generation).with_id(ticket.id))
        }
        // A place that was given back has moved the end of the queue forward.
        Operation::End { receipt, end: End::NeverRan, .. } => {
            (charge.algorithm() == Algorithm::LeakyBucket && expires >= receipt.mark)
                .then_some(receipt)
        }
        _ => None,
    };
    reply.outcomes.push(Outcome {
        verdict: match code {
            ADMITTED | COMMITTED | NO_ROOM => Verdict::Admitted { delay: Micros(time) },
            REFUSED | STARTS_BLOCK => Verdict::Refused { wait: Micros(time) },
            TOO_LARGE => Verdict::TooLarge,
            _ => return None,
        },
        standing: Some(Standing {
            remaining,
            used,
            pending: if charge.rule().reports_pending && charge.refundable { owned } else { 0 },
            previous,
            reset: Micros(reset),
            window: Micros(period).ceil_seconds() as u32,
            ends: Micros(if charge.algorithm() == Algorithm::FixedWindow { expires } else { 0 }),
        }),
        starts_block: code == STARTS_BLOCK,
        receipt,
    });
    Some(Seen {
        tally: tally(charge, [units, part, at, expires]),
        in_flight,
        blocked_for: Micros(blocked_for),
        is_partial: code == NO_ROOM,
    })
}
