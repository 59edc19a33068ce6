//! Values that a policy file takes from the environment.

use std::fmt;

use super::kind::Custom;
use crate::syntax::word;

/// The value of the variable that is named, less the line end that a secret's file often has.
pub(super) const VARIABLE: Custom<String> = Custom::text(|field| {
    let name = field.text()?;
    field.place.require(word::is_name(name), "write the variable's name, like \"REDIS_URL\"")?;
    let value = (field.surroundings.env)(name)
        .ok_or_else(|| field.place.error(format_args!("the variable {name} is not set")))?;
    Ok(value.trim_end_matches(['\r', '\n']).to_owned())
});

pub(super) const SECRET: Custom<Secret> = Custom::text(|field| {
    Ok(Secret { bytes: (VARIABLE.read)(field)?.into(), variable: Some(field.string()?) })
});

/// A shared secret. `Debug` shows only the name of its variable.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Secret {
    pub(crate) bytes: Vec<u8>,
    variable: Option<String>,
}

impl Secret {
    /// One that is given in code.
    pub fn new(bytes: impl Into<Vec<u8>>) -> Self {
        Self { bytes: bytes.into(), variable: None }
    }

    /// The environment variable that a policy file has read it from.
    pub fn variable(&self) -> Option<&str> {
        self.variable.as_deref()
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Secret").field("variable", &self.variable).finish_non_exhaustive()
    }
}
