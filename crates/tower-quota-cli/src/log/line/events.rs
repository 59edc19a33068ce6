//! The JSON that `tracing` writes, where a request has several events and only one may count.

use std::hash::{DefaultHasher, Hash, Hasher};

use serde::{Deserialize, Serialize};

use super::format::Role::{self, *};
use super::format::Unit::*;
use super::format::{Escapes, Format, Layout};
use super::mapping::Mapping;
use super::names::{Fields, Name, Names};
use super::picked::Slot;
use super::{Unreadable, values};

pub(crate) const TRACING_NAME: &str = "tracing";

pub(crate) const NO_ENDS: Unreadable = "the logs have events, but none that ends a request. tower-http's TraceLayer writes those at DEBUG unless it is given another level. If the fields have other names, give them with --field";

/// tracing-subscriber's fmt/format/json.rs, tower-http's trace module, and OpenTelemetry's HTTP semantic
/// conventions from before and after they became stable.
pub(super) const TRACING: Format = Format {
    name: TRACING_NAME,
    covers: "Its JSON, with tower-http's or OpenTelemetry's names, as below. The time is the end",
    layouts: &[Layout::Events(&["fields.", "", "span.", "spans."])],
    fields: &[
        (Message, &["message"]),
        (SpanKind, &["otel.kind"]),
        (Role::Sign, &["name"]),
        (Client, &["client.address", "http.client_ip", "http.client.address"]),
        (
            Peer,
            &[
                "network.peer.address",
                "net.sock.peer.addr",
                "client.socket.address",
                "net.peer.ip",
                "peer_addr",
                "remote_addr",
                "remote_ip",
                "client_addr",
                "client_ip",
                "client.ip",
                "peer",
                "ip",
            ],
        ),
        (Method, &["http.request.method", "http.method", "method"]),
        (Target, &["http.target", "uri", "url.path", "url.full", "http.url", "path", "url"]),
        (Query, &["url.query"]),
        (Status, &["http.response.status_code", "http.status_code", "status", "status_code"]),
        (Host, &["server.address", "http.host", "net.host.name", "host", "headers.host"]),
        (Duration(Written), &["latency", "duration", "elapsed", "time.busy"]),
        (MoreDuration(Written), &["time.idle"]),
        (Duration(Seconds), &["http.server.request.duration"]),
        (
            Duration(Milliseconds),
            &["http.server.duration", "latency_ms", "duration_ms", "elapsed_ms"],
        ),
        (Duration(Microseconds), &["latency_us", "duration_us", "elapsed_us"]),
    ],
    headers: &["http.request.header.{}", "headers.{}", "{}.original", "http.{}", "http_{}", "{}"],
    escapes: Escapes::Backslash,
};

/// tower-http's message for a response, and tracing-subscriber's for the end of a span.
const FINISHED: &str = "finished processing request";
const CLOSE: &str = "close";
/// Their other messages, some of which come with a status or a duration.
const NEVER: [&str; 6] =
    ["started processing request", "response failed", "end of stream", "new", "enter", "exit"];

/// Why a line is taken for an event. The surest comes last.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(super) enum Sign {
    /// A field has one of OpenTelemetry's names.
    Name,
    /// It has a `timestamp` and one of `tracing`'s levels.
    Level,
    /// A field is in `fields`, `span` or `spans`.
    Prefix,
}

pub(super) struct Signs {
    pub(super) format: usize,
    by_name: Vec<Option<Sign>>,
    level: Option<Name>,
    timestamp: Option<Name>,
}

impl Signs {
    pub(super) const LEVEL: &str = "level";

    pub(super) fn new(format: usize, mapping: &Mapping, names: &Names) -> Self {
        let sign = |(name, text): (Name, &String)| {
            mapping.uses_of(name).find(|one| one.role.is_some() && one.given.is_none())?;
            match text.split_once('.')?.0 {
                "fields" | "span" | "spans" => Some(Sign::Prefix),
                _ => Some(Sign::Name),
            }
        };
        Self {
            format,
            by_name: names.all.iter().enumerate().map(sign).collect(),
            level: names.find(Self::LEVEL),
            timestamp: names.find("timestamp"),
        }
    }

