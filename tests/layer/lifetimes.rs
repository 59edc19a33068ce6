//! A quota that never renews: what it needs, and what a client is told.

use std::time::Duration;

use axum::{Router, routing};
use tower_quota::{Format, Identity, Limit, Settings};
use tower_quota_tests::api::{Api, Call, call, get, now, one, policy, send};
use tower_quota_tests::logs::Logs;

const IDENTITIES: &str =
    "identity = { tenant = 'extension', plan = 'extension', key = 'header:x-key' }\n";

fn trial(top: &str, settings: &str) -> Api {
    Api::new(&format!("{top}\n{IDENTITIES}{}", one(&format!("key = 'tenant'; {settings}"))))
}

fn acme() -> Call {
    get("/").tenant("acme")
}

#[test]
fn its_headers_have_no_times_and_its_refusal_says_to_stop() {
    let api = trial("headers = ['draft-11', 'x-ratelimit']", "limit = '1/lifetime'");
    let [admitted, refused] = [(); 2].map(|()| api.send(&acme()));
    for reply in [&admitted, &refused] {
        let fields =
            ["ratelimit-policy", "ratelimit", "x-ratelimit-remaining", "x-ratelimit-reset"];
        assert_eq!(fields.map(|name| reply.field(name)), [r#""p";q=1"#, r#""p";r=0"#, "0", ""]);
    }
    assert_eq!(refused.why(), "429 tenant-rate p");
    let fields = ["retry-after", "retry-after-ms", "x-should-retry"];
    assert_eq!(fields.map(|name| refused.field(name)), ["", "", "false"]);
    assert!(refused.body.contains("does not renew") && !refused.body.contains("retry_"));

    let grpc = call("POST", "/a.B/C").header("content-type", "application/grpc").tenant("acme");
    let refused = api.send(&grpc);
    assert_eq!(
        ["grpc-status", "grpc-retry-pushback-ms"].map(|name| refused.field(name)),
        ["8", "-1"]
    );
}

#[test]
fn it_outranks_a_wait_and_leaves_the_other_plans_refusals_as_they_are() {
    let pace = policy("pace", "limit = '1/s'; key = 'tenant'");
    let api = trial("", &format!("limit = '1/min'; plans.trial = '1/lifetime'\n{pace}"));
    let on_trial = get("/").with(Identity::new().with("tenant", "new").with("plan", "trial"));
    assert!(!api.send(&on_trial).field("ratelimit-wait").contains(r#""p""#));
    api.send(&acme());
    for _ in 0..2 {
        let (paying, spent) = (api.send(&acme()), api.send(&on_trial));
        assert_eq!((paying.retry_after(), paying.field("x-should-retry")), (60, String::new()));
        assert!(paying.body.contains("Retry-After") && spent.body.contains("does not renew"));
        assert_eq!(
            (spent.why(), spent.field("retry-after")),
            ("429 tenant-rate p".into(), "".into())
        );
    }
}

#[tokio::test]
async fn a_handlers_refusal_has_no_wait_if_either_side_is_a_spent_lifetime() {
    for [outer, inner] in [["2/min", "1/lifetime"], ["2/lifetime", "1/min"]] {
        let manual = policy("job", &format!("limit = '{inner}'; key = 'manual'"));
        let api = trial("", &format!("limit = '{outer}'\n{manual}"));
        let limiter = api.layer.limiter().clone();
        let handler = async move || limiter.check("job", "acme").await.map(drop);
        let app = Router::new().route("/", routing::get(handler)).layer(api.layer.clone());
        send(&app, &acme()).await;
        let refused = send(&app, &acme()).await;
        let fields = ["retry-after", "x-should-retry"].map(|name| refused.field(name));
        assert_eq!((refused.status, fields), (429, ["".into(), "false".into()]), "{outer}");
    }
}

#[test]
fn a_worker_does_not_wait_for_it() {
    let api = Api::new(&one("limit = '1/lifetime'; key = 'manual'"));
    let acquire = || now(api.layer.limiter().acquire("p", "acme", Duration::MAX)).map(drop);
    assert!(acquire().is_ok());
    assert_eq!(acquire().unwrap_err().retry_after(), None);
}

#[test]
fn no_flood_and_no_sweep_drops_its_counter_and_other_plans_stay_capped() {
    let file = one("key = 'tenant'; limit = '1/lifetime'; plans.pro = '1/month'");
    let text = format!("store = {{ file = 'unused', max_keys = 20 }}\n{IDENTITIES}{file}");
    let settings = Settings::check_text(&text, Format::Toml, |_| None).unwrap();
    let api = Api::with(settings.store_in_code().build().unwrap());
    let admitted = |plan: &str| {
        let identity = |tenant| Identity::new().with("tenant", tenant).with("plan", plan);
        (0..500).filter(|&tenant| api.status(&get("/").with(identity(tenant))) == 200).count()
    };
    assert_eq!([admitted(""), admitted("pro")], [500, 500]);
    assert!(api.store.keys() <= 520, "{}", api.store.keys());
    api.advance(50.0 * 365.0 * 86_400.0);
    assert_eq!([admitted(""), admitted("")], [0, 0]);
}

#[test]
fn it_loads_only_with_a_lasting_store_and_a_key_that_nobody_can_make_up() {
    const FILE: &str = "store.file = 'quota.db'";
    const REDIS: &str = "store.redis.url = 'redis://127.0.0.1'";
    const MEMORY: &str = "`limit`: a lifetime would be kept only in memory";
    for (store, settings, words) in [
        (FILE, "key = 'manual'", ""),
        (REDIS, "key = ['tenant', 'route']; missing = 'skip'", ""),
        (FILE, "key = 'global'", ""),
        ("", "key = 'manual'", MEMORY),
        ("store.file = false", "key = 'manual'", MEMORY),
        (REDIS, "key = 'manual'; local = true", "drop `local`"),
        (FILE, "key = 'ip'", "`key`: a lifetime is counted for good"),
        (FILE, "key = ['tenant', 'key']", "with another \"key\"; go by an `extension` identity"),
        (FILE, "key = 'tenant'; missing = 'ip'", "`missing`: a lifetime is counted for good"),
    ] {
        let mut limits =
            vec!["limit = '9/lifetime'", "limit = '9/min'; plans.trial = '9/lifetime'"];
        if !settings.contains('[') && !settings.contains("global") {
            limits.push("limit = '9/min'; overrides.'192.0.2.1' = '9/lifetime'");
        }
        for limit in limits {
            let text = format!("{store}\n{IDENTITIES}{}", one(&format!("{limit}; {settings}")));
            match Settings::check_text(&text, Format::Toml, |_| None) {
                Ok(_) => assert_eq!(words, "", "{text}"),
                Err(error) => {
                    assert!(!words.is_empty() && error.to_string().contains(words), "{text}{error}")
                }
            }
        }
    }
}

#[test]
fn a_setting_that_a_long_period_would_ignore_fails_the_load() {
    for (settings, words) in [
        ("limit = '9/lifetime'; block_for = '1h'", "starts no block"),
        ("limit = '9/lifetime'; timezone = 'Asia/Tokyo'", "`timezone`"),
        ("limit = '9/lifetime'; burst = 20", "`burst`"),
        ("limit = '9/year'; algorithm = 'sliding-log'", "always a fixed window"),
        ("limit = '9/quarter'", "kept only in memory"),
        ("limit = '9/2 years'", "one \"month\", \"quarter\" or \"year\""),
        (
            "limit = '9/s'; algorithm = 'leaky-bucket'; plans.pro = { limit = '9/s', burst = 3 }",
            "set `burst` there too",
        ),
    ] {
        let text = one(&format!("key = 'manual'; {settings}"));
        let error = Settings::check_text(&text, Format::Toml, |_| None).unwrap_err();
        assert!(error.to_string().contains(words), "{settings}: {error}");
    }
}

#[test]
fn the_app_can_give_one_only_where_the_file_could() {
    let logs = Logs::capture();
    let own =
        Identity::new().with("tenant", "acme").with_limit("p", Limit::per_lifetime(1).unwrap());
    let statuses = |key: &str, lasts: bool| {
        let text = format!("{IDENTITIES}{}", one(&format!("limit = '9/min'; key = '{key}'")));
        let settings = Settings::check_text(&text, Format::Toml, |_| None).unwrap();
        let api =
            Api::with(if lasts { settings.store_in_code() } else { settings }.build().unwrap());
        [(); 2].map(|()| api.status(&get("/").with(own.clone())))
    };
    assert_eq!(statuses("tenant", true), [200, 429]);
    assert_eq!(statuses("tenant", false), [500, 500]);
    assert_eq!(statuses("ip", true), [500, 500]);
    assert_eq!(
        [logs.with("kept only in memory").len(), logs.with("counted for good").len()],
        [2, 2]
    );
}

#[test]
fn an_estimate_in_flight_tells_no_client_to_stop() {
    let api = Api::new(&format!(
        "identity.tenant = 'extension'\n{}",
        one("limit = '1000/lifetime'; key = 'tenant'; unit = 'tokens'; cost = 600")
    ));
    let call = get("/").tenant("acme");
    let mut first = api.start(&call.clone().settled_at("tokens", 10));
    assert_eq!(api.send(&call).retry_after(), 1);
    first.reply().unwrap();
    assert_eq!(api.status(&call), 200);
    assert_eq!(api.send(&call).field("x-should-retry"), "false");
}
