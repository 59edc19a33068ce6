use std::net::SocketAddr;

use axum::extract::connect_info::MockConnectInfo;
use axum::{Extension, Router, routing};
use tower::Layer;
use tower_http::cors::{Any, CorsLayer};
use tower_quota::{Decision, RateLimitLayer};
use tower_quota_tests::api::{call, get, now, one, policies, send};

/// The type is easy to name, and needs no runtime and no error-handling layer.
fn layer(settings: &str) -> RateLimitLayer {
    RateLimitLayer::new(policies(&one(settings)))
}

fn routes() -> Router {
    Router::new()
        .route("/users/{id}", routing::get(async || "user"))
        .route("/ping", routing::get(async || "pong"))
}

fn statuses<const N: usize>(app: &Router, uris: [&str; N]) -> [u16; N] {
    uris.map(|uri| now(send(app, &get(uri))).status)
}

#[test]
fn router_layer_keys_by_pattern_and_shares_one_value_on_the_fallback() {
    let app = routes().layer(layer("limit = '1/hour'; key = 'route'"));
    assert_eq!(
        statuses(&app, ["/users/1", "/users/2", "/ping", "/a", "/b"]),
        [200, 429, 200, 404, 429]
    );
}

#[test]
fn route_layer_shares_state_between_routes_and_skips_the_fallback() {
    let app = routes().route_layer(layer("limit = '1/hour'"));
    assert_eq!(statuses(&app, ["/a", "/users/1", "/ping", "/a"]), [404, 200, 429, 404]);
}

#[test]
fn a_layer_on_one_method_leaves_the_others_alone() {
    let app = Router::new()
        .route("/", routing::post(async || ()).layer(layer("limit = '1/hour'")).get(async || ()));
    assert_eq!(
        ["POST", "POST", "GET"].map(|method| now(send(&app, &call(method, "/"))).status),
        [200, 429, 200]
    );
}

#[test]
fn patterns_are_the_full_public_path_inside_a_nested_router() {
    let app = Router::new()
        .nest("/v1", routes().layer(layer("limit = '1/hour'; paths = '/v1/users/{id}'")));
    assert_eq!(statuses(&app, ["/v1/users/1", "/v1/users/2", "/v1/ping"]), [200, 429, 200]);
}

#[test]
fn around_the_whole_router_route_comes_from_the_policys_paths() {
    let app =
        layer("limit = '1/hour'; key = 'route'; paths = ['/users/{id}', '/ping']").layer(routes());
    assert_eq!(
        ["/users/1", "/users/2", "/ping"].map(|uri| now(send(&app, &get(uri))).status),
        [200, 429, 200]
    );
    let app = layer("limit = '1/hour'; key = 'route'").layer(routes());
    assert_eq!(now(send(&app, &get("/ping"))).why(), "500 limiter-misconfigured p");
}

#[test]
fn mock_connect_info_supplies_the_address() {
    let app = routes()
        .layer(layer("limit = '1/hour'"))
        .layer(MockConnectInfo(SocketAddr::from(([192, 0, 2, 1], 1))));
    assert_eq!([(); 2].map(|()| now(send(&app, &get("/ping").without_peer())).status), [200, 429]);
}

#[test]
fn exempt_preflights_cost_nothing() {
    let app = routes().layer(RateLimitLayer::new(policies(&format!(
        "[[exempt]]\nmethods = 'OPTIONS'\n{}",
        one("limit = '40/day'")
    ))));
    for _ in 0..40 {
        assert_ne!(now(send(&app, &call("OPTIONS", "/ping"))).status, 429);
        assert_eq!(statuses(&app, ["/ping"]), [200]);
    }
    assert_eq!(statuses(&app, ["/ping"]), [429]);
}

#[test]
fn with_cors_outside_a_browser_can_read_the_refusal() {
    let limit = layer("limit = '1/hour'");
    let cors = CorsLayer::new().allow_origin(Any).expose_headers(limit.limiter().exposed_headers());
    let app = cors.layer(limit.layer(routes()));
    let [_, reply] =
        [(); 2].map(|()| now(send(&app, &get("/ping").header("origin", "https://app.example"))));
    assert_eq!((reply.status, &*reply.field("access-control-allow-origin")), (429, "*"));
    assert_eq!(
        reply.field("access-control-expose-headers"),
        "ratelimit,ratelimit-policy,ratelimit-wait,retry-after,retry-after-ms,x-should-retry,grpc-status,grpc-message,grpc-retry-pushback-ms,ratelimit-retry-safe"
    );
}

#[test]
fn on_request_handlers_get_the_decision() {
    let remaining = async |Extension(decision): Extension<Decision>| {
        format!("{:?}", decision.get("p").map(|standing| standing.remaining))
    };
    let routes = Router::new().route("/{any}", routing::get(remaining));
    let app = routes
        .clone()
        .layer(layer("limit = '5/hour'; paths = '/a'; advertise = false").with_decision());
    assert_eq!(["/a", "/b"].map(|uri| now(send(&app, &get(uri))).body), ["Some(4)", "None"]);
    assert_eq!(statuses(&routes.layer(layer("limit = '5/hour'")), ["/a"]), [500]);
}

#[test]
fn behind_a_catch_all_each_listed_path_is_its_own_route() {
    let limit = || {
        layer("limit = '1/hour'; key = 'route'; paths = ['/{*all}', '/v1/users/{id}', '/v1/ping']")
    };
    let wildcard = Router::new().route("/v1/{*rest}", routing::get(async || ()));
    for app in [Router::new().nest_service("/v1", routes()), wildcard] {
        let uris = ["/v1/users/1", "/v1/ping", "/v1/a", "/v1/users/2", "/v1/ping", "/v1/b"];
        assert_eq!(
            statuses(&app.layer(limit()), uris).map(|status| status == 429),
            [false, false, false, true, true, true]
        );
    }
    // A pattern that is wider than the router's does not merge its routes.
    let app = Router::new()
        .route("/a/{*rest}", routing::get(async || ()))
        .route("/b/{*rest}", routing::get(async || ()));
    assert_eq!(statuses(&app.layer(limit()), ["/a/1", "/b/1", "/a/2"]), [200, 200, 429]);
}
