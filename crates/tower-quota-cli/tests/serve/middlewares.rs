//! The ASGI and Express middlewares, in their example apps.

use tower_quota_tests::server::eventually;

use crate::programs::{Program, free_address};
use crate::{Endpoint, Service, TOKEN, reply};

const POLICIES: &str = include_str!("../../../../examples/policies/serve.toml");

async fn locks_out_and_bills(language: &str) {
    let service = Service::with(POLICIES, |builder| builder.token(TOKEN)).await.unwrap();
    let app = Program::app(language, Some(*service), &[("TOWER_QUOTA_TOKEN", TOKEN)]);
    let used =
        async |policy| service.limiter.status(policy, "127.0.0.1").await.unwrap().unwrap().used;
    let hello = reply(app.get("/").header("x-name", "é".as_bytes())).await;
    assert!(hello.body == "hello" && hello.field("ratelimit").contains("r=99"), "{hello:?}");

    for (password, status) in [("a", 401), ("open sesame", 200), ("b", 401), ("c", 401)] {
        assert_eq!(reply(app.post("/login").body(password)).await.status, status);
    }
    for path in ["/login", "/LOGIN"] {
        let refusal = reply(app.post(path).body("open sesame")).await;
        assert_eq!((&*refusal.why(), refusal.retry_after()), ("429 ip-rate login", 3600));
        assert!(refusal.field("content-type").starts_with("application/problem+json"));
    }

    for total in [15, 30] {
        assert_eq!(reply(app.get("/complete")).await.body, "word ".repeat(15));
        eventually("the stream is billed", async || used("tokens").await == total).await;
    }
    let mut abandoned = app.get("/complete").send().await.unwrap();
    abandoned.chunk().await.unwrap();
    assert_eq!(used("one-at-a-time").await, 1);
    drop(abandoned);
    eventually("the slot is free", async || used("one-at-a-time").await == 0).await;
    assert!((31..=45).contains(&used("tokens").await));
}

async fn fails_closed_unless_told_otherwise(language: &str) {
    let down = Endpoint(free_address());
    let guarded = Service::with(POLICIES, |builder| builder.token(TOKEN)).await.unwrap();
    let open = &[("FAIL_OPEN", "1")][..];
    for (service, variables, status) in
        [(down, &[][..], 503), (down, open, 200), (*guarded, open, 503)]
    {
        assert_eq!(
            reply(Program::app(language, Some(service), variables).get("/")).await.status,
            status
        );
    }
}

#[tokio::test]
#[ignore = "needs Python; run scripts/test"]
async fn asgi_locks_out_a_guesser_and_bills_a_stream() {
    locks_out_and_bills("python").await;
}

#[tokio::test]
#[ignore = "needs Node; run scripts/test"]
async fn express_locks_out_a_guesser_and_bills_a_stream() {
    locks_out_and_bills("node").await;
}

#[tokio::test]
#[ignore = "needs Python and Node; run scripts/test"]
async fn both_fail_closed_unless_told_otherwise() {
    fails_closed_unless_told_otherwise("python").await;
    fails_closed_unless_told_otherwise("node").await;
}
