//! A log has to have only what the policies use.

use serde_json::{Value, json};
use tower_quota_tests::api::{one, policy};

use crate::{Folder, Line};

const IDENTITIES: &str = "identity = { key = 'header:x-key', q = 'query:q' }\n";

fn line(fields: &str) -> String {
    format!("{{\"time\":\"2026-03-02T10:00:00Z\",{fields}}}\n")
}

fn why(report: &Value) -> &str {
    report["policies"]["p"]["not_simulated"].as_str().unwrap_or_default()
}

#[test]
fn a_policy_is_left_out_for_just_what_it_uses_and_the_others_run() {
    let parts = [
        ("address", r#""ip":"192.0.2.1""#),
        ("method", r#""method":"GET""#),
        ("path", r#""path":"/a?q=1""#),
        ("status", r#""status":200"#),
    ];
    for (settings, exemption, uses) in [
        ("key = 'ip'", "", "address"),
        ("key = 'global'; when.ip = '192.0.2.0/24'", "", "address"),
        ("key = 'global'; costs = [{ when.ip = '192.0.2.9', cost = 2 }]", "", "address"),
        ("key = 'global'", "ips = '192.0.2.9'", "address"),
        ("key = 'method'", "", "method"),
        ("key = 'global'; methods = 'GET'", "", "method"),
        ("key = 'global'; costs = [{ methods = 'PUT', cost = 2 }]", "", "method"),
        ("key = 'global'", "methods = 'PUT'", "method"),
        ("key = 'route'; paths = '/a'", "", "path"),
        ("key = 'q'", "", "path"),
        ("key = 'global'; when.q = true", "", "path"),
        ("key = 'global'; costs = [{ paths = '/b', cost = 2 }]", "", "path"),
        ("key = 'global'", "paths = '/b'", "path"),
        ("key = 'global'; count_statuses = 200", "", "status"),
        ("key = 'key'", "", "nothing"),
    ] {
        let exempt = match exemption {
            "" => String::new(),
            _ => format!("exempt = {{ {exemption}, policies = 'p' }}\n"),
        };
        let policies = one(&format!("limit = '2/day'; {settings}"))
            + &policy("all", "limit = '1/day'; key = 'global'; mode = 'shadow'");
        let folder = Folder::new(&format!("{IDENTITIES}{exempt}{policies}"));
        for (lacking, _) in parts {
            let fields = parts.iter().filter(|(name, _)| *name != lacking).map(|(_, field)| *field);
            let log = line(&fields.chain([r#""x_key":"a""#]).collect::<Vec<_>>().join(","));
            let report = folder.replay("-", log.repeat(3));
            let case = format!("{settings} {exemption} with no {lacking}: {report}");
            assert_eq!(why(&report).contains(&format!("no {lacking}")), uses == lacking, "{case}");
            assert_eq!(report["refused"], u64::from(uses != lacking), "{case}");
            assert_eq!(report["policies"]["all"]["refused"], 2, "{case}");
        }
    }
}

#[test]
fn a_time_and_an_identity_are_enough_in_any_kind_of_log() {
    let folder = Folder::new(&(IDENTITIES.to_owned() + &one("limit = '1/day'; key = 'key'")));
    for (arguments, header, template) in [
        ("-", "", line(r#""http_x_key":"KEY""#)),
        (
            "--field time=t --field key=org",
            "",
            "{\"t\":1772445600,\"org\":\"KEY\",\"message\":\"\"}\n".into(),
        ),
        ("- --format $msec $http_x_key", "", "1772445600.000 KEY\n".into()),
        ("- --format %t %{X-Key}i", "", "[02/Mar/2026:10:00:00 +0000] KEY\n".into()),
        ("-", "#Fields: date time cs(X-Key)\n", "2026-03-02 10:00:00 KEY\n".into()),
    ] {
        let log =
            header.to_owned() + &["a", "b", "a"].map(|key| template.replace("KEY", key)).concat();
        let (report, formats) = folder.replay_and_formats(arguments, log);
        assert_eq!(
            [&report["requests"], &report["refused"], &formats[0]["client_field"]],
            [&json!(3), &json!(1), &Value::Null],
            "{template}"
        );
    }
}

#[test]
fn the_address_is_needed_only_if_a_request_really_falls_back_to_it() {
    let keyed = line(r#""x_key":"a","path":"/a""#).repeat(2);
    let under = |settings: &str, log: String| {
        let file = format!("{IDENTITIES}exempt.paths = '/healthz'\n")
            + &one(&format!("limit = '1/day'; key = 'key'{settings}"));
        Folder::new(&file).replay("-", log)
    };
    let anonymous = keyed.clone() + &line(r#""path":"/a""#);
    assert!(why(&under("", anonymous.clone())).contains("no address for the requests that lack"));
    assert_eq!(under("; missing = 'skip'", anonymous.clone())["refused"], 1);
    assert_eq!(under("; missing = 'reject'", anonymous.clone())["refused"], 2);
    assert_eq!(under("", keyed + &line(r#""path":"/healthz""#))["refused"], 1);
    let mixed = under("", anonymous + &line(r#""path":"/a","ip":"192.0.2.1""#));
    assert!(mixed["first_skipped"][0].as_str().unwrap().contains("it has no address"));
}

#[test]
fn a_line_with_no_address_among_others_is_skipped_only_if_a_policy_needs_one() {
    let from = |ip: &str| Line { ip: ip.to_owned(), ..Line::at(0, 1) }.combined();
    let log =
        ["unix:", "192.0.2.1", "-", "host.example", "192.0.2.1"].map(from).concat() + "other\n";
    let all = Folder::new(&one("limit = '1/day'; key = 'global'")).replay("-", &log);
    assert_eq!((&all["requests"], &all["skipped_lines"]), (&json!(5), &json!(1)));

    let each = Folder::new(&one("limit = '1/day'")).replay("-", &log);
    let hit = json!([{ "caller": "192.0.2.1", "requests": 2, "refused": 1 }]);
    assert_eq!((&each["requests"], &each["policies"]["p"]["hardest_hit"]), (&json!(2), &hit));
    let skipped = each["first_skipped"].as_array().unwrap();
    let causes =
        ["1: it has no address", "3: it has no address", "4: it has no address", "6: it is in no"];
    assert!(
        skipped.len() == 4
            && skipped
                .iter()
                .zip(causes)
                .all(|(line, cause)| line.as_str().unwrap().contains(cause)),
        "{each}"
    );
}

#[test]
fn a_policy_is_left_out_if_one_of_the_logs_never_has_what_it_needs() {
    let folder = Folder::new(&one("limit = '1/day'"))
        .with("a.log", Line::at(0, 1).combined())
        .with("b.log", line(r#""request":"GET /""#));
    let report = folder.replay("a.log b.log", "");
    assert!(report["requests"] == 2 && why(&report).contains("--field ip=PATH"), "{report}");
}

#[test]
fn a_programs_other_lines_do_not_become_requests() {
    let folder = Folder::new(&one("limit = '1/day'; key = 'global'"));
    let no_http = Line::at(0, 1).combined().replace("GET / HTTP/1.1", "-");
    let others = [line(r#""msg":"started""#), line(r#""log":"started\n""#), no_http].concat();
    assert_eq!(folder.run_on("replay p.toml", others.as_bytes()).code, 1);
    let log = others + &line(r#""ip":"192.0.2.1","msg":"banned""#) + &line(r#""path":"/a""#);
    let report = folder.replay("-", log);
    assert_eq!((&report["requests"], &report["skipped_lines"]), (&json!(1), &json!(4)));
}
