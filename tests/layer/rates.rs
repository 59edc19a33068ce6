//! Arithmetic that other limiters have got wrong.

use std::time::Duration;

use tower::{Layer, service_fn};
use tower_quota::{Clock, RateLimitLayer};
use tower_quota_core::{Micros, Now};
use tower_quota_tests::api::{Api, get, handler, one, policies, policy, send};

fn steady(api: &Api, requests: usize, gap: f64) -> usize {
    (0..requests).map(|_| (api.admitted(&get("/"), 1), api.advance(gap)).0).sum()
}

#[test]
fn two_per_second_means_two_each_second() {
    assert_eq!(steady(&Api::new(&one("limit = '2 per second'")), 20, 0.5), 20);
}

#[test]
fn a_wait_under_a_second_rounds_up() {
    let api = Api::new(&one("limit = '5/s'; burst = 1"));
    api.send(&get("/"));
    assert_eq!(api.send(&get("/")).retry_after(), 1);
}

#[test]
fn a_fixed_window_asks_for_what_is_left_of_it() {
    let api = Api::new(&one("limit = '10/60s'; algorithm = 'fixed-window'"));
    assert_eq!(steady(&api, 10, 2.0), 10);
    assert_eq!(api.send(&get("/")).retry_after(), 40);
    api.advance(40.0);
    assert_eq!(api.status(&get("/")), 200);
}

#[test]
fn a_sliding_log_waits_for_its_oldest_entry() {
    let api = Api::new(&one("limit = '2/10s'; algorithm = 'sliding-log'"));
    assert_eq!(steady(&api, 1, 4.0) + steady(&api, 1, 1.0), 2);
    assert_eq!(api.send(&get("/")).retry_after(), 5);
}

#[test]
fn a_bucket_admits_its_burst_on_top_of_its_rate_and_a_log_does_not() {
    assert_eq!(steady(&Api::new(&one("limit = '17/30s'")), 3000, 0.01), 33);
    assert_eq!(
        steady(&Api::new(&one("limit = '17/30s'; algorithm = 'sliding-log'")), 3000, 0.01),
        17
    );
}

#[test]
fn a_minutes_quota_can_be_spent_at_once() {
    assert_eq!(Api::new(&one("limit = '60/min'")).admitted(&get("/"), 70), 60);
}

#[test]
fn every_policy_that_matches_applies() {
    let api = Api::new(&(policy("second", "limit = '2/s'") + &policy("minute", "limit = '3/min'")));
    assert_eq!(api.admitted(&get("/"), 3), 2);
    api.advance(1.0);
    assert_eq!(api.status(&get("/")), 200);
    assert_eq!(api.send(&get("/")).why(), "429 ip-rate minute");
}

#[test]
fn one_users_refusals_do_not_drain_the_shared_limit() {
    let (site, user) =
        (policy("site", "limit = '10/min'; key = 'global'"), policy("user", "limit = '2/min'"));
    for file in [format!("{site}{user}"), format!("{user}{site}")] {
        let api = Api::new(&file);
        assert_eq!(api.admitted(&get("/"), 20), 2);
        assert_eq!(
            (0..20)
                .filter(|peer| api.status(&get("/").from(&format!("198.51.100.{peer}"))) == 200)
                .count(),
            8
        );
    }
}

#[test]
fn a_clock_that_steps_back_neither_refuses_nor_refills() {
    for algorithm in ["token-bucket", "fixed-window", "sliding-window", "sliding-log"] {
        let api = Api::new(&one(&format!("limit = '10/min'; algorithm = '{algorithm}'")));
        api.advance(61.0);
        assert_eq!(api.admitted(&get("/"), 3), 3);
        let (now, step) = (api.clock.now(), Micros::from_seconds(2));
        api.clock.set(Now { monotonic: now.monotonic - step, utc: now.utc - step });
        assert_eq!(api.admitted(&get("/"), 10), 7, "{algorithm}");
    }
}

#[test]
fn a_wall_clock_that_jumps_grants_no_quota() {
    for algorithm in ["token-bucket", "fixed-window", "sliding-window", "sliding-log"] {
        for jump in [-86_400, -3, 3, 86_400, i64::MIN, i64::MAX] {
            let api = Api::new(&one(&format!("limit = '10/min'; algorithm = '{algorithm}'")));
            assert_eq!(api.admitted(&get("/"), 11), 10);
            let now = api.clock.now();
            api.clock.set(Now {
                utc: Micros(now.utc.0.saturating_add_signed(jump.saturating_mul(1_000_000))),
                ..now
            });
            assert_eq!(api.admitted(&get("/"), 1), 0, "{algorithm} {jump}");
            api.advance(60.0);
            let mut admitted = 0;
            for _ in 0..5 {
                admitted += api.admitted(&get("/"), 11);
                api.advance(1.0);
            }
            assert!(admitted <= 10, "{algorithm} {jump}: {admitted}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn the_default_clock_follows_a_paused_runtime() {
    let service =
        RateLimitLayer::new(policies(&one("limit = '1/hour'"))).layer(service_fn(handler));
    assert_eq!(send(&service, &get("/")).await.status, 200);
    tokio::time::advance(Duration::from_secs(3599)).await;
    assert_eq!(send(&service, &get("/")).await.retry_after(), 1);
    tokio::time::advance(Duration::from_secs(1)).await;
    assert_eq!(send(&service, &get("/")).await.status, 200);
}
