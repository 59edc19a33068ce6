//! What is known of one partition's quota under one rate policy.
//!
//! Responses can arrive out of order, so the safe figure is the lowest `r` among the answers that
//! the server may have decided last, less all that is still in flight. An answer was not the last if
//! it had arrived before another answered request was sent.

use std::collections::VecDeque;

use tower_quota_core::Micros;
use tower_quota_wire::Reported;

use super::gate::{Clearance, PROBE, cautiously_not_before, not_before};
use super::moment::Moment;
use super::terms::Terms;

/// While others spend the same quota, at most this part of what is left is put in flight.
const CONTENDED_FRACTION: u64 = 8;
/// How many windows without a sign of others it takes to be alone again.
const CONTENDED_WINDOWS: u64 = 10;
/// Or how many answers in a row that leave plenty and show no sign of others.
const CALM_ANSWERS: u32 = 32;
/// An answer is odd if it leaves this many requests fewer than was expected.
const ODD_REQUESTS: u64 = 8;

#[derive(Debug, Default)]
pub(super) struct Quota {
    /// The answers that may have been decided last, by rising `remaining` and order of arrival.
    seen: VecDeque<Seen>,
    /// When the newest of the answered requests was sent.
    newest: Moment,
    /// The cost of the requests in flight, and their number.
    in_flight: u64,
    requests: u64,
    /// The cost of all requests ever sent, and their number.
    sent: u64,
    departures: u64,
    last_sent: Micros,
    /// Requests that cost nothing are counted apart, so that they hold up no others.
    free_requests: u64,
    last_free: Micros,
    /// How many may be in flight. It grows fast, but not at once: others may be starting too.
    ramp: u64,
    /// The most that was ever seen to be left.
    highest: u64,
    contended_since: Micros,
    contended_until: Micros,
    calm_answers: u32,
    /// The quota has fallen without a cause since it last rose without one.
    has_fallen: bool,
    /// A factor from 1 to 1.5, so that contenders fall out of step.
    stagger: f64,
}

#[derive(Clone, Copy, Debug)]
struct Seen {
    event: u64,
    at: Micros,
    remaining: u64,
    cost: u64,
    reset: Option<Micros>,
    kind: Kind,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Kind {
    Plain,
    /// Once its wait is over, the first request goes with no further delay.
    Refusal,
    /// No other answer confirms it, so a probe goes before its wait is over.
    Odd,
}

/// Bounds on one request's price, from how far the quota has fallen.
#[derive(Clone, Copy, Debug)]
pub(super) struct Fall {
    pub(super) least: u64,
    pub(super) most: Option<u64>,
    /// By how much it has risen instead.
    pub(super) rise: u64,
}

/// One request's claim on a quota.
#[derive(Clone, Copy, Debug)]
pub(super) struct Claim {
    pub(super) cost: u64,
    /// What was known to be left, and how many departures that had seen.
    before: Option<(Seen, u64)>,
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

