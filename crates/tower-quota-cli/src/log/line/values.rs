//! Times, addresses and the rest, as logs write them.

use std::borrow::Cow;
use std::net::IpAddr;

use jiff::civil::DateTime;
use jiff::tz::Offset;
use jiff::{SignedDuration, Timestamp};
use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, utf8_percent_encode};
use tower_quota::ClientIp;
use tower_quota::store::Micros;

use super::table::{Escapes, Unit};

/// A year, which no request takes.
const LONGEST: f64 = 366.0 * 86_400e6;

#[derive(Clone, Copy)]
pub(super) struct Time {
    pub(super) utc: Micros,
    /// Without one it is taken for UTC.
    pub(super) has_zone: bool,
    /// It is written more finely than in seconds.
    pub(super) has_fraction: bool,
}

/// A quick test of how `text` starts. An IPv4 address or a duration has a dot sooner than any time does.
#[inline]
pub(super) fn may_be_time(text: &str) -> bool {
    let text = text.strip_prefix('[').unwrap_or(text).as_bytes();
    text.len() >= 8
        && text[0].is_ascii_digit()
        && (!text[..4].contains(&b'.') || text.contains(&b'e') && !text.contains(&b' '))
}

/// A date and time, or Unix time in whichever of seconds to nanoseconds its size shows.
pub(super) fn time(text: &str) -> Option<Time> {
    let text = text.trim_matches(['[', ']']);
    if let Some(number) = number(text) {
        // From 1973 to 2191. Any other number is no time.
        let micros = [1e6, 1e3, 1.0, 1e-3]
            .into_iter()
            .map(|factor| number * factor)
            .find(|micros| (1e14..7e15).contains(micros))?;
        return Some(Time {
            utc: Micros(micros.round() as u64),
            has_zone: true,
            has_fraction: text.len() > 10,
        });
    }
    let by_pattern = |pattern| {
        let parsed = jiff::fmt::strtime::parse(pattern, text).ok()?;
        Some((
            parsed.offset().unwrap_or(Offset::UTC).to_timestamp(parsed.to_datetime().ok()?).ok()?,
            parsed.offset().is_some(),
        ))
    };
    let (timestamp, has_zone) = match text.find('/') {
        Some(..=2) => {
            ["%d/%b/%Y:%H:%M:%S%.f %z", "%d/%b/%Y:%H:%M:%S%.f"].into_iter().find_map(by_pattern)?
        }
        Some(4) => by_pattern("%Y/%m/%d %H:%M:%S%.f")?,
        _ => match text.parse::<Timestamp>() {
            Ok(timestamp) => (timestamp, true),
            Err(_) => (
                Offset::UTC
                    .to_timestamp(text.parse::<DateTime>().ok().filter(|_| text.contains(':'))?)
                    .ok()?,
                false,
            ),
        },
    };
    Some(Time {
        utc: Micros(timestamp.as_microsecond().try_into().ok()?),
        has_zone,
        has_fraction: text.contains('.'),
    })
}

fn number(text: &str) -> Option<f64> {
    text.parse().ok().filter(|number: &f64| number.is_finite() && *number >= 0.0)
}

impl Unit {
    pub(super) fn name(self) -> &'static str {
        ["seconds", "milliseconds", "microseconds", "nanoseconds"][self as usize]
    }
}

/// A number of `unit`s, or a span that has its own, such as `0.005s`.
pub(super) fn duration(text: &str, unit: Unit) -> Option<Micros> {
    let micros = match (number(text), text.strip_suffix('s').and_then(number)) {
        (Some(number), _) => number * [1e6, 1e3, 1.0, 1e-3][unit as usize],
        (_, Some(seconds)) => seconds * 1e6,
        _ => text.parse::<SignedDuration>().ok()?.as_micros() as f64,
    };
    (0.0..LONGEST).contains(&micros).then(|| Micros(micros.round() as u64))
}

