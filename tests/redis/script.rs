//! Parts of the script that the memory store has no twin of.

use std::sync::Arc;
use std::time::Duration;

use tower_quota::{Algorithm, Clock, RedisConfig};
use tower_quota_core::conformance::Subject;
use tower_quota_core::{Adjust, Charge, Micros, Now, Verdict};
use tower_quota_tests::proxy::Proxy;
use tower_quota_tests::redis::{Redis, cluster};
use tower_quota_tests::server::eventually;

use crate::simulated;

const DAY: u64 = 86_400;

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn a_share_is_used_neither_in_its_own_window_nor_in_the_next() {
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
    for (limit, days) in [("9/day", 2..=2), ("9/month", 62..=62)] {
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

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn boundaries_that_are_not_those_of_the_servers_time_open_no_window() {
    let server = Redis::start();
    let proxy = Proxy::to(server.port);
    let config = RedisConfig::url(&proxy.url()).unwrap().with_timeout(Duration::from_secs(30));
    let s = Subject::new(|clock| {
        tower_quota_redis::internal::simulated(config.unwrap(), Arc::new(clock))
    });
    let policy = s.open("p", Algorithm::FixedWindow, |_| {});
    let january = s.clock.now().utc;
    let day = |days: u64| january + Micros::from_seconds(days * DAY);
    // The instance believes that it is 15 February.
    s.advance(45 * DAY);
    s.peek(s.charge(policy, "k", "9/month", 1)).await;
    let admit_at = async |time: Micros, key: &str| {
        proxy.replace_once(day(45).0.to_string(), time.0.to_string());
        s.admit(s.charge(policy, key, "9/month", 1)).await
    };
    // In another month, the call is sent again with the time put right.
    for server_time in [day(19), day(59), day(99), day(31) - Micros(1)] {
        let decided = admit_at(server_time, &server_time.0.to_string()).await;
        assert_eq!(decided.standing.ends, day(59));
    }
    assert_eq!(admit_at(day(58), "k").await.reset, Micros::DAY);
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn a_server_clock_that_steps_back_into_the_last_month_grants_nothing() {
    let server = Redis::start();
    let s = Subject::new(|clock| simulated(&server, clock));
    let mut charge = s.charge(s.open("p", Algorithm::FixedWindow, |_| {}), "k", "1/month", 1);
    charge.billing_day = 1;
    s.advance(31 * DAY);
    s.admit(charge).await;
    let now = s.clock.now();
    s.clock.set(Now { utc: now.utc - Micros::SECOND, ..now });
    let wait = Micros::from_seconds(28 * DAY);
    assert_eq!(s.admit(charge).await.verdict, Verdict::Refused { wait });
}

/// Gives the charges in flight on the only key with notes to a process whose hold has run out.
fn orphan(server: &Redis) {
    let notes = server.keys().into_iter().find(|key| key.ends_with(":notes")).unwrap();
    // The first owner's name, and the end of its hold.
    for offset in [24, 56] {
        let mut command = ::redis::cmd("SETRANGE");
        command.arg((&notes, offset, &[0u8; 8])).exec(&mut server.connection().unwrap()).unwrap();
    }
}

fn refundable(mut charge: Charge) -> Charge {
    charge.refundable = true;
    charge
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn a_share_of_a_dead_process_stays_spent_and_promises_no_refund() {
    let server = Redis::start();
    let s = Subject::new(|clock| simulated(&server, clock));
    let policy = s.open("p", Algorithm::FixedWindow, |rule| {
        (rule.leases, rule.expects_refunds, rule.keeps_previous) = (true, true, true);
    });
    let charge = |cost| s.charge(policy, "k", "10/min", cost);
    s.admit(charge(4)).await;
    s.admit(refundable(charge(6))).await;
    assert_eq!(s.peek(charge(1)).await.verdict, Verdict::Refused { wait: Micros::SECOND });
    orphan(&server);
    let stranded = s.peek(charge(1)).await;
    assert_eq!((stranded.standing.used, stranded.reset), (10, Micros::from_seconds(60)));
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn the_end_of_a_charge_whose_hold_had_run_out_leaves_later_ones_in_flight() {
    let server = Redis::start();
    let s = Subject::new(|clock| simulated(&server, clock));
    let policy = s.open("p", Algorithm::FixedWindow, |rule| rule.reports_pending = true);
    let charge = refundable(s.charge(policy, "k", "10/min", 3));
    let earlier = s.admit(charge).await;
    orphan(&server);
    s.advance(1);
    s.admit(charge).await;
    let standing = s.settle(&earlier, 1).await.standing;
    assert_eq!((standing.used, standing.pending), (4, 3));
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn a_full_server_admits_only_what_takes_no_more_memory() {
    let mut server = Redis::start();
    let s = Subject::new(|clock| simulated(&server, clock));
    let [window, log] = [Algorithm::FixedWindow, Algorithm::SlidingLog]
        .map(|algorithm| s.open("p", algorithm, |_| {}));
    let error = async |policy, key, cost| {
        let decided = s.counters().admit(&[s.charge(policy, key, "9/min", cost)]).await;
        decided.err().map(|error| error.to_string())
    };
    assert_eq!([error(window, "known", 1).await, error(log, "known", 1).await], [None, None]);
    server.run::<()>("CONFIG SET maxmemory 1");
    assert_eq!([error(window, "known", 1).await, error(window, "free", 0).await], [None, None]);
    for (policy, key) in [(window, "new"), (log, "known")] {
        assert_eq!(error(policy, key, 1).await.unwrap(), "Redis is out of memory");
    }
    let keys = server.keys();
    for change in [Adjust::spend(1), Adjust::Block(Micros::from_seconds(60))] {
        let charge = s.charge(window, "new", "9/min", 1);
        s.counters().adjust(&charge, change).await.unwrap();
        s.peek(charge).await;
    }
    assert_eq!(server.keys(), keys);
    server.kill();
    assert_eq!(error(window, "known", 1).await.unwrap(), "Redis cannot be reached");
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn a_full_server_keeps_the_answer_to_a_call_only_if_that_changed_something() {
    let server = Redis::start();
    server.run::<()>("CONFIG SET maxmemory 1");
    let s = Subject::new(|clock| simulated(&server, clock));
    let slot = s.charge(s.open("p", Algorithm::Concurrency, |_| {}), "k", "1", 1);
    let has_journal = || !server.run::<Vec<String>>("KEYS *:journal").is_empty();
    s.peek(slot).await;
    assert!(!has_journal());
    assert!(!s.admit(slot).await.verdict.is_refusal());
    assert!(has_journal());
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn a_reset_deletes_both_logs_and_a_log_that_is_lost_still_ends_on_time() {
    let server = Redis::start();
    let s = Subject::new(|clock| simulated(&server, clock));
    let policy = s.open("p", Algorithm::SlidingLog, |rule| rule.block_for = Micros::SECOND);
    let charge = s.charge(policy, "k", "1/min", 1);
    let logs = || {
        let is_log = |key: &String| key.ends_with(":log") || key.ends_with(":settled");
        server.keys().into_iter().filter(is_log).collect::<Vec<_>>()
    };
    s.admit(charge).await;
    assert_eq!(logs().len(), 2);
    s.reset(charge).await;
    assert_eq!(logs().len(), 0);

    s.admit(charge).await;
    server.run::<()>(&format!("DEL {}", logs().join(" ")));
    s.advance(10);
    assert_eq!(s.peek(charge).await.verdict, Verdict::Refused { wait: Micros::from_seconds(50) });
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn an_instance_can_read_a_key_that_another_has_marked_as_spent_under_several_limits() {
    let server = Redis::start();
    for limits_vary in [true, false] {
        let s = Subject::new(|clock| simulated(&server, clock));
        let mut charge = s.charge(s.open("p", Algorithm::TokenBucket, |_| {}), "k", "9/min", 1);
        charge.limits_vary = limits_vary;
        if limits_vary {
            s.counters().adjust(&charge, Adjust::spend(2)).await.unwrap();
        }
        assert_eq!(s.remaining(charge).await, 7);
    }
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn a_store_that_is_dropped_leaves_no_connection_and_no_journal() {
    let server = Redis::start();
    let s = Subject::new(|clock| simulated(&server, clock));
    s.admit(s.charge(s.open("p", Algorithm::FixedWindow, |_| {}), "k", "9/min", 1)).await;
    drop(s);
    eventually("it has gone", async || server.info("connected_clients") == 1).await;
    assert!(server.keys().iter().all(|key| !key.ends_with(":journal")), "{:?}", server.keys());
}
