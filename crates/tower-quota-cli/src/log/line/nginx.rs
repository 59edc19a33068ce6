//! nginx's variables, and a `log_format` as it stands in its configuration.

use super::format::Role::*;
use super::format::Unit::*;
use super::format::{Escapes, Format, Layout};

/// nginx's variables, and the names that they commonly get in JSON, as in ingress-nginx's configmap.md.
pub(super) const NGINX: Format = Format {
    name: "nginx-json",
    covers: "JSON with nginx's variables as names, or the usual short ones",
    layouts: &[Layout::Json],
    fields: &[
        (End, &["msec", "time_iso8601", "time_local", "time", "timestamp", "@timestamp", "ts"]),
        (PeerAndPort, &["remote_addr_and_port"]),
        (
            Peer,
            &[
                "remote_addr",
                "remote_ip",
                "remoteIP",
                "remoteAddr",
                "client_ip",
                "clientip",
                "client",
                "remote",
                "ip",
                "proxy_protocol_addr",
                "http_x_real_ip",
            ],
        ),
        (
            Forwarded,
            &[
                "http_x_forwarded_for",
                "proxy_add_x_forwarded_for",
                "x_forwarded_for",
                "x_forward_for",
                "forwarded_for",
                "xff",
            ],
        ),
        (Request, &["request"]),
        (Method, &["request_method", "requestMethod", "method"]),
        (Target, &["request_uri", "requestUri", "uri", "path", "url", "document_uri"]),
        (Query, &["args", "query_string", "request_query"]),
        (Status, &["status", "response", "status_code", "response_status", "code"]),
        (Host, &["host", "http_host", "vhost", "server_name"]),
        (Duration(Seconds), &["request_time", "rt", "duration"]),
        (Duration(Milliseconds), &["duration_ms", "request_time_ms"]),
    ],
    headers: &["http_{}", "{}"],
    escapes: Escapes::Backslash,
};

/// A `log_format` that the user has given.
pub(super) const LOG_FORMAT: Format = Format { name: "log_format", layouts: &[], ..NGINX };

/// The template in a whole directive, in its quoted strings alone, or in `given` as it is.
pub(super) fn template(given: &str) -> Result<String, &'static str> {
    let given = given.trim();
    let starts_with_name =
        given.split_whitespace().next().is_some_and(|word| !word.contains(['$', '"', '{', '[']))
            && (given.contains('\'')
                || given.split_whitespace().nth(1).is_some_and(|word| word.starts_with('"'))
                    && given.ends_with(['"', ';']));
    let template = if given.starts_with("log_format") || given.starts_with('\'') || starts_with_name
    {
        strings(given)?
    } else {
        given.replace("\\t", "\t")
    };
    // These have no text between them that could say where each ends.
    let template = ["$args", "$query_string"].iter().fold(template, |template, query| {
        template.replace(&format!("$uri$is_args{query}"), "$request_uri")
    });
    Ok(template.replace("$remote_addr:$remote_port", "$remote_addr_and_port"))
}

/// Joins the directive's strings. Its other words hold no variable.
fn strings(directive: &str) -> Result<String, &'static str> {
    let (mut template, mut chars) = (String::new(), directive.chars().peekable());
    while let Some(first) = chars.next() {
        match first {
            ';' => break,
            '#' => drop(chars.find(|&c| c == '\n')),
            '\'' | '"' => loop {
                template.push(match chars.next().ok_or("a quote is not closed")? {
                    c if c == first => break,
                    '\\' => match chars.next_if(|c| matches!(c, '\'' | '"' | '\\' | 't' | 'n')) {
                        Some('t') => '\t',
                        Some('n') => '\n',
                        escaped => escaped.unwrap_or('\\'),
                    },
                    c => c,
                });
            },
            _ if first.is_whitespace() => {}
            _ => {
                let rest =
                    std::iter::from_fn(|| chars.next_if(|&c| !c.is_whitespace() && c != ';'));
                let word: String = [first].into_iter().chain(rest).collect();
                if word.contains('$') {
                    template += &word;
                }
            }
        }
    }
    Ok(template)
}
