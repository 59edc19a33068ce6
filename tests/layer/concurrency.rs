use http_body_util::BodyExt;
use tower_quota_tests::api::{Api, get, now, one, policy};

#[test]
fn a_slot_is_held_until_the_body_ends_or_is_dropped() {
    let api = Api::new(&one("limit = 1; algorithm = 'concurrency'; key = 'global'"));
    let open = api.start(&get("/")).head().unwrap();
    assert_eq!(open.headers()["ratelimit-policy"], r#""p";q=1;qu="concurrent-requests""#);
    assert_eq!(open.headers()["ratelimit"], r#""p";r=0"#);
    let refusal = api.send(&get("/"));
    assert_eq!((refusal.why(), refusal.retry_after()), ("429 global-concurrency p".into(), 1));
    assert_eq!(refusal.field("ratelimit"), r#""p";r=0"#);
    drop(open);

    let mut read = api.start(&get("/")).head().unwrap();
    assert_eq!(api.status(&get("/")), 429);
    now(read.body_mut().frame());
    assert_eq!(api.status(&get("/")), 200);
}

#[test]
fn a_waiter_keeps_its_turn_against_newcomers_and_gives_up_at_max_wait() {
    let api = Api::new(&one("limit = 1; algorithm = 'concurrency'; max_wait = '2s'"));
    let (held, mut waiter) = (api.start(&get("/")), api.start(&get("/")));
    api.advance(1.0);
    drop(held);
    let mut newcomer = api.start(&get("/"));
    assert!(newcomer.reply().is_none());
    let _open = waiter.head().unwrap();
    api.advance(1.999);
    assert!(newcomer.reply().is_none());
    api.advance(0.001);
    assert_eq!(newcomer.reply().unwrap().why(), "429 ip-concurrency p");
}

#[test]
fn a_request_that_a_rate_refuses_does_not_wait() {
    let api = Api::new(
        &(one("limit = 1; algorithm = 'concurrency'; max_wait = '2s'")
            + &policy("rate", "limit = '1/min'")),
    );
    let _held = api.start(&get("/"));
    assert_eq!(api.send(&get("/")).why(), "429 ip-rate rate");
}

#[test]
fn one_tenants_backlog_reserves_no_shared_slot() {
    let slots = |name, rest: &str| {
        policy(name, &format!("algorithm = 'concurrency'; max_wait = '9s'; {rest}"))
    };
    let api = Api::new(&(slots("site", "limit = 2; key = 'global'") + &slots("each", "limit = 1")));
    let (_busy, other) = (api.start(&get("/")), api.start(&get("/").from("192.0.2.2")));
    let mut backlog: Vec<_> = (0..5).map(|_| api.start(&get("/"))).collect();
    let mut third = api.start(&get("/").from("192.0.2.3"));
    drop(other);
    assert!(backlog.iter_mut().all(|waiter| waiter.reply().is_none()));
    assert_eq!(third.reply().unwrap().status, 200);
}

#[test]
fn slots_stay_counted_across_a_reload() {
    let api = Api::new(&one("limit = 1; algorithm = 'concurrency'"));
    let before = api.start(&get("/"));
    api.reload(&one("limit = 2; algorithm = 'concurrency'"));
    let after = api.start(&get("/"));
    assert_eq!(api.status(&get("/")), 429);
    drop((before, after));
    assert_eq!(api.store.keys(), 0);
}

#[test]
fn by_default_a_thousand_wait_or_ten_for_each_slot() {
    for (limit, places) in [(1, 1000), (150, 1500)] {
        let api =
            Api::new(&one(&format!("limit = {limit}; algorithm = 'concurrency'; max_wait = '9s'")));
        let mut requests: Vec<_> = (0..limit + places).map(|_| api.start(&get("/"))).collect();
        assert!(requests.last_mut().unwrap().reply().is_none());
        assert_eq!(api.send(&get("/")).why(), "429 ip-concurrency p");
    }
}

#[test]
fn in_a_full_queue_a_higher_priority_takes_the_last_place() {
    let api = Api::new(&one(
        "limit = 1; algorithm = 'concurrency'; max_wait = '5s'; max_queue = 1; priorities = [{ paths = '/pay', priority = 'high' }]",
    ));
    let (held, mut normal) = (api.start(&get("/")), api.start(&get("/")));
    assert_eq!((normal.reply(), api.status(&get("/"))), (None, 429));
    let mut high = api.start(&get("/pay"));
    assert_eq!((normal.reply().unwrap().status, high.reply()), (429, None));
    drop(held);
    assert_eq!(high.reply().unwrap().status, 200);
}
