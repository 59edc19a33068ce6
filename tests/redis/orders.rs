//! Grants, overrides and bans. Most tests run in memory and in Redis.

use std::time::Duration;

use tower_quota::{Allowance, Caller, Identity, Limit, Limiter, ManualClock, OrderKind};
use tower_quota_tests::api::{Call, call, get, one, policies, policy};
use tower_quota_tests::redis::Redis;
use tower_quota_tests::server::eventually;

use crate::place::{App, Place, RATES, in_both_stores};
use crate::{Instance, simulated};

in_both_stores! {
    a_grant_gives_exactly_its_units_under_every_algorithm
    a_grant_ends_with_its_period_and_leaves_no_debt
    a_grant_ends_on_the_callers_billing_date
    a_new_grant_pays_for_none_of_what_was_spent_from_those_that_have_ended
    an_override_beats_every_other_limit_and_keeps_the_spending
    a_ban_stops_one_caller_on_any_plan_and_spends_nothing
    an_order_that_makes_no_sense_is_refused_with_its_cause
}

const HOUR: Option<Duration> = Some(Duration::from_secs(3600));
const ME: &str = "192.0.2.1";

fn limit(text: &str) -> Limit {
    text.parse().unwrap()
}

fn on(plan: &str) -> Call {
    get("/").with(Identity::new().with("plan", plan))
}

async fn used(app: &App) -> u64 {
    app.limiter.status("p", ME).await.unwrap().unwrap().used
}

async fn a_grant_gives_exactly_its_units_under_every_algorithm(place: &Place) {
    for algorithm in RATES {
        let app = place.app(&one(&format!("limit = '10/day'; algorithm = '{algorithm}'")));
        assert_eq!(app.admitted(&get("/"), 12).await, 10);
        for amount in [2, 3] {
            app.limiter.grant("p", ME, amount).await.unwrap();
        }
        assert_eq!(app.send(&get("/")).await.items("ratelimit", ["r", "t"])[0].1, 4, "{algorithm}");
        assert_eq!((app.admitted(&get("/"), 9).await, used(&app).await), (4, 15), "{algorithm}");
        assert_eq!(app.admitted(&get("/").from("192.0.2.2"), 12).await, 10);

        app.limiter.grant("p", ME, 1000).await.unwrap();
        assert!(app.limiter.revoke_grants("p", ME).await.unwrap());
        assert_eq!(
            (app.admitted(&get("/"), 1).await, app.limiter.orders().await.unwrap().len()),
            (0, 0)
        );
    }
}

async fn a_grant_ends_with_its_period_and_leaves_no_debt(place: &Place) {
    for (algorithm, next_day) in [("fixed-window", 10), ("token-bucket", 5), ("sliding-log", 10)] {
        let app = place.app(&one(&format!("limit = '10/day'; algorithm = '{algorithm}'")));
        app.limiter.grant("p", ME, 90).await.unwrap();
        app.advance(43_200).await;
        assert_eq!(app.admitted(&get("/"), 120).await, 100, "{algorithm}");
        app.advance(86_400).await;
        assert_eq!(app.limiter.orders().await.unwrap(), []);
        assert_eq!(app.remaining("p", ME).await, next_day, "{algorithm}");
        assert_eq!(app.admitted(&get("/"), 120).await, next_day as usize, "{algorithm}");
    }
}

async fn a_new_grant_pays_for_none_of_what_was_spent_from_those_that_have_ended(place: &Place) {
    let app = place.app(&one("limit = '10/day'"));
    for _ in 0..2 {
        app.limiter.grant("p", ME, 45).await.unwrap();
        app.advance(21_600).await;
    }
    assert_eq!(app.admitted(&get("/"), 120).await, 100);
    // The later grant ends with the bucket in debt, and then 2.5 units refill.
    app.advance(86_400).await;
    app.limiter.grant("p", ME, 20).await.unwrap();
    assert_eq!(app.admitted(&get("/"), 120).await, 22);
}

async fn a_grant_ends_on_the_callers_billing_date(place: &Place) {
    // Without `meter`, support does not know the billing date.
    for meter in [true, false] {
        let app = place.app(&format!(
            "identity.tenant = 'extension'\n{}",
            one(&format!("limit = '3/month'; key = 'tenant'; meter = {meter}"))
        ));
        let call = get("/").with(Identity::new().with("tenant", "acme").with_billing_day(15));
        app.advance(20 * 86_400).await;
        assert_eq!(app.admitted(&call, 1).await, 1);
        app.limiter.flush().await.unwrap();
        app.limiter.grant("p", "acme", 4).await.unwrap();
        app.advance(24 * 86_400).await;
        assert_eq!(app.admitted(&call, 9).await, 6, "on February 14");
        app.advance(86_400).await;
        assert_eq!(app.admitted(&call, 9).await, 3);
    }
}

