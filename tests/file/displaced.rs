//! A file that is deleted or replaced while its server runs.

use std::fs;
use std::path::{Path, PathBuf};

use tower_quota::Limiter;
use tower_quota_tests::api::one;

use crate::Machine;

fn file() -> String {
    one("limit = '99/month'; key = 'manual'; meter = true")
}

async fn spend(limiter: &Limiter, times: usize) {
    for _ in 0..times {
        limiter.check("p", "acme").await.unwrap();
    }
    limiter.flush().await.unwrap();
}

/// What a server that starts from a copy of `path` has: the quota spent, the units billed, and the orders.
async fn found_in(path: &Path) -> (u64, u64, usize) {
    let mut machine = Machine::new();
    fs::copy(path, machine.path("quota.db")).unwrap();
    let limiter = machine.start(&file()).layer.limiter();
    let standing = limiter.status("p", "acme").await.unwrap().unwrap();
    (99 - standing.remaining, standing.used, limiter.orders().await.unwrap().len())
}

fn saved_beside(machine: &Machine) -> PathBuf {
    let paths = fs::read_dir(machine.path("")).unwrap().map(|entry| entry.unwrap().path());
    let is_it = |path: &PathBuf| {
        path.to_str()
            .unwrap()
            .split_once(".replaced-")
            .is_some_and(|(_, time)| time.parse::<u64>().is_ok())
    };
    paths.into_iter().find(is_it).unwrap()
}

#[tokio::test]
async fn a_deleted_file_is_written_again_with_its_ledger_and_orders() {
    for with_its_folder in [false, true] {
        let mut machine = Machine::new();
        let server = machine.start(&file()).layer.limiter();
        server.ban("p", "other", None).await.unwrap();
        spend(&server, 3).await;
        match with_its_folder {
            true => fs::remove_dir_all(machine.path("")).unwrap(),
            false => fs::remove_file(machine.path("quota.db")).unwrap(),
        }
        spend(&server, 2).await;
        drop(server);
        assert_eq!(found_in(&machine.path("quota.db")).await, (5, 5, 1));
    }
}

#[tokio::test]
async fn a_replacement_is_left_alone_and_the_server_saves_beside_it() {
    for is_renamed in [true, false] {
        let (mut machine, mut other) = (Machine::new(), Machine::new());
        spend(&other.start(&file()).layer.limiter(), 40).await;
        let replacement = fs::read(other.path("quota.db")).unwrap();
        let server = machine.start(&file()).layer.limiter();
        server.ban("p", "other", None).await.unwrap();
        spend(&server, 3).await;
        match is_renamed {
            true => fs::rename(other.path("quota.db"), machine.path("quota.db")).unwrap(),
            false => fs::write(machine.path("quota.db"), &replacement).unwrap(),
        }
        spend(&server, 2).await;
        drop(server);

        assert!(fs::read(machine.path("quota.db")).unwrap() == replacement, "{is_renamed}");
        // A copy over the file itself has destroyed the earlier usage, which is kept nowhere else.
        let billed = if is_renamed { 5 } else { 2 };
        assert_eq!(found_in(&saved_beside(&machine)).await, (5, billed, 1));
        let next = machine.start(&file()).layer.limiter();
        assert_eq!(next.status("p", "acme").await.unwrap().unwrap().used, 40);
    }
}
