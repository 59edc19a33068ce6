//! Who gets in, the limits on requests, and the log of changes.

use http::request::Parts;
use serde_json::{Value, json};
use tower_quota::Limiter;
use tower_quota_admin::{Access, Admin, BuildError, Builder, random_token};
use tower_quota_tests::logs::Logs;
use tower_quota_tests::server::{client, listen};

use crate::{App, POLICIES, TOKEN, status};

fn limiter() -> Limiter {
    Limiter::new(POLICIES.parse().unwrap())
}

#[test]
fn it_cannot_be_built_open_or_with_a_weak_token() {
    let error = |configure: fn(Builder) -> Builder| {
        configure(Admin::builder(&limiter())).build().unwrap_err()
    };
    assert!(matches!(error(|admin| admin), BuildError::Unguarded));
    assert!(matches!(error(|admin| admin.token("")), BuildError::WeakToken));
    assert!(matches!(error(|admin| admin.token(&TOKEN[1..])), BuildError::WeakToken));
    assert!(matches!(error(|admin| admin.read_token("ab".repeat(20))), BuildError::WeakToken));
    assert!(matches!(error(|admin| admin.token(format!("{TOKEN}\n"))), BuildError::WeakToken));
    assert!(matches!(
        error(|admin| admin.token(TOKEN).read_token(TOKEN)),
        BuildError::RepeatedToken
    ));
    assert!(matches!(
        error(|admin| admin.token(TOKEN).host("https://a.test")),
        BuildError::Host(_)
    ));
    assert!(matches!(
        error(|admin| admin.token(TOKEN).show(["tenat"])),
        BuildError::UnknownIdentity(_)
    ));

    let limiter = limiter();
    let first = Admin::builder(&limiter).token(TOKEN).build().unwrap();
    assert!(!format!("{first:?}").contains(TOKEN));
    assert!(matches!(
        Admin::builder(&limiter).token(TOKEN).build(),
        Err(BuildError::AlreadyObserved)
    ));
}

#[tokio::test]
async fn only_the_exact_token_in_its_header_gets_in() {
    let app = App::start(POLICIES).await;
    let get = || app.request("GET", &format!("/admin/api/policies?token={TOKEN}"));
    for wrong in [
        "",
        "Bearer",
        &format!("Bearer {}", &TOKEN[..31]),
        &format!("Bearer {TOKEN}0"),
        &format!("Basic {TOKEN}"),
    ] {
        assert_eq!(status(get().header("authorization", wrong)).await, 401, "{wrong}");
    }
    assert_eq!(status(get().header("authorization", format!("bearer {TOKEN}"))).await, 200);
}

