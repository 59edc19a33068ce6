//! Exemptions with `when`, and paths that end in a suffix.

use axum::{Router, routing};
use tower_quota::{Format, Identity, Policies, RateLimitLayer, Settings};
use tower_quota_tests::api::{Api, Call, get, now, one, policies, policy, send};

const SECRET: &str = "0123456789abcdef";
const IDENTITIES: &str = "identity = { probe = 'header:x-probe', role = 'extension' }\n";

fn load(exempt: &str, secret: Option<&str>) -> Result<Policies, String> {
    let file = format!(
        "{IDENTITIES}[[exempt]]\n{}\n{}",
        exempt.replace("; ", "\n"),
        one("limit = '1/min'")
    );
    let settings = Settings::check_text(&file, Format::Toml, |_| secret.map(str::to_owned));
    settings.and_then(Settings::build).map_err(|error| error.to_string())
}

fn is_exempt(exempt: &str, call: &Call) -> bool {
    Api::with(load(exempt, Some(SECRET)).unwrap()).admitted(call, 2) == 2
}

#[test]
fn an_exemption_goes_by_the_address_and_by_the_apps_identities() {
    let role = |role| get("/").with(Identity::new().with("role", role));
    let exempt = "when = [{ role = 'staff-*' }, { ip = '10.0.0.0/8', role = false }]";
    let calls = [
        role("staff-ops"),
        role("guest"),
        get("/").from("10.0.0.1"),
        role("guest").from("10.0.0.1"),
    ];
    assert_eq!(calls.map(|call| is_exempt(exempt, &call)), [true, false, true, false]);
    assert!(!is_exempt("when.role = 'staff'; paths = '/a'", &role("staff")));
}

#[test]
fn an_exemption_by_the_apps_identity_lifts_nothing_before_authentication() {
    let api = Api::new(&format!(
        "{IDENTITIES}[[exempt]]\nwhen.role = {{ not = 'guest' }}\n{}",
        one("limit = '1/min'; before_auth = true")
    ));
    assert_eq!(api.admitted(&get("/"), 4), 1);
}

#[test]
fn only_the_whole_secret_exempts() {
    let exempt = "when.probe = { secret_env = 'PROBE' }";
    let found = [SECRET, &SECRET[..15], "0123456789abcdeF", "*", ""]
        .map(|value| is_exempt(exempt, &get("/").header("x-probe", value)));
    assert_eq!(found, [true, false, false, false, false]);
    assert!(!is_exempt(exempt, &get("/")));
    assert!(!format!("{:?}", load(exempt, Some(SECRET)).unwrap()).contains(SECRET));
}

#[test]
fn an_exemption_that_a_caller_could_give_itself_fails_the_load() {
    for (exempt, secret, words) in [
        ("when.probe = 'let-me-in'", None, "exempt itself"),
        ("when.probe = false", None, "exempt itself"),
        ("when = [{ role = 'staff' }, { probe = true }]", None, "exempt itself"),
        ("when.probe = { not = { secret_env = 'PROBE' } }", Some(SECRET), "exempt itself"),
        ("when.probe = { secret_env = 'PROBE' }", Some("short-secret"), "16 bytes"),
        ("when.probe = { secret_env = 'PROBE' }", None, "PROBE"),
    ] {
        let error = load(exempt, secret).unwrap_err();
        assert!(error.contains(words) && !error.contains("short-secret"), "{exempt}: {error}");
    }
}

#[test]
fn a_suffix_matches_at_any_depth() {
    let api = || Api::new(&one("limit = '1/min'; paths = '/{*rest}.pdf'"));
    for (path, applies) in [
        ("/a.pdf", true),
        ("/a/b/c.pdf?x", true),
        ("/a%2Epdf", true),
        ("/a.pdf/", true),
        ("/a.pdf/b", false),
        ("/apdf", false),
    ] {
        assert_eq!(api().admitted(&get(path), 2) == 1, applies, "{path}");
    }
}

#[test]
fn a_suffix_exempts_no_path_that_a_server_may_read_as_another() {
    for (path, expected) in [
        ("/a.css", true),
        ("/a/b/c.min.css?v=2", true),
        ("/my%20file.css", true),
        ("/login;x.css", false),
        ("/login%3Bx.css", false),
        ("/login%3Fx.css", false),
        ("/login%00.css", false),
        ("/login?x.css", false),
        ("/login/../a.css", false),
    ] {
        assert_eq!(is_exempt("paths = '/{*rest}.css'", &get(path)), expected, "{path}");
    }
}

#[tokio::test]
async fn a_suffix_exempts_no_routes_parameter_no_policy_with_paths_and_no_ban() {
    let reports = policy("reports", "limit = '1/min'; paths = '/reports/{*rest}'");
    let file = format!("[[exempt]]\npaths = '/{{*rest}}.css'\n{}{reports}", one("limit = '1/min'"));
    for (path, status) in [
        ("/static/a.css", 200),
        ("/other.css", 200),
        ("/site.css", 200),
        ("/users/7.css", 429),
        ("/reports/a.css", 429),
    ] {
        let layer = RateLimitLayer::new(policies(&file));
        let routes = ["/users/{id}", "/static/{*file}", "/reports/{*rest}", "/site.css"];
        let app = routes
            .iter()
            .fold(Router::new(), |app, route| app.route(route, routing::get(async || "ok")));
        let app = app.fallback(async || "ok").layer(layer.clone());
        send(&app, &get(path)).await;
        assert_eq!(send(&app, &get(path)).await.status, status, "{path}");
    }
    let api = Api::new(&file);
    now(api.layer.limiter().ban_everywhere("ip=192.0.2.1", None)).unwrap();
    assert_eq!(api.status(&get("/a.css")), 403);
    let blocked = Api::new(&format!("{file}{}", policy("closed", "limit = 'blocked'")));
    assert_eq!(blocked.status(&get("/a.css")), 403);
}
