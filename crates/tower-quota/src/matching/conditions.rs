//! `when`, and the entries of `costs` and `priorities`, prepared for requests.

use std::hash::{BuildHasher, RandomState};

use http::Method;
use ipnet::IpNet;

use super::request::View;
use crate::config::{Case, Condition, PLAN, Settings, Source, When, Wildcard, as_read};
use crate::syntax::pattern::Patterns;
use crate::syntax::spelling::{any_case, extracted, host};
use crate::syntax::wildcard::Pieces;
use crate::syntax::word;

/// A `when`: all the tests of one alternative have to pass.
pub(super) struct Tests(Vec<Vec<Test>>);

/// One condition of `when`.
pub(super) struct Test {
    pub(super) subject: Subject,
    pub(super) is_negated: bool,
}

pub(super) enum Subject {
    Address(Vec<IpNet>),
    Identity { name: String, source: Source, wanted: Wanted },
}

pub(super) enum Wanted {
    Any,
    OneOf { values: Vec<Pieces>, ignores_case: bool, has_wildcard: bool },
    Secret { bytes: Vec<u8>, hasher: RandomState, hash: u64 },
}

pub(super) struct ActiveCase<T> {
    pub(super) patterns: Patterns,
    pub(super) methods: Vec<Method>,
    pub(super) tests: Tests,
    pub(super) value: T,
}

impl Tests {
    pub(super) fn new(when: &When, settings: &Settings) -> Self {
        let test = |(name, condition): &(String, Condition)| {
            let (plain, is_negated) = condition.without_negation();
            let subject = match settings.source(name) {
                None => Subject::Address(condition.ranges(name).unwrap_or_default()),
                Some(source) => Subject::Identity {
                    name: name.clone(),
                    source: source.clone(),
                    wanted: Wanted::new(plain, name, source),
                },
            };
            Test { subject, is_negated }
        };
        Self(when.alternatives().iter().map(|all| all.iter().map(test).collect()).collect())
    }

    /// `None` if they hold. Otherwise the index of the test that has failed in the first alternative.
    #[inline]
    pub(super) fn failure<E>(
        &self,
        mut passes: impl FnMut(&Test) -> Result<bool, E>,
    ) -> Result<Option<usize>, E> {
        let mut first = None;
        'alternatives: for all in &self.0 {
            for (index, test) in all.iter().enumerate() {
                if !passes(test)? {
                    first = first.or(Some(index));
                    continue 'alternatives;
                }
            }
            return Ok(None);
        }
        Ok(first)
    }
}

impl Wanted {
    fn new(condition: &Condition, name: &str, source: &Source) -> Self {
        let values = match condition {
            Condition::OneOf(values) => values.iter().map(Wildcard::literal).collect(),
            Condition::Matches(values) => values.clone(),
            Condition::Secret(secret) => {
                let (bytes, hasher) = (secret.bytes.trim_ascii(), RandomState::new());
                let bytes = str::from_utf8(bytes)
                    .map_or(bytes.to_vec(), |text| as_read(text, Some(source)));
                return Self::Secret { hash: hasher.hash_one(&*bytes), hasher, bytes };
            }
            _ => return Self::Any,
        };
        let ignores_case = word::same(name, PLAN);
        let prepare = |value: &Wildcard| {
            let pieces = match value.as_literal() {
                Some(text) => vec![as_read(text, Some(source))],
                None if *source == Source::Host => host(value.to_string().as_bytes())
                    .split(|&byte| byte == b'*')
                    .map(<[u8]>::to_vec)
                    .collect(),
                None => value.0.iter().map(|piece| piece.clone().into_bytes()).collect(),
            };
            Pieces::new(
                pieces
                    .iter()
                    .map(|piece| if ignores_case { any_case(piece) } else { piece.into() }),
            )
        };
        Self::OneOf {
            values: values.iter().map(prepare).collect(),
            ignores_case,
            has_wildcard: values.iter().any(|value| value.as_literal().is_none()),
        }
    }

    /// Tells `visit` whether each of the request's values for an identity meets it.
    #[inline]
    pub(super) fn try_on(
        &self,
        request: &View<'_>,
        name: &str,
        source: &Source,
        patterns: &Patterns,
        mut visit: impl FnMut(bool),
    ) {
        match (self, source) {
            // A pattern such as `+44*` is about the text, which is lost once that is read as a number.
            (Self::OneOf { has_wildcard: true, .. }, Source::Query(_) | Source::Path(_)) => {
                request.each_as_sent(source, patterns, |text| {
                    visit(self.is_met_by(text.as_bytes()) || self.is_met_by(&extracted(text)))
                });
            }
            // `admin = true` must not hold for a token that says `"admin": false`.
            (Self::Any, Source::Jwt(claim)) if request.head.has_false_claim(claim) => visit(false),
            _ => request.each_value(name, source, patterns, |value| visit(self.is_met_by(&value))),
        }
    }

    /// An empty value is an absent one, which meets nothing.
    fn is_met_by(&self, value: &[u8]) -> bool {
        match self {
            _ if value.is_empty() => false,
            Self::Any => true,
            Self::OneOf { values, ignores_case, .. } => {
                let value = if *ignores_case { any_case(value) } else { value.into() };
                values.iter().any(|one| one.matches(&value))
            }
            // The bytes are compared only if a keyed hash agrees, so the time does not tell how many of them are right.
            Self::Secret { bytes, hasher, hash } => {
                value.len() == bytes.len() && hasher.hash_one(value) == *hash && value == bytes
            }
        }
    }
}

pub(super) fn cases<T: Copy>(cases: &[Case<T>], settings: &Settings) -> Vec<ActiveCase<T>> {
    let prepare = |case: &Case<T>| ActiveCase {
        patterns: Patterns::new(&case.paths),
        methods: case.methods.clone(),
        tests: Tests::new(&case.when, settings),
        value: case.value,
    };
    cases.iter().map(prepare).collect()
}
