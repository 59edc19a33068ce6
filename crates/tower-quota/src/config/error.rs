use std::fmt;
use std::path::{Path, PathBuf};

/// Why policies could not be loaded. It reads as one line: the file, the line, the policy, the
/// setting and how to fix it.
#[derive(Clone, PartialEq, Eq)]
pub struct ConfigError(Box<Details>);

#[derive(Clone, PartialEq, Eq)]
struct Details {
    file: Option<PathBuf>,
    line: Option<usize>,
    place: Place,
    message: String,
}

pub(crate) type Checked = Result<(), ConfigError>;

/// Where a setting is in the tree of settings, whatever the format.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Place {
    pub(crate) steps: Vec<Step>,
    policy: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Step {
    Setting(String),
    /// An entry whose name is the user's data, perhaps a credential, and so is never shown.
    Entry(String),
    Item(usize),
}

impl Place {
    pub(crate) fn top(setting: &str) -> Self {
        Self::default().setting(setting)
    }

    pub(crate) fn setting(&self, name: &str) -> Self {
        self.then(Step::Setting(name.to_owned()))
    }

    pub(crate) fn entry(&self, name: &str) -> Self {
        self.then(Step::Entry(name.to_owned()))
    }

    pub(crate) fn item(&self, index: usize) -> Self {
        self.then(Step::Item(index))
    }

    pub(crate) fn in_policy(self, name: &str) -> Self {
        Self { policy: Some(name.to_owned()), ..self }
    }

    fn then(&self, step: Step) -> Self {
        let mut place = self.clone();
        place.steps.push(step);
        place
    }

    pub(crate) fn error(&self, message: impl fmt::Display) -> ConfigError {
        // A parser's message may repeat the file's text, which is not to steer a terminal.
        let message = message.to_string().replace(char::is_control, " ");
        ConfigError(Box::new(Details { file: None, line: None, place: self.clone(), message }))
    }

    /// Fails with `message` unless `holds`.
    pub(crate) fn require(&self, holds: bool, message: impl fmt::Display) -> Checked {
        if holds { Ok(()) } else { Err(self.error(message)) }
    }

    /// Fails with `message` at the first of this table's `settings` that is paired with true.
    pub(crate) fn forbid(&self, settings: &[(&str, bool)], message: impl fmt::Display) -> Checked {
        match settings.iter().find(|(_, is_forbidden)| *is_forbidden) {
            Some((setting, _)) => Err(self.setting(setting).error(message)),
            None => Ok(()),
        }
    }
}

impl ConfigError {
    /// The file, if the policies came from one.
    pub fn file(&self) -> Option<&Path> {
        self.0.file.as_deref()
    }

    /// The line at fault, counted from 1, if the policies came from text.
    pub fn line(&self) -> Option<usize> {
        self.0.line
    }

    /// The name of the policy at fault, if the fault is inside one.
    pub fn policy(&self) -> Option<&str> {
        self.0.place.policy.as_deref()
    }

    pub(crate) fn steps(&self) -> &[Step] {
        &self.0.place.steps
    }

    pub(crate) fn on_line(mut self, line: Option<usize>) -> Self {
        self.0.line = line;
        self
    }

    pub(crate) fn in_file(mut self, file: &Path) -> Self {
        self.0.file = Some(file.to_owned());
        self
    }
}

impl fmt::Display for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Details { file, line, place, message } = &*self.0;
        if let Some(file) = file {
            write!(f, "{}{}", file.display(), if line.is_some() { ", " } else { ": " })?;
        }
        if let Some(line) = line {
            write!(f, "line {line}: ")?;
        }
        let mut steps = &place.steps[..];
        if let Some(policy) = &place.policy {
            write!(f, "policy {}: ", crate::syntax::word::quote(policy))?;
            steps = steps.get(2..).unwrap_or_default();
        }
        let settings = steps.iter().filter_map(|step| match step {
            Step::Setting(name) => Some(name.escape_debug().take(80).collect::<String>()),
            _ => None,
        });
        match settings.collect::<Vec<_>>().join(".") {
            setting if setting.is_empty() => f.write_str(message),
            setting => write!(f, "`{setting}`: {message}"),
        }
    }
}

/// The same sentence, since this is what `main` and `unwrap` print.
impl fmt::Debug for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for ConfigError {}
