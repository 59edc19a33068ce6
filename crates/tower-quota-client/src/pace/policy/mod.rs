//! One of the server's policies: its terms, and the state of each partition that has been seen.

mod learning;

use std::collections::HashMap;

use tower_quota_core::{Cost, Micros};
use tower_quota_wire::REQUESTS;

pub(super) use self::learning::Observation;
use super::free::{FreeRoutes, Sign};
use super::gate::{Clearance, Hold, Pause};
use super::last::Last;
use super::price::Price;
use super::quota::{Claim, Quota};
use super::route::Route;
use super::slots::Slots;
use super::split::Split;
use super::terms::Terms;

const MAX_PARTITIONS: usize = 1024;
/// Avoiding a shorter wait is not worth the refusal that a wrong guess at a free route draws.
const WORTH_A_TRIAL: Micros = Micros::from_seconds(2);

#[derive(Debug, Default)]
pub(super) struct Policy {
    name: String,
    unit: Option<String>,
    terms: Terms,
    pub(super) concurrency: bool,
    pub(super) split: Split,
    /// It covers the requests that name this model, and no others.
    pub(super) model: Option<u64>,
    /// Its headers say what is left, or it is known from refusals alone.
    reported: bool,
    /// By the shape of each route that has been answered.
    prices: HashMap<u64, Price>,
    free: FreeRoutes,
    last: Option<Last>,
    partitions: HashMap<u64, PartitionState>,
    pub(super) heard: Micros,
}

#[derive(Debug, Default)]
pub(super) struct PartitionState {
    pub(super) quota: Quota,
    pub(super) slots: Slots,
    pause: Pause,
}

/// One request's claim on one partition.
#[derive(Clone, Copy, Debug)]
pub(super) struct Stake {
    pub(super) policy: u64,
    pub(super) partition: u64,
    pub(super) claim: Claim,
    /// The request costs nothing, or seems to.
    pub(super) is_free: bool,
}

impl Policy {
    pub(super) fn new(name: &str) -> Self {
        Self { name: name.to_owned(), ..Self::default() }
    }

    pub(super) fn is_split(&self) -> bool {
        !matches!(self.split, Split::Unknown | Split::No)
    }

    pub(super) fn partition_key(&self, route: &Route) -> u64 {
        self.split.key(route.object, route.pattern, route.shape)
    }

    /// Whether it covers `route`, if that is known without having seen the route answered.
    pub(super) fn covers(&self, route: &Route) -> Option<bool> {
        match self.model {
            Some(model) => Some(route.model == Some(model)),
            None => (self.split == Split::Endpoints && self.partitions.contains_key(&route.shape))
                .then_some(true),
        }
    }

    pub(super) fn partition(&mut self, key: u64, now: Micros) -> &mut PartitionState {
        if self.partitions.len() >= MAX_PARTITIONS && !self.partitions.contains_key(&key) {
            self.partitions.retain(|_, partition| {
                !partition.quota.is_idle() || partition.pause.gate(false, now).is_err()
            });
            if self.partitions.len() >= MAX_PARTITIONS / 2 {
                self.partitions.retain(|_, partition| !partition.quota.is_idle());
            }
        }
        self.partitions.entry(key).or_default()
    }

    pub(super) fn cost(&self, route: &Route, cost: Option<&Cost>) -> u64 {
        self.given(cost).unwrap_or_else(|| self.price(route))
    }

    fn given(&self, cost: Option<&Cost>) -> Option<u64> {
        cost?.get(self.unit.as_deref().unwrap_or(REQUESTS))
    }

    fn price(&self, route: &Route) -> u64 {
        self.prices.get(&route.shape).map_or(1, |price| price.units)
    }

    /// Whether anything is known of the route's own partition.
    pub(super) fn knows(&self, route: &Route) -> bool {
        self.partitions
            .get(&self.partition_key(route))
            .is_some_and(|partition| partition.quota.remaining().is_some())
    }

    /// How many such requests may be sent on trial, if they only seem to cost nothing.
    fn trials(&self, route: &Route, cost: Option<&Cost>) -> u64 {
        // A dialect without names has no units either, so any of the caller's may be the one.
        let hint = cost.filter(|_| self.name.is_empty()).map(is_zero_cost);
        if self.given(cost).is_some() || hint == Some(false) {
            return 0;
        }
        self.free.trials(route.shape, hint.is_some())
    }

