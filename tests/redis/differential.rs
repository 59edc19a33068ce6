//! Seeded runs of every operation, which memory and Redis have to answer alike.

use std::time::Duration;

use fastrand::Rng;
use futures_util::future::join_all;
use tower_quota::{Algorithm, Clock, Limit};
use tower_quota_core::conformance::{Decided, Subject};
use tower_quota_core::{Adjust, Charge, GrantEnd, Micros, OnFailure, Rule, Standing, Verdict};
use tower_quota_tests::redis::Redis;

use crate::both;

/// Makes a second last about three and a half days.
const STRETCH: u64 = 300_000;

/// A key's hash and a receipt's contents are each store's own affair.
fn public(decided: Decided) -> (Verdict, Standing, bool, u16) {
    (decided.verdict, decided.standing, decided.receipt.is_some(), decided.offences)
}

fn limit(random: &mut Rng, algorithm: Algorithm, scale: u64, seconds: u64, seed: u64) -> Limit {
    let count = random.u64(scale..=9 * scale);
    match algorithm {
        Algorithm::Concurrency => Limit::at_once(random.u64(1..4)),
        Algorithm::FixedWindow if seconds == 7 => format!(
            "{count}/{}",
            ["month", "quarter", "month", "year", "lifetime"][seed as usize / 3 % 5]
        )
        .parse(),
        Algorithm::FixedWindow if seconds == STRETCH => Limit::per_day(count),
        Algorithm::FixedWindow if seconds == 10 * STRETCH => format!("{count}/week").parse(),
        Algorithm::FixedWindow if seconds == 60 * STRETCH => format!("{count}/30d").parse(),
        Algorithm::TokenBucket | Algorithm::LeakyBucket => {
            Limit::per(count, Duration::from_secs(seconds))
                .unwrap()
                .with_burst(random.u64(scale..=9 * scale))
        }
        _ => Limit::per(count, Duration::from_secs(seconds)),
    }
    .unwrap()
}