/// The last address in `X-Forwarded-For`.
pub(super) fn nearest(list: &str) -> Option<IpAddr> {
    list.rsplit(',').find_map(|entry| ClientIp::parse_address(entry.trim(), false))
}

pub(super) fn method(text: &str) -> Option<Cow<'_, str>> {
    let is_word = text.starts_with(|c: char| c.is_ascii_alphabetic())
        && text.bytes().all(|byte| byte.is_ascii_alphabetic() || byte == b'-');
    is_word.then(|| {
        if text.bytes().any(|byte| byte.is_ascii_lowercase()) {
            text.to_ascii_uppercase().into()
        } else {
            text.into()
        }
    })
}

/// The method and the target of `GET /path HTTP/1.1`.
pub(super) fn request_line(text: &str) -> Option<(&str, &str)> {
    let (first, last) =
        (text.bytes().position(|byte| byte == b' ')?, text.bytes().rposition(|byte| byte == b' ')?);
    let has_version = last > first && (text[last..].starts_with(" HTTP/") || &text[last..] == " -");
    Some((&text[..first], text[first..if has_version { last } else { text.len() }].trim_ascii()))
}

/// A log has what the client sent, which need not be a valid URI.
pub(super) fn target<'a>(text: &'a str, query: Option<&str>) -> Option<Cow<'a, str>> {
    const FORBIDDEN: &AsciiSet = &CONTROLS.add(b' ').add(b'"').add(b'<').add(b'>').add(b'`');
    let mut target = Cow::from(utf8_percent_encode(text, FORBIDDEN));
    if let Some(query) = query.filter(|_| !text.contains('?')) {
        target =
            format!("{target}?{}", utf8_percent_encode(query.trim_start_matches('?'), FORBIDDEN))
                .into();
    }
    let is_valid =
        target.starts_with('/') && target.len() < 60_000 || http::Uri::try_from(&*target).is_ok();
    is_valid.then_some(target)
}

pub(super) fn status(text: &str) -> Option<u16> {
    text.trim_end_matches(".0").parse().ok().filter(|status| (100..1000).contains(status))
}

/// Undoes nginx's and Apache's `\xHH`, `\"` and `\\`, and JSON's `\/`.
pub(super) fn without_backslashes(text: &str) -> Cow<'_, str> {
    if memchr::memchr(b'\\', text.as_bytes()).is_none() {
        return text.into();
    }
    let (mut plain, mut rest) = (Vec::new(), text.as_bytes());
    while let [first, after @ ..] = rest {
        let hex = || {
            u8::from_str_radix(str::from_utf8(after.strip_prefix(b"x")?.get(..2)?).ok()?, 16).ok()
        };
        let (byte, length) = match (first, after) {
            (b'\\', [second @ (b'"' | b'\\' | b'/'), ..]) => (*second, 2),
            (b'\\', _) => hex().map_or((*first, 1), |byte| (byte, 4)),
            _ => (*first, 1),
        };
        plain.push(byte);
        rest = &rest[length..];
    }
    String::from_utf8_lossy(&plain).into_owned().into()
}

pub(super) fn header(text: &str, escapes: Escapes) -> Cow<'_, str> {
    match escapes {
        Escapes::Percent => percent_decode_str(text).decode_utf8_lossy(),
        Escapes::Plus if text.contains('+') => text.replace('+', " ").into(),
        Escapes::Plus | Escapes::Backslash => text.into(),
    }
}

/// Drops the colour codes that Compose and stern write.
pub(super) fn without_colours(line: &str) -> Cow<'_, str> {
    if memchr::memchr(0x1b, line.as_bytes()).is_none() {
        return line.into();
    }
    let mut pieces = line.split("\x1b[");
    let first = pieces.next().unwrap_or_default().to_owned();
    let after_code = |piece| {
        str::trim_start_matches(piece, |c: char| c.is_ascii_digit() || c == ';')
            .strip_prefix('m')
            .unwrap_or(piece)
    };
    pieces.fold(first, |plain, piece| plain + after_code(piece)).into()
}
