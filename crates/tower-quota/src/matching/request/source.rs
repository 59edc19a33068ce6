//! Identities' values. Every spelling that an app would take for one value gives one value here.

use std::borrow::Cow;

use http::header::{AUTHORIZATION, COOKIE, HOST};
use http::{HeaderName, HeaderValue};
use percent_encoding::percent_decode;

use super::View;
use crate::config::Source;
use crate::syntax::pattern::Patterns;
use crate::syntax::spelling::{extracted, host};

pub(crate) type Value<'a> = Cow<'a, [u8]>;

/// The request has two different values, and the app might go by either.
pub(crate) struct Ambiguous;

impl View<'_> {
    /// The value of an identity, or `None` if it is absent or empty.
    #[inline]
    pub(crate) fn value(
        &self,
        name: &str,
        source: &Source,
        patterns: &Patterns,
    ) -> Result<Option<Value<'_>>, Ambiguous> {
        match source {
            Source::Extension => the_one(
                self.identity
                    .and_then(|identity| identity.get(name))
                    .map(|value| value.as_bytes().into()),
            ),
            Source::Header(header) => the_one(self.lines(header).map(Cow::from)),
            Source::Bearer => the_one(self.lines(&AUTHORIZATION).map(|line| bearer(line).into())),
            Source::Cookie(wanted) => {
                let pairs = self.lines(&COOKIE).flat_map(|line| line.split(|&byte| byte == b';'));
                the_one(pairs.filter_map(|pair| cookie(pair, wanted)))
            }
            Source::Query(wanted) => {
                let pairs =
                    form_urlencoded::parse(self.head.uri.query().unwrap_or_default().as_bytes());
                the_one(pairs.filter(|(name, _)| name == wanted).map(|(_, value)| extracted(value)))
            }
            Source::Path(parameter) => the_one(
                patterns.parameter(self.path(), parameter).into_iter().flatten().map(extracted),
            ),
            Source::Host => {
                let authority =
                    self.head.uri.authority().map(|authority| authority.as_str().as_bytes());
                the_one(authority.into_iter().chain(self.lines(&HOST)).map(host))
            }
        }
    }

    #[inline]
    fn lines<'s>(&'s self, name: &HeaderName) -> impl Iterator<Item = &'s [u8]> + use<'s> {
        self.head
            .headers
            .get_all(name)
            .into_iter()
            .map(HeaderValue::as_bytes)
            .map(<[u8]>::trim_ascii)
    }
}

#[inline]
fn the_one<'a>(
    values: impl IntoIterator<Item = Value<'a>>,
) -> Result<Option<Value<'a>>, Ambiguous> {
    let mut values = values.into_iter();
    let Some(first) = values.next() else { return Ok(None) };
    if values.any(|other| other != first) {
        return Err(Ambiguous);
    }
    Ok(Some(first).filter(|value| !value.is_empty()))
}

/// The token, or nothing for another scheme.
#[inline]
fn bearer(line: &[u8]) -> &[u8] {
    match line.split_at_checked("bearer".len()) {
        Some((scheme, token @ [b' ' | b'\t', ..])) if scheme.eq_ignore_ascii_case(b"bearer") => {
            token.trim_ascii()
        }
        _ => &[],
    }
}

/// Cookie libraries decode names and values and drop quotes, so those make no new value.
fn cookie<'a>(pair: &'a [u8], wanted: &str) -> Option<Value<'a>> {
    let (name, value) = pair.split_at(pair.iter().position(|&byte| byte == b'=')?);
    let value = value[1..].trim_ascii();
    let value =
        value.strip_prefix(b"\"").and_then(|value| value.strip_suffix(b"\"")).unwrap_or(value);
    percent_decode(name.trim_ascii()).eq(wanted.bytes()).then(|| percent_decode(value).into())
}
