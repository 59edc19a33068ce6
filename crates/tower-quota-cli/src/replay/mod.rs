//! Access logs through the policies, on the logs' own time.

mod clock;
mod feed;
mod html;
mod peak;
mod report;
mod simulation;
mod tally;
mod terminal;

use std::path::PathBuf;

use self::feed::Feed;
use self::report::Report;
use self::simulation::Simulation;
use crate::log::Logs;
use crate::{Error, Output, load, text};

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// The policy file: .toml, .json or .yaml
    file: PathBuf,
    /// Logs in Common or Combined format or as JSON lines, plain or gzipped; - is standard input
    #[arg(value_name = "LOG", default_value = "-")]
    logs: Vec<PathBuf>,
    /// Where a JSON line has something, such as tenant=user.org. NAME is time, ip, method, path,
    /// status, duration, duration_ms, an identity or a unit. The defaults are Caddy's
    #[arg(long = "field", value_name = "NAME=PATH", value_parser = text::pair)]
    fields: Vec<(String, String)>,
    /// Print JSON in place of the table
    #[arg(long)]
    json: bool,
    /// Also write a page with charts
    #[arg(long, value_name = "OUT")]
    html: Option<PathBuf>,
    /// Show API keys and other identities, which are masked by default
    #[arg(long)]
    show_identities: bool,
}

pub(crate) fn run(arguments: &Arguments) -> Result<Output, Error> {
    let settings = load::offline(&arguments.file)?;
    let same_file = |input: &PathBuf| {
        arguments
            .html
            .as_ref()
            .and_then(|out| out.canonicalize().ok())
            .is_some_and(|out| input.canonicalize().is_ok_and(|input| input == out))
    };
    if arguments.logs.iter().chain([&arguments.file]).any(same_file) {
        return Err("--html names one of the input files, which it would overwrite".into());
    }
    let (mut feed, mapping) = Feed::new(&settings, &arguments.fields)?;
    let mut logs = Logs::open(&arguments.logs, mapping)?;
    let (simulated, left_out) = feed.divide(&settings, &logs);

    let mut simulation = Simulation::new(simulated, feed, arguments.show_identities)?;
    while let Some(entry) = logs.next()? {
        simulation.send(entry);
    }
    let (tally, skipped) = (simulation.finish()?, std::mem::take(&mut logs.skipped));
    drop(logs);
    if let (0, Some(first)) = (tally.requests, skipped.first.first()) {
        return Err(format!("no line of the logs could be read; {first}").into());
    }

    let report = Report::new(&settings, tally, left_out, skipped);
    if let Some(out) = &arguments.html {
        std::fs::write(out, html::page(&report)?)
            .map_err(|error| format!("cannot write {}: {error}", out.display()))?;
    }
    Ok(Output::from(if arguments.json {
        serde_json::to_string_pretty(&report)? + "\n"
    } else {
        terminal::text(&report)?
    }))
}
