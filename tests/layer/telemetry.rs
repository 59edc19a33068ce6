use metrics_exporter_prometheus::PrometheusBuilder;
use tower::ServiceBuilder;
use tower_quota_tests::api::{Api, get, handler, now, one, policy, send};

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
    assert!(!page.contains(r#"queue_seconds_count{policy="trial"}"#), "{page}");
}
