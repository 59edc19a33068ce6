use std::collections::HashMap;
use std::net::TcpListener;

use serde_json::json;
use tower_quota_tests::api::{one, policy};

use crate::{API, Folder, Line, combined, traffic};

#[test]
fn the_table_and_the_json_show_the_same_replay() {
    let folder = Folder::new(API).with("a.log", combined(&traffic(1)) + "not a request\n");
    insta::assert_snapshot!("table", folder.run("replay p.toml a.log").out);
    insta::assert_snapshot!("json", folder.run("replay p.toml a.log --json").out);
}

#[test]
fn a_fixed_window_refuses_what_counting_by_minute_gives() {
    let (lines, mut minutes) = (traffic(3), HashMap::<_, u64>::new());
    lines.iter().for_each(|line| *minutes.entry((&line.ip, line.second / 60)).or_default() += 1);
    let expected: u64 = minutes.values().map(|count| count.saturating_sub(20)).sum();
    let report = Folder::new(&one("limit = '20/min'; algorithm = 'fixed-window'"))
        .replay("-", combined(&lines));
    assert_eq!(
        (&report["refused"], &report["policies"]["p"]["refused"]),
        (&json!(expected), &json!(expected))
    );
}

#[test]
fn the_suggested_limits_are_the_lowest_that_leave_so_many_untouched() {
    for rest in [
        "",
        "algorithm = 'fixed-window'",
        "algorithm = 'sliding-window'",
        "algorithm = 'sliding-log'",
        "count_statuses = 401; algorithm = 'sliding-log'",
        "count_statuses = 401",
    ] {
        let log = combined(&traffic(4));
        let under = |count: u64| {
            Folder::new(&one(&format!("limit = '{count}/min'; {rest}"))).replay("-", &log)["policies"]["p"].clone()
        };
        let report = under(5);
        assert_eq!(report["callers"], 120);
        for (figure, allowed) in [("limit_for_99", 1), ("limit_for_99_9", 0)] {
            let count = report[figure].as_u64().unwrap();
            let affected =
                [count, count - 1].map(|count| under(count)["callers_affected"].as_u64().unwrap());
            assert!(
                affected[0] <= allowed && affected[1] > allowed,
                "{rest} {figure} {count}: {affected:?}"
            );
        }
    }
}

#[test]
fn a_policy_that_the_log_cannot_feed_is_named_and_changes_nothing() {
    let unfed = [
        ("tenant", "key = 'tenant'; limit = '1/day'", "no tenant"),
        ("plans", "limit = '1/day'; plans.pro = '2/day'", "no plan"),
        ("token", "limit = '1/day'; when.token = false", "no token"),
        ("slots", "limit = 1; algorithm = 'concurrency'", "no duration"),
        ("rows", "limit = '1/day'; unit = 'rows'; cost = 1", "no rows"),
        ("route", "limit = '1/day'; key = 'route'", "router's patterns"),
        ("manual", "limit = '1/day'; key = 'manual'", "a handler"),
    ];
    let file = "identity = { tenant = 'extension', plan = 'extension', token = 'bearer' }\nexempt = { paths = '/a', policies = 'rows' }\n".to_owned() + &unfed.map(|(name, rest, _)| policy(name, rest)).concat();
    let report = Folder::new(&file).replay("-", combined(&traffic(1)));
    assert_eq!((&report["requests"], &report["refused"]), (&json!(3000), &json!(0)));
    for (name, _, why) in unfed {
        let policy = &report["policies"][name];
        assert!(
            policy["simulated"] == false
                && policy["refused"].is_null()
                && policy["not_simulated"].as_str().unwrap().contains(why),
            "{policy}"
        );
    }
}

