//! Copies of a file that is in use.

use std::fs;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use tower_quota::{FileStore, Limiter};
use tower_quota_tests::api::{now, one};

use crate::Machine;

fn file() -> String {
    one("limit = '1M/month'; key = 'manual'; meter = true")
}

async fn used(limiter: &Limiter, caller: &str) -> u64 {
    limiter.status("p", caller).await.unwrap().unwrap().used
}

#[tokio::test]
async fn each_backup_of_a_busy_server_is_private_and_starts_with_all_that_was_saved() {
    let (mut machine, is_over) = (Machine::new(), AtomicBool::new(false));
    let server = machine.start(&file()).layer.limiter();
    server.ban("p", "banned", None).await.unwrap();
    let busy = server.clone();
    let mut copies = Vec::new();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
            for caller in (0..1_000_000).take_while(|_| !is_over.load(Relaxed)) {
                now(busy.check("p", (caller % 5000).to_string())).unwrap();
                if caller % 500 == 0 {
                    runtime.block_on(busy.flush()).unwrap();
                }
            }
        });
        scope.spawn(|| {
            let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
            for _ in 0..5 {
                now(server.check("p", "acme")).unwrap();
                runtime.block_on(server.flush()).unwrap();
                let copy = Machine::new();
                copies.push((
                    FileStore::back_up(machine.path("quota.db"), copy.path("quota.db")),
                    copy,
                ));
            }
            is_over.store(true, Relaxed);
        });
    });
    for (spent, (result, mut copy)) in (1..).zip(copies) {
        result.unwrap();
        assert_eq!(fs::read_dir(copy.path("")).unwrap().count(), 1);
        #[cfg(unix)]
        assert_eq!(
            std::os::unix::fs::MetadataExt::mode(&copy.path("quota.db").metadata().unwrap())
                & 0o777,
            0o600
        );
        let restored = copy.start(&file()).layer.limiter();
        assert_eq!(used(&restored, "acme").await, spent);
        assert_eq!(restored.check("p", "banned").await.unwrap_err().reason(), "banned");
    }
}

#[test]
fn a_backup_that_fails_leaves_what_was_there() {
    let mut machine = Machine::new();
    now(machine.start(&file()).layer.limiter().check("p", "acme")).unwrap();
    let back_up = |to: &str| {
        FileStore::back_up(machine.path("quota.db"), machine.path(to))
            .map_err(|error| error.to_string())
    };
    back_up("copy.db").unwrap();
    back_up("copy.db").unwrap();
    let mut other = Machine::new();
    drop(other.start(&file()));
    fs::copy(other.path("quota.db"), machine.path("other.db")).unwrap();
    let contents = || {
        let mut names: Vec<_> =
            fs::read_dir(machine.path("")).unwrap().map(|entry| entry.unwrap().path()).collect();
        names.sort();
        names.into_iter().map(|name| (fs::read(&name).unwrap(), name)).collect::<Vec<_>>()
    };
    let before = contents();
    for (to, cause) in [
        ("quota.db", "the store file itself"),
        ("quota.db-wal", "the store file itself"),
        ("policies.toml", "no backup of this store"),
        ("other.db", "no backup of this store"),
        ("absent/copy.db", "cannot write the backup"),
    ] {
        assert!(back_up(to).unwrap_err().contains(cause), "{to}");
        assert!(contents() == before, "{to}");
    }

    let damage = "UPDATE batches SET checksum = 0";
    rusqlite::Connection::open(machine.path("quota.db")).unwrap().execute_batch(damage).unwrap();
    let before = contents();
    assert!(back_up("copy.db").unwrap_err().contains("it is damaged"));
    assert!(contents() == before);
}
