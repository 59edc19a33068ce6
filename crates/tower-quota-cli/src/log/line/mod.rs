//! One line of a log, in whichever format and wrappers it is.

mod apache;
mod attempt;
mod caller;
mod catalog;
mod clock;
mod entry;
mod events;
mod format;
pub(crate) mod help;
mod json;
mod kind;
mod mapping;
mod names;
mod nginx;
mod parts;
mod picked;
mod table;
mod template;
mod unwrapping;
mod values;
mod w3c;
mod wrappers;

use std::borrow::Cow;
use std::collections::BTreeMap;

use self::attempt::Attempt;
use self::catalog::Catalog;
use self::entry::LastTime;
pub(crate) use self::entry::{Entry, NO_HTTP, Reading, Request};
pub(crate) use self::events::{NO_ENDS, Rank, TRACING_NAME};
pub(crate) use self::mapping::{Extra, FIELDS, Options};
pub(crate) use self::parts::Parts;
use self::w3c::Columns;
use self::wrappers::WRAPPERS;

pub(crate) const LONGEST_LINE: usize = 1 << 20;

/// Why a line cannot be read. It never quotes the line, which may hold a credential.
pub(crate) type Unreadable = &'static str;

const UNKNOWN: Unreadable =
    "it is in no known format; give nginx's log_format or Apache's LogFormat with --format";
const UNKNOWN_JSON: Unreadable = "it is JSON in no known format; say where things are with --field time=PATH, and ip, method and path";
const NOT_AS_GIVEN: Unreadable = "it is not in the format that --format gives";
const BROKEN_JSON: Unreadable = "it is not whole JSON";
const NOT_TEXT: Unreadable =
    "it is not text; unpack the file unless it is gzip, and save it as UTF-8";

pub(crate) struct Parser<'o> {
    options: &'o Options,
    catalog: Catalog,
    pub(crate) context: Context,
    notes: Notes,
}

/// What earlier lines say about the next one.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct Context {
    software: String,
    columns: Option<Columns>,
    /// The start of a line that a collector has cut into pieces, by wrapper and by whether it is on standard error.
    pieces: BTreeMap<(&'static str, bool), String>,
}

#[derive(Default)]
struct Notes {
    last_time: LastTime,
    /// A bit for each of `Options::fields` that a line has had.
    seen_fields: u64,
    /// Events that end no request.
    other_events: u64,
}

/// A [`Reading`] in words.
pub(crate) struct Description {
    pub(crate) format: &'static str,
    /// From the inside out.
    pub(crate) wrappers: Vec<&'static str>,
    pub(crate) client_field: Option<String>,
    /// Its field and its unit.
    pub(crate) duration: Option<(String, &'static str)>,
}

impl<'o> Parser<'o> {
    pub(crate) fn new(options: &'o Options) -> Result<Self, String> {
        Ok(Self {
            options,
            catalog: Catalog::new(options)?,
            context: Context::default(),
            notes: Notes::default(),
        })
    }

    /// Gives the line's request to `keep`. A blank line, a comment or a piece of a line has none.
    pub(crate) fn parse(
        &mut self,
        line: &[u8],
        keep: &mut dyn FnMut(&Request<'_>),
    ) -> Result<(), Unreadable> {
        let line = str::from_utf8(line).map_or_else(|_| String::from_utf8_lossy(line), Cow::from);
        let Self { options, catalog, context, notes } = self;
        let (wrappers, cause, least_detail) = <_>::default();
        let mut attempt =
            Attempt { options, catalog, context, notes, keep, wrappers, cause, least_detail };
        if attempt.read(line.trim_end_matches(['\r', '\n']), 0) {
            return Ok(());
        }
        Err(match attempt.cause {
            _ if line.contains('\0') => NOT_TEXT,
            Some(UNKNOWN_JSON) | None if options.format.is_some() => NOT_AS_GIVEN,
            cause => cause.unwrap_or(UNKNOWN),
        })
    }

    /// Whether a line has had this one of `Options::fields`.
    pub(crate) fn has_seen_field(&self, index: usize) -> bool {
        self.notes.seen_fields >> index & 1 == 1
    }

    /// How many events have ended no request since this was last called.
    pub(crate) fn take_other_events(&mut self) -> u64 {
        std::mem::take(&mut self.notes.other_events)
    }

    pub(crate) fn warnings(&self) -> &[String] {
        &self.catalog.warnings
    }

    pub(crate) fn describe(&self, reading: &Reading) -> Description {
        let mapping = &self.catalog.formats[reading.format];
        let wrappers = reading
            .wrappers
            .iter()
            .rev()
            .flatten()
            .map(|&wrapper| WRAPPERS[usize::from(wrapper)].name);
        let field = |rank: usize| mapping.uses[rank].field.clone();
        Description {
            format: mapping.format.name,
            wrappers: wrappers.collect(),
            client_field: reading.client.map(field),
            duration: reading.duration.map(|(rank, unit)| (field(rank), unit.name())),
        }
    }
}
