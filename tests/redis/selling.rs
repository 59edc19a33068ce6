//! Billing periods, usage and events. Most tests run in memory and in Redis.

use std::sync::mpsc;
use std::time::{Duration, UNIX_EPOCH};

use futures_util::future::join_all;
use tower_quota::{Algorithm, Allowance, Clock, EventKind, Identity, Limiter, RateLimitLayer};
use tower_quota_core::conformance::Subject;
use tower_quota_tests::api::{Call, get, one, policies, policy};
use tower_quota_tests::redis::Redis;
use tower_quota_tests::server::eventually;

use crate::place::{App, Place, in_both_stores};
use crate::{Instance, PATIENT, simulated};

in_both_stores! {
    days_weeks_and_months_turn_at_midnight_in_the_time_zone
    a_billing_date_of_31_falls_on_the_last_day_of_a_shorter_month
    the_total_of_a_period_can_be_read_during_the_next_and_no_later
    unlimited_callers_and_a_policy_that_only_counts_are_metered
    usage_is_listed_by_label_with_the_limit_that_each_caller_last_had
    a_flood_that_another_policy_refuses_is_not_listed
    each_event_fires_once_in_a_period
    a_new_time_zone_leaves_no_short_day_with_a_quota_of_its_own
    a_week_that_has_ended_in_a_new_time_zone_runs_to_its_old_end
}

const DAY: u64 = 86_400;

fn by_tenant(settings: &str) -> String {
    format!("identity.tenant = 'extension'\n{}", one(&format!("key = 'tenant'; {settings}")))
}

fn tenant(name: &str, plan: &str) -> Call {
    get("/").with(Identity::new().with("tenant", name).with("plan", plan))
}

/// Spends the quota and waits for the next window, `times` over. Returns how long each took, in hours.
async fn windows(app: &App, call: &Call, times: usize) -> Vec<u64> {
    let mut hours = Vec::new();
    for _ in 0..times {
        assert_eq!(app.admitted(call, 3).await, 2);
        let wait = app.send(call).await.retry_after();
        app.advance(wait - 1).await;
        assert_eq!(app.admitted(call, 1).await, 0);
        app.advance(1).await;
        hours.push(wait / 3600);
    }
    hours
}

async fn days_weeks_and_months_turn_at_midnight_in_the_time_zone(place: &Place) {
    // The clock starts on Thursday, January 1, and Berlin's clocks go forward on March 29.
    for (settings, start, hours) in [
        ("limit = '2/day'; timezone = 'Europe/Berlin'", 86, [23, 23, 24]),
        ("limit = '2/month'; timezone = 'Europe/Berlin'", 0, [31 * 24 - 1, 28 * 24, 31 * 24 - 1]),
        ("limit = '2/week'; timezone = 'America/New_York'", 0, [4 * 24 + 5, 168, 168]),
        ("limit = '2/week'; algorithm = 'fixed-window'", 0, [4 * 24, 168, 168]),
    ] {
        let app = place.app(&one(settings));
        app.advance(start * DAY).await;
        assert_eq!(windows(&app, &get("/"), 3).await, hours, "{settings}");
    }
}

async fn a_billing_date_of_31_falls_on_the_last_day_of_a_shorter_month(place: &Place) {
    let app = place.app(&by_tenant("limit = '2/month'"));
    let on = |day| get("/").with(Identity::new().with("tenant", "acme").with_billing_day(day));
    assert_eq!(windows(&app, &on(31), 4).await, [30, 28, 31, 30].map(|days| days * 24));
    assert_eq!(app.send(&on(32)).await.why(), "500 limiter-misconfigured p");

    // A new date leaves the open month as it is.
    assert_eq!([app.admitted(&on(31), 3).await, app.admitted(&on(10), 3).await], [2, 0]);
    assert_eq!(app.send(&on(10)).await.retry_after(), 31 * DAY);
}

