use tower_quota_tests::api::{one, policy};

use crate::{API, Folder};

#[test]
fn diff_lists_what_changes_for_clients() {
    let new = API
        .replace("per-key", "per-api-key")
        .replace("60/min", "120/min")
        .replace("3/min", "2/min")
        .replace("tenant-write-rate", "writes")
        .replace("/healthz", "/ready");
    let ran = Folder::new(API)
        .with("new.toml", new + &policy("site", "limit = '999/s'; key = 'global'"))
        .run("diff p.toml new.toml");
    assert_eq!(ran.code, 1);
    insta::assert_snapshot!(ran.out);
}

#[test]
fn only_a_change_that_can_break_a_client_exits_with_1() {
    let file = |settings: &str| {
        format!("identity = {{ plan = 'extension', k = 'bearer' }}\n{}", one(settings))
    };
    // From the first to the second breaks; the way back does not.
    for (loose, tight) in [
        ("limit = '60/min'", "limit = '59/min'"),
        ("limit = '60/min'", "limit = '1/s'"),
        ("limit = '60/min'", "limit = '60/min'; burst = 5"),
        ("limit = '60/min'", "limit = '60/min'; cost = 2"),
        ("limit = '60/min'", "limit = '60/min'; block_for = '1h'"),
        ("limit = '1/s'; block_for = '1h'", "limit = '1/s'; block_for = ['1h', '2h']"),
        (
            "limit = '1/s'; block_for = ['1h', '2h']",
            "limit = '1/s'; block_for = ['1h', '2h']; forget_after = '2d'",
        ),
        ("limit = '9/quarter'", "limit = '9/year'"),
        ("limit = '9/year'; key = 'manual'", "limit = '9/lifetime'; key = 'manual'"),
        (
            "limit = '2/s'; algorithm = 'leaky-bucket'; burst = 2",
            "limit = '2/s'; algorithm = 'leaky-bucket'",
        ),
        ("limit = '60/min'; mode = 'shadow'", "limit = '60/min'"),
        ("limit = '60/min'; paths = '/a/{id}'", "limit = '60/min'; paths = '/a/{*rest}'"),
        ("limit = '60/min'; methods = 'POST'", "limit = '60/min'"),
        ("limit = '60/min'; when.plan = 'free'", "limit = '60/min'; when.plan = ['free', 'pro']"),
        ("limit = '60/min'; count_statuses = 500", "limit = '60/min'; count_statuses = '5xx'"),
        ("limit = '60/min'; plans.pro = 'unlimited'", "limit = '60/min'; plans.pro = '999/min'"),
        ("limit = '60/min'; plans.pro = '99/min'", "limit = '60/min'"),
        ("limit = '60/min'; key = 'k'; overrides.secret = '99/min'", "limit = '60/min'; key = 'k'"),
        ("limit = '60/min'; key = 'k'; missing = 'skip'", "limit = '60/min'; key = 'k'"),
        (
            "limit = '60/min'; key = ['ip', 'method']; reason = 'a'",
            "limit = '60/min'; reason = 'a'",
        ),
        ("limit = '60/min'", "limit = '60/min'; ipv4_prefix = 24"),
        ("limit = '60/min'; key = 'k'; ipv6_prefix = 64", "limit = '60/min'; key = 'k'"),
        ("limit = '60/min'; when.ip = '10.1.0.0/16'", "limit = '60/min'; when.ip = '10.0.0.0/8'"),
        (
            "limit = 9; algorithm = 'concurrency'; max_wait = '1s'",
            "limit = 9; algorithm = 'concurrency'; max_wait = '1s'; max_queue = 9",
        ),
        ("limit = 9; algorithm = 'concurrency'", "limit = 8; algorithm = 'concurrency'"),
        ("algorithm = 'adaptive'", "algorithm = 'adaptive'; limit = 8"),
        ("limit = '60/min'; key = 'plan'; missing = 'ip'", "limit = '60/min'; key = 'plan'"),
        ("limit = '5M/day'; plans.due = '1/day'", "limit = '5M/day'; plans.due = 'blocked'"),
        ("limit = 'unlimited/day'", "limit = '5M/day'; meter = true"),
        ("limit = '60/min'", "limit = '60/min'; costs = [{ when.plan = 'free', cost = 2 }]"),
    ] {
        let folder = Folder::new(&file(loose)).with("tight.toml", file(tight));
        let (there, back) =
            (folder.run("diff p.toml tight.toml"), folder.run("diff tight.toml p.toml"));
        assert_eq!((there.code, back.code), (1, 0), "{}{}", there.out, back.out);
        assert!(!there.out.contains("secret") && !back.out.starts_with("Nothing"), "{loose}");
    }
    let same = Folder::new(API)
        .with("p.yaml", include_str!("../../../../examples/policies/api.yaml"))
        .run("diff p.toml p.yaml");
    assert_eq!((same.code, &*same.out), (0, "Nothing changes for clients.\n"));
}

