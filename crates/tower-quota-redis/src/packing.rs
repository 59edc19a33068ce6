//! The input of the main script: MessagePack, which Lua reads in one call.

use std::collections::HashMap;
use std::sync::atomic::Ordering::Relaxed;

use bytes::BufMut;
use tower_quota_core::{Algorithm, End, Micros, Receipt};

use crate::job::{Job, Operation};
use crate::keys::{StateId, Target};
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

/// A job in a call.
pub(crate) struct Sent {
    pub(crate) job: Job,
    /// It is the first of a run of equal admissions, which the script takes as one operation.
    pub(crate) starts_run: bool,
}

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

/// Whether two charges are one and the same to the script.
fn is_same(a: &Target, b: &Target) -> bool {
    a.key == b.key && has_terms_of(a, b)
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
        if let Ok(small) = u16::try_from(number) {
            self.items.put_u8(0xcd);
            self.items.put_u16(small);
        } else {
            self.items.put_u8(0xcb);
            self.items.put_f64(number.min(1 << 52) as f64);
        }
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
    pub(crate) values: Names,
    pub(crate) sets: Names,
    /// The whole call has one time, so only the notes tell the script that a charge came after a reset.
    has_reset: bool,
    known: HashMap<(StateId, &'static str), u64>,
}

impl<'a> Call<'a> {
    /// The call for `jobs`, and for each whether it [starts a run](Sent::starts_run).
    pub(crate) fn of(link: &Link, jobs: &'a [Job]) -> (Self, Vec<bool>) {
        let (mut call, mut runs) =
            (Self { now: link.server_now(), ..Self::default() }, vec![false; jobs.len()]);
        let admits = |job: &Job| matches!(job.operation, Operation::Admit(_));
        let mut first = 0;
        while let Some(job) = jobs.get(first) {
            // A run of equal plain admissions is one operation, which is what makes a hot key cheap.
            runs[first] = admits(job) && job.charges.iter().all(is_plain);
            if runs[first] {
                let equal = |other: &&Job| {
                    let same = other.charges.iter().zip(&job.charges).all(|(a, b)| is_same(a, b));
                    admits(other) && other.charges.len() == job.charges.len() && same
                };
                let times = jobs[first..].iter().take_while(equal).count();
                call.push_plain(&link.config.prefix, &job.charges, times);
                first += times;
            } else {
                call.push(link, job.operation, &job.charges);
                first += 1;
            }
        }
        (call, runs)
    }

    /// Adds `times` admissions of the same charges, which are all [plain](is_plain).
    fn push_plain(&mut self, prefix: &str, charges: &'a [Target], times: usize) {
        self.push_charges(prefix, PLAIN, charges);
        self.operations.push(times as u64);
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
                let identity = (charge.id(), suffix);
                *self
                    .known
                    .entry(identity)
                    .or_insert_with(|| self.values.add(prefix, charge, suffix))
            };
            let has_notes = !charge.is_slot()
                && (charge.refundable
                    || charge.limits_vary
                    || charge.policy.needs_notes.load(Relaxed)
                    || charge.rule().expects_refunds
                    || code > PEEK
                    || self.has_reset);
            let (value, notes) = (place(""), if has_notes { place(":notes") } else { 0 });
            for number in [self.terms_of(charge), value, self.sets.ends.len() as u64 + 1, notes] {
                self.operations.push(number);
            }
            for suffix in shape(charge).1 {
                self.sets.add(prefix, charge, suffix);
            }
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
        let kind = [
            algorithm,
            rule.shadow.into(),
            charge.refundable.into(),
            sets.contains(&":queue").into(),
        ];
        let amounts = [
            limit.count(),
            rule.algorithm.capacity(limit, rule.max_wait),
            period,
            charge.cost,
            rule.block_for.0,
        ];
        kind.into_iter()
            .chain(amounts)
            .chain([grain, period / grain, limit.count() / grain])
            .chain([
                rule.expects_refunds.into(),
                (charge.limits_vary && algorithm <= 2).into(),
                rule.max_queue,
                rule.leases.into(),
                (rule.keeps_previous && charge.algorithm() == Algorithm::FixedWindow).into(),
                charge.tracks_pending().into(),
                rule.linger(limit).0,
                limit.period().sliver().0,
            ])
            .chain(window)
            .chain(
                [charge.ended_grant, charge.open_grant]
                    .iter()
                    .flat_map(|end| [end.at.0, end.capacity]),
            )
            .chain(charge.policy.siblings.iter().filter(|_| is_dated).map(|&rule| rule.into()))
            .for_each(|number| terms.push(number));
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

/// The names of keys, end to end.
#[derive(Default)]
pub(crate) struct Names {
    pub(crate) text: Vec<u8>,
    pub(crate) ends: Vec<usize>,
}

impl Names {
    pub(crate) fn add_name(&mut self, name: &[u8]) {
        self.text.extend_from_slice(name);
        self.ends.push(self.text.len());
    }

    /// Adds a key and returns its place, counted from 1 as in Lua.
    fn add(&mut self, prefix: &str, charge: &Target, suffix: &str) -> u64 {
        charge.write_name(&mut self.text, prefix, suffix);
        self.ends.push(self.text.len());
        self.ends.len() as u64
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &[u8]> {
        let starts = [0].iter().chain(&self.ends);
        starts.zip(&self.ends).map(|(&start, &end)| &self.text[start..end])
    }
}
