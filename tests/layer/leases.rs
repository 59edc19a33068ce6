//! A hundred instances that lease from one store, on simulated time.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use fastrand::Rng;
use futures_util::future::join_all;
use tokio::time::{Instant, sleep};
use tower_quota::{Caller, Clock, Limiter, MemoryStore, SystemClock};
use tower_quota_tests::api::{get, one, policies};
use tower_quota_tests::remote::{Link, Remote};

struct Run {
    /// The millisecond of each admission.
    admitted: Vec<u64>,
    calls: u64,
    used: u64,
}

/// Each instance sends bursts for `seconds`: a few of them thousands of requests a second, most far fewer.
async fn simulate(settings: &str, seconds: u64, seed: u64, has_failures: bool) -> Run {
    let clock: Arc<dyn Clock> = Arc::new(SystemClock::new());
    let (store, start, admitted) =
        (MemoryStore::with_clock(clock), Instant::now(), Mutex::new(Vec::new()));
    let file =
        policies(&one(&format!("key = 'global'; lease = true; on_failure = 'closed'; {settings}")));
    let fleet: Vec<_> = (0..100)
        .map(|_| Arc::<Link>::default())
        .map(|link| {
            (
                Limiter::builder(file.clone())
                    .store(Remote(store.clone(), Arc::clone(&link)))
                    .build(),
                link,
            )
        })
        .collect();
    let instance = async |(index, (limiter, link)): (usize, &(Limiter, Arc<Link>))| {
        let (mut random, call) = (Rng::with_seed(seed * 1000 + index as u64), get("/"));
        let burst = 1 + 200 / (1 + index);
        while start.elapsed().as_secs() < seconds && !link.has_crashed.load(Relaxed) {
            for _ in 0..burst {
                if limiter.admit(&call.0).await.is_ok() {
                    admitted.lock().unwrap().push(start.elapsed().as_millis() as u64);
                }
            }
            sleep(Duration::from_millis(random.u64(10..30))).await;
            match random.u16(..1000) {
                0 if has_failures => [&link.has_crashed, &link.is_down]
                    .iter()
                    .for_each(|flag| flag.store(true, Relaxed)),
                1..10 if has_failures => link.is_down.store(true, Relaxed),
                10..100 => link.is_down.store(false, Relaxed),
                _ => {}
            }
        }
    };
    join_all(fleet.iter().enumerate().map(instance)).await;
    sleep(Duration::from_secs(2)).await;
    let used = fleet[0].0.status("p", Caller::default()).await.unwrap().unwrap().used;
    Run {
        admitted: admitted.into_inner().unwrap(),
        calls: fleet.iter().map(|(_, link)| link.calls.load(Relaxed)).sum(),
        used,
    }
}

#[tokio::test(start_paused = true)]
async fn a_window_never_admits_more_than_its_limit_and_with_no_crash_nearly_all_of_it() {
    for (seed, algorithm, has_failures) in [
        (1, "fixed-window", false),
        (2, "fixed-window", true),
        (3, "sliding-window", false),
        (4, "sliding-window", true),
    ] {
        let Run { admitted, calls, used } = simulate(
            &format!("limit = '100000/366d'; algorithm = '{algorithm}'"),
            3,
            seed,
            has_failures,
        )
        .await;
        let admitted = admitted.len() as u64;
        println!("{algorithm}, failures {has_failures}: {admitted} admitted, {calls} calls");
        assert!(
            (if has_failures { 90_000 } else { 99_000 }..=100_000).contains(&admitted),
            "{algorithm}: {admitted}"
        );
        assert!(
            used == admitted || has_failures && used < admitted,
            "{used} billed for {admitted}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_bucket_admits_in_any_span_no_more_than_it_would_in_a_span_one_second_longer() {
    for (seed, has_failures) in [(5, false), (6, true)] {
        let Run { mut admitted, calls, .. } =
            simulate("limit = '20000/s'; burst = 40000", 5, seed, has_failures).await;
        admitted.sort_unstable();
        println!("failures {has_failures}: {} admitted, {calls} calls", admitted.len());
        let mut excess = 0;
        for (index, pair) in admitted.windows(2).enumerate() {
            excess = (excess + 1u64).saturating_sub(20 * (pair[1] - pair[0]));
            assert!(
                excess <= 40_000 + 20_000 && index as u64 <= 40_000 + 20 * pair[0],
                "{excess} at {} ms",
                pair[0]
            );
        }
        assert!(has_failures || admitted.len() >= 138_600, "{}", admitted.len());
    }
}

#[tokio::test(start_paused = true)]
async fn far_from_its_limit_a_fleet_calls_the_store_a_few_times_a_second_for_each_instance() {
    let Run { admitted, calls, used } =
        simulate("limit = '1B/366d'; algorithm = 'fixed-window'", 5, 7, false).await;
    println!("{} admitted, {calls} calls", admitted.len());
    assert_eq!(used, admitted.len() as u64);
    assert!(calls < 100 * (40 + 5 * 10), "{calls} calls for {used} requests");
}
