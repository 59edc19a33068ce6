//! Access logs, read into one stream of requests in order of time.

mod batch;
mod group;
mod input;
mod line;
mod summary;
mod ties;

use std::cell::Cell;
use std::collections::BTreeSet;
use std::ops::Range;
use std::path::{Path, PathBuf};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use tower_quota::store::Micros;

use self::batch::{Batch, parse_all};
use self::group::Class;
use self::input::Input;
use self::line::Parser;
pub(crate) use self::line::{Entry, Extra, FIELDS, Options, Parts, help};
pub(crate) use self::summary::{Found, Summary};
use self::ties::Ties;
use crate::Error;
use crate::sorter::Sorter;

const MAX_THREADS: usize = 4;

#[derive(Default)]
pub(crate) struct Logs {
    /// Each request's number, its `Class` and its `Entry`, by the time of its start.
    requests: Sorter,
    ties: Ties,
    lines_read: u64,
    pub(crate) summary: Summary,
}

/// It draws on a terminal only.
pub(crate) fn progress_bar(length: Option<u64>, template: &str) -> Result<ProgressBar, Error> {
    let bar = length.map_or_else(ProgressBar::no_length, ProgressBar::new);
    Ok(bar
        .with_style(ProgressStyle::with_template(template)?)
        .with_finish(ProgressFinish::AndClear))
}

impl Logs {
    pub(crate) fn read(paths: &[PathBuf], options: &Options) -> Result<Self, Error> {
        let size = |path: &PathBuf| Some(path.metadata().ok().filter(|file| file.is_file())?.len());
        let progress = match paths.iter().map(size).sum() {
            Some(bytes) => {
                progress_bar(Some(bytes), "reading {wide_bar} {bytes}/{total_bytes} {eta}")?
            }
            None => progress_bar(None, "reading {spinner} {bytes}")?,
        };
        let threads = std::thread::available_parallelism()
            .map_or(1, |threads| threads.get().min(MAX_THREADS));
        let mut batches = (0..threads)
            .map(|_| Parser::new(options).map(Batch::new))
            .collect::<Result<Vec<_>, _>>()?;
        let mut logs = Self::default();
        for path in paths {
            logs.read_one(path, &mut batches, &progress)?;
        }
        let header =
            options.client_ip.header.as_ref().map_or("X-Forwarded-For", |header| header.as_str());
        logs.summary.describe(&batches[0].parser, header);
        // A misspelt path would otherwise give a report that is wrong and looks right.
        let is_unused =
            |index: &usize| batches.iter().all(|batch| !batch.parser.has_seen_field(*index));
        match (0..options.fields.len()).find(is_unused).filter(|_| logs.summary.has_requests()) {
            Some(index) => Err(format!(
                "--field {}: no line of the logs has a usable value there",
                options.fields[index].0
            )
            .into()),
            None => Ok(logs),
        }
    }

    fn read_one(
        &mut self,
        path: &Path,
        batches: &mut [Batch<'_>],
        progress: &ProgressBar,
    ) -> Result<(), Error> {
        let failed = |error| format!("cannot read {}: {error}", path.display());
        let (mut input, mut has_more) = (Input::open(path, progress).map_err(failed)?, true);
        self.summary.begin_file(&input.name, self.lines_read);
        while has_more {
            for batch in &mut *batches {
                has_more = batch.fill(&mut input, &mut self.lines_read).map_err(failed)?;
            }
            parse_all(batches);
            for batch in &*batches {
                self.summary.add(batch);
                for request in &batch.requests {
                    self.ties.add(request.number, request.logged);
                    self.requests
                        .push_encoded(request.start.0, &batch.records[request.record.clone()])?;
                }
            }
        }
        self.ties.end_file();
        self.summary.end_file();
        Ok(())
    }

    /// Visits the requests in order of time, each with its place in that order: all of them, or those
    /// at `only` these places.
    pub(crate) fn for_each(
        &mut self,
        only: Option<&BTreeSet<u64>>,
        mut visit: impl FnMut(u64, Micros, Entry<'_>) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let (next, last) =
            (Cell::new(0), only.map_or(u64::MAX, |places| places.last().copied().unwrap_or(0)));
        let is_done = || next.get() > last;
        let mut give = |time, bytes: &[u8]| {
            if self.summary.has_dropped {
                let (number, class) = postcard::from_bytes(bytes)?;
                if !self.summary.keeps(number, class) {
                    return Ok(());
                }
            }
            let place = next.replace(next.get() + 1);
            if only.is_some_and(|places| !places.contains(&place)) {
                return Ok(());
            }
            visit(place, Micros(time), postcard::from_bytes::<(u64, Class, Entry<'_>)>(bytes)?.2)
        };
        if self.ties.are_in_order() {
            return self.requests.for_each_until(is_done, give);
        }
        let (mut group, mut bytes, mut group_time) = (Vec::new(), Vec::new(), 0);
        let mut give_group = |time, group: &mut Vec<(u64, Range<usize>)>, bytes: &mut Vec<u8>| {
            group.sort_by_key(|(number, _)| self.ties.key(*number));
            group.drain(..).try_for_each(|(_, place)| give(time, &bytes[place]))?;
            bytes.clear();
            Ok(())
        };
        self.requests.for_each_until(is_done, |time, record| {
            if time != group_time {
                give_group(std::mem::replace(&mut group_time, time), &mut group, &mut bytes)?;
            }
            group.push((postcard::from_bytes(record)?, bytes.len()..bytes.len() + record.len()));
            bytes.extend_from_slice(record);
            Ok(())
        })?;
        give_group(group_time, &mut group, &mut bytes)
    }
}
