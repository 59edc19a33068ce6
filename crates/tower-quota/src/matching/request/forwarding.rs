//! Proxies' headers, read from the right and as bytes: whatever a caller puts on the left cannot
//! change how the proxy's own entry reads.

use http::header::FORWARDED;
use http::{HeaderMap, HeaderName};

use crate::config::ClientIp;
use crate::syntax::address::Bits;

#[derive(Debug)]
pub(super) struct ForwardedHeader {
    pub(super) name: HeaderName,
    /// It has RFC 7239's syntax, and not only addresses.
    is_structured: bool,
    always_has_port: bool,
}

impl ForwardedHeader {
    pub(super) fn new(name: HeaderName) -> Self {
        Self {
            is_structured: name == FORWARDED,
            always_has_port: name == "cloudfront-viewer-address",
            name,
        }
    }

    /// Each hop's address, nearest first, or `None` for a hop that names none.
    #[inline]
    pub(super) fn hops_from_the_right<'a>(
        &'a self,
        headers: &'a HeaderMap,
    ) -> impl Iterator<Item = Option<Bits>> {
        let lines = headers.get_all(&self.name).into_iter().rev();
        let hops =
            lines.flat_map(|line| split_from_the_right(line.as_bytes(), b',', self.is_structured));
        hops.map(|hop| {
            let node = if self.is_structured { for_parameter(hop)? } else { hop };
            ClientIp::parse_address(str::from_utf8(node).ok()?, self.always_has_port)
                .map(Bits::from)
        })
    }
}

/// Whether the request has a header in which proxies name the client.
pub(super) fn is_forwarded(headers: &HeaderMap) -> bool {
    headers.keys().any(|name| {
        matches!(
            name.as_str(),
            "x-forwarded-for"
                | "forwarded"
                | "x-real-ip"
                | "x-client-ip"
                | "x-cluster-client-ip"
                | "x-original-forwarded-for"
                | "x-envoy-external-address"
                | "x-azure-clientip"
                | "x-appengine-user-ip"
                | "cf-connecting-ip"
                | "true-client-ip"
                | "fastly-client-ip"
                | "fly-client-ip"
                | "do-connecting-ip"
                | "cloudfront-viewer-address"
        )
    })
}

/// The pieces between separators, trimmed, without the empty ones.
fn split_from_the_right(text: &[u8], separator: u8, quoting: bool) -> impl Iterator<Item = &[u8]> {
    let mut rest = Some(text);
    let pieces = std::iter::from_fn(move || {
        let text = rest?;
        let mut quoted = false;
        let split = (0..text.len()).rev().find(|&index| {
            if quoting && text[index] == b'"' {
                let backslashes =
                    text[..index].iter().rev().take_while(|&&byte| byte == b'\\').count();
                quoted ^= backslashes % 2 == 0;
            }
            text[index] == separator && !quoted
        });
        rest = split.map(|index| &text[..index]);
        Some(text[split.map_or(0, |index| index + 1)..].trim_ascii())
    });
    pieces.filter(|piece| !piece.is_empty())
}

/// The value of a `Forwarded` element's `for`, if it has exactly one.
fn for_parameter(element: &[u8]) -> Option<&[u8]> {
    let mut values = split_from_the_right(element, b';', true).filter_map(|pair| {
        let (name, value) = pair.split_at_checked("for=".len())?;
        name.eq_ignore_ascii_case(b"for=").then_some(value)
    });
    let value = values.next().filter(|_| values.next().is_none())?;
    Some(value.strip_prefix(b"\"").and_then(|value| value.strip_suffix(b"\"")).unwrap_or(value))
}
