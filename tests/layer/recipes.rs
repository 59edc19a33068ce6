//! The manual's recipes for crawlers, static files and uploads, read from the page and run over real sockets.

use axum::Router;
use axum::body::Body;
use axum::extract::Request;
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use tower_quota::{Format, Settings};
use tower_quota_tests::api::Api;
use tower_quota_tests::manual::fenced;
use tower_quota_tests::server::{client, serve};

const SECRET: &str = "a secret of some length";

/// The first block in `language` under `heading`.
pub(crate) fn snippet(heading: &str, language: &str) -> &'static str {
    let (_, section) =
        include_str!("../../docs/recipes.md").split_once(&format!("\n## {heading}\n")).unwrap();
    fenced(section).find(|block| block.0 == language).unwrap().1
}

/// The address of a server that reads each request's body.
async fn start(heading: &str) -> String {
    let settings =
        Settings::check_text(snippet(heading, "toml"), Format::Toml, |_| Some(SECRET.into()));
    let layer = Api::with(settings.unwrap().build().unwrap()).layer;
    let read = async |request: Request<Body>| {
        request
            .into_body()
            .into_data_stream()
            .take_while(|data| std::future::ready(data.is_ok()))
            .count()
            .await
            .min(1)
            .to_string()
    };
    format!("http://{}", serve(Router::new().fallback(read).layer(layer)).await)
}

async fn admitted(request: reqwest::RequestBuilder, times: usize) -> usize {
    let mut admitted = 0;
    for _ in 0..times {
        admitted += usize::from(request.try_clone().unwrap().send().await.unwrap().status() == 200);
    }
    admitted
}

#[tokio::test]
async fn crawlers_share_a_quota_scrapers_are_refused_and_paging_is_limited() {
    let (base, client) = (start("Crawlers").await, client());
    let get =
        |path: &str, agent: &str| client.get(format!("{base}{path}")).header("user-agent", agent);
    assert_eq!(admitted(get("/", "Mozilla/5.0 (ExampleBot/2.1)"), 40).await, 40);
    assert_eq!(admitted(get("/", "OtherSpider"), 40).await, 20);
    assert_eq!(get("/articles/1", "ScrapeAll/3").send().await.unwrap().status(), 403);
    assert_eq!(admitted(get("/", "ScrapeAll/3"), 1).await, 1);
    assert_eq!(admitted(get("/?page=2", "Firefox"), 15).await, 15);
    assert_eq!(admitted(get("/?after=x", "Firefox"), 15).await, 5);
}

#[tokio::test]
async fn static_files_and_the_health_checker_pass_a_spent_quota() {
    let (base, client) = (start("Static files").await, client());
    let get = |path: &str| client.get(format!("{base}{path}"));
    assert_eq!(admitted(get("/"), 101).await, 100);
    for (path, expected) in
        [("/a/b.css", 1), ("/app.js", 1), ("/assets/logo.png", 1), ("/login;x.css", 0)]
    {
        assert_eq!(admitted(get(path), 1).await, expected, "{path}");
    }
    assert_eq!(admitted(get("/").header("x-probe", SECRET), 1).await, 1);
    assert_eq!(admitted(get("/").header("x-probe", "a guess"), 1).await, 0);
}

#[tokio::test]
async fn uploads_count_whether_or_not_they_declare_their_length() {
    let (base, client) = (start("Uploads").await, client());
    let megabyte = Bytes::from(vec![0; 1_000_000]);
    let chunked = |count| {
        reqwest::Body::wrap_stream(
            stream::iter(vec![megabyte.clone(); count]).map(Ok::<_, std::io::Error>),
        )
    };
    let declared = client.post(&base).body(vec![0; 30_000_000]).send().await.unwrap();
    assert_eq!(
        declared.headers()["ratelimit"].to_str().unwrap().split(";t=").next(),
        Some(r#""uploads";r=70000000"#)
    );
    assert_eq!(client.post(&base).body(chunked(60)).send().await.unwrap().status(), 200);
    assert_eq!(client.post(&base).body(chunked(20)).send().await.unwrap().status(), 429);
    assert_eq!(admitted(client.get(&base), 1).await, 1);
}
