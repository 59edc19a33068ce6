//! From charges to the response's fields, rendering what recurs only once.

use std::sync::OnceLock;

use http::{HeaderMap, HeaderValue};
use tower_quota_core::{Algorithm, Charge, Clock, Micros, Verdict};
use tower_quota_wire::{Dialects, Quota, Rendered};

use super::compiled::Compiled;

/// Most callers have spent little, so this many standings from a full quota cover most responses.
const KEPT_STANDINGS: usize = 256;

type Slots<T> = Box<[OnceLock<T>]>;

#[derive(Debug)]
pub(super) struct Fields {
    dialects: Dialects,
    /// By a hash of the combination. The first to reach a slot keeps it, and a later one is
    /// rendered each time.
    combinations: Slots<Combination>,
    /// `RateLimit` for each policy on its own, by the units spent.
    standings: Slots<Slots<Option<HeaderValue>>>,
}

/// `RateLimit-Policy` for these positions, counts and windows.
#[derive(Debug)]
struct Combination {
    items: Vec<(u32, u64, u32)>,
    value: Option<HeaderValue>,
}

fn slots<T>(count: usize) -> Slots<T> {
    (0..count).map(|_| OnceLock::new()).collect()
}

impl Fields {
    pub(super) fn new(dialects: Dialects, policies: &[Compiled]) -> Self {
        let combinations = slots((8 * policies.len()).next_power_of_two().max(64));
        Self { dialects, combinations, standings: slots(policies.len()) }
    }

    #[inline(always)]
    pub(super) fn write<'c>(
        &self,
        headers: &mut HeaderMap,
        charges: impl Iterator<Item = &'c Charge> + Clone,
        policies: &[Compiled],
        clock: &dyn Clock,
    ) {
        let quotas =
            charges.clone().map(|charge| quota(charge, &policies[charge.position as usize]));
        let items = charges
            .clone()
            .map(|charge| (charge.position, charge.limit.count(), charge.outcome.window));
        let hash = items.clone().fold(0u64, |hash, (position, count, window)| {
            (hash ^ count ^ u64::from(position) << 40 ^ u64::from(window) << 20)
                .wrapping_mul(0x9e37_79b9_7f4a_7c15)
                .rotate_left(26)
        });
        let kept =
            self.combinations[hash as usize & (self.combinations.len() - 1)].get_or_init(|| {
                Combination {
                    items: items.clone().collect(),
                    value: self.dialects.policy_field(quotas.clone()),
                }
            });
        let policy = kept.value.as_ref().filter(|_| items.eq(kept.items.iter().copied()));

        let mut charges = charges;
        let standings = match (charges.next(), charges.next()) {
            (Some(only), None) => self.kept_standing(only, &policies[only.position as usize]),
            _ => None,
        };
        // Rounded up like the reset itself, so that the sum is never early.
        self.dialects.write(headers, quotas, Rendered { standings, policy }, || {
            clock.now().utc.ceil_seconds()
        });
    }

    /// While another request fits, `t` follows from `r`, except in a fixed window.
    #[inline(always)]
    fn kept_standing(&self, charge: &Charge, compiled: &Compiled) -> Option<&HeaderValue> {
        let remaining = charge.outcome.remaining;
        let usual = charge.limit == compiled.limit
            && charge.cost == compiled.policy.effective_cost()
            && remaining >= charge.cost.max(1)
            && charge.account.rule().algorithm != Algorithm::FixedWindow;
        let spent = charge
            .limit
            .burst()
            .checked_sub(remaining)
            .filter(|&spent| usual && spent < KEPT_STANDINGS as u64)?;
        let kept = self.standings[charge.position as usize].get_or_init(|| slots(KEPT_STANDINGS));
        kept[spent as usize]
            .get_or_init(|| self.dialects.standings_field([quota(charge, compiled)].into_iter()))
            .as_ref()
    }
}

#[inline(always)]
fn quota<'a>(charge: &Charge, compiled: &'a Compiled) -> Quota<'a> {
    let outcome = &charge.outcome;
    let reset = match outcome.verdict {
        Verdict::Refused { wait } => wait,
        _ => outcome.reset,
    };
    let floor = if outcome.remaining < charge.cost && !charge.is_slot() {
        Micros::SECOND
    } else {
        Micros::ZERO
    };
    Quota {
        name: &compiled.policy.name,
        unit: &compiled.unit,
        limit: charge.limit.count(),
        window: (!charge.is_slot()).then_some(outcome.window),
        remaining: outcome.remaining,
        reset: reset.max(floor).ceil_seconds(),
        cost: charge.cost,
    }
}
