//! One odd answer teaches nothing for long, and quotas that are mixed up are noticed.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use axum::{Router, routing};
use futures_util::{StreamExt, stream};
use http::HeaderMap;
use reqwest_middleware::{ClientBuilder, Extension};
use tower_quota_client::{Pacer, Partition, Why};
use tower_quota_tests::api::get;
use tower_quota_tests::logs::Logs;
use tower_quota_tests::server::serve;

use crate::network::{Network, pacer, response};

/// How long 700 requests take when the answers `at` are `odd` and the others count down from 800.
async fn job(
    tasks: usize,
    unit: &'static str,
    at: Range<usize>,
    odd: (u16, &'static str, &'static str),
) -> f64 {
    let network = Network::to_script(move |n, _| {
        let policy = format!("ratelimit-policy: \"p\";q=1000;w=3600;qu=\"{unit}\"");
        match n {
            _ if at.contains(&n) => response(odd.0, &format!("{policy}\n{}", odd.1), odd.2),
            _ => response(200, &format!("{policy}\nratelimit: \"p\";r={};t=3000", 800 - n), ""),
        }
    });
    let (network, pacer) = (network.with_latency(1, 1), pacer());
    let send = async |_| assert_eq!(network.send(&pacer, &get("/")).await.1, None, "{odd:?}");
    stream::iter(0..700).for_each_concurrent(tasks, send).await;
    network.elapsed()
}

#[tokio::test(start_paused = true)]
async fn one_odd_answer_or_refusal_stalls_no_job() {
    let named = r#"{"policy": "p"}"#;
    for odd in [
        (200, "ratelimit: \"p\";r=3;t=3000", ""),
        (200, "ratelimit: \"p\";r=0;t=3000", ""),
        (200, "ratelimit: \"p\";r=500;t=3000", ""),
        (429, "ratelimit: \"p\";r=180;t=3000\nretry-after: 1", named),
        (429, "ratelimit: \"p\";r=790;t=3000", named),
        (429, "ratelimit: \"p\";r=0;t=3000\nretry-after: 1", named),
    ] {
        for (tasks, unit) in [(1, "requests"), (16, "requests"), (1, "tokens"), (16, "tokens")] {
            let took = job(tasks, unit, 10..11, odd).await;
            assert!(took < 3.0 + 1.4 / tasks as f64, "{odd:?}, {tasks} tasks, {unit}: {took}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn nor_does_an_odd_first_answer_or_a_run_of_them() {
    for (at, fields) in [
        (0..1, "ratelimit: \"p\";r=0;t=3000"),
        (0..1, "ratelimit: \"p\";r=3;t=3000"),
        (40..42, "ratelimit: \"p\";r=3;t=3000"),
        (40..44, "ratelimit: \"p\";r=3;t=3000"),
    ] {
        for tasks in [1, 16] {
            let took = job(tasks, "requests", at.clone(), (200, fields, "")).await;
            assert!(took < 10.0 + 1.4 / tasks as f64, "{at:?} {fields}, {tasks} tasks: {took}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_fall_that_is_real_costs_one_probe_and_a_retry_after_none() {
    let falls = |status, fields| {
        Network::to_script(move |n, _| match n {
            ..5 => response(200, "ratelimit: \"p\";r=4000;t=3000", ""),
            _ => response(status, fields, ""),
        })
    };
    for (network, sent) in [
        (falls(200, "ratelimit: \"p\";r=0;t=3000"), 7),
        (falls(429, "ratelimit: \"p\";r=0;t=3000\nretry-after: 3000"), 6),
    ] {
        let (pacer, mut last) = (pacer(), None);
        for _ in 0..20 {
            last = network.send(&pacer, &get("/")).await.1;
        }
        assert_eq!((network.times().len(), last.unwrap().why), (sent, Why::WaitTooLong));
    }
}

/// Whether the pacer warns when two clients with these keys send in this order. Each key has `left`
/// requests, and the key "b" a thousand more.
async fn warns(keys: [&str; 2], left: usize, order: &[usize], partitioned: bool) -> bool {
    let spent = Arc::new([(); 2].map(|()| AtomicUsize::new(0)));
    let answer = async move |headers: HeaderMap| {
        let key = usize::from(headers["authorization"] == "b");
        let left = left + 1000 * key - 1 - spent[key].fetch_add(1, SeqCst);
        [("x-ratelimit-remaining", left.to_string()), ("x-ratelimit-reset", "3000".to_owned())]
    };
    let url = format!("http://{}/", serve(Router::new().route("/", routing::get(answer))).await);
    let (logs, pacer) = (Logs::capture(), pacer());
    let before = logs.with("`Partition`").len();
    let clients = keys.map(|key| {
        let headers = HeaderMap::from_iter([(http::header::AUTHORIZATION, key.parse().unwrap())]);
        let client =
            reqwest::Client::builder().no_proxy().default_headers(headers).build().unwrap();
        let builder = ClientBuilder::new(client).with(Pacer::clone(&pacer));
        if partitioned { builder.with_init(Extension(Partition::new(key))) } else { builder }
            .build()
    });
    for &client in order {
        let sent = clients[client].get(&url).send().await;
        assert!(sent.is_ok() || !partitioned);
    }
    logs.with("`Partition`").len() == before + 1
}

#[tokio::test]
async fn clients_whose_credentials_cannot_be_seen_are_told_to_set_a_partition() {
    let in_turn = [0, 1, 0, 1, 0, 1, 0, 1];
    assert!(warns(["a", "b"], 100, &in_turn, false).await);
    assert!(warns(["a", "b"], 2, &[0, 0, 1, 1], false).await);
    assert!(!warns(["a", "a"], 100, &in_turn, false).await);
    assert!(!warns(["a", "b"], 100, &in_turn, true).await);
    assert!(!warns(["a", "b"], 2, &[0, 0, 1, 1], true).await);
}
