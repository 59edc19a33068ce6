//! The time and the allocations that a layer adds to a request.

use std::sync::Barrier;
use std::thread;
use std::time::{Duration, Instant};

use axum::Router;
use axum::body::Body;
use http::Request;
use tokio::runtime::Runtime;
use tower_quota::RateLimitLayer;

use crate::contenders::{Contender, Feature, Setup, hello, respond, tower_quota};
use crate::report::{Report, median};
use crate::{Error, allocator};

const BATCH: u32 = 200;
/// Long enough for each contender to warm the caches that the one before it has used.
const BATCHES_A_ROUND: u32 = 250;

type MakeRequest<'a> = &'a (dyn Fn(u32) -> Request<Body> + Sync);

#[derive(Clone, Copy)]
pub(crate) struct Load {
    pub(crate) keys: u32,
    pub(crate) threads: u32,
    pub(crate) rounds: u32,
}

pub(crate) const USUAL: Load = Load { keys: 10_000, threads: 1, rounds: 31 };

/// Nanoseconds that each router takes more than the first, and how many requests each refused.
pub(crate) fn added(routers: &[Router], request: MakeRequest<'_>, load: Load) -> Vec<(f64, u32)> {
    let results = timed(routers, request, load);
    let more =
        |times: &[f64]| times.iter().zip(&results[0].0).map(|(own, first)| own - first).collect();
    results.iter().map(|(times, refused)| (median(more(times)), *refused)).collect()
}

/// Each router's nanoseconds for a request in each round, and how many requests it refused.
/// The routers take turns round by round, so that the machine's drift falls on all alike.
pub(crate) fn timed(
    routers: &[Router],
    request: MakeRequest<'_>,
    load: Load,
) -> Vec<(Vec<f64>, u32)> {
    for router in routers {
        let mut router = router.clone();
        (0..load.keys).for_each(|key| _ = respond(&mut router, request(key)));
    }
    let together = Barrier::new(load.threads as usize);
    let run = |thread: u32| {
        let mut results = vec![(Vec::new(), 0); routers.len()];
        for round in 0..load.rounds {
            for (router, (times, refused)) in routers.iter().zip(&mut results) {
                let (mut router, mut time) = (router.clone(), Duration::ZERO);
                together.wait();
                for batch in 0..BATCHES_A_ROUND {
                    let first = ((round * load.threads + thread) * BATCHES_A_ROUND + batch) * BATCH;
                    let requests: Vec<_> = (first..first + BATCH)
                        .map(|n| request((u64::from(n) * 7919 % u64::from(load.keys)) as u32))
                        .collect();
                    let start = Instant::now();
                    requests.into_iter().for_each(|request| {
                        *refused += u32::from(respond(&mut router, request) == 429)
                    });
                    time += start.elapsed();
                }
                times.push(time.as_nanos() as f64 / f64::from(BATCH * BATCHES_A_ROUND));
            }
        }
        results
    };
    thread::scope(|scope| {
        (1..load.threads).for_each(|thread| _ = scope.spawn(move || run(thread)));
        run(0)
    })
}

/// The added time of an empty layer, the plain one, ours and the two peers'.
fn compare(setup: Setup, load: Load) -> Result<Vec<f64>, Error> {
    let runtime = Runtime::new()?;
    let routers =
        runtime.block_on(async { Contender::ALL.map(|contender| contender.router(setup)) });
    let results = added(&routers, &|key| setup.request(key), load);
    let expected = if setup.burst == 1 { load.rounds * BATCHES_A_ROUND * BATCH } else { 0 };
    if results[2..].iter().any(|&(_, refused)| refused != expected) {
        return Err(format!("the limiters did not decide alike: {results:?}").into());
    }
    Ok(results[1..].iter().map(|&(time, _)| time).collect())
}

fn row(label: &str, times: &[f64]) -> String {
    let cells: Vec<_> = times.iter().map(|time| format!("{time:.0}")).collect();
    format!("{label} | {} | {:.2}", cells.join(" | "), times[3].min(times[4]) / times[2])
}

const COLUMNS: &str = "empty layer | plain layer | tower-quota | tower_governor | axum-governor | fastest peer / ours";

