//! Long logs, floods of new keys and a full server.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tower_quota::{Algorithm, MemoryStore};
use tower_quota_core::conformance::Subject;
use tower_quota_core::{Micros, Verdict};
use tower_quota_tests::api::{get, one, policy};
use tower_quota_tests::logs::Logs;
use tower_quota_tests::redis::Redis;
use tower_quota_tests::server::eventually;

use crate::{Instance, PATIENT, simulated};

/// A log of `entries`, each a millisecond after the last. The first holds two units.
async fn fill(subject: &Subject, limit: &str, entries: u64) {
    let policy = subject.open("p", Algorithm::SlidingLog, |_| {});
    for entry in 0..entries {
        subject.admit(subject.charge(policy, "k", limit, 1 + u64::from(entry == 0))).await;
        subject.clock.advance(Duration::from_millis(1));
    }
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn a_long_log_takes_bounded_work_from_each_call() {
    let server = Redis::start();
    let subjects = [
        Subject::new(|clock| MemoryStore::with_clock(Arc::new(clock))),
        Subject::new(|clock| simulated(&server, clock)),
    ];
    let mut answers = Vec::new();
    for subject in &subjects {
        fill(subject, "12000/hour", 11_999).await;
        let large = |cost| subject.charge(0, "k", "12000/hour", cost);
        server.run::<()>("CONFIG RESETSTAT");
        let equal = join_all((0..200).map(|_| subject.admit(large(5000)))).await;
        let differing = join_all((0..200).map(|n| subject.admit(large(5000 + n)))).await;
        answers.push(
            [equal, differing].concat().iter().map(|decided| decided.verdict).collect::<Vec<_>>(),
        );
    }
    // Each call reads at most 10,000 entries in pieces of 256, and then two pieces for each job.
    assert!(server.calls_of("zrange") <= 40 * server.script_calls() + 2 * 400);
    assert_eq!(answers[0][..200], answers[1][..200]);
    for (exact, told) in answers[0].iter().zip(&answers[1]) {
        let (Verdict::Refused { wait: exact }, Verdict::Refused { wait: told }) = (*exact, *told)
        else {
            panic!("{told:?}")
        };
        assert!(exact <= told && told <= exact + Micros(1000));
    }

    // More entries have aged out than one call may drop.
    server.run::<()>("CONFIG RESETSTAT");
    for subject in &subjects {
        subject.clock.advance(Duration::from_millis(3_600_000 - 500));
        assert_eq!(
            subject.admit(subject.charge(0, "k", "12000/hour", 11_000)).await.remaining,
            501
        );
    }
    assert_eq!(server.script_calls(), 2);
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn entries_that_have_aged_out_start_no_block_however_many_they_are() {
    let server = Redis::start();
    let s = Subject::new(|clock| simulated(&server, clock));
    let policy =
        s.open("p", Algorithm::SlidingLog, |rule| rule.block_for = Micros::from_seconds(7200));
    let charge = |cost| s.charge(policy, "k", "24000/hour", cost);
    // Between them, the log and its settled twin have more entries than one call may drop.
    for _ in 0..5999 {
        s.admit(charge(2)).await;
        s.clock.advance(Duration::from_millis(1));
    }
    s.advance(1800);
    s.admit(charge(1)).await;
    let mut in_flight = charge(12_000);
    in_flight.refundable = true;
    assert!(!s.admit(in_flight).await.verdict.is_refusal());
    s.advance(1800);
    let wait = Micros::from_seconds(1800);
    assert_eq!(s.admit(charge(23_900)).await.verdict, Verdict::Refused { wait });
}

async fn flood(instance: &Instance, keys: std::ops::Range<u32>) {
    for first in keys.step_by(200) {
        let calls: Vec<_> =
            (first..first + 200).map(|n| get("/").tenant(&format!("flood {n}"))).collect();
        assert!(
            join_all(calls.iter().map(|call| instance.send(call)))
                .await
                .iter()
                .all(|reply| reply.status == 200)
        );
    }
}

fn with_room_for(kilobytes: u64, eviction: &str) -> Redis {
    let server = Redis::with(&format!("maxmemory-policy {eviction}"), &[]);
    server.run::<()>(&format!(
        "CONFIG SET maxmemory {}",
        server.info("used_memory") + 1000 * kilobytes
    ));
    server
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn a_flood_neither_overfills_redis_nor_resets_anyone() {
    let (logs, server) = (Logs::capture(), with_room_for(1500, "noeviction"));
    let file = one("limit = '5/day'; key = 'tenant'")
        + &policy(
            "log",
            "limit = '5/day'; key = 'tenant'; algorithm = 'sliding-log'; paths = '/log'",
        );
    let [first, second] = [(); 2].map(|()| Instance::on(&server, &file));
    let (known, logged, newcomer) =
        (get("/").tenant("known"), get("/log").tenant("logged"), get("/").tenant("new"));
    assert_eq!([first.admitted(&known, 3).await, first.admitted(&logged, 3).await], [3, 3]);

    flood(&first, 0..20_000).await;
    // One call may pass the limit, as one command may.
    assert!(server.info("used_memory") < server.info("maxmemory") + 300_000);
    assert_eq!(logs.with("Redis is out of memory").len().min(1), 1);
    server.run::<()>("CONFIG SET maxmemory 1000000");
    let keys = server.keys().len();
    assert_eq!([second.admitted(&known, 1).await, first.admitted(&known, 9).await], [1, 1]);
    assert_eq!(second.admitted(&logged, 9).await, 2);
    let at_once = join_all((0..30).map(|_| second.send(&newcomer))).await;
    assert_eq!(
        at_once.iter().filter(|reply| reply.status == 200).count()
            + second.admitted(&newcomer, 9).await,
        5
    );
    assert_eq!(server.keys().len(), keys);

    server.run::<()>("CONFIG SET maxmemory 0");
    first.catch_up().await;
    second.catch_up().await;
    assert_eq!([first.remaining("p", "new").await, first.remaining("log", "logged").await], [0, 0]);
    assert_eq!(second.remaining("p", "flood 19999").await, 4);
    assert!(logs.with("Redis is unavailable").is_empty());
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn callers_who_race_get_no_more_from_a_full_server() {
    let server = Redis::start();
    let instances =
        ["token-bucket", "fixed-window", "sliding-window", "sliding-log"].map(|algorithm| {
            Instance::on(&server, &one(&format!("limit = '20/day'; algorithm = '{algorithm}'")))
        });
    server.run::<()>("CONFIG SET maxmemory 1");
    for instance in &instances {
        let race = async |delay| {
            tokio::time::sleep(std::time::Duration::from_millis(delay)).await;
            instance.admitted(&get("/"), 100).await
        };
        assert_eq!(join_all((0..8).map(race)).await.into_iter().sum::<usize>(), 20);
    }
    server.run::<()>("CONFIG SET maxmemory 0");
    join_all(instances.iter().map(Instance::catch_up)).await;
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn eviction_by_last_use_is_noticed() {
    is_noticed_with_or_without_the_right_to_ask("volatile-lru", "day").await;
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn eviction_by_expiry_is_noticed() {
    is_noticed_with_or_without_the_right_to_ask("volatile-ttl", "hour").await;
}

async fn is_noticed_with_or_without_the_right_to_ask(eviction: &str, period: &str) {
    let (logs, server) = (Logs::capture(), with_room_for(600, eviction));
    server.run::<()>("ACL SETUSER app on >secret ~quota:* +eval +evalsha +time +mget +setex +del +exists +expire +@sortedset +@connection +cluster|slots");
    let file = one(&format!("limit = '5/{period}'; key = 'tenant'"));
    let restricted = Instance::new(
        &format!("url = 'redis://app:secret@127.0.0.1:{}'; {PATIENT}", server.port),
        &file,
    );
    // New keys each time, since one that is never evicted would run out.
    let mut keys = 0;
    eventually("an eviction is noticed", async || {
        keys += 6000;
        flood(&restricted, keys - 6000..keys).await;
        !logs.with("set `maxmemory-policy noeviction`").is_empty()
    })
    .await;
    assert!(logs.with(eviction).is_empty());
    Instance::on(&server, &file).send(&get("/").tenant("a")).await;
    assert_eq!(logs.with(eviction).len(), 1);
}
