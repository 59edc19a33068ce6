//! The form of a table of settings. Each row gives all that there is to say of one setting, and the file's
//! reader, validation, the schema and `diff` go by the rows.

use serde_json::{Map, Value, json};
use tower_quota_core::Algorithm;

use super::aspect::Breaks;
use super::error::{Checked, Place};
use super::file::field::{Field, Read};

/// Declares a struct of settings. A field's documentation is also its [`description`] in the schema. The field is
/// followed by these columns:
///
/// | Column | Gives |
/// |---|---|
/// | `as "a.b"` | Its name in the file, if that is not the field's. Two fields may each read a part of one setting |
/// | `kind` | Its [`Kind`](super::kind::Kind): how it is read, its range, and its type in the schema |
/// | `default` | Its default as a file would write it, for the schema, if the kind cannot tell that from the field |
/// | `only` | The algorithms that use it, if some do not |
/// | `diff` | The aspect under which `diff` reports a change, and when that [`Breaks`] clients |
/// | `builder` | A method that sets it with `=` or adds to it with `+=`, or `none` |
macro_rules! settings {
    (
        $(#[$attribute:meta])*
        $visibility:vis struct $name:ident: $aspects:ty {$(
            $(#[doc = $doc:literal])*
            $field:ident $(as $in_file:literal)?: $type:ty = $default:expr,
            kind: $kind:expr,
            $(default: $written:literal,)?
            $(only: $only:expr,)?
            diff: ($aspect:ident, $breaks:expr),
            builder: [$($builder:tt)+];
        )*}
    ) => {
        $(#[$attribute])*
        $visibility struct $name {$(
            $(#[doc = $doc])*
            $visibility $field: $type,
        )*}

        impl $name {$(
            $crate::config::table::setter!($field [$($doc)*] $($builder)+);
        )*}

        impl $crate::config::table::Section for $name {
            type Aspect = $aspects;

            const ROWS: &[$crate::config::table::Row<Self>] = {
                use $crate::config::kind::Kind;
                &[$($crate::config::table::Row {
                    name: [$($in_file,)? stringify!($field)][0],
                    read: |field, section| Kind::<$type>::read(&$kind, field).map(|value| section.$field = value),
                    check: |section, place| Kind::<$type>::check(&$kind, &section.$field, place),
                    is_set: |section| { let default: $type = $default; section.$field != default },
                    schema: || Kind::<$type>::schema(&$kind, Some(&$default)),
                    written_default: || None$(.or(Some(serde_json::Value::from($written))))?,
                    doc: &[$($doc),*],
                    only: [$($only,)? (|_| true) as fn(_) -> _][0],
                    aspect: <$aspects>::$aspect,
                    breaks: $breaks,
                },)*]
            };

            fn defaults() -> Self {
                Self { $($field: $default,)* }
            }
        }
    };
}

macro_rules! setter {
    ($field:ident [$($doc:literal)*] none) => {};
    ($field:ident [$($doc:literal)*] $(#[$attribute:meta])* $name:ident($($argument:ident: $type:ty),*) = $value:expr) => {
        $(#[doc = $doc])*
        $(#[$attribute])*
        pub fn $name(self, $($argument: $type),*) -> Self {
            Self { $field: $value, ..self }
        }
    };
    ($field:ident [$($doc:literal)*] $name:ident($($argument:ident: $type:ty),*) += $item:expr) => {
        #[doc = concat!("Adds to [`", stringify!($field), "`](field@Self::", stringify!($field), ").")]
        ///
        $(#[doc = $doc])*
        pub fn $name(mut self, $($argument: $type),*) -> Self {
            self.$field.extend([$item]);
            self
        }
    };
}

pub(super) use {setter, settings};

/// A struct that [`settings`] has declared.
pub(crate) trait Section: Sized + 'static {
    type Aspect: Copy + PartialEq;

    const ROWS: &[Row<Self>];

    fn defaults() -> Self;
}

pub(crate) struct Row<T: Section> {
    /// In the file. A dot separates a table's name from that of a setting in it.
    pub(super) name: &'static str,
    pub(super) read: fn(&Field<'_>, &mut T) -> Read<()>,
    pub(super) check: fn(&T, &Place) -> Checked,
    pub(super) is_set: fn(&T) -> bool,
    pub(super) schema: fn() -> Value,
    pub(super) written_default: fn() -> Option<Value>,
    pub(super) doc: &'static [&'static str],
    pub(super) only: fn(Algorithm) -> bool,
    pub(super) aspect: T::Aspect,
    pub(super) breaks: Breaks<T>,
}

/// The names of the settings and tables directly under `prefix`, which is empty or ends in a dot.
pub(super) fn names<T: Section>(prefix: &str) -> Vec<&'static str> {
    let mut names = Vec::new();
    for name in T::ROWS.iter().filter_map(|row| row.name.strip_prefix(prefix)?.split('.').next()) {
        if !names.contains(&name) {
            names.push(name);
        }
    }
    names
}

/// Reads a table, which may also hold the settings that are named in `others`.
pub(super) fn read<T: Section>(field: &Field<'_>, others: &[&str]) -> Read<T> {
    let mut section = T::defaults();
    field.allow_only(&[&names::<T>(""), others].concat())?;
    read_under("", field, &mut section)?;
    Ok(section)
}

fn read_under<T: Section>(prefix: &str, table: &Field<'_>, section: &mut T) -> Read<()> {
    for name in names::<T>(prefix) {
        let Some(field) = table.get(name)? else { continue };
        let inner = format!("{prefix}{name}.");
        let mut rows =
            T::ROWS.iter().filter(|row| row.name == &inner[..inner.len() - 1]).peekable();
        if rows.peek().is_none() {
            field.allow_only(&names::<T>(&inner))?;
        }
        rows.try_for_each(|row| (row.read)(&field, section))?;
        read_under(&inner, &field, section)?;
    }
    Ok(())
}

/// Checks each setting on its own.
pub(super) fn check<T: Section>(section: &T, place: &Place) -> Checked {
    T::ROWS.iter().try_for_each(|row| {
        (row.check)(
            section,
            &row.name.split('.').fold(place.clone(), |place, name| place.setting(name)),
        )
    })
}

pub(super) fn schema<T: Section>(required: &[&str]) -> Value {
    let mut schema = object(Map::new(), required);
    // Where two fields read one setting, the first describes it.
    for row in T::ROWS.chunk_by(|one, next| one.name == next.name).map(|rows| &rows[0]) {
        let mut setting = (row.schema)();
        setting["description"] = description(row.doc).into();
        if let Some(default) = (row.written_default)() {
            setting["default"] = default;
        }
        let (tables, name) = row.name.rsplit_once('.').unwrap_or(("", row.name));
        let table = tables.split_terminator('.').fold(&mut schema, |table, name| {
            let inner = &mut table["properties"][name];
            if inner.is_null() {
                *inner = or_null(object(Map::new(), &[]));
            }
            inner
        });
        table["properties"][name] =
            if required.contains(&row.name) { setting } else { or_null(setting) };
    }
    schema
}

/// A field's documentation without the paragraphs that link to a Rust item, which are of no use in a file.
fn description(lines: &[&str]) -> String {
    let paragraphs =
        lines.split(|line| line.is_empty()).map(|lines| lines.concat().trim().to_owned());
    paragraphs.filter(|text| !text.contains("[`")).collect::<Vec<_>>().join("\n\n")
}

pub(super) fn object(properties: Map<String, Value>, required: &[&str]) -> Value {
    let optional = |(name, schema): (String, Value)| match required.contains(&&*name) {
        true => (name, schema),
        false => (name, or_null(schema)),
    };
    let properties: Map<_, _> = properties.into_iter().map(optional).collect();
    json!({ "type": "object", "required": required, "additionalProperties": false, "properties": properties })
}

/// `null` stands for the default.
pub(super) fn or_null(mut schema: Value) -> Value {
    let (list, choice) = if schema.get("anyOf").is_some() {
        ("anyOf", json!({ "type": "null" }))
    } else if schema.get("enum").is_some() {
        ("enum", Value::Null)
    } else {
        ("type", "null".into())
    };
    match &mut schema[list] {
        Value::Array(choices) => choices.push(choice),
        one => *one = json!([one, choice]),
    }
    schema
}
