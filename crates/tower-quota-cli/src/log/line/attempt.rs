//! Trying the formats on one line.

use std::borrow::Cow;
use std::cell::OnceCell;
use std::cmp::Reverse;

use smallvec::SmallVec;

use super::catalog::{Catalog, Text};
use super::entry::{NO_HTTP, NO_TIME, Request};
use super::events::{Event, Sign};
use super::format::Role;
use super::mapping::{Options, Use};
use super::names::Fields;
use super::parts::Parts;
use super::picked::{Picked, Slot};
use super::w3c::Columns;
use super::wrappers::{NAMES, TIMESTAMP};
use super::{BROKEN_JSON, Context, Notes, UNKNOWN_JSON, Unreadable, template, values};

/// One line on its way through the wrappers.
pub(super) struct Attempt<'a> {
    pub(super) options: &'a Options,
    pub(super) catalog: &'a Catalog,
    pub(super) context: &'a mut Context,
    pub(super) notes: &'a mut Notes,
    pub(super) keep: &'a mut dyn FnMut(&Request<'_>),
    pub(super) wrappers: [Option<u8>; 4],
    /// Why the first format that fitted could not be read.
    pub(super) cause: Option<Unreadable>,
    /// How much a request has to say to be better than the one that the line gives with fewer wrappers off.
    pub(super) least_detail: u32,
}

/// A line as the templates see it.
struct Line<'l> {
    exact: &'l str,
    /// It has no colour code, tab or backslash. One search for all three spares most lines the others.
    is_plain: bool,
    /// The line with single spaces, once a template has asked for that and if it differs.
    even: OnceCell<Option<String>>,
}

impl Line<'_> {
    fn for_template(&self, text: &Text, catalog: &Catalog) -> &str {
        let make_even = || {
            let bytes = self.exact.as_bytes();
            let is_uneven = !self.is_plain && memchr::memchr(b'\t', bytes).is_some()
                || catalog.two_spaces.find(bytes).is_some();
            is_uneven.then(|| values::with_single_spaces(self.exact))
        };
        if text.is_exact {
            return self.exact;
        }
        self.even.get_or_init(make_even).as_deref().unwrap_or(self.exact)
    }
}

/// One way to read a line.
#[derive(Clone, Copy)]
struct Candidate {
    format: usize,
    /// The parts that the template has fields for. JSON has no template.
    offers: Option<Parts>,
    event: Option<Event>,
}

/// The best of the ways in which a line is a request with parts missing. It counts unless another
/// format or a wrapper gives more.
struct Fallback<'l> {
    candidate: Candidate,
    fields: Fields<'l>,
    detail: u32,
}

/// What has been found out about a line, with some wrappers off.
#[derive(Default)]
struct Findings<'l> {
    fallback: Option<Fallback<'l>>,
    /// It is an event that ends no request.
    is_other_event: bool,
}

