//! The ledger at its bounds, and in a store that fails.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tower_quota::store::ledger::NEW_CALLERS;
use tower_quota::store::{
    Adjust, Charge, Counters, End, KeyHash, KeyPart, Outcome, Receipt, Records, Reply, Rule,
};
use tower_quota::{
    Caller, Cursor, Day, FileStore, Limiter, ManualClock, MemoryStore, RedisConfig, RedisStore,
    Store, UsageWarning,
};
use tower_quota_tests::api::{one, policies};
use tower_quota_tests::logs::Logs;
use tower_quota_tests::proxy::{Fault, Proxy};
use tower_quota_tests::redis::{Redis, cluster};
use tower_quota_tests::server::eventually;

use crate::ledger::{NEW_YEAR, between, listing};
use crate::simulated;

fn limiter(store: impl Store, clock: &ManualClock, settings: &str) -> Limiter {
    let file = one(&format!(
        "limit = '5M/month'; key = 'manual'; meter = true; label = 'manual'; {settings}"
    ));
    Limiter::builder(policies(&file)).clock(clock.clone()).store(store).build()
}

fn behind(proxy: &Proxy, clock: &ManualClock) -> RedisStore {
    tower_quota_redis::internal::simulated(
        RedisConfig::url(&proxy.url()).unwrap(),
        Arc::new(clock.clone()),
    )
}

async fn spend(limiter: &Limiter, callers: std::ops::Range<usize>, cost: u64) {
    for chunk in callers.collect::<Vec<_>>().chunks(500) {
        let check = |n: &usize| limiter.check("p", Caller::from(format!("{n:05}")).cost(cost));
        assert!(join_all(chunk.iter().map(check)).await.iter().all(Result::is_ok));
    }
}

async fn catch_up(limiter: &Limiter) {
    eventually("the store has it all", async || limiter.flush().await.is_ok()).await;
}

/// Counts in memory, and puts every key in one shard of another store's ledger, which so fills 64 times sooner.
#[derive(Debug)]
struct OneShard<T>(T);

impl<S: Store> Store for OneShard<S> {
    fn open(&self, rules: &[Rule]) -> Arc<dyn Counters> {
        Arc::new(OneShard(MemoryStore::new().open(rules)))
    }

    fn records(&self) -> Option<Arc<dyn Records>> {
        self.0.records()
    }

    fn is_remote(&self) -> bool {
        false
    }

    fn flush(&self) -> Reply<()> {
        tower_quota_core::Answer::Ready(Ok(()))
    }
}

