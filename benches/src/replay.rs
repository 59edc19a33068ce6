//! The speed and the memory of `tower-quota replay`.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Instant;

use crate::Error;
use crate::report::{Report, median};

const POLICIES: &str = "
    [[policy]]
    name = 'per-ip'
    limit = '60/min'
    [[policy]]
    name = 'search'
    limit = '5/min'
    algorithm = 'sliding-window'
    paths = '/search'";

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

pub(crate) fn speed_and_memory(report: &mut Report) -> Result<(), Error> {
    let build = Command::new(env!("CARGO"))
        .args(["build", "--quiet", "--release", "-p", "tower-quota-cli"])
        .status()?;
    if !build.success() {
        return Err("the command did not build".into());
    }
    let (program, folder) =
        (std::env::current_exe()?.with_file_name("tower-quota"), tempfile::tempdir()?);
    fs::write(folder.path().join("p.toml"), POLICIES)?;
    let replay = |log: &Path| {
        let mut command = Command::new(&program);
        command
            .args(["replay", "--json", "p.toml"])
            .arg(log)
            .current_dir(folder.path())
            .stdout(Stdio::piped());
        command
    };

    let mut rows = Vec::new();
    for (format, json) in [("Combined", false), ("Caddy JSON", true)] {
        let log = folder.path().join("access.log");
        write_log(File::create(&log)?, 1_000_000, json)?;
        let run = |_| {
            let (start, output) = (Instant::now(), replay(&log).output()?);
            let whole = String::from_utf8(output.stdout)?.contains("\"requests\": 1000000");
            if whole {
                Ok(start.elapsed().as_secs_f64())
            } else {
                Err(Error::from("lines were lost"))
            }
        };
        rows.push(format!(
            "1M lines, {format} | {:.2} s",
            median((0..5).map(run).collect::<Result<_, _>>()?)
        ));
    }
    for millions in [1, 10] {
        let mut process = replay(Path::new("-")).stdin(Stdio::piped()).spawn()?;
        write_log(process.stdin.as_ref().ok_or("no input")?, millions * 1_000_000, false)?;
        // Read while the input is still open, and so the process still there.
        let status = fs::read_to_string(format!("/proc/{}/status", process.id()))?;
        let peak: f64 = status
            .split("VmHWM:")
            .nth(1)
            .and_then(|rest| rest.split_whitespace().next())
            .ok_or("no VmHWM")?
            .parse()?;
        drop(process.stdin.take());
        process.wait_with_output()?;
        rows.push(format!("Peak resident memory, {millions}M lines | {:.0} MB", peak / 1000.0));
    }
    report.table("Replay of 10,000 callers under 2 policies, one thread | Result", &rows)
}
