//! Loading a policy file, with its offending line if it fails.

use std::path::Path;

use tower_quota::{ConfigError, Limiter, LimiterBuilder, Policies, Settings};

use crate::Error;

/// For the commands that never connect, so a variable that only the server has need not be set.
pub(crate) fn offline(path: &Path) -> Result<Settings, Error> {
    let policies =
        Policies::from_file_with_env(path, |_| Some("redis://unused.invalid".to_owned()));
    Ok(policies.map_err(|error| with_line(&error))?.settings().clone())
}

pub(crate) fn online(path: &Path) -> Result<Settings, Error> {
    Ok(Policies::from_file(path).map_err(|error| with_line(&error))?.settings().clone())
}

/// A limiter that cannot reach the file's Redis.
pub(crate) fn in_memory(mut settings: Settings) -> Result<LimiterBuilder, Error> {
    settings.redis = None;
    Ok(Limiter::builder(settings.build()?))
}

fn with_line(error: &ConfigError) -> String {
    let line = error.file().zip(error.line()).and_then(|(file, number)| {
        let text = std::fs::read_to_string(file).ok()?;
        let line = text
            .lines()
            .nth(number.checked_sub(1)?)?
            .trim_start_matches('\u{feff}')
            .replace('\t', "    ");
        // From the first URL's scheme to the last "@" may be a password.
        let line = match line
            .split_once("://")
            .and_then(|(start, rest)| Some((start, rest.rsplit_once('@')?.1)))
        {
            Some((start, end)) => format!("{start}://***@{end}"),
            None => line,
        };
        Some(format!("\n{number:>5} | {}", line.chars().take(200).collect::<String>()))
    });
    format!("{error}{}", line.unwrap_or_default())
}
