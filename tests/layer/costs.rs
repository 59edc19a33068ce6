use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use axum::body::Body;
use axum::{Extension, Router, routing};
use futures_util::{StreamExt, stream};
use tokio::time::Instant;
use tower::{Layer, service_fn};
use tower_quota::{Cost, Limiter, MemoryStore, RateLimitLayer, RunningCost};
use tower_quota_tests::api::{Api, call, get, handler, now, one, policies, policy, send};
use tower_quota_tests::logs::Logs;
use tower_quota_tests::remote::{Link, Remote};
use tower_quota_tests::server::{client, eventually, serve};

const TOKENS: &str = "limit = '1000/100s'; unit = 'tokens'; cost = 100";

fn spent(api: &Api, method: &str, uri: &str) -> u64 {
    api.advance(1000.0);
    100 - api.send(&call(method, uri)).items("ratelimit", ["r", "t"])[0].1
}

#[test]
fn the_first_matching_price_counts_and_a_spelling_never_lowers_it() {
    let costs = "costs = [{ paths = '/free/{*x}', cost = 0 }, { paths = '/export', cost = 20 }, { methods = 'POST', cost = 5 }]";
    let api = Api::new(&one(&format!("limit = '100/min'; cost = 2; {costs}")));
    assert_eq!(
        [("GET", "/"), ("POST", "/"), ("POST", "/export"), ("GET", "/free/a")]
            .map(|(method, uri)| spent(&api, method, uri)),
        [2, 5, 20, 0]
    );
    assert_eq!(
        ["/%65xport", "/free/../export", "/a/../free/a"].map(|uri| spent(&api, "GET", uri)),
        [20, 20, 2]
    );
}

