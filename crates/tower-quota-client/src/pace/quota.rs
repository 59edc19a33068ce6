//! What is known of one partition's quota under one rate policy.
//!
//! The safe figure is the `r` of the request that the server decided last, less all that is still
//! in flight. Which request that was cannot be seen, since responses overtake each other. But it
//! was none that had come back before another answered one left, so the least `r` of the rest is
//! never too high.

use std::collections::VecDeque;

use tower_quota_core::Micros;
use tower_quota_wire::Reported;

use super::gate::{Gate, PROBE, not_before, rather_not_before};

/// While others spend the same quota, at most this part of what is left is put in flight.
const CONTENDED_SHARE: u64 = 8;
/// How many windows without a sign of others it takes to be alone again.
const CONTENDED_WINDOWS: u64 = 10;

#[derive(Debug, Default)]
pub(super) struct Quota {
    /// The answers that may have been decided last, by rising `remaining` and order of arrival.
    seen: VecDeque<Seen>,
    /// When the newest of the answered requests left, by the state's count of events and in time.
    newest: (u64, Micros),
    in_flight: u64,
    requests: u64,
    sent: u64,
    departures: u64,
    last_sent: Micros,
    /// How many may be in flight. It grows fast, but not at once: others may be starting too.
    ramp: u64,
    highest: u64,
    contended_until: Micros,
    /// A factor from 1 to 1.5, so that contenders fall out of step.
    stagger: f64,
    /// The last answer was a refusal, whose own wait is all the caution that is needed.
    pub(super) just_refused: bool,
}

#[derive(Clone, Copy, Debug)]
struct Seen {
    event: u64,
    at: Micros,
    remaining: u64,
    cost: u64,
    reset: Option<Micros>,
}

/// The policy's limit, as far as it is known.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Terms {
    pub(super) limit: Option<u64>,
    pub(super) window: Micros,
    pub(super) gradual: bool,
}

impl Terms {
    pub(super) fn time_for(&self, units: u64) -> Micros {
        let time = u128::from(self.window.0) * u128::from(units)
            / u128::from(self.limit.unwrap_or(1).max(1));
        Micros(time.try_into().unwrap_or(u64::MAX))
    }
}

/// One request's claim on a quota.
#[derive(Clone, Copy, Debug)]
pub(super) struct Claim {
    pub(super) cost: u64,
    /// What was known to be left, and how many departures that had seen.
    before: Option<(u64, u64)>,
    /// `r` can be no lower than this less all that was sent after it, unless others spend too.
    floor: u64,
    sent: u64,
}

impl Quota {
    pub(super) fn remaining(&self) -> Option<u64> {
        self.seen.front().map(|seen| seen.remaining.saturating_sub(self.in_flight))
    }

    pub(super) fn is_idle(&self) -> bool {
        self.requests == 0
    }

    pub(super) fn gate(&self, terms: &Terms, cost: u64, memory: Micros, now: Micros) -> Gate {
        let fresh = |seen: &&Seen| {
            now < seen.at
                + (terms.window + terms.window)
                    .max(seen.reset.unwrap_or_default() + PROBE)
                    .min(memory)
        };
        let Some(seen) = self.seen.front().filter(fresh) else {
            return if self.is_idle() {
                Ok(())
            } else {
                rather_not_before(self.last_sent + PROBE, now)
            };
        };
        let (further, contended) = (seen.remaining / cost.max(1), now < self.contended_until);
        if seen.remaining < self.in_flight.saturating_add(cost) {
            if seen.remaining < cost {
                not_before(seen.at + seen.wait(terms, cost), now)?;
            }
            if !self.is_idle() {
                // Their answers will say more. Failing that, a window later they count no longer.
                rather_not_before(self.last_sent + terms.window.max(PROBE), now)?;
            }
        } else if self.requests
            >= if contended { (further / CONTENDED_SHARE).max(1) } else { self.ramp }
        {
            rather_not_before(self.last_sent + PROBE, now)?;
        }
        // The emptier the quota, the slower each contender goes. Together they settle at its
        // rate with some left over, however many they are.
        let comfortable = (self.highest / cost.max(1) / 2).max(CONTENDED_SHARE);
        if contended && further < comfortable && !(self.just_refused && self.is_idle()) {
            let gap = terms.time_for(cost).0 as f64 * comfortable as f64 / (further + 1) as f64
                * self.stagger;
            rather_not_before(
                self.last_sent + Micros(gap as u64).min(Micros(terms.window.0 / 2)),
                now,
            )?;
        }
        Ok(())
    }

