//! Reading the script's answers.

use std::sync::atomic::Ordering::Relaxed;

use bytes::Buf;
use tower_quota_core::internal::{Counter, Terms};
use tower_quota_core::{
    Algorithm, End, Micros, Now, Offences, Outcome, Period, Receipt, Seen, Standing, Tally, Verdict,
};

use crate::job::{Job, JobReply, Operation};
use crate::keys::Target;
use crate::protocol::{Code, Field, State};

const BUCKET: usize = State::ALL.len() * size_of::<f64>();
const VERDICT: usize = 1 + Field::ALL.len() * size_of::<f64>();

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

#[expect(
    clippy::large_enum_variant,
    reason = "it is never kept, and a box would cost each request"
)]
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
        } else if let code @ (Code::Again | Code::AgainWithNotes | Code::Done) =
            code(*self.bytes.first()?)?
        {
            self.bytes.advance(1);
            if code == Code::AgainWithNotes {
                for charge in &job.charges {
                    charge.policy.needs_notes.store(true, Relaxed);
                }
            }
            return Some(if code == Code::Done { Answered::Ran(reply) } else { Answered::Again });
        } else {
            reply.outcomes.reserve_exact(job.charges.len());
            for charge in &job.charges {
                let seen =
                    read(self.bytes.split_off(..VERDICT)?, job.operation, charge, &mut reply)?;
                report(charge, &seen);
            }
        }
        Some(Answered::Ran(reply))
    }
}

/// The outcome of one request in a run. Redis sends only the bucket's final state, so the last `left`
/// requests are taken off it, and this one is then charged as it would be in memory.
fn in_run(
    charge: &Target,
    mut bucket: &[u8],
    left: u64,
    report: &mut impl FnMut(&Target, &Seen),
) -> Outcome {
    let state: [_; State::ALL.len()] = numbers(&mut bucket);
    let [units, part, at, expires] =
        [State::Spent, State::Part, State::At, State::Expires].map(|field| state[field as usize]);
    let mut tally = tally(charge, [units.saturating_sub(left * charge.cost), part, at, expires]);
    let terms = Terms::new(charge.rule(), charge, Now::default());
    let mut counter = Counter::new(&terms, &mut tally, Now::default());
    let mut outcome = Outcome::default();
    outcome.receipt = Some(counter.spend(charge.cost));
    outcome.standing = Some(counter.standing(charge.cost));
    if left == 1 {
        report(charge, &Seen { tally, ..Seen::default() });
    }
    outcome
}

fn code(byte: u8) -> Option<Code> {
    Code::ALL.get(usize::from(byte)).copied()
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
        _ => (units.into(), 0),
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
    let code = code(answer.get_u8())?;
    let fields: [_; Field::ALL.len()] = numbers(&mut answer);
    let field = |name: Field| fields[name as usize];
    let (at, expires, mut reset) = (field(Field::At), field(Field::Expires), field(Field::Reset));
    if charge.is_slot() {
        let full = code == Code::Refused && reset >= charge.rule().max_queue;
        let (arrival, rounds) = (Micros(at), reset / charge.limit.count());
        reply.queued = reply.queued.and(Queued { arrival, rounds, full });
        reset = 0;
    }
    if code == Code::NoRoom {
        reply.no_room.push(charge.charge.policy);
    }
    let receipt = match operation {
        Operation::Admit(ticket) if code == Code::Committed => {
            Some(Receipt::new(Micros(at), expires, field(Field::Generation)).with_id(ticket.id))
        }
        // A place that was given back has moved the end of the queue forward.
        Operation::End { receipt, end: End::NeverRan, .. } => {
            (charge.algorithm() == Algorithm::LeakyBucket && expires >= receipt.mark)
                .then_some(receipt)
        }
        _ => None,
    };
    let mut outcome = Outcome::from(match code {
        Code::Admitted | Code::Committed | Code::NoRoom => {
            Verdict::Admitted { delay: Micros(field(Field::Time)) }
        }
        Code::Refused | Code::StartsBlock | Code::AwaitsRefunds => {
            Verdict::Refused { wait: Micros(field(Field::Time)) }
        }
        Code::TooLarge => Verdict::TooLarge,
        Code::Again | Code::AgainWithNotes | Code::Done => return None,
    });
    (outcome.receipt, outcome.starts_block) = (receipt, code == Code::StartsBlock);
    outcome.awaits_refunds = code == Code::AwaitsRefunds;
    outcome.offences = field(Field::Offences) as u16;
    let standing = outcome.standing.insert(Standing::default());
    standing.remaining = field(Field::Remaining);
    standing.used = field(Field::Used);
    standing.previous = field(Field::Previous);
    standing.reset = Micros(reset);
    if charge.limit.period() != Period::Lifetime {
        standing.window = Micros(field(Field::Period)).ceil_seconds() as u32;
    }
    if charge.rule().reports_pending && charge.refundable {
        standing.pending = field(Field::Owned);
    }
    if charge.algorithm() == Algorithm::FixedWindow {
        standing.ends = Micros(expires);
    }
    reply.outcomes.push(outcome);
    Some(Seen {
        tally: tally(charge, [field(Field::Spent), field(Field::Part), at, expires]),
        in_flight: field(Field::InFlight),
        blocked_for: Micros(field(Field::BlockedFor)),
        offences: Offences { count: outcome.offences, until: Micros(field(Field::OffencesUntil)) },
        is_partial: code == Code::NoRoom,
    })
}
