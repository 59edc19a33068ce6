//! General kinds of values, such as counts, flags and lists. [`values`](super::values) has those of a policy file.

use std::fmt::Display;
use std::time::Duration;

use serde_json::{Value, json};
use tower_quota_core::{Limit, LimitError, MAX_COUNT, parse_count};

use super::error::{Checked, Place};
use super::file::field::{Field, Read};
use super::table::{self, Section};
use crate::syntax::word;

pub(super) const NAME_RULE: &str = "use 1 to 128 letters, digits, \".\", \"_\" or \"-\"";

/// How a value is read, which values are in range, and what the schema says of it.
pub(crate) trait Kind<T> {
    fn read(&self, field: &Field<'_>) -> Read<T>;

    /// It runs on values from a file and from the builder alike.
    fn check(&self, value: &T, place: &Place) -> Checked;

    /// The usual spelling; `read` may take more.
    fn schema(&self, default: Option<&T>) -> Value;
}

/// A whole number: its minimum, its maximum, and the error for one outside them.
pub(super) struct Count<M>(pub(super) u64, pub(super) u64, pub(super) M);

impl<T: Copy + TryFrom<u64> + TryInto<u64>, M: Display> Kind<T> for Count<M> {
    fn read(&self, field: &Field<'_>) -> Read<T> {
        field.count()
    }

    fn check(&self, value: &T, place: &Place) -> Checked {
        place.require(
            (*value).try_into().is_ok_and(|count| (self.0..=self.1).contains(&count)),
            &self.2,
        )
    }

    fn schema(&self, default: Option<&T>) -> Value {
        let mut schema = json!({ "type": "integer", "minimum": self.0, "maximum": self.1 });
        if let Some(Ok(default)) = default.map(|&count| TryInto::<u64>::try_into(count)) {
            schema["default"] = default.into();
        }
        schema
    }
}

/// A number that a [`Limit`] takes as its count or burst.
pub(super) struct Capacity;

impl Kind<u64> for Capacity {
    fn read(&self, field: &Field<'_>) -> Read<u64> {
        field.amount(parse_count)
    }

    fn check(&self, count: &u64, place: &Place) -> Checked {
        Limit::at_once(*count).map(drop).map_err(|error| place.error(error))
    }

    fn schema(&self, _: Option<&u64>) -> Value {
        json!({ "type": ["integer", "string"], "minimum": 1, "maximum": MAX_COUNT })
    }
}

/// A duration of up to 366 days.
pub(super) struct Span;

impl Kind<Duration> for Span {
    fn read(&self, field: &Field<'_>) -> Read<Duration> {
        field.duration()
    }

    fn check(&self, span: &Duration, place: &Place) -> Checked {
        place.require(*span <= Duration::from_secs(366 * 86_400), LimitError::TooLong)
    }

    fn schema(&self, _: Option<&Duration>) -> Value {
        json!({ "type": "string" })
    }
}

pub(super) struct Flag;

impl Kind<bool> for Flag {
    fn read(&self, field: &Field<'_>) -> Read<bool> {
        field.flag()
    }

    fn check(&self, _: &bool, _: &Place) -> Checked {
        Ok(())
    }

