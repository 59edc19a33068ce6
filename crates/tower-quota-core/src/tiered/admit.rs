//! Deciding one request whose charges are in different tiers.
//!
//! Each tier's part is atomic. Earlier ones are taken back if a later one refuses, so a request can
//! be refused for a charge that is about to be refunded, but is never admitted over a limit.

use std::borrow::Cow;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use smallvec::SmallVec;

use super::refusals::Asked;
use super::{Tiers, milliseconds};
use crate::answer::{Answer, Reply, StoreError};
use crate::change::{Adjust, End};
use crate::charge::{Charge, Outcome, Tier, Verdict};
use crate::rule::{OnFailure, refusing};
use crate::store::Counters;
use crate::time::Micros;

/// Takes back whatever it has committed when it is dropped.
pub(super) struct Request {
    tiers: Arc<Tiers>,
    charges: SmallVec<[Charge; 2]>,
    /// Where each charge is decided.
    places: SmallVec<[Tier; 8]>,
    outcomes: Vec<Outcome>,
}

impl Request {
    pub(super) fn new(tiers: Arc<Tiers>, charges: &[Charge]) -> Self {
        let places = charges.iter().map(|charge| tiers.tier(charge)).collect();
        Self { tiers, charges: SmallVec::from_slice(charges), places, outcomes: Vec::new() }
    }

    pub(super) async fn decide(&mut self, asked: Asked) -> Result<Vec<Outcome>, StoreError> {
        let mut failure = None;
        while let Err(error) = self.attempt().await {
            self.take_back();
            if !self.fall_back(&error) {
                return Err(error);
            }
            #[cfg(feature = "metrics")]
            if failure.is_none() {
                crate::telemetry::REDIS_FALLBACKS.series(&[]).increment(1);
            }
            failure = Some(error);
        }
        if self.is_refused() {
            self.take_back();
            let Tiers { refusals, clock, .. } = &*self.tiers;
            if failure.is_none() {
                refusals.keep(&self.charges, &self.outcomes, asked, clock.now().monotonic);
            }
        } else if let Some(error) = failure.filter(|_| self.places.contains(&Tier::Closed)) {
            return Err(error.only_for(self.part(Tier::Closed).iter().map(|charge| charge.policy)));
        }
        self.tell_the_other_tier();
        self.note_commits(asked.at);
        Ok(std::mem::take(&mut self.outcomes))
    }

    /// Dates the receipts, and counts the request toward the leases of its keys.
    fn note_commits(&mut self, asked_at: Micros) {
        for ((charge, outcome), &place) in
            self.charges.iter().zip(&mut self.outcomes).zip(&self.places)
        {
            let Some(receipt) = &mut outcome.receipt else { continue };
            receipt.received = milliseconds(asked_at);
            if self.tiers.rules[charge.policy].leases
                && let Some(standing) = &mut outcome.standing
            {
                // The store left this charge out of `used`, since it takes any refundable one for a share.
                if charge.refundable && place != Tier::Lease {
                    standing.used += charge.cost;
                }
                if place == Tier::Remote {
                    self.tiers.consider_lease(charge, *standing, asked_at);
                }
            }
        }
    }

    /// A slot counts both in the mirror and in the remote store, and so do a block, its offence
    /// and a charge that is made in an outage.
    fn tell_the_other_tier(&self) {
        for ((charge, outcome), place) in self.charges.iter().zip(&self.outcomes).zip(&self.places)
        {
            let tell = |change| match place {
                Tier::Remote => self.tiers.adjust_mirror(charge, change),
                Tier::Mirror => drop(self.tiers.remote.adjust(charge, change)),
                Tier::Local | Tier::Lease | Tier::Open | Tier::Closed => {}
            };
            match (outcome.receipt, outcome.verdict) {
                (Some(receipt), _) if charge.is_slot() => tell(Adjust::Hold(receipt.id)),
                (Some(receipt), _)
                    if *place == Tier::Mirror
                        && charge.cost > 0
                        && !self.tiers.waits_for_its_end(charge) =>
                {
                    tell(self.tiers.spending(charge, receipt, charge.cost))
                }
                (_, Verdict::Refused { wait }) if outcome.starts_block => {
                    tell(Adjust::Block(wait));
                    if outcome.offences > 0 {
                        let span = wait + self.tiers.rules[charge.policy].forget_after;
                        tell(Adjust::Offences { count: outcome.offences, span });
                    }
                }
                _ => {}
            }
        }
    }

