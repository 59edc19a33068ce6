//! What becomes of a request after its admission.

use std::pin::pin;
use std::time::Duration;

use serde_json::{Value, json};
use tokio::time::timeout;
use tower_quota_tests::api::one;
use tower_quota_tests::server::eventually;

use crate::{CALLER, Service, skip};

const TOKENS: &str = "limit = '100/day'; unit = 'tokens'; cost = 10; meter = true";
const SLOT: &str = "limit = 1; algorithm = 'concurrency'";

#[tokio::test]
async fn three_failed_logins_lock_a_caller_out_and_successes_do_not_count() {
    let service =
        Service::start(&one("limit = '3/15min'; count_statuses = 401; block_for = '1h'")).await;
    for status in [200, 401, 200, 401, 200, 401] {
        assert_eq!(service.settle(&service.admit("/").await, status).await["settled"], true);
    }
    assert_eq!(service.admit("/").await["headers"]["retry-after"], "3600");
}

#[tokio::test]
async fn a_final_cost_is_billed_once() {
    let service = Service::start(&one(TOKENS)).await;
    let permit = &service.admit("/").await["permit"];
    let settle = |tokens| {
        service.call(
            "settle",
            json!({ "permit": permit, "status": 200, "cost": { "tokens": tokens } }),
        )
    };
    let first = settle(37).await;
    assert!(first["headers"]["ratelimit"].as_str().unwrap().contains("r=63"), "{first}");
    assert_eq!(settle(90).await, json!({ "settled": false, "headers": {} }));
    assert_eq!(service.used("p").await, 37);
    assert_eq!(service.try_call("renew", json!({ "permit": permit })).await.status, 410);
}

#[tokio::test]
async fn a_stream_pays_as_it_runs_and_learns_when_to_stop() {
    let service = Service::start(&one(TOKENS)).await;
    let permit = &service.admit("/").await["permit"];
    let renew = |cost: Value| service.try_call("renew", json!({ "permit": permit, "cost": cost }));
    for (tokens, remaining) in [(20, 80), (60, 40), (30, 40), (100, 0)] {
        let expected = json!({ "renew_within": 60, "remaining": { "tokens": remaining }, "spent": remaining == 0 });
        assert_eq!(renew(json!({ "tokens": tokens })).await.json(), expected);
    }
    assert_eq!(renew(json!({ "images": 1 })).await.json()["field"], "cost.images");
    eventually("the stream has paid", async || {
        service.clock.advance(Duration::from_secs(1));
        service.used("p").await == 100
    })
    .await;
    let last = json!({ "permit": permit, "status": 200, "cost": { "tokens": 104, "images": 1 } });
    assert_eq!(service.try_call("settle", last).await.json()["field"], "cost.images");
    assert_eq!(renew(json!({})).await.status, 410);
    assert_eq!(service.used("p").await, 104);
}

#[tokio::test]
async fn a_slot_is_held_until_its_permit_is_settled_or_expires() {
    let service = Service::start(&one(SLOT)).await;
    let first = service.admit("/").await;
    assert_eq!(service.admit("/").await["body"]["reason"], "ip-concurrency");
    service.settle(&first, 200).await;

    let second = service.admit("/").await;
    skip(50).await;
    service.call("renew", json!({ "permit": second["permit"] })).await;
    skip(50).await;
    assert_eq!(service.admit("/").await["admitted"], false);
    skip(12).await;
    assert_eq!(service.admit("/").await["admitted"], true);
    assert_eq!(service.settle(&second, 200).await["settled"], false);
    assert_eq!(service.admit("/").await["admitted"], false);
}

#[tokio::test]
async fn a_forgotten_permit_keeps_its_estimate_or_its_running_cost() {
    let service = Service::start(&one(TOKENS)).await;
    let (_, streaming) = (service.admit("/").await, service.admit("/").await);
    service.call("renew", json!({ "permit": streaming["permit"], "cost": { "tokens": 4 } })).await;
    skip(62).await;
    assert_eq!(service.used("p").await, 14);
}

#[tokio::test]
async fn an_adaptive_policy_sheds_while_permits_are_open() {
    let service = Service::start(&one("algorithm = 'adaptive'; limit = 1")).await;
    let first = service.admit("/").await;
    let mut queued = pin!(service.admit("/"));
    let shed = loop {
        service.clock.advance(Duration::from_secs(1));
        if let Ok(shed) = timeout(Duration::from_millis(10), &mut queued).await {
            break shed;
        }
    };
    assert_eq!((&shed["status"], &shed["body"]["reason"]), (&json!(503), &json!("overloaded")));
    service.call("settle", json!({ "permit": first["permit"], "status": null })).await;
    assert_eq!(service.admit("/").await["admitted"], true);
}

#[tokio::test]
async fn a_manual_slot_has_a_permit_that_only_its_own_instance_knows() {
    let file = one(&format!("{SLOT}; key = 'manual'"));
    let (giver, other) = (Service::start(&file).await, Service::start(&file).await);
    let check = json!({ "policy": "p", "key": CALLER });
    let (given, _) =
        (giver.call("check", check.clone()).await, other.call("check", check.clone()).await);
    for permit in [&given["permit"], &json!(""), &json!("aééééééééé1")] {
        assert_eq!(
            other.try_call("settle", json!({ "permit": permit, "status": 200 })).await.status,
            404
        );
        assert_eq!(other.try_call("renew", json!({ "permit": permit })).await.status, 404);
    }
    assert_eq!(other.call("check", check.clone()).await["admitted"], false);
    giver.settle(&given, 200).await;
    assert_eq!(giver.call("check", check).await["admitted"], true);
}
