use tower_quota::Cost;
use tower_quota_tests::api::{Api, get, one, policy};
use tower_quota_tests::logs::Logs;

#[test]
fn a_shadow_policy_reports_what_it_would_refuse() {
    let (logs, api) = (
        Logs::capture(),
        Api::new(&(one("limit = '10/min'") + &policy("trial", "limit = '2/min'; mode = 'shadow'"))),
    );
    assert_eq!(api.admitted(&get("/"), 5), 5);
    assert_eq!(
        logs.with(r#"would be refused policy="trial" reason="ip-rate" retry_after=30 shadow=true"#)
            .len(),
        3
    );
}

#[test]
fn a_shadow_policy_never_changes_a_response() {
    let enforced = format!(
        "headers = ['draft-11', 'x-ratelimit']\nidentity = {{ t = 'extension', k = 'header:k' }}\n{}",
        one("limit = '4/min'")
    );
    for shadow in [
        "limit = '1/day'; block_for = '1h'",
        "limit = '1/s'; algorithm = 'leaky-bucket'; max_wait = '1h'",
        "limit = 1; algorithm = 'concurrency'; max_wait = '1h'",
        "limit = '1/s'; key = 't'",
        "limit = '1/s'; key = 'k'; missing = 'reject'",
        "limit = '1/s'; key = 'route'",
        "limit = '1/s'; unit = 'rows'; cost = 1",
    ] {
        let replies = |file: &str| {
            let api = Api::new(file);
            let call = get("/").with(Cost::new("rows", 99)).header("k", "a").header("k", "b");
            let mut in_flight: Vec<_> = (0..6).map(|_| api.start(&call)).collect();
            in_flight.iter_mut().rev().map(|request| request.reply().unwrap()).collect::<Vec<_>>()
        };
        assert_eq!(
            replies(&(enforced.clone() + &policy("trial", &format!("{shadow}; mode = 'shadow'")))),
            replies(&enforced),
            "{shadow}"
        );
    }
}

#[test]
fn what_a_shadow_policy_would_have_refused_is_not_spent() {
    let api = Api::new(&one("limit = '2/day'; mode = 'shadow'; label = 'ip'"));
    api.admitted(&get("/"), 5);
    let status = tower_quota_tests::api::now(api.layer.limiter().status("p", "192.0.2.1"));
    assert_eq!(status.unwrap().unwrap().used, 2);
}
