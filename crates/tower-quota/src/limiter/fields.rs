//! From charges to the response's fields, rendering what recurs only once.

use std::sync::OnceLock;

use http::{HeaderMap, HeaderValue};
use tower_quota_core::{Algorithm, Charge, Clock, Micros, Verdict};
use tower_quota_wire::{Dialects, Quota, Rendered};

use super::compiled::Compiled;
use super::intern::intern;

/// Most callers have spent little, so this many standings from a full quota cover most responses.
const KEPT_STANDINGS: usize = 256;

type Slots<T> = Box<[OnceLock<T>]>;

#[derive(Debug)]
pub(super) struct Fields {
    dialects: Dialects,
    /// By a hash of the combination. The first to reach a slot keeps it, and a later one is
    /// rendered each time.
    combinations: Slots<Combination>,
    /// By position.
    alone: Slots<Alone>,
}

/// The fields of a policy that applies on its own, with its own limit and cost.
#[derive(Debug)]
struct Alone {
    policy: Option<HeaderValue>,
    /// By the units spent.
    standings: Slots<Option<HeaderValue>>,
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
        Self { dialects, combinations, alone: slots(policies.len()) }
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
        let mut rest = charges.clone();
        let alone = match (rest.next(), rest.next()) {
            (Some(only), None) => self.kept_alone(only, &policies[only.position as usize]),
            _ => None,
        };
        let rendered = alone.unwrap_or_else(|| Rendered {
            standings: None,
            policy: self.kept_combination(charges, quotas.clone()),
        });
        // Rounded up like the reset itself, so that the sum is never early.
        self.dialects.write(headers, quotas, rendered, || clock.now().utc.ceil_seconds());
    }

    /// While another request fits, `t` follows from `r`, except in a fixed window.
    #[inline(always)]
    fn kept_alone(&self, charge: &Charge, compiled: &Compiled) -> Option<Rendered<'_>> {
        let remaining = charge.outcome.remaining;
        let usual = charge.limit == compiled.limit
            && charge.cost == compiled.policy.effective_cost()
            && remaining >= charge.cost.max(1)
            && charge.account.rule().algorithm != Algorithm::FixedWindow;
        let spent = charge.limit.burst().checked_sub(remaining).filter(|_| usual)?;
        let quotas = || [quota(charge, compiled)].into_iter();
        let kept = self.alone[charge.position as usize].get_or_init(|| Alone {
            policy: self.dialects.policy_field(quotas()).map(intern),
            standings: slots(KEPT_STANDINGS),
        });
        let standings = usize::try_from(spent).ok().and_then(|spent| kept.standings.get(spent));
        let standings = standings.and_then(|slot| {
            slot.get_or_init(|| self.dialects.standings_field(quotas()).map(intern)).as_ref()
        });
        Some(Rendered { standings, policy: kept.policy.as_ref() })
    }

    #[inline]
    fn kept_combination<'c, 'q>(
        &self,
        charges: impl Iterator<Item = &'c Charge> + Clone,
        quotas: impl Iterator<Item = Quota<'q>>,
    ) -> Option<&HeaderValue> {
        let items =
            charges.map(|charge| (charge.position, charge.limit.count(), charge.outcome.window));
        let hash = items.clone().fold(0u64, |hash, (position, count, window)| {
            (hash ^ count ^ u64::from(position) << 40 ^ u64::from(window) << 20)
                .wrapping_mul(0x9e37_79b9_7f4a_7c15)
                .rotate_left(26)
        });
        let kept =
            self.combinations[hash as usize & (self.combinations.len() - 1)].get_or_init(|| {
                Combination {
                    items: items.clone().collect(),
                    value: self.dialects.policy_field(quotas).map(intern),
                }
            });
        kept.value.as_ref().filter(|_| items.eq(kept.items.iter().copied()))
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
