//! Blocks that grow.

use super::{Subject, WITHOUT_QUEUES, refused};
use crate::Algorithm::{self, TokenBucket};
use crate::{Adjust, Charge, Micros, Verdict};

/// Blocks of 1, 10 and 60 minutes, which are forgotten after two hours.
fn growing(s: &Subject, algorithm: Algorithm, key: &str) -> Charge {
    let policy = s.open("p", algorithm, |rule| {
        rule.block_for = Micros::from_seconds(60);
        rule.later_blocks = [600, 3600].map(Micros::from_seconds).into();
        rule.forget_after = Micros::from_seconds(7200);
    });
    s.charge(policy, key, "1/s", 1)
}

/// Spends the quota, and goes past it.
async fn offend(s: &Subject, charge: Charge) -> (Verdict, u16) {
    s.admit(charge).await;
    let decided = s.admit(charge).await;
    (decided.verdict, decided.offences)
}

pub async fn blocks_grow_until_a_quiet_time_has_passed(s: &Subject) {
    for algorithm in WITHOUT_QUEUES {
        let charge = growing(s, algorithm, "k");
        for (offences, block) in (1..).zip([60, 600, 3600, 3600]) {
            assert_eq!(offend(s, charge).await, (refused(block), offences), "{algorithm}");
            s.advance(block - 1);
            // A try during a block is no offence.
            assert_eq!(offend(s, charge).await, (refused(1), offences), "{algorithm}");
            s.advance(1);
        }
        s.advance(7199);
        assert_eq!(offend(s, charge).await, (refused(3600), 5), "{algorithm}");
        s.advance(3600 + 3600);
        // Requests that are admitted do not keep the offences alive.
        assert_eq!(s.admit(charge).await.offences, 5, "{algorithm}");
        s.advance(3600);
        assert_eq!(offend(s, charge).await, (refused(60), 1), "{algorithm}");
    }
}

pub async fn lifting_a_block_or_a_reset_forgets_the_offences(s: &Subject) {
    for (key, change) in [("a", Adjust::Unblock), ("b", Adjust::Reset)] {
        let charge = growing(s, TokenBucket, key);
        offend(s, charge).await;
        s.advance(60);
        assert_eq!(offend(s, charge).await, (refused(600), 2), "{change:?}");
        s.counters().adjust(&charge, change).await.unwrap();
        assert_eq!(s.peek(charge).await.offences, 0, "{change:?}");
        assert_eq!(offend(s, charge).await, (refused(60), 1), "{change:?}");
    }
}

pub async fn offences_from_elsewhere_count_once(s: &Subject) {
    let charge = growing(s, TokenBucket, "k");
    for (count, seconds) in [(1, 100), (1, 30)] {
        let offences = Adjust::Offences { count, span: Micros::from_seconds(seconds) };
        s.counters().adjust(&charge, offences).await.unwrap();
    }
    assert_eq!(s.peek(charge).await.offences, 1);
    s.advance(99);
    assert_eq!(offend(s, charge).await, (refused(600), 2));
}
