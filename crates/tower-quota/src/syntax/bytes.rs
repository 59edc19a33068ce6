//! Amounts of bytes as people write them.

use std::borrow::Cow;

use tower_quota_core::parse_count;

const PREFIXES: [&str; 5] = ["", "k", "m", "g", "t"];

/// A limit or a count, with its amount of bytes written as digits: `1.5kB/s` gives `1500/s`. Text that names no bytes stays.
pub(crate) fn as_count(text: &str) -> Result<Cow<'_, str>, String> {
    let lower = text.to_ascii_lowercase();
    let (amount, period) =
        text.split_at(lower.find('/').or_else(|| lower.find("per")).unwrap_or(text.len()));
    let (number, unit) = amount.split_at(amount.find(char::is_alphabetic).unwrap_or(amount.len()));
    let (number, unit) = (number.trim(), unit.trim());
    let lower = unit.to_ascii_lowercase();
    let is_mixed = unit.ends_with('b') && unit != lower;
    if is_mixed || ["bit", "bits", "bps"].iter().any(|end| lower.ends_with(end)) {
        return Err(
            "that may mean bits; write bytes with a capital B, like \"100MB/day\"".to_owned()
        );
    }
    if ["r", "req", "reqs", "request", "requests"].iter().any(|end| lower.ends_with(end)) {
        return Err("the policy counts bytes, not requests; write it like \"100MB/day\"".to_owned());
    }
    let Some(scale) = scale(&lower) else { return Ok(text.into()) };
    let thousandths = match number.contains('.') {
        true => parse_count(&format!("{number}k")).map(u128::from),
        false => parse_count(number).map(|whole| u128::from(whole) * 1000),
    };
    let thousandths = thousandths.ok().filter(|thousandths| scale > 1 || thousandths % 1000 == 0);
    let bytes = thousandths.ok_or("write an amount of bytes like 500B, 100MB, 1.5GB or 1GiB")?
        * scale
        / 1000;
    Ok(format!("{bytes}{period}").into())
}

/// The bytes in a unit such as `kb`, `mib` or `gbytes`.
fn scale(unit: &str) -> Option<u128> {
    let prefix = ["bytes", "byte", "b"]
        .iter()
        .find_map(|end| unit.strip_suffix(end))
        .or(unit.ends_with('i').then_some(unit))?;
    let (prefix, base) = match prefix.trim_end().strip_suffix('i') {
        Some(prefix) if !prefix.is_empty() => (prefix, 1024u128),
        _ => (prefix.trim_end(), 1000),
    };
    Some(base.pow(PREFIXES.iter().position(|known| *known == prefix)? as u32))
}
