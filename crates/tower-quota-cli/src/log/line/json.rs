//! The fields of a JSON object. Those that have no use are skipped unbuilt.

use std::borrow::Cow;
use std::fmt;

use serde::de::{DeserializeSeed, Deserializer, Error, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;

use super::names::{Fields, Name, Names, same};

/// A key that is repeated without end must not fill the memory.
const MAX_FIELDS: usize = 1000;

/// The names as a tree, since a name such as `request.uri` is a path.
#[derive(Default)]
pub(super) struct Tree {
    /// By the length of their keys.
    children: Vec<Vec<(String, Tree)>>,
    name: Option<Name>,
    /// An object here is kept as its text, since it may be a wrapped line.
    keeps_objects: bool,
}

impl Tree {
    pub(super) fn new(names: &Names, wrapping: &[Name]) -> Self {
        let mut tree = Self::default();
        for (name, path) in names.all.iter().enumerate() {
            tree.add(path, name, wrapping.contains(&name));
        }
        tree
    }

    /// A dot may be a step down or part of a key, as in `"url.path"`, so both are added.
    fn add(&mut self, path: &str, name: Name, keeps_objects: bool) {
        let dots =
            path.match_indices('.').map(|(dot, _)| (&path[..dot], Some(&path[dot + 1..]))).take(4);
        for (key, rest) in dots.chain([(path, None)]) {
            self.children.resize_with(self.children.len().max(key.len() + 1), Vec::new);
            let children = &mut self.children[key.len()];
            let index =
                children.iter().position(|(known, _)| same(known, key)).unwrap_or_else(|| {
                    children.push((key.to_owned(), Self::default()));
                    children.len() - 1
                });
            let child = &mut children[index].1;
            match rest {
                Some(rest) => child.add(rest, name, keeps_objects),
                None => (child.name, child.keeps_objects) = (Some(name), keeps_objects),
            }
        }
    }

    /// Adds the fields of `text`, and returns whether that is whole JSON.
    pub(super) fn read<'a>(&self, text: &'a str, fields: &mut Fields<'a>) -> bool {
        let mut json = serde_json::Deserializer::from_str(text);
        Collect { tree: self, fields }.deserialize(&mut json).and_then(|()| json.end()).is_ok()
    }
}

struct Collect<'t, 'a> {
    tree: &'t Tree,
    fields: &'t mut Fields<'a>,
}

impl<'a> Collect<'_, 'a> {
    fn keep<E>(self, value: impl Into<Cow<'a, str>>) -> Result<(), E> {
        if let Some(name) = self.tree.name
            && self.fields.len() < MAX_FIELDS
        {
            self.fields.push((name, value.into()));
        }
        Ok(())
    }

    /// tower-http logs the headers as one string, in which Rust's `Debug` has written nearly JSON.
    fn keep_object_in<E>(self, text: &str) -> Result<(), E> {
        let json = text.replace(": Sensitive", ": null").replace("\\x", "\\u00");
        let mut inner = Fields::new();
        self.tree.read(&json, &mut inner);
        let room = MAX_FIELDS.saturating_sub(self.fields.len());
        let inner = inner.into_iter().take(room);
        self.fields.extend(inner.map(|(name, value)| (name, value.into_owned().into())));
        Ok(())
    }
}

impl<'a> DeserializeSeed<'a> for Collect<'_, 'a> {
    type Value = ();

    fn deserialize<D: Deserializer<'a>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

#[derive(serde::Deserialize)]
struct Key<'a>(#[serde(borrow)] Cow<'a, str>);

impl<'a> Visitor<'a> for Collect<'_, 'a> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("any value")
    }

    fn visit_map<A: MapAccess<'a>>(self, mut object: A) -> Result<(), A::Error> {
        while let Some(Key(key)) = object.next_key()? {
            let mut children = self.tree.children.get(key.len()).into_iter().flatten();
            match children.find(|(known, _)| same(known, &key)) {
                Some((_, tree)) if tree.keeps_objects => {
                    let text = object.next_value::<&RawValue>()?.get();
                    if text.starts_with('{') {
                        Collect { tree, fields: self.fields }.keep(text)?;
                    }
                    tree.read(text, self.fields);
                }
                Some((_, tree)) => object.next_value_seed(Collect { tree, fields: self.fields })?,
                None => drop(object.next_value::<IgnoredAny>()?),
            }
        }
        Ok(())
    }

    /// Caddy writes each header as a list of its lines, which mean the same as one line with commas.
    fn visit_seq<A: SeqAccess<'a>>(self, mut list: A) -> Result<(), A::Error> {
        let first = self.fields.len();
        while list.next_element_seed(Collect { tree: self.tree, fields: self.fields })?.is_some() {
            if let [(one, text), (other, more)] = &mut self.fields[first..]
                && one == other
                && self.tree.name == Some(*one)
            {
                text.to_mut().extend([", ", more]);
                self.fields.pop();
            }
        }
        Ok(())
    }

    fn visit_borrowed_str<E: Error>(self, text: &'a str) -> Result<(), E> {
        self.keep(text)
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<(), E> {
        if self.tree.name.is_none() && text.starts_with("{\"") {
            return self.keep_object_in(text);
        }
        self.keep(text.to_owned())
    }

    fn visit_u64<E: Error>(self, number: u64) -> Result<(), E> {
        self.keep(number.to_string())
    }

    fn visit_i64<E: Error>(self, number: i64) -> Result<(), E> {
        self.keep(number.to_string())
    }

    fn visit_f64<E: Error>(self, number: f64) -> Result<(), E> {
        self.keep(format!("{number:?}"))
    }

    fn visit_bool<E: Error>(self, flag: bool) -> Result<(), E> {
        self.keep(flag.to_string())
    }

    fn visit_unit<E: Error>(self) -> Result<(), E> {
        Ok(())
    }
}
