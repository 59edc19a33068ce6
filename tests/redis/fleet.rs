//! Several instances, one limit.

use std::time::{Duration, Instant};

use futures_util::FutureExt;
use futures_util::future::join_all;
use tower::{Layer, Service, service_fn};
use tower_quota::{Caller, Limiter, ManualClock};
use tower_quota_tests::api::{Call, get, handler, one, policies, policy};
use tower_quota_tests::redis::{Redis, cluster, cluster_setting};
use tower_quota_tests::server::eventually;

use crate::{Instance, PATIENT};

/// How many of 3,000 requests, sent at once through three instances, are admitted.
async fn stampede(store: &str, file: &str, call: impl Fn(usize) -> Call) -> usize {
    let instances = [(); 3].map(|()| Instance::new(&format!("{store}; {PATIENT}"), file));
    let requests = (0..3000).map(|n| {
        let (instance, call) = (instances[n % 3].clone(), call(n));
        tokio::spawn(async move { instance.send(&call).await.status })
    });
    let statuses: Vec<_> = join_all(requests).await.into_iter().map(Result::unwrap).collect();
    assert!(statuses.iter().all(|status| [200, 429].contains(status)));
    statuses.iter().filter(|&&status| status == 200).count()
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Redis; run scripts/test"]
async fn three_instances_admit_exactly_the_limit_and_share_script_calls() {
    let server = Redis::start();
    for algorithm in ["token-bucket", "fixed-window", "sliding-window", "sliding-log"] {
        let file = one(&format!("limit = '100/366d'; algorithm = '{algorithm}'"));
        assert_eq!(
            stampede(&format!("url = '{}'", server.url()), &file, |_| get("/")).await,
            100,
            "{algorithm}"
        );
    }
    let (instance, before) =
        (Instance::on(&server, &one("limit = '1000/day'")), server.script_calls());
    let call = get("/");
    assert!(
        join_all((0..640).map(|_| instance.send(&call)))
            .await
            .iter()
            .all(|reply| reply.status == 200)
    );
    assert!(server.script_calls() - before < 640);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Redis; run scripts/test"]
async fn a_cluster_admits_exactly_the_limit_and_refunds_across_slots() {
    let nodes = cluster(0);
    let store = cluster_setting(&nodes[..1]);
    assert_eq!(stampede(&store, &one("limit = '100/366d'"), |_| get("/")).await, 100);

    let file = policy("tenant", "limit = '100/366d'; key = 'tenant'")
        + &policy("key", "limit = '100/366d'; key = 'key'");
    let call = |n: usize| {
        get("/").tenant("a{b}").header("authorization", format!("Bearer {{b}}{}", n % 60))
    };
    assert_eq!(stampede(&store, &file, call).await, 100);
    let instance = Instance::new(&format!("{store}; {PATIENT}"), &file);
    let left = async || {
        join_all((0..60).map(|n| instance.remaining("key", format!("{{b}}{n}"))))
            .await
            .into_iter()
            .sum::<u64>()
    };
    eventually("refused requests are refunded", async || left().await == 60 * 100 - 100).await;

    join_all((0..60).map(async |n| instance.send(&call(n).tenant(&format!("{{b}}{n}"))).await))
        .await;
    assert!(nodes.iter().all(|node| node.keys().len() >= 15), "partitions are not spread");
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn instances_whose_clocks_differ_refill_nothing() {
    let server = Redis::start();
    let file = policies(&Instance::file(
        &format!("url = '{}'; {PATIENT}", server.url()),
        &one("limit = '4/day'"),
    ));
    let clocks = [ManualClock::new(), ManualClock::new()];
    let instances = clocks
        .clone()
        .map(|clock| Instance(Limiter::builder(file.clone()).clock(clock).build().into()));
    let mut admitted = 0;
    for n in 0..20 {
        clocks[0].advance(Duration::from_secs(86_400));
        admitted += instances[n % 2].admitted(&get("/"), 1).await;
    }
    assert_eq!(admitted, 4);
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn local_and_shared_policies_are_all_or_nothing() {
    let server = Redis::start();
    let file =
        policy("shared", "limit = '3/day'") + &policy("local", "limit = '2/hour'; local = true");
    let (a, b) = (Instance::on(&server, &file), Instance::on(&server, &file));
    assert_eq!([a.admitted(&get("/"), 5).await, b.admitted(&get("/"), 5).await], [2, 1]);
    assert_eq!(
        [b.remaining("local", "192.0.2.1").await, b.remaining("shared", "192.0.2.1").await],
        [1, 0]
    );
    assert_eq!(server.keys().len(), 1);
    // Refused by both, it is told the longer wait.
    a.0.limiter().reload(a.0.limiter().policies()).unwrap();
    assert_eq!(a.send(&get("/")).await.why(), "429 ip-rate shared");

    let only_local = Instance::on(&server, &one("limit = '1/day'; local = true"));
    assert_eq!(only_local.admitted(&get("/"), 2).now_or_never(), Some(1));
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn a_refusal_is_reused_for_a_second_or_until_a_reload_or_a_reset() {
    let (server, clock) = (Redis::start(), ManualClock::new());
    let file = |settings| {
        policies(&Instance::file(&format!("url = '{}'; {PATIENT}", server.url()), &one(settings)))
    };
    let limiter = Limiter::builder(file("limit = '1/day'")).clock(clock.clone()).build();
    let instance = Instance(limiter.clone().into());
    let calls_for = async |times| {
        let before = server.script_calls();
        (instance.admitted(&get("/").answered(401), times).await, server.script_calls() - before)
    };
    assert_eq!(calls_for(50).await, (1, 2));
    clock.advance(Duration::from_secs(1));
    assert_eq!(calls_for(50).await, (0, 1));
    limiter.reset("p", "192.0.2.1").await.unwrap();
    assert_eq!(calls_for(50).await, (1, 2));
    limiter.reload(file("limit = '1/day'")).unwrap();
    assert_eq!(calls_for(50).await, (0, 1));
    limiter.reload(file("limit = '1/day'; count_statuses = 401")).unwrap();
    assert_eq!(calls_for(50).await, (0, 50));
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn prices_refunds_and_blocks_are_shared() {
    let server = Redis::start();
    let file = one(
        "limit = '100/366d'; unit = 'tokens'; cost = 10; count_statuses = 200; block_for = '366d'",
    );
    let (a, b) = (Instance::on(&server, &file), Instance::on(&server, &file));
    assert_eq!(
        a.send(&get("/").settled_at("tokens", 60)).await.items("ratelimit", ["r", "t"])[0].1,
        40
    );
    assert_eq!(b.admitted(&get("/").answered(500), 9).await, 9);
    assert_eq!(b.admitted(&get("/").settled_at("tokens", 35), 9).await, 1);
    assert!(a.send(&get("/")).await.retry_after() > 365 * 86_400);
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn a_caller_who_goes_away_during_the_decision_leaves_nothing() {
    let server = Redis::start();
    let instance = Instance::on(
        &server,
        &(one("limit = 1; algorithm = 'concurrency'") + &policy("rate", "limit = '9/day'")),
    );
    instance.send(&get("/")).await;
    for yields in 0..20 {
        let mut request = Box::pin(instance.0.layer(service_fn(handler)).call(get("/").request()));
        assert!(request.as_mut().now_or_never().is_none());
        for _ in 0..yields {
            tokio::task::yield_now().await;
        }
        drop(request);
        let left = async || {
            [
                instance.remaining("p", "192.0.2.1").await,
                instance.remaining("rate", "192.0.2.1").await,
            ]
        };
        eventually("all is taken back", async || left().await == [1, 8]).await;
    }
}

#[test]
#[ignore = "needs Redis; run scripts/test"]
fn a_live_holder_keeps_its_slot_and_a_dead_ones_frees_itself() {
    let server = Redis::start();
    let file = one("limit = 1; algorithm = 'concurrency'; key = 'global'");
    let (holder, other) = (Instance::on(&server, &file), Instance::on(&server, &file));
    let (doomed, surviving) =
        (tokio::runtime::Runtime::new().unwrap(), tokio::runtime::Runtime::new().unwrap());
    std::mem::forget(doomed.block_on(holder.0.limiter().check("p", Caller::default())).unwrap());

    // Leases run on the server's clock, and last five seconds.
    let start = Instant::now();
    while start.elapsed() < Duration::from_millis(6500) {
        assert_eq!(surviving.block_on(other.admitted(&get("/"), 1)), 0);
        std::thread::sleep(Duration::from_millis(100));
    }
    drop(doomed);
    let lease: Vec<(Vec<u8>, f64)> =
        server.run(&format!("ZRANGE {} 0 -1 WITHSCORES", server.keys()[0]));
    let (seconds, _): (f64, f64) = server.run("TIME");
    assert!(lease[0].1 / 1e6 <= seconds + 6.0);
    surviving.block_on(eventually("the slot frees itself", async || {
        other.admitted(&get("/"), 1).await == 1
    }));
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn a_caller_over_its_own_limit_takes_no_place_in_a_queue_that_is_kept_elsewhere() {
    let nodes = cluster(0);
    for local in [true, false] {
        let queue = format!(
            "limit = '1/hour'; key = 'global'; algorithm = 'leaky-bucket'; max_wait = '1day'; local = {local}"
        );
        let file = one("limit = '1/day'") + &policy("queue", &queue);
        let instance = Instance::new(
            &format!("{}; {PATIENT}; prefix = '{local}'", cluster_setting(&nodes)),
            &file,
        );
        let call = get("/");
        assert_eq!(instance.send(&call).await.status, 200);
        assert!(
            join_all((0..9).map(|_| instance.send(&call)))
                .await
                .iter()
                .all(|reply| reply.status == 429)
        );
        assert_eq!(instance.remaining("queue", Caller::default()).await, 24);
    }
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn a_reused_refusal_shows_no_units_that_have_been_spent_since() {
    let server = Redis::start();
    let file = one("limit = '10/366d'; costs = [{ paths = '/bulk', cost = 9 }]");
    let instance = Instance::on(&server, &file);
    assert_eq!(
        instance.admitted(&get("/bulk"), 2).await + instance.admitted(&get("/"), 1).await,
        2
    );
    assert_eq!(instance.send(&get("/bulk")).await.items("ratelimit", ["r", "t"])[0].1, 0);
}
