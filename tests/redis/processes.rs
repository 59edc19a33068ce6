//! Real servers that are paused, swamped, killed and shut down. Their clock is the real one.

use std::io::Read;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread::{scope, sleep};
use std::time::{Duration, Instant};

use tower_quota_tests::api::{one, policy};
use tower_quota_tests::process::{Deployment, Server, answer, status};
use tower_quota_tests::proxy::{Fault, Proxy};
use tower_quota_tests::redis::{Redis, until};

use crate::Instance;

const LIMIT: u64 = 1_000_000;
/// The window is so long that no test meets its end.
const EXACT: &str = "limit = '1000000/366d'; algorithm = 'fixed-window'";
const LOGIN: &str = "limit = '3/1h'; paths = '/login'; count_statuses = 401; block_for = '1day'";

fn deploy(url: &str, more: &str, file: &str) -> Deployment {
    Deployment::new(
        env!("CARGO_BIN_EXE_server"),
        &Instance::file(&format!("url = '{url}'; {more}"), file),
    )
}

fn remaining(redis: &Redis, file: &str, policy: &str) -> u64 {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(Instance::on(redis, file).remaining(policy, "127.0.0.1"))
}

fn connected(server: Server) -> Server {
    until("it is connected", || {
        !server.get("/ready").is_empty() && server.log().contains("Redis is available")
    });
    server
}

/// Has four clients send `target` until `during` returns. Counts the answers, none of them a 429.
fn under_load(servers: &[&Server], target: &str, during: impl FnOnce()) -> u64 {
    let (stop, handled) = (AtomicBool::new(false), AtomicU64::new(0));
    scope(|scope| {
        for server in servers.iter().cycle().take(4) {
            scope.spawn(|| {
                for _ in (0..5000).take_while(|_| !stop.load(Relaxed)) {
                    assert_eq!(status(&server.get(target)), 200);
                    handled.fetch_add(1, Relaxed);
                    sleep(Duration::from_millis(2));
                }
            });
        }
        during();
        stop.store(true, Relaxed);
    });
    handled.into_inner()
}

#[test]
#[ignore = "needs Redis; run scripts/test"]
fn through_random_failures_and_exits_redis_counts_each_request_once() {
    let file = [
        policy("window", &format!("{EXACT}; paths = '/work'")),
        policy("log", "limit = '1000000/366d'; algorithm = 'sliding-log'; paths = '/work'"),
        policy("bucket", "limit = '1/366d'; burst = 1000000; paths = '/work'"),
        policy("tokens", &format!("{EXACT}; unit = 'tokens'; cost = 5; paths = '/work'")),
        policy("failures", &format!("{EXACT}; count_statuses = 401; paths = '/work'")),
        policy("slots", "limit = 100; algorithm = 'concurrency'"),
    ]
    .concat();
    let (redis, mut random) = (Redis::start(), fastrand::Rng::with_seed(13));
    let proxy = Proxy::to(redis.port);
    let deployment = deploy(&proxy.url(), "", &file);
    let (mut servers, mut requests, mut tokens) = ([(); 2].map(|()| deployment.start()), 0, 0);
    for _ in 0..24 {
        let (price, fault, span) = (random.u64(..12), random.usize(..4), random.u64(20..400));
        let [before, after] = [(); 2].map(|()| Duration::from_millis(random.u64(..300)));
        let target = format!("/work?tokens={price}&delay_ms={}", random.u64(..9));
        let handled = under_load(&servers.each_ref(), &target, || {
            sleep(before);
            match [Fault::LoseAnswers, Fault::DelayCommands, Fault::Refuse].get(fault) {
                Some(&fault) => proxy.set(fault),
                None => redis.freeze(true),
            }
            sleep(Duration::from_millis(span));
            proxy.set(Fault::None);
            redis.freeze(false);
            sleep(after);
            proxy.deliver_late();
        });
        (requests, tokens) = (requests + handled, tokens + handled * price);
        if let Some(server) = servers.get_mut(random.usize(..5)) {
            let log = std::mem::replace(server, deployment.start()).stop();
            assert!(!log.contains("ERROR"), "{log}");
        }
    }
    let logs = servers.map(Server::stop).concat();
    assert!(logs.contains("Redis is unavailable") && !logs.contains("ERROR"), "{logs}");
    let spent = ["window", "log", "bucket", "tokens", "failures"]
        .map(|name| LIMIT - remaining(&redis, &file, name));
    assert_eq!(spent, [requests, requests, requests, tokens, 0]);
    assert_eq!(remaining(&redis, &file, "slots"), 100);
}

#[test]
#[ignore = "needs Redis; run scripts/test"]
fn a_hundred_shutdowns_on_busy_cores_lose_nothing() {
    let file = one(&format!("{EXACT}; unit = 'tokens'; cost = 1; advertise = false"));
    let (redis, stop) = (Redis::start(), AtomicBool::new(false));
    let deployment = deploy(&redis.url(), "", &file);
    scope(|scope| {
        for _ in 0..2 {
            scope.spawn(|| (0..1u64 << 34).take_while(|_| !stop.load(Relaxed)).count());
        }
        for run in 0..100 {
            let server =
                deployment.try_start(if run % 2 == 0 { &[] } else { &["static"] }).unwrap();
            let streams =
                ["/?chunks=1", "/?tokens=7", "/?tokens=0"].map(|target| server.send(target));
            assert_eq!(streams.map(|stream| status(&answer(stream))), [200; 3]);
            server.stop();
        }
        stop.store(true, Relaxed);
    });
    assert_eq!(remaining(&redis, &file, "p"), LIMIT - 100 * 17);
}