pub(crate) fn headline(report: &mut Report) -> Result<(), Error> {
    let (mut rows, mut groups) = (Vec::new(), Vec::new());
    for (label, policies) in [("1 policy", 1), ("3 policies", 3)] {
        let times = compare(Setup { policies, ..Setup::ADMITTING }, USUAL)?;
        rows.push(row(label, &times));
        groups.push((
            label,
            Contender::ALL[1..].iter().map(|contender| contender.name()).zip(times).collect(),
        ));
    }
    report.chart("Nanoseconds added to a request (10,000 addresses, headers on)", &groups)?;
    report.table(&format!("ns added | {COLUMNS}"), &rows)
}

pub(crate) fn setups(report: &mut Report) -> Result<(), Error> {
    let (one, three) = (Setup::ADMITTING, Setup::THREE);
    let (two_threads, million) = (Load { threads: 2, ..USUAL }, Load { keys: 1_000_000, ..USUAL });
    let mut rows = Vec::new();
    for (label, setup, load) in [
        ("A service behind a proxy", Setup::SERVICE, USUAL),
        ("The same, 2 threads", Setup::SERVICE, two_threads),
        ("1 policy, 2 threads", one, two_threads),
        ("3 policies, 2 threads", three, two_threads),
        ("1 policy, 1M addresses", one, million),
        ("3 policies, 1M addresses", three, million),
        ("One busy key", Setup { burst: 2_000_000, ..one }, Load { keys: 1, ..USUAL }),
        (
            "2 policies, one in an `only` layer",
            Setup { policies: 2, feature: Feature::Only, ..one },
            USUAL,
        ),
        ("Behind a proxy", Setup { feature: Feature::Proxy, ..one }, USUAL),
        ("`count_statuses`, all refunded", Setup { feature: Feature::CountStatuses, ..one }, USUAL),
    ] {
        rows.push(row(label, &compare(setup, load)?));
    }
    report.table(&format!("ns added | {COLUMNS}"), &rows)
}

pub(crate) fn refusals(report: &mut Report) -> Result<(), Error> {
    let mut rows = Vec::new();
    for (label, policies) in [("1 policy", 1), ("3 policies, which all refuse", 3)] {
        let router = |setup| Contender::TowerQuota.router(Setup { policies, ..setup });
        let routers = [
            Contender::Bare.router(Setup::ADMITTING),
            router(Setup::ADMITTING),
            router(Setup::REFUSING),
        ];
        let results = added(&routers, &|key| Setup::ADMITTING.request(key), USUAL);
        let [_, (admitted, 0), (refused, 1..)] = results[..] else {
            return Err(format!("the limiters decided wrongly: {results:?}").into());
        };
        rows.push(format!("{label} | {admitted:.0} | {refused:.0} | {:.2}", refused / admitted));
    }
    report.table("ns added | admitted | refused | ratio", &rows)
}

pub(crate) fn matrix(report: &mut Report) -> Result<(), Error> {
    let mut rows = Vec::new();
    for (outcome, burst) in [("admitted", Setup::ADMITTING.burst), ("refused", 1)] {
        for (key, by_api_key) in [("address", false), ("API key", true)] {
            let times = compare(
                Setup { policies: 1, by_api_key, burst, ..Setup::ADMITTING },
                Load { keys: 10_000, threads: 1, rounds: 9 },
            )?;
            rows.push(row(&format!("{outcome}, by {key}"), &times));
        }
    }
    report.table(&format!("ns added, 1 policy | {COLUMNS}"), &rows)
}

/// `matching` policies on `/v1/orders/7`, among `total`.
fn on_paths(matching: usize, total: usize) -> Router {
    let policy = |n: usize| {
        let path = match n {
            _ if n < matching => {
                ["/v1/orders/{id}", "/v1/{*rest}", "/{version}/orders/7"][n % 3].to_owned()
            }
            _ => format!("/v1/resource{n}/{{id}}"),
        };
        format!(
            "[[policy]]\nname = 'policy-{n}'\npaths = '{path}'\nlimit = '1/hour'\nburst = 1000000\n"
        )
    };
    tower_quota(&(0..total).map(policy).collect::<String>())
}

fn order(key: u32) -> Request<Body> {
    let mut request = Setup::ADMITTING.request(key);
    *request.uri_mut() = http::Uri::from_static("/v1/orders/7");
    request
}

