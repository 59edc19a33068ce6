//! Patterns, alternatives, secrets, blocked policies and bytes, in each command.

use tower_quota_tests::api::one;

use crate::{Folder, Line, combined};

const IDENTITIES: &str = "identity = { agent = 'header:user-agent', page = 'query:page' }\n";

fn file(settings: &str) -> String {
    format!("{IDENTITIES}{}", one(settings))
}

fn says(folder: &Folder, lines: &[(&str, &str)]) {
    for (command, words) in lines {
        let ran = folder.run(command);
        assert!(ran.out.contains(words), "{command}: {}{}", ran.out, ran.err);
    }
}

#[test]
fn conditions_and_blocked_policies_show_in_every_command() {
    let when = "when = [{ agent = 'curl/*' }, { page = { not = '1' }, ip = '10.0.0.0/8' }]";
    let folder = Folder::new(&file(&format!("limit = 'blocked'; {when}")))
        .with("narrow.toml", file("limit = 'blocked'; when.agent = 'curl/8*'"));
    says(
        &folder,
        &[
            ("check p.toml --strict", "agent matches curl/*, or where"),
            ("check p.toml", "page is not 1"),
            ("explain p.toml GET / -H user-agent:curl/8", "it blocks the request"),
            ("explain p.toml GET /", "it holds only where agent matches curl/*"),
            ("explain p.toml GET / -H user-agent:a -H user-agent:curl/8", "it blocks the request"),
            ("docs p.toml", "refused with 403"),
            ("diff p.toml narrow.toml", "0 breaking"),
            ("diff narrow.toml p.toml", "1 breaking"),
        ],
    );
    assert!(!folder.run("docs p.toml").out.contains("10.0.0.0"));
    let report = folder.replay("-", combined(&[Line::at(0, 1), Line::at(1, 2), Line::at(2, 2)]));
    let own = &report["policies"]["p"];
    assert!(report["refused"] == 3 && own["refused"] == 3 && own["callers"] == 2, "{report}");
    assert!(
        own["hardest_hit"][0]["caller"] == "198.51.100.2" && own["limit_for_99"].is_null(),
        "{report}"
    );
}

#[test]
fn a_secret_is_used_where_it_is_set_and_never_shown() {
    const SECRET: &str = "0123456789abcdef";
    let exempt = "[[exempt]]\nwhen.agent = { secret_env = 'PROBE' }\n";
    let folder = Folder::new(&format!("{IDENTITIES}{exempt}{}", one("limit = '1/min'")));
    let explain = format!("explain p.toml GET / -H user-agent:{SECRET}");
    says(&folder, &[("check p.toml --strict", "p"), (&explain, "PROBE is not set here")]);
    for line in [&explain, "check p.toml", "docs p.toml"] {
        let out =
            String::from_utf8(folder.command(line).env("PROBE", SECRET).output().unwrap().stdout)
                .unwrap();
        assert!(
            !out.contains(SECRET) && out.contains("an exemption covers") == (line == explain),
            "{out}"
        );
    }
    let report = folder.replay("-", combined(&[Line::at(0, 1), Line::at(1, 1)]));
    assert!(
        report["refused"] == 1 && report["warnings"].to_string().contains("goes by a secret"),
        "{report}"
    );
}

#[test]
fn bytes_show_in_every_command() {
    let folder =
        Folder::new(&file("limit = '100MB/hour'; burst = '1MiB'; count_bytes = 'request'"))
            .with("both.toml", file("limit = '1GiB/hour'; count_bytes = 'both'"));
    says(
        &folder,
        &[
            ("check p.toml --strict", "100 MB of uploads per hour (burst 1 MiB)"),
            ("explain p.toml POST / -H content-length:500000", "this request costs 500 kB"),
            ("explain p.toml POST / -H content-length:500000", "request 3"),
            ("explain p.toml POST / -H transfer-encoding:chunked", "this request costs 1 byte"),
            ("explain p.toml GET /", "this request costs 0 bytes"),
            ("explain both.toml GET /", "0 bytes and its response"),
            ("docs both.toml", "1 GiB of uploads and downloads per hour"),
            ("diff p.toml both.toml", "bytes of uploads and downloads"),
        ],
    );
}

#[test]
fn replay_finds_the_sizes_in_the_log() {
    let lines = [0, 1, 2, 3].map(|second| Line::at(second, 1));
    let limit = "limit = '1kB/hour'; algorithm = 'fixed-window'";
    let under = |counted: &str, arguments: &str, log: &str| {
        let folder = Folder::new(&file(&format!("{limit}; count_bytes = '{counted}'")));
        folder.replay(arguments, log)["policies"]["p"].take()
    };
    let responses = under("response", "-", &combined(&lines));
    assert!(responses["refused"] == 2 && responses["limit_for_99"] == 2048, "{responses}");
    assert_eq!(under("request", "-", &combined(&lines))["simulated"], false);
    let folder = Folder::new(&file(&format!("{limit}; count_bytes = 'response'")));
    let table = folder.run_on("replay p.toml", combined(&lines).as_bytes()).out;
    assert!(table.contains(" 1 kB/hour ") && table.contains(" 2 KiB/hour"), "{table}");

    let caddy: String =
        lines.iter().map(|line| line.caddy(r#","bytes_read":300,"size":1,"own":600"#)).collect();
    assert_eq!(under("both", "-", &caddy)["refused"], 1);
    assert_eq!(under("both", "- --field request-bytes=size", &caddy)["limit_for_99"], 8);
    assert_eq!(under("request", "- --field request-bytes=own", &caddy)["refused"], 3);
}

#[test]
fn check_and_explain_can_go_by_the_rules_of_serve() {
    let folder = Folder::new(&format!(
        "[[exempt]]\npaths = '/{{*rest}}.css'\n{}",
        one("limit = '1/min'; paths = '/login'")
    ));
    says(
        &folder,
        &[
            ("explain p.toml POST /LOGIN", "does not apply"),
            ("explain p.toml POST /LOGIN --serve", "p: applies"),
            ("check p.toml", "is valid"),
        ],
    );
    assert!(folder.run("check p.toml --serve").err.contains("literal prefix"));
}
