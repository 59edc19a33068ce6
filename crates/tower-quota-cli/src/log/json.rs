//! JSON lines. Only the mapped fields are kept, and the rest of a line is skipped unbuilt.

use std::borrow::Cow;
use std::fmt;

use serde::de::{DeserializeSeed, Deserializer, Error, IgnoredAny, MapAccess, SeqAccess, Visitor};
use tower_quota::store::Micros;

use super::common;
use super::entry::{self, Entry, Mapping, Unreadable};

/// The mapped paths as a tree. Names match in any letter case, since headers' do.
#[derive(Default)]
struct Wanted {
    children: Vec<(String, Wanted)>,
    /// Where a value found here goes.
    slots: Vec<usize>,
}

pub(super) struct Parser {
    wanted: Wanted,
    /// The slots of time, ip, method, path, status, duration and then each extra.
    fields: Vec<std::ops::Range<usize>>,
}

#[derive(Clone)]
enum Scalar<'a> {
    Text(Cow<'a, str>),
    Whole(u64),
    Fraction(f64),
}

impl Wanted {
    /// A dot may be a step down or part of a name, as in `"url.path"`, so both are wanted.
    fn add(&mut self, path: &str, slot: usize) {
        let dots =
            path.match_indices('.').map(|(dot, _)| (&path[..dot], Some(&path[dot + 1..]))).take(4);
        for (name, rest) in dots.chain([(path, None)]) {
            let known =
                self.children.iter().position(|(known, _)| known.eq_ignore_ascii_case(name));
            let index = known.unwrap_or_else(|| {
                (self.children.len(), self.children.push((name.to_owned(), Self::default()))).0
            });
            match rest {
                Some(rest) => self.children[index].1.add(rest, slot),
                None => self.children[index].1.slots.push(slot),
            }
        }
    }
}

impl Parser {
    pub(super) fn new(mapping: &Mapping) -> Self {
        let own = [
            &mapping.time,
            &mapping.ip,
            &mapping.method,
            &mapping.path,
            &mapping.status,
            &mapping.duration,
        ]
        .map(|paths| &paths[..]);
        let (mut wanted, mut fields, mut slot) = (Wanted::default(), Vec::new(), 0);
        for paths in own.into_iter().chain(mapping.extras.chunks(1)) {
            paths.iter().zip(slot..).for_each(|(path, slot)| wanted.add(path, slot));
            fields.push(slot..slot + paths.len());
            slot += paths.len();
        }
        Self { wanted, fields }
    }

    pub(super) fn parse(&self, line: &[u8], mapping: &Mapping) -> Result<Entry, Unreadable> {
        let line = String::from_utf8_lossy(line);
        let mut found = vec![None; self.fields.last().map_or(0, |slots| slots.end)];
        let mut json = serde_json::Deserializer::from_str(&line);
        Collect { wanted: &self.wanted, found: &mut found }
            .deserialize(&mut json)
            .and_then(|()| json.end())
            .map_err(|_| "it is not whole JSON")?;

        let field = |index: usize| found[self.fields[index].clone()].iter().flatten().next();
        let text = |index| field(index).map(Scalar::text);
        let duration = field(5)
            .and_then(Scalar::number)
            .map(|number| Micros((number * mapping.duration_unit.0 as f64).round() as u64));
        let time = field(0)
            .and_then(time)
            .ok_or("it has no time with a zone; say where it is with --field time=PATH")?;
        let ip = text(1)
            .and_then(|ip| entry::address(ip.as_bytes()))
            .ok_or("it has no address; say where it is with --field ip=PATH")?;
        let method = entry::method(
            text(2).ok_or("it has no method; say where it is with --field method=PATH")?.as_bytes(),
        )?;
        let target = entry::target(
            text(3).ok_or("it has no path; say where it is with --field path=PATH")?.as_bytes(),
        )?;
        let extra = |index| {
            text(index)
                .filter(|value| !["", "-", "REDACTED"].contains(&&**value))
                .map(Cow::into_owned)
        };
        Ok(Entry {
            time: time - duration.filter(|_| mapping.from_start).unwrap_or_default(),
            status: field(4)
                .and_then(Scalar::number)
                .map(|status| status as u16)
                .filter(|status| (100..1000).contains(status)),
            extras: (6..self.fields.len()).map(extra).collect(),
            ip,
            method,
            target,
            duration,
        })
    }
}

