//! One set of policies, however it is written or saved.

use std::time::Duration;

use http::Method;
use tower_quota::{
    Algorithm, Allowance, Case, ClientIp, Condition, Exemption, Format, Limit, Policies, Policy,
    Source,
};

const TOML: &str = include_str!("../../examples/policies/api.toml");
const JSON: &str = include_str!("../../examples/policies/api.json");
const YAML: &str = include_str!("../../examples/policies/api.yaml");

fn load(name: &str, bytes: impl AsRef<[u8]>) -> Result<Policies, String> {
    let directory = tempfile::tempdir().unwrap();
    std::fs::write(directory.path().join(name), bytes).unwrap();
    Policies::from_file(directory.path().join(name)).map_err(|error| error.to_string())
}

#[test]
fn the_example_reads_alike_in_every_format_however_it_is_saved() {
    let expected: Policies = TOML.parse().unwrap();
    assert_eq!(expected.settings().policies.len(), 4);
    for (name, text) in [("p.toml", TOML), ("p.JSON", JSON), ("p.yaml", YAML), ("p.yml", YAML)] {
        for saved in [
            text.to_owned(),
            text.replace('\n', "\r\n"),
            format!("\u{feff}{text}"),
            format!("\u{feff}\n\n{}\n\n", text.replace('\n', "  \r\n")),
            text.trim_end().to_owned(),
            text.replace("/min", " per Minute")
                .replace("POST", "post")
                .replace("x-api-key", "X-API-Key"),
            text.replace("sliding-window", "Sliding_Window")
                .replace("limit\"", "Limit\"")
                .replace("header:", "Header:"),
        ] {
            assert_eq!(load(name, &saved), Ok(expected.clone()), "{name}:\n{saved}");
        }
    }
}

#[test]
fn a_file_in_another_encoding_or_format_names_the_cause() {
    let utf16: Vec<u8> =
        format!("\u{feff}{TOML}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert!(
        load("p.toml", utf16)
            .unwrap_err()
            .ends_with("p.toml: the file is not UTF-8; save it as UTF-8")
    );
    assert!(load("p.txt", TOML).unwrap_err().contains("use .toml, .json or .yaml"));
    assert!(load("p.toml", vec![b'#'; 5 << 20]).unwrap_err().contains("over 4 MiB"));
    assert!(
        Policies::from_file("absent.toml")
            .unwrap_err()
            .to_string()
            .starts_with("absent.toml: cannot read the file")
    );
}

#[test]
fn a_section_of_the_apps_own_configuration_loads_through_serde() {
    #[derive(serde::Deserialize, Debug)]
    struct Config {
        limits: Policies,
    }
    let config: Config =
        serde_json::from_str(&format!(r#"{{"port": 1, "limits": {JSON}}}"#)).unwrap();
    assert_eq!(config.limits, TOML.parse().unwrap());
    let error =
        toml::from_str::<Config>("[[limits.policy]]\nname = 'a'\nlimit = '0/s'").unwrap_err();
    assert!(error.message().starts_with("policy \"a\": `limit`:"), "{error}");
}

#[test]
fn the_builder_makes_what_a_file_does_and_is_validated_alike() {
    let file = r#"
        client_ip = { trusted_proxies = "10.0.0.0/8", ipv6_prefix = 64 }
        identity = { plan = "extension", tenant = "bearer" }
        exempt = { paths = "/healthz" }
        store.max_keys = "1,000"
        [[policy]]
        name = "a"
        limit = "120/min"
        key = "tenant"
        methods = "POST"
        algorithm = "sliding window"
        when = { plan = true }
        costs = [{ paths = "/bulk", cost = 5 }]
        plans = { pro = "1200/min", enterprise = "Unlimited" }
        overrides = { acme = { limit = "9/s" } }
        count_statuses = [401, "5XX"]
        block-for = "1h"
    "#;
    let policy = Policy::new("a", Limit::per_minute(120).unwrap())
        .key(["tenant"])
        .methods([Method::POST])
        .algorithm(Algorithm::SlidingWindow)
        .when("plan", Condition::Present)
        .costs([Case::new(5).paths(["/bulk"])])
        .plan("pro", Limit::per_minute(1200).unwrap())
        .plan("enterprise", Allowance::Unlimited)
        .override_for("acme", Limit::per_second(9).unwrap())
        .count_statuses([401..=401, 500..=599])
        .block_for(Duration::from_secs(3600));
    let settings = Policies::builder()
        .client_ip(ClientIp {
            trusted_proxies: vec!["10.0.0.0/8".parse().unwrap()],
            ipv6_prefix: 64,
            ..ClientIp::default()
        })
        .identity("plan", Source::Extension)
        .identity("tenant", Source::Bearer)
        .exempt(Exemption { paths: vec!["/healthz".into()], ..Exemption::default() })
        .max_keys(1000);
    assert_eq!(settings.clone().policy(policy.clone()).build(), file.parse());
    assert_eq!(
        settings.policy(policy.burst(5)).build().unwrap_err().to_string(),
        "policy \"a\": `burst`: sliding-window ignores this setting; drop it or change the algorithm"
    );
}

#[test]
fn yaml_keeps_words_and_ids_that_look_like_other_types() {
    let yaml = "identity: {a: host, b: bearer, c: 'query:c', d: 'query:d'}\npolicy:\n  name: p\n  limit: 1/s\n  key: b\n  advertise: no\n  \
                when: {b: [NO, 007], c: True, d: FALSE}\n  overrides: {007: 2/s, 1.10: 3/s}";
    let policies = Policies::from_text(yaml, Format::Yaml).unwrap();
    let policy = &policies.settings().policies[0];
    let conditions: Vec<_> =
        policy.when.conditions().map(|(_, condition)| condition.clone()).collect();
    assert_eq!(
        conditions,
        [Condition::OneOf(vec!["NO".into(), "007".into()]), Condition::Present, Condition::Absent]
    );
    assert_eq!(policy.overrides.0.keys().collect::<Vec<_>>(), ["007", "1.10"]);
    assert!(!policy.advertise);
}
