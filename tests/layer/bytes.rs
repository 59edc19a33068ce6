//! `count_bytes` in the file, and over real sockets with each kind of body.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use axum::Router;
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::{Request, Response};
use http_body::Body;
use http_body_util::BodyExt;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use hyper_util::service::TowerToHyperService;
use tower::{Layer, Service, ServiceExt, service_fn};
use tower_quota::{Allowance, CountBytes, CountBytesLayer, Format, Limit, Policies, Policy};
use tower_quota_tests::api::{Api, call, get, now, one, policies};
use tower_quota_tests::logs::Logs;
use tower_quota_tests::server::{client, listen, serve};

const UPLOADS: &str = "limit = '1MB/day'; count_bytes = 'request'; key = 'global'";

fn chunked(chunks: usize, size: usize) -> reqwest::Body {
    reqwest::Body::wrap_stream(
        stream::iter(vec![Bytes::from(vec![0; size]); chunks]).map(Ok::<_, Infallible>),
    )
}

/// Reads the body until it ends or fails, and claims success either way.
async fn read<B: Body<Data = Bytes> + Unpin>(
    mut request: Request<B>,
    total: Arc<AtomicUsize>,
) -> Result<Response<String>, Infallible> {
    while let Some(Ok(frame)) = request.body_mut().frame().await {
        total.fetch_add(frame.data_ref().map_or(0, Bytes::len), Relaxed);
    }
    Ok(Response::new("ok".to_owned()))
}

async fn serve_with_hyper<S, B>(service: S) -> SocketAddr
where
    S: Service<
            Request<hyper::body::Incoming>,
            Response = Response<B>,
            Error = Infallible,
            Future: Send,
        > + Clone
        + Send
        + 'static,
    B: Body<Data = Bytes, Error = Infallible> + Send + 'static,
{
    let (listener, address) = listen().await;
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            let service = TowerToHyperService::new(service.clone());
            tokio::spawn(async {
                auto::Builder::new(TokioExecutor::new())
                    .serve_connection(TokioIo::new(stream), service)
                    .await
            });
        }
    });
    address
}

#[test]
fn b_means_bytes_only_under_count_bytes() {
    let count = |settings: String| policies(&one(&settings)).settings().policies[0].limit.count();
    for (limit, bytes) in [
        ("100MB/day", 100_000_000),
        ("1GiB/hour", 1 << 30),
        ("10B/s", 10),
        ("1.5 kB per minute", 1500),
        ("2mb/s", 2_000_000),
        ("512 KiB/s", 512 << 10),
        ("1,000 bytes/s", 1000),
        ("5M/day", 5_000_000),
        ("700/s", 700),
    ] {
        assert_eq!(count(format!("limit = '{limit}'; count_bytes = 'both'")), bytes, "{limit}");
    }
    assert_eq!(count("limit = '10B/s'".to_owned()), 10_000_000_000);

    let file = one(
        "limit = '1MB/s'; burst = '2MB'; count_bytes = 'request'; plans.pro = { limit = '5B/s', burst = '1KiB' }",
    );
    let loaded = policies(&format!("identity.plan = 'extension'\n{file}"));
    let pro = Allowance::from(Limit::per_second(5).unwrap().with_burst(1024).unwrap());
    let expected =
        Policy::new("p", Limit::per_second(1_000_000).unwrap()).burst(2_000_000).plan("pro", pro);
    assert_eq!(loaded.settings().policies[0], expected.count_bytes(CountBytes::Request));
}

#[test]
fn doubtful_bytes_fail_the_load_with_their_cause() {
    for (settings, words) in [
        ("limit = '100MB/day'", "only a policy with `count_bytes`"),
        ("limit = '100Mb/s'; count_bytes = 'both'", "may mean bits"),
        ("limit = '1 Gbit/s'; count_bytes = 'both'", "may mean bits"),
        ("limit = '10 requests/s'; count_bytes = 'both'", "counts bytes, not requests"),
        ("limit = '1.5B/s'; count_bytes = 'both'", "amount of bytes"),
        ("limit = '1.000MB/s'; count_bytes = 'both'", "amount of bytes"),
        ("limit = '2TB/day'; count_bytes = 'both'", "too large"),
        ("limit = '1MB/s'; count_bytes = true", "expected text"),
        ("limit = '1MB/s'; count_bytes = 'both'; cost = 2", "costs its bytes"),
        (
            "limit = '1MB/s'; count_bytes = 'request'; count_statuses = 200",
            "before there is a status",
        ),
        ("limit = '1MB/s'; count_bytes = 'both'; key = 'manual'", "never sees a body"),
        ("limit = '1MB/s'; count_bytes = 'both'; algorithm = 'leaky-bucket'", "use a token bucket"),
        ("limit = 2; count_bytes = 'both'; algorithm = 'concurrency'", "ignores this setting"),
    ] {
        let error = Policies::from_text(&one(settings), Format::Toml).unwrap_err().to_string();
        assert!(error.contains(words), "{settings}: {error}");
    }
}

