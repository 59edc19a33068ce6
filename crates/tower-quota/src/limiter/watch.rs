//! Reloading a policy file when it changes.

use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};
use std::{io, thread};

use notify::event::{AccessKind, AccessMode, ModifyKind};
use notify::{Event, EventKind, RecommendedWatcher, RecursiveMode, Watcher};

use super::Limiter;
use super::error::LimiterError;
use crate::config::ConfigError;
use crate::config::file::{process_env, read_text};
use crate::policies::Policies;

/// The first half of a file is often valid, so new text counts only once it has stood this long.
const SETTLE: Duration = Duration::from_millis(200);
/// Network file systems and links into other directories send no events.
const RECHECK: Duration = Duration::from_secs(2);
/// A write with no close after it, such as `truncate` makes, holds a reload up no longer than this.
const LONGEST_WRITE: Duration = Duration::from_secs(60);

/// Keeps a file watched. Dropping it stops that.
#[derive(Debug)]
#[must_use = "watching stops when this is dropped"]
pub struct Watch {
    _watcher: RecommendedWatcher,
    signals: Sender<Signal>,
    thread: Option<thread::JoinHandle<()>>,
}

#[derive(Debug)]
enum Signal {
    Changed,
    /// Whether the file is being written, where the system reports that.
    Writing(bool),
    Stop,
}

impl Limiter {
    /// Loads `path` now, and again whenever it changes, on a thread of its own.
    ///
    /// It follows writes, an editor's renames and a Kubernetes ConfigMap's swaps. It takes new text once the file has
    /// been unchanged for 200 ms and, on Linux, once its writer has closed it. Where the system reports no changes,
    /// it looks every two seconds.
    ///
    /// A file that later fails to load is logged, and the old policies stay.
    pub fn watch(&self, path: impl AsRef<Path>) -> Result<Watch, LimiterError> {
        let path = std::path::absolute(path).map_err(LimiterError::Watch)?;
        let seen = read_text(&path);
        self.apply(&path, &seen)?;

        let (signals, inbox) = mpsc::channel();
        let (sender, name) = (signals.clone(), path.file_name().map(PathBuf::from));
        let handler = move |event: notify::Result<Event>| {
            if let Some(signal) = event.ok().and_then(|event| signal(&event, name.as_deref())) {
                // This fails only once watching has stopped.
                let _ = sender.send(signal);
            }
        };
        let fail = |error| LimiterError::Watch(io::Error::other(error));
        let mut watcher = notify::recommended_watcher(handler).map_err(fail)?;
        // Editors and Kubernetes replace the file or a link to it, so its directory is watched.
        watcher.watch(path.parent().unwrap_or(&path), RecursiveMode::NonRecursive).map_err(fail)?;

        let limiter = self.clone();
        let thread = thread::Builder::new().name("tower-quota-watch".to_owned());
        let thread = thread
            .spawn(move || limiter.follow(&path, seen, &inbox))
            .map_err(LimiterError::Watch)?;
        Ok(Watch { _watcher: watcher, signals, thread: Some(thread) })
    }

    fn follow(&self, path: &Path, mut seen: Result<String, ConfigError>, inbox: &Receiver<Signal>) {
        let mut candidate = None;
        let mut writing_since: Option<Instant> = None;
        let mut next_look = Instant::now() + SETTLE;
        loop {
            match inbox.recv_timeout(next_look.saturating_duration_since(Instant::now())) {
                Ok(Signal::Stop) | Err(RecvTimeoutError::Disconnected) => return,
                Ok(Signal::Writing(writing)) => writing_since = writing.then(Instant::now),
                Ok(Signal::Changed) => {}
                Err(RecvTimeoutError::Timeout) => {
                    let text = read_text(path);
                    let writing =
                        writing_since.is_some_and(|since| since.elapsed() < LONGEST_WRITE);
                    if candidate.take().is_some_and(|candidate| candidate == text) && !writing {
                        match self.apply(path, &text) {
                            Ok(()) => {
                                let version = self.policies().settings().version();
                                tracing::info!(target: "tower_quota", file = ?path, version, "policies reloaded")
                            }
                            Err(error) => {
                                tracing::error!(target: "tower_quota", "the old policies stay: {error}")
                            }
                        }
                        seen = text;
                    } else if text != seen {
                        candidate = Some(text);
                    }
                    next_look = Instant::now() + if candidate.is_some() { SETTLE } else { RECHECK };
                    continue;
                }
            }
            next_look = next_look.min(Instant::now() + SETTLE);
        }
    }

    fn apply(&self, path: &Path, text: &Result<String, ConfigError>) -> Result<(), LimiterError> {
        let text = text.as_ref().map_err(Clone::clone);
        let loaded = text.and_then(|text| Policies::from_file_text(path, text, &process_env));
        self.reload(loaded.inspect_err(|_| self.0.shared.telemetry.reload_failed())?)
    }
}

fn signal(event: &Event, name: Option<&Path>) -> Option<Signal> {
    let ours = event.paths.iter().any(|path| path.file_name().map(Path::new) == name);
    match event.kind {
        // Only Linux reports the close that ends a write.
        EventKind::Modify(ModifyKind::Data(_)) if ours && cfg!(target_os = "linux") => {
            Some(Signal::Writing(true))
        }
        EventKind::Access(AccessKind::Close(AccessMode::Write))
        | EventKind::Modify(ModifyKind::Name(_))
            if ours =>
        {
            Some(Signal::Writing(false))
        }
        EventKind::Access(_) => None,
        _ => Some(Signal::Changed),
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        if let (Ok(()), Some(thread)) = (self.signals.send(Signal::Stop), self.thread.take()) {
            let _ = thread.join();
        }
    }
}
