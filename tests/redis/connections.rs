//! Finding a server that works, and keeping the changes flowing when runtimes come and go.

use std::time::Duration;

use futures_util::future::join_all;
use tokio::runtime::{Builder, Runtime};
use tower_quota::{Caller, RedisConfig, RedisStore};
use tower_quota_core::{Adjust, Algorithm, Charge, Rule, Store};
use tower_quota_tests::api::{get, one};
use tower_quota_tests::logs::Logs;
use tower_quota_tests::redis::{Redis, cluster_setting, cluster_with, free_port, until};
use tower_quota_tests::server::eventually;

use crate::{Instance, PATIENT};

const ME: &str = "192.0.2.1";

fn file() -> String {
    one("limit = '100/366d'; algorithm = 'fixed-window'; on_failure = 'closed'")
}

fn runtime() -> Runtime {
    Builder::new_current_thread().enable_all().build().unwrap()
}

fn sentinel_of(port: u16) -> Redis {
    Redis::with(&format!("sentinel monitor main 127.0.0.1 {port} 1"), &["--sentinel"])
}

fn behind(urls: &[String], master: &str) -> Instance {
    Instance::new(
        &format!("sentinel = {{ urls = {urls:?}, master = '{master}' }}; {PATIENT}"),
        &file(),
    )
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn a_sentinel_that_is_down_or_names_a_replica_is_passed_over() {
    let (logs, primary) = (Logs::capture(), Redis::start());
    let replica = Redis::with(&format!("replicaof 127.0.0.1 {}", free_port()), &[]);
    let [right, wrong] = [primary.port, replica.port].map(sentinel_of);
    let down = format!("redis://127.0.0.1:{}", free_port());
    assert_eq!(
        behind(&[down.clone(), right.url(), down], "main").send(&get("/")).await.status,
        200
    );

    let instance = behind(&[wrong.url(), right.url()], "main");
    eventually("the primary", async || instance.send(&get("/")).await.status == 200).await;
    assert_eq!(logs.with("Redis is available").len(), 2, "never for the replica");

    assert_eq!(behind(&[right.url()], "other").send(&get("/")).await.status, 503);
    assert_eq!(logs.with("knows no master").len(), 1);
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn the_rest_of_a_cluster_is_used_when_the_node_in_the_file_has_gone() {
    let mut nodes = cluster_with(0, || "cluster-require-full-coverage no".to_owned());
    let instances = [cluster_setting(&nodes[..1]), format!("url = '{}'", nodes[0].url())]
        .map(|store| Instance::new(&format!("{store}; {PATIENT}"), &file()));
    let served = async |instance: &Instance| {
        let calls: Vec<_> = (1..=30).map(|n| get("/").from(&format!("192.0.2.{n}"))).collect();
        let replies = join_all(calls.iter().map(|call| instance.send(call))).await;
        replies.iter().filter(|reply| reply.status == 200).count()
    };
    for instance in &instances {
        assert_eq!(served(instance).await, 30);
    }
    let probes = |node: &Redis| node.run::<Vec<String>>("KEYS *:probe").len();
    eventually("both know each node", async || nodes.iter().all(|node| probes(node) >= 4)).await;
    nodes[0].kill();
    let asked = || nodes[1..].iter().any(|node| node.calls_of("cluster|slots") > 0);
    eventually("another node is asked", async || asked()).await;
    // Time for both to have looked again.
    tokio::time::sleep(Duration::from_millis(1200)).await;
    for instance in &instances {
        assert!((10..30).contains(&served(instance).await));
    }
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn an_idle_connection_that_the_server_closes_is_replaced_in_silence() {
    let (logs, server) = (Logs::capture(), Redis::start());
    let config = RedisConfig::url(&server.url()).unwrap().with_timeout(Duration::from_secs(30));
    let store = RedisStore::new(config.unwrap());
    let rule = Rule::new("p", Algorithm::FixedWindow);
    let counters = store.open(&[rule]);
    let charge = Charge::new(0, counters.hash(&[]), "9/366d".parse().unwrap(), 1);
    // Nobody waits for this, and it still has to be sent.
    drop(counters.adjust(&charge, Adjust::spend(2)));
    eventually("the spending", async || server.keys().len() == 1).await;
    assert_eq!(counters.peek(&charge).await.unwrap().standing.unwrap().used, 2);

    server.run::<()>("CLIENT KILL TYPE normal SKIPME yes");
    server.run::<()>("CONFIG RESETSTAT");
    // Each check asks for two keys, so by the third question the first check is over.
    eventually("a new connection is in use", async || server.calls_of("exists") > 2).await;
    assert_eq!(counters.peek(&charge).await.unwrap().standing.unwrap().used, 2);
    assert_eq!([logs.with("Redis is available").len(), logs.with("").len()], [1, 1]);
}

#[test]
#[ignore = "needs Redis; run scripts/test"]
fn a_call_that_one_runtime_has_left_in_flight_is_finished_on_another() {
    let (server, [first, second]) = (Redis::start(), [runtime(), runtime()]);
    let instance = Instance::on(&server, &file());
    first.block_on(async {
        assert_eq!(instance.admitted(&get("/"), 1).await, 1);
        server.freeze(true);
        let abandoned =
            tokio::time::timeout(Duration::from_millis(50), instance.admitted(&get("/"), 1)).await;
        assert!(abandoned.is_err());
        server.freeze(false);
    });
    for (runtime, remaining) in [(&second, 98), (&first, 97)] {
        runtime.block_on(async {
            assert_eq!(instance.admitted(&get("/"), 1).await, 1);
            instance.0.limiter().flush().await.unwrap();
            assert_eq!(instance.remaining("p", ME).await, remaining);
        });
    }
}

#[test]
#[ignore = "needs Redis; run scripts/test"]
fn each_price_that_is_settled_after_the_runtime_has_gone_reaches_redis() {
    let (server, first) = (Redis::start(), runtime());
    let (limiter, other) =
        (Instance::on(&server, &file()).0.limiter(), Instance::on(&server, &file()));
    let permits = [(); 3].map(|()| first.block_on(limiter.check("p", Caller::from(ME))).unwrap());
    drop(first);
    let second = runtime();
    for (permit, remaining) in permits.into_iter().zip([88, 79, 70]) {
        permit.settle(10);
        until("the price", || second.block_on(other.remaining("p", ME)) == remaining);
    }
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn a_flush_waits_for_a_server_that_is_slow_for_a_moment() {
    let server = Redis::start();
    let limiter = Instance::on(&server, &file()).0.limiter();
    let permit = limiter.check("p", ME).await.unwrap();
    server.freeze(true);
    permit.settle(10);
    let resume = async {
        tokio::time::sleep(Duration::from_millis(100)).await;
        server.freeze(false);
    };
    tokio::join!(limiter.flush(), resume).0.unwrap();
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn a_request_follows_its_keys_to_the_node_that_is_taking_over_their_slot() {
    let nodes = cluster_with(0, String::new);
    let instance = Instance::new(&format!("{}; timeout = '10s'", cluster_setting(&nodes)), &file());
    assert_eq!(instance.send(&get("/")).await.status, 200);
    let from = nodes.iter().position(|node| !node.keys().is_empty()).unwrap();
    let (from, to) = (&nodes[from], &nodes[(from + 1) % 3]);
    let [from_id, to_id] = [from, to].map(|node| node.run::<String>("CLUSTER MYID"));
    let slot: u16 = from.run(&format!("CLUSTER KEYSLOT {}", from.keys()[0]));
    to.run::<()>(&format!("CLUSTER SETSLOT {slot} IMPORTING {from_id}"));
    from.run::<()>(&format!("CLUSTER SETSLOT {slot} MIGRATING {to_id}"));
    let keys: Vec<String> = from.run(&format!("CLUSTER GETKEYSINSLOT {slot} 99"));
    // The request comes while the keys are on two nodes, and is answered once all have moved.
    let migrate = async {
        for key in keys {
            from.run::<()>(&format!("MIGRATE 127.0.0.1 {} {key} 0 5000", to.port));
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    };
    let call = get("/");
    let ((), reply) = tokio::join!(biased; migrate, instance.send(&call));
    assert_eq!((reply.status, instance.remaining("p", ME).await), (200, 98));
}
