//! Quarters, years and lifetimes, with grants, events and the ledger. Most tests run in every store.

use std::sync::mpsc;

use tower_quota::{Caller, EventKind, Identity, Limit};
use tower_quota_tests::api::{Call, get, one};
use tower_quota_tests::redis::Redis;
use tower_quota_tests::server::eventually;

use crate::place::{App, Place, in_every_store};
use crate::{Instance, PATIENT};

in_every_store! {
    quarters_and_years_turn_at_midnight_on_the_customers_date
    the_ledger_bills_by_the_customers_quarters_and_remembers_its_date
    a_grant_lasts_to_the_end_of_the_year_but_not_under_a_monthly_plan
    a_lifetimes_grant_has_no_end_and_counts_under_no_other_plan
    an_override_keeps_what_a_lifetime_has_spent
    an_estimate_in_flight_does_not_end_a_lifetime_that_the_app_gives
    an_event_fires_once_in_a_year_and_once_in_a_lifetime
    a_metered_lifetime_counts_past_what_the_ledger_keeps
    long_periods_outlast_a_change_of_algorithm
}

const DAY: u64 = 86_400;

fn by_tenant(settings: &str) -> String {
    format!("identity.tenant = 'extension'\n{}", one(&format!("key = 'tenant'; {settings}")))
}

fn acme(plan: &str, start: &str) -> Call {
    let identity = Identity::new().with("tenant", "acme").with("plan", plan);
    get("/").with(start.parse().into_iter().fold(identity, Identity::with_start_date))
}

async fn status(app: &App, plan: &str) -> tower_quota::Standing {
    app.limiter.status("p", Caller::from("acme").plan(plan)).await.unwrap().unwrap()
}

async fn quarters_and_years_turn_at_midnight_on_the_customers_date(place: &Place) {
    // The clock starts on 2026-01-01. Berlin's clocks go forward on March 29, and back on October 25.
    for (limit, start, hours) in [
        ("2/quarter", "", [90 * 24 - 2, 91 * 24, 92 * 24, 92 * 24 + 1]),
        ("2/quarter", "2025-08-31", [58 * 24 - 1, 92 * 24 - 1, 92 * 24, 91 * 24 + 1]),
        ("2/year", "2020-07-15", [195 * 24 - 2, 365 * 24, 366 * 24, 365 * 24]),
    ] {
        let app = place.app(&by_tenant(&format!("limit = '{limit}'; timezone = 'Europe/Berlin'")));
        for (index, hours) in hours.into_iter().enumerate() {
            assert_eq!(app.admitted(&acme("", start), 3).await, 2);
            let refused = app.send(&acme("", start)).await;
            assert_eq!(refused.retry_after(), hours * 3600, "{limit} from {start}");
            if index > 0 {
                assert_eq!(
                    refused.field("ratelimit-policy"),
                    format!("\"p\";q=2;w={}", hours * 3600)
                );
            }
            app.advance(hours * 3600).await;
        }
    }
}

async fn the_ledger_bills_by_the_customers_quarters_and_remembers_its_date(place: &Place) {
    let app = place.app(&by_tenant("limit = '9/quarter'; meter = true; label = 'tenant'"));
    let periods = async || {
        app.limiter.flush().await.unwrap();
        let usage = app.limiter.usage("p", "acme").await.unwrap();
        assert_eq!(app.limiter.all_usage("p").await.unwrap(), std::slice::from_ref(&usage));
        let standing = usage.standing.unwrap();
        let [before, now] = [usage.previous_days, usage.days]
            .map(|days| days.map(|days| format!("{} to {}", days.start(), days.end())).unwrap());
        format!("{} in {before}, {} in {now}", standing.previous, standing.used)
    };
    for (requests, days) in [(2, 60), (3, 60), (1, 0)] {
        app.admitted(&acme("", "2025-05-10"), requests).await;
        app.advance(days * DAY).await;
    }
    assert_eq!(periods().await, "2 in 2025-11-10 to 2026-02-09, 4 in 2026-02-10 to 2026-05-09");
    app.advance(30 * DAY).await;
    assert_eq!(periods().await, "4 in 2026-02-10 to 2026-05-09, 0 in 2026-05-10 to 2026-08-09");

    // It is May 31, and the caller has not been seen in this quarter.
    app.limiter.grant("p", "acme", 5).await.unwrap();
    app.advance(71 * DAY - 1).await;
    assert_eq!(app.remaining("p", "acme").await, 14);
    app.advance(1).await;
    assert_eq!(app.remaining("p", "acme").await, 9);
}

async fn a_grant_lasts_to_the_end_of_the_year_but_not_under_a_monthly_plan(place: &Place) {
    let app = place.app(&by_tenant("limit = '2/month'; plans.yearly = '2/year'"));
    app.limiter.grant("p", Caller::from("acme").plan("yearly"), 5).await.unwrap();
    for (days, expected) in [(30, [7, 7]), (334, [7, 2]), (1, [2, 2])] {
        app.advance(days * DAY).await;
        assert_eq!(
            [status(&app, "yearly").await.remaining, status(&app, "").await.remaining],
            expected
        );
    }
}

async fn a_lifetimes_grant_has_no_end_and_counts_under_no_other_plan(place: &Place) {
    let app =
        place.app(&by_tenant("limit = '2/min'; plans = { trial = '3/lifetime', pro = '4/month' }"));
    let on_trial = || Caller::from("acme").plan("trial");
    assert_eq!(app.admitted(&acme("trial", ""), 5).await, 3);
    let usage = app.limiter.usage("p", on_trial()).await.unwrap();
    assert!(usage.is_refused && usage.standing.unwrap().retry_after.is_none());

    app.limiter.grant("p", on_trial(), 2).await.unwrap();
    assert_eq!(app.limiter.orders().await.unwrap()[0].until, None);
    assert_eq!([status(&app, "").await.remaining, status(&app, "pro").await.remaining], [2, 4]);
    assert_eq!(app.admitted(&acme("trial", ""), 1).await, 1);
    app.advance(4000 * DAY).await;
    assert_eq!(app.admitted(&acme("trial", ""), 5).await, 1);

    assert!(app.limiter.revoke_grants("p", on_trial()).await.unwrap());
    app.limiter.reset("p", "acme").await.unwrap();
    assert_eq!(app.admitted(&acme("trial", ""), 5).await, 3);
}

