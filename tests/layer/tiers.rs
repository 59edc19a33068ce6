//! What a limiter keeps in memory beside a remote store, on paused time.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::time::sleep;
use tower_quota::store::{Adjust, Micros, Rule, Verdict};
use tower_quota::{Algorithm, ManualClock, MemoryStore};
use tower_quota_core::conformance::Subject;
use tower_quota_core::{Charge, OnFailure, Seen, Tally, Tiered};
use tower_quota_tests::remote::{Link, Remote};

fn tiered() -> (Subject, Arc<Link>) {
    let link = Arc::<Link>::default();
    let subject = Subject::new(|clock| {
        let remote = Remote(MemoryStore::with_clock(Arc::new(clock.clone())), Arc::clone(&link));
        Tiered::around(Arc::new(remote), Arc::new(clock))
    });
    (subject, link)
}

#[tokio::test(start_paused = true)]
async fn a_reused_refusal_counts_down_and_ends_with_a_refund() {
    let (s, link) = tiered();
    let charge = s.charge(s.open("p", Algorithm::FixedWindow, |_| {}), "k", "1/min", 1);
    let first = s.admit(charge).await;
    s.admit(charge).await;
    s.clock.advance(Duration::from_millis(400));
    assert_eq!(s.admit(charge).await.verdict, Verdict::Refused { wait: Micros(59_600_000) });
    assert_eq!(link.calls.load(Relaxed), 2);
    s.settle(&first, 0).await;
    assert_eq!(s.admitted(charge, 1).await, 1);
}

#[tokio::test(start_paused = true)]
async fn each_refusal_of_a_dear_request_says_what_a_cheaper_one_can_spend() {
    let store = MemoryStore::with_clock(Arc::new(ManualClock::new()));
    let [here, elsewhere] = [(); 2].map(|()| {
        let remote = Arc::new(Remote(store.clone(), Arc::default()));
        let s = Subject::new(|clock| Tiered::around(remote, Arc::new(clock)));
        s.open("p", Algorithm::FixedWindow, |_| {});
        s
    });
    let [dear, cheap] = [5, 1].map(|cost| here.charge(0, "k", "8/min", cost));
    assert_eq!(here.admitted(dear, 2).await, 1);
    assert_eq!(here.admit(dear).await.remaining, 3);
    assert_eq!(elsewhere.admitted(cheap, 2).await, 2);
    assert_eq!(here.admit(dear).await.remaining, 1);
}

#[tokio::test(start_paused = true)]
async fn a_refusal_that_is_on_its_way_during_a_reset_is_not_reused() {
    let (s, _) = tiered();
    let charge = s.charge(s.open("p", Algorithm::FixedWindow, |_| {}), "k", "1/min", 1);
    s.admit(charge).await;
    let reset = async {
        sleep(Duration::from_micros(1)).await;
        s.reset(charge).await;
    };
    assert!(tokio::join!(s.admit(charge), reset).0.refuses);
    assert_eq!(s.admitted(charge, 1).await, 1);
}

#[tokio::test(start_paused = true)]
async fn slots_blocks_and_spending_from_before_an_outage_hold_in_it() {
    let (s, link) = tiered();
    let slot = s.charge(s.open("slots", Algorithm::Concurrency, |_| {}), "k", "2", 1);
    let rate = s.open("rate", Algorithm::FixedWindow, |_| {});
    let [blocked, spent] = ["blocked", "spent"].map(|key| s.charge(rate, key, "5/min", 1));
    let before = s.admit(slot).await;
    s.block(blocked, Micros::from_seconds(9));
    s.counters().adjust(&spent, Adjust::spend(3)).await.unwrap();

    link.is_down.store(true, Relaxed);
    assert_eq!([s.admitted(blocked, 9).await, s.admitted(spent, 9).await], [0, 2]);
    let during = s.admit(slot).await;
    assert_eq!((during.refuses, s.admitted(slot, 1).await), (false, 0));
    s.cancel(&before);
    let last = s.admit(slot).await;
    let ids = [during, last].map(|slot| slot.receipt.unwrap().id);
    assert_ne!(ids[0], ids[1], "the remote store tells slots apart by these");
}