pub(crate) fn many_policies(report: &mut Report) -> Result<(), Error> {
    let times = added(
        &[Contender::Bare.router(Setup::ADMITTING), on_paths(3, 3), on_paths(3, 200)],
        &order,
        USUAL,
    );
    let (few, many) = (times[1].0, times[2].0);
    report.table(
        "Policies with paths | 3 alone | 3 among 200 | ratio",
        &[format!("ns added | {few:.0} | {many:.0} | {:.2}", many / few)],
    )
}

pub(crate) fn allocations(report: &mut Report) -> Result<(), Error> {
    let runtime = Runtime::new()?;
    let _inside = runtime.enter();
    let count = |mut router: Router| {
        // One caller runs ahead of the other, as in any service that has been up for a while.
        [1, 1, 1, 0, 1, 0].into_iter().for_each(|key| _ = respond(&mut router, order(key)));
        let (request, before) = (order(0), allocator::calls());
        respond(&mut router, request);
        allocator::calls() - before
    };
    let floor = count(Contender::Nothing.router(Setup::ADMITTING));
    let mut rows = Vec::new();
    for policies in [1, 3] {
        let counts = Contender::ALL[3..].iter().map(|contender| {
            (count(contender.router(Setup { policies, ..Setup::ADMITTING })) - floor).to_string()
        });
        rows.push(format!("{policies} | {}", counts.collect::<Vec<_>>().join(" | ")));
    }
    for (matching, total) in [(3, 200), (8, 200), (30, 200), (200, 200)] {
        rows.push(format!(
            "{matching} of {total}, by path | {} | - | -",
            count(on_paths(matching, total)) - floor
        ));
    }
    report.table("Policies that apply | tower-quota | tower_governor | axum-governor", &rows)
}

/// Settings that most policies do without, each beside a policy that lacks it.
pub(crate) fn extras(report: &mut Report) -> Result<(), Error> {
    let settings = [
        "limit = '1000/day'",
        "limit = '1000/month'",
        "limit = '1000/month'\nmeter = true",
        "limit = '1000/month'\nmeter = true\nlabel = 'ip'\nthresholds = 80",
        "algorithm = 'concurrency'\nlimit = 100",
        "algorithm = 'adaptive'",
    ];
    let runtime = Runtime::new()?;
    let _inside = runtime.enter();
    let mut routers = vec![Contender::Bare.router(Setup::ADMITTING)];
    routers.extend(settings.map(|settings| {
        tower_quota(&format!("store.file = false\n[[policy]]\nname = 'p'\n{settings}"))
    }));
    let with_bans = RateLimitLayer::new(Setup::ADMITTING.policy_file().parse()?);
    for other in 0..100 {
        runtime.block_on(with_bans.limiter().ban("policy-0", format!("10.0.0.{other}"), None))?;
    }
    routers.push(hello().layer(with_bans).with_state(()));
    for ranges in [1, 10_000] {
        let layer = RateLimitLayer::new(Setup::ADMITTING.policy_file().parse()?);
        // They lie on both sides of the callers, and have gaps, so that they cannot be merged.
        for range in 0..ranges {
            let value =
                format!("ip={}.{}.{}.0/25", [100, 200][range % 2], range / 256, range % 256);
            runtime.block_on(layer.limiter().ban_everywhere(&value, None))?;
        }
        routers.push(hello().layer(layer).with_state(()));
    }
    let mut results = added(&routers, &|key| Setup::ADMITTING.request(key), USUAL);
    routers.truncate(1);
    for grants in [1, 100] {
        let layer = RateLimitLayer::new(Setup::ADMITTING.policy_file().parse()?);
        for _ in 0..grants {
            runtime.block_on(layer.limiter().grant("policy-0", "198.18.0.0", 2_000_000))?;
        }
        routers.push(hello().layer(layer).with_state(()));
    }
    results.extend(&added(&routers, &|_| Setup::ADMITTING.request(0), USUAL)[1..]);
    let names = settings.iter().map(|settings| format!("`{}`", settings.replace('\n', ", ")));
    let with_orders = [
        "while 100 other callers are banned",
        "while a range is banned everywhere",
        "while 10,000 ranges are",
        "for one caller with a grant",
        "for one caller with 100 grants",
    ];
    let names = names.chain(with_orders.map(|orders| format!("The first, {orders}")));
    let row = |(name, (time, _)): (String, &(f64, u32))| format!("{name} | {time:.0}");
    report.table("One policy | ns added", &names.zip(&results[1..]).map(row).collect::<Vec<_>>())
}
