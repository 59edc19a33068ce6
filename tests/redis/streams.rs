//! Parallel streams share what is left of their caller's quota.

use std::convert::Infallible;

use axum::body::Body;
use futures_util::{FutureExt, stream};
use http::Response;
use http_body_util::BodyExt;
use tower::{Layer, service_fn};
use tower_quota::{Cost, Identity, ResponseBody, RunningCost};
use tower_quota_tests::api::{get, one};

use crate::place::{App, Place, RATES, in_every_store};

in_every_store! {
    parallel_streams_spend_the_quota_once
    a_stream_sees_what_others_spent_since_its_admission
    streams_on_different_plans_share_a_key
}

const ME: &str = "192.0.2.1";

struct Stream {
    cost: RunningCost,
    body: ResponseBody<Body>,
}

/// It is admitted at once, and its handler runs when it is awaited.
fn open(app: &App, plan: &str) -> impl Future<Output = Stream> + use<> {
    let cost = RunningCost::new(Cost::new("tokens", 0));
    let own = cost.clone();
    let handler = move |_| {
        let endless = Body::from_stream(stream::pending::<Result<String, Infallible>>());
        std::future::ready(Response::builder().extension(own.clone()).body(endless))
    };
    let request = get("/").with(Identity::new().with("plan", plan)).request();
    let response = tower::Service::call(&mut app.layer.layer(service_fn(handler)), request);
    response.map(|response| Stream { cost, body: response.unwrap().into_body() })
}

/// Each adds ten tokens in turn until all are told to stop. Returns the sum.
fn run(streams: &mut [Stream]) -> u64 {
    let mut total = 0;
    for turn in 0..1000 {
        let stream = &mut streams[turn % streams.len()];
        if !stream.cost.is_spent() {
            stream.cost.add("tokens", 10);
            total += 10;
        }
        assert!(stream.body.frame().now_or_never().is_none());
    }
    total
}

async fn parallel_streams_spend_the_quota_once(place: &Place) {
    for algorithm in RATES {
        let app = place.app(&one(&format!(
            "limit = '1000/min'; unit = 'tokens'; cost = 50; algorithm = '{algorithm}'"
        )));
        let mut streams = Vec::new();
        for _ in 0..4 {
            streams.push(open(&app, "").await);
        }
        assert_eq!(streams[0].cost.remaining("tokens"), Some(850));
        assert_eq!(run(&mut streams), 1000, "{algorithm}");
        assert_eq!(app.send(&get("/")).await.status, 429, "{algorithm}");
    }
}

async fn a_stream_sees_what_others_spent_since_its_admission(place: &Place) {
    let app = place.app(&one("limit = '1000/min'; unit = 'tokens'; cost = 50"));
    app.catch_up().await;
    let (slow, mut first, second) = (open(&app, ""), [open(&app, "").await], open(&app, "").await);
    second.cost.add("tokens", 250);
    drop(second);
    assert_eq!(run(&mut first), 700);
    drop(first);
    assert_eq!(run(&mut [slow.await]), 50);
    assert_eq!(app.remaining("p", ME).await, 0);
}

async fn streams_on_different_plans_share_a_key(place: &Place) {
    let app =
        place.app(&one("limit = '100/min'; plans.pro = '1000/min'; unit = 'tokens'; cost = 10"));
    let (free, pro) = (open(&app, "").await, open(&app, "pro").await);
    pro.cost.add("tokens", 210);
    assert_eq!([&free, &pro].map(|stream| stream.cost.remaining("tokens")), [Some(0), Some(780)]);
}
