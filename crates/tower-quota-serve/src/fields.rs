//! The fields of a request's JSON. Each is read by itself, so that an error can name it, and text is not copied.

use std::borrow::Cow;
use std::fmt::{self, Display};

use http::StatusCode;
use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;
use tower_quota::{Allowance, Cost, Day, Limit};
use tower_quota_core::MAX_COUNT;

use crate::failure::Failure;

/// The most entries in an object or a list.
const MAX_ENTRIES: usize = 256;

/// An object. Each field is taken out as it is read, so that what is left at the [end](Self::end) is unknown.
pub(crate) struct Fields<'a> {
    /// Its own name, which is empty for the body.
    name: Cow<'a, str>,
    entries: Entries<'a>,
}

/// One value, with its name for errors.
pub(crate) struct Field<'a> {
    name: Cow<'a, str>,
    json: &'a str,
}

/// Unlike a map, it keeps a name that is given twice.
struct Entries<'a>(Vec<(Text<'a>, &'a RawValue)>);

#[derive(Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

impl<'de> Deserialize<'de> for Entries<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Entries(Vec::with_capacity(8)))
    }
}

impl<'de> Visitor<'de> for Entries<'de> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(entry) = map.next_entry()? {
            if self.0.len() == MAX_ENTRIES {
                return Err(serde::de::Error::custom("it has over 256 entries"));
            }
            self.0.push(entry);
        }
        Ok(self)
    }
}

fn inside<'a>(outer: &str, name: Cow<'a, str>) -> Cow<'a, str> {
    if outer.is_empty() { name } else { [outer, ".", &name].concat().into() }
}

impl<'a> Fields<'a> {
    pub(crate) fn of_body(body: &'a [u8]) -> Result<Self, Failure> {
        let invalid = |cause: &dyn Display| {
            Failure::new(StatusCode::BAD_REQUEST, format!("the body is not a JSON object: {cause}"))
        };
        let text = str::from_utf8(body).map_err(|error| invalid(&error))?;
        Ok(Self {
            name: "".into(),
            entries: serde_json::from_str(text).map_err(|error| invalid(&error))?,
        })
    }

