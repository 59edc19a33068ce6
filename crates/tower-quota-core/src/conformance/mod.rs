//! The tests that every [`Store`] should pass. Each panics if the store does not.
//!
//! ```
//! use std::sync::Arc;
//! use tower_quota_core::MemoryStore;
//!
//! tower_quota_core::conformance_tests!(|clock| MemoryStore::with_clock(Arc::new(clock)));
//! ```
#![expect(missing_docs, reason = "each test's name says what it checks")]

mod blocks;
mod endings;
mod orders;
mod periods;
mod rates;

use std::sync::Arc;
use std::time::Duration;

pub use self::blocks::*;
pub use self::endings::*;
pub use self::orders::*;
pub use self::periods::*;
pub use self::rates::*;
use crate::Algorithm::{self, FixedWindow, LeakyBucket, SlidingLog, SlidingWindow, TokenBucket};
use crate::sync::{Mutex, lock};
use crate::{
    Adjust, BoxFuture, Charge, Counters, End, Limit, ManualClock, Micros, Outcome, Receipt, Rule,
    Standing, Store, Verdict,
};

const RATES: [Algorithm; 5] = [TokenBucket, LeakyBucket, FixedWindow, SlidingWindow, SlidingLog];
const WITHOUT_QUEUES: [Algorithm; 4] = [TokenBucket, FixedWindow, SlidingWindow, SlidingLog];

