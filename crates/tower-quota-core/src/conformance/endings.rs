//! Refunds, debts, blocks and slots.

use futures_util::FutureExt;
use futures_util::future::join_all;

use super::{Decided, RATES, Subject, WITHOUT_QUEUES, refused};
use crate::Algorithm::{Concurrency, FixedWindow, LeakyBucket, SlidingWindow, TokenBucket};
use crate::{Adjust, Charge, Micros, Verdict};

pub async fn a_refund_returns_only_what_still_counts(s: &Subject) {
    for algorithm in RATES {
        let charge = s.simple(algorithm, "10/60s", 10);
        let first = s.admit(charge).await;
        assert_eq!(s.settle(&first, 4).await.remaining, 6, "{algorithm}");
        s.advance(120);

        let slow = s.admit(charge).await;
        s.advance(120);
        assert_eq!(s.admitted(charge, 1).await, 1);
        assert_eq!(s.settle(&slow, 0).await.remaining, 0, "{algorithm} minted quota");
    }
    // Half of the charge has refilled and been spent again, so half comes back.
    s.advance(120);
    let slow = s.admit(s.simple(TokenBucket, "10/60s", 10)).await;
    s.advance(30);
    assert_eq!(s.admitted(s.simple(TokenBucket, "10/60s", 5), 2).await, 1);
    assert_eq!(s.settle(&slow, 0).await.remaining, 5);
    // The window that was charged is now the previous one.
    s.advance(90);
    let slow = s.admit(s.simple(SlidingWindow, "10/60s", 10)).await;
    s.advance(60);
    assert_eq!(s.settle(&slow, 3).await.remaining, 7);
}

pub async fn a_cancelled_charge_costs_nothing_and_mints_nothing(s: &Subject) {
    let spend = |cost| s.simple(TokenBucket, "10/10s", cost);
    let _backlog = s.admit(spend(8)).await;
    let cancelled = s.admit(spend(1)).await;
    s.advance(3);
    s.cancel(&cancelled);
    assert_eq!(s.remaining(spend(1)).await, 5);

    s.advance(5);
    let refilled = s.admit(spend(2)).await;
    s.advance(2);
    s.admit(spend(10)).await;
    s.cancel(&refilled);
    assert_eq!(s.remaining(spend(1)).await, 0);
}

pub async fn overlapping_refunds_lose_no_refill_and_mint_none(s: &Subject) {
    let mut charge = s.simple(TokenBucket, "10/10s", 1);
    charge.refundable = true;
    let open = async |count| join_all((0..count).map(|_| s.admit(charge))).await;
    let settle = async |charges: &[Decided], price| {
        join_all(charges.iter().map(|charge| s.settle(charge, price))).await
    };
    settle(&open(4).await, 1).await;
    let parallel = open(6).await;
    s.advance(2);
    settle(&parallel, 0).await;
    assert_eq!(s.remaining(charge).await, 8);

    // A backlog that is refunded at once does not keep the charges behind it alive.
    s.advance(10);
    let (decoys, slow) = (open(5).await, open(5).await);
    settle(&decoys, 0).await;
    s.advance(5);
    let _spent_again = open(10).await;
    settle(&slow, 0).await;
    assert_eq!(s.remaining(charge).await, 0);
}

pub async fn a_refund_keeps_the_final_charges_made_meanwhile(s: &Subject) {
    let last = s.simple(TokenBucket, "10/1h", 3);
    let mut open = last;
    open.refundable = true;
    let open = s.admit(open).await;
    s.admit(last).await;
    assert_eq!(s.settle(&open, 0).await.remaining, 7);
}

pub async fn a_refund_from_before_a_reset_mints_nothing(s: &Subject) {
    for algorithm in WITHOUT_QUEUES {
        let charge = Charge { refundable: true, ..s.simple(algorithm, "5/1h", 4) };
        let before = s.admit(charge).await;
        s.reset(charge).await;
        s.admit(charge).await;
        assert_eq!(s.settle(&before, 0).await.remaining, 1, "{algorithm}");
    }
}

