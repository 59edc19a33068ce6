use std::time::Duration;

use metrics_exporter_prometheus::PrometheusBuilder;
use tower_quota_tests::api::{get, one, policy};
use tower_quota_tests::proxy::Proxy;
use tower_quota_tests::redis::Redis;
use tower_quota_tests::scrape::Scrape;
use tower_quota_tests::server::eventually;

use crate::{Instance, PATIENT};

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn slow_calls_and_an_outage_show_in_series_that_were_there_at_zero() {
    let recorder = PrometheusBuilder::new().build_recorder();
    let _recording = metrics::set_default_local_recorder(&recorder);
    let mut server = Redis::start();
    let proxy = Proxy::to(server.port);
    let file = one("limit = '9/day'; thresholds = [10]; paths = '/'")
        + &policy("strict", "limit = '9/day'; on_failure = 'closed'; paths = '/strict'");
    let instance = Instance::new(&format!("url = '{}'; {PATIENT}", proxy.url()), &file);
    let before = Scrape::of(&recorder);
    for cause in ["backlog-full", "unconfirmed", "exit", "dropped-by-redis"] {
        assert_eq!(before.value(&format!("redis_lost_total{{cause=\"{cause}\"}}")), 0.0);
    }
    assert_eq!(before.value("redis_call_seconds_count"), 0.0);

    assert_eq!(instance.send(&get("/")).await.status, 200);
    instance.catch_up().await;
    let quick = Scrape::of(&recorder);
    assert_eq!(quick.value("redis_up"), 1.0);
    proxy.delay_by(Duration::from_millis(100));
    assert_eq!(instance.send(&get("/strict")).await.status, 200);
    let slow = Scrape::of(&recorder);
    let rise = |series| slow.value(series) - quick.value(series);
    assert!(rise("redis_call_seconds_count") >= 1.0 && rise("redis_call_seconds_sum") >= 0.1);

    proxy.delay_by(Duration::ZERO);
    server.kill();
    assert_eq!(instance.send(&get("/strict")).await.status, 503);
    let after = Scrape::of(&recorder);
    let closed =
        r#"refusals_total{policy="strict",outcome="refused",reason="limiter-unavailable"}"#;
    assert_eq!(
        [closed, "redis_fallbacks_total", "redis_up"].map(|series| after.value(series)),
        [1.0, 1.0, 0.0]
    );
    assert_eq!(before.series(), after.series());
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn a_recorder_that_is_installed_after_connecting_learns_that_redis_is_up() {
    let server = Redis::start();
    let instance = Instance::on(&server, &one("limit = '9/day'"));
    instance.0.limiter().orders().await.unwrap();
    let recorder = PrometheusBuilder::new().build_recorder();
    let _recording = metrics::set_default_local_recorder(&recorder);
    eventually("it is up", async || recorder.handle().render().contains("redis_up 1\n")).await;
    assert_eq!(Scrape::of(&recorder).value(r#"redis_lost_total{cause="unconfirmed"}"#), 0.0);
}

#[test]
fn a_limiter_that_has_yet_to_connect_does_not_show_redis_as_down() {
    let recorder = PrometheusBuilder::new().build_recorder();
    let _recording = metrics::set_default_local_recorder(&recorder);
    // With no runtime, it connects at its first request.
    let _instance = Instance::new("url = 'redis://127.0.0.1:1'", &one("limit = '9/day'"));
    assert_eq!(Scrape::of(&recorder).value("redis_up"), 1.0);
}
