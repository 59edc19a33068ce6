//! The ledger under many callers: whether it has them all, and what writing and reading it cost.

use std::fs;
use std::time::{Duration, Instant};

use axum::Router;
use futures_util::{StreamExt, stream};
use tokio::runtime::Builder;
use tower::ServiceExt;

use crate::contenders::{Setup, tower_quota};
use crate::report::Report;
use crate::server::Server;
use crate::{Error, command};

const POLICY: &str = "[[policy]]\nname = 'p'\nlimit = '5M/month'\nmeter = true\nlabel = 'ip'";
/// After each caller's first request come this many from random callers, at [`RATE`] a second.
const STEADY: u32 = 100_000;
const RATE: u32 = 5000;

pub(crate) fn many_callers(report: &mut Report) -> Result<(), Error> {
    command::build()?;
    let mut rows = Vec::new();
    for has_redis in [true, false] {
        for callers in [100_000, 1_000_000] {
            rows.push(row(has_redis.then(Server::start).transpose()?.as_ref(), callers)?);
        }
    }
    report.table(
        "Store, callers | missing | stored for each | written for a request | exit | `export --daily` | `export`",
        &rows,
    )
}

fn row(redis: Option<&Server>, callers: u32) -> Result<String, Error> {
    let folder = tempfile::tempdir()?;
    let database = folder.path().join("quota.db");
    let store = match redis {
        Some(server) => format!("store.redis.url = '{}'", server.url),
        None => format!("store.file = '{}'", database.display()),
    };
    let policies = format!("{store}\n{POLICY}");
    fs::write(folder.path().join("policies.toml"), &policies)?;
    let (written, exit) = serve(&policies, callers)?;

    let (mut missing, mut exports) = (0, Vec::new());
    for dates in [&["--daily"][..], &[]] {
        let run =
            command::run(folder.path(), &[&["export", "policies.toml", "p"], dates].concat())?;
        let mut lines = run.output.lines().map(|line| line.split(',').collect::<Vec<_>>());
        let heading = lines.next().unwrap_or_default();
        let column = heading.iter().position(|name| *name == "used").ok_or("no `used` column")?;
        let (mut listed, mut used) = (0, 0);
        for cells in lines {
            (listed, used) = (listed + 1, used + cells[column].parse::<u32>()?);
        }
        if used != callers + 2 * STEADY {
            return Err(format!("{used} units were exported with {dates:?}").into());
        }
        missing = callers.saturating_sub(listed).max(missing);
        exports.push(format!("{:.1} s, {:.0} MB", run.seconds, run.megabytes));
    }
    let (name, bytes, written) = match redis {
        Some(server) => ("Redis", server.used_memory()?, "-".to_owned()),
        None => ("File", database.metadata()?.len(), format!("{written:.0} B")),
    };
    let (each, exports) = (bytes / u64::from(callers), exports.join(" | "));
    Ok(format!("{name}, {callers} | {missing} | {each} B | {written} | {exit:.1} s | {exports}"))
}

/// Returns the bytes written to disk for each request in the worse of the two phases, and the seconds
/// that an exit takes straight after a burst.
fn serve(policies: &str, callers: u32) -> Result<(f64, f64), Error> {
    let runtime = Builder::new_current_thread().enable_all().build()?;
    let router = runtime.block_on(async { tower_quota(policies) });
    let written = || command::figure("/proc/self/io", "write_bytes:").unwrap_or(f64::NAN);
    let mut random = fastrand::Rng::with_seed(1);
    let worst = runtime.block_on(async {
        let before = written();
        send(&router, 0..callers).await;
        tokio::time::sleep(Duration::from_secs(1)).await;
        let (first, mut ticks) = (written(), tokio::time::interval(Duration::from_millis(10)));
        for _ in 0..STEADY / (RATE / 100) {
            ticks.tick().await;
            send(&router, (0..RATE / 100).map(|_| random.u32(..callers))).await;
        }
        let steady = (written() - first) / f64::from(STEADY);
        send(&router, (0..STEADY).map(|_| random.u32(..callers))).await;
        steady.max((first - before) / f64::from(callers))
    });
    let start = Instant::now();
    drop((router, runtime));
    Ok((worst, start.elapsed().as_secs_f64()))
}

async fn send(router: &Router, callers: impl Iterator<Item = u32>) {
    let request =
        async |caller| drop(router.clone().oneshot(Setup::ADMITTING.request(caller)).await);
    stream::iter(callers).for_each_concurrent(64, request).await;
}
