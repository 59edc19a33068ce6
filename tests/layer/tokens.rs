//! Identities from the claims of verified tokens.

use std::time::{Duration, UNIX_EPOCH};

use axum::{Router, routing};
use serde_json::{Value, json};
use tower_quota::{
    Format, Jwt, Limit, Limiter, ManualClock, Policies, Policy, RateLimitLayer, Settings,
    SocketPermit, Source, TokenError,
};
use tower_quota_tests::api::{Api, Call, get, now, one, send};
use tower_quota_tests::issuer::{Issuer, SECRET, claims, encode, key_set};

const SECRET_ENV: &str = "jwt = { secret_env = 'KEY', issuer = 'us', audience = 'api' }";
const USER: &str = "identity.user = 'jwt:sub'";

fn checked(text: &str) -> Result<Settings, String> {
    let env = |name: &str| Some(if name == "KEY" { SECRET } else { "short" }.to_owned());
    Settings::check_text(text, Format::Toml, env).map_err(|error| error.to_string())
}

fn with_secret(rest: &str) -> Policies {
    checked(&format!("{SECRET_ENV}\n{rest}")).unwrap().build().unwrap()
}

fn by_user(settings: &str) -> Policies {
    with_secret(&format!("{USER}\n{}", one(&format!("limit = '1/hour'; key = 'user'; {settings}"))))
}

pub(crate) fn bearing(token: &str) -> Call {
    get("/").header("authorization", format!("Bearer {token}"))
}

fn signed(claims: &Value) -> String {
    Issuer::with_secret(SECRET.as_bytes()).token(claims)
}

/// The usual claims with one changed, or with `null` left out.
fn with(name: &str, value: Value) -> Value {
    let mut claims = claims("ann");
    claims[name] = value;
    claims.as_object_mut().unwrap().retain(|_, value| !value.is_null());
    claims
}

#[test]
fn a_user_has_one_quota_whatever_its_token_and_address() {
    let api = Api::with(by_user(""));
    assert_eq!(api.status(&bearing(&signed(&claims("ann")))), 200);
    assert_eq!(api.status(&bearing(&signed(&with("jti", json!("new")))).from("198.51.100.7")), 429);
    assert_eq!(api.status(&bearing(&signed(&claims("bob")))), 200);
}

#[test]
fn a_token_that_an_app_may_read_in_another_place_gives_no_new_quota() {
    let (api, token) = (Api::with(by_user("")), signed(&claims("ann")));
    assert_eq!(api.status(&bearing(&token)), 200);
    let lines = [
        format!("Token {token}"),
        token.clone(),
        format!("Bearer x {token}"),
        format!("Bearer {token} x"),
        "Basic YTpi".to_owned(),
    ];
    assert_eq!(
        lines.map(|line| api.status(&get("/").header("authorization", line))),
        [429, 429, 429, 400, 200]
    );
}

#[test]
fn a_token_that_fails_counts_against_the_address_unless_missing_says_otherwise() {
    let forged = |user| bearing(&Issuer::with_secret(b"a guess").token(&claims(user)));
    let api = Api::with(by_user(""));
    assert_eq!(
        [forged("ann"), forged("bob"), get("/")].map(|call| api.status(&call)),
        [200, 429, 429]
    );
    assert_eq!(api.status(&bearing(&signed(&claims("ann")))), 200, "the victim has lost nothing");

    assert_eq!(
        Api::with(by_user("missing = 'reject'")).send(&forged("ann")).why(),
        "400 identity-missing p"
    );
    assert_eq!(Api::with(by_user("missing = 'skip'")).admitted(&forged("ann"), 3), 3);
}

