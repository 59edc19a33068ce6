//! The manual's configurations, in the real nginx, Caddy and Traefik.

use std::net::IpAddr;

use axum::{Router, routing};
use futures_util::future::join_all;
use reqwest::RequestBuilder;
use tower_quota::RateLimitLayer;
use tower_quota_tests::api::{Api, call, one, policies, policy};
use tower_quota_tests::redis::Redis;
use tower_quota_tests::server::{eventually, serve};

use crate::programs::{Program, free_address};
use crate::{Endpoint, Service, answer, reply};

const PROXY: &str = "client_ip.trusted_proxies = '127.0.0.1'\nexempt.paths = '/ready'\n";

/// A request from 127.0.0.`host`.
fn from(host: u8, to: Endpoint, method: &str, path: &str) -> RequestBuilder {
    let client =
        reqwest::Client::builder().no_proxy().local_address(IpAddr::from([127, 0, 0, host]));
    client.build().unwrap().request(method.parse().unwrap(), format!("http://{}{path}", to.0))
}

/// Traefik listens before it has read its routes, and until then answers with a 404 of its own.
async fn proxy(name: &str, service: Endpoint, app: Endpoint) -> Program {
    let proxy = Program::proxy(name, service, app, str::to_owned);
    eventually("it has routes", async || {
        reply(proxy.get("/ready")).await.body != "404 page not found\n"
    })
    .await;
    proxy
}

async fn forwarding(file: &str) -> Service {
    Service::with(file, |builder| builder.forward_auth([""; 0])).await.unwrap()
}

async fn passes_on_every_decision(name: &str) {
    let file = [
        PROXY,
        "identity = { key = 'header:x-key', site = 'host' }\n",
        &policy(
            "login",
            "limit = '2/hour'; paths = '/login'; methods = 'POST'; key = ['ip', 'site']",
        ),
        &policy("keyed", "limit = '2/hour'; paths = '/keyed'; key = 'key'; missing = 'reject'"),
        &policy("barred", "limit = 'blocked'; paths = '/barred'; detail = 'Non, désolé: \"$uri\"'"),
    ]
    .concat();
    let (service, layer) = (forwarding(&file).await, Api::new(&file));
    let app =
        Endpoint(serve(Router::new().fallback(async |body: String| format!("got {body}"))).await);
    let proxy = proxy(name, *service, app).await;

    // The layer gets the same requests, and says what each answer should be.
    for (method, path, status) in [
        ("GET", "/free", 200),
        ("POST", "/login?a=b", 200),
        ("POST", "/login", 200),
        ("POST", "/login", 429),
        ("GET", "/keyed", 400),
        ("GET", "/barred", 403),
    ] {
        let expected =
            layer.send(&call(method, path).from("127.0.0.2").header("host", "127.0.0.1"));
        let got = reply(from(2, *proxy, method, path).body("this")).await;
        assert_eq!((got.status, expected.status), (status, status), "{path}: {}", proxy.log());
        assert_eq!(got.body, if status == 200 { "got this" } else { &expected.body });
        if status != 200 || name != "traefik" {
            let names = expected.headers.keys().map(|name| name.as_str());
            for name in names.chain(["ratelimit", "ratelimit-policy", "retry-after"]) {
                assert_eq!(got.headers.get(name), expected.headers.get(name), "{path}: {name}");
            }
        }
    }

    for (header, value) in [
        ("x-forwarded-for", "203.0.113.9"),
        ("x-forwarded-uri", "/ready"),
        ("x-forwarded-method", "GET"),
        ("x-forwarded-host", "other.example"),
        ("x-real-ip", "203.0.113.9"),
        ("forwarded", "for=203.0.113.9;host=other.example"),
        ("connection", "x-forwarded-for, x-forwarded-host, x-forwarded-uri, x-forwarded-method"),
        ("content-type", "application/grpc"),
    ] {
        let forged = from(2, *proxy, "POST", "/login").header(header, value);
        assert_eq!(reply(forged).await.why(), "429 ip-site-rate login", "{header}");
    }
    for path in ["/LOGIN", "/login;x", "/login.json", "//login"] {
        let refusal = reply(from(2, *proxy, "POST", path)).await;
        assert_eq!(
            (refusal.status, &*refusal.field("content-type")),
            (429, "application/problem+json"),
            "{path}"
        );
    }
    assert_eq!(reply(from(3, *proxy, "POST", "/login")).await.status, 200);

    let store =
        format!("store.redis = {{ url = 'redis://{}', on_failure = 'closed' }}\n", free_address());
    let closed = forwarding(&format!("{store}{PROXY}{}", one("limit = '1/hour'"))).await;
    let refusal = reply(self::proxy(name, *closed, app).await.get("/")).await;
    assert_eq!((&*refusal.why(), refusal.retry_after()), ("503 limiter-unavailable p", 1));

    let folder = tempfile::tempdir().unwrap();
    let store = format!("store.file = {:?}\n", folder.path().join("quota.db"));
    let trial =
        forwarding(&format!("{store}{PROXY}{}", one("limit = '1/lifetime'; key = 'global'"))).await;
    let trial = self::proxy(name, *trial, app).await;
    for should_retry in ["", "false"] {
        assert_eq!(reply(trial.get("/")).await.field("x-should-retry"), should_retry);
    }

    let absent = Endpoint(free_address());
    let orphan = self::proxy(name, absent, app).await;
    assert!([500, 502].contains(&reply(orphan.get("/free")).await.status));
}

