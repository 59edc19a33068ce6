//! A value in the tree together with its place, read as the type that its setting has.

use std::collections::BTreeMap;
use std::time::Duration;

use tower_quota_core::{parse_count, parse_duration};

use super::node::Node;
use crate::config::{ConfigError, Place};
use crate::syntax::word::{self, quote};

pub(super) type Read<T> = Result<T, ConfigError>;

pub(super) struct Field<'a> {
    pub(super) node: &'a Node,
    pub(super) place: Place,
}

/// A table whose settings are all known, each given once.
pub(super) struct Table<'a> {
    entries: &'a [(String, Node)],
    place: Place,
}

impl<'a> Field<'a> {
    pub(super) fn text(&self) -> Read<&'a str> {
        match self.node {
            Node::Text(text) => Ok(text),
            _ => Err(self.mismatch("text or a whole number")),
        }
    }

    pub(super) fn string(&self) -> Read<String> {
        self.text().map(str::to_owned)
    }

    pub(super) fn count<T: TryFrom<u64>>(&self) -> Read<T> {
        let count = self.parse(parse_count)?;
        T::try_from(count).map_err(|_| self.place.error(format_args!("{count} is too large")))
    }

    pub(super) fn duration(&self) -> Read<Duration> {
        self.parse(parse_duration)
    }

    pub(super) fn flag(&self) -> Read<bool> {
        match self.node {
            Node::Flag(flag) => Ok(*flag),
            _ => self.keyword(&[("true", true), ("false", false), ("yes", true), ("no", false)]),
        }
    }

    pub(super) fn parse<T, E: std::fmt::Display>(
        &self,
        parse: impl FnOnce(&str) -> Result<T, E>,
    ) -> Read<T> {
        let text = if let Node::Whole(digits) = self.node { digits } else { self.text()? };
        parse(text)
            .map_err(|error| self.place.error(format_args!("cannot use {}: {error}", quote(text))))
    }

    pub(super) fn keyword<T: Copy>(&self, choices: &[(&str, T)]) -> Read<T> {
        self.parse(|text| {
            let chosen = choices.iter().find(|(name, _)| word::same(name, &text.replace(' ', "-")));
            chosen.map(|&(_, value)| value).ok_or_else(|| {
                word::suggest(text, &choices.iter().map(|&(name, _)| name).collect::<Vec<_>>())
            })
        })
    }

    /// A list, for which one value may stand.
    pub(super) fn list<T>(&self, read: impl Fn(&Field<'a>) -> Read<T>) -> Read<Vec<T>> {
        let items = match self.node {
            Node::List(items) => items,
            one => std::slice::from_ref(one),
        };
        let read = |(index, node)| read(&Field { node, place: self.place.item(index) });
        items.iter().enumerate().map(read).collect()
    }

    /// A list that cannot be empty, since that would mean "all" to some and "none" to others.
    pub(super) fn filter<T>(&self, read: impl Fn(&Field<'a>) -> Read<T>) -> Read<Vec<T>> {
        let items = self.list(read)?;
        self.place.require(
            !items.is_empty(),
            "the list is empty; fill it in, or leave it out for the default",
        )?;
        Ok(items)
    }

    /// A table whose names the user chooses. `step` is [`Place::setting`] or [`Place::entry`].
    pub(super) fn map<T>(
        &self,
        step: fn(&Place, &str) -> Place,
        read: impl Fn(&Field<'a>) -> Read<T>,
    ) -> Read<BTreeMap<String, T>> {
        let mut map = BTreeMap::new();
        for (name, node) in self.entries()? {
            let field = Field { node, place: step(&self.place, name) };
            field.place.require(map.insert(name.clone(), read(&field)?).is_none(), TWICE)?;
        }
        Ok(map)
    }

    pub(super) fn table(&self, known: &[&str]) -> Read<Table<'a>> {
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
        Ok(Table { entries, place: self.place.clone() })
    }

    pub(super) fn entries(&self) -> Read<&'a [(String, Node)]> {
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

impl<'a> Table<'a> {
    pub(super) fn get<T>(
        &self,
        setting: &str,
        read: impl FnOnce(&Field<'a>) -> Read<T>,
    ) -> Read<Option<T>> {
        let entry = self.entries.iter().find(|(name, _)| word::same(name, setting));
        // Other programs write `null` for what is not set.
        let entry = entry.filter(|(_, node)| !matches!(node, Node::Empty));
        entry.map(|(_, node)| read(&Field { node, place: self.place.setting(setting) })).transpose()
    }

    /// Overwrites `target`, which holds the default, if the setting is given.
    pub(super) fn set<T>(
        &self,
        setting: &str,
        target: &mut T,
        read: impl FnOnce(&Field<'a>) -> Read<T>,
    ) -> Read<()> {
        if let Some(value) = self.get(setting, read)? {
            *target = value;
        }
        Ok(())
    }

    /// A [`Field::filter`], empty if it is left out.
    pub(super) fn filter<T>(
        &self,
        setting: &str,
        read: impl Fn(&Field<'a>) -> Read<T>,
    ) -> Read<Vec<T>> {
        self.get(setting, |field| field.filter(read)).map(Option::unwrap_or_default)
    }

    pub(super) fn need<T>(
        &self,
        setting: &str,
        example: &str,
        read: impl FnOnce(&Field<'a>) -> Read<T>,
    ) -> Read<T> {
        let missing =
            || self.place.error(format_args!("`{setting}` is missing; add one, like {example}"));
        self.get(setting, read)?.ok_or_else(missing)
    }
}
