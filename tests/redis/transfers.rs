//! `count_bytes` in each store.

use std::convert::Infallible;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use axum::body::Body;
use bytes::Bytes;
use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use http::{Request, Response, StatusCode};
use http_body_util::BodyExt;
use tower::{Layer, ServiceExt, service_fn};
use tower_quota::{Cost, EventKind, ResponseBody};
use tower_quota_tests::api::{call, one, policy};

use crate::place::{App, Place, RATES, in_every_store};

in_every_store! {
    parallel_uploads_pass_no_more_than_the_limit
    what_an_upload_took_ahead_is_given_back
    a_response_is_charged_ahead_and_refunded_what_was_never_sent
    both_bodies_are_billed_unless_the_request_fails
    an_upload_can_take_the_whole_limit_although_responses_count_too
    each_check_pays_for_its_own_bytes_and_for_the_response
    the_apps_own_price_takes_in_what_an_upload_has_paid
    an_upload_sets_off_events_blocks_and_bans
    a_shadow_policy_stops_no_upload
}

const ME: &str = "192.0.2.1";

fn chunked(chunks: usize, size: usize) -> Body {
    let chunk = move |_| async move {
        tokio::task::yield_now().await;
        Ok::<_, Infallible>(Bytes::from(vec![0; size]))
    };
    Body::from_stream(stream::iter(0..chunks).then(chunk))
}

/// The handler adds what it reads to `read`.
async fn exchange(
    app: &App,
    sent: Body,
    read: &AtomicUsize,
    status: u16,
    answer: fn() -> Body,
) -> Response<ResponseBody<Body>> {
    let handler = async |request: Request<Body>| {
        let mut body = request.into_body().into_data_stream();
        while let Some(Ok(data)) = body.next().await {
            read.fetch_add(data.len(), Relaxed);
        }
        Response::builder().status(status).body(answer())
    };
    app.layer.layer(service_fn(handler)).oneshot(call("POST", "/").0.map(|()| sent)).await.unwrap()
}

async fn upload(app: &App, body: Body) -> StatusCode {
    exchange(app, body, &AtomicUsize::new(0), 200, Body::empty).await.status()
}

async fn parallel_uploads_pass_no_more_than_the_limit(place: &Place) {
    for algorithm in RATES {
        let app = place.app(&one(&format!(
            "limit = '1MB/day'; count_bytes = 'request'; algorithm = '{algorithm}'"
        )));
        let read = AtomicUsize::new(0);
        let responses =
            join_all((0..4).map(|_| exchange(&app, chunked(100, 7000), &read, 200, Body::empty)))
                .await;
        assert!(responses.iter().all(|response| response.status() == 429), "{algorithm}");
        let (read, left) = (read.into_inner() as u64, app.remaining("p", ME).await);
        assert!(read + left == 1_000_000 && left < 7000, "{algorithm}: {read} and {left}");
    }
}

async fn what_an_upload_took_ahead_is_given_back(place: &Place) {
    for algorithm in RATES {
        let app = place.app(&one(&format!(
            "limit = '10MB/day'; count_bytes = 'request'; algorithm = '{algorithm}'"
        )));
        assert_eq!(upload(&app, chunked(333, 1000)).await, 200);
        assert_eq!(app.remaining("p", ME).await, 9_667_000, "{algorithm}");
        assert_eq!(upload(&app, chunked(1, 9_667_000)).await, 200);
        assert_eq!(upload(&app, chunked(1, 1)).await, 429);
    }
}

async fn a_response_is_charged_ahead_and_refunded_what_was_never_sent(place: &Place) {
    for algorithm in RATES {
        let app = place.app(&one(&format!(
            "limit = '1MB/day'; count_bytes = 'response'; algorithm = '{algorithm}'"
        )));
        let download =
            async |body| exchange(&app, Body::empty(), &AtomicUsize::new(0), 200, body).await;
        let declared = || {
            let body = chunked(6, 100_000).into_data_stream();
            Body::new(Declared(Body::from_stream(body), 600_000))
        };
        let mut response = download(declared).await;
        assert_eq!(app.remaining("p", ME).await, 400_000, "{algorithm}");
        response.frame().await.unwrap().unwrap();
        drop(response);
        assert_eq!(app.remaining("p", ME).await, 900_000, "{algorithm}");

        download(|| chunked(5, 100_000)).await.collect().await.unwrap();
        download(|| Body::from("small")).await.collect().await.unwrap();
        assert_eq!(app.remaining("p", ME).await, 399_995, "{algorithm}");
    }
}

struct Declared(Body, u64);

impl http_body::Body for Declared {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: std::pin::Pin<&mut Self>,
        cx: &mut std::task::Context<'_>,
    ) -> std::task::Poll<Option<Result<http_body::Frame<Bytes>, axum::Error>>> {
        std::pin::Pin::new(&mut self.0).poll_frame(cx)
    }

    fn size_hint(&self) -> http_body::SizeHint {
        http_body::SizeHint::with_exact(self.1)
    }
}

