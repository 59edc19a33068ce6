//! Exact edges and rare combinations, in memory and in Redis.

use std::time::Duration;

use tower_quota::Algorithm::{
    self, FixedWindow, LeakyBucket, SlidingLog, SlidingWindow, TokenBucket,
};
use tower_quota_core::conformance::Decided;
use tower_quota_core::{Adjust, End, Micros, Rule, Verdict};
use tower_quota_tests::redis::Redis;

use crate::both;

const DAY: u64 = 86_400;
const RATES: [Algorithm; 5] = [TokenBucket, LeakyBucket, FixedWindow, SlidingWindow, SlidingLog];

fn metered(rule: &mut Rule) {
    rule.keeps_previous = true;
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn late_spending_counts_from_the_first_microsecond_of_the_previous_window() {
    let server = Redis::start();
    for s in both(&server) {
        let charge = s.charge(s.open("p", FixedWindow, metered), "k", "99/10min", 1);
        s.advance(3 * 600 + 7);
        for (amount, age) in [(1, 7_000_000), (2, 7_000_001), (4, 607_000_000), (8, 607_000_001)] {
            s.spend_earlier(charge, amount, Micros(age), Micros::ZERO);
            s.peek(charge).await;
        }
        let standing = s.peek(charge).await.standing;
        assert_eq!((standing.used, standing.previous), (1, 2 + 4), "{s:?}");
    }
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn a_refund_of_an_entry_that_has_just_left_the_log_frees_nothing() {
    let server = Redis::start();
    for s in both(&server) {
        let charge = s.charge(s.open("p", SlidingLog, |_| {}), "k", "9/min", 1);
        s.advance(100);
        s.admit(charge).await;
        let refund = Adjust::Refund { amount: 1, age: Micros::from_seconds(60) };
        s.counters().adjust(&charge, refund).await.unwrap();
        assert_eq!(s.remaining(charge).await, 8, "{s:?}");
    }
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn debt_stops_at_a_bound_and_ends_with_its_window() {
    let server = Redis::start();
    for s in both(&server) {
        for (algorithm, wait) in [(FixedWindow, 60), (SlidingLog, 60), (SlidingWindow, 120)] {
            let charge = s.charge(s.open("p", algorithm, |_| {}), "k", "1/min", 1);
            for _ in 0..2 {
                s.counters().adjust(&charge, Adjust::spend(u64::MAX)).await.unwrap();
                let Decided { standing, verdict, .. } = s.peek(charge).await;
                let refused = Verdict::Refused { wait: Micros::from_seconds(wait) };
                assert_eq!((standing.used, verdict), (10u64.pow(15), refused), "{algorithm} {s:?}");
            }
        }
    }
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn a_reset_keeps_the_previous_total_only_of_a_metered_fixed_window() {
    let server = Redis::start();
    for s in both(&server) {
        for (algorithm, is_metered, previous) in [
            (FixedWindow, true, 5),
            (FixedWindow, false, 0),
            (SlidingWindow, true, 0),
            (SlidingWindow, false, 0),
        ] {
            let policy = s
                .open(&format!("{is_metered}"), algorithm, |rule| rule.keeps_previous = is_metered);
            let charge = |cost| s.charge(policy, "k", "9/min", cost);
            s.admit(charge(5)).await;
            s.advance(60);
            s.admit(charge(1)).await;
            s.reset(charge(1)).await;
            let standing = s.peek(charge(1)).await.standing;
            assert_eq!((standing.remaining, standing.previous), (9, previous), "{algorithm} {s:?}");
        }
    }
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn a_charge_that_is_sent_along_with_a_reset_keeps_its_refund() {
    let server = Redis::start();
    for s in both(&server) {
        for algorithm in [TokenBucket, FixedWindow, SlidingWindow, SlidingLog] {
            let charge = s.charge(s.open("p", algorithm, |_| {}), "k", "9/min", 2);
            s.admit(charge).await;
            let ((), forgotten, (), kept) = tokio::join!(biased; s.reset(charge), s.admit(charge), s.reset(charge), s.admit(charge));
            assert_eq!(s.settle(&forgotten, 0).await.remaining, 7, "{algorithm} {s:?}");
            assert_eq!(s.settle(&kept, 0).await.remaining, 9, "{algorithm} {s:?}");
        }
    }
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn only_a_leaky_bucket_says_that_a_place_is_lost() {
    let server = Redis::start();
    for s in both(&server) {
        for algorithm in RATES {
            let policy = s.open("p", algorithm, |rule| rule.max_wait = Micros::from_seconds(60));
            let charge = s.charge(policy, "k", "9/min", 1);
            let (first, last) = (s.admit(charge).await, s.admit(charge).await);
            s.advance(1);
            let mut lost = Vec::new();
            for decided in [first, last] {
                let ended = s.counters().end(&charge, decided.receipt.unwrap(), End::NeverRan);
                lost.push(ended.await.unwrap().receipt.is_some());
            }
            assert_eq!(lost, [algorithm == LeakyBucket, false], "{algorithm} {s:?}");
        }
    }
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn the_sum_in_flight_is_told_only_to_a_refundable_charge_whose_rule_asks() {
    let server = Redis::start();
    for s in both(&server) {
        for asks in [false, true] {
            let policy =
                s.open(&format!("{asks}"), TokenBucket, |rule| rule.reports_pending = asks);
            let mut charge = s.charge(policy, "k", "9/min", 2);
            charge.refundable = true;
            assert_eq!(s.admit(charge).await.standing.pending, if asks { 2 } else { 0 }, "{s:?}");
            charge.refundable = false;
            assert_eq!(s.peek(charge).await.standing.pending, 0, "{s:?}");
        }
    }
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn a_time_zone_moves_only_fixed_windows_of_whole_days() {
    let server = Redis::start();
    for s in both(&server) {
        // Berlin's clocks go forward on 29 March 2026.
        s.advance((31 + 28 + 28) * DAY + 12 * 3600);
        for (algorithm, limit, window) in [
            (FixedWindow, "9/day", 23 * 3600),
            (FixedWindow, "9/min", 60),
            (TokenBucket, "9/day", 24 * 3600),
            (SlidingWindow, "9/day", 24 * 3600),
        ] {
            let policy =
                s.open("p", algorithm, |rule| rule.timezone = "Europe/Berlin".parse().ok());
            assert_eq!(s.admit(s.charge(policy, "k", limit, 1)).await.window, window, "{s:?}");
        }
    }
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn a_change_of_time_zone_joins_the_sliver_of_a_day_to_the_next_and_loses_nothing() {
    let server = Redis::start();
    for zone in ["", "Africa/Abidjan"] {
        for s in both(&server) {
            let [tokyo, utc] = ["Asia/Tokyo", zone].map(|name| {
                s.open("p", FixedWindow, |rule| {
                    (rule.timezone, rule.keeps_previous) = (name.parse().ok(), true);
                })
            });
            let charge = |policy, cost| s.charge(policy, zone, "99/day", cost);
            let in_flight = s.admit(charge(tokyo, 5)).await;
            // Tokyo's day has ended at 15:00 in UTC.
            s.advance(16 * 3600);
            let first = s.admit(charge(utc, 1)).await;
            assert_eq!(first.reset, Micros::from_seconds(8 * 3600 + DAY), "{s:?}");
            s.settle(&in_flight, 3).await;
            s.settle(&first, 2).await;
            s.spend_earlier(charge(utc, 1), 4, Micros::from_seconds(60), Micros::ZERO);
            let standing = s.peek(charge(utc, 1)).await.standing;
            assert_eq!((standing.used, standing.previous), (2 + 4, 3), "{zone} {s:?}");
        }
    }
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn spending_means_nothing_to_slots() {
    let server = Redis::start();
    for s in both(&server) {
        let slot = s.charge(s.open("p", Algorithm::Concurrency, |_| {}), "k", "2", 1);
        s.admit(slot).await;
        s.spend_earlier(slot, 5, Micros::ZERO, Micros::ZERO);
        s.clock.advance(Duration::from_millis(1));
        assert_eq!(s.remaining(slot).await, 1, "{s:?}");
    }
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn a_block_holds_under_a_policy_that_starts_none_itself() {
    let server = Redis::start();
    for s in both(&server) {
        for (algorithm, limit) in [(TokenBucket, "9/min"), (Algorithm::Concurrency, "9")] {
            let charge = s.charge(s.open("p", algorithm, |_| {}), "k", limit, 1);
            s.counters().adjust(&charge, Adjust::Block(Micros::SECOND)).await.unwrap();
            assert_eq!(s.remaining(charge).await, 0, "{algorithm} {s:?}");
            assert!(s.admit(charge).await.refuses, "{algorithm} {s:?}");
        }
    }
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn a_buckets_debt_stops_growing_at_the_same_amount() {
    let (server, mut debts) = (Redis::start(), Vec::new());
    for s in both(&server) {
        let charge = s.charge(s.open("p", TokenBucket, |_| {}), "k", "9/min", 1);
        for _ in 0..3 {
            s.counters().adjust(&charge, Adjust::spend(u64::MAX)).await.unwrap();
            debts.push(s.peek(charge).await.standing.used);
        }
    }
    assert_eq!(debts, [1_000_000_000_000_000; 6]);
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn spending_that_was_refunded_without_a_receipt_starts_no_block() {
    let server = Redis::start();
    for s in both(&server) {
        let policy = s.open("p", FixedWindow, |rule| rule.block_for = Micros::from_seconds(3600));
        let mut charge = s.charge(policy, "k", "2/min", 2);
        s.admit(charge).await;
        s.counters()
            .adjust(&charge, Adjust::Refund { amount: 2, age: Micros::ZERO })
            .await
            .unwrap();
        charge.refundable = true;
        s.admit(charge).await;
        let wait = Micros::from_seconds(60);
        assert_eq!(s.admit(charge).await.verdict, Verdict::Refused { wait }, "{s:?}");
    }
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn four_slower_limits_on_one_key_are_kept_apart_and_further_ones_share_the_last_place() {
    let server = Redis::start();
    let mut answers = Vec::new();
    for s in both(&server) {
        let policy = s.open("p", TokenBucket, |_| {});
        let under = |count: u64, cost| {
            let mut charge = s.charge(policy, "k", &format!("{count}/hour"), cost);
            (charge.limit, charge.limits_vary) = (charge.limit.with_burst(1000).unwrap(), true);
            charge
        };
        // Each is faster than the one before, and spends more.
        let counts = [1, 30, 900, 27_000, 810_000, 24_300_000, 729_000_000];
        for (count, cost) in counts.into_iter().zip([1, 2, 4, 8, 16, 32, 64]) {
            s.admit(under(count, cost)).await;
        }
        let keys = server.keys();
        let notes = keys.iter().find(|key| key.ends_with(":notes"));
        let length = notes.map(|key| server.run::<usize>(&format!("STRLEN {key}")));
        answers.push((s.remaining(under(1, 1)).await, length));
    }
    // The notes have a head of 24 bytes, and 32 for each limit.
    assert_eq!(answers, [(873, None), (873, Some(24 + 4 * 32))]);
}
