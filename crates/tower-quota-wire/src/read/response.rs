//! Looking things up in a response. For what a place is, see [`Vendor`](super::Vendor).

use std::borrow::Cow;
use std::time::{Duration, SystemTime};

use http::HeaderMap;
use serde_json::Value;

use super::values;

/// More values than this in one place are not read.
const MAX_VALUES: usize = 64;
const DAYS: [&str; 7] = ["Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun"];

pub(super) struct Response<'a> {
    headers: &'a HeaderMap,
    body: &'a [u8],
    json: Value,
    /// The server's own time, if it gives that.
    date: SystemTime,
}

impl<'a> Response<'a> {
    pub(super) fn new(headers: &'a HeaderMap, body: &'a [u8], received: SystemTime) -> Self {
        let json = match serde_json::from_slice(body.strip_prefix(b"\xEF\xBB\xBF").unwrap_or(body))
        {
            // Google's streaming methods wrap their error in a list.
            Ok(Value::Array(mut list)) if list.len() == 1 => list.swap_remove(0),
            json => json.unwrap_or_default(),
        };
        let mut response = Self { headers, body, json, date: received };
        let date = response.values("date").find_map(|date| httpdate::parse_http_date(&date).ok());
        response.date = date.unwrap_or(received);
        response
    }

    pub(super) fn lines(&self, name: &str) -> impl Iterator<Item = &'a str> + use<'a> {
        self.headers.get_all(name).into_iter().filter_map(|line| line.to_str().ok()).map(str::trim)
    }

    /// Every value in `place`. A header that a gateway has sent twice has two, on two lines or one.
    pub(super) fn values(&self, place: &str) -> impl Iterator<Item = Cow<'_, str>> + use<'_> {
        self.labelled(place).into_iter().map(|(_, value)| value)
    }

    /// The same, each with what a `*` in a header's name stood for.
    pub(super) fn labelled(&self, place: &str) -> Vec<(&str, Cow<'_, str>)> {
        let mut found = Vec::new();
        if place.is_empty() {
            found.extend((!self.body.is_empty()).then(|| ("", String::from_utf8_lossy(self.body))));
        } else if let Some(pointer) = place.strip_prefix('/') {
            found.extend(follow(&self.json, pointer).into_iter().map(|value| ("", text(value))));
        } else if place.starts_with('<') {
            found.extend(elements(self.body, place).map(|value| ("", value.into())));
        } else if let Some((start, end)) = place.split_once('*') {
            for name in self.headers.keys().map(|name| name.as_str()) {
                if let Some(label) =
                    name.strip_prefix(start).and_then(|rest| rest.strip_suffix(end))
                {
                    found.extend(
                        self.lines(name).flat_map(split).map(|value| (label, value.into())),
                    );
                }
            }
        } else {
            found.extend(self.lines(place).flat_map(split).map(|value| ("", value.into())));
        }
        found.truncate(MAX_VALUES);
        found
    }

    /// The first value in the first of `places` that has one.
    pub(super) fn first(&self, places: &[impl AsRef<str>]) -> Option<Cow<'_, str>> {
        places.iter().find_map(|place| self.values(place.as_ref()).next())
    }

    /// Whether the body has the boolean `true` under `name`.
    pub(super) fn says(&self, name: &str) -> bool {
        self.json[name] == true
    }

    /// The time from this response until what `text` names: see [`values::time`].
    pub(super) fn time(&self, text: &str, unit: Duration) -> Option<Duration> {
        values::time(text, unit, self.date)
    }

    /// The time from this response until the clock next reaches a multiple of `window`.
    pub(super) fn rest_of(&self, window: Duration) -> Option<Duration> {
        let now = self.date.duration_since(SystemTime::UNIX_EPOCH).ok()?;
        let passed = now.as_micros().checked_rem(window.as_micros())?;
        values::span((window.as_micros() - passed) as f64 / 1e6)
    }
}

pub(super) fn is_in_body(place: &str) -> bool {
    place.is_empty() || place.starts_with(['/', '<'])
}

/// Headers' names are kept in lower case.
pub(super) fn normal(place: &str) -> String {
    if is_in_body(place) { place.to_owned() } else { place.to_ascii_lowercase() }
}

/// The text after each `tag` in an XML body. An error's code needs no more of a parser than that.
fn elements<'b>(body: &'b [u8], tag: &str) -> impl Iterator<Item = &'b str> {
    // The body may have been cut in the middle of a character.
    let text = body.utf8_chunks().next().map_or("", |chunk| chunk.valid());
    let is_xml = text.trim_start_matches('\u{feff}').trim_start().starts_with('<');
    let after_tags = if is_xml { text } else { "" }.split(tag).skip(1);
    after_tags.filter_map(|rest| Some(rest.split_once('<')?.0.trim()))
}

/// Splits a header at its commas, other than the one after a date's weekday.
fn split(line: &str) -> impl Iterator<Item = &str> {
    let mut start = 0;
    let ends = line.match_indices(',').map(|(end, _)| end).chain([line.len()]);
    ends.filter_map(move |end| {
        let value = line[start..end].trim();
        let is_weekday = DAYS.iter().any(|day| value.starts_with(day)) && !value.contains(' ');
        (!is_weekday || end == line.len()).then(|| {
            start = end + 1;
            value
        })
    })
}

/// All that a pointer leads to, where `*` is every item of a list. `null` counts as absent.
fn follow<'j>(json: &'j Value, pointer: &str) -> Vec<&'j Value> {
    let step = |values: Vec<&'j Value>, name: &str| {
        let below = |value: &'j Value| match value {
            Value::Array(items) if name == "*" => items.iter().take(MAX_VALUES).collect(),
            Value::Array(items) => {
                Vec::from_iter(name.parse().ok().and_then(|index: usize| items.get(index)))
            }
            _ => Vec::from_iter(value.get(name)),
        };
        values.into_iter().flat_map(below).filter(|value| !value.is_null()).collect()
    };
    if json.is_null() { Vec::new() } else { pointer.split('/').fold(vec![json], step) }
}

/// A list or an object is there, but has no text.
fn text(value: &Value) -> Cow<'_, str> {
    match value {
        Value::String(text) => text.trim().into(),
        Value::Array(_) | Value::Object(_) => "".into(),
        other => other.to_string().into(),
    }
}