impl Attempt<'_> {
    /// Returns whether the line has been dealt with. `depth` counts the wrappers that are off.
    pub(super) fn read(&mut self, line: &str, depth: usize) -> bool {
        let is_plain = memchr::memchr3(0x1b, b'\t', b'\\', line.as_bytes()).is_none();
        let plain = if is_plain { line.into() } else { values::without_colours(line) };
        // Logs that were joined have a byte-order mark where each began.
        let line = plain.trim_start_matches('\u{feff}').trim_ascii_start();
        if line.is_empty() {
            // Otherwise any word would pass for a wrapper around nothing.
            return self.least_detail == 0 && self.innermost_wrapper() != Some(NAMES);
        }
        if let Some(comment) = line.strip_prefix('#') {
            return self.read_comment(comment) || depth == 0;
        }
        let text = Line { exact: line.trim_ascii_end(), is_plain, even: OnceCell::new() };
        let (mut object, mut findings) = (Fields::new(), Findings::default());
        let is_braced = line.starts_with('{');
        let is_text_first = !is_braced || self.options.format.is_some();
        if is_text_first && self.read_text(&text, &mut findings) {
            return true;
        }
        if is_braced && self.read_object(line, &mut object) {
            if self.read_json(&object, &mut findings) {
                return true;
            }
        } else if is_braced {
            object.clear();
            if !is_text_first && self.read_text(&text, &mut findings) {
                return true;
            }
        }

        let least_detail = self.least_detail;
        if let Some(fallback) = &findings.fallback {
            // A collector's object can look like a request, and a request's first word like a prefix.
            self.least_detail = fallback.detail + u32::from(!is_braced);
        }
        let is_unwrapped = self.unwrap(line, &object, depth);
        self.least_detail = least_detail;
        if is_unwrapped {
            return true;
        }
        if let Some(Fallback { candidate, fields, .. }) = &findings.fallback {
            return self.give(*candidate, fields, None);
        }
        if findings.is_other_event {
            self.notes.other_events += 1;
        } else if is_braced && !object.iter().any(|(name, _)| self.catalog.wraps(*name)) {
            self.cause.get_or_insert(UNKNOWN_JSON);
        }
        findings.is_other_event
    }

    /// Returns whether it is a W3C directive.
    fn read_comment(&mut self, comment: &str) -> bool {
        let Some((directive, text)) = comment.split_once(':') else { return false };
        match &*directive.to_ascii_lowercase() {
            "software" => text.clone_into(&mut self.context.software),
            "fields" => {
                let format = self
                    .catalog
                    .format_of_columns(text, &std::mem::take(&mut self.context.software));
                self.context.columns =
                    format.map(|format| Columns::new(format, text, self.catalog));
            }
            "version" | "date" => {}
            _ => return false,
        }
        true
    }

    /// Returns whether the line is whole JSON.
    fn read_object<'l>(&mut self, line: &'l str, fields: &mut Fields<'l>) -> bool {
        if self.catalog.tree.read(line, fields) {
            return true;
        }
        // Without `escape=json`, nginx writes `\x22`, which JSON does not have.
        let (mended, mut borrowed) = (line.replace("\\x", "\\u00"), Fields::new());
        let is_whole = mended.len() > line.len() && self.catalog.tree.read(&mended, &mut borrowed);
        *fields =
            borrowed.into_iter().map(|(name, value)| (name, value.into_owned().into())).collect();
        if !is_whole {
            self.cause.get_or_insert(BROKEN_JSON);
        }
        is_whole
    }

    fn read_text<'l>(&mut self, line: &'l Line<'_>, findings: &mut Findings<'l>) -> bool {
        if let Some(columns) = &self.context.columns
            && let Some(fields) = columns.read(line.exact)
        {
            let candidate =
                Candidate { format: columns.format, offers: Some(columns.offers), event: None };
            if self.give(candidate, &fields, Some(findings)) {
                return true;
            }
        }
        let (catalog, mut fields) = (self.catalog, Fields::new());
        for text in catalog.texts.iter().filter(|text| text.template.may_start(line.exact)) {
            let (is_plain, line) = (line.is_plain, line.for_template(text, catalog));
            let has_mark =
                text.mark.needle().is_empty() || text.mark.find(line.as_bytes()).is_some();
            let candidate =
                Candidate { format: text.format, offers: Some(text.offers), event: None };
            if has_mark
                && self.read_template(text, line, is_plain, &mut fields)
                && self.give(candidate, &fields, Some(findings))
            {
                return true;
            }
        }
        false
    }

    /// Returns whether the line fits the template, and then has put its values in `fields`.
    fn read_template<'l>(
        &self,
        text: &Text,
        line: &'l str,
        is_plain: bool,
        fields: &mut Fields<'l>,
    ) -> bool {
        let catalog = self.catalog;
        fields.clear();
        let Some(rest) = text.template.read(line, fields) else { return false };
        // After a collector's time or names, a word with no dot or port is one more of those names.
        if text.template.starts_with_host()
            && matches!(self.innermost_wrapper(), Some(NAMES | TIMESTAMP))
            && !line.split(' ').next().is_some_and(|host| host.contains(['.', ':']))
        {
            return false;
        }
        text.optional.iter().fold(rest, |rest, part| part.read(rest, fields).unwrap_or(rest));
        match fields.last() {
            Some(&(name, Cow::Borrowed(rest))) if name == catalog.json => {
                catalog.tree.read(rest, fields);
                return true;
            }
            Some(&(name, Cow::Borrowed(rest))) if name == catalog.pairs => {
                let known = |(name, value)| Some((catalog.names.find(name)?, Cow::Borrowed(value)));
                fields.extend(template::pairs(rest).take(100).filter_map(known));
            }
            _ => {}
        }
        if !is_plain && memchr::memchr(b'\\', line.as_bytes()).is_some() {
            for (_, value) in fields.iter_mut() {
                *value = values::without_backslashes(value).into_owned().into();
            }
        }
        for clock in &text.clocks {
            clock.put_together(fields);
        }
        true
    }

    /// Tries the formats that have one of the object's fields to themselves, then the last, and
    /// then the one with events. The surer it is that the line is an event, the fewer come before that.
    fn read_json<'l>(&mut self, fields: &Fields<'l>, findings: &mut Findings<'l>) -> bool {
        let (catalog, cause) = (self.catalog, self.cause);
        let sign = catalog.events.as_ref().and_then(|signs| signs.find(fields));
        let mut formats: SmallVec<[_; 8]> =
            catalog.objects.iter().map(|&format| (0, format)).collect();
        for (name, _) in fields {
            if let Some(place) = catalog.owners[*name] {
                formats[place].0 += 1;
            }
        }
        formats.retain(|(own, format)| match (sign, catalog.objects.last() == Some(format)) {
            (Some(Sign::Prefix), _) | (Some(Sign::Level), true) => false,
            (_, is_last) => *own > 0 || is_last,
        });
        formats.sort_by_key(|&(own, _)| Reverse(own));
        for (_, format) in formats {
            if self.give(Candidate { format, offers: None, event: None }, fields, Some(findings)) {
                return true;
            }
        }
        // A collector's own time and host are no sign of a format.
        let is_unknown = fields.len() < 3 && self.options.fields.is_empty();
        if is_unknown || fields.iter().any(|(name, _)| catalog.wraps(*name)) {
            self.cause = cause;
        }

        let Some(signs) = &catalog.events else { return false };
        if sign.is_none() && !catalog.objects.is_empty() {
            return false;
        }
        let event = Event::new(fields, &catalog.formats[signs.format]);
        if event.is_some() || sign > Some(Sign::Name) {
            findings.fallback = None;
        }
        findings.is_other_event = event.is_none_or(|event| !event.rank.is_sure());
        event.is_some()
            && self.give(
                Candidate { format: signs.format, offers: None, event },
                fields,
                Some(findings),
            )
    }

    /// Keeps the request and returns `true`. With `findings`, one that has parts missing only goes there.
    fn give<'l>(
        &mut self,
        candidate: Candidate,
        fields: &Fields<'l>,
        findings: Option<&mut Findings<'l>>,
    ) -> bool {
        let mapping = &self.catalog.formats[candidate.format];
        let mut picked = Picked::default();
        mapping.pick(fields, &mut picked);
        let mut request =
            match Request::new(&picked, mapping, self.options, &mut self.notes.last_time) {
                Ok(request) => request,
                Err(cause) => return self.fail(cause),
            };
        let parts = request.entry.parts();
        if let Some(findings) = findings.filter(|_| parts != Parts::ALL) {
            let has_extra = picked.extras().any(|extra| extra.is_some());
            let detail = parts.len() + u32::from(request.entry.status.is_some() || has_extra);
            let has_given_time = picked.given(Slot::Start).or(picked.given(Slot::End)).is_some();
            match candidate.offers {
                Some(offers) if offers.has(Parts::METHOD) && !parts.is_http() => {
                    return self.fail(NO_HTTP);
                }
                // Any program's log has a time.
                None if detail == 0 && !has_given_time && candidate.event.is_none() => {
                    return self.fail(UNKNOWN_JSON);
                }
                _ if detail < self.least_detail => return false,
                Some(offers) if parts.has(offers) => {}
                _ => {
                    if findings.fallback.as_ref().is_none_or(|best| detail > best.detail) {
                        findings.fallback =
                            Some(Fallback { candidate, fields: fields.clone(), detail });
                    }
                    return false;
                }
            }
        }
        // Such a line repeats a request that has a line of its own.
        let is_other = |(field, text): (&Use, &str)| matches!(field.role, Some(Role::Only(start)) if !text.starts_with(start));
        if picked.get(Slot::Only).is_some_and(is_other) && picked.given(Slot::Method).is_none() {
            return true;
        }
        if !self.options.fields.is_empty() {
            picked.all_given().for_each(|index| self.notes.seen_fields |= 1 << index);
        }
        (request.reading.format, request.reading.wrappers) = (candidate.format, self.wrappers);
        request.event = candidate.event;
        (self.keep)(&request);
        true
    }

    /// Keeps the first cause, but any other says more than a lack of time. Returns `false`.
    fn fail(&mut self, cause: Unreadable) -> bool {
        self.cause = self.cause.filter(|&earlier| earlier != NO_TIME).or(Some(cause));
        false
    }
}
