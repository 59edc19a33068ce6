//! Matching a line against a template such as `$remote_addr [$time_local] "$request"`.
//!
//! A variable runs up to the text that follows it, and nothing is tried twice, so the time is linear.

use memchr::memmem::Finder;

use super::kind::Kind;
use super::names::{Fields, Name};
use super::values;

pub(super) struct Template {
    start: String,
    variables: Vec<Variable>,
}

struct Variable {
    /// `None` if its value is of no use.
    name: Option<Name>,
    kind: Kind,
    pattern: String,
    /// The text that follows it.
    end: Finder<'static>,
    is_quoted: bool,
}

/// A template as it is written: some text, and then variables that each have text after them.
#[derive(Clone, Default)]
pub(super) struct Outline {
    pub(super) start: String,
    pub(super) variables: Vec<Placeholder>,
}

#[derive(Clone, Default)]
pub(super) struct Placeholder {
    pub(super) name: String,
    /// Where the name does not show it.
    pub(super) kind: Option<Kind>,
    /// That of `Kind::Strftime`.
    pub(super) pattern: String,
    pub(super) end: String,
}

impl Outline {
    /// Reads `$name` and `${name}`.
    pub(super) fn new(text: &str) -> Self {
        let mut pieces = text.split('$');
        let start = pieces.next().unwrap_or_default().to_owned();
        let placeholder = |piece: &str| {
            let length = piece.find(|c: char| !c.is_ascii_alphanumeric() && c != '_');
            let (name, end) = piece
                .strip_prefix('{')
                .and_then(|piece| piece.split_once('}'))
                .unwrap_or_else(|| piece.split_at(length.unwrap_or(piece.len())));
            Placeholder { name: name.to_owned(), end: end.to_owned(), ..Placeholder::default() }
        };
        Self { start, variables: pieces.map(placeholder).collect() }
    }

    /// The text at its end so far.
    pub(super) fn end(&mut self) -> &mut String {
        self.variables.last_mut().map_or(&mut self.start, |last| &mut last.end)
    }

    pub(super) fn has_tabs(&self) -> bool {
        self.start.contains('\t') || self.variables.iter().any(|one| one.end.contains('\t'))
    }

    pub(super) fn with_single_spaces(mut self) -> Self {
        let ends = self.variables.iter_mut().map(|variable| &mut variable.end);
        for text in ends.chain([&mut self.start]) {
            // A quote here may open or close, so the text on both sides of it is made even.
            *text = text.split('"').map(values::with_single_spaces).collect::<Vec<_>>().join("\"");
        }
        self
    }
}

impl Template {
    /// `describe` gives each variable's name and kind. The error is a pair of variables that cannot be
    /// told apart.
    pub(super) fn new(
        outline: &Outline,
        mut describe: impl FnMut(&str) -> (Option<Name>, Kind),
    ) -> Result<Self, [String; 2]> {
        let mut template = Self { start: outline.start.clone(), variables: Vec::new() };
        let (mut before, mut previous) = (&outline.start, "");
        for Placeholder { name: written, kind, pattern, end } in &outline.variables {
            let (name, usual_kind) = describe(written);
            let kind = kind.unwrap_or(usual_kind);
            let mut is_quoted = before.ends_with('"') && end.starts_with('"');
            if let Some(last) = template.variables.last()
                && before.is_empty()
                && kind != Kind::Path
                && !last.kind.has_own_length()
            {
                if last.name.or(name).is_some() {
                    return Err([previous, written].map(str::to_owned));
                }
                is_quoted = false;
                template.variables.pop();
            }
            template.variables.push(Variable {
                name,
                kind,
                pattern: pattern.clone(),
                end: Finder::new(end).into_owned(),
                is_quoted,
            });
            (before, previous) = (end, written);
        }
        Ok(template)
    }

    pub(super) fn names(&self) -> impl Iterator<Item = Name> {
        self.variables.iter().filter_map(|variable| variable.name)
    }

    /// Has a last variable that may hold spaces take the rest of the line, which may be nothing.
    /// Returns whether there is one.
    pub(super) fn end_with_the_line(&mut self) -> bool {
        let Some(last) = self.variables.last_mut() else { return false };
        let is_open = last.end.needle().is_empty()
            && matches!(last.kind, Kind::Any | Kind::RequestLine | Kind::Query);
        if is_open {
            last.kind = Kind::Rest;
        }
        is_open
    }

    pub(super) fn starts_with_host(&self) -> bool {
        self.variables.first().is_some_and(|first| first.kind == Kind::VirtualHost)
    }

