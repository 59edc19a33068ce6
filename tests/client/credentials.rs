//! Credentials that speak for one subject share a pace, and no others do.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use futures_util::future::join_all;
use serde_json::{Value, json};
use tower_quota_client::{Budget, Pacer, Why};
use tower_quota_tests::api::{get, one};
use tower_quota_tests::logs::Logs;

use crate::network::{Network, outcome, pacer, response};

fn signed(key: &str, claims: &Value) -> String {
    let [header, claims] = [&json!({"alg": "ES256", "kid": key}), claims]
        .map(|part| URL_SAFE_NO_PAD.encode(part.to_string()));
    format!("Bearer {header}.{claims}.{:x}", fastrand::u128(..))
}

fn jwt(claims: &Value) -> String {
    signed("key", claims)
}

/// Whether a quota that the first credential has spent holds up the second.
async fn share(header: &'static str, credentials: [&[u8]; 2]) -> bool {
    let network = Network::to_script(|_, _| response(200, "ratelimit: \"p\";r=0;t=3000", ""));
    let pacer = pacer();
    for credential in credentials {
        network.send(&pacer, &get("/").header(header, credential)).await;
    }
    network.times().len() == 1
}

#[tokio::test(start_paused = true)]
async fn a_fresh_jwt_for_each_request_is_paced_like_one_token() {
    let (logs, network) = (Logs::capture(), Network::to_layer(&one("limit = '20/10s'")));
    let pacer = pacer();
    let token = |n| jwt(&json!({"iss": "secret-app", "iat": n, "exp": n + 60, "jti": n}));
    let send = async |n| network.send(&pacer, &get("/").header("authorization", token(n))).await;
    join_all((0..200).map(send)).await;
    assert_eq!((network.count(200), network.count(429)), (200, 0));
    assert!(!logs.with("waiting").is_empty());
    assert!(logs.with("secret").is_empty() && logs.with("eyJ").is_empty());
}

#[tokio::test(start_paused = true)]
async fn jwts_are_told_apart_by_whom_they_speak_for() {
    for (claims, name, is_shared) in [
        (json!({"sub": "a"}), "iat", true),
        (json!({"sub": "a"}), "scope", true),
        (json!({"sub": "a"}), "made_up", true),
        (json!({"sub": "a"}), "clientNonce", true),
        (json!({"iss": "a"}), "qsh", true),
        (json!({"access_key": "a"}), "query_hash", true),
        (json!({}), "exp", true),
        (json!({"iss": "a"}), "sub", false),
        (json!({"sub": "a"}), "iss", false),
        (json!({"sub": "a"}), "installation_id", false),
        (json!({"sub": "a"}), "tid", false),
        (json!({"sub": "a"}), "orgid", false),
        (json!({"sub": "a"}), "store_hash", false),
        (json!({"sub": "a"}), "https://acme.example/tenantId", false),
        (json!({"iss": "a"}), "made_up", false),
        (json!({"iss": "a"}), "account_sid", false),
        (json!({"iss": "a"}), "sid", true),
        (json!({"iss": "a"}), "user_session_id", true),
        (json!({"iss": "a"}), "session.user_id", false),
        (json!({"sub": "a"}), "session.user_id", false),
        (json!({"iss": "a"}), "session.id", true),
        (json!({}), "access_key", false),
    ] {
        let [a, b] = [1, 2].map(|value| {
            let mut claims = claims.clone();
            match name.strip_prefix("session.") {
                Some(inner) => claims["session"][inner] = value.into(),
                None => claims[name] = value.into(),
            }
            jwt(&claims)
        });
        assert_eq!(
            share("authorization", [&a, &b].map(|t| t.as_bytes())).await,
            is_shared,
            "{claims} {name}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn other_credentials_share_only_if_they_name_the_same_signer() {
    let aws = |key, day, signature| {
        format!(
            "AWS4-HMAC-SHA256 Credential={key}/{day}/us-east-1/s3/aws4_request, SignedHeaders=host;x-amz-date, Signature={signature}"
        )
    };
    let oauth = |token, nonce| {
        format!(
            r#"OAuth oauth_consumer_key="k", oauth_nonce="{nonce}", oauth_signature="{nonce}%3D", oauth_token="{token}""#
        )
    };
    let nested = |org| jwt(&json!({"sub": "a", "context": {"org": {"id": org}}}));
    let (subject, nobody) = (json!({"sub": "a"}), json!({"iat": 1}));
    for (a, b, is_shared) in [
        (aws("A", 1, 1), aws("A", 2, 2), true),
        (aws("A", 1, 1), aws("B", 1, 1), false),
        (oauth("t", 1), oauth("t", 2), true),
        (oauth("t", 1), oauth("u", 1), false),
        (signed("old", &subject), signed("new", &subject), true),
        (signed("one", &nobody), signed("two", &nobody), false),
        (nested(1), nested(2), false),
        ("Token id=1, secret=a".into(), "Token id=1, secret=b".into(), false),
        ("Bearer a.b.c".into(), "Bearer a.b.d".into(), false),
        ("Bearer e30.W10.a".into(), "Bearer e30.W10.b".into(), false),
        ("..".into(), "é. .=".into(), false),
    ] {
        assert_eq!(
            share("authorization", [a.as_bytes(), b.as_bytes()]).await,
            is_shared,
            "{a} {b}"
        );
    }
    let bare = [(); 2].map(|()| jwt(&subject).replace("Bearer ", ""));
    assert!(share("x-api-key", [bare[0].as_bytes(), bare[1].as_bytes()]).await);
    assert!(!share("x-auth-token", [b"\xff", b"\xfe"]).await);
}

#[tokio::test(start_paused = true)]
async fn one_subjects_tokens_share_a_budget() {
    let pacer = Pacer::builder().budget(Budget::new("1/hour".parse().unwrap()).fail_fast()).build();
    let network = Network::to_script(|_, _| response(200, "", ""));
    for (subject, why) in [("a", None), ("a", Some(Why::BudgetSpent)), ("b", None)] {
        let call = get("/").header("authorization", jwt(&json!({"sub": subject})));
        assert_eq!(outcome(network.send(&pacer, &call).await).1, why);
    }
}

#[tokio::test(start_paused = true)]
async fn opaque_tokens_that_keep_changing_draw_one_warning() {
    let (logs, network) = (Logs::capture(), Network::to_layer(&one("limit = '20/hour'")));
    let pacer = pacer();
    for n in 0..60 {
        network.send(&pacer, &get("/").header("authorization", format!("secret{n}"))).await;
        assert!(n >= 20 || logs.with("`Partition`").is_empty());
    }
    assert_eq!((logs.with("`Partition`").len(), logs.with("secret").len()), (1, 0));
}
