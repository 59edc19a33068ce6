//! Each guide of the manual, followed from start to end. A module begins with its guide's Rust code, and
//! reads the policies and commands from the page.

mod accounts;
mod login;
mod on_call;
mod quotas;
#[cfg(unix)]
mod shutdown;
mod without_code;

use std::path::Path;
use std::process::Command;
use std::{env, fs};

use tempfile::TempDir;
use tower_quota::{Limiter, ManualClock, Policies};

/// A reader's working directory, with `policies.toml` in it.
struct Folder(TempDir);

impl Folder {
    fn new(policies: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("policies.toml"), policies).unwrap();
        Self(folder)
    }

    fn policies(&self) -> Policies {
        Policies::from_file(self.0.path().join("policies.toml")).unwrap()
    }

    /// What these lines print in a shell that has the command on its path. Each has to succeed.
    async fn shell(&self, lines: &str) -> String {
        let command = Path::new(env!("CARGO_BIN_EXE_tower-quota")).parent().unwrap();
        let mut shell = Command::new("sh");
        shell.args(["-ec", lines]).current_dir(&self.0).env("no_proxy", "*");
        shell.env("PATH", format!("{}:{}", command.display(), env::var("PATH").unwrap()));
        let ran = tokio::task::spawn_blocking(move || shell.output()).await.unwrap().unwrap();
        assert!(ran.status.success(), "{lines}: {}", String::from_utf8_lossy(&ran.stderr));
        String::from_utf8(ran.stdout).unwrap()
    }
}

/// A limiter whose time stands still, so that nothing refills during a test.
fn still(policies: &str) -> Limiter {
    Limiter::builder(policies.parse().unwrap()).clock(ManualClock::new()).build()
}

/// How many of these requests get past the limiter before its first 429.
async fn until_refused(app: &axum::Router, call: &tower_quota_tests::api::Call) -> usize {
    for sent in 0..10_000 {
        if tower_quota_tests::api::send(app, call).await.status == 429 {
            return sent;
        }
    }
    panic!("nothing was refused");
}
