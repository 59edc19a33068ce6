//! What each dialect reads as.

use std::time::{Duration, SystemTime};

use tower_quota_wire::{Fields, Reader, Reported};

use crate::network::response;

/// Every response is dated 1,700,000,000, and this machine's clock is years off.
fn read(fields: &str) -> Fields {
    let dated = response(200, &format!("{fields}\ndate: Tue, 14 Nov 2023 22:13:20 GMT"), "");
    Fields::read(dated.headers(), SystemTime::UNIX_EPOCH + Duration::from_secs(1_000_000_000))
}

fn show(quota: &Reported) -> String {
    let seconds = |span: Option<Duration>| span.map(|span| span.as_secs_f64().to_string());
    let count = |count: Option<u64>| count.map(|count| count.to_string());
    let flag = |flag: bool| flag.then(String::new);
    let parts = [
        ("", Some(quota.name.clone()).filter(|name| !name.is_empty())),
        ("r=", count(quota.remaining)),
        ("t=", seconds(quota.reset)),
        ("q=", count(quota.limit)),
        ("w=", seconds(quota.window)),
        ("qu=", quota.unit.clone()),
        ("c=", count(quota.cost)),
        ("pk=", quota.partition.as_ref().map(|bytes| bytes.escape_ascii().to_string())),
        ("gradual", flag(quota.gradual)),
        ("per-object", flag(quota.per_object)),
    ];
    parts
        .into_iter()
        .filter_map(|(label, value)| Some(format!("{label}{}", value?)))
        .collect::<Vec<_>>()
        .join(" ")
}

fn assert_reads(table: &[(&str, &str)]) {
    for (fields, expected) in table {
        assert_eq!(
            read(fields).quotas.iter().map(show).collect::<Vec<_>>().join(", "),
            *expected,
            "{fields}"
        );
    }
}

#[test]
fn ietf_drafts() {
    assert_reads(&[
        (
            "ratelimit-limit: 100\nratelimit-remaining: 50\nratelimit-reset: 5\nratelimit-policy: 9;w=1, 100;w=10",
            "r=50 t=5 q=100 w=10",
        ),
        (
            "ratelimit: limit=100, remaining=50, reset=5\nratelimit-policy: 100;w=10",
            "r=50 t=5 q=100 w=10",
        ),
        ("ratelimit: limit=100, reset=5", "t=5 q=100"),
        (
            "ratelimit: \"100-in-1min\"; r=99; t=60\nratelimit-policy: \"100-in-1min\"; q=100; w=60; pk=:YQ==:",
            "100-in-1min r=99 t=60 q=100 w=60 pk=a",
        ),
        ("ratelimit: \"a\";r=20;t=20, \"b\";r=0;t=30", "a r=20 t=20, b r=0 t=30"),
        ("ratelimit: \"a\";r=20;t=20\nratelimit: \"b\";r=0;t=30", "a r=20 t=20, b r=0 t=30"),
        (
            "ratelimit: \"default\";r=50;t=30\nratelimit-policy: \"burst\";q=100;w=60",
            "default r=50 t=30",
        ),
        (
            "ratelimit: \"c\";r=3\nratelimit-policy: \"c\";q=10;qu=\"concurrent-requests\"",
            "c r=3 q=10 qu=concurrent-requests",
        ),
        (
            "ratelimit: Api;a=50;w=30;c=2;x=?1\nratelimit-policy: \"api\";q=100;w=60;qu=\"requests\"",
            "api r=50 t=30 q=100 w=60 c=2",
        ),
        ("ratelimit: \"global-app-quota\";t=3200", "global-app-quota t=3200"),
        ("ratelimit: \"a\";r=1;t=2\nx-ratelimit-remaining: 1", "a r=1 t=2"),
    ]);
}

