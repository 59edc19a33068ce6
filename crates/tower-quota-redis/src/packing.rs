//! The input of the main script: MessagePack, which Lua reads in one call.

use std::collections::HashMap;
use std::sync::atomic::Ordering::Relaxed;

use tower_quota_core::{Algorithm, End, Micros, Receipt};

use crate::job::{Job, Operation, Scope};
use crate::keys::{Name, StateId, Target};
use crate::link::Link;
use crate::protocol::{Detail, Kind, Op, Part, Term};

/// An end that has waited longer than this is dated, so that it counts in its own window.
const LATE: Micros = Micros(100_000);

/// The coarsest part of a unit in which a bucket's level is always whole: the greatest common divisor of
/// the limit's count and its period.
fn grain(charge: &Target) -> u64 {
    let (mut a, mut b) = (charge.limit.count(), charge.limit.period().length().0);
    while b > 0 {
        (a, b) = (b, a % b);
    }
    a
}

/// Whether the script's short path can admit this charge.
fn is_plain(charge: &Target) -> bool {
    let (rule, limit) = (charge.rule(), &charge.limit);
    let fits = |grain: u64| {
        u128::from(limit.burst()) * u128::from(charge.limit.period().length().0 / grain) < 1 << 51
    };
    charge.algorithm() == Algorithm::TokenBucket
        && !(rule.shadow || rule.leases || charge.refundable)
        && rule.block_for.max(charge.ended_grant.at).max(charge.open_grant.at) == Micros::ZERO
        && (1..=limit.burst()).contains(&charge.cost)
        && (fits(1) || fits(grain(charge)))
}

fn has_terms_of(a: &Target, b: &Target) -> bool {
    std::ptr::eq(a.rule(), b.rule())
        && (a.limit, a.cost, a.refundable, a.limits_vary, a.billing_date())
            == (b.limit, b.cost, b.refundable, b.limits_vary, b.billing_date())
        && (a.ended_grant, a.open_grant) == (b.ended_grant, b.open_grant)
}

/// A MessagePack array under construction.
#[derive(Default)]
pub(crate) struct Array {
    items: Vec<u8>,
    len: u32,
}

impl Array {
    fn push(&mut self, number: u64) {
        self.len += 1;
        // Writing to memory cannot fail.
        let _ = rmp::encode::write_uint(&mut self.items, number.min(Micros::NEVER.0));
    }

    /// As a string, since the Lua in Redis reads no other kind of bytes.
    fn push_bytes(&mut self, bytes: &[u8]) {
        self.len += 1;
        let _ = rmp::encode::write_str_len(&mut self.items, bytes.len() as u32);
        self.items.extend_from_slice(bytes);
    }

    fn push_array(&mut self, array: &Self) {
        self.len += 1;
        array.write(&mut self.items);
    }

    fn write(&self, bytes: &mut Vec<u8>) {
        let _ = rmp::encode::write_array_len(bytes, self.len);
        bytes.extend_from_slice(&self.items);
    }

    pub(crate) fn packed(&self) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(5 + self.items.len());
        self.write(&mut bytes);
        bytes
    }
}

/// One call of the script, under construction.
#[derive(Default)]
pub(crate) struct Call<'a> {
    /// The server's time, as far as it is known.
    now: Micros,
    pub(crate) operations: Array,
    pub(crate) terms: Array,
    /// A charge for each of `terms`.
    charges_with_terms: Vec<&'a Target>,
    /// Values come first in `KEYS`, then sorted sets.
    pub(crate) values: Vec<Name>,
    pub(crate) sets: Vec<Name>,
    /// The whole call has one time, so only the notes tell the script that a charge came after a reset.
    has_reset: bool,
    /// The places of each state and of its notes in `values`, counted from 1; or 0.
    places: HashMap<StateId, [u64; 2]>,
}

impl<'a> Call<'a> {
    /// The call for `jobs`, and for each whether it [starts a run](Job::starts_run).
    pub(crate) fn of(link: &Link, jobs: &'a [Job]) -> (Self, Vec<bool>) {
        let mut call = Self {
            now: link.server_now(),
            values: Vec::with_capacity(jobs.len()),
            places: HashMap::with_capacity(jobs.len()),
            ..Self::default()
        };
        let mut runs = Vec::with_capacity(jobs.len());
        let admits = |job: &Job| matches!(job.operation, Operation::Admit(_));
        while let Some(rest @ [job, ..]) = jobs.get(runs.len()..) {
            // A run of equal plain admissions is one operation, which is what makes a hot key cheap.
            if admits(job) && job.charges.iter().all(is_plain) {
                let is_same = |(a, b): (&Target, &Target)| a.key == b.key && has_terms_of(a, b);
                let equal = |other: &&Job| {
                    let same = other.charges.iter().zip(&job.charges).all(is_same);
                    admits(other) && other.charges.len() == job.charges.len() && same
                };
                let times = rest.iter().take_while(equal).count();
                call.push_charges(&link.config.prefix, Op::Plain, &job.charges);
                call.operations.push(times as u64);
                runs.extend((0..times).map(|place| place == 0));
            } else {
                call.push(link, job.operation, &job.charges);
                runs.push(false);
            }
        }
        (call, runs)
    }

