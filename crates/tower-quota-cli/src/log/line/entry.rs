//! The request that a line's values describe.

use std::borrow::Cow;
use std::net::IpAddr;

use serde::{Deserialize, Deserializer, Serialize};
use tower_quota::store::Micros;

use super::events::Event;
use super::format::{Role, Unit};
use super::mapping::{Extra, Mapping, Options};
use super::parts::Parts;
use super::picked::{Picked, Slot};
use super::values::{self, Time};
use super::{Unreadable, caller};

/// One request, as it is kept until its turn.
#[derive(Serialize, Deserialize)]
pub(crate) struct Entry<'a> {
    pub(crate) peer: Option<IpAddr>,
    /// The header that `[client_ip]` names.
    #[serde(borrow, deserialize_with = "borrowed")]
    pub(crate) forwarded: Option<Cow<'a, str>>,
    #[serde(borrow, deserialize_with = "borrowed")]
    pub(crate) method: Option<Cow<'a, str>>,
    /// A valid URI.
    #[serde(borrow, deserialize_with = "borrowed")]
    pub(crate) target: Option<Cow<'a, str>>,
    pub(crate) status: Option<u16>,
    /// In microseconds.
    pub(crate) duration: Option<u64>,
    /// One for each of `Options::extras`.
    pub(crate) extras: Vec<Option<Cow<'a, str>>>,
}

/// serde copies a `Cow` that is in an `Option`.
fn borrowed<'a, D: Deserializer<'a>>(from: D) -> Result<Option<Cow<'a, str>>, D::Error> {
    Ok(Option::<&str>::deserialize(from)?.map(Cow::Borrowed))
}

impl Entry<'_> {
    pub(crate) fn parts(&self) -> Parts {
        Parts::of(self.peer.is_some(), self.method.is_some(), self.target.is_some())
    }
}

pub(crate) struct Request<'a> {
    pub(crate) entry: Entry<'a>,
    /// The time in the line, and when the request began.
    pub(crate) logged: Micros,
    pub(crate) start: Micros,
    pub(crate) reading: Reading,
    pub(crate) ignores_forwarded: bool,
    /// The line is an event, which counts only if its log has none that are more surely requests.
    pub(crate) event: Option<Event>,
}

/// How a line was read. [`Parser::describe`](super::Parser::describe) puts it into words.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Reading {
    pub(super) format: usize,
    /// From the outside in.
    pub(super) wrappers: [Option<u8>; 4],
    /// Places in the format's `Mapping::uses`.
    pub(super) client: Option<usize>,
    pub(super) duration: Option<(usize, Unit)>,
    pub(crate) is_forwarded: bool,
    pub(crate) has_no_zone: bool,
}

pub(super) const NO_TIME: Unreadable =
    "it has no time that can be read; say where it is with --field time=PATH";

pub(crate) const NO_HTTP: Unreadable = "it has no method, so the request was probably no HTTP; or say where it is with --field method=PATH";

/// Neighbouring lines mostly share their time, which is the slowest part to read.
#[derive(Default)]
pub(super) struct LastTime(String, Option<Time>);

impl LastTime {
    fn read(&mut self, text: &str, date: Option<&str>) -> Option<Time> {
        // A time of day, as in `10:00:00`, has its date in another field and is in UTC.
        if let Some(date) = date.filter(|_| text.find(':') == Some(2)) {
            return self.read(&[date, "T", text, "Z"].concat(), None);
        }
        if self.0 != text {
            text.clone_into(&mut self.0);
            self.1 = values::time(text);
        }
        self.1
    }
}