#[test]
fn json_lines_feed_identities_plans_and_costs() {
    let file = "identity = { tenant = 'extension', plan = 'extension' }\n".to_owned()
        + &one("key = 'tenant'; limit = '10/day'; unit = 'rows'; cost = 1; plans.pro = '20/day'");
    let line = |n| {
        Line::at(n, 1).caddy(&format!(
            r#","user":{{"org":{},"tier":"{}"}},"size":5"#,
            n % 2,
            ["free", "pro"][n as usize % 2]
        ))
    };
    let (folder, log) =
        (Folder::new(&file), (0..12).map(line).collect::<String>() + &Line::at(12, 1).caddy(""));
    let report =
        folder.replay("--field tenant=user.org --field plan=user.tier --field rows=size", &log);
    assert_eq!(
        (&report["policies"]["p"]["matched"], &report["refused"]),
        (&json!(12), &json!(4 + 2))
    );
    let misspelt = folder.run_on(
        "replay p.toml --field tenant=user.orq --field plan=user.tier --field rows=size",
        log.as_bytes(),
    );
    assert!(misspelt.code == 1 && misspelt.err.contains("--field tenant: no line"));
}

#[test]
fn durations_feed_slots_and_queues() {
    // Four requests that all start at second 10, and take 3 seconds each.
    let log = Line::at(13, 1).caddy(r#","duration":3.0"#).repeat(4);
    for (rest, refused) in
        [("limit = 2", 2), ("limit = 1; max_wait = '4s'", 2), ("limit = 1; max_wait = '7s'", 1)]
    {
        let report =
            Folder::new(&one(&format!("algorithm = 'concurrency'; {rest}"))).replay("-", &log);
        assert_eq!(
            (
                &report["refused"],
                &report["policies"]["p"]["refused"],
                &report["policies"]["p"]["limit_for_99"]
            ),
            (&json!(refused), &json!(refused), &json!(4)),
            "{rest}"
        );
    }
    let under = |count| {
        Folder::new(&one(&format!("limit = '{count}/s'; algorithm = 'leaky-bucket'")))
            .replay("-", &log)
    };
    assert_eq!(
        (
            &under(1)["refused"],
            &under(under(1)["policies"]["p"]["limit_for_99"].as_u64().unwrap())["refused"]
        ),
        (&json!(2), &json!(0))
    );
}

#[test]
fn identities_are_masked_unless_asked_for_and_log_text_stays_text() {
    let folder = Folder::new(
        &("identity.key = 'header:x-api-key'\n".to_owned()
            + &one("limit = '1/day'; key = ['key', 'ip']")),
    );
    let log =
        Line::at(0, 7).caddy("").replace("secret-", r"secret<script>\u001b[2J\u202e").repeat(3);
    let outputs = |flags: &str| {
        let table =
            folder.run_on(&format!("replay p.toml --html out.html{flags}"), log.as_bytes()).out;
        [table, std::fs::read_to_string(folder.0.path().join("out.html")).unwrap()]
    };
    assert!(
        outputs("")
            .iter()
            .all(|text| text.contains("key #1, 198.51.100.7") && !text.contains("secret"))
    );
    assert!(!folder.replay("-", &log).to_string().contains("secret"));
    let [table, page] = outputs(" --show-identities");
    assert!(
        table.contains(r"secret<script>\u{1b}[2J\u{202e}")
            && page.contains(r"secret&lt;script&gt;\u{1b}")
            && !page.contains("<script")
    );
    assert!(!page.contains("src=") && !page.contains("href=") && page.matches("<svg").count() == 2);
    assert_eq!(folder.run("replay p.toml --html p.toml").code, 1);
}

#[test]
fn the_files_redis_is_never_touched() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    listener.set_nonblocking(true).unwrap();
    let store = format!(
        "store.redis = {{ url = 'redis://{}', on_failure = 'closed' }}\n",
        listener.local_addr().unwrap()
    );
    let folder = Folder::new(&(store + &one("limit = '9/s'")));
    assert_eq!(folder.replay("-", Line::at(0, 1).combined())["refused"], 0);
    assert!(
        folder.run("explain p.toml GET /").out.contains("200 OK") && listener.accept().is_err()
    );
}
