//! A `LogFormat`, as it stands in Apache's configuration.

use super::clock::{Clock, TIMES, Times};
use super::format::Role::*;
use super::format::Unit::*;
use super::format::{Escapes, Format};
use super::kind::Kind;
use super::names::Names;
use super::template::{Outline, Placeholder};

/// mod_remoteip takes the proxies' entries off `X-Forwarded-For`, so what it puts in `%a` and `%h` is the peer
/// that goes with the rest of the header.
pub(super) const LOG_FORMAT: Format = Format {
    name: "LogFormat",
    covers: "A format that the user has given",
    layouts: &[],
    fields: &[
        (Start, &[TIMES[0]]),
        (End, &[TIMES[1]]),
        (PeerAndPort, &["remote_addr_and_port"]),
        (Peer, &["remote_addr", "remote_host", "peer_addr", "peer_host", "http_x_real_ip"]),
        (Request, &["request"]),
        (Method, &["request_method"]),
        (Target, &["request_uri", "uri"]),
        (Query, &["query_string"]),
        (Status, &["status", "original_status"]),
        (Host, &["http_host", "host", "server_name"]),
        (Duration(Microseconds), &["request_time_us"]),
        (Duration(Milliseconds), &["request_time_ms"]),
        (Duration(Seconds), &["request_time"]),
    ],
    headers: &["http_{}"],
    escapes: Escapes::Backslash,
};

/// The directives of mod_log_config, mod_logio and mod_ssl: the letter, the word in braces, and the
/// variable. The first row that fits counts. `*` is any word, which takes the place of `{}`.
const DIRECTIVES: &[(&str, &str, &str)] = &[
    ("a", "c", "peer_addr"),
    ("a", "", "remote_addr"),
    ("A", "", "server_addr"),
    ("b", "", "body_bytes_sent"),
    ("B", "", "body_bytes_sent"),
    ("c", "*", "ssl_{}"),
    ("C", "*", "cookie_{}"),
    ("D", "", "request_time_us"),
    ("e", "*", "env_{}"),
    ("f", "", "request_filename"),
    ("h", "c", "peer_host"),
    ("h", "", "remote_host"),
    ("H", "", "server_protocol"),
    ("i", "*", "http_{}"),
    ("I", "", "bytes_received"),
    ("k", "", "connection_requests"),
    ("l", "", "remote_logname"),
    ("L", "*", "log_id"),
    ("m", "", "request_method"),
    ("n", "*", "note_{}"),
    ("o", "*", "sent_http_{}"),
    ("O", "", "bytes_sent"),
    ("p", "remote", "remote_port"),
    ("p", "*", "server_port"),
    ("P", "*", "pid"),
    ("q", "", "query_string"),
    ("r", "", "request"),
    ("R", "", "handler"),
    ("s", "", "status"),
    ("S", "", "bytes_transferred"),
    ("t", "", TIMES[0]),
    ("T", "us", "request_time_us"),
    ("T", "ms", "request_time_ms"),
    ("T", "s", "request_time"),
    ("T", "", "request_time"),
    ("u", "", "remote_user"),
    ("U", "", "uri"),
    ("v", "", "server_name"),
    ("V", "", "host"),
    ("x", "*", "ssl_{}"),
    ("X", "", "connection_status"),
    ("^FB", "", "first_byte_time"),
    ("^ti", "*", "trailer_{}"),
    ("^to", "*", "sent_trailer_{}"),
];

/// Neighbours that are read as one variable, since the text between them does not show where the first ends.
const JOINED: &[(&str, &str, &str, &str)] = &[
    ("uri", "", "query_string", "request_uri"),
    ("remote_addr", ":", "remote_port", "remote_addr_and_port"),
    ("remote_host", ":", "remote_port", "remote_addr_and_port"),
    ("server_name", ":", "server_port", "server_name"),
    ("host", ":", "server_port", "host"),
];

const KEYWORDS: [&str; 3] = ["LogFormat", "CustomLog", "GlobalLog"];

pub(super) struct LogFormat {
    pub(super) outline: Outline,
    pub(super) clocks: Vec<Clock>,
    /// The directives that are logged only for some statuses, each with its variable.
    pub(super) conditional: Vec<(String, String)>,
}

/// Whether `given` is Apache's. Either server's format may have the other's sign as plain text.
pub(super) fn is_format(given: &str) -> bool {
    keyword(given).is_some()
        || !given.trim_start().starts_with("log_format")
            && given.matches('%').count() > given.matches('$').count()
}

/// The variable of a lone directive, such as `%{X-Tenant}i`.
pub(super) fn variable(text: &str) -> Option<String> {
    Directive::new(text).filter(|directive| directive.written == text)?.variable()
}

/// Each directive as it is written, with `NAME` for any word that it needs.
pub(super) fn all_directives() -> Vec<String> {
    let written = |&(letter, word, variable): &(&str, &str, &str)| match word {
        "*" if variable.contains("{}") => format!("%{{NAME}}{letter}"),
        "*" | "" => format!("%{letter}"),
        word => format!("%{{{word}}}{letter}"),
    };
    DIRECTIVES.iter().map(written).chain(["%>s".to_owned()]).collect()
}

