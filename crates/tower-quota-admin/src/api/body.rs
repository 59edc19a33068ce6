//! The fields of a request's JSON.

use std::fmt::Display;
use std::str::FromStr;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use tower_quota::{Day, Label};
use tower_quota_core::parse_duration;

use crate::failure::Failure;
use crate::names::given_in_order;

const MAX_VALUES: usize = 16;
const MAX_VALUE_BYTES: usize = 1024;

/// Each field is taken out as it is read, so that what is left at the [end](Self::end) is unknown.
pub(super) struct Fields(Map<String, Value>);

/// One caller under one policy.
pub(super) struct Who {
    pub(super) policy: String,
    pub(super) values: Vec<String>,
    pub(super) anonymous: bool,
    pub(super) plan: Option<String>,
    pub(super) own_limit: Option<String>,
    pub(super) billing_day: Option<u8>,
    pub(super) start_date: Option<Day>,
}

impl Fields {
    pub(super) fn of(body: &[u8]) -> Result<Self, Failure> {
        let invalid =
            |error| Failure::bad_request(format!("the body is not a JSON object: {error}"));
        serde_json::from_slice(body).map(Self).map_err(invalid)
    }

    pub(super) fn optional<T: DeserializeOwned>(
        &mut self,
        name: &str,
    ) -> Result<Option<T>, Failure> {
        serde_json::from_value(self.0.remove(name).unwrap_or_default()).map_err(wrong(name))
    }

    pub(super) fn required<T: DeserializeOwned>(&mut self, name: &str) -> Result<T, Failure> {
        self.optional(name)?.ok_or_else(|| missing(name))
    }

    pub(super) fn parsed<T: FromStr<Err: Display>>(
        &mut self,
        name: &str,
    ) -> Result<Option<T>, Failure> {
        self.optional::<String>(name)?.map(|text| text.parse()).transpose().map_err(wrong(name))
    }

    /// A number, or text that only the policy can read, such as `1GB`.
    pub(super) fn amount(&mut self) -> Result<String, Failure> {
        match self.0.get("amount") {
            Some(Value::String(_)) => self.required("amount"),
            _ => self.required::<u64>("amount").map(|amount| amount.to_string()),
        }
    }

    pub(super) fn span(&mut self) -> Result<Option<Duration>, Failure> {
        let text = self.optional::<String>("for")?;
        text.map(|text| parse_duration(&text)).transpose().map_err(wrong("for"))
    }

    pub(super) fn note(&mut self) -> Result<Option<String>, Failure> {
        Ok(self.optional::<String>("note")?.filter(|note| !note.is_empty()))
    }

    pub(super) fn value(&mut self) -> Result<String, Failure> {
        let value: String = self.required("value")?;
        if value.len() > MAX_VALUE_BYTES {
            return Err(wrong("value")("it has over 1,024 bytes"));
        }
        Ok(value)
    }

    pub(super) fn values(&mut self) -> Result<Option<Vec<String>>, Failure> {
        let values: Option<Vec<String>> = self.optional("values")?;
        let is_too_much = |values: &Vec<String>| {
            values.len() > MAX_VALUES || values.iter().any(|value| value.len() > MAX_VALUE_BYTES)
        };
        if values.as_ref().is_some_and(is_too_much) {
            return Err(wrong("values")("give at most 16, of at most 1,024 bytes each"));
        }
        Ok(values)
    }

    pub(super) fn who(&mut self) -> Result<Who, Failure> {
        Ok(Who {
            policy: self.required("policy")?,
            values: self.values()?.unwrap_or_default(),
            anonymous: self.optional("anonymous")?.unwrap_or_default(),
            plan: self.optional("plan")?,
            own_limit: self.optional("own_limit")?,
            billing_day: self.optional("billing_day")?,
            start_date: self.parsed("start_date")?,
        })
    }

    /// A misspelt `for` would otherwise make a ban that never ends.
    pub(super) fn end(self) -> Result<(), Failure> {
        match self.0.keys().next() {
            Some(name) => Err(Failure::bad_request(format!("this request has no field {name:?}"))),
            None => Ok(()),
        }
    }
}

pub(super) fn missing(name: &str) -> Failure {
    Failure::bad_request(format!("this request needs the field `{name}`"))
}

pub(super) fn wrong<E: Display>(name: &str) -> impl Fn(E) -> Failure {
    move |error| Failure::bad_request(format!("`{name}` is wrong: {error}"))
}

impl Who {
    /// The values, each with its name. An address in place of an identity is not that identity's value.
    pub(super) fn given(&self, caller: &Label) -> Label {
        if self.anonymous { Label::default() } else { given_in_order(caller, &self.values) }
    }
}
