//! `when`, and the entries of `costs` and `priorities`, prepared for requests.

use http::Method;
use ipnet::IpNet;

use crate::config::{Case, Condition, PLAN, Settings, Source, as_read, ranges_in};
use crate::syntax::pattern::Patterns;
use crate::syntax::spelling::any_case;
use crate::syntax::word;

/// One condition of `when`.
pub(super) enum Test {
    Address(Vec<IpNet>),
    Presence { name: String, source: Source, wanted: bool },
    OneOf { name: String, source: Source, values: Vec<Vec<u8>>, ignores_case: bool },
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
                let ignores_case = word::same(name, PLAN);
                let read = |value: &String| match as_read(value, Some(&source)) {
                    value if ignores_case => any_case(&value).into_owned(),
                    value => value,
                };
                let values = values.iter().map(read).collect();
                Test::OneOf { name: name.clone(), source, values, ignores_case }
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
