//! What the logs turned out to hold, and which of their lines are replayed.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::Serialize;

use super::batch::Batch;
use super::group::{Class, Group, NAMED_LINES, Place};
use super::line::{
    Description, NO_ENDS, NO_HTTP, Parser, Parts, Reading, TRACING_NAME, Unreadable,
};
use crate::Error;

const LACKS: [(Parts, Unreadable); 3] = [
    (Parts::ADDRESS, "it has no address; say where it is with --field ip=PATH"),
    (Parts::METHOD, "it has no method; say where it is with --field method=PATH"),
    (Parts::PATH, "it has no path; say where it is with --field path=PATH"),
];

/// The totals are there after [`Summary::settle`].
#[derive(Default)]
pub(crate) struct Summary {
    pub(crate) requests: u64,
    pub(crate) skipped: u64,
    /// Where the first few skipped lines are, and why, by their numbers.
    first_skipped: BTreeMap<u64, String>,
    causes: BTreeMap<Unreadable, u64>,
    /// The commonest first.
    pub(crate) found: Vec<Found>,
    /// Requests whose forwarded header names somebody, but that `[client_ip]` does not follow.
    pub(crate) forwarded_but_ignored: u64,
    /// Those that took over five minutes.
    pub(crate) long_requests: u64,
    /// Some time is finer than a second.
    pub(crate) has_fractions: bool,
    /// The events that count as requests may include others.
    pub(crate) has_doubtful_events: bool,
    /// About the format that the user gave.
    pub(crate) warnings: Vec<String>,
    other_events: u64,
    files: Vec<File>,
    /// Some group of requests has been taken out of its file.
    pub(super) has_dropped: bool,
    descriptions: BTreeMap<Reading, Found>,
}

struct File {
    name: String,
    /// The number of its first line among those of all the files.
    first: u64,
    groups: Vec<Group>,
}

/// One way in which lines were read.
#[derive(Serialize)]
pub(crate) struct Found {
    pub(crate) format: &'static str,
    /// From the inside out.
    pub(crate) wrappers: Vec<&'static str>,
    pub(crate) lines: u64,
    pub(crate) client_field: Option<String>,
    /// The field holds this header, in which `[client_ip]` finds the client.
    pub(crate) client_header: Option<String>,
    pub(crate) duration_field: Option<String>,
    pub(crate) duration_unit: Option<&'static str>,
    pub(crate) time_has_no_zone: bool,
    /// All the events that are no requests. Only the commonest way to read events has them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) other_events: Option<u64>,
}

impl Summary {
    pub(super) fn begin_file(&mut self, name: &str, first: u64) {
        self.files.push(File { name: name.to_owned(), first, groups: Vec::new() });
    }

    pub(super) fn add(&mut self, batch: &Batch<'_>) {
        let file = self.files.len() - 1;
        for group in &batch.groups {
            Group::of(&mut self.files[file].groups, group.class).merge(group);
        }
        for &(place, why) in &batch.skipped {
            self.skip(file, 1, &[place], why);
        }
        self.other_events += batch.other_events;
    }

    /// Drops the lines that are less like requests than the file's others.
    pub(super) fn end_file(&mut self) {
        let file = self.files.len() - 1;
        let best = self.files[file].groups.iter().filter_map(|group| group.class.rank).min();
        let lesser = self.take(file, |class| class.rank > best);
        self.other_events += lesser.iter().map(|group| group.requests).sum::<u64>();
        if self.files[file].groups.iter().any(|group| group.class.parts.is_http()) {
            for group in self.take(file, |class| !class.parts.is_http()) {
                self.skip(file, group.requests, &group.first_lines, NO_HTTP);
            }
        }
    }

    fn take(&mut self, file: usize, is_taken: impl Fn(Class) -> bool) -> Vec<Group> {
        let groups = &mut self.files[file].groups;
        let taken: Vec<_> = groups.extract_if(.., |group| is_taken(group.class)).collect();
        self.has_dropped |= !taken.is_empty();
        taken
    }

    fn skip(&mut self, file: usize, count: u64, first_lines: &[Place], why: Unreadable) {
        self.skipped += count;
        *self.causes.entry(why).or_default() += count;
        for &(number, line) in first_lines {
            if self.first_skipped.keys().nth(NAMED_LINES - 1).is_none_or(|&last| number < last) {
                let name = &self.files[file].name;
                self.first_skipped.insert(number, format!("{name}, line {line}: {why}"));
            }
            if self.first_skipped.len() > NAMED_LINES {
                self.first_skipped.pop_last();
            }
        }
    }

