//! What an instance does in an outage, and what Redis has afterwards.

use std::sync::Arc;
use std::time::Duration;

use metrics_exporter_prometheus::PrometheusBuilder;
use tower_quota::{Caller, Limiter, ManualClock, RedisConfig};
use tower_quota_tests::api::{get, one, policies, policy};
use tower_quota_tests::logs::Logs;
use tower_quota_tests::proxy::{Fault, Proxy};
use tower_quota_tests::redis::Redis;
use tower_quota_tests::server::eventually;

use crate::Instance;

const RATES: [&str; 4] = ["token-bucket", "fixed-window", "sliding-window", "sliding-log"];
const CALLER: &str = "192.0.2.1";

/// An instance behind a network that can fail, and another that always reaches Redis. Both go by
/// one manual clock.
struct Pair {
    cut_off: Instance,
    other: Instance,
    proxy: Proxy,
    clock: ManualClock,
}

impl Pair {
    async fn new(server: &Redis, file: &str) -> Self {
        let (proxy, clock, prefix) =
            (Proxy::to(server.port), ManualClock::new(), fastrand::u64(..).to_string());
        let instance = |url: &str, timeout| {
            let config = RedisConfig::url(url)
                .unwrap()
                .with_prefix(&prefix)
                .unwrap()
                .with_timeout(timeout)
                .unwrap();
            let store = tower_quota_redis::internal::simulated(config, Arc::new(clock.clone()));
            Instance(
                Limiter::builder(policies(file)).clock(clock.clone()).store(store).build().into(),
            )
        };
        let (cut_off, other) = (
            instance(&proxy.url(), Duration::from_millis(500)),
            instance(&server.url(), Duration::from_secs(30)),
        );
        let pair = Self { cut_off, other, proxy, clock };
        pair.restore().await;
        pair
    }

    async fn restore(&self) {
        self.proxy.set(Fault::None);
        let limiter = self.cut_off.0.limiter();
        eventually("it is connected", async || limiter.status("p", "198.51.100.1").await.is_ok())
            .await;
        self.cut_off.catch_up().await;
    }

