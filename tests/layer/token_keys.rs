//! Key sets that are fetched, rotate and fail, and floods of bad tokens.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use axum::{Router, routing};
use tower_quota::TokenError;
use tower_quota_tests::api::{Api, get, one};
use tower_quota_tests::issuer::{Issuer, claims, key_set};
use tower_quota_tests::logs::Logs;
use tower_quota_tests::server::{eventually, serve};

use crate::tokens::bearing;

#[derive(Default)]
struct Origin {
    keys: Mutex<String>,
    fetches: AtomicUsize,
}

fn policies(keys: &str, settings: &str) -> String {
    let policy = one(&format!("key = 'user'; missing = 'reject'; {settings}"));
    format!(
        "identity.user = 'jwt:sub'\njwt = {{ {keys}, issuer = 'us', audience = 'api' }}\n{policy}"
    )
}

/// An API whose keys are at a URL, and its file.
async fn fetching(issuer: &Issuer) -> (Api, Arc<Origin>, String) {
    let origin = Arc::new(Origin { keys: key_set(&[issuer]).into(), ..Origin::default() });
    let shared = Arc::clone(&origin);
    let keys = async move || {
        shared.fetches.fetch_add(1, SeqCst);
        shared.keys.lock().unwrap().clone()
    };
    let address = serve(Router::new().route("/keys", routing::get(keys))).await;
    let file = policies(&format!("jwks_url = 'http://{address}/keys'"), "limit = '1000/s'");
    (Api::new(&file), origin, file)
}

async fn is_known(api: &Api, issuer: &Issuer) -> bool {
    api.layer.limiter().admit(&bearing(&issuer.token(&claims("ann"))).0).await.is_ok()
}

#[tokio::test]
async fn a_request_waits_for_a_new_key_and_a_withdrawn_key_stops_counting() {
    let [old, new] = ["old", "new"].map(|id| Issuer::new("EdDSA", id));
    let (api, origin, file) = fetching(&old).await;
    assert!(is_known(&api, &old).await);

    *origin.keys.lock().unwrap() = key_set(&[&old, &new]);
    api.advance(10.0);
    assert!(is_known(&api, &new).await && is_known(&api, &old).await);
    api.reload(&file.replace("1000/s", "2000/s"));
    assert!(is_known(&api, &new).await);
    assert_eq!(origin.fetches.load(SeqCst), 2);

    *origin.keys.lock().unwrap() = key_set(&[&new]);
    api.advance(300.0);
    eventually("the old key is dropped", async || !is_known(&api, &old).await).await;
    assert!(is_known(&api, &new).await);
}

#[tokio::test]
async fn unknown_key_ids_cause_one_fetch_in_ten_seconds() {
    let issuer = Issuer::new("EdDSA", "real");
    let (api, origin, _) = fetching(&issuer).await;
    for round in 1..=3 {
        for id in 0..100 {
            assert!(!is_known(&api, &Issuer::new("EdDSA", &id.to_string())).await);
        }
        assert_eq!(origin.fetches.load(SeqCst), round);
        api.advance(10.0);
    }
}

#[tokio::test]
async fn the_old_keys_stay_while_new_ones_cannot_be_loaded() {
    let (issuer, logs) = (Issuer::new("ES256", "real"), Logs::capture());
    let (api, origin, _) = fetching(&issuer).await;
    assert!(is_known(&api, &issuer).await);
    *origin.keys.lock().unwrap() = "<html>".to_owned();
    api.advance(300.0);
    assert!(!is_known(&api, &Issuer::new("ES256", "other")).await);
    assert!(logs.anywhere(&["the old ones stay", "not a JSON Web Key Set"]));
    assert!(is_known(&api, &issuer).await);
}

#[tokio::test]
async fn a_changed_key_file_is_read_again() {
    let [old, new] = ["same", "same"].map(|id| Issuer::new("ES256", id));
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, key_set(&[&old])).unwrap();
    let api = Api::new(&policies(&format!("jwks_file = {:?}", file.path()), "limit = '9000/s'"));
    assert!(!is_known(&api, &new).await);
    std::fs::write(&file, key_set(&[&new])).unwrap();
    api.advance(10.0);
    let (limiter, token) = (api.layer.limiter(), new.token(&claims("ann")));
    eventually("the new key counts", async || limiter.verify_token(&token).await.is_ok()).await;
    assert_eq!(limiter.verify_token(&old.token(&claims("ann"))).await, Err(TokenError::Signature));
}

#[test]
fn an_address_has_a_hundred_bad_signatures_checked_in_a_second() {
    let [real, forger] = ["same", "same"].map(|id| Issuer::new("EdDSA", id));
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, key_set(&[&real])).unwrap();
    let api = Api::new(&policies(
        &format!("jwks_file = {:?}", file.path()),
        "limit = '9/s'; paths = '/'",
    ));
    let call = |issuer: &Issuer, user: &str| bearing(&issuer.token(&claims(user)));
    assert_eq!(api.status(&call(&real, "known")), 200);
    for user in 0..100 {
        assert_eq!(api.send(&call(&forger, &user.to_string())).why(), "400 identity-missing p");
    }

    let refusal = api.send(&call(&real, "new"));
    assert_eq!((&*refusal.why(), refusal.retry_after()), ("429 bad-tokens p", 1));
    let elsewhere =
        get("/free").header("authorization", format!("Bearer {}", forger.token(&claims("x"))));
    for call in [call(&real, "known"), call(&real, "other").from("198.51.100.7"), elsewhere] {
        assert_eq!(api.status(&call), 200);
    }
    api.advance(1.0);
    assert_eq!(api.status(&call(&real, "new")), 200);
}
