//! `/v1/admit` and `/v1/check`.

use std::collections::HashSet;

use serde_json::{Value, json};
use tower_quota_tests::api::{Api, get, one, policy};
use tower_quota_tests::redis::Redis;

use crate::{CALLER, Service, reply, request};

async fn admitted(service: &Service, name: &str, fields: Value) -> usize {
    let mut count = 0;
    for _ in 0..10 {
        count += usize::from(service.call(name, fields.clone()).await["admitted"] == true);
    }
    count
}

#[tokio::test]
async fn an_app_is_told_to_send_what_the_layer_would() {
    let file = format!("headers = ['draft-11', 'x-ratelimit']\n{}", one("limit = '2/min'"));
    let (service, layer) = (Service::start(&file).await, Api::new(&file));
    for _ in 0..3 {
        let sent = layer.send(&get("/").from(CALLER));
        let lines = sent.headers.keys().map(|name| (name.as_str(), sent.field(name.as_str())));
        let headers: Value = lines.collect();
        let expected = match sent.status {
            200 => json!({ "admitted": true, "headers": headers }),
            _ => {
                json!({ "admitted": false, "headers": headers, "status": 429, "body": sent.json() })
            }
        };
        assert_eq!(service.admit("/").await, expected);
    }
}

#[tokio::test]
async fn every_field_of_a_request_counts() {
    let service = Service::start(
        &[
            "identity = { tenant = 'extension', plan = 'extension', key = 'header:x-key', page = 'query:page' }\n\
             client_ip.trusted_proxies = '10.0.0.1'\n",
            &policy("own", "limit = '1/hour'; paths = '/own'; key = 'tenant'; plans.pro = '2/hour'"),
            &policy("read", "limit = '3/hour'; paths = '/read'; key = ['key', 'page']"),
            &policy("route", "limit = '4/hour'; methods = 'PUT'; key = 'route'"),
            &policy("priced", "limit = '50/hour'; paths = '/priced'; unit = 'tokens'; cost = 50"),
        ]
        .concat(),
    )
    .await;
    let proxied = json!({ "x-forwarded-for": ["203.0.113.9", CALLER] });
    for (fields, expected) in [
        (json!({ "path": "/own", "identity": { "tenant": 1 }, "route": null }), 1),
        (json!({ "path": "/OWN.json", "identity": { "tenant": "1" } }), 0),
        (json!({ "path": "/own", "identity": { "tenant": 2, "plan": "pro" } }), 2),
        (json!({ "path": "/own", "identity": { "tenant": 3 }, "limits": { "own": "5/hour" } }), 5),
        (
            json!({ "path": "/own", "identity": { "tenant": 4 }, "limits": { "own": { "limit": "1/hour", "burst": 6 } } }),
            6,
        ),
        (json!({ "path": "/read?page=1", "headers": { "X-Key": "a" } }), 3),
        (
            json!({ "path": "http://example.com/read?page=01&q=a b", "headers": { "x-key": ["a"] } }),
            0,
        ),
        (json!({ "path": "/read?page=1", "headers": { "x-key": "é" } }), 3),
        (json!({ "method": "put", "route": "/a/{id}" }), 4),
        (json!({ "method": "PUT", "route": "/b/{id}" }), 4),
        (json!({ "path": "/priced", "cost": { "tokens": 10.0 } }), 5),
        (json!({ "path": "/priced", "ip": "10.0.0.1", "headers": proxied }), 0),
    ] {
        assert_eq!(
            admitted(&service, "admit", request(fields.clone())).await,
            expected,
            "{fields}"
        );
    }
}

#[tokio::test]
async fn bytes_count_as_a_request_declares_them() {
    let file = |side| one(&format!("limit = '1000/hour'; count_bytes = '{side}'"));
    let service = Service::start(&file("request")).await;
    let upload = |headers| request(json!({ "method": "POST", "headers": headers }));
    assert_eq!(admitted(&service, "admit", upload(json!({ "content-length": 300 }))).await, 3);
    assert_eq!(service.call("admit", upload(json!({}))).await["status"], 411);
    let error = Service::with(&file("both"), |builder| builder).await.err().unwrap();
    assert!(error.to_string().contains("bytes of responses"), "{error}");
}

