//! `when` as a policy file has it.

use serde_json::{Value, json};

use super::error::Place;
use super::file::field::{Field, Read};
use super::file::node::Node;
use super::kind::Custom;
use super::secret::SECRET;
use super::when::{Condition, When, Wildcard};
use crate::syntax::word::{self, quote};

pub(super) const WHEN: Custom<When> = Custom { schema, ..Custom::text(when) };

const FORMS: &str = "write a value, in which `*` matches any text, a list of values, true, false, { not = ... }, \
    { is = ... } or { secret_env = ... }";
const WITH_STARS: &str = "a value is not a regular expression; write `*` for any text, as in \"*Bot*\", and a list for several values";
const WITH_NOT: &str = "to negate a value, write { not = \"...\" }";

/// Whether a value is in another tool's syntax, and what to write. Taken literally, it would match nobody.
type Foreign = (fn(&str) -> bool, &'static str);

const FOREIGN: [Foreign; 7] = [
    (|text| starts_with(text, &["!", "not ", "not:", "<>"]), WITH_NOT),
    (
        |text| starts_with(text, &["~", "^", ".*", ".+", "(?", "re:", "regex:", "regexp:"]),
        WITH_STARS,
    ),
    (|text| text.ends_with('$') || is_between_slashes(text) || has_both_cases(text), WITH_STARS),
    (
        |text| {
            ["\\.", "\\d", "\\w", "\\s", "[0-9", "[a-z", "[A-Z"]
                .iter()
                .any(|mark| text.contains(mark))
        },
        WITH_STARS,
    ),
    (
        |text| {
            text.rsplit_once('|').is_some_and(|(_, last)| !is_an_id(last))
                || text.contains('*') && (text.contains('|') || is_between(text, ',', ['{', '}']))
        },
        "write several values as a list",
    ),
    (
        |text| {
            text.len() > 2 && text.starts_with('%') && text.ends_with('%')
                || starts_with(text, &["contains:", "prefix:", "suffix:", "glob:"])
        },
        "write `*` for any text, as in \"*Bot*\"",
    ),
    (
        |text| starts_with(text, &["=", "<", ">"]),
        "a value has no operator; write the value alone, or a list of values",
    ),
];

fn starts_with(text: &str, starts: &[&str]) -> bool {
    starts
        .iter()
        .any(|start| text.get(..start.len()).is_some_and(|own| own.eq_ignore_ascii_case(start)))
}

/// Such as `/bot/` or `/bot/i`.
fn is_between_slashes(text: &str) -> bool {
    let inside =
        text.strip_prefix('/').and_then(|rest| rest.strip_suffix('/').or(rest.strip_suffix("/i")));
    inside.is_some_and(|inside| !inside.is_empty() && !inside.contains('/'))
}

/// Such as `[Bb]ot`.
fn has_both_cases(text: &str) -> bool {
    text.as_bytes().windows(4).any(|four| matches!(four, [b'[', one, other, b']'] if one != other && one.eq_ignore_ascii_case(other)))
}

/// Identity providers write a user as `auth0|5f7c8e` or `saml|ann@example.com`.
fn is_an_id(text: &str) -> bool {
    text.contains('@')
        || text.contains(|c: char| c.is_ascii_digit())
            && text.chars().all(|c| c.is_ascii_hexdigit() || c == '-')
}

fn is_between(text: &str, mark: char, [open, close]: [char; 2]) -> bool {
    let inside = text.split_once(open).and_then(|(_, rest)| rest.split_once(close));
    inside.is_some_and(|(inside, _)| inside.contains(mark))
}

fn when(field: &Field<'_>) -> Read<When> {
    let is_list = matches!(field.node, Node::List(_));
    let alternative = |field: &Field<'_>| {
        let optional = |field: &Field<'_>| {
            (!matches!(field.node, Node::Empty)).then(|| condition(field)).transpose()
        };
        refuse_outer_operator(field)?;
        let conditions = field.map(Place::setting, optional)?.into_iter();
        let all: Vec<_> =
            conditions.filter_map(|(name, condition)| Some((name, condition?))).collect();
        field.place.require(
            !is_list || !all.is_empty(),
            "an empty table would match every request; drop it",
        )?;
        Ok(all)
    };
    Ok(field.non_empty_list(alternative)?.into_iter().collect())
}