    pub(super) fn gate(&self, terms: &Terms, cost: u64, memory: Micros, now: Micros) -> Clearance {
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
                cautiously_not_before(self.last_sent + PROBE, now)
            };
        };
        let (further, contended) = (seen.remaining / cost.max(1), now < self.contended_until);
        if seen.remaining < self.in_flight.saturating_add(cost) {
            if seen.remaining < cost {
                let until = seen.at + seen.wait(terms, cost);
                if seen.kind == Kind::Odd {
                    cautiously_not_before(until.min(seen.at.max(self.last_sent) + PROBE), now)?;
                } else {
                    not_before(until, now)?;
                }
            }
            if !self.is_idle() {
                // Their answers will say more. Failing that, a window later they count no longer.
                cautiously_not_before(self.last_sent + terms.window.max(PROBE), now)?;
            }
        } else if self.requests
            >= if contended { (further / CONTENDED_FRACTION).max(1) } else { self.ramp }
        {
            cautiously_not_before(self.last_sent + PROBE, now)?;
        }
        // The emptier the quota, the slower each contender goes. Together they settle at its
        // rate with some left over, however many they are.
        let comfortable = self.comfortable(cost);
        let goes_first = seen.kind != Kind::Plain && self.is_idle();
        if contended && further < comfortable && !goes_first {
            let gap = terms.time_for(cost).0 as f64 * comfortable as f64 / (further + 1) as f64
                * self.stagger;
            // The gaps start short, so that a few wrong answers are soon found out.
            let longest =
                (self.last_sent - self.contended_since).max(PROBE).min(Micros(terms.window.0 / 2));
            cautiously_not_before(self.last_sent + Micros(gap as u64).min(longest), now)?;
        }
        Ok(())
    }

    /// Lets `most` requests that only seem to cost nothing be in flight.
    pub(super) fn trial_gate(&self, most: u64, now: Micros) -> Clearance {
        if self.free_requests < most {
            Ok(())
        } else {
            cautiously_not_before(self.last_free + PROBE, now)
        }
    }

    /// With this many requests left, nobody has to slow down.
    fn comfortable(&self, cost: u64) -> u64 {
        (self.highest / cost.max(1) / 2).max(CONTENDED_FRACTION)
    }

    pub(super) fn claim(&mut self, cost: u64, now: Micros) -> Claim {
        let before = self.seen.front().map(|seen| (*seen, self.departures - self.requests));
        if cost == 0 {
            (self.free_requests, self.last_free) = (self.free_requests + 1, now);
        } else {
            self.departures += 1;
            (self.in_flight, self.sent) =
                (self.in_flight.saturating_add(cost), self.sent.wrapping_add(cost));
            (self.requests, self.last_sent) = (self.requests + 1, now);
        }
        Claim { cost, before, floor: self.remaining().unwrap_or(0), sent: self.sent }
    }

    /// Ends a claim. One whose answer says nothing of this quota may still have been `spent`.
    pub(super) fn release(&mut self, claim: Claim, spent: bool) {
        let requests = if claim.cost == 0 { &mut self.free_requests } else { &mut self.requests };
        *requests = requests.saturating_sub(1);
        self.in_flight = self.in_flight.saturating_sub(claim.cost);
        if spent {
            self.seen
                .iter_mut()
                .for_each(|seen| seen.remaining = seen.remaining.saturating_sub(claim.cost));
        }
    }

    /// `departed` is when the request was sent, and `arrived` when its answer came.
    pub(super) fn observe(
        &mut self,
        terms: &Terms,
        report: &Reported,
        cost: u64,
        kind: Kind,
        [departed, arrived]: [Moment; 2],
    ) {
        // Some APIs say how much is left only when it is little.
        let remaining = report.remaining.unwrap_or(u64::MAX / 2);
        if departed.time + terms.window + terms.window < self.newest.time {
            return;
        }
        self.newest = self.newest.max(departed);
        self.seen.retain(|seen| seen.event > self.newest.event && seen.remaining < remaining);
        self.seen.push_back(Seen {
            event: arrived.event,
            at: arrived.time,
            remaining,
            // The reset that a free request is told is the time until one unit is back.
            cost: cost.max(1),
            reset: report.reset.map(Micros::from),
            kind,
        });
        let is_calm = remaining / cost.max(1) >= self.comfortable(cost);
        self.calm_answers = if is_calm { self.calm_answers.saturating_add(1) } else { 0 };
        if self.calm_answers > CALM_ANSWERS {
            self.contended_until = Micros::ZERO;
        }
        self.ramp =
            self.ramp.saturating_add(3).max(4).max(remaining / cost.max(1) / CONTENDED_FRACTION);
        self.highest =
            self.highest.max(remaining.min(terms.limit.unwrap_or(u64::MAX).saturating_mul(2)));
    }

    /// How the quota has fallen since the last figure that was known when the request was sent.
    pub(super) fn fall(
        &self,
        terms: &Terms,
        claim: Claim,
        report: &Reported,
        now: Micros,
    ) -> Option<Fall> {
        let ((before, departures), remaining) = (claim.before?, report.remaining?);
        let fallen = before.remaining.checked_sub(remaining);
        let least = fallen.unwrap_or(0).div_ceil(self.departures.saturating_sub(departures).max(1));
        // A burst can be above the limit, and a sliding log can give back a whole price at once.
        let all_spent = report
            .limit
            .filter(|&limit| self.highest <= limit)
            .map(|limit| limit.saturating_sub(remaining));
        let with_refill = fallen
            .filter(|&fallen| fallen > 0 || report.limit.is_none())
            .map(|fallen| fallen.saturating_add(terms.refill(now - before.at)));
        Some(Fall {
            least,
            most: all_spent.into_iter().chain(with_refill).min(),
            rise: remaining.saturating_sub(before.remaining),
        })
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

    /// Whether so much more has been spent that the answer may be wrong. A second such answer is not odd.
    pub(super) fn is_odd(&self, claim: Claim, remaining: u64) -> bool {
        let margin = claim.cost.max(1).saturating_mul(ODD_REQUESTS);
        self.is_short(claim, remaining.saturating_add(margin))
            && !self.seen.iter().any(|seen| seen.kind == Kind::Odd)
    }

    /// Whether the quota has now risen before its time, having fallen without a cause before.
    pub(super) fn swings_back(
        &mut self,
        terms: &Terms,
        claim: Claim,
        remaining: u64,
        now: Micros,
    ) -> bool {
        self.has_fallen |= self.is_short(claim, remaining);
        let has_risen = claim.before.is_some_and(|(before, _)| {
            let most = before.remaining.saturating_add(terms.refill(now - before.at));
            remaining > most.saturating_add(claim.cost)
                && now + Micros::SECOND < before.at + before.reset.unwrap_or_default()
        });
        has_risen && std::mem::take(&mut self.has_fallen)
    }

    /// Notes that others spend the same quota, which slows the pace for a while.
    pub(super) fn contend(&mut self, terms: &Terms, random: f64, now: Micros) {
        if now >= self.contended_until {
            self.contended_since = now;
        }
        self.contended_until = now + Micros(terms.window.0.saturating_mul(CONTENDED_WINDOWS));
        (self.stagger, self.calm_answers) = (1.0 + random / 2.0, 0);
        self.seen
            .iter_mut()
            .filter(|seen| seen.kind == Kind::Odd)
            .for_each(|seen| seen.kind = Kind::Plain);
    }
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
        let spreads = reset.ceil_seconds() == terms.time_for(self.remaining).ceil_seconds();
        if self.remaining < self.cost {
            // The reset is the server's own figure for a request like that one.
            reset + terms.time_for(cost.saturating_sub(self.cost)).min(terms.window - reset)
        } else if spreads {
            terms.time_for(lacking)
        } else {
            reset
        }
    }
}
