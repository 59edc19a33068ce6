//! One spelling for all the texts that an app reads as the same value, as axum's `Path` and `Query` do.
//!
//! Integers, UUIDs and addresses are folded, since a handler may extract one and a caller could then respell it.
//! Fractions are not: `1.10` and `1.1`, or `0e12` and `0e98`, are different ids far more often than one number.

use std::borrow::Cow;
use std::net::Ipv6Addr;

use super::path::up_to;

/// A value from the path or the query, which a handler may read as a number or a UUID.
pub(crate) fn extracted(text: Cow<'_, str>) -> Cow<'_, [u8]> {
    match usual(text) {
        Cow::Borrowed(text) => text.as_bytes().into(),
        Cow::Owned(text) => text.into_bytes().into(),
    }
}

/// A name in which letter case makes no difference, such as a plan's.
pub(crate) fn any_case(name: &[u8]) -> Cow<'_, [u8]> {
    if name.iter().all(|byte| byte.is_ascii() && !byte.is_ascii_uppercase()) {
        return name.into();
    }
    String::from_utf8_lossy(name).to_lowercase().into_bytes().into()
}

/// In lower case, without user, port or trailing dot.
pub(crate) fn host(authority: &[u8]) -> Cow<'_, [u8]> {
    let mut host = authority.rsplit(|&byte| byte == b'@').next().unwrap_or_default();
    let port = match host.first() {
        Some(b'[') => host.iter().position(|&byte| byte == b']').map(|end| end + 1),
        _ => host.iter().position(|&byte| byte == b':'),
    };
    host = &host[..port.unwrap_or(host.len())];
    while let [name @ .., b'.'] = host {
        host = name;
    }
    if host.iter().any(u8::is_ascii_uppercase) {
        host.to_ascii_lowercase().into()
    } else {
        host.into()
    }
}

/// A path's parameter as other routers may read it: without `;x`, and an id without the suffix of a format.
pub(crate) fn bare(parameter: &str) -> &str {
    let value = up_to(parameter, &[';', '\\']);
    match value.rsplit_once('.') {
        Some((id, _)) if uuid(id).or_else(|| integer(id)).is_some() => id,
        _ => value,
    }
}

fn usual(text: Cow<'_, str>) -> Cow<'_, str> {
    let respelt = uuid(&text)
        .or_else(|| integer(&text))
        .or_else(|| Some(text.parse::<Ipv6Addr>().ok()?.to_string().into()));
    match respelt {
        Some(respelt) if respelt != text => respelt.into_owned().into(),
        _ => text,
    }
}

/// Without a plus sign or leading zeros.
fn integer(text: &str) -> Option<Cow<'_, str>> {
    let digits = text.strip_prefix(['+', '-']).unwrap_or(text);
    if digits.is_empty() || !digits.bytes().all(|byte| byte.is_ascii_digit()) {
        return None;
    }
    Some(match digits.trim_start_matches('0') {
        "" => "0".into(),
        digits if text.starts_with('-') => format!("-{digits}").into(),
        digits => digits.into(),
    })
}

/// In lower case with hyphens, from any of the four forms that the `uuid` crate reads.
fn uuid(text: &str) -> Option<Cow<'_, str>> {
    let bare = match text.len() {
        32 | 36 => text,
        38 => text.strip_prefix('{')?.strip_suffix('}')?,
        45 => text.get(9..).filter(|_| text[..9].eq_ignore_ascii_case("urn:uuid:"))?,
        _ => return None,
    };
    let hyphen_at = |index| bare.len() == 36 && matches!(index, 8 | 13 | 18 | 23);
    let fits = |(index, byte): (usize, u8)| {
        if hyphen_at(index) { byte == b'-' } else { byte.is_ascii_hexdigit() }
    };
    // Thirty-two decimal digits are a padded number far more often than a UUID.
    if !bare.bytes().enumerate().all(fits) || integer(bare).is_some() {
        return None;
    }
    let mut usual = bare.to_ascii_lowercase();
    if usual.len() == 32 {
        for index in [8, 13, 18, 23] {
            usual.insert(index, '-');
        }
    }
    Some(usual.into())
}
