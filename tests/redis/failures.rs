//! Outages, under load where that matters.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use metrics_exporter_prometheus::PrometheusBuilder;
use tokio::task::{JoinSet, block_in_place};
use tower_quota_tests::api::{get, one, policy};
use tower_quota_tests::logs::Logs;
use tower_quota_tests::redis::{Redis, cluster, cluster_setting, free_port, until};
use tower_quota_tests::server::{eventually, listen};

use crate::{Instance, PATIENT};

/// Two instances under steady traffic, of which every request has to be answered with 200.
struct Fleet {
    instances: [Instance; 2],
    load: JoinSet<()>,
    stop: Arc<AtomicBool>,
    sent: Arc<AtomicUsize>,
}

impl Fleet {
    async fn start(store: &str) -> Self {
        let file = policy("load", "limit = '1000000/366d'; paths = '/load'")
            + &policy("once", "limit = '1/day'; key = 'tenant'; paths = '/once'");
        let instances = [(); 2].map(|()| Instance::new(store, &file));
        let mut fleet =
            Self { instances, load: JoinSet::new(), stop: Arc::default(), sent: Arc::default() };
        fleet.shares_again().await;
        for task in 0..16 {
            let (instance, stop, sent) = (
                fleet.instances[task % 2].clone(),
                Arc::clone(&fleet.stop),
                Arc::clone(&fleet.sent),
            );
            fleet.load.spawn(async move {
                let call = get("/load").from(&format!("198.51.100.{task}"));
                for _ in (0..20_000).take_while(|_| !stop.load(Relaxed)) {
                    // Far above the store's timeout, since a busy machine is slow; a hang is endless.
                    let reply =
                        tokio::time::timeout(Duration::from_secs(10), instance.send(&call)).await;
                    assert_eq!(reply.expect("a request hung").status, 200);
                    sent.fetch_add(1, Relaxed);
                    tokio::time::sleep(Duration::from_millis(5)).await;
                }
            });
        }
        fleet.keeps_serving().await;
        fleet
    }

    async fn keeps_serving(&self) {
        let before = self.sent.load(Relaxed);
        eventually("requests are served", async || self.sent.load(Relaxed) > before + 300).await;
    }

    /// Waits until one instance refuses what the other has spent, for keys on every node.
    async fn shares_again(&self) {
        let shared = async || {
            // So many that they never all miss one node in three, however often this is tried.
            for _ in 0..60 {
                let call = get("/once").tenant(&fastrand::u64(..).to_string());
                if self.instances[0].admitted(&call, 1).await
                    + self.instances[1].admitted(&call, 1).await
                    != 1
                {
                    return false;
                }
            }
            true
        };
        eventually("shared limiting resumes", shared).await;
    }

    async fn finish(self) {
        self.shares_again().await;
        self.stop.store(true, Relaxed);
        self.load.join_all().await;
    }

