//! What reaches the ledger, and that only age takes it out again.

use std::convert::Infallible;
use std::time::Duration;

use axum::body::Body;
use futures_util::FutureExt;
use http::Response;
use http_body_util::BodyExt;
use tower::{Layer, ServiceExt, service_fn};
use tower_quota::{
    Caller, Clock, Cost, Cursor, DailyUsage, Day, Identity, Limiter, RunningCost, UsageWarning,
};
use tower_quota_tests::api::{Call, get, one, policy};
use tower_quota_tests::logs::Logs;
use tower_quota_tests::server::eventually;

use crate::place::{App, Place, RATES, in_every_store};

in_every_store! {
    usage_goes_to_the_day_in_the_policys_zone_on_which_its_price_became_final
    every_rate_algorithm_and_period_is_metered_for_unlimited_callers_too
    a_401_adds_no_row_and_a_failure_uses_none_of_an_own_unit
    a_request_that_never_ran_is_not_billed_and_one_that_was_dropped_is
    an_error_of_the_service_is_billed_as_a_500_would_be
    a_running_cost_arrives_each_second_and_on_its_own_days
    resets_and_changes_of_the_policy_leave_it_whole
    age_removes_usage_and_labels_but_never_within_two_periods
    a_wrong_clock_for_a_day_removes_nothing
    a_reader_is_warned_of_dates_before_the_first_day_and_told_of_its_mistakes
    a_flood_takes_nothing_from_the_bill_and_hides_nobody
}

const DAY: u64 = 86_400;
/// Where the manual clock starts.
pub(crate) const NEW_YEAR: u32 = 20_454;

fn file(settings: &str) -> String {
    let policy = one(&format!("key = 'tenant'; label = 'tenant'; meter = true; {settings}"));
    format!("identity.tenant = 'extension'\n{policy}")
}

fn on(tenant: &str, plan: &str) -> Call {
    get("/").with(Identity::new().with("tenant", tenant).with("plan", plan))
}

/// Every page for these days of 2026, counted from 0, in the order of the callers.
pub(crate) async fn between(
    limiter: &Limiter,
    policy: &str,
    [first, last]: [u32; 2],
) -> (Vec<DailyUsage>, Vec<UsageWarning>) {
    let (mut rows, mut warnings, mut next) = (Vec::new(), Vec::new(), Some(Cursor::default()));
    while let Some(cursor) = next {
        let days = Day(NEW_YEAR + first)..=Day(NEW_YEAR + last);
        let page =
            limiter.usage_between(policy, days, cursor.to_string().parse().unwrap()).await.unwrap();
        rows.extend(page.rows);
        warnings.extend(page.warnings);
        next = page.next;
    }
    rows.sort_by(|one, other| one.caller.cmp(&other.caller));
    (rows, warnings)
}

/// Each row as its caller and then `DAY:USED` for each day.
pub(crate) async fn listing(limiter: &Limiter, policy: &str) -> Vec<String> {
    let line = |row: DailyUsage| {
        assert_eq!(row.used, row.days.iter().map(|day| day.1).sum::<u64>());
        let days = row.days.iter().map(|(day, used)| format!(" {}:{used}", day.0 - NEW_YEAR));
        row.caller.parts().map(|(_, text)| text.to_owned()).chain(days).collect()
    };
    between(limiter, policy, [0, 9999]).await.0.into_iter().map(line).collect()
}

async fn ledger(app: &App) -> Vec<String> {
    listing(&app.limiter, "p").await
}

async fn usage_goes_to_the_day_in_the_policys_zone_on_which_its_price_became_final(place: &Place) {
    let app = place.app(&file("limit = '999/month'; timezone = 'Asia/Tokyo'"));
    app.advance(15 * 3600 - 1).await;
    app.admitted(&on("acme", ""), 2).await;
    let [dearer, refunded] =
        [(); 2].map(|()| app.limiter.check("p", Caller::from("acme").cost(50)));
    let (dearer, refunded) = (dearer.await.unwrap(), refunded.await.unwrap());
    assert_eq!(ledger(&app).await, ["acme 0:2"], "an estimate is not usage");
    app.advance(1).await;
    dearer.settle(70);
    refunded.settle(0);
    app.admitted(&on("globex", ""), 1).await;
    assert_eq!(ledger(&app).await, ["acme 0:2 1:70", "globex 1:1"]);
    let used = async |days| {
        between(&app.limiter, "p", days).await.0.iter().map(|row| row.used).collect::<Vec<_>>()
    };
    assert_eq!(
        (used([0, 0]).await, used([1, 1]).await, used([2, 9]).await),
        (vec![2], vec![70, 1], vec![])
    );
    let own =
        app.limiter.usage_by_day("p", "acme", Day(NEW_YEAR)..=Day(NEW_YEAR + 1)).await.unwrap();
    assert_eq!(own, between(&app.limiter, "p", [0, 1]).await.0[0]);
}

