//! What goes into the log and the metrics: each change in whether Redis is in use, and each loss.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use redis::{ErrorKind, RedisError};

use crate::config::RedisConfig;
use crate::lock;
use crate::telemetry::Instruments;

/// Why Redis cannot be used.
#[derive(Clone, Debug)]
pub(crate) enum Failure {
    /// Waiting will not fix this one, so it is told apart.
    Credentials,
    Other(String),
}

/// Why spending is missing from Redis. A loss is counted in records, each of which can hold many requests.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Loss {
    BacklogFull,
    Unconfirmed,
    Exit,
    Dropped,
}

impl Loss {
    const ALL: [Self; 4] = [Self::BacklogFull, Self::Unconfirmed, Self::Exit, Self::Dropped];

    /// Its label, and what the log says of it.
    fn words(self) -> (&'static str, &'static str) {
        match self {
            Self::BacklogFull => (
                "backlog-full",
                "the backlog for Redis is full, so some spending will never reach it",
            ),
            Self::Unconfirmed => (
                "unconfirmed",
                "Redis cannot confirm some changes, so they are not sent again and may be lost",
            ),
            Self::Exit => (
                "exit",
                "the last changes could not be sent to Redis during shutdown, so they are lost when the process exits",
            ),
            Self::Dropped => (
                "dropped-by-redis",
                "Redis has dropped a key before it expired, so quotas that no instance remembers may have started afresh; if it evicts keys, set \
                 `maxmemory-policy noeviction`, and if it has restarted, turn on persistence",
            ),
        }
    }
}

/// Something that keeps happening is logged this often.
const REPEAT: Duration = Duration::from_secs(10);

/// When something was last logged, and how often it has happened since.
#[derive(Debug, Default)]
struct Repeated(Mutex<(Option<Instant>, usize)>);

impl Repeated {
    /// Returns the count to log, if it is time to.
    fn add(&self, count: usize) -> Option<usize> {
        let (logged, unlogged) = &mut *lock(&self.0);
        *unlogged += count;
        (*unlogged > 0 && logged.is_none_or(|time| time.elapsed() >= REPEAT)).then(|| {
            *logged = Some(Instant::now());
            std::mem::take(unlogged)
        })
    }
}

impl Failure {
    pub(crate) fn timeout() -> Self {
        Self::Other("no answer within the timeout".to_owned())
    }
}

impl From<RedisError> for Failure {
    fn from(error: RedisError) -> Self {
        let text = error.to_string();
        // Inside a script, a refusal by the ACL has no code of its own.
        let forbidden = matches!(error.code(), Some("NOAUTH" | "WRONGPASS" | "NOPERM"))
            || text.contains("ACL")
            || text.contains("The user executing");
        if forbidden || error.kind() == ErrorKind::AuthenticationFailed {
            Self::Credentials
        } else {
            Self::Other(text)
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum State {
    #[default]
    Starting,
    Up,
    Down,
    Forbidden,
}

#[derive(Debug, Default)]
pub(crate) struct Health {
    state: Mutex<State>,
    losses: [Repeated; Loss::ALL.len()],
    full: Repeated,
    evicts: std::sync::OnceLock<()>,
    pub(crate) instruments: Instruments,
}

impl Health {
    /// Makes every series exist. It is repeated, since the app may install its recorder later.
    pub(crate) fn declare_metrics(&self) {
        self.instruments.declare(Loss::ALL.map(|loss| loss.words().0));
        // A store that has yet to connect has had no failure, and must not fire an alert.
        let state = lock(&self.state);
        self.instruments.set_up(matches!(*state, State::Starting | State::Up));
    }

    pub(crate) fn lost(&self, loss: Loss, count: usize) {
        let (cause, message) = loss.words();
        if count > 0 {
            self.instruments.lost(cause, count);
        }
        if let Some(count) = self.losses[loss as usize].add(count) {
            tracing::error!(target: "tower_quota", cause, count, "{message}");
        }
    }

    /// Reports the size of the backlog, and the losses that have not been logged yet.
    pub(crate) fn backlog(&self, records: usize) {
        self.declare_metrics();
        self.instruments.set_backlog(records);
        Loss::ALL.into_iter().for_each(|loss| self.lost(loss, 0));
    }

    pub(crate) fn warn_out_of_memory(&self) {
        if self.full.add(1).is_some() {
            tracing::warn!(target: "tower_quota", "Redis is out of memory, so `on_failure` decides for new keys and sliding logs; raise `maxmemory`");
        }
    }

    pub(crate) fn warn_of_eviction(&self, policy: &str) {
        self.evicts.get_or_init(|| {
            tracing::warn!(
                target: "tower_quota",
                ?policy,
                "Redis evicts keys when it is full, which gives their callers a fresh quota; set `maxmemory-policy noeviction`"
            );
        });
    }

    pub(crate) fn report(&self, failure: Option<&Failure>, config: &RedisConfig) {
        let next = match failure {
            None => State::Up,
            Some(Failure::Other(_)) => State::Down,
            Some(Failure::Credentials) => State::Forbidden,
        };
        let mut state = lock(&self.state);
        if std::mem::replace(&mut *state, next) == next {
            return;
        }
        self.instruments.set_up(next == State::Up);
        match failure {
            None => tracing::info!(target: "tower_quota", "Redis is available; limits are shared"),
            Some(Failure::Credentials) => tracing::error!(
                target: "tower_quota",
                "Redis refused the credentials, so `on_failure` decides; check the URL's user and password, and the user's ACL"
            ),
            Some(Failure::Other(cause)) => {
                // A server's error can repeat the command that it did not understand.
                let servers = config.seeds.iter().chain(&config.sentinels);
                let passwords = servers.filter_map(|seed| seed.redis_settings().password());
                let cause =
                    passwords.fold(cause.clone(), |cause, password| cause.replace(password, "***"));
                tracing::warn!(target: "tower_quota", ?cause, "Redis is unavailable, so `on_failure` decides");
            }
        }
    }
}