    /// Whether a request costs nothing, or seems to.
    pub(super) fn is_free(&self, route: &Route, cost: Option<&Cost>) -> bool {
        self.reported
            && !self.concurrency
            && (self.cost(route, cost) == 0 || self.trials(route, cost) > 0)
    }

    pub(super) fn has_free_routes(&self) -> bool {
        self.free.any() || self.prices.values().any(|price| price.units == 0)
    }

    /// What the request has to claim if it leaves now, or what it has to wait for.
    pub(super) fn gate(
        &self,
        route: &Route,
        cost: Option<&Cost>,
        memory: Micros,
        now: Micros,
    ) -> Result<u64, Hold> {
        let price = self.cost(route, cost);
        let Some(PartitionState { quota, slots, pause }) =
            self.partitions.get(&self.partition_key(route)).filter(|_| now < self.heard + memory)
        else {
            return Ok(price);
        };
        let as_paid = pause.gate(false, now).and_then(|()| {
            if self.concurrency {
                slots.gate(self.terms.limit, now)
            } else if self.reported {
                quota.gate(&self.terms, price, memory, now)
            } else {
                slots.gate(None, now)
            }
        });
        let gate = if self.is_free(route, cost) && self.goes_free(route, cost, &as_paid, quota, now)
        {
            let most = if price == 0 { u64::MAX } else { self.trials(route, cost) };
            let as_free = pause.gate(true, now).and_then(|()| quota.trial_gate(most, now));
            as_free.map(|()| 0).or_else(|hold| as_paid.map(|()| price).map_err(|_| hold))
        } else {
            as_paid.map(|()| price)
        };
        gate.map_err(|hold| Hold {
            policy: Some(self.name.clone()).filter(|name| self.reported && !name.is_empty()),
            remaining: quota.remaining(),
            ..hold
        })
    }

    /// Whether a request that seems free is sent as such. The weaker the guess, the more it has to gain.
    fn goes_free(
        &self,
        route: &Route,
        cost: Option<&Cost>,
        as_paid: &Clearance,
        quota: &Quota,
        now: Micros,
    ) -> bool {
        match as_paid {
            _ if self.cost(route, cost) == 0 || self.free.is_proven(route.shape) => true,
            Ok(()) => false,
            Err(_) if self.free.is_sure(route.shape) => true,
            Err(hold) => {
                // If no other route has been called, this one is probably what spends the quota.
                (self.prices.len() > 1 || cost.is_some_and(is_zero_cost))
                    && hold.until - now > WORTH_A_TRIAL
                    && (hold.certain || quota.is_idle())
            }
        }
    }

    pub(super) fn stake(
        &mut self,
        id: u64,
        route: &Route,
        cost: Option<&Cost>,
        memory: Micros,
        now: Micros,
    ) -> Stake {
        let price = self.gate(route, cost, memory, now).unwrap_or_else(|_| self.cost(route, cost));
        let (key, is_free) = (self.partition_key(route), self.is_free(route, cost));
        self.free.note_traffic(route.shape, now);
        let partition = self.partition(key, now);
        partition.slots.take(now);
        Stake { policy: id, partition: key, claim: partition.quota.claim(price, now), is_free }
    }

    pub(super) fn release(&mut self, stake: &Stake, spent: bool) {
        if let Some(partition) = self.partitions.get_mut(&stake.partition) {
            partition.slots.free();
            partition.quota.release(stake.claim, spent);
        }
    }

    /// `was_free` if the refused request was taken to cost nothing.
    pub(super) fn pause(
        &mut self,
        route: &Route,
        hold: Hold,
        was_free: bool,
        memory: Micros,
        now: Micros,
    ) {
        self.heard = now;
        if was_free {
            self.free.weigh(route.shape, Sign::Refused);
        }
        let partition = self.partition(self.partition_key(route), now);
        partition.pause.extend(hold, !was_free, memory, now);
        partition.slots.restart();
    }

    /// Starts to keep partitions apart. What was known of the one partition was known of the last route's.
    pub(super) fn divide(&mut self, split: Split) {
        if !self.is_split()
            && let Some(last) = self.last
            && let Some(undivided) = self.partitions.get(&0)
        {
            self.partitions.insert(
                last.partition_key(split),
                PartitionState { quota: undivided.quota.settled(), ..PartitionState::default() },
            );
        }
        self.split = split;
    }
}

/// Whether a `Cost` is 0 in every unit that it names.
pub(super) fn is_zero_cost(cost: &Cost) -> bool {
    cost.iter().map(|(_, amount)| amount).max() == Some(0)
}
