//! The command, run as a user would run it.

mod access_log;
mod apache;
mod callers;
mod checking;
mod comparing;
mod documents;
mod events;
mod exports;
mod formats;
mod forms;
mod forwarded;
mod help;
mod logs;
mod lookalikes;
mod needs;
mod remote;
mod replaying;
mod running;
mod samples;
mod settings;

use std::io::Write;
use std::process::{Command, Stdio};

use serde_json::Value;
use tempfile::TempDir;

const API: &str = include_str!("../../../../examples/policies/api.toml");
const SAAS: &str = include_str!("../../../../examples/policies/saas.toml");

/// A working directory with files in it.
struct Folder(TempDir);

struct Ran {
    code: i32,
    out: String,
    err: String,
}

impl Folder {
    /// With `policies` in `p.toml`.
    fn new(policies: &str) -> Self {
        Self(tempfile::tempdir().unwrap()).with("p.toml", policies)
    }

    fn with(self, name: &str, content: impl AsRef<[u8]>) -> Self {
        std::fs::write(self.0.path().join(name), content).unwrap();
        self
    }

    /// All that follows `--format ` is one argument.
    fn command(&self, line: &str) -> Command {
        let (line, format) = line
            .split_once(" --format ")
            .map_or((line, None), |(line, format)| (line, Some(format)));
        let mut command = Command::new(env!("CARGO_BIN_EXE_tower-quota"));
        command
            .args(line.split_whitespace())
            .args(format.iter().flat_map(|format| ["--format", format]))
            .current_dir(self.0.path())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        command
    }

    fn run(&self, line: &str) -> Ran {
        self.run_on(line, b"")
    }

    fn run_on(&self, line: &str, input: &[u8]) -> Ran {
        let mut process = self.command(line).spawn().unwrap();
        let _ = process.stdin.take().unwrap().write_all(input);
        let output = process.wait_with_output().unwrap();
        let [out, err] =
            [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        assert!(!err.contains("panicked"), "{err}");
        Ran { code: output.status.code().unwrap(), out, err }
    }

    /// The report of `replay p.toml --json` with these further arguments and this input, and
    /// apart from it how the lines were read.
    fn replay_and_formats(&self, arguments: &str, input: impl AsRef<[u8]>) -> (Value, Value) {
        let ran = self.run_on(&format!("replay p.toml --json {arguments}"), input.as_ref());
        let mut report: Value =
            serde_json::from_str(&ran.out).unwrap_or_else(|_| panic!("{}", ran.err));
        let formats = report["formats"].take();
        (report, formats)
    }

    fn replay(&self, arguments: &str, input: impl AsRef<[u8]>) -> Value {
        self.replay_and_formats(arguments, input).0
    }
}

/// One request of a generated log.
#[derive(Clone)]
struct Line {
    /// Since 2026-01-01T00:00:00Z, and within that day.
    second: u64,
    ip: String,
    request: &'static str,
    status: u16,
}

impl Line {
    fn at(second: u64, caller: u64) -> Self {
        Self { second, ip: format!("198.51.100.{caller}"), request: "GET /", status: 200 }
    }

    fn combined(&self) -> String {
        let Self { second, ip, request, status } = self;
        let time = format!("{:02}:{:02}:{:02}", second / 3600, second / 60 % 60, second % 60);
        format!(
            "{ip} - - [01/Jan/2026:{time} +0000] \"{request} HTTP/1.1\" {status} 512 \"-\" \"curl/8\"\n"
        )
    }

    fn caddy(&self, rest: &str) -> String {
        let ((method, uri), time) =
            (self.request.split_once(' ').unwrap(), 1_767_225_600 + self.second);
        let request = format!(
            r#"{{"remote_ip":"10.0.0.1","client_ip":"{}","method":"{method}","uri":"{uri}","headers":{{"X-Api-Key":["secret-{0}"]}}}}"#,
            self.ip
        );
        format!(
            "{{\"level\":\"info\",\"ts\":{time}.0,\"request\":{request},\"status\":{}{rest}}}\n",
            self.status
        )
    }
}

/// A seeded quarter of an hour, in order, in which a few of 120 callers are busy.
fn traffic(seed: u64) -> Vec<Line> {
    let mut random = fastrand::Rng::with_seed(seed);
    let line = |n: u64| Line {
        request: random
            .choice(["GET /", "GET /", "GET /search?q=a", "POST /orders", "GET /healthz"])
            .unwrap(),
        status: random.choice([200, 200, 401]).unwrap(),
        ..Line::at(n * 900 / 3000, (random.f64().powi(4) * 120.0) as u64)
    };
    (0..3000).map(line).collect()
}

fn combined(lines: &[Line]) -> String {
    lines.iter().map(Line::combined).collect()
}
