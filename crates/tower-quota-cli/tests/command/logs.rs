//! Logs as they are really written and saved.

use std::io::Write;

use flate2::Compression;
use flate2::write::GzEncoder;
use serde_json::json;
use tower_quota_tests::api::{one, policy};

use crate::{Folder, Line, combined, traffic};

fn folder() -> Folder {
    Folder::new(
        &(one("limit = '20/min'; algorithm = 'fixed-window'; count_statuses = 200")
            + &policy("search", "limit = '2/min'; paths = '/search'; methods = 'GET'")),
    )
}

fn gzipped(text: &str) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(text.as_bytes()).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn every_way_to_write_or_save_a_log_gives_the_same_report() {
    let (lines, folder) = (traffic(1), folder());
    let (clean, caddy) =
        (combined(&lines), lines.iter().map(|line| line.caddy("")).collect::<String>());
    let expected = folder.replay("-", &clean);
    assert!(
        expected["requests"] == 3000
            && expected["refused"].as_u64() > Some(100)
            && expected["skipped_lines"] == 0
    );

    let latin1 = |text: String| text.chars().map(|c| c as u8).collect::<Vec<_>>();
    let variants: [(&str, Vec<u8>); 18] = [
        ("CRLF and a byte-order mark", format!("\u{feff}{}", clean.replace('\n', "\r\n")).into()),
        ("CR alone", clean.replace('\n', "\r").into()),
        ("UTF-16", format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect()),
        ("a JSON array", format!("[{}]", caddy.trim_end().replace('\n', ",")).into()),
        (
            "JSON over several lines",
            caddy.replace('{', "{\r\n  ").replace("/\"", "/?a={\\\"\"").into(),
        ),
        ("blank lines", clean.replace('\n', " \n\n").into()),
        (
            "not UTF-8",
            latin1(
                clean
                    .replace("curl", "cürl")
                    .replace("q=a", "q=é <")
                    .replace("- - [", "- jörg [x] ["),
            ),
        ),
        ("a cut last line", clean[..clean.len() - 5].into()),
        ("Common", clean.replace(" \"-\" \"curl/8\"", "").into()),
        ("trailing fields", clean.replace('\n', " rt=0.01 \"a] \"b\"\n").into()),
        ("escaped quotes", clean.replace("q=a", r#"q=\"a\" 500 \\"#).into()),
        (
            "a host first",
            clean.lines().map(|line| format!("a.example:443 {line}\n")).collect::<String>().into(),
        ),
        (
            "another zone",
            clean.replace("01/Jan/2026:00", "31/Dec/2025:16").replace("+0000", "-0800").into(),
        ),
        (
            "ISO times",
            clean.replace("01/Jan/2026:00", "2026-01-01T05").replace(" +0000", "+05:00").into(),
        ),
        ("gzip", gzipped(&clean)),
        ("joined gzip", [gzipped(&clean[..5000]), gzipped(&clean[5000..])].concat()),
        ("Caddy", format!("\u{feff}{}", caddy.replace('\n', "\r\n")).into()),
        ("Caddy, not UTF-8", latin1(caddy.replace("info", "ïnfo"))),
    ];
    for (name, log) in variants {
        assert_eq!(folder.replay("-", log), expected, "{name}");
    }
}

#[test]
fn the_logs_of_common_setups_need_no_option() {
    let folder = Folder::new(
        &("client_ip.trusted_proxies = '10.0.0.0/8'\n".to_owned() + &one("limit = '1/day'")),
    );
    for template in [
        r#"ADDR - - [07/Dec/2026:TIME +0100] "GET /a HTTP/1.1"  200 5 "-" "agent""#,
        r#"10.0.0.9 ADDR - - [02/Mar/2026:TIME +0000] "GET /a HTTP/1.1" 200 12 "-" "demo/1""#,
        "[pid: 7|app: 0|req: 0/0] ADDR () {38 vars in 696 bytes} [Mon Dec  7 TIME 2026] GET /a => generated 5 bytes in 12 msecs (HTTP/1.1 200) 2 headers in 70 bytes (1 switches on core 0)",
        r#"{"timestamp": "2026-12-07TTIME.894723Z", "level": "INFO", "fields": {"message": "finished processing request", "latency": "12 ms", "status": 200}, "span": {"method": "GET", "uri": "/a", "client.address": "ADDR", "name": "request"}}"#,
    ] {
        let line = |n: u32| {
            template
                .replace("ADDR", &format!("192.0.2.{}", n % 3 + 1))
                .replace("TIME", &format!("11:05:0{n}"))
                + "\n"
        };
        let report = folder.replay("-", (0..6).map(line).collect::<String>());
        assert_eq!(
            json!([
                report["requests"],
                report["skipped_lines"],
                report["policies"]["p"]["callers"],
                report["refused"],
                report["warnings"]
            ]),
            json!([6, 0, 3, 3, []]),
            "{template}"
        );
    }
}

#[test]
fn other_json_is_read_through_a_mapping() {
    let (lines, folder) = (traffic(2), folder());
    let line = |line: &Line| {
        let (method, path) = line.request.split_once(' ').unwrap();
        let fields = json!({ "at": (1_767_225_600 + line.second) * 1000, "client": { "ip": format!("{}:80", line.ip) }, "http.method": method.to_lowercase(), "url": path, "code": line.status.to_string() });
        format!("{fields}\n")
    };
    let (log, mapping) = (
        lines.iter().map(line).collect::<String>(),
        "--field time=at --field ip=client.ip --field method=http.method --field path=url --field status=code",
    );
    assert_eq!(folder.replay(mapping, &log), folder.replay("-", combined(&lines)));
    assert!(folder.run_on("replay p.toml", log.as_bytes()).err.contains("--field time=PATH"));
    let misspelt =
        folder.run_on(&format!("replay p.toml {mapping} --field status=cod"), log.as_bytes());
    assert!(misspelt.code == 1 && misspelt.err.contains("--field status: no line"));
    assert!(
        folder.run("replay p.toml --field tennant=a").err.contains("--field tennant: use time")
    );
}

#[test]
fn disorder_of_five_minutes_and_several_logs_are_put_in_order() {
    let lines: Vec<_> = (0..2000).map(|second| Line::at(second, second % 2)).collect();
    let (mut late, mut random) = (lines.clone(), fastrand::Rng::with_seed(1));
    late.sort_by_cached_key(|line| line.second + random.u64(..=300));
    let (even, odd): (Vec<_>, Vec<_>) = late.iter().cloned().partition(|line| line.second % 3 == 0);
    let folder = Folder::new(&one("limit = '7/20s'; algorithm = 'sliding-log'"))
        .with("a.log", combined(&even))
        .with("b.gz", gzipped(&combined(&odd)));
    let expected = folder.replay("-", combined(&lines));
    assert_eq!(
        (folder.replay("-", combined(&late)), folder.replay("b.gz a.log", "")),
        (expected.clone(), expected)
    );
}

#[test]
fn a_log_that_is_newest_first_or_joined_in_any_order_gives_the_sorted_ones_report() {
    // Under these policies, the order within a second matters too.
    let folder = Folder::new(
        &(one("limit = '2/s'; key = 'global'")
            + &policy("login", "limit = '3/min'; count_statuses = 401; block_for = '1min'")),
    );
    let lines = traffic(5);
    let (expected, third) = (folder.replay("-", combined(&lines)), |n: usize| {
        combined(&lines[n * 1001..lines.len().min((n + 1) * 1001)])
    });
    let reversed =
        |log: String| log.lines().rev().map(|line| format!("{line}\n")).collect::<String>();
    for (name, log) in [
        ("newest first", reversed(combined(&lines))),
        ("joined", third(2) + &third(0) + &third(1)),
        ("joined, each newest first", reversed(third(2) + &third(0) + &third(1))),
    ] {
        assert_eq!(folder.replay("-", log), expected, "{name}");
    }

    let (one, other): (Vec<_>, Vec<_>) =
        lines[..200].iter().cloned().partition(|line| line.status == 200);
    let (one, other) = (combined(&one), combined(&other));
    assert_eq!(folder.replay("-", one.clone() + &other), folder.replay("-", other + &one));
}

#[test]
fn shuffled_lines_and_one_from_the_future_lose_nothing() {
    let mut lines: Vec<_> = (0..2000).map(|n| Line::at(n * 7, n % 3)).collect();
    let folder = Folder::new(&one("limit = '2/min'; algorithm = 'sliding-log'"));
    let expected = folder.replay("-", combined(&lines));
    fastrand::Rng::with_seed(1).shuffle(&mut lines);
    assert_eq!(folder.replay("-", combined(&lines)), expected);

    let stray = Line::at(0, 9).combined().replace("2026", "2099").repeat(2);
    let report = folder.replay("-", combined(&lines[..1000]) + &stray + &combined(&lines[1000..]));
    assert_eq!(
        (&report["requests"], &report["skipped_lines"], &report["refused"]),
        (&json!(2002), &json!(0), &expected["refused"])
    );
}

#[test]
fn when_most_lines_are_unreadable_that_comes_first_with_its_cause() {
    let good = Line::at(0, 1).combined();
    for (bad, cause) in [
        ("some other text\n", "--format"),
        ("{\"level\": 1}\n", "--field time=PATH"),
        ("(\u{b5}/\0X\0\n", "unpack"),
    ] {
        let out = folder().run_on("replay p.toml", (good.clone() + &bad.repeat(2)).as_bytes()).out;
        let first = out.lines().next().unwrap();
        assert!(
            first.contains("Most lines could not be read (2 of 3)") && first.contains(cause),
            "{out}"
        );
        assert_eq!(folder().replay("-", good.repeat(2) + bad)["warnings"], json!([]));
    }
}

#[test]
fn equal_times_keep_the_order_of_their_lines() {
    let report =
        Folder::new(&(one("limit = '1/min'; key = 'global'") + &policy("each", "limit = '1/min'")))
            .replay("-", combined(&[5, 5, 9, 9].map(|caller| Line::at(0, caller))));
    assert_eq!(
        report["policies"]["each"]["hardest_hit"],
        json!([{ "caller": "198.51.100.5", "requests": 2, "refused": 1 }])
    );
}

#[test]
fn unreadable_lines_are_counted_and_the_first_few_named_but_never_quoted() {
    let good = |second| Line::at(second, 1).combined();
    let stray = good(0).replace("2026", "2099");
    let bad = [
        "secret\n".to_owned(),
        good(1).replace("GET / HTTP/1.1", "-"),
        "{\"secret\n".into(),
        "x".repeat(3 << 20) + "\n",
        good(1).replace("Jan", "Foo"),
    ];
    let log = [
        good(0),
        stray,
        bad.concat(),
        combined(&[400, 900, 901, 902, 10].map(|second| Line::at(second, 1))),
        good(903)[..40].into(),
    ]
    .concat();
    let report = folder().replay("-", log);
    assert_eq!((&report["requests"], &report["skipped_lines"]), (&json!(7), &json!(6)));
    assert_eq!(report["first_skipped"].as_array().unwrap().len(), 5);
    assert_eq!(report["first_skipped"][3], "standard input, line 6: it is longer than 1 MiB");
    assert!(!report.to_string().contains("secret"));

    let packed = gzipped(&combined(&traffic(1)));
    let cut = folder().replay("-", &packed[..packed.len() / 2]);
    assert!(
        cut["requests"].as_u64() > Some(1000)
            && cut["first_skipped"][0].as_str().unwrap().ends_with("cut short here")
    );
    assert_eq!(folder().replay("-", "")["requests"], 0);
}