pub(super) fn read(given: &str, names: &mut Names) -> Result<LogFormat, String> {
    let template = without_escapes(template(&given.replace("\\\r\n", "").replace("\\\n", ""))?);
    let (mut outline, mut times, mut conditional) =
        (Outline::default(), Times::default(), Vec::new());
    let mut rest = template.trim();
    while let Some(percent) = rest.find('%') {
        outline.end().push_str(&rest[..percent]);
        rest = &rest[percent..];
        let unknown = || {
            let written = Directive::new(rest).map(|directive| directive.written);
            format!(
                "{} is no directive of Apache's LogFormat; write %% for a percent sign",
                written.unwrap_or(rest).trim_end()
            )
        };
        let directive = Directive::new(rest).ok_or_else(unknown)?;
        match directive.letter {
            "%" => outline.end().push('%'),
            "t" => times.add(directive.word, &mut outline)?,
            _ => {
                let name = directive.variable().ok_or_else(unknown)?;
                if directive.is_conditional {
                    conditional.push((directive.written.to_owned(), name.clone()));
                }
                add(name, &mut outline);
            }
        }
        rest = &rest[directive.written.len()..];
    }
    outline.end().push_str(rest);
    let has_duration = outline.variables.iter().any(|one| one.name.starts_with("request_time_"));
    let clocks = times.finish(&mut outline, has_duration, names)?;
    Ok(LogFormat { outline, clocks, conditional })
}

fn add(name: String, outline: &mut Outline) {
    if let Some(last) = outline.variables.last_mut()
        && let Some((.., both)) = JOINED.iter().find(|&&(one, between, other, _)| {
            (one, between, other) == (&last.name, &last.end, &name)
        })
    {
        *last = Placeholder { name: (*both).to_owned(), ..Placeholder::default() };
        return;
    }
    let kind = match &*name {
        "remote_host" | "peer_host" => Some(Kind::AddressOrName),
        "query_string" => Some(Kind::Query),
        _ => None,
    };
    outline.variables.push(Placeholder { name, kind, ..Placeholder::default() });
}

struct Directive<'a> {
    written: &'a str,
    letter: &'a str,
    /// What is in braces.
    word: &'a str,
    /// It has `>`, for the request after any internal redirects.
    is_final: bool,
    is_conditional: bool,
}

impl<'a> Directive<'a> {
    /// The one at the start of `text`, if that is whole.
    fn new(text: &'a str) -> Option<Self> {
        let (mut rest, mut word) = (text.strip_prefix('%')?, "");
        let (mut is_final, mut is_conditional) = (false, false);
        let length = loop {
            match rest.chars().next()? {
                '{' => {
                    (word, rest) = rest[1..].split_once('}')?;
                    continue;
                }
                '>' => is_final = true,
                '0'..='9' => is_conditional = true,
                '<' | '!' | ',' => {}
                '^' => break 3,
                letter => break letter.len_utf8(),
            }
            rest = &rest[1..];
        };
        let letter = rest.get(..length)?;
        let written = &text[..text.len() - rest.len() + length];
        Some(Self { written, letter, word, is_final, is_conditional })
    }

    fn variable(&self) -> Option<String> {
        let fits = |&&(letter, word, name): &&(&str, &str, &str)| {
            let is_any = word == "*" && !(self.word.is_empty() && name.contains("{}"));
            letter == self.letter && (is_any || word.eq_ignore_ascii_case(self.word))
        };
        Some(match DIRECTIVES.iter().find(fits)?.2 {
            "status" if !self.is_final => "original_status".to_owned(),
            name => name.replace("{}", self.word),
        })
    }
}

/// The keyword of a whole directive, and what follows it.
fn keyword(given: &str) -> Option<(&'static str, &str)> {
    let (first, rest) = given.trim_start().split_once(char::is_whitespace)?;
    Some((KEYWORDS.into_iter().find(|keyword| keyword.eq_ignore_ascii_case(first))?, rest.trim()))
}

/// The format in a whole directive, in its quoted string with any nickname, or in `given` as it is.
fn template(given: &str) -> Result<&str, &'static str> {
    const UNCLOSED: &str = "a quote is not closed";
    let template = match keyword(given) {
        // Up to the last quote, since a shell may have taken the backslashes off those within.
        Some(("LogFormat", rest)) if rest.starts_with(['"', '\'']) => {
            rest[1..].rsplit_once(&rest[..1]).ok_or(UNCLOSED)?.0
        }
        Some(("LogFormat", rest)) => argument(rest).ok_or(UNCLOSED)?.0,
        Some((_, rest)) => {
            argument(rest).and_then(|(_file, rest)| argument(rest)).ok_or(UNCLOSED)?.0
        }
        None => match argument(given).filter(|_| given.trim_start().starts_with(['"', '\''])) {
            Some((template, nickname)) if !nickname.contains('%') => template,
            _ => given,
        },
    };
    if !template.contains('%') {
        return Err("it has only a nickname; give the LogFormat that defines it");
    }
    Ok(template)
}

/// The first of a directive's arguments without its quotes, and the rest.
fn argument(text: &str) -> Option<(&str, &str)> {
    let text = text.trim_start();
    let Some(quoted) = text.strip_prefix(['"', '\'']) else {
        return Some(text.split_once(char::is_whitespace).unwrap_or((text, "")));
    };
    let mut is_escaped = false;
    let end = quoted.bytes().position(|byte| {
        let is_end = byte == text.as_bytes()[0] && !is_escaped;
        is_escaped = byte == b'\\' && !is_escaped;
        is_end
    })?;
    Some((&quoted[..end], &quoted[end + 1..]))
}

fn without_escapes(template: &str) -> String {
    let (mut plain, mut chars) = (String::new(), template.chars().peekable());
    while let Some(first) = chars.next() {
        plain.push(match chars.next_if(|c| first == '\\' && "\"'\\tnr".contains(*c)) {
            Some('t') => '\t',
            Some('n') => '\n',
            Some('r') => '\r',
            escaped => escaped.unwrap_or(first),
        });
    }
    plain
}
