//! Refusals that are still true, so that a caller who hammers away costs the remote store nothing.
//!
//! Other instances can only add spending, which never shortens a wait. A refund or a reset can, so
//! refundable charges are never kept here, and nothing is kept for more than a second.

use std::collections::HashMap;

use crate::charge::{Charge, Outcome, Verdict};
use crate::sync::{Mutex, lock};
use crate::time::Micros;

const LONGEST: Micros = Micros::SECOND;
const MAX_KEPT: usize = 10_000;

#[derive(Default)]
pub(super) struct Refusals(Mutex<All>);

#[derive(Default)]
struct All {
    kept: HashMap<Vec<Charge>, Kept>,
    /// When the last of them ends.
    until: Micros,
    /// How often they have been cleared.
    generation: u64,
}

struct Kept {
    outcomes: Vec<Outcome>,
    answered: Micros,
    until: Micros,
}

/// When a decision was begun.
#[derive(Clone, Copy)]
pub(super) struct Asked {
    pub(super) at: Micros,
    generation: u64,
}

impl Refusals {
    /// The outcomes of an equal request's refusal, or else the time of asking.
    pub(super) fn reuse(&self, charges: &[Charge], now: Micros) -> Result<Vec<Outcome>, Asked> {
        let all = lock(&self.0);
        let kept = (now < all.until).then(|| all.kept.get(charges)).flatten();
        let kept = kept
            .filter(|kept| now < kept.until)
            .ok_or(Asked { at: now, generation: all.generation })?;
        let mut outcomes = kept.outcomes.clone();
        for outcome in &mut outcomes {
            outcome.starts_block = false;
            if let (Verdict::Refused { wait }, Some(standing)) =
                (&mut outcome.verdict, &mut outcome.standing)
            {
                *wait = *wait - (now - kept.answered);
                // A cheaper request may have spent what was left.
                (standing.reset, standing.remaining) = (*wait, 0);
            }
        }
        Ok(outcomes)
    }

    pub(super) fn keep(&self, charges: &[Charge], outcomes: &[Outcome], asked: Asked, now: Micros) {
        let lasts = |(charge, outcome): (&Charge, &Outcome)| match outcome.verdict {
            _ if charge.refundable || charge.is_slot() || outcome.standing.is_none() => {
                Micros::ZERO
            }
            Verdict::Refused { wait } => wait.min(LONGEST),
            Verdict::Admitted { .. } => LONGEST,
            Verdict::TooLarge => Micros::ZERO,
        };
        // The store decided at some time between the two readings. The first keeps the reuse from
        // ending late, and the second keeps `Retry-After` from being early.
        let until = asked.at + charges.iter().zip(outcomes).map(lasts).min().unwrap_or_default();
        let mut all = lock(&self.0);
        if now >= until || all.generation != asked.generation {
            return;
        }
        if now >= all.until || all.kept.len() >= MAX_KEPT {
            all.kept.clear();
        }
        all.until = all.until.max(until);
        all.kept
            .insert(charges.to_vec(), Kept { outcomes: outcomes.to_vec(), answered: now, until });
    }

    /// Forgets them all, and those of decisions under way.
    pub(super) fn clear(&self) {
        let mut all = lock(&self.0);
        all.generation += 1;
        all.until = Micros::ZERO;
    }
}
