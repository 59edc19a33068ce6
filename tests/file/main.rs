//! The store file.

mod backups;
mod damage;
#[cfg(unix)]
mod displaced;
mod processes;
mod restarts;
mod telemetry;
mod visits;

use std::path::PathBuf;

use tempfile::TempDir;
use tower_quota::{Limiter, ManualClock, MemoryStore, Policies};
use tower_quota_tests::api::Api;

mod conformance {
    thread_local! {
        /// Each test has a thread, so this lasts as long as the test does.
        static FOLDER: tempfile::TempDir = tempfile::tempdir().unwrap();
    }

    tower_quota_core::conformance_tests!(|clock| {
        tower_quota::FileStore::open(
            FOLDER.with(|folder| folder.path().join(format!("{}.db", fastrand::u64(..)))),
        )
        .unwrap()
        .with_clock(std::sync::Arc::new(clock))
    });
}

/// A folder in which limiters are started one after another.
struct Machine {
    folder: TempDir,
    clock: ManualClock,
}

impl Machine {
    fn new() -> Self {
        Self { folder: tempfile::tempdir().unwrap(), clock: ManualClock::new() }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn load(&self, file: &str) -> Result<Policies, String> {
        std::fs::write(self.path("policies.toml"), file).unwrap();
        Policies::from_file(self.path("policies.toml")).map_err(|error| error.to_string())
    }

    /// Each start has a monotonic clock of its own, as a new process has.
    fn start(&mut self, file: &str) -> Api {
        let utc = tower_quota::Clock::now(&self.clock).utc;
        self.clock = ManualClock::at(std::time::UNIX_EPOCH + utc.into());
        let policies = self.load(&format!("store.file = 'quota.db'\n{file}")).unwrap();
        let layer = Limiter::builder(policies).clock(self.clock.clone()).build().into();
        Api { clock: self.clock.clone(), store: MemoryStore::new(), layer }
    }
}

#[test]
fn checking_policies_opens_and_creates_no_store_file() {
    let folder = tempfile::tempdir().unwrap();
    let (store, file) = (folder.path().join("quota.db"), folder.path().join("policies.toml"));
    let text = format!("store.file = {store:?}\n[[policy]]\nname = 'p'\nlimit = '5/month'");
    std::fs::write(&file, &text).unwrap();
    let settings =
        tower_quota::Settings::check_text(&text, tower_quota::Format::Toml, |_| None).unwrap();
    assert_eq!(tower_quota::Settings::check_file(&file, |_| None).unwrap(), settings);
    assert!(settings.clone().check().is_ok() && settings.visit().is_err() && !store.exists());

    let _serving = Policies::from_file(&file).unwrap();
    assert!(store.exists());
}
