//! Log lines, kept by thread so that tests running side by side each see their own.

use std::io::{self, Write};
use std::sync::{Mutex, Once};
use std::thread::{self, ThreadId};

use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

static LINES: Mutex<Vec<(ThreadId, String)>> = Mutex::new(Vec::new());
static LISTENERS: Mutex<Vec<ThreadId>> = Mutex::new(Vec::new());

pub struct Logs(ThreadId);

impl Logs {
    /// Starts keeping what this thread, file watchers, loaders of keys and the ledger's writers log.
    pub fn capture() -> Self {
        static INSTALL: Once = Once::new();
        INSTALL.call_once(|| {
            let lines = tracing_subscriber::fmt::layer()
                .with_ansi(false)
                .without_time()
                .with_writer(|| Sink);
            let ours = Targets::new().with_target("tower_quota", Level::DEBUG);
            tracing_subscriber::registry().with(lines.with_filter(ours)).init();
        });
        LISTENERS.lock().unwrap().push(thread::current().id());
        Self(thread::current().id())
    }

    /// This thread's lines that contain `text`.
    pub fn with(&self, text: &str) -> Vec<String> {
        let lines = LINES.lock().unwrap();
        lines
            .iter()
            .filter(|(thread, line)| *thread == self.0 && line.contains(text))
            .map(|(_, line)| line.clone())
            .collect()
    }

    /// Whether any thread has logged a line with all of `texts`.
    pub fn anywhere(&self, texts: &[&str]) -> bool {
        LINES.lock().unwrap().iter().any(|(_, line)| texts.iter().all(|text| line.contains(text)))
    }
}

struct Sink;

impl Write for Sink {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let thread = thread::current();
        if matches!(
            thread.name(),
            Some("tower-quota-watch" | "tower-quota-keys" | "tower-quota-usage")
        ) || LISTENERS.lock().unwrap().contains(&thread.id())
        {
            LINES.lock().unwrap().push((thread.id(), String::from_utf8_lossy(line).into_owned()));
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
