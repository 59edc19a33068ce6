//! Quotas that are given in milliseconds, as what is used, or for several windows at once.

use std::sync::Mutex;
use std::time::Duration;

use tokio::time::Instant;
use tower_quota_client::{Cost, Pacer, QuotaShape, Vendor};
use tower_quota_tests::api::get;

use crate::network::{Network, pacer, refuses_once, response};

/// 100 s before a quarter of an hour ends, and 40 s before a minute does.
const DATE: &str = "date: Tue, 14 Nov 2023 22:13:20 GMT";

/// How long a request waits after an answer with these headers.
async fn wait_after(pacer: &Pacer, fields: &str) -> f64 {
    let fields = format!("{fields}\n{DATE}");
    let network = Network::to_script(move |_, _| response(200, &fields, ""));
    let call = get("/").with(Cost::new("tokens", 50));
    network.send(pacer, &call).await;
    match network.send(pacer, &call).await.1 {
        Some(gave_up) => gave_up.reset.unwrap().as_secs_f64(),
        None => network.elapsed(),
    }
}

#[tokio::test(start_paused = true)]
async fn each_vendors_figures_give_the_right_wait() {
    for (fields, wait) in [
        ("x-rate-limit-requests-left: 0\nx-rate-limit-time-reset-ms: 15000", 15.0),
        ("x-rate-limit-requests-left: 1\nx-rate-limit-time-reset-ms: 15000", 0.0),
        ("x-ratelimit-limit: 200,900\nx-ratelimit-usage: 199,899", 0.0),
        ("x-ratelimit-limit: 200,900\nx-ratelimit-usage: 200,300", 100.0),
        ("x-ratelimit-limit: 200, 900\nx-ratelimit-usage: 7, 950", 6400.0),
        ("x-readratelimit-limit: 100,900\nx-readratelimit-usage: 100,100", 100.0),
        (
            "x-ratelimit-limit-project-tokens: 100\nx-ratelimit-remaining-project-tokens: 0\n\
             x-ratelimit-reset-project-tokens: 1m0s\nx-ratelimit-remaining-tokens: 9000",
            30.0,
        ),
        ("x-mbx-used-weight-1m: 20", 0.0),
        ("x-mbx-used-weight-1m: 6000", 40.0),
        // Not Strava's form, no limit, and no number.
        ("x-ratelimit-limit: 200\nx-ratelimit-usage: 200", 0.0),
        ("x-ratelimit-usage: 200,300", 0.0),
        ("x-ratelimit-limit: 200,x\nx-ratelimit-usage: -1,", 0.0),
    ] {
        let waited = wait_after(&pacer(), fields).await;
        assert!((waited - wait).abs() < 0.01, "{fields}: {waited}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_refusal_with_no_retry_after_is_waited_out_by_those_figures() {
    for (fields, wait) in [
        ("x-rate-limit-requests-left: 0\nx-rate-limit-time-reset-ms: 3000", 3.0),
        ("x-rate-limit-time-reset-ms: 3000", 3.0),
        (
            "x-ratelimit-limit: 600,30000\nx-ratelimit-usage: 692,29300\ndate: Tue, 14 Nov 2023 22:13:20 GMT",
            100.0,
        ),
    ] {
        let network = refuses_once(429, fields, "");
        network.send(&pacer(), &get("/")).await;
        let waited = network.times()[1];
        assert!((wait..wait * 1.1 + 0.11).contains(&waited), "{fields}: {waited}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_users_row_states_the_same_forms_and_corrects_a_built_in_one() {
    let [minute, hour] = [60, 3600].map(Duration::from_secs);
    let used = || QuotaShape::used("X-Used");
    for (shape, fields, wait) in [
        (used().limit("x-max").reset_millis("x-in"), "x-used: 9\nx-max: 9\nx-in: 2500", 2.5),
        (
            used().known_limit(9).window_millis("x-span").on_the_clock(),
            "x-used: 9\nx-span: 60000",
            40.0,
        ),
        (
            used().known_limit(9).window_seconds("x-span").on_the_clock(),
            "x-used: 9\nx-span: 15m",
            100.0,
        ),
        (
            used().limit("x-max").windows([minute, hour]).on_the_clock(),
            "x-used: 1,99\nx-max: 9,99",
            2800.0,
        ),
        (
            QuotaShape::new("x-left").reset("x-in").windows([minute, hour]),
            "x-left: 0,50\nx-in: 7,900",
            7.0,
        ),
        (used().known_limit(9).windows([Duration::ZERO]).on_the_clock(), "x-used: 1", 0.0),
        (
            QuotaShape::new("x-ratelimit-remaining").reset_millis("x-ratelimit-reset"),
            "x-ratelimit-remaining: 0\nx-ratelimit-reset: 5000",
            5.0,
        ),
        (
            QuotaShape::used("x-mbx-used-weight-1m")
                .known_limit(2400)
                .windows([minute])
                .on_the_clock()
                .unit("weight"),
            "x-mbx-used-weight-1m: 2400",
            40.0,
        ),
    ] {
        let pacer = Pacer::builder().vendor(Vendor::new("Acme", "its manual").quota(shape)).build();
        let waited = wait_after(&pacer, fields).await;
        assert!((waited - wait).abs() < 0.01, "{fields}: {waited}");
    }
}

/// A fixed window that starts at midnight. `fields` is given what is used and the milliseconds to go.
fn fixed_window(limit: u64, seconds: u64, price: u64, fields: fn(u64, u64) -> String) -> Network {
    let (start, state) = (Instant::now(), Mutex::new((0, 0)));
    Network::to_script(move |_, _| {
        let (now, length) = (start.elapsed().as_millis() as u64, seconds * 1000);
        let (window, used) = &mut *state.lock().unwrap();
        *used = price + if *window == now / length { *used } else { 0 };
        *window = now / length;
        let time = format!("00:{:02}:{:02}", now / 60_000, now / 1000 % 60);
        let fields = fields(*used, length - now % length);
        let fields = format!("{fields}\ndate: Tue, 14 Nov 2023 {time} GMT");
        response(if *used > limit { 429 } else { 200 }, &fields, "")
    })
    .with_latency(5, 60)
}

#[tokio::test(start_paused = true)]
async fn a_job_uses_each_vendors_quota_with_no_refusal() {
    let bigcommerce = |used: u64, rest| {
        format!(
            "x-rate-limit-requests-left: {}\nx-rate-limit-requests-quota: 150\n\
             x-rate-limit-time-reset-ms: {rest}\nx-rate-limit-time-window-ms: 30000",
            150_u64.saturating_sub(used)
        )
    };
    let strava = |used, _| format!("x-ratelimit-limit: 200,2000\nx-ratelimit-usage: {used},{used}");
    let binance = |used, _| format!("x-mbx-used-weight-1m: {used}");
    type Fields = fn(u64, u64) -> String;
    let vendors: [(u64, u64, u64, Fields); 3] =
        [(150, 30, 1, bigcommerce), (200, 900, 1, strava), (6000, 60, 25, binance)];
    for (limit, seconds, price, fields) in vendors {
        // A price that has to be learnt costs some of the quota.
        for (cost, percent) in [(Cost::new("weight", price), 99), (Cost::default(), 85)] {
            let network = fixed_window(limit, seconds, price, fields);
            network
                .load(&Pacer::builder().patient().seed(1).build(), 16, 3 * seconds - 1, |_| {
                    get("/").with(cost.clone())
                })
                .await;
            let (served, refused) = (network.count(200) as u64, network.count(429));
            assert!(
                refused == 0 && served * price * 100 >= 3 * limit * percent,
                "{limit}: {served} {refused}"
            );
        }
    }
}