    pub(super) fn find(&self, fields: &Fields<'_>) -> Option<Sign> {
        let mut surest = None;
        for (name, value) in fields {
            let is_level = Some(*name) == self.level
                && matches!(&**value, "TRACE" | "DEBUG" | "INFO" | "WARN" | "ERROR")
                && fields.iter().any(|(name, _)| Some(*name) == self.timestamp);
            let sign = if is_level { Some(Sign::Level) } else { self.by_name[*name] };
            if sign.is_some() && sign > surest {
                surest = sign;
            }
        }
        surest
    }
}

/// What shows that an event stands for a request. The best comes first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
enum Evidence {
    Finished,
    /// A request's span closes, and has its status.
    ClosedWithStatus,
    /// It has a status, and a duration or a method or path of its own.
    Response,
    Closed,
    Status,
    /// It has a method or a path of its own.
    Request,
    Duration,
    /// It is in no span, and has an address, an identity or a field that the user has named.
    Caller,
}

/// Of a log's events, only those of the lowest rank are requests.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Rank {
    evidence: Evidence,
    /// It is in a span within a request's own, such as that of a call to another service.
    is_nested: bool,
}

impl Rank {
    /// Whether such an event is worth a message if it cannot be read.
    pub(super) fn is_sure(self) -> bool {
        self.evidence <= Evidence::Response
    }

    /// Whether a handler's own events are as likely to look like this.
    pub(crate) fn is_doubtful(self) -> bool {
        self.evidence == Evidence::Duration
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Event {
    pub(crate) rank: Rank,
    /// A hash of the message, if the request is only known from a span, which all of its events share.
    pub(crate) message: Option<u64>,
}

/// What the event itself has, or its span, or the list of its spans.
#[derive(Default)]
struct Scope {
    exists: bool,
    is_http: bool,
    has_caller: bool,
    has_duration: bool,
}

impl Event {
    /// `None` if it cannot stand for a request.
    pub(super) fn new(fields: &Fields<'_>, mapping: &Mapping) -> Option<Self> {
        let [mut own, mut span, mut spans]: [Scope; 3] = Default::default();
        let (mut message, mut has_status) = ("", false);
        let (mut outer_method, mut has_two_requests) = (None, false);
        for (name, value) in fields {
            for one in mapping.uses_of(*name) {
                let prefix = one.field.split_once('.').map_or("", |(prefix, _)| prefix);
                let scope = match prefix {
                    "span" => &mut span,
                    "spans" => &mut spans,
                    _ => &mut own,
                };
                scope.exists = true;
                scope.has_caller |= one.given.is_some() || one.slot >= Slot::Extras as usize;
                match one.role {
                    Some(Message) if !prefix.starts_with("span") => message = value,
                    Some(SpanKind) if value.eq_ignore_ascii_case("client") => return None,
                    Some(Status) => has_status |= values::status(value).is_some(),
                    Some(Duration(_)) => scope.has_duration = true,
                    Some(Peer | Client) => scope.has_caller = true,
                    Some(Method | Target | Request) => scope.is_http = true,
                    _ => {}
                }
            }
            let is_outer_method = mapping
                .uses_of(*name)
                .any(|one| one.role == Some(Method) && one.field.starts_with("spans."));
            if is_outer_method {
                has_two_requests |= outer_method.replace(*name) == Some(*name);
            }
        }
        let scopes = [&own, &span, &spans];
        let has_duration = scopes.iter().any(|scope| scope.has_duration);
        // With its spans flattened, an event has their fields as its own.
        let closes_request = span.is_http || !span.exists && own.is_http;
        let evidence = match message {
            FINISHED => Evidence::Finished,
            CLOSE if closes_request && has_status => Evidence::ClosedWithStatus,
            CLOSE if closes_request => Evidence::Closed,
            _ if message == CLOSE || NEVER.contains(&message) => return None,
            _ if !scopes.iter().any(|scope| scope.is_http || scope.has_caller) => return None,
            _ if has_status && (has_duration || own.is_http) => Evidence::Response,
            _ if has_status => Evidence::Status,
            _ if own.is_http => Evidence::Request,
            _ if own.has_duration => Evidence::Duration,
            _ if own.has_caller && !span.exists && !spans.exists => Evidence::Caller,
            _ => return None,
        };
        let is_in_child = span.exists && !span.is_http && spans.is_http;
        let is_nested = has_two_requests || is_in_child && evidence != Evidence::Finished;
        let hash = || {
            let mut hasher = DefaultHasher::new();
            message.hash(&mut hasher);
            hasher.finish()
        };
        let is_shared = span.is_http || spans.is_http;
        Some(Self { rank: Rank { evidence, is_nested }, message: is_shared.then(hash) })
    }
}
