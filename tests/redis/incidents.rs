//! What the person on call asks and switches.

use std::time::Duration;

use tower::{Layer, ServiceBuilder, service_fn};
use tower_quota::{Caller, Identity, LimitSource, Limiter, Mode, OrderKind, RateLimitLayer};
use tower_quota_tests::api::{Call, get, handler, one, policies, policy, send};
use tower_quota_tests::redis::Redis;
use tower_quota_tests::server::eventually;

use crate::place::{App, Place, RATES, in_every_store};

in_every_store! {
    a_switch_changes_the_verdict_until_it_ends_or_is_lifted
    bans_blocked_plans_and_the_meter_go_on_under_a_switch
    a_switch_outlasts_a_reload_and_reaches_a_handlers_check
    a_ban_everywhere_stops_an_address_a_range_or_an_identity
    unblock_lifts_the_block_and_keeps_the_spending
    why_lists_each_policy_that_has_a_key_with_the_refusing_first
    whatever_is_shown_of_a_caller_leads_back_to_it
    a_listed_subnet_is_banned_whole_and_reports_agree_with_the_layer
}

const HOUR: Option<Duration> = Some(Duration::from_secs(3600));
const ME: &str = "192.0.2.1";
const TENANTS: &str = "identity.tenant = 'header:x-tenant'\n";

fn of(tenant: &str) -> Call {
    get("/").header("x-tenant", tenant)
}

async fn status(app: &App, call: &Call) -> u16 {
    app.send(call).await.status
}

async fn a_switch_changes_the_verdict_until_it_ends_or_is_lifted(place: &Place) {
    let app = place.app(&one("limit = '2/day'"));
    let (limiter, call) = (&app.limiter, get("/"));
    limiter.noted("ticket 41").set_mode("P", Mode::Off, HOUR).await.unwrap();
    assert_eq!(app.admitted(&call, 5).await, 5);
    assert!(!app.send(&call).await.headers.contains_key("ratelimit"));
    let order = limiter.orders().await.unwrap().remove(0);
    assert_eq!(
        (&*order.policy, order.kind, order.note.as_deref()),
        ("p", OrderKind::Mode(Mode::Off), Some("ticket 41"))
    );

    // What was served while it was off does not count.
    app.clock.advance(Duration::from_secs(3600));
    assert_eq!(
        (app.admitted(&call, 5).await, limiter.mode("p").await.unwrap()),
        (2, Mode::Enforce)
    );
    limiter.set_mode("p", Mode::Shadow, None).await.unwrap();
    assert_eq!(app.admitted(&call, 3).await, 3);
    assert!(limiter.lift_mode("p").await.unwrap() && !limiter.lift_mode("p").await.unwrap());
    assert_eq!(status(&app, &call).await, 429);
    assert!(limiter.lift_mode("q").await.is_err());

    for mode in ["off", "shadow"] {
        let app = place.app(&one(&format!("limit = '2/day'; mode = '{mode}'")));
        assert_eq!(app.admitted(&get("/").from("192.0.2.9"), 3).await, 3);
        app.limiter.set_mode("p", Mode::Enforce, None).await.unwrap();
        assert_eq!(app.admitted(&call, 3).await, 2, "{mode}");
    }
}

async fn bans_blocked_plans_and_the_meter_go_on_under_a_switch(place: &Place) {
    for (algorithm, mode) in
        RATES.into_iter().flat_map(|rate| [(rate, Mode::Off), (rate, Mode::Shadow)])
    {
        let settings = format!(
            "limit = '2/day'; algorithm = '{algorithm}'; key = 'tenant'; meter = true; plans.unpaid = 'blocked'; missing = 'reject'"
        );
        let app = place.app(&format!("{TENANTS}{}", one(&settings)));
        app.limiter.set_mode("p", mode, None).await.unwrap();
        app.limiter.ban("p", "evil", None).await.unwrap();
        assert_eq!(app.admitted(&of("acme"), 5).await, 5);
        assert_eq!(app.send(&of("evil")).await.why(), "403 banned p");
        assert_eq!(status(&app, &of("evil").header("x-tenant", "other")).await, 400);
        assert_eq!(
            app.send(&of("late").with(Identity::new().with("plan", "unpaid"))).await.why(),
            "403 blocked p"
        );
        assert_eq!(status(&app, &get("/")).await, 200);
        app.limiter.flush().await.unwrap();
        let usage = app.limiter.usage("p", "acme").await.unwrap();
        assert_eq!(
            (usage.standing.unwrap().used, usage.is_refused, usage.mode),
            (5, false, mode),
            "{algorithm}"
        );
    }
}

