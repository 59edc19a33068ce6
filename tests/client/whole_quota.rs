//! The client gets all that a policy admits, and is never refused.

use std::time::Duration;

use tower::{Layer, service_fn};
use tower_quota::{Algorithm, Limit, Limiter, ManualClock, RateLimitLayer};
use tower_quota_core::{Charge, KeyHash, Micros, Now, Rule, State, Step, Verdict};
use tower_quota_tests::api::{get, handler, one, policies, send};
use tower_quota_tests::model::RATE_ALGORITHMS;

use crate::network::{Network, pacer};

/// What a caller gets who asks again at the very microsecond at which there is room.
fn perfect(algorithm: Algorithm, rate: u64, burst: u64, seconds: u64) -> usize {
    let limit = Limit::per_second(rate).unwrap().with_burst(burst).unwrap();
    let (rule, charge) = (Rule::new("p", algorithm), Charge::new(0, KeyHash::default(), limit, 1));
    let (mut state, mut now, mut admitted) = (State::new(0), Micros::SECOND, 0);
    while now < Micros::from_seconds(1 + seconds) {
        let mut step = Step::new(&mut state, &rule, &charge, Now { monotonic: now, utc: now });
        match step.judge() {
            Verdict::Refused { wait } => now = now + wait,
            verdict => admitted += usize::from(step.commit(verdict).receipt.is_some()),
        }
    }
    admitted
}

#[tokio::test(start_paused = true)]
async fn a_spread_of_rates_and_bursts_is_used_to_the_full() {
    let mut random = fastrand::Rng::with_seed(14);
    for algorithm in RATE_ALGORITHMS {
        let spread: Vec<_> = (0..2).map(|_| 1000f64.powf(random.f64()) as u64).collect();
        for rate in [1, 10, 19, 100, 1000].into_iter().chain(spread) {
            // The burst, or the queue, lasts 50 ms or more; and then as little as it can.
            let least = rate.div_ceil(20);
            let shapes = match algorithm {
                Algorithm::TokenBucket => [least, random.u64(least..=2 * rate), 1]
                    .map(|burst| (format!("burst = {burst}"), burst))
                    .to_vec(),
                Algorithm::LeakyBucket => {
                    ["50ms", "1s"].map(|wait| (format!("max_wait = '{wait}'"), rate)).to_vec()
                }
                _ => vec![(String::new(), rate)],
            };
            for (shape, burst) in shapes {
                let settings = format!("limit = '{rate}/s'; algorithm = '{algorithm}'; {shape}");
                let seconds = (1500 / rate).clamp(3, 10);
                let network = Network::to_layer(&one(&format!("{settings}; block_for = '1h'")))
                    .with_latency(0, 0);
                network.load(&pacer(), 64, seconds, |_| get("/")).await;
                let most = match algorithm {
                    Algorithm::LeakyBucket => (rate * seconds) as usize,
                    _ => perfect(algorithm, rate, burst, seconds),
                };
                // The request at the very end may fall on either side of it.
                let got = network.count(200) + 1;
                assert_eq!(network.count(429), 0, "{settings}");
                assert!(
                    burst < least || got as f64 >= 0.99 * most as f64,
                    "{settings}: {got} of {most}"
                );
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn every_dialect_and_a_slow_handler_lose_nothing() {
    for headers in ["draft-11", "draft-12", "draft-6", "x-ratelimit"] {
        let file = format!(
            "headers = '{headers}'\n{}",
            one("limit = '10/s'; burst = 1; block_for = '1h'")
        );
        let network = Network::to_layer(&file).with_latency(0, 0);
        network.load(&pacer(), 8, 20, |_| get("/").with(Duration::from_millis(60))).await;
        assert_eq!((network.count(200), network.count(429)), (200, 0), "{headers}");
    }
}

#[tokio::test(start_paused = true)]
async fn an_uneven_network_draws_no_refusal_under_a_small_burst() {
    for algorithm in RATE_ALGORITHMS {
        let burst = if algorithm == Algorithm::TokenBucket { "burst = 3" } else { "" };
        let file =
            one(&format!("limit = '40/s'; algorithm = '{algorithm}'; block_for = '1h'; {burst}"));
        let network = Network::to_layer(&file).with_latency(0, 30);
        network.load(&pacer(), 64, 30, |n| get(&format!("/orders/{n}"))).await;
        assert!(
            network.count(429) == 0 && network.count(200) > 700,
            "{algorithm}: {}",
            network.count(200)
        );
    }
}

#[tokio::test]
async fn the_exact_wait_is_sent_only_where_whole_seconds_would_lose_quota() {
    for (settings, requests, wait) in [
        ("limit = '19/s'; burst = 1", 1, Some("52.632")),
        ("limit = '7/min'; burst = 1", 1, Some("8571.429")),
        ("limit = '19/s'; burst = 2", 1, None),
        ("limit = '10/min'; burst = 1", 1, None),
        ("limit = '7/min'", 7, None),
        ("limit = '2/s'; algorithm = 'fixed-window'", 2, Some("750.000")),
        ("limit = '2/min'; algorithm = 'fixed-window'", 2, None),
        ("limit = '2/s'; algorithm = 'sliding-window'", 2, Some("1250.000")),
        ("limit = '2/hour'; algorithm = 'sliding-window'", 2, None),
        ("limit = '19/s'; burst = 1; advertise = false", 1, None),
    ] {
        let clock = ManualClock::new();
        let limiter = Limiter::builder(policies(&one(settings))).clock(clock.clone()).build();
        let (service, mut last) = (RateLimitLayer::from(limiter).layer(service_fn(handler)), None);
        clock.advance(Duration::from_millis(250));
        for _ in 0..requests {
            last = send(&service, &get("/")).await.headers.get("ratelimit-wait").cloned();
        }
        let expected = wait.map(|wait| format!("\"p\";ms={wait}").parse().unwrap());
        assert_eq!(last, expected, "{settings}");
    }
}

#[tokio::test]
async fn a_refusal_gives_its_wait_in_milliseconds_too() {
    let limiter = Limiter::builder(policies(&one("limit = '7/min'; burst = 1")))
        .clock(ManualClock::new())
        .build();
    assert!(limiter.exposed_headers().iter().any(|name| name == "retry-after-ms"));
    let service = RateLimitLayer::from(limiter).layer(service_fn(handler));
    send(&service, &get("/")).await;
    let headers = send(&service, &get("/")).await.headers;
    assert!(headers["retry-after"] == "9" && headers["retry-after-ms"] == "8572", "{headers:?}");
}
