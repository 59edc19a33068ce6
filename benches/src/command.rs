//! Running the `tower-quota` command, and measuring it.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use crate::Error;

pub(crate) struct Run {
    pub(crate) seconds: f64,
    /// Its peak resident memory.
    pub(crate) megabytes: f64,
    pub(crate) output: String,
}

pub(crate) fn build() -> Result<(), Error> {
    let mut cargo = Command::new(env!("CARGO"));
    // `cargo run` has set these, and a build script that reads one would have everything built again.
    for (name, _) in std::env::vars_os() {
        if name.to_str().is_some_and(|name| {
            name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_")
        }) {
            cargo.env_remove(name);
        }
    }
    let status = cargo.args(["build", "--quiet", "--release", "-p", "tower-quota-cli"]).status()?;
    if status.success() { Ok(()) } else { Err("the command did not build".into()) }
}

pub(crate) fn path() -> Result<PathBuf, Error> {
    Ok(std::env::current_exe()?.with_file_name("tower-quota"))
}

/// The path of another program, which its script under `scripts/` finds or installs.
pub(crate) fn installed(name: &str) -> Result<PathBuf, Error> {
    let script = format!("{}/../scripts/{name}-path", env!("CARGO_MANIFEST_DIR"));
    let found = Command::new(script).stderr(Stdio::inherit()).output()?;
    match found.status.success() {
        true => Ok(String::from_utf8(found.stdout)?.trim().into()),
        false => Err(format!("cannot find {name}").into()),
    }
}

pub(crate) fn run(folder: &Path, arguments: &[&str]) -> Result<Run, Error> {
    let (program, output) = (path()?, folder.join("output"));
    let (mut command, start) = (Command::new(program), Instant::now());
    let mut process =
        command.args(arguments).current_dir(folder).stdout(File::create(&output)?).spawn()?;
    let mut kilobytes = 0.0;
    while process.try_wait()?.is_none() {
        kilobytes =
            figure(&format!("/proc/{}/status", process.id()), "VmHWM:").unwrap_or(kilobytes);
        thread::sleep(Duration::from_millis(10));
    }
    let seconds = start.elapsed().as_secs_f64();
    Ok(Run { seconds, megabytes: kilobytes / 1000.0, output: fs::read_to_string(output)? })
}

/// The number after `name` in a file under `/proc`.
pub(crate) fn figure(file: &str, name: &str) -> Option<f64> {
    fs::read_to_string(file).ok()?.split_once(name)?.1.split_whitespace().next()?.parse().ok()
}
