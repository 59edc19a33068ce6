//! Plain Hyper, with the policy built in code. It needs none of tower-quota's features.
//!
//!     cargo run -p examples --bin hyper
//!     curl -i 'http://127.0.0.1:3000/?n=[1-4]'

use std::convert::Infallible;

use http_body_util::Full;
use hyper::body::{Bytes, Incoming};
use hyper::{Request, Response};
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use hyper_util::service::TowerToHyperService;
use tower::ServiceBuilder;
use tower_quota::{Limit, Policies, Policy, RateLimitLayer};

#[tokio::main]
async fn main() -> Result<(), examples::Error> {
    let policies =
        Policies::builder().policy(Policy::new("per-ip", Limit::per_minute(3)?)).build()?;
    // Made once, outside the loop: all connections share its state.
    let limit = RateLimitLayer::new(policies);

    let (listener, mut stop) = (examples::listen().await?, std::pin::pin!(examples::stop()));
    loop {
        let (stream, peer) = tokio::select! {
            accepted = listener.accept() => accepted?,
            () = &mut stop => return Ok(()),
        };
        let service = ServiceBuilder::new()
            .map_request(move |mut request: Request<Incoming>| {
                request.extensions_mut().insert(peer);
                request
            })
            .layer(limit.clone())
            .service_fn(hello);
        tokio::spawn(async move {
            let server = auto::Builder::new(TokioExecutor::new());
            server.serve_connection(TokioIo::new(stream), TowerToHyperService::new(service)).await
        });
    }
}

async fn hello(_: Request<Incoming>) -> Result<Response<Full<Bytes>>, Infallible> {
    Ok(Response::new(Full::from("hello\n")))
}
