//! The forms of `when`, and `limit = "blocked"`.

use proptest::prelude::*;
use tower_quota::{Condition, Format, Limit, Mode, Policies, Policy, Source, Wildcard};
use tower_quota_tests::api::{Api, Call, get, now, one, policy};
use tower_quota_tests::seeded;

const IDENTITIES: &str = "identity = { agent = 'header:user-agent', host = 'host', page = 'query:page', after = 'query:after' }\n";

fn api(settings: &str) -> Api {
    Api::new(&format!("{IDENTITIES}{}", one(settings)))
}

fn applies(when: &str, call: &Call) -> bool {
    api(&format!("limit = '1/min'; {when}")).admitted(call, 2) == 1
}

fn agent(value: &str) -> Call {
    get("/").header("user-agent", value)
}

fn error(settings: &str) -> String {
    let file = format!("{IDENTITIES}{}", one(settings));
    Policies::from_text(&file, Format::Toml).unwrap_err().to_string()
}

#[test]
fn a_star_matches_any_run_and_is_makes_it_plain() {
    for (wanted, value, expected) in [
        ("'*ExampleBot*'", "Mozilla/5.0 (compatible, ExampleBot/2.1)", true),
        ("'*ExampleBot*'", "ExampleBot", true),
        ("'*ExampleBot*'", "Example Bot", false),
        ("'curl/*'", "not curl/8", false),
        ("'curl/8.*'", "curl/8.5", true),
        ("'auth0|5f7c'", "auth0|5f7c", true),
        ("'a*a'", "a", false),
        ("['x', '*y']", "day", true),
        ("{ is = 'a*' }", "ab", false),
        ("{ is = 'a*' }", "a*", true),
        ("{ is = '!x' }", "!x", true),
        ("[{ is = '~x' }, 'b*']", "~x", true),
    ] {
        assert_eq!(
            applies(&format!("when.agent = {wanted}"), &agent(value)),
            expected,
            "{wanted} {value}"
        );
    }
    assert!(!applies("when.agent = '*'", &get("/")));
}

#[test]
fn a_host_matches_a_pattern_however_it_is_spelt() {
    for (host, expected) in [
        ("a.example.com", true),
        ("A.B.Example.COM:8443", true),
        ("a.example.com.", true),
        ("example.com", false),
        ("a.example.com.evil.test", false),
    ] {
        assert_eq!(
            applies("when.host = '*.Example.com'", &get("/").header("host", host)),
            expected,
            "{host}"
        );
    }
}

#[test]
fn a_pattern_sees_a_value_of_the_query_as_it_was_sent_too() {
    for (pattern, query) in [("+44*", "%2B447700900123"), ("00*", "007"), ("7*", "0071")] {
        assert!(
            applies(&format!("when.page = '{pattern}'"), &get(&format!("/?page={query}"))),
            "{pattern}"
        );
    }
}

#[test]
fn not_negates_values_lists_and_ranges_and_holds_for_an_absent_value() {
    let when = "when.agent = { not = ['ours', 'probe/*'] }";
    let found = [agent("ours"), agent("probe/1"), agent("other"), agent(""), get("/")]
        .map(|call| applies(when, &call));
    assert_eq!(found, [false, false, true, true, true]);
    // The app may read either line, so a second one is no way out.
    assert!(applies(when, &agent("ours").header("user-agent", "other")));

    let when = "when.ip = { not = ['10.0.0.0/8', '2001:db8::/32'] }";
    let found =
        ["10.1.2.3", "2001:db8::1", "192.0.2.1"].map(|peer| applies(when, &get("/").from(peer)));
    assert_eq!(found, [false, false, true]);
}

#[test]
fn a_list_of_tables_holds_if_one_does_and_charges_once() {
    let when = "when = [{ page = true }, { after = true, agent = 'a' }]";
    let calls =
        [get("/?page=2"), get("/?after=x"), get("/?after=x").header("user-agent", "a"), get("/")];
    assert_eq!(calls.map(|call| applies(when, &call)), [true, false, true, false]);
    let both = get("/?page=2&after=x").header("user-agent", "a");
    assert_eq!(api(&format!("limit = '4/min'; {when}")).admitted(&both, 9), 4);
}

#[test]
fn prices_take_the_same_forms() {
    let api = api(
        "limit = '10/min'; costs = [{ when = [{ agent = '*Bot*' }, { page = { not = '1' }, after = true }], cost = 5 }]",
    );
    let calls = [agent("aBot"), get("/?after=x"), get("/?after=x&page=1")];
    let admitted = calls.map(|call| (api.advance(60.0), api.admitted(&call, 20)).1);
    assert_eq!(admitted, [2, 2, 10]);
}