    /// Whether the line with this number among those of all the files is replayed.
    pub(super) fn keeps(&self, number: u64, class: Class) -> bool {
        let file = self.files.partition_point(|file| file.first <= number) - 1;
        self.files[file].groups.iter().any(|group| group.class == class)
    }

    /// Puts the ways in which lines were read into words, while there is a parser to ask.
    pub(super) fn describe(&mut self, parser: &Parser<'_>, header: &str) {
        let groups = self.files.iter().flat_map(|file| &file.groups);
        for (reading, _) in groups.flat_map(|group| &group.readings) {
            let Description { format, wrappers, client_field, duration } = parser.describe(reading);
            let (duration_field, duration_unit) = duration.unzip();
            let found = Found {
                format,
                wrappers,
                lines: 0,
                client_field,
                client_header: reading.is_forwarded.then(|| header.to_owned()),
                duration_field,
                duration_unit,
                time_has_no_zone: reading.has_no_zone,
                other_events: None,
            };
            self.descriptions.insert(*reading, found);
        }
        self.warnings = parser.warnings().to_vec();
    }

    /// Skips the lines that lack something `needed`, and adds up the rest. Fails if there were lines, but no request.
    pub(crate) fn settle(&mut self, needed: Parts) -> Result<(), Error> {
        let mut all = Group::default();
        for file in 0..self.files.len() {
            for (part, why) in LACKS.into_iter().filter(|(part, _)| needed.has(*part)) {
                for group in self.take(file, |class| !class.parts.has(part)) {
                    self.skip(file, group.requests, &group.first_lines, why);
                }
            }
            let mut whole = Group::default();
            for group in &self.files[file].groups {
                whole.merge(group);
                self.has_doubtful_events |= group.class.rank.is_some_and(|rank| rank.is_doubtful());
            }
            self.has_doubtful_events |= whole.messages.len() > 1;
            all.merge(&whole);
        }
        self.requests = all.requests;
        self.forwarded_but_ignored = all.forwarded_but_ignored;
        self.long_requests = all.long_requests;
        self.has_fractions = all.has_fractions;
        all.readings.sort_by_key(|&(reading, lines)| (Reverse(lines), reading));
        for (reading, lines) in all.readings {
            self.found
                .extend(self.descriptions.remove(&reading).map(|found| Found { lines, ..found }));
        }
        if let Some(found) = self.found.iter_mut().find(|found| found.format == TRACING_NAME) {
            found.other_events = Some(self.other_events);
        }
        self.check_has_requests()
    }

    fn check_has_requests(&self) -> Result<(), Error> {
        if self.requests > 0 {
            return Ok(());
        }
        let events = (self.other_events > 0).then_some(NO_ENDS);
        let Some(first) = self.first_skipped.values().next() else {
            return events.map_or(Ok(()), |cause| Err(cause.into()));
        };
        let cause = self.usual_cause().filter(|cause| !first.ends_with(cause));
        let cause = cause.map(|cause| format!("\nThe usual cause: {cause}")).unwrap_or_default();
        let events = events.map(|cause| format!("\nApart from those, {cause}")).unwrap_or_default();
        Err(format!("no line of the logs could be read; {first}{cause}{events}").into())
    }

    pub(crate) fn first_skipped(&self) -> Vec<String> {
        self.first_skipped.values().cloned().collect()
    }

    /// Why most of the skipped lines were skipped.
    pub(crate) fn usual_cause(&self) -> Option<Unreadable> {
        self.causes.iter().max_by_key(|(_, count)| **count).map(|(cause, _)| *cause)
    }

    pub(super) fn has_requests(&self) -> bool {
        self.files.iter().any(|file| !file.groups.is_empty())
    }

    pub(crate) fn always_has(&self, parts: Parts) -> bool {
        self.files.iter().flat_map(|file| &file.groups).all(|group| group.class.parts.has(parts))
    }

    /// These say whether each log that has a request has one with that.
    pub(crate) fn has(&self, part: Parts) -> bool {
        self.each_log_has(|group| group.class.parts.has(part))
    }

    pub(crate) fn has_status(&self) -> bool {
        self.each_log_has(|group| group.has_status)
    }

    pub(crate) fn has_duration(&self) -> bool {
        self.each_log_has(|group| group.has_duration)
    }

    pub(crate) fn has_extra(&self, index: usize) -> bool {
        self.each_log_has(|group| group.has_extras[index])
    }

    fn each_log_has(&self, has: impl Fn(&Group) -> bool) -> bool {
        self.files.iter().all(|file| file.groups.is_empty() || file.groups.iter().any(&has))
    }
}
