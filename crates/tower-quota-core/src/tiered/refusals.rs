//! A cache of refusals, so that a caller who keeps trying costs the remote store nothing.
//!
//! Other instances can only add spending, which never shortens a wait. A refund or a reset can, so
//! refundable charges are never cached, and nothing is cached for more than a second.
//!
//! Nor is a refusal cached while some quota is left. A cheaper request could spend that on any instance,
//! and the cached remainder and wait would then promise too much.

use std::collections::HashMap;

use crate::charge::{Charge, Outcome, Standing, Verdict};
use crate::sync::{Mutex, lock};
use crate::time::Micros;

const LONGEST: Micros = Micros::SECOND;
const MAX_KEPT: usize = 10_000;

#[derive(Default)]
pub(super) struct Refusals(Mutex<Cache>);

#[derive(Default)]
struct Cache {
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

pub(super) enum Lookup {
    /// The outcomes of an equal request's refusal.
    Hit(Vec<Outcome>),
    Miss(Asked),
}

impl Refusals {
    pub(super) fn look_up(&self, charges: &[Charge], now: Micros) -> Lookup {
        let cache = lock(&self.0);
        let kept = if now < cache.until { cache.kept.get(charges) } else { None };
        let Some(kept) = kept.filter(|kept| now < kept.until) else {
            return Lookup::Miss(Asked { at: now, generation: cache.generation });
        };
        let mut outcomes = kept.outcomes.clone();
        for outcome in &mut outcomes {
            outcome.starts_block = false;
            if let (Verdict::Refused { wait }, Some(standing)) =
                (&mut outcome.verdict, &mut outcome.standing)
            {
                *wait = *wait - (now - kept.answered);
                standing.reset = *wait;
            }
        }
        Lookup::Hit(outcomes)
    }

    pub(super) fn keep(&self, charges: &[Charge], outcomes: &[Outcome], asked: Asked, now: Micros) {
        let lasts =
            |(charge, outcome): (&Charge, &Outcome)| match (outcome.verdict, outcome.standing) {
                _ if charge.must_end() => Micros::ZERO,
                (Verdict::Refused { wait }, Some(Standing { remaining: 0, .. })) => {
                    wait.min(LONGEST)
                }
                (Verdict::Admitted { .. }, Some(_)) => LONGEST,
                _ => Micros::ZERO,
            };
        // The store decided at some time between the two readings. The first keeps the reuse from
        // ending late, and the second keeps `Retry-After` from being early.
        let until = asked.at + charges.iter().zip(outcomes).map(lasts).min().unwrap_or_default();
        let mut cache = lock(&self.0);
        if now >= until || cache.generation != asked.generation {
            return;
        }
        if now >= cache.until || cache.kept.len() >= MAX_KEPT {
            cache.kept.clear();
        }
        cache.until = cache.until.max(until);
        cache
            .kept
            .insert(charges.to_vec(), Kept { outcomes: outcomes.to_vec(), answered: now, until });
    }

    /// Forgets them all, and those of decisions under way.
    pub(super) fn clear(&self) {
        let mut cache = lock(&self.0);
        cache.generation += 1;
        cache.until = Micros::ZERO;
    }
}
