use proptest::prelude::*;
use tower_quota::{Format, Policies, RateLimitLayer};
use tower_quota_tests::api::{one, policy};
use tower_quota_tests::seeded;

fn error(text: &str, format: Format) -> String {
    Policies::from_text(text, format).unwrap_err().to_string()
}

#[test]
fn an_error_gives_the_file_the_line_the_policy_and_the_mend() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("policies.toml");
    std::fs::write(&path, one("limit = '1/s'") + &policy("login", "limit = '5/min'; brust = 2"))
        .unwrap();
    assert_eq!(
        Policies::from_file(&path).unwrap_err().to_string(),
        format!(
            "{}, line 7: policy \"login\": `brust`: unknown setting; did you mean \"burst\"?",
            path.display()
        )
    );
}

#[test]
fn the_line_is_found_in_every_format() {
    let toml = "[[policy]]\nname = 'a'\nlimit = '1/s'\npaths = [\n  '/a',\n  '/b/:id',\n]";
    let json = "{\"policy\": [{\n\"name\": \"a\",\n\"limit\": \"1/s\",\n\"paths\": [\n\"/a\",\n\"/b/:id\"\n]}]}";
    let yaml = "policy:\n  - name: a\n    limit: 1/s\n    paths:\n      - /a\n      - /b/:id\n";
    for (text, format) in [(toml, Format::Toml), (json, Format::Json), (yaml, Format::Yaml)] {
        for text in [text.to_owned(), text.replace('\n', "\r\n")] {
            assert!(
                error(&text, format).starts_with("line 6: policy \"a\": `paths`:"),
                "{}",
                error(&text, format)
            );
            assert!(
                error(&text.replace("1/s", "0/s"), format)
                    .starts_with("line 3: policy \"a\": `limit`:"),
                "{format:?}"
            );
            assert!(
                error(&text.replace("paths", "path"), format).starts_with("line 4: "),
                "{format:?}"
            );
        }
    }
    assert!(
        error("[[policy]]\nname = 'a'\nlimit = '1/s'\n[[policy]]\nname = 'b'", Format::Toml)
            .starts_with("line 4: policy \"b\": `limit` is missing")
    );
    assert!(
        error("[[policy]]\nname = 'a'\nlimit = 1/s", Format::Toml)
            .starts_with("line 3: not valid TOML")
    );
    assert!(error("{\n\"policy\": [],\n}", Format::Json).starts_with("line 3: not valid JSON"));
    assert!(
        error("policy:\n  - name: a\n   limit: 1/s", Format::Yaml)
            .starts_with("line 3: not valid YAML")
    );
}

