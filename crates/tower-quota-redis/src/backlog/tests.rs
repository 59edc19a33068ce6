use std::sync::Arc;

use tower_quota_core::{Charge, KeyHash, Rule};

use super::*;
use crate::keys::NamedRule;

fn target(algorithm: Algorithm) -> Target {
    let charge = Charge::new(0, KeyHash::default(), "60/min".parse().unwrap(), 1);
    Target { policy: Arc::new(NamedRule::new(&Rule::new("p", algorithm))), charge }
}

/// A backlog of these amounts at these seconds. The second is also the job's serial.
fn backlog(charge: &Target, spending: &[(u64, u64)], has_room: bool) -> Backlog {
    let mut backlog = Backlog::default();
    for (index, &(amount, second)) in spending.iter().enumerate() {
        let spend = Operation::Spend { amount, at: Micros::from_seconds(second) };
        backlog.add(Job::new(spend, vec![charge.clone()], second), has_room || index == 0);
    }
    backlog
}

fn sent(mut backlog: Backlog) -> Vec<(u64, u64)> {
    let (mut jobs, records) = (Vec::new(), backlog.len());
    backlog.take_oldest(usize::MAX, &mut jobs);
    assert_eq!((jobs.len(), backlog.len()), (records, 0));
    let spent = |job: Job| match job.operation {
        Operation::Spend { amount, at } => (amount, at.ceil_seconds()),
        other => panic!("{other:?}"),
    };
    jobs.into_iter().map(spent).collect()
}

#[test]
fn spending_is_merged_where_that_changes_nothing_and_dropped_once_it_no_longer_counts() {
    for (algorithm, spending, expected) in [
        // Ten units take ten seconds to refill, so these two refill as twelve from second 100.
        (Algorithm::TokenBucket, &[(10, 100), (2, 105)][..], &[(12, 100)][..]),
        (Algorithm::TokenBucket, &[(10, 100), (2, 130)], &[(12, 120)]),
        (Algorithm::FixedWindow, &[(1, 70), (2, 110), (4, 125)], &[(3, 110), (4, 125)]),
        (Algorithm::FixedWindow, &[(1, 70), (4, 135)], &[(4, 135)]),
        (Algorithm::SlidingLog, &[(1, 70), (2, 70), (4, 71)], &[(3, 70), (4, 71)]),
    ] {
        assert_eq!(sent(backlog(&target(algorithm), spending, true)), expected, "{algorithm}");
    }
}

#[test]
fn a_time_zone_and_long_periods_lose_no_spending_and_misdate_none() {
    const HOUR: u64 = 3600;
    for (algorithm, limit, zone, later) in [
        // After a change of time zone, a day can have 36 hours.
        (Algorithm::FixedWindow, "9/day", "Europe/Berlin", 35 * HOUR),
        (Algorithm::FixedWindow, "9/month", "", 32 * 24 * HOUR),
        (Algorithm::FixedWindow, "9/min", "Europe/Berlin", 59),
        (Algorithm::SlidingWindow, "9/day", "", 40 * HOUR),
        (Algorithm::SlidingLog, "9/day", "", HOUR),
    ] {
        let mut rule = Rule::new("p", algorithm);
        rule.timezone = zone.parse().ok();
        let charge = Charge::new(0, KeyHash::default(), limit.parse().unwrap(), 1);
        let charge = Target { policy: Arc::new(NamedRule::new(&rule)), charge };
        let kept = sent(backlog(&charge, &[(1, 10), (2, 10 + later)], true));
        assert_eq!(kept, [(1, 10), (2, 10 + later)], "{algorithm} {limit}");
    }
}

#[test]
fn a_full_backlog_takes_only_what_needs_no_further_record() {
    let charge = target(Algorithm::FixedWindow);
    assert_eq!(sent(backlog(&charge, &[(1, 70), (2, 80), (4, 125)], false)), [(3, 80)]);
    assert_eq!(sent(backlog(&charge, &[(1, 70), (4, 135)], false)), [(4, 135)]);
}

#[test]
fn a_refund_comes_off_unsent_spending_only_if_that_covers_it() {
    let charge = target(Algorithm::FixedWindow);
    let mut backlog = backlog(&charge, &[(3, 70)], true);
    let cancelled = [4, 3].map(|refund| backlog.cancel(&charge, refund, Micros::from_seconds(70)));
    assert_eq!((cancelled, sent(backlog)), ([false, true], vec![(0, 70)]));
}

#[test]
fn a_flush_waits_for_a_record_as_long_as_for_its_oldest_job_unless_it_is_swept() {
    let mut backlog = backlog(&target(Algorithm::FixedWindow), &[(1, 80), (1, 70), (1, 125)], true);
    assert_eq!([70, 71].map(|serial| backlog.count_before(serial)), [0, 2]);
    backlog.sweep(Micros::from_seconds(150));
    assert_eq!(sent(backlog), [(1, 125)]);
}
