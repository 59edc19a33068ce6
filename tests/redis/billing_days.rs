//! Refunds, grants and reports around a billing day that changes or is not known yet.

use std::ops::Range;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use tower_quota::{Clock, Limiter, ManualClock, Permit};
use tower_quota_tests::api::{one, policies, policy};
use tower_quota_tests::redis::Redis;

use crate::place::{App, Place, billed_on, in_both_stores};

in_both_stores! {
    a_refund_comes_off_its_own_month_however_that_has_moved_with_or_without_meter
    a_refund_leaves_a_late_price_in_the_month_after_a_shortened_one
    a_month_that_is_metered_from_its_middle_starts_by_the_calendar_and_keeps_its_total
    a_request_that_gets_403_moves_the_month_and_its_grants
    a_403_moves_the_month_of_a_plan_although_the_policys_own_limit_is_daily
    a_grant_for_an_unseen_caller_ends_on_the_billing_day_that_it_names_or_the_1st
}

const DAY: u64 = 86_400;

fn monthly(settings: &str) -> String {
    one(&format!("limit = '100/month'; key = 'manual'; {settings}"))
}

async fn totals(app: &App, policy: &str, day: u8) -> [u64; 2] {
    let standing = app.limiter.status(policy, billed_on(day)).await.unwrap().unwrap();
    [standing.used, standing.previous]
}

async fn a_refund_comes_off_its_own_month_however_that_has_moved_with_or_without_meter(
    place: &Place,
) {
    let settings = "limit = '1M/month'; key = 'manual'";
    let file = policy("metered", &format!("{settings}; meter = true")) + &policy("plain", settings);
    // The later seeds move a month twice around its start, or in the first days of March.
    for seed in (0..30).chain([35, 926, 1936, 2178, 2972, 3406, 3429, 3677]) {
        let (app, mut random) = (place.app(&file), fastrand::Rng::with_seed(seed));
        let now = || UNIX_EPOCH + Duration::from(app.clock.now().utc);
        // Each is a midnight that begins a month under one of the billing days, in January, February or March.
        let midnight = random.choice([0, 31, 59]).unwrap() + random.choice([14, 24, 31]).unwrap();
        app.advance(midnight * DAY - 120).await;
        let mut day = random.choice([0, 1, 15, 25]).unwrap();
        let (mut charged, mut held) = (Vec::<(SystemTime, u64)>::new(), Vec::<[Permit; 2]>::new());
        let mut estimates = Vec::new();
        for step in 0..12 {
            app.advance(20).await;
            if held.is_empty() || random.bool() {
                day = if random.u8(..4) == 0 { random.choice([1, 15, 25]).unwrap() } else { day };
                let check = |name| app.limiter.check(name, billed_on(day).cost(2 << step));
                held.push([check("metered").await.unwrap(), check("plain").await.unwrap()]);
                estimates.push(charged.len());
                charged.push((now(), 2 << step));
            } else {
                let index = random.usize(..held.len());
                held.remove(index).into_iter().for_each(|permit| permit.settle(1));
                charged[estimates.remove(index)].1 = 1;
            }
            let usage = app.limiter.usage("metered", billed_on(day)).await.unwrap();
            let spent = |period: Option<Range<SystemTime>>| -> u64 {
                let period = period.unwrap();
                charged.iter().filter(|(time, _)| period.contains(time)).map(|(_, cost)| cost).sum()
            };
            let [used, previous] = [usage.period, usage.previous_period].map(spent);
            let found = [totals(&app, "metered", day).await, totals(&app, "plain", day).await];
            assert_eq!(found, [[used, previous], [used, 0]], "seed {seed}, step {step}");
        }
    }
}

async fn a_refund_leaves_a_late_price_in_the_month_after_a_shortened_one(place: &Place) {
    for (meter, previous) in [(true, 11), (false, 0)] {
        let app = place.app(&monthly(&format!("meter = {meter}")));
        app.advance(14 * DAY - 60).await;
        let refunded = app.limiter.check("p", billed_on(1).cost(40)).await.unwrap();
        let dearer = app.limiter.check("p", billed_on(1).cost(10)).await.unwrap();
        app.limiter.check("p", billed_on(15)).await.unwrap();
        app.advance(120).await;
        dearer.settle(30);
        refunded.settle(0);
        assert_eq!(totals(&app, "p", 15).await, [20, previous]);
    }
}

async fn a_month_that_is_metered_from_its_middle_starts_by_the_calendar_and_keeps_its_total(
    place: &Place,
) {
    // It is 20 January. Day 15 stretches the month to 15 February, and the calendar has that begin on 15 January.
    for (day, [start, end]) in [(1, [0, 31]), (15, [14, 45])] {
        let app = place.app(&monthly(""));
        let new_year = UNIX_EPOCH + Duration::from(app.clock.now().utc);
        let date = |days: u64| new_year + Duration::from_secs(days * DAY);
        app.advance(19 * DAY).await;
        for day in [1, day] {
            app.limiter.check("p", billed_on(day).cost(5)).await.unwrap();
        }
        app.limiter.reload(policies(&monthly("meter = true"))).unwrap();
        app.limiter.check("p", billed_on(day)).await.unwrap();
        app.advance(27 * DAY).await;
        let usage = app.limiter.usage("p", billed_on(day)).await.unwrap();
        assert_eq!(usage.previous_period, Some(date(start)..date(end)));
        assert_eq!(totals(&app, "p", day).await, [0, 11]);
    }
}

async fn a_request_that_gets_403_moves_the_month_and_its_grants(place: &Place) {
    for (meter, is_banned) in [(true, true), (true, false), (false, true)] {
        let app = place.app(&monthly(&format!("meter = {meter}; plans.unpaid = 'blocked'")));
        app.advance(4 * DAY).await;
        app.limiter.grant("p", billed_on(1), 50).await.unwrap();
        app.limiter.check("p", billed_on(1).cost(120)).await.unwrap();
        if is_banned {
            app.limiter.ban("p", billed_on(1), Some(Duration::from_secs(DAY))).await.unwrap();
        }
        let plan = if is_banned { "free" } else { "unpaid" };
        assert!(app.limiter.check("p", billed_on(15).plan(plan)).await.is_err());
        app.limiter.flush().await.unwrap();
        for (seconds, left) in [(10 * DAY - 1, 30), (1, 100)] {
            app.advance(seconds).await;
            assert_eq!(
                app.remaining("p", billed_on(15).plan("free")).await,
                left,
                "{meter} {is_banned}"
            );
        }
    }
}

async fn a_403_moves_the_month_of_a_plan_although_the_policys_own_limit_is_daily(place: &Place) {
    let app = place.app(&one(
        "limit = '10/day'; key = 'manual'; meter = true; plans = { pro = '500/month', unpaid = 'blocked' }",
    ));
    app.limiter.check("p", billed_on(1).plan("pro").cost(60)).await.unwrap();
    assert!(app.limiter.check("p", billed_on(15).plan("unpaid")).await.is_err());
    app.limiter.flush().await.unwrap();
    app.advance(14 * DAY).await;
    assert_eq!(app.remaining("p", billed_on(15).plan("pro")).await, 500);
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
