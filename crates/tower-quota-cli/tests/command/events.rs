//! The JSON that `tracing` writes.

use std::fs::{self, File};

use axum::Router;
use axum::http::StatusCode;
use axum::routing::get;
use serde_json::{Value, json};
use tower_quota::{Policies, RateLimitLayer};
use tower_quota_tests::api::{one, policy};
use tower_quota_tests::server::{client, serve};

use crate::Folder;
use crate::access_log::{log_json_to, with_access_log};
use crate::formats::{assert_right, folder};
use crate::samples::log;

const SPAN: &str =
    r#""method":"VERB","uri":"PATH","client_ip":"ADDR","user_agent":"a b","name":"request""#;
const FINISHED: &str =
    r#""message":"finished processing request","latency":"MILLIS ms","status":CODE"#;

/// The ways in which a subscriber can lay out an event's `OWN` fields and those of its `SPAN`.
const LAYOUTS: [&str; 5] = [
    r#""fields":{OWN},"target":"app","span":{SPAN},"spans":[{SPAN}]"#,
    r#""fields":{OWN},"span":{SPAN}"#,
    r#""fields":{OWN},"spans":[{"name":"connection"},{SPAN}]"#,
    r#"OWN,"target":"app","span":{SPAN}"#,
    "OWN,SPAN",
];

