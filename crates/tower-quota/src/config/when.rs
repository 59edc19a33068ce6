//! `when`: the conditions that a request has to meet.

use std::fmt;

use ipnet::IpNet;

use super::key::Key;
use super::secret::Secret;
use crate::syntax::address;

/// Conditions on identities and on `ip`. It holds if all the conditions of one alternative do, or if it is empty.
///
/// ```
/// use tower_quota::{Condition, When};
///
/// let paging = When::new("page", Condition::Present).or("after", Condition::Present);
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
#[must_use]
pub struct When(Vec<Vec<(String, Condition)>>);

impl When {
    /// One condition.
    pub fn new(name: impl Into<String>, condition: Condition) -> Self {
        Self::default().or(name, condition)
    }

    /// Adds a condition to the last alternative.
    pub fn and(mut self, name: impl Into<String>, condition: Condition) -> Self {
        self.extend([(name.into(), condition)]);
        self
    }

    /// Begins another alternative.
    pub fn or(mut self, name: impl Into<String>, condition: Condition) -> Self {
        self.0.push(vec![(name.into(), condition)]);
        self
    }

    /// Whether it has no condition, and so always holds.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// None of them is empty.
    pub fn alternatives(&self) -> &[Vec<(String, Condition)>] {
        &self.0
    }

    /// The conditions of all alternatives, each with the name that it is about.
    pub fn conditions(&self) -> impl Iterator<Item = &(String, Condition)> {
        self.0.iter().flatten()
    }
}

/// Adds to the last alternative.
impl Extend<(String, Condition)> for When {
    fn extend<I: IntoIterator<Item = (String, Condition)>>(&mut self, conditions: I) {
        for condition in conditions {
            match self.0.last_mut() {
                Some(last) => last.push(condition),
                None => self.0.push(vec![condition]),
            }
        }
    }
}

/// From alternatives. An empty one always holds, and so the whole does.
impl FromIterator<Vec<(String, Condition)>> for When {
    fn from_iter<I: IntoIterator<Item = Vec<(String, Condition)>>>(alternatives: I) -> Self {
        let all: Vec<_> = alternatives.into_iter().collect();
        if all.iter().any(Vec::is_empty) { Self::default() } else { Self(all) }
    }
}

/// What an identity, or the address, has to be. Letter case matters, except in a host or a plan.
///
/// In a file, other tools' spellings such as `"!x"`, `"~x"` and `"a|b"` fail the load. `{ is = "..." }` takes any
/// text literally.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Condition {
    /// It has some value: `true` in a file. A token's claim that is the JSON value `false` does not meet this.
    Present,
    /// The opposite of that: `false` in a file.
    Absent,
    /// It has exactly one of these values. For `ip` they are addresses and CIDR ranges.
    OneOf(Vec<String>),
    /// It has a value that one of these matches.
    Matches(Vec<Wildcard>),
    /// It has this value, which is at least 16 bytes long.
    Secret(Secret),
    /// The opposite, which an absent value meets too.
    Not(Box<Condition>),
}

impl Condition {
    /// Whether a request that lacks the value meets it.
    pub fn holds_if_absent(&self) -> bool {
        self.without_negation().1
    }

    /// What is left without any `Not`, and whether that is negated. `Absent` is `Present` negated.
    pub fn without_negation(&self) -> (&Self, bool) {
        match self {
            Self::Absent => (&Self::Present, true),
            Self::Not(inner) => {
                let (plain, is_negated) = inner.without_negation();
                (plain, !is_negated)
            }
            plain => (plain, false),
        }
    }

    /// The ranges that it lists, if `name` is `ip`.
    pub fn ranges(&self, name: &str) -> Option<Vec<IpNet>> {
        match self.without_negation().0 {
            Self::OneOf(texts) if Key::from(name) == Key::Ip => {
                Some(texts.iter().filter_map(|text| address::parse_range(text).ok()).collect())
            }
            _ => None,
        }
    }
}

impl std::ops::Not for Condition {
    type Output = Self;

    fn not(self) -> Self {
        Self::Not(Box::new(self))
    }
}

/// Text in which `*` matches any run of characters, such as `*.example.com`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Wildcard(pub(crate) Vec<String>);

impl Wildcard {
    /// Text in which `*` is only itself.
    pub fn literal(text: impl Into<String>) -> Self {
        Self(vec![text.into()])
    }

    /// The one value that it matches, if it has no wildcard.
    pub fn as_literal(&self) -> Option<&str> {
        if let [only] = &self.0[..] { Some(only) } else { None }
    }

    /// Whether it matches `text`.
    pub fn matches(&self, text: &str) -> bool {
        crate::syntax::wildcard::Pieces::new(self.0.iter().map(String::as_bytes))
            .matches(text.as_bytes())
    }
}

impl From<&str> for Wildcard {
    fn from(text: &str) -> Self {
        Self(text.split('*').map(str::to_owned).collect())
    }
}

impl fmt::Display for Wildcard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.join("*"))
    }
}
