//! Each order takes effect and can be undone, with each store.

use serde_json::json;
use tower_quota_tests::redis::Redis;
use tower_quota_tests::server::eventually;

use crate::{App, POLICIES};

/// Gives the orders at `admin`, and sends the requests to `app`.
async fn each_order_takes_effect_and_is_undone(admin: &App, app: &App) {
    let visit =
        async |tenant| app.visit(&[("x-tenant", tenant), ("x-forwarded-for", "192.0.2.9")]).await;
    let becomes = async |tenant, expected: u16| {
        eventually(&format!("{tenant} gets {expected}"), async || visit(tenant).await == expected)
            .await;
    };
    let of =
        |tenant: &str| json!({ "policy": "per-tenant", "values": [format!("tenant={tenant}")] });
    let with = |tenant, name: &str, value| {
        let mut body = of(tenant);
        body[name] = value;
        body
    };
    admin.post("mode", json!({ "policy": "per-ip", "mode": "off", "for": "1h" })).await;
    becomes("acme", 429).await;

    for (give, terms, status, lift, what) in [
        ("ban", with("acme", "note", "abuse".into()), 403, "unban", of("acme")),
        ("override", with("acme", "limit", "unlimited".into()), 200, "lift-override", of("acme")),
        (
            "ban-everywhere",
            json!({ "value": "ip=192.0.2.0/24" }),
            403,
            "unban-everywhere",
            json!({ "value": "ip=192.0.2.0/24" }),
        ),
        (
            "ban-everywhere",
            json!({ "value": "tenant=acme" }),
            403,
            "unban-everywhere",
            json!({ "value": "tenant=acme" }),
        ),
        (
            "mode",
            json!({ "policy": "per-tenant", "mode": "shadow" }),
            200,
            "lift-mode",
            json!({ "policy": "per-tenant" }),
        ),
    ] {
        admin.post(give, terms).await;
        becomes("acme", status).await;
        assert_eq!(admin.get("orders").await["total"], 2, "{give}");
        assert_eq!(admin.post(lift, what.clone()).await["changed"], true, "{lift}");
        assert_eq!(admin.post(lift, what).await["changed"], false, "{lift}");
        becomes("acme", 429).await;
    }

    admin.post("grant", with("acme", "amount", 50.into())).await;
    assert_eq!(admin.post("unblock", of("acme")).await["changed"], true);
    assert_eq!(admin.post("revoke-grants", of("acme")).await["changed"], true);
    assert_eq!(admin.post("reset", of("acme")).await["standing"]["remaining"], 2);
    becomes("acme", 200).await;
    let policies = app.get("policies").await;
    assert_eq!(
        [&policies["policies"][0]["mode"], &policies["policies"][0]["file_mode"]],
        ["off", "enforce"]
    );
    assert_eq!(policies["store"]["healthy"], true);
}

#[tokio::test]
async fn in_memory() {
    let app = App::start(POLICIES).await;
    each_order_takes_effect_and_is_undone(&app, &app).await;
    assert_eq!(app.get("policies").await["store"]["kind"], "memory");
}

#[tokio::test]
async fn with_a_file() {
    let folder = tempfile::tempdir().unwrap();
    let app =
        App::start(&format!("store.file = {:?}\n{POLICIES}", folder.path().join("quota.db"))).await;
    each_order_takes_effect_and_is_undone(&app, &app).await;
    assert_eq!(app.get("policies").await["store"]["kind"], "file");
}

#[tokio::test]
#[ignore = "needs Redis"]
async fn across_two_instances_with_redis_whose_outage_then_shows() {
    let mut redis = Redis::start();
    let policies =
        format!("store.redis = {{ url = {:?}, timeout = '1s' }}\n{POLICIES}", redis.url());
    let (one, other) = (App::start(&policies).await, App::start(&policies).await);
    each_order_takes_effect_and_is_undone(&one, &other).await;
    let (first, second) = (one.get("policies").await, other.get("policies").await);
    assert_eq!(first["version"], second["version"]);
    assert_eq!([&first["store"]["kind"], &first["store"]["scope"]], ["redis", "fleet"]);

    // These decisions came after their requests had been handed on.
    let lists = &other.get("callers").await["policies"][1];
    assert_eq!([&lists["refused"][0]["label"], &lists["spending"][0]["label"]], ["tenant=acme"; 2]);
    assert_eq!(one.get("refusals").await["refusals"], json!([]));

    redis.kill();
    let store = &one.get("policies").await["store"];
    assert!(store["healthy"] == false && store["error"].is_string(), "{store}");
}

#[tokio::test]
async fn orders_come_in_pages_with_the_switches_first() {
    let app = App::start(POLICIES).await;
    for number in 0..600 {
        app.limiter.ban("per-tenant", number.to_string(), None).await.unwrap();
    }
    app.post("mode", json!({ "policy": "per-key", "mode": "off" })).await;
    let (first, second) = (app.get("orders").await, app.get("orders?offset=500").await);
    assert_eq!(
        [&first["total"], &first["next"], &first["orders"][0]["kind"]],
        [&json!(601), &json!(500), &json!("mode")]
    );
    assert_eq!((second["orders"].as_array().unwrap().len(), second["next"].is_null()), (101, true));
}
