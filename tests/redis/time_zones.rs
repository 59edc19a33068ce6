//! What is billed stays right when a reload changes the time zone.

use std::ops::Range;
use std::sync::mpsc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use tower_quota::{Caller, Clock, Usage};
use tower_quota_core::{Adjust, Algorithm, Charge, Micros};
use tower_quota_tests::api::{one, policies};
use tower_quota_tests::redis::Redis;

use crate::place::{App, Place, billed_on, in_both_stores};

in_both_stores! {
    each_total_is_what_was_spent_between_its_dates_and_no_period_is_cut_short_or_doubled
    a_reset_keeps_the_refund_of_a_charge_from_the_period_before
    a_new_billing_day_loses_no_refund
    a_charge_that_a_reset_has_forgotten_refunds_nothing_in_a_stretched_month
    a_refund_stays_out_of_a_short_period_that_follows_its_own
    a_grant_ends_with_a_month_that_runs_past_the_new_billing_day
    a_grant_ends_with_the_period_that_is_open_when_the_zone_changes
    a_grant_is_spent_in_one_period_only_although_the_zone_changes_before_its_first_use
    a_grant_follows_a_month_that_a_new_billing_day_shortens_or_stretches
    a_grant_for_a_month_outlasts_a_shorter_plan_and_counts_there_once
    a_grant_that_names_a_new_billing_day_waits_for_the_month_to_move
    a_grant_that_is_revoked_while_it_moves_stays_revoked
    a_price_that_is_settled_under_the_old_billing_day_moves_no_month_back
    refusals_are_counted_in_the_month_of_a_new_billing_day
    a_new_billing_day_holds_for_a_caller_who_is_only_refused
    a_charge_is_forgotten_only_by_a_reset_in_its_own_period
}

const HOUR: u64 = 3600;
const DAY: u64 = 24 * HOUR;
const ZONES: [&str; 6] =
    ["", "UTC", "Asia/Tokyo", "Pacific/Pago_Pago", "Pacific/Kiritimati", "Asia/Kathmandu"];

fn in_zone(zone: &str, period: &str) -> String {
    let zone = if zone.is_empty() { String::new() } else { format!("timezone = '{zone}'") };
    one(&format!("limit = '100/{period}'; key = 'manual'; meter = true; thresholds = 1; {zone}"))
}

fn totals(usage: &Usage) -> [u64; 2] {
    usage.standing.as_ref().map_or([0; 2], |standing| [standing.used, standing.previous])
}

async fn each_total_is_what_was_spent_between_its_dates_and_no_period_is_cut_short_or_doubled(
    place: &Place,
) {
    for seed in 0..36 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (period, days, billing_day) = [
            ("day", 1, 0),
            ("day", 1, 0),
            ("week", 7, 0),
            ("month", 30, 0),
            ("month", 30, 15),
            ("90d", 90, 0),
        ][seed as usize % 6];
        let caller = || billed_on(billing_day);
        let (sender, events) = mpsc::channel();
        let app = place.app_with(&in_zone("", period), |builder| {
            builder.on_event(move |event| sender.send(event.id).unwrap())
        });
        let now = || UNIX_EPOCH + Duration::from(app.clock.now().utc);
        let (mut requests, mut held, mut fired) = (Vec::<SystemTime>::new(), None, Vec::new());
        let mut open: Option<Range<SystemTime>> = None;
        for step in 0..40 {
            app.limiter.flush().await.unwrap();
            let usage = app.limiter.usage("p", caller()).await.unwrap();
            let periods = [usage.period.clone().unwrap(), usage.previous_period.clone().unwrap()];
            let context = format!("seed {seed}, step {step}: {periods:?} at {:?}", now());
            let spent = |period: &Range<_>| {
                requests.iter().filter(|time| period.contains(*time)).count() as u64
            };
            let left = usage.standing.as_ref().unwrap().reset;
            assert_eq!(periods.each_ref().map(spent), totals(&usage), "{context}");
            assert!(periods[0].start <= now() && periods[0].end == now() + left, "{context}");
            let length = periods[0].end.duration_since(periods[0].start).unwrap().as_secs();
            let leeway = if days == 1 { 16 * HOUR } else { 4 * DAY };
            assert!(length.abs_diff(days * DAY) <= leeway, "{context}");
            if let Some(open) = open.as_ref().filter(|open| open.contains(&now())) {
                assert_eq!(*open, periods[0], "{context}");
            }
            if totals(&usage) != [0, 0] {
                let all = app.limiter.all_usage("p").await.unwrap();
                assert_eq!(
                    all.iter().map(totals).collect::<Vec<_>>(),
                    [totals(&usage)],
                    "{context}"
                );
            }
            open = Some(periods[0].clone()).filter(|_| totals(&usage)[0] > 0);
            for id in events.try_iter() {
                assert!(!fired.contains(&id), "{context}");
                fired.push(id);
            }

            // Half of the steps end within a day of the period's end, where a change of zone matters.
            let near_the_end = (left.as_secs() + DAY).saturating_sub(random.u64(..2 * DAY));
            let any = random.u64(..2 * days * DAY) >> random.u8(..4);
            app.advance(1 + if random.bool() { near_the_end } else { any }).await;
            if random.u8(..3) == 0 {
                let file = in_zone(random.choice(ZONES).unwrap(), period);
                app.limiter.reload(policies(&file)).unwrap();
            }
            // A permit ends under the time zone that it began with.
            if let Some((time, permit)) = held.take() {
                tower_quota::Permit::settle(permit, 0);
                requests.retain(|&other| other != time);
            }
            match random.u8(..8) {
                0..3 => app.limiter.check("p", caller().cost(0)).await.unwrap().settle(1),
                3 | 4 => held = Some((now(), app.limiter.check("p", caller()).await.unwrap())),
                5 => {
                    app.limiter.reset("p", caller()).await.unwrap();
                    let period = app.limiter.usage("p", caller()).await.unwrap().period.unwrap();
                    requests.retain(|time| !period.contains(time));
                    continue;
                }
                _ => continue,
            }
            requests.push(now());
        }
    }
}

