//! Heap, pauses and floods of new keys.

use std::time::{Duration, Instant};

use axum::Router;
use axum::routing::get;
use tokio::runtime::Runtime;
use tower_quota::{Limiter, ManualClock, RateLimitLayer};

use crate::contenders::{Contender, Setup, respond, tower_quota};
use crate::report::{Report, median};
use crate::{Error, allocator};

const MILLION: u32 = 1_000_000;

/// Gives `each` the status and the time of every request.
fn timed(
    router: &mut Router,
    setup: Setup,
    keys: impl Iterator<Item = u32>,
    mut each: impl FnMut(u16, Duration),
) {
    for key in keys {
        let (request, start) = (setup.request(key), Instant::now());
        let status = respond(router, request);
        each(status.as_u16(), start.elapsed());
    }
}

/// The longest request of the best of three runs. The scheduler's pauses differ from run to run;
/// a pause that is the limiter's own work is in all three.
fn longest(mut run: impl FnMut() -> Duration) -> String {
    format!("{:.2} ms", (0..3).map(|_| run()).min().unwrap_or_default().as_secs_f64() * 1e3)
}

fn slowest(router: &mut Router, setup: Setup, keys: impl Iterator<Item = u32>) -> Duration {
    let mut slowest = Duration::ZERO;
    timed(router, setup, keys, |_, time| slowest = slowest.max(time));
    slowest
}

pub(crate) fn heap(report: &mut Report) -> Result<(), Error> {
    let runtime = Runtime::new()?;
    let _inside = runtime.enter();
    let row = |label: &str, measure: &dyn Fn(Contender) -> String| {
        format!(
            "{label} | {}",
            Contender::ALL[3..]
                .iter()
                .map(|&contender| measure(contender))
                .collect::<Vec<_>>()
                .join(" | ")
        )
    };
    let per_key = |contender: Contender, by_api_key| {
        let (setup, before) = (Setup { by_api_key, ..Setup::ADMITTING }, allocator::bytes());
        let mut router = contender.router(setup);
        slowest(&mut router, setup, 0..MILLION);
        format!("{:.0} B", (allocator::bytes() - before) as f64 / f64::from(MILLION))
    };
    let setup = Setup::ADMITTING;
    let ours = |label: &str, settings: &str| {
        let before = allocator::bytes();
        let mut router = tower_quota(&format!("[[policy]]\nname = 'p'\n{settings}"));
        slowest(&mut router, setup, 0..MILLION);
        format!(
            "{label} | {:.0} B | - | -",
            (allocator::bytes() - before) as f64 / f64::from(MILLION)
        )
    };
    let rows = [
        row("Heap per address", &|contender| per_key(contender, false)),
        row("Heap per 40-byte API key", &|contender| per_key(contender, true)),
        ours("Heap per address, with `block_for`", "limit = '10/day'\nblock_for = '1h'"),
        ours(
            "Heap per address, in a sliding log with one entry",
            "limit = '10/day'\nalgorithm = 'sliding-log'",
        ),
        ours(
            "Heap per address, with `meter` and its ledger in memory",
            "limit = '10/day'\nmeter = true",
        ),
        row("Longest request while growing", &|contender| {
            longest(|| slowest(&mut contender.router(setup), setup, 0..MILLION))
        }),
    ];
    report.table("At 1M keys | tower-quota | tower_governor | axum-governor", &rows)
}

fn on_manual_clock(setup: Setup) -> Result<(Router, ManualClock), Error> {
    let clock = ManualClock::new();
    let layer = RateLimitLayer::from(
        Limiter::builder(setup.policy_file().parse()?).clock(clock.clone()).build(),
    );
    Ok((Router::new().route("/", get(async || "hello")).layer(layer).with_state(()), clock))
}

pub(crate) fn flood(report: &mut Report) -> Result<(), Error> {
    let (setup, throttled) = (Setup { burst: 5, ..Setup::ADMITTING }, 20 * MILLION);
    let before = allocator::bytes();
    let megabytes = || (allocator::bytes() - before) as f64 / 1e6;
    let (mut router, clock) = on_manual_clock(setup)?;
    slowest(&mut router, setup, [throttled; 5].into_iter());

    let (mut refused, mut peak, mut full) = (0, 0f64, 0.0);
    for million in 0..10 {
        timed(&mut router, setup, million * MILLION..(million + 1) * MILLION, |status, _| {
            refused += u32::from(status == 429);
            peak = peak.max(megabytes());
        });
        if million == 0 {
            full = megabytes();
        }
    }
    let (after, still) = (megabytes(), respond(&mut router, setup.request(throttled)));
    clock.advance(Duration::from_secs(6 * 3600));
    slowest(&mut router, setup, [0; 400].into_iter());
    let returned = megabytes();

    let mut sweeps = Vec::new();
    let evicting = longest(|| {
        let Ok((mut router, clock)) = on_manual_clock(setup) else { return Duration::MAX };
        slowest(&mut router, setup, 0..MILLION);
        let evicting = slowest(&mut router, setup, MILLION..2 * MILLION);
        clock.advance(Duration::from_secs(6 * 3600));
        sweeps.push(slowest(&mut router, setup, [0; 400].into_iter()));
        evicting
    });
    let rows = [
        format!(
            "Heap at 1M keys, at its peak, and after 10M | {full:.0} MB, {peak:.0} MB, {after:.0} MB"
        ),
        format!("Newcomers refused | {refused}"),
        format!("The caller throttled before the flood gets | {}", still.as_u16()),
        format!("Heap 400 requests after the keys have refilled | {returned:.1} MB"),
        format!("Longest request while evicting | {evicting}"),
        format!(
            "Longest request while cleaning up | {}",
            longest(|| sweeps.pop().unwrap_or_default())
        ),
        format!(
            "A new key in the full store, against a known key | {:.2} times",
            new_against_known()
        ),
    ];
    report.table("10M addresses against the default `max_keys` | Result", &rows)
}

/// The ratio of the time added to a bare router, by mean, so that evictions count.
fn new_against_known() -> f64 {
    let setup = Setup::ADMITTING;
    let [mut bare, mut known, mut full] =
        [Contender::Bare, Contender::TowerQuota, Contender::TowerQuota]
            .map(|contender| contender.router(setup));
    slowest(&mut known, setup, 0..MILLION);
    slowest(&mut full, setup, 0..2 * MILLION);
    let total = |router: &mut Router, first: u32| {
        let mut total = Duration::ZERO;
        timed(router, setup, first..first + 100_000, |_, time| total += time);
        total.as_secs_f64()
    };
    let round = |first: u32| {
        let floor = total(&mut bare, first);
        (total(&mut full, 2 * MILLION + first) - floor) / (total(&mut known, first) - floor)
    };
    median((0..MILLION).step_by(100_000).map(round).collect())
}