    /// The field, even if it is `null`.
    fn take(&mut self, name: &'static str) -> Option<Field<'a>> {
        let index = self.entries.0.iter().position(|(given, _)| given.0 == name)?;
        Some(Field {
            name: inside(&self.name, name.into()),
            json: self.entries.0.swap_remove(index).1.get(),
        })
    }

    pub(crate) fn optional(&mut self, name: &'static str) -> Option<Field<'a>> {
        self.take(name).filter(|field| !field.is_null())
    }

    pub(crate) fn required(&mut self, name: &'static str) -> Result<Field<'a>, Failure> {
        self.take(name)
            .ok_or_else(|| Failure::field(inside(&self.name, name.into()), "this field is missing"))
    }

    /// A misspelt `cost` would otherwise be a request at the usual price.
    pub(crate) fn end(&mut self) -> Result<(), Failure> {
        match self.entries.0.pop() {
            Some((name, _)) => Err(Failure::field(
                inside(&self.name, name.0),
                "this field is unknown, or is given twice",
            )),
            None => Ok(()),
        }
    }
}

impl<'a> Field<'a> {
    pub(crate) fn wrong(&self, fix: impl Display) -> Failure {
        Failure::field(&self.name, fix)
    }

    pub(crate) fn is_null(&self) -> bool {
        self.json == "null"
    }

    pub(crate) fn text(&self) -> Result<Cow<'a, str>, Failure> {
        let quoted = self.json.strip_prefix('"').and_then(|rest| rest.strip_suffix('"'));
        if let Some(text) = quoted.filter(|text| !text.contains('\\')) {
            return Ok(text.into());
        }
        serde_json::from_str(self.json)
            .map(|Text(text)| text)
            .map_err(|_| self.wrong("give a string"))
    }

    /// A string, or the digits of a whole number such as an id.
    pub(crate) fn text_or_digits(&self) -> Result<Cow<'a, str>, Failure> {
        match self.json.bytes().all(|byte| byte.is_ascii_digit() || byte == b'-') {
            true => Ok(self.json.into()),
            false => self.text().map_err(|_| self.wrong("give a string or a whole number")),
        }
    }

    pub(crate) fn flag(&self) -> Result<bool, Failure> {
        self.json.parse().map_err(|_| self.wrong("give true or false"))
    }

    /// Some languages write every number with a fraction.
    fn whole<T: TryFrom<u64>>(&self, least: u64, most: u64) -> Result<T, Failure> {
        let number = self.json.strip_suffix(".0").unwrap_or(self.json).parse().ok();
        let number = number.filter(|number| (least..=most).contains(number));
        number
            .and_then(|number| T::try_from(number).ok())
            .ok_or_else(|| self.wrong(format_args!("give a whole number from {least} to {most}")))
    }

    pub(crate) fn amount(&self) -> Result<u64, Failure> {
        self.whole(0, MAX_COUNT)
    }

    pub(crate) fn billing_day(&self) -> Result<u8, Failure> {
        self.whole(1, 31)
    }

    pub(crate) fn date(&self) -> Result<Day, Failure> {
        self.text()?.parse().map_err(|error| self.wrong(error))
    }

    pub(crate) fn status(&self) -> Result<StatusCode, Failure> {
        StatusCode::from_u16(self.whole(100, 599)?).map_err(|error| self.wrong(error))
    }

    pub(crate) fn cost(&self) -> Result<Cost, Failure> {
        if !self.json.starts_with('{') {
            return Err(self.wrong(r#"give an amount for each unit, like {"tokens": 120}"#));
        }
        self.entries()?.try_fold(Cost::default(), |cost, (unit, amount)| {
            Ok(cost.with(unit.into_owned(), amount.amount()?))
        })
    }

    /// As a plan in a policy file.
    pub(crate) fn allowance(&self) -> Result<Allowance, Failure> {
        if !self.json.starts_with('{') {
            return self.text_or_digits()?.parse().map_err(|error| self.wrong(error));
        }
        let mut fields = self.object()?;
        let (limit, burst) = (fields.required("limit")?, fields.required("burst")?);
        fields.end()?;
        let limit: Limit = limit.text_or_digits()?.parse().map_err(|error| limit.wrong(error))?;
        Ok(limit.with_burst(burst.amount()?).map_err(|error| burst.wrong(error))?.into())
    }

    pub(crate) fn object(&self) -> Result<Fields<'a>, Failure> {
        let entries = serde_json::from_str(self.json)
            .map_err(|_| self.wrong("give an object of at most 256 entries"))?;
        Ok(Fields { name: self.name.clone(), entries })
    }

    /// The entries of an object whose names the caller chooses, but for those that are `null`.
    pub(crate) fn entries(
        &self,
    ) -> Result<impl Iterator<Item = (Cow<'a, str>, Self)> + use<'a>, Failure> {
        let Fields { name: outer, entries } = self.object()?;
        let named = move |(Text(name), json): (Text<'a>, &'a RawValue)| {
            (name.clone(), Self { name: inside(&outer, name), json: json.get() })
        };
        Ok(entries.0.into_iter().map(named).filter(|(_, field)| !field.is_null()))
    }

    /// Shows `visit` each item of a list, for which one value may stand.
    pub(crate) fn each(
        &self,
        mut visit: impl FnMut(&Self) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        if !self.json.starts_with('[') {
            return visit(self);
        }
        let items = serde_json::from_str::<Vec<&RawValue>>(self.json).ok();
        let items = items
            .filter(|items| items.len() <= MAX_ENTRIES)
            .ok_or_else(|| self.wrong("give at most 256 items"))?;
        items.into_iter().enumerate().try_for_each(|(index, item)| {
            visit(&Self { name: format!("{}[{index}]", self.name).into(), json: item.get() })
        })
    }
}
