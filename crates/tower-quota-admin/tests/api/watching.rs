//! Rates, top callers and refusals, and what is shown of a caller.

use std::net::Ipv4Addr;

use serde_json::{Value, json};
use tower_quota::Caller;

use crate::{App, POLICIES};

fn one_policy(settings: &str) -> String {
    format!(
        "identity = {{ tenant = 'header:x-tenant', api_key = 'header:x-api-key' }}\n[[policy]]\nname = 'p'\n{settings}"
    )
}

async fn top(app: &App, policy: usize, list: &str) -> Value {
    app.get("callers").await["policies"][policy][list][0].take()
}

#[tokio::test]
async fn the_chart_counts_each_decision_through_a_reload_and_a_switch() {
    let app = App::start(POLICIES).await;
    for step in 0..6 {
        match step {
            1 => app
                .limiter
                .reload(POLICIES.replace("100/hour", "200/hour").parse().unwrap())
                .unwrap(),
            5 => drop(app.post("mode", json!({ "policy": "per-key", "mode": "shadow" })).await),
            _ => {}
        }
        app.visit(&[("x-api-key", "k")]).await;
    }
    let sums = |row: &Value| {
        ["admitted", "refused", "shadow_refused"].map(|series| {
            row[series].as_array().unwrap().iter().filter_map(Value::as_u64).sum::<u64>()
        })
    };
    let mut counted = Vec::new();
    for _ in 0..60 {
        counted =
            app.get("traffic").await["policies"].as_array().unwrap().iter().map(sums).collect();
        if counted == [[3, 0, 0], [0, 0, 0], [2, 3, 1], [0, 0, 0]] {
            let latest = &app.get("refusals").await["refusals"];
            return assert_eq!([&latest[0]["shadow"], &latest[1]["shadow"]], [true, false]);
        }
        tokio::time::sleep(std::time::Duration::from_millis(250)).await;
    }
    panic!("{counted:?}");
}

#[tokio::test]
async fn a_named_identity_is_shown_and_another_is_a_fingerprint_that_can_be_banned() {
    let app = App::start(POLICIES).await;
    for _ in 0..3 {
        app.visit(&[("x-tenant", "<script>"), ("x-api-key", "secret")]).await;
    }
    assert_eq!(top(&app, 0, "spending").await["caller"], json!({ "ip": "127.0.0.1" }));
    let tenant = top(&app, 1, "refused").await;
    assert_eq!(
        (&tenant["caller"], &tenant["count"]),
        (&json!({ "tenant": "<script>" }), &json!(1))
    );

    let key = top(&app, 2, "refused").await;
    let found = app.post("why", json!({ "values": ["secret"] })).await;
    assert_eq!(
        (&found["standings"][0]["caller"], &found["standings"][0]["refused"]),
        (&key["caller"], &json!(true))
    );
    app.post("ban", json!({ "policy": "per-key", "values": key["values"] })).await;
    assert_eq!(app.visit(&[("x-api-key", "secret")]).await, 403);
    for endpoint in ["callers", "refusals", "orders"] {
        assert!(!app.get(endpoint).await.to_string().contains("secret"), "{endpoint}");
    }
    let order = &app.get("orders").await["orders"][0];
    assert_eq!(
        app.post("unban", json!({ "policy": "per-key", "values": order["values"] })).await["changed"],
        true
    );
}

#[tokio::test]
async fn an_order_shows_a_value_that_the_store_does_not_have() {
    let app = App::start(POLICIES).await;
    app.post("ban", json!({ "policy": "per-tenant", "values": ["tenant=acme"] })).await;
    app.post("ban-everywhere", json!({ "value": "tenant=globex" })).await;
    let orders = app.get("orders").await["orders"].take();
    let mut shown = [0, 1].map(|index| orders[index]["caller"]["tenant"].as_str().unwrap());
    shown.sort_unstable();
    assert_eq!(shown, ["acme", "globex"]);
    let stored = format!("{:?}", app.limiter.orders().await.unwrap());
    assert!(!stored.contains("acme") && !stored.contains("globex"));
}

#[tokio::test]
async fn the_values_of_a_listed_caller_ban_exactly_that_caller() {
    let (long, lookalike) = ("a".repeat(2000), format!("#{}", "0123456789abcdef".repeat(2)));
    for (settings, tenant) in [
        ("key = 'tenant'", Some(&*lookalike)),
        ("key = 'tenant'", Some(&*long)),
        ("key = 'tenant'", Some("tenant=a")),
        ("key = 'tenant'", Some("127.0.0.1")),
        ("key = 'tenant'", None),
        ("key = ['tenant', 'ip']", None),
        ("key = ['api_key', 'tenant', 'route', 'method']", Some("acme")),
        ("key = ['api_key', 'ip']\nlabel = 'ip'", None),
        ("key = 'global'", None),
    ] {
        let app = App::start(&one_policy(&format!("limit = '9/hour'\n{settings}"))).await;
        let headers: Vec<_> = tenant
            .map(|tenant| ("x-tenant", tenant))
            .into_iter()
            .chain([("x-api-key", "k")])
            .collect();
        app.visit(&headers).await;
        let values = top(&app, 0, "spending").await["values"].take();
        let done = app.post("ban", json!({ "policy": "p", "values": values })).await;
        assert_eq!(
            (app.visit(&headers).await, &done["standing"]["used"]),
            (403, &json!(1)),
            "{settings}: {values}"
        );
    }
}

