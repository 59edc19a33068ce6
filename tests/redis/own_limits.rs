//! Support for a caller whose limit only the app knows.

use tower_quota::{Caller, Identity, Limit};
use tower_quota_tests::api::{Call, get, one};

use crate::place::{App, Place, in_every_store};

in_every_store! {
    a_callers_own_limit_beats_the_plan_that_support_names
    support_goes_by_the_limit_that_the_caller_had
    a_caller_who_has_lost_its_own_limit_is_back_under_the_files
}

fn limit(text: &str) -> Limit {
    text.parse().unwrap()
}

fn app(place: &Place) -> App {
    place.app(&format!("identity.tenant = 'extension'\n{}", one("limit = '5/min'; key = 'tenant'")))
}

fn acme() -> Call {
    get("/").with(Identity::new().with("tenant", "acme").with_limit("p", limit("10/hour")))
}

async fn support_goes_by_the_limit_that_the_caller_had(place: &Place) {
    let app = app(place);
    assert!(!app.limiter.usage("p", "acme").await.unwrap().is_seen);
    assert_eq!(app.admitted(&acme(), 12).await, 10);
    app.limiter.flush().await.unwrap();
    let usage = app.limiter.usage("p", "acme").await.unwrap();
    assert_eq!((usage.is_seen, usage.allowance), (true, Some(limit("10/hour").into())));
    assert!(usage.standing.unwrap().retry_after.is_some());

    app.limiter.reset("p", "acme").await.unwrap();
    assert_eq!(app.admitted(&acme(), 12).await, 10);
    app.limiter.set_override("p", "acme", limit("15/hour"), None).await.unwrap();
    assert_eq!(app.admitted(&acme(), 12).await, 5);
}

async fn a_callers_own_limit_beats_the_plan_that_support_names(place: &Place) {
    for label in ["", "label = 'tenant'"] {
        let policy =
            one(&format!("limit = '5/min'; key = 'tenant'; plans.pro = '50/min'; {label}"));
        let (app, pro) = (place.app(&format!("identity.tenant = 'extension'\n{policy}")), || {
            Caller::from("acme").plan("pro")
        });
        app.admitted(&acme(), 12).await;
        app.limiter.flush().await.unwrap();
        assert_eq!(app.remaining("p", pro()).await, 0);
        app.limiter.reset("p", pro()).await.unwrap();
        assert_eq!(app.admitted(&acme(), 12).await, 10);
    }
}

async fn a_caller_who_has_lost_its_own_limit_is_back_under_the_files(place: &Place) {
    let app = app(place);
    app.admitted(&acme(), 12).await;
    app.advance(1).await;
    app.admitted(&get("/").tenant("acme"), 2).await;
    app.limiter.flush().await.unwrap();
    assert_eq!(app.remaining("p", "acme").await, 3);
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn a_policy_stores_only_counters_until_it_is_given_such_a_limit_and_then_all_still_expires() {
    let place = Place::redis();
    let (app, server) = (app(&place), place.redis.as_ref().unwrap());
    app.send(&get("/").tenant("other")).await;
    app.limiter.flush().await.unwrap();
    assert_eq!(server.keys().len(), 1);

    app.send(&acme()).await;
    app.limiter.flush().await.unwrap();
    app.limiter.reset("p", "acme").await.unwrap();
    assert!(server.keys().len() > 2);
    for key in server.run::<Vec<String>>("KEYS *") {
        assert_ne!(server.run::<i64>(&format!("TTL {key}")), -1, "{key}");
    }
}