#[tokio::test]
#[ignore = "needs nginx; run scripts/test"]
async fn nginx_passes_on_every_decision() {
    passes_on_every_decision("nginx").await;
}

#[tokio::test]
#[ignore = "needs Caddy; run scripts/test"]
async fn caddy_passes_on_every_decision() {
    passes_on_every_decision("caddy").await;
}

#[tokio::test]
#[ignore = "needs Traefik; run scripts/test"]
async fn traefik_passes_on_every_decision() {
    passes_on_every_decision("traefik").await;
}

#[tokio::test]
#[ignore = "needs nginx; run scripts/test"]
async fn nginx_charges_once_across_an_internal_redirect_and_keeps_its_own_403() {
    let service = forwarding(&format!("{PROXY}{}", one("limit = '5/hour'"))).await;
    let app = Endpoint(serve(Router::new().route("/app", routing::get(async || "app"))).await);
    let own =
        "location /page { try_files /absent /app; } location /denied { deny all; } location / {";
    let nginx =
        Program::proxy("nginx", *service, app, |manual| manual.replace("location / {", own));
    for left in ["r=4", "r=3"] {
        let got = reply(from(2, *nginx, "GET", "/page")).await;
        assert!(got.body == "app" && got.field("ratelimit").contains(left), "{got:?}");
    }
    assert!(
        answer(nginx.send("GET /denied HTTP/1.0\r\n\r\n").await).await.starts_with("HTTP/1.1 403")
    );
}

#[tokio::test]
#[ignore = "needs Redis, the proxies, Python and Node; run scripts/test"]
async fn axum_python_and_node_share_one_quota_exactly() {
    let redis = Redis::start();
    let store = format!("store.redis = {{ url = '{}', timeout = '10s' }}\n", redis.url());
    let file = format!("{store}{PROXY}{}", one("limit = '50/day'; algorithm = 'sliding-log'"));
    let rust = Router::new()
        .route("/", routing::get(async || "hello"))
        .layer(RateLimitLayer::new(policies(&file)));
    let (python, node) = (Program::app("python", None, &[]), Program::app("node", None, &[]));
    let (mut doors, mut running) = (vec![Endpoint(serve(rust).await)], Vec::new());
    for (name, app) in [("nginx", &python), ("caddy", &node), ("traefik", &python)] {
        let service = Program::serve(&file, "--forward-auth", &[]).unwrap();
        let proxy = proxy(name, *service, **app).await;
        doors.push(*proxy);
        running.push((service, proxy));
    }

    for &door in &doors {
        assert_eq!(reply(from(2, door, "GET", "/")).await.body, "hello");
    }
    let calls = doors.iter().cycle().take(120).map(|&door| reply(from(2, door, "GET", "/")));
    let statuses: Vec<_> = join_all(calls).await.iter().map(|reply| reply.status).collect();
    let count = |wanted| statuses.iter().filter(|&&status| status == wanted).count();
    assert_eq!([count(200), count(429)], [46, 74]);
    for &door in &doors {
        assert_eq!(reply(from(2, door, "GET", "/")).await.why(), "429 ip-rate p");
        assert_eq!(reply(from(3, door, "GET", "/")).await.status, 200);
    }
}
