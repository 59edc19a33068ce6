//! `export`: the usage of all of a policy's callers, as CSV or JSON.
//!
//! Rows are sorted in a temporary file. So memory stays flat, and a store that fails half way leaves no
//! output that could be taken for the whole.

use std::io::{self, BufWriter, Write};
use std::path::PathBuf;

use serde_json::{Value, json};
use tower_quota::{DailyUsage, Day, Key, Label, Policy, UsageWarning};
use tower_quota_describe as describe;

use crate::live::Live;
use crate::sorter::Sorter;
use crate::text::printable;
use crate::{Error, Output};

const STANDING: [&str; 9] = [
    "limit",
    "granted",
    "used",
    "period_start",
    "period_end",
    "previous_used",
    "previous_start",
    "refusals",
    "banned",
];

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// The policy file, with its `store.file` or [store.redis]
    file: PathBuf,
    /// A policy with `label` or `meter`; for dates, one with `meter`
    policy: String,
    /// The first day, such as 2026-01-01, in the policy's time zone; by default the ledger's first
    #[arg(long, value_name = "DATE")]
    from: Option<Day>,
    /// The last day, which is included; by default today
    #[arg(long, value_name = "DATE")]
    to: Option<Day>,
    /// Write a row for each caller and day; with no dates, for all days
    #[arg(long)]
    daily: bool,
    /// What to write
    #[arg(long, value_enum, default_value = "csv", ignore_case = true)]
    format: Format,
    /// The same as --format json
    #[arg(long, conflicts_with = "format")]
    json: bool,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Format {
    Csv,
    Json,
}

/// The rows so far. Each is kept as its caller's texts and its cells, or as its JSON.
struct Table {
    is_json: bool,
    /// The names of the key's parts. A manual key has as many as its handler gives.
    parts: Vec<String>,
    columns: &'static [&'static str],
    rows: Sorter<Vec<u8>>,
}

pub(crate) fn run(arguments: &Arguments) -> Result<Output, Error> {
    let live = Live::open(&arguments.file, Some(&arguments.policy))?;
    let (policy, Arguments { from, to, daily, .. }) = (live.policy(&arguments.policy)?, arguments);
    let is_dated = from.is_some() || to.is_some() || *daily;
    let parts = policy.key.iter().filter(|part| **part != Key::Global);
    let mut table = Table {
        is_json: arguments.json || arguments.format == Format::Json,
        parts: parts.map(|part| part.name().to_owned()).collect(),
        columns: match (is_dated, daily) {
            (false, _) => &STANDING,
            (true, false) => &["used"],
            (true, true) => &["day", "used"],
        },
        rows: Sorter::default(),
    };
    if is_dated {
        let days = from.unwrap_or(Day(0))..=to.unwrap_or(Day(u32::MAX));
        let read = async |cursor| {
            let mut page = live.limiter.usage_between(&policy.name, days.clone(), cursor).await?;
            // With no `--from`, the dates begin with the ledger, unless they end before it.
            page.warnings.retain(|warning| match warning {
                UsageWarning::BeforeFirstDay(Some(first)) => from.is_some() || days.end() < first,
                _ => true,
            });
            Ok(page)
        };
        live.each_page(read, |rows| {
            rows.iter().try_for_each(|row| table.add_days(policy, row, *daily))
        })?;
    } else {
        live.require_spending_visible(policy)?;
        live.each_page(
            async |cursor| live.limiter.usage_page(&policy.name, cursor).await,
            |rows| {
                rows.iter()
                    .try_for_each(|usage| table.add(&usage.caller, &describe::usage_json(usage)))
            },
        )?;
    }
    match table.write(&mut BufWriter::with_capacity(1 << 16, io::stdout().lock())) {
        Err(error) if !error.downcast_ref().is_some_and(crate::is_closed_pipe) => {
            Err(format!("cannot write the output: {error}").into())
        }
        _ => Ok(String::new().into()),
    }
}

impl Table {
    fn add_days(
        &mut self,
        policy: &Policy,
        usage: &DailyUsage,
        is_daily: bool,
    ) -> Result<(), Error> {
        let mut row = json!({});
        if self.is_json {
            row = json!({ "policy": policy.name, "caller": describe::caller_json(&usage.caller) });
        }
        if !is_daily {
            row["used"] = usage.used.into();
            return self.add(&usage.caller, &row);
        }
        for (day, used) in &usage.days {
            (row["day"], row["used"]) = (day.to_string().into(), (*used).into());
            self.add(&usage.caller, &row)?;
        }
        Ok(())
    }

    fn add(&mut self, caller: &Label, row: &Value) -> Result<(), Error> {
        let texts: Vec<_> = caller.parts().map(|(_, text)| text).collect();
        if texts.len() > self.parts.len() {
            self.parts = caller.parts().map(|(name, _)| name.to_owned()).collect();
        }
        let order = texts.join("\0").into_bytes();
        if self.is_json {
            return self.rows.push_encoded(order, row.to_string().as_bytes());
        }
        let cell = |column: &&str| match &row[column] {
            Value::Null => String::new(),
            Value::String(text) => text.clone(),
            other => other.to_string(),
        };
        self.rows.push(order, &(texts, self.columns.iter().map(cell).collect::<Vec<_>>()))
    }

    fn write(mut self, out: &mut impl Write) -> Result<(), Error> {
        if self.is_json {
            out.write_all(b"[")?;
            let mut separator = "";
            self.rows.for_each(|_, row| {
                writeln!(out, "{separator}")?;
                separator = ",";
                Ok(out.write_all(row)?)
            })?;
            out.write_all(b"\n]\n")?;
            return Ok(out.flush()?);
        }
        let mut csv = csv::Writer::from_writer(out);
        let names = self.parts.iter().map(String::as_str).chain(self.columns.iter().copied());
        csv.write_record(names.map(escape_formula)).map_err(unwrap_io)?;
        self.rows.for_each(|_, row| {
            let (texts, cells): (Vec<&str>, Vec<&str>) = postcard::from_bytes(row)?;
            for index in 0..self.parts.len() {
                csv.write_field(escape_formula(texts.get(index).unwrap_or(&"")))
                    .map_err(unwrap_io)?;
            }
            csv.write_record(cells).map_err(unwrap_io)
        })?;
        Ok(csv.flush()?)
    }
}

/// The caller looks for an `io::Error`, since a closed pipe is no failure.
fn unwrap_io(error: csv::Error) -> Error {
    match error.into_kind() {
        csv::ErrorKind::Io(error) => error.into(),
        other => format!("{other:?}").into(),
    }
}

/// Puts an apostrophe before what a spreadsheet would run as a formula. In some countries it
/// also begins a cell after a semicolon.
fn escape_formula(value: &str) -> String {
    let guard = |piece: &str| {
        let is_formula = piece
            .trim_start_matches(|c: char| c.is_whitespace() || c == '"')
            .starts_with(['=', '+', '-', '@', '＝', '＋', '－', '＠']);
        format!("{}{piece}", if is_formula { "'" } else { "" })
    };
    printable(value).split(';').map(guard).collect::<Vec<_>>().join(";")
}
