//! What is billed stays right when plans, billing days and prices change.

use std::ops::Range;
use std::sync::mpsc;
use std::time::{Duration, UNIX_EPOCH};

use futures_util::future::join_all;
use tower_quota::{Allowance, Caller, Clock, EventKind, Identity, Limiter};
use tower_quota_tests::api::{Call, get, one, policies};
use tower_quota_tests::redis::Redis;
use tower_quota_tests::server::eventually;

use crate::place::{App, Place, RATES, in_both_stores};
use crate::{Instance, PATIENT};

in_both_stores! {
    a_move_to_a_shorter_period_hides_no_spending
    a_banned_caller_with_an_override_has_one_row
    an_idle_caller_is_reported_on_its_last_plan_although_an_earlier_one_had_a_longer_period
    a_new_billing_day_keeps_the_last_total_its_start_and_a_grant
    each_total_is_what_was_spent_between_its_dates_however_the_billing_day_changes
    an_unlimited_override_and_a_shadow_policy_count_everything
    estimates_in_flight_set_off_no_event
    a_threshold_fires_when_the_last_estimate_is_settled_and_a_flush_waits_for_it
    a_month_that_began_before_meter_was_set_has_its_calendar_dates_and_the_usage_since
    a_threshold_fires_once_in_each_month_around_a_new_billing_day
    an_ended_grant_is_written_off_once
    giving_up_on_a_wait_starts_no_block
}

const DAY: u64 = 86_400;
const PLANS: &str =
    "limit = '5/day'; plans = { pro = '1000/month', unpaid = 'blocked' }; meter = true";

fn file(settings: &str) -> String {
    format!("identity.tenant = 'extension'\n{}", one(&format!("key = 'tenant'; {settings}")))
}

fn acme() -> Identity {
    Identity::new().with("tenant", "acme")
}

fn on(plan: &str) -> Call {
    get("/").with(acme().with("plan", plan))
}

/// Each row's totals for this period and the one before, and the day of the year on which that began.
async fn rows(app: &App) -> Vec<(u64, u64, i64)> {
    app.limiter.flush().await.unwrap();
    let row = |usage: tower_quota::Usage| {
        let (standing, start) = (usage.standing.unwrap(), usage.previous_period.unwrap().start);
        (
            standing.used,
            standing.previous,
            (start.duration_since(UNIX_EPOCH).unwrap().as_secs() / DAY) as i64 - 20_454,
        )
    };
    app.limiter.all_usage("p").await.unwrap().into_iter().map(row).collect()
}

async fn a_move_to_a_shorter_period_hides_no_spending(place: &Place) {
    let own_limit =
        get("/").with(acme().with_limit("p", "99/90d".parse::<tower_quota::Limit>().unwrap()));
    for (before, after, total) in
        [(on("pro"), on(""), 51), (on("pro"), on("unpaid"), 50), (own_limit, on(""), 51)]
    {
        let app = place.app(&file(PLANS));
        app.advance(9 * DAY).await;
        app.admitted(&before, 50).await;
        app.admitted(&after, 1).await;
        app.advance(21 * DAY).await;
        assert_eq!(
            rows(&app).await.iter().map(|row| row.0).collect::<Vec<_>>(),
            [total],
            "on January 31"
        );
    }
}

async fn an_idle_caller_is_reported_on_its_last_plan_although_an_earlier_one_had_a_longer_period(
    place: &Place,
) {
    for (plan, allowance) in [("free", "10/day"), ("unpaid", "blocked")] {
        let app = place.app(&one(
            "limit = '10/day'; key = 'manual'; meter = true; plans = { pro = '500/month', unpaid = 'blocked' }",
        ));
        for plan in ["pro", plan] {
            drop(app.limiter.check("p", Caller::from("acme").plan(plan)).await);
            app.limiter.flush().await.unwrap();
            app.advance(10 * 86_400).await;
        }
        let usage = app.limiter.usage("p", "acme").await.unwrap();
        assert_eq!(usage.allowance, allowance.parse().ok());
    }
}

