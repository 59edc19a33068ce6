//! Requests that have several values for one name.

use tower_quota_tests::api::{Api, Call, get, one};

fn api(source: &str, settings: &str) -> Api {
    Api::new(&format!(
        "identity.who = '{source}'\n{}",
        one(&format!("limit = '2/min'; {settings}"))
    ))
}

fn cookies(line: &str) -> Call {
    get("/").header("cookie", line)
}

#[test]
fn a_condition_holds_if_it_does_for_any_value() {
    for (when, uri, admitted) in [
        ("true", "/?f=a&f=b", 2),
        ("true", "/?f=&f=b", 2),
        ("false", "/?f=a&f=b", 5),
        ("'a'", "/?f=a&f=b", 2),
        ("'b'", "/?f=a&f=b", 2),
        ("'b'", "/?f=a&f=b&f=c", 2),
        ("'c'", "/?f=a&f=b", 5),
    ] {
        let api = api("query:f", &format!("when.who = {when}"));
        assert_eq!(
            (0..5).filter(|_| api.status(&get(uri)) == 200).count(),
            admitted,
            "{when} {uri}"
        );
        assert_eq!(api.layer.limiter().explain(&get(uri).0)[0].is_ok(), admitted == 2);
    }
}

#[test]
fn two_cookies_of_one_name_are_served_and_both_are_charged() {
    let api = api("cookie:sid", "key = 'who'");
    assert_eq!([(); 3].map(|()| api.status(&cookies("sid=a; sid=b"))), [200, 200, 429]);
    assert_eq!(["sid=a", "sid=b", "sid=c"].map(|line| api.status(&cookies(line))), [429, 429, 200]);
}

#[test]
fn a_further_cookie_gains_nothing_and_a_refusal_spends_nothing() {
    let api = api("cookie:sid", "key = 'who'");
    api.admitted(&cookies("sid=spent"), 2);
    for line in [
        "sid=new; sid=spent",
        "sid=spent; sid=new",
        "sid=new; sid=spent; sid=other",
        "sid=; sid=spent",
    ] {
        assert_eq!(api.send(&cookies(line)).why(), "429 who-rate p", "{line}");
    }
    assert_eq!(api.admitted(&cookies("sid=new"), 3), 2);
    let many: String = (0..9).map(|value| format!("sid={value}; ")).collect();
    assert_eq!(api.send(&cookies(&many)).why(), "400 identity-ambiguous p");
}

#[test]
fn each_cookies_charge_follows_the_response() {
    let api = api("cookie:sid", "key = 'who'; count_statuses = 401");
    assert_eq!(api.admitted(&cookies("sid=a; sid=b"), 5), 5);
    assert_eq!(api.admitted(&cookies("sid=a; sid=b").answered(401), 5), 2);
    assert_eq!(api.status(&cookies("sid=b")), 429);
}
