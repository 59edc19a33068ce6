use std::sync::Arc;

use tower_quota::{Algorithm, MemoryStore};
use tower_quota_core::conformance::Subject;
use tower_quota_core::internal::Saved;
use tower_quota_core::{Charge, Micros, State};
use tower_quota_tests::api::now;

mod conformance {
    use super::*;

    tower_quota_core::conformance_tests!(|clock| MemoryStore::with_clock(Arc::new(clock)));
}

struct Capped {
    subject: Subject,
    store: MemoryStore,
    policy: usize,
    limit: &'static str,
}

impl Capped {
    fn new(algorithm: Algorithm, max_keys: usize, limit: &'static str) -> Self {
        let mut store = MemoryStore::new();
        let subject = Subject::new(|clock| {
            store = MemoryStore::with_clock(Arc::new(clock));
            store.clone()
        });
        let policy = subject.open("p", algorithm, |rule| rule.max_keys = max_keys);
        Self { subject, store, policy, limit }
    }

    fn charge(&self, key: impl std::fmt::Display) -> Charge {
        self.subject.charge(self.policy, &key.to_string(), self.limit, 1)
    }

    fn admitted(&self, key: impl std::fmt::Display, times: usize) -> usize {
        now(self.subject.admitted(self.charge(key), times))
    }

    fn remaining(&self, key: impl std::fmt::Display) -> u64 {
        now(self.subject.remaining(self.charge(key)))
    }

    fn flood(&self, keys: usize) {
        assert_eq!(
            (0..keys).map(|key| self.admitted(format_args!("flood {key}"), 1)).sum::<usize>(),
            keys,
            "a newcomer was refused"
        );
    }

    fn advance(&self, seconds: u64) {
        self.subject.clock.advance(std::time::Duration::from_secs(seconds));
    }
}

#[test]
fn a_flood_stays_under_the_cap_and_frees_no_throttled_caller() {
    for (algorithm, limit, max_keys, keys) in [
        (Algorithm::TokenBucket, "5/hour", 1000, 100_000),
        (Algorithm::TokenBucket, "1/hour", 1000, 20_000),
        (Algorithm::FixedWindow, "1/hour", 10_000, 40_000),
        (Algorithm::SlidingWindow, "5/hour", 2, 1000),
        (Algorithm::SlidingLog, "5/hour", 100, 5000),
    ] {
        let capped = Capped::new(algorithm, max_keys, limit);
        capped.admitted("throttled", 9);
        capped.flood(keys);
        assert!((max_keys / 2..=max_keys).contains(&capped.store.keys()), "{algorithm}");
        assert_eq!(capped.admitted("throttled", 1), 0, "{algorithm} {limit}");
    }
}

#[test]
fn a_store_nearly_full_of_throttled_callers_keeps_them_all() {
    let capped = Capped::new(Algorithm::TokenBucket, 100, "2/hour");
    (0..95).for_each(|key| _ = capped.admitted(key, 2));
    capped.flood(2000);
    assert_eq!((0..95).map(|key| capped.remaining(key)).sum::<u64>(), 0);
}

#[test]
fn eviction_takes_the_refilled_then_the_lightest_then_the_newest() {
    let capped = Capped::new(Algorithm::SlidingLog, 4, "10/20s");
    capped.admitted("refilled", 10);
    capped.advance(15);
    for (key, spent) in [("older", 2), ("heavy", 6), ("newer", 2)] {
        capped.admitted(key, spent);
    }
    capped.advance(5);
    let held = || ["older", "heavy", "newer"].map(|key| capped.remaining(key) < 10);
    for (newcomer, expected) in
        [("a", [true, true, true]), ("b", [true, true, false]), ("c", [false, true, false])]
    {
        capped.admitted(newcomer, 9);
        assert_eq!(held(), expected, "after {newcomer}");
    }
}

#[test]
fn blocked_callers_go_last_and_requests_in_flight_never() {
    let capped = Capped::new(Algorithm::TokenBucket, 3, "2/hour");
    let mut in_flight = capped.charge("in flight");
    in_flight.refundable = true;
    now(capped.subject.admit(in_flight));
    capped.subject.block(capped.charge("blocked"), Micros::from_seconds(60));
    (0..500).for_each(|key| assert_eq!(capped.admitted(key, 3), 2));
    assert_eq!([capped.remaining("in flight"), capped.remaining("blocked")], [1, 0]);
}

#[test]
fn shares_of_a_large_limit_are_told_apart() {
    let capped = Capped::new(Algorithm::TokenBucket, 2, "1000000/hour");
    for (key, cost) in [("light", 60_000), ("heavy", 70_000), ("newcomer", 1)] {
        let mut charge = capped.charge(key);
        charge.cost = cost;
        now(capped.subject.admit(charge));
    }
    assert_eq!([capped.remaining("light"), capped.remaining("heavy")], [1_000_000, 930_000]);
}

#[test]
fn a_blocked_caller_outlasts_an_older_throttled_one() {
    let capped = Capped::new(Algorithm::TokenBucket, 2, "1/hour");
    capped.admitted("throttled", 1);
    capped.subject.block(capped.charge("blocked"), Micros::from_seconds(60));
    capped.flood(1);
    assert_eq!([capped.remaining("throttled"), capped.remaining("blocked")], [1, 0]);
}

