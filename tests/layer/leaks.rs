//! No way for a request to end leaves a slot or a queue place behind, over real sockets.

use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use axum::body::Body;
use futures_util::{StreamExt, stream};
use http::{Request, Response};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tower::ServiceBuilder;
use tower_quota::Caller;
use tower_quota_tests::api::{Api, one, policy};
use tower_quota_tests::server::{client, eventually, listen};

const SLOT: &str = "limit = 1; algorithm = 'concurrency'; key = 'global'; max_wait = '1h'";

struct Server {
    api: Api,
    address: SocketAddr,
    /// Requests that have reached the layer and whose connection is still being served.
    open: Arc<AtomicUsize>,
}

async fn handler(request: Request<Incoming>) -> io::Result<Response<Body>> {
    let first = || stream::iter([Ok("first")]);
    Ok(Response::new(match request.uri().path() {
        "/hang" => std::future::pending().await,
        "/panic" => panic!("a handler's own panic"),
        "/error" => return Err(io::Error::other("an inner error")),
        "/stream" => Body::from_stream(first().chain(stream::pending::<io::Result<_>>())),
        "/broken" => {
            Body::from_stream(first().chain(stream::iter([Err(io::Error::other("a broken body"))])))
        }
        _ => Body::from("ok"),
    }))
}

impl Server {
    async fn start(file: &str, timeout: Duration) -> Self {
        let (api, (listener, address)) = (Api::new(file), listen().await);
        let open = Arc::new(AtomicUsize::new(0));
        let (layer, counter) = (api.layer.clone(), Arc::clone(&open));
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                let (arrived, left) = (Arc::clone(&counter), Arc::clone(&counter));
                let service = ServiceBuilder::new()
                    .timeout(timeout)
                    .map_request(move |request| (arrived.fetch_add(1, SeqCst), request).1)
                    .layer(layer.clone())
                    .service_fn(handler);
                let connection = tokio::spawn(
                    http1::Builder::new()
                        .serve_connection(TokioIo::new(stream), TowerToHyperService::new(service)),
                );
                tokio::spawn(async move {
                    Ok::<_, Infallible>((connection.await, left.fetch_sub(1, SeqCst)))
                });
            }
        });
        Self { api, address, open }
    }

    async fn open(&self, path: &str) -> TcpStream {
        let before = self.open.load(SeqCst);
        let mut stream = TcpStream::connect(self.address).await.unwrap();
        stream
            .write_all(format!("GET {path} HTTP/1.1\r\nhost: a\r\n\r\n").as_bytes())
            .await
            .unwrap();
        self.wait_for(before + 1).await;
        stream
    }

    async fn wait_for(&self, open: usize) {
        eventually("the expected connections", async || self.open.load(SeqCst) == open).await;
    }

    async fn remaining(&self, policy: &str) -> u64 {
        self.api.layer.limiter().status(policy, Caller::default()).await.unwrap().unwrap().remaining
    }
}

#[tokio::test]
async fn a_panic_an_error_or_a_timeout_frees_the_slot_and_keeps_the_charge() {
    let rate = policy("rate", "limit = '10/day'; key = 'global'; count_statuses = 401");
    let server = Server::start(&(one(SLOT) + &rate), Duration::from_millis(50)).await;
    for path in ["/panic", "/error", "/hang", "/broken"] {
        let fetched = async {
            client().get(format!("http://{}{path}", server.address)).send().await?.text().await
        };
        assert!(fetched.await.is_err(), "{path}");
        server.wait_for(0).await;
        assert_eq!(server.remaining("p").await, 1, "{path}");
    }
    // The broken body's status was 200, which this policy does not count.
    assert_eq!(server.remaining("rate").await, 7);
}

#[tokio::test]
async fn a_disconnect_frees_the_slot_and_the_queue_place_whatever_was_reloaded() {
    let server = Server::start(&one(SLOT), Duration::from_secs(600)).await;
    for path in ["/hang", "/stream"] {
        let (holder, waiter) = (server.open(path).await, server.open("/").await);
        server.api.reload(&(policy("new", "limit = '9/s'; key = 'global'") + &one(SLOT)));
        assert_eq!(server.remaining("p").await, 0);
        drop(waiter);
        server.wait_for(1).await;
        drop(holder);
        server.wait_for(0).await;
        assert_eq!(server.remaining("p").await, 1, "{path}");
    }
}

#[tokio::test]
async fn a_disconnect_or_a_timeout_in_a_leaky_queue_returns_the_place_and_the_slot() {
    let leaky = policy(
        "leaky",
        "limit = '1/min'; key = 'global'; algorithm = 'leaky-bucket'; max_wait = '2min'",
    );
    for timeout in [Duration::from_secs(600), Duration::from_millis(200)] {
        let server = Server::start(&(one(SLOT) + &leaky), timeout).await;
        let fetch =
            async || client().get(format!("http://{}/", server.address)).send().await?.text().await;
        assert_eq!(fetch().await.unwrap(), "ok");
        server.wait_for(0).await;
        if timeout.as_secs() == 0 {
            assert!(fetch().await.is_err());
        } else {
            let _queued = server.open("/").await;
            assert_eq!([server.remaining("leaky").await, server.remaining("p").await], [1, 0]);
        }
        server.wait_for(0).await;
        assert_eq!([server.remaining("leaky").await, server.remaining("p").await], [2, 1]);
    }
}