/// A date, or Unix time in whichever of seconds to nanoseconds its size shows.
fn time(value: &Scalar<'_>) -> Option<Micros> {
    let Some(number) = value.number() else { return common::time(value.text().as_bytes()) };
    let micros = [1e6, 1e3, 1.0, 1e-3]
        .into_iter()
        .map(|factor| number * factor)
        .find(|&micros| micros < 1e17)?;
    Some(Micros(micros.round() as u64))
}

impl Scalar<'_> {
    fn text(&self) -> Cow<'_, str> {
        match self {
            Self::Text(text) => text.trim().into(),
            Self::Whole(number) => number.to_string().into(),
            Self::Fraction(number) => number.to_string().into(),
        }
    }

    fn number(&self) -> Option<f64> {
        let number = match self {
            Self::Text(text) => text.trim().parse().ok()?,
            Self::Whole(number) => *number as f64,
            Self::Fraction(number) => *number,
        };
        (number.is_finite() && number >= 0.0).then_some(number)
    }
}

struct Collect<'w, 'a> {
    wanted: &'w Wanted,
    found: &'w mut [Option<Scalar<'a>>],
}

impl<'a> Collect<'_, 'a> {
    fn keep<E>(self, value: &Scalar<'a>) -> Result<(), E> {
        self.wanted.slots.iter().for_each(|&slot| self.found[slot] = Some(value.clone()));
        Ok(())
    }
}

impl<'a> DeserializeSeed<'a> for Collect<'_, 'a> {
    type Value = ();

    fn deserialize<D: Deserializer<'a>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

#[derive(serde::Deserialize)]
struct Name<'a>(#[serde(borrow)] Cow<'a, str>);

impl<'a> Visitor<'a> for Collect<'_, 'a> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("any value")
    }

    fn visit_map<A: MapAccess<'a>>(self, mut object: A) -> Result<(), A::Error> {
        while let Some(Name(name)) = object.next_key()? {
            match self.wanted.children.iter().find(|(known, _)| known.eq_ignore_ascii_case(&name)) {
                Some((_, wanted)) => {
                    object.next_value_seed(Collect { wanted, found: self.found })?
                }
                None => drop(object.next_value::<IgnoredAny>()?),
            }
        }
        Ok(())
    }

    /// Caddy writes each header as a list of its lines.
    fn visit_seq<A: SeqAccess<'a>>(self, mut list: A) -> Result<(), A::Error> {
        if list.next_element_seed(self)?.is_some() {
            while list.next_element::<IgnoredAny>()?.is_some() {}
        }
        Ok(())
    }

    fn visit_borrowed_str<E: Error>(self, text: &'a str) -> Result<(), E> {
        self.keep(&Scalar::Text(text.into()))
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<(), E> {
        self.keep(&Scalar::Text(text.to_owned().into()))
    }

    fn visit_u64<E: Error>(self, number: u64) -> Result<(), E> {
        self.keep(&Scalar::Whole(number))
    }

    fn visit_i64<E: Error>(self, number: i64) -> Result<(), E> {
        self.visit_str(&number.to_string())
    }

    fn visit_f64<E: Error>(self, number: f64) -> Result<(), E> {
        self.keep(&Scalar::Fraction(number))
    }

    fn visit_bool<E: Error>(self, flag: bool) -> Result<(), E> {
        self.visit_str(&flag.to_string())
    }

    fn visit_unit<E: Error>(self) -> Result<(), E> {
        Ok(())
    }
}