#[test]
fn other_tools_spellings_fail_the_load_and_say_what_to_write() {
    for (when, fix) in [
        ("when.agent = '!x'", "{ not = "),
        ("when.agent = ['a', '!x']", "{ not = "),
        ("when.ip = '!10.0.0.0/8'", "{ not = "),
        ("when.agent = '~x'", "not a regular expression"),
        ("when.agent = '~*bot'", "not a regular expression"),
        ("when.agent = '^curl'", "not a regular expression"),
        ("when.agent = '.*Bot.*'", "not a regular expression"),
        ("when.agent = '(a|b)'", "as a list"),
        ("when.agent = 'AhrefsBot|MJ12bot'", "as a list"),
        ("when.agent = 'Googlebot.*'", "not a regular expression"),
        ("when.agent = '/Googlebot/'", "not a regular expression"),
        ("when.agent = '*[Bb]ot*'", "not a regular expression"),
        ("when.host = '{sub}.example.com'", "is not a host"),
        ("when.host = '*.bücher.example'", "in ASCII"),
        ("when.host = '*:8080'", "no port"),
        ("when.agent = '%bot%'", "write `*`"),
        ("when.agent = { regex = 'x' }", "{ is = "),
        ("when.agent = [{ not = 'x' }]", "around a list"),
        ("when.not = { agent = 'x' }", "negate one name's value"),
        ("when = [{ page = true }, {}]", "empty table"),
        ("when = []", "the list is empty"),
    ] {
        let error = error(&format!("limit = '1/min'; {when}"));
        assert!(error.contains(fix), "{when}: {error}");
    }
    assert!(error("limit = '1/min'; when.agent = '!x'").contains(r#"{ is = "!x" }"#));
}

#[test]
fn a_blocked_policy_refuses_what_it_matches_in_its_own_words() {
    let blocked = one(
        "limit = 'blocked'; when.agent = '*Scrape*'; reason = 'scraper'; detail = 'See robots.txt.'",
    );
    let api = Api::new(&format!("{IDENTITIES}{blocked}{}", policy("rate", "limit = '1/min'")));
    let reply = api.send(&agent("ScrapeAll"));
    assert_eq!(
        (reply.why(), reply.field("retry-after")),
        ("403 scraper p".to_owned(), String::new())
    );
    assert_eq!(reply.json()["detail"], "See robots.txt.");
    assert_eq!(api.send(&agent("other")).field("ratelimit-policy"), r#""rate";q=1;w=60"#);
}

#[test]
fn a_blocked_policy_follows_its_mode_and_its_plans() {
    for mode in ["shadow", "off"] {
        assert_eq!(api(&format!("limit = 'blocked'; mode = '{mode}'")).status(&get("/")), 200);
    }
    let api = api("limit = 'blocked'; overrides = { '192.0.2.7' = '1/min' }");
    let partner = get("/").from("192.0.2.7");
    assert_eq!([&get("/"), &partner, &partner].map(|call| api.status(call)), [403, 200, 429]);
    now(api.layer.limiter().set_mode("p", Mode::Off, None)).unwrap();
    assert_eq!(api.status(&get("/")), 200);
    assert!(error("limit = 'blocked'; block_for = '1h'").contains("counts nothing"));
}

#[test]
fn support_does_not_call_everyone_blocked_and_can_let_one_caller_in() {
    let api = api("limit = 'blocked'; when.agent = '*Bot*'");
    let limiter = api.layer.limiter();
    assert!(!now(limiter.usage("p", "192.0.2.1")).unwrap().is_refused);
    now(limiter.set_override("p", "192.0.2.1", Limit::per_minute(1).unwrap(), None)).unwrap();
    assert_eq!([(); 2].map(|()| api.status(&agent("aBot"))), [200, 429]);
}

#[test]
fn the_builder_has_every_form() {
    let bots = Condition::Matches(vec!["*Bot*".into()]);
    let policies = Policies::builder()
        .identity("agent", Source::Header(http::header::USER_AGENT))
        .policy(Policy::blocked("b").when("agent", bots).or_when("agent", !Condition::Present))
        .policy(Policy::new("p", Limit::per_minute(1).unwrap()));
    let api = Api::with(policies.build().unwrap());
    assert_eq!(
        [agent("aBot"), get("/"), agent("a")].map(|call| api.status(&call)),
        [403, 403, 200]
    );
}

fn matches_by_backtracking(pattern: &[u8], text: &[u8]) -> bool {
    match pattern.split_first() {
        None => text.is_empty(),
        Some((b'*', rest)) => {
            (0..=text.len()).any(|skip| matches_by_backtracking(rest, &text[skip..]))
        }
        Some((first, rest)) => {
            text.first() == Some(first) && matches_by_backtracking(rest, &text[1..])
        }
    }
}

proptest! {
    #![proptest_config(seeded(2000))]

    #[test]
    fn a_pattern_matches_what_backtracking_would(pattern in "[ab*]{1,7}", text in "[ab]{0,9}") {
        let expected = matches_by_backtracking(pattern.as_bytes(), text.as_bytes());
        prop_assert_eq!(Wildcard::from(&*pattern).matches(&text), expected);
    }
}