/// Other tools put `not` and `or` around the names. An identity can still be called that.
fn refuse_outer_operator(field: &Field<'_>) -> Read<()> {
    for (name, node) in field.entries()? {
        let inner = if let Node::List(items) = node { items.first().unwrap_or(node) } else { node };
        let holds_names = matches!(inner, Node::Table(entries) if !entries.iter().any(|(name, _)| is_operator(name)));
        let fix = match &*name.to_ascii_lowercase() {
            "not" => "negate one name's value, as in agent = { not = \"...\" }",
            "or" | "any" => "for any of several conditions, write when = [{ ... }, { ... }]",
            "and" | "all" => {
                "all the conditions of one table have to hold, so write them side by side"
            }
            _ => continue,
        };
        field.place.setting(name).require(!holds_names, fix)?;
    }
    Ok(())
}

fn is_operator(name: &str) -> bool {
    ["not", "is", "secret_env"].iter().any(|known| word::same(known, name))
}

/// The one entry of a table such as `{ not = "x" }`.
fn operator<'a>(field: &Field<'a>, name: &str) -> Read<Option<Field<'a>>> {
    let Node::Table(entries) = field.node else { return Ok(None) };
    field.place.require(matches!(&entries[..], [(only, _)] if is_operator(only)), FORMS)?;
    field.get(name)
}

fn condition(field: &Field<'_>) -> Read<Condition> {
    if let Some(inner) = operator(field, "not")? {
        return Ok(!condition(&inner)?);
    }
    if let Some(variable) = operator(field, "secret_env")? {
        return (SECRET.read)(&variable).map(Condition::Secret);
    }
    let values = match field.node {
        Node::Flag(true) => return Ok(Condition::Present),
        Node::Flag(false) => return Ok(Condition::Absent),
        _ => field.non_empty_list(values)?.concat(),
    };
    let literals: Option<_> =
        values.iter().map(|value| value.as_literal().map(str::to_owned)).collect();
    Ok(literals.map_or(Condition::Matches(values), Condition::OneOf))
}

fn values(field: &Field<'_>) -> Read<Vec<Wildcard>> {
    if let Some(literals) = operator(field, "is")? {
        return literals.non_empty_list(|literal| literal.text().map(Wildcard::literal));
    }
    field.place.require(
        !matches!(field.node, Node::Table(_)),
        "this needs a value, and goes around a list and not in it, as in { not = [\"a\", \"b\"] }",
    )?;
    let text = field.text()?;
    match FOREIGN.iter().find(|(is_foreign, _)| is_foreign(text)) {
        Some((_, fix)) => {
            let text = quote(text);
            Err(field.place.error(format_args!(
                "cannot use {text}: {fix}; for exactly this text, write {{ is = {text} }}"
            )))
        }
        None => Ok(vec![text.into()]),
    }
}

fn schema() -> Value {
    let only = |name: &str, value: &Value| json!({ "type": "object", "required": [name], "additionalProperties": false, "properties": { name: value } });
    let one_or_more =
        |one: &Value| json!({ "anyOf": [one, { "type": "array", "minItems": 1, "items": one }] });
    let text = json!({ "type": ["string", "integer"] });
    let mut values = one_or_more(&json!({ "anyOf": [text, only("is", &one_or_more(&text))] }));
    values["description"] =
        "The values that it may have. A * matches any text, except under is.".into();
    let plain = json!({ "anyOf": [{ "type": "boolean" }, values, only("secret_env", &json!({ "type": "string" }))] });
    let condition = json!({ "anyOf": [{ "type": "null" }, plain, only("not", &plain)] });
    one_or_more(&json!({ "type": "object", "additionalProperties": condition }))
}
