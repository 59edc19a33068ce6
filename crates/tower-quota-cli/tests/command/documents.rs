//! `docs` and `schema`. `scripts/validate` gives both to real validators.

use serde_json::Value;
use tower_quota_tests::api::policy;

use crate::{Folder, SAAS};

#[test]
fn the_clients_page_and_components_leave_out_what_is_not_theirs() {
    let private = policy("hidden-guard", "limit = '777/s'; advertise = false")
        + &policy(
            "reads",
            "limit = '9/s'; key = 'tenant'; overrides.bigcorp = '888/s'; when.plan = 'a`b'",
        )
        + "[[exempt]]\nips = '10.0.0.0/8'\n[[exempt]]\npaths = '/healthz'\n[[exempt]]\npaths = '/x'\npolicies = 'hidden-guard'";
    let folder = Folder::new(&(SAAS.to_owned() + &private));
    let [markdown, openapi] =
        ["docs p.toml", "docs p.toml --format openapi"].map(|line| folder.run(line).out);
    for private in ["hidden", "777", "bigcorp", "888", "10.0.0.0", "daily-trial", "/x"] {
        assert!(!markdown.contains(private) && !openapi.contains(private), "{private}");
    }
    insta::assert_snapshot!("markdown", markdown);
    insta::assert_snapshot!("openapi", openapi);
}

#[test]
fn the_schema_has_exactly_the_settings_that_the_loader_knows() {
    let schema: Value = serde_json::from_str(&Folder::new("").run("schema").out).unwrap();
    for (file, pointer) in [
        ("zzz = 1", ""),
        ("policy.zzz = 1", "/definitions/policy"),
        ("client_ip.zzz = 1", "/properties/client_ip"),
        ("store.zzz = 1", "/properties/store"),
        ("store.redis.zzz = 1", "/properties/store/properties/redis"),
        ("exempt.zzz = 1", "/properties/exempt/anyOf/0"),
    ] {
        let error = file.parse::<tower_quota::Policies>().unwrap_err().to_string();
        let mut known: Vec<_> = error.split_once("use one of: ").unwrap().1.split(", ").collect();
        known.sort_unstable();
        let mut described: Vec<_> =
            schema.pointer(pointer).unwrap()["properties"].as_object().unwrap().keys().collect();
        described.sort_unstable();
        assert_eq!(described, known, "{file}");
    }
}
