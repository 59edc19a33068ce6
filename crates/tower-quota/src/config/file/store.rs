//! `[store]`.

use std::path::{Path, PathBuf};
use std::time::Duration;

use tower_quota_core::{OnFailure, parse_count};

use super::field::{Field, Read};
use super::node::Node;
use crate::config::{Settings, StoreFile};

/// Looks up an environment variable.
pub(crate) type Env<'a> = &'a dyn Fn(&str) -> Option<String>;

/// What a policy file can refer to outside itself.
#[derive(Clone, Copy)]
pub(super) struct Surroundings<'a> {
    #[cfg_attr(not(feature = "redis"), expect(dead_code))]
    pub(super) env: Env<'a>,
    /// Where relative paths start.
    pub(super) folder: &'a Path,
}

impl Surroundings<'_> {
    /// For text that is in no file.
    pub(super) fn process() -> Self {
        Self { env: &super::process_env, folder: Path::new("") }
    }

    pub(super) fn path(&self, field: &Field<'_>) -> Read<PathBuf> {
        field.parse(|text| match text {
            "" => Err("write a file's path".to_owned()),
            _ if text.starts_with(['~', '$']) => {
                Err("`~` and `$` are not expanded; write the path in full".to_owned())
            }
            _ => std::path::absolute(self.folder.join(text)).map_err(|error| error.to_string()),
        })
    }
}

pub(super) fn read(
    field: &Field<'_>,
    surroundings: Surroundings<'_>,
    settings: &mut Settings,
) -> Read<()> {
    let store = field.table(&["max_keys", "keep_usage", "file", "redis"])?;
    #[cfg(feature = "redis")]
    store.get("redis", |field| super::redis::read(field, surroundings, settings))?;
    #[cfg(not(feature = "redis"))]
    store.get("redis", |field| {
        field.place.require(false, "this needs the `redis` feature of tower-quota")
    })?;
    store.set("file", &mut settings.file, |field| match (field.flag(), field.node) {
        (Ok(false), _) => Ok(StoreFile::Off),
        (Err(_), Node::Text(text))
            if !["off", "none", ":memory:"].contains(&&*text.to_lowercase()) =>
        {
            surroundings.path(field).map(StoreFile::Path)
        }
        _ => Err(field.place.error("write a path like \"quota.db\", or false for none")),
    })?;
    store.set("keep_usage", &mut settings.keep_usage, keep_usage)?;
    store.set("max_keys", &mut settings.max_keys, Field::count)
}

/// A month and a year are taken at their longest, so that nothing goes sooner than was meant.
fn keep_usage(field: &Field<'_>) -> Read<Duration> {
    const HOW: &str =
        "write a number of days, weeks, months or years, like \"400d\" or \"7 years\"";
    let text = field.text().map_err(|_| field.place.error(HOW))?.trim().to_ascii_lowercase();
    let (count, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let days = match unit {
        "d" | "day" | "days" => 1,
        "w" | "week" | "weeks" => 7,
        "mo" | "month" | "months" => 31,
        "y" | "yr" | "yrs" | "year" | "years" => 366,
        _ => return Err(field.place.error(HOW)),
    };
    let count = parse_count(count.trim()).map_err(|_| field.place.error(HOW))?;
    Ok(Duration::from_secs(count.saturating_mul(days * 86_400)))
}

pub(super) fn on_failure(field: &Field<'_>) -> Read<OnFailure> {
    field.keyword(&[
        ("local", OnFailure::Local),
        ("open", OnFailure::Open),
        ("closed", OnFailure::Closed),
    ])
}
