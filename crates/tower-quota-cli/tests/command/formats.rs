//! Reading each format and each wrapper.

use serde_json::{Value, json};
use tower_quota_tests::api::{one, policy};

use crate::Folder;
use crate::samples::{FORMATS, WRAPPERS, log, wrapped};

/// Between them, the policies read every part of a line.
pub(crate) fn folder() -> Folder {
    let policies = [
        ("slots", "limit = 1; algorithm = 'concurrency'"),
        ("address", "limit = '1/day'"),
        ("login", "limit = '1/day'; methods = 'POST'; count_statuses = 401"),
        ("query", "limit = '1/day'; key = 'k'; paths = '/a'"),
        ("agent", "limit = '1/day'; key = 'global'; when.agent = 'a b'"),
    ];
    let policies =
        policies.map(|(name, settings)| policy(name, &format!("{settings}; mode = 'shadow'")));
    Folder::new(
        &("identity = { k = 'query:k', agent = 'header:user-agent' }\n".to_owned()
            + &policies.concat()),
    )
}

pub(crate) fn assert_right(report: &Value, name: &str, what: &str) {
    let refused = ["slots", "address", "login", "query", "agent"]
        .map(|policy| report["policies"][policy]["refused"].as_u64());
    let agent = (!matches!(name, "haproxy" | "uwsgi")).then_some(6);
    assert_eq!(refused, [Some(2), Some(4), Some(1), Some(3), agent], "{what}: {report}");
    let totals = (
        &report["skipped_lines"],
        &report["from"],
        &report["policies"]["address"]["callers"],
        &report["warnings"],
    );
    assert_eq!(
        totals,
        (&json!(0), &json!("2026-03-02T10:00:00Z"), &json!(3), &json!([])),
        "{what}"
    );
}

#[test]
fn each_format_is_found_and_read_however_it_is_saved() {
    let folder = folder();
    for (name, header, template) in FORMATS {
        let log = log(header, template);
        let windows = format!("\u{feff}{}", log.replace('\n', "\r\n"));
        let utf16: Vec<_> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let edited = log.replace('\n', "  \n\n").trim_end().to_owned();
        for (arguments, saved) in [
            ("-", log.as_bytes()),
            (&format!("- --format {name}"), windows.as_bytes()),
            ("-", &utf16),
            ("-", edited.as_bytes()),
        ] {
            let (report, formats) = folder.replay_and_formats(arguments, saved);
            assert_right(&report, name, template);
            assert_eq!(
                (&formats[0]["format"], &formats[0]["wrappers"]),
                (&json!(name), &json!([])),
                "{template}"
            );
        }
    }
}

#[test]
fn any_run_of_spaces_and_tabs_separates_fields() {
    let (folder, mut random) = (folder(), fastrand::Rng::with_seed(1));
    let given = [
        (
            r#"$msec_ $time_iso8601 $remote_addr "$request" $status $bytes $request_time "$http_user_agent""#,
            r#"- 2026-03-02TENDZ ADDR "VERB PATH HTTP/1.1" CODE 5 SECS "a b""#,
        ),
        (
            r#"%h  %t "%r" %>s %b %T %{User-Agent}i"#,
            r#"ADDR [02/Mar/2026:START0 +0000] "VERB PATH HTTP/1.1" CODE 5 SECS a_b"#,
        ),
    ];
    let found = FORMATS.iter().map(|&(name, header, line)| (name, "-".to_owned(), header, line));
    let given = given.map(|(format, line)| ("", format!("- --format {format}"), "", line));
    for (name, arguments, header, template) in found.chain(given) {
        if template.contains('\t') {
            continue;
        }
        let mut is_quoted = false;
        let mut pad = |c: char| {
            is_quoted ^= c == '"';
            let runs = [" ", "  ", "\t", " \t ", "\t\t"];
            if c == ' ' && !is_quoted {
                random.choice(runs).unwrap().to_owned()
            } else {
                c.to_string()
            }
        };
        let log = log("", template).chars().map(&mut pad).collect::<String>().replace("a_b", "a b");
        assert_right(&folder.replay(&arguments, header.to_owned() + &log), name, &log);
    }
}

