//! The level at which waits are logged, and warnings that must not be given.

use std::time::Duration;

use futures_util::future::join_all;
use tower_quota_client::{Budget, Cost, Pacer};
use tower_quota_tests::api::{get, one};
use tower_quota_tests::logs::Logs;

use crate::network::{Network, pacer, response};

const LONG_WAIT: &str = "INFO tower_quota_client: waiting";

#[tokio::test(start_paused = true)]
async fn a_wait_is_logged_at_info_as_it_starts_if_it_is_over_ten_seconds() {
    let logs = Logs::capture();
    for (seconds, lines) in [(8, 0), (11, 1), (100, 1)] {
        let budget = Budget::new(format!("1/{seconds}s").parse().unwrap());
        for (pacer, status, fields) in [
            (pacer(), 200, format!("ratelimit: \"p\";r=0;t={seconds}")),
            (pacer(), 429, format!("retry-after: {seconds}")),
            (Pacer::builder().budget(budget).build(), 200, String::new()),
        ] {
            let network = Network::to_script(move |n, _| match n {
                0 => response(status, &fields, ""),
                _ => response(200, "", ""),
            });
            let before = logs.with(LONG_WAIT).len();
            let two_requests = async {
                network.send(&pacer, &get("/")).await;
                network.send(&pacer, &get("/")).await;
            };
            let early = async {
                tokio::time::sleep(Duration::from_secs(1)).await;
                logs.with(LONG_WAIT).len() - before
            };
            let ((), early) = tokio::join!(two_requests, early);
            let in_all = logs.with(LONG_WAIT).len() - before;
            assert_eq!((early, in_all), (lines, lines), "{seconds} {status}");
        }
    }
    assert!(!logs.with("DEBUG tower_quota_client: waiting").is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_queue_that_turns_out_long_shares_one_line_at_info() {
    let logs = Logs::capture();
    for (limit, seconds) in [("limit = '1/s'", 0), ("algorithm = 'concurrency'; limit = 1", 1)] {
        let slow = get("/").with(Duration::from_secs(seconds));
        let (network, pacer) = (Network::to_layer(&one(limit)), pacer());
        network.send(&pacer, &get("/")).await;
        let before = logs.with(LONG_WAIT).len();
        join_all((0..30).map(|_| network.send(&pacer, &slow))).await;
        let lines = &logs.with(LONG_WAIT)[before..];
        assert!(lines.len() == 1 && lines[0].contains("policy=\"p\""), "{limit}: {lines:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn refunds_are_not_taken_for_mixed_quotas() {
    let logs = Logs::capture();
    for dialect in ["draft-11", "draft-12", "draft-6"] {
        for (unit, is_given) in [("tokens", true), ("tokens", false), ("requests", false)] {
            let policy = one(&format!("limit = '100000/hour'; unit = '{unit}'; cost = 1000"));
            let network = Network::to_layer(&format!("headers = '{dialect}'\n{policy}"));
            let call = |n: usize| {
                let call = get("/").settled_at(unit, [10, 300, 40][n % 3]);
                let call = call.with(Duration::from_millis(n as u64 * 370 % 2000));
                if is_given { call.with(Cost::new(unit, 1000)) } else { call }
            };
            network.load(&pacer(), 8, 40, call).await;
            assert!(network.count(200) > 20, "{dialect} {unit}: {}", network.count(200));
            assert_eq!(logs.with("paced as one"), [""; 0], "{dialect} {unit}");
        }
    }
}
