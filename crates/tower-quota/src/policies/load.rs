//! Policies from a file, from text and from serde.

use std::path::Path;
use std::str::FromStr;

use serde::{Deserialize, Deserializer};

use super::Policies;
use crate::config::file::{self, Env, Format, load_file, load_text, process_env, read_text};
use crate::config::{ConfigError, Settings};

impl Policies {
    /// Loads a `.toml`, `.json` or `.yaml` file of up to 4 MiB, and opens its store file if it
    /// names one.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self, ConfigError> {
        Self::from_file_with_env(path, process_env)
    }

    /// The same, with `env` in place of the process's environment for the settings that end in `_env`.
    pub fn from_file_with_env(
        path: impl AsRef<Path>,
        env: impl Fn(&str) -> Option<String>,
    ) -> Result<Self, ConfigError> {
        let path = path.as_ref();
        Self::from_file_text(path, &read_text(path)?, &env)
    }

    pub(crate) fn from_file_text(
        path: &Path,
        text: &str,
        env: Env<'_>,
    ) -> Result<Self, ConfigError> {
        load_file(path, text, env, Settings::build)
    }

    /// Loads text in any format. `str::parse` does the same for TOML.
    pub fn from_text(text: &str, format: Format) -> Result<Self, ConfigError> {
        load_text(text, format, Settings::build)
    }
}

/// Reads TOML.
impl FromStr for Policies {
    type Err = ConfigError;

    fn from_str(text: &str) -> Result<Self, ConfigError> {
        Self::from_text(text, Format::Toml)
    }
}

/// For a section of the app's own configuration, in any self-describing format.
impl<'de> Deserialize<'de> for Policies {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        file::deserialize(deserializer, Settings::build)
    }
}
