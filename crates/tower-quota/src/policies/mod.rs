//! Settings that are valid, with their store opened.

mod active;
mod load;
mod storage;
mod totals;

use std::sync::Arc;

use tower_quota_wire::Dialects;

pub(crate) use self::active::{ActivePolicy, NameHash};
use self::storage::{Role, Storage};
pub(crate) use self::totals::{Totals, Transfer};
use crate::config::{ConfigError, Place, Settings};

/// A validated set of policies, from a file, from text, from serde or from [`Policies::builder`].
///
/// # How a file is read
///
/// It has the settings of [`Settings`], and in each `[[policy]]` those of [`Policy`](crate::Policy). An unknown
/// setting, or one that could have no effect, fails the load.
///
/// - Letter case is free in settings, keywords, methods, header names and plans. In settings and keywords, `_` and
///   `-` are alike.
/// - One value stands for a list of one.
/// - In JSON and YAML, `null` for an optional setting is its default. A count may be written `10.0`.
/// - The file is UTF-8, of up to 4 MiB. A byte-order mark and CRLF make no difference.
/// - Relative paths start at the file's folder.
#[derive(Clone, Debug, PartialEq)]
pub struct Policies {
    settings: Arc<Settings>,
    pub(crate) storage: Storage,
}

impl Policies {
    /// Starts a set in code.
    pub fn builder() -> Settings {
        Settings::default()
    }

    /// What the set holds.
    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    pub(crate) fn dialects(&self) -> Dialects {
        Dialects::new(self.settings.headers.iter().copied()).unwrap_or_default()
    }
}

impl Settings {
    /// Validates the settings, exactly as those of a file are, and opens the store file if there
    /// is one.
    pub fn build(self) -> Result<Policies, ConfigError> {
        let settings = self.check()?;
        if let Some(jwt) = &settings.jwt {
            let place = Place::top("jwt").setting("jwks_file");
            crate::jwt::check_key_file(jwt).map_err(|cause| place.error(cause))?;
        }
        let storage = Storage::open(&settings, Role::Server)?;
        Ok(Policies { settings: Arc::new(settings), storage })
    }

    /// For a tool that looks after running servers: policies whose limiter works on those servers' store. It
    /// does not create the store file or keep a server from it, and waits up to five seconds for Redis.
    pub fn visit(self) -> Result<Policies, ConfigError> {
        let settings = self.validate()?;
        let storage = Storage::open(&settings, Role::Visitor)?;
        Ok(Policies { settings: Arc::new(settings), storage })
    }
}
