//! axum's path patterns, and a suffix after `{*rest}`.
//!
//! They have a matcher of their own because a router finds the one best match, while policies overlap and need them
//! all. A property test holds it to what axum routes.

use std::borrow::Cow;

use crate::syntax::path::{self, Forms};
use crate::syntax::spelling::bare;
use crate::syntax::wildcard::same;
use crate::syntax::word::{is_name, quote};

const MAX_SEGMENTS: usize = 64;

#[derive(Clone, Debug)]
pub(crate) struct Pattern {
    /// As the user wrote it, which is the value of the `route` key.
    pub(crate) text: String,
    pub(super) segments: Vec<Segment>,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Segment {
    Literal(String),
    Parameter { prefix: String, name: String, suffix: String },
    Rest { prefix: String, name: String, suffix: String },
}

impl Pattern {
    /// The error says how to fix the pattern.
    pub(crate) fn parse(text: &str) -> Result<Self, String> {
        let fail = |fix: &str| format!("the path {} {fix}", quote(text));
        let Some(rest) = text.strip_prefix('/') else {
            return Err(fail("has to start with \"/\"; for every path, leave `paths` out"));
        };
        if text.contains(|c: char| c.is_whitespace() || c.is_control() || "?#".contains(c))
            || text.contains(",/")
        {
            return Err(fail(
                "holds a space, a comma, \"?\" or \"#\"; write the path alone, and several as a list",
            ));
        }
        let segments: Vec<_> =
            rest.split('/').map(Segment::parse).collect::<Result<_, _>>().map_err(fail)?;
        if segments.len() > MAX_SEGMENTS {
            return Err(fail("has more than 64 segments"));
        }
        if segments.iter().rev().skip(1).any(|segment| matches!(segment, Segment::Rest { .. })) {
            return Err(fail("has a {*rest} that is not last; use {name} for one segment"));
        }
        Ok(Self { text: text.to_owned(), segments })
    }

    /// The same pattern for normalised paths, if it has a trailing slash or an escape to lose.
    fn normalised(&self) -> Option<Self> {
        let segments: Vec<_> = self.segments.iter().flat_map(Segment::decoded).collect();
        (!segments.is_empty() && segments != self.segments)
            .then(|| Self { text: self.text.clone(), segments })
    }

    pub(crate) fn has_parameter(&self, wanted: &str) -> bool {
        self.segments.iter().any(|segment| match segment {
            Segment::Literal(_) => false,
            Segment::Parameter { name, .. } | Segment::Rest { name, .. } => name == wanted,
        })
    }

    #[inline]
    pub(crate) fn matches(&self, path: &str) -> bool {
        self.capture::<false>(path, "").is_some()
    }

    fn matches_any_case(&self, path: &str) -> bool {
        self.capture::<true>(path, "").is_some()
    }

    /// If `path` matches, the text of the parameter `wanted` and whether it is a `{*rest}`.
    #[inline]
    fn capture<'p, const ANY_CASE: bool>(
        &self,
        path: &'p str,
        wanted: &str,
    ) -> Option<(&'p str, bool)> {
        let mut rest = path;
        let mut captured = ("", false);
        for segment in &self.segments {
            rest = rest.strip_prefix('/')?;
            match segment {
                Segment::Literal(text) => rest = between::<ANY_CASE>(text, rest, "")?,
                Segment::Rest { prefix, name, suffix } => {
                    let value = between::<ANY_CASE>(prefix, rest, suffix)
                        .filter(|value| !value.is_empty())?;
                    return Some(if name == wanted { (value, true) } else { captured });
                }
                Segment::Parameter { prefix, name, suffix } => {
                    let (text, tail) = split_segment(rest);
                    let value = between::<ANY_CASE>(prefix, text, suffix)?;
                    // axum takes an empty parameter anywhere but at the end.
                    if value.is_empty() && tail.is_empty() {
                        return None;
                    }
                    if name == wanted {
                        captured = (value, false);
                    }
                    rest = tail;
                }
            }
        }
        rest.is_empty().then_some(captured)
    }
}

#[inline(always)]
fn between<'t, const ANY_CASE: bool>(prefix: &str, text: &'t str, suffix: &str) -> Option<&'t str> {
    let (start, rest) = text.split_at_checked(prefix.len())?;
    let (middle, end) = rest.split_at_checked(rest.len().checked_sub(suffix.len())?)?;
    let is_same = |a: &str, b: &str| match ANY_CASE {
        true => a.eq_ignore_ascii_case(b),
        false => same(a.as_bytes(), b.as_bytes()),
    };
    (is_same(start, prefix) && is_same(end, suffix)).then_some(middle)
}

impl Segment {
    /// What this is in a decoded path, where an escaped slash has become a real one.
    fn decoded(&self) -> Vec<Self> {
        let mut segment = self.clone();
        let (before, after) = match &mut segment {
            Self::Literal(text) => return literals(&path::decode(text)).collect(),
            Self::Rest { prefix, suffix, .. } => {
                *suffix = path::decode(suffix).into_owned();
                (split_prefix(prefix), String::new())
            }
            Self::Parameter { prefix, suffix, .. } => {
                *suffix = path::decode(suffix).into_owned();
                (split_prefix(prefix), suffix.split_off(suffix.find('/').unwrap_or(suffix.len())))
            }
        };
        literals(&before).chain([segment]).chain(literals(&after)).collect()
    }

