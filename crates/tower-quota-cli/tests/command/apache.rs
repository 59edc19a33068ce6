//! `--format` with Apache's `LogFormat`.

use serde_json::json;
use tower_quota_tests::api::one;

use crate::Folder;
use crate::formats::{assert_right, folder};
use crate::samples::{WRAPPERS, log, wrapped};

const TEMPLATE: &str = r#"%h %l %u %t \"%r\" %>s %b \"%{User-Agent}i\" %D"#;
const LINE: &str =
    r#"ADDR - - [02/Mar/2026:START0 +0000] "VERB PATH HTTP/1.1" CODE - "a b" MILLIS000"#;

fn assert_reads(format: &str, line: &str) {
    for wrapper in ["LINE", WRAPPERS[0].1, "web-1  | LINE"] {
        let log = wrapped(wrapper, &log("", line));
        let (report, formats) = folder().replay_and_formats(&format!("- --format {format}"), log);
        assert_right(&report, "LogFormat", format);
        assert_eq!(formats[0]["format"], "LogFormat");
    }
}

#[test]
fn it_can_be_a_bare_template_or_a_whole_directive() {
    let plain = TEMPLATE.replace('\\', "");
    for format in [
        TEMPLATE.to_owned(),
        format!("\"{TEMPLATE}\" timed"),
        format!("LogFormat \"{TEMPLATE}\" timed"),
        format!("  logformat\t\"{}\"\r\n", TEMPLATE.replace("%>s", "\\\n%>s")),
        format!("LogFormat '{plain}' timed"),
        format!("LogFormat \"{plain}\" timed"),
        format!(
            "CustomLog \"|rotatelogs a.%Y 60\" \"{TEMPLATE}\" \"expr=%{{REQUEST_STATUS}} > 0\""
        ),
        plain,
    ] {
        assert_reads(&format, LINE);
    }
}

#[test]
fn each_directive_is_read_or_passed_over() {
    for (format, line) in [
        (
            r#"%v:%p %{c}a %a %t %m %U%q %H %s %>s %B %O %I %T "%{user-agent}i" "%{Vary}o" %{id}C"#,
            r#"a.example:443 10.0.0.9 ADDR [02/Mar/2026:START0 +0000] VERB PATH HTTP/1.1 302 CODE 0 9 9 SECS "a b" "a, b" -"#,
        ),
        (
            r#""%r" 100%% $5 %V %h:%{remote}p %t %s %{ms}T %400,501{Referer}i %!200{Accept}i %{User-Agent}i"#,
            r#""VERB PATH HTTP/1.1" 100% $5 a.example ADDR:80 [02/Mar/2026:START0 +0000] CODE MILLIS - - a b"#,
        ),
        (
            r"%{c}a\t%t\t%m\t%U\t%q\t%{User-Agent}i\t%<s\t%{us}T\t%k%X %L %{tid}P %{a}e %{b}n %^FB %{c}^ti %{SSL_CIPHER}x",
            "ADDR\t[02/Mar/2026:START0 +0000]\tVERB\tSTEM\t?QUERY\ta b\tCODE\tMILLIS000\t0+ - 7 - - 9 - -",
        ),
        (
            r#"{ \"at\":\"%t\", \"by\":\"%{X-Forwarded-For}i\", \"m\":\"%m\", \"u\":\"%{Host}i%U%q\", \"s\":%>s, \"d\":%D, \"ua\":\"%{User-Agent}i\" }"#,
            r#"{ "at":"[02/Mar/2026:START0 +0000]", "by":"ADDR", "m":"VERB", "u":"a.examplePATH", "s":CODE, "d":MILLIS000, "ua":"a b" }"#,
        ),
    ] {
        assert_reads(format, line);
    }
}

#[test]
fn a_time_in_any_form_is_the_start_unless_it_says_end() {
    for (directives, time) in [
        ("%{end:}t", "[02/Mar/2026:END0 +0000]"),
        ("%{%Y-%m-%d %H:%M:%S}t", "2026-03-02 START0"),
        ("%{begin:%c}t", "Mon Mar  2 START0 2026"),
        ("%{end:%a, %d %b %Y %T %Z}t", "Mon, 02 Mar 2026 END0 GMT"),
        ("[%{%d/%b/%Y %T}t.%{msec_frac}t %{%z}t]", "[02/Mar/2026 START +0000]"),
        ("%{end:%FT%T}t.%{end:msec_frac}t%{end:%z}t", "2026-03-02TEND+0000"),
        ("%{%T}t %u %{%m/%d/%y}t", "START0 - 03/02/26"),
        ("%t %{end:%F %T}t", "[02/Mar/2026:START0 +0000] 2026-03-02 END0"),
    ] {
        let line = LINE.replace("[02/Mar/2026:START0 +0000]", time);
        assert_reads(&TEMPLATE.replace("%t", directives), &line);
    }
}

