//! Quarters, years and lifetimes.

use super::{RATES, Subject, refused};
use crate::Algorithm::TokenBucket;
use crate::{BillingDate, Micros, Verdict};

const DAY: u64 = 86_400;

pub async fn quarters_and_years_count_from_the_callers_date(s: &Subject) {
    let policy = s.open("p", TokenBucket, |_| {});
    // Each row begins where the one before has ended, and the first on 2026-01-01.
    for (key, limit, (month, day), days) in [
        ("a", "2/quarter", (0, 0), &[90, 91, 92, 92][..]),
        ("b", "2/year", (0, 0), &[365, 366]),
        // To February 28, May 30, August 30 and November 30 of 2029.
        ("c", "2/quarter", (11, 30), &[58, 91, 92, 92]),
        // To February 28 twice, and then to February 29 of 2032.
        ("d", "2/year", (2, 29), &[90, 365, 366]),
    ] {
        let mut charge = s.charge(policy, key, limit, 1);
        charge.set_billing_date(BillingDate { day, month });
        for days in days {
            assert_eq!(s.admitted(charge, 3).await, 2, "{key}");
            assert_eq!(s.admit(charge).await.verdict, refused(days * DAY), "{key}");
            s.advance(days * DAY - 1);
            assert_eq!(s.admit(charge).await.verdict, refused(1), "{key}");
            s.advance(1);
        }
    }
}

pub async fn a_lifetime_never_renews_and_starts_no_block(s: &Subject) {
    for algorithm in RATES {
        let policy = s.open(algorithm.name(), algorithm, |rule| rule.block_for = Micros::DAY);
        let under = |limit| s.charge(policy, "k", limit, 1);
        let first = s.admit(under("3/lifetime")).await;
        assert!(first.reset.is_endless() && first.window == 0, "{first:?}");
        s.advance(3000 * DAY);
        assert_eq!(s.admitted(under("3/lifetime"), 5).await, 2, "{algorithm}");
        let verdict = s.admit(under("3/lifetime")).await.verdict;
        assert!(matches!(verdict, Verdict::Refused { wait } if wait.is_endless()), "{verdict:?}");
        assert_eq!(s.settle(&first, 0).await.remaining, 1, "{algorithm}");
        assert_eq!(s.admitted(under("5/lifetime"), 5).await, 3, "{algorithm}");
        s.reset(under("3/lifetime")).await;
        assert_eq!(s.admitted(under("3/lifetime"), 5).await, 3, "{algorithm}");
    }
}