async fn an_override_beats_every_other_limit_and_keeps_the_spending(place: &Place) {
    let file = "limit = '2/month'; plans = { pro = '3/month', top = 'unlimited', unpaid = 'blocked' }; overrides.'192.0.2.7' = '1/month'";
    let own = get("/").with(Identity::new().with_limit("p", limit("4/month")));
    for (call, peer, spent) in [
        (get("/"), ME, 2),
        (on("pro"), ME, 3),
        (own, ME, 4),
        (get("/"), "192.0.2.7", 1),
        (on("top"), ME, 0),
        (on("unpaid"), ME, 0),
    ] {
        let (app, call) = (place.app(&one(file)), call.from(peer));
        let served = async |times| {
            let mut served = 0;
            for _ in 0..times {
                served += usize::from(app.send(&call).await.status == 200);
            }
            served
        };
        let before = served(9).await;
        app.limiter.set_override("p", peer, limit("6/month"), HOUR).await.unwrap();
        assert_eq!(served(9).await, 6 - spent);
        app.limiter.set_override("p", peer, Allowance::Unlimited, HOUR).await.unwrap();
        assert_eq!(served(9).await, 9);
        app.advance(3600).await;
        assert_eq!(served(9).await, if before == 9 { 9 } else { 0 });
        app.limiter.set_override("p", peer, limit("7/month"), None).await.unwrap();
        assert_eq!(served(9).await, 1);
        assert_eq!(
            [
                app.limiter.lift_override("p", peer).await.unwrap(),
                app.limiter.lift_override("p", peer).await.unwrap()
            ],
            [true, false]
        );
    }
}

async fn a_ban_stops_one_caller_on_any_plan_and_spends_nothing(place: &Place) {
    let app = place.app(
        &(policy("other", "limit = '9/day'") + &one("limit = '9/day'; plans.top = 'unlimited'")),
    );
    app.limiter.ban("p", ME, HOUR).await.unwrap();
    for call in [get("/"), on("top")] {
        let reply = app.send(&call).await;
        assert_eq!(
            (reply.why(), reply.field("retry-after"), reply.json().get("retry_safe")),
            ("403 banned p".into(), String::new(), None)
        );
    }
    assert_eq!(
        app.send(&call("POST", "/").header("content-type", "application/grpc"))
            .await
            .field("grpc-status"),
        "7"
    );
    assert_eq!(app.limiter.check("p", ME).await.unwrap_err().reason(), "banned");
    assert_eq!((app.remaining("other", ME).await, app.remaining("p", ME).await), (9, 0));
    assert_eq!(app.send(&get("/").from("192.0.2.2")).await.status, 200);
    app.advance(3600).await;
    assert_eq!(app.send(&get("/")).await.status, 200);

    app.limiter.ban("p", ME, None).await.unwrap();
    app.limiter.reset("p", ME).await.unwrap();
    app.advance(400 * 86_400).await;
    let orders = app.limiter.orders().await.unwrap();
    assert_eq!((orders.len(), orders[0].kind, orders[0].until), (1, OrderKind::Ban, None));
    assert!(!orders[0].caller.to_string().contains(ME));
    assert!(app.limiter.unban("p", ME).await.unwrap());
    assert_eq!(app.send(&get("/")).await.status, 200);
}