/// Makes a `#[tokio::test]` of each conformance test. `$make` turns a [`ManualClock`] into a
/// [`Store`] that is empty and goes by that clock.
///
/// Start with `without_queues` for a store in which no request waits for a slot.
#[macro_export]
macro_rules! conformance_tests {
    (@each $make:expr, $attributes:tt, $($name:ident)*) => {
        $($crate::conformance_tests!(@one $make, $attributes, $name);)*
    };
    (@one $make:expr, [$($attribute:tt)*], $name:ident) => {
        #[tokio::test]
        $($attribute)*
        async fn $name() {
            $crate::conformance::$name(&$crate::conformance::Subject::new($make)).await;
        }
    };
    (without_queues $make:expr $(, #[$attribute:meta])?) => {
        $crate::conformance_tests!(@each $make, [$(#[$attribute])?],
            a_limit_admits_its_count_and_refills
            charges_are_committed_all_or_none
            keys_policies_and_periods_are_apart
            a_new_count_applies_to_kept_spending
            a_cost_above_the_capacity_is_too_large
            a_peek_spends_nothing_and_a_reset_forgets
            after_a_cut_in_the_rate_the_wait_is_still_exact
            a_free_request_changes_nothing_that_follows
            a_shadow_rule_stops_nothing
            a_month_is_the_calendar_month
            quarters_and_years_count_from_the_callers_date
            a_lifetime_never_renews_and_starts_no_block
            a_leaky_bucket_passes_its_burst_and_queues_the_rest
            fast_odd_and_huge_rates_are_exact
            a_refund_returns_only_what_still_counts
            a_cancelled_charge_costs_nothing_and_mints_nothing
            overlapping_refunds_lose_no_refill_and_mint_none
            a_refund_keeps_the_final_charges_made_meanwhile
            a_shortfall_becomes_debt
            a_refund_from_before_a_reset_mints_nothing
            a_faster_limit_on_a_marked_key_erases_nothing
            earlier_spending_counts_only_where_it_still_would
            a_refund_with_no_receipt_comes_off_the_spending_of_its_time
            spending_after_the_fact_counts_toward_a_block
            each_slower_limit_keeps_its_spending_through_a_faster_ones_changes
            a_refusal_of_a_slot_starts_no_block
            spending_that_is_set_aside_lasts_as_long_as_the_slowest_limit_needs
            only_the_last_place_in_a_leaky_queue_returns
            only_settled_spending_starts_a_block
            an_excused_key_is_refused_but_not_blocked
            a_refusal_says_if_only_charges_in_flight_have_caused_it
            a_block_that_a_reload_adds_holds_for_known_keys
            a_block_on_request_only_ever_lengthens
            blocks_grow_until_a_quiet_time_has_passed
            lifting_a_block_or_a_reset_forgets_the_offences
            offences_from_elsewhere_count_once
            slots_are_held_until_released
            orders_are_kept_replaced_and_deleted
        );
    };
    ($make:expr $(, #[$attribute:meta])?) => {
        $crate::conformance_tests!(without_queues $make $(, #[$attribute])?);
        $crate::conformance_tests!(@each $make, [$(#[$attribute])?],
            waiters_get_slots_in_order_of_arrival
            a_waiter_keeps_its_place_through_a_reset_and_before_a_newcomer
        );
    };
}

/// A store under test. A failure of the store is a panic.
pub struct Subject {
    pub clock: ManualClock,
    store: Box<dyn Store>,
    opened: Mutex<(Vec<Rule>, Arc<dyn Counters>)>,
}

/// A charge with its outcome.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Decided {
    pub charge: Charge,
    pub verdict: Verdict,
    pub refuses: bool,
    pub remaining: u64,
    pub reset: Micros,
    pub window: u32,
    pub standing: Standing,
    pub receipt: Option<Receipt>,
    pub offences: u16,
}

impl Decided {
    fn new(charge: Charge, Outcome { verdict, standing, receipt, offences, .. }: Outcome) -> Self {
        let standing @ Standing { remaining, reset, window, .. } = standing.expect("a standing");
        let refuses = verdict.is_refusal();
        Self { charge, verdict, refuses, remaining, reset, window, standing, receipt, offences }
    }
}

impl Subject {
    pub fn new<S: Store>(make: impl FnOnce(ManualClock) -> S) -> Self {
        let clock = ManualClock::new();
        let store = Box::new(make(clock.clone()));
        Self { opened: Mutex::new((Vec::new(), store.open(&[]))), store, clock }
    }

    /// Opens the store again with one more rule, and returns the rule's index.
    pub fn open(&self, name: &str, algorithm: Algorithm, change: impl FnOnce(&mut Rule)) -> usize {
        let (rules, counters) = &mut *lock(&self.opened);
        rules.push(Rule::new(name, algorithm));
        rules.last_mut().map(change);
        *counters = self.store.open(rules);
        rules.len() - 1
    }

    pub fn counters(&self) -> Arc<dyn Counters> {
        Arc::clone(&lock(&self.opened).1)
    }

    pub fn charge(&self, policy: usize, key: &str, limit: &str, cost: u64) -> Charge {
        Charge::new(policy, self.counters().hash(&[key.into()]), limit.parse().unwrap(), cost)
    }

    /// A charge under a rule whose capacity is the limit's count.
    fn simple(&self, algorithm: Algorithm, text: &str, cost: u64) -> Charge {
        let limit: Limit = text.parse().unwrap();
        let period = limit.period().length().0;
        let policy = self
            .open("p", algorithm, |rule| rule.max_wait = Micros(period - period / limit.count()));
        self.charge(policy, "k", text, cost)
    }

    pub fn admit_all(&self, charges: &[Charge]) -> BoxFuture<Vec<Decided>> {
        let (reply, charges) = (self.counters().admit(charges), charges.to_vec());
        let decided = |(charge, outcome)| Decided::new(charge, outcome);
        reply
            .map(move |outcomes| charges.into_iter().zip(outcomes.unwrap()).map(decided).collect())
            .into_future()
    }

    pub async fn admit(&self, charge: Charge) -> Decided {
        self.admit_all(&[charge]).await[0]
    }

    /// How many of `times` equal requests are admitted.
    pub async fn admitted(&self, charge: Charge, times: usize) -> usize {
        let mut admitted = 0;
        for _ in 0..times {
            admitted += usize::from(!self.admit(charge).await.refuses);
        }
        admitted
    }

    pub async fn peek(&self, charge: Charge) -> Decided {
        Decided::new(charge, self.counters().peek(&charge).await.unwrap())
    }

    pub async fn remaining(&self, charge: Charge) -> u64 {
        self.peek(charge).await.remaining
    }

    pub async fn settle(&self, &Decided { charge, receipt, .. }: &Decided, price: u64) -> Decided {
        Decided::new(
            charge,
            self.counters().end(&charge, receipt.unwrap(), End::Price(price)).await.unwrap(),
        )
    }

    /// Takes a charge back or frees its slot, without waiting for the reply.
    pub fn cancel(&self, decided: &Decided) {
        decided.receipt.map(|receipt| self.counters().end(&decided.charge, receipt, End::NeverRan));
    }

    pub fn block(&self, charge: Charge, span: Micros) {
        drop(self.counters().adjust(&charge, Adjust::Block(span)));
    }

    pub fn spend_earlier(&self, charge: Charge, amount: u64, age: Micros, refill_delay: Micros) {
        drop(self.counters().adjust(&charge, Adjust::Spend { amount, age, refill_delay }));
    }

    pub async fn reset(&self, charge: Charge) {
        self.counters().adjust(&charge, Adjust::Reset).await.unwrap();
    }

    pub fn advance(&self, seconds: u64) {
        self.clock.advance(Duration::from_secs(seconds));
    }
}

impl std::fmt::Debug for Subject {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.store.fmt(f)
    }
}

fn refused(seconds: u64) -> Verdict {
    Verdict::Refused { wait: Micros::from_seconds(seconds) }
}
