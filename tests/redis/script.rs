//! Parts of the script that the memory store has no twin of.

use std::time::Duration;

use futures_util::FutureExt;
use tower_quota::Algorithm;
use tower_quota_core::conformance::Subject;
use tower_quota_core::{Micros, Verdict};
use tower_quota_tests::redis::{Redis, cluster};
use tower_quota_tests::server::eventually;

use crate::simulated;

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn a_share_is_billed_neither_in_its_own_window_nor_in_the_next() {
    let server = Redis::start();
    for (algorithm, later) in [
        (Algorithm::FixedWindow, (2, 5)),
        (Algorithm::SlidingWindow, (2 + 25, 5)),
        (Algorithm::TokenBucket, (0, 0)),
    ] {
        let s = Subject::new(|clock| simulated(&server, clock));
        let policy = s.open("p", algorithm, |rule| {
            (rule.leases, rule.expects_refunds, rule.keeps_previous) = (true, true, true);
        });
        let charge = |cost| s.charge(policy, "k", "100/min", cost);
        s.admit(charge(5)).await;
        let mut share = charge(20);
        share.refundable = true;
        s.admit(share).await;
        let standing = s.peek(charge(1)).await.standing;
        assert_eq!((standing.used, standing.remaining), (5, 75), "{algorithm}");
        s.advance(60);
        let standing = s.admit(charge(2)).await.standing;
        assert_eq!((standing.used, standing.previous), later, "{algorithm}");
    }
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn the_wait_for_many_entries_of_a_log_is_exact() {
    let server = Redis::start();
    for (cost, limit) in [(1, "600/1h"), (2, "1200/1h")] {
        let s = Subject::new(|clock| simulated(&server, clock));
        let policy = s.open(&format!("p{cost}"), Algorithm::SlidingLog, |_| {});
        for _ in 0..600 {
            s.admit(s.charge(policy, "k", limit, cost)).await;
            s.advance(1);
        }
        for entries in [1, 17, 300, 600] {
            let wait = Micros::from_seconds(3000 + entries - 1);
            let verdict = s.peek(s.charge(policy, "k", limit, entries * cost)).await.verdict;
            assert_eq!(verdict, Verdict::Refused { wait }, "{entries} of {cost}");
        }
    }
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn a_queue_for_slots_is_bounded_and_forgets_a_waiter_that_has_stopped_asking() {
    let server = Redis::start();
    let s = Subject::new(|clock| simulated(&server, clock));
    let policy = s.open("p", Algorithm::Concurrency, |rule| {
        (rule.max_wait, rule.max_queue) = (Micros::from_seconds(3600), 2);
    });
    let slot = s.charge(policy, "k", "1", 1);
    let (held, in_line) = (s.admit(slot).await, async || s.peek(slot).await.standing.used);
    let mut silent = [s.admit_all(&[slot]), s.admit_all(&[slot])];
    assert!(silent.iter_mut().all(|waiter| waiter.now_or_never().is_none()));
    assert_eq!(in_line().await, 3);
    let turned_away = tokio::time::timeout(Duration::from_secs(30), s.admit(slot)).await.unwrap();
    assert_eq!((turned_away.refuses, in_line().await), (true, 3));

    s.cancel(&held);
    assert_eq!((in_line().await, s.remaining(slot).await), (2, 0));
    s.advance(5);
    assert_eq!(in_line().await, 0);
    assert!(server.keys().iter().all(|key| !key.ends_with(":waiting")), "{:?}", server.keys());
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn a_waiter_keeps_its_place_when_it_asks_again_and_gives_it_up_when_it_goes() {
    let server = Redis::start();
    let s = Subject::new(|clock| simulated(&server, clock));
    let policy = s.open("p", Algorithm::Concurrency, |rule| {
        (rule.max_wait, rule.max_queue) = (Micros::from_seconds(3600), 2);
    });
    let slot = s.charge(policy, "k", "1", 1);
    let (held, in_line) = (s.admit(slot).await, async || s.peek(slot).await.standing.used);
    let asked_again = async || {
        let before = server.script_calls();
        eventually("it has asked again", async || server.script_calls() > before + 2).await;
    };
    let first = tokio::spawn(s.admit_all(&[slot]));
    asked_again().await;
    s.advance(1);
    let mut silent = s.admit_all(&[slot]);
    assert!((&mut silent).now_or_never().is_none());
    assert_eq!(in_line().await, 3);
    s.advance(1);
    asked_again().await;
    s.cancel(&held);
    eventually("the first has the slot", async || first.is_finished()).await;

    assert!((&mut silent).now_or_never().is_none());
    assert_eq!(s.peek(slot).await.reset, Micros::ZERO);
    drop(silent);
    assert_eq!(in_line().await, 1);
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn a_refusal_in_one_hash_slot_takes_back_the_charge_in_another() {
    let nodes = cluster(0);
    let s = Subject::new(|clock| simulated(&nodes[0], clock));
    let [spent, other] = [("a", "1/day"), ("b", "9/day")].map(|(name, limit)| {
        s.charge(s.open(name, Algorithm::FixedWindow, |_| {}), name, limit, 1)
    });
    for _ in 0..3 {
        s.admit_all(&[spent, other]).await;
    }
    assert_eq!(s.remaining(other).await, 8);
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn a_metered_total_and_its_notes_live_for_as_long_as_it_can_be_the_previous_one() {
    for (limit, days) in [("9/day", 2..=2), ("9/month", 31 + 31 + 26..=93)] {
        let server = Redis::start();
        let s = Subject::new(|clock| simulated(&server, clock));
        let policy = s.open("p", Algorithm::FixedWindow, |rule| {
            (rule.keeps_previous, rule.reports_pending) = (true, true);
        });
        let mut charge = s.charge(policy, "k", limit, 1);
        charge.refundable = true;
        s.admit(charge).await;
        let keys: Vec<_> = server.keys().into_iter().filter(|key| key.contains(":p:")).collect();
        assert_eq!(keys.len(), 2);
        for key in keys {
            let seconds: u64 =
                ::redis::cmd("TTL").arg(&key).query(&mut server.connection().unwrap()).unwrap();
            assert!(days.contains(&(seconds / 86_400)), "{key}: {seconds}");
        }
    }
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn in_a_cluster_a_refused_request_takes_no_place_in_a_leaky_queue() {
    let nodes = cluster(0);
    let s = Subject::new(|clock| simulated(&nodes[0], clock));
    let own = s.open("own", Algorithm::FixedWindow, |_| {});
    let queue =
        s.open("queue", Algorithm::LeakyBucket, |rule| rule.max_wait = Micros::from_seconds(99));
    // Whichever way the two keys' hash slots are ordered.
    for key in ["a", "b", "c", "d", "e", "f"] {
        let charges = [s.charge(own, key, "1/day", 1), s.charge(queue, "all", "1/s", 1)];
        s.admit_all(&charges).await;
        assert!(s.counters().admit(&charges).await.unwrap()[1].standing.is_none(), "{key}");
    }
}
