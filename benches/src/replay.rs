//! The speed and the memory of `tower-quota replay`.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::net::Ipv4Addr;
use std::path::Path;

use crate::report::{Report, median};
use crate::{Error, command};

const POLICIES: &str = "
    [[policy]]
    name = 'per-ip'
    limit = '60/min'
    [[policy]]
    name = 'search'
    limit = '5/min'
    algorithm = 'sliding-window'
    paths = '/search'";
const DAILY: &str = "
    [[policy]]
    name = 'daily'
    limit = '1000/day'
    algorithm = 'fixed-window'";

/// 10,000 callers, a few of them busy, at 200 requests a second and up to 30 s out of order.
fn write_log(to: impl Write, lines: u64, json: bool) -> io::Result<()> {
    let (mut to, mut random) = (BufWriter::new(to), fastrand::Rng::with_seed(1));
    for line in 0..lines {
        let (second, caller) = (
            line / 200 + if random.u8(..10) == 0 { random.u64(..30) } else { 0 },
            (random.f64().powi(3) * 10_000.0) as u32,
        );
        let (ip, path) = (
            format!("198.18.{}.{}", caller / 256, caller % 256),
            random
                .choice(["/search?q=shoes", "/orders/12345", "/", "/static/app.js"])
                .unwrap_or("/"),
        );
        let agent = "Mozilla/5.0 (X11; Linux x86_64; rv:140.0) Gecko/20100101 Firefox/140.0";
        if json {
            let request = format!(
                r#"{{"client_ip":"{ip}","proto":"HTTP/2.0","method":"GET","host":"a.example","uri":"{path}","headers":{{"User-Agent":["{agent}"]}}}}"#
            );
            writeln!(
                to,
                r#"{{"level":"info","ts":{}.5,"request":{request},"duration":0.0012,"size":512,"status":200}}"#,
                1_767_225_600 + second
            )?;
        } else {
            let time = format!("{:02}:{:02}:{:02}", second / 3600, second / 60 % 60, second % 60);
            writeln!(
                to,
                r#"{ip} - - [01/Jan/2026:{time} +0000] "GET {path} HTTP/1.1" 200 512 "-" "{agent}""#
            )?;
        }
    }
    to.flush()
}

/// Each line from a new address, at 200 requests a second.
fn write_crowd(to: impl Write, lines: u64) -> io::Result<()> {
    let mut to = BufWriter::new(to);
    for line in 0..lines {
        let (ip, second) = (Ipv4Addr::from(0x0b00_0000 + line as u32), line / 200);
        let time = format!("{:02}:{:02}:{:02}", second / 3600, second / 60 % 60, second % 60);
        writeln!(
            to,
            r#"{ip} - - [01/Jan/2026:{time} +0000] "GET /search HTTP/1.1" 200 512 "-" "curl/8""#
        )?;
    }
    to.flush()
}

/// The seconds that a replay takes, and its peak resident memory in MB.
fn measure(folder: &Path, policies: &str, lines: u64) -> Result<[f64; 2], Error> {
    let run = command::run(folder, &["replay", "--json", policies, "access.log"])?;
    let is_whole = run.output.contains(&format!("\"requests\": {lines},"));
    if is_whole { Ok([run.seconds, run.megabytes]) } else { Err("lines were lost".into()) }
}

pub(crate) fn speed_and_memory(report: &mut Report) -> Result<(), Error> {
    command::build()?;
    let (folder, mut rows) = (tempfile::tempdir()?, Vec::new());
    fs::write(folder.path().join("two.toml"), POLICIES)?;
    fs::write(folder.path().join("three.toml"), format!("{POLICIES}{DAILY}"))?;
    type Writer = fn(File, u64) -> io::Result<()>;
    let kinds: [(_, Writer, _, _); 3] = [
        (
            "Combined, 10,000 callers, 2 policies",
            |file, lines| write_log(file, lines, false),
            "two.toml",
            1_000_000,
        ),
        (
            "Caddy's JSON, 10,000 callers, 2 policies",
            |file, lines| write_log(file, lines, true),
            "two.toml",
            1_000_000,
        ),
        ("Combined, a new caller on each line, 3 policies", write_crowd, "three.toml", 500_000),
    ];
    for (label, write, policies, usual) in kinds {
        for (lines, runs) in [(usual, 5), (10 * usual, 1)] {
            write(File::create(folder.path().join("access.log"))?, lines)?;
            let runs = (0..runs)
                .map(|_| measure(folder.path(), policies, lines))
                .collect::<Result<Vec<_>, _>>()?;
            let [seconds, memory] =
                [0, 1].map(|figure| median(runs.iter().map(|run| run[figure]).collect()));
            rows.push(format!(
                "{label} | {}M | {seconds:.1} s | {memory:.0} MB",
                lines as f64 / 1e6
            ));
        }
    }
    report.table("Log | lines | time | peak resident memory", &rows)
}
