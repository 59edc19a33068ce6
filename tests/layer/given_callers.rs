//! A handler passes the request's `Identity` and address to `check` and `reset` as they are.

use std::time::Duration;

use axum::extract::Extension;
use axum::{Router, routing};
use tower_quota::{Allowance, Caller, ClientAddress, Fault, Identity, Limit, Refusal};
use tower_quota_tests::api::{Api, get, now, one, policy, send};
use tower_quota_tests::logs::Logs;

const IDENTITIES: &str =
    "identity = { tenant = 'extension', user = 'extension', plan = 'extension' }\n";

fn api(settings: &str) -> Api {
    Api::new(&format!(
        "{IDENTITIES}{}",
        one(&format!("limit = '2/min'; plans.pro = '4/min'; {settings}"))
    ))
}

fn admitted(api: &Api, caller: impl Into<Caller>) -> usize {
    let (limiter, caller) = (api.layer.limiter(), caller.into());
    (0..9).filter(|_| now(limiter.check("p", caller.clone())).is_ok()).count()
}

fn acme() -> Identity {
    Identity::new().with("tenant", "acme")
}

#[test]
fn an_identity_brings_its_plan_and_its_own_limit() {
    let own = acme().with("plan", "pro").with_limit("p", Limit::per_minute(7).unwrap());
    let blocked = acme().with_limit("p", Allowance::Blocked);
    for key in ["tenant", "manual"] {
        let found = [&acme(), &acme().with("plan", "pro"), &own, &blocked]
            .map(|identity| admitted(&api(&format!("key = '{key}'")), identity));
        assert_eq!(found, [2, 4, 7, 0], "{key}");
    }
    assert_eq!(admitted(&api("key = 'manual'"), Caller::from("inbox").terms_of(&own)), 7);
}

#[test]
fn an_identity_names_the_key_that_the_layer_charges() {
    let identity = Identity::new()
        .with("user", "ann")
        .with("tenant", "acme")
        .with_limit("p", Limit::per_hour(3).unwrap());
    for key in ["'tenant'", "['tenant', 'user']", "['ip', 'tenant']", "'ip'", "'global'"] {
        let (api, call) = (api(&format!("key = {key}")), get("/").with(identity.clone()));
        let caller = Caller::from(&identity).and(ClientAddress([192, 0, 2, 1].into()));
        assert_eq!(
            (api.admitted(&call, 1), admitted(&api, caller.clone()), api.admitted(&call, 1)),
            (1, 2, 0),
            "{key}"
        );
        now(api.layer.limiter().reset("p", caller)).unwrap();
        assert_eq!(api.admitted(&call, 9), 3, "{key}");
    }
}

#[test]
fn an_identity_that_lacks_a_part_goes_by_missing() {
    let anonymous = || Caller::from(Identity::new()).and(ClientAddress([192, 0, 2, 1].into()));
    let by_address = api("key = 'tenant'; missing = 'ip'");
    assert_eq!((by_address.admitted(&get("/"), 1), admitted(&by_address, anonymous())), (1, 1));
    assert_eq!(admitted(&api("key = 'tenant'; missing = 'skip'"), anonymous()), 9);

    let refusal = |key: &str, caller: Caller| {
        now(api(key).layer.limiter().check("p", caller)).unwrap_err().to_string()
    };
    assert!(
        refusal("key = 'tenant'", anonymous()).contains("no `Identity` extension has \"tenant\"")
    );
    assert!(
        refusal("key = 'manual'", acme().with("user", "ann").into())
            .contains("one value besides `plan`")
    );
    assert!(refusal("key = ['tenant', 'ip']", acme().into()).contains("an address for `ip`"));
}

#[test]
fn an_address_gives_no_new_quota_under_a_manual_key() {
    let api = Api::new(&one("limit = '2/lifetime'; key = 'manual'"));
    let from = |last| ClientAddress([192, 0, 2, last].into());
    assert_eq!([1, 2].map(|last| admitted(&api, Caller::from(acme()).and(from(last)))), [2, 0]);
    let refusal = now(api.layer.limiter().check("p", from(1))).unwrap_err();
    assert!(refusal.to_string().contains("leave the address out"), "{refusal}");
}