#[test]
fn a_reset_is_read_by_its_shape_and_against_the_responses_date() {
    for reset in [
        "30",
        "30.0",
        "1700000030",
        "1700000030000",
        "Tue, 14 Nov 2023 22:13:50 GMT",
        "2023-11-14T22:13:50Z",
        "2023-11-14T23:13:50+01:00",
    ] {
        assert_reads(&[(
            &format!("x-ratelimit-remaining: 7\nx-ratelimit-reset: {reset}"),
            "r=7 t=30",
        )]);
    }
    assert_reads(&[
        ("x-ratelimit-remaining: 7\nx-ratelimit-reset: 2023-11-14T22:14Z", "r=7 t=40"),
        ("x-ratelimit-remaining: 7\nx-ratelimit-reset: 1600000000", "r=7 t=0"),
    ]);
}

#[test]
fn apis_own_dialects() {
    assert_reads(&[
        // GitHub, GitLab, Discord, X, Reddit, Envoy, Docker Hub, Shopify, OpenAI and Anthropic.
        (
            "x-ratelimit-limit: 5000\nx-ratelimit-remaining: 4999\nx-ratelimit-reset: 1700003600\nx-ratelimit-resource: core",
            "core r=4999 t=3600 q=5000",
        ),
        (
            "ratelimit-limit: 60\nratelimit-remaining: 67\nratelimit-reset: 1700000040\nratelimit-name: throttle_api",
            "throttle_api r=67 t=40 q=60",
        ),
        (
            "x-ratelimit-limit: 10\nx-ratelimit-remaining: 0\nx-ratelimit-reset: 1700000065.123\nx-ratelimit-reset-after: 64.57\nx-ratelimit-bucket: abcd",
            "abcd r=0 t=64.57 q=10 per-object",
        ),
        (
            "x-rate-limit-limit: 900\nx-rate-limit-remaining: 847\nx-rate-limit-reset: 1700000900",
            "r=847 t=900 q=900",
        ),
        (
            "x-ratelimit-remaining: 599.0\nx-ratelimit-used: 1\nx-ratelimit-reset: 600",
            "r=599 t=600",
        ),
        (
            "x-ratelimit-limit: 10, 10;w=1;name=\"per-ip\", 1000;w=3600\nx-ratelimit-remaining: 9\nx-ratelimit-reset: 1",
            "r=9 t=1 q=10 w=1",
        ),
        ("ratelimit-limit: 100;w=21600\nratelimit-remaining: 76;w=21600", "r=76 q=100 w=21600"),
        ("x-shopify-shop-api-call-limit: 32/40", "r=8 t=16 q=40 w=20 gradual"),
        // Azure's, and headers that a gateway has sent twice.
        ("x-ms-ratelimit-remaining-subscription-reads: 11999", "subscription-reads r=11999"),
        (
            "x-ms-ratelimit-remaining-resource: Microsoft.Compute/Get3Min;159,Microsoft.Compute/Get30Min;0",
            "microsoft.compute/get3min r=159, microsoft.compute/get30min r=0",
        ),
        (
            "x-ratelimit-limit-tokens: -1\nx-ratelimit-remaining-tokens: -1\nx-ratelimit-reset-tokens: 0",
            "",
        ),
        ("x-shopify-shop-api-call-limit: 32/40, 32/40", "r=8 t=16 q=40 w=20 gradual"),
        ("ratelimit: \"a\";r=5;t=2, \"a\";r=5;t=2", "a r=5 t=2"),
        (
            "x-ratelimit-limit-requests: 60\nx-ratelimit-remaining-requests: 59\nx-ratelimit-reset-requests: 8.64s\n\
             x-ratelimit-remaining-tokens: 149984\nx-ratelimit-reset-tokens: 6m0s",
            "requests r=59 t=8.64 q=60 gradual, tokens r=149984 t=360 qu=tokens gradual",
        ),
        (
            "x-ratelimit-remaining-tokens: 1\nx-ratelimit-reset-tokens: 6ms",
            "tokens r=1 t=0.006 qu=tokens gradual",
        ),
        (
            "anthropic-ratelimit-input-tokens-limit: 40000\nanthropic-ratelimit-input-tokens-remaining: 38000\n\
             anthropic-ratelimit-input-tokens-reset: 2023-11-14T22:13:23Z",
            "input-tokens r=38000 t=3 q=40000 qu=input-tokens gradual",
        ),
    ]);
}

