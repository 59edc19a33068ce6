use metrics_exporter_prometheus::PrometheusBuilder;
use tower_quota_tests::api::{get, policy};
use tower_quota_tests::logs::Logs;
use tower_quota_tests::scrape::Scrape;

use crate::Machine;

#[test]
fn a_restart_shows_the_file_as_saved_and_its_keys_under_the_policies_own_names() {
    let (mut machine, kept) = (Machine::new(), policy("PerIp", "limit = '9/day'"));
    machine.start(&(kept.clone() + &policy("gone", "limit = '9/day'"))).send(&get("/"));

    let recorder = PrometheusBuilder::new().build_recorder();
    let _recording = metrics::set_default_local_recorder(&recorder);
    let api = machine.start(&kept);
    let scrape = Scrape::of(&recorder);
    assert_eq!([scrape.value("file_saved"), scrape.value(r#"keys{policy="PerIp"}"#)], [1.0; 2]);
    assert!(!scrape.page.contains("tower_quota_redis"));

    api.send(&get("/").from("198.51.100.1"));
    let scrape = Scrape::of(&recorder);
    assert_eq!(scrape.value(r#"keys{policy="PerIp"}"#), 2.0);
    assert_eq!(scrape.policies(), ["", "*", "PerIp"].into());
}

#[tokio::test]
async fn what_an_earlier_release_counted_beside_a_policy_is_in_no_label_and_no_log_line() {
    let (logs, recorder) = (Logs::capture(), PrometheusBuilder::new().build_recorder());
    let _recording = metrics::set_default_local_recorder(&recorder);
    let mut machine = Machine::new();
    std::fs::write(machine.path("quota.db"), include_bytes!("../redis/release-0.2/quota.db"))
        .unwrap();
    let api = machine.start(include_str!("../redis/release-0.2/policies.toml"));
    api.layer.limiter().import_usage("monthly").await.unwrap();
    drop(api);
    let names = ["", "*", "hourly", "login", "mixed", "monthly", "own"];
    assert_eq!(Scrape::of(&recorder).policies(), names.into());
    assert!(!logs.anywhere(&["#refusals"]) && !logs.anywhere(&["#events"]));
}