#[test]
fn diff_says_when_spending_is_reset() {
    let file = |store: &str, settings: &str| {
        format!("identity.plan = 'extension'\n{store}\n{}", one(settings))
    };
    let (stored, usual) = ("store.file = 'quota.db'", "limit = '5/day'; plans.pro = '9/day'");
    for (store, settings, expected) in [
        (stored, "limit = '3/day'; plans.pro = '90/day'; ipv4_prefix = 32; ipv6_prefix = 56", None),
        (stored, "limit = '5/day'; plans.pro = 'unlimited'", None),
        (
            stored,
            "limit = '5/week'; plans.pro = '9/day'",
            Some("own limit, because the period changes"),
        ),
        (
            stored,
            "limit = '5/day'; plans.pro = '9/month'",
            Some("callers on the plan pro, because the period"),
        ),
        (
            stored,
            &format!("{usual}; overrides.'192.0.2.1' = '1/s'"),
            Some("the callers of 1 override"),
        ),
        (
            stored,
            &format!("{usual}; algorithm = 'fixed-window'"),
            Some("every caller, because the algorithm"),
        ),
        (
            stored,
            &format!("{usual}; key = ['ip', 'method']"),
            Some("every caller, because the key"),
        ),
        (stored, &format!("{usual}; ipv6_prefix = 64"), Some("keyed by address, because a prefix")),
        ("store.file = 'other.db'", usual, Some("another store")),
        ("store.redis.url = 'redis://a'", usual, Some("another store")),
    ] {
        let folder = Folder::new(&file(stored, usual));
        std::fs::create_dir(folder.0.path().join("next")).unwrap();
        let out =
            folder.with("next/p.toml", file(store, settings)).run("diff p.toml next/p.toml").out;
        assert_eq!(out.contains("resets the spending"), expected.is_some(), "{settings}: {out}");
        assert!(out.contains(expected.unwrap_or("for clients")), "{settings}: {out}");
    }
}

#[test]
fn diff_sees_a_caller_fall_back_to_a_lower_plan_and_bans_that_are_lost() {
    let file = |name, settings: &str| {
        format!(
            "store.file = 'q.db'\nidentity = {{ plan = 'extension', k = 'bearer' }}\n{}",
            policy(name, settings)
        )
    };
    let (plans, slots) = (
        "limit = '100/min'; key = 'k'; plans.free = '10/min'",
        "limit = 9; algorithm = 'concurrency'",
    );
    for (old, new, words) in [
        (
            file("p", &format!("{plans}; overrides.a = '50/min'")),
            file("p", plans),
            "may tighten for 1",
        ),
        (file("p", slots), file("q", slots), "bans are lost"),
    ] {
        let ran = Folder::new(&old).with("new.toml", new).run("diff p.toml new.toml");
        assert!(ran.code == 1 && ran.out.contains(words), "{}", ran.out);
    }
}

/// Every setting in the schema, with a dot between a table's name and a setting's.
fn settings_in(table: &serde_json::Value, prefix: &str) -> Vec<String> {
    let table = table
        .get("anyOf")
        .filter(|_| table.get("properties").is_none())
        .map_or(table, |forms| &forms[0]);
    let Some(properties) = table["properties"].as_object() else {
        return vec![prefix.trim_end_matches('.').to_owned()];
    };
    properties
        .iter()
        .flat_map(|(name, inner)| settings_in(inner, &format!("{prefix}{name}.")))
        .collect()
}

