//! What Redis last said of each key, to be written back if it loses its data.

use std::collections::HashMap;

use tower_quota_core::{Algorithm, KeyHash, Micros, Period, Seen};

use crate::backlog::MAX_BACKLOG;
use crate::job::{Job, Operation};
use crate::keys::{StateId, Target};

/// Spending that refills sooner than this is gone before Redis could be back.
const SHORTEST: Micros = Micros(2 * Micros::SECOND.0);

/// A state's tally, as the script has it, and the end of its block. Times are the server's.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Remembered {
    pub(crate) spent: u64,
    pub(crate) part: u64,
    pub(crate) at: Micros,
    pub(crate) expires: Micros,
    pub(crate) blocked: Micros,
    /// A state that was written between `at` and this time has survived, and knows better.
    pub(crate) intact_until: Micros,
}

#[derive(Default)]
pub(crate) struct SeenKeys {
    keys: HashMap<StateId, (Target, Remembered)>,
    /// How many were left by the last sweep.
    swept: usize,
}

impl Remembered {
    /// Charges in flight are left out, since they may have been refunded by the time that this is needed.
    fn of(charge: &Target, &Seen { tally, in_flight, blocked_for, .. }: &Seen) -> Self {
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
            intact_until: Micros::ZERO,
        }
    }

    pub(crate) fn counts_until(&self) -> Micros {
        if self.spent > 0 || self.part > 0 { self.expires.max(self.blocked) } else { self.blocked }
    }
}

impl SeenKeys {
    pub(crate) fn note(&mut self, charge: &Target, seen: &Seen) {
        if charge.is_slot() || seen.is_partial && self.keys.contains_key(&charge.id()) {
            return;
        }
        let remembered = Remembered::of(charge, seen);
        if remembered.counts_until() < remembered.at + SHORTEST {
            if !self.keys.is_empty() {
                self.keys.remove(&charge.id());
            }
        } else if let Some((known, earlier)) = self.keys.get_mut(&charge.id()) {
            (known.charge.limit, *earlier) = (charge.limit, remembered);
        } else {
            self.make_room(remembered.at);
            self.keys.insert(charge.id(), (charge.clone(), remembered));
        }
    }

    /// Sweeps whenever the keys have doubled. At the cap the lighter half goes, so a flood pushes out only itself.
    fn make_room(&mut self, now: Micros) {
        if self.keys.len() < (2 * self.swept).clamp(1024, MAX_BACKLOG) {
            return;
        }
        self.keys.retain(|_, (_, remembered)| remembered.counts_until() > now);
        if self.keys.len() > MAX_BACKLOG * 3 / 4 {
            let weight = |(charge, remembered): &(Target, Remembered)| {
                (remembered.blocked > now, remembered.spent / charge.cost.max(1), charge.key.0[1])
            };
            let mut weights: Vec<_> = self.keys.values().map(weight).collect();
            let middle = *weights.select_nth_unstable(self.keys.len() / 2).1;
            self.keys.retain(|_, key| weight(key) > middle);
        }
        self.swept = self.keys.len();
    }

    /// Forgets a key that was reset at `time`, unless it has been seen since. `name` is from [`name_of`].
    pub(crate) fn forget(&mut self, name: &[u8], time: Micros) {
        if let Some(id) = id_of(name)
            && self.keys.get(&id).is_some_and(|(_, remembered)| remembered.at <= time)
        {
            self.keys.remove(&id);
        }
    }

    /// The jobs that write back the keys which `is_lost` picks.
    pub(crate) fn restoring(
        &self,
        now: Micros,
        intact_until: Micros,
        is_lost: impl Fn(KeyHash) -> bool,
    ) -> Vec<Job> {
        let lost = self
            .keys
            .values()
            .filter(|(charge, remembered)| remembered.counts_until() > now && is_lost(charge.key));
        let job = |(charge, remembered): &(Target, Remembered)| {
            Job::new(
                Operation::Restore(Remembered { intact_until, ..*remembered }),
                vec![charge.clone()],
                0,
            )
        };
        lost.map(job).collect()
    }
}

/// How a key is named in the list of resets: its rule, its hash, and its period in seconds, or 0 for a month.
pub(crate) fn name_of(charge: &Target) -> Vec<u8> {
    let (rule, key, period) = charge.id();
    let seconds = if let Period::Seconds(seconds) = period { seconds } else { 0 };
    [&rule.to_be_bytes()[..], &key.to_bytes(), &seconds.to_be_bytes()].concat()
}

fn id_of(name: &[u8]) -> Option<StateId> {
    let (rule, rest) = name.split_first_chunk()?;
    let (key, seconds) = rest.split_first_chunk()?;
    let period = match u32::from_be_bytes(*seconds.first_chunk()?) {
        0 => Period::Month,
        seconds => Period::Seconds(seconds),
    };
    Some((u64::from_be_bytes(*rule), KeyHash::from_bytes(*key), period))
}