#[test]
fn malformed_and_cached_fields_are_ignored() {
    assert_reads(&[
        ("ratelimit: \"a\";r=-1;t=5, \"b\";r=\"x\", \"c\";r=1;t=2", "c r=1 t=2"),
        (
            "ratelimit: \"a;r=1\nratelimit: \"b\";r=1;t=2\nratelimit-policy: \"b\";q=x, \"b\";q=5;w=0",
            "b r=1 t=2 q=5",
        ),
        ("x-ratelimit-remaining: -1\nx-shopify-shop-api-call-limit: 1/0", ""),
        ("x-ratelimit-remaining: 1\nx-ratelimit-reset: soon\nx-ratelimit-limit: 1e3", "r=1"),
        ("ratelimit: \"a\";r=0;t=5\nage: 12", ""),
        ("ratelimit: \"a\";r=0;t=5\nage: 0", "a r=0 t=5"),
    ]);
}

#[test]
fn retry_after_in_every_form() {
    for (fields, expected) in [
        ("retry-after: 120", Some(120.0)),
        ("retry-after: 2.5", Some(2.5)),
        ("retry-after: Tue, 14 Nov 2023 22:13:50 GMT", Some(30.0)),
        ("retry-after: Tuesday, 14-Nov-23 22:13:50 GMT", Some(30.0)),
        ("retry-after: Tue Nov 14 22:13:50 2023", Some(30.0)),
        ("retry-after: Sun Nov  6 08:49:37 1994", Some(0.0)),
        ("retry-after: 3\nretry-after: 9", Some(9.0)),
        ("retry-after: 1\nx-ms-retry-after-ms: 900\nretry-after-ms: 787", Some(0.787)),
        ("retry-after: 1\nx-ms-retry-after-ms: 900", Some(0.9)),
        ("retry-after: 1m0s", Some(60.0)),
        ("retry-after: -5", None),
        ("retry-after: inf", None),
    ] {
        assert_eq!(read(fields).retry_after.map(|wait| wait.as_secs_f64()), expected, "{fields}");
    }
}

#[test]
fn refusals_give_their_reason_their_reach_and_their_wait() {
    for (fields, body, expected) in [
        (
            "stripe-rate-limited-reason: global-rate",
            "",
            "Rate Account None Some(\"global-rate\") None",
        ),
        (
            "stripe-rate-limited-reason: endpoint-concurrency",
            "",
            "Concurrency Endpoint None Some(\"endpoint-concurrency\") None",
        ),
        (
            "stripe-rate-limited-reason: resource-specific",
            "",
            "Rate Object None Some(\"resource-specific\") None",
        ),
        (
            "x-ratelimit-global: true",
            r#"{"retry_after": 64.57}"#,
            "Rate Account Some(64.57s) None None",
        ),
        (
            "ratelimit: \"a\";r=20;t=50, \"b\";r=0;t=30",
            "",
            "Rate Account Some(30s) None Some(\"b\")",
        ),
        (
            "retry-after: 1",
            r#"{"reason": "a\u001b[2J", "violated-policies": ["b"]}"#,
            "Rate Account Some(1s) Some(\"a[2J\") Some(\"b\")",
        ),
    ] {
        let refusal = response(429, fields, "");
        let (status, headers) = (refusal.status(), refusal.headers());
        let (_, read) = Reader::default().read(status, headers, body.as_bytes(), SystemTime::now());
        let read = read.unwrap();
        assert_eq!(
            format!(
                "{:?} {:?} {:?} {:?} {:?}",
                read.signal, read.reach, read.wait, read.reason, read.policy
            ),
            expected
        );
    }
}
