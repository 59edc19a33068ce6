//! What an instance with no requests sends to Redis.

use std::time::Duration;

use tokio::time::{advance, pause, resume, sleep};
use tower_quota_tests::api::{get, one};
use tower_quota_tests::redis::Redis;

use crate::Instance;

/// In steps, so that the instance has its answers from the real server in between.
async fn pass_a_minute() {
    for _ in 0..16 {
        pause();
        advance(Duration::from_secs(4)).await;
        resume();
        sleep(Duration::from_millis(60)).await;
    }
}

async fn commands_in_a_while(server: &Redis) -> u64 {
    let count =
        || server.calls_of("eval") + server.calls_of("evalsha") + server.calls_of("cluster|slots");
    let before = count();
    sleep(Duration::from_millis(1500)).await;
    count() - before
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn an_idle_instance_sends_nothing_and_its_next_request_waits_for_the_orders() {
    let (server, file) = (Redis::start(), one("limit = '99/day'"));
    let instance = Instance::on(&server, &file);
    assert_eq!(instance.send(&get("/")).await.status, 200);
    assert!(commands_in_a_while(&server).await > 0);
    pass_a_minute().await;
    assert_eq!(commands_in_a_while(&server).await, 0);

    Instance::on(&server, &file).0.limiter().ban("p", "192.0.2.1", None).await.unwrap();
    assert_eq!(instance.send(&get("/")).await.status, 403);
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn an_instance_with_an_open_permit_keeps_its_slot() {
    let (server, file) = (Redis::start(), one("limit = 1; algorithm = 'concurrency'"));
    let instance = Instance::on(&server, &file);
    let _permit = instance.0.limiter().check("p", "192.0.2.1").await.unwrap();
    pass_a_minute().await;
    assert!(commands_in_a_while(&server).await > 0);
    assert_eq!(Instance::on(&server, &file).send(&get("/")).await.status, 429);
}