#[test]
fn diff_reports_a_change_to_any_setting() {
    const SLOTS: &str = "algorithm = 'concurrency'; limit = 5; max_wait = '1s'; local = true";
    // A setting, what else its policy or the file needs, and two values.
    let in_policy = [
        ("name", "", "'a'", "'b'"),
        ("limit", "", "'5/min'", "'6/min'"),
        ("key", "", "'ip'", "'k'"),
        ("ipv4_prefix", "", "24", "16"),
        ("ipv6_prefix", "", "48", "32"),
        ("algorithm", "", "'sliding-log'", "'fixed-window'"),
        ("burst", "", "2", "3"),
        ("max_wait", "algorithm = 'leaky-bucket'", "'1s'", "'2s'"),
        ("max_queue", SLOTS, "1", "2"),
        ("paths", "", "'/a'", "'/b'"),
        ("methods", "", "'GET'", "'PUT'"),
        ("when", "", "{ k = true }", "{ k = false }"),
        ("missing", "key = 'k'", "'skip'", "'reject'"),
        ("cost", "", "2", "3"),
        ("unit", "cost = 1", "'rows'", "'bytes'"),
        ("costs", "", "{ paths = '/a', cost = 2 }", "{ paths = '/a', cost = 3 }"),
        (
            "priorities",
            SLOTS,
            "{ paths = '/a', priority = 'low' }",
            "{ paths = '/a', priority = 'high' }",
        ),
        ("plans", "", "{ pro = '7/min' }", "{ pro = '8/min' }"),
        ("overrides", "key = 'k'", "{ a = '7/min' }", "{ a = '8/min' }"),
        ("count_bytes", "", "'request'", "'both'"),
        ("count_statuses", "", "401", "403"),
        ("block_for", "", "'1h'", "'2h'"),
        ("block_for", "", "['1h', '2h']", "['1h', '3h']"),
        ("forget_after", "block_for = ['1h', '2h']", "'1h'", "'2h'"),
        ("timezone", "limit = '5/day'", "'Europe/Berlin'", "'Asia/Tokyo'"),
        ("meter", "algorithm = 'fixed-window'", "false", "true"),
        ("label", "key = ['ip', 'method']", "'ip'", "'method'"),
        ("thresholds", "", "50", "80"),
        ("lease", "", "false", "true"),
        ("mode", "", "'shadow'", "'enforce'"),
        ("mode", "", "'off'", "'enforce'"),
        ("mode", "plans.unpaid = 'blocked'", "'shadow'", "'off'"),
        ("before_auth", "", "false", "true"),
        ("advertise", "", "true", "false"),
        ("local", "", "true", "false"),
        ("on_failure", "", "'open'", "'closed'"),
        ("reason", "", "'a'", "'b'"),
        ("title", "", "'A'", "'B'"),
        ("detail", "", "'A'", "'B'"),
    ];
    const CLAIM: &str = "identity.k = 'jwt:sub'";
    const BY_SECRET: &str = "identity.k = 'jwt:sub'; jwt.secret_env = 'A'";
    const KEY_SET: &str = "identity.k = 'jwt:sub'; jwt.issuer = 'a'; jwt.audience = 'a'";
    let in_file = [
        ("problem_type", "", "'urn:a'", "'urn:b'"),
        ("headers", "", "'draft-6'", "'draft-11'"),
        ("identity.k", "", "'bearer'", "'host'"),
        ("client_ip.trusted_proxies", "", "'10.0.0.0/8'", "'10.0.0.0/16'"),
        ("client_ip.hops", "", "2", "1"),
        ("client_ip.header", "client_ip.hops = 1", "'x-real-ip'", "'forwarded'"),
        ("client_ip.ipv6_prefix", "", "48", "64"),
        ("exempt.paths", "", "'/a'", "'/b'"),
        ("exempt.methods", "", "'GET'", "'PUT'"),
        ("exempt.ips", "", "'10.0.0.1'", "'10.0.0.2'"),
        ("exempt.when", "", "{ plan = 'a' }", "{ plan = 'b*' }"),
        ("exempt.policies", "exempt.paths = '/a'", "'p'", "'q'"),
        ("jwt.secret_env", CLAIM, "'A'", "'B'"),
        ("jwt.jwks_file", KEY_SET, "'/a.json'", "'/b.json'"),
        ("jwt.jwks_url", KEY_SET, "'https://a.example'", "'https://b.example'"),
        ("jwt.issuer", BY_SECRET, "'a'", "'b'"),
        ("jwt.audience", BY_SECRET, "'a'", "'b'"),
        ("jwt.algorithm", BY_SECRET, "'HS256'", "'HS512'"),
        ("store.max_keys", "", "100", "200"),
        ("store.keep_usage", "", "'100d'", "'200d'"),
        ("store.file", "", "'a.db'", "'b.db'"),
        ("store.redis.timeout", "", "'1s'", "'2s'"),
        ("store.redis.on_failure", "", "'open'", "'closed'"),
    ];
    // Of two lines for one setting, the first counts.
    let lines = |lines: String| {
        let mut seen = std::collections::HashSet::new();
        let lines = lines.split("; ").filter(|line| seen.insert(line.split(" =").next()));
        lines.collect::<Vec<_>>().join("\n")
    };
    let file = |top: &str, own: &str| {
        let top = lines(format!(
            "{top}; identity.k = 'bearer'; identity.plan = 'extension'; store.redis.url = 'redis://a'"
        ));
        let own = lines(format!("{own}; name = 'p'; limit = '5/min'"));
        format!("{top}\n[[policy]]\n{own}\n{}", policy("q", "limit = '9/day'; meter = true"))
    };
    let samples = in_policy
        .iter()
        .map(|sample| (sample, true))
        .chain(in_file.iter().map(|sample| (sample, false)));
    for (&(setting, needs, old, new), is_in_policy) in samples {
        let [old, new] = [old, new].map(|value| format!("{setting} = {value}; {needs}"));
        let [old, new] =
            [old, new].map(|lines| if is_in_policy { file("", &lines) } else { file(&lines, "") });
        let ran = Folder::new(&old).with("new.toml", new).run("diff p.toml new.toml");
        assert!(ran.out.contains("breaking.\n"), "{setting}: {}{}", ran.out, ran.err);
    }

    let schema: serde_json::Value =
        serde_json::from_str(&Folder::new("").run("schema").out).unwrap();
    let manual = include_str!("../../../../docs/policy-file.md");
    for setting in schema["definitions"]["policy"]["properties"].as_object().unwrap().keys() {
        assert!(in_policy.iter().any(|sample| sample.0 == setting), "no sample of {setting}");
        assert!(manual.contains(&format!("`{setting}`")), "the manual lacks {setting}");
    }
    for setting in settings_in(&schema, "") {
        // The connection is compared as a whole.
        let is_covered =
            ["$schema", "policy"].contains(&&*setting) || setting.starts_with("store.redis.");
        assert!(
            is_covered || in_file.iter().any(|sample| sample.0.starts_with(&setting)),
            "no sample of {setting}"
        );
    }
}

