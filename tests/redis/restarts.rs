//! A Redis that comes back without its latest data.

use std::time::Duration;

use tower_quota::{Cursor, UsageWarning};
use tower_quota_tests::api::{get, one, policy};
use tower_quota_tests::proxy::{Fault, Proxy};
use tower_quota_tests::redis::Redis;
use tower_quota_tests::server::eventually;

use crate::place::RATES;
use crate::{Instance, PATIENT};

const ME: &str = "192.0.2.1";

/// What Redis has, as an instance that remembers nothing sees it.
async fn remaining(server: &Redis, file: &str, policy: &str) -> u64 {
    Instance::on(server, file).remaining(policy, ME).await
}

async fn orders(server: &Redis, file: &str) -> usize {
    Instance::on(server, file).0.limiter().orders().await.unwrap().len()
}

fn every_algorithm() -> String {
    RATES
        .map(|algorithm| {
            policy(algorithm, &format!("limit = '20/366d'; algorithm = '{algorithm}'"))
        })
        .concat()
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn the_highest_counter_is_written_back_and_never_the_sum() {
    for has_snapshot in [false, true] {
        let (mut server, file) = (Redis::start(), every_algorithm());
        let fleet = [(); 3].map(|()| Instance::on(&server, &file));
        fleet[0].admitted(&get("/"), 4).await;
        if has_snapshot {
            server.run::<()>("SAVE");
        }
        fleet[1].admitted(&get("/"), 4).await;
        fleet[2].admitted(&get("/"), 4).await;
        server.restart();
        for algorithm in RATES {
            eventually(algorithm, async || remaining(&server, &file, algorithm).await <= 8).await;
        }
        for instance in &fleet {
            instance.catch_up().await;
        }
        for algorithm in RATES {
            assert_eq!(remaining(&server, &file, algorithm).await, 8, "{algorithm} {has_snapshot}");
        }
        for key in server.run::<Vec<String>>("KEYS *") {
            assert_ne!(server.run::<i64>(&format!("TTL {key}")), -1, "{key}");
        }
    }
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn bans_and_blocks_are_written_back_after_a_restart_or_a_flush() {
    let (mut server, file) = (Redis::start(), one("limit = '2/min'; block_for = '1day'"));
    let running = Instance::on(&server, &file);
    running.0.limiter().ban("p", "192.0.2.2", None).await.unwrap();
    running.admitted(&get("/"), 3).await;
    for restarts in [true, false] {
        if restarts {
            server.restart()
        } else {
            server.run("FLUSHALL")
        }
        eventually("both are back", async || {
            assert_eq!(running.send(&get("/").from("192.0.2.2")).await.status, 403);
            orders(&server, &file).await == 1 && remaining(&server, &file, "p").await == 0
        })
        .await;
        let new = Instance::on(&server, &file);
        assert!(new.send(&get("/")).await.retry_after() > 86_000);
        assert_eq!(new.send(&get("/").from("192.0.2.2")).await.status, 403);
    }
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn an_old_snapshot_brings_back_no_lifted_ban_and_loses_no_later_one() {
    let (mut server, file) = (Redis::start(), one("limit = '999/s'"));
    let running = Instance::on(&server, &file);
    running.0.limiter().ban("p", ME, None).await.unwrap();
    server.run::<()>("SAVE");
    running.0.limiter().unban("p", ME).await.unwrap();
    running.0.limiter().ban("p", "192.0.2.2", None).await.unwrap();
    server.restart();
    eventually("the orders are as they were", async || {
        let new = Instance::on(&server, &file);
        [new.send(&get("/")).await.status, new.send(&get("/").from("192.0.2.2")).await.status]
            == [200, 403]
    })
    .await;
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn an_instance_that_comes_back_late_undoes_no_reset_and_no_unban() {
    let (mut server, file) = (Redis::start(), one("limit = '5/366d'"));
    let network = Proxy::to(server.port);
    let late = Instance::new(&format!("url = '{}'; {PATIENT}", network.url()), &file);
    for caller in ["192.0.2.2", "192.0.2.3"] {
        late.0.limiter().ban("p", caller, None).await.unwrap();
    }
    late.admitted(&get("/"), 5).await;
    late.admitted(&get("/").from("192.0.2.4"), 5).await;
    network.set(Fault::Refuse);
    server.restart();
    let support = Instance::on(&server, &file);
    support.0.limiter().reset("p", ME).await.unwrap();
    support.0.limiter().unban("p", "192.0.2.2").await.unwrap();

    network.set(Fault::None);
    eventually("it has written back", async || {
        orders(&server, &file).await > 0 && support.remaining("p", "192.0.2.4").await == 0
    })
    .await;
    late.catch_up().await;
    assert_eq!((remaining(&server, &file, "p").await, orders(&server, &file).await), (5, 1));
    assert_eq!(Instance::on(&server, &file).send(&get("/").from("192.0.2.3")).await.status, 403);
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn spending_that_another_instance_has_reset_is_not_written_back() {
    let (mut server, file) = (Redis::start(), one("limit = '5/366d'"));
    let (running, support) = (Instance::on(&server, &file), Instance::on(&server, &file));
    running.admitted(&get("/"), 5).await;
    running.admitted(&get("/").from("192.0.2.4"), 5).await;
    support.0.limiter().reset("p", ME).await.unwrap();
    // A later ban shows that the instance has had the news.
    support.0.limiter().ban("p", "192.0.2.2", None).await.unwrap();
    eventually("it has heard", async || {
        !running.0.limiter().usage("p", "192.0.2.2").await.unwrap().orders.is_empty()
    })
    .await;
    server.restart();
    eventually("it has written back", async || {
        Instance::on(&server, &file).remaining("p", "192.0.2.4").await == 0
    })
    .await;
    running.catch_up().await;
    assert_eq!(remaining(&server, &file, "p").await, 5);
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn the_ledger_is_not_written_again_and_reports_its_gap() {
    for has_snapshot in [false, true] {
        let (mut server, file) =
            (Redis::start(), one("limit = '20/month'; meter = true; label = 'ip'"));
        let running = Instance::on(&server, &file);
        let report = async |server: &Redis| {
            let page = Instance::on(server, &file)
                .0
                .limiter()
                .usage_page("p", Cursor::default())
                .await
                .unwrap();
            page.warnings.iter().any(|warning| matches!(warning, UsageWarning::Gap(..)))
        };
        for is_saved in [has_snapshot, false] {
            running.admitted(&get("/"), 3).await;
            running.catch_up().await;
            if is_saved {
                server.run::<()>("SAVE");
            }
        }
        assert!(!report(&server).await);
        server.restart();
        eventually("the gap is reported", async || report(&server).await).await;
        eventually("the counter is back", async || remaining(&server, &file, "p").await == 14)
            .await;
        let billed =
            Instance::on(&server, &file).0.limiter().status("p", ME).await.unwrap().unwrap().used;
        assert_eq!(billed, if has_snapshot { 3 } else { 0 });
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Redis; run scripts/test"]
async fn a_new_instance_far_from_redis_admits_neither_a_spent_caller_nor_a_banned_one() {
    let (server, file) = (Redis::with("requirepass secret", &[]), one("limit = '1/day'"));
    let near = Instance::on(&server, &file);
    near.send(&get("/")).await;
    near.0.limiter().ban("p", "192.0.2.2", None).await.unwrap();
    // Connecting takes several round trips, each of which is well within the timeout.
    let network = Proxy::to(server.port);
    network.delay_by(Duration::from_millis(100));
    for (caller, status) in [(ME, 429), ("192.0.2.2", 403)] {
        let url = format!("redis://:secret@127.0.0.1:{}", network.port);
        let far = Instance::new(&format!("url = '{url}'; timeout = '500ms'"), &file);
        assert_eq!(far.send(&get("/").from(caller)).await.status, status);
    }
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn a_caller_who_keeps_calling_through_a_flush_gets_its_spending_and_its_block_back() {
    let file = every_algorithm() + &policy("blocking", "limit = '19/min'; block_for = '1day'");
    let server = Redis::start();
    let running = Instance::on(&server, &file);
    running.admitted(&get("/"), 20).await;
    server.run::<()>("FLUSHALL");
    for policy in RATES.into_iter().chain(["blocking"]) {
        // This answer comes from the empty server, long before a probe does.
        running.remaining(policy, ME).await;
    }
    for policy in RATES.into_iter().chain(["blocking"]) {
        eventually(policy, async || running.remaining(policy, ME).await <= 1).await;
    }
    assert!(Instance::on(&server, &file).send(&get("/")).await.retry_after() > 86_000);
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn a_reset_outlasts_an_old_snapshot_and_an_instance_that_has_not_heard_of_it() {
    for has_snapshot in [true, false] {
        let (mut server, file) = (Redis::start(), one("limit = '5/366d'; block_for = '1day'"));
        let network = Proxy::to(server.port);
        let (absent, running) = (
            Instance::new(&format!("url = '{}'; {PATIENT}", network.url()), &file),
            Instance::on(&server, &file),
        );
        absent.admitted(&get("/"), 6).await;
        absent.admitted(&get("/").from("192.0.2.3"), 5).await;
        network.set(Fault::Refuse);
        if has_snapshot {
            server.run::<()>("SAVE");
        }
        running.admitted(&get("/").from("192.0.2.4"), 5).await;
        let support = running.0.limiter();
        support.reset("p", ME).await.unwrap();
        support.ban("p", "192.0.2.2", None).await.unwrap();
        server.restart();
        for (instance, caller) in [(&running, "192.0.2.4"), (&absent, "192.0.2.3")] {
            eventually(caller, async || {
                Instance::on(&server, &file).remaining("p", caller).await == 0
            })
            .await;
            instance.catch_up().await;
            network.set(Fault::None);
        }
        assert_eq!(remaining(&server, &file, "p").await, 5, "{has_snapshot}");
    }
}

/// The offences of a caller who is blocked, as an instance that remembers nothing sees them.
async fn block(server: &Redis, file: &str, caller: &str) -> Option<u16> {
    let new = Instance::on(server, file);
    let status = new.0.limiter().status("p", caller).await.unwrap().unwrap();
    status.retry_after.filter(|wait| wait.as_secs() > 86_400).map(|_| status.offences)
}

const LOCKOUT: &str = "limit = '1/day'; block_for = ['2day', '9day']";

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn an_unblock_outlasts_an_old_snapshot_and_an_instance_that_has_not_heard_of_it() {
    for has_snapshot in [true, false] {
        let (mut server, file) = (Redis::start(), one(LOCKOUT));
        let network = Proxy::to(server.port);
        let absent = Instance::new(&format!("url = '{}'; {PATIENT}", network.url()), &file);
        let running = Instance::on(&server, &file);
        absent.admitted(&get("/"), 2).await;
        if has_snapshot {
            server.run::<()>("SAVE");
        }
        absent.admitted(&get("/").from("192.0.2.3"), 2).await;
        network.set(Fault::Refuse);
        running.admitted(&get("/").from("192.0.2.4"), 2).await;
        assert!(running.0.limiter().unblock("p", ME).await.unwrap());
        server.restart();
        for (instance, caller) in [(&running, "192.0.2.4"), (&absent, "192.0.2.3")] {
            eventually(caller, async || block(&server, &file, caller).await == Some(1)).await;
            instance.catch_up().await;
            network.set(Fault::None);
        }
        let new = Instance::on(&server, &file);
        let status = new.0.limiter().status("p", ME).await.unwrap().unwrap();
        assert_eq!(block(&server, &file, ME).await, None, "{has_snapshot}");
        assert_eq!((status.remaining, status.offences), (0, 0), "{has_snapshot}");
    }
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn a_block_that_a_cut_off_instance_began_before_an_unblock_stays_lifted() {
    let (server, file) = (Redis::start(), one(LOCKOUT));
    let network = Proxy::to(server.port);
    let absent = Instance::new(&format!("url = '{}'; {PATIENT}", network.url()), &file);
    let running = Instance::on(&server, &file);
    assert_eq!(absent.admitted(&get("/"), 1).await, 1);
    network.set(Fault::Refuse);
    assert_eq!(absent.admitted(&get("/").from("192.0.2.3"), 2).await, 1);
    for instance in [&absent, &running] {
        assert_eq!(instance.admitted(&get("/"), 1).await, 0);
    }
    assert!(running.0.limiter().unblock("p", ME).await.unwrap());
    network.set(Fault::None);
    eventually("its blocks arrive", async || block(&server, &file, "192.0.2.3").await == Some(1))
        .await;
    absent.catch_up().await;
    assert_eq!(block(&server, &file, ME).await, None);
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn a_block_that_began_after_an_unblock_outlasts_a_restart() {
    for has_snapshot in [true, false] {
        let (mut server, file) = (Redis::start(), one(LOCKOUT));
        let running = Instance::on(&server, &file);
        running.admitted(&get("/"), 2).await;
        assert!(running.0.limiter().unblock("p", ME).await.unwrap());
        running.admitted(&get("/"), 1).await;
        // After a ban, the instance reads the list that has its own unblock.
        running.0.limiter().ban("p", "192.0.2.2", None).await.unwrap();
        if has_snapshot {
            server.run::<()>("SAVE");
        }
        running.admitted(&get("/").from("192.0.2.4"), 2).await;
        server.restart();
        eventually("it has written back", async || {
            block(&server, &file, "192.0.2.4").await.is_some()
        })
        .await;
        running.catch_up().await;
        assert_eq!(block(&server, &file, ME).await, Some(1), "{has_snapshot}");
    }
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn a_copy_that_is_older_than_the_list_of_changes_deletes_no_order() {
    let (mut server, file) = (Redis::start(), one("limit = '9/s'; key = 'tenant'"));
    let network = Proxy::to(server.port);
    let absent = Instance::new(&format!("url = '{}'; {PATIENT}", network.url()), &file);
    absent.0.limiter().ban("p", "first", None).await.unwrap();
    network.set(Fault::Refuse);
    let support = Instance::on(&server, &file);
    for tenant in 0..10_050 {
        support.0.limiter().ban("p", tenant.to_string(), None).await.unwrap();
    }
    drop(support);
    server.run::<()>("SAVE");
    server.restart();
    network.set(Fault::None);
    eventually("it has the new bans", async || {
        absent.send(&get("/").tenant("10049")).await.status == 403
    })
    .await;
    assert_eq!(orders(&server, &file).await, 10_051);
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn hang_ups_that_are_written_back_start_no_block() {
    use tower::{Layer, Service};
    let (mut server, file) =
        (Redis::start(), one("limit = '1/10min'; count_statuses = 404; block_for = '1day'"));
    let running = Instance::on(&server, &file);
    let never = tower::service_fn(|_| std::future::pending::<Result<http::Response<String>, ()>>());
    let request = running.0.layer(never).call(get("/").request());
    assert!(tokio::time::timeout(Duration::from_secs(1), request).await.is_err());
    running.catch_up().await;
    server.restart();
    eventually("the charge is back", async || remaining(&server, &file, "p").await == 0).await;
    assert!(Instance::on(&server, &file).send(&get("/")).await.retry_after() <= 600);
}
