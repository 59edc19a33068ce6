//! Where a grant ends, and what it leaves behind.

use std::time::{Duration, UNIX_EPOCH};

use tower_quota::{Caller, Clock, Limiter, ManualClock};
use tower_quota_tests::api::{one, policies};
use tower_quota_tests::proxy::{Fault, Proxy};
use tower_quota_tests::redis::Redis;
use tower_quota_tests::server::eventually;

use crate::place::{App, Place, billed_on, in_both_stores};

in_both_stores! {
    a_grant_ends_with_a_month_that_runs_past_the_new_billing_day
    a_grant_ends_with_the_period_that_is_open_when_the_zone_changes
    a_grant_for_a_month_outlasts_a_shorter_plan_and_counts_there_once
    a_grant_for_an_unseen_caller_ends_on_the_billing_day_that_it_names_or_the_1st
    a_grant_is_spent_in_one_window_whatever_happens_to_the_dates
    a_hundred_grants_add_up_and_end_one_by_one
    a_debt_from_after_a_grants_end_is_not_forgiven
}

const HOUR: u64 = 3600;
const DAY: u64 = 24 * HOUR;

fn in_zone(zone: &str, period: &str) -> String {
    let zone = if zone.is_empty() { String::new() } else { format!("timezone = '{zone}'") };
    one(&format!("limit = '100/{period}'; key = 'manual'; meter = true; thresholds = 1; {zone}"))
}

fn monthly(settings: &str) -> String {
    one(&format!("limit = '100/month'; key = 'manual'; {settings}"))
}

/// Spends all that is left, and says how much that was.
async fn drain(app: &App, caller: Caller) -> u64 {
    let left = app.remaining("p", caller.clone()).await;
    drop(app.limiter.check("p", caller.cost(left.max(1))).await);
    left
}

async fn a_grant_ends_with_a_month_that_runs_past_the_new_billing_day(place: &Place) {
    let app = place.app(&in_zone("", "month"));
    app.limiter.check("p", billed_on(15)).await.unwrap().settle(1);
    app.limiter.grant("p", billed_on(14), 5).await.unwrap();
    for (days, remaining) in [(13, 104), (1, 100)] {
        app.advance(days * DAY).await;
        assert_eq!(app.remaining("p", billed_on(14)).await, remaining);
    }
}

async fn a_grant_ends_with_the_period_that_is_open_when_the_zone_changes(place: &Place) {
    // The clock starts on a Thursday.
    for (period, days) in [("day", 1), ("week", 4), ("month", 31)] {
        for zone in ["Europe/Berlin", "America/New_York"] {
            let app = place.app(&in_zone("", period));
            app.advance(days * DAY - 12 * HOUR).await;
            app.limiter.check("p", "acme").await.unwrap().settle(1);
            app.limiter.grant("p", "acme", 5).await.unwrap();
            app.limiter.reload(policies(&in_zone(zone, period))).unwrap();
            app.limiter.grant("p", "acme", 20).await.unwrap();
            for (seconds, remaining) in [(12 * HOUR - 1, 124), (1, 100)] {
                app.advance(seconds).await;
                assert_eq!(app.remaining("p", "acme").await, remaining, "{period} {zone}");
            }
        }
    }
}

async fn a_grant_for_a_month_outlasts_a_shorter_plan_and_counts_there_once(place: &Place) {
    for (period, seconds) in [("day", DAY), ("hour", HOUR)] {
        let app = place.app(&one(&format!(
            "limit = '100/month'; key = 'manual'; algorithm = 'fixed-window'; plans.short = '10/{period}'"
        )));
        let on = |plan| Caller::from("acme").plan(plan);
        app.limiter.grant("p", on("other"), 50).await.unwrap();
        for left in [60, 10, 10] {
            assert_eq!(drain(&app, on("short")).await, left, "{period}");
            app.limiter.check("p", on("other")).await.unwrap();
            app.advance(seconds).await;
        }
        assert_eq!(app.remaining("p", on("other")).await, 147, "{period}");
    }
}

async fn a_grant_for_an_unseen_caller_ends_on_the_billing_day_that_it_names_or_the_1st(
    place: &Place,
) {
    for (day, days_left) in [(15, 26), (0, 12)] {
        let app = place.app(&monthly(""));
        app.advance(19 * DAY).await;
        app.limiter.grant("p", billed_on(day), 50).await.unwrap();
        for (seconds, left) in [(days_left * DAY - 1, 150), (1, 100)] {
            app.advance(seconds).await;
            assert_eq!(app.remaining("p", billed_on(day)).await, left, "{day}");
        }
    }
}

async fn a_grant_is_spent_in_one_window_whatever_happens_to_the_dates(place: &Place) {
    // It is given on 5 January under the 1st. Then the billing day becomes the 15th.
    for (is_open, is_reset, days_left) in [(true, false, 27), (true, true, 10), (false, false, 10)]
    {
        let app = place.app(&monthly(""));
        app.advance(4 * DAY).await;
        if is_open {
            app.limiter.check("p", billed_on(1)).await.unwrap();
        }
        app.limiter.grant("p", billed_on(1), 50).await.unwrap();
        if is_reset {
            app.limiter.reset("p", "acme").await.unwrap();
        }
        let mut spent = vec![drain(&app, billed_on(15)).await];
        for seconds in [days_left * DAY - 1, 1] {
            app.advance(seconds).await;
            spent.push(drain(&app, billed_on(15)).await);
        }
        assert_eq!(spent, [150 - u64::from(is_open && !is_reset), 0, 100], "{is_open} {is_reset}");
    }
}

