//! Common and Combined Log Format: `ip ident user [time] "request" status size "referer" "agent"`.

use jiff::civil::DateTime;
use jiff::tz::Offset;
use memchr::{memchr, memchr2, memmem};
use tower_quota::store::Micros;

use super::entry::{self, Entry, Mapping, Unreadable};

#[derive(Default)]
pub(super) struct Parser {
    /// Neighbouring lines mostly share their time, which is the slowest part to read.
    last_time: (Vec<u8>, Option<Micros>),
}

impl Parser {
    pub(super) fn parse(&mut self, line: &[u8], mapping: &Mapping) -> Result<Entry, Unreadable> {
        const NO_TIME: &str =
            "it has no time like [10/Oct/2026:13:55:36 +0000] before a quoted request";
        // The user's name comes first and may hold a "[", so the time is found from its end.
        let close = memchr(b'"', line)
            .filter(|&quote| line[..quote].ends_with(b"] "))
            .map(|quote| quote - 2);
        let close = close.or_else(|| memmem::find(line, b"] \"")).ok_or(NO_TIME)?;
        let open = memchr::memrchr(b'[', &line[..close]).ok_or(NO_TIME)?;
        if self.last_time.0 != line[open + 1..close] {
            self.last_time.0.clear();
            self.last_time.0.extend_from_slice(&line[open + 1..close]);
            self.last_time.1 = time(&self.last_time.0);
        }
        let time = self.last_time.1.ok_or(NO_TIME)?;

        // Apache's vhost_combined has the host before the address.
        let words = || line[..open].split(|&byte| byte == b' ').filter(|word| !word.is_empty());
        let vhost = words().next().filter(|first| {
            entry::address(first).is_none()
                || first.contains(&b'.') && first.contains(&b':') && words().count() > 3
        });
        let ip = words()
            .nth(vhost.is_some().into())
            .and_then(entry::address)
            .ok_or("it does not start with an address")?;

        let (request, rest) = quoted(&line[close + 2..]).ok_or("the request is cut short")?;
        let (method, request) = request
            .split_at(memchr(b' ', request).ok_or("the request is not a method and a path")?);
        let version = memchr::memrchr(b' ', request)
            .filter(|&space| space > 0 && request[space..].starts_with(b" HTTP/"));
        let target = entry::target(request[..version.unwrap_or(request.len())].trim_ascii())?;
        let status = rest
            .trim_ascii_start()
            .split(|&byte| byte == b' ')
            .next()
            .and_then(entry::status)
            .ok_or("it has no status")?;

        let extra = |name: &String| {
            let referer = || quoted(&rest[memchr(b'"', rest)?..]);
            let value = match name.as_str() {
                "user" => words().nth(2 + usize::from(vhost.is_some())),
                "request.host" => vhost,
                "request.headers.referer" => Some(referer()?.0),
                "request.headers.user-agent" => Some(quoted(referer()?.1.trim_ascii_start())?.0),
                _ => None,
            };
            value
                .filter(|value| value != b"-")
                .map(|value| String::from_utf8_lossy(value).into_owned())
        };
        Ok(Entry {
            time,
            ip,
            method: entry::method(method)?,
            target,
            status: Some(status),
            duration: None,
            extras: mapping.extras.iter().map(extra).collect(),
        })
    }
}

/// The text between a leading quote and its closing one, and what follows.
fn quoted(text: &[u8]) -> Option<(&[u8], &[u8])> {
    let (text, mut end) = (text.strip_prefix(b"\"")?, 0);
    loop {
        end += memchr2(b'"', b'\\', text.get(end..)?)?;
        if text[end] == b'"' {
            return Some((&text[..end], &text[end + 1..]));
        }
        end += 2;
    }
}

/// `10/Oct/2026:13:55:36 -0700`, or RFC 3339, which nginx can write there instead.
pub(super) fn time(text: &[u8]) -> Option<Micros> {
    let text = std::str::from_utf8(text).ok()?;
    let timestamp = match jiff::fmt::strtime::parse("%d/%b/%Y:%H:%M:%S%.f %z", text) {
        Ok(parsed) => {
            let (time, offset): (DateTime, Offset) = (parsed.to_datetime().ok()?, parsed.offset()?);
            offset.to_timestamp(time).ok()?
        }
        Err(_) => text.parse().ok()?,
    };
    timestamp.as_microsecond().try_into().ok().map(Micros)
}