async fn the_total_of_a_period_can_be_read_during_the_next_and_no_later(place: &Place) {
    let app = place.app(&by_tenant("limit = '9/month'; meter = true; label = 'tenant'"));
    let totals = async || {
        app.limiter.flush().await.unwrap();
        let all = app.limiter.all_usage("p").await.unwrap();
        all.iter()
            .flat_map(|usage| &usage.standing)
            .map(|standing| (standing.used, standing.previous))
            .collect::<Vec<_>>()
    };
    app.advance(31 * DAY).await;
    app.admitted(&tenant("acme", ""), 7).await;
    app.advance(28 * DAY).await;
    assert_eq!(totals().await, [(0, 7)]);
    app.advance(31 * DAY - 1).await;
    assert_eq!(totals().await, [(0, 7)], "in the last second of March");
    app.admitted(&tenant("acme", ""), 2).await;
    app.limiter.reset("p", "acme").await.unwrap();
    app.admitted(&tenant("acme", ""), 3).await;
    assert_eq!(totals().await, [(5, 7)], "a reset takes nothing from the ledger");
    let usage = app.limiter.usage("p", "acme").await.unwrap();
    let day = |day: u64| UNIX_EPOCH + Duration::from_secs(1_767_225_600 + day * DAY);
    assert_eq!(
        [usage.previous_period, usage.period],
        [Some(day(31)..day(59)), Some(day(59)..day(90))]
    );
    app.advance(1).await;
    assert_eq!(totals().await, [(0, 5)]);
    app.advance(62 * DAY).await;
    assert_eq!(totals().await, []);
}

async fn unlimited_callers_and_a_policy_that_only_counts_are_metered(place: &Place) {
    let bytes =
        policy("bytes", "limit = 'unlimited/month'; key = 'tenant'; unit = 'bytes'; cost = 0");
    let app = place.app(
        &(by_tenant(
            "limit = '1/month'; meter = true; plans = { top = 'unlimited', unpaid = 'blocked' }",
        ) + &bytes),
    );
    for _ in 0..3 {
        let reply = app.send(&tenant("acme", "top").settled_at("bytes", 900_000_000_000)).await;
        assert_eq!(
            (reply.status, reply.field("ratelimit"), reply.field("ratelimit-policy")),
            (200, String::new(), String::new())
        );
    }
    let refused = app.send(&tenant("acme", "unpaid")).await;
    assert_eq!(
        (refused.why(), refused.field("retry-after")),
        ("403 blocked p".into(), String::new())
    );
    for (policy, used) in [("p", 3), ("bytes", 2_700_000_000_000)] {
        assert_eq!(app.limiter.status(policy, "acme").await.unwrap().unwrap().used, used);
    }
}

async fn usage_is_listed_by_label_with_the_limit_that_each_caller_last_had(place: &Place) {
    let file = "identity.tenant = 'extension'\nidentity.token = 'bearer'\n".to_owned()
        + &one(
            "limit = '2/day'; key = ['tenant', 'token']; label = 'tenant'; meter = true; plans.pro = '5/month'",
        );
    let app = place.app(&file);
    let call = |name, plan| tenant(name, plan).header("authorization", "Bearer secret");
    for (name, plan, times) in [("a", "", 6), ("b", "pro", 6), ("c", "", 1), ("c", "pro", 3)] {
        app.admitted(&call(name, plan), times).await;
    }
    app.limiter.flush().await.unwrap();
    let row = |usage: &tower_quota::Usage| {
        assert!(
            usage
                .caller
                .get("token")
                .is_some_and(|token| token.starts_with('#') && token.len() == 17)
        );
        let (name, used) =
            (usage.caller.get("tenant").unwrap(), usage.standing.as_ref().unwrap().used);
        format!("{name} {used} of {}, {:?}", usage.allowance.unwrap(), usage.refusals)
    };
    let mut rows: Vec<_> = app.limiter.all_usage("p").await.unwrap().iter().map(row).collect();
    rows.sort();
    assert_eq!(
        rows,
        ["a 2 of 2/day, Some(4)", "b 5 of 5/month, Some(1)", "c 4 of 5/month, Some(0)"]
    );
    let allowance = async |name| {
        app.limiter
            .usage("p", tower_quota::Caller::from(name).and("secret"))
            .await
            .unwrap()
            .allowance
    };
    assert_eq!(
        [allowance("b").await, allowance("new").await],
        [Some(Allowance::Limited("5/month".parse().unwrap())), None]
    );
}

async fn a_flood_that_another_policy_refuses_is_not_listed(place: &Place) {
    let app =
        place.app(&(by_tenant("limit = '9/day'; meter = true") + &policy("ip", "limit = '3/day'")));
    for name in 0..20 {
        app.send(&tenant(&name.to_string(), "")).await;
    }
    app.limiter.flush().await.unwrap();
    assert_eq!(app.limiter.all_usage("p").await.unwrap().len(), 3);
}

