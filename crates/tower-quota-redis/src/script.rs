//! The script, and the packing of its input and its answers.
//!
//! Numbers travel as binary doubles, which Lua reads exactly and far faster than text.

use std::collections::HashMap;
use std::sync::LazyLock;

use bytes::{Buf, BufMut};
use redis::Cmd;
use tower_quota_core::{Algorithm, Charge, Micros, Outcome, Period, Receipt, Verdict};

use crate::account::{Shared, write_key};

const SOURCE: &str = concat!(
    include_str!("lua/numbers.lua"),
    include_str!("lua/algorithms.lua"),
    include_str!("lua/slots.lua"),
    include_str!("lua/batch.lua"),
);
static DIGEST: LazyLock<String> =
    LazyLock::new(|| redis::Script::new(SOURCE).get_hash().to_owned());

/// A request's name in slots and queues, and when it first asked, on the server's clock.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Ticket {
    pub(crate) id: u64,
    pub(crate) arrival: Micros,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Operation {
    Admit(Ticket),
    /// Judges a request that something else has refused already.
    Decline(Ticket),
    Peek,
    Settle(u64),
    Cancel,
    Release(u64),
    Renew(u64),
    Block(Micros),
    Reset,
}

/// What a refused slot learns about its wait.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Queued {
    pub(crate) arrival: Micros,
    /// How many times over every slot has to turn before this request's turn.
    pub(crate) rounds: u64,
}

/// One call of the script, under construction.
#[derive(Default)]
pub(crate) struct Call {
    input: Vec<u8>,
    /// Partitions come first in `KEYS`, then sorted sets.
    partitions: Names,
    sets: Names,
    known: HashMap<(u64, [u64; 2], Period), u16>,
    /// Where `input` has an index into `sets`, which is final once all partitions are known.
    set_indexes: Vec<usize>,
}

#[derive(Default)]
struct Names {
    text: Vec<u8>,
    ends: Vec<usize>,
}

impl Names {
    /// Adds a key and returns its place, counted from 1 as in Lua.
    fn add(&mut self, prefix: &str, charge: &Charge, suffix: &str) -> u16 {
        write_key(&mut self.text, prefix, charge, suffix);
        self.ends.push(self.text.len());
        self.ends.len() as u16
    }

    fn iter(&self) -> impl Iterator<Item = &[u8]> {
        let starts = [0].iter().chain(&self.ends);
        starts.zip(&self.ends).map(|(&start, &end)| &self.text[start..end])
    }
}

impl Call {
    pub(crate) fn push(&mut self, prefix: &str, operation: Operation, charges: &[Charge]) {
        let receipt = charges.first().and_then(|charge| charge.outcome.receipt).unwrap_or_default();
        let (code, id, time, amount) = match operation {
            Operation::Admit(ticket) => (1, ticket.id, ticket.arrival, 0),
            Operation::Decline(ticket) => (2, ticket.id, ticket.arrival, 0),
            Operation::Peek => (3, 0, Micros::ZERO, 0),
            Operation::Settle(price) => (4, 0, receipt.at, price),
            Operation::Cancel => (5, 0, receipt.at, 0),
            Operation::Release(id) => (6, id, Micros::ZERO, 0),
            Operation::Renew(id) => (7, id, Micros::ZERO, 0),
            Operation::Block(span) => (8, 0, Micros::ZERO, span.0),
            Operation::Reset => (9, 0, Micros::ZERO, 0),
        };
        self.input.put_u8(code);
        self.input.put_u16_le(charges.len() as u16);
        // Big-endian, so that waiters of the same microsecond sort in the order of their ids.
        self.input.put_u64(id);
        self.put_numbers([time.0, receipt.mark, amount]);
        charges.iter().for_each(|charge| self.push_charge(prefix, charge));
    }

