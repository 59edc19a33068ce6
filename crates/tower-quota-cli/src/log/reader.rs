//! One log: its lines parsed, and put in order as far as five minutes allow.

use std::cmp::{Ordering, Reverse};
use std::collections::BinaryHeap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use flate2::bufread::MultiGzDecoder;
use indicatif::ProgressBar;
use tower_quota::store::Micros;

use super::entry::{Entry, Mapping, Unreadable};
use super::{common, json};

const DISORDER: Micros = Micros::from_seconds(300);
const LONGEST_LINE: u64 = 1 << 20;
const BUFFER: usize = 1 << 16;

pub(super) struct Reader {
    pub(super) name: String,
    /// `None` once it has ended.
    input: Option<Box<dyn BufRead>>,
    line: Vec<u8>,
    line_number: u64,
    common: common::Parser,
    json: json::Parser,
    waiting: BinaryHeap<Reverse<Waiting>>,
    /// The latest time that two lines in a row have reached, so that one stray date moves nothing.
    reached: Micros,
    previous: Micros,
    given: Micros,
}

struct Waiting((Micros, u64), Box<Entry>);

impl Reader {
    /// `-` is standard input.
    pub(super) fn open(path: &Path, mapping: &Mapping, progress: &ProgressBar) -> io::Result<Self> {
        let (name, source): (_, Box<dyn Read>) = match path.to_str() {
            Some("-") => ("standard input".to_owned(), Box::new(io::stdin())),
            _ => (path.display().to_string(), Box::new(File::open(path)?)),
        };
        let mut input = BufReader::with_capacity(BUFFER, progress.wrap_read(source));
        let input: Box<dyn BufRead> = match input.fill_buf()? {
            [0x1f, 0x8b, ..] => {
                Box::new(BufReader::with_capacity(BUFFER, MultiGzDecoder::new(input)))
            }
            _ => Box::new(input),
        };
        Ok(Self {
            name,
            input: Some(input),
            line: Vec::new(),
            line_number: 0,
            common: common::Parser::default(),
            json: json::Parser::new(mapping),
            waiting: BinaryHeap::new(),
            reached: Micros::ZERO,
            previous: Micros::ZERO,
            given: Micros::ZERO,
        })
    }

    /// The next request in order of time, and of lines where times are equal.
    pub(super) fn next(
        &mut self,
        mapping: &Mapping,
        mut skip: impl FnMut(&str, u64, Unreadable),
    ) -> io::Result<Option<Box<Entry>>> {
        while self.input.is_some()
            && self
                .waiting
                .peek()
                .is_none_or(|Reverse(Waiting((time, _), _))| *time + DISORDER > self.reached)
        {
            match self.read(mapping)? {
                None => {}
                Some(Err(why)) => skip(&self.name, self.line_number, why),
                Some(Ok(entry)) if entry.time < self.given => {
                    skip(
                        &self.name,
                        self.line_number,
                        "it is more than 5 minutes out of order; give joined logs as separate files",
                    );
                }
                Some(Ok(entry)) => {
                    (self.reached, self.previous) =
                        (self.reached.max(entry.time.min(self.previous)), entry.time);
                    self.waiting
                        .push(Reverse(Waiting((entry.time, self.line_number), Box::new(entry))));
                }
            }
        }
        Ok(self
            .waiting
            .pop()
            .map(|Reverse(Waiting(_, entry))| entry)
            .inspect(|entry| self.given = entry.time))
    }

    /// `None` for a blank line, and at the end.
    fn read(&mut self, mapping: &Mapping) -> io::Result<Option<Result<Entry, Unreadable>>> {
        let Some(input) = &mut self.input else { return Ok(None) };
        self.line.clear();
        self.line_number += 1;
        match input.take(LONGEST_LINE).read_until(b'\n', &mut self.line) {
            Ok(0) => self.input = None,
            Ok(length) if length as u64 == LONGEST_LINE && !self.line.ends_with(b"\n") => {
                input.skip_until(b'\n')?;
                return Ok(Some(Err("it is longer than 1 MiB")));
            }
            Ok(_) => {}
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
                self.input = None;
                return Ok(Some(Err("the compressed file is cut short here")));
            }
            Err(error) => return Err(error),
        }
        Ok(match self.line.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&self.line).trim_ascii() {
            [] => None,
            [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => {
                return Err(io::Error::other("it is UTF-16; save it as UTF-8"));
            }
            line @ [b'{', ..] => Some(self.json.parse(line, mapping)),
            line if memchr::memchr(b'\r', line).is_some() => {
                Some(Err("it has a carriage return inside; end lines with LF or CRLF"))
            }
            line => Some(self.common.parse(line, mapping)),
        })
    }
}

impl Ord for Waiting {
    fn cmp(&self, other: &Self) -> Ordering {
        self.0.cmp(&other.0)
    }
}

impl PartialOrd for Waiting {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Waiting {
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0
    }
}

impl Eq for Waiting {}
