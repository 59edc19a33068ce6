//! The dashboard and the alert rules in `monitoring/`, held to a real scrape and to promtool.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::path::Path;
use std::process::Command;

use metrics_exporter_prometheus::PrometheusBuilder;
use serde_json::{Value, json};
use tower_quota_tests::api::{get, one, policy};
use tower_quota_tests::redis::Redis;
use tower_quota_tests::scrape::Scrape;

use crate::{Instance, PATIENT};

const ALERTS: &str = include_str!("../../monitoring/alerts.yml");
const ALERT_TESTS: &str = include_str!("../../monitoring/alerts.test.yml");
const DASHBOARD: &str = include_str!("../../monitoring/dashboard.json");
const MANUAL: &str = include_str!("../../docs/observability.md");

/// Of a limiter with both stores and every kind of policy: with summaries, and with buckets.
async fn scrapes() -> Vec<Scrape> {
    let (server, folder, mut scrapes) = (Redis::start(), tempfile::tempdir().unwrap(), Vec::new());
    let with_buckets = PrometheusBuilder::new().set_buckets(&[0.01, 0.1]).unwrap();
    for (index, builder) in [PrometheusBuilder::new(), with_buckets].into_iter().enumerate() {
        let recorder = builder.build_recorder();
        let _recording = metrics::set_default_local_recorder(&recorder);
        let file = [
            format!("[store]\nfile = {:?}\n", folder.path().join(format!("{index}.db"))),
            one("limit = '1000000/day'; algorithm = 'fixed-window'; lease = true"),
            policy("login", "limit = '9/day'; local = true; meter = true"),
            policy("trial", "limit = '1/min'; mode = 'shadow'"),
            policy("load", "algorithm = 'adaptive'"),
        ];
        let instance =
            Instance::new(&format!("url = '{}'; {PATIENT}", server.url()), &file.concat());
        assert_eq!(instance.send(&get("/")).await.status, 200);
        instance.catch_up().await;
        scrapes.push(Scrape::of(&recorder));
    }
    scrapes
}

/// The dashboard's queries, with values in place of Grafana's variables for spans of time.
fn dashboard_queries() -> Vec<String> {
    let dashboard: Value = serde_json::from_str(DASHBOARD).unwrap();
    let panels = dashboard["panels"].as_array().unwrap();
    let targets = panels.iter().filter_map(|panel| panel["targets"].as_array()).flatten();
    let queries = targets.map(|target| target["expr"].as_str().unwrap());
    queries.map(|query| query.replace("$__rate_interval", "1m").replace("$__range", "1h")).collect()
}

/// Each metric that `text` names, with the matchers in the braces after it.
fn selectors(text: &str) -> Vec<(&str, Vec<&str>)> {
    let selector = |(start, _)| {
        let rest: &str = &text[start..];
        let (name, rest) = rest.split_at(
            rest.find(|c: char| !c.is_ascii_lowercase() && c != '_').unwrap_or(rest.len()),
        );
        let matchers = rest.strip_prefix('{').and_then(|rest| rest.split_once('}'));
        (name, matchers.into_iter().flat_map(|(all, _)| all.split(',').map(str::trim)).collect())
    };
    text.match_indices("tower_quota_").map(selector).collect()
}

/// Whether a series has this name and these labels, besides those that Prometheus adds.
fn has(scrape: &Scrape, (name, matchers): &(&str, Vec<&str>)) -> bool {
    let fits = |series: &str, matcher: &str| match matcher.split_once('=').unwrap() {
        ("job" | "instance", _) => true,
        (label, value) if value.starts_with('~') => series.contains(&format!("{label}=")),
        _ => series.contains(matcher),
    };
    scrape.series().iter().any(|series| {
        series.split('{').next() == Some(name)
            && matchers.iter().all(|matcher| fits(series, matcher))
    })
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn the_alerts_the_dashboard_and_the_manual_name_what_a_scrape_has() {
    let scrapes = scrapes().await;
    for selector in selectors(ALERTS).iter().chain(&selectors(ALERT_TESTS)) {
        assert!(scrapes.iter().all(|scrape| has(scrape, selector)), "an alert has {selector:?}");
    }
    // A quantile is asked for in both forms, and each scrape has one of them.
    let dashboard = DASHBOARD.replace("\\\"", "\"");
    for selector in selectors(&dashboard) {
        assert!(
            scrapes.iter().any(|scrape| has(scrape, &selector)),
            "the dashboard has {selector:?}"
        );
    }
    for query in dashboard_queries().iter().map(String::as_str).chain(ALERTS.lines()) {
        let grouped = query
            .split(" by (")
            .skip(1)
            .flat_map(|rest| rest.split(')').next().unwrap().split(", "));
        for label in grouped.filter(|label| !["job", "instance"].contains(label)) {
            let matcher = format!("{label}=~");
            let is_there = |(name, _): &(&str, _)| {
                scrapes.iter().any(|scrape| has(scrape, &(name, vec![&matcher])))
            };
            assert!(selectors(query).iter().any(is_there), "{query} groups by {label}");
        }
    }
    let table = MANUAL.split_once("## Metrics").unwrap().1;
    let documented: BTreeSet<_> = selectors(table).into_iter().map(|(name, _)| name).collect();
    assert_eq!(documented, scrapes[0].metrics());
    for metric in documented {
        assert!(DASHBOARD.contains(metric), "{metric} is not on the dashboard");
    }
}

#[track_caller]
fn run(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let [out, errors] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert!(output.status.success(), "{command:?}\n{out}{errors}");
    out
}

#[tokio::test]
#[ignore = "needs Redis and promtool; run scripts/test"]
async fn promtool_passes_the_alerts_their_tests_the_dashboards_queries_and_a_scrape() {
    let (root, folder) =
        (Path::new(env!("CARGO_MANIFEST_DIR")).join(".."), tempfile::tempdir().unwrap());
    let program = run(&mut Command::new(root.join("scripts/promtool-path")));
    let promtool = |arguments: &[&str]| {
        let mut command = Command::new(program.trim());
        command.args(arguments).current_dir(root.join("monitoring"));
        command
    };
    run(&mut promtool(&["check", "rules", "--lint-fatal", "alerts.yml"]));
    run(&mut promtool(&["test", "rules", "alerts.test.yml"]));
    for alert in ALERTS.lines().filter_map(|line| line.trim().strip_prefix("- alert: ")) {
        assert!(ALERT_TESTS.contains(&format!("alertname=\"{alert}\"")), "{alert} has no test");
    }

    let rule = |(index, query)| json!({ "record": format!("query_{index}"), "expr": query });
    let rules: Vec<_> = dashboard_queries().into_iter().enumerate().map(rule).collect();
    let path = folder.path().join("file");
    fs::write(&path, json!({ "groups": [{ "name": "dashboard", "rules": rules }] }).to_string())
        .unwrap();
    run(promtool(&["check", "rules"]).arg(&path));

    for scrape in scrapes().await {
        fs::write(&path, scrape.page).unwrap();
        run(promtool(&["check", "metrics"]).stdin(File::open(&path).unwrap()));
    }
}