#[tokio::test]
async fn a_refusal_with_no_key_and_one_by_a_ban_everywhere_are_listed() {
    let app = App::start(&one_policy("limit = '9/hour'\nkey = 'tenant'\nmissing = 'reject'")).await;
    assert_eq!(app.visit(&[]).await, 400);
    app.post("ban-everywhere", json!({ "value": "ip=127.0.0.0/8" })).await;
    assert_eq!(app.visit(&[("x-tenant", "acme")]).await, 403);
    let latest = app.get("refusals").await["refusals"].take();
    assert_eq!(
        [&latest[0]["policy"], &latest[0]["reason"], &latest[0]["caller"]["ip"]],
        ["*", "banned", "127.0.0.1"]
    );
    assert!(latest[1]["reason"] == "identity-missing" && latest[1]["caller"].is_null());
    let found = app.post("why", json!({ "values": ["127.0.0.1"] })).await;
    assert_eq!([&found["standings"][0]["refused"], &found["standings"][0]["banned"]], [true; 2]);
}

#[tokio::test]
async fn an_adaptive_policy_lists_its_callers_too() {
    let app = App::start(&one_policy("algorithm = 'adaptive'\nkey = 'tenant'")).await;
    app.visit(&[("x-tenant", "acme")]).await;
    assert_eq!(top(&app, 0, "spending").await["label"], "tenant=acme");
}

#[tokio::test]
async fn a_handlers_checks_count_by_their_cost_and_have_usage_by_day() {
    let settings = "key = 'manual'\nlimit = '100/hour'\nmeter = true";
    let app =
        App::with(&one_policy(settings), |admin| admin.token(crate::TOKEN).show(["manual"])).await;
    for (user, cost) in [("ada", 1), ("ada", 1), ("bob", 30)] {
        drop(app.limiter.check("p", Caller::from(user).cost(cost)).await.unwrap());
    }
    let first = top(&app, 0, "spending").await;
    assert_eq!((&first["label"], &first["count"]), (&json!("manual=bob"), &json!(30)));
    app.limiter.flush().await.unwrap();
    assert_eq!(
        app.post("status", json!({ "policy": "p", "values": first["values"] })).await["remaining"],
        70
    );
    assert_eq!(
        app.post("usage", json!({ "policy": "p", "values": first["values"] })).await["rows"][0]["used"],
        30
    );

    let (mut next, mut used) = (json!("0"), 0);
    while !next.is_null() {
        let mut page = app.post("usage", json!({ "policy": "p", "cursor": next })).await;
        used += page["rows"]
            .as_array()
            .unwrap()
            .iter()
            .filter_map(|row| row["used"].as_u64())
            .sum::<u64>();
        next = page["next"].take();
    }
    assert_eq!(used, 32);
}

#[tokio::test]
async fn a_caller_with_a_hundredth_of_a_flood_tops_the_list() {
    let app = App::start(&one_policy("limit = '1000000/hour'")).await;
    for number in 0..100_000 {
        let address = Ipv4Addr::from(0xc612_0000 + if number % 100 == 0 { 0 } else { number });
        drop(app.limiter.check("p", std::net::IpAddr::from(address)).await.unwrap());
    }
    let first = top(&app, 0, "spending").await;
    assert_eq!(first["label"], "ip=198.18.0.0");
    assert!((0.002..0.03).contains(&first["share"].as_f64().unwrap()), "{first}");
}

#[tokio::test]
async fn orders_show_what_may_be_shown_and_a_ban_everywhere_names_what_it_refused() {
    let app = App::start(POLICIES).await;
    app.post("ban", json!({ "policy": "per-tenant", "values": ["acme"] })).await;
    app.post("ban", json!({ "policy": "per-ip", "values": ["10.0.0.9"] })).await;
    app.post("ban-everywhere", json!({ "value": "api_key=secret" })).await;
    let orders = app.get("orders").await;
    let labels: Vec<_> =
        orders["orders"].as_array().unwrap().iter().map(|order| &order["label"]).collect();
    assert_eq!(labels[1..], ["ip=10.0.0.9", "tenant=acme"]);
    assert!(!orders.to_string().contains("secret"));

    assert_eq!(app.visit(&[("x-tenant", "acme")]).await, 403);
    for _ in 0..120 {
        assert_eq!(app.visit(&[("x-api-key", "secret")]).await, 403);
    }
    let refusals = app.get("refusals").await;
    let refusals = refusals["refusals"].as_array().unwrap();
    assert_eq!(
        (&refusals[0]["values"][0], &refusals.last().unwrap()["policy"]),
        (labels[0], &json!("per-tenant"))
    );
    let banned = &app.get("callers").await["policies"][3];
    assert_eq!((&banned["policy"], &banned["refused"][0]["label"]), (&json!("*"), labels[0]));
    let why = app.post("why", json!({ "values": refusals[0]["values"] })).await;
    assert_eq!(why["standings"][0]["banned"], true);
}
