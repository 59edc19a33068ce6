//! The client over loopback: beside `reqwest-retry`, and beside a perfect caller.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use axum::response::Response;
use axum::routing::get;
use axum::{Router, middleware};
use futures_util::{StreamExt, stream};
use reqwest_middleware::{ClientBuilder, ClientWithMiddleware, Middleware};
use reqwest_retry::RetryTransientMiddleware;
use reqwest_retry::policies::ExponentialBackoff;
use tokio::net::TcpListener;
use tower_quota::{Algorithm, Clock, Limit, RateLimitLayer, SystemClock};
use tower_quota_client::Pacer;
use tower_quota_core::{Charge, KeyHash, Micros, Now, Rule, State, Step, Verdict};

use crate::Error;
use crate::report::Report;

const TASKS: usize = 64;

/// A server with one policy, and a client for it.
struct Pair {
    client: ClientWithMiddleware,
    url: String,
    admitted: Arc<AtomicUsize>,
    refused: Arc<AtomicUsize>,
}

impl Pair {
    async fn new(settings: &str, middleware: impl Middleware) -> Result<Self, Error> {
        let [admitted, refused] = [(); 2].map(|()| Arc::<AtomicUsize>::default());
        let counters = [&admitted, &refused].map(Arc::clone);
        let count = middleware::map_response(move |response: Response| {
            counters[usize::from(response.status() == 429)].fetch_add(1, Relaxed);
            std::future::ready(response)
        });
        let file = format!("[[policy]]\nname = 'p'\n{}", settings.replace(", ", "\n"));
        let app = Router::new()
            .route("/", get(async || "hello"))
            .layer(RateLimitLayer::new(file.parse()?));
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let url = format!("http://{}/", listener.local_addr()?);
        let app = app.layer(count).into_make_service_with_connect_info::<SocketAddr>();
        tokio::spawn(axum::serve(listener, app).into_future());
        let client = ClientBuilder::new(reqwest::Client::builder().no_proxy().build()?);
        Ok(Self { client: client.with(middleware).build(), url, admitted, refused })
    }

    async fn send(&self, requests: usize) {
        let send = async |_| {
            if let Ok(response) = self.client.get(&self.url).send().await {
                drop(response.bytes().await);
            }
        };
        stream::iter(0..requests).for_each_concurrent(TASKS, send).await;
    }
}

async fn job(settings: &str, middleware: impl Middleware) -> Result<String, Error> {
    const REQUESTS: usize = 400;
    let (pair, start) = (Pair::new(settings, middleware).await?, Instant::now());
    // Under a block, backing off would go on for hours.
    let _ = tokio::time::timeout(Duration::from_secs(150), pair.send(REQUESTS)).await;
    let (refused, lost) = (pair.refused.load(Relaxed), REQUESTS - pair.admitted.load(Relaxed));
    Ok(format!("{refused} / {lost} / {:.0} s", start.elapsed().as_secs_f64()))
}

pub(crate) fn beside_retry(report: &mut Report) -> Result<(), Error> {
    let retry = |retries| {
        RetryTransientMiddleware::new_with_policy(
            ExponentialBackoff::builder().build_with_max_retries(retries),
        )
    };
    let row = async |settings: &str| {
        let (ours, few, many) = tokio::try_join!(
            job(settings, Pacer::default()),
            job(settings, retry(3)),
            job(settings, retry(10))
        )?;
        Ok::<_, Error>(format!("`{settings}` | {ours} | {few} | {many}"))
    };
    let policies = [
        "limit = '100/10s'",
        "limit = '100/10s', algorithm = 'sliding-log'",
        "limit = '10/s', burst = 1",
        "limit = '100/s', algorithm = 'sliding-window'",
        "limit = '20/s', block_for = '1h'",
    ];
    let rows = tokio::runtime::Runtime::new()?
        .block_on(futures_util::future::try_join_all(policies.map(row)))?;
    report.table_with_excerpt(
        "429s / not served / time | Pacer | reqwest-retry, 3 retries | reqwest-retry, 10 retries",
        &rows,
        |row| !row.contains("algorithm"),
    )
}