async fn totals_of(app: &App, caller: Caller) -> [u64; 2] {
    totals(&app.limiter.usage("p", caller).await.unwrap())
}

async fn a_reset_keeps_the_refund_of_a_charge_from_the_period_before(place: &Place) {
    let cost = |cost| Caller::from("acme").cost(cost);
    for (is_reset_in_time, price, expected) in
        [(false, 1, [2, 4]), (false, 9, [6, 8]), (true, 1, [2, 3])]
    {
        let app = place.app(&in_zone("", "day"));
        app.advance(DAY - 60).await;
        let permit = app.limiter.check("p", cost(5)).await.unwrap();
        app.advance(1).await;
        if is_reset_in_time {
            app.limiter.reset("p", "acme").await.unwrap();
        }
        app.limiter.check("p", cost(3)).await.unwrap().settle(3);
        app.advance(120).await;
        if !is_reset_in_time {
            app.limiter.reset("p", "acme").await.unwrap();
        }
        app.limiter.check("p", cost(2)).await.unwrap().settle(2);
        permit.settle(price);
        assert_eq!(totals_of(&app, cost(1)).await, expected, "{is_reset_in_time} {price}");
    }
}

async fn a_new_billing_day_loses_no_refund(place: &Place) {
    // A permit ends under the billing day that it began with, and 0 is none.
    for (meter, first, day) in
        [(true, 0, 10), (true, 0, 20), (true, 15, 10), (false, 15, 20), (false, 0, 10)]
    {
        let app = place.app(&one(&format!("limit = '9/month'; key = 'manual'; meter = {meter}")));
        app.advance(45 * DAY).await;
        let permit = app.limiter.check("p", billed_on(first).cost(4)).await.unwrap();
        app.limiter.check("p", billed_on(day)).await.unwrap().settle(1);
        permit.settle(1);
        assert_eq!(totals_of(&app, billed_on(day)).await, [2, 0], "{meter} {day}");
    }
}

async fn a_charge_that_a_reset_has_forgotten_refunds_nothing_in_a_stretched_month(place: &Place) {
    let app = place.app(&in_zone("", "month"));
    app.advance(14 * DAY - 60).await;
    let permit = app.limiter.check("p", billed_on(15)).await.unwrap();
    app.limiter.check("p", billed_on(25)).await.unwrap().settle(1);
    app.advance(120).await;
    app.limiter.reset("p", billed_on(25)).await.unwrap();
    app.limiter.check("p", billed_on(25)).await.unwrap().settle(2);
    permit.settle(0);
    assert_eq!(totals_of(&app, billed_on(25)).await, [2, 0]);
}