#[tokio::test]
async fn a_callers_dates_move_its_periods() {
    let yearly = |name, key| policy(name, &format!("limit = '5/year'; key = '{key}'"));
    let service = Service::start(&format!(
        "identity.id = 'extension'\n{}{}",
        yearly("a", "id"),
        yearly("b", "manual")
    ))
    .await;
    let mut resets = HashSet::new();
    for (id, (field, value)) in [
        ("start_date", json!(null)),
        ("start_date", json!("2020-07-01")),
        ("billing_day", json!(20)),
    ]
    .into_iter()
    .enumerate()
    {
        let admit =
            service.call("admit", request(json!({ "identity": { "id": id }, field: value }))).await;
        let check = service.call("check", json!({ "policy": "b", "key": id, field: value })).await;
        let [admit, check] = [admit, check]
            .map(|answer| answer["headers"]["ratelimit"].as_str().unwrap()[3..].to_owned());
        assert!(admit == check && resets.insert(admit), "{check}");
    }
}

fn manual() -> String {
    policy("a", "limit = '6/hour'; key = 'manual'; plans.pro = '8/hour'")
        + &policy("b", "limit = '2/hour'; key = 'manual'")
        + &policy("layer", "limit = '1/hour'")
}

#[tokio::test]
async fn checks_spend_from_all_their_policies_or_from_none() {
    let service = Service::start(&manual()).await;
    let batch =
        json!({ "checks": [{ "policy": "a", "key": "k" }, { "policy": "b", "key": ["k", 7] }] });
    for (fields, expected) in [
        (batch, 2),
        (json!({ "policy": "a", "key": "k", "cost": 2 }), 2),
        (json!({ "policy": "b", "key": ["k", 8] }), 2),
        (json!({ "policy": "a", "key": "p", "plan": "pro" }), 8),
        (json!({ "policy": "a", "key": "u", "limit": "unlimited" }), 10),
    ] {
        assert_eq!(admitted(&service, "check", fields.clone()).await, expected, "{fields}");
    }
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn a_check_at_a_known_price_is_one_call_to_redis() {
    let redis = Redis::start();
    let store = format!("store.redis = {{ url = '{}', timeout = '10s' }}\n", redis.url());
    let service = Service::start(&(store + &manual())).await;
    service.call("check", json!({ "policy": "a", "key": "first" })).await;
    let before = redis.script_calls();
    for key in 0..100 {
        service.call("check", json!({ "policy": "a", "key": key })).await;
    }
    // The rest is the polling for orders.
    assert!((100..150).contains(&(redis.script_calls() - before)));
}

#[tokio::test]
async fn a_check_has_a_permit_only_for_an_estimate() {
    let service = Service::start(&manual()).await;
    assert!(
        service.call("check", json!({ "policy": "a", "key": CALLER })).await["permit"].is_null()
    );
    let estimate = service
        .call("check", json!({ "policy": "a", "key": CALLER, "cost": 5, "estimate": true }))
        .await;
    service
        .call(
            "settle",
            json!({ "permit": estimate["permit"], "status": 200, "cost": { "requests": 2 } }),
        )
        .await;
    assert_eq!(service.used("a").await, 3);
}

#[tokio::test]
async fn bad_input_names_its_field_and_spends_nothing() {
    let service = Service::start(&format!("identity.key = 'bearer'\n{}", manual())).await;
    let good = json!({ "policy": "a", "key": CALLER });
    for (name, fields, field) in [
        ("admit", json!({ "path": "/", "ip": CALLER }), "method"),
        ("admit", request(json!({ "method": "GE T" })), "method"),
        ("admit", request(json!({ "path": "login" })), "path"),
        ("admit", request(json!({ "path": "" })), "path"),
        ("admit", request(json!({ "ip": "localhost" })), "ip"),
        ("admit", request(json!({ "ip": null })), "ip"),
        ("admit", request(json!({ "headers": [] })), "headers"),
        ("admit", request(json!({ "headers": { "a b": "c" } })), "headers.a b"),
        ("admit", request(json!({ "headers": { "a": ["b", "c\n"] } })), "headers.a[1]"),
        ("admit", request(json!({ "identity": { "key": "k" } })), "identity.key"),
        ("admit", request(json!({ "identity": { "user": {} } })), "identity.user"),
        ("admit", request(json!({ "limits": { "layer": "fast" } })), "limits.layer"),
        ("admit", request(json!({ "billing_day": 32 })), "billing_day"),
        ("admit", request(json!({ "start_date": "soon" })), "start_date"),
        ("admit", request(json!({ "cost": 5 })), "cost"),
        ("admit", request(json!({ "cost": { "tokens": -1 } })), "cost.tokens"),
        ("admit", request(json!({ "cost": { "tokens": 1e30 } })), "cost.tokens"),
        ("admit", request(json!({ "cots": {} })), "cots"),
        ("check", json!({ "policy": "layer", "key": "k" }), "policy"),
        ("check", json!({ "policy": "a", "key": [] }), "key"),
        ("check", json!({ "checks": [] }), "checks"),
        ("check", json!({ "checks": [good, good] }), "checks[1].policy"),
        (
            "check",
            json!({ "checks": [good, { "policy": "b", "key": "k", "cost": 0.5 }] }),
            "checks[1].cost",
        ),
        ("settle", json!({ "permit": "p" }), "status"),
        ("settle", json!({ "permit": "p", "status": 600 }), "status"),
        ("renew", json!({ "permit": 7 }), "permit"),
    ] {
        let reply = service.try_call(name, fields).await;
        assert_eq!((reply.status, &reply.json()["field"]), (400, &json!(field)), "{}", reply.body);
        assert_eq!(reply.field("content-type"), "application/problem+json");
    }
    let deep = format!(r#"{{"method":{}"#, "[".repeat(100_000));
    for body in
        [&b""[..], b"[]", b"{", b"\xff", deep.as_bytes(), br#"{"policy":"a","key":"k","key":"l"}"#]
    {
        let call = service
            .post("/v1/check")
            .header("content-type", "application/json")
            .body(body.to_vec());
        assert_eq!(reply(call).await.status, 400);
    }
    assert_eq!([service.used("a").await, service.used("layer").await], [0, 0]);
}

#[tokio::test]
async fn the_openapi_document_has_the_paths_and_fields_that_are_served() {
    let service = Service::start(&manual()).await;
    let document = reply(service.get("/v1/openapi.json")).await.json();
    for (path, item) in document["paths"].as_object().unwrap() {
        let call = if item["post"].is_object() { service.post(path) } else { service.get(path) };
        let reply = reply(call).await;
        assert!(
            reply.status != 405 && (path == "/metrics" || !reply.body.contains("nothing at")),
            "{path}"
        );
    }
    let permit = &service
        .call("check", json!({ "policy": "b", "key": "k", "estimate": true }))
        .await["permit"];
    for (name, schema, required) in [
        ("admit", "Admit", request(json!({}))),
        ("check", "Check", json!({ "policy": "a", "key": "k" })),
        ("renew", "Renew", json!({ "permit": permit })),
        ("settle", "Settle", json!({ "permit": permit, "status": 200 })),
    ] {
        let (schema, mut fields) = (&document["components"]["schemas"][schema], required.clone());
        assert_eq!(
            schema["required"].as_array().unwrap().len(),
            required.as_object().unwrap().len()
        );
        for field in schema["properties"].as_object().unwrap().keys() {
            fields[field] = required[field].clone();
        }
        service.call(name, fields).await;
    }
}
