//! Identities' values. Every spelling that an app would take for one value gives one value here.

use std::borrow::Cow;

use http::header::{AUTHORIZATION, COOKIE, HOST};
use http::{HeaderName, HeaderValue};
use percent_encoding::percent_decode;
use smallvec::SmallVec;

use super::{Head, View};
use crate::config::Source;
use crate::syntax::pattern::Patterns;
use crate::syntax::spelling::{extracted, host};

pub(crate) type Value<'a> = Cow<'a, [u8]>;

impl<'a> Head<'a> {
    /// Many apps take a token under any scheme, or with words after it. Such a token must not pass for an absent one
    /// here, so it counts, and each further word is another token.
    pub(crate) fn bearer_tokens(&self) -> impl Iterator<Item = &'a [u8]> + use<'a> {
        let lines = self.headers.get_all(AUTHORIZATION).into_iter();
        lines.flat_map(|line| {
            let (line, mut words) = (line.as_bytes().trim_ascii(), SmallVec::<[_; 2]>::new());
            let token = bearer(line);
            if !token.is_empty() && memchr::memchr2(b' ', b'\t', token).is_none() {
                words.push(token);
            } else {
                let all = line.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty());
                words.extend(all.skip_while(|word| !looks_like_a_token(word)));
            }
            words
        })
    }

    pub(crate) fn has_false_claim(&self, claim: &str) -> bool {
        self.claims.is_some_and(|claims| claims.is_false(claim))
    }
}

impl View<'_> {
    /// Shows `visit` each value that the request has for an identity, in order. A value can be empty.
    #[inline(always)]
    pub(crate) fn each_value<'s>(
        &'s self,
        name: &str,
        source: &Source,
        patterns: &Patterns,
        mut visit: impl FnMut(Value<'s>),
    ) {
        match source {
            Source::Extension => {
                let value = self.identity.and_then(|identity| identity.get(name));
                each(value.map(|value| value.as_bytes().into()), visit)
            }
            Source::Header(header) => each(self.lines(header).map(Cow::from), visit),
            Source::Bearer => {
                each(self.lines(&AUTHORIZATION).map(|line| bearer(line).into()), visit)
            }
            Source::Cookie(wanted) => {
                let pairs = self.lines(&COOKIE).flat_map(|line| line.split(|&byte| byte == b';'));
                each(pairs.filter_map(|pair| cookie(pair, wanted)), visit)
            }
            Source::Query(_) | Source::Path(_) => {
                self.each_as_sent(source, patterns, |text| visit(extracted(text)))
            }
            Source::Jwt(claim) => {
                let values = self.head.claims.into_iter().flat_map(|claims| claims.values(claim));
                each(values.map(Cow::from), visit)
            }
            Source::Host => {
                let authority =
                    self.head.uri.authority().map(|authority| authority.as_str().as_bytes());
                each(authority.into_iter().chain(self.lines(&HOST)).map(host), visit)
            }
        }
    }

    /// The same for the query or the path, with each value decoded but not respelt.
    #[inline]
    pub(crate) fn each_as_sent<'s>(
        &'s self,
        source: &Source,
        patterns: &Patterns,
        visit: impl FnMut(Cow<'s, str>),
    ) {
        match source {
            Source::Query(wanted) => {
                let pairs =
                    form_urlencoded::parse(self.head.uri.query().unwrap_or_default().as_bytes());
                pairs.filter(|(name, _)| name == wanted).map(|(_, value)| value).for_each(visit);
            }
            Source::Path(parameter) => {
                patterns.parameter(self.path(), parameter).into_iter().flatten().for_each(visit)
            }
            _ => {}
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

#[inline(always)]
fn each<'a>(values: impl IntoIterator<Item = Value<'a>>, mut visit: impl FnMut(Value<'a>)) {
    for value in values {
        visit(value);
    }
}

/// A JWT has three parts, and begins with `{` in Base64.
fn looks_like_a_token(word: &[u8]) -> bool {
    word.starts_with(b"e") && word.iter().filter(|&&byte| byte == b'.').count() == 2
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
