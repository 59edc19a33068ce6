//! Lines that are parsed together, so that several threads can each take some.

use std::ops::Range;
use std::{io, thread};

use tower_quota::store::Micros;

use super::group::{Class, Group, Place};
use super::input::Input;
use super::line::{Parser, Request, Unreadable};

const BYTES: usize = 1 << 20;
const LINES: usize = 20_000;

pub(super) struct Batch<'o> {
    pub(super) parser: Parser<'o>,
    text: Vec<u8>,
    /// Each line's number in its file, and its place in `text`.
    lines: Vec<(u64, Result<Range<usize>, Unreadable>)>,
    /// The number of its first line among those of all the files.
    first: u64,
    pub(super) requests: Vec<Parsed>,
    /// Each request's number, its `Class` and its `Entry`.
    pub(super) records: Vec<u8>,
    pub(super) skipped: Vec<(Place, Unreadable)>,
    pub(super) groups: Vec<Group>,
    pub(super) other_events: u64,
}

pub(super) struct Parsed {
    pub(super) number: u64,
    pub(super) logged: Micros,
    pub(super) start: Micros,
    pub(super) record: Range<usize>,
}

impl<'o> Batch<'o> {
    pub(super) fn new(parser: Parser<'o>) -> Self {
        let (text, lines, requests, records, skipped, groups) = <_>::default();
        Self { parser, text, lines, first: 0, requests, records, skipped, groups, other_events: 0 }
    }

    /// Takes the next lines, and counts them in `lines_read`. Returns whether there were any.
    pub(super) fn fill(&mut self, input: &mut Input, lines_read: &mut u64) -> io::Result<bool> {
        self.text.clear();
        self.lines.clear();
        while self.text.len() < BYTES && self.lines.len() < LINES {
            let Some(line) = input.next()? else { break };
            let place = line.map(|line| {
                let start = self.text.len();
                self.text.extend_from_slice(line);
                start..self.text.len()
            });
            self.lines.push((input.line_number, place));
        }
        self.first = *lines_read;
        *lines_read += self.lines.len() as u64;
        Ok(!self.lines.is_empty())
    }

    fn parse(&mut self) {
        let Self { parser, requests, records, skipped, groups, .. } = self;
        requests.clear();
        records.clear();
        skipped.clear();
        groups.clear();
        for (number, (line_number, place)) in (self.first..).zip(&self.lines) {
            let mut keep = |request: &Request<'_>| {
                let &Request { ref entry, logged, start, event, .. } = request;
                let class = Class { parts: entry.parts(), rank: event.map(|event| event.rank) };
                let from = records.len();
                *records = postcard::to_extend(&(number, class, entry), std::mem::take(records))
                    .expect("a `Vec` takes any entry");
                requests.push(Parsed { number, logged, start, record: from..records.len() });
                Group::of(groups, class).add(request, (number, *line_number));
            };
            if let Err(why) =
                place.clone().and_then(|place| parser.parse(&self.text[place], &mut keep))
            {
                skipped.push(((number, *line_number), why));
            }
        }
        self.other_events = parser.take_other_events();
    }
}

/// Parses batches that follow each other. The last one's parser is where the batches before them ended.
///
/// Each starts from there, and is parsed again in the rare case that the one before has changed how
/// lines are read, as a W3C header does.
pub(super) fn parse_all(batches: &mut [Batch<'_>]) {
    let assumed = batches.last().map(|last| last.parser.context.clone()).unwrap_or_default();
    thread::scope(|scope| {
        for batch in batches.iter_mut() {
            batch.parser.context = assumed.clone();
            scope.spawn(|| batch.parse());
        }
    });
    for index in 1..batches.len() {
        if batches[index - 1].parser.context != assumed {
            batches[index].parser.context = batches[index - 1].parser.context.clone();
            batches[index].parse();
        }
    }
}