    /// Checks that Redis holds one charge for each request sent: none lost, and none twice.
    async fn finish_exactly(self) {
        let (instance, sent) = (self.instances[0].clone(), Arc::clone(&self.sent));
        self.finish().await;
        let mut spent = 0;
        for task in 0..16 {
            spent +=
                1_000_000 - instance.remaining("load", format!("198.51.100.{task}")).await as usize;
        }
        // One unit for each address refills in about half a minute.
        assert!(
            (sent.load(Relaxed) - 48..=sent.load(Relaxed)).contains(&spent),
            "{spent} of {sent:?}"
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Redis; run scripts/test"]
async fn script_flushes_lose_and_repeat_no_charge() {
    let server = Redis::start();
    let fleet =
        Fleet::start(&format!("url = '{}'; {PATIENT}; on_failure = 'closed'", server.url())).await;
    for _ in 0..3 {
        server.run::<()>("SCRIPT FLUSH");
        fleet.keeps_serving().await;
    }
    fleet.finish_exactly().await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Redis; run scripts/test"]
async fn a_kill_a_freeze_and_a_full_memory_are_served_through() {
    let mut server = Redis::start();
    let fleet = Fleet::start(&format!("url = '{}'", server.url())).await;
    server.kill();
    fleet.keeps_serving().await;
    block_in_place(|| server.restart());
    fleet.shares_again().await;

    server.freeze(true);
    fleet.keeps_serving().await;
    server.freeze(false);
    fleet.shares_again().await;

    server.run::<()>("CONFIG SET maxmemory 1");
    fleet.keeps_serving().await;
    assert_eq!(fleet.instances[0].admitted(&get("/once").tenant("while full"), 3).await, 1);
    server.run::<()>("CONFIG SET maxmemory 0");
    fleet.finish().await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Redis; run scripts/test"]
async fn a_sentinel_failover_is_followed() {
    let secured = "requirepass secret\nmasterauth secret";
    let mut primary = Redis::with(secured, &[]);
    let replica = Redis::with(&format!("{secured}\nreplicaof 127.0.0.1 {}", primary.port), &[]);
    until("the replica is in step", || replica.says("INFO replication", "master_link_status:up"));
    let watch = format!(
        "sentinel monitor main 127.0.0.1 {} 1\nsentinel auth-pass main secret\n",
        primary.port
    );
    let sentinel = Redis::with(
        &(watch
            + "sentinel down-after-milliseconds main 1500\nsentinel failover-timeout main 3000"),
        &["--sentinel"],
    );
    until("the sentinel knows the replica", || sentinel.says("SENTINEL REPLICAS main", "\"ok\""));

    let urls =
        [free_port(), sentinel.port].map(|port| format!("redis://:secret@127.0.0.1:{port}/2"));
    let fleet = Fleet::start(&format!("sentinel = {{ urls = {urls:?}, master = 'main' }}")).await;
    primary.kill();
    fleet.keeps_serving().await;
    fleet.finish().await;
    assert!(replica.says("ROLE", "master") && replica.says("INFO keyspace", "db2"));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Redis; run scripts/test"]
async fn a_cluster_failover_is_followed() {
    let mut nodes = cluster(1);
    let fleet = Fleet::start(&cluster_setting(&nodes[..1])).await;
    nodes[0].kill();
    fleet.keeps_serving().await;
    fleet.finish().await;
    assert!(nodes[3].says("ROLE", "master"));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Redis; run scripts/test"]
async fn resharding_loses_and_repeats_no_charge() {
    let nodes = cluster(0);
    let fleet =
        Fleet::start(&format!("{}; {PATIENT}; on_failure = 'closed'", cluster_setting(&nodes)))
            .await;
    let (from, to) = (&nodes[0], &nodes[1]);
    let [from_id, to_id] = [from, to].map(|node| node.run::<String>("CLUSTER MYID"));
    let busy: Vec<_> =
        from.keys().into_iter().filter(|key| key.contains(":load:")).take(2).collect();
    assert_eq!(busy.len(), 2);
    for key in busy {
        let slot: u16 = from.run(&format!("CLUSTER KEYSLOT {key}"));
        to.run::<()>(&format!("CLUSTER SETSLOT {slot} IMPORTING {from_id}"));
        from.run::<()>(&format!("CLUSTER SETSLOT {slot} MIGRATING {to_id}"));
        for key in from.run::<Vec<String>>(&format!("CLUSTER GETKEYSINSLOT {slot} 99")) {
            from.run::<()>(&format!("MIGRATE 127.0.0.1 {} {key} 0 5000", to.port));
        }
        fleet.keeps_serving().await;
        [to, from]
            .iter()
            .for_each(|node| node.run::<()>(&format!("CLUSTER SETSLOT {slot} NODE {to_id}")));
        fleet.keeps_serving().await;
    }
    fleet.finish_exactly().await;
}

#[tokio::test(start_paused = true)]
async fn a_server_that_never_answers_costs_one_timeout_and_then_nothing() {
    let (_listener, address) = listen().await;
    let instance = Instance::new(
        &format!("url = 'redis://{address}'; timeout = '50ms'"),
        &one("limit = '2/day'"),
    );
    let start = tokio::time::Instant::now();
    assert_eq!(instance.admitted(&get("/"), 1).await, 1);
    assert_eq!(start.elapsed(), Duration::from_millis(50));
    assert_eq!(instance.admitted(&get("/"), 20).await, 1);
    assert_eq!(start.elapsed(), Duration::from_millis(50));
}

#[tokio::test]
async fn on_failure_decides_for_each_policy() {
    let file = [
        ("local", "on_failure = 'local'"),
        ("open", ""),
        ("closed", "on_failure = 'closed'"),
        ("shadow", "on_failure = 'closed'; mode = 'shadow'"),
    ]
    .map(|(name, rest)| {
        policy(name, &format!("limit = '1/day'; paths = ['/{name}', '/all']; {rest}"))
    });
    let instance = Instance::new(
        &format!("url = 'redis://127.0.0.1:{}'; on_failure = 'open'", free_port()),
        &file.concat(),
    );
    let closed = instance.send(&get("/all")).await;
    assert_eq!((closed.why(), closed.retry_after()), ("503 limiter-unavailable closed".into(), 1));
    assert_eq!(instance.admitted(&get("/local"), 3).await, 1);
    for path in ["/open", "/open", "/shadow"] {
        let reply = instance.send(&get(path)).await;
        assert_eq!((reply.status, reply.headers.len()), (200, 0));
    }
    assert!(instance.0.limiter().status("local", "192.0.2.1").await.is_err());
    assert!(instance.0.limiter().reset("local", "192.0.2.1").await.is_err());
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn each_change_of_state_is_logged_once_and_every_charge_is_counted_once() {
    let (logs, recorder) = (Logs::capture(), PrometheusBuilder::new().build_recorder());
    let _recording = metrics::set_default_local_recorder(&recorder);
    let mut server = Redis::start();
    server.kill();
    let instance = Instance::new(
        &format!("url = '{}'; timeout = '1s'", server.url()),
        &one("limit = '100/366d'"),
    );
    let changes = async |down, up| {
        let lines = |state| logs.with(&format!("Redis is {state}")).len();
        let logged = async || (lines("unavailable"), lines("available")) == (down, up);
        eventually("one log line for each change", logged).await;
        assert!(
            recorder
                .handle()
                .render()
                .contains(&format!("tower_quota_redis_up {}", u8::from(up == down)))
        );
    };
    assert_eq!(instance.admitted(&get("/"), 10).await, 10);
    changes(1, 0).await;
    server.restart();
    changes(1, 1).await;

    assert_eq!(instance.admitted(&get("/"), 1).await, 1);
    server.freeze(true);
    // A call's time starts just after its request's, so the breaker may open a moment later.
    assert_eq!(instance.admitted(&get("/"), 1).await, 1);
    changes(2, 1).await;
    assert_eq!(instance.admitted(&get("/"), 9).await, 9);
    changes(2, 1).await;
    server.freeze(false);
    changes(2, 2).await;
    assert_eq!(instance.remaining("p", "192.0.2.1").await, 100 - 21);
    assert!(recorder.handle().render().contains("tower_quota_redis_fallbacks_total 20"));
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn an_acl_user_works_and_wrong_credentials_are_named_without_the_password() {
    let (logs, server) = (Logs::capture(), Redis::with("requirepass admin", &[]));
    // The rule that the manual gives.
    server.run::<()>("ACL SETUSER app on >p@ss/word ~quota:* +eval +evalsha +time +mget +setex +del +exists +expire +@sortedset +@connection +cluster|slots");
    server.run::<()>("ACL SETUSER reader on >hunter2 ~* +@read +@connection");
    let file = one("limit = '9/day'; algorithm = 'sliding-log'; on_failure = 'closed'")
        + &policy("slots", "limit = 1; algorithm = 'concurrency'; max_wait = '1s'");
    for (attempt, (credentials, status)) in
        [("app:p%40ss%2Fword@", 200), ("app:hunter2@", 503), ("reader:hunter2@", 503), ("", 503)]
            .into_iter()
            .enumerate()
    {
        let instance = Instance::new(
            &format!("url = 'redis://{credentials}127.0.0.1:{}'; {PATIENT}", server.port),
            &file,
        );
        assert_eq!(instance.send(&get("/")).await.status, status, "{credentials}");
        assert_eq!(logs.with("refused the credentials").len(), attempt, "{:?}", logs.with(""));
        let shown =
            format!("{:?} {:?} {:?}", logs.with(""), instance.0, instance.0.limiter().policies());
        assert!(
            !shown.contains("hunter2")
                && !shown.contains("ss/word")
                && !shown.contains("ss%2Fword"),
            "{shown}"
        );
    }
}

#[test]
#[ignore = "needs Redis; run scripts/test"]
fn a_decision_ends_even_if_the_runtime_that_started_the_store_stands_still() {
    let server = Redis::start();
    let instance = Instance::new(&format!("url = '{}'", server.url()), &one("limit = '9/day'"));
    let runtimes = [(); 2]
        .map(|()| tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap());
    assert_eq!(
        runtimes.each_ref().map(|runtime| runtime.block_on(instance.admitted(&get("/"), 1))),
        [1, 1]
    );
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Redis; run scripts/test"]
async fn a_distant_server_is_not_taken_for_a_failed_one() {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    // Every answer is 1.2 s late, so waiting out even one other call would break the timeout.
    let (server, (listener, address)) = (Redis::start(), listen().await);
    let port = server.port;
    tokio::spawn(async move {
        let (mut from_client, mut to_client) = listener.accept().await.unwrap().0.into_split();
        let (mut from_server, mut to_server) =
            tokio::net::TcpStream::connect(("127.0.0.1", port)).await.unwrap().into_split();
        let (delayed, mut due) = tokio::sync::mpsc::unbounded_channel();
        tokio::spawn(async move { tokio::io::copy(&mut from_client, &mut to_server).await });
        tokio::spawn(async move {
            let mut bytes = Vec::new();
            while from_server.read_buf(&mut bytes).await.is_ok_and(|length| length > 0) {
                let _ = delayed.send((
                    tokio::time::sleep(Duration::from_millis(1200)),
                    std::mem::take(&mut bytes),
                ));
            }
        });
        while let Some((time, bytes)) = due.recv().await {
            time.await;
            let _ = to_client.write_all(&bytes).await;
        }
    });
    let file = one("limit = '10/day'; on_failure = 'closed'");
    // This loads the script, which would otherwise take a round trip of its own.
    Instance::on(&server, &file).send(&get("/").from("192.0.2.9")).await;
    let instance = Instance::new(&format!("url = 'redis://{address}'; timeout = '2s'"), &file);
    eventually("it is connected", async || instance.0.limiter().orders().await.is_ok()).await;
    let send = async |n: u64| {
        tokio::time::sleep(Duration::from_millis(20 * n)).await;
        instance.send(&get("/")).await.status
    };
    let statuses = futures_util::future::join_all((0..30).map(send)).await;
    assert_eq!(
        [200, 429].map(|status| statuses.iter().filter(|&&got| got == status).count()),
        [10, 20],
        "{statuses:?}"
    );
}