/// What a caller gets in `time` from `now` who asks at the very microsecond at which there is room.
fn perfect(algorithm: Algorithm, limit: Limit, mut now: Now, time: Micros) -> usize {
    // A leaky bucket answers at the pace of a token bucket with no burst.
    let algorithm =
        if algorithm == Algorithm::LeakyBucket { Algorithm::TokenBucket } else { algorithm };
    let (rule, charge) = (Rule::new("p", algorithm), Charge::new(0, KeyHash::default(), limit, 1));
    let (mut state, end, mut admitted) = (State::new(0), now.monotonic + time, 0);
    while now.monotonic < end {
        let mut step = Step::new(&mut state, &rule, &charge, now);
        match step.judge() {
            Verdict::Refused { wait } => {
                now = Now { monotonic: now.monotonic + wait, utc: now.utc + wait }
            }
            verdict => admitted += usize::from(step.commit(verdict).receipt.is_some()),
        }
    }
    admitted
}

/// The share of a perfect caller's requests that the pacer gets, and its refusals.
async fn share(algorithm: Algorithm, rate: u64, burst: u64) -> Result<(f64, usize), Error> {
    const TIME: Duration = Duration::from_millis(5500);
    let (shape, burst) = match algorithm {
        Algorithm::TokenBucket => (format!(", burst = {burst}"), burst),
        Algorithm::LeakyBucket => (format!(", max_wait = '{}ms'", (1000 * burst / rate).max(1)), 1),
        _ => (String::new(), rate),
    };
    let settings =
        format!("limit = '{rate}/s', algorithm = '{algorithm}', block_for = '1h'{shape}");
    let (pair, start) = (Pair::new(&settings, Pacer::default()).await?, SystemClock::new().now());
    let _ = tokio::time::timeout(TIME, pair.send(usize::MAX)).await;
    let most = perfect(algorithm, Limit::per_second(rate)?.with_burst(burst)?, start, TIME.into());
    Ok((pair.admitted.load(Relaxed) as f64 / most as f64, pair.refused.load(Relaxed)))
}

pub(crate) fn whole_quota(report: &mut Report) -> Result<(), Error> {
    use Algorithm::{FixedWindow, LeakyBucket, SlidingLog, SlidingWindow, TokenBucket};
    let (runtime, mut random) = (tokio::runtime::Runtime::new()?, fastrand::Rng::with_seed(1));
    let spread: Vec<_> = (0..5).map(|_| 1000f64.powf(random.f64()) as u64).collect();
    let rates: Vec<_> = [1, 10, 20, 100, 1000].into_iter().chain(spread).collect();
    let mut rows = Vec::new();
    for (label, algorithm, milliseconds) in [
        ("token-bucket, `burst = 1`, above 20/s", TokenBucket, 0),
        ("token-bucket, a burst of 50 ms", TokenBucket, 50),
        ("token-bucket, a burst of 1 s", TokenBucket, 1000),
        ("leaky-bucket, a queue of 50 ms", LeakyBucket, 50),
        ("fixed-window", FixedWindow, 1000),
        ("sliding-window", SlidingWindow, 1000),
        ("sliding-log", SlidingLog, 1000),
    ] {
        let rates: Vec<_> = rates.iter().filter(|&&rate| milliseconds > 0 || rate > 20).collect();
        let run =
            |&&rate: &&u64| share(algorithm, rate, (rate * milliseconds).div_ceil(1000).max(1));
        let results =
            runtime.block_on(futures_util::future::try_join_all(rates.iter().map(run)))?;
        let shares = || results.iter().map(|&(share, _)| share).zip(&rates);
        let (least, at) = shares().min_by(|a, b| a.0.total_cmp(&b.0)).ok_or("no rate was tried")?;
        let best = shares().map(|(share, _)| share).fold(0.0, f64::max);
        let refused: usize = results.iter().map(|&(_, refused)| refused).sum();
        rows.push(format!(
            "{label} | {:.0}% at {at}/s | {:.0}% | {refused}",
            100.0 * least,
            100.0 * best
        ));
    }
    report.table("Share of a perfect caller's requests | least | most | 429s", &rows)
}
