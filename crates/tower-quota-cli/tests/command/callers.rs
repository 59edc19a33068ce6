//! The commands for support, beside a server that is running.

use serde_json::json;
use tower_quota::{Caller, Limiter};
use tower_quota_tests::api::{get, one, policies};
use tower_quota_tests::redis::{Redis, free_port};
use tower_quota_tests::server::eventually;

use crate::Folder;
use crate::running::Server;

async fn handles_an_incident(store: &str) {
    let server = Server::start(store, "limit = '2/366d'; key = 'tenant'; block_for = '1h'").await;
    let answers = async |query: &str, status| {
        eventually(query, async || server.status(query).await == status).await
    };
    assert_eq!(server.passes("tenant=h2").await, 2);
    let out = server.run("why p.toml tenant=h2 ip=127.0.0.1").await;
    assert!(out.starts_with("p refuses tenant=#") && out.contains("0 left of 2"), "{out}");
    let (all, status) = (
        server.json("why p.toml tenant=h2 --json").await,
        server.json("status p.toml p h2 --json").await,
    );
    assert_eq!(
        (&all[0]["caller"], &all[0]["refused"], &all[0]["limit_from"]),
        (&status["caller"], &json!(true), &json!("policy"))
    );

    server.run("mode p.toml p off --for 1h --note outage").await;
    answers("tenant=h2", 200).await;
    let listed = server.run("list p.toml").await;
    assert!(
        listed.starts_with("p: everyone: a switch to off, until 20")
            && listed.contains("\"outage\""),
        "{listed}"
    );
    assert!(server.run("mode p.toml p --lift").await.ends_with("The mode is enforce.\n"));
    answers("tenant=h2", 429).await;

    server.run("override p.toml p tenant=h2 --limit 5/366d").await;
    eventually("the override arrives", async || server.limiter.orders().await.unwrap().len() == 1)
        .await;
    assert!(server.run("unblock p.toml p h2").await.starts_with("The block is lifted."));
    eventually("the block ends", async || {
        !server.limiter.usage("p", "h2").await.unwrap().is_refused
    })
    .await;
    answers("tenant=h2", 200).await;
    assert_eq!(server.passes("tenant=h2").await, 2);

    server.run("ban p.toml p tenant=h3").await;
    answers("tenant=h3", 403).await;
    let listed = server.run("list p.toml").await;
    let shown = listed.lines().last().unwrap().split(": ").nth(1).unwrap();
    assert!(server.run(&format!("unban p.toml p {shown}")).await.starts_with("The ban is lifted."));

    for value in ["ip=127.0.0.0/8", "ip=127.0.0.1"] {
        server.run(&format!("ban p.toml --everywhere {value} --for 1h")).await;
    }
    answers("tenant=h4", 403).await;
    assert!(
        server
            .run("unban p.toml --everywhere ip=127.0.0.1")
            .await
            .contains("Still in force: a ban everywhere of ip=127.0.0.0/8")
    );
    server.run("unban p.toml --everywhere ip=127.0.0.0/8").await;
    answers("tenant=h5", 200).await;
}

