//! The structured fields of IETF drafts 7 to 12.

use std::time::Duration;

use sfv::{BareItem, Dictionary, Item, List, ListEntry, Parser};

use super::reported::Reported;
use super::response::Response;
use super::values;
use crate::names::RATELIMIT_WAIT;

/// Longer headers are not read, which bounds the work of matching the two lists.
const MAX_BYTES: usize = 8192;

pub(super) fn read(response: &Response<'_>) -> Vec<Reported> {
    let policies = items(response, "ratelimit-policy");
    let standings = items(response, "ratelimit");
    let quotas: Vec<_> =
        standings.iter().filter_map(|standing| named(standing, &policies)).collect();
    if quotas.is_empty() { draft_7(response).into_iter().collect() } else { quotas }
}

/// Replaces whole seconds by the waits in our own `RateLimit-Wait`.
pub(super) fn apply_exact_waits(response: &Response<'_>, quotas: &mut [Reported]) {
    let waits = items(response, RATELIMIT_WAIT.as_str());
    for quota in quotas {
        let wait = |item: &Item| {
            word(&item.bare_item).filter(|name| name.eq_ignore_ascii_case(&quota.name))?;
            values::span(f64::from(parameter(item, "ms")?.as_decimal()?) / 1000.0)
        };
        quota.reset = waits.iter().filter_map(wait).max().or(quota.reset);
    }
}

/// Each line is read on its own, so that one layer's malformed line spoils no other's.
fn items(response: &Response<'_>, field: &str) -> Vec<Item> {
    let mut bytes = 0;
    let lines = response.lines(field).take_while(|line| {
        bytes += line.len();
        bytes <= MAX_BYTES
    });
    let entries = lines.filter_map(|line| Parser::new(line).parse::<List>().ok()).flatten();
    entries
        .filter_map(|entry| if let ListEntry::Item(item) = entry { Some(item) } else { None })
        .collect()
}

/// Drafts 8 to 11 write `r` and `t`, and draft 12 `a` and `w`.
fn named(standing: &Item, policies: &[Item]) -> Option<Reported> {
    let name = word(&standing.bare_item)?;
    // A parameter may be absent, but one that is not a count makes the whole item malformed.
    let either = |names: [&str; 2]| {
        names
            .iter()
            .find_map(|name| parameter(standing, name))
            .map_or(Some(None), |value| integer(value).map(Some))
    };
    let mut quota = Reported {
        remaining: either(["r", "a"])?,
        reset: either(["t", "w"])?.and_then(|seconds| values::span(seconds as f64)),
        cost: count(standing, "c"),
        partition: partition(standing),
        ..Reported::named(name)
    };
    let same_name = |policy: &&Item| {
        word(&policy.bare_item).is_some_and(|other| other.eq_ignore_ascii_case(name))
    };
    if let Some(policy) =
        policies.iter().filter(same_name).find(|policy| count(policy, "q").is_some())
    {
        (quota.limit, quota.window) = (count(policy, "q"), window(policy));
        quota.partition = quota.partition.or_else(|| partition(policy));
        if let Some(unit) = parameter(policy, "qu").and_then(word) {
            quota = quota.in_unit(unit);
        }
    }
    Some(quota)
}

fn draft_7(response: &Response<'_>) -> Option<Reported> {
    let members: Dictionary =
        Parser::new(response.lines("ratelimit").next().filter(|line| line.len() <= MAX_BYTES)?)
            .parse()
            .ok()?;
    let member = |name| match members.get(sfv::key_ref(name))? {
        ListEntry::Item(item) => integer(&item.bare_item),
        ListEntry::InnerList(_) => None,
    };
    let limit = member("limit")?;
    Some(Reported {
        limit: Some(limit),
        window: window_of(response, "ratelimit-policy", limit),
        remaining: member("remaining"),
        reset: member("reset").and_then(|seconds| values::span(seconds as f64)),
        ..Reported::default()
    })
}

/// The window beside `limit` in a list such as `10;w=1, 1000;w=3600`.
pub(super) fn window_of(response: &Response<'_>, field: &str, limit: u64) -> Option<Duration> {
    items(response, field)
        .iter()
        .filter(|item| integer(&item.bare_item) == Some(limit))
        .find_map(window)
}

fn window(item: &Item) -> Option<Duration> {
    values::span(count(item, "w").filter(|&seconds| seconds > 0)? as f64)
}

fn parameter<'a>(item: &'a Item, name: &str) -> Option<&'a BareItem> {
    item.params.iter().find(|(key, _)| key.as_str() == name).map(|(_, value)| value)
}

fn count(item: &Item, name: &str) -> Option<u64> {
    integer(parameter(item, name)?)
}

fn integer(value: &BareItem) -> Option<u64> {
    i64::from(value.as_integer()?).try_into().ok()
}

fn word(value: &BareItem) -> Option<&str> {
    value
        .as_string()
        .map(|text| text.as_str())
        .or_else(|| value.as_token().map(|token| token.as_str()))
}

fn partition(item: &Item) -> Option<Vec<u8>> {
    parameter(item, "pk")?.as_byte_sequence().map(<[u8]>::to_vec)
}
