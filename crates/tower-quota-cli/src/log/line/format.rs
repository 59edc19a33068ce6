//! What a row of the table of formats says.

pub(super) struct Format {
    pub(super) name: &'static str,
    /// Which logs it reads, for `--help`.
    pub(super) covers: &'static str,
    pub(super) layouts: &'static [Layout],
    /// What each field is. Of two with one role, the earlier counts. Letter case is free, and `-` is `_`.
    pub(super) fields: &'static [(Role, &'static [&'static str])],
    /// The fields that hold a request's header, with `{}` for its name.
    pub(super) headers: &'static [&'static str],
    pub(super) escapes: Escapes,
}

pub(super) enum Layout {
    Json,
    /// A line starts as the template says, and may go on with each of `optional` in turn. It holds
    /// `mark`, which spares other lines the template.
    Text {
        mark: &'static str,
        template: &'static str,
        optional: &'static [&'static str],
    },
    /// Columns, as a `#Fields:` line names them. One of these marks is in `#Software:`, or with no such line in that one.
    W3c(&'static [&'static str]),
    /// JSON with many events for each request, whose fields may have any of these prefixes.
    Events(&'static [&'static str]),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Role {
    Start,
    End,
    /// The day, in UTC, of a time that has none.
    Date,
    /// The address at the other end of the connection.
    Peer,
    /// The same, which always ends in a port.
    PeerAndPort,
    /// The same at a CDN's edge, which adds it to `X-Forwarded-For` before any server sees that.
    Viewer,
    /// The client, as the server has worked it out.
    Client,
    Forwarded,
    /// `GET /path HTTP/1.1`.
    Request,
    Method,
    Target,
    Query,
    Status,
    Host,
    Duration(Unit),
    /// Further parts of the duration, all of which count.
    MoreDuration(Unit),
    /// It only shows which format a line is in.
    Sign,
    /// A line is a request only if this field is absent or starts so.
    Only(&'static str),
    /// What an event says.
    Message,
    /// OpenTelemetry's word for whether a request is served or sent.
    SpanKind,
}

/// What a bare number counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Unit {
    Seconds,
    Milliseconds,
    Microseconds,
    Nanoseconds,
    /// Nothing: the value has to name its unit, as in `12 ms`.
    Written,
}

/// How values are written outside JSON.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Escapes {
    Backslash,
    /// Headers are percent-encoded.
    Percent,
    /// A space in a header is `+`.
    Plus,
}