async fn a_banned_caller_with_an_override_has_one_row(place: &Place) {
    let app = place.app(&file(PLANS));
    app.admitted(&on(""), 2).await;
    let month: Allowance = "300/month".parse().unwrap();
    app.limiter.set_override("p", "acme", month, None).await.unwrap();
    app.admitted(&on(""), 7).await;
    app.limiter.ban("p", "acme", None).await.unwrap();
    assert_eq!(app.send(&on("")).await.status, 403);
    assert_eq!(rows(&app).await.iter().map(|(used, ..)| *used).collect::<Vec<_>>(), [9]);
}

async fn a_new_billing_day_keeps_the_last_total_its_start_and_a_grant(place: &Place) {
    let day = |day| get("/").with(acme().with_billing_day(day));
    let app = place.app(&file("limit = '10/month'; meter = true"));
    app.advance(20 * DAY).await;
    app.admitted(&day(1), 7).await;
    app.advance(30 * DAY).await;
    app.admitted(&day(15), 1).await;
    assert_eq!(rows(&app).await, [(1, 7, 0)], "on February 20");

    let app = place.app(&file("limit = '10/month'; meter = true"));
    app.admitted(&day(1), 7).await;
    app.advance(40 * DAY).await;
    assert_eq!(app.admitted(&day(1), 12).await, 10);
    app.limiter.flush().await.unwrap();
    app.limiter.grant("p", "acme", 5).await.unwrap();
    app.advance(DAY).await;
    assert_eq!(app.admitted(&day(11), 9).await, 5, "on February 11");
    app.admitted(&day(20), 1).await;
    assert_eq!(rows(&app).await[0].1, 7);

    let app = place.app(&file("limit = '10/month'; meter = true"));
    app.admitted(&day(1), 7).await;
    app.advance(40 * DAY).await;
    app.admitted(&day(1), 2).await;
    app.admitted(&day(15), 1).await;
    assert_eq!(rows(&app).await, [(3, 7, 0)], "on February 10");
    app.advance(6 * DAY).await;
    assert_eq!(rows(&app).await, [(3, 7, 0)], "on February 16");
    app.advance(13 * DAY).await;
    assert_eq!(rows(&app).await, [(0, 3, 31)]);
    app.admitted(&day(15), 10).await;
    app.advance(14 * DAY).await;
    assert_eq!(app.admitted(&on(""), 12).await, 10, "on March 15, with no billing day");
    assert_eq!(app.send(&on("")).await.retry_after(), 17 * DAY);
}

async fn each_total_is_what_was_spent_between_its_dates_however_the_billing_day_changes(
    place: &Place,
) {
    for seed in 0..40 {
        let mut random = fastrand::Rng::with_seed(seed);
        let zone = random.choice(["UTC", "Europe/Berlin", "America/Los_Angeles"]).unwrap();
        let app =
            place.app(&file(&format!("limit = '999/month'; meter = true; timezone = '{zone}'")));
        let (mut day, mut requests) = (random.u8(1..=31), Vec::new());
        for step in 0..40 {
            app.advance(random.u64(1..random.clone().choice([3, 12, 45]).unwrap() * DAY)).await;
            if random.u8(..5) == 0 {
                day = random.choice([0, 1, 2, 10, 15, 28, 30, 31]).unwrap();
            }
            let mut caller = Caller::from("acme");
            // Instances can disagree about the day for a while.
            for _ in 0..random.u8(..12).saturating_sub(9) {
                let other = caller.clone().billing_day(random.choice([1, 15]).unwrap());
                app.limiter.check("p", other).await.unwrap();
                requests.push(UNIX_EPOCH + Duration::from(app.clock.now().utc));
            }
            if random.bool() {
                let identity = if day == 0 { acme() } else { acme().with_billing_day(day) };
                assert_eq!(app.admitted(&get("/").with(identity), 1).await, 1);
                requests.push(UNIX_EPOCH + Duration::from(app.clock.now().utc));
            } else if day > 0 && random.bool() {
                caller = caller.billing_day(day);
            }
            app.limiter.flush().await.unwrap();
            let usage = app.limiter.usage("p", caller).await.unwrap();
            let standing = usage.standing.unwrap();
            let periods = [usage.period.unwrap(), usage.previous_period.unwrap()];
            let spent = |period: &Range<_>| {
                requests.iter().filter(|time| period.contains(*time)).count() as u64
            };
            let now = UNIX_EPOCH + Duration::from(app.clock.now().utc);
            assert_eq!(
                (periods.each_ref().map(spent), periods[0].end),
                ([standing.used, standing.previous], now + standing.reset),
                "seed {seed}, step {step}, day {day}: {periods:?}"
            );
        }
    }
}

