//! The tables of formats, wrappers, directives and fields, as rows for `replay --help`.

use super::apache::{self, LOG_FORMAT};
use super::events::TRACING;
use super::format::{Role, Unit};
use super::mapping::{FIELDS, ROLES};
use super::table::FORMATS;
use super::wrappers::{Shape, WRAPPERS};

/// A name and its text.
type Rows = Vec<(String, String)>;

/// `None` for a field that only helps to read the others.
fn purpose(role: Role) -> Option<&'static str> {
    Some(match role {
        Role::Start => "start",
        Role::End => "end",
        Role::Peer | Role::PeerAndPort | Role::Viewer => "peer",
        Role::Client => "client",
        Role::Forwarded => "X-Forwarded-For",
        Role::Request => "request line",
        Role::Method => "method",
        Role::Target => "path",
        Role::Query => "query",
        Role::Status => "status",
        Role::Host => "host",
        Role::Duration(Unit::Seconds) => "duration in s",
        Role::Duration(Unit::Milliseconds) => "duration in ms",
        Role::Duration(Unit::Microseconds) => "duration in us",
        Role::Duration(Unit::Nanoseconds) => "duration in ns",
        Role::Duration(Unit::Written) => "duration and unit",
        Role::MoreDuration(_) => "added to that",
        Role::Date | Role::Sign | Role::Only(_) | Role::Message | Role::SpanKind => return None,
    })
}

/// What each format covers, and its usual fields for the time, the client and the duration.
pub(crate) fn formats() -> Rows {
    let mut rows = Rows::new();
    for format in FORMATS {
        rows.push((format.name.to_owned(), format.covers.to_owned()));
        // The fields of `tracing` have a table of their own.
        if format.name != TRACING.name {
            let fields: Vec<_> = format.fields.iter().filter_map(usual_field).collect();
            rows.push((String::new(), fields.join("; ")));
        }
    }
    rows
}

fn usual_field(&(role, names): &(Role, &[&str])) -> Option<String> {
    let shown = match role {
        Role::Start | Role::End => 3,
        Role::Peer | Role::Viewer | Role::Client | Role::Forwarded | Role::Duration(_) => 1,
        // nginx has no such variable: the reader joins two.
        Role::PeerAndPort if names == ["remote_addr_and_port"] => return None,
        Role::PeerAndPort | Role::MoreDuration(_) => names.len(),
        _ => return None,
    };
    Some(format!("{}: {}", purpose(role)?, names[..shown.min(names.len())].join(", ")))
}

pub(crate) fn wrappers() -> Rows {
    let mut names: Vec<_> = WRAPPERS.iter().map(|wrapper| wrapper.name).collect();
    names.dedup();
    let fields = WRAPPERS.iter().filter_map(|wrapper| match wrapper.shape {
        Shape::Field(field) | Shape::FieldInPiecesOf(field, _) => Some(field),
        Shape::Prefix(_) | Shape::PrefixOfPiece(_) => None,
    });
    vec![
        ("in the report".to_owned(), names.join(", ")),
        ("fields of JSON".to_owned(), fields.collect::<Vec<_>>().join(", ")),
    ]
}

pub(crate) fn tracing() -> Rows {
    let row =
        |&(role, names): &(Role, &[&str])| Some((purpose(role)?.to_owned(), names.join(", ")));
    let headers = ("a header".to_owned(), TRACING.headers.join(", ").replace("{}", "NAME"));
    TRACING.fields.iter().filter_map(row).chain([headers]).collect()
}

pub(crate) fn directives() -> Rows {
    let (mut rest, mut rows) = (apache::all_directives(), Rows::new());
    let mut add = |purpose: &str, variables: &[&str]| {
        let mut found = Vec::new();
        for &variable in variables {
            let gives_it = |text: &mut String| apache::variable(text).as_deref() == Some(variable);
            found.extend(rest.extract_if(.., gives_it));
        }
        if !found.is_empty() {
            rows.push((purpose.to_owned(), found.join(" ")));
        }
    };
    for &(role, variables) in LOG_FORMAT.fields {
        if let Some(purpose) = purpose(role) {
            add(purpose, variables);
        }
    }
    add("a header", &["http_NAME"]);
    add("a cookie", &["cookie_NAME"]);
    rows.push(("for --field".to_owned(), rest.join(" ")));
    rows
}

pub(crate) fn fields() -> Rows {
    let row = |(name, role): (&str, Role)| Some((name.to_owned(), purpose(role)?.to_owned()));
    FIELDS.into_iter().zip(ROLES).filter_map(row).collect()
}
