//! Each example, run as a user would run it.

use std::io::{BufRead, BufReader, Lines};
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};

use reqwest::{Method, RequestBuilder};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;
use tower_quota_tests::redis::{Redis, free_port};
use tower_quota_tests::server::{client, eventually};

struct Example {
    process: Child,
    output: Lines<BufReader<ChildStdout>>,
    url: String,
}

impl Example {
    fn start(program: &str, file: Option<&Path>) -> Self {
        Self::run(Command::new(program).args(file))
    }

    fn run(command: &mut Command) -> Self {
        let mut process =
            command.env("PORT", "0").stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        let output = BufReader::new(process.stdout.take().unwrap()).lines();
        let mut example = Self { process, output, url: String::new() };
        example.next_listener();
        example
    }

    fn next_listener(&mut self) {
        self.url =
            self.output.next().unwrap().unwrap().strip_prefix("listening on ").unwrap().to_owned();
    }

    fn request(&self, method: Method, path: &str) -> RequestBuilder {
        client().request(method, format!("{}{path}", self.url))
    }

    fn get(&self, path: &str) -> RequestBuilder {
        self.request(Method::GET, path)
    }
}

impl Drop for Example {
    fn drop(&mut self) {
        let _ = (self.process.kill(), self.process.wait());
    }
}

/// How many of these requests pass before the first 429, and its reason.
async fn until_refused(request: RequestBuilder) -> (usize, String) {
    for sent in 0..200 {
        let response = request.try_clone().unwrap().send().await.unwrap();
        if response.status() == 429 {
            return (
                sent,
                response.json::<serde_json::Value>().await.unwrap()["reason"]
                    .as_str()
                    .unwrap()
                    .to_owned(),
            );
        }
        response.bytes().await.unwrap();
    }
    panic!("nothing was refused");
}

async fn text(request: RequestBuilder) -> String {
    request.send().await.unwrap().text().await.unwrap()
}

#[tokio::test]
async fn api_limits_by_route_tenant_and_address() {
    let api = Example::start(env!("CARGO_BIN_EXE_api"), None);
    assert_eq!(until_refused(api.get("/search")).await, (3, "ip-route-rate".into()));
    let write = |key| api.request(Method::POST, "/orders").header("x-api-key", key);
    assert_eq!(until_refused(write("acme-1")).await, (5, "tenant-write-rate".into()));
    assert_eq!(until_refused(write("acme-2")).await.0, 0);
    assert_eq!(until_refused(api.get("/")).await.1, "ip-rate");
    assert_eq!(text(api.get("/healthz")).await, "ok\n");
}

#[tokio::test]
async fn api_prints_a_link_to_its_admin_page() {
    let mut api = Example::start(env!("CARGO_BIN_EXE_api"), None);
    until_refused(api.get("/search")).await;
    api.next_listener();
    let line = api.output.next().unwrap().unwrap();
    let token = line.strip_prefix(&format!("the admin page is at {}/#token=", api.url)).unwrap();
    assert!(text(api.get("/api/refusals").bearer_auth(token)).await.contains("ip-route-rate"));
}

#[tokio::test]
async fn hyper_limits_across_connections() {
    let hyper = Example::start(env!("CARGO_BIN_EXE_hyper"), None);
    assert_eq!(until_refused(hyper.get("/")).await, (3, "ip-rate".into()));
}

/// The example's policies in a folder of their own, which gets its store file too.
fn saas(folder: &tempfile::TempDir, policies: &str) -> Example {
    std::fs::write(folder.path().join("saas.toml"), policies).unwrap();
    Example::start(env!("CARGO_BIN_EXE_saas"), Some(&folder.path().join("saas.toml")))
}

const SAAS: &str = include_str!("../policies/saas.toml");