#[test]
fn a_free_request_leaves_nothing_in_a_log() {
    let capped = Capped::new(Algorithm::SlidingLog, 10, "1/min");
    let mut free = capped.charge("k");
    free.cost = 0;
    capped.subject.cancel(&now(capped.subject.admit(free)));
    assert_eq!(capped.store.keys(), 0);
}

#[test]
fn slots_outnumber_the_cap_rather_than_shut_anyone_out() {
    let capped = Capped::new(Algorithm::Concurrency, 3, "1");
    let held: Vec<_> = (0..10).map(|key| now(capped.subject.admit(capped.charge(key)))).collect();
    assert!(held.iter().all(|charge| !charge.refuses));
    assert_eq!((0..10).map(|key| capped.admitted(key, 1)).sum::<usize>(), 0);
    held.iter().for_each(|charge| capped.subject.cancel(charge));
    assert_eq!(capped.store.keys(), 0);
}

#[test]
fn a_lowered_cap_is_reached_as_newcomers_arrive() {
    let capped = Capped::new(Algorithm::TokenBucket, 5000, "5/hour");
    (0..5000).for_each(|key| _ = capped.admitted(key, 1));
    let _reloaded = capped.subject.open("p", Algorithm::TokenBucket, |rule| rule.max_keys = 100);
    capped.flood(200);
    assert!(capped.store.keys() <= 100);
}

#[test]
fn traffic_under_any_policy_sweeps_out_refilled_keys_and_no_others() {
    let capped = Capped::new(Algorithm::TokenBucket, 1_000_000, "1/min");
    capped.flood(20_000);
    capped.advance(40);
    capped.admitted("recent", 1);
    capped.advance(20);
    let other = capped.subject.charge(
        capped.subject.open("other", Algorithm::TokenBucket, |_| {}),
        "k",
        "1/day",
        1,
    );
    now(capped.subject.admitted(other, 200));
    capped.advance(30);
    now(capped.subject.admitted(other, 200));
    assert_eq!((capped.store.keys(), capped.remaining("recent")), (2, 0));
}

#[test]
fn a_refusal_stores_nothing() {
    let capped = Capped::new(Algorithm::TokenBucket, 10, "1/min");
    let other = capped.subject.charge(
        capped.subject.open("other", Algorithm::SlidingLog, |_| {}),
        "k",
        "1/day",
        1,
    );
    capped.admitted("spent", 1);
    now(capped.subject.admit_all(&[capped.charge("spent"), other]));
    assert_eq!(capped.store.keys(), 1);
    assert_eq!(now(capped.subject.remaining(other)), 1);
}

#[test]
fn an_unknown_or_repeated_policy_is_an_error_and_no_deadlock() {
    let capped = Capped::new(Algorithm::TokenBucket, 10, "9/min");
    capped.admitted("k", 1);
    let mut unknown = capped.charge("k");
    unknown.policy = 7;
    for charges in [vec![capped.charge("k"), capped.charge("k")], vec![unknown]] {
        assert!(now(capped.subject.counters().admit(&charges)).is_err());
    }
    assert_eq!(capped.remaining("k"), 8);
}

#[test]
fn making_room_under_one_policy_loses_nothing_under_another() {
    let capped = Capped::new(Algorithm::TokenBucket, 10, "99/hour");
    let small = capped.subject.open("small", Algorithm::TokenBucket, |rule| rule.max_keys = 2);
    for key in 0..10 {
        let newcomer = capped.subject.charge(small, &key.to_string(), "9/hour", 1);
        now(capped.subject.admit_all(&[capped.charge("k"), newcomer]));
    }
    assert_eq!(capped.remaining("k"), 89);
}

#[test]
fn no_blocked_caller_is_evicted_along_with_throttled_ones() {
    let capped = Capped::new(Algorithm::TokenBucket, 64, "1/hour");
    (0..62).for_each(|key| capped.subject.block(capped.charge(key), Micros::from_seconds(60)));
    capped.flood(10);
    assert_eq!((0..62).map(|key| capped.remaining(key)).sum::<u64>(), 0);
}

#[test]
fn a_caller_with_too_little_left_for_its_price_is_kept_as_a_throttled_one() {
    let capped = Capped::new(Algorithm::TokenBucket, 2, "10/hour");
    let mut costly = capped.charge("costly");
    costly.cost = 6;
    now(capped.subject.admit(costly));
    capped.admitted("heavier", 9);
    capped.flood(1);
    assert_eq!([capped.remaining("costly"), capped.remaining("heavier")], [4, 10]);
}

#[test]
fn a_store_with_requests_in_flight_and_others_stays_under_its_cap() {
    let capped = Capped::new(Algorithm::TokenBucket, 3, "2/hour");
    let mut in_flight = capped.charge("in flight");
    in_flight.refundable = true;
    now(capped.subject.admit(in_flight));
    capped.flood(50);
    assert_eq!(capped.store.keys(), 3);
}

