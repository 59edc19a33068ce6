//! Admitting and refusing.

use std::time::Duration;

use super::{RATES, Subject, WITHOUT_QUEUES, refused};
use crate::Algorithm::{FixedWindow, SlidingLog, TokenBucket};
use crate::{KeyPart, Micros, Verdict};

pub async fn a_limit_admits_its_count_and_refills(s: &Subject) {
    for (algorithm, wait) in RATES.into_iter().zip([12, 12, 60, 72, 60]) {
        let charge = s.simple(algorithm, "5/60s", 1);
        assert_eq!(s.admitted(charge, 8).await, 5, "{algorithm}");
        assert_eq!(s.admit(charge).await.verdict, refused(wait), "{algorithm}");
        s.advance(120);
        assert_eq!(s.admitted(charge, 8).await, 5, "{algorithm}");
    }
}

pub async fn charges_are_committed_all_or_none(s: &Subject) {
    for algorithm in RATES {
        let site = s.simple(algorithm, "10/60s", 1);
        let user = s.charge(s.open("user", TokenBucket, |_| {}), algorithm.name(), "2/min", 1);
        for round in 0..10 {
            let decided =
                s.admit_all(&if round % 2 == 0 { [site, user] } else { [user, site] }).await;
            let left = [2 - (round + 1).min(2), 10 - (round + 1).min(2)];
            assert_eq!(
                [decided[1 - round as usize % 2].remaining, decided[round as usize % 2].remaining],
                left
            );
            assert!(decided.iter().all(|charge| charge.receipt.is_some() == (round < 2)));
        }
        assert_eq!(s.remaining(site).await, 8, "{algorithm}");
    }
}

pub async fn keys_policies_and_periods_are_apart(s: &Subject) {
    let policy = s.open("p", TokenBucket, |_| {});
    assert_eq!(s.admitted(s.charge(policy, "a", "1/day", 1), 2).await, 1);
    for other in [
        s.charge(policy, "b", "1/day", 1),
        s.charge(policy, "a", "1/hour", 1),
        s.charge(s.open("q", TokenBucket, |_| {}), "a", "1/day", 1),
        s.charge(s.open("p", SlidingLog, |_| {}), "a", "1/day", 1),
        s.charge(s.open("p", TokenBucket, |rule| rule.key = "tenant".into()), "a", "1/day", 1),
    ] {
        assert_eq!(s.admitted(other, 2).await, 1, "{other:?}");
    }
    let reopened = s.charge(s.open("P", TokenBucket, |_| {}), "a", "1/day", 1);
    assert_eq!(s.admitted(reopened, 1).await, 0);

    let key = |parts: &[&str]| {
        s.counters().hash(&parts.iter().map(|&part| part.into()).collect::<Vec<_>>())
    };
    assert_ne!(key(&["ab", "c"]), key(&["a", "bc"]));
    assert_ne!(key(&["a", "b"]), key(&["a\0\0\0\0\0\0\0\0b"]));
    assert_ne!(key(&["abcd"]), s.counters().hash(&[KeyPart::Address((*b"abcd").into())]));
}

pub async fn a_new_count_applies_to_kept_spending(s: &Subject) {
    for algorithm in WITHOUT_QUEUES {
        let policy = s.open("p", algorithm, |_| {});
        let under = |limit| s.charge(policy, "k", limit, 1);
        assert_eq!(s.admitted(under("5/min"), 9).await, 5);
        assert_eq!(s.admitted(under("10/min"), 3).await, 3);
        assert_eq!(s.remaining(under("10/min")).await, 2, "{algorithm}");
        assert_eq!(s.remaining(under("4/min")).await, 0, "{algorithm}");
    }
}

pub async fn a_cost_above_the_capacity_is_too_large(s: &Subject) {
    for algorithm in RATES {
        // For a new key, and then for a known one.
        let fitting = s.simple(algorithm, "10/60s", 5);
        for _ in 0..2 {
            for cost in [11, u64::MAX] {
                let verdict = s.admit(s.simple(algorithm, "10/60s", cost)).await.verdict;
                assert_eq!(verdict, Verdict::TooLarge);
            }
            assert_eq!(s.admitted(fitting, 1).await, 1, "{algorithm}");
        }
        assert_eq!(s.admitted(fitting, 1).await, 0, "{algorithm}");
    }
}

pub async fn a_peek_spends_nothing_and_a_reset_forgets(s: &Subject) {
    for algorithm in RATES {
        let charge = s.simple(algorithm, "2/60s", 1);
        assert_eq!([s.remaining(charge).await, s.remaining(charge).await], [2, 2]);
        assert_eq!(s.admitted(charge, 3).await, 2);
        s.reset(charge).await;
        assert_eq!(s.admitted(charge, 3).await, 2, "{algorithm}");
    }
}

