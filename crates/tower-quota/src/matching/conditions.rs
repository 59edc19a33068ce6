//! `when`, and the entries of `costs` and `priorities`, prepared for requests.

use http::Method;
use ipnet::IpNet;

use crate::config::{Case, Condition, Settings, Source, as_read, ranges_in};
use crate::syntax::pattern::Patterns;

/// One condition of `when`.
pub(super) enum Test {
    Address(Vec<IpNet>),
    Presence { name: String, source: Source, wanted: bool },
    OneOf { name: String, source: Source, values: Vec<Vec<u8>> },
}

pub(super) struct ActiveCase<T> {
    pub(super) patterns: Patterns,
    pub(super) methods: Vec<Method>,
    pub(super) tests: Vec<Test>,
    pub(super) value: T,
}

pub(super) fn tests(when: &[(String, Condition)], settings: &Settings) -> Vec<Test> {
    let test =
        |(name, condition): &(String, Condition)| match (settings.source(name).cloned(), condition)
        {
            (None, _) => Test::Address(ranges_in(when)),
            (Some(source), Condition::OneOf(values)) => {
                let values = values.iter().map(|value| as_read(value, Some(&source))).collect();
                Test::OneOf { name: name.clone(), source, values }
            }
            (Some(source), _) => Test::Presence {
                name: name.clone(),
                source,
                wanted: *condition == Condition::Present,
            },
        };
    when.iter().map(test).collect()
}

pub(super) fn cases<T: Copy>(cases: &[Case<T>], settings: &Settings) -> Vec<ActiveCase<T>> {
    let prepare = |case: &Case<T>| ActiveCase {
        patterns: Patterns::new(&case.paths),
        methods: case.methods.clone(),
        tests: tests(&case.when, settings),
        value: case.value,
    };
    cases.iter().map(prepare).collect()
}
