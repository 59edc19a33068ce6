//! Lines that one format could take for its own, and lines that are nearly right.

use serde_json::{Value, json};
use tower_quota_tests::api::{one, policy};

use crate::Folder;

const LINE: &str =
    r#"203.0.113.9 - - [10/Oct/2026:13:55:36 +0000] "GET /x HTTP/1.1" 200 12 "-" "curl/8""#;

/// The report on the line twice over, under a limit by address.
fn twice(client_ip: &str, arguments: &str, line: &str) -> (Value, Value) {
    let file = format!("client_ip = {{ {client_ip} }}\n{}", one("limit = '1/day'"));
    Folder::new(&file)
        .replay_and_formats(arguments, format!("{}\n", line.replace("LINE", LINE)).repeat(2))
}

#[test]
fn the_client_is_never_a_prefix_an_upstream_or_an_untrusted_header() {
    let time = r#""timestamp":"2026-10-10T13:55:36Z","request":"GET /x HTTP/1.1""#;
    for (client_ip, line) in [
        ("", r#"2026-10-10T13:55:36.1Z stdout F LINE "192.0.2.66""#),
        ("", r#"web.1.abc@node1 | LINE "192.0.2.66""#),
        ("", r#"cafe.de LINE "192.0.2.66""#),
        ("", "192.0.2.80:80 LINE"),
        ("", "LINE msec=123"),
        ("hops = 1", r#"a.example LINE "172.18.0.3:80""#),
        (
            "hops = 1",
            r#"10.0.0.9:4000 [10/Oct/2026:13:55:36.000] fe be/s 0/0/0/0/1 200 1 - - ---- 1/1/0/0/0 0/0 {192.0.2.80|203.0.113.9} "GET / HTTP/1.1""#,
        ),
        (
            "",
            &format!(
                r#"{{{time},"remote_addr":"203.0.113.9","x_forwarded_for":"192.0.2.66","response_code":200}}"#
            ),
        ),
        ("", &format!(r#"{{{time},"time":"0.005123","client":"ios","ip":"203.0.113.9"}}"#)),
        (
            "",
            r#"{"time":"[10/Oct/2026:13:55:36 +0000]","remote_ip":"203.0.113.9","request":"/x","method":"GET"}"#,
        ),
    ] {
        let (report, _) = twice(client_ip, "-", line);
        let got = (&report["policies"]["p"]["hardest_hit"][0]["caller"], &report["from"]);
        assert_eq!(got, (&json!("203.0.113.9"), &json!("2026-10-10T13:55:36Z")), "{line}");
    }
}

#[test]
fn a_virtual_host_of_any_form_is_told_from_the_client() {
    let file =
        "identity.site = 'host'\n".to_owned() + &one("limit = '1/day'; key = ['site', 'ip']");
    let replay =
        |line: String| Folder::new(&file).replay("--show-identities", (line + "\n").repeat(2));
    for (written, host) in [
        ("a.example", "a.example"),
        ("a.example:443", "a.example"),
        ("localhost", "localhost"),
        ("web:8080", "web"),
        ("_", "_"),
        ("10.0.0.9", "10.0.0.9"),
        ("10.0.0.9:80", "10.0.0.9"),
        ("[2001:db8::9]", "[2001:db8::9]"),
        ("[2001:db8::9]:443", "[2001:db8::9]"),
        ("2001:db8::9", "[2001:db8::9]"),
        ("::1", "[::1]"),
    ] {
        for (client, user) in [("203.0.113.9", "-"), ("2001:db8::", "ann lee")] {
            let line = LINE.replace("203.0.113.9 - -", &format!("{written} {client} - {user}"));
            let caller = &replay(line)["policies"]["p"]["hardest_hit"][0]["caller"];
            assert_eq!(*caller, format!("site {host}, {client}"));
        }
    }
    for line in [LINE.replace("- - [", "- ann lee ["), format!("web-5d-x nginx {LINE}")] {
        let report = replay(line.clone());
        assert!(report["policies"]["p"]["not_simulated"].as_str().unwrap().contains("no site"));
        assert_eq!(
            twice("", "-", &line).0["policies"]["p"]["hardest_hit"][0]["caller"],
            "203.0.113.9"
        );
    }
}

#[test]
fn a_duration_has_the_unit_of_the_format_that_the_line_is_really_in() {
    let own = r#"{"t":1791640536.5,"logger":"app","addr":"203.0.113.9","method":"GET","path":"/x","response_code":200,"duration":2.5}"#;
    let w3c = "#Software: Foo\n#Fields: date time c-ip s-port cs-method cs-uri time-taken\n2026-10-10 13:55:36 203.0.113.9 80 GET /x 2.5";
    let envoy = r#"{"timestamp":"2026-10-10T13:55:36Z","client_ip":"203.0.113.9","method":"GET","path":"/x","response_flags":"-","duration":250}"#;
    for (arguments, line, unit) in [
        (
            "--field time=t --field ip=addr --field method=method --field path=path --field duration=duration",
            own,
            "seconds",
        ),
        ("-", w3c, "seconds"),
        ("-", envoy, "milliseconds"),
        ("-", "LINErt=0.5", "seconds"),
    ] {
        let (report, formats) = twice("", arguments, line);
        assert_eq!(
            (&report["requests"], &formats[0]["duration_unit"]),
            (&json!(2), &json!(unit)),
            "{line}"
        );
    }
    assert!(
        twice("", "-", "LINE duration=52340").0["warnings"][0]
            .as_str()
            .unwrap()
            .contains("another unit")
    );
}

#[test]
fn a_concurrency_policy_moves_no_request_into_another_second() {
    let line = |n: u32| {
        LINE.replace(":36 ", &format!(":{:02} ", n / 5))
            + [" rt=0.000\n", " rt=0.004\n"][n as usize % 3 / 2]
    };
    let file = one("limit = '5/s'; algorithm = 'fixed-window'")
        + &policy("slots", "limit = 1000; algorithm = 'concurrency'");
    assert_eq!(
        Folder::new(&file).replay("-", (0..250).map(line).collect::<String>())["refused"],
        0
    );
}

#[test]
fn nothing_between_or_after_objects_that_are_spread_over_lines_is_lost() {
    let pretty = |value| serde_json::to_string_pretty(&value).unwrap() + "\n";
    let (entry, folder) = (json!({ "message": LINE }), Folder::new(&one("limit = '1/day'")));
    let envoy = "[2026-10-10T13:55:36.000Z] \"GET / HTTP/2\" 200 - 0 1 1 1 \"192.0.2.1\" \"{\"\n";
    for (log, requests, skipped) in [
        (pretty(json!([entry, entry])) + LINE + "\n" + envoy + "other\n", 4, 1),
        (pretty(entry.clone())[..30].to_owned() + "\n" + &pretty(entry.clone()).repeat(9), 9, 1),
        (pretty(json!({ "events": [entry, entry] })), 2, 0),
        (
            format!(
                "2027-01-01T00:00:00Z stdout P {}\n2027-01-01T00:00:00Z stderr F other\n2027-01-01T00:00:00Z stdout F {}\n",
                &LINE[..20],
                &LINE[20..]
            ),
            1,
            1,
        ),
    ] {
        let report = folder.replay("-", &log);
        assert_eq!(
            (&report["requests"], &report["skipped_lines"]),
            (&json!(requests), &json!(skipped)),
            "{log}"
        );
    }
}

#[test]
fn a_log_formats_last_variable_and_its_lists_are_read_whole() {
    let file = "identity.key = 'header:authorization'\nclient_ip = { hops = 1, header = 'cf-connecting-ip' }\n".to_owned() + &one("limit = '1/day'; key = 'key'");
    let format =
        "' $http_cf_connecting_ip $msec \"$request\" $upstream_addr $status $http_authorization ';";
    let line = |key| {
        format!(
            "192.0.2.1 1791640536.500 \"GET / HTTP/1.1\" 10.0.0.1:80 : 10.0.0.2:80, 10.0.0.3:80 200 {key}\n"
        )
    };
    let report = Folder::new(&file).replay(
        &format!("- --format {format}"),
        ["Bearer a", "Bearer b", "Bearer a", ""].map(line).concat(),
    );
    assert_eq!((&report["requests"], &report["policies"]["p"]["callers"]), (&json!(4), &json!(3)));
}

#[test]
fn a_directive_can_have_double_quotes_a_newline_and_an_empty_end() {
    let line = r#"203.0.113.9 1791640536.5 "GET /x HTTP/1.1" "#;
    for format in [
        r#"main "$remote_addr $msec \"$request\"""#,
        r#"log_format a '$remote_addr $msec "$request"\n';"#,
        r#"'$remote_addr $msec "$request" $http_x_forwarded_for'"#,
    ] {
        assert_eq!(twice("", &format!("- --format {format}"), line).0["requests"], 2, "{format}");
    }
}

#[test]
fn a_few_balancers_draw_the_warning_too() {
    let from = |address, times| format!("{}\n", LINE.replace("203.0.113.9", address)).repeat(times);
    let log = from("10.0.0.5", 50)
        + &from("10.0.1.5", 50)
        + &from("127.0.0.1", 1)
        + &from("192.0.2.1", 2);
    let report = Folder::new(&one("limit = '1/day'")).replay("-", log);
    assert!(report["warnings"][0].as_str().unwrap().contains("a few private addresses"));
}