#[tokio::test(start_paused = true)]
async fn a_policy_that_fails_closed_leaves_no_other_charged() {
    let (s, link) = tiered();
    let closed =
        s.open("closed", Algorithm::FixedWindow, |rule| rule.on_failure = OnFailure::Closed);
    let local = s.open("local", Algorithm::FixedWindow, |rule| rule.local = true);
    let mirrored = s.open("mirrored", Algorithm::FixedWindow, |rule| {
        rule.block_for = Micros::from_seconds(3600)
    });
    let charges = [closed, local, mirrored].map(|policy| s.charge(policy, "k", "1/min", 1));
    link.is_down.store(true, Relaxed);
    assert!(s.counters().admit(&charges).await.is_err());
    assert_eq!(s.admit_all(&charges[1..]).await.iter().filter(|one| one.refuses).count(), 0);

    let waits = s.admit_all(&[charges[2]]).await;
    assert_eq!(waits[0].verdict, Verdict::Refused { wait: Micros::from_seconds(3600) });
}

#[tokio::test(start_paused = true)]
async fn a_request_that_waits_for_a_remote_slot_holds_no_local_one() {
    let (s, _) = tiered();
    let remote = s.open("remote", Algorithm::Concurrency, |rule| rule.max_wait = Micros::SECOND);
    let local = s.open("local", Algorithm::Concurrency, |rule| rule.local = true);
    let [remote, local] = [remote, local].map(|policy| s.charge(policy, "k", "1", 1));
    let held = s.admit(remote).await;
    let waiting = tokio::spawn(s.admit_all(&[remote, local]));
    sleep(Duration::from_millis(5)).await;
    assert_eq!(s.remaining(local).await, 1);
    s.cancel(&held);
    assert!(waiting.await.unwrap().iter().all(|decided| !decided.refuses));
}

#[tokio::test(start_paused = true)]
async fn a_failure_that_concerns_one_policy_leaves_the_others_where_they_are() {
    let (s, link) = tiered();
    let closed = |rule: &mut Rule| rule.on_failure = OnFailure::Closed;
    let failing = s.open("failing", Algorithm::FixedWindow, |_| {});
    let remote = s.open("remote", Algorithm::FixedWindow, closed);
    let local = s.open("local", Algorithm::FixedWindow, |rule| {
        (rule.local, rule.on_failure) = (true, OnFailure::Closed);
    });
    let charges = [failing, remote, local].map(|policy| s.charge(policy, "k", "5/min", 1));
    *link.failing.lock().unwrap() = vec![failing, local];
    let decided = s.admit_all(&charges).await;
    assert_eq!(decided.iter().map(|one| one.remaining).collect::<Vec<_>>(), [4; 3]);
    assert_eq!([s.remaining(charges[1]).await, s.remaining(charges[2]).await], [4; 2]);
}

#[tokio::test(start_paused = true)]
async fn a_refund_counts_in_an_outage_only_in_the_window_that_was_charged() {
    for (pause, admitted) in [(1, 4), (40, 2)] {
        let (s, link) = tiered();
        let charge = s.charge(s.open("p", Algorithm::FixedWindow, |_| {}), "k", "5/min", 2);
        s.advance(630);
        let refunded = s.admit(charge).await;
        s.advance(pause);
        // This store does not report its spending, so the mirror is told of some.
        s.counters().adjust(&charge, Adjust::spend(3)).await.unwrap();
        link.is_down.store(true, Relaxed);
        s.cancel(&refunded);
        let single = s.charge(charge.policy, "k", "5/min", 1);
        assert_eq!(s.admitted(single, 9).await, admitted, "after {pause} s");
    }
}

