//! One of the server's policies: its terms, and the state of each partition that has been seen.

use std::collections::HashMap;

use tower_quota_core::{Cost, Micros};
use tower_quota_wire::{REQUESTS, Reported};

use super::gate::{Clearance, Hold, Pause};
use super::price::Price;
use super::quota::{Claim, Kind, Quota, Terms};
use super::route::Route;
use super::slots::Slots;

const MAX_PARTITIONS: usize = 1024;
const LARGE_QUOTA: u64 = 1000;

/// What has a partition of its own.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum Split {
    #[default]
    Unknown,
    /// Probably each object.
    Guessed,
    Objects,
    /// Each path, whatever ids it holds.
    Routes,
    /// Each method of each of those.
    Endpoints,
    No,
}

impl Split {
    fn key(self, object: u64, pattern: u64, shape: u64) -> u64 {
        match self {
            Self::Unknown | Self::No => 0,
            Self::Guessed | Self::Objects => object,
            Self::Routes => pattern,
            Self::Endpoints => shape,
        }
    }
}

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
    last: Option<Last>,
    partitions: HashMap<u64, PartitionState>,
    pub(super) heard: Micros,
}

/// The last answer.
#[derive(Clone, Copy, Debug)]
struct Last {
    object: u64,
    pattern: u64,
    shape: u64,
    at: Micros,
    remaining: Option<u64>,
    /// Until when its own charge has to show, and until when nothing can come back.
    shows_until: Micros,
    frozen_until: Micros,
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
                !partition.quota.is_idle() || partition.pause.gate(now).is_err()
            });
            if self.partitions.len() >= MAX_PARTITIONS / 2 {
                self.partitions.retain(|_, partition| !partition.quota.is_idle());
            }
        }
        self.partitions.entry(key).or_default()
    }

    pub(super) fn cost(&self, route: &Route, cost: Option<&Cost>) -> u64 {
        cost.and_then(|cost| cost.get(self.unit.as_deref().unwrap_or(REQUESTS)))
            .unwrap_or_else(|| self.price(route))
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

    pub(super) fn gate(
        &self,
        route: &Route,
        cost: Option<&Cost>,
        memory: Micros,
        now: Micros,
    ) -> Clearance {
        let Some(partition) =
            self.partitions.get(&self.partition_key(route)).filter(|_| now < self.heard + memory)
        else {
            return Ok(());
        };
        let gate = partition.pause.gate(now).and_then(|()| match self.concurrency {
            true => partition.slots.gate(self.terms.limit, now),
            false if self.reported => {
                partition.quota.gate(&self.terms, self.cost(route, cost), memory, now)
            }
            false => partition.slots.gate(None, now),
        });
        gate.map_err(|hold| Hold {
            policy: Some(self.name.clone()).filter(|name| self.reported && !name.is_empty()),
            remaining: partition.quota.remaining(),
            ..hold
        })
    }

    pub(super) fn stake(
        &mut self,
        id: u64,
        route: &Route,
        cost: Option<&Cost>,
        now: Micros,
    ) -> Stake {
        let (key, cost) = (self.partition_key(route), self.cost(route, cost));
        let partition = self.partition(key, now);
        partition.slots.take(now);
        Stake { policy: id, partition: key, claim: partition.quota.claim(cost, now) }
    }

    pub(super) fn release(&mut self, stake: &Stake, spent: bool) {
        if let Some(partition) = self.partitions.get_mut(&stake.partition) {
            partition.slots.free();
            partition.quota.release(stake.claim, spent);
        }
    }

    /// Whether an answer leaves far less than the earlier ones to such a request lead to expect.
    pub(super) fn is_odd(&self, report: &Reported, route: &Route, stake: Option<&Stake>) -> bool {
        let is_odd = |stake: &Stake| {
            let remaining_before = report.remaining?.saturating_add(report.cost.unwrap_or(0));
            Some(self.partitions.get(&stake.partition)?.quota.is_odd(stake.claim, remaining_before))
        };
        if !self.reported {
            return is_oddly_empty(report);
        }
        !self.concurrency
            && self.prices.contains_key(&route.shape)
            && stake.and_then(is_odd) == Some(true)
    }

    pub(super) fn is_reported(&self) -> bool {
        self.reported
    }

    /// Whether the report gives another limit than the last one did.
    pub(super) fn changes_limit(&self, report: &Reported) -> bool {
        self.reported
            && !self.is_split()
            && report.limit.is_some_and(|limit| self.terms.limit != Some(limit))
    }

    /// Takes in what a response says of the policy as a whole. `departed` is when its request was sent.
    pub(super) fn update(
        &mut self,
        report: &Reported,
        route: &Route,
        cost: u64,
        departed: Micros,
        now: Micros,
    ) {
        self.model = route.model.filter(|_| report.per_model);
        let reset = report.reset.map(Micros::from);
        // With no window given, the longest reset ever seen is the best guess at it.
        let window =
            report.window.map_or(self.terms.window.max(reset.unwrap_or_default()), Micros::from);
        let limit = report.limit.or(self
            .terms
            .limit
            .max(report.remaining.map(|remaining| remaining.saturating_add(cost))));
        self.terms = Terms { limit, window: window.max(Micros::SECOND), gradual: report.gradual };
        (self.reported, self.heard, self.concurrency) = (true, now, report.is_concurrency());
        self.unit.clone_from(&report.unit);

        // More is left than another object's answer allows, so it is not the same quota.
        let untouched = report.limit.is_some()
            && report.remaining.map(|remaining| remaining.saturating_add(cost)) == report.limit;
        let contradicts = |last: Last| {
            last.object != route.object
                && last.at <= departed
                && (untouched && now < last.shows_until
                    || report.remaining > last.remaining && now < last.frozen_until)
        };
        let apart = if self.concurrency {
            untouched && report.limit == Some(1)
        } else {
            self.last.is_some_and(contradicts)
        };
        if report.per_object {
            self.divide(Split::Objects);
        } else if apart && self.split == Split::Unknown {
            self.divide(Split::Guessed);
        }
        let until_reset = reset.unwrap_or_default() - Micros::SECOND;
        // A nameless quota with a reset and no window is the plain kind that comes back all at once.
        let plain = report.name.is_empty() && report.window.is_none() && !report.gradual;
        self.last = Some(Last {
            object: route.object,
            pattern: route.pattern,
            shape: route.shape,
            at: now,
            remaining: report.remaining,
            shows_until: departed + self.terms.time_for(cost).min(until_reset),
            frozen_until: if plain && report.remaining == Some(0) {
                departed + until_reset
            } else {
                Micros::ZERO
            },
        });
    }

    /// Takes in what a response says of its partition. Returns whether it seems to be of another.
    pub(super) fn observe(
        &mut self,
        report: &Reported,
        route: &Route,
        seen: Observation<'_>,
    ) -> bool {
        let Observation { stake, priced, refused, is_odd, departed, arrived, random } = seen;
        let (terms, key, now) = (self.terms, self.partition_key(route), arrived.1);
        let claim = stake.filter(|stake| stake.partition == key).map(|stake| stake.claim);
        let remaining = report.remaining.unwrap_or(u64::MAX);
        // Such a refusal may be for a higher price, or may have nothing to do with this quota.
        let is_unexplained =
            refused && remaining >= report.cost.or(priced).unwrap_or_else(|| self.price(route));
        if self.prices.len() >= MAX_PARTITIONS {
            self.prices.clear();
        }
        let price = self.prices.entry(route.shape).or_default();
        if priced.is_none() && !self.concurrency {
            let fall = claim.and_then(|claim| {
                self.partitions.get(&key)?.quota.fall(&terms, claim, report, now)
            });
            if is_odd { price.doubt(fall) } else { price.learn(report, fall, refused) }
        }
        let cost = priced.unwrap_or(price.units);
        let quota = &mut self.partition(key, now).quota;
        let swings = claim.is_some_and(|claim| quota.swings_back(&terms, claim, remaining, now));
        let is_short = claim.is_some_and(|claim| quota.is_short(claim, remaining));
        if !is_odd && (is_short || refused && !is_unexplained) {
            quota.contend(&terms, random, now);
        }
        let kind = match refused {
            _ if is_odd || is_unexplained => Kind::Odd,
            true => Kind::Refusal,
            false => Kind::Plain,
        };
        quota.observe(&terms, report, cost, kind, [departed, arrived]);
        swings && !self.concurrency
    }

    pub(super) fn pause(&mut self, route: &Route, hold: Hold, memory: Micros, now: Micros) {
        self.heard = now;
        let partition = self.partition(self.partition_key(route), now);
        partition.pause.extend(hold, memory, now);
        partition.slots.restart();
    }

    /// Starts to keep partitions apart. What was known of the one partition was known of the last route's.
    pub(super) fn divide(&mut self, split: Split) {
        if let (false, Some(Last { object, pattern, shape, .. }), Some(undivided)) =
            (self.is_split(), self.last, self.partitions.get(&0))
        {
            self.partitions.insert(
                split.key(object, pattern, shape),
                PartitionState { quota: undivided.quota.settled(), ..PartitionState::default() },
            );
        }
        self.split = split;
    }
}

/// Whether a first answer says that a large quota of requests is spent for a long time. A small burst
/// explains an empty quota, but comes back soon.
fn is_oddly_empty(report: &Reported) -> bool {
    let (Some(limit), Some(reset)) = (report.limit, report.reset) else { return false };
    let is_for_long = report
        .window
        .is_none_or(|window| reset.as_secs_f64() * limit as f64 > 8.0 * window.as_secs_f64());
    report.remaining == Some(0) && report.unit.is_none() && limit >= LARGE_QUOTA && is_for_long
}

/// The circumstances of one response's report on one policy.
#[derive(Clone, Copy)]
pub(super) struct Observation<'a> {
    pub(super) stake: Option<&'a Stake>,
    /// The price that the caller gave.
    pub(super) priced: Option<u64>,
    pub(super) refused: bool,
    pub(super) is_odd: bool,
    pub(super) departed: (u64, Micros),
    pub(super) arrived: (u64, Micros),
    pub(super) random: f64,
}