async fn both_bodies_are_billed_unless_the_request_fails(place: &Place) {
    let unlimited = policy(
        "all",
        "limit = '1B/s'; count_bytes = 'request'; meter = true; algorithm = 'token-bucket'; overrides = { '192.0.2.1' = 'unlimited' }",
    );
    let app =
        place.app(&(one("limit = '1MB/day'; count_bytes = 'both'; meter = true") + &unlimited));
    let read = AtomicUsize::new(0);
    for status in [200, 500] {
        exchange(&app, chunked(20, 1000), &read, status, || chunked(3, 100))
            .await
            .collect()
            .await
            .unwrap();
        exchange(&app, Body::from(vec![0; 4000]), &read, status, || Body::from("12345"))
            .await
            .collect()
            .await
            .unwrap();
    }
    app.limiter.flush().await.unwrap();
    let mut billed = Vec::new();
    for policy in ["p", "all"] {
        let days = "2000-01-01".parse().unwrap()..="2100-01-01".parse().unwrap();
        billed.push(app.limiter.usage_by_day(policy, ME, days).await.unwrap().used);
    }
    assert_eq!(billed, [24_305, 24_000]);
    assert_eq!(app.remaining("p", ME).await, 1_000_000 - 2 * 24_305);
}

async fn each_check_pays_for_its_own_bytes_and_for_the_response(place: &Place) {
    let both = |name, limit| {
        policy(name, &format!("limit = '{limit}'; count_bytes = 'both'; meter = true"))
    };
    let file = both("small", "1MB/day") + &both("large", "1MB/day") + &both("all", "unlimited/day");
    let app = place.app(&file);
    for costs in [&[("small", 10), ("large", 5000)][..], &[("all", 700)]] {
        let caller = |cost| tower_quota::Caller::from(ME).cost(cost);
        let checks = costs.iter().map(|&(name, cost)| (name, caller(cost)));
        let permit = app.limiter.check_all(checks).await.unwrap();
        let response = http::Response::builder().header("content-length", 3).body(()).unwrap();
        permit.finish(response).await;
    }
    app.limiter.flush().await.unwrap();
    for (name, used) in [("small", 13), ("large", 5003), ("all", 703)] {
        assert_eq!(app.limiter.status(name, ME).await.unwrap().unwrap().used, used, "{name}");
    }
}

async fn an_upload_can_take_the_whole_limit_although_responses_count_too(place: &Place) {
    let app =
        place.app(&one("limit = '1kB/day'; count_bytes = 'both'; algorithm = 'fixed-window'"));
    let declared = |length: usize| Body::from(vec![0; length]);
    assert_eq!(upload(&app, declared(1001)).await, 400);
    for bodies in [
        vec![declared(1000)],
        vec![chunked(10, 100)],
        vec![declared(0), declared(1), declared(599), declared(400)],
    ] {
        for body in bodies {
            assert_eq!(upload(&app, body).await, 200);
        }
        assert_eq!(upload(&app, declared(0)).await, 429);
        app.limiter.reset("p", ME).await.unwrap();
    }
}

async fn the_apps_own_price_takes_in_what_an_upload_has_paid(place: &Place) {
    let app = place.app(&one("limit = '1MB/day'; count_bytes = 'request'; meter = true"));
    let handler = async |request: Request<Body>| {
        request.into_body().collect().await.unwrap();
        Response::builder().extension(Cost::new("content-bytes", 1200)).body(Body::empty())
    };
    let request = call("POST", "/").0.map(|()| chunked(10, 100));
    app.layer.layer(service_fn(handler)).oneshot(request).await.unwrap();
    app.limiter.flush().await.unwrap();
    let standing = app.limiter.status("p", ME).await.unwrap().unwrap();
    assert_eq!((standing.used, standing.remaining), (1200, 998_800));
}

async fn an_upload_sets_off_events_blocks_and_bans(place: &Place) {
    let (sender, events) = std::sync::mpsc::channel();
    let file =
        one("limit = '10kB/min'; count_bytes = 'request'; thresholds = 50; block_for = '1h'");
    let app = place
        .app_with(&file, |builder| builder.on_event(move |event| sender.send(event.kind).unwrap()));
    assert_eq!(upload(&app, chunked(6, 1000)).await, 200);
    app.catch_up().await;
    app.limiter.flush().await.unwrap();
    assert_eq!(Vec::from_iter(events.try_iter()), [EventKind::Threshold(50)]);

    assert_eq!(upload(&app, chunked(6, 1000)).await, 429);
    app.advance(120).await;
    assert_eq!(upload(&app, Body::from("a")).await, 429);

    app.limiter.reset("p", ME).await.unwrap();
    let limiter = app.limiter.clone();
    let ban = stream::once(async move { limiter.ban("p", ME, None).await.map(|()| "more") });
    assert_eq!(upload(&app, Body::from_stream(ban)).await, 403);
}

async fn a_shadow_policy_stops_no_upload(place: &Place) {
    let app = place.app(&one("limit = '1kB/day'; count_bytes = 'request'; mode = 'shadow'"));
    let read = AtomicUsize::new(0);
    assert_eq!(exchange(&app, chunked(50, 100), &read, 200, Body::empty).await.status(), 200);
    assert_eq!((read.into_inner(), app.remaining("p", ME).await), (5000, 0));
}