async fn every_rate_algorithm_and_period_is_metered_for_unlimited_callers_too(place: &Place) {
    for algorithm in RATES.into_iter().chain(["leaky-bucket"]) {
        for (period, used) in [("min", None), ("day", Some(3)), ("week", Some(3))] {
            let app = place.app(&file(&format!(
                "limit = '1/{period}'; algorithm = '{algorithm}'; plans.top = 'unlimited'"
            )));
            assert_eq!(
                [app.admitted(&on("free", ""), 3).await, app.admitted(&on("top", "top"), 3).await],
                [1, 3]
            );
            assert_eq!(ledger(&app).await, ["free 0:1", "top 0:3"], "{algorithm} {period}");
            let top = app.limiter.status("p", "top").await.unwrap().unwrap();
            assert!(
                used.is_none_or(|used| used == top.used) && top.limit.is_unlimited(),
                "{algorithm} {period}"
            );
            assert_eq!(app.limiter.all_usage("p").await.unwrap().len(), 2);
        }
    }
}

async fn a_401_adds_no_row_and_a_failure_uses_none_of_an_own_unit(place: &Place) {
    let tokens = policy(
        "tokens",
        "limit = '999/day'; key = 'tenant'; label = 'tenant'; meter = true; unit = 'tokens'; cost = 100",
    );
    let app = place.app(&(file("limit = '9/day'") + &tokens));
    for call in [
        on("stranger", "").answered(401),
        on("stranger", "").answered(401).settled_at("tokens", 5),
        on("stranger", "").answered(401),
        on("acme", "").answered(500),
        on("acme", "").answered(400).settled_at("tokens", 7),
        on("acme", "").answered(304),
    ] {
        app.send(&call).await;
    }
    assert_eq!(
        [ledger(&app).await, listing(&app.limiter, "tokens").await],
        [["acme 0:3"], ["acme 0:107"]]
    );
    assert_eq!(app.limiter.all_usage("p").await.unwrap().len(), 1);
    let left = [app.remaining("p", "stranger").await, app.remaining("tokens", "acme").await];
    assert_eq!(left, [6, 999 - 207], "the limits keep their charges");
}

async fn a_request_that_never_ran_is_not_billed_and_one_that_was_dropped_is(place: &Place) {
    let app = place.app(&(file("limit = '99/day'") + &policy("inner", "limit = '2/day'")));
    let nested = app
        .layer
        .only(["p"])
        .unwrap()
        .layer(app.layer.layer(service_fn(tower_quota_tests::api::handler)));
    for _ in 0..5 {
        nested.clone().oneshot(on("acme", "").request()).await.unwrap();
    }
    assert_eq!(ledger(&app).await, ["acme 0:2"]);

    let (started, mut has_started) = tokio::sync::mpsc::unbounded_channel();
    let hangs = service_fn(move |_| {
        started.send(()).unwrap();
        std::future::pending::<Result<Response<Body>, Infallible>>()
    });
    tokio::select! {
        _ = app.layer.layer(hangs).oneshot(on("acme", "").from("192.0.2.9").request()) => unreachable!(),
        _ = has_started.recv() => {}
    }
    assert_eq!(ledger(&app).await, ["acme 0:3"]);
}

