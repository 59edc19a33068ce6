//! Real servers on one file. Their clock is the real one.

use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use tower_quota::{FileStore, Limiter};
use tower_quota_tests::api::{now, one, policies};
use tower_quota_tests::process::{Deployment, Server};
use tower_quota_tests::redis::until;

const LIMIT: usize = 1_000_000;

fn deploy(file: &str, limit: usize) -> Deployment {
    let policy = one(&format!(
        "limit = '{limit}/366d'; algorithm = 'fixed-window'; unit = 'tokens'; cost = 1"
    ));
    Deployment::new(env!("CARGO_BIN_EXE_server"), &format!("store.file = '{file}'\n{policy}"))
}

/// Asks with a request that is refunded.
fn remaining(server: &Server) -> usize {
    let answer = server.get("/?tokens=0");
    answer.split_once(";r=").unwrap().1.split_once(';').unwrap().0.parse().unwrap()
}

#[test]
fn a_kill_loses_at_most_the_last_second_and_an_exit_nothing() {
    let (deployment, mut random) = (deploy("quota.db", LIMIT), fastrand::Rng::with_seed(13));
    let (mut certain, mut handled) = (0, 0);
    for _ in 0..12 {
        let server = deployment.try_start(if random.bool() { &[] } else { &["static"] }).unwrap();
        let saved = LIMIT - remaining(&server);
        assert!((certain..=handled).contains(&saved), "{saved} is not in {certain}..={handled}");
        let (end, mut times) =
            (Instant::now() + Duration::from_millis(random.u64(..1800)), Vec::new());
        while Instant::now() < end {
            assert_eq!(server.admitted("/", 1), 1);
            times.push(Instant::now());
            sleep(Duration::from_millis(2));
        }
        handled = saved + times.len();
        certain = if random.u8(..3) == 0 {
            server.stop();
            handled
        } else {
            let old = times.iter().filter(|time| time.elapsed() > Duration::from_secs(1)).count();
            drop(server);
            saved + old
        };
    }
}

#[test]
fn a_file_that_cannot_be_opened_or_is_in_use_stops_the_start() {
    assert!(
        deploy("absent/quota.db", 5)
            .try_start(&[])
            .unwrap_err()
            .contains("cannot open the store file")
    );
    assert!(deploy(".", 5).try_start(&[]).unwrap_err().contains("cannot open the store file"));

    let deployment = deploy("quota.db", 5);
    let old = deployment.start();
    assert_eq!(old.admitted("/", 2), 2);
    assert!(deployment.try_start(&[]).unwrap_err().contains("another server is using it"));
    assert_eq!(old.admitted("/", 1), 1);
    old.stop();
    assert_eq!(deployment.start().admitted("/", 9), 2);
}

#[test]
#[cfg(target_os = "linux")]
fn with_a_full_disk_limits_hold_and_saving_resumes() {
    let deployment = deploy("quota.db", 9);
    let server = deployment.start();
    // Room for the log's lines, but not for a page of the file.
    limit_files(&server, "4000");
    assert_eq!(server.admitted("/", 5), 5);
    until("the failure is logged", || server.log().contains("cannot be saved"));
    assert_eq!(server.admitted("/", 5), 4);
    sleep(Duration::from_millis(600));
    limit_files(&server, "unlimited");
    until("it is saved again", || server.log().contains("is saved again"));
    assert_eq!(server.log().matches("cannot be saved").count(), 1);
    drop(server);
    assert_eq!(deployment.start().admitted("/", 5), 0);
}

#[cfg(target_os = "linux")]
fn limit_files(server: &Server, bytes: &str) {
    let arguments = [format!("--pid={}", server.id()), format!("--fsize={bytes}:")];
    assert!(Command::new("prlimit").args(arguments).status().unwrap().success());
}