#[test]
fn a_requests_cost_prices_the_policies_in_its_units() {
    let api = Api::new(&(one(TOKENS) + &policy("calls", "limit = '10/100s'")));
    let reply = api.send(&get("/").with(Cost::new("Tokens", 400)));
    assert_eq!(reply.field("ratelimit"), r#""p";r=600;t=60, "calls";r=9;t=90"#);
    assert_eq!(
        reply.field("ratelimit-policy"),
        r#""p";q=1000;w=100;qu="tokens", "calls";q=10;w=100"#
    );
}

#[test]
fn a_responses_cost_refunds_or_becomes_debt_and_its_own_fields_show_it() {
    let api = Api::new(&one(TOKENS));
    assert_eq!(
        api.send(&get("/").settled_at("tokens", 30)).field("ratelimit"),
        r#""p";r=970;t=97"#
    );
    assert_eq!(
        api.send(&get("/").settled_at("tokens", 1470)).field("ratelimit"),
        r#""p";r=0;t=60"#
    );
    assert_eq!(api.send(&get("/")).retry_after(), 60);
}

#[test]
fn a_plain_policy_can_be_repriced_too() {
    let api = Api::new(&one("limit = '2/min'"));
    assert_eq!(api.admitted(&get("/").settled_at("requests", 0), 9), 9);
    assert_eq!(api.admitted(&get("/").settled_at("requests", 2), 9), 1);
}

#[test]
fn a_budget_with_no_price_up_front_refuses_once_in_debt() {
    let api = Api::new(&one("limit = '1000/100s'; unit = 'tokens'; cost = 0"));
    assert_eq!(api.admitted(&get("/").settled_at("tokens", 600), 5), 2);
}

#[test]
fn a_unit_that_no_policy_has_draws_one_warning() {
    let (logs, api) = (Logs::capture(), Api::new(&one(TOKENS)));
    api.admitted(&get("/").with(Cost::new("tokens", 1).with("tokns", 5)).settled_at("rows", 1), 3);
    assert_eq!(
        [logs.with("\"tokns\"").len(), logs.with("\"rows\"").len(), logs.with("WARN").len()],
        [1, 1, 2]
    );
}

#[test]
fn a_refund_after_the_window_has_turned_mints_no_quota() {
    let api = Api::new(&one("limit = '2/min'; algorithm = 'fixed-window'; count_statuses = 401"));
    let mut slow = api.start(&get("/"));
    api.advance(60.0);
    assert_eq!(api.admitted(&get("/").answered(401), 2), 2);
    assert_eq!(slow.reply().unwrap().field("ratelimit"), r#""p";r=0;t=60"#);
}

#[tokio::test]
async fn a_running_total_settles_when_the_body_ends_or_the_client_disconnects() {
    let generate = |endless: bool| {
        routing::get(async move || {
            let total = RunningCost::new(Cost::new("tokens", 10));
            let counter = total.clone();
            let words = stream::iter(0..3)
                .map(move |_| (counter.add("tokens", 80), Ok::<_, Infallible>("word ")).1);
            (
                Extension(total),
                Body::from_stream(words.chain(stream::pending().take(endless.into()))),
            )
        })
    };
    let api = Api::new(&one(TOKENS));
    let address = serve(
        Router::new()
            .route("/ends", generate(false))
            .route("/endless", generate(true))
            .layer(api.layer.clone()),
    )
    .await;
    let remaining =
        async || api.layer.limiter().status("p", "127.0.0.1").await.unwrap().unwrap().remaining;

    let text =
        client().get(format!("http://{address}/ends")).send().await.unwrap().text().await.unwrap();
    assert_eq!((&*text, remaining().await), ("word word word ", 750));

    let mut open = client().get(format!("http://{address}/endless")).send().await.unwrap();
    open.chunk().await.unwrap();
    assert_eq!(remaining().await, 650);
    drop(open);
    eventually("the total is settled", async || remaining().await == 500).await;
}

#[test]
fn a_price_can_depend_on_an_identity() {
    let costs = "costs = [{ paths = '/chat', when = { model = 'large' }, cost = 20 }, { when = { model = true }, cost = 5 }]";
    let api = Api::new(&format!(
        "identity.model = 'query:model'\n{}",
        one(&format!("limit = '100/min'; {costs}"))
    ));
    assert_eq!(
        ["/chat?model=large", "/?model=large", "/chat?model=small", "/chat"]
            .map(|uri| spent(&api, "GET", uri)),
        [20, 5, 5, 1]
    );
}

#[test]
fn a_permit_that_is_settled_in_an_unknown_unit_draws_a_warning() {
    let (logs, api) = (Logs::capture(), Api::new(&one(TOKENS)));
    let permit = now(api.layer.limiter().check("p", "192.0.2.1"));
    permit.unwrap().settle_with(&Cost::new("tokns", 1));
    assert_eq!(logs.with("\"tokns\"").len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_response_waits_for_a_remote_store_only_if_its_headers_will_show_a_new_price() {
    for (mode, price, milliseconds, header) in [
        ("enforce", 30, 2, r#""p";r=970;t=97"#),
        ("enforce", 100, 1, r#""p";r=900;t=90"#),
        ("shadow", 30, 1, ""),
    ] {
        let link = Arc::<Link>::default();
        link.is_slow.store(true, Relaxed);
        let file = policies(&one(&format!("{TOKENS}; count_statuses = 200; mode = '{mode}'")));
        let limiter = Limiter::builder(file).store(Remote(MemoryStore::new(), link)).build();
        let (service, start) =
            (RateLimitLayer::from(limiter).layer(service_fn(handler)), Instant::now());
        let reply = send(&service, &get("/").settled_at("tokens", price)).await;
        assert_eq!(
            (start.elapsed().as_millis(), &*reply.field("ratelimit")),
            (milliseconds, header)
        );
    }
}

#[test]
fn a_stream_needs_no_runtime_and_has_no_ceiling_when_unlimited() {
    for (limit, remaining) in [("1000/100s", Some(990)), ("unlimited", None)] {
        let settings = format!(
            "limit = '1/100s'; unit = 'tokens'; cost = 1; meter = true; overrides = {{ '192.0.2.1' = '{limit}' }}"
        );
        let (layer, total) = (
            RateLimitLayer::new(policies(&one(&settings))),
            RunningCost::new(Cost::new("tokens", 10)),
        );
        let answer = |_| {
            let response =
                http::Response::builder().extension(total.clone()).body(Body::from("words"));
            std::future::ready(Ok(response.unwrap()))
        };
        assert_eq!(now(send(&layer.layer(service_fn(answer)), &get("/"))).body, "words");
        assert_eq!(total.remaining("tokens"), remaining);
    }
}
