//! Servers that differ from a plain Redis: a proxy, another implementation, and a user with few rights.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Child, Command};
use std::{env, fs, thread};

use tower_quota_tests::api::{get, one, policy};
use tower_quota_tests::redis::{Redis, cluster_with, free_port, until};
use tower_quota_tests::server::eventually;

use crate::{Instance, PATIENT};

const ME: &str = "192.0.2.1";

/// Two instances share counters, slots, orders and usage. Any failure of the store would be a 503.
async fn works_in_full(store: &str) {
    let file = one("limit = '6/month'; meter = true; label = 'ip'")
        + &policy(
            "log",
            "limit = '99/day'; algorithm = 'sliding-log'; count_statuses = 401; block_for = '1h'",
        )
        + &policy("slots", "limit = 9; algorithm = 'concurrency'; key = 'global'");
    let [a, b] = [(); 2]
        .map(|()| Instance::new(&format!("{store}; {PATIENT}; on_failure = 'closed'"), &file));
    let mut statuses = Vec::new();
    for instance in [&a, &b].repeat(4) {
        statuses.push(instance.send(&get("/")).await.status);
    }
    assert_eq!(statuses, [200, 200, 200, 200, 200, 200, 429, 429]);
    let (support, status) = (a.0.limiter(), async || b.send(&get("/")).await.status);
    for instance in [&a, &b] {
        instance.catch_up().await;
    }
    assert_eq!(support.all_usage("p").await.unwrap()[0].standing.as_ref().unwrap().used, 6);
    support.ban("p", ME, None).await.unwrap();
    eventually("the ban applies", async || status().await == 403).await;
    support.unban("p", ME).await.unwrap();
    support.reset("p", ME).await.unwrap();
    eventually("the caller is back", async || status().await == 200).await;
}

struct Twemproxy(Child);

impl Drop for Twemproxy {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

#[tokio::test]
#[ignore = "needs Redis and twemproxy; run scripts/test"]
async fn everything_works_behind_twemproxy() {
    let (server, port, folder) = (Redis::start(), free_port(), tempfile::tempdir().unwrap());
    let pool = format!(
        "pool:\n  listen: 127.0.0.1:{port}\n  redis: true\n  servers:\n   - 127.0.0.1:{}:1\n",
        server.port
    );
    fs::write(folder.path().join("pool.yml"), pool).unwrap();
    let _proxy = Command::new(env::var("NUTCRACKER").unwrap_or("nutcracker".into()))
        .arg("-c")
        .arg(folder.path().join("pool.yml"))
        .args(["-a", "127.0.0.1", "-s", &free_port().to_string()])
        // Debian's build stops unless the folder of its default log exists.
        .args(["-o", "/dev/null"])
        .spawn()
        .map(Twemproxy)
        .expect("no nutcracker; run scripts/test");
    until("it listens", || TcpStream::connect(("127.0.0.1", port)).is_ok());
    works_in_full(&format!("url = 'redis://127.0.0.1:{port}'")).await;
}

/// Runs before each script. As on Dragonfly, a score comes as a number, and a script's keys have to be in one slot.
const IMITATION: &str = "
    local tag = KEYS[1] and string.match(KEYS[1], '{.-}')
    for _, key in ipairs(KEYS) do
      if string.match(key, '{.-}') ~= tag then return { err = 'ERR CROSSSLOT Keys in request do not hash to the same slot' } end
    end
    local real = redis
    local function call(command, ...)
      local answer = real.call(command, ...)
      return command == 'ZSCORE' and answer and tonumber(answer) or answer
    end
    local redis = setmetatable({ call = call }, { __index = real })
";

fn read_command(from: &mut impl BufRead) -> Option<Vec<Vec<u8>>> {
    fn length(from: &mut impl BufRead) -> Option<usize> {
        from.lines().next()?.ok()?.get(1..)?.parse().ok()
    }
    let count = length(from)?;
    let read_part = |_| {
        let mut part = vec![0; length(from)? + 2];
        from.read_exact(&mut part).ok()?;
        part.truncate(part.len() - 2);
        Some(part)
    };
    (0..count).map(read_part).collect()
}

/// A port at which each script is run after [`IMITATION`]. No digest is then known, so every script comes whole.
fn imitate_another_server(real: u16) -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    thread::spawn(move || {
        for client in listener.incoming().flatten().take(100) {
            let Ok(mut server) = TcpStream::connect(("127.0.0.1", real)) else { return };
            let (mut answers, mut back) =
                (server.try_clone().unwrap(), client.try_clone().unwrap());
            thread::spawn(move || std::io::copy(&mut answers, &mut back));
            thread::spawn(move || {
                let mut client = BufReader::new(client);
                while let Some(mut parts) = read_command(&mut client) {
                    if parts[0] == b"EVAL" {
                        parts[1].splice(..0, IMITATION.bytes());
                    }
                    server.write_all(&redis::Cmd::new().arg(parts).get_packed_command()).ok()?;
                }
                Some(())
            });
        }
    });
    port
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn everything_works_where_scores_are_numbers_and_crossslot_is_a_plain_error() {
    let server = Redis::start();
    works_in_full(&format!("url = 'redis://127.0.0.1:{}'", imitate_another_server(server.port)))
        .await;
}

/// The manual's lines for a server's user and for a sentinel's.
fn documented_rights() -> [&'static str; 2] {
    let manual = include_str!("../../docs/redis.md");
    ["~quota:* ", "+sentinel"]
        .map(|start| manual.lines().find(|line| line.starts_with(start)).unwrap())
}

fn assert_nothing_was_denied(server: &Redis) {
    let denied: Vec<redis::Value> = server.run("ACL LOG");
    assert!(denied.is_empty(), "{denied:?}");
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn the_documented_rights_are_enough_through_a_sentinel_and_cannot_pause_the_server() {
    let [rights, sentinel_rights] = documented_rights();
    let server = Redis::with(&format!("user app on >secret {rights}"), &[]);
    let watch = format!(
        "user app on >secret {sentinel_rights}\nsentinel monitor main 127.0.0.1 {} 1",
        server.port
    );
    let sentinel = Redis::with(&watch, &["--sentinel"]);
    works_in_full(&format!(
        "sentinel = {{ urls = ['redis://app:secret@127.0.0.1:{}/2'], master = 'main' }}",
        sentinel.port
    ))
    .await;
    assert_nothing_was_denied(&server);
    assert_nothing_was_denied(&sentinel);
    for command in ["CLIENT PAUSE 1", "CLIENT KILL ID 1", "FLUSHALL", "SETEX other 1 a"] {
        assert!(!server.says(&format!("ACL DRYRUN app {command}"), "ok"), "{command}");
    }
    assert!(server.says("ACL DRYRUN app TIME", "ok"));
}

#[tokio::test]
#[ignore = "needs Redis; run scripts/test"]
async fn the_documented_rights_are_enough_in_a_cluster() {
    let nodes = cluster_with(0, || format!("user app on >secret {}", documented_rights()[0]));
    works_in_full(&format!("cluster = ['redis://app:secret@127.0.0.1:{}']", nodes[0].port)).await;
    for node in &nodes {
        assert_nothing_was_denied(node);
    }
}
