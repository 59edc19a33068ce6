//! `export`, `top`, `import` and `backup`, beside a server that is running.

use std::time::Duration;

use serde_json::{Value, json};
use tower_quota::{Caller, Clock, Limiter, ManualClock, Policies, TimeZone};
use tower_quota_tests::api::one;
use tower_quota_tests::redis::Redis;

use crate::Folder;
use crate::running::Server;

async fn lists_usage(store: &str) {
    let server = Server::start(store, "limit = '2/month'; key = ['tenant', 'token']; meter = true; label = 'tenant'; plans.pro = '5/month'").await;
    for query in [
        "tenant=acme&plan=pro",
        "tenant=%3Dcmd()%3B%2B1",
        "tenant=a,%22b%22%0A%1B[2J",
        "tenant=%3Dcmd()%3B%2B1",
    ] {
        server.passes(query).await;
    }
    let csv = server.run("export p.toml p").await;
    let cut = |line: &str| {
        let (tenant, rest) = line.split_once(",#").unwrap();
        format!("{tenant} {}", rest.split(',').skip(1).take(3).collect::<Vec<_>>().join(" "))
    };
    assert!(
        csv.starts_with("tenant,token,limit,granted,used,period_start,") && !csv.contains("secret"),
        "{csv}"
    );
    assert_eq!(
        csv.lines().skip(1).map(cut).collect::<Vec<_>>(),
        ["'=cmd();'+1 2/month 0 2", r#""a,""b""\u{a}\u{1b}[2J" 2/month 0 2"#, "acme 5/month 0 5"]
    );
    let rows = server.json("export p.toml p --format json").await;
    assert_eq!(
        json!([rows[0]["caller"]["tenant"], rows[0]["refusals"], rows[0]["previous_used"]]),
        json!(["=cmd();+1", 2, 0])
    );

    let top = server.run("top p.toml p -n 1").await;
    let lines: Vec<_> = top.lines().map(|line| line.split(' ').next().unwrap()).collect();
    assert_eq!(
        lines,
        ["p", "", "Spends", "tenant=acme", "", "Refused", "tenant='=cmd();+1'"],
        "{top}"
    );
    assert!(server.run("status p.toml p acme secret").await.starts_with("0 left of 5 requests"));
    assert!(
        server
            .folder
            .run("status p.toml p new secret")
            .err
            .contains("give --plan pro, or --no-plan")
    );
    assert!(
        server
            .run("status p.toml p new secret --no-plan")
            .await
            .starts_with("2 left of 2 requests")
    );
}

async fn exports_days(store: &str) {
    let settings = "limit = '99/month'; key = 'manual'; meter = true; label = 'manual'; timezone = 'Asia/Tokyo'";
    let folder = Folder::new(&format!("{store}\n{}", one(settings).replace("'p'", "'days'")));
    let then = std::time::SystemTime::now() - Duration::from_secs(9 * 86_400);
    let clock = ManualClock::at(then);
    let policies = Policies::from_file(folder.0.path().join("p.toml")).unwrap();
    let limiter = Limiter::builder(policies).clock(clock.clone()).build();
    let (zone, mut days): (TimeZone, _) = ("Asia/Tokyo".parse().unwrap(), Vec::new());
    for cost in [1, 2, 4] {
        for caller in [Caller::from("=acme").cost(cost), Caller::from("b").and("2").cost(cost / 4)]
        {
            limiter.check("days", caller).await.unwrap();
        }
        days.push(zone.day(clock.now().utc));
        clock.advance(Duration::from_secs(86_400));
    }
    limiter.reset("days", "=acme").await.unwrap();
    limiter.flush().await.unwrap();

    let [first, second, third] = days[..] else { unreachable!() };
    for (options, out) in [
        (format!("--from {first} --to {second}"), "manual,used\n'=acme,3\n".to_owned()),
        (
            format!("--from {third} --to {third}"),
            "manual,manual-2,used\n'=acme,,4\nb,2,1\n".to_owned(),
        ),
        (
            format!("--to {second} --daily"),
            format!("manual,day,used\n'=acme,{first},1\n'=acme,{second},2\n"),
        ),
        ("--from 2999-01-01 --json".to_owned(), "[\n]\n".to_owned()),
    ] {
        let ran = folder.run(&format!("export p.toml days {options}"));
        assert_eq!((ran.code, ran.out, &*ran.err), (0, out, ""), "{options}");
    }
    let ran =
        folder.run(&format!("export p.toml days --from 2020-1-1 --to {first} --daily --json"));
    let expected = json!([{ "policy": "days", "caller": { "manual": "=acme" }, "day": first.to_string(), "used": 1 }]);
    assert_eq!((ran.code, serde_json::from_str::<Value>(&ran.out).unwrap()), (0, expected));
    assert!(
        ran.err.starts_with("warning: ") && ran.err.contains(&format!("first day, {first}")),
        "{}",
        ran.err
    );
    assert!(folder.run("export p.toml days --to 2020-01-01").err.contains("first day"));
    for (options, code, cause) in [
        ("--from 01/02/2026", 2, "year-month-day"),
        ("--to 2026-02-30", 2, "year-month-day"),
        ("--from 2026-02-02 --to 2026-02-01", 1, "is after the last"),
    ] {
        let ran = folder.run(&format!("export p.toml days {options}"));
        assert!(
            (ran.code, &*ran.out) == (code, "") && ran.err.contains(cause),
            "{options}: {}",
            ran.err
        );
    }
    if !store.contains("redis") {
        assert!(folder.run("import p.toml").err.contains("while the server is stopped"));
        drop(limiter);
    }
    let imported = folder.run("import p.toml");
    assert!(imported.out.contains("days: 0 units added"), "{}", imported.err);
}

#[tokio::test(flavor = "multi_thread")]
async fn usage_is_read_from_the_file() {
    lists_usage("store.file = 'quota.db'").await;
    exports_days("store.file = 'quota.db'").await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Redis; run scripts/test"]
async fn usage_is_read_from_redis() {
    let redis = Redis::start();
    let store = format!("store.redis = {{ url = '{}', timeout = '30s' }}", redis.url());
    lists_usage(&store).await;
    exports_days(&store).await;
}

#[tokio::test]
async fn a_backup_of_a_running_server_is_a_store_file() {
    let server =
        Server::start("store.file = 'quota.db'", "limit = '10/month'; key = 'tenant'").await;
    assert_eq!(server.passes("tenant=acme").await, 10);
    assert_eq!(server.run("backup p.toml copy.db").await, "The store file is copied to copy.db.\n");
    let file = std::fs::read_to_string(server.folder.0.path().join("p.toml")).unwrap();
    let folder = server.folder.with("restored.toml", file.replace("quota.db", "copy.db"));
    assert!(folder.run("status restored.toml p acme").out.starts_with("0 left of 10"));

    let ran = Folder::new(&one("limit = '1/s'")).run("backup p.toml copy.db");
    assert!(ran.code == 1 && ran.err.contains("no `store.file`"), "{}", ran.err);
}
