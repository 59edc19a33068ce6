//! Several limits on one key, in memory and in Redis.

use std::time::Duration;

use tower_quota::{Caller, Identity};
use tower_quota_tests::api::{Call, get, one, policies, policy};

use crate::place::{Place, in_both_stores};

in_both_stores! {
    a_faster_plan_on_the_same_key_erases_nothing
    three_plans_on_one_key_each_keep_their_rate
    an_own_limit_on_a_shared_key_erases_nothing
    a_caller_who_changes_plan_keeps_what_it_has_spent
    a_faster_plan_neither_lifts_a_lockout_nor_swallows_a_refund
    a_cut_holds_for_a_key_that_is_seen_again
    an_own_limit_is_not_erased_after_a_reload
}

fn on(plan: &str) -> Call {
    get("/").with(Identity::new().with("plan", plan))
}

async fn a_faster_plan_on_the_same_key_erases_nothing(place: &Place) {
    let app = place.app(&one("limit = '5/hour'; plans.pro = '36000/hour'"));
    let mut admitted = 0;
    for _ in 0..3 {
        admitted += app.admitted(&on("free"), 10).await;
        app.advance(2).await;
        assert_eq!(app.admitted(&on("pro"), 1).await, 1);
        app.advance(2).await;
    }
    assert_eq!(admitted, 5);
    let wait = app.send(&on("free")).await.retry_after();
    assert_eq!(wait, 720 - 12);
    app.advance(wait).await;
    assert_eq!(app.admitted(&on("free"), 3).await, 1);

    let app =
        place.app(&one("limit = '1/hour'; algorithm = 'leaky-bucket'; plans.pro = '36000/hour'"));
    assert_eq!(app.admitted(&on("free"), 1).await, 1);
    app.advance(2).await;
    assert_eq!(app.admitted(&on("pro"), 1).await, 1);
    app.advance(2).await;
    assert_eq!(app.admitted(&on("free"), 1).await, 0);
}

async fn three_plans_on_one_key_each_keep_their_rate(place: &Place) {
    let app = place.app(&one("limit = '2/hour'; plans = { plus = { limit = '60/hour', burst = 6 }, pro = { limit = '3600/hour', burst = 9 } }"));
    assert_eq!([app.admitted(&on("free"), 9).await, app.admitted(&on("plus"), 9).await], [2, 4]);
    // The fastest goes on at its full rate.
    for _ in 0..50 {
        assert_eq!(app.admitted(&on("pro"), 1).await, 1);
        app.advance(1).await;
    }
    app.advance(20).await;
    assert_eq!([app.admitted(&on("free"), 9).await, app.admitted(&on("plus"), 9).await], [0, 1]);
}

async fn an_own_limit_on_a_shared_key_erases_nothing(place: &Place) {
    let own = |limit: &str| {
        get("/").with(Identity::new().with_limit("p", limit.parse::<tower_quota::Limit>().unwrap()))
    };
    for (limit, slow, fast) in
        [("5/hour", get("/"), own("36000/hour")), ("36000/hour", own("5/hour"), get("/"))]
    {
        let app = place.app(&one(&format!("limit = '{limit}'")));
        assert_eq!(app.admitted(&slow, 9).await, 5);
        app.advance(2).await;
        assert_eq!(app.admitted(&fast, 1).await, 1);
        app.advance(2).await;
        assert_eq!(app.admitted(&slow, 9).await, 0, "{limit}");
    }
}

async fn a_caller_who_changes_plan_keeps_what_it_has_spent(place: &Place) {
    let app = place.app(&one("limit = '5/hour'; plans = { pro = '36000/hour', other = '3/min' }"));
    app.admitted(&on("free"), 3).await;
    assert_eq!(app.send(&on("pro")).await.items("ratelimit", ["r", "t"])[0].1, 35_996);
    app.admitted(&on("pro"), 46).await;
    assert_eq!(app.admitted(&on("free"), 1).await, 0);
    app.advance(600).await;
    assert_eq!([app.admitted(&on("free"), 1).await, app.admitted(&on("other"), 9).await], [0, 3]);
}

async fn a_faster_plan_neither_lifts_a_lockout_nor_swallows_a_refund(place: &Place) {
    let app = place
        .app(&one("limit = '2/hour'; key = 'manual'; plans.pro = '36000/hour'; block_for = '5h'"));
    let check = async |plan| app.limiter.check("p", Caller::from("a").plan(plan)).await;
    drop(check("free").await.unwrap());
    let in_flight = check("free").await.unwrap();
    drop(check("pro").await.unwrap());
    app.advance(2).await;
    drop(check("pro").await.unwrap());
    app.advance(2).await;
    in_flight.settle(0);
    drop(check("free").await.unwrap());
    app.advance(2).await;
    drop(check("pro").await.unwrap());
    app.advance(2).await;
    assert_eq!(check("free").await.unwrap_err().retry_after(), Some(Duration::from_secs(5 * 3600)));
}

async fn a_cut_holds_for_a_key_that_is_seen_again(place: &Place) {
    for (spent, wait, then) in [(50, 3600, 10), (10, 360, 1)] {
        let app = place.app(&one("limit = '36000/hour'"));
        assert_eq!(app.admitted(&get("/"), spent).await, spent);
        app.limiter.reload(policies(&one("limit = '10/hour'"))).unwrap();
        assert_eq!(app.send(&get("/")).await.retry_after(), wait);
        app.advance(wait - 1).await;
        assert_eq!(app.send(&get("/")).await.retry_after(), 1);
        app.advance(1).await;
        assert_eq!(app.admitted(&get("/"), 20).await, then);
    }
    // A key that another policy refuses has been seen too.
    let other = policy("other", "limit = '9/100s'; algorithm = 'fixed-window'");
    let app = place.app(&(one("limit = '36000/hour'") + &other));
    assert_eq!(app.admitted(&get("/"), 9).await, 9);
    app.limiter.reload(policies(&(one("limit = '10/hour'") + &other))).unwrap();
    assert_eq!(app.admitted(&get("/"), 1).await, 0);
    app.advance(100).await;
    assert_eq!(app.admitted(&get("/"), 9).await, 1);
}

async fn an_own_limit_is_not_erased_after_a_reload(place: &Place) {
    let app = place.app(&one("limit = '36000/hour'"));
    let slow = get("/")
        .with(Identity::new().with_limit("p", "5/hour".parse::<tower_quota::Limit>().unwrap()));
    let mut admitted = 0;
    for _ in 0..3 {
        admitted += app.admitted(&slow, 10).await;
        app.limiter.reload(app.limiter.policies()).unwrap();
        assert_eq!(app.admitted(&get("/"), 1).await, 1);
        app.advance(2).await;
    }
    assert_eq!(admitted, 5);
}
