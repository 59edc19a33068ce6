//! `only` before authentication, and the full layer after it.

use axum::body::Body;
use http::Request;
use tower::{Service, ServiceBuilder};
use tower_quota::{Identity, LimiterError};
use tower_quota_tests::api::{Api, Reply, get, handler, now, one, policies, policy, send};

fn api(tenant: &str) -> Api {
    let by_tenant = policy("tenant", &format!("key = 'tenant'; {tenant}"));
    Api::new(&format!(
        "identity.tenant = 'extension'\n{by_tenant}{}",
        policy("per-ip", "limit = '10/100s'")
    ))
}

fn authenticate(mut request: Request<Body>) -> Request<Body> {
    request.extensions_mut().insert(Identity::new().with("tenant", "acme"));
    request
}

macro_rules! stack {
    ($outer:expr, $inner:expr) => {
        ServiceBuilder::new()
            .layer($outer)
            .map_request(authenticate)
            .layer($inner)
            .service_fn(handler)
    };
}

fn left_for_the_address(api: &Api) -> u64 {
    now(api.layer.limiter().status("per-ip", "192.0.2.1")).unwrap().unwrap().remaining
}

#[test]
fn nothing_is_charged_twice_and_the_fields_are_written_once() {
    let api = api("limit = '20/100s'");
    let reply = now(send(&stack!(api.layer.only(["Per-IP"]).unwrap(), &api.layer), &get("/")));
    assert_eq!(reply.headers.len(), 2);
    assert_eq!(reply.field("ratelimit-policy"), r#""tenant";q=20;w=100, "per-ip";q=10;w=100"#);
    assert_eq!(reply.field("ratelimit"), r#""per-ip";r=9;t=90, "tenant";r=19;t=95"#);

    let reversed = now(send(
        &stack!(&api.layer, api.layer.only(["per-ip"]).unwrap()),
        &get("/").tenant("acme"),
    ));
    assert_eq!(reversed.field("ratelimit"), r#""per-ip";r=8;t=80, "tenant";r=18;t=90"#);
}

#[test]
fn an_inner_refusal_costs_nothing() {
    let api = api("limit = '2/100s'");
    let service = stack!(api.layer.only(["per-ip"]).unwrap(), &api.layer);
    let replies: Vec<Reply> = (0..20).map(|_| now(send(&service, &get("/")))).collect();
    assert_eq!(
        (replies[19].why(), replies[19].field("ratelimit")),
        ("429 tenant-rate tenant".into(), r#""tenant";r=0;t=50"#.into())
    );
    assert_eq!(left_for_the_address(&api), 8);
}

#[test]
fn another_limiters_refusal_costs_nothing_either() {
    let (outer, inner) =
        (Api::new(&policy("per-ip", "limit = '10/100s'")), Api::new(&one("limit = '2/100s'")));
    let service = stack!(&outer.layer, &inner.layer);
    assert_eq!((0..20).filter(|_| now(send(&service, &get("/"))).status == 200).count(), 2);
    assert_eq!(left_for_the_address(&outer), 8);
}

#[test]
fn a_failed_authentication_keeps_the_outer_charge() {
    let api = api("limit = '2/100s'");
    let service =
        ServiceBuilder::new().layer(api.layer.only(["per-ip"]).unwrap()).service_fn(handler);
    assert_eq!(
        now(send(&service, &get("/").answered(401))).field("ratelimit"),
        r#""per-ip";r=9;t=90"#
    );
    assert_eq!(left_for_the_address(&api), 9);
}

#[test]
fn a_caller_who_leaves_an_inner_queue_is_refunded_outside_too() {
    let api = api("limit = '1/s'; algorithm = 'leaky-bucket'");
    let mut service = stack!(api.layer.only(["per-ip"]).unwrap(), &api.layer);
    let (started, queued) = (service.call(get("/").request()), service.call(get("/").request()));
    assert_eq!(left_for_the_address(&api), 8);
    drop((queued, started));
    assert_eq!(left_for_the_address(&api), 9);
}

#[test]
fn a_refusal_after_a_wait_in_an_inner_queue_costs_nothing_however_much_has_refilled() {
    let slots = policy("slots", "algorithm = 'concurrency'; limit = 1; max_wait = '1s'");
    let api = Api::new(&(slots + &policy("per-ip", "limit = '1/s'; burst = 2")));
    let mut outer = stack!(api.layer.only(["per-ip"]).unwrap(), &api.layer);
    let holder = api.start(&get("/").from("192.0.2.1"));
    api.advance(1.0);
    let queued = outer.call(get("/").request());
    now(api.layer.limiter().check("per-ip", "192.0.2.1")).unwrap();
    api.advance(1.0);
    assert_eq!(now(queued).unwrap().status(), 429);
    assert_eq!(left_for_the_address(&api), 2);
    drop(holder);
}

#[test]
fn an_unknown_name_or_a_reload_that_drops_one_in_use_is_an_error() {
    let api = api("limit = '2/100s'");
    assert!(matches!(api.layer.only(["per_ip"]), Err(LimiterError::UnknownPolicy(_))));
    let (subset, without) = (api.layer.only(["per-ip"]).unwrap(), policies(&one("limit = '1/s'")));
    assert!(matches!(
        api.layer.limiter().reload(without.clone()),
        Err(LimiterError::PolicyInUse(_))
    ));
    assert_eq!(left_for_the_address(&api), 10);
    drop(subset);
    api.layer.limiter().reload(without).unwrap();
}

#[test]
fn a_refused_second_try_neither_refunds_the_first_nor_calls_a_retry_safe() {
    let api = api("limit = '1/100s'");
    let inner = stack!(tower::layer::util::Identity::new(), &api.layer);
    let twice = move |request: Request<Body>| {
        let (mut inner, (head, _)) = (inner.clone(), request.into_parts());
        drop(now(inner.call(Request::from_parts(head.clone(), Body::empty()))));
        inner.call(Request::from_parts(head, Body::empty()))
    };
    let reply = now(send(
        &ServiceBuilder::new().layer(api.layer.only(["per-ip"]).unwrap()).service_fn(twice),
        &get("/"),
    ));
    assert_eq!(
        (reply.status, reply.json()["retry_safe"].as_bool(), left_for_the_address(&api)),
        (429, None, 9)
    );
}

/// Sends its request to `inner` `times` over, and answers with the last response.
fn repeating<S>(inner: S, times: usize) -> impl FnMut(Request<Body>) -> S::Future + Clone
where
    S: Service<Request<Body>> + Clone,
{
    move |request| {
        let (mut inner, (head, _)) = (inner.clone(), request.into_parts());
        let mut call = || inner.call(Request::from_parts(head.clone(), Body::empty()));
        (1..times).for_each(|_| drop(now(call())));
        call()
    }
}

#[test]
fn an_only_layer_pays_for_every_try_and_the_headers_show_the_last() {
    let api = api("limit = '20/100s'");
    let inner = stack!(tower::layer::util::Identity::new(), &api.layer);
    let service = ServiceBuilder::new()
        .layer(api.layer.only(["per-ip"]).unwrap())
        .service_fn(repeating(inner, 3));
    let reply = now(send(&service, &get("/")));
    assert_eq!(reply.field("ratelimit"), r#""per-ip";r=9;t=90, "tenant";r=17;t=85"#);
}

#[test]
fn a_full_layer_pays_for_the_first_sub_request_only_however_deep_the_others_are() {
    let api = api("limit = '20/100s'");
    let other = Api::new(&one("limit = '99/s'"));
    let inner = stack!(&other.layer, &api.layer);
    let service = ServiceBuilder::new().layer(&api.layer).service_fn(repeating(inner, 3));
    let reply = now(send(&service, &get("/").tenant("acme")));
    assert_eq!(left_for_the_address(&api), 7);
    assert!(reply.field("ratelimit").contains(r#""per-ip";r=7"#), "{reply:?}");
}

#[test]
fn a_handler_that_answers_although_its_sub_request_was_refused_has_run() {
    let (outer, inner) =
        (Api::new(&policy("per-ip", "limit = '10/100s'")), Api::new(&one("limit = '1/100s'")));
    inner.send(&get("/"));
    for (status, left) in [(502, 10), (200, 9)] {
        let sub_request = ServiceBuilder::new().layer(&inner.layer).service_fn(handler);
        let answer = move |request| {
            assert_eq!(now(sub_request.clone().call(request)).unwrap().status(), 429);
            handler(get("/").answered(status).request())
        };
        now(send(&ServiceBuilder::new().layer(&outer.layer).service_fn(answer), &get("/")));
        assert_eq!(left_for_the_address(&outer), left, "{status}");
    }
}

#[test]
fn a_reload_between_two_layers_does_not_reach_the_request() {
    let api = api("limit = '20/100s'");
    let limiter = api.layer.limiter();
    let reload = move |request| {
        limiter.reload(policies(&policy("per-ip", "limit = '5/100s'"))).unwrap();
        authenticate(request)
    };
    let service = ServiceBuilder::new()
        .layer(api.layer.only(["per-ip"]).unwrap())
        .map_request(reload)
        .layer(&api.layer)
        .service_fn(handler);
    let reply = now(send(&service, &get("/")));
    assert_eq!(reply.field("ratelimit"), r#""per-ip";r=9;t=90, "tenant";r=19;t=95"#);
}

#[test]
fn a_handlers_own_permit_writes_its_own_headers_and_calls_no_retry_safe() {
    let api = api("limit = '1/100s'");
    let limiter = api.layer.limiter();
    let answer = move |request: Request<Body>| {
        let request = authenticate(request);
        let permit = now(limiter.admit(&request)).unwrap();
        let own = now(permit.finish(http::Response::new(())));
        assert_eq!(own.headers()["ratelimit"], r#""tenant";r=0;t=100"#);
        assert!(!now(limiter.admit(&request)).unwrap_err().problem().retry_safe);
        handler(request)
    };
    let service =
        ServiceBuilder::new().layer(api.layer.only(["per-ip"]).unwrap()).service_fn(answer);
    assert_eq!(now(send(&service, &get("/"))).field("ratelimit"), r#""per-ip";r=9;t=90"#);
}

#[test]
fn an_inner_refusal_that_is_rewritten_as_a_200_still_costs_nothing() {
    let api = api("limit = '1/100s'");
    let always_ok = |mut response: http::Response<_>| {
        *response.status_mut() = http::StatusCode::OK;
        response
    };
    let service = ServiceBuilder::new()
        .layer(api.layer.only(["per-ip"]).unwrap())
        .map_response(always_ok)
        .service(stack!(tower::layer::util::Identity::new(), &api.layer));
    (0..3).for_each(|_| _ = now(send(&service, &get("/"))));
    assert_eq!(left_for_the_address(&api), 9);
}

#[test]
fn a_second_try_that_is_refused_two_layers_in_is_not_safe_to_retry() {
    let (api, other) = (api("limit = '1/100s'"), Api::new(&one("limit = '99/s'")));
    let service = ServiceBuilder::new()
        .layer(api.layer.only(["per-ip"]).unwrap())
        .service_fn(repeating(stack!(&other.layer, &api.layer), 2));
    let reply = now(send(&service, &get("/")));
    assert_eq!((reply.status, reply.json()["retry_safe"].as_bool()), (429, None));
}

#[tokio::test]
async fn a_missing_layer_is_logged_once_for_each_version_of_the_policies() {
    let file = policy("early", "limit = '9/min'; before_auth = true")
        + &policy("late", "limit = '9/min'")
        + &policy("by-hand", "limit = '9/min'; key = 'manual'");
    for (has_early, has_full, warned) in
        [(true, true, None), (false, true, Some("early")), (true, false, Some("late"))]
    {
        let (api, logs) = (Api::new(&file), tower_quota_tests::logs::Logs::capture());
        let earlier = logs.with("`before_auth()` layer").len();
        // `watch` reloads before the app has made its layers.
        api.reload(&file);
        let mut app = axum::Router::new().fallback(async || "");
        if has_full {
            app = app.layer(api.layer.clone());
        }
        if has_early {
            app = app.layer(api.layer.before_auth());
        }
        for _ in 0..2 {
            send(&app, &get("/")).await;
            send(&app, &get("/")).await;
            api.reload(&file);
        }
        let lines = logs.with("`before_auth()` layer").split_off(earlier);
        assert_eq!(lines.len(), if warned.is_some() { 2 } else { 0 }, "{lines:?}");
        assert!(lines.iter().all(|line| line.contains(warned.unwrap())), "{lines:?}");
    }
}