impl<'a> Request<'a> {
    pub(super) fn new(
        picked: &Picked<'a>,
        mapping: &Mapping,
        options: &Options,
        last_time: &mut LastTime,
    ) -> Result<Self, Unreadable> {
        let mut time = |slot, other| {
            let text = picked
                .text(slot)
                .filter(|_| picked.given(slot).is_some() || picked.given(other).is_none())?;
            last_time.read(text, picked.text(Slot::Date))
        };
        let (start, end) = (time(Slot::Start, Slot::End), time(Slot::End, Slot::Start));
        let logged = end.or(start).ok_or(NO_TIME)?;
        let escapes = mapping.format.escapes;
        let caller = caller::find(picked, &options.client_ip, escapes);
        let [method, target] = method_and_target(picked)?;

        let unit = picked.get(Slot::Duration).and_then(|(field, text)| match field.role {
            Some(Role::Duration(unit)) => Some((field.rank, unit, text)),
            _ => None,
        });
        let parts = unit
            .map(|(_, unit, text)| (unit, text))
            .into_iter()
            .chain(picked.more_durations.iter().copied());
        let between = start.zip(end).map(|(start, end)| end.utc - start.utc);
        let duration = parts
            .filter_map(|(unit, text)| values::duration(text, unit))
            .reduce(|sum, part| sum + part)
            .max(between);
        // A time in whole seconds has been rounded by more than most requests take. Their durations
        // would move them into the second before, and make all those of one second overlap.
        let whole_seconds = |exact: Micros| Micros(exact.0 - exact.0 % Micros::SECOND.0);
        let is_fine = whole_seconds(logged.utc) != logged.utc;
        let duration = duration.map(|exact| {
            if is_fine || options.counts_in_flight { exact } else { whole_seconds(exact) }
        });
        let lead = duration.map(|duration| {
            if is_fine || logged.has_fraction { duration } else { whole_seconds(duration) }
        });
        let start = start.map_or(logged.utc - lead.unwrap_or_default(), |start| start.utc);

        let extra = |(value, extra): (Option<&'a str>, &Extra)| match extra {
            Extra::Host => picked.text(Slot::Host).map(values::host).or_else(|| {
                Some(target.as_ref()?.parse::<http::Uri>().ok()?.host()?.to_owned().into())
            }),
            Extra::Cookie(_) => value.map(values::cookie),
            _ => value.map(|value| values::header(value, escapes)),
        };
        let extras = picked.extras().zip(&options.extras).map(extra).collect();
        let status = picked.text(Slot::Status).and_then(values::status);
        Ok(Self {
            logged: logged.utc,
            start,
            reading: Reading {
                client: caller.as_ref().map(|caller| caller.field.rank),
                duration: unit.map(|(rank, unit, _)| (rank, unit)),
                is_forwarded: caller.as_ref().is_some_and(|caller| caller.is_forwarded),
                has_no_zone: !logged.has_zone,
                ..Reading::default()
            },
            ignores_forwarded: caller.as_ref().is_some_and(|caller| caller.ignores_forwarded),
            event: None,
            entry: Entry {
                peer: caller.as_ref().map(|caller| caller.peer),
                forwarded: caller.and_then(|caller| caller.header),
                method,
                target,
                status,
                duration: duration.map(|duration| duration.0),
                extras,
            },
        })
    }
}

fn method_and_target<'a>(picked: &Picked<'a>) -> Result<[Option<Cow<'a, str>>; 2], Unreadable> {
    let request = picked.text(Slot::Request);
    let line = request.and_then(values::request_line);
    // The request line has the path as it was sent, where nginx's `$uri` has it rewritten.
    let pick = |slot, in_line: Option<&'a str>| {
        picked.given(slot).map(|(_, text)| text).or(in_line).or(picked.text(slot))
    };
    let method = pick(Slot::Method, line.map(|(method, _)| method)).and_then(values::method);
    if line.is_some() && method.is_none() {
        return Err(NO_HTTP);
    }
    // Some call the path alone the request.
    let target = pick(Slot::Target, line.map(|(_, target)| target))
        .or(request.filter(|text| method.is_some() || text.starts_with('/')));
    let valid = |text| {
        values::target(text, picked.text(Slot::Query)).ok_or("the request has no valid path")
    };
    Ok([method, target.map(valid).transpose()?])
}