#[test]
fn each_fault_of_a_token_is_named() {
    let limiter = Limiter::new(by_user(""));
    let unsigned =
        format!("{}.{}.", encode(r#"{"alg":"none"}"#), encode(claims("ann").to_string()));
    for (token, error) in [
        (signed(&with("iss", json!("them"))), TokenError::Issuer),
        (signed(&with("iss", Value::Null)), TokenError::Issuer),
        (signed(&with("aud", json!(["web"]))), TokenError::Audience),
        (signed(&with("aud", Value::Null)), TokenError::Audience),
        (signed(&with("exp", Value::Null)), TokenError::NoExpiry),
        (signed(&with("exp", json!(1000))), TokenError::Expired),
        (signed(&with("exp", json!("never"))), TokenError::Malformed),
        (signed(&with("nbf", json!(4_000_000_000_u64))), TokenError::Early),
        (signed(&with("padding", json!("x".repeat(20_000)))), TokenError::Malformed),
        (Issuer::with_secret(b"a guess").token(&claims("ann")), TokenError::Signature),
        (Issuer::new("ES256", "a").token(&claims("ann")), TokenError::Algorithm),
        (unsigned, TokenError::Malformed),
        ("..".to_owned(), TokenError::Malformed),
        ("é".to_owned(), TokenError::Malformed),
    ] {
        assert_eq!(now(limiter.verify_token(&token)), Err(error), "{token:.200}");
    }
    assert_eq!(now(limiter.verify_token(&signed(&with("aud", json!(["web", "api"]))))), Ok(()));
}

#[test]
fn a_cached_token_expires_a_minute_after_its_time() {
    let clock = ManualClock::at(UNIX_EPOCH + Duration::from_secs(1_800_000_000));
    let limiter = Limiter::builder(by_user("")).clock(clock.clone()).build();
    let token = signed(&with("exp", json!(1_800_000_010)));
    let after = |seconds| {
        clock.advance(Duration::from_secs(seconds));
        now(limiter.verify_token(&token))
    };
    assert_eq!([0, 69, 2].map(after), [Ok(()), Ok(()), Err(TokenError::Expired)]);
}

#[test]
fn neither_a_respelt_signature_nor_a_second_token_hides_a_user() {
    let (api, token) = (Api::with(by_user("")), signed(&claims("ann")));
    assert_eq!(api.status(&bearing(&token)), 200);
    assert_eq!(api.status(&bearing(&format!("{token}="))), 429);
    let both = bearing(&token).header("authorization", "Bearer other");
    assert_eq!(api.send(&both).why(), "400 identity-ambiguous p");
}

#[test]
fn nested_claims_give_keys_plans_and_exemptions() {
    let api = Api::with(with_secret(&format!(
        "identity = {{ org = 'jwt:org.id', plan = 'jwt:https://example.com/app.plan', role = 'jwt:roles' }}\n\
         exempt = {{ when.role = 'staff' }}\n{}",
        one("limit = '1/hour'; key = 'org'; plans.pro = '3/hour'")
    )));
    let admitted = |claims: Value| api.admitted(&bearing(&signed(&claims)), 5);
    assert_eq!(admitted(with("org", json!({ "id": 7 }))), 1);
    assert_eq!(admitted(with("org", json!({ "id": "7" }))), 0);
    assert_eq!(admitted(with("https://example.com/app", json!({ "plan": "pro" }))), 3);
    assert_eq!(admitted(with("roles", json!(["user", "staff"]))), 5);
}

#[tokio::test]
async fn a_socket_pays_under_the_claims_of_its_request() {
    let policy = one("limit = '1/hour'; key = 'user'; paths = '/messages'");
    let layer = RateLimitLayer::new(with_secret(&format!("{USER}\n{policy}")));
    let handler = async |socket: SocketPermit| socket.check("p").await.is_ok().to_string();
    let app = Router::new().route("/", routing::get(handler)).layer(layer);
    for (user, is_admitted) in [("ann", "true"), ("ann", "false"), ("bob", "true")] {
        assert_eq!(send(&app, &bearing(&signed(&claims(user)))).await.body, is_admitted);
    }
}

#[test]
fn each_kind_of_key_verifies_only_by_its_own_algorithm() {
    let issuers = ["RS256", "ES256", "ES384", "EdDSA"].map(|name| Issuer::new(name, name));
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, key_set(&issuers.each_ref())).unwrap();
    let limiter = |jwt: Jwt| {
        let settings =
            Policies::builder().jwt(jwt.jwks_file(file.path()).issuer("us").audience("api"));
        let policy = Policy::new("p", Limit::per_hour(1).unwrap()).key(["user"]);
        Limiter::new(
            settings.identity("user", Source::Jwt("sub".into())).policy(policy).build().unwrap(),
        )
    };
    let verify = |limiter: &Limiter, issuer: &Issuer| {
        now(limiter.verify_token(&issuer.token(&claims("ann"))))
    };

    let (usual, pinned) = (limiter(Jwt::default()), limiter(Jwt::default().algorithm("PS256")));
    assert_eq!(issuers.each_ref().map(|issuer| verify(&usual, issuer)), [Ok(()); 4]);
    let mut by_public_key = Issuer::with_secret(issuers[0].jwk["n"].as_str().unwrap().as_bytes());
    by_public_key.header["kid"] = "RS256".into();
    assert_eq!(verify(&usual, &by_public_key), Err(TokenError::Algorithm));
    let other_padding = Issuer::new("PS256", "RS256");
    assert_eq!(verify(&usual, &other_padding), Err(TokenError::Algorithm));
    assert_eq!(verify(&pinned, &other_padding), Ok(()));
    assert_eq!(verify(&pinned, &issuers[0]), Err(TokenError::Algorithm));
}

#[test]
fn a_reload_applies_new_terms_to_tokens_that_were_cached() {
    let (limiter, token) = (Limiter::new(by_user("")), signed(&claims("ann")));
    assert_eq!(now(limiter.verify_token(&token)), Ok(()));
    let text = format!(
        "{}\n{USER}\n{}",
        SECRET_ENV.replace("'api'", "'web'"),
        one("limit = '1/hour'; key = 'user'")
    );
    limiter.reload(checked(&text).unwrap().build().unwrap()).unwrap();
    assert_eq!(now(limiter.verify_token(&token)), Err(TokenError::Audience));
}

#[test]
fn a_claim_can_have_a_lifetime_unless_an_address_stands_in_for_it() {
    let lifetime = |missing: &str| {
        let policy = one(&format!("limit = '9/lifetime'; key = 'user'; {missing}"));
        checked(&format!("store.file = 'q.db'\n{SECRET_ENV}\n{USER}\n{policy}"))
    };
    assert_eq!(lifetime("missing = 'reject'").err(), None);
    assert!(lifetime("").unwrap_err().contains("from each address"));
}

#[test]
fn unsafe_or_useless_settings_fail_the_load() {
    let table = |settings: &str| format!("{USER}\njwt = {{ {settings} }}");
    let key_set = |settings: &str| table(&format!("{settings}, issuer = 'us', audience = 'api'"));
    for (head, fix) in [
        (USER.to_owned(), "add [jwt]"),
        (SECRET_ENV.to_owned(), "no identity reads a claim"),
        (table("issuer = 'us'"), "exactly one of"),
        (table("secret_env = 'KEY', jwks_file = 'keys.json'"), "exactly one of"),
        (table("secret_env = 'OTHER'"), "under 32 bytes"),
        (table("secret_env = 'KEY', algorithm = 'RS256'"), "go with `secret_env`"),
        (table("secret_env = 'KEY', algorithm = 'none'"), "use one of: HS256"),
        (table("jwks_file = 'keys.json', issuer = 'us'"), "needs `issuer` and `audience`"),
        (key_set("jwks_url = 'http://login.example.com/keys'"), "need https://"),
        (key_set("jwks_url = 'keys.json'"), "write a URL"),
    ] {
        let error = checked(&format!("{head}\n{}", one("limit = '1/s'"))).unwrap_err();
        assert!(error.contains(fix), "{error}");
    }
    let absent =
        checked(&format!("{}\n{}", key_set("jwks_file = 'absent.json'"), one("limit = '1/s'")));
    assert!(absent.unwrap().build().unwrap_err().to_string().contains("absent.json"));
    assert!(!format!("{:?}", by_user("").settings()).contains("thirty-two"));
}

#[test]
fn a_claim_that_is_false_does_not_meet_the_condition_true() {
    let admitted = |rest: &str, admin: &Value| {
        let api = Api::with(with_secret(&format!("identity.admin = 'jwt:admin'\n{rest}")));
        api.admitted(&bearing(&signed(&with("admin", admin.clone()))), 3)
    };
    let exempt = format!("exempt.when.admin = true\n{}", one("limit = '1/hour'"));
    let limited = one("limit = '1/hour'; when.admin = false");
    // A user may be called "false".
    for (admin, expected) in
        [(json!(true), 3), (json!(false), 1), (Value::Null, 1), (json!("false"), 3)]
    {
        assert_eq!(
            [admitted(&exempt, &admin), admitted(&limited, &admin)],
            [expected; 2],
            "{admin}"
        );
    }
    assert_eq!(admitted(&one("limit = '1/hour'; when.admin = 'false'"), &json!(false)), 1);
}