#[tokio::test]
async fn the_apps_own_check_gives_the_role_and_the_name_in_the_log() {
    let check = async |request: Parts| match request.headers.get("cookie")?.as_bytes() {
        b"staff=ada" => Some(Access::write("ada")),
        b"staff=bob" => Some(Access::read()),
        _ => None,
    };
    let (app, logs) = (App::with(POLICIES, |admin| admin.check(check)).await, Logs::capture());
    for (cookie, expected) in [("staff=eve", 401), ("staff=bob", 403), ("staff=ada", 200)] {
        let request = app.request("POST", "/admin/api/mode").header("cookie", cookie);
        assert_eq!(
            status(request.json(&json!({ "policy": "per-ip", "mode": "off" }))).await,
            expected
        );
    }
    let [line] = &logs.with("admin change")[..] else { panic!("one change was made") };
    assert!(
        line.contains(r#"action="mode" policy="per-ip" terms="off" by="ada" peer=127.0.0.1:"#),
        "{line}"
    );
}

#[tokio::test]
async fn a_change_is_logged_with_no_value_that_the_store_would_not_keep() {
    let (app, logs) = (App::start(POLICIES).await, Logs::capture());
    app.post(
        "ban",
        json!({ "policy": "per-key", "values": ["api_key=secret"], "for": "1h", "note": "a\nb" }),
    )
    .await;
    app.post("ban-everywhere", json!({ "value": "api_key=secret" })).await;
    app.post("unban-everywhere", json!({ "value": "api_key=secret" })).await;
    let lines = logs.with("admin change");
    assert_eq!(lines.len(), 3);
    assert!(
        lines.iter().all(|line| line.contains("caller=\"api_key=#") && !line.contains("secret")),
        "{lines:?}"
    );
    assert!(lines[0].contains(r#"seconds=3600 note="a\nb""#), "{lines:?}");
}

#[tokio::test]
async fn another_origin_is_refused_even_with_a_token() {
    let app = App::start(POLICIES).await;
    let own = format!("http://{}", app.address);
    for (name, value, expected) in [
        ("origin", &*own, 200),
        ("origin", "http://127.0.0.1:1", 403),
        ("origin", "https://other.test", 403),
        ("origin", "null", 403),
        ("sec-fetch-site", "same-origin", 200),
        ("sec-fetch-site", "same-site", 403),
        ("sec-fetch-site", "cross-site", 403),
    ] {
        let request =
            app.request("GET", "/admin/api/policies").bearer_auth(TOKEN).header(name, value);
        assert_eq!(status(request).await, expected, "{name}: {value}");
    }
    let preflight = app.request("OPTIONS", "/admin/api/ban").header("origin", "https://other.test");
    let response = preflight.send().await.unwrap();
    assert!(
        response.status() == 403 && !response.headers().contains_key("access-control-allow-origin")
    );
    let link_from_a_chat = app.request("GET", "/admin/").header("sec-fetch-site", "cross-site");
    assert_eq!(status(link_from_a_chat).await, 200);
}

#[tokio::test]
async fn a_host_name_has_to_be_allowed() {
    let app = App::with(POLICIES, |admin| admin.token(TOKEN).host("admin.test")).await;
    for (host, expected) in [
        ("localhost:1", 200),
        ("[::1]:80", 200),
        ("192.0.2.1", 200),
        ("Admin.test:8443", 200),
        ("rebound.test", 421),
        ("127.0.0.1.rebound.test", 421),
        ("admin.test.rebound.test", 421),
        ("rebound.test@localhost", 421),
    ] {
        for path in ["/admin/", "/admin/api/policies"] {
            let request = app.request("GET", path).bearer_auth(TOKEN).header("host", host);
            assert_eq!(status(request).await, expected, "{host}{path}");
        }
    }
}

#[tokio::test]
async fn every_response_has_the_documented_content_security_policy() {
    let app = App::start(POLICIES).await;
    for path in
        ["/admin/", "/admin/page.js", "/admin/page.css", "/admin/api/policies", "/admin/none"]
    {
        let response = app.request("GET", path).send().await.unwrap();
        let policy = response.headers()["content-security-policy"].to_str().unwrap();
        assert!(
            policy.starts_with("default-src 'none'") && tower_quota_admin::OPENAPI.contains(policy)
        );
        assert_eq!(response.headers()["x-content-type-options"], "nosniff");
        assert_eq!(response.headers()["cache-control"], "no-store");
    }
}

#[tokio::test]
async fn a_body_that_is_wrong_changes_nothing() {
    let app = App::start(POLICIES).await;
    let request = || app.request("POST", "/admin/api/ban").bearer_auth(TOKEN);
    let ban = |name: &str, value: Value| {
        let mut body = json!({ "policy": "per-tenant", "values": ["acme"] });
        body[name] = value;
        body
    };
    assert_eq!(
        status(
            request().header("content-type", "text/plain").body(ban("note", "".into()).to_string())
        )
        .await,
        415
    );
    for (body, expected) in [
        (ban("note", "a".repeat(17_000).into()), 413),
        (ban("note", "a".repeat(501).into()), 400),
        (ban("fro", "1h".into()), 400),
        (ban("for", "soon".into()), 400),
        (ban("for", "0s".into()), 400),
        (ban("values", json!(["a".repeat(1025)])), 400),
        (ban("values", json!([])), 400),
        (ban("billing_day", 32.into()), 400),
        (ban("plan", "gold".into()), 400),
        (ban("policy", "none".into()), 404),
        (json!([]), 400),
    ] {
        assert_eq!(status(request().json(&body)).await, expected, "{body}");
    }
    assert_eq!(app.get("orders").await["total"], 0);
}

#[tokio::test]
async fn a_prefix_with_no_slash_leads_to_the_page() {
    let app = App::start(POLICIES).await;
    let client = reqwest::Client::builder().no_proxy().build().unwrap();
    let response = client.get(format!("http://{}/admin", app.address)).send().await.unwrap();
    assert_eq!((response.status().as_u16(), response.url().path()), (200, "/admin/"));
}

#[tokio::test]
async fn it_serves_a_listener_of_its_own() {
    let (token, (listener, address)) = (random_token().unwrap(), listen().await);
    let admin = Admin::builder(&limiter()).token(&token).build().unwrap();
    assert_eq!(
        admin.link(&format!("http://{address}")),
        format!("http://{address}/#token={token}")
    );
    tokio::spawn(admin.serve(listener));
    assert_eq!(status(client().get(format!("http://{address}/"))).await, 200);
    assert_eq!(
        status(client().get(format!("http://{address}/api/policies")).bearer_auth(token)).await,
        200
    );
}
