//! What collectors put around the lines of a log.
//!
//! In these templates, `$word` has no space in it, `$words` may, and `$time` looks like a time.

pub(super) struct Wrapper {
    pub(super) name: &'static str,
    pub(super) shape: Shape,
}

pub(super) enum Shape {
    /// The line follows this template.
    Prefix(&'static str),
    /// The same for a piece of a line, which the next one continues.
    PrefixOfPiece(&'static str),
    /// The line is this field of an object, as a string or as an object itself.
    Field(&'static str),
    /// The same, where a string of this many bytes with no newline is a piece.
    FieldInPiecesOf(&'static str, usize),
}

/// The loosest come last, so that they cut off nothing which another would have explained.
pub(super) const WRAPPERS: &[Wrapper] = &[
    // moby: daemon/logger/jsonfilelog and copier.go. Fluent Bit and Fluentd use the same name.
    Wrapper { name: "docker", shape: Shape::FieldInPiecesOf("log", 16 << 10) },
    // googleapis: logging/v2/log_entry.proto.
    Wrapper { name: "google-cloud", shape: Shape::Field("textPayload") },
    Wrapper { name: "google-cloud", shape: Shape::Field("jsonPayload") },
    // journalctl's JSON output, and Vector's log_schema.rs.
    Wrapper { name: "message", shape: Shape::Field("message") },
    Wrapper { name: "message", shape: Shape::Field("@message") },
    // Loki: pkg/logcli/output.
    Wrapper { name: "loki", shape: Shape::Field("line") },
    Wrapper { name: "loki", shape: Shape::Prefix("$time {$_} ") },
    // kubernetes: cri-client/pkg/logs/logs.go, and kubectl's logs.go.
    Wrapper { name: "cri", shape: Shape::Prefix("$time std$word F ") },
    Wrapper { name: "cri", shape: Shape::PrefixOfPiece("$time std$word P ") },
    Wrapper { name: "kubectl", shape: Shape::Prefix("[$word] ") },
    // docker/compose: cmd/formatter/logs.go.
    Wrapper { name: "compose", shape: Shape::Prefix("$word | ") },
    // rsyslog's templates.rst: RFC 5424, and RFC 3164 with the files of rsyslog and journalctl.
    Wrapper { name: "syslog", shape: Shape::Prefix("<$word>1 $time $_ $_ $_ $_ - ") },
    Wrapper { name: "syslog", shape: Shape::Prefix("<$word>1 $time $_ $_ $_ $_ [$_] ") },
    Wrapper { name: "syslog", shape: Shape::Prefix("$words: ") },
    Wrapper { name: "syslog", shape: Shape::Prefix("<$word>") },
    // Fluentd's out_file.
    Wrapper { name: "fluentd", shape: Shape::Prefix("$time\t$word\t") },
    // `docker logs -t`, `kubectl logs --timestamps` and `aws logs tail`.
    Wrapper { name: TIMESTAMP, shape: Shape::Prefix("$time ") },
    // The stream in `aws logs tail`; and in stern, the pod and the container, perhaps after the namespace.
    Wrapper { name: NAMES, shape: Shape::Prefix("$word ") },
    Wrapper { name: NAMES, shape: Shape::Prefix("$word $word ") },
    Wrapper { name: NAMES, shape: Shape::Prefix("$word $word $word ") },
];

pub(super) const TIMESTAMP: &str = "timestamp";
pub(super) const NAMES: &str = "a prefix of names";
