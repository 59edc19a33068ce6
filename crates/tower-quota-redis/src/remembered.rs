//! What Redis last said of each key, to be written back if it loses its data.
//!
//! When a probe finds that a node may have lost data, these states go through the backlog, ahead of each key's
//! next decision. A reset or an unblock leaves its time with the key and in a list that all instances follow,
//! so no older state comes back.

use std::collections::HashMap;

use tower_quota_core::{Algorithm, KeyHash, Micros, Offences, Period, Seen, Tally};

use crate::backlog::MAX_BACKLOG;
use crate::job::{Job, Operation, Scope};
use crate::keys::{StateId, Target};

/// Spending that refills sooner than this is gone before Redis could be back.
const SHORTEST: Micros = Micros(2 * Micros::SECOND.0);
/// Within this time a probe shows whether Redis has lost data.
const PROBE_DELAY: Micros = Micros(3 * Micros::SECOND.0);
/// As many as Redis lists.
const MAX_RESETS: usize = 10_000;
/// Ends the name of a key in that list if only its block was lifted.
const UNBLOCKED: &[u8] = b"unblocked";

/// A state's tally, as the script has it, the end of its block, and its offences. Times are the server's.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Remembered {
    pub(crate) spent: u64,
    pub(crate) part: u64,
    pub(crate) at: Micros,
    pub(crate) expires: Micros,
    pub(crate) blocked: Micros,
    pub(crate) offences: Offences,
    /// A state that was written between `at` and this time has survived, and knows better.
    pub(crate) intact_until: Micros,
}

struct Key {
    charge: Target,
    latest: Remembered,
    /// A higher state that an answer has replaced. Redis may have lost it, which no probe has shown yet.
    replaced: Option<Box<Replaced>>,
}

struct Replaced {
    state: Remembered,
    at: Micros,
}

#[derive(Default)]
pub(crate) struct SeenKeys {
    keys: HashMap<StateId, Key>,
    /// How many were left by the last sweep.
    swept: usize,
    /// The keys that have been reset or unblocked, each with the time of that.
    resets: HashMap<(StateId, Scope), Micros>,
    /// One charge for each rule and period. With its key changed, it names any key in the list of resets.
    samples: HashMap<(u64, Period), Target>,
    /// Some key's spending has all but vanished since this was last asked.
    has_dropped: bool,
}

impl Remembered {
    /// Charges in flight are left out, since they may have been refunded by the time that this is needed.
    fn of(charge: &Target, &Seen { tally, in_flight, blocked_for, offences, .. }: &Seen) -> Self {
        let (spent, part) = match charge.algorithm() {
            Algorithm::TokenBucket | Algorithm::LeakyBucket => {
                let unit = u128::from(charge.limit.period().length().0);
                ((tally.spent / unit) as u64, (tally.spent % unit) as u64)
            }
            _ => (tally.spent as u64, tally.previous),
        };
        Self {
            spent: spent.saturating_sub(in_flight),
            part,
            at: tally.at,
            expires: tally.expires,
            blocked: if blocked_for > Micros::ZERO { tally.at + blocked_for } else { Micros::ZERO },
            offences,
            intact_until: Micros::ZERO,
        }
    }

    fn is_below(&self, other: &Self, charge: &Target) -> bool {
        let height = |it: &Self| match charge.algorithm() {
            Algorithm::TokenBucket | Algorithm::LeakyBucket => it.expires.0,
            _ => it.spent + it.part,
        };
        other.counts_until() > self.at
            && (height(self) < height(other) || self.blocked.max(self.at) < other.blocked)
            || self.offences.count < other.offences.at(self.at).count
    }

    /// Offences outlast the spending and the block.
    fn is_needed_until(&self) -> Micros {
        self.counts_until().max(self.offences.until)
    }

    pub(crate) fn counts_until(&self) -> Micros {
        if self.spent > 0 || self.part > 0 { self.expires.max(self.blocked) } else { self.blocked }
    }
}

