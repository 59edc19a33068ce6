//! Where periods end, beside what the time zone library says of each moment.

use std::time::{Duration, SystemTime};

use jiff::civil::Weekday;
use jiff::{Timestamp, ZonedDateTime};
use proptest::prelude::*;
use tower_quota::store::Micros;
use tower_quota::{Caller, Clock, Limiter, ManualClock};
use tower_quota_tests::api::{Api, get, now, one, policies};
use tower_quota_tests::seeded;

/// Among them, clocks that change at midnight or by half an hour.
const ZONES: [&str; 9] = [
    "UTC",
    "Europe/Berlin",
    "America/New_York",
    "America/Santiago",
    "America/Havana",
    "Asia/Kathmandu",
    "Australia/Lord_Howe",
    "Pacific/Kiritimati",
    "Africa/Cairo",
];

fn begins_a_period(time: &ZonedDateTime, period: &str, billing_day: i8) -> bool {
    *time == time.start_of_day().unwrap()
        && match period {
            "day" => true,
            "week" => time.weekday() == Weekday::Monday,
            _ => time.day() == billing_day.min(time.days_in_month()),
        }
}

proptest! {
    #![proptest_config(seeded(1500))]

    #[test]
    fn a_quota_is_renewed_at_the_next_local_midnight_that_begins_a_period(
        zone in prop::sample::select(&ZONES[..]),
        period in prop::sample::select(&["day", "week", "month"][..]),
        billing_day in prop_oneof![1..=31u8, 28..=31u8],
        second in 1_600_000_000..2_200_000_000i64,
    ) {
        let start = Timestamp::from_second(second).unwrap().in_tz(zone).unwrap();
        let clock = ManualClock::at(start.timestamp().try_into().unwrap());
        let file = one(&format!("limit = '1/{period}'; key = 'manual'; meter = true; timezone = '{zone}'"));
        let limiter = Limiter::builder(policies(&file)).clock(clock.clone()).build();
        let caller = Caller::from("acme").billing_day(billing_day);

        let mut at = start;
        for previous in [0, 1, 1] {
            let days = std::iter::successors(Some(at.date()), |day| day.tomorrow().ok());
            let mut midnights = days.map(|day| day.in_tz(zone).unwrap());
            let end = midnights.find(|time| *time > at && begins_a_period(time, period, billing_day as i8)).unwrap();
            let left = Duration::try_from(at.duration_until(&end)).unwrap();

            let standing = now(limiter.check("p", caller.clone())).unwrap().standing().unwrap();
            prop_assert_eq!((standing.reset, standing.previous), (left, previous));
            prop_assert_eq!(now(limiter.usage("p", "acme")).unwrap().period.unwrap().end, SystemTime::try_from(end.timestamp()).unwrap());
            clock.advance(left - Duration::from_micros(1));
            prop_assert!(now(limiter.check("p", caller.clone())).is_err());
            clock.advance(Duration::from_micros(1));
            at = end;
        }
    }
}

#[test]
fn naming_utc_as_the_time_zone_moves_no_window() {
    for period in ["3d", "10d", "2w"] {
        let [plain, zoned] = ["", "timezone = 'UTC'"].map(|zone| {
            let api = Api::new(&one(&format!(
                "limit = '1/{period}'; algorithm = 'fixed-window'; {zone}"
            )));
            api.send(&get("/")).field("ratelimit")
        });
        assert_eq!(plain, zoned, "{period}");
    }
}

#[test]
fn a_step_back_of_the_wall_clock_across_the_end_of_a_month_grants_no_second_quota() {
    for day in [None, Some(1)] {
        let api = Api::new(&one("limit = '2/month'; key = 'manual'"));
        let caller = day.map_or(Caller::from("acme"), |day| Caller::from("acme").billing_day(day));
        let check = || now(api.layer.limiter().check("p", caller.clone())).unwrap().standing();
        check();
        api.advance(31.0 * 86_400.0);
        let mut stepped = api.clock.now();
        stepped.utc = stepped.utc - Micros::from_seconds(60);
        api.clock.set(stepped);
        assert_eq!(check().unwrap().reset.as_secs(), 28 * 86_400 + 60);
    }
}

#[test]
fn a_small_step_of_the_wall_clock_loses_no_refund() {
    let api = Api::new(&one("limit = '9/month'; key = 'manual'"));
    let check =
        || now(api.layer.limiter().check("p", Caller::from("acme").billing_day(15))).unwrap();
    let refunded = check();
    let mut stepped = api.clock.now();
    stepped.utc = stepped.utc + Micros::SECOND;
    api.clock.set(stepped);
    check();
    refunded.settle(0);
    assert_eq!(check().standing().unwrap().used, 2);
}

#[test]
fn a_refund_finds_the_last_period_although_the_wall_clock_has_stepped_across_its_end() {
    let api = Api::new(&one("limit = '9/day'; key = 'manual'; meter = true"));
    let check = || now(api.layer.limiter().check("p", "acme")).unwrap();
    api.advance(86_399.0);
    let refunded = check();
    let mut stepped = api.clock.now();
    stepped.utc = stepped.utc + Micros::from_seconds(5);
    api.clock.set(stepped);
    api.advance(2.0);
    check();
    refunded.settle(0);
    let standing = check().standing().unwrap();
    assert_eq!((standing.used, standing.previous), (2, 0));
}

#[test]
fn a_refund_finds_a_period_that_began_before_the_wall_clock_said_so() {
    let api = Api::new(&one("limit = '9/day'; key = 'manual'; meter = true"));
    let check = || now(api.layer.limiter().check("p", "acme")).unwrap();
    check();
    api.advance(86_400.0);
    let mut stepped = api.clock.now();
    stepped.utc = stepped.utc - Micros::from_seconds(5);
    api.clock.set(stepped);
    check().settle(0);
    let standing = check().standing().unwrap();
    assert_eq!((standing.used, standing.previous), (1, 1));
}