#[test]
fn a_setting_that_could_do_nothing_or_the_wrong_thing_fails_the_load() {
    let identities = "identity = { tenant = 'extension', order = 'path:id', plan = 'extension' }\n";
    for (settings, expected) in [
        (
            "limit = 100",
            "`limit`: add a period, like \"100/min\", or set algorithm = \"concurrency\"",
        ),
        (
            "limit = '1.000/hour'",
            "`limit`: cannot use \"1.000/hour\": the count is not a whole number",
        ),
        ("limit = '1/s'; algorithm = 'concurrency'", "a concurrency limit is a plain number"),
        (
            "limit = '1/month'; algorithm = 'sliding-log'",
            "a calendar month is always a fixed window",
        ),
        ("limit = '1/month'; burst = 1", "`burst`: fixed-window ignores this setting"),
        ("limit = '1/s'; algorithm = 'token-buket'", "did you mean \"token-bucket\"?"),
        ("limit = '1/s'; burst = 0", "`burst`: 0 means"),
        (
            "limit = '1/s'; burst = 1.000",
            "`burst`: expected text or a whole number, but found a fraction",
        ),
        ("limit = '1/s'; max_wait = '1s'", "`max_wait`: token-bucket ignores this setting"),
        ("limit = 1; algorithm = 'concurrency'; cost = 1", "`cost`: concurrency ignores"),
        (
            "limit = 1; algorithm = 'concurrency'; block_for = '1s'",
            "`block_for`: concurrency ignores",
        ),
        ("limit = '1/s'; block_for = 60", "`block_for`: cannot use \"60\": the span needs a unit"),
        (
            "limit = '1/s'; key = 'tennant'",
            "is not declared; add it under [identity], or did you mean \"tenant\"?",
        ),
        ("limit = '1/s'; key = ['ip', 'IP']", "is there twice"),
        ("limit = '1/s'; key = []", "the key has no part"),
        ("limit = '1/s'; key = ['manual', 'ip']", "\"manual\" stands alone"),
        (
            "limit = '1/s'; key = 'manual'; paths = '/a'",
            "`paths`: a manual policy never sees the request",
        ),
        (
            "limit = '1/s'; key = 'order'; paths = ['/a/{id}', '/b']",
            "needs `paths` that each have {id}",
        ),
        ("limit = '1/s'; when = { order = true }", "needs `paths` that each have {id}"),
        (
            "limit = '1/s'; when = { mode = 'a' }",
            "`when.mode`: the identity \"mode\" is not declared",
        ),
        ("limit = '1/s'; missing = 'skip'", "`missing`: the key has no identity"),
        (
            "limit = '1/s'; paths = '/users/:id'",
            "write {id} for one segment and {*rest} for the rest",
        ),
        ("limit = '1/s'; paths = '/api/*'", "another router's syntax"),
        ("limit = '1/s'; paths = '/a/{id:[0-9]+}'", "another router's syntax"),
        ("limit = '1/s'; paths = '/{*rest}/a'", "is not last"),
        ("limit = '1/s'; paths = 'login'", "has to start with \"/\""),
        ("limit = '1/s'; paths = '/a, /b'", "several as a list"),
        ("limit = '1/s'; paths = '/a,/b'", "several as a list"),
        ("limit = '1/s'; paths = '/a b'", "write the path alone"),
        ("limit = '1/s'; paths = '/a?b=1'", "write the path alone"),
        (r#"limit = '1/s'; paths = "/a\u0007""#, "write the path alone"),
        ("limit = '1/s'; paths = '/{*rest}.{ext}'", "another router's syntax"),
        ("limit = '1/s'; paths = '/{*}'", "another router's syntax"),
        ("limit = '1/s'; paths = '/{}'", "another router's syntax"),
        (&format!("limit = '1/s'; paths = '{}'", "/a".repeat(65)), "more than 64 segments"),
        ("limit = '1/s'; paths = []", "the list is empty"),
        ("limit = '1/s'; methods = 'PSOT'", "did you mean \"POST\"?"),
        ("limit = '1/s'; methods = 'GET, POST'", "write one method, or a list"),
        ("limit = '9/s'; cost = 10", "`cost`: 10 can never fit the policy's smallest capacity, 9"),
        (
            "limit = '9/s'; plans = { free = '2/s' }; costs = { paths = '/a', cost = 3 }",
            "`costs.cost`: 3 can never fit",
        ),
        ("limit = '9/s'; unit = 'tokens'", "`unit`: this unit needs a `cost`"),
        ("limit = '9/s'; plans = { pro = 5 }", "add a period"),
        (
            "limit = '9/s'; algorithm = 'sliding-log'; plans.pro = { limit = '1/s', burst = 2 }",
            "sliding-log has no burst",
        ),
        ("limit = '9/s'; key = ['ip', 'tenant']; overrides = { a = '1/s' }", "one-part key"),
        ("limit = '9/s'; overrides = { '10.0.0.0/8' = '1/s' }", "write one address"),
        ("limit = '9/s'; overrides = { 10.0.0.1 = '1/s' }", "a name with a dot needs quotes"),
        (
            "limit = '9/s'; key = 'route'; overrides = { '/a/:id' = '1/s' }",
            "another router's syntax",
        ),
        ("limit = '9/s'; key = 'method'; overrides.PSOT = '1/s'", "write one, like POST"),
        ("limit = '9/s'; local = true; on_failure = 'open'", "never uses Redis"),
        ("limit = '9/s'; count_statuses = '7xx'", "a status is from 100 to 599"),
        ("limit = '9/s'; reason = 'too fast'", "`reason`: use 1 to 128 letters"),
        ("limit = '9/s'; Limit = '1/s'", "given twice"),
    ] {
        let message = error(&format!("{identities}{}", one(settings)), Format::Toml);
        assert!(
            message.starts_with("line ")
                && message.contains("policy \"p\": ")
                && message.contains(expected),
            "{settings}: {message}"
        );
    }
    for (top, expected) in [
        ("headers = ['draft-11', 'draft-12']", "both write RateLimit-Policy"),
        ("headers = ['draft-11', 'draft-6']", "both write RateLimit-Policy"),
        ("client_ip = { hops = 1, trusted_proxies = '10.0.0.1' }", "not both"),
        ("client_ip.trusted_proxies = '0.0.0.0/0'", "lets a caller claim any"),
        ("client_ip.header = 'x-real-ip'", "any caller could send this header"),
        ("client_ip.ipv6_prefix = 300", "too large"),
        ("store.redis.sentinel = { master = 'm', urls = [] }", "urls`: the list is empty"),
        ("store.redis.cluster = []", "cluster`: the list is empty"),
        ("client_ip.hops = 65", "from 1 to 64"),
        ("identity.ip = 'bearer'", "built-in key"),
        ("identity.a = 'x-api-key'", "header:NAME"),
        ("identity = { a_b = 'host', A-B = 'bearer' }", "declared twice"),
        ("store.max_keys = 0", "from 1 to 100,000,000"),
        ("exempt = { policies = 'p' }", "would exempt every request"),
        ("exempt = { paths = '/a', policies = 'q' }", "there is no policy \"q\""),
        ("exempt = { paths = '/healthz/' }", "only a normal path"),
        ("policies = []", "did you mean \"policy\"?"),
    ] {
        let message = error(&format!("{top}\n{}", one("limit = '1/s'")), Format::Toml);
        assert!(message.starts_with("line 1: ") && message.contains(expected), "{top}: {message}");
    }
}

#[test]
fn no_policy_too_many_and_twins_fail_the_load() {
    for (text, format) in [("", Format::Toml), ("{}", Format::Json), ("# later\n", Format::Yaml)] {
        assert!(error(text, format).starts_with("there is no policy"), "{}", error(text, format));
    }
    let many =
        |count| (0..count).map(|n| policy(&format!("p{n}"), "limit = '1/s'")).collect::<String>();
    assert!(many(1000).parse::<Policies>().is_ok());
    assert!(error(&many(1001), Format::Toml).contains("more than 1,000 policies"));
    assert!(
        error(&(one("limit = '1/s'") + &policy("P", "limit = '1/s'")), Format::Toml)
            .starts_with("line 5: policy \"P\": `name`")
    );
    assert!(
        error(r#"{"policy": {"name": "a", "limit": "1/s", "limit": "9/s"}}"#, Format::Json)
            .contains("given twice")
    );
}

#[test]
fn an_error_shows_no_override_and_no_control_character() {
    let message = error(
        &format!(
            "identity.k = 'bearer'\n{}",
            one("limit = '1/s'; key = 'k'; overrides.secret = 'fast'")
        ),
        Format::Toml,
    );
    assert!(message.starts_with("line 6: ") && !message.contains("secret"), "{message}");
    let message = error(r#"{"policy": {"name": "a\u001b[2J", "\u001b\n": 1}}"#, Format::Json);
    assert!(!message.contains(char::is_control), "{message}");
}

#[test]
fn deep_nesting_and_alias_bombs_are_refused() {
    let bomb: String =
        (1..30).map(|n| format!("a{n}: &a{n} [*a{m}, *a{m}, *a{m}]\n", m = n - 1)).collect();
    assert!(error(&format!("a0: &a0 x\n{bomb}"), Format::Yaml).contains("not valid YAML"));
    for (start, format) in [("a = ", Format::Toml), ("", Format::Json), ("", Format::Yaml)] {
        assert!(error(&(start.to_owned() + &"[".repeat(100_000)), format).contains("not valid"));
    }
}

proptest! {
    #![proptest_config(seeded(1000))]

    #[test]
    fn a_damaged_file_loads_or_fails_but_never_panics(start in 0..900usize, length in 0..12usize, patch in "[-\"'\\[\\]{}=/*:,.0-9a-zé\n ]{0,4}") {
        for (text, format) in [
            (include_str!("../../examples/policies/api.toml"), Format::Toml),
            (include_str!("../../examples/policies/api.json"), Format::Json),
            (include_str!("../../examples/policies/api.yaml"), Format::Yaml),
        ] {
            let start = start % (text.len() - length);
            match Policies::from_text(&format!("{}{patch}{}", &text[..start], &text[start + length..]), format) {
                Ok(policies) => drop(RateLimitLayer::new(policies)),
                Err(error) => prop_assert!(!error.to_string().contains('\n')),
            }
        }
    }
}

#[test]
fn an_error_says_what_to_write_instead() {
    for (settings, words) in [
        ("limit = '0.2/s'", "write \"1/5s\""),
        ("limit = '1.5 per minute'", "write \"3/2min\""),
        ("limit = '0.125r/s'", "write \"1/8s\""),
        ("limit = '2.500/s'", "write it like 1000"),
        (
            "limit = '1/s'; when.ip = 'office'",
            "`when.ip`: cannot use \"office\": write one address or range",
        ),
        ("limit = '1/s'; when.ip = true", "write addresses or ranges"),
        ("limit = '1/s'; when.method = 'GET'", "give the policy `methods`"),
        ("limit = '1/s'; when.route = '/a'", "give the policy `paths`"),
        ("limit = '1/s'; ipv4_prefix = 33", "from 1 to 32"),
        ("limit = '1/s'; ipv6_prefix = 0", "from 1 to 128"),
        ("limit = '1/s'; key = 'global'; ipv4_prefix = 24", "never holds an address"),
        ("limit = '1/s'; max_queue = 5", "token-bucket ignores this setting"),
        ("limit = 1; algorithm = 'concurrency'; max_queue = 5", "without `max_wait`"),
        (
            "limit = '1/s'; key = 'id'; overrides = { 7 = '2/s', 007 = '3/s' }",
            "spells the same value",
        ),
        ("limit = '1/s'; when.id = 1.0", "put text in quotes"),
    ] {
        let error = error(&format!("identity.id = 'query:id'\n{}", one(settings)), Format::Toml);
        assert!(error.contains(words), "{error}");
    }
    for (text, format) in [
        (r#"{"policy": {"name": "p", "limit": "9/s", "burst": 1.000}}"#, Format::Json),
        ("policy: {name: p, limit: 9/s, burst: 2.000}", Format::Yaml),
    ] {
        assert!(error(text, format).contains("a fraction"), "{text}");
    }
}

#[test]
fn null_is_the_default_and_a_whole_float_is_a_count() {
    let plain = r#"{"store": {"max_keys": 1000}, "identity": {"plan": "extension"}, "policy": [
        {"name": "a", "limit": "10/s", "burst": 20, "count_statuses": 401, "plans": {"pro": "99/s"}},
        {"name": "b", "limit": 10, "algorithm": "concurrency"}]}"#;
    let generated = r#"{"headers": null, "exempt": null, "client_ip": {"hops": null, "ipv6_prefix": 56.0},
        "store": {"max_keys": 1e3, "redis": null}, "identity": {"plan": "extension"}, "policy": [
        {"name": "a", "limit": "10.0/s", "burst": 20.0, "count_statuses": [401.0], "key": null, "paths": null,
         "advertise": null, "when": null, "plans": {"pro": {"limit": "99/s", "burst": null}, "free": null}},
        {"name": "b", "limit": 10.0, "algorithm": "concurrency", "max_wait": null, "cost": null}]}"#;
    for format in [Format::Json, Format::Yaml] {
        assert_eq!(
            Policies::from_text(generated, format).unwrap(),
            Policies::from_text(plain, format).unwrap()
        );
        assert!(error(&plain.replace("\"10/s\"", "null"), format).contains("`limit` is missing"));
    }
}

#[test]
fn a_setting_for_billing_or_leases_that_cannot_work_says_why() {
    let top = "store.file = false\nidentity = { token = 'bearer', session = 'cookie:id', auth = 'header:Authorization', plan = 'extension' }\n";
    for (settings, cause) in [
        (
            "limit = '9/day'; timezone = 'Berlin'",
            "`timezone`: cannot use \"Berlin\": write the name of an IANA",
        ),
        ("limit = '9/hour'; timezone = 'Europe/Berlin'", "`timezone`: a time zone aligns"),
        (
            "limit = '9/day'; timezone = 'Europe/Berlin'; algorithm = 'sliding-log'",
            "`timezone`: a time zone aligns",
        ),
        ("limit = 9; meter = true; algorithm = 'concurrency'", "`meter`: concurrency has no usage"),
        ("limit = 'unlimited/day'; algorithm = 'token-bucket'", "`limit`: only the fixed windows"),
        ("limit = '9/day'; plans.top = 'unlimited/day'", "set `meter = true`"),
        ("limit = 'unlimited'", "a limit is a count and a period"),
        ("limit = '9/day'; key = 'token'; label = 'token'", "is a credential"),
        ("limit = '9/day'; key = ['ip', 'session']; label = ['ip', 'Session']", "is a credential"),
        ("limit = '9/day'; key = 'auth'; label = 'auth'", "is a credential"),
        ("limit = '9/day'; label = 'route'", "not a part of the key"),
        ("limit = '9/day'; thresholds = [0.8]", "a whole percentage"),
        ("limit = '9/day'; thresholds = [120]", "from 1 to 100"),
        ("limit = '9/day'; thresholds = [80, '80%']", "twice"),
        ("limit = 'unlimited/day'; thresholds = 80", "only counts"),
        ("limit = 9; algorithm = 'concurrency'; thresholds = 80", "no quota"),
        ("limit = 9; algorithm = 'concurrency'; lease = true", "`lease`: only a rate"),
        ("limit = '9/s'; algorithm = 'sliding-log'; lease = true", "use sliding-window"),
        ("limit = '9/s'; algorithm = 'leaky-bucket'; lease = true", "use token-bucket"),
        ("limit = '9/s'; local = true; lease = true", "in memory already"),
        ("limit = '9/s'; count_statuses = 401; block_for = '1h'; lease = true", "a lockout"),
    ] {
        let error = error(&format!("{top}{}", one(settings)), Format::Toml);
        assert!(error.starts_with("line ") && error.contains(cause), "{settings}: {error}");
    }
    assert!(error(&one("limit = '9/s'; lease = true"), Format::Toml).contains("no [store.redis]"));
    for (span, cause) in [
        ("400", "days, weeks"),
        ("'1h'", "days, weeks"),
        ("'0d'", "from 1 day"),
        ("'101 years'", "100 years"),
    ] {
        let error =
            error(&format!("store.keep_usage = {span}\n{}", one("limit = '9/s'")), Format::Toml);
        assert!(error.contains("keep_usage") && error.contains(cause), "{span}: {error}");
    }
}

#[test]
fn a_yaml_tag_in_place_of_a_negation_fails_the_load() {
    let file = |condition| {
        format!(
            "identity: {{plan: extension}}\npolicy:\n  name: a\n  limit: 1/s\n  when:\n    plan: {condition}\n"
        )
    };
    for condition in ["!pro", "!not pro", "!not [pro, team]"] {
        let error = error(&file(condition), Format::Yaml);
        assert!(error.starts_with("line 6") && error.contains("tag"), "{error}");
    }
    Policies::from_text(&file("!!str 7"), Format::Yaml).unwrap();
}

#[test]
fn growing_blocks_in_one_text_are_not_added_up() {
    let file = |blocks| one(&format!("limit = '1/s'; block_for = '{blocks}'"));
    for blocks in ["1min 10min 1h", "1min, 10min", "1 hour 1 day"] {
        assert!(error(&file(blocks), Format::Toml).contains("as a list"), "{blocks}");
    }
    assert_eq!(file("1h 30min").parse::<Policies>().unwrap(), file("90min").parse().unwrap());
}
