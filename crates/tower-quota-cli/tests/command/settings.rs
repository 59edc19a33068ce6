//! Each setting shows in every command that it matters to.

use tower_quota_tests::api::one;
use tower_quota_tests::issuer::{Issuer, SECRET, claims};

use crate::{Folder, Line, combined};

fn file(settings: &str) -> String {
    format!(
        "store.redis.url = 'redis://127.0.0.1:1'\nidentity.plan = 'extension'\n{}",
        one(settings)
    )
}

#[test]
fn check_explain_docs_and_diff_describe_each_setting() {
    for (settings, words) in [
        (
            "limit = '2/day'; timezone = 'Asia/Tokyo'",
            ["Asia/Tokyo", "t=54000", "Asia/Tokyo", "Asia/Tokyo"],
        ),
        (
            "limit = '2/day'; meter = true; label = 'ip'; thresholds = 80",
            ["fires at 80%", "t=86400", "2 requests per day", "listed by ip"],
        ),
        ("limit = '2/day'; lease = true", ["shares", "leased share", "is an estimate", "breaking"]),
        (
            "limit = '2/day'; plans.due = 'blocked'",
            ["403", "403 Forbidden", "| 403 | `blocked`", "breaking"],
        ),
        (
            "limit = '2/day'; block_for = ['1day', '2day', '9day']; forget_after = '3day'",
            [
                "then 2 days, and 9 days each time",
                "retry-after: 86400",
                "forgotten 3 days after",
                "breaking",
            ],
        ),
        (
            "limit = '2/quarter'",
            ["per calendar quarter", "t=7776000", "per calendar quarter", "breaking"],
        ),
        (
            "limit = '2/year'",
            ["per calendar year", "t=31536000", "per calendar year", "resets the spending"],
        ),
        (
            "limit = '2/lifetime'; key = 'plan'",
            [
                "2 at once, and nothing after",
                "x-should-retry: false",
                "does not renew. Do not retry",
                "2 requests in all",
            ],
        ),
        (
            "limit = '2/s'; algorithm = 'leaky-bucket'; burst = 5; max_wait = '2s'",
            [
                "5 at once, then 2 per second",
                "with 4 requests in a queue, request 10",
                "up to 5 at once.\n- A burst passes at once",
                "(burst 5), 9 at once",
            ],
        ),
        ("limit = 'unlimited/day'", ["only counts", "None of", "any number", "0 breaking"]),
        (
            "limit = '2/day'; costs = [{ when.plan = 'due', cost = 2 }]",
            ["plan is due", "costs 2", "plan is `due`", "breaking"],
        ),
        (
            "algorithm = 'adaptive'; priorities = [{ paths = '/a', priority = 'critical' }]",
            ["fair share", "priority is critical", "| 503 | `overloaded`", "to adaptive"],
        ),
    ] {
        let folder = Folder::new(&file(settings))
            .with("old.toml", file("limit = '2/day'; algorithm = 'fixed-window'"));
        let commands = [
            "check p.toml",
            "explain p.toml GET /a --identity plan=due",
            "docs p.toml",
            "diff old.toml p.toml",
        ];
        for (command, words) in commands.into_iter().zip(words) {
            let out = folder.run(command).out;
            assert!(out.contains(words), "{settings}: {command}: {out}");
        }
    }
}

#[test]
fn replay_follows_the_policys_calendar_and_leaves_out_what_no_log_shows() {
    // Midnight in Tokyo is at second 54,000.
    let log = combined(&[1, 2, 3, 60_000, 60_001].map(|second| Line::at(second, 1)));
    let under = |settings| Folder::new(&file(settings)).replay("-", &log)["policies"]["p"].clone();
    for (settings, refused, lowest) in [
        ("limit = '2/day'; timezone = 'Asia/Tokyo'", 1, 3),
        ("limit = '2/day'; meter = true; label = 'ip'; thresholds = 80; lease = true", 3, 5),
        ("limit = 'unlimited/day'", 0, 5),
        ("limit = '2/quarter'", 3, 5),
        ("limit = '2/year'", 3, 5),
        ("limit = '4/lifetime'; key = 'global'", 1, 5),
        ("limit = '1/hour'; algorithm = 'leaky-bucket'; burst = 2", 1, 2400),
    ] {
        let report = under(settings);
        assert!(
            report["refused"] == refused && report["limit_for_99"] == lowest,
            "{settings}: {report}"
        );
    }
    assert_eq!(under("algorithm = 'adaptive'")["simulated"], false);
}