#[test]
fn a_check_refuses_a_caller_that_names_what_is_banned_everywhere() {
    let from = |last| Caller::from(ClientAddress([192, 0, 2, last].into()));
    let ann = |tenant| Identity::new().with("tenant", tenant).with("user", "ann");
    for (key, caller, is_banned) in [
        ("'tenant'", Caller::from("acme"), true),
        ("'tenant'", Caller::from("globex"), false),
        ("'user'", Caller::from("acme"), false),
        ("'user'", ann("acme").into(), true),
        ("'user'", ann("globex").into(), false),
        ("'user'", Caller::from(ann("globex")).and(from(1)), true),
        ("['global', 'user', 'tenant']", Caller::from("ann").and("acme"), true),
        ("'manual'", Caller::from("acme"), false),
        ("'manual'", acme().into(), true),
        ("'manual'", Caller::from("inbox").terms_of(&acme()), true),
        ("'manual'", Caller::from("inbox").plan("Trial"), true),
        ("'manual'", from(1), true),
        ("'manual'", from(200), false),
        ("'ip'", Caller::from("192.0.2.1"), true),
        ("'ip'", from(9), false),
        ("'user'", Caller::from(acme().with("user", "staff")).and(from(1)), false),
    ] {
        let exempt = "[[exempt]]\nips = '192.0.2.9'\n[[exempt]]\nwhen.user = 'staff'\n\
            [[exempt]]\nwhen.plan = { not = ['trial', 'pro'] }\n";
        let file = one(&format!("limit = '2/min'; key = {key}"));
        let api = Api::new(&format!("{IDENTITIES}{exempt}{file}"));
        let limiter = api.layer.limiter();
        for value in ["tenant=acme", "ip=192.0.2.0/25", "plan=trial"] {
            now(limiter.ban_everywhere(value, None)).unwrap();
        }
        let refusal = now(limiter.check("p", caller.clone())).err();
        let found = refusal.as_ref().map(|refusal| (refusal.reason(), refusal.policy()));
        assert_eq!(
            found,
            is_banned.then_some(("banned", "*")),
            "{key}: {:?}",
            limiter.label("p", &caller)
        );
    }
}

#[test]
fn a_worker_that_is_banned_everywhere_does_not_wait_for_quota() {
    let api = api("key = 'tenant'; block_for = '1h'");
    let limiter = api.layer.limiter();
    assert_eq!(admitted(&api, "acme"), 2);
    now(limiter.ban_everywhere("tenant=acme", None)).unwrap();
    assert_eq!(now(limiter.acquire("p", "acme", Duration::MAX)).unwrap_err().status(), 403);
}

#[tokio::test]
async fn a_handler_gets_the_address_that_a_trusted_proxy_names() {
    let manual = policy("codes", "limit = '1/hour'; key = 'manual'");
    let api = Api::new(&format!("client_ip.trusted_proxies = '10.0.0.0/8'\n{manual}"));
    let limiter = api.layer.limiter();
    let handler = async |address: ClientAddress,
                         Extension(limiter): Extension<tower_quota::Limiter>| {
        limiter.check("codes", address).await?;
        Ok::<_, Refusal>(address.to_string())
    };
    let bare = Router::new().route("/", routing::get(handler)).layer(Extension(limiter.clone()));
    let (app, proxied) = (bare.clone().layer(api.layer.clone()), |client| {
        get("/").from("10.0.0.1").header("x-forwarded-for", client)
    });
    assert_eq!(send(&app, &proxied("1.1.1.1, 198.51.100.7")).await.body, "198.51.100.7");
    assert_eq!(send(&app, &proxied("2.2.2.2, 198.51.100.7")).await.status, 429);
    assert_eq!(
        limiter.client_address(&proxied("198.51.100.8").request()).unwrap().to_string(),
        "198.51.100.8"
    );
    assert_eq!(limiter.client_address(&get("/").without_peer().request()), Err(Fault::NoAddress));

    let logs = Logs::capture();
    assert_eq!(send(&bare, &proxied("198.51.100.9")).await.status, 500);
    assert_eq!(logs.with("no `RateLimitLayer` is around its route").len(), 1);
}
