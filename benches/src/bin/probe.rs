//! Times one policy file at a time for the section `release`, which builds this same file against the last
//! release too. So it uses only what the manual of both shows.
//!
//! Each line of input is an interface, `layer` or `check`, a space, and a policy file with `;` for its line ends.
//! Each line of output is the nanoseconds that a request took in one round.

use std::convert::Infallible;
use std::error::Error;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use axum::body::Body;
use axum::extract::ConnectInfo;
use futures_util::future::join_all;
use http::{Request, Response};
use tower::{Layer, Service, ServiceExt};
use tower_quota::{Identity, RateLimitLayer};

const KEYS: u32 = 5000;
/// With Redis, this many requests are in flight at once.
const BATCH: u32 = 50;

fn address(key: u32) -> SocketAddr {
    SocketAddr::from(((0xc612_0000 + key * 7919 % KEYS).to_be_bytes(), 4000))
}

fn request(key: u32) -> Request<Body> {
    let request = Request::get("/v1/orders/7?page=2").extension(ConnectInfo(address(key)));
    let request = request.extension(Identity::new().with("tenant", key).with("plan", "pro"));
    request.header("x-api-key", format!("key_{key:036}")).body(Body::empty()).expect("a request")
}

async fn hello(_: Request<Body>) -> Result<Response<Body>, Infallible> {
    Ok(Response::new(Body::empty()))
}

/// One request for each key.
async fn round(layer: &RateLimitLayer, interface: &str, is_remote: bool) -> Duration {
    let (mut service, mut time) = (layer.layer(tower::service_fn(hello)), Duration::ZERO);
    for first in (0..KEYS).step_by(BATCH as usize) {
        let requests: Vec<_> = (first..first + BATCH).map(request).collect();
        let start = Instant::now();
        if interface == "check" {
            for key in first..first + BATCH {
                layer.limiter().check("p", address(key).ip()).await.expect("an admission");
            }
        } else if is_remote {
            let responses = requests.into_iter().map(|request| service.clone().oneshot(request));
            for Ok(response) in join_all(responses).await {
                assert_eq!(response.status(), 200);
            }
        } else {
            for request in requests {
                let Ok(response) = service.call(request).await;
                assert_eq!(response.status(), 200);
            }
        }
        time += start.elapsed();
        // Requests that never wait would otherwise keep the store from fetching its orders.
        tokio::task::yield_now().await;
    }
    time
}

fn main() -> Result<(), Box<dyn Error>> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let _inside = runtime.enter();
    let mut current: Option<(String, RateLimitLayer)> = None;
    for line in std::io::stdin().lines() {
        let line = line?;
        let (interface, file) = line.split_once(' ').ok_or("a line has no policy file")?;
        let layer = match current.take() {
            Some((last, layer)) if last == line => layer,
            _ => RateLimitLayer::new(file.replace(';', "\n").parse()?),
        };
        let time = runtime.block_on(round(&layer, interface, file.contains("store.redis")));
        println!("{}", time.as_nanos() / u128::from(KEYS));
        current = Some((line, layer));
    }
    Ok(())
}
