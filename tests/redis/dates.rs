//! An open window never moves, and a caller's periods follow each other, whatever happens to the dates.

use std::ops::{Range, RangeInclusive};
use std::sync::mpsc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use tower_quota::{Caller, Clock, Day, TimeZone, Usage};
use tower_quota_core::{Adjust, Algorithm, Charge, Micros};
use tower_quota_tests::api::{one, policies};
use tower_quota_tests::redis::Redis;

use crate::place::{App, Place, billed_on, in_every_store};

in_every_store! {
    a_new_billing_day_applies_from_the_next_period_which_is_never_a_sliver
    a_reset_applies_a_new_billing_day_now_and_starts_no_period
    periods_follow_each_other_and_hold_their_days_through_any_change
    a_new_billing_day_loses_no_refund
    a_refund_stays_out_of_a_short_period_that_follows_its_own
    a_month_keeps_its_spending_when_meter_the_zone_or_the_algorithm_changes
    refusals_are_counted_in_the_callers_own_period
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

async fn totals_of(app: &App, caller: Caller) -> [u64; 2] {
    totals(&app.limiter.usage("p", caller).await.unwrap())
}

/// The days of January 2026 and on, counted from 0, on which the caller's period begins and ends.
async fn period(app: &App, caller: Caller) -> [u64; 2] {
    let period = app.limiter.usage("p", caller).await.unwrap().period.unwrap();
    [period.start, period.end]
        .map(|time| time.duration_since(UNIX_EPOCH).unwrap().as_secs() / DAY - 20_454)
}

async fn a_new_billing_day_applies_from_the_next_period_which_is_never_a_sliver(place: &Place) {
    // The next month ends on 15 February, 25 February, 2 March or 1 March.
    for (settings, (day, end)) in ["", "meter = true", "block_for = '1s'"]
        .into_iter()
        .flat_map(|settings| [(15, 45), (25, 55), (2, 60), (0, 59)].map(|case| (settings, case)))
    {
        let app = place.app(&one(&format!("limit = '2/month'; key = 'manual'; {settings}")));
        let check = async |day| app.limiter.check("p", billed_on(day).cost(2)).await;
        app.advance(4 * DAY).await;
        check(1).await.unwrap();
        assert_eq!(check(day).await.unwrap_err().retry_after().unwrap().as_secs(), 27 * DAY);
        app.advance(27 * DAY + HOUR).await;
        // The key that has run out is still there, although others have come and the store has been swept.
        for other in 0..100 {
            app.limiter.check("p", other.to_string()).await.unwrap();
        }
        let standing = check(day).await.unwrap().standing().unwrap();
        assert_eq!(standing.reset.as_secs(), (end - 31) * DAY - HOUR, "{settings} {day}");
        if settings.starts_with("meter") {
            assert_eq!(
                (period(&app, "acme".into()).await, totals_of(&app, "acme".into()).await),
                ([31, end], [2, 2])
            );
        }
    }
}

async fn a_reset_applies_a_new_billing_day_now_and_starts_no_period(place: &Place) {
    // Support names the day, or the app has given it, or the app gives it afterwards.
    for (earlier, named) in [(1, 15), (15, 0), (1, 0)] {
        let app = place.app(&in_zone("", "month"));
        app.advance(19 * DAY).await;
        for day in [1, earlier] {
            app.limiter.check("p", billed_on(day).cost(20)).await.unwrap();
        }
        assert_eq!(period(&app, "acme".into()).await, [0, 31]);
        app.limiter.reset("p", billed_on(named)).await.unwrap();
        assert_eq!(
            period(&app, "acme".into()).await,
            [0, if earlier.max(named) == 15 { 45 } else { 31 }]
        );
        let standing = app.limiter.check("p", billed_on(15)).await.unwrap().standing().unwrap();
        assert_eq!((standing.remaining, standing.reset.as_secs()), (99, 26 * DAY));
        assert_eq!(
            (period(&app, "acme".into()).await, totals_of(&app, "acme".into()).await),
            ([0, 45], [41, 0])
        );
        app.advance(26 * DAY).await;
        assert_eq!(
            (period(&app, "acme".into()).await, totals_of(&app, "acme".into()).await),
            ([45, 73], [0, 41])
        );
    }
}

async fn periods_follow_each_other_and_hold_their_days_through_any_change(place: &Place) {
    for seed in 0..if place.folder.is_some() { 6 } else { 30 } {
        let mut random = fastrand::Rng::with_seed(seed);
        let (period, days) =
            [("day", 1), ("week", 7), ("month", 30), ("month", 30), ("90d", 90)][seed as usize % 5];
        let file = |zone| {
            in_zone(zone, period).replace("thresholds", "plans.other = '100/3d'\nthresholds")
        };
        let (sender, events) = mpsc::channel();
        let app = place.app_with(&file(""), |builder| {
            builder.on_event(move |event| drop(sender.send(event.id)))
        });
        let now = || UNIX_EPOCH + Duration::from(app.clock.now().utc);
        let (mut zone, mut day, mut plan) = (TimeZone::utc().clone(), 0, "");
        let (mut served, mut fired) = (Vec::<Day>::new(), Vec::new());
        let mut open: Option<(Range<SystemTime>, RangeInclusive<Day>)> = None;
        let mut is_steady = true;
        for step in 0..40 {
            app.limiter.flush().await.unwrap();
            let usage = app.limiter.usage("p", Caller::from("acme")).await.unwrap();
            let [this, before] =
                [usage.period.clone().unwrap(), usage.previous_period.clone().unwrap()];
            let dates = [usage.days.clone().unwrap(), usage.previous_days.clone().unwrap()];
            let context =
                format!("seed {seed}, step {step}: {dates:?} {before:?} {this:?} at {:?}", now());
            let spent = |days: &RangeInclusive<Day>| {
                served.iter().filter(|day| days.contains(day)).count() as u64
            };
            assert_eq!(dates.each_ref().map(spent), totals(&usage), "{context}");
            assert!(this.contains(&now()) && before.end == this.start, "{context}");
            assert_eq!(dates[1].end().0 + 1, dates[0].start().0, "{context}");
            // A period with usage keeps its start, and its end too but for a reset or a change of plan.
            match open.take() {
                Some((open, days)) if open.contains(&now()) => {
                    assert_eq!(
                        (this.start, dates[0].start()),
                        (open.start, days.start()),
                        "{context}"
                    );
                    assert!(!is_steady || this == open, "{context}");
                }
                Some((open, days)) if is_steady && before.start < open.end => {
                    assert_eq!((&before, &dates[1]), (&open, &days), "{context}");
                }
                _ => {}
            }
            if totals(&usage) != [0, 0] {
                let all = app.limiter.all_usage("p").await.unwrap();
                assert_eq!(
                    all.iter().map(totals).collect::<Vec<_>>(),
                    [totals(&usage)],
                    "{context}"
                );
            }
            open = Some((this.clone(), dates[0].clone()))
                .filter(|_| usage.standing.as_ref().is_some_and(|it| it.remaining < 100));
            for id in events.try_iter() {
                assert!(!fired.contains(&id), "{context}");
                fired.push(id);
            }

            // Half of the steps end within a day of the period's end, where a change of dates matters.
            let left = this.end.duration_since(now()).unwrap().as_secs();
            let near_the_end = (left + DAY).saturating_sub(random.u64(..2 * DAY));
            let any = random.u64(..2 * days * DAY) >> random.u8(..4);
            app.advance(1 + if random.bool() { near_the_end } else { any }).await;
            is_steady = seed < 15;
            match random.u8(..8) {
                0 | 1 => {
                    let name = random.choice(ZONES).unwrap();
                    app.reload(&file(name));
                    zone = name.parse().unwrap_or_else(|_| TimeZone::utc().clone());
                }
                2 => day = random.choice([0, 1, 2, 15, 28, 31]).unwrap(),
                3 if !is_steady => plan = random.choice(["", "other"]).unwrap(),
                4 if !is_steady => app.limiter.reset("p", "acme").await.unwrap(),
                _ => {}
            }
            if random.u8(..4) > 0 {
                app.limiter.check("p", billed_on(day).plan(plan)).await.unwrap();
                served.push(zone.day(app.clock.now().utc));
            }
        }
    }
}

async fn a_month_keeps_its_spending_when_meter_the_zone_or_the_algorithm_changes(place: &Place) {
    let file = |settings| {
        one(&format!("limit = '100/day'; key = 'manual'; plans.pro = '5M/month'; {settings}"))
    };
    let (app, pro) = (place.app(&file("")), |name| Caller::from(name).plan("pro"));
    app.limiter.check("p", pro("idle").cost(4000)).await.unwrap();
    let changes = [
        "",
        "meter = true",
        "algorithm = 'sliding-log'; meter = true",
        "timezone = 'Asia/Tokyo'",
        "algorithm = 'leaky-bucket'",
        "",
        "algorithm = 'sliding-window'",
    ];
    for (settings, times) in changes.into_iter().zip(1..) {
        let in_flight = app.limiter.check("p", pro("busy").cost(900)).await.unwrap();
        app.reload(&file(settings));
        app.advance(DAY).await;
        app.limiter.check("p", pro("busy").cost(7)).await.unwrap();
        in_flight.settle(3);
        assert_eq!(app.remaining("p", pro("busy")).await, 5_000_000 - 10 * times, "{settings}");
        assert_eq!(app.remaining("p", pro("idle")).await, 4_996_000, "{settings}");
    }
    app.limiter.reset("p", pro("idle")).await.unwrap();
    app.reload(&file(""));
    assert_eq!(app.remaining("p", pro("idle")).await, 5_000_000);
}

async fn refusals_are_counted_in_the_callers_own_period(place: &Place) {
    for settings in ["meter = true", "label = 'manual'"] {
        let app = place.app(&one(&format!("limit = '1/month'; key = 'manual'; {settings}")));
        app.advance(19 * DAY).await;
        for day in [15, 15, 25] {
            drop(app.limiter.check("p", billed_on(day)).await);
        }
        for (days, refusals) in [(25, 2), (1, 0)] {
            app.advance(days * DAY).await;
            assert_eq!(app.limiter.usage("p", "acme").await.unwrap().refusals, Some(refusals));
        }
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

/// As after an outage. The day that is open at the change ends at midnight in UTC.
#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn spending_that_is_sent_late_goes_to_its_own_day() {
    let server = Redis::start();
    for (zone, meter, spent, sent, expected) in [
        ("America/New_York", true, 12, 25, [0, 9]),
        ("America/New_York", true, 26, 28, [8, 1]),
        ("America/New_York", false, 24, 25, [8, 0]),
        ("America/New_York", false, 12, 25, [0, 0]),
        ("America/New_York", true, 1, 60, [0, 0]),
        ("Europe/Berlin", true, 22, 25, [0, 9]),
        ("Europe/Berlin", true, 24, 25, [8, 1]),
    ] {
        for subject in crate::both(&server) {
            let name = format!("{zone}-{spent}-{meter}").replace('/', "-");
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