    /// A quick test, which most lines of other formats fail.
    #[inline]
    pub(super) fn may_start(&self, line: &str) -> bool {
        match (self.start.as_bytes().first(), self.variables.first()) {
            (Some(start), _) => line.as_bytes().first() == Some(start),
            (_, Some(Variable { kind: Kind::Socket, end, .. }))
                if matches!(end.needle(), [b' ', b'[']) =>
            {
                let blank = line.bytes().position(|byte| matches!(byte, b' ' | b'\t'));
                line[blank.unwrap_or(0)..].trim_ascii_start().as_bytes().first() == Some(&b'[')
            }
            (_, Some(variable)) => variable.kind.may_start(line),
            _ => true,
        }
    }

    /// If `line` starts as the template says, adds its fields and returns the rest of it.
    pub(super) fn read<'a>(&self, line: &'a str, fields: &mut Fields<'a>) -> Option<&'a str> {
        let known = fields.len();
        self.read_part(line, fields).or_else(|| {
            fields.truncate(known);
            None
        })
    }

    #[inline]
    fn read_part<'a>(&self, line: &'a str, fields: &mut Fields<'a>) -> Option<&'a str> {
        // Comparing with an empty string is slow on some processors, since it points nowhere.
        let mut rest = if self.start.is_empty() { line } else { line.strip_prefix(&*self.start)? };
        for (index, variable) in self.variables.iter().enumerate() {
            // Where the rest is empty, the space before it has been trimmed away.
            let before_nothing = || {
                let end = variable.end.needle().trim_ascii_end();
                let is_open =
                    matches!(&self.variables[index + 1..], [last] if last.kind == Kind::Rest);
                (is_open && rest.as_bytes().ends_with(end)).then(|| rest.len() - end.len())
            };
            let length =
                variable.length(rest, index + 1 == self.variables.len()).or_else(before_nothing)?;
            let mut value = rest.get(..length)?;
            if variable.kind == Kind::Time && index > 0 {
                // The user's name before it may hold a bracket too.
                value = memchr::memrchr(b'[', value.as_bytes())
                    .map_or(value, |bracket| &value[bracket + 1..]);
            }
            rest = rest.get(length + variable.end.needle().len()..).unwrap_or_default();
            if !variable.kind.fits(value, rest) {
                return None;
            }
            if let Some(name) = variable.name {
                fields.push((name, value.into()));
            }
        }
        Some(rest)
    }
}

impl Variable {
    /// The length of its value at the start of `text`.
    #[inline]
    fn length(&self, text: &str, is_last: bool) -> Option<usize> {
        let (bytes, end) = (text.as_bytes(), self.end.needle());
        let mut from = if self.is_quoted { 0 } else { self.kind.least_length(text, &self.pattern) };
        loop {
            let found = from
                + match end {
                    [] if self.kind == Kind::Rest => return Some(text.len()),
                    [] if self.kind.has_own_length() => return Some(from),
                    [] if is_last => match memchr::memchr2(b' ', b'\t', &bytes[from..]) {
                        Some(found) => found,
                        None => return Some(text.len()),
                    },
                    // A path follows at once, as in `$host$request_uri`.
                    [] => return memchr::memchr(b'/', bytes),
                    // Most values are a few bytes long.
                    [only] => bytes[from..].iter().position(|byte| byte == only)?,
                    // A quote is rare within a value.
                    [b'"', ..] => memchr::memchr(b'"', &bytes[from..])?,
                    _ => self.end.find(&bytes[from..])?,
                };
            let before = &bytes[..found];
            let is_escaped = self.is_quoted
                && before.iter().rev().take_while(|&&byte| byte == b'\\').count() % 2 == 1;
            // A list, as in `X-Forwarded-For`, has a space after each comma. nginx's upstreams have ` : ` too.
            let is_in_list = !self.is_quoted
                && bytes[found] == b' '
                && (before.ends_with(b",")
                    || before.ends_with(b" :")
                    || bytes[found..].starts_with(b" : ") && end == b" ");
            if !is_escaped
                && !is_in_list
                && end
                    .iter()
                    .enumerate()
                    .all(|(index, byte)| bytes.get(found + index) == Some(byte))
            {
                return Some(found);
            }
            from = found + 1;
        }
    }
}

/// Each `name=value` or `name="value"` in `text`.
pub(super) fn pairs(mut text: &str) -> impl Iterator<Item = (&str, &str)> {
    std::iter::from_fn(move || {
        let (before, after) = text.split_once('=')?;
        let (value, rest) = match after.strip_prefix('"') {
            Some(quoted) => quoted.split_once('"')?,
            None => after.split_once(' ').unwrap_or((after, "")),
        };
        text = rest;
        Some((before.rsplit(' ').next()?, value))
    })
}
