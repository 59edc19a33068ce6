//! What every store has to do. Each scenario gets a fresh store on a manual clock.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use tower_quota::{Algorithm, Limit, ManualClock, Store};
use tower_quota_core::{Account, Charge, KeyPart, Micros, Outcome, Rule, Verdict};

use crate::model::RATE_ALGORITHMS;

/// Makes one test of each scenario. `$make` is an async function from a clock to a [`Subject`].
#[macro_export]
macro_rules! conformance_suite {
    ($make:expr $(, #[$attribute:meta])?) => {
        $crate::conformance_suite!(@each $make, [$(#[$attribute])?],
            a_limit_admits_its_count_and_refills
            charges_are_committed_all_or_none
            partitions_policies_and_periods_are_apart
            a_new_count_applies_to_kept_spending
            a_cost_above_the_capacity_is_too_large
            a_peek_spends_nothing_and_a_reset_forgets
            a_refund_returns_only_what_still_counts
            a_cancelled_charge_costs_nothing_and_mints_nothing
            overlapping_refunds_lose_no_refill_and_mint_none
            a_refund_keeps_the_final_charges_made_meanwhile
            after_a_cut_in_the_rate_the_wait_is_still_exact
            a_shortfall_becomes_debt
            only_the_last_place_in_a_leaky_queue_returns
            only_settled_spending_starts_a_block
            a_block_that_a_reload_adds_holds_for_known_keys
            a_free_request_changes_nothing_that_follows
            a_block_on_request_only_ever_lengthens
            a_shadow_rule_stops_nothing
            slots_are_held_until_released
            waiters_get_slots_in_order_of_arrival
            a_waiter_keeps_its_place_through_a_reset_and_before_a_newcomer
            a_month_is_the_calendar_month
            fast_odd_and_huge_rates_are_exact
        );
    };
    (@each $make:expr, $attributes:tt, $($name:ident)*) => {
        $($crate::conformance_suite!(@one $make, $attributes, $name);)*
    };
    (@one $make:expr, [$($attribute:tt)*], $name:ident) => {
        #[tokio::test]
        $($attribute)*
        async fn $name() {
            $crate::conformance::$name(&$make(tower_quota::ManualClock::new()).await).await;
        }
    };
}

pub struct Subject {
    pub store: Arc<dyn Store>,
    pub clock: ManualClock,
    /// Whatever has to outlive the scenario, such as a server.
    pub keep: Box<dyn Send + Sync>,
}

impl Subject {
    pub fn open(
        &self,
        name: &str,
        algorithm: Algorithm,
        change: impl FnOnce(&mut Rule),
    ) -> Account {
        let mut rule = Rule::new(name, algorithm);
        change(&mut rule);
        self.store.open(rule)
    }

    pub fn charge(&self, account: &Account, key: &str, limit: &str, cost: u64) -> Charge {
        let limit: Limit = limit.parse().unwrap();
        Charge::new(account.clone(), self.store.partition(&[KeyPart::from(key)]), limit, cost)
    }

    /// A charge under a rule of its own, whose capacity is the limit's count.
    fn plain(&self, algorithm: Algorithm, limit: &str, cost: u64) -> Charge {
        let account = self.open("p", algorithm, |rule| {
            let (count, period) = limit.split_once('/').unwrap_or(("1", "0s"));
            let period = Micros::from(tower_quota_core::parse_duration(period).unwrap_or_default());
            let count: u64 = count.parse().unwrap();
            rule.max_wait = Micros(period.0 - period.0 / count);
        });
        self.charge(&account, "k", limit, cost)
    }

    pub async fn admit(&self, charge: &Charge) -> Charge {
        self.store.admit(vec![charge.clone()]).await.remove(0)
    }

    pub async fn admitted(&self, charge: &Charge, times: usize) -> usize {
        let mut admitted = 0;
        for _ in 0..times {
            admitted += usize::from(!self.admit(charge).await.refuses());
        }
        admitted
    }

    pub async fn remaining(&self, charge: &Charge) -> u64 {
        self.store.peek(charge).await.remaining
    }

    fn advance(&self, seconds: u64) {
        self.clock.advance(Duration::from_secs(seconds));
    }
}

fn refused(seconds: u64) -> Verdict {
    Verdict::Refused { wait: Micros::from_seconds(seconds) }
}

fn together<const N: usize>(charges: [&Charge; N]) -> Vec<Charge> {
    let mut charges = charges.map(Charge::clone).to_vec();
    (0..).zip(&mut charges).for_each(|(position, charge)| charge.position = position);
    charges
}

pub async fn a_limit_admits_its_count_and_refills(s: &Subject) {
    for (algorithm, wait) in RATE_ALGORITHMS.into_iter().zip([12, 12, 60, 72, 60]) {
        let charge = s.plain(algorithm, "5/60s", 1);
        assert_eq!(s.admitted(&charge, 8).await, 5, "{algorithm}");
        assert_eq!(s.admit(&charge).await.outcome.verdict, refused(wait), "{algorithm}");
        s.advance(120);
        assert_eq!(s.admitted(&charge, 8).await, 5, "{algorithm}");
    }
}

pub async fn charges_are_committed_all_or_none(s: &Subject) {
    for algorithm in RATE_ALGORITHMS {
        let site = s.plain(algorithm, "10/60s", 1);
        let user =
            s.charge(&s.open("user", Algorithm::TokenBucket, |_| {}), algorithm.name(), "2/min", 1);
        for round in 0..10 {
            let decided = s
                .store
                .admit(together(if round % 2 == 0 { [&site, &user] } else { [&user, &site] }))
                .await;
            assert_eq!(decided.iter().map(|charge| charge.position).collect::<Vec<_>>(), [0, 1]);
            assert!(decided.iter().all(|charge| charge.outcome.receipt.is_some() == (round < 2)));
        }
        assert_eq!(s.remaining(&site).await, 8, "{algorithm}");
    }
}

pub async fn partitions_policies_and_periods_are_apart(s: &Subject) {
    let account = s.open("p", Algorithm::TokenBucket, |_| {});
    assert_eq!(s.admitted(&s.charge(&account, "a", "1/day", 1), 2).await, 1);
    for other in [
        s.charge(&account, "b", "1/day", 1),
        s.charge(&account, "a", "1/hour", 1),
        s.charge(&s.open("q", Algorithm::TokenBucket, |_| {}), "a", "1/day", 1),
        s.charge(&s.open("p", Algorithm::SlidingLog, |_| {}), "a", "1/day", 1),
        s.charge(
            &s.open("p", Algorithm::TokenBucket, |rule| rule.key = "tenant".into()),
            "a",
            "1/day",
            1,
        ),
    ] {
        assert_eq!(s.admitted(&other, 2).await, 1, "{other:?}");
    }
    let reopened = s.charge(&s.open("P", Algorithm::TokenBucket, |_| {}), "a", "1/day", 1);
    assert_eq!(s.admitted(&reopened, 1).await, 0);

    let key = |parts: &[&str]| {
        s.store.partition(&parts.iter().map(|&part| part.into()).collect::<Vec<_>>())
    };
    assert_ne!(key(&["ab", "c"]), key(&["a", "bc"]));
    assert_ne!(key(&["a", "b"]), key(&["a\0\0\0\0\0\0\0\0b"]));
    assert_ne!(key(&["abcd"]), s.store.partition(&[KeyPart::Address((*b"abcd").into())]));
}

pub async fn a_new_count_applies_to_kept_spending(s: &Subject) {
    for algorithm in [
        Algorithm::TokenBucket,
        Algorithm::FixedWindow,
        Algorithm::SlidingWindow,
        Algorithm::SlidingLog,
    ] {
        let account = s.open("p", algorithm, |_| {});
        let under = |limit| s.charge(&account, "k", limit, 1);
        assert_eq!(s.admitted(&under("5/min"), 9).await, 5);
        assert_eq!(s.admitted(&under("10/min"), 3).await, 3);
        assert_eq!(s.remaining(&under("10/min")).await, 2, "{algorithm}");
        assert_eq!(s.remaining(&under("4/min")).await, 0, "{algorithm}");
    }
}

pub async fn a_cost_above_the_capacity_is_too_large(s: &Subject) {
    for algorithm in RATE_ALGORITHMS {
        // For a new key, and then for a known one.
        let fitting = s.plain(algorithm, "10/60s", 5);
        for _ in 0..2 {
            for cost in [11, u64::MAX] {
                let verdict = s.admit(&s.plain(algorithm, "10/60s", cost)).await.outcome.verdict;
                assert_eq!(verdict, Verdict::TooLarge);
            }
            assert_eq!(s.admitted(&fitting, 1).await, 1, "{algorithm}");
        }
        assert_eq!(s.admitted(&fitting, 1).await, 0, "{algorithm}");
    }
}

pub async fn a_peek_spends_nothing_and_a_reset_forgets(s: &Subject) {
    for algorithm in RATE_ALGORITHMS {
        let charge = s.plain(algorithm, "2/60s", 1);
        assert_eq!([s.remaining(&charge).await, s.remaining(&charge).await], [2, 2]);
        assert_eq!(s.admitted(&charge, 3).await, 2);
        s.store.reset(&charge).await.unwrap();
        assert_eq!(s.admitted(&charge, 3).await, 2, "{algorithm}");
    }
}

pub async fn a_refund_returns_only_what_still_counts(s: &Subject) {
    for algorithm in RATE_ALGORITHMS {
        let charge = s.plain(algorithm, "10/60s", 10);
        let first = s.admit(&charge).await;
        assert_eq!(s.store.settle(&first, 4).await.remaining, 6, "{algorithm}");
        s.advance(120);

        let slow = s.admit(&charge).await;
        s.advance(120);
        assert_eq!(s.admitted(&charge, 1).await, 1);
        assert_eq!(s.store.settle(&slow, 0).await.remaining, 0, "{algorithm} minted quota");
    }
    // Half of the charge has refilled and been spent again, so half comes back.
    s.advance(120);
    let slow = s.admit(&s.plain(Algorithm::TokenBucket, "10/60s", 10)).await;
    s.advance(30);
    assert_eq!(s.admitted(&s.plain(Algorithm::TokenBucket, "10/60s", 5), 2).await, 1);
    assert_eq!(s.store.settle(&slow, 0).await.remaining, 5);
    // The window that was charged is now the previous one.
    s.advance(90);
    let slow = s.admit(&s.plain(Algorithm::SlidingWindow, "10/60s", 10)).await;
    s.advance(60);
    assert_eq!(s.store.settle(&slow, 3).await.remaining, 7);
}

pub async fn a_cancelled_charge_costs_nothing_and_mints_nothing(s: &Subject) {
    let spend = |cost| s.plain(Algorithm::TokenBucket, "10/10s", cost);
    let _backlog = s.admit(&spend(8)).await;
    let cancelled = s.admit(&spend(1)).await;
    s.advance(3);
    s.store.cancel(&cancelled);
    assert_eq!(s.remaining(&spend(1)).await, 5);

    s.advance(5);
    let refilled = s.admit(&spend(2)).await;
    s.advance(2);
    s.admit(&spend(10)).await;
    s.store.cancel(&refilled);
    assert_eq!(s.remaining(&spend(1)).await, 0);
}

pub async fn overlapping_refunds_lose_no_refill_and_mint_none(s: &Subject) {
    let mut charge = s.plain(Algorithm::TokenBucket, "10/10s", 1);
    charge.provisional = true;
    let open =
        async |count| futures_util::future::join_all((0..count).map(|_| s.admit(&charge))).await;
    let settle = async |charges: &[Charge], price| {
        futures_util::future::join_all(
            charges.iter().map(|charge| s.store.settle(charge, price).into_future()),
        )
        .await
    };
    settle(&open(4).await, 1).await;
    let parallel = open(6).await;
    s.advance(2);
    settle(&parallel, 0).await;
    assert_eq!(s.remaining(&charge).await, 8);

    // A backlog that is refunded at once does not keep the charges behind it alive.
    s.advance(10);
    let (decoys, slow) = (open(5).await, open(5).await);
    settle(&decoys, 0).await;
    s.advance(5);
    let _spent_again = open(10).await;
    settle(&slow, 0).await;
    assert_eq!(s.remaining(&charge).await, 0);
}

pub async fn a_refund_keeps_the_final_charges_made_meanwhile(s: &Subject) {
    let last = s.plain(Algorithm::TokenBucket, "10/1h", 3);
    let mut open = last.clone();
    open.provisional = true;
    let open = s.admit(&open).await;
    s.admit(&last).await;
    assert_eq!(s.store.settle(&open, 0).await.remaining, 7);
}

pub async fn after_a_cut_in_the_rate_the_wait_is_still_exact(s: &Subject) {
    let account = s.open("p", Algorithm::TokenBucket, |_| {});
    s.advance(100);
    s.admit(&s.charge(&account, "k", "60/min", 60)).await;
    let cut = s.charge(&account, "k", "1/min", 1);
    assert_eq!(s.admit(&cut).await.outcome.verdict, refused(60));
    s.advance(60);
    assert_eq!(s.admitted(&cut, 2).await, 1);
}

pub async fn a_shortfall_becomes_debt(s: &Subject) {
    for (algorithm, wait) in RATE_ALGORITHMS.into_iter().zip([126, 126, 60, 102, 60]) {
        let charge = s.plain(algorithm, "10/60s", 1);
        let Outcome { remaining, verdict, .. } = s.store.settle(&s.admit(&charge).await, 30).await;
        assert_eq!((remaining, verdict), (0, refused(wait)), "{algorithm}");
        s.store.reset(&charge).await.unwrap();
        let bottomless = s.store.settle(&s.admit(&charge).await, u64::MAX).await;
        assert!(matches!(bottomless.verdict, Verdict::Refused { .. }), "{algorithm}");
    }
}

pub async fn only_the_last_place_in_a_leaky_queue_returns(s: &Subject) {
    let charge = s.plain(Algorithm::LeakyBucket, "6/60s", 1);
    let delayed = |seconds| Verdict::Admitted { delay: Micros::from_seconds(seconds) };
    let mut queue = Vec::new();
    for place in 0..4 {
        queue.push(s.admit(&charge).await);
        assert_eq!(queue[place].outcome.verdict, delayed(10 * place as u64));
    }
    s.advance(5);
    s.store.settle(&queue[1], 0).await;
    assert_eq!(s.store.peek(&charge).await.verdict, delayed(35));
    s.store.settle(&queue[3], 0).await;
    s.store.settle(&queue[2], 0).await;
    assert_eq!(s.store.peek(&charge).await.verdict, delayed(15));
}

pub async fn only_settled_spending_starts_a_block(s: &Subject) {
    for algorithm in [
        Algorithm::TokenBucket,
        Algorithm::FixedWindow,
        Algorithm::SlidingWindow,
        Algorithm::SlidingLog,
    ] {
        let account = s.open("p", algorithm, |rule| rule.block_for = Micros::from_seconds(3600));
        let mut charge = s.charge(&account, "k", "2/min", 1);
        charge.provisional = true;
        let pending = [s.admit(&charge).await, s.admit(&charge).await];
        assert_eq!(s.admitted(&charge, 3).await, 0);
        s.store.settle(&pending[0], 0).await;
        s.store.settle(&pending[1], 1).await;
        let last = s.admit(&charge).await;
        assert!(!last.refuses(), "{algorithm} blocked on charges in flight");
        s.store.settle(&last, 1).await;

        assert_eq!(s.admit(&charge).await.outcome.verdict, refused(3600), "{algorithm}");
        s.advance(3599);
        let Outcome { verdict, remaining, .. } = s.admit(&charge).await.outcome;
        assert_eq!((verdict, remaining), (refused(1), 0), "{algorithm}");
        s.advance(1);
        assert_eq!(s.admitted(&charge, 3).await, 2, "{algorithm}");
    }
}

pub async fn a_block_that_a_reload_adds_holds_for_known_keys(s: &Subject) {
    let before = s.plain(Algorithm::TokenBucket, "2/10s", 1);
    s.admit(&before).await;
    s.advance(10);
    let account =
        s.open("p", Algorithm::TokenBucket, |rule| rule.block_for = Micros::from_seconds(99));
    let after = s.charge(&account, "k", "2/10s", 1);
    assert_eq!(s.admitted(&after, 2).await, 2);
    assert_eq!(s.admit(&after).await.outcome.verdict, refused(99));
}

pub async fn a_free_request_changes_nothing_that_follows(s: &Subject) {
    // Past the first sweep, which would drop what a free request leaves.
    s.admit(&s.plain(Algorithm::TokenBucket, "1/1s", 0)).await;
    for algorithm in RATE_ALGORITHMS {
        let free = s.plain(algorithm, "5/60s", 0);
        assert_eq!(s.admitted(&free, 9).await, 9);
        assert_eq!(s.admitted(&s.plain(algorithm, "5/60s", 1), 9).await, 5, "{algorithm}");
    }
}

pub async fn a_block_on_request_only_ever_lengthens(s: &Subject) {
    let charge = s.plain(Algorithm::TokenBucket, "10/60s", 1);
    s.store.block(&charge, Micros::from_seconds(30));
    s.store.block(&charge, Micros::from_seconds(10));
    assert_eq!(s.admit(&charge).await.outcome.verdict, refused(30));
    s.store.reset(&charge).await.unwrap();
    assert_eq!(s.admitted(&charge, 11).await, 10);
}

pub async fn a_shadow_rule_stops_nothing(s: &Subject) {
    let enforced = s.plain(Algorithm::TokenBucket, "3/60s", 1);
    let shadow = |name, limit| {
        s.charge(&s.open(name, Algorithm::TokenBucket, |rule| rule.shadow = true), "k", limit, 1)
    };
    let (tight, loose) = (shadow("tight", "1/min"), shadow("loose", "9/min"));
    for round in 0..5 {
        let decided = s.store.admit(together([&tight, &enforced, &loose])).await;
        let committed: Vec<_> =
            decided.iter().map(|charge| charge.outcome.receipt.is_some()).collect();
        assert_eq!(committed, [round < 1, round < 3, round < 3]);
    }
}

pub async fn slots_are_held_until_released(s: &Subject) {
    let (slot, rate) =
        (s.plain(Algorithm::Concurrency, "2", 1), s.plain(Algorithm::TokenBucket, "9/1h", 1));
    let first = s.store.admit(together([&slot, &rate])).await;
    assert_eq!(first[0].outcome.remaining, 1);
    let _second = s.admit(&slot).await;
    assert_eq!(s.store.admit(together([&slot, &rate])).await[0].outcome.verdict, refused(1));
    assert_eq!(s.remaining(&rate).await, 8);
    s.store.reset(&slot).await.unwrap();
    let without_a_slot = s.admit(&slot).await;
    s.store.release(&without_a_slot);
    assert_eq!(s.admitted(&slot, 1).await, 0);
    s.store.release(&first[0]);
    assert_eq!(s.admitted(&slot, 2).await, 1);
}

pub async fn waiters_get_slots_in_order_of_arrival(s: &Subject) {
    let account =
        s.open("p", Algorithm::Concurrency, |rule| rule.max_wait = Micros::from_seconds(3));
    let slot = s.charge(&account, "k", "1", 1);
    let rate = s.plain(Algorithm::FixedWindow, "9/1h", 1);
    let held = s.admit(&slot).await;
    let mut waiting = Vec::new();
    for _ in 0..4 {
        waiting.push(s.store.admit(together([&slot, &rate])).into_future());
        assert!(waiting.last_mut().unwrap().now_or_never().is_none());
        // A round trip, so that each has joined the queue before the next arrives.
        assert_eq!(s.remaining(&rate).await, 9);
    }
    let [gone, first, second, late] = waiting.try_into().ok().unwrap();
    drop(gone);
    let (late, second) = (tokio::spawn(late), tokio::spawn(second));
    s.store.release(&held);
    let first = first.await;
    assert!(!first[0].refuses() && !second.is_finished());
    s.store.release(&first[0]);
    assert!(!second.await.unwrap()[0].refuses());
    s.advance(3);
    assert!(late.await.unwrap()[0].refuses());
    assert_eq!(s.remaining(&rate).await, 7);
}

pub async fn a_waiter_keeps_its_place_through_a_reset_and_before_a_newcomer(s: &Subject) {
    let account =
        s.open("p", Algorithm::Concurrency, |rule| rule.max_wait = Micros::from_seconds(3));
    let slot = s.charge(&account, "k", "1", 1);
    let held = s.admit(&slot).await;
    let mut waiter = s.store.admit(together([&slot])).into_future();
    assert!((&mut waiter).now_or_never().is_none());
    s.store.reset(&slot).await.unwrap();
    s.store.release(&held);
    let mut newcomer = s.store.admit(together([&slot])).into_future();
    assert!((&mut newcomer).now_or_never().is_none());
    assert!(!waiter.await[0].refuses());
}

pub async fn a_month_is_the_calendar_month(s: &Subject) {
    let charge = s.charge(&s.open("p", Algorithm::FixedWindow, |_| {}), "k", "1/month", 1);
    let year = |february| [31, february, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31];
    for days in [year(28), year(28), year(29)].concat() {
        let outcome = s.admit(&charge).await.outcome;
        assert_eq!(
            (outcome.window, outcome.reset),
            (days * 86_400, Micros::from_seconds(u64::from(days) * 86_400))
        );
        s.advance(u64::from(days) * 86_400 - 1);
        assert_eq!(s.admit(&charge).await.outcome.verdict, refused(1));
        s.advance(1);
    }
}

pub async fn fast_odd_and_huge_rates_are_exact(s: &Subject) {
    let account = s.open("p", Algorithm::TokenBucket, |_| {});
    let mut fast = s.charge(&account, "fast", "2000/s", 1);
    fast.limit = fast.limit.with_burst(20).unwrap();
    assert_eq!(s.admitted(&fast, 30).await, 20);
    s.clock.advance(Duration::from_millis(5));
    assert_eq!(s.admitted(&fast, 30).await, 10);

    // The bucket never fills, so any rounding would add up.
    let odd = s.charge(&account, "odd", "7/min", 1);
    let mut admitted = s.admitted(&odd, 7).await;
    for _ in 0..600 {
        s.advance(1);
        admitted += s.admitted(&odd, 1).await;
    }
    assert_eq!(admitted, 7 + 70);

    for algorithm in [
        Algorithm::TokenBucket,
        Algorithm::FixedWindow,
        Algorithm::SlidingWindow,
        Algorithm::SlidingLog,
    ] {
        let account = s.open("huge", algorithm, |_| {});
        let huge = |cost| s.charge(&account, "k", "1000000000000/366d", cost);
        assert_eq!(s.admit(&huge(999_999_999_999)).await.outcome.remaining, 1, "{algorithm}");
        assert_eq!(s.admitted(&huge(1), 2).await, 1, "{algorithm}");
    }
}
