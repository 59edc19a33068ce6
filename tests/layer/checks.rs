//! `Limiter::check`, `status` and `reset`.

use std::net::IpAddr;
use std::time::Duration;

use axum::extract::{Path, State};
use axum::{Router, routing};
use http::Response;
use tower_quota::{Caller, Limiter, LimiterError, Refusal};
use tower_quota_tests::api::{Api, get, now, one, policy, send};

#[test]
fn a_handler_refuses_as_the_layer_does_but_does_not_call_a_retry_safe() {
    let login = async |State(limiter): State<Limiter>, Path(user): Path<String>| {
        limiter.check("p", user).await?;
        Ok::<_, Refusal>("welcome")
    };
    let api = Api::new(
        &(one("limit = '3/min'; key = 'manual'; reason = 'ip-rate'")
            + &policy("site", "limit = '99/min'")),
    );
    let app = Router::new()
        .route("/{user}", routing::get(login))
        .layer(api.layer.clone())
        .with_state(api.layer.limiter());
    let replies = ["/user-a", "/user-a", "/user-a", "/user-a", "/user-b"]
        .map(|uri| now(send(&app, &get(uri))));
    assert_eq!(replies.each_ref().map(|reply| reply.status), [200, 200, 200, 429, 200]);

    let by_layer = Api::new(&one("limit = '3/min'"));
    by_layer.admitted(&get("/"), 3);
    let expected = by_layer.send(&get("/"));
    assert!(
        expected
            .headers
            .keys()
            .all(|name| replies[3].field(name.as_str()) == expected.field(name.as_str()))
    );
    assert_eq!(
        replies[3].body,
        expected.body.replace(",\"retry_safe\":true", "").replace("[\"ip\"]", "[\"manual\"]")
    );
}

