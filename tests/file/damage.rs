//! What the file holds, and files that cannot be used.

use std::fs;

use tower_quota_tests::api::{get, one};

use crate::Machine;

fn file() -> String {
    "identity.key = 'bearer'\n".to_owned() + &one("limit = '5/month'; key = ['key', 'ip']")
}

fn caller() -> tower_quota_tests::api::Call {
    get("/").from("203.0.113.77").header("authorization", "Bearer secret-123")
}

fn used() -> Machine {
    let mut machine = Machine::new();
    machine.start(&file()).admitted(&caller(), 3);
    machine
}

#[tokio::test]
async fn the_files_are_private_and_hold_no_raw_key() {
    let mut machine = Machine::new();
    let api = machine.start(&file());
    api.send(&caller());
    api.layer.limiter().flush().await.unwrap();
    for name in ["quota.db", "quota.db.lock", "quota.db-wal", "quota.db-shm"] {
        #[cfg(unix)]
        assert_eq!(
            std::os::unix::fs::MetadataExt::mode(&machine.path(name).metadata().unwrap()) & 0o777,
            0o600,
            "{name}"
        );
        let bytes = fs::read(machine.path(name)).unwrap();
        for raw in [&b"secret-123"[..], b"203.0.113.77", &[203, 0, 113, 77]] {
            assert!(!bytes.windows(raw.len()).any(|window| window == raw), "{name}");
        }
    }
}

#[test]
fn a_damaged_newer_or_foreign_file_is_an_error_and_stays_as_it_is() {
    let whole = fs::read(used().path("quota.db")).unwrap();
    let edited = |sql: &str| {
        let machine = used();
        rusqlite::Connection::open(machine.path("quota.db")).unwrap().execute_batch(sql).unwrap();
        fs::read(machine.path("quota.db")).unwrap()
    };
    let mut flipped = whole.clone();
    flipped[whole.windows(6).position(|window| window == b"p:fixe").unwrap() + 60] ^= 1;
    for (bytes, expected) in [
        (flipped, "it is damaged"),
        (whole[..whole.len() - 4096].to_vec(), "it is damaged"),
        ([&whole[..4096], &vec![0xaa; whole.len() - 4096]].concat(), "it is damaged"),
        // The header counts free pages that the file does not have.
        ([&whole[..39], &[9], &whole[40..]].concat(), "it is damaged"),
        (edited("UPDATE secret SET low = 1"), "it is damaged"),
        (edited("PRAGMA user_version = 2"), "format 2, from a newer tower-quota"),
        (edited("PRAGMA user_version = 0"), "not a tower-quota store"),
        (edited("PRAGMA application_id = 0"), "not a tower-quota store"),
        // This byte makes SQLite open a file for reading only, as root too.
        ([&whole[..18], &[3], &whole[19..]].concat(), "may not write to it"),
        (b"name,calls\nacme,5\n".to_vec(), "not a tower-quota store"),
        (b"\n".to_vec(), "not a tower-quota store"),
        (Vec::new(), "it is empty"),
    ] {
        let machine = Machine::new();
        fs::write(machine.path("quota.db"), &bytes).unwrap();
        let error = machine.load(&format!("store.file = 'quota.db'\n{}", file())).unwrap_err();
        assert!(error.contains("quota.db") && error.contains(expected), "{expected}: {error}");
        assert!(fs::read(machine.path("quota.db")).unwrap() == bytes, "{expected}");
    }
}

/// Files written by one release have to be read by every later one. This one has seen three
/// requests and a refusal.
#[test]
fn format_1_is_read() {
    let mut machine = Machine::new();
    fs::write(machine.path("quota.db"), include_bytes!("format-1.db")).unwrap();
    let api = machine.start(&every_kind());
    let left = ["bucket", "month", "window", "log", "login"].map(|policy| {
        tower_quota_tests::api::now(api.layer.limiter().status(policy, "192.0.2.1"))
            .unwrap()
            .unwrap()
    });
    assert_eq!(left.each_ref().map(|standing| standing.remaining), [7, 7, 7, 7, 0]);
    assert_eq!(left[4].retry_after.unwrap().as_secs(), 86_400);
}

fn every_kind() -> String {
    [
        ("bucket", "limit = '10/day'"),
        ("month", "limit = '10/month'"),
        ("window", "limit = '10/day'; algorithm = 'sliding-window'"),
        ("log", "limit = '10/day'; algorithm = 'sliding-log'"),
        ("login", "limit = '3/hour'; block_for = '1day'"),
    ]
    .map(|(name, settings)| tower_quota_tests::api::policy(name, settings))
    .concat()
}

#[test]
#[cfg(unix)]
fn a_link_to_a_file_that_is_not_there_yet_has_that_files_lock() {
    let mut machine = Machine::new();
    std::os::unix::fs::symlink("real.db", machine.path("quota.db")).unwrap();
    let _api = machine.start(&file());
    assert!(machine.path("real.db.lock").exists() && !machine.path("quota.db.lock").exists());
}

#[test]
fn a_creation_that_a_crash_cut_short_is_done_again() {
    let mut machine = Machine::new();
    let unfinished = rusqlite::Connection::open(machine.path("new.db")).unwrap();
    let spill = "PRAGMA cache_size = 1; BEGIN; CREATE TABLE t AS SELECT zeroblob(1000000)";
    unfinished.execute_batch(spill).unwrap();
    for suffix in ["", "-journal"] {
        let [from, to] = ["new", "quota"].map(|name| machine.path(&format!("{name}.db{suffix}")));
        assert!(fs::copy(from, to).unwrap() > 0);
    }
    assert_eq!(machine.start(&file()).status(&caller()), 200);
}

#[test]
fn a_metric_says_that_the_file_is_saved() {
    let recorder = metrics_exporter_prometheus::PrometheusBuilder::new().build_recorder();
    let mut machine = Machine::new();
    let api = machine.start(&file());
    // The save at a runtime's end is on this thread, where the recorder is.
    metrics::with_local_recorder(&recorder, || {
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        runtime.block_on(async { api.send(&caller()) });
    });
    assert!(recorder.handle().render().contains("tower_quota_file_saved 1\n"));
}
