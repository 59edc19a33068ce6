//! What is stored.

use futures_util::FutureExt;
use tower::{Layer, Service, ServiceExt, service_fn};
use tower_quota::{Algorithm, Clock};
use tower_quota_core::Verdict;
use tower_quota_core::conformance::Subject;
use tower_quota_tests::api::{get, handler, policy};
use tower_quota_tests::redis::Redis;
use tower_quota_tests::server::eventually;

use crate::{Instance, simulated};

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn every_key_expires_and_none_holds_a_raw_key_or_address() {
    let server = Redis::start();
    let stored = Algorithm::ALL.into_iter().filter(|algorithm| *algorithm != Algorithm::Adaptive);
    let file = stored.map(|algorithm| {
        let rest = if algorithm == Algorithm::Concurrency {
            "limit = 1; max_wait = '1min'"
        } else {
            "limit = '9/day'; block_for = '1h'"
        };
        let wait = if algorithm == Algorithm::LeakyBucket { "max_wait = '1day'" } else { "" };
        policy(
            algorithm.name(),
            &format!("key = ['key', 'ip']; algorithm = '{algorithm}'; {rest}; {wait}"),
        )
    });
    let mut service = Instance::on(&server, &file.collect::<String>()).0.layer(service_fn(handler));
    let call = get("/").from("203.0.113.77").header("authorization", "Bearer secret-123");
    let _held = service.clone().oneshot(call.request()).await.unwrap();
    let mut waiting = Box::pin(service.call(call.request()));
    eventually("all kinds of key exist", async || {
        waiting.as_mut().now_or_never().is_none() && server.keys().len() == 10
    })
    .await;

    server.run::<()>("CONFIG SET rdbcompression no");
    for key in server.run::<Vec<String>>("KEYS *") {
        // -1 is a key that never expires.
        assert!(
            server.run::<i64>(&format!("PTTL {key}")) != -1 && key.starts_with("quota:1:{"),
            "{key}"
        );
        let stored = [key.clone().into_bytes(), server.run(&format!("DUMP {key}"))].concat();
        for raw in [&b"secret-123"[..], b"203.0.113.77", &[203, 0, 113, 77]] {
            assert!(!stored.windows(raw.len()).any(|window| window == raw), "{key}");
        }
    }
}

/// Counters written by one release have to be found and read by every later one.
#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn layout_1_keeps_its_names_and_its_values() {
    let server = Redis::start();
    let subject = Subject::new(|clock| simulated(&server, clock));
    let now = subject.clock.now().utc.0 as f64;
    let charge = subject.charge(
        subject.open("Per-IP", Algorithm::TokenBucket, |rule| rule.key = "ip".into()),
        "k",
        "10/min",
        3,
    );
    subject.admit(charge).await;
    let key = "quota:1:{Z5ahHtVeH6aeY0dyNk_om1}:per-ip:a926fbeb:60";
    assert_eq!(server.keys(), [key]);
    let packed = |numbers: [f64; 5]| numbers.map(f64::to_le_bytes).concat();
    assert_eq!(
        server.run::<Vec<u8>>(&format!("GET {key}")),
        packed([3.0, 0.0, now, now + 18e6, 0.0])
    );

    let store = |value: &[u8]| {
        redis::cmd("SET").arg(key).arg(value).exec(&mut server.connection().unwrap()).unwrap()
    };
    store(&packed([7.0, 3e7, now, now + 45e6, 0.0]));
    assert_eq!(
        subject.peek(charge).await.verdict,
        Verdict::Refused { wait: tower_quota_core::Micros::from_seconds(3) }
    );
    store(b"somebody else's value");
    assert_eq!(subject.remaining(charge).await, 10);
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn plans_and_cuts_leave_values_that_layout_1_reads() {
    let server = Redis::start();
    let lengths = || {
        server.keys().iter().map(|key| server.run(&format!("STRLEN {key}"))).collect::<Vec<u64>>()
    };
    let instance = Instance::on(&server, &policy("p", "limit = '3600/hour'"));
    instance.admitted(&get("/"), 50).await;
    assert!(server.run::<u64>(&format!("TTL {}", server.keys()[0])) <= 50);
    let cut = Instance::on(&server, &policy("p", "limit = '10/hour'"));
    assert_eq!(cut.admitted(&get("/"), 1).await, 0);
    assert!(server.run::<u64>(&format!("TTL {}", server.keys()[0])) > 3500);
    assert_eq!(lengths(), [40]);

    let faster = tower_quota::Identity::new()
        .with_limit("p", "3600/hour".parse::<tower_quota::Limit>().unwrap());
    assert_eq!(cut.admitted(&get("/").with(faster), 1).await, 1);
    assert_eq!((lengths()[0], server.keys()[1].ends_with(":notes")), (40, true));
}
