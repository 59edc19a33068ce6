use tower_quota::{Identity, Limit};
use tower_quota_tests::api::{Api, Call, get, one};
use tower_quota_tests::logs::Logs;

fn api(settings: &str) -> Api {
    Api::new(&format!(
        "identity = {{ tenant = 'extension', plan = 'extension' }}\n{}",
        one(&format!("key = 'tenant'; {settings}"))
    ))
}

fn identity(tenant: &str, plan: &str) -> Identity {
    Identity::new().with("tenant", tenant).with("plan", plan)
}

fn on(tenant: &str, plan: &str) -> Call {
    get("/").with(identity(tenant, plan))
}

#[test]
fn an_own_limit_beats_an_override_which_beats_a_plan() {
    let api = api(
        "limit = '10/min'; burst = 5; plans = { pro = '20/min', big = { limit = '20/min', burst = 30 }, top = 'unlimited' }; overrides.vip = '15/min'",
    );
    let own = get("/").with(identity("vip", "top").with_limit("P", Limit::per_hour(3).unwrap()));
    let calls = [
        get("/").tenant("a"),
        on("b", "unlisted"),
        on("c", "pro"),
        on("d", "big"),
        on("e", "top"),
        on("vip", "top"),
        own,
    ];
    let policies =
        calls.clone().map(|call| api.send(&call).field("ratelimit-policy").replace("\"p\";", ""));
    assert_eq!(
        policies,
        ["q=10;w=60", "q=10;w=60", "q=20;w=60", "q=20;w=60", "", "q=15;w=60", "q=3;w=3600"]
    );
    assert_eq!(calls.map(|call| 1 + api.admitted(&call, 49)), [5, 5, 20, 30, 50, 15, 3]);
}

#[test]
fn a_caller_who_moves_to_a_faster_plan_is_admitted_at_once() {
    let api =
        api("limit = '10/day'; plans = { pro = '1000/min', plus = '12/day', monthly = '3/month' }");
    assert_eq!(api.admitted(&on("a", "free"), 11), 10);
    assert_eq!(api.status(&on("a", "pro")), 200);
    assert_eq!(api.admitted(&on("a", "plus"), 5), 2);
    assert_eq!(api.send(&on("a", "monthly")).field("ratelimit"), r#""p";r=2;t=2678400"#);
}

#[test]
fn a_caller_who_moves_to_a_slower_plan_keeps_its_spending_for_at_most_a_period() {
    let api = api("limit = '10/min'; plans.pro = '1000/min'");
    api.admitted(&on("a", "pro"), 500);
    assert_eq!(api.send(&on("a", "free")).retry_after(), 60);
    api.advance(59.0);
    assert_eq!(api.status(&on("a", "free")), 429);
    api.advance(1.0);
    assert_eq!(api.status(&on("a", "free")), 200);
}

#[test]
fn an_address_override_covers_its_prefix_and_its_mapped_form() {
    let api = Api::new(&one(
        "limit = '1/min'; overrides = { '2001:db8::1' = '3/min', '192.0.2.1' = '2/min' }",
    ));
    assert_eq!(
        ["2001:db8:0:ff::9", "::ffff:192.0.2.1", "192.0.2.2"]
            .map(|peer| api.admitted(&get("/").from(peer), 5)),
        [3, 2, 1]
    );
}

#[test]
fn an_own_limit_that_cannot_apply_is_never_ignored_in_silence() {
    let (logs, api) = (Logs::capture(), api("limit = '10/min'"));
    let own = |policy: &'static str, limit: &str| {
        get("/").with(
            identity("a", "").with_limit(policy, limit.parse::<tower_quota::Limit>().unwrap()),
        )
    };
    assert_eq!(api.send(&own("p", "5")).why(), "500 limiter-misconfigured p");
    api.admitted(&own("pp", "5/s"), 2);
    assert_eq!(logs.with("with_limit").len(), 1);
}

#[test]
fn a_blocked_plan_in_any_letter_case_beats_the_callers_own_limit_but_not_supports_override() {
    let policy = one("limit = '1/min'; plans = { unpaid = 'blocked', Pro = '3/min' }");
    let api = Api::new(&format!("identity.plan = 'extension'\n{policy}"));
    let on = |plan| Identity::new().with("plan", plan);
    let own = |plan| {
        get("/").with(on(plan).with_limit("p", "9/min".parse::<tower_quota::Limit>().unwrap()))
    };
    for plan in ["unpaid", "Unpaid", "UNPAID"] {
        assert_eq!([api.status(&get("/").with(on(plan))), api.status(&own(plan))], [403, 403]);
    }
    assert_eq!(api.admitted(&get("/").from("192.0.2.2").with(on("pRO")), 9), 3);

    let limiter = api.layer.limiter();
    let lifted = limiter.set_override("p", "192.0.2.1", tower_quota::Allowance::Unlimited, None);
    tower_quota_tests::api::now(lifted).unwrap();
    assert_eq!(api.status(&own("unpaid")), 200);
}

#[test]
fn a_callers_own_limit_can_be_unlimited_or_blocked() {
    for (own, status) in [("unlimited", 200), ("unlimited/min", 200), ("blocked", 403)] {
        let api = Api::new(&one("limit = '1/min'"));
        let allowance: tower_quota::Allowance = own.parse().unwrap();
        let call = get("/").with(Identity::new().with_limit("p", allowance));
        assert_eq!([(); 3].map(|()| api.status(&call)), [status; 3], "{own}");
    }
}

#[test]
fn a_manual_policy_takes_the_handlers_plan_with_no_identity_declared() {
    let api = Api::new(&one("limit = '1/min'; key = 'manual'; plans.pro = '3/min'"));
    let (limiter, caller) = (api.layer.limiter(), tower_quota::Caller::from("acme").plan("Pro"));
    let permit = tower_quota_tests::api::now(limiter.check("p", caller)).unwrap();
    assert_eq!(permit.standing().unwrap().remaining, 2);
}