    pub(super) fn claim(&mut self, cost: u64, now: Micros) -> Claim {
        let before =
            self.seen.front().map(|seen| (seen.remaining, self.departures - self.requests));
        self.departures += 1;
        (self.in_flight, self.sent) =
            (self.in_flight.saturating_add(cost), self.sent.wrapping_add(cost));
        (self.requests, self.last_sent) = (self.requests + 1, now);
        Claim { cost, before, floor: self.remaining().unwrap_or(0), sent: self.sent }
    }

    /// Ends a claim. One whose answer says nothing of this quota may still have been `spent`.
    pub(super) fn release(&mut self, claim: Claim, spent: bool) {
        (self.in_flight, self.requests) =
            (self.in_flight.saturating_sub(claim.cost), self.requests.saturating_sub(1));
        if spent {
            self.seen
                .iter_mut()
                .for_each(|seen| seen.remaining = seen.remaining.saturating_sub(claim.cost));
        }
    }

    /// `left` is when the request left, and `arrived` when its answer came.
    pub(super) fn observe(
        &mut self,
        terms: &Terms,
        report: &Reported,
        cost: u64,
        left: (u64, Micros),
        arrived: (u64, Micros),
    ) {
        let Some(remaining) = report.remaining else {
            // Some APIs say how much is left only when it is little.
            return self.observe(terms, &with_remaining(report, u64::MAX / 2), cost, left, arrived);
        };
        if left.1 + terms.window + terms.window < self.newest.1 {
            return;
        }
        self.newest = self.newest.max(left);
        self.seen.retain(|seen| seen.event > self.newest.0 && seen.remaining < remaining);
        self.seen.push_back(Seen {
            event: arrived.0,
            at: arrived.1,
            remaining,
            cost,
            reset: report.reset.map(Micros::from),
        });
        self.ramp =
            self.ramp.saturating_add(3).max(4).max(remaining / cost.max(1) / CONTENDED_SHARE);
        self.highest =
            self.highest.max(remaining.min(terms.limit.unwrap_or(u64::MAX).saturating_mul(2)));
    }

    /// The least that the requests since the last known figure have cost on average.
    pub(super) fn drop_per_request(&self, claim: Claim, remaining: u64) -> Option<u64> {
        let (before, departures) = claim.before?;
        Some(
            before
                .saturating_sub(remaining)
                .div_ceil(self.departures.saturating_sub(departures).max(1)),
        )
    }

    /// What is known, with everything in flight taken as spent.
    pub(super) fn settled(&self) -> Self {
        let less = |seen: &Seen| Seen {
            remaining: seen.remaining.saturating_sub(self.in_flight),
            ..*seen
        };
        Self { seen: self.seen.iter().map(less).collect(), ramp: self.ramp, ..Self::default() }
    }

    /// Whether more has been spent than this client's own requests explain.
    pub(super) fn is_short(&self, claim: Claim, remaining: u64) -> bool {
        remaining.saturating_add(self.sent.wrapping_sub(claim.sent)) < claim.floor
    }

    pub(super) fn contend(&mut self, terms: &Terms, random: f64, now: Micros) {
        self.contended_until = now + Micros(terms.window.0.saturating_mul(CONTENDED_WINDOWS));
        self.stagger = 1.0 + random / 2.0;
    }
}

fn with_remaining(report: &Reported, remaining: u64) -> Reported {
    let mut report = report.clone();
    report.remaining = Some(remaining);
    report
}

impl Seen {
    /// The time from this answer until `cost`, which is more than it left, fits.
    fn wait(&self, terms: &Terms, cost: u64) -> Micros {
        let lacking = cost.min(terms.limit.unwrap_or(cost)).saturating_sub(self.remaining);
        let Some(reset) = self.reset else { return terms.time_for(lacking) };
        if terms.gradual {
            let spent = terms.limit.map_or(lacking, |limit| limit.saturating_sub(self.remaining));
            return Terms { limit: Some(spent), window: reset, gradual: true }
                .time_for(lacking)
                .min(reset);
        }
        let spreads = self.remaining >= self.cost
            && reset.ceil_seconds() == terms.time_for(self.remaining).ceil_seconds();
        match self.remaining < self.cost {
            // The reset is the server's own figure for a request like that one.
            true => {
                reset + terms.time_for(cost.saturating_sub(self.cost)).min(terms.window - reset)
            }
            false if spreads => terms.time_for(lacking),
            false => reset,
        }
    }
}
