//! What a policy learns from one answer.

use tower_quota_core::Micros;
use tower_quota_wire::Reported;

use super::{MAX_PARTITIONS, Policy, Stake};
use crate::pace::free::Sign;
use crate::pace::last::Last;
use crate::pace::moment::Moment;
use crate::pace::quota::Kind;
use crate::pace::route::Route;
use crate::pace::split::Split;
use crate::pace::terms::Terms;

const LARGE_QUOTA: u64 = 1000;

impl Policy {
    /// Whether an answer leaves far less than the earlier ones to such a request lead to expect.
    pub(in crate::pace) fn is_odd(
        &self,
        report: &Reported,
        route: &Route,
        stake: Option<&Stake>,
    ) -> bool {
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

    pub(in crate::pace) fn is_reported(&self) -> bool {
        self.reported
    }

    /// Whether the report gives another limit than the last one did.
    pub(in crate::pace) fn changes_limit(&self, report: &Reported) -> bool {
        self.reported
            && !self.is_split()
            && report.limit.is_some_and(|limit| self.terms.limit != Some(limit))
    }

    /// Takes in what a response says of the policy as a whole. `departed` is when its request was sent.
    pub(in crate::pace) fn update(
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

        let cost = report.cost.unwrap_or(cost);
        let untouched = report.limit.is_some()
            && report.remaining.map(|remaining| remaining.saturating_add(cost)) == report.limit;
        let apart = if self.concurrency {
            untouched && report.limit == Some(1)
        } else {
            self.last
                .is_some_and(|last| last.contradicts(report, route, untouched, [departed, now]))
        };
        if report.per_object {
            self.divide(Split::Objects);
        } else if apart && self.split == Split::Unknown {
            self.divide(Split::Guessed);
        }
        self.last = Some(Last::new(report, route, &self.terms, cost, [departed, now]));
    }

    /// Takes in whether an admitted request seems to have cost nothing. It comes before `update`.
    pub(in crate::pace) fn weigh(
        &mut self,
        report: &Reported,
        route: &Route,
        stake: Option<&Stake>,
        [departed, now]: [Micros; 2],
    ) {
        let (Some(remaining), None) = (report.remaining, report.cost) else { return };
        let key = self.partition_key(route);
        let is_idle = self.partitions.get(&key).is_none_or(|partition| partition.quota.is_idle());
        let on_trial = stake.is_some_and(|stake| stake.claim.cost == 0);
        // A free route also looks like one with a quota of its own, so a guess at that does not count.
        let last = self
            .last
            .filter(|last| self.split == Split::Guessed || last.partition_key(self.split) == key);
        self.free.note_traffic(route.shape, now);
        let sign = last.and_then(|last| {
            let is_alone = self.free.is_one_route_since(last.departed)
                || is_idle && last.came_before(departed);
            last.sign(remaining, route, is_alone, on_trial, [departed, now])
        });
        let is_full = remaining > 0 && report.limit == Some(remaining);
        if let Some(sign) = sign.or(is_full.then_some(Sign::Full)) {
            self.free.weigh(route.shape, sign);
        }
    }

    /// Takes in what a response says of its partition. Returns whether the quota has swung back.
    pub(in crate::pace) fn observe(
        &mut self,
        report: &Reported,
        route: &Route,
        seen: Observation<'_>,
    ) -> bool {
        let Observation { stake, priced, refused, is_odd, departed, arrived, random } = seen;
        let (terms, key, now) = (self.terms, self.partition_key(route), arrived.time);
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
pub(in crate::pace) struct Observation<'a> {
    pub(in crate::pace) stake: Option<&'a Stake>,
    /// The price that the caller gave.
    pub(in crate::pace) priced: Option<u64>,
    pub(in crate::pace) refused: bool,
    pub(in crate::pace) is_odd: bool,
    pub(in crate::pace) departed: Moment,
    pub(in crate::pace) arrived: Moment,
    pub(in crate::pace) random: f64,
}
