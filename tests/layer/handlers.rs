//! `check_all`, `acquire`, and a stream that stops when its quota is spent.

use std::convert::Infallible;
use std::time::Duration;

use axum::body::Body;
use axum::{Extension, Router, routing};
use futures_util::future::join_all;
use futures_util::{FutureExt, stream};
use http_body_util::BodyExt;
use tokio::time::{Instant, sleep};
use tower_quota::{Caller, Cost, Limiter, RateLimitLayer, RunningCost};
use tower_quota_tests::api::{Api, get, now, one, policies, policy, send};
use tower_quota_tests::logs::Logs;

#[test]
fn check_all_charges_every_policy_or_none_each_under_its_own_caller() {
    let file = policy("user", "limit = '2/day'; key = 'manual'")
        + &policy("team", "limit = '10/day'; key = 'manual'; unit = 'emails'; cost = 1");
    let limiter = Limiter::new(policies(&file));
    let invite = |user, emails| {
        now(limiter
            .check_all([("team", Caller::from("red").cost(emails)), ("user", Caller::from(user))]))
    };
    let used = |policy, caller| now(limiter.status(policy, caller)).unwrap().unwrap().used;

    let permit = invite("ann", 8).unwrap();
    assert_eq!(
        permit.standings().iter().map(|standing| standing.remaining).collect::<Vec<_>>(),
        [1, 2]
    );
    assert_eq!(invite("ann", 3).unwrap_err().policy(), "team");
    permit.settle_with(&Cost::new("emails", 4));
    invite("ann", 1).unwrap();
    assert_eq!(invite("ann", 1).unwrap_err().policy(), "user");
    assert_eq!([used("user", "ann"), used("team", "red"), used("user", "red")], [2, 5, 0]);

    for (second, cause) in [("user", "each policy once"), ("nope", "there is no policy")] {
        let refusal = now(limiter.check_all([("user", "bob"), (second, "eve")])).unwrap_err();
        assert!(refusal.status() == 500 && refusal.to_string().contains(cause), "{refusal}");
    }
    assert_eq!(used("user", "bob"), 0);
}

#[tokio::test(start_paused = true)]
async fn acquire_serves_in_order_at_the_rate_and_starts_no_block() {
    for block in ["", "block_for = '1h'"] {
        let (limiter, start) = (
            Limiter::new(policies(&one(&format!(
                "limit = '10/s'; burst = 1; key = 'manual'; {block}"
            )))),
            Instant::now(),
        );
        let worker = async |_| {
            limiter
                .acquire("p", "jobs", Duration::MAX)
                .await
                .map(|_| start.elapsed().as_millis())
                .unwrap()
        };
        assert_eq!(
            join_all((0..20).map(worker)).await,
            (0..20).map(|index| index * 100).collect::<Vec<_>>()
        );
    }
}

#[tokio::test(start_paused = true)]
async fn acquire_gives_up_at_once_if_the_wait_is_too_long_and_at_the_deadline_for_a_slot() {
    let file = one("limit = '1/min'; key = 'manual'")
        + &policy("slots", "limit = 1; algorithm = 'concurrency'; key = 'manual'");
    let (limiter, start, second) =
        (Limiter::new(policies(&file)), Instant::now(), Duration::from_secs(1));
    limiter.acquire("p", "jobs", Duration::ZERO).await.unwrap();
    assert_eq!(
        limiter.acquire("p", "jobs", 59 * second).await.unwrap_err().retry_after(),
        Some(60 * second)
    );
    assert_eq!(
        limiter
            .acquire("p", Caller::from("jobs").cost(2), 999 * second)
            .await
            .unwrap_err()
            .reason(),
        "cost-exceeds-limit"
    );
    assert_eq!(start.elapsed(), Duration::ZERO);

    let held = limiter.acquire("slots", "jobs", second).await.unwrap();
    let (patient, hasty, ()) = tokio::join!(
        async {
            limiter
                .acquire("slots", "jobs", 9 * second)
                .await
                .map(|_| start.elapsed().as_secs())
                .ok()
        },
        async {
            (limiter.acquire("slots", "jobs", second).await.is_ok(), start.elapsed().as_secs())
        },
        async {
            sleep(2 * second).await;
            drop(held);
        }
    );
    assert_eq!((patient, hasty), (Some(2), (false, 1)));
}

#[tokio::test(start_paused = true)]
async fn a_stream_learns_that_its_quota_is_spent_by_itself_by_others_or_by_a_ban() {
    let generate = async || {
        let cost = RunningCost::new(Cost::new("tokens", 0));
        let words = stream::unfold(cost.clone(), async |cost| {
            sleep(Duration::from_millis(100)).await;
            assert_eq!(cost.is_spent(), cost.remaining("tokens") == Some(0));
            (!cost.is_spent())
                .then(|| cost.add("tokens", 10))
                .map(|()| (Ok::<_, Infallible>("."), cost))
        });
        (Extension(cost), Body::from_stream(words))
    };
    let layer = RateLimitLayer::new(policies(&one(
        "limit = '1000/366d'; algorithm = 'sliding-log'; unit = 'tokens'; cost = 50",
    )));
    let (limiter, router) =
        (layer.limiter().clone(), Router::new().route("/", routing::get(generate)).layer(layer));
    let words = async |peer: &str| send(&router, &get("/").from(peer)).await.body.len();

    assert_eq!(words("192.0.2.1").await, 100);
    let (one, other) = tokio::join!(words("192.0.2.2"), words("192.0.2.2"));
    assert!((100..=120).contains(&(one + other)), "{one} and {other}");
    let ban = async {
        sleep(Duration::from_millis(2500)).await;
        limiter.ban("p", "192.0.2.3", None).await.unwrap();
    };
    assert!((25..=35).contains(&tokio::join!(words("192.0.2.3"), ban).0));
}

#[tokio::test]
async fn a_stream_goes_by_its_tightest_enforced_policy_and_sets_off_events_as_it_pays() {
    let tokens =
        |name, settings: &str| policy(name, &format!("unit = 'tokens'; cost = 10; {settings}"));
    let file = tokens("wide", "limit = '900/day'; meter = true; thresholds = 5")
        + &tokens("tight", "limit = '500/day'")
        + &tokens("shadow", "limit = '20/day'; mode = 'shadow'");
    let (logs, api, cost) =
        (Logs::capture(), Api::new(&file), RunningCost::new(Cost::new("tokens", 0)));
    let permit = now(api.layer.limiter().admit(&get("/").0)).unwrap();
    let endless = Body::from_stream(stream::pending::<Result<&str, Infallible>>());
    let response = http::Response::builder().extension(cost.clone()).body(endless).unwrap();
    let mut body = now(permit.finish(response)).into_body();
    assert_eq!(cost.remaining("tokens"), Some(500));

    cost.add("tokens", 60);
    for events in [0, 1] {
        assert!(body.frame().now_or_never().is_none());
        assert_eq!(logs.with("Threshold(5)").len(), events);
        api.advance(1.0);
    }
    assert_eq!(cost.remaining("tokens"), Some(440));
}