async fn a_switch_outlasts_a_reload_and_reaches_a_handlers_check(place: &Place) {
    let file = |key| {
        policy("login", "limit = '1/day'; key = 'manual'")
            + &one(&format!("limit = '1/day'; key = {key}"))
    };
    let app = place.app(&file("'ip'"));
    for name in ["login", "p"] {
        app.limiter.set_mode(name, Mode::Off, None).await.unwrap();
    }
    app.limiter.reload(policies(&file("['ip', 'method']"))).unwrap();
    for _ in 0..3 {
        assert!(app.limiter.check("login", "bob").await.is_ok());
    }
    assert_eq!(app.admitted(&get("/"), 3).await, 3);
    assert!(app.limiter.lift_mode("login").await.unwrap());
    assert!(
        app.limiter.check("login", "bob").await.is_ok()
            && app.limiter.check("login", "bob").await.is_err()
    );
}

async fn a_ban_everywhere_stops_an_address_a_range_or_an_identity(place: &Place) {
    let app = place.app(&format!(
        "{TENANTS}exempt = {{ paths = '/health' }}\n{}",
        one("limit = '99/day'; paths = '/other'")
    ));
    for (value, stopped, spared) in [
        ("ip=203.0.113.7", "203.0.113.7", "203.0.113.8"),
        ("ip=203.0.113.77/24", "203.0.113.255", "203.0.114.0"),
        ("ip=203.0.113.0/24", "::ffff:203.0.113.1", "203.0.112.255"),
        ("ip=203.0.113.0/24", "2002:cb00:7101::1", "2002:cb00:7201::1"),
        ("ip=2001:db8:1::5", "2001:db8:1::6", "2001:db8:2::5"),
        ("ip=2001:db8:1::5/128", "2001:db8:1::5", "2001:db8:1::6"),
        ("ip=::/0", "2001:db8::1", ME),
    ] {
        app.limiter.ban_everywhere(value, None).await.unwrap();
        assert_eq!(app.send(&get("/").from(stopped)).await.why(), "403 banned *", "{value}");
        assert_eq!(status(&app, &get("/").from(spared)).await, 200, "{value}");
        assert_eq!(status(&app, &get("/health").from(stopped)).await, 200);
        assert!(
            app.limiter.why(&[format!("ip={stopped}")]).await.unwrap()[0].is_refused,
            "{value}"
        );
        let listed = app.limiter.orders().await.unwrap()[0].caller.to_string();
        assert!(app.limiter.unban_everywhere(&listed).await.unwrap(), "{listed}");
        assert_eq!(status(&app, &get("/").from(stopped)).await, 200);
    }

    app.limiter.ban_everywhere("tenant=evil", HOUR).await.unwrap();
    assert_eq!(status(&app, &of("acme").header("x-tenant", "evil")).await, 403);
    assert_eq!(status(&app, &of("acme")).await, 200);
    assert!(!app.limiter.orders().await.unwrap()[0].caller.to_string().contains("evil"));
    assert_eq!(app.limiter.why(&["tenant=evil"]).await.unwrap()[0].policy, "*");
    app.clock.advance(Duration::from_secs(3600));
    assert_eq!(status(&app, &of("evil")).await, 200);

    for (value, cause) in [
        ("acme", "NAME=VALUE"),
        ("tenat=a", "tenant"),
        ("ip=1.2.3", "one address or range"),
        ("route=/", "neither"),
    ] {
        let error = app.limiter.ban_everywhere(value, None).await.unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
    let error =
        app.limiter.noted(&"x".repeat(501)).ban_everywhere("tenant=a", None).await.unwrap_err();
    assert!(error.to_string().contains("500 characters"));
}

async fn unblock_lifts_the_block_and_keeps_the_spending(place: &Place) {
    for algorithm in RATES {
        let app = place
            .app(&one(&format!("limit = '4/day'; algorithm = '{algorithm}'; block_for = '7d'")));
        assert!(!app.limiter.unblock("p", ME).await.unwrap());
        assert_eq!(app.admitted(&get("/"), 5).await, 4);
        app.limiter
            .set_override("p", ME, "6/day".parse::<tower_quota::Limit>().unwrap(), None)
            .await
            .unwrap();
        assert_eq!(status(&app, &get("/")).await, 429);
        assert!(app.limiter.unblock("p", ME).await.unwrap(), "{algorithm}");
        assert!(!app.limiter.unblock("p", ME).await.unwrap());
        assert_eq!(app.admitted(&get("/"), 5).await, 2, "{algorithm}");
    }
}

async fn why_lists_each_policy_that_has_a_key_with_the_refusing_first(place: &Place) {
    let app = place.app(
        &[
            TENANTS.to_owned(),
            policy("by-ip", "limit = '9/day'"),
            policy("all", "limit = '99/day'; key = 'global'"),
            policy("by-route", "limit = '9/day'; key = ['tenant', 'route']; paths = '/x'"),
            policy(
                "rate",
                "limit = '1/day'; key = 'tenant'; plans.pro = '2/day'; overrides.big = '9/day'",
            ),
        ]
        .concat(),
    );
    assert_eq!(app.admitted(&of("acme").with(Identity::new().with("plan", "pro")), 3).await, 2);
    let why = async |values: &[&str]| {
        let all = app.limiter.why(values).await.unwrap();
        all.into_iter()
            .map(|usage| (usage.policy, usage.is_refused, usage.limit_source))
            .collect::<Vec<_>>()
    };
    let usual = |name: &str| (name.to_owned(), false, LimitSource::Policy);
    let rate = |is_refused, source| ("rate".to_owned(), is_refused, source);
    assert_eq!(
        why(&["tenant=acme", "ip=192.0.2.1", "plan=pro"]).await,
        [rate(true, LimitSource::Plan), usual("by-ip"), usual("all")]
    );
    assert_eq!(why(&["tenant=big"]).await, [usual("all"), rate(false, LimitSource::File)]);
    app.limiter.set_override("rate", "acme", tower_quota::Allowance::Blocked, None).await.unwrap();
    assert_eq!(why(&["tenant=acme"]).await[0], rate(true, LimitSource::Override));

    // An address stands in for the tenant only where it has been seen to.
    assert_eq!(why(&["ip=192.0.2.1"]).await, [usual("by-ip"), usual("all")]);
    assert_eq!(app.admitted(&get("/"), 2).await, 1);
    assert_eq!(why(&["ip=192.0.2.1", "plan=free"]).await[0], rate(true, LimitSource::Policy));
    for values in [&["acme"][..], &["tenat=acme"], &["ip=nobody"], &["tenant=a", "tenant=b"]] {
        assert!(app.limiter.why(values).await.is_err(), "{values:?}");
    }
}

async fn whatever_is_shown_of_a_caller_leads_back_to_it(place: &Place) {
    let keys = ["key = 'tenant'", "key = ['tenant', 'ip']"];
    let lists = ["", "; label = 'tenant'", "; meter = true"];
    let long = "x".repeat(300);
    for settings in
        keys.into_iter().flat_map(|key| lists.map(|list| format!("limit = '9/day'; {key}{list}")))
    {
        let app = place.app(&format!("{TENANTS}{}", one(&settings)));
        for tenant in ["h2", "tenant=h2", "#3f9a0c51e2b7d846", &long] {
            assert_eq!(status(&app, &of(tenant)).await, 200);
            app.limiter.flush().await.unwrap();
            let caller = if settings.contains("'ip'") {
                Caller::from(tenant).and(ME)
            } else {
                tenant.into()
            };
            let label = app.limiter.usage("p", caller).await.unwrap().caller;
            let shown: Vec<_> =
                label.parts().map(|(name, text)| format!("{name}={text}")).collect();
            let found = app.limiter.find_caller("p", &shown).await.unwrap();
            assert_eq!(app.remaining("p", found.clone()).await, 8, "{settings}: {shown:?}");
            assert_eq!(app.limiter.why(&shown).await.unwrap().len(), 1);
            app.limiter.ban("p", found.clone(), None).await.unwrap();
            assert_eq!(
                (status(&app, &of(tenant)).await, status(&app, &of("other")).await != 403),
                (403, true)
            );
            assert_eq!(app.limiter.orders().await.unwrap()[0].caller, label);
            assert!(app.limiter.unban("p", found).await.unwrap());
            app.limiter.ban_everywhere(&shown[0], None).await.unwrap();
            assert_eq!(app.send(&of(tenant)).await.why(), "403 banned *", "{settings}: {shown:?}");
            assert!(app.limiter.unban_everywhere(&shown[0]).await.unwrap());
        }
        for values in [
            &["tenant=#0000000000000000", ME][..],
            &["tenant=a", "plan=b"],
            &["tenant=a", "tenant=b"],
        ] {
            assert!(app.limiter.find_caller("p", values).await.is_err(), "{values:?}");
        }
    }
}

async fn a_listed_subnet_is_banned_whole_and_reports_agree_with_the_layer(place: &Place) {
    let app = place.app(
        &[
            format!("{TENANTS}exempt = {{ ips = '203.0.113.5' }}\n"),
            one("limit = '9/day'; ipv4_prefix = 24; label = 'ip'"),
            policy("single", "limit = '9/day'"),
            policy(
                "idle",
                "limit = '1/day'; key = 'tenant'; mode = 'off'; plans.unpaid = 'blocked'",
            ),
            policy(
                "planned",
                "limit = '1/day'; key = 'tenant'; plans.pro = '5/day'; missing = 'skip'",
            ),
        ]
        .concat(),
    );
    let on = |plan| of("acme").from("203.0.113.9").with(Identity::new().with("plan", plan));
    assert_eq!(app.admitted(&on("pro"), 3).await, 3);
    assert!(app.limiter.why(&["tenant=acme"]).await.unwrap().iter().all(|usage| !usage.is_refused));
    assert_eq!(app.send(&on("unpaid")).await.why(), "403 blocked idle");
    app.limiter.ban_everywhere("plan=Trial", None).await.unwrap();
    assert_eq!(app.send(&on("tRIAL")).await.why(), "403 banned *");

    app.limiter.flush().await.unwrap();
    let shown = app.limiter.all_usage("p").await.unwrap()[0].caller.to_string();
    assert_eq!(shown, "ip=203.0.113.0/24");
    assert_eq!(app.remaining("p", app.limiter.find_caller("p", &[&shown]).await.unwrap()).await, 6);
    assert!(app.limiter.find_caller("single", &[&shown]).await.is_err());
    app.limiter.ban_everywhere(&shown, None).await.unwrap();
    assert_eq!(
        (status(&app, &on("pro")).await, status(&app, &get("/").from("203.0.113.5")).await),
        (403, 200)
    );
    assert_eq!(app.limiter.all_usage("p").await.unwrap()[0].orders[0].kind, OrderKind::Ban);
    assert_eq!(app.limiter.why(&["ip=203.0.113.5"]).await.unwrap(), []);

    let fingerprint = app.limiter.usage("single", ME).await.unwrap().caller.to_string();
    let error = app.limiter.ban_everywhere(&fingerprint, None).await.unwrap_err();
    assert!(error.to_string().contains("several lengths"), "{error}");
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn switches_reach_other_instances_and_a_new_ones_first_request() {
    let redis = Redis::start();
    let start = || {
        let file = one("limit = '2/day'; algorithm = 'fixed-window'; block_for = '7d'")
            + &policy("login", "limit = '1/day'; key = 'manual'");
        RateLimitLayer::new(policies(&format!(
            "store.redis = {{ url = '{}', timeout = '5s' }}\n{file}",
            redis.url()
        )))
    };
    let status = async |layer: &RateLimitLayer, from| {
        send(&layer.layer(service_fn(handler)), &get("/").from(from)).await.status
    };
    let (first, second) = (start(), start());
    let limiter: Limiter = first.limiter();
    assert_eq!(
        [status(&second, ME).await, status(&second, ME).await, status(&second, ME).await],
        [200, 200, 429]
    );
    limiter.check("login", "bob").await.unwrap();

    for name in ["p", "login"] {
        limiter.set_mode(name, Mode::Off, None).await.unwrap();
    }
    limiter.ban_everywhere("ip=203.0.113.0/24", None).await.unwrap();
    eventually("the ban arrives", async || status(&second, "203.0.113.5").await == 403).await;
    assert_eq!(status(&second, ME).await, 200);
    assert_eq!((status(&start(), ME).await, status(&start(), "203.0.113.6").await), (200, 403));
    assert!(start().limiter().check("login", "bob").await.is_ok());

    assert!(
        limiter.lift_mode("p").await.unwrap()
            && limiter.unban_everywhere("ip=203.0.113.0/24").await.unwrap()
    );
    eventually("the ban ends", async || status(&second, "203.0.113.7").await == 200).await;
    limiter.grant("p", ME, 1).await.unwrap();
    eventually("the grant arrives", async || {
        !second.limiter().usage("p", ME).await.unwrap().orders.is_empty()
    })
    .await;
    assert_eq!(status(&second, ME).await, 429);
    assert!(limiter.unblock("p", ME).await.unwrap());
    eventually("the block ends", async || status(&second, ME).await == 200).await;
}

#[tokio::test]
async fn a_reload_can_add_a_limit_before_authentication() {
    let usual = one("limit = '99/day'");
    let layer = RateLimitLayer::new(policies(&usual));
    let authenticate = tower::layer::layer_fn(|inner| {
        service_fn(move |request: http::Request<axum::body::Body>| {
            let inner = Clone::clone(&inner);
            async move {
                match request.headers().contains_key("x-tenant") {
                    true => tower::ServiceExt::oneshot(inner, request)
                        .await
                        .map(axum::response::IntoResponse::into_response),
                    false => Ok(axum::response::IntoResponse::into_response(
                        http::StatusCode::UNAUTHORIZED,
                    )),
                }
            }
        })
    });
    let app = ServiceBuilder::new()
        .layer(layer.before_auth())
        .layer(authenticate)
        .layer(layer.clone())
        .service_fn(handler);
    let statuses = async |call: Call| {
        [
            send(&app, &call).await.status,
            send(&app, &call).await.status,
            send(&app, &call).await.status,
        ]
    };
    assert_eq!(statuses(get("/")).await, [401; 3]);
    layer
        .limiter()
        .reload(policies(&(usual + &policy("attack", "limit = '2/day'; before_auth = true"))))
        .unwrap();
    assert_eq!(statuses(get("/")).await, [401, 401, 429]);
    assert_eq!(statuses(of("acme").from("192.0.2.2")).await, [200, 200, 429]);

    for settings in ["key = 'tenant'", "when.tenant = true", "key = 'manual'"] {
        let file = format!(
            "identity.tenant = 'extension'\n{}",
            one(&format!("limit = '1/s'; before_auth = true; {settings}"))
        );
        assert!(
            file.parse::<tower_quota::Policies>().unwrap_err().to_string().contains("before_auth"),
            "{settings}"
        );
    }
}