    fn advance(&self, seconds: u64) {
        self.clock.advance(Duration::from_secs(seconds));
    }
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn a_freeze_grants_no_fresh_quota_lifts_no_lockout_and_loses_no_charge() {
    let server = Redis::start();
    let file = one("limit = '100/day'; paths = '/'")
        + &policy(
            "login",
            "limit = '2/15min'; paths = '/login'; count_statuses = 401; block_for = '1h'",
        );
    let (first, login) =
        (Instance::new(&format!("url = '{}'", server.url()), &file), get("/login"));
    assert_eq!(first.admitted(&get("/"), 60).await, 60);
    assert_eq!(first.admitted(&login.clone().answered(401), 3).await, 2);

    server.freeze(true);
    assert_eq!(first.admitted(&get("/"), 25).await, 25);
    assert!(first.send(&login).await.retry_after() > 3500);
    assert!(first.0.limiter().flush().await.is_err());
    server.freeze(false);
    first.catch_up().await;
    let second = Instance::on(&server, &file);
    assert_eq!([second.admitted(&get("/"), 40).await, second.admitted(&login, 1).await], [15, 0]);
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn each_algorithm_carries_on_from_what_it_last_saw_and_counts_each_request_once() {
    let server = Redis::start();
    for algorithm in RATES {
        for fault in [Fault::Refuse, Fault::LoseAnswers, Fault::DelayCommands] {
            let pair =
                Pair::new(&server, &one(&format!("limit = '100/day'; algorithm = '{algorithm}'")))
                    .await;
            pair.other.admitted(&get("/"), 50).await;
            pair.cut_off.admitted(&get("/"), 10).await;
            pair.proxy.set(fault);
            let unseen = get("/").from("192.0.2.2");
            assert_eq!(
                [
                    pair.cut_off.admitted(&get("/"), 25).await,
                    pair.cut_off.admitted(&unseen, 120).await
                ],
                [25, 100]
            );
            pair.restore().await;
            assert_eq!(pair.proxy.deliver_late() > 0, fault == Fault::DelayCommands);
            let left = [
                pair.other.remaining("p", CALLER).await,
                pair.other.remaining("p", "192.0.2.2").await,
            ];
            assert_eq!(left, [15, 0], "{algorithm} {fault:?}");

            pair.proxy.set(Fault::Refuse);
            assert_eq!(pair.cut_off.admitted(&get("/"), 25).await, 15, "{algorithm} {fault:?}");
            pair.restore().await;
        }
    }
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn spending_is_written_back_as_if_there_had_been_no_outage() {
    let server = Redis::start();
    for algorithm in RATES {
        let file = one(&format!("limit = '60/min'; algorithm = '{algorithm}'"));
        let pair = Pair::new(&server, &file).await;
        let memory =
            Instance(Limiter::builder(policies(&file)).clock(pair.clock.clone()).build().into());
        pair.advance(40);
        // The second outage spans the end of a window.
        for (before, during) in [(30, [(5, 4), (7, 3)]), (2, [(9, 20), (6, 5)])] {
            assert_eq!(
                pair.cut_off.admitted(&get("/"), before).await,
                memory.admitted(&get("/"), before).await
            );
            pair.proxy.set(Fault::Refuse);
            for (requests, seconds) in during {
                assert_eq!(
                    pair.cut_off.admitted(&get("/"), requests).await,
                    memory.admitted(&get("/"), requests).await
                );
                pair.advance(seconds);
            }
            pair.restore().await;
            assert_eq!(
                pair.other.remaining("p", CALLER).await,
                memory.remaining("p", CALLER).await,
                "{algorithm}"
            );
        }
    }
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn prices_and_refunds_are_kept_until_they_arrive_and_stay_in_their_window() {
    let server = Redis::start();
    let file = one("limit = '1000/min'; algorithm = 'fixed-window'; unit = 'tokens'; cost = 100");
    for (seconds, left) in [(5, 1000 - 30 - 250 - 7 - 400), (65, 1000)] {
        let pair = Pair::new(&server, &file).await;
        let limiter = pair.cut_off.0.limiter();
        let permits =
            [limiter.check("p", CALLER).await.unwrap(), limiter.check("p", CALLER).await.unwrap()];
        pair.proxy.set(Fault::Refuse);
        permits.into_iter().zip([30, 250]).for_each(|(permit, price)| permit.settle(price));
        for price in [7, 400] {
            limiter.check("p", CALLER).await.unwrap().settle(price);
        }
        pair.advance(seconds);
        pair.restore().await;
        assert_eq!(pair.other.remaining("p", CALLER).await, left);
    }
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn a_request_that_outlasts_the_outage_counts_before_it_ends() {
    let server = Redis::start();
    for algorithm in RATES {
        let file = one(&format!(
            "limit = '100/day'; unit = 'tokens'; cost = 10; algorithm = '{algorithm}'"
        ));
        let pair = Pair::new(&server, &file).await;
        pair.proxy.set(Fault::Refuse);
        let check = async || pair.cut_off.0.limiter().check("p", CALLER).await.unwrap();
        let permits = [check().await, check().await, check().await];
        pair.advance(2);
        pair.restore().await;
        assert_eq!(pair.other.remaining("p", CALLER).await, 70, "{algorithm}");
        permits.into_iter().zip([0, 4, 15]).for_each(|(permit, price)| permit.settle(price));
        pair.cut_off.catch_up().await;
        assert_eq!(pair.other.remaining("p", CALLER).await, 81, "{algorithm}");
    }
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn a_refund_in_an_outage_counts_at_once() {
    let server = Redis::start();
    for algorithm in RATES {
        let file =
            one(&format!("limit = '2/day'; count_statuses = 401; algorithm = '{algorithm}'"));
        let pair = Pair::new(&server, &file).await;
        let check = async || pair.cut_off.0.limiter().check("p", CALLER).await.unwrap();
        let permits = [check().await, check().await];
        pair.proxy.set(Fault::Refuse);
        permits.into_iter().for_each(|permit| permit.settle(0));
        assert_eq!(pair.cut_off.admitted(&get("/").answered(401), 5).await, 2, "{algorithm}");
        pair.restore().await;
    }
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn a_place_in_a_leaky_queue_counts_once_when_its_answer_is_lost() {
    let server = Redis::start();
    let pair = Pair::new(&server, &one("limit = '1/min'; algorithm = 'leaky-bucket'")).await;
    pair.proxy.set(Fault::LoseAnswers);
    assert_eq!(pair.cut_off.admitted(&get("/"), 1).await, 1);
    pair.restore().await;
    assert_eq!(pair.other.send(&get("/")).await.retry_after(), 60);
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn a_refundable_charge_whose_answer_is_lost_does_not_stay_in_flight() {
    let server = Redis::start();
    let file = one("limit = '1/min'; algorithm = 'fixed-window'; count_statuses = 401");
    let pair = Pair::new(&server, &file).await;
    pair.proxy.set(Fault::LoseAnswers);
    assert_eq!(pair.cut_off.admitted(&get("/").answered(401), 1).await, 1);
    pair.restore().await;
    // A charge in flight might yet be refunded, so the wait would be a second.
    assert_eq!(pair.other.send(&get("/")).await.retry_after(), 60);
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn a_lockout_that_begins_in_an_outage_reaches_the_fleet() {
    let server = Redis::start();
    let pair =
        Pair::new(&server, &one("limit = '3/min'; count_statuses = 401; block_for = '1h'")).await;
    let wrong = get("/").answered(401);
    pair.cut_off.admitted(&wrong, 2).await;
    pair.cut_off.catch_up().await;
    pair.proxy.set(Fault::Refuse);
    assert_eq!(
        [pair.cut_off.admitted(&get("/"), 9).await, pair.cut_off.admitted(&wrong, 9).await],
        [9, 1]
    );
    pair.advance(600);
    pair.restore().await;
    assert_eq!(pair.other.send(&get("/")).await.retry_after(), 3000);

    pair.other.0.limiter().reset("p", CALLER).await.unwrap();
    assert_eq!(pair.cut_off.remaining("p", CALLER).await, 3);
    pair.proxy.set(Fault::Refuse);
    assert_eq!(pair.cut_off.admitted(&get("/"), 1).await, 1);
    pair.restore().await;
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn slots_are_held_and_freed_across_both_ends_of_an_outage() {
    let server = Redis::start();
    let pair = Pair::new(&server, &one("limit = 2; algorithm = 'concurrency'")).await;
    let limiter = pair.cut_off.0.limiter();
    let before = limiter.check("p", CALLER).await.unwrap();
    pair.proxy.set(Fault::LoseAnswers);
    let during = limiter.check("p", CALLER).await.unwrap();
    assert!(limiter.check("p", CALLER).await.is_err());
    drop(before);
    pair.restore().await;
    // Leases never run out on this clock, so only a release can free a slot.
    eventually("Redis knows of the one slot", async || {
        pair.other.remaining("p", CALLER).await == 1
    })
    .await;
    drop(during);
    pair.cut_off.catch_up().await;
    assert_eq!(pair.other.remaining("p", CALLER).await, 2);
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn what_does_not_fit_the_backlog_is_logged_and_counted() {
    let (logs, recorder) = (Logs::capture(), PrometheusBuilder::new().build_recorder());
    let _recording = metrics::set_default_local_recorder(&recorder);
    let server = Redis::start();
    let pair =
        Pair::new(&server, &format!("store.max_keys = 20\n{}", one("limit = '1000/day'"))).await;
    let caller = |n| Caller::from(format!("192.0.2.{n}"));
    pair.proxy.set(Fault::Refuse);
    // Many requests of one key take one record.
    for n in (0..23).chain([0; 500]) {
        drop(pair.cut_off.0.limiter().check("p", caller(n)).await.unwrap());
    }
    pair.restore().await;
    for (n, left) in [(0, 499), (19, 999), (20, 1000)] {
        assert_eq!(pair.other.remaining("p", caller(n)).await, left);
    }
    assert_eq!(logs.with("the backlog for Redis is full").len(), 1);
    assert!(
        recorder
            .handle()
            .render()
            .contains("tower_quota_redis_lost_total{cause=\"backlog-full\"} 3")
    );
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn a_call_that_arrives_after_it_was_given_up_does_not_run_even_on_a_full_server() {
    let server = Redis::start();
    let pair = Pair::new(&server, &one("limit = '9/day'")).await;
    pair.cut_off.send(&get("/")).await;
    server.run::<()>("CONFIG SET maxmemory 1");
    pair.proxy.set(Fault::DelayCommands);
    pair.cut_off.send(&get("/")).await;
    pair.restore().await;
    let before = server.script_calls();
    assert!(pair.proxy.deliver_late() > 0);
    eventually("the late call", async || server.script_calls() > before).await;
    assert_eq!(pair.other.remaining("p", CALLER).await, 7);
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn the_backlog_is_shown_and_lets_go_of_what_has_refilled() {
    let (recorder, server) = (PrometheusBuilder::new().build_recorder(), Redis::start());
    let _recording = metrics::set_default_local_recorder(&recorder);
    let pair = Pair::new(&server, &one("limit = '9/min'")).await;
    pair.proxy.set(Fault::Refuse);
    pair.cut_off.send(&get("/")).await;
    for records in [1, 0] {
        let line = format!("tower_quota_redis_backlog {records}");
        eventually(&line, async || recorder.handle().render().contains(&line)).await;
        pair.advance(60);
    }
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn a_restart_that_loses_the_data_is_logged() {
    let (logs, mut server) = (Logs::capture(), Redis::start());
    let instance = Instance::on(&server, &one("limit = '9/day'"));
    instance.send(&get("/")).await;
    server.restart();
    eventually("the loss is logged", async || logs.with("Redis has dropped a key").len() == 1)
        .await;
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn spending_in_an_outage_is_billed_to_its_own_day_week_or_month() {
    let server = Redis::start();
    // The clock starts on a Thursday, at midnight in UTC and at 05:45 in Kathmandu.
    for (period, zone, first_end) in [
        ("day", "timezone = 'Asia/Kathmandu'", 86_400 - 20_700),
        ("week", "", 4 * 86_400),
        ("month", "timezone = 'Asia/Kathmandu'", 31 * 86_400 - 20_700),
        ("month", "", 31 * 86_400),
    ] {
        let file = one(&format!("limit = '100/{period}'; meter = true; {zone}"));
        let pair = Pair::new(&server, &file).await;
        pair.proxy.set(Fault::Refuse);
        for (requests, pause) in [(1, first_end - 1), (2, 1), (4, 80_000), (8, 0)] {
            pair.cut_off.admitted(&get("/"), requests).await;
            pair.advance(pause);
        }
        pair.restore().await;
        let standing = pair.other.0.limiter().status("p", CALLER).await.unwrap().unwrap();
        assert_eq!((standing.previous, standing.used), (3, 12), "{period} {zone}");
    }
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn of_two_lockouts_in_one_outage_the_later_reaches_the_fleet() {
    let server = Redis::start();
    let pair = Pair::new(&server, &one("limit = '1/min'; block_for = '1h'")).await;
    pair.proxy.set(Fault::Refuse);
    for pause in [3600, 600] {
        assert_eq!(pair.cut_off.admitted(&get("/"), 2).await, 1);
        pair.advance(pause);
    }
    pair.restore().await;
    assert_eq!(pair.other.send(&get("/")).await.retry_after(), 3000);
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn a_refund_in_an_outage_comes_off_its_own_days_spending() {
    let server = Redis::start();
    let pair = Pair::new(&server, &one("limit = '100/day'; meter = true")).await;
    let limiter = pair.cut_off.0.limiter();
    pair.proxy.set(Fault::Refuse);
    pair.advance(86_399);
    let yesterday = limiter.check("p", Caller::from(CALLER).cost(9)).await.unwrap();
    pair.advance(2);
    let today = limiter.check("p", Caller::from(CALLER).cost(7)).await.unwrap();
    today.settle(5);
    yesterday.settle(1);
    pair.restore().await;
    let standing = pair.other.0.limiter().status("p", CALLER).await.unwrap().unwrap();
    assert_eq!(standing.remaining, 95);
    assert_eq!((standing.previous, standing.used), (0, 6), "both prices became final today");
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn the_backlog_keeps_spending_for_as_long_as_it_counts() {
    let server = Redis::start();
    for (settings, pause) in [
        ("limit = '100/month'", 30 * 86_400),
        ("limit = '100/day'; algorithm = 'fixed-window'", 86_000),
        ("limit = '100/day'; algorithm = 'sliding-window'", 86_400),
        ("limit = '100/day'; algorithm = 'sliding-log'", 86_000),
    ] {
        let pair = Pair::new(&server, &one(settings)).await;
        pair.proxy.set(Fault::Refuse);
        for pause in [pause, 0] {
            pair.cut_off.admitted(&get("/"), 10).await;
            pair.advance(pause);
        }
        pair.restore().await;
        assert_eq!(pair.other.remaining("p", CALLER).await, 80, "{settings}");
    }
}
