//! The same job through `Pacer` and through `reqwest-retry`, each with its defaults.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Instant;

use axum::response::Response;
use axum::routing::get;
use axum::{Router, middleware};
use futures_util::{StreamExt, stream};
use reqwest_middleware::{ClientBuilder, Middleware};
use reqwest_retry::RetryTransientMiddleware;
use reqwest_retry::policies::ExponentialBackoff;
use tokio::net::TcpListener;
use tower_quota::RateLimitLayer;
use tower_quota_client::Pacer;

use crate::Error;
use crate::report::Report;

const REQUESTS: usize = 400;

async fn job(name: &str, policy: &str, middleware: impl Middleware) -> Result<String, Error> {
    let refused = Arc::new(AtomicUsize::new(0));
    let counter = Arc::clone(&refused);
    let count = middleware::map_response(move |response: Response| {
        counter.fetch_add((response.status() == 429).into(), Relaxed);
        std::future::ready(response)
    });
    let layer = RateLimitLayer::new(
        format!("[[policy]]\nname = 'p'\nlimit = '100/10s'\nalgorithm = '{policy}'").parse()?,
    );
    let app = Router::new().route("/", get(async || "hello")).layer(layer).layer(count);
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let url = format!("http://{}/", listener.local_addr()?);
    tokio::spawn(
        axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>())
            .into_future(),
    );

    let (client, start) = (
        ClientBuilder::new(reqwest::Client::builder().no_proxy().build()?).with(middleware).build(),
        Instant::now(),
    );
    let responses = stream::iter(0..REQUESTS).map(|_| client.get(&url).send()).buffer_unordered(64);
    let lost = responses
        .filter(|response| {
            std::future::ready(!response.as_ref().is_ok_and(|response| response.status() == 200))
        })
        .count()
        .await;
    Ok(format!(
        "{policy}, {name} | {} | {lost} | {:.0} s",
        refused.load(Relaxed),
        start.elapsed().as_secs_f64()
    ))
}

pub(crate) fn beside_retry(report: &mut Report) -> Result<(), Error> {
    let retry = |retries| {
        RetryTransientMiddleware::new_with_policy(
            ExponentialBackoff::builder().build_with_max_retries(retries),
        )
    };
    let three = async |policy| {
        let (ours, few, many) = tokio::try_join!(
            job("Pacer", policy, Pacer::default()),
            job("reqwest-retry, 3 retries", policy, retry(3)),
            job("reqwest-retry, 10 retries", policy, retry(10)),
        )?;
        Ok::<_, Error>([ours, few, many])
    };
    let (bucket, log) = tokio::runtime::Runtime::new()?
        .block_on(async { tokio::try_join!(three("token-bucket"), three("sliding-log")) })?;
    report.table(
        "400 requests by 64 tasks against `100/10s` | 429s drawn | given up | time",
        &[bucket, log].concat(),
    )
}