    fn parse(text: &str) -> Result<Self, &'static str> {
        const FOREIGN: &str = "is in another router's syntax; write {id} for one segment and {*rest} for the rest, as in /{*rest}.css";
        let literal = |text: &str| match text.contains(['{', '}', '*', '<', '>', '[', '^']) {
            true => Err(FOREIGN),
            false => Ok(text.to_owned()),
        };
        if text.starts_with(':') {
            return Err(FOREIGN);
        }
        let Some((prefix, tail)) = text.split_once('{') else {
            return literal(text).map(Self::Literal);
        };
        let (name, suffix) = tail.split_once('}').ok_or("has a \"{\" that is never closed")?;
        let (prefix, suffix) = (literal(prefix)?, literal(suffix)?);
        match name.strip_prefix('*') {
            Some(name) if is_name(name) => Ok(Self::Rest { prefix, name: name.into(), suffix }),
            None if is_name(name) => Ok(Self::Parameter { prefix, name: name.into(), suffix }),
            _ => Err(FOREIGN),
        }
    }
}

/// Orders patterns that match one path: segment by segment, a literal comes before a parameter
/// and a parameter before a `{*rest}`, of which one with a suffix comes first.
pub(crate) fn breadth(pattern: &str) -> impl Iterator<Item = u8> {
    pattern.split('/').map(|segment| {
        u8::from(segment.contains('{'))
            + u8::from(segment.contains("{*"))
            + u8::from(has_rest(segment))
    })
}

/// Whether a pattern ends in a `{*rest}`, which can be nowhere else.
#[inline]
pub(crate) fn has_rest(pattern: &str) -> bool {
    let name = pattern
        .as_bytes()
        .strip_suffix(b"}")
        .and_then(|text| text.rsplit(|&byte| byte == b'{').next());
    name.is_some_and(|name| name.starts_with(b"*"))
}

fn literals(text: &str) -> impl Iterator<Item = Segment> {
    text.split('/').filter(|text| !text.is_empty()).map(|text| Segment::Literal(text.to_owned()))
}

/// Decodes a parameter's prefix, and takes the whole segments off its front.
fn split_prefix(prefix: &mut String) -> String {
    *prefix = path::decode(prefix).into_owned();
    prefix.drain(..prefix.rfind('/').map_or(0, |slash| slash + 1)).collect()
}

#[inline]
pub(super) fn split_segment(text: &str) -> (&str, &str) {
    text.split_at(text.bytes().position(|byte| byte == b'/').unwrap_or(text.len()))
}

/// One setting's patterns, followed by their normalised twins.
#[derive(Clone, Debug, Default)]
pub(crate) struct Patterns(pub(super) Vec<Pattern>);

impl Patterns {
    /// From patterns that validation has accepted.
    pub(crate) fn new(texts: &[String]) -> Self {
        let mut patterns: Vec<_> =
            texts.iter().filter_map(|text| Pattern::parse(text).ok()).collect();
        patterns.extend(patterns.iter().filter_map(Pattern::normalised).collect::<Vec<_>>());
        Self(patterns)
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether `path` is covered, as every path is when there are no patterns.
    #[inline]
    pub(crate) fn cover(&self, path: &str) -> bool {
        self.is_empty() || self.0.iter().any(|pattern| pattern.matches(path))
    }

    /// The same for a [loose](Forms::loose) form.
    pub(crate) fn cover_any_case(&self, path: &str) -> bool {
        self.is_empty() || self.0.iter().any(|pattern| pattern.matches_any_case(path))
    }

    #[inline]
    pub(crate) fn cover_some(&self, forms: &Forms<'_>) -> bool {
        forms.iter().any(|form| self.cover(form))
            || forms.loose.iter().any(|form| self.cover_any_case(form))
    }

    /// The pattern that a router would choose for the path as sent, or else in another form. If the router
    /// is unknown, it is the narrowest for any form.
    pub(crate) fn narrowest(&self, forms: &Forms<'_>) -> Option<&Pattern> {
        let among = |matches: &dyn Fn(&Pattern) -> bool| {
            let matching = self.0.iter().filter(|pattern| matches(pattern));
            matching.min_by(|a, b| breadth(&a.text).cmp(breadth(&b.text)))
        };
        match forms.loose.is_empty() {
            true => forms.iter().find_map(|form| among(&|pattern| pattern.matches(form))),
            false => {
                among(&|pattern| forms.loose.iter().any(|form| pattern.matches_any_case(form)))
            }
        }
    }

    /// The decoded value of a parameter in each form of the path that a router might go by.
    pub(crate) fn parameter<'p>(
        &self,
        forms: &'p Forms<'_>,
        name: &str,
    ) -> [Option<Cow<'p, str>>; 2] {
        let value = |form: Option<&'p str>, encoded| self.value::<false>(form?, name, encoded);
        let values = match [value(Some(forms.sent), true), value(forms.tidy.as_deref(), true)] {
            [None, None] => [value(forms.decoded.as_deref(), false), None],
            values => values,
        };
        if forms.loose.is_empty() {
            return values;
        }
        let loose = || forms.loose.iter().find_map(|form| self.value::<true>(form, name, true));
        let values = if values == [None, None] { [loose(), None] } else { values };
        values.map(|value| Some(bare(&value?).to_owned().into()))
    }

    fn value<'p, const ANY_CASE: bool>(
        &self,
        form: &'p str,
        name: &str,
        is_encoded: bool,
    ) -> Option<Cow<'p, str>> {
        let (text, rest) =
            self.0.iter().find_map(|pattern| pattern.capture::<ANY_CASE>(form, name))?;
        let text = if is_encoded { path::decode(text) } else { text.into() };
        Some(if rest { path::tidy(&text)[1..].to_owned().into() } else { text })
    }
}
