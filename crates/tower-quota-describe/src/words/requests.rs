//! Which requests a policy, a price or an exemption is for.

use tower_quota::{Case, Condition, Key, Policy, When, Wildcard};

use super::Code;
use crate::text::list;

/// Such as "POST and PUT requests to /orders".
pub fn requests(methods: &[http::Method], paths: &[String], code: Code) -> String {
    let methods = if methods.is_empty() { "all".to_owned() } else { list(methods, "and") };
    match list(paths.iter().map(|path| code(path)), "or") {
        paths if paths.is_empty() => format!("{methods} requests"),
        paths => format!("{methods} requests to {paths}"),
    }
}

pub fn condition((name, condition): &(String, Condition), code: Code) -> String {
    let (plain, is_negated) = condition.without_negation();
    let (is, matches) = if is_negated { ("is not", "does not match") } else { ("is", "matches") };
    let any = |texts: Vec<String>| list(texts.iter().map(|text| code(text)), "or");
    match plain {
        Condition::Present => {
            format!("{name} is {}", if is_negated { "absent" } else { "present" })
        }
        Condition::OneOf(ranges) if Key::from(&**name) == Key::Ip => {
            format!("the address {is} in {}", any(ranges.clone()))
        }
        Condition::OneOf(values) => format!("{name} {is} {}", any(values.clone())),
        Condition::Matches(values) => {
            let (literals, wildcards): (Vec<_>, Vec<_>) =
                values.iter().partition(|value| value.as_literal().is_some());
            let parts = [(is, literals), (matches, wildcards)]
                .into_iter()
                .filter(|(_, values)| !values.is_empty());
            let words = |(verb, values): (_, Vec<&Wildcard>)| {
                format!("{verb} {}", any(values.iter().map(ToString::to_string).collect()))
            };
            format!("{name} {}", list(parts.map(words), if is_negated { "and" } else { "or" }))
        }
        Condition::Secret(secret) => {
            let variable = secret.variable().map(|variable| format!(" in {}", code(variable)));
            format!("{name} {is} the secret{}", variable.unwrap_or_default())
        }
        other => format!("{name} {is} {other:?}"),
    }
}

pub fn applies_to(policy: &Policy, code: Code) -> String {
    if policy.key == [Key::Manual] {
        return "the operations whose handlers check it".to_owned();
    }
    requests(&policy.methods, &policy.paths, code) + &provided(&policy.when, code)
}

/// Such as " where page is present, or where after is present".
pub fn provided(when: &When, code: Code) -> String {
    let alternative = |all: &Vec<_>| {
        format!(" where {}", list(all.iter().map(|one| condition(one, code)), "and"))
    };
    when.alternatives().iter().map(alternative).collect::<Vec<_>>().join(", or")
}

pub fn case<T>(case: &Case<T>, code: Code) -> String {
    requests(&case.methods, &case.paths, code) + &provided(&case.when, code)
}
