//! Access logs through the policies, on the logs' own time.

mod blocked;
mod callers;
mod clock;
mod feed;
mod html;
mod needs;
mod observed;
mod peak;
mod report;
mod simulation;
mod tally;
mod terminal;
mod timeline;
mod warnings;

use std::io::{self, Write};
use std::path::PathBuf;

use self::feed::Feed;
use self::report::Report;
use self::simulation::Simulation;
use crate::log::{Logs, Options};
use crate::{Error, Output, load, text};

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// The policy file: .toml, .json or .yaml
    file: PathBuf,
    /// Access logs in any order, plain or gzipped; - is standard input
    #[arg(value_name = "LOG", default_value = "-")]
    logs: Vec<PathBuf>,
    /// A name such as alb, nginx's log_format or Apache's LogFormat; by default found for each line
    #[arg(long, allow_hyphen_values = true)]
    format: Option<String>,
    /// Which field of a line holds something, such as tenant=user.org or ip=client.address
    #[arg(long = "field", value_name = "NAME=PATH", value_parser = text::pair)]
    fields: Vec<(String, String)>,
    /// Print JSON in place of the table
    #[arg(long)]
    json: bool,
    /// Also write a page with charts
    #[arg(long, value_name = "OUT")]
    html: Option<PathBuf>,
    /// Show API keys and other identities, which are otherwise numbered, as in `api_key #17`
    #[arg(long)]
    show_identities: bool,
}

pub(crate) fn run(arguments: &Arguments) -> Result<Output, Error> {
    let settings = load::offline(&arguments.file)?;
    if let Some(Ok(out)) = arguments.html.as_ref().map(|out| out.canonicalize())
        && let mut inputs = arguments.logs.iter().chain([&arguments.file])
        && inputs.any(|input| input.canonicalize().is_ok_and(|input| input == out))
    {
        return Err("--html names one of the input files, which it would overwrite".into());
    }
    let (mut feed, options) = Feed::new(&settings, &arguments.fields)?;
    let mut logs =
        Logs::read(&arguments.logs, &Options { format: arguments.format.clone(), ..options })?;
    let (simulated, left_out) = needs::divide(&settings, &mut feed, &mut logs)?;
    let (tally, counts) =
        Simulation::new(simulated, feed, arguments.show_identities)?.run(&mut logs)?;

    let report = Report::new(&settings, tally, counts, left_out, logs.summary);
    if let Some(out) = &arguments.html {
        std::fs::write(out, html::page(&report)?)
            .map_err(|error| format!("cannot write {}: {error}", out.display()))?;
    }
    if !arguments.json {
        return Ok(terminal::text(&report)?.into());
    }
    // Whoever pipes the JSON on would not see them otherwise.
    for warning in &report.warnings {
        let _ = writeln!(io::stderr(), "warning: {warning}");
    }
    Ok((escape_controls(&serde_json::to_string_pretty(&report)?) + "\n").into())
}

/// JSON may hold the control characters from DEL on as they are, but a terminal acts on them.
fn escape_controls(json: &str) -> String {
    let escape = |c: char| match c {
        '\x7f'..='\u{9f}' => format!("\\u{:04x}", u32::from(c)),
        _ => c.to_string(),
    };
    json.chars().map(escape).collect()
}