pub async fn a_faster_limit_on_a_marked_key_erases_nothing(s: &Subject) {
    let policy = s.open("p", TokenBucket, |_| {});
    for (key, slow_marks) in [("a", true), ("b", false)] {
        let slow = Charge { limits_vary: slow_marks, ..s.charge(policy, key, "5/hour", 1) };
        let fast = Charge { limits_vary: !slow_marks, ..s.charge(policy, key, "36000/hour", 1) };
        assert_eq!(s.admitted(slow, 9).await, 5);
        assert_eq!(s.admitted(fast, 1).await, 1);
        s.advance(5);
        assert_eq!(s.admitted(slow, 9).await, 0, "{key}");
    }
}

pub async fn a_shortfall_becomes_debt(s: &Subject) {
    for (algorithm, wait) in RATES.into_iter().zip([126, 126, 60, 102, 60]) {
        let charge = s.simple(algorithm, "10/60s", 1);
        let Decided { remaining, verdict, .. } = s.settle(&s.admit(charge).await, 30).await;
        assert_eq!((remaining, verdict), (0, refused(wait)), "{algorithm}");
        s.reset(charge).await;
        let bottomless = s.settle(&s.admit(charge).await, u64::MAX).await;
        assert!(matches!(bottomless.verdict, Verdict::Refused { .. }), "{algorithm}");
    }
}

pub async fn earlier_spending_counts_only_where_it_still_would(s: &Subject) {
    // Half way through a window of 60 s, with units from 6, 45 and 100 s ago.
    s.advance(150);
    for (algorithm, remaining) in RATES.into_iter().zip([54, 54, 48, 33, 18]) {
        let charge = s.simple(algorithm, "60/60s", 1);
        for (amount, age) in [(12, 6), (30, 45), (7, 100)] {
            s.spend_earlier(charge, amount, Micros::from_seconds(age), Micros::ZERO);
            s.peek(charge).await;
        }
        assert_eq!(s.remaining(charge).await, remaining, "{algorithm}");
    }
    let behind_others = s.simple(TokenBucket, "120/120s", 1);
    s.spend_earlier(behind_others, 30, Micros::from_seconds(45), Micros::from_seconds(40));
    assert_eq!(s.remaining(behind_others).await, 95);
}

pub async fn a_refund_with_no_receipt_comes_off_the_spending_of_its_time(s: &Subject) {
    s.advance(600);
    for algorithm in WITHOUT_QUEUES {
        let policy = s.open("p", algorithm, |rule| rule.block_for = Micros::from_seconds(3600));
        let charge = s.charge(policy, "k", "12/hour", 3);
        for _ in 0..4 {
            s.admit(charge).await;
            s.advance(1);
        }
        let refund = Adjust::Refund { amount: 4, age: Micros::from_seconds(3) };
        s.counters().adjust(&charge, refund).await.unwrap();
        assert_eq!(s.remaining(charge).await, 4, "{algorithm}");

        // The refund is settled spending too, so it is only the charge in flight that refuses here.
        let _in_flight = s.admit(Charge { refundable: true, ..charge }).await;
        assert_ne!(s.admit(charge).await.verdict, refused(3600), "{algorithm}");
        assert_eq!(s.remaining(charge).await, 1, "{algorithm}");
    }
}

pub async fn spending_after_the_fact_counts_toward_a_block(s: &Subject) {
    for algorithm in WITHOUT_QUEUES {
        let policy = s.open("p", algorithm, |rule| rule.block_for = Micros::from_seconds(3600));
        let charge = s.charge(policy, "k", "2/min", 1);
        s.spend_earlier(charge, 2, Micros::ZERO, Micros::ZERO);
        assert_eq!(s.admit(charge).await.verdict, refused(3600), "{algorithm}");
    }
}

pub async fn each_slower_limit_keeps_its_spending_through_a_faster_ones_changes(s: &Subject) {
    let policy = s.open("p", TokenBucket, |_| {});
    for (key, change) in
        [("a", Adjust::spend(1)), ("b", Adjust::Refund { amount: 1, age: Micros::ZERO })]
    {
        let under = |limit| Charge { limits_vary: true, ..s.charge(policy, key, limit, 1) };
        assert_eq!(s.admitted(under("5/hour"), 9).await, 5);
        s.counters().adjust(&under("36000/hour"), change).await.unwrap();
        s.advance(5);
        assert!(s.remaining(under("5/hour")).await <= 1, "{key}");
    }
}

