//! Several logs as one.

use std::collections::VecDeque;
use std::path::PathBuf;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::entry::{Entry, Mapping};
use super::reader::Reader;
use crate::Error;

const NAMED_LINES: usize = 5;
/// How many requests of each log show what fields it has.
const SAMPLE: usize = 1000;

#[derive(Default)]
pub(crate) struct Skipped {
    pub(crate) count: u64,
    /// Where the first few are, and why.
    pub(crate) first: Vec<String>,
}

pub(crate) struct Logs {
    /// Each reader, with the requests that have been taken from it but not yet given out.
    logs: Vec<(Reader, VecDeque<Entry>)>,
    mapping: Mapping,
    pub(crate) skipped: Skipped,
}

impl Logs {
    pub(crate) fn open(paths: &[PathBuf], mapping: Mapping) -> Result<Self, Error> {
        // It draws on a terminal only.
        let bytes: Option<u64> = paths
            .iter()
            .map(|path| Some(path.metadata().ok().filter(|file| file.is_file())?.len()))
            .sum();
        let style = ProgressStyle::with_template(if bytes.is_some() {
            "{wide_bar} {bytes}/{total_bytes} {eta}"
        } else {
            "{spinner} {bytes}"
        })?;
        let progress = bytes
            .map_or_else(ProgressBar::no_length, ProgressBar::new)
            .with_style(style)
            .with_finish(ProgressFinish::AndClear);

        let mut logs = Self { logs: Vec::new(), mapping, skipped: Skipped::default() };
        for (index, path) in paths.iter().enumerate() {
            let reader = Reader::open(path, &logs.mapping, &progress)
                .map_err(|error| format!("cannot read {}: {error}", path.display()))?;
            logs.logs.push((reader, VecDeque::new()));
            while logs.logs[index].1.len() < SAMPLE && logs.take_from(index)? {}
        }
        Ok(logs)
    }

    /// Whether every log that has a request starts with one for which `has` holds.
    pub(crate) fn all_have(&self, has: impl Fn(&Entry) -> bool) -> bool {
        self.logs.iter().all(|(_, sample)| sample.is_empty() || sample.iter().any(&has))
    }

    /// The next request in order of time, and of the logs where times are equal.
    pub(crate) fn next(&mut self) -> Result<Option<Entry>, Error> {
        let heads = self
            .logs
            .iter()
            .enumerate()
            .filter_map(|(index, (_, taken))| Some((taken.front()?.time, index)));
        let Some((_, index)) = heads.min() else { return Ok(None) };
        if self.logs[index].1.len() == 1 {
            self.take_from(index)?;
        }
        Ok(self.logs[index].1.pop_front())
    }

    fn take_from(&mut self, index: usize) -> Result<bool, Error> {
        let ((reader, taken), skipped) = (&mut self.logs[index], &mut self.skipped);
        let skip = |name: &str, line, why| {
            skipped.count += 1;
            if skipped.first.len() < NAMED_LINES {
                skipped.first.push(format!("{name}, line {line}: {why}"));
            }
        };
        let entries = reader
            .next(&self.mapping, skip)
            .map_err(|error| format!("cannot read {}: {error}", reader.name))?;
        let more = !entries.is_empty();
        taken.extend(entries);
        Ok(more)
    }
}
