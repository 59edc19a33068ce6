use metrics_exporter_prometheus::PrometheusBuilder;
use tower::ServiceBuilder;
use tower_quota::{Limiter, Policies, RateLimitLayer};
use tower_quota_tests::api::{Api, get, handler, now, one, policies, policy, send};
use tower_quota_tests::logs::Logs;
use tower_quota_tests::scrape::Scrape;

#[test]
fn metrics_count_decisions_queue_time_keys_and_evictions_by_policy_alone() {
    let queue = policy(
        "queue",
        "limit = '2/s'; algorithm = 'leaky-bucket'; paths = '/slow'; key = 'global'",
    );
    let api = Api::new(&format!(
        "store.max_keys = 4\n{}{queue}{}",
        one("limit = '2/min'"),
        policy("trial", "limit = '1/min'; mode = 'shadow'")
    ));
    api.advance(7.0);
    // Installed after the layer is made, as in many apps.
    let recorder = PrometheusBuilder::new().build_recorder();
    metrics::with_local_recorder(&recorder, || {
        let [mut first, mut second] = [(); 2].map(|()| api.start(&get("/slow")));
        api.advance(0.5);
        assert!(first.reply().is_some() && second.reply().is_some());
        assert_eq!(api.status(&get("/")), 429);
        (0..5).for_each(|peer| _ = api.send(&get("/").from(&format!("198.51.100.{peer}"))));
    });
    let page = recorder.handle().render();
    for line in [
        r#"tower_quota_decisions_total{policy="p",outcome="admitted"} 7"#,
        r#"tower_quota_decisions_total{policy="p",outcome="refused"} 1"#,
        r#"tower_quota_decisions_total{policy="trial",outcome="shadow-refused"} 2"#,
        r#"tower_quota_queue_seconds_sum{policy="queue"} 0.5"#,
        r#"tower_quota_queue_seconds_count{policy="queue"} 2"#,
        r#"tower_quota_keys{policy="p"} 4"#,
        r#"tower_quota_evictions_total{policy="p"} 2"#,
    ] {
        assert!(page.lines().any(|shown| shown == line), "{line} is not in\n{page}");
    }
    assert!(!page.contains("198.51") && !page.contains(r#"queue_seconds_count{policy="p"}"#));

    let keys =
        |count| recorder.handle().render().contains(&format!("keys{{policy=\"p\"}} {count}\n"));
    api.advance(120.0);
    metrics::with_local_recorder(&recorder, || api.send(&get("/")));
    assert!(keys(1), "after a sweep");
    drop(api);
    assert!(keys(0), "without the policy");
}

#[test]
fn a_request_that_an_inner_layer_refuses_is_not_counted_as_admitted() {
    let api = Api::new(&(policy("outer", "limit = '9/min'") + &one("limit = '1/min'")));
    let other = Api::new(&policy("other", "limit = '9/min'"));
    let stack = ServiceBuilder::new().layer(&other.layer).layer(api.layer.only(["outer"]).unwrap());
    let (service, recorder) =
        (stack.layer(&api.layer).service_fn(handler), PrometheusBuilder::new().build_recorder());
    metrics::with_local_recorder(&recorder, || {
        (0..3).for_each(|_| _ = now(send(&service, &get("/"))))
    });
    let page = recorder.handle().render();
    for policy in ["other", "outer", "p"] {
        assert!(
            page.contains(&format!("{{policy=\"{policy}\",outcome=\"admitted\"}} 1\n")),
            "{page}"
        );
    }
}

#[test]
fn a_permit_counts_as_admitted_once_and_a_shadow_queue_reports_no_wait() {
    let leaky = "limit = '9/s'; algorithm = 'leaky-bucket'";
    let api = Api::new(&(one(leaky) + &policy("trial", &format!("{leaky}; mode = 'shadow'"))));
    let recorder = PrometheusBuilder::new().build_recorder();
    metrics::with_local_recorder(&recorder, || drop(now(api.layer.limiter().admit(&get("/").0))));
    let page = recorder.handle().render();
    assert!(page.contains("{policy=\"p\",outcome=\"admitted\"} 1\n"), "{page}");
    assert!(page.contains("queue_seconds_count{policy=\"trial\"} 0\n"), "{page}");
}

fn refusals(policy: &str, outcome: &str, reason: &str) -> String {
    format!(r#"refusals_total{{policy="{policy}",outcome="{outcome}",reason="{reason}"}}"#)
}

#[test]
fn each_refusal_counts_under_its_reason_in_a_series_that_was_there_at_zero() {
    let recorder = PrometheusBuilder::new().build_recorder();
    let _recording = metrics::set_default_local_recorder(&recorder);
    let keyed = "limit = '9/min'; paths = '/keyed'; key = 'key'; missing = 'reject'";
    let api = Api::new(
        &[
            "identity.key = 'header:x-key'\n".to_owned(),
            one("limit = '1/min'; paths = '/'"),
            policy("also", "limit = '1/min'; paths = '/'; reason = 'slow-down'"),
            policy("trial", "limit = '1/min'; paths = '/trial'; mode = 'shadow'"),
            policy("keyed", &format!("{keyed}; overrides.unpaid = 'blocked'")),
            policy("jobs", "limit = '9/min'; key = 'manual'"),
        ]
        .concat(),
    );
    let before = Scrape::of(&recorder);
    let set: Vec<_> = before.values.iter().filter(|(_, value)| **value != 0.0).collect();
    assert!(
        matches!(set[..], [(series, _)] if series == "tower_quota_policies_version"),
        "{set:?}"
    );

    let (limiter, key) = (api.layer.limiter(), |key| get("/keyed").header("x-key", key));
    now(limiter.ban("keyed", "mallory", None)).unwrap();
    let calls = [get("/"), get("/"), get("/trial"), get("/trial"), get("/").without_peer()];
    assert_eq!(calls.map(|call| api.status(&call)), [200, 429, 200, 200, 500]);
    let calls = [get("/keyed"), key("a").header("x-key", "b"), key("mallory"), key("unpaid")];
    assert_eq!(calls.map(|call| api.status(&call)), [400, 400, 403, 403]);
    now(limiter.check("jobs", tower_quota::Caller::from("a").cost(10))).unwrap_err();
    now(limiter.check("typo", "a")).unwrap_err();

    let after = Scrape::of(&recorder);
    assert_eq!(before.series(), after.series());
    let expected = [
        refusals("p", "refused", "ip-rate"),
        refusals("also", "refused", "slow-down"),
        refusals("trial", "shadow-refused", "ip-rate"),
        refusals("p", "refused", "limiter-misconfigured"),
        refusals("keyed", "refused", "identity-missing"),
        refusals("keyed", "refused", "identity-ambiguous"),
        refusals("keyed", "refused", "banned"),
        refusals("keyed", "refused", "blocked"),
        refusals("jobs", "refused", "cost-exceeds-limit"),
        refusals("", "refused", "limiter-misconfigured"),
    ];
    for series in &expected {
        assert_eq!(after.value(series), 1.0, "{series}");
    }
    let all = after.values.iter().filter(|(series, _)| series.contains("refusals_total"));
    assert_eq!(all.map(|(_, value)| value).sum::<f64>(), expected.len() as f64);
    assert_eq!(after.value(r#"decisions_total{policy="keyed",outcome="refused"}"#), 4.0);
}

#[test]
fn a_recorder_that_is_installed_late_gets_every_series_with_the_first_request() {
    let idle = policy("idle", "limit = '2/s'; algorithm = 'leaky-bucket'; paths = '/idle'");
    for used in ["limit = '9/min'", "algorithm = 'adaptive'"] {
        let file = one(used) + &idle;
        let [early, late] = [(); 2].map(|()| PrometheusBuilder::new().build_recorder());
        let _first = metrics::with_local_recorder(&early, || Api::new(&file));
        let api = Api::new(&file);
        metrics::with_local_recorder(&late, || api.send(&get("/")));
        let (early, late) = (Scrape::of(&early), Scrape::of(&late));
        assert_eq!(early.series(), late.series());
        assert_eq!(early.value("policies_version"), late.value("policies_version"));
    }
}

#[test]
fn a_reload_declares_new_policies_and_shows_its_version_or_that_it_failed() {
    let recorder = PrometheusBuilder::new().build_recorder();
    let _recording = metrics::set_default_local_recorder(&recorder);
    let (first, added) = (one("limit = '9/min'"), policy("added", "algorithm = 'adaptive'"));
    let api = Api::new(&first);
    let shown = || {
        let scrape = Scrape::of(&recorder);
        let (applied, failed) =
            (r#"reloads_total{outcome="applied"}"#, r#"reloads_total{outcome="failed"}"#);
        ["policies_version", applied, failed, "reload_failing"]
            .map(|series| scrape.value(series) as u32)
    };
    let version = |file: &str| policies(file).settings().version();
    assert_eq!(shown(), [version(&first), 0, 0, 0]);
    api.send(&get("/"));

    let _only = api.layer.only(["p"]).unwrap();
    api.layer.limiter().reload(policies(&added)).unwrap_err();
    assert_eq!(shown(), [version(&first), 0, 1, 1]);
    assert!(!Scrape::of(&recorder).policies().contains("added"));

    let both = first + &added;
    api.reload(&both);
    assert_eq!(shown(), [version(&both), 1, 1, 0]);
    let scrape = Scrape::of(&recorder);
    assert_eq!(scrape.value(r#"shed_total{policy="added",priority="critical"}"#), 0.0);
    assert_eq!(scrape.value(&refusals("added", "refused", "overloaded")), 0.0);
    assert_eq!(scrape.value(r#"decisions_total{policy="p",outcome="admitted"}"#), 1.0);
    assert_eq!(scrape.value(r#"keys{policy="p"}"#), 1.0);

    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("bad.toml"), "[[policy").unwrap();
    for name in ["bad.toml", "absent.toml"] {
        api.layer.limiter().watch(folder.path().join(name)).unwrap_err();
    }
    assert_eq!(shown(), [version(&both), 1, 3, 1]);
}

#[test]
fn shedding_counts_under_the_reason_that_a_reload_has_given() {
    let recorder = PrometheusBuilder::new().build_recorder();
    let _recording = metrics::set_default_local_recorder(&recorder);
    let adaptive = "algorithm = 'adaptive'; limit = 1";
    let api = Api::new(&one(adaptive));
    let _busy = api.start(&get("/"));
    let shed = || {
        let mut waiting = api.start(&get("/"));
        assert!(waiting.reply().is_none());
        api.advance(2.0);
        assert_eq!(waiting.reply().unwrap().status, 503);
    };
    shed();
    api.reload(&one(&format!("{adaptive}; reason = 'busy'")));
    shed();
    let scrape = Scrape::of(&recorder);
    assert_eq!(
        ["overloaded", "busy"].map(|why| scrape.value(&refusals("p", "refused", why))),
        [1.0; 2]
    );
}

#[test]
fn the_version_follows_what_the_policies_say_and_not_their_layout_or_store() {
    let version = |top: &str, settings: &str| {
        let file =
            format!("{top}\nidentity.key = 'bearer'\n{}", one(&format!("key = 'key'; {settings}")));
        file.parse::<Policies>().unwrap().settings().version()
    };
    let usual = "limit = '9/min'; overrides.a = '1/min'";
    let first = version("", usual);
    assert_eq!(first, version("# A comment", "overrides = { a = '1/min' }; limit = '9/minute'"));
    assert_eq!(first, version("store.redis.url = 'redis://:secret@127.0.0.1:1'", usual));
    assert_ne!(first, version("", "limit = '8/min'; overrides.a = '1/min'"));
    assert_ne!(first, version("", "limit = '9/min'; overrides.b = '1/min'"));
    assert_ne!(first, version("", &format!("{usual}; mode = 'shadow'")));
    assert_ne!(first, version("store.max_keys = 5", usual));
}

#[tokio::test]
async fn the_counters_behind_events_are_in_no_label_and_no_log_line() {
    let (logs, recorder) = (Logs::capture(), PrometheusBuilder::new().build_recorder());
    let _recording = metrics::set_default_local_recorder(&recorder);
    let file = format!("store.max_keys = 4\n{}", one("limit = '2/day'; thresholds = [50]"));
    let limiter = Limiter::new(policies(&file));
    let service =
        ServiceBuilder::new().layer(RateLimitLayer::from(limiter.clone())).service_fn(handler);
    for peer in 0..30 {
        send(&service, &get("/").from(&format!("198.51.100.{}", peer / 3))).await;
    }
    limiter.flush().await.unwrap();
    assert!(!logs.with("quota event").is_empty() && logs.with("p#").is_empty());
    assert_eq!(Scrape::of(&recorder).policies(), ["", "*", "p"].into());
}
