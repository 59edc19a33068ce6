//! Which routes seem to cost nothing, in the dialects that do not say.
//!
//! A refill can hide a price, so this is only a guess. Such a route is paced like any other until it
//! would have to wait. Then it is sent on trial, a few at a time, and one refusal ends the trials.

use std::collections::HashMap;

use tower_quota_core::Micros;

const MAX_ROUTES: usize = 1024;
/// How many signs of no cost it takes to outweigh a refusal, or a long run of falls.
const DISTRUST: i64 = 8;

/// What one answer suggests about its route's price.
#[derive(Clone, Copy, Debug)]
pub(super) enum Sign {
    /// It was admitted, and the whole limit is left. A burst above the limit can explain that too.
    Full,
    /// It was admitted, and the quota stayed as it was.
    Unchanged,
    /// It was admitted although nothing was left.
    AdmittedWhenSpent,
    Fell,
    /// It was taken to be free, and was refused.
    Refused,
}

/// By the shape of each route.
#[derive(Debug, Default)]
pub(super) struct FreeRoutes {
    routes: HashMap<u64, Evidence>,
    /// The shape of the last request to leave or come back, and when that was last another.
    shape: Option<u64>,
    switched_at: Option<Micros>,
}

#[derive(Clone, Copy, Debug, Default)]
struct Evidence {
    /// Above zero, the route seems free.
    score: i64,
    /// It has been admitted with nothing left, so a fall is others' spending.
    is_proven: bool,
    was_refused: bool,
}

impl FreeRoutes {
    /// A request has left or come back.
    pub(super) fn note_traffic(&mut self, shape: u64, now: Micros) {
        if self.shape.replace(shape).is_some_and(|before| before != shape) {
            self.switched_at = Some(now);
        }
    }

    /// Whether all traffic from `start` on has been to one route.
    pub(super) fn is_one_route_since(&self, start: Micros) -> bool {
        self.switched_at < Some(start)
    }

    pub(super) fn weigh(&mut self, shape: u64, sign: Sign) {
        if self.routes.len() >= MAX_ROUTES && !self.routes.contains_key(&shape) {
            self.routes.clear();
        }
        let route = self.routes.entry(shape).or_default();
        match sign {
            Sign::Full if route.score > 0 => {}
            Sign::Full | Sign::Unchanged => route.score += 1,
            Sign::AdmittedWhenSpent => {
                (route.score, route.is_proven) = (route.score.max(0) + 1, true);
            }
            Sign::Fell if route.is_proven => {}
            Sign::Fell => route.score = (route.score.min(0) - 1).max(-DISTRUST),
            Sign::Refused => {
                *route = Evidence { score: -DISTRUST, is_proven: false, was_refused: true };
            }
        }
    }

    /// How many requests may be on trial at once. `is_hinted` if the caller says that this one is free.
    pub(super) fn trials(&self, shape: u64, is_hinted: bool) -> u64 {
        let route = self.routes.get(&shape).copied().unwrap_or_default();
        route.score.max(i64::from(is_hinted && !route.was_refused)).unsigned_abs()
    }

    /// Whether the guess rests on more than one sign that may be chance.
    pub(super) fn is_sure(&self, shape: u64) -> bool {
        self.routes.get(&shape).is_some_and(|route| route.score > 1)
    }

    pub(super) fn is_proven(&self, shape: u64) -> bool {
        self.routes.get(&shape).is_some_and(|route| route.is_proven)
    }

    pub(super) fn any(&self) -> bool {
        self.routes.values().any(|route| route.score > 0)
    }
}
