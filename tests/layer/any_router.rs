//! Paths that a router other than axum's will read.

use tower_quota::PublicPath;
use tower_quota_tests::api::{Api, Call, get, one};

fn loosely(path: &str) -> Call {
    get("/").with(PublicPath::new(path).for_any_router())
}

#[test]
fn a_limit_matches_every_form_that_some_router_serves_from_its_path() {
    let api = Api::new(&one("limit = '1/hour'; paths = '/v1/logIn'"));
    assert_eq!(api.status(&loosely("/v1/logIn")), 200);
    for path in [
        "/V1/LOGIN",
        "/v1/login",
        "/v1/Login/",
        "/v1/login;x",
        "/v1;a/login;b=c.d",
        "/v1/login;x/y",
        "/v1/login.json",
        "/v1/login.a.b",
        "/v1/login.json/",
        "/v1\\login",
        "/v1%5Clogin",
        "/v1/%4Cogin%3Bx",
        "/a/..;/v1/login",
        "/v1/LOGIN.JSON;x",
        "/v1/login%3Fx",
    ] {
        assert_eq!(api.status(&loosely(path)), 429, "{path}");
        assert_eq!(api.status(&get("/").with(PublicPath::new(path))), 200, "{path}");
    }
    for path in ["/v1/logins", "/v1/login/x", "/v1.0/login", "/v1/.login", "/é.é", ";", "*", ""] {
        assert_eq!(api.status(&loosely(path)), 200, "{path}");
    }
}

#[test]
fn an_exemption_covers_only_the_form_that_it_names() {
    let exempt = "exempt = { paths = ['/healthz', '/public/{*rest}'] }";
    let api = Api::new(&format!("{exempt}\n{}", one("limit = '1/hour'")));
    assert_eq!(api.status(&loosely("/")), 200);
    assert_eq!(["/healthz", "/public/A.css"].map(|path| api.status(&loosely(path))), [200, 200]);
    for path in
        ["/HEALTHZ", "/healthz;x", "/healthz.json", "/public/..;/login", "/public/..\\login"]
    {
        assert_eq!(api.status(&loosely(path)), 429, "{path}");
    }
}

#[test]
fn no_form_lowers_a_price_or_gets_a_route_of_its_own() {
    let costs = "costs = [{ paths = '/feed.xml', cost = 1 }, { paths = '/search', cost = 6 }]";
    for (path, admitted) in
        [("/SEARCH", 2), ("/search.json", 2), ("/feed.xml", 12), ("/FEED.xml", 4)]
    {
        let api = Api::new(&one(&format!("limit = '12/hour'; cost = 3; {costs}")));
        assert_eq!(api.admitted(&loosely(path), 20), admitted, "{path}");
    }
    let api = Api::new(&one("limit = '1/hour'; key = 'route'; paths = ['/a', '/{*rest}']"));
    assert_eq!(
        ["/a", "/A", "/a.json", "/b"].map(|path| api.status(&loosely(path))),
        [200, 429, 429, 200]
    );
}

#[test]
fn an_id_in_the_path_keeps_its_case_and_loses_what_a_router_drops() {
    let policy = one("limit = '1/hour'; key = 'user'; paths = '/users/{id}'");
    let api = Api::new(&format!("identity.user = 'path:id'\n{policy}"));
    for (id, expected) in [
        ("users/7", 200),
        ("USERS/7", 429),
        ("users/7.json", 429),
        ("users/07.1", 429),
        ("users;a/7;b", 429),
        ("users/7;b", 429),
        ("users/Ann", 200),
        ("Users/Ann", 429),
        ("users/ann", 200),
        ("users/ann.lee", 200),
    ] {
        assert_eq!(api.status(&loosely(&format!("/{id}"))), expected, "{id}");
    }
}
