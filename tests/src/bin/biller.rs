//! A metered service on a manual clock, for tests to kill and shut down: `biller STORE [static]`.
//!
//! `STORE` is a Redis URL or a file. It answers each line of its input with one, and returns from `main` when
//! the input ends. It never calls `flush`.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use futures_util::FutureExt;
use http::Response;
use http_body_util::BodyExt;
use tokio::io::{AsyncBufReadExt, BufReader};
use tower::{Layer, ServiceExt, service_fn};
use tower_quota::store::{Micros, Now};
use tower_quota::{
    Cost, FileStore, Identity, Limiter, ManualClock, RateLimitLayer, RedisConfig, RunningCost,
};
use tower_quota_tests::api::{get, handler, metered, send};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let (arguments, clock): (Vec<_>, _) = (std::env::args().collect(), ManualClock::new());
    let builder = Limiter::builder(metered("UTC")).clock(clock.clone());
    let builder = match RedisConfig::url(&arguments[1]) {
        Ok(config) => {
            builder.store(tower_quota_redis::internal::simulated(config, Arc::new(clock.clone())))
        }
        Err(_) => {
            builder.store(FileStore::open(&arguments[1])?.with_clock(Arc::new(clock.clone())))
        }
    };
    let (limiter, mut lines) = (builder.build(), BufReader::new(tokio::io::stdin()).lines());
    let (layer, mut streams) = (RateLimitLayer::from(limiter.clone()), Vec::new());
    if arguments.len() > 2 {
        // As if it were in a `static`.
        std::mem::forget(limiter.clone());
    }
    while let Some(line) = lines.next_line().await? {
        let mut status = 200;
        match line.split(' ').collect::<Vec<_>>()[..] {
            ["time", micros] => {
                clock.set(Now { monotonic: Micros(micros.parse()?), utc: Micros(micros.parse()?) })
            }
            ["zone", zone] => limiter.reload(metered(zone))?,
            ["reset", tenant] => {
                drop(tokio::time::timeout(Duration::from_secs(1), limiter.reset("p", tenant)).await)
            }
            ["call", tenant, plan, day, answer, price] => {
                let identity = Identity::new().with("tenant", tenant).with("plan", plan);
                let mut call = get("/")
                    .with(identity.with_billing_day(day.parse()?))
                    .answered(answer.parse()?);
                if let Ok(price) = price.parse() {
                    call = call.settled_at("tokens", price);
                }
                status = send(&layer.layer(service_fn(handler)), &call).await.status;
            }
            ["open", tenant] => {
                let cost = RunningCost::new(Cost::new("tokens", 0));
                let streaming = service_fn(|_| {
                    let mut response =
                        Response::new(Body::from_stream(futures_util::stream::pending::<
                            Result<String, Infallible>,
                        >()));
                    response.extensions_mut().insert(cost.clone());
                    std::future::ready(Ok::<_, Infallible>(response))
                });
                let response =
                    layer.layer(streaming).oneshot(get("/").tenant(tenant).request()).await?;
                status = response.status().as_u16();
                streams.extend((status == 200).then_some((cost, response.into_body())));
            }
            // Each stream grows, and is polled as a server would.
            ["grow", tokens] => {
                for (cost, body) in &mut streams {
                    cost.add("tokens", tokens.parse()?);
                    body.frame().now_or_never();
                }
            }
            ["close"] => streams.clear(),
            _ => return Err(line.into()),
        }
        println!("{status}");
    }
    // They end only as the runtime shuts down.
    tokio::spawn(async move {
        std::future::pending::<()>().await;
        drop(streams);
    });
    Ok(())
}