async fn an_order_that_makes_no_sense_is_refused_with_its_cause(place: &Place) {
    let others = policy("slots", "limit = 2; algorithm = 'concurrency'")
        + &policy("trial", "limit = '1/s'; mode = 'shadow'");
    let limiter = place
        .app(&(one("limit = '9/month'; plans = { free = '1/day', top = 'unlimited' }") + &others))
        .limiter;
    for (result, cause) in [
        (limiter.set_override("p", ME, limit("20/hour"), None).await, "write 20/month or 20/day"),
        (limiter.set_override("slots", ME, limit("20/hour"), None).await, "write 20"),
        (limiter.grant("p", ME, 5).await, "needs the caller's plan"),
        (limiter.grant("p", Caller::from(ME).plan("top"), 5).await, "no limit to add to"),
        (limiter.grant("p", Caller::from(ME).plan("free"), 0).await, "from 1 to"),
        (limiter.grant("slots", ME, 5).await, "use an override"),
        (limiter.ban("trial", ME, None).await, "shadow"),
        (limiter.ban("p", ME, Some(Duration::ZERO)).await, "more than zero"),
        (limiter.ban("p", "nobody", None).await, "an address for `ip`"),
    ] {
        let error = result.unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
    assert_eq!(limiter.orders().await.unwrap(), []);
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn an_order_reaches_running_and_new_instances_and_outlasts_eviction_and_an_outage() {
    let mut server = Redis::with("maxmemory 3mb\nmaxmemory-policy volatile-lru", &[]);
    let file = one("limit = '1000/day'");
    let (support, running) = (Instance::on(&server, &file), Instance::on(&server, &file));
    assert_eq!(running.send(&get("/")).await.status, 200);
    support.0.limiter().ban("p", ME, None).await.unwrap();
    eventually("the ban", async || {
        running.send(&get("/").with(tower_quota::Cost::new("requests", 0))).await.status == 403
    })
    .await;

    (0..100).for_each(|key| server.run::<()>(&format!("SET {key} {} EX 999", "x".repeat(50_000))));
    assert!(server.info("evicted_keys") > 0);
    assert_eq!(
        Instance::on(&server, &file).send(&get("/")).await.status,
        403,
        "its very first request"
    );
    server.kill();
    assert_eq!(
        [
            running.send(&get("/")).await.status,
            running.send(&get("/").from("192.0.2.2")).await.status
        ],
        [403, 200]
    );
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn a_long_list_of_callers_is_read_whole() {
    let server = Redis::start();
    let instance = Instance::on(&server, &one("limit = '9/366d'; label = 'ip'"));
    let calls: Vec<_> =
        (0..1100).map(|n| get("/").from(&format!("10.0.{}.{}", n / 256, n % 256))).collect();
    futures_util::future::join_all(calls.iter().map(|call| instance.send(call))).await;
    instance.catch_up().await;
    assert_eq!(instance.0.limiter().all_usage("p").await.unwrap().len(), 1100);
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn ended_orders_are_dropped_by_later_ones_and_a_full_server_takes_a_ban() {
    let place = Place::redis();
    let (app, server) = (place.app(&one("limit = '9/day'")), place.redis.as_ref().unwrap());
    for n in 0..40 {
        app.limiter.ban("p", format!("192.0.2.{n}"), HOUR).await.unwrap();
        app.clock.advance(Duration::from_secs(400 * 86_400));
    }
    let list = &server.run::<Vec<String>>("KEYS *:list")[0];
    assert!(server.run::<u64>(&format!("ZCARD {list}")) < 20);
    server.run::<()>("CONFIG SET maxmemory 1");
    app.limiter.ban("p", ME, HOUR).await.unwrap();
    assert_eq!(app.send(&get("/")).await.status, 403);
    assert!(app.limiter.unban("p", ME).await.unwrap());
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn of_two_instances_that_know_of_an_ended_grant_only_one_writes_it_off() {
    let (server, clock) = (Redis::start(), ManualClock::new());
    let start = || {
        let builder = Limiter::builder(policies(&one("limit = '10/day'"))).clock(clock.clone());
        Instance(builder.store(simulated(&server, clock.clone())).build().into())
    };
    let first = start();
    first.0.limiter().grant("p", ME, 90).await.unwrap();
    let second = start();
    clock.advance(Duration::from_secs(43_200));
    assert_eq!(second.admitted(&get("/"), 120).await, 100);
    clock.advance(Duration::from_secs(86_400));
    assert_eq!([first.admitted(&get("/"), 9).await, second.admitted(&get("/"), 9).await], [5, 0]);
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn a_change_to_one_order_does_not_have_an_instance_read_the_others() {
    let (server, file) = (Redis::start(), one("limit = '999/s'; key = 'tenant'"));
    let support = Instance::on(&server, &file);
    for tenant in 0..1000 {
        support.0.limiter().ban("p", format!("tenant-{tenant}"), None).await.unwrap();
    }
    let running = Instance::on(&server, &file);
    let status = async |tenant| running.send(&get("/").tenant(tenant)).await.status;
    assert_eq!(status("tenant-999").await, 403);

    support.0.limiter().unban("p", "tenant-999").await.unwrap();
    eventually("the ban is lifted", async || status("tenant-999").await == 200).await;
    let sent = server.info("total_net_output_bytes");
    support.0.limiter().ban("p", "acme", None).await.unwrap();
    let has_ban = async || running.0.limiter().usage("p", "acme").await.unwrap().orders.len() == 1;
    eventually("the ban arrives", has_ban).await;
    assert_eq!((status("acme").await, status("tenant-0").await), (403, 403));
    let sent = server.info("total_net_output_bytes") - sent;
    assert!(sent < 30_000, "{sent} bytes");
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn a_reset_reaches_the_instances_that_decide_alone_because_redis_is_full() {
    let (server, file) = (Redis::start(), one("limit = '5/day'"));
    let running = Instance::on(&server, &file);
    assert_eq!(running.admitted(&get("/"), 6).await, 5);
    server.run::<()>("CONFIG SET maxmemory 1");
    Instance::on(&server, &file).0.limiter().reset("p", ME).await.unwrap();
    eventually("the caller is back", async || running.send(&get("/")).await.status == 200).await;
}
