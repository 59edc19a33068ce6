//! Who may ask, and how much.

use serde_json::json;
use tower_quota_serve::Builder;
use tower_quota_tests::api::one;

use tokio::io::AsyncWriteExt;

use crate::{Service, TOKEN, answer, reply, request, skip};

fn file() -> String {
    one("limit = '100/hour'")
}

#[tokio::test]
async fn a_web_page_cannot_reach_it() {
    let service = Service::with(&file(), |builder| builder.forward_auth(["p"])).await.unwrap();
    let (body, port) = (request(json!({})), service.0.port());
    for content_type in
        ["text/plain", "application/x-www-form-urlencoded", "text/plain; application/json"]
    {
        let call =
            service.post("/v1/admit").header("content-type", content_type).body(body.to_string());
        assert_eq!(reply(call).await.status, 415);
    }
    let preflight =
        "OPTIONS /v1/admit HTTP/1.0\r\nhost: localhost\r\norigin: http://a.example\r\n\r\n";
    let preflight = answer(service.send(preflight).await).await;
    assert!(preflight.contains(" 405 ") && !preflight.contains("access-control"), "{preflight}");
    for path in ["/v1/admit", "/auth"] {
        let rebound = service.post(path).header("host", format!("a.example:{port}")).json(&body);
        assert_eq!(reply(rebound).await.status, 421);
    }
    assert_eq!(service.used("p").await, 0);
    assert_eq!(
        reply(service.post("/v1/admit").header("host", "localhost").json(&body)).await.status,
        200
    );
}

#[tokio::test]
async fn a_token_guards_all_but_the_health_check() {
    let options = |builder: Builder| builder.token(TOKEN).forward_auth(["p"]).metrics(String::new);
    let service = Service::with(&file(), options).await.unwrap();
    for path in [
        "/v1/admit",
        "/v1/check",
        "/v1/settle",
        "/v1/renew",
        "/v1/openapi.json",
        "/auth",
        "/metrics",
    ] {
        assert_eq!(reply(service.post(path)).await.status, 401, "{path}");
        assert_eq!(
            reply(service.post(path).header("tower-quota-token", &TOKEN[1..])).await.status,
            401
        );
    }
    let admit =
        || service.post("/v1/admit").header("host", "quota.internal").json(&request(json!({})));
    assert_eq!(reply(admit().bearer_auth(TOKEN)).await.status, 401);
    for call in [
        admit().header("tower-quota-token", TOKEN),
        service.get("/metrics").bearer_auth(TOKEN),
        service.get("/healthz"),
    ] {
        assert_eq!(reply(call).await.status, 200);
    }
}

const POST: &str = "POST /v1/admit HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\ncontent-type: application/json\r\n";

#[tokio::test]
async fn large_heads_and_bodies_are_turned_away() {
    let service = Service::start(&file()).await;
    let chunked = format!("transfer-encoding: chunked\r\n\r\n20001\r\n{}\r\n", " ".repeat(0x20001));
    for (rest, status) in [
        (format!("a: {}", "a".repeat(66_000)), 431),
        ("a: a\r\n".repeat(100) + "\r\n", 431),
        ("content-length: 131073\r\n\r\n".to_owned(), 413),
        (chunked, 413),
    ] {
        let answer = answer(service.send(&format!("{POST}{rest}")).await).await;
        assert!(answer.starts_with(&format!("HTTP/1.1 {status}")), "{answer}");
    }
}

#[tokio::test]
async fn slow_heads_and_bodies_lose_their_connection() {
    let service = Service::start(&file()).await;
    let (head, body) = (
        service.send(POST).await,
        service.send(&format!("{POST}content-length: 9\r\n\r\n{{")).await,
    );
    service.admit("/").await;
    skip(11).await;
    assert!(answer(body).await.starts_with("HTTP/1.1 408"));
    skip(25).await;
    assert_eq!(answer(head).await, "");
}

#[tokio::test]
async fn a_body_may_come_in_pieces_and_a_request_may_wait_for_long() {
    let service =
        Service::start(&one("limit = 1; algorithm = 'concurrency'; max_wait = '2min'")).await;
    let (first, body) = (service.admit("/").await, request(json!({})).to_string());
    let (start, end) = body.split_at(9);
    let mut queued =
        service.send(&format!("{POST}content-length: {}\r\n\r\n{start}", body.len())).await;
    reply(service.get("/healthz")).await;
    queued.write_all(end.as_bytes()).await.unwrap();
    reply(service.get("/healthz")).await;
    skip(50).await;
    service.settle(&first, 200).await;
    assert!(answer(queued).await.contains(r#""admitted":true"#));
}
