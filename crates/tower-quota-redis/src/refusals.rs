//! Refusals that are still true, so that a caller who hammers away costs Redis nothing.
//!
//! Other instances can only add spending, which never shortens a wait. A refund or a reset can, so
//! refundable charges are never kept here, and nothing is kept for more than a second.

use std::collections::HashMap;
use std::hash::{BuildHasher, Hash, Hasher};
use std::sync::Mutex;

use tower_quota_core::{Charge, Micros, Outcome, Verdict};

use crate::account::Shared;
use crate::lock;

const LONGEST: Micros = Micros::SECOND;
const MAX_KEPT: usize = 10_000;

#[derive(Default)]
pub(crate) struct Refusals(Mutex<State>);

#[derive(Default)]
struct State {
    /// By a randomly keyed hash of the charges.
    kept: HashMap<u64, Kept>,
    /// When the last of them ends.
    until: Micros,
    generation: u64,
}

struct Kept {
    outcomes: Vec<Outcome>,
    answered: Micros,
    until: Micros,
}

/// When a decision was begun.
#[derive(Clone, Copy)]
pub(crate) struct Asked {
    pub(crate) at: Micros,
    generation: u64,
}

impl State {
    fn key(&self, charges: &[Charge]) -> Option<u64> {
        let mut hasher = self.kept.hasher().build_hasher();
        for charge in charges {
            let reusable = !charge.provisional && !charge.is_slot();
            (
                Shared::of(charge).filter(|_| reusable)?.id,
                charge.partition,
                charge.limit,
                charge.cost,
            )
                .hash(&mut hasher);
        }
        Some(hasher.finish())
    }
}

impl Refusals {
    /// Fills in the outcomes of an equal request's refusal, or else notes the time of asking.
    pub(crate) fn reuse(&self, charges: &mut [Charge], now: Micros) -> Result<(), Asked> {
        let state = lock(&self.0);
        let kept = (now < state.until).then(|| state.kept.get(&state.key(charges)?)).flatten();
        let kept = kept
            .filter(|kept| now < kept.until)
            .ok_or(Asked { at: now, generation: state.generation })?;
        for (charge, &outcome) in charges.iter_mut().zip(&kept.outcomes) {
            charge.outcome = outcome;
            if let Verdict::Refused { wait } = &mut charge.outcome.verdict {
                *wait = *wait - (now - kept.answered);
                charge.outcome.reset = *wait;
            }
        }
        Ok(())
    }

    pub(crate) fn keep(&self, charges: &[Charge], asked: Asked, now: Micros) {
        let lasts = |charge: &Charge| match charge.outcome.verdict {
            Verdict::Refused { wait } => wait.min(LONGEST),
            Verdict::Admitted { .. } => LONGEST,
            _ => Micros::ZERO,
        };
        // The server decided at some time between the two readings. The first keeps the reuse from
        // ending late, and the second keeps `Retry-After` from being early.
        let until = asked.at + charges.iter().map(lasts).min().unwrap_or_default();
        let mut state = lock(&self.0);
        let Some(key) =
            state.key(charges).filter(|_| now < until && state.generation == asked.generation)
        else {
            return;
        };
        if now >= state.until || state.kept.len() >= MAX_KEPT {
            state.kept.clear();
        }
        state.until = state.until.max(until);
        state.kept.insert(
            key,
            Kept {
                outcomes: charges.iter().map(|charge| charge.outcome).collect(),
                answered: now,
                until,
            },
        );
    }

    /// Forgets them all, and those of decisions under way.
    pub(crate) fn clear(&self) {
        let mut state = lock(&self.0);
        state.generation += 1;
        state.until = Micros::ZERO;
    }
}
