//! A refused request whose body is still on its way.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::time::Duration;

use axum::body::Body;
use axum::{Router, routing};
use bytes::Bytes;
use http_body_util::channel::{Channel, Sender};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep};
use tower::{Layer, ServiceExt, service_fn};
use tower_quota_tests::api::{Api, get, handler, one};
use tower_quota_tests::server::{client, serve};

const MB: usize = 1 << 20;

async fn spent_server() -> SocketAddr {
    let api = Api::new(&one("limit = '1/hour'"));
    api.send(&get("/").from("127.0.0.1"));
    serve(Router::new().fallback(routing::any(async || ())).layer(api.layer)).await
}

async fn status_line(stream: &mut TcpStream) -> String {
    let mut line = [0; 12];
    stream.read_exact(&mut line).await.unwrap();
    String::from_utf8(line.into()).unwrap()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_client_that_sends_its_whole_body_before_it_reads_gets_the_refusal() {
    let address = spent_server().await;
    for size in [MB, 16 * MB] {
        for (head, tail) in [
            (format!("content-length: {size}\r\n\r\n"), ""),
            (format!("expect: 100-continue\r\ncontent-length: {size}\r\n\r\n"), ""),
            (format!("transfer-encoding: chunked\r\n\r\n{size:x}\r\n"), "\r\n0\r\n\r\n"),
        ] {
            let mut stream = TcpStream::connect(address).await.unwrap();
            let head = format!("POST / HTTP/1.1\r\nhost: a\r\n{head}");
            stream
                .write_all(&[head.as_bytes(), &vec![0; size], tail.as_bytes()].concat())
                .await
                .unwrap();
            assert_eq!(status_line(&mut stream).await, "HTTP/1.1 429");
        }
        let response = client().post(format!("http://{address}/")).body(vec![0; size]).send().await;
        assert_eq!(response.unwrap().status(), 429);
    }
}

#[tokio::test]
async fn a_client_that_offers_to_hold_its_body_back_is_not_asked_for_it() {
    let mut stream = TcpStream::connect(spent_server().await).await.unwrap();
    let head =
        "POST / HTTP/1.1\r\nhost: a\r\nexpect: 100-continue\r\ncontent-length: 999999\r\n\r\n";
    stream.write_all(head.as_bytes()).await.unwrap();
    assert_eq!(status_line(&mut stream).await, "HTTP/1.1 429");
    let mut rest = String::new();
    stream.shutdown().await.unwrap();
    stream.read_to_string(&mut rest).await.unwrap();
    assert!(rest.contains("connection: close") && !rest.contains("Continue"), "{rest}");
}

async fn refused_upload() -> Sender<Bytes, Infallible> {
    let (api, (sender, body)) = (Api::new(&one("limit = '1/hour'")), Channel::new(1));
    api.send(&get("/"));
    let request = get("/").0.map(|()| Body::new(body));
    let response = api.layer.layer(service_fn(handler)).oneshot(request).await.unwrap();
    assert_eq!(response.status(), 429);
    sender
}

#[tokio::test(start_paused = true)]
async fn reading_stops_at_a_size_at_a_time_and_at_a_silence() {
    for (size, pause, pieces, seconds) in
        [(MB, 0, 32..36, 0..1), (1, 2, 15..18, 30..35), (1, 6, 1..2, 6..7)]
    {
        let (mut sender, start, mut sent) = (refused_upload().await, Instant::now(), 0);
        while sent < 100 && sender.send_data(vec![0; size].into()).await.is_ok() {
            sent += 1;
            sleep(Duration::from_secs(pause)).await;
        }
        assert!(
            pieces.contains(&sent) && seconds.contains(&start.elapsed().as_secs()),
            "{sent} in {:?}",
            start.elapsed()
        );
    }
}