impl SeenKeys {
    /// Looks up a call's keys one straight after the other, so that the processor waits for their memory at once.
    pub(crate) fn prefetch<'a>(&self, charges: impl Iterator<Item = &'a Target>) {
        for charge in charges {
            let key = self.keys.get(&charge.id());
            std::hint::black_box(
                key.map(|key| (key.charge.limit, key.latest.at, key.replaced.is_some())),
            );
        }
    }

    pub(crate) fn note(&mut self, charge: &Target, seen: &Seen) {
        if charge.is_slot() || seen.is_partial && self.keys.contains_key(&charge.id()) {
            return;
        }
        let new = Remembered::of(charge, seen);
        let is_worth_keeping = new.is_needed_until() >= new.at + SHORTEST;
        let Some(key) = self.keys.get_mut(&charge.id()) else {
            let StateId { rule, period, .. } = charge.id();
            self.samples.entry((rule, period)).or_insert_with(|| charge.clone());
            if is_worth_keeping {
                self.make_room(new.at);
                self.keys.insert(
                    charge.id(),
                    Key { charge: charge.clone(), latest: new, replaced: None },
                );
            }
            return;
        };
        let old = std::mem::replace(&mut key.latest, new);
        key.charge.charge.limit = charge.limit;
        key.replaced.take_if(|replaced| replaced.at + PROBE_DELAY < new.at);
        if new.is_below(&old, charge)
            && key.replaced.as_ref().is_none_or(|higher| !old.is_below(&higher.state, charge))
        {
            self.has_dropped |= old.spent > 4 * new.spent.max(1);
            key.replaced = Some(Box::new(Replaced { state: old, at: new.at }));
        }
        if !is_worth_keeping && key.replaced.is_none() {
            self.keys.remove(&charge.id());
        }
    }

    /// Whether an answer has looked as if Redis had lost data, since the last call.
    pub(crate) fn take_suspicion(&mut self) -> bool {
        std::mem::take(&mut self.has_dropped)
    }

    /// Sweeps whenever the keys have doubled. At the cap, the half that is not blocked and has spent least goes,
    /// so a flood pushes out only its own keys.
    fn make_room(&mut self, now: Micros) {
        if self.keys.len() < (2 * self.swept).clamp(1024, MAX_BACKLOG) {
            return;
        }
        self.keys.retain(|_, key| {
            key.latest.is_needed_until() > now
                || key.replaced.as_ref().is_some_and(|replaced| replaced.at + PROBE_DELAY > now)
        });
        if self.keys.len() > MAX_BACKLOG * 3 / 4 {
            let weight = |Key { charge, latest, .. }: &Key| {
                (latest.blocked > now, latest.spent / charge.cost.max(1), charge.key.0[1])
            };
            let mut weights: Vec<_> = self.keys.values().map(weight).collect();
            let middle = *weights.select_nth_unstable(self.keys.len() / 2).1;
            self.keys.retain(|_, key| weight(key) > middle);
        }
        self.swept = self.keys.len();
    }

    /// Takes in that a key was reset at `time`. `name` is from [`name_of`].
    pub(crate) fn reset(&mut self, name: &[u8], time: Micros) {
        let Some((id, scope)) = read_name(name) else { return };
        if self.resets.len() >= 2 * MAX_RESETS {
            let mut times: Vec<_> = self.resets.values().copied().collect();
            let middle = *times.select_nth_unstable(MAX_RESETS).1;
            self.resets.retain(|_, time| *time >= middle);
        }
        self.resets.insert((id, scope), time);
        self.forget_block(id, time);
        if scope == Scope::Block || self.keys.get(&id).is_some_and(|key| key.latest.at > time) {
            return;
        }
        self.keys.remove(&id);
        // While Redis is full or down, the limiter's own copy of the key decides.
        if let Some(charge) = self.charge_of(id) {
            let tally = Tally { at: time, ..Tally::default() };
            charge.rule().report(&charge, &Seen { tally, ..Seen::default() });
        }
    }

    /// Forgets the block and the offences that the key was seen to have up to `time`.
    fn forget_block(&mut self, id: StateId, time: Micros) {
        let Some(Key { latest, replaced, .. }) = self.keys.get_mut(&id) else { return };
        let replaced = replaced.as_mut().map(|replaced| &mut replaced.state);
        for state in replaced.into_iter().chain([latest]).filter(|state| state.at <= time) {
            (state.blocked, state.offences) = (Micros::ZERO, Offences::default());
        }
    }

    fn charge_of(&self, StateId { rule, key, period }: StateId) -> Option<Target> {
        let mut charge = self.samples.get(&(rule, period))?.clone();
        charge.charge.key = key;
        Some(charge)
    }

    /// The jobs that write back the keys which `is_lost` picks, and their resets.
    pub(crate) fn restoring(
        &self,
        now: Micros,
        intact_until: Micros,
        is_lost: impl Fn(KeyHash) -> bool,
    ) -> Vec<Job> {
        let mut jobs = Vec::new();
        for Key { charge, latest, replaced } in
            self.keys.values().filter(|key| is_lost(key.charge.key))
        {
            let replaced =
                replaced.as_deref().filter(|replaced| replaced.at + Micros::SECOND > intact_until);
            for &state in
                [Some(latest), replaced.map(|replaced| &replaced.state)].into_iter().flatten()
            {
                if state.offences.until > now {
                    let Remembered { offences, at, .. } = state;
                    jobs.push(Job::new(
                        Operation::Offences { offences, at },
                        vec![charge.clone()],
                        0,
                    ));
                }
                if state.counts_until() > now {
                    jobs.push(Job::new(
                        Operation::Restore(Remembered { intact_until, ..state }),
                        vec![charge.clone()],
                        0,
                    ));
                }
            }
        }
        for (&(id, scope), &at) in self.resets.iter().filter(|((id, _), _)| is_lost(id.key)) {
            if let Some(charge) = self.charge_of(id).filter(|charge| at + memory_of(charge) > now) {
                jobs.push(Job::new(
                    Operation::ResetAgain { scope, at, remembered_until: at + memory_of(&charge) },
                    vec![charge],
                    0,
                ));
            }
        }
        jobs
    }
}