async fn an_error_of_the_service_is_billed_as_a_500_would_be(place: &Place) {
    for (unit, rows) in [("", &["acme 0:7"][..]), ("unit = 'tokens'", &[])] {
        let app = place.app(&file(&format!("limit = '99/day'; cost = 7; {unit}")));
        let fails = service_fn(async |_| Err::<Response<Body>, _>("broken"));
        assert!(app.layer.layer(fails).oneshot(on("acme", "").request()).await.is_err());
        assert_eq!(ledger(&app).await, rows);
        assert_eq!(app.limiter.status("p", "acme").await.unwrap().unwrap().remaining, 92);
    }
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn usage_ages_out_after_meter_is_turned_off() {
    let (place, metered) = (Place::redis(), file("limit = '9/day'"));
    let (app, server) = (place.app(&metered), place.redis.as_ref().unwrap());
    let has_first_day = || server.keys().iter().any(|key| key.ends_with(":2026-01-01"));
    for (wait, is_kept) in [(0, true), (399, true), (1, true), (1, true), (1, false)] {
        app.advance(wait * DAY).await;
        app.admitted(&on("acme", ""), 1).await;
        app.limiter.flush().await.unwrap();
        eventually("the first day is kept for 400", async || has_first_day() == is_kept).await;
        app.reload(&metered.replace("meter = true", "algorithm = 'fixed-window'"));
    }
}

async fn a_running_cost_arrives_each_second_and_on_its_own_days(place: &Place) {
    for settings in [
        "limit = '999/day'",
        "limit = '9/day'; mode = 'shadow'",
        "limit = '999/day'; algorithm = 'token-bucket'; plans.top = 'unlimited'",
    ] {
        let app = place.app(&file(
            &format!("unit = 'tokens'; cost = 100; {settings}").replace("'9/day'", "'100/day'"),
        ));
        app.limiter.check("p", Caller::from("acme").cost(1)).await.unwrap();
        app.advance(DAY - 2).await;
        let cost = RunningCost::new(Cost::new("tokens", 0));
        let streams = service_fn(|_| {
            let mut response = Response::new(Body::from_stream(futures_util::stream::pending::<
                Result<String, Infallible>,
            >()));
            response.extensions_mut().insert(cost.clone());
            std::future::ready(Ok::<_, Infallible>(response))
        });
        let mut body = app
            .layer
            .layer(streams)
            .oneshot(on("acme", "top").request())
            .await
            .unwrap()
            .into_body();
        for (tokens, expected) in [(30, "acme 0:31"), (4, "acme 0:31 1:4")] {
            cost.add("tokens", tokens);
            app.advance(1).await;
            assert!(body.frame().now_or_never().is_none());
            assert_eq!(ledger(&app).await, [expected], "{settings}");
        }
        cost.add("tokens", 5);
        drop(body);
        assert_eq!(ledger(&app).await, ["acme 0:31 1:9"], "{settings}");
    }
}

async fn resets_and_changes_of_the_policy_leave_it_whole(place: &Place) {
    let app = place.app(&file("limit = '5/month'; block_for = '1day'"));
    assert_eq!(app.admitted(&on("acme", ""), 7).await, 5);
    app.limiter.reset("p", "acme").await.unwrap();
    let changes = [
        "limit = '9/day'; algorithm = 'sliding-log'",
        "limit = '9/week'; timezone = 'Europe/Berlin'",
        "limit = '9/s'; plans.pro = '9/month'; mode = 'shadow'",
    ];
    for settings in changes {
        app.reload(&file(settings));
        assert_eq!(app.admitted(&on("acme", "pro"), 1).await, 1);
    }
    assert_eq!(ledger(&app).await, ["acme 0:8"]);

    // A list of callers alone is kept for only two periods.
    app.reload(&file("limit = '9/day'").replace("meter = true", ""));
    for _ in 0..3 {
        app.advance(9 * DAY).await;
        app.admitted(&on("acme", ""), 1).await;
        assert_eq!(ledger(&app).await, ["acme 0:8"]);
    }
    assert_eq!(between(&app.limiter, "p", [0, 40]).await.1, [UsageWarning::NoLongerMetered]);
}

async fn age_removes_usage_and_labels_but_never_within_two_periods(place: &Place) {
    for (keep, limit, days) in [
        ("", "day", 400),
        ("store.keep_usage = '2 years'", "day", 732),
        ("store.keep_usage = '1w'", "day", 7),
        ("store.keep_usage = '1d'", "month", 93),
        ("", "366d", 734),
    ] {
        let settings =
            format!("store.file = false\n{keep}\n{}", file(&format!("limit = '9/{limit}'")));
        let app = place.app(&settings);
        let start = app.clock.now();
        for tenant in ["acme", "gone"] {
            app.admitted(&on(tenant, ""), 2).await;
        }
        app.limiter.flush().await.unwrap();
        for (wait, has_first_day) in [(days, true), (1, false), (1, false)] {
            app.advance(wait * DAY).await;
            app.admitted(&on("acme", ""), 1).await;
            let rows = ledger(&app).await;
            assert_eq!(
                (rows.len(), rows[0].starts_with("acme 0:2 ")),
                (1 + usize::from(has_first_day), has_first_day),
                "{keep} {limit}"
            );
        }
        // Back at the start, a read shows what is really there. Memory lets go of a shard when it is next written.
        let (later, has_store) = (app.clock.now(), place.redis.is_some() || place.folder.is_some());
        let is_gone = async || {
            app.clock.set(start);
            let (rows, listed) =
                (ledger(&app).await, app.limiter.all_usage("p").await.unwrap().len());
            app.clock.set(later);
            !rows[0].contains(" 0:") && (!has_store || (rows.len(), listed) == (1, 1))
        };
        eventually("the first day is removed", is_gone).await;
    }
}

async fn a_wrong_clock_for_a_day_removes_nothing(place: &Place) {
    let app = place.app(&file("limit = '9/day'"));
    app.admitted(&on("acme", ""), 2).await;
    app.limiter.flush().await.unwrap();
    let right = app.clock.now();
    app.clock.advance(Duration::from_secs(5000 * DAY));
    for _ in 0..3 {
        app.admitted(&on("acme", ""), 1).await;
        assert_eq!(ledger(&app).await.len(), 1);
    }
    app.clock.set(right);
    assert_eq!(ledger(&app).await, ["acme 0:2 5000:3"]);
}

async fn a_reader_is_warned_of_dates_before_the_first_day_and_told_of_its_mistakes(place: &Place) {
    let app =
        place.app(&(file("limit = '9/day'") + &policy("plain", "limit = '9/day'; label = 'ip'")));
    assert_eq!(between(&app.limiter, "p", [0, 9]).await.1, [UsageWarning::BeforeFirstDay(None)]);
    app.advance(4 * DAY).await;
    app.admitted(&on("acme", ""), 1).await;
    let warnings = between(&app.limiter, "p", [3, 9]).await.1;
    assert!(
        warnings.len() == 1 && warnings[0].to_string().contains("first day, 2026-01-05"),
        "{warnings:?}"
    );
    assert_eq!(between(&app.limiter, "p", [4, 9]).await.1, []);
    for (policy, days, cause) in [
        ("plain", Day(1)..=Day(2), "meter = true"),
        ("p", Day(NEW_YEAR)..=Day(2), "2026-01-01, is after the last"),
    ] {
        let error = app.limiter.usage_between(policy, days, Cursor::default()).await.unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
    }
    assert!(["64", "-1", ""].iter().all(|text| text.parse::<Cursor>().is_err()));
}

async fn a_flood_takes_nothing_from_the_bill_and_hides_nobody(place: &Place) {
    let (logs, is_memory) = (Logs::capture(), place.redis.is_none() && place.folder.is_none());
    let app = place.app(&format!(
        "store.max_keys = 200\n store.file = false\n{}",
        file("limit = '1000/month'; plans.pro = '5M/month'")
    ));
    let spend = async |name: String, plan: &str, times: usize| {
        for _ in 0..times {
            app.limiter.check("p", Caller::from(&name).plan(plan)).await.unwrap();
        }
    };
    futures_util::future::join_all((0..50).map(|n| spend(format!("customer {n:02}"), "pro", 40)))
        .await;
    futures_util::future::join_all((0..5000).map(|n| spend(format!("flood {n}"), "", 1))).await;
    spend("customer 07".to_owned(), "pro", 2).await;
    spend("latecomer".to_owned(), "pro", 3).await;

    let (rows, warnings) = between(&app.limiter, "p", [0, 0]).await;
    let sum = |start: &str| {
        let rows = rows.iter().filter(|row| row.caller.get("tenant").unwrap().starts_with(start));
        (rows.clone().count(), rows.map(|row| row.used).sum::<u64>())
    };
    assert_eq!((sum("customer"), sum("").1, warnings), ((50, 2002), 7005, vec![]));
    assert_eq!(app.remaining("p", "customer 49").await, 5_000_000 - 40);
    assert_eq!(app.limiter.all_usage("p").await.unwrap().len(), rows.len());
    if !is_memory {
        return assert_eq!([sum("flood"), sum("latecomer")], [(5000, 5000), (1, 3)]);
    }
    // With no store, it takes `max_keys` new callers a day.
    assert_eq!(
        (sum("flood"), sum("(other callers"), rows[0].caller.is_overflow()),
        ((150, 150), (1, 4853), true)
    );
    assert_eq!(logs.with("summed in one row").len(), 1);
    app.advance(DAY).await;
    spend("latecomer".to_owned(), "pro", 3).await;
    assert_eq!(
        between(&app.limiter, "p", [1, 1]).await.0[0].caller.get("tenant"),
        Some("latecomer")
    );
}