#[tokio::test(start_paused = true)]
async fn a_buckets_spending_in_an_outage_reaches_the_store_whole() {
    let (s, link) = tiered();
    let charge = s.charge(
        s.open("p", Algorithm::TokenBucket, |rule| rule.block_for = Micros::SECOND),
        "k",
        "60/min",
        10,
    );
    s.advance(600);
    link.is_down.store(true, Relaxed);
    // A lockout's charge is sent when it ends. It began to refill after the one before it had.
    let mut slow = charge;
    slow.refundable = true;
    s.admit(charge).await;
    let slow = s.admit(slow).await;
    s.advance(15);
    s.settle(&slow, 10).await;
    assert_eq!(s.remaining(charge).await, 55);
}

/// Has the remote store say that the key has this much spending, which lasts for `seconds`.
fn report(link: &Link, charge: Charge, spent: u128, seconds: u64, change: impl FnOnce(&mut Seen)) {
    let tally = Tally { spent, expires: Micros::from_seconds(seconds), ..Tally::default() };
    let mut seen = Seen { tally, ..Seen::default() };
    change(&mut seen);
    link.rules.lock().unwrap()[charge.policy].report(&charge, &seen);
}

#[tokio::test(start_paused = true)]
async fn a_partial_report_only_adds_to_what_is_known_and_a_whole_one_replaces_it() {
    let (s, link) = tiered();
    let charge = s.charge(s.open("p", Algorithm::FixedWindow, |_| {}), "k", "9/min", 1);
    link.is_down.store(true, Relaxed);
    s.admitted(charge, 2).await;
    report(&link, charge, 5, 60, |seen| seen.is_partial = true);
    assert_eq!(s.admit(charge).await.remaining, 3);

    s.block(charge, Micros::from_seconds(9));
    report(&link, charge, 7, 60, |seen| seen.is_partial = true);
    assert_eq!(s.admit(charge).await.verdict, Verdict::Refused { wait: Micros::from_seconds(9) });
    report(&link, charge, 1, 60, |_| {});
    assert_eq!(s.admit(charge).await.remaining, 7);
}

#[tokio::test(start_paused = true)]
async fn a_reported_previous_window_counts_in_an_outage() {
    let (s, link) = tiered();
    let charge = s.charge(s.open("p", Algorithm::SlidingWindow, |_| {}), "k", "9/min", 1);
    report(&link, charge, 0, 120, |seen| (seen.tally.previous, seen.is_partial) = (6, true));
    link.is_down.store(true, Relaxed);
    assert_eq!(s.admitted(charge, 9).await, 3);
}

#[tokio::test(start_paused = true)]
async fn a_report_under_a_faster_limit_erases_no_slower_ones_spending() {
    let (s, link) = tiered();
    let policy = s.open("p", Algorithm::TokenBucket, |_| {});
    let [slow, fast] = ["6/min", "600/min"].map(|limit| {
        let mut charge = s.charge(policy, "k", limit, 1);
        charge.limits_vary = true;
        charge
    });
    // A bucket's spending is in units times the period's microseconds.
    report(&link, slow, 6 * 60_000_000, 60, |_| {});
    s.advance(10);
    report(&link, fast, 60_000_000, 1, |_| {});
    link.is_down.store(true, Relaxed);
    assert_eq!(s.admitted(slow, 9).await, 1);
}

