//! One log: its lines parsed, and put in order as far as five minutes allow.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use flate2::bufread::MultiGzDecoder;
use indicatif::ProgressBar;
use tower_quota::store::Micros;

use super::entry::{Entry, Mapping, Unreadable};
use super::{common, json};

/// In seconds.
const DISORDER: u64 = 300;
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
    /// By second, each in the order of its lines.
    waiting: BTreeMap<u64, Vec<Entry>>,
    /// The latest second that two lines in a row have reached, so that one stray date moves nothing.
    reached: u64,
    previous: u64,
    /// The first second that has not been given out.
    open: u64,
}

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
            waiting: BTreeMap::new(),
            reached: 0,
            previous: 0,
            open: 0,
        })
    }

    /// The next second's requests in order of time, and of lines where times are equal. It is
    /// empty at the end.
    pub(super) fn next(
        &mut self,
        mapping: &Mapping,
        mut skip: impl FnMut(&str, u64, Unreadable),
    ) -> io::Result<Vec<Entry>> {
        while self.input.is_some()
            && self
                .waiting
                .first_key_value()
                .is_none_or(|(second, _)| second + DISORDER >= self.reached)
        {
            match self
                .read(mapping)?
                .map(|read| read.map(|entry| (entry.time.0 / Micros::SECOND.0, entry)))
            {
                None => {}
                Some(Err(why)) => skip(&self.name, self.line_number, why),
                Some(Ok((second, _))) if second < self.open => {
                    skip(
                        &self.name,
                        self.line_number,
                        "it is more than 5 minutes out of order; give joined logs as separate files",
                    );
                }
                Some(Ok((second, entry))) => {
                    (self.reached, self.previous) =
                        (self.reached.max(second.min(self.previous)), second);
                    self.waiting.entry(second).or_default().push(entry);
                }
            }
        }
        let Some((second, mut entries)) = self.waiting.pop_first() else { return Ok(Vec::new()) };
        self.open = second + 1;
        entries.sort_by_key(|entry| entry.time);
        Ok(entries)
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
            line if memchr::memchr(b'\r', line).is_some() => {
                Some(Err("it has a carriage return inside; end lines with LF or CRLF"))
            }
            line @ [b'{', ..] => Some(self.json.parse(line, mapping)),
            [b'['] | [b'[', b'{', ..] => Some(Err(
                "it starts a JSON array; write one object to a line, as `jq -c '.[]'` does",
            )),
            line => Some(self.common.parse(line, mapping)),
        })
    }
}