    async fn attempt(&mut self) -> Result<(), StoreError> {
        self.outcomes.clear();
        self.draw_from_shares();
        // This process goes first, since its part is cheap to take back. But a request that waits
        // for a remote slot must not hold a local one meanwhile, and a place in a leaky bucket's
        // queue cannot always be given back.
        let mut order = [Tier::Local, Tier::Mirror, Tier::Remote];
        let needs_remote_first = |(charge, place): (&Charge, &Tier)| {
            let has_queue = self.tiers.rules[charge.policy].max_wait > Micros::ZERO;
            let tier = if charge.is_slot() { Tier::Remote } else { Tier::Local };
            has_queue && *place == tier
        };
        if self.charges.iter().zip(&self.places).any(needs_remote_first) {
            order.reverse();
        }
        for tier in order.into_iter().filter(|tier| self.places.contains(tier)) {
            let outcomes = match self.ask(tier) {
                Answer::Ready(outcomes) => outcomes?,
                Answer::Pending(outcomes) => outcomes.await?,
            };
            if outcomes.len() == self.charges.len() {
                self.outcomes = outcomes;
                break;
            }
            self.outcomes.resize(self.charges.len(), Outcome::default());
            let indexes = (0..self.places.len()).filter(|&index| self.places[index] == tier);
            for (index, outcome) in indexes.zip(outcomes) {
                self.outcomes[index] = outcome;
            }
        }
        self.outcomes.resize(self.charges.len(), Outcome::default());
        Ok(())
    }

    fn draw_from_shares(&mut self) {
        for (index, (charge, place)) in self.charges.iter().zip(&mut self.places).enumerate() {
            if matches!(place, Tier::Remote | Tier::Lease) {
                let drawn = self.tiers.draw(charge);
                *place = if drawn.is_some() { Tier::Lease } else { Tier::Remote };
                if let Some(outcome) = drawn {
                    self.outcomes.resize(self.charges.len(), Outcome::default());
                    self.outcomes[index] = outcome;
                }
            }
        }
    }

    /// Decides the charges of one tier. If the request is stopped already, they are only peeked at, since they
    /// may have the longer wait.
    fn ask(&self, tier: Tier) -> Reply<Vec<Outcome>> {
        let (tiers, part) = (&self.tiers, self.part(tier));
        if !self.is_refused() && !self.places.contains(&Tier::Closed) {
            return match tier {
                Tier::Remote => tiers.remote.admit(&part),
                _ => tiers.admit_here(tier, &part),
            };
        }
        let peek = |charge| {
            let (counters, charge) = tiers.counters_for(tier, charge);
            counters.peek(&charge)
        };
        let replies: Vec<_> = part.iter().map(peek).collect();
        Answer::Pending(Box::pin(async {
            let mut outcomes = Vec::new();
            for reply in replies {
                outcomes.push(reply.await.unwrap_or_default());
            }
            Ok(outcomes)
        }))
    }

    /// Moves the charges that failed to where `on_failure` says. Returns whether there were any.
    fn fall_back(&mut self, error: &StoreError) -> bool {
        let mut has_moved = false;
        for (charge, place) in self.charges.iter().zip(&mut self.places) {
            if *place == Tier::Remote && error.concerns(charge) {
                let rule = &self.tiers.rules[charge.policy];
                *place = match rule.on_failure {
                    OnFailure::Local => Tier::Mirror,
                    OnFailure::Closed if !rule.shadow => Tier::Closed,
                    OnFailure::Closed | OnFailure::Open => Tier::Open,
                };
                has_moved = true;
            }
        }
        has_moved
    }

    fn part(&self, tier: Tier) -> Cow<'_, [Charge]> {
        if self.places.iter().all(|place| *place == tier) {
            return Cow::Borrowed(&self.charges);
        }
        let places = self.charges.iter().zip(&self.places);
        places.filter(|(_, place)| **place == tier).map(|(charge, _)| *charge).collect()
    }

    fn is_refused(&self) -> bool {
        refusing(&self.tiers.rules, &self.charges, &self.outcomes).next().is_some()
    }

    fn take_back(&mut self) {
        for (charge, outcome) in self.charges.iter().zip(&mut self.outcomes) {
            if let Some(receipt) = outcome.receipt.take() {
                drop(self.tiers.end_in_its_tier(charge, receipt, End::NeverRan));
            }
        }
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        self.take_back();
    }
}

impl Tiers {
    /// Decides in one of the two tiers that are in this process.
    pub(super) fn admit_here(&self, tier: Tier, charges: &[Charge]) -> Reply<Vec<Outcome>> {
        let charges: SmallVec<[_; 3]> =
            charges.iter().map(|charge| self.counters_for(tier, charge).1).collect();
        let counters: &dyn Counters = if tier == Tier::Local { &*self.local } else { &self.mirror };
        // The remote store tells apart the slots of an outage by this id.
        let id = (tier == Tier::Mirror).then(|| self.next_id.fetch_add(1, Relaxed));
        counters.admit(&charges).map(move |mut decided| {
            for receipt in
                decided.iter_mut().flatten().filter_map(|outcome| outcome.receipt.as_mut())
            {
                receipt.tier = tier;
                receipt.id = id.unwrap_or(receipt.id);
            }
            decided
        })
    }
}