/// For how long an instance can remember the spending, the block or the offences of a key.
pub(crate) fn memory_of(charge: &Target) -> Micros {
    let (limit, period) = (&charge.limit, charge.limit.period().longest());
    let rule = charge.rule();
    let most = limit.burst().max(rule.capacity(limit));
    let refill = if charge.is_slot() { Micros::ZERO } else { limit.time_to_refill(most) };
    let quiet = if rule.grows_blocks() { rule.forget_after } else { Micros::ZERO };
    (period + period).max(refill).max(rule.block_after(u16::MAX)) + quiet
}

/// How a key is named in the list of resets: its rule, its hash, its period's code, and [`UNBLOCKED`] or nothing.
pub(crate) fn name_of(charge: &Target, scope: Scope) -> Vec<u8> {
    let StateId { rule, key, period } = charge.id();
    let suffix = if scope == Scope::Block { UNBLOCKED } else { &[] };
    [&rule.to_be_bytes()[..], &key.to_bytes(), &period.code().to_be_bytes(), suffix].concat()
}

fn read_name(name: &[u8]) -> Option<(StateId, Scope)> {
    let (rule, rest) = name.split_first_chunk()?;
    let (key, rest) = rest.split_first_chunk()?;
    let (code, suffix) = rest.split_first_chunk()?;
    let period = Period::from_code(u32::from_be_bytes(*code));
    let scope = if suffix == UNBLOCKED { Scope::Block } else { Scope::Everything };
    let (rule, key) = (u64::from_be_bytes(*rule), KeyHash::from_bytes(*key));
    Some((StateId { rule, key, period }, scope))
}