    fn push(&mut self, link: &Link, operation: Operation, charges: &'a [Target]) {
        let (code, Details { id, receipt, amount, happened }) = encode(operation, link);
        self.push_charges(&link.config.prefix, code, charges);
        for detail in Detail::ALL {
            match detail {
                // Big-endian, so that waiters of one microsecond sort by their ids.
                Detail::Id => self.operations.push_bytes(&id.to_be_bytes()),
                Detail::Time => self.operations.push(receipt.at.0),
                Detail::Mark => self.operations.push(receipt.mark),
                Detail::Generation => self.operations.push(receipt.generation),
                Detail::Amount => self.operations.push(amount),
                Detail::Happened => self.operations.push(happened.0),
            }
        }
    }

    fn push_charges(&mut self, prefix: &str, code: Op, charges: &'a [Target]) {
        self.has_reset |= code == Op::Reset;
        self.operations.push(code.into());
        self.operations.push(charges.len() as u64);
        for charge in charges {
            let places = self.places.entry(charge.id()).or_default();
            let mut place = |which: usize, suffix| {
                if places[which] == 0 {
                    self.values.push(charge.name(prefix, suffix));
                    places[which] = self.values.len() as u64;
                }
                places[which]
            };
            let has_notes = !charge.is_slot()
                && (charge.refundable
                    || charge.limits_vary
                    || charge.policy.needs_notes.load(Relaxed)
                    || charge.rule().expects_refunds
                    || charge.rule().grows_blocks()
                    || code > Op::Peek
                    || self.has_reset);
            let (value, notes) = (place(0, ""), if has_notes { place(1, ":notes") } else { 0 });
            for part in Part::ALL {
                let number = match part {
                    Part::Terms => self.terms_of(charge),
                    Part::Value => value,
                    Part::Sets => self.sets.len() as u64 + 1,
                    Part::Notes => notes,
                };
                self.operations.push(number);
            }
            self.sets.extend(shape(charge).1.iter().map(|suffix| charge.name(prefix, suffix)));
        }
    }

    /// The place of the charge's terms, counted from 1.
    fn terms_of(&mut self, charge: &'a Target) -> u64 {
        if let Some(index) =
            self.charges_with_terms.iter().position(|known| has_terms_of(known, charge))
        {
            return index as u64 + 1;
        }
        let (rule, limit, (kind, sets)) = (charge.rule(), &charge.limit, shape(charge));
        let (period, grain, mut terms) =
            (charge.limit.period().length().0, grain(charge), Array::default());
        let is_dated =
            charge.algorithm() == Algorithm::FixedWindow && limit.period().needs_calendar();
        let window = is_dated.then(|| rule.window(charge, self.now));
        for term in Term::ALL {
            let number = match term {
                Term::Kind => kind.into(),
                Term::Shadow => rule.shadow.into(),
                Term::Refundable => charge.refundable.into(),
                Term::Queues => sets.contains(&":queue").into(),
                Term::Count => limit.count(),
                Term::Capacity => rule.capacity(limit),
                Term::AtOnce => rule.at_once(limit),
                Term::Period => period,
                Term::Cost => charge.cost,
                Term::BlockFor => rule.block_for.0,
                Term::LaterBlocks if rule.grows_blocks() => {
                    let mut blocks = Array::default();
                    rule.later_blocks.iter().for_each(|block| blocks.push(block.0));
                    terms.push_array(&blocks);
                    continue;
                }
                Term::LaterBlocks => 0,
                Term::ForgetAfter => rule.forget_after.0,
                Term::Grain => grain,
                Term::GrainsInUnit => period / grain,
                Term::Drain => limit.count() / grain,
                Term::ExpectsRefunds => rule.expects_refunds_for(charge).into(),
                Term::LimitsVary => {
                    (charge.limits_vary && matches!(kind, Kind::Bucket | Kind::Leaky)).into()
                }
                Term::MaxQueue => rule.max_queue,
                Term::Leases => rule.leases.into(),
                Term::KeepsPrevious => (rule.keeps_previous && kind == Kind::Fixed).into(),
                Term::TracksPending => charge.tracks_pending().into(),
                Term::Linger => rule.linger(limit).0,
                Term::Sliver => limit.period().sliver().0,
                Term::WindowStart => window.map_or(0, |window| window.start.0),
                Term::WindowEnd => window.map_or(0, |window| window.end.0),
                Term::NextWindowEnd => window.map_or(0, |window| window.next_end.0),
                Term::EndedGrant => charge.ended_grant.at.0,
                Term::CapacityAfterEndedGrant => charge.ended_grant.capacity,
                Term::OpenGrant => charge.open_grant.at.0,
                Term::CapacityAfterOpenGrant => charge.open_grant.capacity,
                Term::Siblings => break,
            };
            terms.push(number);
        }
        if is_dated {
            charge.policy.siblings.iter().for_each(|&sibling| terms.push(sibling.into()));
        }
        self.terms.push_array(&terms);
        self.charges_with_terms.push(charge);
        self.charges_with_terms.len() as u64
    }
}