#[test]
fn a_sweep_reaches_every_policy() {
    let capped = Capped::new(Algorithm::TokenBucket, 1000, "1/day");
    let later = capped.subject.open("later", Algorithm::TokenBucket, |_| {});
    now(capped.subject.admit(capped.subject.charge(later, "k", "1/s", 1)));
    // The first round is under way, and may have passed the key already.
    for _ in 0..2 {
        capped.advance(60);
        capped.admitted("k", 200);
    }
    assert_eq!(capped.store.keys(), 1);
}

#[test]
fn of_two_unlimited_callers_the_one_who_has_used_less_is_evicted() {
    let capped = Capped::new(Algorithm::FixedWindow, 2, "1/hour");
    let charge = |key, cost| {
        let mut charge = capped.charge(key);
        (charge.limit, charge.cost) = (charge.limit.unlimited(), cost);
        charge
    };
    for (key, cost) in [("light", 2), ("heavy", 5000), ("newcomer", 1)] {
        now(capped.subject.admit(charge(key, cost)));
    }
    let used = |key| now(capped.subject.peek(charge(key, 0))).standing.used;
    assert_eq!([used("light"), used("heavy")], [0, 5000]);
}

#[test]
fn a_log_that_has_been_refunded_in_full_is_dropped() {
    let capped = Capped::new(Algorithm::SlidingLog, 10, "1/min");
    capped.subject.cancel(&now(capped.subject.admit(capped.charge("k"))));
    assert_eq!(capped.store.keys(), 0);
}

/// A receipt refunds only under its own generation, so a key that comes back needs a new one.
#[test]
fn a_new_key_gets_no_generation_that_a_reset_or_a_restored_key_has() {
    let store = Saved::store(Arc::new(tower_quota::ManualClock::new()), [1, 2]);
    let s = Subject::new(|_| store.clone());
    let policy = s.open("p", Algorithm::FixedWindow, |_| {});
    let charge = |key| s.charge(policy, key, "9/min", 1);
    let generation = |key| now(s.admit(charge(key))).receipt.unwrap().generation;
    generation("a");
    now(s.reset(charge("a")));
    assert!(generation("a") < generation("b"));
    Saved::all(&store)[0].restore(7, &State::new(1000).to_bytes(), false, 0).unwrap();
    assert!(generation("c") > 1000);
}

#[test]
fn the_full_queue_of_a_shadow_policy_turns_nobody_away() {
    let s = Subject::new(|clock| MemoryStore::with_clock(Arc::new(clock)));
    let slots = [false, true].map(|shadow| {
        let policy = s.open(&format!("{shadow}"), Algorithm::Concurrency, |rule| {
            (rule.shadow, rule.max_wait) = (shadow, Micros::SECOND);
            rule.max_queue = u64::from(!shadow);
        });
        s.charge(policy, "k", "1", 1)
    });
    let (held, mut waiting) = (now(s.admit_all(&slots)), s.admit_all(&slots));
    assert!(futures_util::FutureExt::now_or_never(&mut waiting).is_none());
    s.cancel(&held[0]);
    assert!(!now(waiting)[0].refuses);
}

#[test]
fn a_flood_of_single_requests_resets_no_caller_who_has_made_many_whatever_the_plans() {
    // The flood's keys spend a thousandth, half or all of their own limit.
    for (algorithm, flood_limit, cost) in [
        (Algorithm::FixedWindow, "1000/month", 1),
        (Algorithm::FixedWindow, "2/month", 1),
        (Algorithm::FixedWindow, "1/day", 1),
        (Algorithm::TokenBucket, "100/day", 100),
        (Algorithm::SlidingWindow, "100/day", 99),
    ] {
        let limit = if algorithm == Algorithm::FixedWindow { "5M/month" } else { "5M/day" };
        let capped = Capped::new(algorithm, 500, limit);
        (0..50).for_each(|customer| _ = capped.admitted(customer, 16 + customer));
        for key in 0..10_000 {
            let charge =
                capped.subject.charge(capped.policy, &format!("flood {key}"), flood_limit, cost);
            assert!(!now(capped.subject.admit(charge)).refuses);
        }
        for customer in 0..50 {
            assert_eq!(capped.remaining(customer), 5_000_000 - 16 - customer, "{flood_limit}");
        }
    }
}

#[test]
fn a_throttled_caller_outlasts_one_with_many_requests_and_one_dear_request_outlasts_cheap_ones() {
    let capped = Capped::new(Algorithm::TokenBucket, 2, "1000/hour");
    let spend = |key, cost| {
        now(capped.subject.admit(capped.subject.charge(capped.policy, key, "1000/hour", cost)))
    };
    spend("dear", 450);
    capped.admitted("cheap", 2);
    capped.admitted("busy", 900);
    assert_eq!([capped.remaining("dear"), capped.remaining("cheap")], [550, 1000]);
    assert_eq!([spend("dear", 550).refuses, spend("dear", 1).refuses], [false, true]);
    capped.flood(1);
    assert_eq!([capped.remaining("dear"), capped.remaining("busy")], [0, 1000]);
}
