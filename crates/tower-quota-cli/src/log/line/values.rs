//! Times, addresses and the rest, as logs write them.

use std::borrow::Cow;
use std::net::{IpAddr, Ipv6Addr};

use jiff::civil::DateTime;
use jiff::tz::Offset;
use jiff::{SignedDuration, Timestamp};
use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, utf8_percent_encode};
use tower_quota::ClientIp;
use tower_quota::store::Micros;

use super::format::{Escapes, Unit};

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
    match text {
        [b'0'..=b'9', _, _, _, _, _, _, _, ..] => {
            !text[..4].contains(&b'.') || text.contains(&b'e') && !text.contains(&b' ')
        }
        _ => is_ctime(text),
    }
}

/// Whether it starts as C's `ctime` writes a time: `Mon Dec  7 11:05:00 2026`.
#[inline]
fn is_ctime(text: &[u8]) -> bool {
    matches!(text, [b'A'..=b'Z', _, _, b' ', b'A'..=b'Z', _, _, b' ', ..])
}

/// A date and time, or Unix time in whichever of seconds to nanoseconds its size shows.
pub(super) fn time(text: &str) -> Option<Time> {
    let text = text.strip_prefix('[').unwrap_or(text);
    let text = text.strip_suffix(']').unwrap_or(text);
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
    let by_pattern = |pattern, text| {
        let parsed = jiff::fmt::strtime::parse(pattern, text).ok()?;
        Some((
            parsed.offset().unwrap_or(Offset::UTC).to_timestamp(parsed.to_datetime().ok()?).ok()?,
            parsed.offset().is_some(),
        ))
    };
    let (timestamp, has_zone) = match text.find('/') {
        Some(..=2) => by_pattern("%d/%b/%Y:%H:%M:%S%.f %z", text)
            .or_else(|| by_pattern("%d/%b/%Y:%H:%M:%S%.f", text))?,
        Some(4) => by_pattern("%Y/%m/%d %H:%M:%S%.f", text)?,
        None if is_ctime(text.as_bytes()) => by_pattern("%b %e %H:%M:%S%.f %Y", &text[4..])?,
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
        ["seconds", "milliseconds", "microseconds", "nanoseconds", "the unit that it names"]
            [self as usize]
    }
}

/// A number of `unit`s, or a span that has its own, such as `0.005s`.
pub(super) fn duration(text: &str, unit: Unit) -> Option<Micros> {
    // The first `μ` is the Greek letter and the second the micro sign.
    const SUFFIXES: [(&str, f64); 6] =
        [("s", 1e6), ("ms", 1e3), ("μs", 1.0), ("µs", 1.0), ("us", 1.0), ("ns", 1e-3)];
    let with_suffix = |(suffix, factor): (&str, f64)| {
        Some(number(text.strip_suffix(suffix)?.trim_end())? * factor)
    };
    let micros = match number(text) {
        Some(number) => number * [1e6, 1e3, 1.0, 1e-3].get(unit as usize)?,
        None => SUFFIXES
            .into_iter()
            .find_map(with_suffix)
            .or_else(|| Some(text.parse::<SignedDuration>().ok()?.as_micros() as f64))?,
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
    let is_blank = |byte| matches!(byte, b' ' | b'\t');
    let (first, last) = (text.bytes().position(is_blank)?, text.bytes().rposition(is_blank)?);
    let version = &text[last + 1..];
    let has_version = last > first && (version.starts_with("HTTP/") || version == "-");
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
    // A `StatusCode` is displayed as `200 OK`, and some write each number as `200.0`.
    let has_tail = matches!(text.as_bytes(), [_, _, _, b' ', ..] | [_, _, _, b'.', b'0']);
    let number = if has_tail { &text[..3] } else { text };
    number.parse().ok().filter(|status| (100..1000).contains(status))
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

/// As in a `Host` header, where an IPv6 address has brackets.
pub(super) fn host(text: &str) -> Cow<'_, str> {
    if text.parse::<Ipv6Addr>().is_ok() { format!("[{text}]").into() } else { text.into() }
}

/// As cookie libraries read a value: without its quotes, and percent-decoded.
pub(super) fn cookie(text: &str) -> Cow<'_, str> {
    let unquoted = text.strip_prefix('"').and_then(|text| text.strip_suffix('"'));
    percent_decode_str(unquoted.unwrap_or(text)).decode_utf8_lossy()
}

/// Makes each run of spaces and tabs one space, except within quotes.
pub(super) fn with_single_spaces(line: &str) -> String {
    let mut even = String::with_capacity(line.len());
    let (mut is_quoted, mut is_escaped) = (false, false);
    for c in line.chars() {
        if is_quoted || !matches!(c, ' ' | '\t') {
            even.push(c);
        } else if !even.ends_with(' ') {
            even.push(' ');
        }
        is_quoted ^= c == '"' && !is_escaped;
        is_escaped = c == '\\' && !is_escaped;
    }
    even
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