async fn an_override_keeps_what_a_lifetime_has_spent(place: &Place) {
    let app = place.app(&by_tenant("limit = '3/lifetime'"));
    app.admitted(&acme("", ""), 3).await;
    app.limiter.set_override("p", "acme", Limit::per_lifetime(5).unwrap(), None).await.unwrap();
    assert_eq!(app.admitted(&acme("", ""), 5).await, 2);
    let error = app.limiter.set_override("p", "acme", Limit::per_year(5).unwrap(), None).await;
    assert!(error.unwrap_err().to_string().contains("write 5/lifetime"));
}

async fn an_estimate_in_flight_does_not_end_a_lifetime_that_the_app_gives(place: &Place) {
    // The word in the file's comment has the test's store count as a lasting one.
    let file = by_tenant("limit = '1000/min'; unit = 'tokens'; cost = 600");
    let app = place.app(&format!("# The app gives a lifetime.\n{file}"));
    let trial = Limit::per_lifetime(1000).unwrap();
    let call = get("/").with(Identity::new().with("tenant", "acme").with_limit("p", trial));
    let first = app.limiter.admit(&call.request()).await.unwrap();
    assert_eq!(app.send(&call).await.field("retry-after"), "1");
    first.settle(10);
    assert_eq!(app.send(&call).await.status, 200);
    assert_eq!(app.send(&call).await.field("x-should-retry"), "false");
}

async fn an_event_fires_once_in_a_year_and_once_in_a_lifetime(place: &Place) {
    for (limit, expected) in [("10/year", 2), ("10/lifetime", 1)] {
        let (sender, events) = mpsc::channel();
        let file = by_tenant(&format!("limit = '{limit}'; thresholds = 10"));
        let app = place.app_with(&file, |builder| {
            builder.on_event(move |event| sender.send(event.kind).unwrap())
        });
        // The last two are in 2027.
        for days in [364, 1, 300, 0] {
            app.admitted(&acme("", ""), 1).await;
            app.limiter.flush().await.unwrap();
            app.advance(days * DAY).await;
        }
        assert_eq!(Vec::from_iter(events.try_iter()), [EventKind::Threshold(10)].repeat(expected));
    }
}

async fn a_metered_lifetime_counts_past_what_the_ledger_keeps(place: &Place) {
    let app = place.app(&by_tenant("limit = '9/lifetime'; plans.pro = '9/month'; meter = true"));
    for days in [1000, 1] {
        app.admitted(&acme("", ""), 2).await;
        app.advance(days * DAY).await;
    }
    app.limiter.flush().await.unwrap();
    let usage = app.limiter.all_usage("p").await.unwrap().remove(0);
    assert_eq!((usage.standing.unwrap().used, usage.period), (4, None));

    // Its first invoice leaves the trial out.
    app.admitted(&acme("pro", ""), 1).await;
    app.limiter.flush().await.unwrap();
    assert_eq!(status(&app, "pro").await.used, 1);
}

async fn long_periods_outlast_a_change_of_algorithm(place: &Place) {
    let plans = "plans = { a = '3/quarter', b = '3/year', c = '3/lifetime' }";
    let file =
        |algorithm| by_tenant(&format!("limit = '9/min'; algorithm = '{algorithm}'; {plans}"));
    let app = place.app(&file("token-bucket"));
    for (algorithm, expected) in [("token-bucket", 2), ("sliding-log", 1), ("fixed-window", 0)] {
        app.reload(&file(algorithm));
        for plan in ["a", "b", "c"] {
            assert_eq!(app.admitted(&acme(plan, ""), 2).await, expected, "{algorithm} {plan}");
        }
    }
}

const TRIAL: &str = "limit = '5/lifetime'; key = 'tenant'";

fn ttls(server: &Redis) -> Vec<i64> {
    let keys = server.keys().into_iter().filter(|key| key.ends_with(":lifetime"));
    keys.map(|key| server.run(&format!("TTL {key}"))).collect()
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn a_lifetime_has_no_ttl_and_comes_back_whole_after_an_outage_that_loses_it() {
    let mut server = Redis::start();
    let (running, call) = (Instance::on(&server, &one(TRIAL)), get("/").tenant("acme"));
    running.admitted(&call, 2).await;
    assert_eq!(ttls(&server), [-1]);
    server.kill();
    assert_eq!(running.admitted(&call, 2).await, 2);
    server.restart();
    let new = Instance::on(&server, &one(TRIAL));
    eventually("it is back", async || new.remaining("p", "acme").await == 1).await;
    assert_eq!(ttls(&server), [-1]);
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn a_user_who_may_not_set_keeps_a_lifetime_for_centuries() {
    let server = Redis::start();
    server.run::<()>("ACL SETUSER app on >secret ~* +@all -set");
    let store = format!("url = 'redis://app:secret@127.0.0.1:{}'; {PATIENT}", server.port);
    let instance = Instance::new(&store, &one(&format!("{TRIAL}; on_failure = 'closed'")));
    assert_eq!(instance.send(&get("/").tenant("acme")).await.status, 200);
    assert!(ttls(&server)[0] > 100 * 366 * DAY as i64);
}