#[tokio::test(start_paused = true)]
async fn reported_spending_that_is_settled_starts_a_block_in_an_outage() {
    let hour = Micros::from_seconds(3600);
    for refund in [0, 1] {
        let (s, link) = tiered();
        let policy = s.open("p", Algorithm::FixedWindow, |rule| rule.block_for = hour);
        let mut charge = s.charge(policy, "k", "3/min", 2);
        charge.refundable = true;
        report(&link, charge, 3, 60, |seen| seen.in_flight = 1);
        // This refund is of the charge in flight, so it leaves the settled spending as it is.
        drop(s.counters().adjust(&charge, Adjust::Refund { amount: refund, age: Micros::ZERO }));
        link.is_down.store(true, Relaxed);
        assert_eq!(s.admit(charge).await.verdict, Verdict::Refused { wait: hour }, "{refund}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_reset_that_fails_frees_nothing() {
    let (s, link) = tiered();
    let charge = s.charge(s.open("p", Algorithm::FixedWindow, |_| {}), "k", "1/min", 1);
    link.is_down.store(true, Relaxed);
    s.admit(charge).await;
    assert!(s.counters().adjust(&charge, Adjust::Reset).await.is_err());
    assert_eq!(s.admitted(charge, 1).await, 0);
}

#[tokio::test(start_paused = true)]
async fn a_refusal_is_not_reused_at_the_moment_that_its_wait_ends() {
    let (s, _) = tiered();
    let policy = s.open("p", Algorithm::TokenBucket, |_| {});
    let [sooner, later] =
        [("a", "2/s"), ("b", "2/min")].map(|(key, limit)| s.charge(policy, key, limit, 1));
    assert_eq!([s.admitted(sooner, 3).await, s.admitted(later, 3).await], [2, 2]);
    s.clock.advance(Duration::from_millis(500));
    assert_eq!(s.admitted(sooner, 1).await, 1);
}

#[tokio::test(start_paused = true)]
async fn the_remote_store_is_not_charged_while_this_process_refuses_or_makes_a_request_wait() {
    let (s, link) = tiered();
    let remote = s.charge(s.open("remote", Algorithm::FixedWindow, |_| {}), "k", "9/min", 1);
    let rate = s.open("rate", Algorithm::FixedWindow, |rule| rule.local = true);
    let slot = s.open("slot", Algorithm::Concurrency, |rule| {
        (rule.local, rule.max_wait) = (true, Micros::SECOND);
    });
    let (rate, slot) = (s.charge(rate, "k", "1/min", 1), s.charge(slot, "k", "1", 1));
    let held = s.admit_all(&[rate, slot]).await[1];
    assert!(s.admit_all(&[remote, rate]).await[1].refuses);
    let waiting = tokio::spawn(s.admit_all(&[remote, slot]));
    sleep(Duration::from_millis(5)).await;
    assert_eq!(link.calls.load(Relaxed), 0);
    s.cancel(&held);
    assert_eq!(waiting.await.unwrap()[0].remaining, 8);
}

#[tokio::test(start_paused = true)]
async fn an_error_that_no_fallback_can_mend_is_returned() {
    let (s, _) = tiered();
    let remote = s.charge(s.open("remote", Algorithm::FixedWindow, |_| {}), "k", "9/min", 1);
    let local = s.open("local", Algorithm::FixedWindow, |rule| rule.local = true);
    let local = s.charge(local, "k", "9/min", 1);
    let error = s.counters().admit(&[remote, local, local]).await.unwrap_err();
    assert!(error.to_string().contains("two charges"), "{error}");
}

#[tokio::test(start_paused = true)]
async fn nothing_is_drawn_from_a_share_once_its_window_has_ended_although_its_timer_is_late() {
    let (s, link) = tiered();
    let policy = s.open("p", Algorithm::FixedWindow, |rule| rule.leases = true);
    let charge = s.charge(policy, "k", "1M/min", 1);
    s.clock.advance(Duration::from_millis(59_500));
    s.admitted(charge, 16).await;
    sleep(Duration::from_millis(2)).await;
    let calls = link.calls.load(Relaxed);
    s.admit(charge).await;
    assert_eq!(link.calls.load(Relaxed), calls, "it has a share");
    s.clock.advance(Duration::from_millis(500));
    assert_eq!(s.admit(charge).await.standing.used, 1);
}
