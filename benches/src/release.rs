//! Every algorithm and optional setting, through each interface, beside the last release.

use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::{env, fs};

use crate::Error;
use crate::report::{Report, median};
use crate::server::Server;

/// The commit of release 0.2.0.
const RELEASE: &str = "5f90d7c";
const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

const ROUNDS: usize = 31;

const IDENTITIES: &str = "identity = { api_key = 'header:x-api-key', page = 'query:page', tenant = 'extension', plan = 'extension' }";

/// Where a row is measured.
#[derive(Clone, Copy, PartialEq)]
enum Through {
    All,
    /// The setting concerns requests, which `check` never sees.
    Requests,
    Memory,
    Redis,
}

/// A policy's settings. Unless they have a limit, it is `1000/day`.
const POLICIES: &[(&str, Through)] = &[
    ("algorithm = 'token-bucket'", Through::All),
    ("algorithm = 'fixed-window'", Through::All),
    ("algorithm = 'sliding-window'", Through::All),
    ("algorithm = 'sliding-log'", Through::All),
    ("algorithm = 'leaky-bucket';limit = '1000/s'", Through::All),
    ("algorithm = 'concurrency';limit = 100", Through::All),
    ("algorithm = 'concurrency';limit = 100;max_wait = '1s'", Through::All),
    ("algorithm = 'adaptive';limit = 500", Through::Memory),
    ("limit = '1000/month'", Through::All),
    ("timezone = 'Europe/Berlin'", Through::All),
    ("burst = 2000", Through::All),
    ("block_for = '1h'", Through::All),
    ("mode = 'shadow'", Through::All),
    ("advertise = false", Through::All),
    ("ipv4_prefix = 30", Through::All),
    ("plans.pro = '2000/day'", Through::All),
    ("overrides.'10.0.0.1' = '2000/day'", Through::All),
    ("unit = 'tokens';cost = 5", Through::All),
    ("thresholds = 80;algorithm = 'fixed-window'", Through::All),
    ("meter = true", Through::All),
    ("meter = true;label = 'ip';thresholds = 80", Through::All),
    ("key = 'api_key'", Through::Requests),
    ("key = ['tenant', 'route', 'method'];paths = '/v1/orders/{id}'", Through::Requests),
    ("paths = '/v1/orders/{id}';methods = 'GET'", Through::Requests),
    ("when.page = true", Through::Requests),
    ("costs = { paths = '/v1/{*rest}', cost = 5 }", Through::Requests),
    ("count_statuses = 401", Through::Requests),
    (
        "algorithm = 'concurrency';limit = 100;max_wait = '1s';local = true;priorities = { methods = 'GET', priority = 'critical' }",
        Through::Requests,
    ),
    ("local = true", Through::Redis),
    ("on_failure = 'closed'", Through::Redis),
    ("key = 'global';limit = '1000000000/day';lease = true", Through::Redis),
];

pub(crate) fn beside_last(report: &mut Report) -> Result<(), Error> {
    let (server, mut rows) = (Server::start()?, Vec::new());
    let mut probes = [Probe::start(&build_released()?)?, Probe::start(&build(ROOT, "probe")?)?];
    for (row, &(settings, through)) in POLICIES.iter().enumerate() {
        let limit = if settings.contains("limit") { "" } else { "limit = '1000/day'" };
        let file =
            |store: &str| format!("{IDENTITIES};{store};[[policy]];name = 'p';{limit};{settings}");
        let in_memory =
            |interface| [0, 1].map(|_| format!("{interface} {}", file("store.file = false")));
        let in_redis = |probe| {
            let store =
                format!("url = '{}', prefix = 'p{probe}-{row}', timeout = '5s'", server.url);
            format!("layer {}", file(&format!("store.redis = {{ {store} }}")))
        };
        let cells = [
            (through != Through::Redis, in_memory("layer")),
            (through == Through::All, in_memory("check")),
            (through != Through::Memory, [0, 1].map(in_redis)),
        ];
        let mut line = format!("`{}`", settings.replace(';', ", "));
        for (is_measured, cases) in cells {
            line += " | ";
            line += &if is_measured { compare(&mut probes, &cases)? } else { "-".into() };
        }
        rows.push(line);
    }
    report.table(
        "ns a request (and as a share of 0.2.0's) | layer | `check` | layer with Redis",
        &rows,
    )
}

/// The two take turns, also at going first. The first round only fills the store.
fn compare(probes: &mut [Probe; 2], cases: &[String; 2]) -> Result<String, Error> {
    let (mut times, mut ratios) = (Vec::new(), Vec::new());
    for round in 0..=ROUNDS {
        let mut both = [0.0; 2];
        for probe in [round % 2, 1 - round % 2] {
            both[probe] = probes[probe].round(&cases[probe])?;
        }
        let [released, ours] = both;
        if round > 0 {
            times.push(ours);
            ratios.push(ours / released);
        }
    }
    Ok(format!("{:.0} ({:.2})", median(times), median(ratios)))
}

fn build_released() -> Result<PathBuf, Error> {
    let folder = format!("{ROOT}/target/release-{RELEASE}");
    if !Path::new(&folder).exists() {
        let archive = format!("{folder}.tar");
        run(Command::new("git").args(["-C", ROOT, "archive", "-o", &archive, RELEASE]))?;
        fs::create_dir_all(format!("{folder}/benches/src/bin"))?;
        run(Command::new("tar").args(["-xf", &archive, "-C", &folder]))?;
    }
    let (copy, source) =
        (format!("{folder}/benches/src/bin/released-probe.rs"), include_str!("bin/probe.rs"));
    // Writing the same text would make cargo build it again.
    if fs::read_to_string(&copy).ok().as_deref() != Some(source) {
        fs::write(copy, source)?;
    }
    build(&folder, "released-probe")
}

/// Builds a program of the workspace in `folder`, and puts it beside this one.
fn build(folder: &str, name: &str) -> Result<PathBuf, Error> {
    let program = env::current_exe()?.with_file_name(name);
    let target = program.ancestors().nth(2).ok_or("this program is not in a target folder")?;
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["build", "--quiet", "--release", "-p", "benches", "--bin", name, "--target-dir"]);
    run(cargo.arg(target).current_dir(folder))?;
    Ok(program)
}

fn run(command: &mut Command) -> Result<(), Error> {
    if command.status()?.success() { Ok(()) } else { Err(format!("{command:?} failed").into()) }
}

/// A running `probe`, which ends when its input does.
struct Probe {
    process: Child,
    output: BufReader<ChildStdout>,
}

impl Probe {
    fn start(program: &Path) -> Result<Self, Error> {
        let mut process =
            Command::new(program).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let output = BufReader::new(process.stdout.take().ok_or("no output")?);
        Ok(Self { process, output })
    }

    fn round(&mut self, case: &str) -> Result<f64, Error> {
        writeln!(self.process.stdin.as_mut().ok_or("no input")?, "{case}")?;
        let mut line = String::new();
        self.output.read_line(&mut line)?;
        line.trim().parse().map_err(|_| format!("the probe failed on: {case}").into())
    }
}

impl Drop for Probe {
    fn drop(&mut self) {
        let _ = self.process.wait();
    }
}