pub async fn a_refusal_of_a_slot_starts_no_block(s: &Subject) {
    let policy = s.open("p", Concurrency, |rule| rule.block_for = Micros::from_seconds(3600));
    let slot = s.charge(policy, "k", "1", 1);
    let held = s.admit(slot).await;
    assert_eq!(s.admit(slot).await.verdict, refused(1));
    s.cancel(&held);
    assert_eq!(s.admitted(slot, 1).await, 1);
}

pub async fn spending_that_is_set_aside_lasts_as_long_as_the_slowest_limit_needs(s: &Subject) {
    let policy = s.open("p", TokenBucket, |_| {});
    let under = |limit| Charge { limits_vary: true, ..s.charge(policy, "k", limit, 1) };
    assert_eq!(s.admitted(under("60/hour"), 5).await, 5);
    assert_eq!(s.admitted(under("36000/hour"), 1).await, 1);
    s.advance(5);
    s.peek(under("5/hour")).await;
    s.advance(600);
    assert_eq!(s.remaining(under("5/hour")).await, 0);
}

pub async fn only_the_last_place_in_a_leaky_queue_returns(s: &Subject) {
    let charge = s.simple(LeakyBucket, "6/60s", 1);
    let delayed = |seconds| Verdict::Admitted { delay: Micros::from_seconds(seconds) };
    let mut queue = Vec::new();
    for place in 0..4 {
        queue.push(s.admit(charge).await);
        assert_eq!(queue[place].verdict, delayed(10 * place as u64));
    }
    s.advance(5);
    s.settle(&queue[1], 0).await;
    assert_eq!(s.peek(charge).await.verdict, delayed(35));
    s.settle(&queue[3], 0).await;
    s.settle(&queue[2], 0).await;
    assert_eq!(s.peek(charge).await.verdict, delayed(15));
}

pub async fn only_settled_spending_starts_a_block(s: &Subject) {
    for algorithm in WITHOUT_QUEUES {
        let policy = s.open("p", algorithm, |rule| rule.block_for = Micros::from_seconds(3600));
        let mut charge = s.charge(policy, "k", "2/min", 1);
        charge.refundable = true;
        let pending = [s.admit(charge).await, s.admit(charge).await];
        assert_eq!(s.admitted(charge, 3).await, 0);
        s.settle(&pending[0], 0).await;
        s.settle(&pending[1], 1).await;
        let last = s.admit(charge).await;
        assert!(!last.refuses, "{algorithm} blocked on charges in flight");
        s.settle(&last, 1).await;

        assert_eq!(s.admit(charge).await.verdict, refused(3600), "{algorithm}");
        s.advance(3599);
        let Decided { verdict, remaining, .. } = s.admit(charge).await;
        assert_eq!((verdict, remaining), (refused(1), 0), "{algorithm}");
        s.advance(1);
        assert_eq!(s.admitted(charge, 3).await, 2, "{algorithm}");
    }
}

pub async fn an_excused_key_is_refused_but_not_blocked(s: &Subject) {
    for algorithm in WITHOUT_QUEUES {
        let policy = s.open("p", algorithm, |rule| {
            (rule.block_for, rule.expects_refunds) = (Micros::DAY, true)
        });
        let mut charge = s.charge(policy, "k", "1/min", 1);
        charge.refundable = true;
        let unanswered = s.admit(charge).await;
        drop(s.counters().adjust(&charge, crate::Adjust::Excuse(Micros::from_seconds(120))));
        s.settle(&unanswered, 1).await;
        let Decided { refuses, reset, .. } = s.admit(charge).await;
        assert!(refuses && reset <= Micros::from_seconds(120), "{algorithm}");
        s.advance(120);
        s.settle(&s.admit(charge).await, 1).await;
        assert_eq!(s.admit(charge).await.verdict, refused(86_400), "{algorithm}");
    }
}