#[test]
fn check_explain_diff_and_replay_know_how_long_usage_is_kept() {
    let metered = file("limit = '2/month'; meter = true");
    let folder = Folder::new(&format!("store.keep_usage = '2 Years'\n{metered}"))
        .with("short.toml", format!("store.keep_usage = '1d'\n{metered}"));
    for (command, words) in [
        ("check p.toml", "kept for 732 days"),
        ("explain p.toml GET /", "kept for 732 days"),
        ("diff p.toml short.toml", "kept for 93 days"),
        ("diff p.toml short.toml", "removes usage older than 93 days"),
        ("docs p.toml", "2 requests per"),
        ("schema", "keep_usage"),
    ] {
        let out = folder.run(command).out;
        assert!(out.contains(words), "{command}: {out}");
    }
    let line = b"192.0.2.1 - - [01/Jan/2026:00:00:00 +0000] \"GET / HTTP/1.1\" 200 1\n".repeat(3);
    assert!(folder.run_on("replay p.toml - --json", &line).out.contains("\"refused\": 1"));
}

#[test]
fn diff_knows_that_a_month_outlasts_a_change_of_algorithm() {
    let plans = "limit = '100/day'; plans.pro = '5M/month'";
    let folder = Folder::new(&file(plans))
        .with("metered.toml", file(&format!("{plans}; meter = true")))
        .with("moved.toml", file(&format!("{plans}; meter = true; key = 'plan'")));
    assert!(
        folder
            .run("diff p.toml metered.toml")
            .out
            .contains("spending of callers whose period is not a month")
    );
    assert!(
        folder.run("diff metered.toml moved.toml").out.contains("exported only with the old file")
    );
}

fn by_claim(issuer: &str) -> String {
    let policy = one("limit = '1/day'; key = 'user'; before_auth = true");
    format!(
        "jwt = {{ secret_env = 'KEY', issuer = {issuer} }}\nidentity.user = 'jwt:sub'\n{policy}"
    )
}

#[test]
fn every_command_knows_of_claims_and_needs_no_secret() {
    let folder = Folder::new(&by_claim("'us'"))
        .with("wider.toml", by_claim("['us', 'them']"))
        .with("set.toml", by_claim("'us', audience = 'api'").replace("secret_env", "jwks_file"));
    for (command, words) in [
        ("check p.toml", "a signature by the secret in KEY and the issuer us"),
        ("explain p.toml GET / --identity user=ann", "keyed by user \"ann\""),
        ("explain p.toml GET /", "in place of the absent user"),
        ("docs p.toml", "each user"),
        ("docs set.toml", "| 429 | `bad-tokens`"),
        ("diff p.toml wider.toml", "1 change for clients, 0 breaking"),
        ("diff wider.toml p.toml", "breaking: what makes a token valid"),
        ("schema", "jwks_url"),
    ] {
        let out = folder.run(command).out;
        assert!(out.contains(words), "{command}: {out}");
    }
    let line = |user| {
        format!("192.0.2.1 - {user} [01/Jan/2026:00:00:00 +0000] \"GET / HTTP/1.1\" 200 1\n")
    };
    let log = ["ann", "ann", "bob", "-", "-"].map(line).concat();
    assert_eq!(folder.replay("- --field user=user", log)["refused"], 2);
}

#[test]
fn explain_verifies_a_token_and_says_why_it_fails() {
    let token = Issuer::with_secret(SECRET.as_bytes()).token(&claims("ann"));
    for (issuer, variable, words) in [
        ("'us'", "KEY", "keyed by user \"ann\""),
        ("'them'", "KEY", "its `iss` is not `jwt.issuer`"),
        ("'us'", "OTHER", "set KEY"),
    ] {
        let folder = Folder::new(&by_claim(issuer));
        let mut command = folder.command("explain p.toml GET / -H");
        let output = command
            .arg(format!("authorization: Bearer {token}"))
            .env(variable, SECRET)
            .output()
            .unwrap();
        let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert!(text.contains(words), "{text}");
    }
}

#[test]
fn replay_lets_blocks_grow() {
    let log = combined(&[0, 1, 100, 101, 200, 300].map(|second| Line::at(second, 1)));
    for (blocks, refused) in [("'1min'", 2), ("['1min', '1h']", 4)] {
        let folder = Folder::new(&file(&format!("limit = '1/min'; block_for = {blocks}")));
        assert_eq!(folder.replay("-", &log)["policies"]["p"]["refused"], refused, "{blocks}");
    }
}

#[test]
fn the_schema_and_openapi_allow_a_list_of_blocks_and_a_refusal_with_no_wait() {
    let folder = Folder::new(&file("limit = '2/lifetime'; key = 'plan'"));
    let json = |line| serde_json::from_str::<serde_json::Value>(&folder.run(line).out).unwrap();
    let blocks = &json("schema")["definitions"]["policy"]["properties"]["block_for"];
    assert_eq!([&blocks["anyOf"][0]["type"], &blocks["anyOf"][1]["type"]], ["string", "array"]);
    let components = &json("docs p.toml --format openapi")["components"];
    assert_eq!(components["headers"]["Retry-After"]["required"], false);
    assert!(
        !components["schemas"]["RateLimitProblem"]["required"].to_string().contains("retry_after")
    );
}
