//! Spending that must be neither lost nor made up. Each test runs in memory and in Redis.

use std::time::Duration;

use axum::body::Body;
use axum::extract::Request;
use axum::{Router, routing};
use futures_util::FutureExt;
use http::{Response, StatusCode};
use tower::{Layer, Service, ServiceBuilder, service_fn};
use tower_quota::{Caller, Cost, RateLimitLayer, RunningCost};
use tower_quota_tests::api::{call, get, handler, one, policy, send};
use tower_quota_tests::server::eventually;

use crate::place::{Place, RATES, in_both_stores};

in_both_stores! {
    a_layer_mounted_twice_charges_once
    a_handler_that_calls_admit_keeps_the_outer_charge
    a_refund_after_a_reset_mints_nothing
    hanging_up_in_a_shared_queue_costs_the_callers_own_quota
    a_refusal_that_only_charges_in_flight_cause_is_short
    a_charge_that_is_refundable_through_only_keeps_the_exact_wait
    a_full_queue_for_slots_refuses_at_once
    a_grpc_methods_first_call_counts_under_its_own_route
    any_refusal_that_a_handler_returns_keeps_the_outer_charge
    sub_requests_through_a_second_mount_each_pay
    a_refused_hedge_refunds_nothing_of_the_attempt_that_runs
    a_queue_costs_nothing_more_when_its_place_returns_or_an_inner_layer_refuses
    hanging_up_is_no_failed_login_and_costs_a_narrower_prefix
    a_stream_pays_each_second_and_no_unit_twice
}