    fn schema(&self, default: Option<&bool>) -> Value {
        json!({ "type": "boolean", "default": default })
    }
}

pub(super) struct Keyword<T, const N: usize>(pub(super) [(&'static str, T); N]);

impl<T: Copy + PartialEq, const N: usize> Kind<T> for Keyword<T, N> {
    fn read(&self, field: &Field<'_>) -> Read<T> {
        field.keyword(&self.0)
    }

    fn check(&self, _: &T, _: &Place) -> Checked {
        Ok(())
    }

    fn schema(&self, default: Option<&T>) -> Value {
        let mut schema = json!({ "enum": self.0.map(|(name, _)| name)[..] });
        if let Some((name, _)) = self.0.iter().find(|(_, value)| Some(value) == default) {
            schema["default"] = (*name).into();
        }
        schema
    }
}

/// A kind made of three functions, so that a constant can declare it.
pub(super) struct Custom<T> {
    pub(super) read: fn(&Field<'_>) -> Read<T>,
    pub(super) check: fn(&T, &Place) -> Checked,
    pub(super) schema: fn() -> Value,
}

impl<T> Custom<T> {
    /// A kind that is a string in the schema, and needs no check beyond `read`.
    pub(super) const fn text(read: fn(&Field<'_>) -> Read<T>) -> Self {
        Self { read, check: |_, _| Ok(()), schema: || json!({ "type": "string" }) }
    }
}

impl<T> Kind<T> for Custom<T> {
    fn read(&self, field: &Field<'_>) -> Read<T> {
        (self.read)(field)
    }

    fn check(&self, value: &T, place: &Place) -> Checked {
        (self.check)(value, place)
    }

    fn schema(&self, _: Option<&T>) -> Value {
        (self.schema)()
    }
}

pub(super) const TEXT: Custom<String> = Custom::text(|field| field.string());

/// Text that needs no escaping in a header, a log or a Redis key.
pub(super) const NAME: Custom<String> = Custom {
    check: |name, place| place.require(word::is_name(name), NAME_RULE),
    schema: || json!({ "type": "string", "pattern": "^[A-Za-z0-9._-]{1,128}$" }),
    ..TEXT
};

/// A table that has a [`Section`] of its own.
pub(super) struct Nested;

impl<T: Section> Kind<T> for Nested {
    fn read(&self, field: &Field<'_>) -> Read<T> {
        table::read(field, &[])
    }

    fn check(&self, section: &T, place: &Place) -> Checked {
        table::check(section, place)
    }

    fn schema(&self, _: Option<&T>) -> Value {
        table::schema::<T>(&[])
    }
}

/// A setting whose default depends on others.
pub(super) struct Optional<K>(pub(super) K);

impl<T, K: Kind<T>> Kind<Option<T>> for Optional<K> {
    fn read(&self, field: &Field<'_>) -> Read<Option<T>> {
        self.0.read(field).map(Some)
    }

    fn check(&self, value: &Option<T>, place: &Place) -> Checked {
        value.as_ref().map_or(Ok(()), |value| self.0.check(value, place))
    }

    fn schema(&self, _: Option<&Option<T>>) -> Value {
        self.0.schema(None)
    }
}

/// A list, for which one value may stand.
pub(super) struct List<K>(pub(super) K);

impl<T, K: Kind<T>> Kind<Vec<T>> for List<K> {
    fn read(&self, field: &Field<'_>) -> Read<Vec<T>> {
        field.list(|item| self.0.read(item))
    }

    fn check(&self, items: &Vec<T>, place: &Place) -> Checked {
        items
            .iter()
            .enumerate()
            .try_for_each(|(index, item)| self.0.check(item, &place.item(index)))
    }

    fn schema(&self, _: Option<&Vec<T>>) -> Value {
        let one = self.0.schema(None);
        json!({ "anyOf": [one, { "type": "array", "items": one }] })
    }
}

/// A [`List`] that a file cannot leave empty, since that would mean "all" to some and "none" to others.
pub(super) struct NonEmpty<K>(pub(super) K);

impl<T, K: Kind<T>> Kind<Vec<T>> for NonEmpty<K> {
    fn read(&self, field: &Field<'_>) -> Read<Vec<T>> {
        field.non_empty_list(|item| self.0.read(item))
    }

    fn check(&self, items: &Vec<T>, place: &Place) -> Checked {
        List(&self.0).check(items, place)
    }

    fn schema(&self, _: Option<&Vec<T>>) -> Value {
        List(&self.0).schema(None)
    }
}

impl<T, K: Kind<T>> Kind<T> for &K {
    fn read(&self, field: &Field<'_>) -> Read<T> {
        K::read(self, field)
    }

    fn check(&self, value: &T, place: &Place) -> Checked {
        K::check(self, value, place)
    }

    fn schema(&self, default: Option<&T>) -> Value {
        K::schema(self, default)
    }
}
