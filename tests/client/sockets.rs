//! The reqwest middleware and a Hyper client, over real sockets and on the real clock.

use std::convert::Infallible;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use axum::response::Response;
use axum::{Router, middleware, routing};
use bytes::Bytes;
use futures_util::future::join_all;
use http_body_util::{BodyExt, Full};
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use reqwest_middleware::{ClientBuilder, ClientWithMiddleware};
use tower::{Layer, ServiceExt};
use tower_quota::RateLimitLayer;
use tower_quota_client::{GaveUp, PaceLayer, Pacer, RetrySafe, Why};
use tower_quota_tests::api::{one, policies};
use tower_quota_tests::model::RATE_ALGORITHMS;
use tower_quota_tests::server::{client, serve};

use crate::network::response;

fn paced() -> ClientWithMiddleware {
    ClientBuilder::new(client()).with(Pacer::default()).build()
}

/// A server's URL, and its count of refusals.
async fn limited(settings: &str) -> (String, Arc<AtomicUsize>) {
    let refused = Arc::new(AtomicUsize::new(0));
    let counter = Arc::clone(&refused);
    let count = move |response: Response| {
        std::future::ready(
            (counter.fetch_add((response.status() == 429).into(), SeqCst), response).1,
        )
    };
    let app = Router::new()
        .route("/", routing::any(async || "ok"))
        .layer(RateLimitLayer::new(policies(&one(settings))));
    (format!("http://{}/", serve(app.layer(middleware::map_response(count))).await), refused)
}

#[tokio::test(flavor = "multi_thread")]
async fn sixty_four_tasks_draw_no_refusal_under_any_algorithm() {
    let run = async |algorithm| {
        let ((url, refused), client) =
            (limited(&format!("limit = '60/2s'; algorithm = '{algorithm}'")).await, paced());
        let task = async |_| {
            for _ in 0..2 {
                assert_eq!(client.get(&url).send().await.unwrap().text().await.unwrap(), "ok");
            }
        };
        join_all((0..64).map(task)).await;
        assert_eq!(refused.load(SeqCst), 0, "{algorithm}");
    };
    join_all(RATE_ALGORITHMS.map(run)).await;
}

#[tokio::test]
async fn giving_up_leaves_the_last_response_whole_or_is_a_typed_error() {
    let (url, _) = limited("limit = '1/day'").await;
    let first = paced();
    first.get(&url).send().await.unwrap();
    let error = first.get(&url).send().await.unwrap_err();
    assert_eq!(
        GaveUp::from_error(&error).map(|gave_up| (gave_up.why, gave_up.attempts)),
        Some((Why::WaitTooLong, 0))
    );

    let last = paced().get(&url).send().await.unwrap();
    assert_eq!(
        (last.url().as_str(), last.extensions().get::<GaveUp>().unwrap().reason.as_deref()),
        (&*url, Some("ip-rate"))
    );
    let length = last.content_length();
    let body = last.text().await.unwrap();
    assert!(body.ends_with("\"retry_safe\":true}") && length == Some(body.len() as u64));
}

#[tokio::test]
async fn a_retry_carries_the_same_bytes_and_a_stream_is_sent_once() {
    let bodies = Arc::new(Mutex::new(Vec::new()));
    let seen = Arc::clone(&bodies);
    let every_other = async move |body: String| {
        let mut seen = seen.lock().unwrap();
        seen.push(body);
        response(if seen.len() % 2 == 1 { 429 } else { 200 }, "retry-after: 0", "answer")
    };
    let url =
        format!("http://{}/", serve(Router::new().route("/", routing::any(every_other))).await);

    assert_eq!(
        paced()
            .post(&url)
            .with_extension(RetrySafe)
            .body("by reqwest")
            .send()
            .await
            .unwrap()
            .status(),
        200
    );
    let hyper =
        PaceLayer::new(Pacer::default()).layer(Client::builder(TokioExecutor::new()).build_http());
    let answer = hyper
        .oneshot(http::Request::put(&url).body(Full::new(Bytes::from("by hyper"))).unwrap())
        .await
        .unwrap();
    assert_eq!(answer.into_body().collect().await.unwrap().to_bytes(), "answer");
    let stream =
        reqwest::Body::wrap_stream(futures_util::stream::iter([Ok::<_, Infallible>("streamed")]));
    let refused = paced().put(&url).body(stream).send().await.unwrap();
    assert_eq!(refused.extensions().get::<GaveUp>().unwrap().why, Why::BodyNotReplayable);
    assert_eq!(
        *bodies.lock().unwrap(),
        ["by reqwest", "by reqwest", "by hyper", "by hyper", "streamed"]
    );
}

#[tokio::test]
async fn a_streamed_body_keeps_its_slot_until_it_is_dropped() {
    let endless = async || {
        axum::body::Body::from_stream(futures_util::stream::pending::<Result<Bytes, Infallible>>())
    };
    let url = format!("http://{}/", serve(Router::new().route("/", routing::get(endless))).await);
    let pacer = Pacer::builder()
        .budget(tower_quota_client::Budget::new("1".parse().unwrap()).fail_fast())
        .build();
    let client = ClientBuilder::new(client()).with(pacer).build();
    let open = client.get(&url).send().await.unwrap();
    assert_eq!(
        GaveUp::from_error(&client.get(&url).send().await.unwrap_err()).unwrap().why,
        Why::BudgetSpent
    );
    drop(open);
    assert_eq!(client.get(&url).send().await.unwrap().url().as_str(), url);
}