async fn a_layer_mounted_twice_charges_once(place: &Place) {
    let app = place
        .app(&(one("limit = '4/hour'") + &policy("slots", "limit = 1; algorithm = 'concurrency'")));
    let inner = Router::new().route("/", routing::get(async || ()).layer(app.layer.clone()));
    let router = inner.layer(app.layer.clone()).layer(RateLimitLayer::from(app.limiter.clone()));
    let mut replies = Vec::new();
    for _ in 0..5 {
        replies.push(send(&router, &get("/")).await);
    }
    assert_eq!(
        replies.iter().map(|reply| reply.status).collect::<Vec<_>>(),
        [200, 200, 200, 200, 429]
    );
    assert_eq!(replies[0].field("ratelimit"), r#""slots";r=0, "p";r=3;t=2700"#);
}

async fn a_handler_that_calls_admit_keeps_the_outer_charge(place: &Place) {
    let app = place.app(&(one("limit = '3/hour'") + &policy("inner", "limit = '2/hour'")));
    let limiter = app.limiter.clone();
    let admitting = async move |request: Request| {
        let decided = limiter.admit(&request);
        drop(request);
        decided.await.map(drop)
    };
    let router =
        Router::new().route("/", routing::get(admitting)).layer(app.layer.only(["p"]).unwrap());
    assert_eq!(
        [send(&router, &get("/")).await.status, send(&router, &get("/")).await.status],
        [200, 200]
    );
    let by_handler = send(&router, &get("/")).await;
    assert_eq!(
        (by_handler.why(), by_handler.json()["retry_safe"].as_bool()),
        ("429 ip-rate inner".into(), None)
    );
    assert_eq!(send(&router, &get("/")).await.why(), "429 ip-rate p");
}

async fn a_refund_after_a_reset_mints_nothing(place: &Place) {
    for algorithm in RATES {
        for block in ["", "block_for = '1h'"] {
            let app = place.app(&one(&format!(
                "limit = '5/hour'; key = 'manual'; algorithm = '{algorithm}'; {block}"
            )));
            let check =
                async |cost| app.limiter.check("p", Caller::from("a").cost(cost)).await.unwrap();
            let (refunded, dearer) = (check(3).await, check(1).await);
            app.limiter.reset("p", "a").await.unwrap();
            let (kept, since) = (check(3).await, check(1).await);
            drop(kept);
            refunded.settle(0);
            assert_eq!(app.remaining("p", "a").await, 1, "{algorithm} {block}");
            since.settle(0);
            dearer.settle(2);
            assert_eq!(app.remaining("p", "a").await, 1, "{algorithm} {block}");
        }
    }
    // The same for a charge that nobody expected to refund.
    let app = place.app(&one("limit = '5/hour'; cost = 2"));
    let before = app.limiter.admit(&get("/").request()).await.unwrap();
    app.limiter.reset("p", "192.0.2.1").await.unwrap();
    app.admitted(&get("/"), 2).await;
    before.settle(0);
    assert_eq!(app.remaining("p", "192.0.2.1").await, 1);
}

async fn hanging_up_in_a_shared_queue_costs_the_callers_own_quota(place: &Place) {
    let queue = policy(
        "queue",
        "limit = '1/s'; key = 'global'; algorithm = 'leaky-bucket'; max_wait = '5s'",
    );
    let app = place.app(&(queue + &one("limit = '10/min'; algorithm = 'fixed-window'")));
    let mut served = 0;
    for second in 0..30 {
        // It fills the queue and hangs up from the front, so that the places do not come back.
        let mut pests = Vec::new();
        for _ in 0..8 {
            pests.push(app.start(&get("/").from("198.51.100.6")).await);
        }
        let other = app.start(&get("/").from(&format!("203.0.113.{second}"))).await;
        drop(pests);
        app.advance(1).await;
        let mut other = other;
        served += usize::from((&mut other).now_or_never().is_none_or(|reply| reply.status == 200));
    }
    assert_eq!(app.remaining("p", "198.51.100.6").await, 0);
    assert!(served >= 20, "{served}");
}

async fn a_refusal_that_only_charges_in_flight_cause_is_short(place: &Place) {
    let answer = |status| Response::builder().status(status).body(()).unwrap();
    for algorithm in RATES {
        for block in ["", "block_for = '1h'"] {
            let app = place.app(&one(&format!(
                "limit = '5/15min'; count_statuses = 401; max_wait = '0s'; algorithm = '{algorithm}'; {block}"
            )));
            let login = async || app.limiter.admit(&get("/").request()).await.unwrap();
            login().await.finish(answer(401)).await;
            let in_flight = [login().await, login().await, login().await, login().await];
            let overflow = app.send(&get("/")).await;
            assert_eq!(
                (overflow.retry_after(), &*overflow.field("ratelimit")),
                (1, r#""p";r=0;t=1"#),
                "{algorithm}"
            );
            for permit in in_flight {
                permit.finish(answer(401)).await;
            }
            assert!(app.send(&get("/")).await.retry_after() >= 180, "{algorithm} {block}");
        }
    }
}

async fn a_charge_that_is_refundable_through_only_keeps_the_exact_wait(place: &Place) {
    let app = place.app(&one("limit = '1/3min'"));
    let slow = service_fn(async |_: Request| {
        std::future::pending::<Result<Response<Body>, std::convert::Infallible>>().await
    });
    let service = ServiceBuilder::new().layer(app.layer.only(["p"]).unwrap()).service(slow);
    // Once the orders have been read, a request reaches the store at its first poll.
    app.limiter.status("p", "192.0.2.1").await.unwrap();
    let mut in_flight = Box::pin(service.clone().call(get("/").request()));
    assert!((&mut in_flight).now_or_never().is_none());
    assert_eq!(send(&service, &get("/")).await.retry_after(), 180);
}

async fn a_full_queue_for_slots_refuses_at_once(place: &Place) {
    let app =
        place.app(&one("limit = 1; algorithm = 'concurrency'; max_wait = '1min'; max_queue = 2"));
    let held = app.limiter.admit(&get("/").request()).await.unwrap();
    let (first, second) = (app.start(&get("/")).await, app.start(&get("/")).await);
    let refused = app.send(&get("/")).await;
    assert_eq!((refused.why(), refused.retry_after()), ("429 ip-concurrency p".into(), 1));
    drop(held);
    assert_eq!([first.await.status, second.await.status], [200, 200]);
}

async fn a_grpc_methods_first_call_counts_under_its_own_route(place: &Place) {
    let app = place.app(&one("limit = '2/hour'; key = 'route'"));
    let service = async |request: Request| {
        let known = ["/a.S/One", "/a.S/Two"].contains(&request.uri().path());
        (
            StatusCode::OK,
            [("content-type", "application/grpc"), ("grpc-status", if known { "0" } else { "12" })],
        )
    };
    let router =
        Router::new().route("/a.S/{*rest}", routing::any(service)).layer(app.layer.clone());
    let mut codes = Vec::new();
    for path in ["One", "Two", "One", "One", "x", "y", "z", "Two", "Two"] {
        let call = call("POST", &format!("/a.S/{path}")).header("content-type", "application/grpc");
        codes.push(send(&router, &call).await.field("grpc-status"));
    }
    assert_eq!(codes, ["0", "0", "0", "8", "12", "12", "8", "0", "8"]);
    assert_eq!(send(&router, &call("POST", "/a.S/One")).await.status, 429);
}

async fn any_refusal_that_a_handler_returns_keeps_the_outer_charge(place: &Place) {
    for is_own_request in [true, false] {
        let (app, other) =
            (place.app(&one("limit = '3/hour'")), place.app(&one("limit = '1/hour'")));
        let refusing = move |request: Request| {
            let limiter = other.limiter.clone();
            async move {
                let request = if is_own_request { request } else { get("/").request() };
                limiter.admit(&request.map(drop)).await.map(drop)
            }
        };
        let router =
            Router::new().route("/", routing::get(refusing)).layer(app.layer.only(["p"]).unwrap());
        assert_eq!(send(&router, &get("/")).await.status, 200);
        let refused = send(&router, &get("/")).await;
        assert_eq!((refused.status, app.remaining("p", "192.0.2.1").await), (429, 1));
        assert!(!is_own_request || refused.json()["retry_safe"].is_null());
    }
}

async fn sub_requests_through_a_second_mount_each_pay(place: &Place) {
    let app = place.app(&one("limit = '5/hour'"));
    let inner = app.layer.layer(service_fn(handler));
    let batch = service_fn(move |request: Request| {
        let (mut inner, (head, _)) = (inner.clone(), request.into_parts());
        async move {
            let mut ran = 0;
            for _ in 0..3 {
                ran += u8::from(
                    inner.call(Request::from_parts(head.clone(), Body::empty())).await?.status()
                        == 200,
                );
            }
            Ok::<_, std::convert::Infallible>(Response::new(Body::from(ran.to_string())))
        }
    });
    let outer = app.layer.layer(batch);
    assert_eq!(
        [send(&outer, &get("/")).await.body, send(&outer, &get("/")).await.body],
        ["3", "2"]
    );
    assert_eq!(send(&outer, &get("/")).await.status, 429);
}

async fn a_refused_hedge_refunds_nothing_of_the_attempt_that_runs(place: &Place) {
    let app = place.app(&(one("limit = '3/hour'") + &policy("inner", "limit = '1/hour'")));
    let slow = service_fn(async |request| {
        tokio::time::sleep(Duration::from_millis(1)).await;
        handler(request).await
    });
    let inner = app.layer.layer(slow);
    let hedge = service_fn(move |request: Request| {
        let (mut inner, (head, _)) = (inner.clone(), request.into_parts());
        let [first, second] =
            [(); 2].map(|()| inner.call(Request::from_parts(head.clone(), Body::empty())));
        async { tokio::join!(first, second).0 }
    });
    assert_eq!(send(&app.layer.only(["p"]).unwrap().layer(hedge), &get("/")).await.status, 200);
    assert_eq!(
        [app.remaining("p", "192.0.2.1").await, app.remaining("inner", "192.0.2.1").await],
        [2, 0]
    );
}

const QUEUE: &str = "limit = '1/s'; algorithm = 'leaky-bucket'; max_wait = '9s'";

async fn a_queue_costs_nothing_more_when_its_place_returns_or_an_inner_layer_refuses(
    place: &Place,
) {
    let queue = policy("queue", &format!("{QUEUE}; key = 'global'"));
    let app = place.app(
        &(one("limit = '10/hour'")
            + &queue
            + &policy("inner", "limit = '1/hour'; paths = '/inner'")),
    );
    app.send(&get("/inner")).await;
    for _ in 0..4 {
        drop(app.start(&get("/")).await);
        eventually("it is refunded", async || app.remaining("p", "192.0.2.1").await == 9).await;
    }
    let stack = ServiceBuilder::new()
        .layer(app.layer.only(["p", "queue"]).unwrap())
        .layer(&app.layer)
        .service_fn(handler);
    let waiting = [(); 2].map(|()| tokio::spawn(stack.clone().call(get("/inner").request())));
    eventually("both are queued", async || app.remaining("p", "192.0.2.1").await == 7).await;
    app.advance(2).await;
    for refused in waiting {
        assert_eq!(refused.await.unwrap().unwrap().status(), 429);
    }
    assert_eq!(app.remaining("p", "192.0.2.1").await, 9);
}

async fn hanging_up_is_no_failed_login_and_costs_a_narrower_prefix(place: &Place) {
    let login = policy("login", "limit = '3/15min'; count_statuses = 401; block_for = '1h'");
    let app = place.app(
        &(one("limit = '10/hour'")
            + &policy("queue", &format!("{QUEUE}; ipv4_prefix = 24"))
            + &login),
    );
    app.send(&get("/")).await;
    let (first, _behind) =
        (app.start(&get("/")).await, app.start(&get("/").from("192.0.2.2")).await);
    drop(first);
    app.catch_up().await;
    assert_eq!(
        [app.remaining("login", "192.0.2.1").await, app.remaining("p", "192.0.2.1").await],
        [3, 8]
    );
}

async fn a_stream_pays_each_second_and_no_unit_twice(place: &Place) {
    let app = place
        .app(&one("limit = '1000/day'; algorithm = 'fixed-window'; unit = 'tokens'; cost = 100"));
    let (cost, permit) = (
        RunningCost::new(Cost::new("tokens", 0)),
        app.limiter.check("p", "192.0.2.1").await.unwrap(),
    );
    let (sender, body) = http_body_util::Channel::<bytes::Bytes>::new(1);
    let response =
        permit.finish(Response::builder().extension(cost.clone()).body(body).unwrap()).await;
    // No frame is ever sent, so only the timer can make it pay.
    let reading = tokio::spawn(http_body_util::BodyExt::collect(response.into_body()));
    for (more, left) in [(60, 900), (90, 850), (200, 650)] {
        cost.add("tokens", more);
        app.advance(1).await;
        tokio::task::yield_now().await;
        assert_eq!(app.remaining("p", "192.0.2.1").await, left);
    }
    cost.add("tokens", 5);
    drop(sender);
    reading.await.unwrap().unwrap();
    assert_eq!(app.remaining("p", "192.0.2.1").await, 645);
}
