use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use axum::extract::Path;
use axum::{Router, routing};
use http::StatusCode;
use tokio::sync::Semaphore;
use tower_quota_tests::api::{Api, get, one};
use tower_quota_tests::server::{client, eventually, serve};

const LOGIN: &str = "limit = '5/15min'; count_statuses = [401, '5xx']; block_for = '1h'";

/// Sends 50 logins at once to a handler that answers none until all have been decided. Returns
/// how many reached it.
async fn fifty_at_once(api: &Api, status: u16) -> usize {
    let (reached, refused, gate) =
        (Arc::new(AtomicUsize::new(0)), AtomicUsize::new(0), Arc::new(Semaphore::new(0)));
    let (counter, wait) = (Arc::clone(&reached), Arc::clone(&gate));
    let login = async move |Path(status): Path<u16>| {
        counter.fetch_add(1, SeqCst);
        drop(wait.acquire().await);
        StatusCode::from_u16(status).unwrap()
    };
    let address =
        serve(Router::new().route("/{status}", routing::post(login)).layer(api.layer.clone()))
            .await;
    let client = client();
    let logins = futures_util::future::join_all((0..50).map(async |_| {
        let response = client.post(format!("http://{address}/{status}")).send().await.unwrap();
        refused.fetch_add((response.status() == 429).into(), SeqCst);
    }));
    tokio::join!(logins, async {
        eventually("all are decided", async || reached.load(SeqCst) + refused.load(SeqCst) == 50)
            .await;
        gate.close();
    });
    reached.load(SeqCst)
}

#[tokio::test(flavor = "multi_thread")]
async fn of_fifty_parallel_bad_logins_five_reach_the_handler() {
    let api = Api::new(&one(&format!("{LOGIN}; max_wait = '0s'")));
    assert_eq!(fifty_at_once(&api, 401).await, 5);
    assert_eq!(api.send(&get("/").from("127.0.0.1")).retry_after(), 3600);
}

#[tokio::test(flavor = "multi_thread")]
async fn fifty_parallel_good_logins_start_no_block() {
    let api = Api::new(&one(&format!("{LOGIN}; max_wait = '0s'")));
    assert_eq!(fifty_at_once(&api, 200).await, 5);
    assert_eq!(api.send(&get("/").from("127.0.0.1")).field("ratelimit"), r#""p";r=5;t=900"#);
}

#[test]
fn only_counted_statuses_spend_and_further_tries_do_not_extend_the_block() {
    let api = Api::new(&one(LOGIN));
    assert_eq!(api.admitted(&get("/"), 20) + api.admitted(&get("/").answered(404), 20), 40);
    assert_eq!(
        api.admitted(&get("/").answered(401), 4) + api.admitted(&get("/").answered(503), 1),
        5
    );
    for left in [3600, 2400, 1200] {
        let reply = api.send(&get("/"));
        assert_eq!(
            (reply.retry_after(), reply.field("ratelimit")),
            (left, format!("\"p\";r=0;t={left}"))
        );
        api.advance(1200.0);
    }
    assert_eq!(api.status(&get("/")), 200);
}

#[test]
fn a_plain_policy_blocks_while_its_requests_are_still_in_flight() {
    let api = Api::new(&one("limit = '1/s'; block_for = '1min'"));
    let _in_flight = api.start(&get("/"));
    assert_eq!(api.send(&get("/")).retry_after(), 60);
}

#[test]
fn a_block_shorter_than_the_wait_never_moves_the_admission() {
    let api = Api::new(&one("limit = '1/min'; block_for = '10s'"));
    assert_eq!(api.admitted(&get("/"), 2), 1);
    api.advance(59.0);
    assert_eq!(api.send(&get("/")).retry_after(), 1);
}

#[test]
fn hang_ups_count_toward_the_limit_but_start_no_block() {
    for algorithm in ["token-bucket", "fixed-window", "sliding-window", "sliding-log"] {
        for failures in [0, 4] {
            let api = Api::new(&one(&format!(
                "limit = '5/min'; count_statuses = 404; block_for = '1h'; algorithm = '{algorithm}'"
            )));
            api.admitted(&get("/").answered(404), failures);
            for _ in failures..5 {
                drop(api.start(&get("/")));
            }
            assert!((2..=120).contains(&api.send(&get("/")).retry_after()), "{algorithm}");
            api.advance(120.0);
            assert_eq!(api.admitted(&get("/").answered(404), 6), 5, "{algorithm}");
            assert_eq!(api.send(&get("/")).retry_after(), 3600, "{algorithm}");
        }
    }
}

#[test]
fn the_login_recipe_admits_its_limit_in_any_span() {
    let api = Api::new(include_str!("../../examples/policies/login.toml"));
    let guess = |_: &u32| {
        api.advance(10.0);
        tower_quota_tests::api::now(api.layer.limiter().check("login-account", "ann")).is_ok()
    };
    assert_eq!((0..89).filter(guess).count(), 5);
}
