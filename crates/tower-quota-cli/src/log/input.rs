//! One log file, cut into lines.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::bufread::MultiGzDecoder;
use indicatif::ProgressBar;

use super::line::{LONGEST_LINE, Unreadable};

const BUFFER: usize = 1 << 16;

pub(super) struct Input {
    pub(super) name: String,
    /// That of the line which was read last, or on which a JSON object ends.
    pub(super) line_number: u64,
    bytes: Box<dyn BufRead>,
    line: Vec<u8>,
    /// `None` unless the file is a JSON array, or objects that are spread over lines.
    nesting: Option<Nesting>,
    last_end: u8,
}

/// Finds the ends of the outermost JSON objects, and of any lines between them.
#[derive(Default)]
struct Nesting {
    depth: usize,
    is_in_string: bool,
    is_escaped: bool,
    /// This line is outside the objects, and has more than an array's punctuation.
    is_text: bool,
    /// How far this line is indented, until something has come on it; and the same for the object's first line.
    indent: Option<usize>,
    opening_indent: Option<usize>,
}

impl Nesting {
    /// Returns how many of `bytes` finish the object or the line.
    fn end(&mut self, bytes: &[u8]) -> Option<usize> {
        for (index, &byte) in bytes.iter().enumerate() {
            let (indent, mut has_ended) = (self.indent, false);
            // An object that was cut short ends where the next begins.
            if byte == b'{' && self.depth > 0 && indent.is_some() && indent <= self.opening_indent {
                self.depth = 0;
                return Some(index);
            }
            self.indent = if byte == b'\n' {
                Some(0)
            } else {
                indent.filter(|_| byte.is_ascii_whitespace()).map(|indent| indent + 1)
            };
            match (byte, self.depth, self.is_in_string) {
                (b'\n', depth, _) => {
                    (has_ended, self.is_text, self.is_in_string) = (depth == 0, false, false)
                }
                _ if self.is_text || std::mem::take(&mut self.is_escaped) => {}
                (b'{', 0, _) => (self.depth, self.opening_indent) = (1, indent),
                (_, 0, _) => self.is_text = !is_punctuation(&byte),
                (b'\\', _, true) => self.is_escaped = true,
                (b'"', ..) => self.is_in_string ^= true,
                (b'{', _, false) => self.depth += 1,
                (b'}', depth, false) => (self.depth, has_ended) = (depth - 1, depth == 1),
                _ => {}
            }
            if has_ended {
                return Some(index + 1);
            }
        }
        None
    }
}

fn is_punctuation(byte: &u8) -> bool {
    b"[],}".contains(byte) || byte.is_ascii_whitespace()
}

impl Input {
    /// `-` is standard input.
    pub(super) fn open(path: &Path, progress: &ProgressBar) -> io::Result<Self> {
        let (name, source): (_, Box<dyn Read>) = match path.to_str() {
            Some("-") => ("standard input".to_owned(), Box::new(io::stdin())),
            _ => (path.display().to_string(), Box::new(File::open(path)?)),
        };
        let mut packed = BufReader::with_capacity(BUFFER, progress.wrap_read(source));
        let unpacked: Box<dyn Read> = match packed.fill_buf()? {
            [0x1f, 0x8b, ..] => Box::new(MultiGzDecoder::new(packed)),
            _ => Box::new(packed),
        };
        let mut text =
            DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(unpacked);

        let mut start = Vec::new();
        (&mut text).take(64).read_to_end(&mut start)?;
        // CloudWatch's commands put the array into an object.
        let opening = start.iter().position(|&byte| byte == b'[').filter(|&bracket| {
            start[..bracket].iter().filter(|byte| !byte.is_ascii_whitespace()).eq(br#"{"events":"#)
        });
        start.drain(..opening.unwrap_or(0));
        let is_json = match start.trim_ascii_start() {
            [b'[', rest @ ..] => matches!(rest.trim_ascii_start(), [b'{' | b']', ..]),
            [b'{', b'\n' | b'\r', ..] => true,
            _ => false,
        };
        let bytes = Box::new(BufReader::with_capacity(BUFFER, io::Cursor::new(start).chain(text)));
        Ok(Self {
            name,
            line_number: is_json.into(),
            bytes,
            line: Vec::new(),
            nesting: is_json.then(|| Nesting { indent: Some(0), ..Nesting::default() }),
            last_end: 0,
        })
    }

    /// The next line, or the next object of a file that is all JSON.
    pub(super) fn next(&mut self) -> io::Result<Option<Result<&[u8], Unreadable>>> {
        self.line.clear();
        loop {
            let bytes = match self.bytes.fill_buf() {
                Ok([]) if self.line.is_empty() => {
                    // A terminal would wait for more if it were asked again.
                    self.bytes = Box::new(io::empty());
                    return Ok(None);
                }
                Ok([]) => break,
                Ok(bytes) => bytes,
                Err(error)
                    if matches!(
                        error.kind(),
                        io::ErrorKind::UnexpectedEof | io::ErrorKind::InvalidInput
                    ) =>
                {
                    (self.bytes, self.line_number) = (Box::new(io::empty()), self.line_number + 1);
                    return Ok(Some(Err("the compressed file is damaged or cut short here")));
                }
                Err(error) => return Err(error),
            };
            let end = match &mut self.nesting {
                Some(nesting) => nesting.end(bytes),
                None => memchr::memchr2(b'\n', b'\r', bytes).map(|end| end + 1),
            };
            let piece = &bytes[..end.unwrap_or(bytes.len())];
            if self.line.len() <= LONGEST_LINE {
                self.line.extend_from_slice(piece);
            }
            if self.nesting.is_some() {
                self.line_number += memchr::memchr_iter(b'\n', piece).count() as u64;
            }
            let length = piece.len();
            self.bytes.consume(length);
            if end.is_some() {
                break;
            }
        }
        let mut line = &self.line[..];
        if self.nesting.is_some() {
            let first = line.iter().position(|byte| !is_punctuation(byte)).unwrap_or(line.len());
            line = if matches!(line.get(first), Some(b'{') | None) { &line[first..] } else { line };
        } else {
            self.line_number += u64::from((self.last_end, line) != (b'\r', b"\n"));
            self.last_end = line[line.len() - 1];
        }
        Ok(Some(if line.len() > LONGEST_LINE { Err("it is longer than 1 MiB") } else { Ok(line) }))
    }
}
