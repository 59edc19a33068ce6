//! The input of the main script: MessagePack, which Lua reads in one call.

use std::collections::HashMap;
use std::sync::atomic::Ordering::Relaxed;

use tower_quota_core::{Algorithm, End, Micros, Receipt};

use crate::job::{Job, Operation};
use crate::keys::{Name, StateId, Target};
use crate::link::Link;

/// An end that has waited longer than this is dated, so that it counts in its own window.
const LATE: Micros = Micros(100_000);

// The operations, as `batch.lua` and `operations.lua` number them.
const PLAIN: u64 = 0;
const ADMIT: u64 = 1;
const PEEK: u64 = 2;
const SETTLE: u64 = 3;
const CANCEL: u64 = 4;
const SPEND: u64 = 5;
const BLOCK: u64 = 6;
const REFUND: u64 = 7;
const RESET: u64 = 8;
const RELEASE: u64 = 9;
const RENEW: u64 = 10;

/// The coarsest part of a unit in which a bucket's level is always whole.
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
        && (a.limit, a.cost, a.refundable, a.limits_vary, a.billing_day)
            == (b.limit, b.cost, b.refundable, b.limits_vary, b.billing_day)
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
        let _ = rmp::encode::write_uint(&mut self.items, number.min(1 << 52));
    }

    fn push_packed(&mut self, packed: &[u8]) {
        self.len += 1;
        self.items.extend_from_slice(packed);
    }

    pub(crate) fn packed(&self) -> Vec<u8> {
        [&[0xdd][..], &self.len.to_be_bytes(), &self.items].concat()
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
    known: HashMap<(StateId, &'static str), u64>,
}

impl<'a> Call<'a> {
    /// The call for `jobs`, and for each whether it [starts a run](Job::starts_run).
    pub(crate) fn of(link: &Link, jobs: &'a [Job]) -> (Self, Vec<bool>) {
        let (mut call, mut runs) = (Self { now: link.server_now(), ..Self::default() }, Vec::new());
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
                call.push_charges(&link.config.prefix, PLAIN, &job.charges);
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
        let (none, now) = (Receipt::default(), Micros::ZERO);
        let (code, id, receipt, amount, happened) = match operation {
            Operation::Admit(ticket) => {
                (ADMIT, ticket.id, Receipt::new(ticket.arrival, 0, 0), 0, now)
            }
            Operation::Peek => (PEEK, 0, none, 0, now),
            Operation::End { receipt, end: End::Price(price), at } => {
                (SETTLE, 0, receipt, price, if at + LATE < link.server_now() { at } else { now })
            }
            Operation::End { receipt, end: End::NeverRan, .. } => (CANCEL, 0, receipt, 0, now),
            Operation::Spend { amount, at } => (SPEND, 0, none, amount, at),
            Operation::Block { until } => (BLOCK, 0, none, 0, until),
            Operation::Refund { amount, at } => (REFUND, 0, none, amount, at),
            Operation::Reset => (RESET, 0, none, 0, now),
            Operation::Release(id) => (RELEASE, id, none, 0, now),
            Operation::Renew(id) => (RENEW, id, none, 0, now),
        };
        self.push_charges(&link.config.prefix, code, charges);
        // A string of 8 bytes, big-endian so that waiters of one microsecond sort by their ids.
        self.operations.push_packed(&[&[0xa8][..], &id.to_be_bytes()].concat());
        for number in [receipt.at.0, receipt.mark, receipt.generation, amount, happened.0] {
            self.operations.push(number);
        }
    }

    fn push_charges(&mut self, prefix: &str, code: u64, charges: &'a [Target]) {
        self.has_reset |= code == RESET;
        self.operations.push(code);
        self.operations.push(charges.len() as u64);
        for charge in charges {
            let mut place = |suffix| {
                *self.known.entry((charge.id(), suffix)).or_insert_with(|| {
                    self.values.push(charge.name(prefix, suffix));
                    self.values.len() as u64
                })
            };
            let has_notes = !charge.is_slot()
                && (charge.refundable
                    || charge.limits_vary
                    || charge.policy.needs_notes.load(Relaxed)
                    || charge.rule().expects_refunds
                    || code > PEEK
                    || self.has_reset);
            let (value, notes) = (place(""), if has_notes { place(":notes") } else { 0 });
            for number in [self.terms_of(charge), value, self.sets.len() as u64 + 1, notes] {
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
        let (rule, limit, (algorithm, sets)) = (charge.rule(), &charge.limit, shape(charge));
        let (period, grain, mut terms) =
            (charge.limit.period().length().0, grain(charge), Array::default());
        let is_dated = charge.algorithm() == Algorithm::FixedWindow && limit.period().is_dated();
        let window = is_dated.then(|| rule.window(charge, self.now));
        let window = window.map_or([0; 3], |it| [it.start.0, it.end.0, it.next_end.0]);
        let numbers = [
            algorithm,
            rule.shadow.into(),
            charge.refundable.into(),
            sets.contains(&":queue").into(),
            limit.count(),
            rule.algorithm.capacity(limit, rule.max_wait),
            period,
            charge.cost,
            rule.block_for.0,
            grain,
            period / grain,
            limit.count() / grain,
            rule.expects_refunds.into(),
            (charge.limits_vary && algorithm <= 2).into(),
            rule.max_queue,
            rule.leases.into(),
            (rule.keeps_previous && charge.algorithm() == Algorithm::FixedWindow).into(),
            charge.tracks_pending().into(),
            rule.linger(limit).0,
            limit.period().sliver().0,
        ];
        let grants = [charge.ended_grant, charge.open_grant].map(|end| [end.at.0, end.capacity]);
        let siblings = charge.policy.siblings.iter().filter(|_| is_dated).map(|&rule| rule.into());
        for number in numbers.into_iter().chain(window).chain(grants.concat()).chain(siblings) {
            terms.push(number);
        }
        self.terms.push_packed(&terms.packed());
        self.charges_with_terms.push(charge);
        self.charges_with_terms.len() as u64
    }
}

/// The algorithm's number in the script, and the sorted sets that it keeps.
fn shape(charge: &Target) -> (u64, &'static [&'static str]) {
    let rule = charge.rule();
    match charge.algorithm() {
        Algorithm::TokenBucket => (1, &[]),
        Algorithm::LeakyBucket => (2, &[]),
        Algorithm::FixedWindow => (3, &[]),
        Algorithm::SlidingWindow => (4, &[]),
        Algorithm::SlidingLog if rule.block_for > Micros::ZERO => (5, &[":log", ":settled"]),
        Algorithm::SlidingLog => (5, &[":log"]),
        Algorithm::Concurrency if rule.max_wait > Micros::ZERO => {
            (6, &[":slots", ":queue", ":waiting"])
        }
        Algorithm::Concurrency | Algorithm::Adaptive => (6, &[":slots"]),
    }
}
