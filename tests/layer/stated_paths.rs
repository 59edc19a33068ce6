//! An app that calls `admit` for a path other than the one that it was asked for.

use axum::extract::Request;
use axum::{Router, routing};
use tower_quota::{Limiter, PublicPath};
use tower_quota_tests::api::{Api, get, one, send};

/// Whether each of two requests to `/auth/check` is admitted, once the handler has changed it.
async fn admitted(settings: &str, change: fn(&mut Request)) -> [String; 2] {
    let limiter: Limiter = Api::new(&one(&format!("limit = '1/min'; {settings}"))).layer.limiter();
    let handler = async move |mut request: Request| {
        change(&mut request);
        let answer = limiter.admit(&request);
        answer.await.is_ok().to_string()
    };
    let app = Router::new().nest("/auth", Router::new().route("/check", routing::get(handler)));
    [send(&app, &get("/auth/check")).await.body, send(&app, &get("/auth/check")).await.body]
}

#[tokio::test]
async fn a_rewritten_uri_counts_and_one_that_only_nesting_has_shortened_does_not() {
    let rewrite = |request: &mut Request| *request.uri_mut() = "/login".parse().unwrap();
    assert_eq!(admitted("paths = '/login'", rewrite).await, ["true", "false"]);
    assert_eq!(admitted("paths = '/auth/check'", rewrite).await, ["true", "true"]);
    assert_eq!(admitted("paths = '/auth/check'", |_| {}).await, ["true", "false"]);
    assert_eq!(admitted("paths = '/check'", |_| {}).await, ["true", "true"]);
}

#[tokio::test]
async fn a_stated_path_beats_the_uri_and_the_router() {
    let state = |request: &mut Request| {
        _ = request.extensions_mut().insert(PublicPath::new("/login?next=a"))
    };
    assert_eq!(admitted("paths = '/login'", state).await, ["true", "false"]);
    assert_eq!(admitted("paths = '/auth/check'", state).await, ["true", "true"]);

    let api = Api::new(&one("limit = '1/min'; key = 'route'"));
    let status = |(path, route)| api.status(&get("/").with(PublicPath::new(path).route(route)));
    assert_eq!(
        [("/a/1", "/a/{id}"), ("/a/2", "/a/{id}"), ("/b", "/b")].map(status),
        [200, 429, 200]
    );
}