#[test]
#[ignore = "needs Redis; run scripts/test"]
fn an_exit_without_redis_ends_and_says_what_is_lost() {
    let redis = Redis::start();
    let deployment = deploy(&redis.url(), "", &one(EXACT));
    let server = connected(deployment.start());
    redis.freeze(true);
    assert_eq!(server.admitted("/", 3), 3);
    assert!(server.stop().contains("could not be sent to Redis"));
}

#[test]
#[ignore = "needs Redis; run scripts/test"]
fn a_paused_app_sees_no_outage() {
    let file = one(EXACT)
        + &policy("slots", "limit = 9; algorithm = 'concurrency'")
        + &policy("login", &LOGIN.replace("3/", "9/"));
    let redis = Redis::start();
    // Each pause is several times the timeout, which leaves room for a busy test machine.
    let deployment = deploy(&redis.url(), "timeout = '300ms'; on_failure = 'closed'", &file);
    let server = connected(deployment.start());
    let before = LIMIT - remaining(&redis, &file, "p");
    let handled = under_load(&[&server], "/login", || {
        for _ in 0..5 {
            sleep(Duration::from_millis(50));
            // Redis is held up too, so that the pause falls between a call and its answer.
            redis.freeze(true);
            server.pause(true);
            redis.freeze(false);
            sleep(Duration::from_millis(700));
            server.pause(false);
        }
    });
    server.stop();
    assert_eq!(
        ["p", "slots", "login"].map(|name| remaining(&redis, &file, name)),
        [LIMIT - before - handled, 9, 9]
    );
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn a_swamped_runtime_sees_no_outage() {
    let redis = Redis::start();
    let file = one(&format!("{EXACT}; on_failure = 'closed'"))
        + &policy("slots", "limit = 6000; algorithm = 'concurrency'");
    let instance = Instance::new(&format!("url = '{}'; timeout = '300ms'", redis.url()), &file);
    let limiter = instance.0.limiter();
    tower_quota_tests::server::eventually("it is connected", async || {
        limiter.status("p", "192.0.2.1").await.is_ok()
    })
    .await;
    // One turn of the runtime through all these tasks takes three times the timeout.
    let request = |_| {
        let instance = instance.clone();
        tokio::spawn(async move {
            let work = || {
                let start = Instant::now();
                while start.elapsed().as_micros() < 150 {}
            };
            work();
            let status = instance.send(&tower_quota_tests::api::get("/")).await.status;
            work();
            status
        })
    };
    let statuses = futures_util::future::join_all((0..6000).map(request)).await;
    assert_eq!(
        statuses.into_iter().filter(|status| *status.as_ref().unwrap() == 200).count(),
        6000
    );
    assert_eq!(
        [
            instance.remaining("p", "192.0.2.1").await,
            instance.remaining("slots", "192.0.2.1").await
        ],
        [LIMIT - 6000, 6000]
    );
}

#[test]
#[ignore = "needs Redis; run scripts/test"]
fn the_charges_of_a_dead_owner_stay_and_stop_counting_as_in_flight() {
    let redis = Redis::start();
    scope(|scope| {
        for algorithm in ["token-bucket", "sliding-log"] {
            let file = policy(algorithm, &format!("{LOGIN}; algorithm = '{algorithm}'"));
            let deployment = deploy(&redis.url(), crate::PATIENT, &file);
            let redis = &redis;
            scope.spawn(move || {
                let (owner, other) = (deployment.start(), deployment.start());
                let _in_flight = [(); 3].map(|()| owner.send("/login?delay_ms=600000"));
                until("all are in flight", || remaining(redis, &file, algorithm) == 0);
                // A live owner outlasts its lease of five seconds.
                sleep(Duration::from_secs(6));
                assert!(other.get("/login").contains("retry-after: 1\r"), "{algorithm}");
                drop(owner);
                until("the charges are final", || {
                    !other.get("/login").contains("retry-after: 1\r")
                });
                // They were never answered, so they start no block.
                let answer = other.get("/login");
                assert!(
                    answer.contains(" 429 ") && !answer.contains("retry-after: 864"),
                    "{answer}"
                );
            });
        }
    });
}

#[test]
#[ignore = "needs Redis; run scripts/test"]
fn a_killed_stream_has_paid_for_all_but_its_last_second() {
    let (redis, file) = (Redis::start(), one(&format!("{EXACT}; unit = 'tokens'; cost = 10")));
    let deployment = deploy(&redis.url(), crate::PATIENT, &file);
    let server = deployment.start();
    let mut stream = server.send("/?chunks=100000");
    until("a hundred chunks are paid", || remaining(&redis, &file, "p") < LIMIT - 1000);
    drop(server);
    let mut received = Vec::new();
    stream.read_to_end(&mut received).unwrap();
    let sent = 10 * received.iter().rev().take_while(|&&byte| byte == b'.').count() as u64;
    let paid = LIMIT - remaining(&redis, &file, "p");
    assert!((sent - 550..=sent + 10).contains(&paid), "{paid} of {sent}");
}
