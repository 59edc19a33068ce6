//! The formats of access logs.
//!
//! A template is written as for nginx's `log_format`. It has three variables of its own: `$pairs` is
//! the rest of the line as `name=value`, `$json` the rest as an object, and `$_` is left unread. A space in a
//! template with no tabs stands for any run of spaces and tabs.

use super::events::TRACING;
use super::format::Role::{self, *};
use super::format::Unit::{self, *};
use super::format::{Escapes, Format, Layout};
use super::nginx::NGINX;

const fn text(
    mark: &'static str,
    template: &'static str,
    optional: &'static [&'static str],
) -> Layout {
    Layout::Text { mark, template, optional }
}

/// Text layouts are tried in this order. Of the JSON ones, the one counts that has most of a line's fields
/// to itself, or else the last.
pub(super) const FORMATS: &[Format] = &[
    // "Access logs for your Application Load Balancer" and "... Classic Load Balancer", in AWS's guides.
    Format {
        name: "alb",
        covers: "AWS's Application Load Balancer",
        layouts: &[text(
            "",
            r#"$alb_type $time $elb $client $target $request_time $target_time $response_time $status $_ $bytes_received $bytes_sent "$request""#,
            &[
                r#" "$http_user_agent""#,
                r#" $_ $_ $target_group "$trace_id" "$domain_name" "$_" $_ $request_creation_time"#,
            ],
        )],
        fields: &[
            (Start, &["request_creation_time"]),
            (End, &["time"]),
            (PeerAndPort, &["client"]),
            (Request, &["request"]),
            (Status, &["status"]),
            (Duration(Seconds), &["target_time"]),
            (MoreDuration(Seconds), &["request_time", "response_time"]),
        ],
        headers: &["http_{}"],
        escapes: Escapes::Backslash,
    },
    Format {
        name: "elb",
        covers: "AWS's Classic Load Balancer",
        layouts: &[text(
            "Z ",
            r#"$time $elb $client $backend $request_time $backend_time $response_time $status $_ $bytes_received $bytes_sent "$request""#,
            &[r#" "$http_user_agent""#],
        )],
        fields: &[
            (Start, &["time"]),
            (PeerAndPort, &["client"]),
            (Request, &["request"]),
            (Status, &["status"]),
            (Duration(Seconds), &["backend_time"]),
            (MoreDuration(Seconds), &["request_time", "response_time"]),
        ],
        headers: &["http_{}"],
        escapes: Escapes::Backslash,
    },
    // "Standard logging reference", in CloudFront's guide. The template is for lines without their header.
    Format {
        name: "cloudfront",
        covers: "Standard logs, as text or JSON",
        layouts: &[
            Layout::W3c(&["x-edge-", "x-host-header", "timestamp(ms)"]),
            Layout::Json,
            text(
                "\t",
                "$date\t$time\t$_\t$_\t${c-ip}\t${cs-method}\t${cs(Host)}\t${cs-uri-stem}\t${sc-status}",
                &[
                    "\t${cs(Referer)}\t${cs(User-Agent)}\t${cs-uri-query}\t$_\t$_\t$_\t${x-host-header}\t$_\t$_\t${time-taken}\t${x-forwarded-for}",
                ],
            ),
        ],
        fields: &[
            (Date, &["date"]),
            (End, &["timestamp(ms)", "time", "timestamp"]),
            (Viewer, &["c-ip"]),
            (Forwarded, &["x-forwarded-for"]),
            (Method, &["cs-method"]),
            (Target, &["cs-uri-stem"]),
            (Query, &["cs-uri-query"]),
            (Status, &["sc-status"]),
            (Host, &["x-host-header", "cs(Host)"]),
            (Duration(Seconds), &["time-taken"]),
        ],
        headers: &["cs({})"],
        escapes: Escapes::Percent,
    },
    // "W3C Logging", in Microsoft's documentation of Win32.
    Format {
        name: "iis",
        covers: "A log of Microsoft's with a #Fields: line",
        layouts: &[Layout::W3c(&[
            "Microsoft",
            "sc-substatus",
            "sc-win32-status",
            "s-sitename",
            "s-port",
        ])],
        fields: &w3c(Milliseconds),
        headers: &["cs({})", "{}"],
        escapes: Escapes::Plus,
    },
    // "Extended Log File Format", W3C working draft WD-logfile-960323.
    Format {
        name: "w3c",
        covers: "Any other log with a #Fields: line",
        layouts: &[Layout::W3c(&[""])],
        fields: &w3c(Seconds),
        headers: &["cs({})", "{}"],
        escapes: Escapes::Plus,
    },
    // HAProxy's doc/configuration.txt, "HTTP log format". Captured headers have no names.
    Format {
        name: "haproxy",
        covers: "httplog and httpslog. A captured header with addresses is X-Forwarded-For",
        layouts: &[
            text(
                "} \"",
                r#"$client [$time] $frontend $backend $_/$_/$_/$_/$Ta $status $bytes_sent {$captured}$_"$request""#,
                &[],
            ),
            text(
                "/",
                r#"$client [$time] $frontend $backend $_/$_/$_/$_/$Ta $status $bytes_sent "$request""#,
                &[],
            ),
        ],
        fields: &[
            (Start, &["time"]),
            (PeerAndPort, &["client"]),
            (Forwarded, &["captured"]),
            (Request, &["request"]),
            (Status, &["status"]),
            (Duration(Milliseconds), &["Ta"]),
        ],
        headers: &[],
        escapes: Escapes::Backslash,
    },
    // Envoy's "Access logging"; Istio's telemetry_logging.go; Envoy Gateway's and Contour's accesslog.go.
    Format {
        name: "envoy",
        covers: "Envoy, Istio, Contour and Envoy Gateway, as text or JSON",
        layouts: &[
            text(
                "Z] ",
                r#"[$start_time] "$request" $response_code $_ $bytes_received $bytes_sent $duration $_ "$x_forwarded_for""#,
                ENVOY_TAIL,
            ),
            // Istio has more fields before the sizes, of which the last one or two are quoted.
            text(
                "Z] ",
                r#"[$start_time] "$request" $response_code $_ "$_" $bytes_received $bytes_sent $duration $_ "$x_forwarded_for""#,
                ENVOY_TAIL,
            ),
            text(
                "Z] ",
                r#"[$start_time] "$request" $response_code $_ "$_" "$_" $bytes_received $bytes_sent $duration $_ "$x_forwarded_for""#,
                ENVOY_TAIL,
            ),
            Layout::Json,
        ],
        fields: &[
            (Start, &["start_time", "@timestamp", "timestamp"]),
            (
                Peer,
                &[
                    "downstream_direct_remote_address",
                    "downstream_remote_address",
                    "downstream_remote_address_without_port",
                    "remote_addr",
                    "client_ip",
                ],
            ),
            (Forwarded, &["x_forwarded_for"]),
            (Request, &["request"]),
            (Method, &["method"]),
            (Target, &["x-envoy-origin-path", "path"]),
            (Status, &["response_code"]),
            (Sign, &["response_flags", "upstream_cluster", "upstream_service_time"]),
            (Host, &["authority", ":authority"]),
            (Duration(Milliseconds), &["duration"]),
        ],
        headers: &["{}"],
        escapes: Escapes::Backslash,
    },
    // Traefik's access-logs.md and pkg/middlewares/accesslog.
    Format {
        name: "traefik",
        covers: "Text, with ms, or JSON, with ns",
        layouts: &[
            text(
                "ms",
                r#"$ClientHost - $remote_user [$StartUTC] "$request" $DownstreamStatus $_ "$request_referer" "$request_user_agent" $_ $RouterName $_ ${duration_ms}ms"#,
                &[],
            ),
            Layout::Json,
        ],
        fields: &[
            (Start, &["StartUTC", "StartLocal"]),
            (Client, &["ClientHost"]),
            (Peer, &["ClientAddr"]),
            (Request, &["request"]),
            (Method, &["RequestMethod"]),
            (Target, &["RequestPath"]),
            (Status, &["DownstreamStatus", "OriginStatus"]),
            (Host, &["RequestHost"]),
            (Duration(Nanoseconds), &["Duration"]),
            (Duration(Milliseconds), &["duration_ms"]),
        ],
        headers: &["request_{}"],
        escapes: Escapes::Backslash,
    },
    // ingress-nginx's log-format.md.
    Format {
        name: "ingress-nginx",
        covers: "Its default text, read with nginx's variables",
        layouts: &[text(
            "] [",
            r#"$remote_addr - $remote_user [$time_local] "$request" $status $_ "$http_referer" "$http_user_agent" $_ $request_time [$proxy_upstream_name]"#,
            &[],
        )],
        ..NGINX
    },
    // Apache's mod_log_config, and nginx's ngx_http_log_module with its `main` format.
    Format {
        name: "combined",
        covers: "Common and Combined, with a leading virtual host, nginx's `main`, or name=value at the end, such as rt=0.2. A third quoted field is X-Forwarded-For",
        layouts: &[
            text(
                "",
                r#"$vhost $remote_addr $_ $remote_user [$time_local] "$request" $status"#,
                COMBINED_TAIL,
            ),
            text(
                "",
                r#"$remote_addr $_ $remote_user [$time_local] "$request" $status"#,
                COMBINED_TAIL,
            ),
        ],
        ..NGINX
    },
    // uWSGI's core/logging.c. `--memory-report` adds the longer start, and `--log-micros` the other unit.
    Format {
        name: "uwsgi",
        covers: "Its default text, also with --memory-report and --log-micros",
        layouts: &[
            text("", "[pid: $_] $remote_addr ($remote_user) {$_} [$ctime] ", UWSGI_TAIL),
            text("", "{address space $_] $remote_addr ($remote_user) {$_} [$ctime] ", UWSGI_TAIL),
            // A request over a Unix socket has no address.
            text("", "[pid: $_] ($remote_user) {$_} [$ctime] ", UWSGI_TAIL),
            text("", "{address space $_] ($remote_user) {$_} [$ctime] ", UWSGI_TAIL),
        ],
        fields: &[
            (Start, &["ctime"]),
            (Peer, &["remote_addr"]),
            (Method, &["method"]),
            (Target, &["uri"]),
            (Status, &["status"]),
            (Duration(Milliseconds), &["msecs"]),
            (Duration(Microseconds), &["micros"]),
        ],
        headers: &[],
        escapes: Escapes::Backslash,
    },
    // Caddy's logging.md and modules/caddyhttp/marshalers.go.
    Format {
        name: "caddy",
        covers: "JSON or console",
        layouts: &[Layout::Json, text("\t{", "$ts\t$level\t$logger\t$msg\t$json", &[])],
        fields: &[
            (Only("http.log.access"), &["logger"]),
            (End, &["ts"]),
            (Client, &["request.client_ip"]),
            (Peer, &["request.remote_ip", "request.remote_addr"]),
            (Method, &["request.method"]),
            (Target, &["request.uri"]),
            (Status, &["status"]),
            (Host, &["request.host"]),
            (Duration(Seconds), &["duration"]),
        ],
        headers: &["request.headers.{}"],
        escapes: Escapes::Backslash,
    },
    // googleapis: logging/type/http_request.proto and appengine/logging/v1/request_log.proto.
    Format {
        name: "google-cloud",
        covers: "Load balancers, Cloud Run and App Engine",
        layouts: &[Layout::Json],
        fields: &[
            (Start, &["protoPayload.startTime", "timestamp"]),
            (Peer, &["httpRequest.remoteIp", "protoPayload.ip"]),
            (Method, &["httpRequest.requestMethod", "protoPayload.method"]),
            (Target, &["httpRequest.requestUrl", "protoPayload.resource"]),
            (Status, &["httpRequest.status", "protoPayload.status"]),
            (Host, &["protoPayload.host"]),
            (Duration(Seconds), &["httpRequest.latency", "protoPayload.latency"]),
        ],
        headers: &["httpRequest.{}", "protoPayload.{}"],
        escapes: Escapes::Backslash,
    },
    // cloudflare-docs: log-fields/zone/http_requests.md.
    Format {
        name: "cloudflare",
        covers: "Logpush's HTTP requests. The duration is the end less the start",
        layouts: &[Layout::Json],
        fields: &[
            (Start, &["EdgeStartTimestamp"]),
            (End, &["EdgeEndTimestamp"]),
            (Peer, &["ClientIP"]),
            (Method, &["ClientRequestMethod"]),
            (Target, &["ClientRequestURI", "ClientRequestPath"]),
            (Status, &["EdgeResponseStatus"]),
            (Host, &["ClientRequestHost"]),
        ],
        headers: &["RequestHeaders.{}", "ClientRequest{}"],
        escapes: Escapes::Backslash,
    },
    TRACING,
    NGINX,
];

const COMBINED_TAIL: &[&str] = &[
    " $body_bytes_sent",
    r#" "$http_referer" "$http_user_agent""#,
    r#" "$http_x_forwarded_for""#,
    "$pairs",
];

const UWSGI_TAIL: &[&str] = &[
    "$method $uri => generated $body_bytes_sent bytes in ",
    "$msecs msecs",
    "$micros micros",
    "$_ ($_ $status)",
];

const ENVOY_TAIL: &[&str] = &[
    r#" "$user_agent" "$x_request_id" "$authority" "$_""#,
    " $_ $_ $_ $downstream_remote_address",
];

const fn w3c(unit: Unit) -> [(Role, &'static [&'static str]); 9] {
    [
        (Date, &["date"]),
        (End, &["time"]),
        (Peer, &["c-ip", "cs-ip"]),
        (Method, &["cs-method"]),
        (Target, &["cs-uri", "cs-uri-stem"]),
        (Query, &["cs-uri-query"]),
        (Status, &["sc-status"]),
        (Host, &["cs-host", "cs(Host)"]),
        (Duration(unit), &["time-taken"]),
    ]
}
