//! Policies from text: any format becomes one tree, which the tables of settings turn into settings.
//!
//! One reader and one validation then serve TOML, JSON, YAML and serde, and any error can be given its line.

pub(super) mod field;
mod locate;
pub(super) mod node;

use std::fs::File;
use std::io::Read;
use std::marker::PhantomData;
use std::path::Path;

use serde::de::{Deserialize, DeserializeSeed, Deserializer, Error as _};

pub(crate) use self::field::Env;
use self::field::{Field, Surroundings};
use self::locate::Locate;
use self::node::Node;
use crate::config::{ConfigError, Place, Settings};

const MAX_BYTES: usize = 4 << 20;

/// The syntax of a policy file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Format {
    /// Needs the `toml` feature, which is on by default.
    Toml,
    /// Needs no feature.
    Json,
    /// Needs the `yaml` feature.
    Yaml,
}

impl Format {
    fn of(path: &Path) -> Result<Self, ConfigError> {
        match &*path.extension().unwrap_or_default().to_string_lossy().to_ascii_lowercase() {
            "toml" => Ok(Self::Toml),
            "json" => Ok(Self::Json),
            "yaml" | "yml" => Ok(Self::Yaml),
            _ => Err(Place::default()
                .error("the file's extension decides its format; use .toml, .json or .yaml")),
        }
    }

    /// An error has its line but none of the text around it, where a password could be.
    fn read<'de, S: DeserializeSeed<'de>>(
        self,
        text: &'de str,
        seed: S,
    ) -> Result<S::Value, ConfigError> {
        let fail = |message: &str, line| Place::default().error(message).on_line(line);
        match self {
            Self::Json => {
                let mut json = serde_json::Deserializer::from_str(text);
                seed.deserialize(&mut json).and_then(|value| json.end().map(|()| value)).map_err(
                    |error| {
                        let message = error.to_string();
                        let cause =
                            message.rsplit_once(" at line ").map_or(&*message, |(cause, _)| cause);
                        fail(&format!("not valid JSON: {cause}"), Some(error.line()))
                    },
                )
            }
            #[cfg(feature = "toml")]
            Self::Toml => toml::Deserializer::parse(text)
                .and_then(|toml| seed.deserialize(toml))
                .map_err(|error| {
                    let line =
                        |start| 1 + text.bytes().take(start).filter(|&byte| byte == b'\n').count();
                    fail(
                        &format!("not valid TOML: {}", error.message()),
                        error.span().map(|span| line(span.start)),
                    )
                }),
            #[cfg(feature = "yaml")]
            Self::Yaml => {
                let options = serde_saphyr::options! {
                    // `NO` is a country and `007` an id, not false and 7.
                    strict_booleans: true,
                    leading_zero_numbers_as_strings: true,
                    // A tag would be dropped, so `!not pro` would mean `pro`, and `!pro` nothing.
                    reject_unsupported_tags: true,
                    with_snippet: false,
                };
                serde_saphyr::with_deserializer_from_str_with_options(text, options, |yaml| {
                    seed.deserialize(yaml)
                })
                .map_err(|error| {
                    let message = error.render_with_formatter(&serde_saphyr::UserMessageFormatter);
                    fail(
                        &format!("not valid YAML: {message}"),
                        error.location().map(|at| at.line() as usize),
                    )
                })
            }
            #[cfg(not(feature = "toml"))]
            Self::Toml => Err(fail("reading TOML needs the `toml` feature of tower-quota", None)),
            #[cfg(not(feature = "yaml"))]
            Self::Yaml => Err(fail("reading YAML needs the `yaml` feature of tower-quota", None)),
        }
    }
}

/// For tools. None of these opens the store file, a key set or a certificate, or connects to Redis. `env` looks up
/// the variables that settings such as `url_env` name. [`build`](Self::build) makes `Policies` of the result.
impl Settings {
    /// Reads and validates a policy file, and accepts a period of more than a day with no store file or Redis.
    pub fn read_file(
        path: impl AsRef<Path>,
        env: impl Fn(&str) -> Option<String>,
    ) -> Result<Self, ConfigError> {
        load_file(path.as_ref(), &read_text(path.as_ref())?, &env, Self::validate)
    }