/// What `subject` answers in the run with this seed.
async fn run(subject: &Subject, seed: u64) -> Vec<String> {
    let (mut random, mut answers) = (Rng::with_seed(seed), Vec::new());
    // The large scale takes count times period far past 2^53.
    let (scale, stretch) = if seed.is_multiple_of(3) { (111_111_111_111, STRETCH) } else { (1, 1) };
    // Spending can be dated back, but not to before the clock began.
    subject.advance(40 * 86_400);
    let started = subject.clock.now().utc;
    let (mut kinds, mut shadows) = (Vec::new(), Vec::new());
    for index in 0..3 {
        let algorithm = *random.choice(&Algorithm::ALL[..6]).unwrap();
        let seconds = random.choice([1, 7, 10, 60]).unwrap();
        let mut rule = Rule::new(format!("run-{seed}-{index}"), algorithm);
        rule.shadow = random.u8(..8) == 0;
        shadows.extend([rule.shadow; 2]);
        if algorithm == Algorithm::LeakyBucket {
            rule.max_wait = Micros::from_seconds(seconds * stretch);
            rule.passes_burst = random.bool();
        }
        if algorithm != Algorithm::Concurrency && random.u8(..5) < 2 {
            let mut span = || Micros::from_seconds(random.u64(1..20) * stretch);
            (rule.block_for, rule.forget_after) = (span(), span());
            rule.later_blocks = (0..seed % 4).map(|_| span()).collect();
        }
        let limits = [(); 7].map(|()| {
            limit(
                &mut random,
                algorithm,
                scale,
                if seconds == 7 { 7 } else { seconds * stretch },
                seed,
            )
        });
        rule.expects_refunds = algorithm != Algorithm::Concurrency && random.bool();
        rule.on_failure = OnFailure::Closed;
        (rule.keeps_previous, rule.reports_pending) = (seed % 5 < 3, seed % 7 < 3);
        // Half way through, a reload gives the policy a time zone or takes it away.
        let mut zones = [None, "Asia/Tokyo".parse().ok()];
        zones.rotate_left(usize::from(seed % 11 < 4));
        let versions = zones.map(|timezone| {
            rule.timezone = timezone;
            subject.open("", algorithm, |opened| *opened = rule.clone())
        });
        kinds.push((versions, limits));
    }

    // Only Redis knows when a key was reset, and so that a refund is from before that.
    let (mut open, mut was_reset) = (Vec::<Decided>::new(), false);
    for step in 0..150usize {
        let mut charges = Vec::new();
        for (versions, limits) in &kinds {
            let key = subject.counters().hash(&[random.choice(["a", "a", "b"]).unwrap().into()]);
            let mut charge = Charge::new(
                versions[step / 75],
                key,
                limits[if seed % 8 == 1 {
                    random.usize(..7)
                } else {
                    usize::from(random.u8(..8) == 0)
                }],
                random.u64(0..=3 * scale),
            );
            charge.refundable = random.bool() && !charge.is_slot();
            charge.limits_vary = seed % 4 < 2;
            charge.billing_day =
                [0, 15, 31, 2][(seed as usize + step / 20 * (seed as usize % 2)) % 4];
            charge.billing_month = (seed % 13) as u8;
            // In some runs a grant ends on the way, with a window.
            let period = charge.limit.period().length().0;
            if seed % 6 == 2 && period > 0 {
                let at =
                    Micros((started + Micros::from_seconds(seed % 100)).0.next_multiple_of(period));
                let has_ended = at <= subject.clock.now().utc;
                *if has_ended { &mut charge.ended_grant } else { &mut charge.open_grant } =
                    GrantEnd { at, capacity: 2 };
            }
            charges.push(charge);
        }
        let mut one = charges[random.usize(..3)];
        let answer = match random.u8(..20) {
            0..10 => {
                charges.retain(|charge| charge.policy == one.policy || random.bool());
                let decided = subject.admit_all(&charges).await;
                open.extend(decided.iter().filter(|charge| charge.receipt.is_some()));
                // What a reused refusal says of the units left may be up to a second old.
                let refused = decided
                    .iter()
                    .any(|decided| decided.refuses && !shadows[decided.charge.policy]);
                let shown = |charge: &Decided| match charge.verdict.is_refusal() {
                    true => format!("{:?} {}", charge.verdict, charge.offences),
                    false if refused => format!("{:?}", charge.receipt),
                    false => format!("{:?}", public(*charge)),
                };
                decided.iter().map(shown).collect()
            }
            10..13 if !open.is_empty() => {
                let charge = open.swap_remove(random.usize(..open.len()));
                match random.u8(..4) {
                    choice if choice == 0 || charge.charge.is_slot() => {
                        // Without the peek, spending that comes next could overtake this.
                        subject.cancel(&charge);
                        format!("{:?}", public(subject.peek(charge.charge).await))
                    }
                    1 => format!("{:?}", public(subject.settle(&charge, charge.charge.cost).await)),
                    _ => format!(
                        "{:?}",
                        public(subject.settle(&charge, random.u64(0..=6 * scale)).await)
                    ),
                }
            }
            13 if random.u8(..4) == 0 => {
                was_reset = true;
                subject.reset(one).await;
                // Redis tells a charge from before a reset by its time.
                subject.clock.advance(Duration::from_micros(1));
                continue;
            }
            13 if !one.is_slot() && random.bool() => {
                let span = Micros::from_seconds(random.u64(..20) * stretch);
                let offences = Adjust::Offences { count: random.u16(1..4), span };
                // Nothing renews a charge in flight on this clock, so its notes may outlive their expiry until they are written.
                let is_idle = open.iter().all(|open| {
                    (open.charge.policy / 2, open.charge.key) != (one.policy / 2, one.key)
                });
                let change = if random.bool() && is_idle { Adjust::Unblock } else { offences };
                subject.counters().adjust(&one, change).await.unwrap();
                format!("{:?}", public(subject.peek(one).await))
            }
            14 if !one.is_slot() => {
                let (amount, age) =
                    (random.u64(..=3 * scale), Micros(random.u64(..9_000_000) * stretch));
                // A charge is refunded by its receipt or without one, never both.
                let has_receipt = open.iter().any(|open| {
                    (open.charge.policy / 2, open.charge.key) == (one.policy / 2, one.key)
                });
                let change = if random.bool() && !was_reset && !has_receipt {
                    Adjust::Refund { amount, age }
                } else {
                    let age = if random.bool() { age } else { Micros::ZERO };
                    Adjust::Spend { amount, age, refill_delay: Micros(random.u64(..=age.0)) }
                };
                one.refundable = false;
                subject.counters().adjust(&one, change).await.unwrap();
                format!("{:?}", public(subject.peek(one).await))
            }
            13..16 => format!("{:?}", public(subject.peek(one).await)),
            _ => {
                // A lease would run out on this clock, where nothing renews it.
                open.extract_if(.., |decided| decided.charge.is_slot())
                    .for_each(|slot| subject.cancel(&slot));
                // Operations that nobody waits for are to run before the time moves.
                subject.peek(one).await;
                let micros = if random.bool() {
                    random.u64(..5_000_000)
                } else {
                    random.u64(..12) * 1_000_000
                };
                subject.clock.advance(Duration::from_micros(micros * stretch));
                continue;
            }
        };
        answers.push(format!("seed {seed}, step {step}: {answer}"));
    }
    answers
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn memory_and_redis_answer_alike() {
    let server = Redis::start();
    for seed in 0..400 {
        let [memory, redis] = both(&server);
        let (expected, actual) = (run(&memory, seed).await, run(&redis, seed).await);
        expected.iter().zip(&actual).for_each(|(memory, redis)| assert_eq!(memory, redis));
        assert_eq!(expected.len(), actual.len());
    }
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn a_burst_that_shares_a_call_is_answered_as_if_one_by_one() {
    let server = Redis::start();
    let subjects = both(&server);
    for subject in &subjects {
        ["a", "b"]
            .into_iter()
            .for_each(|name| _ = subject.open(name, Algorithm::TokenBucket, |_| {}));
    }
    let mut random = Rng::with_seed(1);
    for _ in 0..300 {
        // A change of count leaves a level that is not whole in the new limit's parts.
        let limits = [random.choice(["70/min", "70/min", "77/min"]).unwrap(), "1000000/day"];
        let (costs, keys) = (
            [random.u64(1..4), random.u64(1..900)],
            [(); 40].map(|()| if random.u8(..9) == 0 { "x" } else { "y" }),
        );
        let burst = random.usize(1..40);
        let mut answers = Vec::new();
        for subject in &subjects {
            let charges = |key| [0, 1].map(|n| subject.charge(n, key, limits[n], costs[n]));
            let decided =
                join_all(keys[..burst].iter().map(|key| subject.admit_all(&charges(key)))).await;
            answers.push(decided.concat().into_iter().map(public).collect::<Vec<_>>());
        }
        assert_eq!(answers[0], answers[1]);
        let pause = Duration::from_micros(random.u64(1_000_000..40_000_000));
        subjects.iter().for_each(|subject| subject.clock.advance(pause));
    }
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn unlike_requests_in_one_call_are_not_taken_for_a_run() {
    let server = Redis::start();
    let subjects = both(&server);
    for subject in &subjects {
        for name in ["a", "b", "shadow", "lockout"] {
            subject.open(name, Algorithm::TokenBucket, |rule| {
                rule.shadow = name == "shadow";
                rule.block_for = Micros::from_seconds(if name == "lockout" { 5 } else { 0 });
            });
        }
    }
    for seed in 0..200 {
        let mut answers = Vec::new();
        for subject in &subjects {
            let mut random = Rng::with_seed(seed);
            // Each request is the last one with one thing changed.
            let mut request =
                vec![subject.charge(0, "x", "40/min", 1), subject.charge(1, "x", "40/min", 1)];
            let mut replies = Vec::new();
            for _ in 0..12 {
                let last = request.len() - 1;
                match random.u8(..7) {
                    0 => {
                        request[last].key =
                            subject.counters().hash(&[random.choice(["x", "y"]).unwrap().into()])
                    }
                    1 => request[last].cost = random.u64(1..4),
                    2 => request[last].policy = random.usize(1..4),
                    3 if last == 1 => request.truncate(1),
                    3 if request[0].policy == 0 => {
                        request.push(subject.charge(1, "x", "40/min", 1))
                    }
                    _ => {}
                }
                replies.push(subject.admit_all(&request));
            }
            let decided = join_all(replies).await.concat();
            answers.push(decided.into_iter().map(public).collect::<Vec<_>>());
            subject.advance(random.u64(1..30));
        }
        assert_eq!(answers[0], answers[1], "seed {seed}");
    }
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn keys_that_share_a_call_keep_their_spending_apart_under_every_algorithm() {
    let server = Redis::start();
    let mut answers = [Vec::new(), Vec::new()];
    for (subject, answers) in both(&server).iter().zip(&mut answers) {
        let mut random = Rng::with_seed(1);
        for algorithm in Algorithm::ALL.into_iter().filter(|it| !it.counts_in_flight()) {
            let policy = subject.open(&algorithm.to_string(), algorithm, |rule| {
                rule.block_for = Micros::from_seconds(20);
            });
            for _ in 0..20 {
                let admit = |key| {
                    let mut charge = subject.charge(policy, key, "12/min", random.u64(1..3));
                    charge.refundable = true;
                    subject.admit_all(&[charge])
                };
                let decided = join_all(["a", "b", "c", "d", "e", "f"].map(admit)).await.concat();
                let open = decided.iter().filter(|decided| decided.receipt.is_some());
                let settled =
                    join_all(open.map(|open| subject.settle(open, random.u64(0..6)))).await;
                answers.extend(decided.into_iter().chain(settled).map(public));
                subject.advance(random.u64(1..8));
            }
        }
    }
    assert!(answers[0].iter().any(|answer| answer.0.is_refusal()));
    assert_eq!(answers[0], answers[1]);
}
