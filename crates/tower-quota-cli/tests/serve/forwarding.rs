//! `/auth`, asked as a proxy would.

use reqwest::RequestBuilder;
use tower_quota_tests::api::{one, policies, policy};

use crate::{CALLER, Service, reply};

const PROXY: &str =
    "client_ip.trusted_proxies = '127.0.0.1'\nidentity = { site = 'host', tenant = 'extension' }\n";

async fn forwarding(file: &str, only: &[&str]) -> Result<Service, String> {
    let service =
        Service::with(&format!("{PROXY}{file}"), |builder| builder.forward_auth(only.to_vec()))
            .await;
    service.map_err(|error| error.to_string())
}

fn about(call: RequestBuilder, [method, uri, host, client]: [&str; 4]) -> RequestBuilder {
    let call = call.header("x-forwarded-method", method).header("x-forwarded-uri", uri);
    call.header("x-forwarded-host", host).header("x-forwarded-for", client)
}

#[tokio::test]
async fn it_decides_the_request_that_the_headers_describe() {
    let file = one("limit = '1/hour'; methods = 'POST'; paths = '/login'; key = ['ip', 'site']");
    let service = forwarding(&file, &[]).await.unwrap();
    for (described, status) in [
        (["POST", "/login", "a.example", CALLER], 200),
        (["POST", "/Login.json?next=/", "A.example:443", "203.0.113.9, 192.0.2.1"], 429),
        (["GET", "/login", "a.example", CALLER], 200),
        (["POST", "/", "a.example", CALLER], 200),
        (["POST", "/login", "b.example", CALLER], 200),
        (["POST", "/login", "a.example", "192.0.2.2"], 200),
    ] {
        assert_eq!(
            reply(about(service.get("/auth?a=b"), described)).await.status,
            status,
            "{described:?}"
        );
    }
    let grpc = service.post("/auth").header("content-type", "application/grpc").body("x");
    assert_eq!(
        reply(about(grpc, ["POST", "/login", "a.example", CALLER])).await.why(),
        "429 ip-site-rate p"
    );
}

#[tokio::test]
async fn a_proxy_that_omits_or_repeats_a_header_is_told_so() {
    let service = forwarding(&one("limit = '1/hour'"), &[]).await.unwrap();
    assert_eq!(reply(service.get("/auth")).await.json()["field"], "x-forwarded-method");
    let twice =
        about(service.get("/auth").header("x-forwarded-uri", "/free"), ["GET", "/", "a", CALLER]);
    assert_eq!(reply(twice).await.json()["field"], "x-forwarded-uri");
    let off = Service::start(&one("limit = '1/hour'")).await;
    assert!(reply(off.get("/auth")).await.body.contains("--forward-auth"));
}

#[tokio::test]
async fn a_policy_that_a_proxy_cannot_apply_fails_the_start_and_a_reload_unless_it_is_left_out() {
    let plain = one("limit = '5/hour'");
    for settings in [
        "limit = 1; algorithm = 'concurrency'",
        "algorithm = 'adaptive'",
        "limit = '1MB/hour'; count_bytes = 'request'",
        "limit = '1/hour'; count_statuses = 401",
        "limit = '1/hour'; unit = 'tokens'; cost = 1; mode = 'off'",
        "limit = '1/hour'; key = 'tenant'",
        "limit = '1/hour'; when.tenant = 'acme'",
        "limit = '1/hour'; meter = true",
    ] {
        let both = plain.clone() + &policy("unfit", settings);
        let error = forwarding(&both, &[]).await.err().unwrap();
        assert!(error.contains("\"unfit\"") && error.contains("--only"), "{error}");
        let running = forwarding(&plain, &[]).await.unwrap();
        let error = running.limiter.reload(policies(&format!("{PROXY}{both}"))).unwrap_err();
        assert!(error.to_string().contains("\"unfit\""), "{error}");

        let service = forwarding(&both, &["p"]).await.unwrap();
        for _ in 0..2 {
            assert_eq!(
                reply(about(service.get("/auth"), ["GET", "/", "a", CALLER])).await.status,
                200
            );
        }
        assert_eq!(service.used("p").await, 2);
    }
    assert!(forwarding(&plain, &["q"]).await.err().unwrap().contains("\"q\""));
}

#[tokio::test]
async fn an_exemption_or_a_lower_price_by_suffix_needs_a_literal_prefix() {
    let exempt = |path: &str| format!("exempt.paths = '{path}'\n{}", one("limit = '1/hour'"));
    let priced = |path: &str, cost: u8| {
        one(&format!("limit = '9/hour'; costs = {{ paths = '{path}', cost = {cost} }}"))
    };
    for file in [exempt("/{*rest}.css"), exempt("/{name}.css"), priced("/{*rest}.css", 0)] {
        let error = Service::with(&file, |builder| builder).await.err().unwrap();
        assert!(error.to_string().contains("literal prefix"), "{error}");
    }
    Service::start(&priced("/{*rest}.zip", 5)).await;
    let service = Service::start(&exempt("/static/{*rest}.css")).await;
    for (path, is_admitted) in
        [("/", true), ("/static/a.css", true), ("/static/a;.css", false), ("/STATIC/a.css", false)]
    {
        assert_eq!(service.admit(path).await["admitted"], is_admitted, "{path}");
    }
}