#[test]
fn fractions_of_a_second_and_zones_count() {
    for (format, first, second) in [
        ("%{msec}t", "1772445600900", "1772445601100"),
        ("%{usec}t", "1772445600900000", "1772445601100000"),
        ("%{sec}t%{msec_frac}t", "1772445600900", "1772445601100"),
        ("%{%s}t.%{usec_frac}t", "1772445600.900000", "1772445601.100000"),
        (
            "%t %{msec_frac}t",
            "[02/Mar/2026:11:00:00 +0100] 900",
            "[02/Mar/2026:05:00:01 -0500] 100",
        ),
        (
            "%{%F %T}t,%{msec_frac}t %{%z}t",
            "2026-03-02 11:00:00,900 +0100",
            "2026-03-02 10:00:01,100 +0000",
        ),
    ] {
        let report = Folder::new(&one("limit = '1/s'"))
            .replay(&format!("- --format {format} %h"), format!("{first} ::1\n{second} ::1\n"));
        assert_eq!(
            (&report["from"], &report["refused"]),
            (&json!("2026-03-02T10:00:00Z"), &json!(1)),
            "{format}"
        );
    }
}

#[test]
fn headers_cookies_hosts_and_named_directives_feed_identities() {
    let lines = [
        "a.example:80 s%201 /a  200 1",
        "a.example:443 \"s\\x201\" /a ?b 200 1",
        "b.example:80 t /a  200 2",
    ];
    let log = lines.map(|line| format!("1772445600 {}\n", line.replace('"', "\\\""))).concat();
    let format = "%{sec}t %v:%p %{sid}C %U %q %>s %{X-Org}o";
    for (source, fields) in
        [("host", "-"), ("cookie:sid", "-"), ("extension", "--field who=%{X-Org}o")]
    {
        let file = format!("identity.who = '{source}'\n") + &one("limit = '1/day'; key = 'who'");
        let report = Folder::new(&file).replay(&format!("{fields} --format {format}"), &log);
        assert_eq!(
            (&report["policies"]["p"]["callers"], &report["refused"]),
            (&json!(2), &json!(1)),
            "{source}"
        );
    }
}

#[test]
fn a_directive_keeps_its_meaning_when_a_field_names_it() {
    let arguments = format!("--field duration=%D --field time=%t --format {TEMPLATE}");
    assert_right(&folder().replay(&arguments, log("", LINE)), "LogFormat", &arguments);
}

#[test]
fn a_header_that_a_policy_uses_and_only_some_statuses_log_draws_a_warning() {
    let format = TEMPLATE.replace("%{User", "%200,401{User");
    let report = folder().replay(&format!("- --format {format}"), log("", LINE));
    assert!(
        report["warnings"][0].as_str().unwrap().starts_with("%200,401{User-Agent}i is logged only")
    );
}

#[test]
fn a_format_that_cannot_work_is_refused_with_the_cause() {
    for (format, cause) in [
        ("%h %t %Z", "%Z is no directive"),
        ("%h %t %400{x}j", "%400{x}j is no directive"),
        ("%h %t %{min}T", "%{min}T is no directive"),
        ("%h %t %é", "%é is no directive"),
        ("%h %t %{Referer", "%{Referer is no directive"),
        ("%h %t 100%", "write %% for a percent sign"),
        ("%h %r", "it has no %t"),
        ("%h %{%T}t", "both the date and the time"),
        ("%h %{%F %J}t", "%{%F %J}t cannot be read"),
        ("%t %h%>s", "nothing stands between"),
        ("LogFormat \"%h %t", "a quote is not closed"),
        ("CustomLog a.log combined", "only a nickname"),
    ] {
        let ran = folder().run_on(&format!("replay p.toml --format {format}"), b"");
        assert!(ran.code == 1 && ran.err.contains(cause), "{format}: {}", ran.err);
    }
}