    /// The same, but like a server it rejects a period of more than a day that only memory would keep, and
    /// `store.file` in a build without that feature. This is what `tower-quota check` does.
    pub fn check_file(
        path: impl AsRef<Path>,
        env: impl Fn(&str) -> Option<String>,
    ) -> Result<Self, ConfigError> {
        load_file(path.as_ref(), &read_text(path.as_ref())?, &env, Self::check)
    }

    /// The same for text. For an upload, `|_| None` keeps this process's variables from it.
    pub fn check_text(
        text: &str,
        format: Format,
        env: impl Fn(&str) -> Option<String>,
    ) -> Result<Self, ConfigError> {
        load(text, format, Surroundings { env: &env, ..in_process() }, Self::check)
    }

    /// The same for settings that were made in code.
    pub fn check(self) -> Result<Self, ConfigError> {
        let settings = self.validate()?;
        settings.check_file_feature()?;
        settings.check_long_periods()
    }
}

/// Like [`Settings::read_file`], but as if the file were in `folder`, where its relative paths then start.
pub fn read_file_as_if_in(
    path: &Path,
    folder: &Path,
    env: Env<'_>,
) -> Result<Settings, ConfigError> {
    load_with(
        path,
        &read_text(path)?,
        Surroundings { env, folder, ..in_process() },
        Settings::validate,
    )
}

type Finish<T> = fn(Settings) -> Result<T, ConfigError>;

pub(crate) fn load_file<T>(
    path: &Path,
    text: &str,
    env: Env<'_>,
    finish: Finish<T>,
) -> Result<T, ConfigError> {
    load_with(
        path,
        text,
        Surroundings { env, folder: path.parent().unwrap_or(path), ..in_process() },
        finish,
    )
}

fn load_with<T>(
    path: &Path,
    text: &str,
    surroundings: Surroundings<'_>,
    finish: Finish<T>,
) -> Result<T, ConfigError> {
    Format::of(path)
        .and_then(|format| load(text, format, surroundings, finish))
        .map_err(|error| error.in_file(path))
}

pub(crate) fn load_text<T>(
    text: &str,
    format: Format,
    finish: Finish<T>,
) -> Result<T, ConfigError> {
    load(text, format, in_process(), finish)
}

pub(crate) fn deserialize<'de, D: Deserializer<'de>, T>(
    deserializer: D,
    finish: Finish<T>,
) -> Result<T, D::Error> {
    let tree = Node::deserialize(deserializer)?;
    read(&tree, in_process()).and_then(finish).map_err(D::Error::custom)
}

fn load<T>(
    text: &str,
    format: Format,
    surroundings: Surroundings<'_>,
    finish: Finish<T>,
) -> Result<T, ConfigError> {
    check_size(text.len())?;
    let text = text.strip_prefix('\u{feff}').unwrap_or(text);
    let mut tree: Node = format.read(text, PhantomData)?;
    tree.reject_dotted_thousands(text);
    read(&tree, surroundings).and_then(finish).map_err(|error| {
        let positions = locate::positions(&tree, error.steps());
        let stop = format.read(text, Locate(&positions)).err().filter(|_| !positions.is_empty());
        error.on_line(stop.and_then(|stop| stop.line()))
    })
}

/// For text that is in no file.
fn in_process() -> Surroundings<'static> {
    Surroundings { env: &process_env, folder: Path::new(""), counts_bytes: false }
}

fn read(tree: &Node, surroundings: Surroundings<'_>) -> Result<Settings, ConfigError> {
    super::table::read(&Field { node: tree, place: Place::default(), surroundings }, &["$schema"])
}

pub(crate) fn process_env(name: &str) -> Option<String> {
    std::env::var(name).ok()
}

pub(crate) fn read_text(path: &Path) -> Result<String, ConfigError> {
    let read = || {
        let mut bytes = Vec::new();
        File::open(path)
            .and_then(|file| file.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes))
            .map_err(|error| Place::default().error(format_args!("cannot read the file: {error}")))?;
        check_size(bytes.len())?;
        String::from_utf8(bytes)
            .map_err(|_| Place::default().error("the file is not UTF-8; save it as UTF-8"))
    };
    read().map_err(|error| error.in_file(path))
}

fn check_size(bytes: usize) -> Result<(), ConfigError> {
    let fix =
        "the policies are over 4 MiB; give customers their own limits with Identity::with_limit";
    Place::default().require(bytes <= MAX_BYTES, fix)
}