impl Counters for OneShard<Arc<dyn Counters>> {
    fn hash(&self, key: &[KeyPart<'_>]) -> KeyHash {
        KeyHash([self.0.hash(key).0[0] >> 8 | 1 << 63, 0])
    }

    fn admit(&self, charges: &[Charge]) -> Reply<Vec<Outcome>> {
        self.0.admit(charges)
    }

    fn end(&self, charge: &Charge, receipt: Receipt, end: End) -> Reply<Outcome> {
        self.0.end(charge, receipt, end)
    }

    fn peek(&self, charge: &Charge) -> Reply<Outcome> {
        self.0.peek(charge)
    }

    fn adjust(&self, charge: &Charge, change: Adjust) -> Reply<()> {
        self.0.adjust(charge, change)
    }
}

async fn past_a_days_new_callers_the_rest_share_a_row(store: impl Store, clock: &ManualClock) {
    let limiter = limiter(OneShard(store), clock, "");
    for first in (0..NEW_CALLERS).step_by(NEW_CALLERS / 2) {
        spend(&limiter, first..first + NEW_CALLERS / 2, 1).await;
        catch_up(&limiter).await;
    }
    spend(&limiter, NEW_CALLERS - 10..NEW_CALLERS + 90, 2).await;
    catch_up(&limiter).await;
    clock.advance(Duration::from_secs(86_400));
    spend(&limiter, NEW_CALLERS..NEW_CALLERS + 1, 7).await;
    let rows = listing(&limiter, "p").await;
    assert_eq!(rows.len(), NEW_CALLERS + 2);
    assert!(rows[0].starts_with("(other callers") && rows[0].ends_with(" 0:180"), "{}", rows[0]);
    assert_eq!(
        [&rows[1], &rows[NEW_CALLERS], &rows[NEW_CALLERS + 1]],
        ["00000 0:1", "32767 0:3", "32768 1:7"]
    );
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn a_flood_cannot_fill_redis() {
    let (server, clock, logs) = (Redis::start(), ManualClock::new(), Logs::capture());
    past_a_days_new_callers_the_rest_share_a_row(simulated(&server, clock.clone()), &clock).await;
    assert!(logs.anywhere(&["ERROR", "summed in one row"]));
}

#[tokio::test]
async fn a_flood_cannot_fill_the_file() {
    let (folder, clock) = (tempfile::tempdir().unwrap(), ManualClock::new());
    past_a_days_new_callers_the_rest_share_a_row(
        FileStore::open(folder.path().join("q.db")).unwrap(),
        &clock,
    )
    .await;
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn what_waits_is_merged_and_bounded_and_a_loss_is_logged_counted_and_exported() {
    let (server, clock, logs) = (Redis::start(), ManualClock::new(), Logs::capture());
    let recorder = metrics_exporter_prometheus::PrometheusBuilder::new().build_recorder();
    let _recording = metrics::set_default_local_recorder(&recorder);
    let proxy = Proxy::to(server.port);
    proxy.set(Fault::Refuse);
    let limiter = limiter(OneShard(behind(&proxy, &clock)), &clock, "");
    spend(&limiter, 0..1, 1).await;
    assert!(limiter.flush().await.is_err());
    for _ in 0..3 {
        spend(&limiter, 1..5000, 1).await;
    }
    spend(&limiter, 5000..NEW_CALLERS + 40, 3).await;
    assert_eq!(logs.with("`export` will say how much").len(), 1);
    assert!(
        recorder
            .handle()
            .render()
            .contains("tower_quota_usage_lost_total{cause=\"backlog-full\"} 40\n")
    );

    proxy.set(Fault::None);
    catch_up(&limiter).await;
    let (rows, warnings) = between(&limiter, "p", [0, 0]).await;
    assert_eq!(
        (rows.len(), rows.iter().map(|row| row.used).sum::<u64>()),
        (NEW_CALLERS, 3 * NEW_CALLERS as u64 - 2)
    );
    assert_eq!(warnings, [UsageWarning::Lost(Day(NEW_YEAR), 120)]);
    assert_eq!(limiter.usage_page("p", Cursor::default()).await.unwrap().warnings, warnings);
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn usage_counts_once_whatever_becomes_of_its_call_and_whoever_decides() {
    for settings in ["", "on_failure = 'open'", "local = true"] {
        let (server, clock) = (Redis::start(), ManualClock::new());
        let proxy = Proxy::to(server.port);
        let limiter = limiter(behind(&proxy, &clock), &clock, settings);
        spend(&limiter, 0..300, 1).await;
        for fault in [Fault::LoseAnswers, Fault::DelayCommands] {
            catch_up(&limiter).await;
            proxy.set(fault);
            spend(&limiter, 200..400, 10).await;
            // The ledger's thread goes by the real clock.
            tokio::time::sleep(Duration::from_millis(400)).await;
            proxy.set(Fault::None);
        }
        catch_up(&limiter).await;
        assert!(proxy.deliver_late() > 0);
        let expected = |n| format!("{n:05} 0:{}", u64::from(n < 300) + 20 * u64::from(n >= 200));
        assert_eq!(
            listing(&limiter, "p").await,
            (0..400).map(expected).collect::<Vec<_>>(),
            "{settings}"
        );
    }
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn usage_arrives_with_no_flush_and_outlasts_eviction_and_the_loss_of_its_labels() {
    let (server, clock) = (Redis::with("maxmemory-policy volatile-lru", &[]), ManualClock::new());
    let [serving, reading] =
        [(); 2].map(|()| limiter(simulated(&server, clock.clone()), &clock, ""));
    spend(&serving, 0..2000, 4).await;
    eventually("it arrives", async || listing(&reading, "p").await.len() == 2000).await;
    server.run::<()>("CONFIG SET maxmemory 1");
    eventually("the counters are evicted", async || {
        !server.keys().iter().any(|key| key.contains(":p:"))
    })
    .await;
    assert_eq!(listing(&reading, "p").await[1999], "01999 0:4", "a full server can be read");
    server.run::<()>("CONFIG SET maxmemory 0");
    let standing = reading.status("p", "00007").await.unwrap().unwrap();
    assert_eq!((standing.used, standing.remaining), (4, 5_000_000));

    server
        .keys()
        .iter()
        .filter(|key| key.ends_with(":callers"))
        .for_each(|key| server.run(&format!("DEL {key}")));
    let rows = listing(&reading, "p").await;
    assert!(
        rows.len() == 2000 && rows.iter().all(|row| row.starts_with('#') && row.ends_with(" 0:4"))
    );
    assert_eq!(reading.all_usage("p").await.unwrap().len(), 2000);
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn a_cluster_keeps_it_on_all_nodes_and_a_user_needs_no_further_rights() {
    let (nodes, clock) = (cluster(0), ManualClock::new());
    let rights = "~quota:* +eval +evalsha +time +mget +setex +del +exists +expire +@sortedset +@connection +cluster|slots";
    nodes.iter().for_each(|node| node.run(&format!("ACL SETUSER app on >secret {rights}")));
    let config = RedisConfig::url(&nodes[0].url().replace("//", "//app:secret@")).unwrap();
    let store = tower_quota_redis::internal::simulated(
        config.with_timeout(Duration::from_secs(30)).unwrap(),
        Arc::new(clock.clone()),
    );
    let limiter = limiter(store, &clock, "");
    for day in [0, 401, 1] {
        clock.advance(Duration::from_secs(day * 86_400));
        spend(&limiter, 0..300, 2).await;
        catch_up(&limiter).await;
    }
    assert_eq!(
        listing(&limiter, "p").await,
        (0..300).map(|n| format!("{n:05} 401:2 402:2")).collect::<Vec<_>>()
    );
    assert_eq!(limiter.status("p", "00007").await.unwrap().unwrap().used, 4);
    let has = |node: &Redis, end: &str| node.keys().iter().any(|key| key.ends_with(end));
    assert!(nodes.iter().all(|node| has(node, ":callers")));
    eventually("the old day is dropped", async || {
        !nodes.iter().any(|node| has(node, ":2026-01-01"))
    })
    .await;
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn a_flush_gives_up_on_a_node_that_is_down_although_the_others_take_usage() {
    let (mut nodes, clock) = (cluster(0), ManualClock::new());
    nodes.iter().for_each(|node| node.run("CONFIG SET cluster-require-full-coverage no"));
    let config = RedisConfig::url(&nodes[0].url()).unwrap();
    let limiter = limiter(
        tower_quota_redis::internal::simulated(config, Arc::new(clock.clone())),
        &clock,
        "",
    );
    spend(&limiter, 0..50, 1).await;
    catch_up(&limiter).await;
    nodes[2].kill();
    spend(&limiter, 0..50, 1).await;
    let traffic = async {
        for _ in 0..1000 {
            spend(&limiter, 0..50, 1).await;
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    };
    tokio::select! {
        result = limiter.flush() => assert!(result.is_err()),
        () = traffic => panic!("the flush has not ended"),
    }
}

#[tokio::test]
async fn the_file_merges_repeats_and_reports_damage() {
    let (folder, clock) = (tempfile::tempdir().unwrap(), ManualClock::new());
    let path = folder.path().join("quota.db");
    let limiter = limiter(OneShard(FileStore::open(&path).unwrap()), &clock, "");
    for _ in 0..60 {
        spend(&limiter, 0..1000, 1).await;
        limiter.flush().await.unwrap();
    }
    assert_eq!(
        listing(&limiter, "p").await,
        (0..1000).map(|n| format!("{n:05} 0:60")).collect::<Vec<_>>()
    );
    assert!(path.metadata().unwrap().len() < 1_000_000, "{}", path.metadata().unwrap().len());

    let change = "UPDATE ledger SET data = CAST(replace(data, '00007', '00008') AS BLOB)";
    rusqlite::Connection::open(&path).unwrap().execute(change, []).unwrap();
    assert!(limiter.all_usage("p").await.unwrap_err().to_string().contains("it is damaged"));
}