async fn a_hundred_grants_add_up_and_end_one_by_one(place: &Place) {
    let app = place.app(&one("limit = '10/day'; key = 'manual'"));
    for _ in 0..100 {
        app.limiter.grant("p", "acme", 3).await.unwrap();
        app.advance(60).await;
    }
    let capacity = async || {
        let permit = app.limiter.check("p", Caller::from("acme").cost(0)).await.unwrap();
        permit.standing().unwrap().remaining
    };
    for (seconds, left) in [(DAY - 6001, 310), (1, 307), (60, 304), (6000, 10)] {
        app.advance(seconds).await;
        assert_eq!(capacity().await, left);
    }
}

async fn a_debt_from_after_a_grants_end_is_not_forgiven(place: &Place) {
    let app = place.app(&one("limit = '10/min'; key = 'manual'"));
    app.limiter.grant("p", "acme", 1000).await.unwrap();
    app.advance(59).await;
    let stream = app.limiter.check("p", "acme").await.unwrap();
    drain(&app, "acme".into()).await;
    app.advance(1).await;
    stream.settle(31);
    for _ in 0..2 {
        let standing = app.limiter.status("p", "acme").await.unwrap().unwrap();
        assert_eq!(standing.used, 40);
    }
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn a_grant_that_ends_during_an_outage_leaves_no_debt() {
    // How much of the 400 is spent before the outage, and whether a request comes between the end and Redis.
    let cases = [(400, true), (400, false), (0, true), (0, false), (200, true)];
    for (algorithm, (early, is_seen)) in ["token-bucket", "sliding-window"]
        .into_iter()
        .flat_map(|name| cases.map(|case| (name, case)))
    {
        let (server, clock) = (Redis::start(), ManualClock::new());
        let proxy = Proxy::to(server.port);
        let config = tower_quota::RedisConfig::url(&proxy.url())
            .unwrap()
            .with_timeout(Duration::from_secs(30));
        let store = tower_quota_redis::internal::simulated(
            config.unwrap(),
            std::sync::Arc::new(clock.clone()),
        );
        let file = one(&format!("limit = '5/4s'; key = 'manual'; algorithm = '{algorithm}'"));
        let limiter = Limiter::builder(policies(&file)).clock(clock.clone()).store(store).build();
        let spend = async |cost| limiter.check("p", Caller::from("acme").cost(cost)).await;
        limiter.grant("p", "acme", 400).await.unwrap();
        spend(early).await.unwrap();
        limiter.flush().await.unwrap();
        proxy.set(Fault::Refuse);
        spend(400 - early).await.unwrap();
        clock.advance(Duration::from_secs(4));
        let exact = Duration::from_millis(800);
        if is_seen {
            assert_eq!(spend(1).await.unwrap_err().retry_after(), Some(Duration::from_secs(1)));
        }
        proxy.set(Fault::None);
        eventually("Redis is back", async || {
            limiter.flush().await.is_ok() && limiter.status("p", "acme").await.is_ok()
        })
        .await;
        let standing = limiter.status("p", "acme").await.unwrap().unwrap();
        assert_eq!(
            (standing.used, standing.retry_after),
            (5, Some(exact)),
            "{algorithm} {early} {is_seen}"
        );
    }
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn reading_a_callers_standing_writes_nothing() {
    let place = Place::redis();
    let server = place.redis.as_ref().unwrap();
    let dump = || {
        let dump = |key: String| (server.run::<Vec<u8>>(&format!("DUMP {key}")), key);
        server
            .keys()
            .into_iter()
            .filter(|key| !key.contains("{ledger:"))
            .map(dump)
            .collect::<Vec<_>>()
    };
    for algorithm in ["token-bucket", "sliding-window", "fixed-window"] {
        let app = place.app(&one(&format!(
            "limit = '10/day'; key = 'manual'; meter = true; algorithm = '{algorithm}'"
        )));
        app.limiter.grant("p", "acme", 90).await.unwrap();
        drain(&app, "acme".into()).await;
        app.limiter.flush().await.unwrap();
        app.clock.advance(Duration::from_secs(DAY + HOUR));
        let (before, additions) = (dump(), server.calls_of("zincrby"));
        app.limiter.usage("p", "acme").await.unwrap();
        app.limiter.all_usage("p").await.unwrap();
        app.limiter.flush().await.unwrap();
        assert_eq!((dump(), server.calls_of("zincrby")), (before, additions), "{algorithm}");
    }
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn a_grant_ends_with_the_month_although_the_servers_clock_differs() {
    let server = Redis::start();
    for (caller, server_seconds) in [("behind", 50), ("ahead", 70)] {
        let (clock, server_clock) = (ManualClock::new(), ManualClock::new());
        let february = UNIX_EPOCH + Duration::from(clock.now().utc) + Duration::from_secs(31 * DAY);
        clock.advance(Duration::from_secs(60));
        server_clock.advance(Duration::from_secs(server_seconds));
        let builder = Limiter::builder(policies(&monthly(""))).clock(clock);
        let limiter = builder.store(crate::simulated(&server, server_clock)).build();
        limiter.grant("p", caller, 50).await.unwrap();
        let orders = limiter.usage("p", caller).await.unwrap().orders;
        assert_eq!(orders[0].until, Some(february), "{caller}");
    }
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn a_grant_that_is_off_the_calendar_costs_no_call_for_each_request() {
    let place = Place::redis();
    let app = place.app(&one("limit = '100/month'; key = 'manual'"));
    app.limiter.check("p", billed_on(15)).await.unwrap();
    app.limiter.grant("p", billed_on(15), 50).await.unwrap();
    let calls = || place.redis.as_ref().unwrap().script_calls();
    let before = calls();
    for _ in 0..50 {
        assert!(app.limiter.check("p", billed_on(16).cost(1000)).await.is_err());
    }
    assert!(calls() - before < 60, "{}", calls() - before);
}
