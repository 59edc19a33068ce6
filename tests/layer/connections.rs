//! Real sockets.

use std::convert::Infallible;

use axum::extract::ws::WebSocketUpgrade;
use axum::response::sse::{Event, Sse};
use axum::{Router, routing};
use bytes::Bytes;
use futures_util::{SinkExt, StreamExt, stream};
use http::{HeaderMap, Request, Response, Version};
use http_body::{Body, Frame};
use http_body_util::{BodyExt, Full, StreamBody};
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use hyper_util::service::TowerToHyperService;
use tokio_tungstenite::tungstenite::Message;
use tower::{ServiceBuilder, ServiceExt};
use tower_quota::RateLimitLayer;
use tower_quota_tests::api::{get, one, policies};
use tower_quota_tests::server::{client, listen, serve};

fn layer(settings: &str) -> RateLimitLayer {
    RateLimitLayer::new(policies(&one(settings)))
}

#[tokio::test]
async fn the_limit_holds_across_new_http1_connections() {
    let address = serve(
        Router::new().route("/", routing::get(async || "hello")).layer(layer("limit = '5/day'")),
    )
    .await;
    for request in 0..20 {
        let response = client().get(format!("http://{address}/")).send().await.unwrap();
        assert_eq!(
            (response.version(), response.status().as_u16()),
            (Version::HTTP_11, if request < 5 { 200 } else { 429 })
        );
        assert_eq!(response.content_length(), Some(response.bytes().await.unwrap().len() as u64));
    }
    let head = client().head(format!("http://{address}/")).send().await.unwrap();
    assert_eq!((head.status().as_u16(), head.text().await.unwrap()), (429, String::new()));
}

#[tokio::test]
async fn plain_hyper_limits_parallel_http2_streams_by_authority_and_peer() {
    let file = format!(
        "identity.site = 'host'\n{}",
        one("limit = '5/day'; key = ['site', 'ip']; missing = 'reject'")
    );
    let (limit, (listener, address)) = (RateLimitLayer::new(policies(&file)), listen().await);
    tokio::spawn(async move {
        let (stream, peer) = listener.accept().await.unwrap();
        let service = ServiceBuilder::new()
            .map_request(move |mut request: Request<_>| {
                (request.extensions_mut().insert(peer), request).1
            })
            .layer(limit)
            .service_fn(async |_| Ok::<_, Infallible>(Response::new(Full::new(&b"hello"[..]))));
        auto::Builder::new(TokioExecutor::new())
            .serve_connection(TokioIo::new(stream), TowerToHyperService::new(service))
            .await
    });
    let client = reqwest::Client::builder().no_proxy().http2_prior_knowledge().build().unwrap();
    let send = || client.get(format!("http://{address}/")).send();
    assert_eq!(send().await.unwrap().text().await.unwrap(), "hello");
    let mut refused = 0;
    for response in futures_util::future::try_join_all((0..19).map(|_| send())).await.unwrap() {
        assert_eq!(response.version(), Version::HTTP_2);
        if response.status() == 429 {
            assert_eq!(
                response.json::<serde_json::Value>().await.unwrap()["reason"],
                "site-ip-rate"
            );
            refused += 1;
        }
    }
    assert_eq!(refused, 15);
}

#[tokio::test]
async fn size_hints_and_trailers_pass_through() {
    let limit = ServiceBuilder::new().layer(layer("limit = '5/day'"));
    let sized = limit
        .clone()
        .service_fn(async |_| Ok::<_, Infallible>(Response::new(String::from("hello"))));
    assert_eq!(
        sized.oneshot(get("/").request()).await.unwrap().body().size_hint().exact(),
        Some(5)
    );

    let trailed = limit.service_fn(async |_| {
        let trailers = HeaderMap::from_iter([(http::header::ETAG, 7.into())]);
        let frames =
            [Frame::data(Bytes::from("hello")), Frame::trailers(trailers)].map(Ok::<_, Infallible>);
        Ok::<_, Infallible>(Response::new(StreamBody::new(stream::iter(frames))))
    });
    let body =
        trailed.oneshot(get("/").request()).await.unwrap().into_body().collect().await.unwrap();
    assert_eq!(body.trailers().unwrap()["etag"], "7");
}

#[tokio::test]
async fn server_sent_events_arrive_one_by_one_and_hold_their_slot() {
    let events = async || {
        Sse::new(
            stream::iter([Ok::<_, Infallible>(Event::default().data("first"))])
                .chain(stream::pending()),
        )
    };
    let address = serve(
        Router::new()
            .route("/", routing::get(events))
            .layer(layer("limit = 1; algorithm = 'concurrency'")),
    )
    .await;
    let mut open = client().get(format!("http://{address}/")).send().await.unwrap();
    assert_eq!(open.chunk().await.unwrap().unwrap(), "data: first\n\n");
    assert_eq!(client().get(format!("http://{address}/")).send().await.unwrap().status(), 429);
}

#[tokio::test]
async fn websockets_upgrade_and_their_handshakes_are_limited() {
    let echo = async |upgrade: WebSocketUpgrade| {
        upgrade.on_upgrade(async |mut socket| {
            let message = socket.recv().await.unwrap().unwrap();
            socket.send(message).await.unwrap();
        })
    };
    let address =
        serve(Router::new().route("/", routing::get(echo)).layer(layer("limit = '1/day'"))).await;
    let (mut socket, response) =
        tokio_tungstenite::connect_async(format!("ws://{address}/")).await.unwrap();
    assert!(response.headers().contains_key("ratelimit"));
    socket.send(Message::text("ping")).await.unwrap();
    assert_eq!(socket.next().await.unwrap().unwrap(), Message::text("ping"));
    let refused = tokio_tungstenite::connect_async(format!("ws://{address}/")).await.unwrap_err();
    assert!(refused.to_string().contains("429"), "{refused}");
}