#[test]
fn each_wrapper_goes_around_each_format() {
    let folder = folder();
    for (wrapper_name, wrapper) in WRAPPERS {
        for (name, header, template) in FORMATS {
            let (report, formats) =
                folder.replay_and_formats("-", wrapped(wrapper, &log(header, template)));
            assert_right(&report, name, &format!("{wrapper}: {template}"));
            assert_eq!(formats[0]["wrappers"], json!([wrapper_name]), "{wrapper}: {template}");
        }
    }
}

#[test]
fn wrappers_go_around_each_other() {
    let (folder, mut random) = (folder(), fastrand::Rng::with_seed(1));
    for _ in 0..150 {
        let ((name, header, template), depth) =
            (random.choice(FORMATS).unwrap(), random.usize(2..=3));
        let wrappers = random.choose_multiple(WRAPPERS, depth);
        if wrappers
            .iter()
            .all(|(one, _)| wrappers.iter().filter(|(other, _)| one == other).count() == 1)
        {
            let log = wrappers
                .iter()
                .fold(log(header, template), |log, (_, wrapper)| wrapped(wrapper, &log));
            assert_right(&folder.replay("-", &log), name, &log);
        }
    }
}

#[test]
fn an_object_inside_an_object_and_lines_in_pieces_are_put_together() {
    let template = FORMATS.iter().find(|(name, ..)| *name == "nginx-json").unwrap().2;
    let log = log(
        "",
        &template.replace("a\\x20b\"", &format!("a b\",\"pad\":\"{}\"", "x ".repeat(10_000))),
    );
    let in_pieces = |piece: &dyn Fn(&str, bool) -> String| {
        log.lines()
            .map(|line| piece(&line[..16_384], false) + &piece(&line[16_384..], true))
            .collect::<String>()
    };
    for log in [
        wrapped(r#"{"jsonPayload":LINE,"timestamp":"2027-01-01T00:00:00Z"}"#, &log),
        in_pieces(&|text, is_last| {
            format!("{}\n", json!({ "log": text.to_owned() + if is_last { "\n" } else { "" } }))
        }),
        in_pieces(&|text, is_last| {
            format!("2027-01-01T00:00:00Z stdout {} {text}\n", if is_last { "F" } else { "P" })
        }),
    ] {
        assert_right(&folder().replay("-", &log), "nginx-json", &log[..100]);
    }
}

#[test]
fn formats_can_be_mixed_and_the_report_names_each() {
    let log: String = FORMATS.iter().map(|(_, header, template)| log(header, template)).collect();
    let (report, formats) =
        folder().replay_and_formats("-", log + "web-1 | 2026/03/02 10:00:00 [notice] 1#1: start\n");
    assert_eq!(
        (&report["requests"], &report["skipped_lines"]),
        (&json!(7 * FORMATS.len()), &json!(1))
    );
    assert!(FORMATS.iter().all(|(name, ..)| {
        formats.as_array().unwrap().iter().any(|found| found["format"] == *name)
    }));
}

#[test]
fn a_header_or_a_piece_of_a_line_reaches_however_far_into_a_long_log() {
    let w3c = FORMATS.iter().filter(|(_, header, _)| !header.is_empty());
    let mut long: String = w3c
        .map(|(_, header, template)| log(header, template) + &log("", template).repeat(2999))
        .collect();
    let in_pieces = |line: &str| {
        format!(
            "2027-01-01T00:00:00Z stdout P {}\n2027-01-01T00:00:00Z stdout F {}\n",
            &line[..200],
            &line[200..]
        )
    };
    long += &log("", FORMATS[0].2).lines().map(in_pieces).collect::<String>().repeat(3000);
    let report = Folder::new(&one("limit = '1/day'")).replay("-", long);
    assert_eq!((&report["requests"], &report["skipped_lines"]), (&json!(4 * 21_000), &json!(0)));
}

#[test]
fn caddys_error_line_is_no_second_request() {
    let template = FORMATS.iter().find(|(name, ..)| *name == "caddy").unwrap().2;
    let both = log("", template) + &log("", &template.replace("log.access", "log.error"));
    assert_right(&folder().replay("-", both), "caddy", "with errors");
}

#[test]
fn a_log_format_can_be_given_as_it_is_written() {
    for (format, template) in [
        (
            "log_format main '$time_local $remote_addr $request ' # so far\n  \"$status \\\"$http_user_agent\\\" $request_time\";",
            r#"02/Mar/2026:END0 +0000 ADDR VERB PATH HTTP/1.1 CODE "a b" SECS"#,
        ),
        (
            r"'$remote_addr:$remote_port|$time_iso8601|$request_method|$scheme://$host$uri$is_args$args|' '$status|${request_time}s|$http_user_agent|'",
            "ADDR:4000|2026-03-02TEND0+00:00|VERB|https://a.examplePATH|CODE|SECSs|a b|",
        ),
        (
            r#""$http_user_agent"\t$status\t$time_iso8601\t$request_time\t$http_x_forwarded_for\t$request"#,
            "\"a b\"\tCODE\t2026-03-02TEND0+00:00\tSECS\t1.2.3.4, ADDR\tVERB PATH HTTP/1.1",
        ),
        (
            r#"log_format j escape=json '{"a":"$time_iso8601","b":"$remote_addr",' '"c":"$request","d":$status,"e":$request_time,"f":"$http_user_agent"}';"#,
            r#"{"a":"2026-03-02TEND0+00:00","b":"ADDR","c":"VERB PATH HTTP/1.1","d":CODE,"e":SECS,"f":"a b"}"#,
        ),
    ] {
        for wrapper in ["LINE", WRAPPERS[0].1, "web-1  | LINE"] {
            let mut report = folder()
                .replay(&format!("- --format {format}"), wrapped(wrapper, &log("", template)));
            report["warnings"] = json!([]);
            assert_right(&report, "log_format", format);
        }
    }
}

#[test]
fn a_format_that_cannot_work_is_refused_with_the_cause() {
    let log = log("", FORMATS[0].2);
    for (format, cause) in [
        ("apache", "use one of alb, elb"),
        ("$remote_addr $request", "no $time_local"),
        ("$msec $remote_addr$status $request", "between $remote_addr and $status"),
        ("log_format a '$msec", "a quote is not closed"),
        ("envoy", "not in the format that --format gives"),
    ] {
        let ran = folder().run_on(&format!("replay p.toml --format {format}"), log.as_bytes());
        assert!(ran.code == 1 && ran.err.contains(cause), "{format}: {}", ran.err);
    }
}

#[test]
fn a_field_keeps_its_formats_unit_unless_another_is_given() {
    let traefik = log("", FORMATS.iter().rfind(|(name, ..)| *name == "traefik").unwrap().2);
    assert_right(
        &folder().replay("--field duration=Duration --field time=StartUTC", &traefik),
        "traefik",
        "its own",
    );
    let renamed = traefik.replace("\"Duration", "\"took").replace("StartUTC", "began");
    assert_right(
        &folder().replay("--field duration_ns=took --field start=began", renamed),
        "traefik",
        "renamed",
    );
}

#[test]
fn a_rate_counts_a_request_when_it_began_but_a_rounded_time_stays_in_its_second() {
    let refused = |first: &str, second: &str| {
        let line =
            |rest| format!("{{\"remote_addr\":\"192.0.2.1\",\"request\":\"GET /\",{rest}}}\n");
        Folder::new(&one("limit = '1/min'; algorithm = 'fixed-window'"))
            .replay("-", line(first) + &line(second))["refused"]
            .clone()
    };
    let first = r#""msec":1772445630.5"#;
    assert_eq!(refused(first, r#""msec":1772445660.1,"request_time":0.2"#), 1);
    assert_eq!(refused(first, r#""msec":1772445660,"request_time":0.2"#), 0);
    assert_eq!(refused(first, r#""msec":1772445660,"request_time":3.2"#), 1);
}

#[test]
fn a_uwsgi_line_with_no_address_is_read() {
    let line = "[pid: 7|app: 0|req: 1/1]  () {38 vars in 696 bytes} [Mon Mar  2 10:00:00 2026] GET /a => generated 5 bytes in 3 msecs (HTTP/1.1 200) 2 headers in 70 bytes (1 switches on core 0)\n";
    let with_memory =
        format!("{{address space usage: 9 bytes/0MB}} {{rss usage: 9 bytes/0MB}} {line}");
    for line in [line, &with_memory] {
        let report =
            Folder::new(&one("limit = '1/day'; key = 'global'")).replay("-", line.repeat(3));
        assert_eq!(
            (&report["skipped_lines"], &report["refused"]),
            (&json!(0), &json!(2)),
            "{report}"
        );
    }
}