async fn an_unlimited_override_and_a_shadow_policy_count_everything(place: &Place) {
    let app = place.app(&file(PLANS));
    app.admitted(&on("pro"), 50).await;
    app.limiter.set_override("p", "acme", Allowance::Unlimited, None).await.unwrap();
    app.admitted(&on("pro"), 30).await;
    assert_eq!(rows(&app).await, [(80, 0, -31)]);

    let app =
        place.app(&file("limit = '10/month'; meter = true; mode = 'shadow'; count_statuses = 200"));
    for call in [on(""), on("").answered(500), on("").settled_at("requests", 2)] {
        assert_eq!(app.admitted(&call, 25).await, 25);
    }
    assert_eq!(rows(&app).await, [(75, 0, -31)]);
}

async fn estimates_in_flight_set_off_no_event(place: &Place) {
    let (sender, events) = mpsc::channel();
    let file = file("limit = '1000/month'; unit = 'tokens'; cost = 300; thresholds = 50");
    let app =
        place.app_with(&file, |builder| builder.on_event(move |event| sender.send(event).unwrap()));
    for price in [1, 200] {
        let checks = join_all([(); 4].map(|()| app.limiter.check("p", "acme"))).await;
        let permits: Vec<_> = checks.into_iter().flatten().collect();
        assert_eq!(permits.len(), 3);
        permits.into_iter().for_each(|permit| permit.settle(price));
        app.catch_up().await;
    }
    let mut event = None;
    eventually("an event", async || event.insert(events.try_recv()).is_ok()).await;
    let event = event.unwrap().unwrap();
    assert_eq!((event.kind, event.standing.used), (EventKind::Threshold(50), 603));
}

async fn a_threshold_fires_when_the_last_estimate_is_settled_and_a_flush_waits_for_it(
    place: &Place,
) {
    let (sender, events) = mpsc::channel();
    let app = place.app_with(&file("limit = '1000/month'; thresholds = 50"), |builder| {
        builder.on_event(move |event| sender.send(event.standing.used).unwrap())
    });
    let estimate =
        async |cost| app.limiter.check("p", Caller::from("acme").cost(cost)).await.unwrap();
    let fired = async || {
        // Whichever of two flushes ends first has waited for the events.
        tokio::select! {
            flushed = app.limiter.flush() => flushed.unwrap(),
            flushed = app.limiter.flush() => flushed.unwrap(),
        }
        events.try_iter().collect::<Vec<_>>()
    };
    [estimate(490).await, estimate(490).await].into_iter().for_each(|permit| permit.settle(10));
    let (first, second) = (estimate(300).await, estimate(300).await);
    second.settle(300);
    assert_eq!(fired().await, [0; 0]);
    first.settle(300);
    assert_eq!(fired().await, [620]);
}

async fn a_month_that_began_before_meter_was_set_has_its_calendar_dates_and_the_usage_since(
    place: &Place,
) {
    for (days, row) in [(10, (1, 0, -31)), (40, (1, 0, 0))] {
        let app = place.app(&file("limit = '10/month'"));
        app.admitted(&on(""), 3).await;
        app.advance(days * DAY).await;
        app.limiter.reload(policies(&file("limit = '10/month'; meter = true"))).unwrap();
        app.admitted(&on(""), 1).await;
        assert_eq!(rows(&app).await, [row]);
    }
}