pub async fn after_a_cut_in_the_rate_the_wait_is_still_exact(s: &Subject) {
    let policy = s.open("p", TokenBucket, |_| {});
    s.advance(100);
    s.admit(s.charge(policy, "k", "60/min", 60)).await;
    let cut = s.charge(policy, "k", "1/min", 1);
    assert_eq!(s.admit(cut).await.verdict, refused(60));
    s.advance(60);
    assert_eq!(s.admitted(cut, 2).await, 1);
}

pub async fn a_free_request_changes_nothing_that_follows(s: &Subject) {
    // Past the first sweep, which would drop what a free request leaves.
    s.admit(s.simple(TokenBucket, "1/1s", 0)).await;
    for algorithm in RATES {
        let free = s.simple(algorithm, "5/60s", 0);
        assert_eq!(s.admitted(free, 9).await, 9);
        assert_eq!(s.admitted(s.simple(algorithm, "5/60s", 1), 9).await, 5, "{algorithm}");
    }
}

pub async fn a_shadow_rule_stops_nothing(s: &Subject) {
    let enforced = s.simple(TokenBucket, "3/60s", 1);
    let shadow =
        |name, limit| s.charge(s.open(name, TokenBucket, |rule| rule.shadow = true), "k", limit, 1);
    let (tight, loose) = (shadow("tight", "1/min"), shadow("loose", "9/min"));
    for round in 0..5 {
        let decided = s.admit_all(&[tight, enforced, loose]).await;
        let committed: Vec<_> = decided.iter().map(|charge| charge.receipt.is_some()).collect();
        assert_eq!(committed, [round < 1, round < 3, round < 3]);
    }
}

pub async fn a_month_is_the_calendar_month(s: &Subject) {
    let charge = s.charge(s.open("p", FixedWindow, |_| {}), "k", "1/month", 1);
    let year = |february| [31, february, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31];
    for days in [year(28), year(28), year(29)].concat() {
        let outcome = s.admit(charge).await;
        assert_eq!(
            (outcome.window, outcome.reset),
            (days * 86_400, Micros::from_seconds(u64::from(days) * 86_400))
        );
        s.advance(u64::from(days) * 86_400 - 1);
        assert_eq!(s.admit(charge).await.verdict, refused(1));
        s.advance(1);
    }
}

pub async fn fast_odd_and_huge_rates_are_exact(s: &Subject) {
    let policy = s.open("p", TokenBucket, |_| {});
    let mut fast = s.charge(policy, "fast", "2000/s", 1);
    fast.limit = fast.limit.with_burst(20).unwrap();
    assert_eq!(s.admitted(fast, 30).await, 20);
    s.clock.advance(Duration::from_millis(5));
    assert_eq!(s.admitted(fast, 30).await, 10);

    // The bucket never fills, so any rounding would add up.
    let odd = s.charge(policy, "odd", "7/min", 1);
    let mut admitted = s.admitted(odd, 7).await;
    for _ in 0..600 {
        s.advance(1);
        admitted += s.admitted(odd, 1).await;
    }
    assert_eq!(admitted, 7 + 70);

    for algorithm in WITHOUT_QUEUES {
        let policy = s.open("huge", algorithm, |_| {});
        let huge = |cost| s.charge(policy, "k", "1000000000000/366d", cost);
        assert_eq!(s.admit(huge(999_999_999_999)).await.remaining, 1, "{algorithm}");
        assert_eq!(s.admitted(huge(1), 2).await, 1, "{algorithm}");
    }
}

pub async fn a_leaky_bucket_passes_its_burst_and_queues_the_rest(s: &Subject) {
    let policy = s.open("p", crate::Algorithm::LeakyBucket, |rule| {
        (rule.passes_burst, rule.max_wait) = (true, Micros::from_seconds(2))
    });
    let mut charge = s.charge(policy, "k", "2/s", 1);
    charge.limit = charge.limit.with_burst(5).unwrap();
    // In milliseconds.
    let delays = async || {
        let mut delays = Vec::new();
        for _ in 0..12 {
            if let Verdict::Admitted { delay } = s.admit(charge).await.verdict {
                delays.push(delay.0 / 1000);
            }
        }
        delays
    };
    assert_eq!(delays().await, [0, 0, 0, 0, 0, 500, 1000, 1500, 2000]);
    // The burst comes back only once the queue has gone.
    s.clock.advance(std::time::Duration::from_millis(3250));
    assert_eq!(delays().await, [0, 0, 250, 750, 1250, 1750]);
}