pub async fn a_refusal_says_if_only_charges_in_flight_have_caused_it(s: &Subject) {
    for algorithm in WITHOUT_QUEUES {
        let mut charge =
            s.charge(s.open("p", algorithm, |rule| rule.expects_refunds = true), "k", "1/s", 1);
        charge.refundable = true;
        let awaits_refunds =
            async || s.counters().admit(&[charge]).await.unwrap()[0].awaits_refunds;
        let in_flight = s.admit(charge).await;
        assert!(awaits_refunds().await, "{algorithm}");
        s.settle(&in_flight, 1).await;
        assert!(!awaits_refunds().await, "{algorithm}");
    }
}

pub async fn a_block_that_a_reload_adds_holds_for_known_keys(s: &Subject) {
    let before = s.simple(TokenBucket, "2/10s", 1);
    s.admit(before).await;
    s.advance(10);
    let policy = s.open("p", TokenBucket, |rule| rule.block_for = Micros::from_seconds(99));
    let after = s.charge(policy, "k", "2/10s", 1);
    assert_eq!(s.admitted(after, 2).await, 2);
    assert_eq!(s.admit(after).await.verdict, refused(99));
}

pub async fn a_block_on_request_only_ever_lengthens(s: &Subject) {
    let charge = s.simple(TokenBucket, "10/60s", 1);
    s.block(charge, Micros::from_seconds(30));
    s.block(charge, Micros::from_seconds(10));
    assert_eq!(s.admit(charge).await.verdict, refused(30));
    s.reset(charge).await;
    assert_eq!(s.admitted(charge, 11).await, 10);
}

pub async fn slots_are_held_until_released(s: &Subject) {
    let (slot, rate) = (s.simple(Concurrency, "2", 1), s.simple(TokenBucket, "9/1h", 1));
    let first = s.admit_all(&[slot, rate]).await;
    assert_eq!(first[0].remaining, 1);
    let _second = s.admit(slot).await;
    assert_eq!(s.admit_all(&[slot, rate]).await[0].verdict, refused(1));
    assert_eq!(s.remaining(rate).await, 8);
    s.reset(slot).await;
    let without_a_slot = s.admit(slot).await;
    s.cancel(&without_a_slot);
    assert_eq!(s.admitted(slot, 1).await, 0);
    s.cancel(&first[0]);
    assert_eq!(s.admitted(slot, 2).await, 1);
}

pub async fn waiters_get_slots_in_order_of_arrival(s: &Subject) {
    let policy = s.open("p", Concurrency, |rule| rule.max_wait = Micros::from_seconds(3));
    let slot = s.charge(policy, "k", "1", 1);
    let rate = s.simple(FixedWindow, "9/1h", 1);
    let held = s.admit(slot).await;
    let mut waiting = Vec::new();
    for _ in 0..4 {
        waiting.push(s.admit_all(&[slot, rate]));
        assert!(waiting.last_mut().unwrap().now_or_never().is_none());
        // A round trip, so that each has joined the queue before the next arrives.
        assert_eq!(s.remaining(rate).await, 9);
    }
    let [gone, first, second, late] = waiting.try_into().ok().unwrap();
    drop(gone);
    let (late, second) = (tokio::spawn(late), tokio::spawn(second));
    s.cancel(&held);
    let first = first.await;
    assert!(!first[0].refuses && !second.is_finished());
    s.cancel(&first[0]);
    assert!(!second.await.unwrap()[0].refuses);
    s.advance(3);
    assert!(late.await.unwrap()[0].refuses);
    assert_eq!(s.remaining(rate).await, 7);
}

pub async fn a_waiter_keeps_its_place_through_a_reset_and_before_a_newcomer(s: &Subject) {
    let policy = s.open("p", Concurrency, |rule| rule.max_wait = Micros::from_seconds(3));
    let slot = s.charge(policy, "k", "1", 1);
    let held = s.admit(slot).await;
    let mut waiter = s.admit_all(&[slot]);
    assert!((&mut waiter).now_or_never().is_none());
    s.reset(slot).await;
    s.cancel(&held);
    let mut newcomer = s.admit_all(&[slot]);
    assert!((&mut newcomer).now_or_never().is_none());
    assert!(!waiter.await[0].refuses);
}
