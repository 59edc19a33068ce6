//! The command as a process: its options, logs, reloads and exit.

use serde_json::{Value, json};
use tower_quota_tests::api::one;
use tower_quota_tests::issuer::{Issuer, SECRET, claims};
use tower_quota_tests::server::eventually;

use crate::programs::{Program, free_address};
use crate::{Endpoint, TOKEN, reply, request};

#[test]
fn it_does_not_start_unsafely() {
    let file = one("limit = 1; algorithm = 'concurrency'");
    for (arguments, token, fix) in [
        ("--listen 0.0.0.0:0", None, "set TOWER_QUOTA_TOKEN"),
        ("", Some("password"), "TOWER_QUOTA_TOKEN: a token needs at least 32"),
        ("--admin 127.0.0.1:0", Some(TOKEN), "needs a token in TOWER_QUOTA_ADMIN_TOKEN"),
        ("--forward-auth", None, "the policy \"p\" has to know how a request ends"),
        ("--only p", None, "--forward-auth"),
        ("--permit-timeout 1s", None, "from 2 seconds"),
    ] {
        let variables = Vec::from_iter(token.map(|token| ("TOWER_QUOTA_TOKEN", token)));
        let error = Program::serve(&file, arguments, &variables).err().unwrap();
        assert!(error.contains(fix), "{error}");
    }
    assert!(
        Program::serve(&one("limit = 'fast'"), "", &[]).err().unwrap().contains("p.toml, line 3")
    );
}

#[tokio::test]
async fn it_follows_its_file_and_reports_in_logs_metrics_and_the_admin() {
    let admin = Endpoint(free_address());
    let arguments = format!("--log-format json --admin {}", admin.0);
    let service =
        Program::serve(&one("limit = '1/hour'"), &arguments, &[("TOWER_QUOTA_ADMIN_TOKEN", TOKEN)])
            .unwrap();
    assert_eq!(service.admit("/").await["admitted"], true);
    assert_eq!(service.admit("/").await["status"], 429);

    let lines: Vec<Value> =
        service.log().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(lines.iter().any(|line| line["reason"] == "ip-rate"), "{lines:?}");
    let metrics = reply(service.get("/metrics")).await.body;
    assert!(
        metrics.contains(r#"tower_quota_decisions_total{policy="p",outcome="admitted"} 1"#),
        "{metrics}"
    );
    assert_eq!(reply(admin.get("/api/refusals")).await.status, 401);
    assert!(reply(admin.get("/api/refusals").bearer_auth(TOKEN)).await.body.contains("192.0.2.1"));

    std::fs::write(service.path("p.toml"), one("limit = '9/hour'")).unwrap();
    eventually("the new limit applies", async || service.admit("/").await["admitted"] == true)
        .await;
}

#[tokio::test]
async fn sigterm_waits_for_open_permits_and_saves_what_they_cost() {
    let folder = tempfile::tempdir().unwrap();
    let policy = one("limit = '100/month'; unit = 'tokens'; cost = 10");
    let file = format!("store.file = {:?}\n{policy}", folder.path().join("quota.db"));
    let mut service = Program::serve(&file, "", &[]).unwrap();
    let open = service.admit("/").await;
    service.terminate();
    eventually("it drains", async || reply(service.get("/healthz")).await.status == 503).await;
    assert_eq!(service.admit("/").await["body"]["reason"], "limiter-unavailable");
    service
        .call(
            "settle",
            json!({ "permit": open["permit"], "status": 200, "cost": { "tokens": 42 } }),
        )
        .await;
    assert!(service.process.wait().unwrap().success(), "{}", service.log());

    let after = Program::serve(&file, "", &[]).unwrap().admit("/").await;
    assert!(after["headers"]["ratelimit"].as_str().unwrap().contains("r=48"), "{after}");
}

#[tokio::test]
async fn it_limits_by_a_verified_claim() {
    let file = format!(
        "jwt.secret_env = 'KEY'\nidentity.user = 'jwt:sub'\n{}",
        one("limit = '1/hour'; key = 'user'")
    );
    let (service, issuer) = (
        Program::serve(&file, "", &[("KEY", SECRET)]).unwrap(),
        Issuer::with_secret(SECRET.as_bytes()),
    );
    for (user, is_admitted) in [("ann", true), ("ann", false), ("bob", true)] {
        let headers = json!({ "authorization": format!("Bearer {}", issuer.token(&claims(user))) });
        assert_eq!(
            service.call("admit", request(json!({ "headers": headers }))).await["admitted"],
            is_admitted
        );
    }
}
