//! The instructions of one request, counted by callgrind. Unlike times, they are the same in every run.
//!
//! The check is of our count as a ratio to the plain layer's, which a new compiler hardly moves.

use std::fs;
use std::process::{Command, ExitCode};

use axum::Router;
use axum::body::Body;
use http::Request;

use crate::Error;
use crate::contenders::{Contender, Feature, Setup, respond};
use crate::report::Report;

/// The variable that makes this program run one case, such as `2 3`: a setup and a contender.
pub(crate) const CASE: &str = "BENCH_CASE";
/// Each setup's recorded ratio and its name.
const RECORDED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/instructions.txt");
const TOLERANCE: f64 = 1.03;
const KEYS: u32 = 1000;
const REQUESTS: u32 = 4000;

const SETUPS: [(&str, Setup); 8] = [
    ("1 policy", Setup::ADMITTING),
    ("3 policies", Setup::THREE),
    ("By API key", Setup { by_api_key: true, ..Setup::ADMITTING }),
    ("Behind a proxy", Setup { feature: Feature::Proxy, ..Setup::ADMITTING }),
    ("A service behind a proxy", Setup::SERVICE),
    ("A refusal", Setup::REFUSING),
    ("With an `only` layer", Setup { policies: 2, feature: Feature::Only, ..Setup::ADMITTING }),
    ("With `count_statuses`", Setup { feature: Feature::CountStatuses, ..Setup::ADMITTING }),
];

/// For selecting, the store and the headers: how the names of our functions end, and of the plain layer's.
const STAGES: [&[&str]; 3] = [
    &["Matcher>::select", "plain::Policies::select"],
    &["Opened as tower_quota_core::store::Counters>::admit", "plain::Policies::store"],
    &["Permit::add_headers", "Refusal>::respond", "plain::Policies::headers"],
];

/// Instructions for one request.
struct Count {
    total: f64,
    stages: [f64; 3],
}

pub(crate) fn by_stage(report: &mut Report) -> Result<(), Error> {
    let (recorded, mut rows) = (fs::read_to_string(RECORDED)?, Vec::new());
    let (mut ratios, mut slower) = (String::new(), Vec::new());
    for (index, (name, _)) in SETUPS.iter().enumerate() {
        let bare = count(index, Contender::Bare)?.total;
        let (plain, ours) = (count(index, Contender::Plain)?, count(index, Contender::TowerQuota)?);
        let peer = count(index, Contender::TowerGovernor)?.total - bare;
        if ours.stages.contains(&0.0) || plain.stages.contains(&0.0) {
            return Err("a function in `STAGES` has been renamed or inlined".into());
        }
        let [ours_added, plain_added] = [ours.total - bare, plain.total - bare];
        let rest = |count: &Count| count.total - bare - count.stages.iter().sum::<f64>();
        let stages = ours.stages.into_iter().zip(plain.stages).chain([(rest(&ours), rest(&plain))]);
        let cells: Vec<_> = stages.map(|(ours, plain)| format!("{ours:.0} ({plain:.0})")).collect();
        let ratio = ours_added / plain_added;
        rows.push(format!(
            "{name} | {} | {ours_added:.0} ({plain_added:.0}) | {ratio:.2} | {peer:.0}",
            cells.join(" | ")
        ));
        ratios += &format!("{ratio:.3} {name}\n");
        let line = recorded.lines().find_map(|line| line.strip_suffix(name)?.trim().parse().ok());
        match line {
            Some::<f64>(before) if ratio <= before * TOLERANCE => {}
            Some(before) => slower.push(format!("{name}: {ratio:.3}, and {before:.3} is recorded")),
            None => slower.push(format!("{name}: no ratio is recorded")),
        }
    }
    report.table(
        "Instructions: ours (the plain layer's) | select | store | headers and body | the rest | all | ratio | tower_governor",
        &rows,
    )?;
    if report.writes() {
        return Ok(fs::write(RECORDED, ratios)?);
    }
    if !slower.is_empty() {
        let slower = slower.join("\n");
        return Err(format!("a request has become over 3% dearer. If it has to, record that with `--write`.\n{slower}").into());
    }
    Ok(())
}

fn count(setup: usize, contender: Contender) -> Result<Count, Error> {
    let profile = tempfile::NamedTempFile::new()?;
    let run = Command::new("valgrind")
        .args(["--tool=callgrind", "--compress-strings=no", "--collect-atstart=no"])
        .arg("--toggle-collect=benches::instructions::serve")
        .arg(format!("--callgrind-out-file={}", profile.path().display()))
        .arg(std::env::current_exe()?)
        .env(CASE, format!("{setup} {}", contender as usize))
        // Otherwise the allocator's own work changes by hundreds of instructions with the heap's history.
        .env("GLIBC_TUNABLES", "glibc.malloc.tcache_count=1000")
        .output()
        .map_err(|error| format!("cannot run valgrind: {error}"))?;
    if !run.status.success() {
        return Err(String::from_utf8_lossy(&run.stderr).into());
    }
    let (mut count, mut stage) = (Count { total: 0.0, stages: [0.0; 3] }, None);
    // Under a function's name, each line has a position and a cost: its own, or that of a call.
    for line in fs::read_to_string(profile.path())?.lines() {
        let cost = || line.rsplit(' ').next().and_then(|cost| cost.parse::<f64>().ok());
        let cost = cost().unwrap_or(0.0) / f64::from(REQUESTS);
        if let Some(name) = line.strip_prefix("fn=") {
            stage = STAGES.iter().position(|names| names.iter().any(|end| name.ends_with(end)));
        } else if line.starts_with("totals:") {
            count.total = cost;
        } else if let Some(stage) = stage
            && line.starts_with(|first: char| first.is_ascii_digit() || "+-*".contains(first))
        {
            count.stages[stage] += cost;
        }
    }
    Ok(count)
}

/// What runs under callgrind.
pub(crate) fn run_case(case: &str) -> ExitCode {
    let numbers: Vec<usize> = case.split(' ').filter_map(|number| number.parse().ok()).collect();
    let (setup, contender) = (SETUPS[numbers[0]].1, Contender::ALL[numbers[1]]);
    let mut router = contender.router(setup);
    // Two rounds, so that the store has every key and has swept them.
    for n in 0..2 * KEYS {
        respond(&mut router, setup.request(n % KEYS));
    }
    let mut refused = 0;
    for n in 0..REQUESTS {
        refused += u32::from(serve(&mut router, setup.request(n % KEYS)));
    }
    let refuses = setup.burst == 1 && contender != Contender::Bare;
    if refused != if refuses { REQUESTS } else { 0 } {
        eprintln!("{} has refused {refused} of {REQUESTS} requests", contender.name());
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}

/// Only what happens in here is counted. Returns whether the request was refused.
#[inline(never)]
fn serve(router: &mut Router, request: Request<Body>) -> bool {
    respond(router, request) == 429
}