/// The values of an operation's [`Detail`]s.
#[derive(Default)]
struct Details {
    id: u64,
    /// Holds `Time`, `Mark` and `Generation`.
    receipt: Receipt,
    amount: u64,
    happened: Micros,
}

fn encode(operation: Operation, link: &Link) -> (Op, Details) {
    let none = Details::default();
    let dated = |time| Details { receipt: Receipt::new(time, 0, 0), ..Details::default() };
    let reset = |scope| if scope == Scope::Block { Op::Unblock } else { Op::Reset };
    match operation {
        Operation::Admit(ticket) => (Op::Admit, Details { id: ticket.id, ..dated(ticket.arrival) }),
        Operation::Peek => (Op::Peek, none),
        Operation::End { receipt, end: End::Price(amount), at } => {
            let happened = if at + LATE < link.server_now() { at } else { Micros::ZERO };
            (Op::Settle, Details { receipt, amount, happened, ..none })
        }
        Operation::End { receipt, end: End::NeverRan, .. } => {
            (Op::Cancel, Details { receipt, ..none })
        }
        Operation::Spend { amount, at } => (Op::Spend, Details { amount, happened: at, ..none }),
        Operation::Refund { amount, at } => (Op::Refund, Details { amount, happened: at, ..none }),
        Operation::Block { until, at } => (Op::Block, Details { happened: until, ..dated(at) }),
        Operation::Excuse { until } => (Op::Excuse, Details { happened: until, ..none }),
        Operation::Offences { offences, at } => {
            let (amount, happened) = (offences.count.into(), offences.until);
            (Op::Offences, Details { amount, happened, ..dated(at) })
        }
        Operation::Restore(state) => {
            let (id, receipt) =
                (state.intact_until.0, Receipt::new(state.at, state.expires.0, state.part));
            (Op::Restore, Details { id, receipt, amount: state.spent, happened: state.blocked })
        }
        Operation::Reset { scope, remembered_until } => {
            (reset(scope), Details { happened: remembered_until, ..none })
        }
        Operation::ResetAgain { scope, at, remembered_until } => {
            (reset(scope), Details { happened: remembered_until, ..dated(at) })
        }
        Operation::Release(id) => (Op::Release, Details { id, ..none }),
        Operation::Renew(id) => (Op::Renew, Details { id, ..none }),
    }
}

/// The algorithm in the script, and the sorted sets that it keeps.
fn shape(charge: &Target) -> (Kind, &'static [&'static str]) {
    let rule = charge.rule();
    match charge.algorithm() {
        Algorithm::TokenBucket => (Kind::Bucket, &[]),
        Algorithm::LeakyBucket => (Kind::Leaky, &[]),
        Algorithm::FixedWindow => (Kind::Fixed, &[]),
        Algorithm::SlidingWindow => (Kind::Sliding, &[]),
        Algorithm::SlidingLog if rule.block_for > Micros::ZERO => {
            (Kind::Log, &[":log", ":settled"])
        }
        Algorithm::SlidingLog => (Kind::Log, &[":log"]),
        Algorithm::Concurrency if rule.max_wait > Micros::ZERO => {
            (Kind::Slots, &[":slots", ":queue", ":waiting"])
        }
        Algorithm::Concurrency | Algorithm::Adaptive => (Kind::Slots, &[":slots"]),
        other => unreachable!("core has this crate's version, but the script lacks {other}"),
    }
}