async fn a_threshold_fires_once_in_each_month_around_a_new_billing_day(place: &Place) {
    // Each step: days to wait, the billing day, requests, and the events that they fire.
    let shortened = [(9, 1, 8, 1), (1, 25, 1, 0), (16, 25, 1, 0), (5, 25, 8, 1)];
    let stretched = [(9, 15, 8, 1), (1, 16, 1, 0), (4, 16, 8, 1), (2, 16, 1, 0)];
    for steps in [shortened, stretched] {
        let (sender, events) = mpsc::channel();
        let file = file("limit = '20/month'; meter = true; thresholds = 40");
        let app = place
            .app_with(&file, |builder| builder.on_event(move |event| sender.send(event).unwrap()));
        for (days, day, requests, fired) in steps {
            app.advance(days * DAY).await;
            app.admitted(&get("/").with(acme().with_billing_day(day)), requests).await;
            app.limiter.flush().await.unwrap();
            assert_eq!(events.try_iter().count(), fired, "day {day}");
        }
    }
}

async fn an_ended_grant_is_written_off_once(place: &Place) {
    for (algorithm, admitted) in [("token-bucket", 5), ("sliding-window", 5)] {
        let app = place.app(&file(&format!("limit = '10/day'; algorithm = '{algorithm}'")));
        app.limiter.grant("p", "acme", 100).await.unwrap();
        app.advance(DAY - 1).await;
        let call = on("");
        assert_eq!(app.admitted(&call, 120).await, 110);
        app.advance(DAY / 2 + 1).await;
        let replies = join_all([(); 30].map(|()| app.send(&call))).await;
        assert_eq!(
            replies.iter().filter(|reply| reply.status == 200).count(),
            admitted,
            "{algorithm}"
        );
    }
}

async fn giving_up_on_a_wait_starts_no_block(place: &Place) {
    let app = place.app(&file("limit = '1/min'; block_for = '1h'"));
    app.limiter.check("p", "acme").await.unwrap();
    let refusal =
        app.limiter.acquire("p", Caller::from("acme"), Duration::from_secs(1)).await.unwrap_err();
    assert_eq!(refusal.reason(), "tenant-rate");
    app.advance(60).await;
    assert_eq!(app.admitted(&on(""), 1).await, 1);
}

#[tokio::test]
async fn an_unlimited_caller_outlasts_a_flood_of_light_ones() {
    let app = Place::memory().app(&format!(
        "store.max_keys = 100\nstore.file = false\n{}",
        file("limit = '1000/month'; meter = true; plans.top = 'unlimited'")
    ));
    app.admitted(&on("top"), 500).await;
    for tenant in 0..1000 {
        app.send(&get("/").tenant(&tenant.to_string())).await;
    }
    assert_eq!(app.limiter.status("p", "acme").await.unwrap().unwrap().used, 500);
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn the_estimates_of_another_instance_set_off_no_event() {
    for algorithm in RATES {
        let server = Redis::start();
        let settings =
            "limit = '1000/day'; key = 'tenant'; unit = 'tokens'; cost = 300; thresholds = 50";
        let file = Instance::file(
            &format!("url = '{}'; {PATIENT}", server.url()),
            &one(&format!("{settings}; algorithm = '{algorithm}'")),
        );
        let (sender, events) = mpsc::channel();
        let [one, other] = [sender.clone(), sender].map(|sender| {
            let builder = Limiter::builder(policies(&file));
            builder.on_event(move |event| sender.send(event).unwrap()).build()
        });
        let streaming = [other.check("p", "acme").await, other.check("p", "acme").await];
        one.check("p", "acme").await.unwrap().settle(100);
        one.flush().await.unwrap();
        streaming.into_iter().for_each(|permit| permit.unwrap().settle(200));
        let mut event = None;
        eventually("an event", async || event.insert(events.try_recv()).is_ok()).await;
        assert_eq!(event.unwrap().unwrap().standing.used, 500, "{algorithm}");
    }
}