#[test]
fn a_stricter_outage_and_less_trust_in_proxies_are_breaking() {
    for (loose, tight) in [
        ("store.redis.on_failure = 'open'", "store.redis.on_failure = 'local'"),
        ("", "store.redis.on_failure = 'closed'"),
        ("client_ip.trusted_proxies = '10.0.0.0/8'", "client_ip.trusted_proxies = '10.0.0.0/16'"),
        ("client_ip.hops = 1", ""),
    ] {
        let file =
            |top| format!("store.redis.url = 'redis://a'\n{top}\n{}", one("limit = '5/min'"));
        let folder = Folder::new(&file(loose)).with("tight.toml", file(tight));
        let codes =
            ["diff p.toml tight.toml", "diff tight.toml p.toml"].map(|line| folder.run(line).code);
        assert_eq!(codes, [1, 0], "{loose} to {tight}");
    }
}

#[test]
fn a_copy_in_another_folder_changes_nothing() {
    let store = "store = { file = 'q.db', redis = { url = 'rediss://a', tls.ca_file = 'ca.pem' } }";
    let file = format!("{store}\n{}", one("limit = '5/min'"));
    let folder = Folder::new(&file);
    std::fs::create_dir(folder.0.path().join("next")).unwrap();
    let ran = folder.with("next/p.toml", file).run("diff p.toml next/p.toml");
    assert_eq!(ran.out, "Nothing changes for clients.\n", "{}", ran.err);
}