async fn a_refund_stays_out_of_a_short_period_that_follows_its_own(place: &Place) {
    for (period, days) in [("day", 1), ("week", 4)] {
        let file =
            |zone| one(&format!("limit = '9/{period}'; key = 'manual'; timezone = '{zone}'"));
        let app = place.app(&file("UTC"));
        app.advance(days * DAY - 60).await;
        let permit = app.limiter.check("p", "acme").await.unwrap();
        app.limiter.reload(policies(&file("Europe/Berlin"))).unwrap();
        app.advance(120).await;
        app.limiter.check("p", "acme").await.unwrap().settle(2);
        permit.settle(0);
        assert_eq!(totals_of(&app, "acme".into()).await, [2, 0], "{period}");
    }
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

/// Spends all that is left, and says how much that was.
async fn drain(app: &App, caller: Caller) -> u64 {
    let left = app.remaining("p", caller.clone()).await;
    drop(app.limiter.check("p", caller.cost(left.max(1))).await);
    left
}

async fn a_grant_is_spent_in_one_period_only_although_the_zone_changes_before_its_first_use(
    place: &Place,
) {
    // New York's days end at 05:00 in UTC.
    for (first, second, expected) in [(1, 6, 100), (23, 2, 0), (23, 6, 100)] {
        let app = place.app(&in_zone("", "day"));
        app.advance(9 * DAY).await;
        app.limiter.grant("p", "acme", 50).await.unwrap();
        app.limiter.reload(policies(&in_zone("America/New_York", "day"))).unwrap();
        app.advance(first * HOUR).await;
        assert_eq!(drain(&app, "acme".into()).await, 150);
        app.advance(second * HOUR).await;
        let usage = app.limiter.usage("p", "acme").await.unwrap();
        let found = (usage.standing.unwrap().remaining, usage.orders.len());
        assert_eq!(found, (expected, usize::from(expected == 0)), "{first} {second}");
    }
}

async fn a_grant_follows_a_month_that_a_new_billing_day_shortens_or_stretches(place: &Place) {
    for meter in [true, false] {
        // It is the 20th, so the month ends in 5 days or in 26.
        for (day, days_left) in [(25, 5), (15, 26)] {
            let app =
                place.app(&one(&format!("limit = '100/month'; key = 'manual'; meter = {meter}")));
            app.advance(19 * DAY).await;
            app.limiter.check("p", billed_on(1).cost(90)).await.unwrap();
            app.limiter.grant("p", billed_on(1), 50).await.unwrap();
            app.limiter.check("p", billed_on(day).cost(30)).await.unwrap();
            for (seconds, left) in [(days_left * DAY - 1, 30), (1, 100)] {
                app.advance(seconds).await;
                assert_eq!(drain(&app, billed_on(day)).await, left, "{meter} {day}");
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

async fn a_grant_that_names_a_new_billing_day_waits_for_the_month_to_move(place: &Place) {
    let app = place.app(&in_zone("", "month"));
    app.advance(4 * DAY).await;
    assert_eq!(drain(&app, billed_on(1)).await, 100);
    app.limiter.grant("p", billed_on(10), 50).await.unwrap();
    for (days, left) in [(7, 50), (28, 0), (1, 100)] {
        app.advance(days * DAY).await;
        assert_eq!(drain(&app, billed_on(10)).await, left, "{days}");
    }
}

async fn a_grant_that_is_revoked_while_it_moves_stays_revoked(place: &Place) {
    let app = place.app(&in_zone("", "month"));
    app.limiter.check("p", billed_on(1)).await.unwrap();
    app.limiter.grant("p", billed_on(1), 50).await.unwrap();
    let (permit, revoked) = tokio::join!(
        app.limiter.check("p", billed_on(15)),
        app.limiter.revoke_grants("p", billed_on(15))
    );
    assert!(permit.is_ok() && revoked.unwrap());
    assert_eq!(app.limiter.orders().await.unwrap(), []);
}

async fn a_price_that_is_settled_under_the_old_billing_day_moves_no_month_back(place: &Place) {
    // The permit ends before or after the 25th has begun.
    for (seconds, is_reset, expected) in
        [(0, false, [0, 15]), (120, false, [5, 10]), (120, true, [0, 10])]
    {
        let app = place.app(&in_zone("", "month"));
        app.advance(24 * DAY - 60).await;
        let permit = app.limiter.check("p", billed_on(15).cost(40)).await.unwrap();
        app.limiter.check("p", billed_on(25).cost(10)).await.unwrap();
        app.advance(seconds).await;
        app.limiter.check("p", billed_on(25).cost(5)).await.unwrap();
        if is_reset {
            app.limiter.reset("p", billed_on(25)).await.unwrap();
        }
        permit.settle(0);
        app.advance(DAY).await;
        assert_eq!(totals_of(&app, billed_on(25)).await, expected, "{seconds}");
    }
}

async fn refusals_are_counted_in_the_month_of_a_new_billing_day(place: &Place) {
    let app = place.app(&in_zone("", "month"));
    app.advance(19 * DAY).await;
    for day in [15, 15, 25] {
        drain(&app, billed_on(day)).await;
        app.limiter.flush().await.unwrap();
    }
    for (days, refusals) in [(4, 2), (1, 0)] {
        app.advance(days * DAY).await;
        assert_eq!(app.limiter.usage("p", billed_on(25)).await.unwrap().refusals, Some(refusals));
    }
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn a_grant_that_is_off_the_calendar_costs_no_call_for_each_request() {
    let place = Place(Some(Redis::start()));
    let app = place.app(&one("limit = '100/month'; key = 'manual'"));
    app.limiter.check("p", billed_on(15)).await.unwrap();
    app.limiter.grant("p", billed_on(15), 50).await.unwrap();
    let calls = || place.0.as_ref().unwrap().script_calls();
    let before = calls();
    for _ in 0..50 {
        assert!(app.limiter.check("p", billed_on(16).cost(1000)).await.is_err());
    }
    assert!(calls() - before < 60, "{}", calls() - before);
}

async fn a_new_billing_day_holds_for_a_caller_who_is_only_refused(place: &Place) {
    for settings in ["meter = true", "", "block_for = '1s'"] {
        for (old, new, days_left) in [(15, 25, 5), (1, 15, 26)] {
            let app = place.app(&one(&format!("limit = '100/month'; key = 'manual'; {settings}")));
            app.advance(19 * DAY).await;
            assert_eq!(drain(&app, billed_on(old)).await, 100);
            assert_eq!(drain(&app, billed_on(new)).await, 0);
            for (seconds, left) in [(days_left * DAY - 1, 0), (1, 100)] {
                app.advance(seconds).await;
                assert_eq!(app.remaining("p", billed_on(new)).await, left, "{settings} {new}");
            }
        }
    }
}

async fn a_charge_is_forgotten_only_by_a_reset_in_its_own_period(place: &Place) {
    // How many resets come before the charge, after it in its own period, and in the next.
    for resets in (0..12).map(|n| [n % 2, n / 2 % 2, n / 4]) {
        let app = place.app(&in_zone("", "day"));
        let reset_and_spend = async |times, cost| {
            for _ in 0..times {
                app.limiter.check("p", "acme").await.unwrap();
                app.limiter.reset("p", "acme").await.unwrap();
                app.advance(1).await;
            }
            app.limiter.check("p", Caller::from("acme").cost(cost)).await.unwrap()
        };
        app.advance(DAY - 60).await;
        let permit = reset_and_spend(resets[0], 40).await;
        drop(reset_and_spend(resets[1], 50).await);
        app.advance(120).await;
        drop(reset_and_spend(resets[2], 7).await);
        permit.settle(0);
        assert_eq!(totals_of(&app, "acme".into()).await, [7, 50], "{resets:?}");
    }
}

/// As after an outage. The day that is open at the change ends at midnight in UTC.
#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn spending_that_is_sent_late_goes_to_its_own_day() {
    let server = Redis::start();
    for (zone, meter, spent, sent, expected) in [
        ("America/New_York", true, 23, 25, [0, 9]),
        ("America/New_York", true, 28, 30, [8, 1]),
        ("America/New_York", false, 24, 25, [8, 0]),
        ("America/New_York", false, 12, 25, [0, 0]),
        ("America/New_York", true, 1, 60, [0, 0]),
        ("Europe/Berlin", true, 23, 25, [0, 9]),
        ("Europe/Berlin", true, 24, 25, [8, 1]),
    ] {
        for subject in crate::both(&server) {
            let name = format!("{zone}-{spent}").replace('/', "-");
            let [before, after] = [None, zone.parse().ok()].map(|zone| {
                let policy = subject.open(&name, Algorithm::FixedWindow, |rule| {
                    (rule.keeps_previous, rule.timezone) = (meter, zone)
                });
                Charge::new(policy, subject.counters().hash(&[]), "9/day".parse().unwrap(), 1)
            });
            subject.admit_all(&[before]).await;
            subject.advance(sent * HOUR);
            let age = Micros::from_seconds((sent - spent) * HOUR);
            let late = Adjust::Spend { amount: 8, age, refill_delay: Micros::ZERO };
            subject.counters().adjust(&after, late).await.unwrap();
            let standing = subject.counters().peek(&after).await.unwrap().standing.unwrap();
            assert_eq!([standing.used, standing.previous], expected, "{name}");
        }
    }
}
