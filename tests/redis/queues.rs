//! Waiting for a slot in Redis, and keeping one.

use std::time::Duration;

use futures_util::FutureExt;
use tower_quota::Algorithm;
use tower_quota_core::conformance::Subject;
use tower_quota_core::{Charge, Micros};
use tower_quota_tests::redis::Redis;
use tower_quota_tests::server::eventually;

use crate::{both, simulated};

fn slot(s: &Subject, name: &str, count: &str, max_queue: u64) -> Charge {
    let policy = s.open(name, Algorithm::Concurrency, |rule| {
        (rule.max_wait, rule.max_queue) = (Micros::from_seconds(3600), max_queue);
    });
    s.charge(policy, "k", count, 1)
}

fn one_slot_and_two_places() -> (Redis, Subject, Charge) {
    let server = Redis::start();
    let s = Subject::new(|clock| simulated(&server, clock));
    let slot = slot(&s, "p", "1", 2);
    (server, s, slot)
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn a_queue_for_slots_is_bounded_and_forgets_a_waiter_that_has_stopped_asking() {
    let (server, s, slot) = one_slot_and_two_places();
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
    let (server, s, slot) = one_slot_and_two_places();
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
    assert!(!first.await.unwrap()[0].refuses);

    assert!((&mut silent).now_or_never().is_none());
    assert_eq!(s.peek(slot).await.reset, Micros::ZERO);
    drop(silent);
    assert_eq!(in_line().await, 1);
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn policies_that_admit_keep_no_request_from_waiting() {
    let server = Redis::start();
    for s in both(&server) {
        s.advance(7200);
        let (wanted, roomy) = (slot(&s, "wanted", "1", 2), slot(&s, "roomy", "9", 0));
        let rate = s.charge(s.open("rate", Algorithm::FixedWindow, |_| {}), "k", "9/min", 1);
        let (held, in_line) = (s.admit(wanted).await, async || s.peek(wanted).await.standing.used);

        let leaving = tokio::spawn(s.admit_all(&[wanted, rate]));
        let first_waits = async || in_line().await == 2;
        eventually("it waits", first_waits).await;
        // This gives it time to read that it is in the queue.
        s.peek(wanted).await;
        leaving.abort();
        assert!(leaving.await.unwrap_err().is_cancelled());
        assert_eq!(in_line().await, 1, "{s:?}");

        let waiting = tokio::spawn(s.admit_all(&[wanted, roomy, rate]));
        eventually("it waits", first_waits).await;
        s.cancel(&held);
        assert!(waiting.await.unwrap().iter().all(|decided| !decided.refuses), "{s:?}");
    }
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn a_waiter_leaves_the_queue_when_it_has_its_slot_or_a_rate_refuses_it() {
    let (_server, s, slot) = one_slot_and_two_places();
    let rate = s.charge(s.open("rate", Algorithm::FixedWindow, |_| {}), "k", "1/day", 1);
    let (held, in_line) = (s.admit(slot).await, async || s.peek(slot).await.standing.used);
    let waiting = tokio::spawn(s.admit_all(&[slot, rate]));
    eventually("it waits", async || in_line().await == 2).await;
    s.cancel(&held);
    assert!(!waiting.await.unwrap()[0].refuses);
    assert_eq!(in_line().await, 1);
    let mut refused = s.admit_all(&[slot, rate]);
    assert!((&mut refused).now_or_never().is_none());
    assert_eq!(in_line().await, 1);
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn a_request_is_turned_away_at_once_if_any_of_its_queues_is_full() {
    let server = Redis::start();
    for s in both(&server) {
        let slots = [slot(&s, "full", "1", 0), slot(&s, "open", "1", 9)];
        s.admit_all(&slots).await;
        for request in [slots, [slots[1], slots[0]]] {
            let decided = tokio::time::timeout(Duration::from_secs(5), s.admit_all(&request)).await;
            assert!(decided.unwrap()[0].refuses, "{s:?}");
        }
    }
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn a_caller_who_goes_gives_up_no_place_in_the_middle_of_a_leaky_queue() {
    let server = Redis::start();
    let s = Subject::new(|clock| simulated(&server, clock));
    let policy =
        s.open("p", Algorithm::LeakyBucket, |rule| rule.max_wait = Micros::from_seconds(8));
    let charge = s.charge(policy, "k", "1/s", 1);
    let mut gone = s.admit_all(&[charge]);
    assert!((&mut gone).now_or_never().is_none());
    s.admit(charge).await;
    drop(gone);
    assert_eq!(s.peek(charge).await.standing.used, 2);
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn only_what_is_still_held_is_renewed() {
    let server = Redis::start();
    let s = Subject::new(|clock| simulated(&server, clock));
    let shadow = s.open("shadow", Algorithm::Concurrency, |rule| rule.shadow = true);
    let mut ended = s.charge(s.open("rate", Algorithm::TokenBucket, |_| {}), "k", "9/min", 1);
    ended.refundable = true;
    s.settle(&s.admit(ended).await, 1).await;
    let slot = s.charge(shadow, "k", "1", 1);
    let (held, refused) = (s.admit(slot).await, s.admit(slot).await);
    assert!(refused.refuses);
    s.settle(&held, 1).await;

    let before = server.script_calls();
    tokio::time::pause();
    tokio::time::sleep(Duration::from_millis(1100)).await;
    tokio::time::resume();
    assert_eq!((s.remaining(slot).await, server.script_calls() - before), (1, 1));
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn a_hold_that_has_run_out_is_dropped_beside_one_that_lives() {
    let (server, s, slot) = one_slot_and_two_places();
    let _held = s.admit(slot).await;
    let holds = server.keys().into_iter().find(|key| key.ends_with(":slots")).unwrap();
    server.run::<()>(&format!("ZADD {holds} 1 dead"));
    assert_eq!(s.peek(slot).await.standing.used, 1);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Redis; run scripts/test"]
async fn requests_wait_for_refunds_on_other_instances_and_guesses_get_only_the_limit() {
    use tower_quota_tests::api::{get, one};
    let server = tower_quota_tests::redis::Redis::start();
    let file = one("limit = '5/15min'; count_statuses = 404; block_for = '1h'; max_wait = '30s'");
    let fleet = [(); 2].map(|()| crate::Instance::on(&server, &file));
    for (status, served) in [(200, 20), (404, 5)] {
        let call = get("/").answered(status);
        let replies =
            futures_util::future::join_all((0..20).map(|n| fleet[n % 2].send(&call))).await;
        assert_eq!(replies.iter().filter(|reply| reply.status == status).count(), served);
    }
}