#[test]
fn diff_passes_no_change_of_proxies_or_of_what_an_outage_does() {
    let (redis, policy) = ("[store.redis]\nurl = 'redis://127.0.0.1:1'\n", one("limit = '5/min'"));
    let file = |before: &str, after: &str| format!("{before}\n{policy}{after}");
    for (old, new) in [
        (file("", ""), file("client_ip.trusted_proxies = '10.0.0.0/8'", "")),
        (file("", ""), file("client_ip.trusted_proxies = []", "")),
        (file("client_ip.hops = 1", ""), file("client_ip.hops = 2", "")),
        (
            file("client_ip.hops = 1", ""),
            file("client_ip = { hops = 1, header = 'x-real-ip' }", ""),
        ),
        (file(redis, ""), file(&format!("{redis}on_failure = 'closed'"), "")),
        (file(redis, ""), file(redis, "on_failure = 'open'")),
    ] {
        for (old, new) in [(&old, &new), (&new, &old)] {
            let ran = Folder::new(old).with("new.toml", new).run("diff p.toml new.toml");
            assert!(
                ran.code < 2 && !ran.out.contains("Nothing changes"),
                "{old}{new}{}{}",
                ran.out,
                ran.err
            );
        }
    }
}

#[test]
fn diff_says_that_a_rename_drops_orders() {
    for new in ["limit = '5/min'", "limit = '6/min'"] {
        let ran = Folder::new(&one("limit = '5/min'"))
            .with("new.toml", policy("q", new))
            .run("diff p.toml new.toml");
        assert!(ran.out.contains("grants, overrides and bans"), "{}", ran.out);
    }
}

#[test]
fn writing_out_the_schemas_defaults_changes_nothing() {
    fn fill(file: &mut serde_json::Value, table: &serde_json::Value) {
        for (name, setting) in table["properties"].as_object().into_iter().flatten() {
            if let Some(default) = setting.get("default") {
                file[name] = default.clone();
            } else if let Some(inner) = file.get_mut(name) {
                fill(inner, setting);
            }
        }
    }
    let schema = tower_quota::Settings::schema();
    let bare = serde_json::json!({
        "client_ip": { "hops": 1 },
        "store": { "redis": { "url": "redis://a" } },
        "policy": { "name": "p", "limit": "5/min", "block_for": ["1min", "1h"] },
    });
    let mut full = bare.clone();
    fill(&mut full, &schema);
    fill(&mut full["policy"], &schema["definitions"]["policy"]);
    // These two keep their values, but `diff` would report that the description now states them.
    let policy = full["policy"].as_object_mut().unwrap();
    assert_eq!(
        [policy.remove("cost"), policy.remove("unit")],
        [Some(1.into()), Some("requests".into())]
    );

    let folder = Folder::new("").with("a.json", bare.to_string()).with("b.json", full.to_string());
    let ran = folder.run("diff a.json b.json");
    assert!(ran.out.contains("Nothing changes"), "{}{}", ran.out, ran.err);
}

#[test]
fn a_new_source_of_the_address_or_of_an_identity_breaks_unless_nobody_can_lose_by_it() {
    let by_key = "identity.k = 'header:x-key'";
    for (old, new, code) in [
        ("client_ip.trusted_proxies = []", "client_ip.trusted_proxies = '10.0.0.0/8'", 0),
        ("client_ip.trusted_proxies = []", "", 1),
        ("client_ip.trusted_proxies = '10.0.0.0/8'", "client_ip.hops = 1", 1),
        ("client_ip.hops = 1", "client_ip.trusted_proxies = '10.0.0.0/8'", 1),
        (
            "client_ip.trusted_proxies = '10.0.0.0/8'",
            "client_ip.trusted_proxies = ['10.0.0.0/9', '10.128.0.0/9']",
            0,
        ),
        ("identity.unused = 'bearer'", "identity.unused = 'host'", 0),
    ] {
        let file = |top| format!("{by_key}\n{top}\n{}", one("limit = '5/min'; key = 'k'"));
        let ran = Folder::new(&file(old)).with("new.toml", file(new)).run("diff p.toml new.toml");
        assert_eq!(ran.code, code, "{old} to {new}: {}{}", ran.out, ran.err);
    }
    let old = format!("{by_key}\n{}", one("limit = '5/min'; key = 'k'"));
    let folder = Folder::new(&old).with("new.toml", old.replace("x-key", "x-api-key"));
    assert!(folder.run("diff p.toml new.toml").out.contains("breaking: the source of k"));
}