#[tokio::test]
async fn an_incident_is_handled_through_the_file() {
    handles_an_incident("store.file = 'quota.db'").await;
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn an_incident_is_handled_through_redis() {
    let redis = Redis::start();
    handles_an_incident(&format!("store.redis.url = '{}'", redis.url())).await;
}

#[tokio::test]
async fn a_listed_caller_can_be_pasted_into_a_shell() {
    let server = Server::start(
        "store.file = 'quota.db'",
        "limit = '2/day'; key = 'tenant'; label = 'tenant'",
    )
    .await;
    for tenant in ["Acme Inc", "o'neil \\ \"x\"", "$(exit 1); *", "a\nb\u{202e}", "{1..3}", "zoë"]
    {
        server.limiter.ban("p", tenant, None).await.unwrap();
        let listed = server.run("list p.toml").await;
        let shown = listed.strip_prefix("p: ").unwrap().split(": a ban").next().unwrap();
        let ran = std::process::Command::new("bash")
            .args([
                "-c",
                &format!("\"$0\" unban p.toml p {shown}"),
                env!("CARGO_BIN_EXE_tower-quota"),
            ])
            .current_dir(server.folder.0.path())
            .output()
            .unwrap();
        assert!(ran.stdout.starts_with(b"The ban is lifted."), "{shown}: {ran:?}");
    }
}

async fn supports_a_customer(store: &str) {
    let server = Server::start(store, "limit = '10/month'; key = 'tenant'").await;
    assert_eq!(server.passes("tenant=acme").await, 10);
    let out = server.run("grant p.toml p acme --amount 5").await;
    assert!(
        out.contains("5 left of 15 requests per calendar month")
            && out.contains("a grant of 5, until 20"),
        "{out}"
    );
    server.has(1, 5).await;
    assert_eq!(server.passes("tenant=acme").await, 5);
    let status = server.json("status p.toml p acme --json").await;
    assert_eq!(
        json!([status["used"], status["remaining"], status["limit"], status["granted"]]),
        json!([15, 0, "10/month", 5])
    );

    assert!(
        server.folder.run("override p.toml p acme --limit 20/day").err.contains("write 20/month")
    );
    assert!(
        server
            .run("override p.toml p acme --limit 20/month --for 1h")
            .await
            .contains("10 left of 25")
    );
    server.has(2, 10).await;
    assert_eq!(server.status("tenant=acme").await, 200);

    assert!(server.run("ban p.toml p acme --for 1h").await.contains("refused with 403"));
    server.has(3, 0).await;
    assert_eq!(
        [server.status("tenant=acme").await, server.status("tenant=globex").await],
        [403, 200]
    );
    let listed = server.json("list p.toml --json").await;
    assert_eq!(
        listed
            .as_array()
            .unwrap()
            .iter()
            .map(|order| order["kind"].as_str().unwrap())
            .collect::<Vec<_>>(),
        ["grant", "override", "ban"]
    );
    assert!(listed[2]["until"].is_string() && !listed.to_string().contains("acme"));

    assert!(server.run("unban p.toml p acme").await.contains("9 left of 25"));
    server.has(2, 9).await;
    assert_eq!(server.status("tenant=acme").await, 200);
    server.run("override p.toml p acme --lift").await;
    server.run("grant p.toml p acme --revoke").await;
    assert!(server.run("reset p.toml p acme").await.contains("10 left of 10"));
    server.has(0, 10).await;
    assert_eq!(
        (server.passes("tenant=acme").await, &*server.run("list p.toml").await),
        (10, "No grant, override or ban is in force.\n")
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_customer_is_supported_through_the_file() {
    supports_a_customer("store.file = 'quota.db'").await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Redis; run scripts/test"]
async fn a_customer_is_supported_through_redis() {
    let redis = Redis::start();
    let store = format!("store.redis = {{ url = '{}', timeout = '30s' }}", redis.url());
    supports_a_customer(&store).await;
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn status_takes_a_plan_and_an_anonymous_caller() {
    let server = Redis::start();
    let policy = one("limit = '2/day'; key = 'k'; algorithm = 'sliding-log'; plans.pro = '5/day'");
    let file = format!(
        "store.redis = {{ url = '{}', timeout = '30s' }}\nidentity = {{ k = 'bearer', plan = 'extension' }}\n{policy}",
        server.url()
    );
    let (folder, limiter) = (Folder::new(&file), Limiter::new(policies(&file)));
    for call in [
        get("/").header("authorization", "Bearer abc"),
        get("/").header("authorization", "Bearer abc"),
        get("/"),
    ] {
        limiter.admit(&call.0).await.unwrap();
    }
    assert!(
        folder
            .run("status p.toml p abc --no-plan")
            .out
            .starts_with("0 left of 2 requests per day. A request would be refused for 86")
    );
    assert!(folder.run("status p.toml p abc --plan pro").out.starts_with("3 left of 5"));
    assert!(
        folder
            .run("status p.toml p 192.0.2.1 --anonymous --no-plan")
            .out
            .starts_with("1 left of 2")
    );
    assert!(folder.run("reset p.toml p abc").out.contains("depends on the caller's plan"));
    assert_eq!(
        folder.run("status p.toml p abc --no-plan").out,
        "2 left of 2 requests per day. A request would be admitted.\n\
         The store has never seen this caller, or not lately. Check how it is spelt.\n"
    );
}

#[test]
fn without_a_store_in_reach_they_say_why_and_create_no_file() {
    let policy = one("limit = '1/s'; label = 'ip'");
    let down = format!("store.redis.url = 'redis://127.0.0.1:{}'\n{policy}", free_port());
    let folder = Folder::new(&policy)
        .with("local.toml", format!("{down}\nlocal = true"))
        .with("down.toml", down)
        .with("file.toml", format!("store.file = 'quota.db'\n{policy}"));
    for (line, cause) in [
        ("status p.toml p 192.0.2.1", "each server's memory"),
        ("status p.toml p 192.0.2.1", "--url"),
        ("status local.toml p 192.0.2.1", "--url"),
        ("reset down.toml p 192.0.2.1", "Redis is unavailable"),
        ("ban down.toml p 192.0.2.1", "Redis is unavailable"),
        ("export down.toml p", "Redis is unavailable"),
        ("list down.toml", "Redis is unavailable"),
        ("status down.toml q a", "the file has p"),
        ("status down.toml p", "one value for each part"),
        ("ban file.toml p 192.0.2.1", "quota.db"),
        ("top file.toml p", "quota.db"),
    ] {
        let ran = folder.run(line);
        assert!(ran.code == 1 && ran.err.contains(cause), "{line}: {}", ran.err);
    }
    assert_eq!(std::fs::read_dir(folder.0.path()).unwrap().count(), 4);
}

#[tokio::test]
async fn support_goes_by_a_limit_that_only_the_app_knows_and_says_whom_it_has_never_seen() {
    let server = Server::start("store.file = 'quota.db'", "limit = '5/min'; key = 'tenant'").await;
    let acme = || Caller::from("acme").limit("10/hour".parse::<tower_quota::Limit>().unwrap());
    server.limiter.check("p", acme().cost(10)).await.unwrap();
    let out = server.run("status p.toml p acme").await;
    assert!(out.starts_with("0 left of 10 requests per hour. A request would be refused"), "{out}");
    assert!(!out.contains("never seen"));
    assert!(server.run("status p.toml p amce").await.contains("never seen this caller"));
    assert_eq!(server.json("status p.toml p amce --json").await["seen"], false);

    server.run("reset p.toml p acme").await;
    server.has(0, 10).await;
    assert!(
        server
            .run("override p.toml p acme --limit 100/hour")
            .await
            .contains("of 100 requests per hour")
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn status_tells_of_a_spent_lifetime_of_offences_and_of_a_customers_own_year() {
    let plans = "plans = { trial = '1/lifetime', yearly = '9/year' }";
    let settings = format!("limit = '1/hour'; key = 'manual'; block_for = ['2h', '3day']; {plans}");
    let server = Server::start("store.file = 'quota.db'", &settings).await;
    for plan in ["", "", "trial"] {
        drop(server.limiter.check("p", Caller::from("acme").plan(plan)).await);
    }
    for (line, words) in [
        (
            "status p.toml p acme --no-plan",
            "Blocked 1 time lately, so its next block lasts at least 3 days.",
        ),
        (
            "why p.toml manual=acme plan=trial",
            "0 left of 1 request in all. A request would be refused until",
        ),
        ("grant p.toml p acme --plan trial --amount 5", "a grant of 5, until it is lifted"),
        (
            "grant p.toml p other --plan yearly --start-date 2020-07-15 --amount 5",
            "-07-15T00:00:00Z (given",
        ),
    ] {
        let out = server.run(line).await;
        assert!(out.contains(words), "{line}: {out}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn orders_under_count_bytes_take_bytes() {
    let server =
        Server::start("store.file = 'quota.db'", "limit = '1MB/day'; count_bytes = 'request'")
            .await;
    for (line, words) in [
        ("grant p.toml p 192.0.2.1 --amount 500B", "1,000,500 bytes left"),
        (
            "override p.toml p 192.0.2.2 --limit 10B/day",
            "10 bytes left of 10 bytes of uploads per day",
        ),
        ("status p.toml p 192.0.2.3 --limit 2GiB/day", "2 GiB left"),
        ("grant p.toml p 192.0.2.4 --amount 100MB", "a grant of 100 MB,"),
        ("list p.toml", "a grant of 100 MB,"),
        ("list p.toml", "an override to 10 bytes/day,"),
    ] {
        let out = server.run(line).await;
        assert!(out.contains(words), "{line}: {out}");
    }
}