    fn push_charge(&mut self, prefix: &str, charge: &Charge) {
        let (rule, limit) = (charge.account.rule(), &charge.limit);
        let queues = charge.is_slot() && rule.max_wait > Micros::ZERO;
        let (code, sets): (u8, &[&str]) = match rule.algorithm.for_limit(limit) {
            Algorithm::LeakyBucket => (2, &[]),
            Algorithm::FixedWindow => (3, &[]),
            Algorithm::SlidingWindow => (4, &[]),
            Algorithm::SlidingLog if rule.block_for > Micros::ZERO => (5, &[":log", ":settled"]),
            Algorithm::SlidingLog => (5, &[":log"]),
            Algorithm::Concurrency if queues => (6, &[":slots", ":queue", ":waiting"]),
            Algorithm::Concurrency => (6, &[":slots"]),
            _ => (1, &[]),
        };
        let identity =
            (Shared::of(charge).map_or(0, |shared| shared.id), charge.partition.0, limit.period());
        let partition =
            *self.known.entry(identity).or_insert_with(|| self.partitions.add(prefix, charge, ""));
        self.input.put_u8(code);
        self.input.put_u8(
            u8::from(rule.shadow) | u8::from(charge.provisional) << 1 | u8::from(queues) << 2,
        );
        self.input.put_u16_le(partition);
        self.set_indexes.push(self.input.len());
        self.input.put_u16_le(self.sets.ends.len() as u16 + 1);
        sets.iter().for_each(|suffix| _ = self.sets.add(prefix, charge, suffix));

        let period = match limit.period() {
            Period::Seconds(seconds) => Micros::from_seconds(seconds.into()),
            Period::Month | Period::AtOnce => Micros::ZERO,
        };
        let capacity = rule.algorithm.capacity(limit, rule.max_wait);
        self.put_numbers([limit.count(), capacity, period.0, charge.cost, rule.block_for.0]);
    }

    fn put_numbers<const N: usize>(&mut self, numbers: [u64; N]) {
        numbers.into_iter().for_each(|number| self.input.put_f64_le(number.min(1 << 52) as f64));
    }

    /// `now` replaces the server's clock.
    pub(crate) fn finish(mut self, now: Option<Micros>) -> Invocation {
        for at in std::mem::take(&mut self.set_indexes) {
            let index = (&self.input[at..]).get_u16_le() + self.partitions.ends.len() as u16;
            (&mut self.input[at..]).put_u16_le(index);
        }
        Invocation { call: self, now }
    }
}

pub(crate) struct Invocation {
    call: Call,
    now: Option<Micros>,
}

impl Invocation {
    /// By digest, or with the source for a server that has lost it.
    pub(crate) fn command(&self, with_source: bool) -> Cmd {
        let Call { input, partitions, sets, .. } = &self.call;
        let (name, script) = if with_source { ("EVAL", SOURCE) } else { ("EVALSHA", &**DIGEST) };
        let keys = partitions.ends.len() + sets.ends.len();
        let mut command = Cmd::with_capacity(
            keys + 6,
            script.len() + partitions.text.len() + sets.text.len() + input.len() + 48,
        );
        command.arg(name).arg(script).arg(keys);
        partitions.iter().chain(sets.iter()).for_each(|key| _ = command.arg(key));
        command
            .arg(&input[..])
            .arg(self.now.map(|now| now.0.to_string()).unwrap_or_default())
            .arg(partitions.ends.len());
        command
    }
}

/// Reads one operation's answers into its charges. `None` if they are not what the script sends.
pub(crate) fn read(
    answers: &mut &[u8],
    operation: Operation,
    charges: &mut [Charge],
) -> Option<Queued> {
    let id = match operation {
        Operation::Admit(ticket) | Operation::Decline(ticket) => ticket.id,
        Operation::Peek | Operation::Settle(_) | Operation::Cancel => 0,
        _ => return Some(Queued::default()),
    };
    let mut queued = Queued::default();
    for charge in charges {
        let mut answer = answers.split_off(..1 + 6 * 8)?;
        let code = answer.get_u8();
        let [time, remaining, mut reset, period, at, mut mark] =
            [(); 6].map(|()| answer.get_f64_le() as u64);
        if charge.is_slot() {
            queued = Queued {
                arrival: Micros(at),
                rounds: queued.rounds.max(reset / charge.limit.count()),
            };
            (reset, mark) = (0, id);
        }
        charge.outcome = Outcome {
            verdict: match code {
                1 | 2 => Verdict::Admitted { delay: Micros(time) },
                3 => Verdict::Refused { wait: Micros(time) },
                4 => Verdict::TooLarge,
                _ => return None,
            },
            remaining,
            reset: Micros(reset),
            window: Micros(period).ceil_seconds() as u32,
            receipt: (code == 2).then_some(Receipt { at: Micros(at), mark, local: false }),
        };
    }
    Some(queued)
}