fn event(layout: &str, own: &str, span: &str) -> String {
    let fields = layout.replace("OWN", own).replace("SPAN", span);
    format!(r#"{{"timestamp":"2026-03-02TENDZ","level":"INFO",{fields}}}"#)
}

fn replay(events: &[String]) -> (Value, Value) {
    folder().replay_and_formats("-", log("", &events.join("\n")))
}

#[test]
fn of_all_the_events_of_a_request_only_its_end_counts() {
    for layout in LAYOUTS {
        let mut events = [
            r#""message":"started processing request""#,
            r#""message":"loading","path":"C:\\a b""#,
            r#""message":"queried","latency":"3ms""#,
            r#""message":"the bank answered","status":503,"latency":"9ms""#,
            FINISHED,
            r#""message":"response failed","classification":"Status code: 500","latency":"1 ms""#,
            r#""message":"end of stream","stream_duration":"1 ms","status":0"#,
            r#""message":"close","time.busy":"1ms","time.idle":"2µs""#,
        ]
        .map(|own| event(layout, own, SPAN))
        .to_vec();
        events.push(event("OWN", r#""message":"listening","status":"ok""#, ""));
        events.push(event(r#""fields":{OWN}"#, r#""message":"synced","status":200"#, ""));
        let (report, formats) = replay(&events);
        assert_right(&report, "tracing", layout);
        assert_eq!(
            (&report["requests"], &formats[0]["format"], &formats[0]["other_events"]),
            (&json!(7), &json!("tracing"), &json!(7 * 9)),
            "{layout}"
        );
    }
}

#[test]
fn opentelemetrys_old_and_new_names_are_read_from_an_event_or_a_closing_span() {
    let old = r#""http.method":"VERB","http.target":"PATH","net.sock.peer.addr":"ADDR","http.user_agent":"a b""#;
    let new = r#""http.request.method":"VERB","url.path":"STEM","url.query":"QUERY","client.address":"ADDR","user_agent.original":"a b""#;
    let full = r#""http.method":"VERB","http.url":"https://a.examplePATH","http.client_ip":"ADDR","http.request.header.user-agent":"a b""#;
    let close = r#""message":"close","time.busy":"0.00ns","time.idle":"SECSs""#;
    for (span, status) in
        [(old, "http.status_code"), (new, "http.response.status_code"), (full, "http.status_code")]
    {
        let recorded = format!(r#"{span},"{status}":CODE"#);
        let own = format!(r#""message":"done","{status}":"CODE Reason","latency":"SECS s""#);
        for layout in LAYOUTS {
            let started = event(layout, r#""message":"began""#, span);
            let ends =
                [event(layout, &own, span), event(layout, r#""latency_ms":MILLIS"#, &recorded)];
            for end in ends {
                assert_right(&replay(&[started.clone(), end.clone()]).0, "tracing", &end);
            }
        }
        let child = format!(r#""fields":{{OWN}},"span":{{"name":"query"}},"spans":[{{{span}}}]"#);
        let sent = event(LAYOUTS[1], close, &format!(r#"{recorded},"otel.kind":"client""#));
        let closes = [event(&child, close, ""), sent, event(LAYOUTS[1], close, &recorded)];
        assert_right(&replay(&closes).0, "tracing", &recorded);
    }
}

#[test]
fn a_latency_has_the_unit_that_it_names_and_none_is_guessed() {
    for latency in ["SECS s", "MILLIS ms", "MILLIS000 μs", "MILLIS000µs", "NANOS ns", "SECSs"] {
        let end = event(LAYOUTS[0], &FINISHED.replace("MILLIS ms", latency), SPAN);
        assert_right(&replay(&[end]).0, "tracing", latency);
    }
    let bare = event(LAYOUTS[0], &FINISHED.replace("\"MILLIS ms\"", "MILLIS"), SPAN);
    assert_right(
        &folder().replay("--field duration_ms=latency", log("", &bare)),
        "tracing",
        "given",
    );
    let why = &replay(&[bare]).0["policies"]["slots"]["not_simulated"];
    assert!(why.as_str().unwrap().contains("no duration"));
}

#[test]
fn a_call_that_a_handler_makes_through_another_trace_layer_is_no_request() {
    let inner = r#""fields":{OWN},"span":{"method":"GET","uri":"/rates"},"spans":[{SPAN},{"method":"GET","uri":"/rates"}]"#;
    let (report, _) = replay(&[event(inner, FINISHED, SPAN), event(LAYOUTS[0], FINISHED, SPAN)]);
    assert_right(&report, "tracing", "nested");
}

#[test]
fn the_default_span_feeds_the_policies_that_need_no_peer() {
    let span = r#""method":"VERB","uri":"PATH","version":"HTTP/1.1","name":"request""#;
    let (report, _) = replay(&[event(LAYOUTS[0], FINISHED, span)]);
    assert_eq!(
        (&report["requests"], &report["policies"]["query"]["refused"]),
        (&json!(7), &json!(3))
    );
    assert!(
        report["policies"]["address"]["not_simulated"].as_str().unwrap().contains("no address")
    );

    let headers = r#","headers":"{\"authorization\": Sensitive, \"x-forwarded-for\": \"ADDR\", \"user-agent\": \"a b\"}""#;
    let with_headers = event(LAYOUTS[0], FINISHED, &(span.to_owned() + headers));
    assert_right(&replay(&[with_headers]).0, "tracing", "include_headers");
}

#[test]
fn an_identity_is_found_by_its_name_in_any_span() {
    let file =
        "identity.tenant = 'extension'\n".to_owned() + &one("limit = '1/day'; key = 'tenant'");
    for layout in LAYOUTS {
        let log = log("", &event(layout, FINISHED, r#""org":"ADDR""#));
        let report = Folder::new(&file).replay("--field tenant=org", log);
        assert_eq!(
            (&report["refused"], &report["skipped_lines"]),
            (&json!(4), &json!(0)),
            "{layout}"
        );
    }
}

#[test]
fn a_log_in_which_no_event_clearly_ends_a_request_says_so() {
    let start = event(LAYOUTS[0], r#""message":"started processing request""#, SPAN);
    let ran = folder().run_on("replay p.toml", log("", &start).as_bytes());
    assert!(ran.code == 1 && ran.err.contains("none that ends a request"), "{}", ran.err);

    let with = |own: &str| event(LAYOUTS[0], own, SPAN);
    let two = ["paid", "done"]
        .map(|text| with(&format!(r#""message":"{text}","status":200,"latency":"1ms""#)));
    for events in [&two[..], &[with(r#""message":"queried","latency":"3ms""#)]] {
        let warning = &replay(events).0["warnings"][0];
        assert!(warning.as_str().unwrap().contains("may be a handler's own"));
    }
}

#[test]
fn an_access_line_in_a_collectors_message_is_no_event() {
    let line = r#"{"timestamp":"2027-01-01T00:00:00Z","level":"INFO","ip":"10.0.0.1","message":"ADDR - - [02/Mar/2026:END0 +0000] \"VERB PATH HTTP/1.1\" CODE 1 \"-\" \"a b\" rt=SECS"}"#;
    assert_right(&replay(&[line.to_owned()]).0, "combined", line);
}

#[tokio::test]
async fn what_the_manuals_layer_logs_replays_to_what_the_server_did() {
    let file = "client_ip.trusted_proxies = '127.0.0.1'\n".to_owned()
        + &policy("each", "limit = '3/day'; paths = '/v1/orders'")
        + &policy("failures", "limit = '1/day'; paths = '/fail'; count_statuses = 500")
        + &policy("slots", "limit = 9; algorithm = 'concurrency'");
    let folder = Folder::new(&file);
    let path = |name| folder.0.path().join(name);
    log_json_to(File::create(path("app.log")).unwrap());
    tracing::info!("listening");
    let order = || async { tracing::info!(status = 200, latency = "4 ms", "the bank answered") };
    let app = Router::new()
        .nest("/v1", Router::new().route("/orders", get(order)))
        .route("/fail", get(StatusCode::INTERNAL_SERVER_ERROR))
        .layer(RateLimitLayer::new(Policies::from_file(path("p.toml")).unwrap()));
    let (address, mut refused) = (serve(with_access_log(app)).await, 0);
    for caller in [None, Some("192.0.2.1"), Some("2001:db8::1")] {
        for target in ["v1/orders?page=2"; 5].into_iter().chain(["fail"; 2]) {
            let mut request = client().get(format!("http://{address}/{target}"));
            if let Some(caller) = caller {
                request = request
                    .header("x-forwarded-for", "203.0.113.66")
                    .header("x-forwarded-for", caller);
            }
            refused += u64::from(request.send().await.unwrap().status() == 429);
        }
    }
    assert!(fs::read_to_string(path("app.log")).unwrap().contains("response failed"));
    let report = folder.replay("app.log", "");
    assert_eq!(
        [&report["requests"], &report["refused"], &report["skipped_lines"], &report["warnings"]],
        [&json!(21), &json!(refused), &json!(0), &json!([])]
    );
    let (each, slots) = (&report["policies"]["each"], &report["policies"]["slots"]);
    assert_eq!((refused, &each["callers"], &slots["simulated"]), (9, &json!(3), &json!(true)));
}