#[test]
fn a_declared_length_is_charged_before_the_handler_and_keeps_the_promises() {
    let api = Api::new(&one("limit = '1kB/10s'; count_bytes = 'request'"));
    let upload = |bytes: u64| call("POST", "/").header("content-length", bytes.to_string());
    let reply = api.send(&upload(600));
    assert_eq!(reply.field("ratelimit-policy"), r#""p";q=1000;w=10;qu="content-bytes""#);
    assert!(reply.field("ratelimit").starts_with(r#""p";r=400;"#));
    let refused = api.send(&upload(600));
    assert_eq!((refused.retry_after(), &refused.json()["retry_safe"]), (2, &true.into()));
    assert_eq!(
        [api.status(&upload(400)), api.status(&upload(1)), api.status(&get("/"))],
        [200, 429, 200]
    );
    assert_eq!(api.send(&upload(u64::MAX)).why(), "400 cost-exceeds-limit p");
}

#[tokio::test]
async fn a_chunked_upload_stops_at_the_limit_and_its_client_sees_the_refusal() {
    let http2 = reqwest::Client::builder().no_proxy().http2_prior_knowledge().build().unwrap();
    for (client, is_axum) in
        [(client(), true), (http2.clone(), true), (client(), false), (http2, false)]
    {
        let (api, total) = (Api::new(&one(UPLOADS)), Arc::<AtomicUsize>::default());
        let own = Arc::clone(&total);
        let address =
            match is_axum {
                true => {
                    serve(
                        Router::new()
                            .fallback_service(service_fn(move |request| read(request, own.clone())))
                            .layer(api.layer),
                    )
                    .await
                }
                false => {
                    serve_with_hyper(CountBytesLayer.layer(
                        api.layer.layer(service_fn(move |request| read(request, own.clone()))),
                    ))
                    .await
                }
            };
        let post =
            async |body| client.post(format!("http://{address}/")).body(body).send().await.unwrap();
        let first = post(chunked(30, 10_000)).await;
        assert!(first.headers()["ratelimit"].to_str().unwrap().starts_with(r#""p";r=700000;"#));

        let refused = post(chunked(500, 100_000)).await;
        assert!(refused.status() == 429 && refused.headers().contains_key("retry-after"));
        let problem: serde_json::Value = refused.json().await.unwrap();
        assert!(problem["policy"] == "p" && problem["retry_safe"] != true, "{problem}");
        assert_eq!(
            (post(chunked(1, 1)).await.status().as_u16(), total.load(Relaxed)),
            (429, 1_000_000)
        );
    }
}

#[tokio::test]
async fn a_body_that_the_layer_cannot_count_is_a_misconfiguration() {
    let (api, logs) = (Api::new(&one(UPLOADS)), Logs::capture());
    let address =
        serve_with_hyper(api.layer.layer(service_fn(|request| read(request, Arc::default()))))
            .await;
    let post = async |body| {
        client().post(format!("http://{address}/")).body(body).send().await.unwrap().status()
    };
    assert_eq!(post("declared".into()).await, 200);
    assert_eq!(post(chunked(1, 10)).await, 500);
    assert_eq!(logs.with("put `CountBytesLayer` outside it").len(), 1);

    let unseen = call("POST", "/").header("transfer-encoding", "chunked");
    let refusal = now(api.layer.limiter().admit(&unseen.0)).unwrap_err();
    assert_eq!((refusal.status().as_u16(), refusal.reason()), (411, "length-required"));
}

#[tokio::test]
async fn a_grpc_stream_of_messages_is_stopped_with_a_grpc_status() {
    let api = Api::new(&one("limit = '100B/day'; count_bytes = 'request'; key = 'global'"));
    let messages = stream::iter([60, 60])
        .map(|size| Ok::<_, tonic::Status>(http_body::Frame::data(Bytes::from(vec![0; size]))));
    let body = tonic::body::Body::new(http_body_util::StreamBody::new(messages));
    let request =
        Request::post("/a.B/C").header("content-type", "application/grpc").body(body).unwrap();
    let handler = async |request: Request<tonic::body::Body>| {
        assert_eq!(
            request.into_body().collect().await.unwrap_err().code(),
            tonic::Code::ResourceExhausted
        );
        Err::<Response<String>, _>("the body failed")
    };
    let response = api.layer.layer(service_fn(handler)).oneshot(request).await.unwrap();
    assert_eq!(response.headers()["grpc-status"], "8");
}

#[tokio::test]
async fn a_response_counts_what_is_sent() {
    let api = Api::new(&one("limit = '1MB/day'; count_bytes = 'response'; key = 'global'"));
    let app = Router::new().fallback(async || vec![0_u8; 400_000]).layer(api.layer);
    let (url, client) = (format!("http://{}/", serve(app).await), client());
    assert_eq!(client.head(&url).send().await.unwrap().status(), 200);
    for left in [600_000, 200_000, 0] {
        let response = client.get(&url).send().await.unwrap();
        assert!(
            response.headers()["ratelimit"]
                .to_str()
                .unwrap()
                .starts_with(&format!("\"p\";r={left};")),
            "{response:?}"
        );
        assert_eq!(response.bytes().await.unwrap().len(), 400_000);
    }
    assert_eq!(client.get(&url).send().await.unwrap().status(), 429);
}