#[test]
#[cfg(target_os = "linux")]
fn usage_waits_through_a_full_disk_and_a_kill_among_new_callers_loses_only_the_last_second() {
    let file = "identity.tenant = 'query:tenant'\n".to_owned()
        + &one("limit = '5M/month'; key = 'tenant'; meter = true; label = 'tenant'");
    let deployment =
        Deployment::new(env!("CARGO_BIN_EXE_server"), &format!("store.file = 'quota.db'\n{file}"));
    let server = deployment.start();
    limit_files(&server, "4000");
    assert_eq!(server.admitted_over_one_connection("/?tenant=acme", 3000), 3000);
    until("the failure is logged", || server.log().contains("usage cannot be saved"));
    limit_files(&server, "unlimited");
    until("it is saved again", || server.log().contains("usage is saved again"));

    let (started, mut times) = (Instant::now(), Vec::new());
    while started.elapsed() < Duration::from_secs(3) {
        assert_eq!(server.admitted(&format!("/?tenant=new{:06}", times.len()), 1), 1);
        times.push(Instant::now());
    }
    let certain = times.iter().filter(|time| time.elapsed() > Duration::from_secs(1)).count();
    drop(server);
    let store = FileStore::visit(deployment.path("quota.db")).unwrap();
    let mut all =
        now(Limiter::builder(policies(&file)).store(store).build().all_usage("p")).unwrap();
    all.sort_by(|one, other| one.caller.cmp(&other.caller));
    let used = |index: usize| {
        all[index].standing.as_ref().map(|standing| standing.used + standing.previous)
    };
    assert_eq!((used(0), used(certain)), (Some(3000), Some(1)));
    assert_eq!(all[certain].caller.get("tenant"), Some(&*format!("new{:06}", certain - 1)));
}

#[test]
fn an_open_reader_makes_an_exit_lose_nothing() {
    let deployment = deploy("quota.db", 5);
    let server = deployment.start();
    let reader = rusqlite::Connection::open(deployment.path("quota.db")).unwrap();
    reader.execute_batch("BEGIN").unwrap();
    reader.query_one("SELECT count(*) FROM batches", [], |_| Ok(())).unwrap();
    assert_eq!(server.admitted("/", 3), 3);
    assert!(!server.stop().contains("ERROR"));
    assert_eq!(deployment.start().admitted("/", 9), 2);
}

#[test]
#[cfg(target_os = "linux")]
fn neither_a_server_nor_a_tool_opens_a_file_that_is_in_use_under_another_name() {
    let (first, second) = (deploy("quota.db", 5), deploy("link.db", 5));
    let server = first.start();
    assert_eq!(server.admitted("/", 3), 3);
    std::fs::hard_link(first.path("quota.db"), second.path("link.db")).unwrap();
    assert!(second.try_start(&[]).unwrap_err().contains("another server is using it"));
    let error = FileStore::visit(second.path("link.db")).unwrap_err().to_string();
    assert!(error.contains("under another name"), "{error}");
    server.stop();
    assert_eq!(second.start().admitted("/", 9), 2);
}

#[test]
#[cfg(target_os = "linux")]
fn a_ban_reaches_the_server_or_fails_whatever_has_happened_to_the_files() {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let ban = |deployment: &Deployment| {
        let store =
            FileStore::visit(deployment.path("quota.db")).map_err(|error| error.to_string())?;
        let tool = Limiter::builder(policies(&one("limit = '5/366d'"))).store(store).build();
        runtime.block_on(tool.ban("p", "127.0.0.1", None)).map_err(|error| error.to_string())
    };
    for case in ["log deleted", "copied over", "replaced"] {
        let deployment = deploy("quota.db", 5);
        let (server, [file, copy]) =
            (deployment.start(), ["quota.db", "copy.db"].map(|name| deployment.path(name)));
        FileStore::back_up(&file, &copy).unwrap();
        match case {
            "log deleted" => std::fs::remove_file(deployment.path("quota.db-wal")).unwrap(),
            "copied over" => std::fs::write(&file, std::fs::read(&copy).unwrap()).unwrap(),
            _ => std::fs::rename(&copy, &file).unwrap(),
        }
        until(case, || server.log().contains("the store file"));
        match ban(&deployment) {
            Ok(()) => until(case, || server.get("/?tokens=0").contains(" 403 ")),
            Err(error) => assert!(
                case != "log deleted" && error.contains("restart the server"),
                "{case}: {error}"
            ),
        }
    }
}
