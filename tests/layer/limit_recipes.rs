//! The manual's recipes for a trial and for nginx's `limit_req`, read from the page and run over real sockets.

use std::fs;
use std::net::SocketAddr;
use std::process::{Child, Command};
use std::time::Instant;

use axum::extract::Request;
use axum::{Router, middleware};
use futures_util::future::join_all;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tower_quota::{Caller, Identity, Policies, RateLimitLayer};
use tower_quota_client::{GaveUp, Pacer, Why};
use tower_quota_tests::redis::free_port;
use tower_quota_tests::server::{client, eventually, serve};

use crate::recipes::snippet;

const NGINX: &str = "An nginx `limit_req` file";
const PATHS: [&str; 3] = ["api", "search", "export"];

#[tokio::test]
async fn a_trial_ends_for_good_until_a_grant_or_a_plan() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("policies.toml"), snippet("A trial", "toml")).unwrap();
    let layer =
        RateLimitLayer::new(Policies::from_file(folder.path().join("policies.toml")).unwrap());
    let limiter = layer.limiter().clone();
    let authenticate = async |mut request: Request| {
        let plan = request.uri().query().unwrap_or_default();
        let identity = Identity::new().with("tenant", "acme").with("plan", plan);
        request.extensions_mut().insert(identity.with_start_date("2024-02-29".parse().unwrap()));
        request
    };
    let app = Router::new().fallback(async || "ok").layer(layer);
    let address = serve(app.layer(middleware::map_request(authenticate))).await;
    let paced = reqwest_middleware::ClientBuilder::new(client()).with(Pacer::default()).build();
    let send =
        async |plan: &str| paced.get(format!("http://{address}/?{plan}")).send().await.unwrap();

    for requests in [100, 50] {
        for _ in 0..requests {
            assert_eq!(send("").await.status(), 200);
        }
        let refused = send("").await;
        let gave_up = refused.extensions().get::<GaveUp>().unwrap();
        assert_eq!((gave_up.why, gave_up.attempts, gave_up.reset), (Why::ServerSaidNo, 1, None));
        assert!(refused.status() == 429 && !refused.headers().contains_key("retry-after"));
        limiter.grant("quota", Caller::from("acme").plan(""), 50).await.unwrap();
    }
    let paid = send("paid").await;
    assert!(paid.headers()["ratelimit"].to_str().unwrap().starts_with(r#""quota";r=49999;t="#));
}

/// Stops when it is dropped.
struct Nginx(
    Child,
    SocketAddr,
    #[expect(dead_code, reason = "it holds the files")] tempfile::TempDir,
);

impl Nginx {
    async fn start() -> Self {
        let (folder, address) =
            (tempfile::tempdir().unwrap(), SocketAddr::from(([127, 0, 0, 1], free_port())));
        let limits =
            snippet(NGINX, "nginx").replace("server {", &format!("server {{ listen {address};"));
        let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
            .map(|kind| format!("{kind}_temp_path temporary;"))
            .concat();
        let top = "daemon off; master_process off; pid pid; error_log log; events {}";
        let text = format!("{top} http {{ access_log off; root .; {temporary} {limits} }}");
        fs::write(folder.path().join("nginx.conf"), text).unwrap();
        PATHS.iter().for_each(|path| fs::write(folder.path().join(path), "ok").unwrap());
        let process = Command::new(std::env::var("NGINX").unwrap_or_else(|_| "nginx".to_owned()))
            // nginx takes this variable for a list of sockets to inherit.
            .env_remove("NGINX")
            .args(["-e", "log", "-c", "nginx.conf", "-p"])
            .arg(folder.path())
            .spawn()
            .expect("no nginx; run scripts/test");
        let nginx = Self(process, address, folder);
        eventually("nginx listens", async || TcpStream::connect(address).await.is_ok()).await;
        nginx
    }
}

impl Drop for Nginx {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

/// The status of each of twelve requests that are sent at once, and how many half seconds it took.
async fn twelve_at_once(address: SocketAddr, path: &str) -> Vec<(u16, u128)> {
    let connections = join_all((0..12).map(|_| TcpStream::connect(address))).await;
    let start = Instant::now();
    let exchange = async |mut connection: TcpStream| {
        let request = format!("GET /{path} HTTP/1.1\r\nhost: a\r\nconnection: close\r\n\r\n");
        connection.write_all(request.as_bytes()).await.unwrap();
        let mut response = String::new();
        connection.read_to_string(&mut response).await.unwrap();
        (response[9..12].parse().unwrap(), (start.elapsed().as_millis() + 100) / 500)
    };
    let mut results = join_all(connections.into_iter().map(|one| exchange(one.unwrap()))).await;
    results.sort_unstable();
    results
}

#[tokio::test]
#[ignore = "needs nginx; run scripts/test"]
async fn nginx_and_the_policies_pass_delay_and_refuse_the_same_requests() {
    let expected = [(5, 4), (5, 0), (1, 4)].map(|(at_once, waiting)| {
        let admitted = [0].repeat(at_once).into_iter().chain(1..=waiting).map(|time| (200, time));
        admitted.chain([(429, 0); 12]).take(12).collect::<Vec<_>>()
    });
    let results = async |address| join_all(PATHS.map(|path| twelve_at_once(address, path))).await;
    let (mut theirs, mut ours) = (Vec::new(), Vec::new());
    // nginx has only the real clock, on which a busy machine can spoil a round.
    for _ in 0..5 {
        let nginx = Nginx::start().await;
        let layer = RateLimitLayer::new(snippet(NGINX, "toml").parse().unwrap());
        let address = serve(Router::new().fallback(async || "ok").layer(layer)).await;
        (theirs, ours) = tokio::join!(results(nginx.1), results(address));
        if theirs == expected && ours == expected {
            break;
        }
    }
    assert_eq!(ours, theirs);
    assert_eq!(ours, expected);
}