#[tokio::test]
async fn saas_has_plans_reloads_and_reports_metrics() {
    let folder = tempfile::tempdir().unwrap();
    let saas = saas(&folder, SAAS);
    assert_eq!(saas.get("/usage").send().await.unwrap().status(), 401);
    assert_eq!(
        until_refused(saas.get("/orders/1").bearer_auth("free-key")).await,
        (5, "tenant-rate".into())
    );
    assert!(
        text(saas.get("/metrics"))
            .await
            .contains(r#"tower_quota_decisions_total{policy="per-tenant",outcome="refused"} 1"#)
    );

    let policies = SAAS.replace("5/min", "500/min").replace("burst = 50", "burst = 5000");
    std::fs::write(folder.path().join("saas.toml"), policies).unwrap();
    eventually("the reload", async || {
        let response = saas.get("/usage").bearer_auth("free-key").send().await.unwrap();
        response.headers()["ratelimit-policy"].to_str().unwrap().contains("q=500;")
    })
    .await;
}

#[tokio::test]
async fn saas_sells_a_month_with_a_warning_and_a_usage_endpoint() {
    let folder = tempfile::tempdir().unwrap();
    let mut saas = saas(&folder, &SAAS.replace("5M/month", "10/month"));
    assert_eq!(
        until_refused(saas.get("/orders/1").bearer_auth("pro-key")).await,
        (10, "monthly-quota".into())
    );
    assert_eq!(saas.output.next().unwrap().unwrap(), "tenant=acme has used 80% of 10/month");
    let usage = async |key| {
        serde_json::from_str::<serde_json::Value>(&text(saas.get("/usage").bearer_auth(key)).await)
            .unwrap()
    };
    assert_eq!(
        usage("pro-key").await,
        serde_json::json!({ "limit": "10/month", "used": 10, "remaining": 0, "last_month": 0 })
    );
    let daily = text(saas.get("/usage/daily").bearer_auth("pro-key")).await;
    let daily: Vec<serde_json::Value> = serde_json::from_str(&daily).unwrap();
    assert_eq!(daily.iter().map(|day| day["used"].as_u64().unwrap()).sum::<u64>(), 10);
    assert!(daily[0]["day"].as_str().unwrap().parse::<tower_quota::Day>().is_ok());
    text(saas.get("/export").bearer_auth("enterprise-key")).await;
    assert_eq!(usage("enterprise-key").await["used"], 1);
    assert_eq!(saas.get("/export").bearer_auth("unpaid-key").send().await.unwrap().status(), 403);
}

#[tokio::test]
async fn tokens_are_settled_after_the_response() {
    let tokens = Example::start(env!("CARGO_BIN_EXE_tokens"), None);
    let response = tokens.get("/complete?words=30").send().await.unwrap();
    assert!(response.headers()["ratelimit"].to_str().unwrap().starts_with(r#""tokens";r=970;"#));
    assert_eq!(until_refused(tokens.get("/stream?words=450")).await, (2, "ip-rate".into()));
}

#[tokio::test]
async fn login_counts_only_failures() {
    let server = Example::start(env!("CARGO_BIN_EXE_login"), None);
    let login = |user, password| {
        server.request(Method::POST, "/login").form(&[("user", user), ("password", password)])
    };
    for _ in 0..10 {
        assert_eq!(text(login("bob", "correct horse")).await, "welcome\n");
    }
    assert_eq!(until_refused(login("alice", "guess")).await, (5, "account-login-rate".into()));
    assert_eq!(until_refused(login("Alice ", "guess")).await.0, 0);
    assert_eq!(text(login("bob", "correct horse")).await, "welcome\n");
}

#[tokio::test]
async fn grpc_refuses_in_its_own_terms() {
    let server = Example::start(env!("CARGO_BIN_EXE_grpc"), None);
    let mut client = HealthClient::new(
        tonic::transport::Endpoint::new(server.url.clone()).unwrap().connect().await.unwrap(),
    );
    for _ in 0..3 {
        client.check(HealthCheckRequest::default()).await.unwrap();
    }
    assert_eq!(
        client.check(HealthCheckRequest::default()).await.unwrap_err().code(),
        tonic::Code::ResourceExhausted
    );
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn fleet_shares_one_limit_over_tls_with_a_server_that_it_trusts() {
    let (directory, port) = (tempfile::tempdir().unwrap(), free_port());
    let path = |name: &str| directory.path().join(name).display().to_string();
    let [genuine, other] =
        [(); 2].map(|()| rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap());
    // Only the trust in the server is under test, so a slow handshake is not to count as an outage.
    let policies = include_str!("../policies/fleet.toml")
        .replace("[store.redis]", "[store.redis]\ntimeout = '30s'");
    for (name, text) in [
        ("cert", genuine.cert.pem()),
        ("key", genuine.signing_key.serialize_pem()),
        ("other", other.cert.pem()),
        ("p.toml", policies),
    ] {
        std::fs::write(path(name), text).unwrap();
    }
    let tls = format!(
        "tls-port {port}\ntls-auth-clients no\ntls-cert-file {}\ntls-key-file {}",
        path("cert"),
        path("key")
    );
    let _server = Redis::with(&format!("{tls}\nrequirepass secret"), &[]);

    for (trusted, second_admits) in [("cert", 0), ("other", 5)] {
        let url = format!("rediss://:secret@127.0.0.1:{port}");
        let mut fleet = Example::run(
            Command::new(env!("CARGO_BIN_EXE_fleet"))
                .arg(path("p.toml"))
                .env("REDIS_URL", url)
                .env("SSL_CERT_FILE", path(trusted)),
        );
        assert_eq!(until_refused(fleet.get("/")).await.0, 5);
        fleet.next_listener();
        assert_eq!(until_refused(fleet.get("/")).await.0, second_admits, "{trusted}");
    }
}

#[tokio::test]
async fn batch_gets_past_the_burst_with_no_refusal() {
    let folder = tempfile::tempdir().unwrap();
    let saas = saas(&folder, SAAS);
    let output =
        Command::new(env!("CARGO_BIN_EXE_batch")).args([&saas.url, "60"]).output().unwrap();
    assert!(String::from_utf8(output.stdout).unwrap().starts_with("fetched 60 orders"));
    let metrics = text(saas.get("/metrics")).await;
    assert!(
        metrics.contains(r#"{policy="per-ip",outcome="admitted"} 60"#)
            && metrics.lines().all(|line| !line.contains("refused\"") || line.ends_with(" 0"))
    );
}

#[test]
fn overload_sheds_the_big_tenant_in_its_surge() {
    let output = Command::new(env!("CARGO_BIN_EXE_overload")).output().unwrap();
    let [out, log] = [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
    let shed = |line: &str| line.split(" / ").nth(1).unwrap().parse::<u32>().unwrap();
    assert!(
        out.lines().count() == 11 && out.lines().skip(1).map(shed).sum::<u32>() > 1000,
        "{out}{log}"
    );
}

#[tokio::test]
async fn the_counting_store_sees_every_decision() {
    let example = Example::start(env!("CARGO_BIN_EXE_counting_store"), None);
    for status in [200, 200, 200, 429] {
        assert_eq!(example.get("/").send().await.unwrap().status(), status);
    }
    assert_eq!(example.get("/decisions").send().await.unwrap().text().await.unwrap(), "4");
}

#[tokio::test]
#[cfg(unix)]
async fn sigterm_ends_an_example_as_a_normal_exit() {
    for program in [
        env!("CARGO_BIN_EXE_api"),
        env!("CARGO_BIN_EXE_login"),
        env!("CARGO_BIN_EXE_hyper"),
        env!("CARGO_BIN_EXE_tokens"),
    ] {
        let mut example = Example::start(program, None);
        example.get("/").send().await.unwrap();
        let kill = format!("kill -TERM {}", example.process.id());
        assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
        assert!(example.process.wait().unwrap().success(), "{program}");
    }
}
