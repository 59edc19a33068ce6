//! The guides that have only policies and commands.

use axum::Router;
use tower_quota::{Policies, RateLimitLayer};
use tower_quota_tests::api::{get, send};
use tower_quota_tests::manual::blocks;
use tower_quota_tests::redis::Redis;
use tower_quota_tests::server::eventually;

use crate::{Folder, still, until_refused};

fn app(limit: RateLimitLayer) -> Router {
    Router::new().fallback(async || "").layer(limit)
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn two_instances_share_a_limit_through_redis() {
    let (redis, [policies]) = (Redis::start(), blocks("redis", "toml"));
    // Redis has its own clock, so the period is one in which nothing refills.
    let policies =
        policies.replace("300/min", "300/day").replace("url_env", "timeout = '30s'\nurl_env");
    let folder = Folder::new(&policies);
    let [one, other] = [(); 2].map(|()| {
        let file = folder.0.path().join("policies.toml");
        app(RateLimitLayer::new(Policies::from_file_with_env(file, |_| Some(redis.url())).unwrap()))
    });
    for _ in 0..100 {
        assert_eq!(send(&one, &get("/")).await.status, 200);
    }
    assert_eq!(until_refused(&other, &get("/")).await, 200);
}

#[test]
fn the_policy_for_a_surge_is_that_of_the_example() {
    let example = include_str!("../../../../examples/policies/overload.toml");
    assert_eq!(blocks("overload", "toml"), [example]);
}

#[tokio::test]
async fn tower_governors_configuration_keeps_its_burst_and_its_rate() {
    let [policies] = blocks("from-tower-governor", "toml");
    let app = app(still(&policies).into());
    let proxied = get("/").from("10.0.0.1").header("x-forwarded-for", "192.0.2.7");
    assert_eq!(until_refused(&app, &proxied).await, 5);
    let refusal = send(&app, &get("/").from("192.0.2.7")).await;
    assert_eq!((refusal.retry_after(), &*refusal.field("x-ratelimit-remaining")), (2, "0"));
}

#[tokio::test]
async fn a_trial_is_extended_with_the_command() {
    let ([.., trial, _], [grant]) = (blocks::<6>("recipes", "toml"), blocks("recipes", "sh"));
    let folder = Folder::new(&trial);
    let (app, acme) = (app(RateLimitLayer::new(folder.policies())), get("/").tenant("acme"));
    assert_eq!(until_refused(&app, &acme).await, 100);
    folder.shell(&grant).await;
    eventually("the grant is in force", async || send(&app, &acme).await.status == 200).await;
    assert_eq!(until_refused(&app, &acme).await, 49);
}

#[tokio::test]
async fn two_logs_are_replayed_into_a_page() {
    let (folder, [replay]) =
        (Folder::new("policy = { name = 'per-ip', limit = '1/min' }"), blocks("command", "sh"));
    let line = r#"192.0.2.1 - - [01/Jan/2026:00:00:00 +0000] "GET / HTTP/1.1" 200 5"#;
    folder.shell(&format!("echo '{line}' | tee access.log | gzip >access.log.1.gz")).await;
    assert!(folder.shell(&replay).await.contains("192.0.2.1"));
    assert!(folder.shell("cat report.html").await.contains("192.0.2.1"));
}
