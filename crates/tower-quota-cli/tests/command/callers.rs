use tower_quota::Limiter;
use tower_quota_tests::api::{get, one, policies};
use tower_quota_tests::redis::{Redis, free_port};

use crate::Folder;

#[test]
#[ignore = "needs Redis; run scripts/test"]
fn status_and_reset_reach_the_caller_that_a_server_counts() {
    let server = Redis::start();
    let policy = one("limit = '2/day'; key = 'k'; algorithm = 'sliding-log'; plans.pro = '5/day'");
    let file = format!(
        "store.redis = {{ url = '{}', timeout = '30s' }}\nidentity = {{ k = 'bearer', plan = 'extension' }}\n{policy}",
        server.url()
    );
    let (folder, limiter) = (Folder::new(&file), Limiter::new(policies(&file)));
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
        for call in [
            get("/").header("authorization", "Bearer abc"),
            get("/").header("authorization", "Bearer abc"),
            get("/"),
        ] {
            limiter.admit(&call.0).await.unwrap();
        }
    });
    assert!(
        folder
            .run("status p.toml p abc")
            .out
            .starts_with("0 left of 2 requests per day. A request would be refused for 86")
    );
    assert!(folder.run("status p.toml p abc --plan pro").out.starts_with("3 left of 5"));
    assert!(folder.run("status p.toml p 192.0.2.1 --anonymous").out.starts_with("1 left of 2"));
    assert_eq!(folder.run("reset p.toml p abc").code, 0);
    assert_eq!(
        folder.run("status p.toml p abc").out,
        "2 left of 2 requests per day. A request would be admitted.\n"
    );
}

#[test]
fn without_a_reachable_redis_they_say_why() {
    let down =
        format!("store.redis.url = 'redis://127.0.0.1:{}'\n{}", free_port(), one("limit = '1/s'"));
    let folder = Folder::new(&one("limit = '1/s'")).with("down.toml", down);
    for (line, cause) in [
        ("status p.toml p 192.0.2.1", "each server's memory"),
        ("reset down.toml p 192.0.2.1", "Redis is unavailable"),
        ("status down.toml q a", "the file has p"),
        ("status down.toml p", "one value for each part"),
    ] {
        let ran = folder.run(line);
        assert!(ran.code == 1 && ran.err.contains(cause), "{line}: {}", ran.err);
    }
}