#[test]
fn a_permit_settles_by_price_or_by_the_response() {
    let limiter =
        Api::new(&one("limit = '10/min'; key = 'manual'; count_statuses = 401")).layer.limiter();
    let remaining = || now(limiter.status("p", "a")).unwrap().unwrap().remaining;
    let check = || now(limiter.check("p", Caller::from("a").cost(2))).unwrap();
    assert_eq!(check().standing().unwrap().remaining, 8);
    check().settle(0);
    assert_eq!(remaining(), 8);
    let finish = |status| now(check().finish(Response::builder().status(status).body(()).unwrap()));
    assert_eq!(finish(200).headers()["ratelimit"], r#""p";r=8;t=48"#);
    assert_eq!(finish(401).headers()["ratelimit"], r#""p";r=6;t=36"#);
}

#[test]
fn a_permit_holds_its_slot_until_it_is_dropped() {
    let limiter =
        Api::new(&one("limit = 1; algorithm = 'concurrency'; key = 'manual'")).layer.limiter();
    let permit = now(limiter.check("p", "a")).unwrap();
    assert_eq!(now(limiter.check("p", "a")).unwrap_err().reason(), "manual-concurrency");
    drop(permit);
    assert!(now(limiter.check("p", "a")).is_ok());
}

#[test]
fn status_and_reset_find_the_partition_that_requests_use() {
    let settings = "limit = '1/min'; key = ['tenant', 'global', 'ip', 'method']; block_for = '1h'; plans = { pro = '2/day', top = 'unlimited' }";
    let api = Api::new(&format!(
        "identity = {{ tenant = 'host', plan = 'query:plan' }}\n{}",
        one(settings)
    ));
    let (limiter, call) =
        (api.layer.limiter(), |uri| get(uri).header("host", "a.example").from("2001:db8::1"));
    let caller = Caller::from("A.example").and("2001:db8::2").and("get");
    assert_eq!([api.admitted(&call("/"), 2), api.admitted(&call("/?plan=pro"), 1)], [1, 1]);

    let status = |caller: &Caller| now(limiter.status("p", caller.clone())).unwrap();
    assert_eq!(status(&caller).unwrap().retry_after, Some(Duration::from_secs(3600)));
    assert_eq!([(); 2].map(|()| status(&caller.clone().plan("pro")).unwrap().remaining), [1, 1]);
    assert_eq!(status(&caller.clone().plan("top")), None);
    now(limiter.reset("p", caller)).unwrap();
    assert_eq!([api.admitted(&call("/"), 2), api.admitted(&call("/?plan=pro"), 3)], [1, 2]);
}

#[test]
fn an_address_stands_for_the_caller_without_an_identity() {
    let api = Api::new(&format!("identity.k = 'bearer'\n{}", one("limit = '5/min'; key = 'k'")));
    api.send(&get("/"));
    let remaining =
        |caller: Caller| now(api.layer.limiter().status("p", caller)).unwrap().unwrap().remaining;
    assert_eq!(
        [remaining(IpAddr::from([192, 0, 2, 1]).into()), remaining("192.0.2.1".into())],
        [4, 5]
    );
}

#[test]
fn a_wrong_name_or_caller_is_an_error_and_never_an_admission() {
    let limiter = Api::new(&one("limit = '1/min'")).layer.limiter();
    assert_eq!(now(limiter.check("q", "a")).unwrap_err().reason(), "limiter-misconfigured");
    assert!(matches!(now(limiter.reset("q", "a")), Err(LimiterError::UnknownPolicy(_))));
    for caller in
        [Caller::from("not an address"), Caller::default(), Caller::from("192.0.2.1").and("b")]
    {
        assert!(matches!(now(limiter.status("p", caller)), Err(LimiterError::Caller(_))));
    }
}

#[test]
fn open_permits_start_no_block() {
    let limiter =
        Api::new(&one("limit = '2/min'; key = 'manual'; block_for = '1h'")).layer.limiter();
    let checks = [(); 3].map(|()| now(limiter.check("p", "a")));
    checks.into_iter().flatten().for_each(|permit| permit.settle(0));
    assert!(now(limiter.check("p", "a")).is_ok());
}

#[test]
fn a_handlers_refusal_waits_for_the_layers_policy_too_if_that_is_spent() {
    let api =
        Api::new(&(one("limit = '1/10s'; key = 'manual'") + &policy("hourly", "limit = '2/2h'")));
    let login = async |State(limiter): State<Limiter>| limiter.check("p", "a").await.map(drop);
    let app = Router::new()
        .route("/", routing::get(login))
        .layer(api.layer.clone())
        .with_state(api.layer.limiter());
    let [_, reply] = [(); 2].map(|()| now(send(&app, &get("/"))));
    assert_eq!(
        (reply.retry_after(), &*reply.field("ratelimit")),
        (3600, r#""p";r=0;t=10, "hourly";r=0;t=3600"#)
    );
}

#[test]
fn a_wrong_name_is_told_the_right_ones_and_the_client_is_not() {
    let limiter =
        Api::new(&(one("limit = '1/min'") + &policy("login", "limit = '1/min'"))).layer.limiter();
    let words = r#"there is no policy "nope"; the policies are "p", "login""#;
    let refusal = now(limiter.check("nope", "a")).unwrap_err();
    assert!(refusal.to_string().ends_with(words), "{refusal}");
    assert!(!String::from_utf8_lossy(refusal.into_http().body()).contains("login"));
    assert_eq!(now(limiter.status("nope", "a")).unwrap_err().to_string(), words);
}

#[tokio::test(start_paused = true)]
async fn acquire_keeps_to_its_patience_under_a_policy_with_a_longer_queue() {
    use tower_quota_tests::api::policies;
    for settings in [
        "limit = '1/10s'; algorithm = 'leaky-bucket'",
        "limit = 1; algorithm = 'concurrency'",
        "limit = '1/min'; count_statuses = 401",
    ] {
        let file = one(&format!("key = 'manual'; max_wait = '30s'; {settings}"));
        let limiter = tower_quota::Limiter::builder(policies(&file)).build();
        let first = limiter.check("p", "a").await.unwrap();
        let (start, patience) = (tokio::time::Instant::now(), std::time::Duration::from_secs(2));
        assert_eq!(
            limiter.acquire("p", "a", patience).await.unwrap_err().status(),
            429,
            "{settings}"
        );
        assert!(start.elapsed() <= patience, "{settings}: {:?}", start.elapsed());
        first.settle(0);
        assert!(limiter.acquire("p", "a", 6 * patience).await.is_ok(), "{settings}");
    }
}