async fn a_week_that_has_ended_in_a_new_time_zone_runs_to_its_old_end(place: &Place) {
    let file = |zone| one(&format!("limit = '9/week'; meter = true; timezone = '{zone}'"));
    let app = place.app(&file("UTC"));
    // Sunday morning, and then Sunday evening, when it is Monday in Tokyo.
    app.advance(3 * DAY + 10 * 3600).await;
    app.admitted(&get("/"), 4).await;
    app.advance(10 * 3600).await;
    app.limiter.reload(policies(&file("Asia/Tokyo"))).unwrap();
    for (totals, hours_left) in [((4, 0), 4), ((0, 4), 7 * 24 - 9)] {
        let standing = app.limiter.status("p", "192.0.2.1").await.unwrap().unwrap();
        assert_eq!(
            ((standing.used, standing.previous), standing.reset.as_secs()),
            (totals, hours_left * 3600)
        );
        app.advance(4 * 3600).await;
    }
}

async fn a_new_time_zone_leaves_no_short_day_with_a_quota_of_its_own(place: &Place) {
    let file = |zone| one(&format!("limit = '2/day'; timezone = '{zone}'"));
    let app = place.app(&file("UTC"));
    app.admitted(&get("/"), 2).await;
    app.advance(DAY).await;
    app.limiter.reload(policies(&file("America/New_York"))).unwrap();
    assert_eq!(windows(&app, &get("/"), 2).await, [5 + 24, 24]);
}

async fn each_event_fires_once_in_a_period(place: &Place) {
    let (sender, events) = mpsc::channel();
    let file = by_tenant(
        "limit = '10/day'; meter = true; label = 'tenant'; thresholds = [50, '80%']; block_for = '1min'",
    );
    let app =
        place.app_with(&file, |builder| builder.on_event(move |event| sender.send(event).unwrap()));
    let mut ids = Vec::new();
    for _ in 0..2 {
        for (requests, kind, used) in [
            (5, EventKind::Threshold(50), 5),
            (3, EventKind::Threshold(80), 8),
            (2, EventKind::Exhausted, 10),
            (3, EventKind::Blocked(Duration::from_secs(DAY - 240)), 10),
        ] {
            // This process forgets within a minute what it has fired.
            app.advance(60).await;
            app.admitted(&tenant("acme", ""), requests).await;
            let mut event = None;
            eventually("an event", async || event.insert(events.try_recv()).is_ok()).await;
            let event = event.unwrap().unwrap();
            assert_eq!(
                (event.kind, event.standing.used, event.caller.get("tenant")),
                (kind, used, Some("acme"))
            );
            assert!(!ids.contains(&event.id));
            ids.push(event.id);
        }
        app.advance(DAY - 240).await;
    }
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn a_threshold_fires_once_across_a_fleet_and_with_the_same_id_in_another_store() {
    let mut ids = Vec::new();
    for server in [Redis::start(), Redis::start()] {
        let file = Instance::file(
            &format!("url = '{}'; {PATIENT}", server.url()),
            &one("limit = '100/366d'; key = 'tenant'; thresholds = 50"),
        );
        let (sender, events) = mpsc::channel();
        let fleet = [(); 3].map(|()| {
            let sender = sender.clone();
            Instance(RateLimitLayer::from(
                Limiter::builder(policies(&file))
                    .on_event(move |event| drop(sender.send(event)))
                    .build(),
            ))
        });
        let call = get("/").tenant("acme");
        join_all(fleet.iter().map(|instance| instance.admitted(&call, 50))).await;
        let mut fired = Vec::new();
        eventually("it has run out", async || {
            fired.extend(events.try_iter());
            fired.iter().any(|event| event.kind == EventKind::Exhausted)
        })
        .await;
        fired.retain(|event| event.kind == EventKind::Threshold(50));
        assert_eq!(fired.len(), 1);
        ids.push(fired.remove(0).id);
    }
    assert_eq!(ids[0], ids[1]);
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn a_week_that_the_first_release_opened_on_a_thursday_runs_to_its_end() {
    let server = Redis::start();
    let subject = Subject::new(|clock| simulated(&server, clock));
    let thursday = subject.clock.now().utc.0 as f64;
    let charge =
        subject.charge(subject.open("p", Algorithm::FixedWindow, |_| {}), "k", "10/week", 1);
    subject.admit(charge).await;
    let day = |day: u64| thursday + (day * DAY) as f64 * 1e6;
    let released = [7.0, 0.0, day(1), day(7), 0.0].map(f64::to_le_bytes).concat();
    let mut connection = server.connection().unwrap();
    ::redis::cmd("SET").arg(&server.keys()[0]).arg(released).exec(&mut connection).unwrap();

    // On Tuesday, and then on Thursday.
    for (days, remaining, days_left) in [(5, 2, 2), (2, 9, 4)] {
        subject.advance(days * DAY);
        let decided = subject.admit(charge).await;
        assert_eq!((decided.remaining, decided.reset.ceil_seconds()), (remaining, days_left * DAY));
    }
}
