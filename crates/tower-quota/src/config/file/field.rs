//! A value in the tree together with its place, read as the type that its setting has.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use tower_quota_core::{parse_count, parse_duration};

use super::node::Node;
use crate::config::bytes::read_amount;
use crate::config::{ConfigError, Place};
use crate::syntax::word::{self, quote};

pub(crate) type Read<T> = Result<T, ConfigError>;

/// Looks up an environment variable.
pub(crate) type Env<'a> = &'a dyn Fn(&str) -> Option<String>;

/// What a value can depend on outside itself.
#[derive(Clone, Copy)]
pub(crate) struct Surroundings<'a> {
    pub(crate) env: Env<'a>,
    /// Where relative paths start.
    pub(crate) folder: &'a Path,
    /// It is inside a policy with `count_bytes`.
    pub(crate) counts_bytes: bool,
}

pub(crate) struct Field<'a> {
    pub(crate) node: &'a Node,
    pub(crate) place: Place,
    pub(crate) surroundings: Surroundings<'a>,
}

impl<'a> Field<'a> {
    pub(crate) fn text(&self) -> Read<&'a str> {
        match self.node {
            Node::Text(text) => Ok(text),
            _ => Err(self.mismatch("text or a whole number")),
        }
    }

    pub(crate) fn string(&self) -> Read<String> {
        self.text().map(str::to_owned)
    }

    pub(crate) fn count<T: TryFrom<u64>>(&self) -> Read<T> {
        let count = self.parse(parse_count)?;
        T::try_from(count).map_err(|_| self.place.error(format_args!("{count} is too large")))
    }

    /// A limit or a burst, which under `count_bytes` can be in bytes.
    pub(crate) fn amount<T, E: std::fmt::Display>(
        &self,
        parse: impl Fn(&str) -> Result<T, E>,
    ) -> Read<T> {
        self.parse(|text| read_amount(text, self.surroundings.counts_bytes, parse))
    }

    pub(crate) fn duration(&self) -> Read<Duration> {
        self.parse(parse_duration)
    }

    pub(crate) fn flag(&self) -> Read<bool> {
        match self.node {
            Node::Flag(flag) => Ok(*flag),
            _ => self.keyword(&[("true", true), ("false", false), ("yes", true), ("no", false)]),
        }
    }

    pub(crate) fn parse<T, E: std::fmt::Display>(
        &self,
        parse: impl FnOnce(&str) -> Result<T, E>,
    ) -> Read<T> {
        let text = if let Node::Whole(digits) = self.node { digits } else { self.text()? };
        parse(text)
            .map_err(|error| self.place.error(format_args!("cannot use {}: {error}", quote(text))))
    }

    pub(crate) fn keyword<T: Copy>(&self, choices: &[(&str, T)]) -> Read<T> {
        self.parse(|text| {
            let chosen = choices.iter().find(|(name, _)| word::same(name, &text.replace(' ', "-")));
            chosen.map(|&(_, value)| value).ok_or_else(|| {
                word::suggest(text, &choices.iter().map(|&(name, _)| name).collect::<Vec<_>>())
            })
        })
    }

    /// A list, for which one value may stand.
    pub(crate) fn list<T>(&self, read: impl Fn(&Field<'a>) -> Read<T>) -> Read<Vec<T>> {
        let items = match self.node {
            Node::List(items) => items,
            one => std::slice::from_ref(one),
        };
        let read = |(index, node)| read(&Field { node, place: self.place.item(index), ..*self });
        items.iter().enumerate().map(read).collect()
    }

    pub(crate) fn non_empty_list<T>(&self, read: impl Fn(&Field<'a>) -> Read<T>) -> Read<Vec<T>> {
        let items = self.list(read)?;
        self.place.require(
            !items.is_empty(),
            "the list is empty; fill it in, or leave it out for the default",
        )?;
        Ok(items)
    }

    /// A table whose names the user chooses. `step` is [`Place::setting`] or [`Place::entry`].
    pub(crate) fn map<T>(
        &self,
        step: fn(&Place, &str) -> Place,
        read: impl Fn(&Field<'a>) -> Read<T>,
    ) -> Read<BTreeMap<String, T>> {
        let mut map = BTreeMap::new();
        for (name, node) in self.entries()? {
            let field = Field { node, place: step(&self.place, name), ..*self };
            field.place.require(map.insert(name.clone(), read(&field)?).is_none(), TWICE)?;
        }
        Ok(map)
    }

    /// Checks that this is a table of `known` settings, each given once.
    pub(crate) fn allow_only(&self, known: &[&str]) -> Read<()> {
        let entries = self.entries()?;
        for (index, (name, _)) in entries.iter().enumerate() {
            let place = self.place.setting(name);
            if !known.iter().any(|known| word::same(known, name)) {
                return Err(
                    place.error(format_args!("unknown setting; {}", word::suggest(name, known)))
                );
            }
            place.require(
                !entries[..index].iter().any(|(earlier, _)| word::same(earlier, name)),
                TWICE,
            )?;
        }
        Ok(())
    }

    /// A setting of this table, if it is given.
    pub(crate) fn get(&self, setting: &str) -> Read<Option<Self>> {
        let entry = self.entries()?.iter().find(|(name, _)| word::same(name, setting));
        // Other programs write `null` for what is not set.
        let entry = entry.filter(|(_, node)| !matches!(node, Node::Empty));
        Ok(entry.map(|(_, node)| Field { node, place: self.place.setting(setting), ..*self }))
    }

    pub(crate) fn need(&self, setting: &str, example: &str) -> Read<Self> {
        let missing =
            || self.place.error(format_args!("`{setting}` is missing; add one, like {example}"));
        self.get(setting)?.ok_or_else(missing)
    }

    pub(crate) fn path(&self) -> Read<PathBuf> {
        self.parse(|text| match text {
            "" => Err("write a file's path".to_owned()),
            _ if text.starts_with(['~', '$']) => {
                Err("`~` and `$` are not expanded; write the path in full".to_owned())
            }
            _ => std::path::absolute(self.surroundings.folder.join(text))
                .map_err(|error| error.to_string()),
        })
    }

    pub(crate) fn entries(&self) -> Read<&'a [(String, Node)]> {
        match self.node {
            Node::Table(entries) => Ok(entries),
            // An empty YAML file.
            Node::Empty => Ok(&[]),
            _ => Err(self.mismatch("a table of settings")),
        }
    }

    fn mismatch(&self, expected: &str) -> ConfigError {
        let found = match self.node {
            Node::Empty => "no value; give one or leave the setting out",
            Node::Flag(_) => "true or false; put text in quotes",
            Node::Text(_) => "a single value",
            Node::Whole(_) | Node::Fraction => {
                "a fraction; write digits alone, or put text in quotes"
            }
            Node::List(_) => "a list",
            Node::Table(_) => "a table",
        };
        self.place.error(format_args!("expected {expected}, but found {found}"))
    }
}

const TWICE: &str = "this is given twice; drop one";
